"""Draws from the Gaussian approximation."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.errors import UncertaintyWarning
from pymc_em.inference.curvature import BOUNDARY, ObservedInformation, observed_information
from pymc_em.inference.draws import draws_tree
from pymc_em.inference.edges import EdgeInformation, at_likelihood_edge
from pymc_em.inference.fitted import Fitted, ModelLike, resolve
from pymc_em.inference.latent_draws import wanted_latents
from pymc_em.inference.uncertainty.jacobian import find_modes, with_jacobian
from pymc_em.inference.uncertainty.sandwich import with_covariance
from pymc_em.inference.uncertainty.scalars import Parameters
from pymc_em.inference.uncertainty.standard_errors import explain
from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.settings import SearchOptions, check_count


def laplace(
    idata: xr.DataTree,
    draws: int = 1000,
    model: ModelLike = None,
    *,
    var_names: Sequence[Any] | None = None,
    cov: str = "observed",
    cluster: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw from a Gaussian on the unconstrained scale, so that every draw is in the support.

    Under "mle" it is centred on the estimate. Under "map" it approximates the posterior, and is
    centred on the nearby mode that includes the Jacobian terms.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    draws : int
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    var_names : list of names or variables, optional
        The latents to draw, each given its draw of the parameters and the data. By default, those
        of groups and fields, and not those of single rows or steps.
    cov : {"observed", "sandwich"}
    cluster : array, optional
        As for `standard_errors`.
    random_seed : int or Generator, optional
    progressbar : bool
        Accepted as by the other functions that draw. There is no loop to show.

    Returns
    -------
    xarray.DataTree
        With the draws as one chain in ``posterior``. They do not move along directions that are
        on a boundary or not identified; the ``note`` attribute and a warning name those.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> draws = pymc_em.laplace(idata, 1000, model, random_seed=0)
    >>> round(draws.posterior["mu"].std().item(), 1)
    0.5
    """
    check_count("draws", draws)
    fitted = resolve(idata, model)
    latents, rng = wanted_latents(fitted, var_names), np.random.default_rng(random_seed)
    with fitted.estimator.working():
        gaussian = with_covariance(fitted, _gaussian(fitted), cov, cluster)
        if not gaussian.at_maximum:
            raise ValueError(
                "The objective still rises from the estimate, so no Gaussian fits there. Fit to "
                "convergence first."
            )
        space = gaussian.space
        noise = rng.standard_normal((draws, len(gaussian.root)))
        x = space.constrain(space.bounded(gaussian.u + noise @ gaussian.root))
        held = space.places[(gaussian.held == BOUNDARY) & (space.scale != TransformKind.OTHER)]
        exact = held[np.isin(fitted.x[held], (0, 1))]
        x[:, exact] = fitted.x[exact]
        note = explain(fitted, Parameters(gaussian).reasons)
        tree = draws_tree(fitted, x, latents, rng, method="laplace", note=note)
    if note:
        message = f"The spread of some draws is no measure of their uncertainty. {note}"
        warnings.warn(message, UncertaintyWarning, stacklevel=2)
    return tree


def _gaussian(fitted: Fitted) -> ObservedInformation:
    fitted.check_soft()
    fitted.check_data()
    analysis = fitted.analysis
    ordered = analysis.model_graph.ordered_space
    if fitted.emptied.size:
        # The Jacobian would revive them, with log-weights that are nothing like Gaussian.
        return fitted.curvature()
    if on_edge := at_likelihood_edge(analysis.objective, fitted.x):
        return on_edge
    if analysis.objective.prior.support.factors:
        if isinstance(found := fitted.curvature(), EdgeInformation):
            return found
    if analysis.target.objective == "map":
        return _at_posterior_mode(fitted)
    objective = analysis.objective.in_space(ordered or analysis.space)
    return fitted.with_infinite(observed_information(objective, fitted.x))


def _at_posterior_mode(fitted: Fitted) -> ObservedInformation:
    """The Gaussian at the mode that lies uphill from the estimate. It keeps ordered transforms."""
    objective = with_jacobian(fitted.analysis)
    if objective.noisy:
        return _after_newtons_step(objective, fitted.x)
    (run,) = find_modes(objective, fitted.x[None], SearchOptions())
    return observed_information(objective, run.points[-1] if run.points else fitted.x)


def _after_newtons_step(objective: Objective, x: np.ndarray) -> ObservedInformation:
    """A search would need new draws at every point."""
    found = observed_information(objective, x)
    score = LocalObjective(objective, found.u, np.empty(0, int)).score
    return replace(found, u=found.u + found.covariance @ score, gain=0.0)
