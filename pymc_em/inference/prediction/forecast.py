"""Predict the steps after the end of each sequence."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from pymc_em.errors import UnsupportedModelError
from pymc_em.inference.fitted import ModelLike
from pymc_em.inference.prediction.predictor import Predictor, predictive_of
from pymc_em.model.markov_chain import MarkovChainRV
from pymc_em.model.reading.flow import SERIES
from pymc_em.model.reading.mixtures import support_ndim
from pymc_em.model.scenario.axes import Axis, read_data
from pymc_em.model.scenario.future import future, series_of
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.model.types.variables import ModelVariable
from pymc_em.results.datasets import as_dataset, labelled, unused
from pymc_em.results.latents import with_labels
from pymc_em.results.predictive.observation import Predictive
from pymc_em.settings import check_count


def forecast(
    idata: xr.DataTree,
    steps: int,
    data: Mapping[Any, Any] | None = None,
    *,
    var_names: Sequence[Any] | None = None,
    ci_prob: float = 0.95,
    model: ModelLike = None,
    random_seed: Any = 0,
    progressbar: bool = True,
) -> xr.Dataset:
    """Predict the steps after the end of each sequence of a Markov chain or a latent series.

    Parameters
    ----------
    idata : xarray.DataTree
        A fit, whose parameters are held at the estimate, or draws, which are averaged over.
    steps : int
    data : dict, optional
        The future values of each `pm.Data` that changes over time, with `steps` in place of its
        axis of time. Sequences that lie end to end share them, or take ``(sequence, step)``.
    var_names : list of names or variables, optional
        By default the observed variables, the series, and the Deterministics that run in time.
    ci_prob : float
        The probability of the equal-tailed interval.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    random_seed : int or Generator
        For latents that have to be drawn. The default gives the same answer on every call.
    progressbar : bool

    Returns
    -------
    xarray.Dataset
        ``v_mean``, ``v_sd``, ``v_lb`` and ``v_ub`` for each variable ``v``, and ``z_probs`` for a
        chain ``z``, along a dim ``step`` that counts from 1.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pymc_em.MarkovChain("z", [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5], shape=6)
    ...     y = pm.Normal("y", 10 * z, pm.HalfNormal("sd"), observed=[1, -1, 0, 9, 11, 10])
    ...     idata = pymc_em.fit(random_seed=0, progressbar=False)
    ...     ahead = pymc_em.forecast(idata, 2)
    >>> ahead["y_mean"].values.round(2)
    array([9. , 8.2])
    """
    predictor = Predictor.of(idata, model, ci_prob, random_seed, progressbar)
    return forecast_with_past(predictor, steps, data, var_names)[0].assign_attrs(ci_prob=ci_prob)


def forecast_with_past(
    predictor: Predictor,
    steps: int,
    data: Mapping[Any, Any] | None,
    var_names: Sequence[Any] | None,
) -> tuple[xr.Dataset, Mapping[str, Callable[[], xr.DataArray]]]:
    """The forecast, and the way to each observed variable's data, with the last steps lined up."""
    check_count("steps", steps)
    estimator, plain, sources = predictor.estimator, predictor.model, predictor.sources
    problem = estimator.analysis.problem
    found: dict[str, xr.DataArray] = {}
    series = list(series_of(sources, problem.latents))
    names = predictor.names(var_names) + (series if var_names is None else [])
    with estimator.working():
        arrays = read_data(plain, sources, data, estimator.model.coords)
        past = Scenario(plain, sources, problem)
        ahead = future(plain, sources, problem, steps, arrays)
        if not any(ahead.axes_of(s) for s in sources if s.data is not None) and var_names is None:
            raise UnsupportedModelError(
                f"No observed variable has one value for each step of '{series[0]}'. Forecast the "
                "series by `var_names`, or add steps to its dim with `predict(coords=...)`."
            )
        for name in dict.fromkeys(names):
            with predictor.explained(name, var_names):
                if along := _time(past, ahead, name):
                    found |= _forecast(predictor, ahead, name, *along, steps)
                elif var_names is not None:
                    raise ValueError(f"'{name}' does not run in time. Use `predict` for it.")
    observed = [s for s in sources if s.data is not None and f"{s.name}_mean" in found]
    pasts = {s.name: partial(_past, s, ahead, found[f"{s.name}_mean"].dims) for s in observed}
    return as_dataset(found), pasts


def _past(source: ModelVariable, ahead: Scenario, dims: tuple) -> xr.DataArray:
    """The data with the forecast's `dims`, and time last. Short sequences begin with NaN."""
    place, axis = next(iter(ahead.axes_of(source).items()))
    ends = axis.origin[:-1][(axis.origin[:-1] >= 0) & (axis.origin[1:] < 0)]
    lengths = np.diff(ends, prepend=-1)[:, None]
    back = np.arange(lengths.max())[::-1]
    at = np.where(back < lengths, ends[:, None] - back, -1)
    data = np.insert(source.data_with_nan, axis.length, np.nan, place)
    data = data.take(at if len(at) > 1 else at[0], place)
    return xr.DataArray(data, dims=dims).transpose(..., dims[place + (len(at) > 1)])


def _time(past: Scenario, ahead: Scenario, name: str) -> tuple[int, Axis] | None:
    """The place of a variable's axis of time, and that axis."""
    if source := ahead.sources.get(name):
        return next(iter(ahead.axes_of(source).items()), None)
    lengths = enumerate(zip(past.graph(name).type.shape, ahead.graph(name).type.shape))
    grown = (
        (place, axis)
        for place, (old, new) in lengths
        for axis in ahead.axes
        if (old, new) == (axis.length, len(axis.origin))
    )
    return next(grown, None)


def _forecast(
    predictor: Predictor, ahead: Scenario, name: str, place: int, axis: Axis, steps: int
) -> dict[str, xr.DataArray]:
    source, resized = ahead.sources.get(name), ahead.latents.get(name)
    shape = ahead.shape(source) if source else ahead.graph(name).type.shape
    dims = [*(predictor.dims(name) or [None] * len(shape))]
    op = source.rv.owner.op if source else None
    is_chain = resized is not None and (
        resized.latent.times is not None or type(op) is MarkovChainRV
    )
    if resized and is_chain:
        states = np.asarray(resized.latent.states)
        shape, dims = (*shape, len(states)), [*dims, f"{name}_state"]
    is_draw = source is not None and name in predictor.observed and not is_chain
    is_draw = is_draw and not isinstance(op, SERIES)  # An observed series' new steps are latents.
    batch = shape[: len(shape) - (support_ndim(source.rv) if source and is_draw else 0)]
    rows = np.arange(np.prod(batch)).reshape(batch).compress(axis.origin < 0, place).ravel()
    if is_draw:
        summaries = predictor.summarise(ahead, predictive_of(ahead, name, rows=rows))
    else:
        graph, latents = ahead.graph(name), [own.latent for own in ahead.latents.values()]
        if is_chain:
            graph = ahead.freezer(pt.eq(graph[..., None], states).astype("float64"))
        plain = Predictive(name, graph, ahead.problem.layout, latents, ahead.freezer, rows=rows)
        summaries = predictor.summarise(ahead, plain)
        summaries = {"probs": summaries["mean"]} if is_chain else summaries

    model, n_sequences, found = predictor.estimator.model, int((axis.origin < 0).sum()) // steps, {}
    dims[place] = None
    taken = {dim for other in predictor.observed for dim in predictor.dims(other) or ()}
    step, sequence = (unused(dim, taken - {axis.dim}) for dim in ("step", "sequence"))
    for suffix, values in summaries.items():
        values = values.reshape(*shape[:place], -1, *shape[place + 1 :])
        array = labelled(model, name, values, dims)
        array = array.drop_vars([array.dims[place]]).rename({array.dims[place]: step})
        if n_sequences > 1:
            array = array.coarsen({step: steps}).construct({step: (sequence, step)})  # type: ignore[attr-defined]
        coords = {step: np.arange(1, steps + 1)} | ({dims[-1]: states} if is_chain else {})
        array = array.assign_coords(coords)
        if resized and is_chain:
            array = with_labels(array, predictor.estimator.analysis, resized.latent)
        found[f"{name}_{suffix}"] = array
    return found
