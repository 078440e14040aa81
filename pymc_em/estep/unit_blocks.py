"""Run an E-step on blocks of units, which threads share, so that no table outlives its block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pymc_em.estep.contract import Expectation, Share
from pymc_em.passes.rows import WeightedRows
from pymc_em.structure.problem import Problem
from pymc_em.threads import in_threads

BLOCK_ENTRIES = 2**20
MOST_BLOCKS = 16
"""Making a block takes a look at every row. A block that is still too large splits again."""
MOST_KEPT = 2**24
"""Past this many entries in all, the nodes' weights are worked out again whenever Q needs them."""


class Expecting(Protocol):
    """The part of an E-step that blocks share out."""

    def expect(self, x: np.ndarray, hard: bool = False) -> Expectation: ...


def count_entries(problem: Problem) -> int:
    """The size of the terms' tables."""
    return sum(term.n_rows * term.n_nodes for term in problem.terms if term.columns)


class UnitBlocks[E: Expecting]:
    """The E-steps of runs of units that have about equally many rows."""

    def __init__(self, problem: Problem, make_e_step: Callable[[Problem], E]):
        entries, n_units = count_entries(problem), len(problem.units)
        rows = sum(np.bincount(units, minlength=n_units) for units in problem.units.of_rows)
        ends, n_blocks = np.cumsum(rows), min(-(-entries // BLOCK_ENTRIES), MOST_BLOCKS)
        cuts = np.searchsorted(ends, np.linspace(0, ends[-1], n_blocks + 1)[1:-1])
        runs = np.split(np.arange(n_units), np.unique(cuts.clip(1, n_units - 1)))
        self.steps = [make_e_step(problem.subset(units)) for units in runs]
        self.keeps_weights = entries <= MOST_KEPT

    @staticmethod
    def suit(problem: Problem) -> bool:
        return count_entries(problem) > 2 * BLOCK_ENTRIES and len(problem.units) > 1

    def expect(self, x: np.ndarray, hard: bool) -> Expectation:
        def on_block(step: Expecting) -> Expectation:
            found = step.expect(x, hard)
            if self.keeps_weights or _is_light(found):
                return found
            return Expectation(found.log_likelihood, [_Repeated(step, x.copy(), hard)])

        parts = in_threads(on_block, self.steps)
        return Expectation(np.sum([part.log_likelihood for part in parts], 0), [_Added(parts)])


def _is_light(expectation: Expectation) -> bool:
    """Whether its shares hold weights for a few stand-in rows at most."""

    def light(share: Share) -> bool:
        if isinstance(share, _Added):
            return all(map(_is_light, share.parts))
        return isinstance(share, WeightedRows) and share.weights[0].size <= BLOCK_ENTRIES // 64

    return all(isinstance(share, _Repeated) or light(share) for share in expectation.shares)


@dataclass(frozen=True)
class _Added:
    """The sum of the blocks' Q, in order."""

    parts: Sequence[Expectation]

    def take(self, starts: np.ndarray) -> "_Added":
        return _Added([part.take(starts) for part in self.parts])

    def add_to(self, value: np.ndarray, slope: np.ndarray, x: np.ndarray) -> None:
        for own_value, own_slope in in_threads(lambda part: part.q(x), self.parts):
            value += own_value
            slope += own_slope


@dataclass(frozen=True)
class _Repeated:
    """A block's Q, from an E-step that is run again each time."""

    step: Expecting
    x: np.ndarray
    hard: bool

    def take(self, starts: np.ndarray) -> "_Repeated":
        return replace(self, x=self.x[starts])

    def add_to(self, value: np.ndarray, slope: np.ndarray, x: np.ndarray) -> None:
        for share in self.step.expect(self.x, self.hard).shares:
            share.add_to(value, slope, x)
