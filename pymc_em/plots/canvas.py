"""What the figures share: a grid of panels, colours, and labels that stay plain text."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

Panel = tuple[str, Callable[[Axes], None]]
"""A name, and what draws it."""

GREY = "0.55"
MOST_MARKS = 5000
"""More rows than this are thinned before they are drawn one by one."""
MOST_IN_LEGEND = 12


def most_panels() -> int:
    """ArviZ's limit on the panels of one figure."""
    return rcParams["plot.max_subplots"] or 10**6


def panels(
    names: Sequence[str],
    figure_kwargs: Mapping[str, Any] | None,
    columns: int = 3,
    size: tuple[float, float] = (4.8, 3.6),
    **layout: Any,
) -> tuple[PlotCollection, list[Axes]]:
    """A figure with one panel for each name, along the dimension ``panel``. `size` is of one."""
    names = [f"{n} ({i})" if n in names[:i] else n for i, n in enumerate(names)]
    columns = min(columns, len(names))
    width, height = size[0] * columns, size[1] * -(-len(names) // columns)
    defaults = {"figsize": (max(width, 6.4), max(height, 3.6)), "layout": "constrained", **layout}
    collection = PlotCollection.wrap(
        xr.Dataset({"position": ("panel", np.arange(len(names)))}, {"panel": names}),
        cols=["panel"],
        col_wrap=columns,
        backend="matplotlib",
        figure_kwargs=defaults | dict(figure_kwargs or {}),
    )
    axes = list(collection.viz["plot"].values)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return collection, axes


def colours(count: int) -> np.ndarray:
    """(count, RGBA): the style's cycle, or a spectrum if that has too few."""
    cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(cycle):
        return mpl.colors.to_rgba_array(cycle[:count])
    return mpl.colormaps["turbo"](np.linspace(0.05, 0.95, count))


def plain(text: Any) -> str:
    """The text with nothing that Matplotlib would read as mathematics."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, title: str | None = None, **options: Any) -> None:
    """A legend of the labelled artists, unless they are too many to read."""
    if 0 < len(ax.get_legend_handles_labels()[0]) <= MOST_IN_LEGEND:
        title = title and plain(title)
        ax.legend(title=title, frameon=False, fontsize="small", title_fontsize="small", **options)


def name_ticks(ax: Axes, labels: Sequence[Any], most: int = 25) -> None:
    """Label the positions 0, 1, ... of the x axis, or some of them."""
    at = range(0, len(labels), -(-len(labels) // most))
    texts = [plain(labels[i]) for i in at]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, texts)) > 40 else {}
    ax.set_xticks(at, texts, **slant)


def times_of(array: xr.DataArray) -> np.ndarray:
    """The coordinates of the first axis if they are numbers or dates that rise, else positions."""
    values = array[array.dims[0]].values
    if isinstance(values[0], pd.Period):
        values = pd.PeriodIndex(values).to_timestamp().to_numpy()
    elif isinstance(values[0], datetime.date):
        values = pd.to_datetime(values, utc=True).tz_localize(None).to_numpy()
    rising = values.dtype.kind in "iufM" and (values[1:] > values[:-1]).all()
    return values if rising else np.arange(len(values))


def concise_dates(ax: Axes) -> None:
    """Shorten any dates along the x axis, which would run into each other."""
    if isinstance(locator := ax.xaxis.get_major_locator(), AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def thinned(count: int, most: int = MOST_MARKS) -> np.ndarray:
    """Evenly spaced positions among `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
