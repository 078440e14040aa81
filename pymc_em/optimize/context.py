"""An objective with what the search has learnt of its labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.coreset.choose import coreset
from pymc_em.optimize.degeneracy.explanations import fault_in_data
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.labelling import Labelling
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.rotations import count_rotations
from pymc_em.optimize.solvers.em import AcceleratedEM
from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.starts.effects import find_base_point, scattered
from pymc_em.settings import SearchOptions


@dataclass(frozen=True, eq=False)
class SearchContext(Labelling):
    """The search runs on `objective`: a coreset or an approximation, if that is quicker."""

    full: EMObjective
    """The objective of all the data, on which it ends."""

    @staticmethod
    def of(full: Objective, guided: bool = True) -> "SearchContext":
        small = coreset(full).approximated() if guided and not full.noisy else coreset(full)
        guide = EMObjective.prepare(small)
        x = full.space.constrain(guide.pooled)
        if small is not full and small.marginal.is_possible(x) and full.marginal.is_possible(x):
            return SearchContext(guide, guide.extended_to(full))
        prepared = guide if small is full else EMObjective.prepare(full)
        return SearchContext(prepared, prepared)

    @cached_property
    def unguided(self) -> "SearchContext":
        """The context that uses no approximation."""
        return SearchContext.of(self.full, guided=False)

    @cached_property
    def base_point(self) -> np.ndarray:
        """The point that starts are made from: all components alike, at the data's scale."""
        return (
            find_base_point(self.objective)
            if self.objective.problem.effects
            else self.objective.pooled
        )

    @cached_property
    def fault_in_data(self) -> str | None:
        return fault_in_data(self.objective, self.component_sets)

    @cached_property
    def has_sparse_prior(self) -> bool:
        """Whether the priors take the entries of some simplex, or some components, to zero."""
        objective, space = self.objective, self.objective.space
        if not objective.prior.factors:
            return False
        x = space.constrain(objective.pooled)
        powers = (x * objective.prior(x)[1])[space.places[space.where[TransformKind.SIMPLEX]]]
        return bool((powers < -1e-6).any()) or any(
            component_set.sparse for component_set in self.component_sets
        )

    @cached_property
    def n_params(self) -> int:
        """The free parameters, less the directions that the likelihood cannot see by design."""
        objective, rng = self.objective, np.random.default_rng(0)

        def point() -> np.ndarray:
            if objective.problem.effects:
                return scattered(objective, self.base_point, np.ones(1), rng)[0]
            draws = rng.normal(size=(1, objective.space.size))
            return objective.pooled + objective.random_moves(np.zeros(draws.size), draws)[0]

        has_loadings = objective.problem.effects or objective.loadings.any()
        return objective.space.n_free - (count_rotations(objective, point) if has_loadings else 0)

    def make_solver(
        self,
        objective: EMObjective,
        u: np.ndarray,
        runs: Sequence[Run],
        options: SearchOptions,
        observe: Callable[[Run], None],
    ) -> AcceleratedEM:
        return AcceleratedEM(objective, u, runs, options, observe)

    def is_plainly_proper(self, run: Run) -> bool:
        """Whether the run needs no diagnosis. Only a batch has a quicker way to tell."""
        return False

    def is_plainly_certified(self, run: Run) -> bool:
        """Whether the run needs no certificate, likewise."""
        return False
