"""`plot_mixture`: choose a view of each observed variable, and draw it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, groupby
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection

from pymc_em.inference.fitted import ModelLike, require_in_memory, resolve
from pymc_em.model.reading.mixtures import support_ndim
from pymc_em.plots import views
from pymc_em.plots.canvas import MOST_IN_LEGEND, Panel, most_panels, panels
from pymc_em.plots.components import ObservedFit, read_observed
from pymc_em.settings import chosen_names

MOST_COLUMNS = 3
MOST_ANSWERS = 10
MOST_ITEMS = 200
MOST_TURNS = 6
"""A mean that travels more than this many times its range is not a curve in the covariate."""


def plot_mixture(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    var_names: str | Sequence[str] | None = None,
    x: Any = None,
    columns: Sequence[Any] | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot the fitted components over the data.

    The view follows the data: a density for one column, bars for counts, ellipses for several
    columns, lines for a regression on one covariate, class trajectories for a growth mixture, and
    class profiles for discrete items.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `fit`.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    var_names : str or list of str, optional
        The observed variables to plot. By default, all.
    x : str or array, optional
        The covariate to plot against: the name of a `pm.Data`, or a value for each row.
    columns : list, optional
        The columns for ellipses, by coordinate or position. By default, the three that separate
        the components best.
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
    >>> plot = pymc_em.plot_mixture(idata, model)
    """
    fitted = resolve(idata, model)
    instead = "Fit a sample of the rows with this result as `initvals`, and plot that."
    require_in_memory(fitted.analysis, "plot_mixture", instead)
    with fitted.estimator.working():
        fitted.check_data()
        variables = _chosen(list(read_observed(fitted)), var_names)
        covariate = _covariate(x, fitted.estimator.model, variables)
        found: list[Panel] = []
        # Answers that share a label are the items of one questionnaire.
        for key, run in groupby(variables, lambda v: _is_item(v) and x is None and v.label):
            group = list(run)
            if key and len(group) > 1:
                found += _questionnaire(group)
            else:
                found += [panel for v in group for panel in _views(v, covariate, columns)]
        found = found[: most_panels()]
        collection, axes = panels([name for name, _ in found], figure_kwargs, 2 + (len(found) != 4))
        for ax, (_, draw) in zip(axes, found):
            draw(ax)
    return collection


def _chosen(variables: list[ObservedFit], names: str | Sequence[str] | None) -> list[ObservedFit]:
    if not variables:
        raise ValueError("The model has no observed variable with rows, so there is none to plot.")
    known = {variable.name: variable for variable in variables}
    return [known[name] for name in chosen_names(names or None, known)]


def _covariate(
    x: Any, model: pm.Model, variables: list[ObservedFit]
) -> tuple[str, np.ndarray] | None:
    if x is None:
        return None
    if isinstance(x, str) and x not in [data.name for data in model.data_vars]:
        raise ValueError(f"x is {x!r}, but the model has no pm.Data of that name.")
    name = x if isinstance(x, str) else getattr(x, "name", None) or "x"
    x = model[x] if isinstance(x, str) else x
    values = np.asarray(x.get_value() if hasattr(x, "get_value") else x, float)
    for variable in variables:
        if (*values.shape, 1) != variable.data.shape or not np.isfinite(values).all():
            raise ValueError(
                f"x needs a finite number for each value of '{variable.name}', which must be a "
                f"vector. Their shapes are {values.shape} and {variable.source.shape}."
            )
    return str(name), values


def _is_item(observed: ObservedFit) -> bool:
    """Whether the variable is one question with a few answers, the same for every row."""
    few = observed.discrete and np.nanmax(observed.data) - np.nanmin(observed.data) < MOST_ANSWERS
    return bool(few) and observed.data.shape[1] == 1 and not observed.covariates


def _views(
    observed: ObservedFit, covariate: tuple[str, np.ndarray] | None, columns: Sequence[Any] | None
) -> Iterator[Panel]:
    name, span = observed.name, np.nanmax(observed.data) - np.nanmin(observed.data)
    if covariate:
        yield name, partial(views.lines, observed, *covariate, _follows(observed, covariate[1]))
    elif observed.trajectories is not None and observed.times and columns is None:
        n_rows, n_columns = observed.data.shape
        long = replace(
            observed,
            data=observed.data.reshape(-1, 1),
            responsibilities=observed.responsibilities.reshape(n_rows * n_columns, 1, -1),
            units=np.repeat(np.arange(n_rows), n_columns),
            trajectories=observed.trajectories.reshape(-1, n_rows * n_columns, 1),
        )
        yield (
            name,
            partial(views.lines, long, observed.times[0], np.tile(observed.times[1], n_rows), True),
        )
    elif observed.data.shape[1] > 1 and not observed.discrete:
        yield from _pairs(observed, columns)
    elif observed.data.shape[1] > 1:
        yield from _items(observed, observed.columns, np.indices(observed.data.shape)[1])
    elif item := _item_numbers(observed):
        yield from _items(observed, *item)
    elif along := [c for c in observed.covariates if _is_regression(observed, c[1])]:
        yield name, partial(views.lines, observed, *along[0], True)
    else:
        bars = observed.discrete and span < views.MOST_BARS
        yield name, partial(views.counts if bars else views.density, observed)


def _steps(observed: ObservedFit, x: np.ndarray, by_unit: bool) -> tuple[np.ndarray, np.ndarray]:
    """Between rows that are neighbours in `x`: its change, and the means' as (state, step)."""
    units = observed.units if by_unit and observed.units is not None else np.zeros(len(x))
    order, means = np.lexsort((x, units)), observed.means[..., 0]
    within = np.diff(units[order]) == 0
    ranges = np.ptp(means, 1, keepdims=True) + 1e-9 * np.abs(means).max(1, keepdims=True) + 1e-300
    return np.diff(1.0 * x[order])[within], np.abs(np.diff(means[:, order]))[:, within] / ranges


def _follows(observed: ObservedFit, x: np.ndarray) -> bool:
    """Whether each component's mean is a curve in `x`, within each unit if the units differ."""
    gaps, changes = _steps(observed, x, by_unit=True)
    n_curves = len(x) - len(gaps)
    is_function = gaps.any() and (changes[:, gaps == 0] < 1e-6).all()
    return bool(is_function and (changes.sum(1) < MOST_TURNS * n_curves).all())


def _is_regression(observed: ObservedFit, x: np.ndarray) -> bool:
    return _follows(observed, x) and bool((_steps(observed, x, by_unit=True)[1] > 1e-6).any())


def _item_numbers(observed: ObservedFit) -> tuple[list[str], np.ndarray] | None:
    """For answers in long form, the items' names and the item of each row."""
    base = observed.source.rv.owner.op
    if isinstance(base, pm.Categorical | pm.Bernoulli) and observed.label is not None:
        for _, x in observed.covariates:
            items, numbers = np.unique(x, return_inverse=True)
            if x.dtype.kind == "i" and len(items) <= MOST_ITEMS:
                gaps, changes = _steps(observed, x, by_unit=False)
                if (changes[:, gaps == 0] < 1e-6).all() and (changes > 1e-6).any():
                    return [str(item) for item in items], numbers[:, None]
    return None


def _answers(variables: list[ObservedFit]) -> np.ndarray:
    ends = [limit(v.data) for v in variables for limit in (np.nanmin, np.nanmax)]
    return np.arange(int(min(ends)), int(max(ends)) + 1)


def _table(observed: ObservedFit, grid: np.ndarray, items: np.ndarray) -> np.ndarray:
    """(state, item, answer): probabilities."""
    return observed.densities(grid, items) / _totals(observed, items, 1.0)[..., None]


def _totals(observed: ObservedFit, items: np.ndarray, values: Any) -> np.ndarray:
    """(state, item): weighted sums of `values` (state, row, column)."""
    weighted = np.moveaxis(observed.weights, -1, 0) * values
    return np.array([np.bincount(items.ravel(), state.ravel()) for state in weighted])


def _items(observed: ObservedFit, names: list[str], items: np.ndarray) -> Iterator[Panel]:
    grid, rv = _answers([observed]), observed.source.rv
    if len(grid) > MOST_ANSWERS or support_ndim(rv):
        means = _totals(observed, items, observed.means) / _totals(observed, items, 1.0)
        yield observed.name, partial(views.profiles, observed, names, means, "mean")
    else:
        yield from _profiles(observed, names, grid, _table(observed, grid, items))


def _questionnaire(variables: list[ObservedFit]) -> Iterator[Panel]:
    grid = _answers(variables)
    table = np.hstack([_table(v, grid, np.zeros(v.data.shape, int)) for v in variables])
    return _profiles(variables[0], [v.name for v in variables], grid, table)


def _profiles(
    observed: ObservedFit, names: list[str], grid: np.ndarray, table: np.ndarray
) -> Iterator[Panel]:
    if len(grid) <= 2:
        title = f"probability of {grid[-1]}"
        yield observed.name, partial(views.profiles, observed, names, table[..., -1], title)
        return
    shares = observed.weights.sum((0, 1))
    for state in sorted(np.argsort(-shares)[:MOST_IN_LEGEND]):
        yield observed.states[state], partial(views.answers, observed, names, grid, table, state)


def _pairs(observed: ObservedFit, columns: Sequence[Any] | None) -> Iterator[Panel]:
    if columns is None:
        means, covariances = observed.moments([])
        apart = means.var(0) / np.diagonal(covariances, 0, 1, 2).mean(0)
        chosen = sorted(np.argsort(-apart, kind="stable")[:MOST_COLUMNS].tolist())
    else:
        positions = dict(enumerate(range(len(observed.columns))))
        known: dict[Any, int] = positions | {name: i for i, name in enumerate(observed.columns)}
        chosen = [known.get(str(column), known.get(column, -1)) for column in columns]
        if -1 in chosen or len(set(chosen)) < max(len(chosen), 2):
            listed = ", ".join(observed.columns)
            raise ValueError(f"columns must name two or more of {listed}, not {columns!r}.")
    moments = observed.moments(chosen)
    for number, (a, b) in enumerate(combinations(chosen, 2)):
        draw = partial(views.ellipses, observed, moments, [a, b], number == 0)
        yield f"{observed.columns[a]} : {observed.columns[b]}", draw
