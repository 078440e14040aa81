"""Starts from the data: guess the labels, and let an M-step turn them into parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_em.mstep.newton import TARGET_NUDGE
from pymc_em.search.labels.families import Family
from pymc_em.search.starts import effects, partitions
from pymc_em.search.starts.clumps import Clumps, may_clump
from pymc_em.search.starts.stretches import Stretches
from pymc_em.search.starts.views import Views, make_views
from pymc_em.search.terrain import Terrain
from pymc_em.structure.parameters.space import Scale

RECIPES = (
    ("k-means", partitions.k_means, "response"),
    ("slices", partitions.slices, "response"),
    ("random centres", partitions.random_centres, "response"),
    ("k-means", partitions.k_means, "with_covariates"),
    ("planes", partitions.planes, "with_covariates"),
    ("by misfit", partitions.slices, "misfit"),
    ("random centres", partitions.random_centres, "with_covariates"),
    ("k-means", partitions.k_means, "response"),
    ("random labels", partitions.at_random, "response"),
    ("planes", partitions.planes, "with_covariates"),
)


@dataclass(frozen=True)
class Seed:
    """The shares (site, state) of each family's sites, and the point that the M-step leaves."""

    origin: str
    shares: dict[Family, np.ndarray]
    u: np.ndarray


class Seeder:
    """Makes starts for one landscape."""

    def __init__(self, terrain: Terrain, rng: np.random.Generator):
        landscape, families = terrain.landscape, terrain.families
        self.terrain, self.landscape, self.families = terrain, landscape, families
        self.rng, self.n_made = rng, 0
        pooled = landscape.e_step.posterior(landscape.space.natural(terrain.centre))
        self.views = {f: make_views(landscape.problem, f, pooled) for f in families}
        self.stretches = {
            family: Stretches(landscape.problem, family, self.views[family], pooled)
            for family in families
            if all(label.times is not None for label in family.labels)
        }

    @cached_property
    def clumps(self) -> dict[Family, Clumps]:
        if not may_clump(self.landscape.problem):
            return {}
        return {family: Clumps(views) for family, views in self.views.items()}

    def fresh(self) -> Seed:
        """The next in a cycle of recipes. Families take different ones, so their labels differ."""
        shares, names = {}, []
        for number, family in enumerate(self.families):
            turn = self.n_made + (number and int(self.rng.integers(len(RECIPES))))
            stretches = self.stretches.get(family)
            name, partition, view = RECIPES[(turn // 2 if stretches else turn) % len(RECIPES)]
            views = self.views[family]
            used = family.n_states
            if family.sparse and self.n_made % 2:
                used = int(self.rng.integers(1, used + 1))
            found = partition(self.rng, getattr(views, view), views.weights, used)
            if stretches:
                name, found = stretches.vary(self.rng, turn, name, found)
            found = self.softened(found, views)
            shares[family] = np.pad(found, ((0, 0), (0, family.n_states - used)))
            names.append(name)
        self.n_made += 1
        return Seed(names[0], shares, self.terrain.centre)

    def untied(self, seed: Seed) -> Seed:
        """The seed from a few standard errors away: equal values sit on the kink of a sort."""
        if not (newton := self.landscape.m_step.newton):
            return seed
        errors = newton.has_units * newton.nudges / TARGET_NUDGE
        return replace(seed, u=seed.u + 3 * errors * self.rng.normal(size=len(errors)))

    def softened(self, shares: np.ndarray, views: Views) -> np.ndarray:
        """Give each state a fraction of one more row, spread over all: none starts collapsed."""
        return shares + 10 ** self.rng.uniform(-3, -0.5) / len(views.weights)

    def points(self, seeds: Sequence[Seed]) -> np.ndarray:
        """The start `u` for each seed."""
        labels: dict[str, np.ndarray] = {}
        for family in self.families:
            shares = np.stack([seed.shares[family] for seed in seeds])
            ends = np.cumsum([label.size for label in family.labels])[:-1]
            labels.update(zip((label.name for label in family.labels), np.split(shares, ends, 1)))
        u = self.landscape.from_seeds(labels, np.stack([seed.u for seed in seeds]))
        if effects.has_effects(self.landscape):
            return effects.refined(self.landscape, labels, u, self.rng)
        return u

    def scattered(self, count: int) -> np.ndarray:
        """For a model with no labels: points around the pooled fit, the first of them on it."""
        landscape, space = self.landscape, self.landscape.space
        u, typical = landscape.pooled, space.unconstrained(landscape.blueprint.typical)
        plain = space.scale == Scale.IDENTITY
        size = np.where(
            plain, np.abs(u - typical) + 0.1 * np.abs(u[plain]).max(initial=0) + (u == 0), 1
        )
        spread = (
            self.rng.uniform(0.1, 1, (count, 1)) * (self.n_made + np.arange(count) > 0)[:, None]
        )
        self.n_made += count
        if effects.has_effects(landscape):
            return effects.scattered(landscape, self.terrain.centre, spread[:, 0], self.rng)
        return landscape.off_boundary(u + spread * size * self.rng.normal(size=(count, len(u))))
