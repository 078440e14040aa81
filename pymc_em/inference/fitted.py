"""A result joined again with the model that it came from."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.em import EM, estimator_of
from pymc_em.estimator import Estimator
from pymc_em.inference.curvature import ObservedInformation, observed_information
from pymc_em.inference.edges import along_edge, at_likelihood_edge
from pymc_em.optimize.degeneracy.diagnosis import diagnose
from pymc_em.optimize.degeneracy.infinite import find_infinite
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.results.migration import changed_priors
from pymc_em.results.stored import store_target, stored_point, stored_target
from pymc_em.settings import ModelOptions, SearchOptions

type ModelLike = pm.Model | EM | Estimator | None
ORDER_BINDS = 1e-3
"""An ordered transform that keeps the fit this many nats short is part of the problem."""
INSTEAD_OF_REFITS = "At that size `standard_errors` and BIC are accurate, and cost a few passes."
INSTEAD_OF_MCMC = "At that size `laplace` gives draws for the cost of a few passes."


class MismatchError(ValueError):
    """The result is not a fit of this model to the data that it holds now."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fit, with an analysis of its model under the settings that it was fitted with."""

    idata: xr.DataTree
    estimator: Estimator
    analysis: Analysis
    x: np.ndarray
    """The estimate."""

    @property
    def hard(self) -> bool:
        return self.idata["fit_settings"].attrs["assignment"] == "hard"

    def check_data(self) -> None:
        """Refuse a model under which the estimate has another likelihood than the fit found."""
        result = self.idata["optimizer_result"]
        now, error = self.analysis.marginal.log_likelihood(self.x)
        then = float(result["log_likelihood"])
        if np.isnan(then) and not (self.hard or self.analysis.context.has_sparse_prior):
            # An undecided Potential leaves only the objective to compare.
            then = float(result["objective"]) - self.analysis.model_graph.prior(self.x)[0]
        noise = np.hypot(error, float(result.to_dataset().get("log_likelihood_mcse", 0)))
        if not (np.isnan(then) or np.isclose(now, then, rtol=1e-7, atol=5e-3 + 10 * noise)):
            raise MismatchError(
                f"The estimate has a log-likelihood of {now:.3f} under this model, but {then:.3f} "
                "in the fit, so the model or its data have changed. Pass the model with the data "
                "that it was fitted to (as an EM, if they came through `data=`), or fit again."
            )

    def check_soft(self) -> None:
        if self.hard:
            raise ValueError(
                'A fit with assignment="hard" is not at a maximum of the likelihood, so the '
                "curvature says nothing of its error. Use `bootstrap`, or fit with the default."
            )

    def curvature(self) -> ObservedInformation:
        """The curvature of the fit's own objective at the estimate."""
        self.check_soft()
        self.check_data()
        if changed := changed_priors(self.idata, self.estimator.model):
            raise MismatchError(
                f"This result took the density of '{changed[0]}' on its Cholesky factor, so it is "
                "not at the mode of the standard deviations and correlations. Refit it, with "
                "`pymc_em.fit(initvals=idata)`."
            )
        objective: Objective = self.analysis.objective
        if on_edge := at_likelihood_edge(objective, self.x):
            return on_edge
        ordered = self.analysis.model_graph.ordered_space
        found = observed_information(objective, self.x, self.emptied)
        if ordered is not None and (found.saddle or found.gain > ORDER_BINDS):
            objective = objective.in_space(ordered)
            found = observed_information(objective, self.x)
        if objective.prior.support.factors and (found.saddle or found.gain > ORDER_BINDS):
            return along_edge(objective, found)
        return self.with_infinite(found)

    def with_infinite(self, found: ObservedInformation) -> ObservedInformation:
        """An infinite estimate has no curvature, but it is on a boundary and not on a ridge."""
        if found.sampled or not (len(found.null_space) or (found.held != "").any()):
            return found
        infinite = find_infinite(self.analysis.objective, self.x)
        return replace(found, infinite=infinite) if infinite.positions.size else found

    @cached_property
    def emptied(self) -> np.ndarray:
        """The coordinates of components that a sparse prior emptied."""
        context, u = self.analysis.context, self.analysis.space.unconstrain(self.x)
        if not context.has_sparse_prior:
            return np.empty(0, int)
        x = self.analysis.space.constrain(u)
        run = Run("fit", [x], u=u, grad=np.zeros_like(u), status=Status.CONVERGED)
        return diagnose(context.objective, context.component_sets, run).unused


def require_fit(idata: xr.DataTree) -> None:
    """Refuse anything but the result of a fit."""
    if not isinstance(idata, xr.DataTree) or {"optimizer_result", "fit_settings"} - {*idata}:
        raise ValueError(
            "This is not a result of pymc_em.fit, which has the groups `optimizer_result` and "
            "`fit_settings`. For draws, use ArviZ."
        )


def require_in_memory(analysis: Analysis, what: str, instead: str = INSTEAD_OF_REFITS) -> None:
    """Refuse a model whose data are read in blocks."""
    if analysis.in_blocks:
        raise ValueError(f"{what} needs the data in the model, not in `data=`. {instead}")


def resolve(idata: xr.DataTree, model: ModelLike = None, **changes: Any) -> Fitted:
    """Join a result with `model`. `changes` replace stored settings, such as the objective."""
    require_fit(idata)
    estimator = matching_estimator(idata, model, **changes)
    point, parameters = stored_point(idata), estimator.analysis.layout.parameters
    for name, parameter in parameters.items():
        if name not in point or point[name].shape != parameter.shape:
            raise MismatchError(
                f"The result has no '{name}' of shape {parameter.shape}, so it is not a fit of "
                "this model."
            )
    return Fitted(idata, estimator, estimator.analysis, estimator.analysis.layout.pack(point))


def matching_estimator(idata: xr.DataTree, model: ModelLike = None, **changes: Any) -> Estimator:
    """One with the result's settings: that of `model`, if it is an `EM` that has them."""
    graph = model.model if isinstance(model, EM | Estimator) else pm.modelcontext(model)
    settings, stored = vars(stored_target(idata, graph)) | changes, idata["fit_settings"].attrs
    for name in json.loads(stored["parameters"]):
        if name not in graph.named_vars:
            raise MismatchError(f"The model has no '{name}', so the result is not a fit of it.")
    if not isinstance(model, EM | Estimator):
        return Estimator(graph, ModelOptions(**settings))
    estimator = estimator_of(model)
    target, plain = estimator.target, ("objective", "e_step", "freq_weights")
    if target.freq_weights is not None and settings["freq_weights"] is not None:
        target = estimator.analysis.target  # It has them in the order of the units.
    if all(np.array_equal(getattr(target, name), settings[name]) for name in plain):
        own = store_target(estimator.analysis, SearchOptions()).attrs
        fixed = stored["fixed"] if settings["fixed"] else "{}"
        roles = settings["potentials"].items() <= json.loads(own["potentials"]).items()
        if own["latent"] == stored["latent"] and own["fixed"] == fixed and roles:
            return estimator
    return estimator.with_target(**settings)
