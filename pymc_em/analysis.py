"""A model as analysed for the data that it holds now: from the graph to what a search needs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pymc as pm

from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.contract import MakeMarginal, Marginal, Posterior
from pymc_em.estep.undetermined import improper_latents, refuse_undetermined
from pymc_em.model.covariates import nan_covariate
from pymc_em.model.drawn import split_for_e_step
from pymc_em.model.model_graph import read_model
from pymc_em.model.parameters.labelled import by_unit
from pymc_em.model.parameters.points import read_values
from pymc_em.model.types.variables import first_row
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.order import keep_needed_order
from pymc_em.optimize.pooling import ruled_out_states
from pymc_em.settings import ModelOptions


class Analysis:
    """The model graph, the problem with all of its units, and the context of those that count."""

    in_blocks = False
    """Whether the data are read in blocks, so that `problem` holds only a sample of them."""
    data_note = ""
    """What a description must add about the data."""

    def __init__(
        self,
        model: pm.Model,
        target: ModelOptions,
        make_marginal: MakeMarginal,
        keep_leaves: bool = False,
    ):
        self.model, self.make_marginal = model, make_marginal
        self.model_graph = read_model(model, target, keep_leaves)
        self.problem = split_for_e_step(self.model_graph, target, model)
        weights = by_unit(target.freq_weights, self.problem.units, model)
        self.target = replace(target, freq_weights=weights)
        whole = Objective.of(self.model_graph, self.problem, make_marginal)
        self.model_graph = keep_needed_order(whole)
        self.whole = replace(whole, model_graph=self.model_graph)
        self.space, self.layout = self.model_graph.space, self.model_graph.layout
        counts = self.problem.units.weights > 0
        self._counted = self.whole if counts.all() else self.whole.on_units(np.flatnonzero(counts))

    @property
    def marginal(self) -> Marginal:
        """The E-step over the units of positive weight."""
        return self._counted.marginal

    @property
    def integrated(self) -> tuple[str, ...]:
        """The names that `latent=` would have to list for the same analysis."""
        free = {rv.name for rv in self.model.free_RVs}
        names = [v.name for v in self.problem.latents if not v.is_label and v.name in free]
        return (*names, *self.model_graph.leaves)

    @cached_property
    def with_leaves(self) -> "Analysis | None":
        """An analysis that also describes the latents that no data depend on, if an E-step can."""
        if not self.model_graph.leaves:
            return self
        target = replace(self.target, latent=self.integrated, freq_weights=None)
        try:
            whole = Analysis(self.model, target, self.make_marginal, keep_leaves=True)
        except UnsupportedModelError:
            return None
        # Their moments are not worth sampling a model that needs no sampling.
        if whole.marginal.traits.noisy and not self.marginal.traits.noisy:
            return None
        flat = set(improper_latents(whole.model_graph)) & set(self.model_graph.leaves)
        return None if flat else whole

    @property
    def objective(self) -> EMObjective:
        """The units of positive weight, on which every fit ends."""
        return self.context.full

    @cached_property
    def context(self) -> SearchContext:
        """Where the search runs. Data that no point makes possible are refused here."""
        traits = self.marginal.traits
        if improper_latents(self.model_graph) and (traits.needs_mode or traits.noisy):
            self._refuse_without_mode()
        context = SearchContext.of(self._counted)
        x = self.space.constrain(context.full.pooled)
        if context.objective is context.full and not self.marginal.is_possible(x):
            self._refuse_impossible(x)
        if improper_latents(self.model_graph) and not context.full.noisy:
            refuse_undetermined(self.model_graph, self.posterior(x), possible=True)
        return context

    @property
    def may_sample_instead(self) -> bool:
        """Whether the E-step is an approximation that the user did not ask for, and may fail."""
        return not self.target.e_step and self.marginal.traits.needs_mode

    @property
    def every_unit(self) -> EMObjective:
        """`whole` with the M-step of the fit, for refits to other weights or other data."""
        return self.objective.extended_to(self.whole)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        """The latents of every unit, those of zero weight too."""
        return self.whole.marginal.posterior(x, hard)

    def read_point(self, point: Mapping[Any, Any], argument: str = "point") -> np.ndarray:
        """`x` for a point that names every parameter which is not fixed."""
        known = {k: v for k, v in point.items() if getattr(k, "name", k) in self.layout.parameters}
        x = self.space.with_fixed(read_values(argument, known, self.layout, self.space.supports))
        for name, at in self.layout.slices.items():
            if np.isnan(x[at]).any():
                raise ValueError(f"{argument} has no value for '{name}'.")
        return x

    def _refuse_without_mode(self) -> None:
        """A latent that the data leave open has no mode, which chains would never notice."""
        rough, x = self.marginal.approximation() or self.marginal, self.model_graph.typical
        if not (rough.traits.noisy or rough.is_possible(x)):
            posterior = rough.posterior(x)
            if all((fit.elements > -np.inf).any(-2).all() for fit in posterior.fits):
                refuse_undetermined(self.model_graph, posterior, possible=False)

    def _refuse_impossible(self, x: np.ndarray) -> NoReturn:
        """Name the first value that no state of the latents can produce."""
        for name, flags in ruled_out_states(self.whole, x):
            if flags.all():
                raise ValueError(
                    f"No state of '{name}' is possible. Its probabilities must be at least 0 and "
                    "add up to 1: use a Dirichlet, or divide them by their sum."
                )
        posterior = self.posterior(x)
        for fit in posterior.fits:
            term = fit.term
            counted = self.problem.row_weights(self.problem.terms.index(term)) > 0
            ruled_out = ~(fit.elements > -np.inf).any(-2) & counted
            if ruled_out.any():
                raise ValueError(self._outside(term.name, term.unfolded(ruled_out)))
        refuse_undetermined(self.model_graph, posterior, possible=False)
        if self.marginal.traits.needs_mode:
            names = " and ".join(repr(effect.name) for effect in self.problem.effects)
            raise UnsupportedModelError(
                f"Laplace's approximation found no smooth mode of {names}: it may lie on a kink, "
                'or against a bound that the data set. Pass e_step="sampled".'
            )
        unit = int(np.argmin(np.nan_to_num(posterior.unit_log_likelihood, nan=-np.inf)))
        part = next(part for part in self.problem.units.parts if unit < part.units.stop)
        raise ValueError(
            f"The data of '{part.name}' are impossible in unit {unit - part.units.start}, whatever "
            "its latents are. Check that unit, and any `fixed` values and zero probabilities."
        )

    def _outside(self, name: str, flags: np.ndarray) -> str:
        data = next((s.data for s in self.model_graph.sources if s.name == name), None)
        known = data is not None and data.shape[: flags.ndim] == flags.shape
        value = f" is {data[flags][0]}" if known and data is not None else " is impossible"
        return (
            f"'{name}'{value} at {first_row(flags)}, outside the support of its distribution, or "
            "its parameters are not valid there. Correct the value, make it NaN, or change the "
            f"model. {nan_covariate(self.model_graph, name) or ''}"
        ).strip()
