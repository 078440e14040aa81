"""Quantile residuals: each observation's place in its distribution, given the ones before it."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.draws import draw_latents
from pymc_em.inference.draws import spawn_seeds
from pymc_em.inference.fitted import ModelLike, require_fit, require_in_memory
from pymc_em.inference.prediction.observed import Observed
from pymc_em.inference.prediction.one_step_ahead import condition_on_earlier
from pymc_em.inference.prediction.predictor import Predictor
from pymc_em.model.scenario.axes import locate
from pymc_em.model.scenario.future import time_axes
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.results.datasets import as_dataset, labelled
from pymc_em.results.predictive.observation import fit_at


def residuals(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Quantile residuals, which are independent and standard normal if the model is right.

    Each is the normal quantile of an observation's distribution function, given the earlier
    observations that share a latent with it: one step ahead in a series, and given the earlier
    rows of its group. Discrete and censored values get a random place within their jump.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    xarray.Dataset
        A variable for each observed one, with NaN where that is missing. The attribute ``given``
        is "earlier observations". Where those cannot be conditioned on, as under a sampled E-step,
        it is "a draw of the latents": the residuals are then standard normal too, but show less.

    Examples
    --------
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Flat("mu"), 2, observed=[1.0, 3.0, 8.0])
    ...     idata = pymc_em.fit(random_seed=0, progressbar=False)
    ...     found = pymc_em.residuals(idata)
    >>> found["y"].values.round(2)
    array([-1.5, -0.5,  2. ])
    """
    return residuals_and_means(idata, model, random_seed, progressbar)[0]


def residuals_and_means(
    idata: xr.DataTree, model: ModelLike, random_seed: Any, progressbar: bool
) -> tuple[xr.Dataset, xr.Dataset, dict[str, int]]:
    """The residuals, the means of their distributions, and the axis of time of each series."""
    require_fit(idata)
    # A stream of its own, in case the data were simulated from the same seed.
    rng = np.random.default_rng(spawn_seeds(np.random.default_rng(random_seed), 1))
    predictor = Predictor.of(idata, model)
    estimator, (x,) = predictor.estimator, predictor.x
    require_in_memory(
        estimator.analysis, "residuals", "Fit a sample of the rows to check the model."
    )
    problem, method = estimator.analysis.problem, estimator.target.e_step
    with estimator.working():
        scenario = Scenario(predictor.model, predictor.sources, problem)
        names = set(predictor.observed) - {latent.name for latent in problem.latents}
        sources = [source for source in predictor.sources if source.name in names]
        if not sources:
            raise UnsupportedModelError(
                "The model has no observed variable, so it has no residuals. Write its likelihood "
                "as a distribution, and not as a Potential."
            )
        variables = [Observed(scenario, source, rng) for source in sources]
        for variable in variables:
            if not variable.slots:
                variable.record(x, None)
        shared, given = [v for v in variables if v.slots and v.draws.size], "earlier observations"
        if shared and not condition_on_earlier(estimator.analysis, shared, x, progressbar):
            given, drawn = "a draw of the latents", draw_latents(problem, x[None], rng, method)
            for variable in shared:
                variable.record(x, fit_at(variable.term_of(slice(None)), drawn))
    found = [
        as_dataset(
            {
                s.name: labelled(estimator.model, s.name, v.found[which].T.reshape(s.shape), s.dims)
                for s, v in zip(sources, variables)
            }
        )
        for which in range(2)
    ]
    axes = time_axes(predictor.sources, problem, 1)
    times = {s.name: place for s in sources for place in locate(axes, s.shape, s.dims)}
    return found[0].assign_attrs(given=given), found[1], times
