"""Starts from the data: guess the labels, and let an M-step turn them into parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched

import numpy as np

from pymc_em.estep.contract import Posterior
from pymc_em.model.types.space import TransformKind
from pymc_em.mstep.newton import FD_STEP_IN_SE
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.labels.labelling import Labelling
from pymc_em.optimize.objective import START_MARGIN
from pymc_em.optimize.starts import effects, partitions
from pymc_em.optimize.starts.candidate_memory import CandidateMemory
from pymc_em.optimize.starts.features import clustering_features
from pymc_em.optimize.starts.segments import GOLDEN, SegmentStarts

RECIPES = (
    ("k-means", partitions.k_means, "response"),
    ("slices", partitions.slices, "response"),
    ("random centres", partitions.random_centres, "response"),
    ("by misfit", partitions.slices, "neg_logp"),
    ("k-means", partitions.k_means, "response"),
    ("random centres", partitions.random_centres, "response"),
)
WITH_COVARIATES = (
    *RECIPES[:2],
    ("slab", partitions.slab_and_planes, "with_covariates"),
    ("k-means", partitions.k_means, "with_covariates"),
    ("planes", partitions.planes, "with_covariates"),
    *RECIPES[2:4],
    ("slab", partitions.slab_and_planes, "with_covariates"),
    ("random centres", partitions.random_centres, "with_covariates"),
    ("planes", partitions.planes, "with_covariates"),
)
DIRECTIONS = (1, 0, 1, 0, -1)
"""Whether a start's states rise or fall with their data, as a model may make them, or neither."""
STATES_PER_SITE = 10
"""With more, as under a changepoint, the sites have no clusters and a softened start is all but
even. So most starts put each site in one place."""


@dataclass(frozen=True)
class InitialAssignment:
    """The responsibilities (site, state) in each component set, and where the M-step begins."""

    origin: str
    responsibilities: dict[ComponentSet, np.ndarray]
    u: np.ndarray


class Initializer:
    """Makes starts for one objective."""

    def __init__(self, labelling: Labelling, base_point: np.ndarray, rng: np.random.Generator):
        self.labelling, self.objective = labelling, labelling.objective
        self.component_sets = sets = labelling.component_sets
        self.base_point, self.rng, self.n_made = base_point, rng, 0
        problem, x = self.objective.problem, self.objective.space.constrain(base_point)
        pooled = self.objective.marginal.posterior(x) if sets else Posterior(np.empty(0))
        self.features = {own: clustering_features(problem, own, pooled) for own in sets}
        self.candidates = {own: CandidateMemory(self.features[own].weights) for own in sets}
        self.segments = {
            own: SegmentStarts(problem, own, self.features[own], pooled)
            for own in sets
            if all(label.times is not None for label in own.labels)
        }

    def fresh(self) -> InitialAssignment:
        """The next in a cycle of recipes. Each component set takes another, so they differ."""
        responsibilities, names = {}, []
        for number, own in enumerate(self.component_sets):
            features, segments = self.features[own], self.segments.get(own)
            recipes = WITH_COVARIATES if features.has_covariates else RECIPES
            turn = self.n_made + (number and int(self.rng.integers(len(recipes))))
            name, partition, kind = recipes[(turn // 2 if segments else turn) % len(recipes)]
            # A sparse prior leaves the number of components open, and few are likelier than many.
            used = round(own.n_states ** (1 - own.sparse * (GOLDEN * self.n_made % 1)))
            found = partition(self.rng, getattr(features, kind), features.weights, used)
            if direction := DIRECTIONS[turn % len(DIRECTIONS)]:
                found = found[:, features.order_of(found)[::direction]]
            if segments:
                name, found = segments.vary(self.rng, turn, name, found)
            responsibilities[own] = np.zeros((own.n_states, len(found))).T
            responsibilities[own][:, :used] = self.softened(found)
            if self.n_made % 3 and own.n_states > STATES_PER_SITE * len(found):
                name, responsibilities[own] = "place", self._at_places(own, turn, len(found))
            names.append(name)
        shift = self.objective.shifts[self.n_made % len(self.objective.shifts)]
        self.n_made += 1
        return InitialAssignment(names[0], responsibilities, self._fresh_point + shift)

    def _at_places(self, component_set: ComponentSet, turn: int, n_sites: int) -> np.ndarray:
        """Each site in one state. They crowd at the ends, where the optima lie closest."""
        angles = np.pi * (GOLDEN * (turn - turn // 3) + self.rng.uniform(0, 0.02, (n_sites, 1)))
        places = np.sin(angles % np.pi / 2) ** 2 * component_set.n_states // 1
        return 1.0 * (np.arange(component_set.n_states) == places)

    @cached_property
    def _fresh_point(self) -> np.ndarray:
        """The base point, with any sticks broken near their end, which is where unused ones stay.

        A truncated process needs that for its weights to sum to one, and a concentration that is
        estimated needs it to stay sparse.
        """
        space, u = self.objective.space, self.base_point
        if not (sparse := [own.weights for own in self.component_sets if own.sparse]):
            return u
        sticks = np.any(sparse, 0)[space.places] & (space.scale == TransformKind.LOGIT)
        ends = (np.where(sticks, side * START_MARGIN, u) for side in (1, -1) if sticks.any())
        return next((e for e in ends if self.objective.marginal.is_possible(space.constrain(e))), u)

    def responsibilities(self, posterior: Posterior) -> dict[ComponentSet, np.ndarray]:
        """Those of a fit, as a start holds them."""
        found = posterior.probabilities
        return {s: np.vstack([found[v.name] for v in s.labels]) for s in self.component_sets}

    def untied(self, assignment: InitialAssignment) -> InitialAssignment:
        """The start from a few standard errors away: equal values sit on the kink of a sort."""
        if not (newton := self.objective.m_step.newton):
            return assignment
        errors = newton.has_units * newton.fd_steps / FD_STEP_IN_SE
        return replace(assignment, u=assignment.u + 3 * errors * self.rng.normal(size=len(errors)))

    def has_own_scale(self, component_set: ComponentSet) -> bool:
        """Whether a state may have a spread of its own, with which it would collapse on one row."""
        space = self.objective.space
        data = (term for term in self.objective.problem.terms if term.kind == "data")
        scales = component_set.own[:, space.places[self.objective.scales]]
        return bool(scales.any()) and any(term.continuous or term.response is None for term in data)

    def softened(self, responsibilities: np.ndarray) -> np.ndarray:
        """Give each state a fraction of one more row, spread over all: none starts collapsed."""
        return responsibilities + 10 ** self.rng.uniform(-3, -0.5) / len(responsibilities)

    def points(self, starts: Sequence[InitialAssignment]) -> np.ndarray:
        """The point `u` of each start."""
        if len(starts) > (size := self.objective.batch_size) and not self.objective.problem.effects:
            return np.concatenate([self.points(own) for own in batched(starts, size)])
        labels: dict[str, np.ndarray] = {}
        space, u = self.objective.space, np.stack([start.u for start in starts])
        for own in self.component_sets:
            stacked = np.array([start.responsibilities[own].T for start in starts]).mT  # As tables.
            shares = own.weights[space.places] & (space.scale == TransformKind.SIMPLEX)
            if own.sparse and shares.sum() == own.n_states:
                # Q has no bound at the prior's pole, so an M-step hardly moves the other weights.
                mass = self.features[own].weights @ stacked
                u[:, shares] = np.log(mass / mass.max(1, keepdims=True) + 1e-12)
            ends = np.cumsum([label.size for label in own.labels])[:-1]
            labels.update(zip((label.name for label in own.labels), np.split(stacked, ends, 1)))
        u = self.objective.start_from(labels, u)
        if self.objective.problem.effects:
            return effects.refined(self.objective, labels, u, self.rng)
        return u

    def logps(self, starts: Sequence[InitialAssignment]) -> np.ndarray:
        """The objective at each start, which costs far less than a climb."""
        return self.objective.logps(self.points(starts))

    def scattered(self, count: int) -> np.ndarray:
        """Without labels: points around the pooled fit, the first on it if that is a peak."""
        objective, space = self.objective, self.objective.space
        u, typical = objective.pooled, space.unconstrain(objective.model_graph.typical)
        plain = space.scale == TransformKind.IDENTITY
        size = np.where(
            plain, np.abs(u - typical) + 0.1 * np.abs(u[plain]).max(initial=0) + (u == 0), 1
        )
        spread = self.rng.uniform(0.1, 1, (count, 1))
        if not (self.n_made or objective.loadings.any()):
            spread[0] = 0
        shifts = objective.shifts.take(self.n_made + np.arange(count), 0, mode="wrap")
        self.n_made += count
        if objective.problem.effects:
            return shifts + effects.scattered(objective, self.base_point, spread[:, 0], self.rng)
        moves = objective.random_moves(size, spread * self.rng.normal(size=(count, len(u))))
        return objective.off_boundary(u + moves)
