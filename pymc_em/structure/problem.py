"""The complete-data likelihood, split into terms and units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_em.structure.blueprint import Blueprint
from pymc_em.structure.elimination import Plan, plan_elimination
from pymc_em.structure.lowering.slots import Slot
from pymc_em.structure.sample_size import count_units
from pymc_em.structure.space import Layout
from pymc_em.structure.terms import Term, lower_factor
from pymc_em.structure.units import Units, find_units
from pymc_em.structure.variables import Latent


@dataclass(frozen=True, eq=False)
class Problem:
    """What an E-step works on. It holds no PyMC model, and a subset of it is a problem too."""

    layout: Layout
    latents: tuple[Latent, ...]
    terms: tuple[Term, ...]
    units: Units

    @property
    def labels(self) -> list[Latent]:
        return [latent for latent in self.latents if latent.is_label]

    @cached_property
    def plan(self) -> Plan:
        return plan_elimination(self.terms, self.latents, self.units)

    def row_weights(self, term: int) -> np.ndarray:
        return self.units.weights[self.units.of_rows[term]]

    def site_weights(self, latent: Latent) -> np.ndarray:
        return self.units.weights[self.units.of_sites[latent.name]]

    def subset(self, units: np.ndarray, weights: np.ndarray | None = None) -> "Problem":
        """The problem on these units, in rising order, with their own weights or new ones."""
        renumbered = np.full(len(self.units), -1)
        renumbered[units] = np.arange(len(units))
        latents, sites, of_sites = {}, {}, {}
        for latent in self.latents:
            site_units = renumbered[self.units.of_sites[latent.name]]
            if (kept := site_units >= 0).any():
                value = pt.tensor(latent.name, dtype=latent.value.dtype, shape=(int(kept.sum()),))
                times = None if latent.times is None else latent.times[kept]
                latents[latent] = replace(
                    latent,
                    value=value,
                    dims=None,
                    times=times,
                    domain=latent.domain.take(kept),
                )
                of_sites[latent.name] = site_units[kept]
            sites[latent] = np.append(np.cumsum(kept) - 1, -1)

        def moved(slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
            return tuple(
                Slot(latents.get(s.latent, s.latent), sites[s.latent][s.sites]) for s in slots
            )

        terms, of_rows = [], []
        for term, row_units in zip(self.terms, self.units.of_rows):
            if (rows := np.flatnonzero(renumbered[row_units] >= 0)).size:
                term = term.take(rows)
                terms.append(replace(term, labels=moved(term.labels), effects=moved(term.effects)))
                of_rows.append(renumbered[row_units[rows]])
        weights = self.units.weights[units] if weights is None else weights
        return Problem(
            self.layout,
            tuple(latents.values()),
            tuple(terms),
            Units(tuple(of_rows), of_sites, weights),
        )

    def count_units(self) -> tuple[float, float]:
        """The number of units with any data, and the sample size for BIC."""
        return count_units(self.terms, self.latents, self.units)


def split_into_units(
    blueprint: Blueprint, freq_weights: Any = None, lower: Callable[..., Term] = lower_factor
) -> Problem:
    """Lower each factor and find the units."""
    parameters, latents = list(blueprint.layout.parameters.values()), blueprint.latents
    factors = [factor for factor in blueprint.factors if 0 not in factor.logp.type.shape]
    terms = tuple(lower(factor, parameters, latents) for factor in factors)
    dims = {source.name: source.dims for source in blueprint.sources}
    return Problem(blueprint.layout, latents, terms, find_units(terms, latents, dims, freq_weights))
