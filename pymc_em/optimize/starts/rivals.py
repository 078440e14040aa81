"""Choose which of the optima close to the best one the next move starts from."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.starts.initializer import Initializer
from pymc_em.optimize.starts.spare_state import SpareState
from pymc_em.optimize.starts.split_merge import moves_from
from pymc_em.optimize.thresholds import SAME_OPTIMUM

DISCOUNT, FEW_MOVES = 1.5, 5
"""In nats, times the logarithm of the moves made from an optimum, in units of the second number."""
JITTER = 0.3
MOST_KEPT = 30
"""Each holds several tables over all rows."""


def spares_of(initializer: Initializer, run: Run) -> list[SpareState]:
    """The moves from the end of a run, for each component set."""
    return [SpareState(own, run.objective) for own in moves_from(initializer, run)]


class Rivals:
    """The highest comes first, but each counts for less the more moves were made from it.

    The highest are mostly one move from the best. A better optimum may lie beyond lower ones.
    """

    def __init__(self, initializer: Initializer):
        self.rng, self.nat = initializer.rng, initializer.objective.weight_scale
        self._spares_of = lru_cache(MOST_KEPT)(partial(spares_of, initializer))
        self._used: list[float] = []
        """The objective that each move began at, since many runs end at one optimum."""

    def in_turn(self, runs: Sequence[Run], lead: float) -> Iterator[list[SpareState]]:
        """The moves from one of these after another, without end.

        Those above the objective `lead` are spurious, and count as a nat below it.
        """
        scores = np.array([run.objective for run in runs]) / self.nat
        merits = np.where(scores > lead / self.nat, lead / self.nat - 1, scores)
        n_used = (np.abs(scores[:, None] - self._used) < SAME_OPTIMUM).sum(1)
        while True:
            jitter = JITTER * self.rng.gumbel(size=len(runs))
            number = (merits + jitter - DISCOUNT * np.log1p(n_used / FEW_MOVES)).argmax()
            n_used[number] += 1
            self._used.append(scores[number])
            yield self._spares_of(runs[number])
