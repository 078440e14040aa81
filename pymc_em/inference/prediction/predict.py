"""Predict observations and Deterministics, for the fitted rows or for new ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import xarray as xr

from pymc_em.inference.fitted import ModelLike, require_in_memory
from pymc_em.inference.prediction.predictor import Predictor, predictive_of
from pymc_em.model.scenario.axes import changed_axes, read_data
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.model.types.term import CoupledError
from pymc_em.results.datasets import as_dataset, labelled


def predict(
    idata: xr.DataTree,
    data: Mapping[Any, Any] | None = None,
    *,
    coords: Mapping[str, Any] | None = None,
    var_names: Sequence[Any] | None = None,
    ci_prob: float = 0.95,
    model: ModelLike = None,
    random_seed: Any = 0,
    progressbar: bool = True,
) -> xr.Dataset:
    """Predict new observations, and the Deterministics, for the fitted rows or for new ones.

    A fitted group keeps what the data said of its latents. A new group, and a new row's own
    latents, come from the population. The model is left unchanged.

    Parameters
    ----------
    idata : xarray.DataTree
        A fit, whose parameters are held at the estimate. Or draws from `laplace`, `bootstrap` or
        MCMC, which are averaged over.
    data : dict, optional
        New values of `pm.Data` covariates and indices, by name. No response is needed. An index
        holds positions in its dim, or text labels. By default the rows are the fitted ones. Given
        new values of an observed variable, the others are predicted conditional on them.
    coords : dict, optional
        The labels of a dim, which are matched to the fitted ones. Any other is a new group.
    var_names : list of names or variables, optional
        Observed variables, Deterministics or latents. By default, the first two kinds.
    ci_prob : float
        The probability of the equal-tailed interval.
    model : pm.Model or EM, optional
        By default, the model on the context stack. It must hold the data that were fitted.
    random_seed : int or Generator
        For latents that have to be drawn. The default gives the same answer on every call.
    progressbar : bool

    Returns
    -------
    xarray.Dataset
        ``v_mean``, ``v_sd``, ``v_lb`` and ``v_ub`` for each variable ``v``.

    Examples
    --------
    >>> with pm.Model():
    ...     x = pm.Data("x", [0.0, 1.0, 2.0, 3.0])
    ...     y = pm.Normal("y", pm.Flat("slope") * x, 1, observed=[0.1, 1.9, 4.2, 5.9])
    ...     idata = pymc_em.fit(random_seed=0, progressbar=False)
    ...     new = pymc_em.predict(idata, {"x": [10.0]})
    >>> new["y_mean"].values.round(1), new["y_ub"].values.round(1)
    (array([20.]), array([22.]))
    """
    predictor = Predictor.of(idata, model, ci_prob, random_seed, progressbar)
    plain, sources, coords = predictor.model, predictor.sources, coords or {}
    if not len(
        arrays := read_data(plain, sources, data, predictor.estimator.model.coords | dict(coords))
    ):
        require_in_memory(
            predictor.estimator.analysis,
            "Prediction for the fitted rows",
            "Pass new rows as `data`.",
        )
    axes = changed_axes(plain, sources, arrays, coords, predictor.estimator.model.coords)
    labels = predictor.estimator.model.coords | {a.dim: a.labels for a in axes if a.dim}
    known = pm.Model(coords={d: v for d, v in labels.items() if v is not None}, model=None)
    found = {}
    with predictor.estimator.working():
        scenario = Scenario(plain, sources, predictor.estimator.analysis.problem, axes, arrays)
        for name in predictor.names(var_names):
            with predictor.explained(name, var_names):
                try:
                    predictive = predictive_of(scenario, name)
                    shape, summaries = predictive.shape, predictor.summarise(scenario, predictive)
                except CoupledError:
                    if name in predictor.observed:
                        raise
                    shape = (graph := scenario.graph(name)).type.shape
                    summaries = predictor.simulate(scenario, graph)
                for suffix, values in summaries.items():
                    array = labelled(known, name, values.reshape(shape), predictor.dims(name))
                    found[f"{name}_{suffix}"] = array
    return as_dataset(found).assign_attrs(ci_prob=ci_prob)
