"""Starts that give a state to the best candidates of partial EM."""

from functools import cached_property
from itertools import cycle

import numpy as np

from pymc_em.optimize.starts.dense_clusters import may_have_dense_clusters
from pymc_em.optimize.starts.initializer import InitialAssignment
from pymc_em.optimize.starts.partial_em import PartialEM, distinct
from pymc_em.optimize.starts.split_merge import SplitMerge
from pymc_em.optimize.thresholds import CLOSE

CLUMP = "clump"
MOST_CELLS, MOST_COVARIATES = 12, 5
MOST_KNOWN = 60
"""So many candidates are carried from one fit's search to the next."""


class Clumps:
    """Those of one component set in one fit. None is proposed twice for the same state."""

    def __init__(self, moves: SplitMerge):
        self.moves, self.initializer = moves, moves.initializer
        self._tried: dict[int, np.ndarray] = {}
        """For each state that was freed: every state's shares of the sites, and its new ones."""
        pairs = zip(np.argsort(moves.mass).tolist(), cycle(np.argsort(moves.loss)[:3].tolist()))
        self._turns = cycle(state for pair in pairs for state in pair)
        """A small state may do better on nearly the same sites, even if the fit needs it."""

    @cached_property
    def are_possible(self) -> bool:
        own, features = self.moves.component_set, self.moves.features
        n_covariates = features.with_covariates.shape[1] - features.response.shape[1]
        return (
            n_covariates <= MOST_COVARIATES
            and may_have_dense_clusters(self.initializer.objective.problem, MOST_CELLS)
            and self.initializer.has_own_scale(own)
            and not own.sparse
        )

    def starts(self, most: int = 5, state: int | None = None) -> list[InitialAssignment]:
        """For this state, or else for the next in turn."""
        if not self.are_possible:
            return []
        moves, objective, clumps = self.moves, self.initializer.objective, self.initializer.clumps
        state = next(self._turns) if state is None else state
        correlated = any(t.draw_size > 1 for t in objective.problem.terms if t.kind == "data")
        partial_em = PartialEM(moves.features, moves.r, state, correlated)
        known = clumps.get(moves.component_set, moves.r.T[:0])
        gains, shares = partial_em.search(moves.rng, known)
        tried = self._tried.get(state, moves.r.T)
        shares = shares[gains > partial_em.freed_gain - CLOSE * objective.weight_scale]
        new = shares[distinct(shares, tried)[:most]]
        self._tried[state], known = np.concatenate([tried, new]), np.concatenate([new, known])
        clumps[moves.component_set] = known[distinct(known)[:MOST_KNOWN]]
        return [moves.given(own, state, CLUMP) for own in new]
