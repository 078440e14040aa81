"""`plot_residuals` and `plot_forecast`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from pymc_em.inference.fitted import ModelLike
from pymc_em.inference.prediction.forecast import forecast_with_past
from pymc_em.inference.prediction.predictor import Predictor
from pymc_em.inference.prediction.residuals import residuals_and_means
from pymc_em.plots.canvas import (
    GREY,
    colours,
    concise_dates,
    legend,
    most_panels,
    panels,
    plain,
    thinned,
    times_of,
)
from pymc_em.settings import check_choice, chosen_names

MOST_SERIES = 4
"""Sequences or columns of one variable."""
N_BINS = 12


def plot_residuals(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    var_names: str | Sequence[str] | None = None,
    against: str | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot the quantile residuals against normal quantiles, and against time or fitted values.

    If the model is right, about 95% of the points lie in the band on the left, and the line of
    local means on the right stays near zero.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    var_names : str or list of str, optional
        The observed variables. By default, all.
    against : {None, "time", "fitted"}
        "time" is the order of the rows, and "fitted" is each observation's mean given the earlier
        ones. By default, time for a series and where all those means are the same.
    random_seed : int or Generator, optional
    progressbar : bool
    figure_kwargs : dict, optional
        For Matplotlib's `subplots`, such as ``figsize``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> y = [-2.2, -2.0, -1.8, 2.8, 3.0, 3.2]
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10, shape=2)
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> plot = pymc_em.plot_residuals(idata, model)
    """
    check_choice("against", against, None, "time", "fitted")
    found, means, times = residuals_and_means(idata, model, random_seed, progressbar)
    names = chosen_names(var_names or None, list(map(str, found)))[: max(most_panels() // 2, 1)]
    titles = [f"{name}: {view}" for name in names for view in ("quantiles", "pattern")]
    collection, axes = panels(titles, figure_kwargs, 2, (4.4, 3.2))
    for name, left, right in zip(names, axes[::2], axes[1::2]):
        array, seen = found[name], found[name].notnull().values
        along, label = means[name].values, f"fitted {name}"
        varies = np.isfinite(along[seen]).all() and not np.allclose(along[seen], along[seen][:1])
        if array.ndim and (against == "time" or (not against and (name in times or not varies))):
            dim = array.dims[times.get(name, 0)]
            along = xr.DataArray(times_of(array[dim]), dims=[dim]).broadcast_like(array).values
            label = str(dim) if "_dim_" not in str(dim) else "step" if name in times else "row"
        _quantiles(left, array.values[seen])
        _pattern(right, along[seen], array.values[seen])
        left.set(xlabel="normal quantile", ylabel=plain(f"residual of {name}"))
        right.set_xlabel(plain(label))
        concise_dates(right)
    return collection


def _quantiles(ax: Axes, values: np.ndarray) -> None:
    count, ranks = len(values), thinned(len(values)) + 1
    expected = stats.norm.ppf((ranks - 0.375) / (count + 0.25))
    band = stats.norm.ppf(stats.beta.interval(0.95, ranks, count + 1 - ranks))
    ax.fill_between(expected, *band, color=GREY, alpha=0.25, lw=0)
    ax.plot(expected, expected, color=GREY, lw=1)
    ax.scatter(expected, np.sort(values)[ranks - 1], s=10, color=colours(1)[0], lw=0, zorder=3)


def _pattern(ax: Axes, along: np.ndarray, values: np.ndarray) -> None:
    order, (dots, line) = np.argsort(along, kind="stable"), colours(2)
    kept = order[thinned(len(order))]
    for level, style in ((0, "-"), (-1.96, ":"), (1.96, ":")):
        ax.axhline(level, color=GREY, lw=1, ls=style)
    ax.scatter(
        along[kept],
        values[kept],
        s=10,
        color=dots,
        lw=0,
        alpha=min(20 / len(kept) ** 0.5, 1) if len(kept) else 1,
    )
    if len(bins := np.array_split(order, np.clip(len(order) // 15, 1, N_BINS))) > 1:
        centres = [along[own[len(own) // 2]] for own in bins]
        ax.plot(centres, [values[own].mean() for own in bins], color=line, lw=2)


def plot_forecast(
    idata: xr.DataTree,
    steps: int,
    data: Mapping[Any, Any] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    ci_prob: float = 0.95,
    n_past: int | None = None,
    model: ModelLike = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot the end of each observed series, and its forecast with a band.

    Parameters
    ----------
    idata, steps, data, ci_prob, model
        As for `forecast`.
    var_names : str or list of str, optional
        The observed variables. By default, all. The first four sequences of each are drawn.
    n_past : int, optional
        How many observed steps to show. By default five times `steps`, and at least 50.
    figure_kwargs : dict, optional
        For Matplotlib's `subplots`, such as ``figsize``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", init_dist=pm.Normal.dist(), shape=6)
    ...     _ = pm.Normal("y", level + pm.Flat("mu"), 1, observed=[1, 2, 2, 4, 3, 5])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> plot = pymc_em.plot_forecast(idata, 3, model=model)
    """
    found, observed = forecast_with_past(Predictor.of(idata, model, ci_prob), steps, data, None)
    series = []
    pasts = {name: observed[name]() for name in chosen_names(var_names or None, list(observed))}
    for name in pasts:
        dims = pasts[name].dims[:-1]
        for _, at in zip(range(MOST_SERIES), np.ndindex(*(found.sizes[dim] for dim in dims))):
            labels = ", ".join(str(found[dim].values[i]) for dim, i in zip(dims, at))
            series.append((f"{name}[{labels}]" if dims else name, name, dict(zip(dims, at))))
    series = series[: most_panels()]
    collection, axes = panels([title for title, *_ in series], figure_kwargs, 1, (8.5, 2.4))
    for ax, (title, name, place) in zip(axes, series):
        past = pasts[name].isel(place).values[-(n_past or max(5 * steps, 50)) :]
        mean, low, high = (found[f"{name}_{k}"].isel(place).values for k in ("mean", "lb", "ub"))
        ahead, colour = np.arange(1, steps + 1), colours(1)[0]
        ax.plot(np.arange(1 - len(past), 1), past, ".-", color="0.25", lw=0.8, label="observed")
        ax.plot(ahead, mean, ".-" if steps < 30 else "-", color=colour, label="forecast")
        band = np.r_[0.6, ahead, steps + 0.4], np.pad(low, 1, "edge"), np.pad(high, 1, "edge")
        ax.fill_between(*band, color=colour, alpha=0.25, lw=0, label=f"{100 * ci_prob:g}% interval")
        ax.set_ylabel(plain(title))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[-1].set_xlabel("steps after the last one")
    legend(axes[0], loc="upper left", bbox_to_anchor=(1, 1))
    return collection
