"""`plot_selection`: the criteria by candidate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_em.inference.fitted import ModelLike
from pymc_em.inference.selection import Selection
from pymc_em.plots.canvas import GREY, colours, legend, name_ticks, panels, plain

CRITERIA = ("bic", "aic", "icl", "cv")


def plot_selection(
    selection: Selection, model: ModelLike = None, *, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """Plot each criterion over the candidates, with the chosen one ringed.

    Parameters
    ----------
    selection : Selection
        From `select`.
    model : optional
        Not needed.
    figure_kwargs : dict, optional
        For Matplotlib's `subplots`, such as ``figsize``.
    """
    if not isinstance(selection, Selection):
        raise ValueError("plot_selection takes the result of pymc_em.select.")
    table, candidates = selection.table, list(selection.table.index)
    collection, (ax,) = panels(["criteria"], figure_kwargs)
    for name, colour in zip(CRITERIA, colours(len(CRITERIA))):
        if name in table:
            style = {"linewidth": 2} if name == selection.criterion else {"alpha": 0.6, "ls": "--"}
            values = table[name].to_numpy(float)
            ax.plot(values, marker="o", markersize=4, color=colour, label=name.upper(), **style)
    values, best = table[selection.criterion].to_numpy(float), candidates.index(selection.best)
    label = f"best by {selection.criterion.upper()}: {plain(selection.best)}"
    ax.scatter(best, values[best], 160, facecolor="none", edgecolor=GREY, linewidth=2, label=label)
    if (failed := np.flatnonzero(np.isnan(values))).size:
        low: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "label": "no proper optimum"}
        ax.plot(failed, np.full(len(failed), 0.03), "x", color=GREY, **low)
    name_ticks(ax, candidates)
    ax.set(xlabel="candidate", ylabel="criterion (smaller is better)")
    ax.set_xlim(-0.4, len(candidates) - 0.6)
    legend(ax)
    return collection
