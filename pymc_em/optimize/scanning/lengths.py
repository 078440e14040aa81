"""Profile the length-scales. Each feature of the data, slow or fast, gives them an optimum."""

from collections.abc import Iterator

import numpy as np

from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import whitening_axes
from pymc_em.optimize.scanning.lines import along
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, run_at

TOL, MOST_ITERATIONS = 0.2, 4
"""Of the climb at each length."""
MOST_FALLS = 6
SUNK = 2.0
"""In the logarithm of a height. One that is far lower than at first would have no gradient."""


def at_lengths(
    objective: EMObjective, u: np.ndarray, grids: dict[int, np.ndarray], base_point: np.ndarray
) -> Iterator[np.ndarray]:
    """The points of each length-scale's profile through the optimum `u` that may lead to another.

    Those are its peaks, and the points where it rises again on the way out.
    """
    heights = objective.log_scales & ~np.isin(np.arange(len(u)), list(grids))
    start = np.where(heights, np.maximum(u, base_point - SUNK), u)
    least = TOL * objective.weight_scale
    for at, grid in grids.items():
        for sign, values in (-1, grid[grid < u[at] - 0.25][::-1]), (1, grid[grid > u[at] + 0.25]):
            runs = list(_profile(objective, start, at, values, heights))
            before = [np.inf, *(run.objective for run in runs)]
            rising = [
                run
                for run, logp in zip(runs, before)
                if run.objective > logp + least or sign * run.grad[at] > least
            ]
            if rising:
                yield max(rising, key=lambda run: run.objective).u[None]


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
