"""Starts that give a state to the best candidates of partial EM."""

from functools import cached_property
from itertools import cycle, islice

import numpy as np

from pymc_em.optimize.starts.dense_clusters import may_have_dense_clusters
from pymc_em.optimize.starts.initializer import InitialAssignment
from pymc_em.optimize.starts.partial_em import PartialEM
from pymc_em.optimize.starts.split_merge import SplitMerge
from pymc_em.optimize.thresholds import CLOSE

CLUMP = "clump"
MOST_CELLS, MOST_COVARIATES = 12, 5
MOST_TURNS = 5


class Clumps:
    """Those of one component set in one fit."""

    def __init__(self, moves: SplitMerge):
        self.moves, self.initializer = moves, moves.initializer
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
        """For this state, or else for the next in turn whose place was not searched often."""
        if not self.are_possible:
            return []
        moves, objective = self.moves, self.initializer.objective
        memory, nat = self.initializer.candidates[moves.component_set], objective.weight_scale
        correlated = any(t.draw_size > 1 for t in objective.problem.terms if t.kind == "data")
        for freed in islice(self._turns, MOST_TURNS) if state is None else [state]:
            partial_em = PartialEM(moves.features, moves.r, freed, correlated)
            rest = memory.rest_with(partial_em.with_rest[-1], nat)
            if moves.rng.random() * (1 + rest.n_searches / 2) < 1:
                break
        gains, shares = partial_em.search(moves.rng, memory.known)
        close = shares[gains > partial_em.freed_gain - CLOSE * nat]
        return [
            moves.given(own, freed, CLUMP) for own in memory.untried(rest, close, moves.r.T, most)
        ]
