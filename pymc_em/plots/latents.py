"""`plot_latents`: memberships, states over time, and continuous latents with their errors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from scipy import stats

from pymc_em.inference.classes.memberships import Memberships, state_names
from pymc_em.inference.fitted import ModelLike, require_fit
from pymc_em.model.types.ranges import ranks
from pymc_em.plots.canvas import (
    GREY,
    MOST_IN_LEGEND,
    Panel,
    colours,
    concise_dates,
    legend,
    name_ticks,
    panels,
    plain,
    thinned,
    times_of,
)
from pymc_em.results.datasets import with_ours

MOST_PER_LATENT = 4
"""Sequences of a chain, or columns of a continuous latent."""
MOST_PANELS = 12
MOST_BARS = 1500
MOST_NAMED = 30
MOST_BREAKS = 100
SERIAL = 0.6
"""Means that correlate this much with the one before are drawn in order, as a path."""
Z_95 = 1.96


def plot_latents(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot the latents given the data.

    A label gets each unit's membership, sorted, or a bar for each state if it is a single value.
    A Markov chain gets its states over time, below the data; a panel of many sequences first gets
    the states' shares at each wave. A continuous latent gets its means with 95% intervals, which
    have its moments and stay within its bounds.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `fit`.
    model : optional
        Not needed.
    var_names : str or list of str, optional
        The latents to plot, such as ``"z"`` or ``"y_component"``. By default, all.
    coords : dict, optional
        A selection along the latents' dimensions, as for xarray's `sel`. Without one, the first
        four sequences or columns of each latent are drawn.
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
    >>> plot = pymc_em.plot_latents(idata)
    """
    require_fit(idata)
    latents = (
        idata["latent_posterior"].to_dataset() if "latent_posterior" in idata else xr.Dataset()
    )
    observed = idata["observed_data"].to_dataset() if "observed_data" in idata else xr.Dataset()
    parts = [str(name).rpartition("_") for name in latents]
    known = [name for name, _, suffix in parts if suffix in ("probs", "sd")]
    names = [var_names] if isinstance(var_names, str) else list(var_names or dict.fromkeys(known))
    if not known or set(names) - set(known):
        listed = f"its latents are {', '.join(map(repr, known))}" if known else "it has no latents"
        raise ValueError(f"Cannot plot {names or 'latents'} of this result: {listed}.")
    if unknown := set(coords or ()) - set(map(str, latents.dims)):
        raise ValueError(f"coords has {min(unknown)!r}, which is not a dimension of the latents.")

    found: list[Panel] = []
    n_units = float(idata["optimizer_result"]["n_units"])
    for name in names:
        if f"{name}_filtered" in latents:
            chain, mode = Memberships.of(idata, name), latents[f"{name}_mode"]
            by_step = {"sequence": chain.units, "weight": np.nan_to_num(chain.weights, nan=1)}
            more = {f"{name}_{k}": (mode.dims, v.reshape(mode.shape)) for k, v in by_step.items()}
            own = with_ours(_with_data(name, latents, observed), more)
            found += _chain_panels(name, own.sel(coords))
        elif f"{name}_probs" in latents:
            found.append((name, partial(_memberships, name, latents.sel(coords)[f"{name}_probs"])))
        else:
            found += _continuous_panels(name, latents.sel(coords), n_units)
    found = found[:MOST_PANELS]
    collection, axes = panels([title for title, _ in found], figure_kwargs, 1, (8.5, 2.3))
    for ax, (_, draw) in zip(axes, found):
        draw(ax)
        concise_dates(ax)
    return collection


def _slices(name: str, array: xr.DataArray, dims: Sequence[Any]) -> Iterator[tuple[str, dict]]:
    """The first few positions along `dims`, each with its title."""
    for _, at in zip(range(MOST_PER_LATENT), product(*(range(array.sizes[d]) for d in dims))):
        labels = ", ".join(str(array[dim].values[i]) for dim, i in zip(dims, at))
        yield f"{name}[{labels}]" if dims else name, dict(zip(dims, at))


def _axis_name(dim: Any, otherwise: str) -> str:
    return otherwise if "_dim_" in str(dim) else plain(dim)


def _stack(ax: Axes, name: str, edges: np.ndarray, probs: np.ndarray, states: np.ndarray) -> None:
    shares, labels = np.vstack([probs, probs[-1:]]).T, [plain(state) for state in states]
    ax.stackplot(edges, shares, colors=colours(len(states)), labels=labels, step="post", lw=0)
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1), ylabel="probability")
    legend(ax, name, loc="upper left", bbox_to_anchor=(1, 1))
    if (count := len(states)) > MOST_IN_LEGEND:
        scale = ScalarMappable(Normalize(-0.5, count - 0.5), ListedColormap(colours(count)))
        bar, at = ax.figure.colorbar(scale, ax=ax, label=plain(name), pad=0.01), thinned(count, 6)
        bar.set_ticks(at.tolist(), labels=[labels[i] for i in at])


def _memberships(name: str, array: xr.DataArray, ax: Axes) -> None:
    probs, states = array.values.reshape(-1, array.shape[-1]), state_names(array)
    if len(states) > MOST_IN_LEGEND:  # Most values of a count or a switchpoint are ruled out.
        first, last = np.flatnonzero(probs.max(0) >= probs.max() / 1000)[[0, -1]]
        span = slice(max(first - 1, 0), last + 2)
        probs, states = probs[:, span], states[span]
    if len(probs) == 1:
        ax.bar(range(len(states)), probs[0], color=colours(1))
        ax.set(xlabel=plain(name), ylabel="probability")
        return name_ticks(ax, list(states), 10)
    likeliest = probs.argmax(1)
    order = np.lexsort((probs @ np.arange(probs.shape[1]), likeliest))
    kept = order[thinned(len(order), MOST_BARS)]
    edges = np.linspace(0, len(order), len(kept) + 1) - 0.5
    _stack(ax, name, edges, probs[kept], states)
    unit = _axis_name(array.dims[0], "unit") if array.ndim == 2 else "unit"
    ax.set_xlabel(f"{unit}, sorted by likeliest state")
    if array.ndim == 2 and len(order) <= MOST_NAMED:
        name_ticks(ax, list(array[array.dims[0]].values[order]), MOST_NAMED)


def _with_data(name: str, latents: xr.Dataset, observed: xr.Dataset) -> xr.Dataset:
    """The latents, with the first observed variable that has the chain's shape as `z_data`."""
    mode = latents[f"{name}_mode"]
    whole = [_with_gaps(array, latents) for array in observed.values()]
    alike = [array for array in whole if array.shape == mode.shape]
    alike.sort(key=lambda array: array.dims != mode.dims)
    if not alike:
        return latents
    data = mode.copy(data=alike[0].values).assign_attrs(name=alike[0].name)
    return with_ours(latents, {f"{name}_data": data})


def _with_gaps(observed: xr.DataArray, latents: xr.Dataset) -> xr.DataArray:
    """Data in their full shape. Of an incomplete `y`, PyMC stores only a flat `y_observed`."""
    name = str(observed.name).removesuffix("_observed")
    if name == observed.name or f"{name}_sd" not in latents:
        return observed
    return latents[f"{name}_mean"].where(latents[f"{name}_sd"] == 0).rename(name)


def _chain_panels(name: str, latents: xr.Dataset) -> Iterator[Panel]:
    mode = latents[f"{name}_mode"]
    sequences, weights = (latents[f"{name}_{key}"].values.ravel() for key in ("sequence", "weight"))
    if len(np.unique(sequences)) > MOST_PER_LATENT:
        yield f"{name} shares", partial(_shares, name, latents[f"{name}_probs"], sequences, weights)
    for title, at in _slices(name, mode, mode.dims[:-1]):
        own = latents.isel(at)
        firsts = np.flatnonzero(np.diff(own[f"{name}_sequence"].values)) + 1
        if f"{name}_data" in own.data_vars:
            data, path, probs = (own[f"{name}_{suffix}"] for suffix in ("data", "mode", "probs"))
            yield f"{title} data", partial(_series, data, path, probs, firsts)
        yield title, partial(_states, title, own[f"{name}_probs"], firsts)


def _shares(
    name: str, probs: xr.DataArray, sequences: np.ndarray, weights: np.ndarray, ax: Axes
) -> None:
    """The mean probability of each state, over the sequences that reach each wave."""
    waves = ranks(sequences)
    table, states = probs.values.reshape(len(waves), -1), state_names(probs)
    totals = np.column_stack([np.bincount(waves, weights * column) for column in table.T])
    shares, kept = totals / np.maximum(totals.sum(1, keepdims=True), 1e-300), thinned(len(totals))
    _stack(ax, name, _edges(kept), shares[kept], states)
    named = probs.ndim > 2 and probs.shape[-2] == len(shares)
    ax.set(ylabel="share", xlabel=_axis_name(probs.dims[-2], "wave") if named else "wave")
    if len(shares) <= MOST_NAMED:
        ax.vlines(_edges(kept)[1:-1], 0, 1, color="white", linewidth=3)
    name_ticks(ax, list(probs[probs.dims[-2]].values if named else range(len(shares))), 15)


def _mark_breaks(ax: Axes, array: xr.DataArray, firsts: np.ndarray) -> None:
    if 0 < len(firsts) <= MOST_BREAKS:
        at = _edges(times_of(array))[firsts]
        ax.vlines(at, 0, 1, color="0.15", linewidth=0.8, transform=ax.get_xaxis_transform())


def _series(
    data: xr.DataArray, path: xr.DataArray, probs: xr.DataArray, firsts: np.ndarray, ax: Axes
) -> None:
    kept, states = thinned(len(data)), probs[probs.dims[-1]].values
    times, values = times_of(data)[kept], data.values[kept]
    at = np.unique(np.searchsorted(kept, firsts))  # No line joins one sequence to the next.
    line = np.insert(times, at, times[at]), np.insert(values.astype(float), at, np.nan)
    ax.plot(*line, color=GREY, linewidth=0.6, zorder=1)
    shades = colours(len(states))[np.searchsorted(states, path.values[kept])]
    ax.scatter(times, values, 12, shades, linewidths=0, zorder=2)
    ax.set(xlim=_edges(times)[[0, -1]], ylabel=plain(data.attrs["name"]))
    _mark_breaks(ax, data, firsts)


def _edges(times: np.ndarray) -> np.ndarray:
    if len(times) == 1:
        return np.array([-0.5, 0.5])
    times = times.astype("datetime64[ms]") if times.dtype.kind == "M" else times
    halves = np.diff(times) / 2
    return np.concatenate([times[:1] - halves[:1], times[:-1] + halves, times[-1:] + halves[-1:]])


def _states(title: str, probs: xr.DataArray, firsts: np.ndarray, ax: Axes) -> None:
    kept = thinned(len(probs))
    _stack(ax, title, _edges(times_of(probs)[kept]), probs.values[kept], state_names(probs))
    ax.set_xlabel(_axis_name(probs.dims[0], "time"))
    _mark_breaks(ax, probs, firsts)


def _continuous_panels(name: str, latents: xr.Dataset, n_units: float) -> Iterator[Panel]:
    mean, sd = latents[f"{name}_mean"], latents[f"{name}_sd"]
    if not mean.ndim:
        mean, sd = (array.expand_dims(f"{name}_dim_0") for array in (mean, sd))
    longest = mean.dims[int(np.argmax(mean.shape))]
    for title, at in _slices(name, mean, [dim for dim in mean.dims if dim != longest]):
        if (sd.isel(at) > 0).any():  # Observed values have no error.
            view = _path if _is_serial(mean.isel(at).values, n_units) else _intervals
            yield title, partial(view, title, mean.isel(at), sd.isel(at))


def _is_serial(mean: np.ndarray, n_units: float) -> bool:
    """Whether the sites share units, as those of a series do, and each is near the one before."""
    centred = np.nan_to_num(mean - np.nanmean(mean))
    near = centred[1:] @ centred[:-1] > SERIAL * (centred @ centred)
    return bool(near and len(mean) > n_units)


def _ends(array: xr.DataArray, errors: xr.DataArray, at: np.ndarray) -> np.ndarray:
    """(end, element): of a normal, gamma or beta distribution with these moments, by the bounds."""
    mean, sd, levels = array.values[at], errors.values[at], np.array([[0.025], [0.975]])
    low, high = array.attrs.get("lower", -np.inf), array.attrs.get("upper", np.inf)
    if np.isinf([low, high]).all():
        return mean + Z_95 * np.array([[-1], [1]]) * sd
    with np.errstate(all="ignore"):
        if np.isfinite(high - low):
            size = np.maximum((mean - low) * (high - mean) / sd**2 - 1, 1e-3) / (high - low)
            ends = stats.beta.ppf(
                levels, (mean - low) * size, (high - mean) * size, low, high - low
            )
        else:
            gap = mean - (bound := low if np.isfinite(low) else high)
            ends = bound + stats.gamma.ppf(levels, (gap / sd) ** 2) * sd**2 / gap
    return np.where(sd > 0, ends, mean)


def _path(title: str, array: xr.DataArray, errors: xr.DataArray, ax: Axes) -> None:
    kept, (colour,) = thinned(len(array)), colours(1)
    times, mean = times_of(array)[kept], array.values[kept]
    ax.fill_between(times, *_ends(array, errors, kept), color=colour, alpha=0.25, linewidth=0)
    ax.plot(times, mean, color=colour)
    ax.set(xlabel=_axis_name(array.dims[0], "position"), ylabel=plain(title))


def _intervals(title: str, array: xr.DataArray, errors: xr.DataArray, ax: Axes) -> None:
    mean, (colour,) = array.values, colours(1)
    ax.set_ylabel(plain(title))
    order = np.argsort(mean)
    order = order[errors.values[order] > 0]
    at = thinned(len(order), MOST_BARS)
    mean, ends, few = mean[order[at]], _ends(array, errors, order[at]), len(order) <= MOST_NAMED
    ax.vlines(at, *ends, color=colour, alpha=0.8 if few else 0.3, linewidth=1)
    ax.plot(at, mean, "o", color=colour, markersize=4 if few else 2)
    ax.set_xlabel(f"{_axis_name(array.dims[0], 'unit')}, sorted by mean")
    if few:
        name_ticks(ax, list(array[array.dims[0]].values[order]), MOST_NAMED)
