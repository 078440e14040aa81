"""The length-scales of processes. Each feature of the data, slow or fast, gives them an optimum."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.traversal import truncated_graph_inputs

from pymc_em.model.reading.magnitudes import find_magnitudes
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import whitening_axes
from pymc_em.optimize.scanning.lines import MOST_COORDINATES, along
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, run_at

LENGTHS = np.exp(np.arange(-3.5, 2.1, 0.5))
"""As multiples of the size that the distances in the data suggest."""
TOL, MOST_ITERATIONS = 0.2, 4
"""Of the climb at each length."""
MOST_FALLS = 6
SUNK = 2.0
"""In the logarithm of a height. One that is far lower than at first would have no gradient."""


def length_grids(objective: EMObjective) -> dict[int, np.ndarray]:
    """By coordinate, some rising values of each length-scale. The rates of curves are none."""
    space, graph = objective.space, objective.model_graph
    joint = {term.name for term in objective.problem.terms if term.draw_size > 1}
    logps = [factor.logp for factor in graph.curves if factor.name in joint]
    if objective.problem.effects and not graph.curves:
        latents = [v.value for v in graph.latents]
        logps = truncated_graph_inputs([factor.logp for factor in graph.factors], latents)
    if not logps:
        return {}
    found = find_magnitudes(logps, space.layout, centred=True)
    x = np.multiply.outer(LENGTHS, found.sizes)
    grid = space.unconstrain(np.where(found.log_bases > 0, np.log(x) / found.log_bases, x)).T
    is_positive = (found.log_bases > 0)[space.places] | space.unitless & (space.origin == 0)
    lengths = np.flatnonzero(found.is_inner[space.places] & is_positive & np.isfinite(grid).any(1))
    return {at: grid[at, np.isfinite(grid[at])] for at in lengths[:MOST_COORDINATES]}


def at_lengths(
    objective: EMObjective, u: np.ndarray, grids: dict[int, np.ndarray], base_point: np.ndarray
) -> Iterator[np.ndarray]:
    """The points of each length-scale's profile through the optimum `u` that may lead to another.

    Those are its peaks, and the points where it rises again on the way out.
    """
    heights = objective.log_scales & ~np.isin(np.arange(len(u)), list(grids))
    start = np.where(heights, np.maximum(u, base_point - SUNK), u)
    for at, grid in grids.items():
        for sign, values in (-1, grid[grid < u[at] - 0.25][::-1]), (1, grid[grid > u[at] + 0.25]):
            runs = list(_profile(objective, start, at, values, heights))
            logps = np.array([np.inf, *(run.objective for run in runs), -np.inf])
            rises = np.array([sign * run.grad[at] > TOL * objective.weight_scale for run in runs])
            is_up = (logps[1:-1] > logps[:-2] + TOL * objective.weight_scale) | rises.astype(bool)
            if is_up.any():
                yield runs[np.where(is_up, logps[1:-1], -np.inf).argmax()].u[None]


def _profile(
    objective: EMObjective, u: np.ndarray, at: int, values: np.ndarray, heights: np.ndarray
) -> Iterator[Run]:
    """At each value in turn, with the heights and the noise about at their best."""
    axes = None
    for value in values:
        # A height may magnify a kernel's rounding until that has no Cholesky factor.
        (point,) = along(u, at, value[None])
        runs = (run_at(objective, point - fall * heights) for fall in range(MOST_FALLS))
        if not (run := next((run for run in runs if run.objective > -np.inf), None)):
            continue
        if heights.any():
            axes = whitening_axes(objective, run.u, heights) if axes is None else axes
            axes = quasi_newton(objective, run, axes, TOL, MOST_ITERATIONS)
        u = run.u
        yield run
