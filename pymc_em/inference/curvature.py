"""The observed information of the marginal objective, and the directions that have none."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_em.inference.chart import STEP, Chart
from pymc_em.search import boundary
from pymc_em.search.landscape import Landscape
from pymc_em.structure.space import LOGIT_LIMIT, Scale, Space

BOUNDARY = "on a boundary"
UNIDENTIFIED = "not identified"
NO_MAXIMUM = "not at a maximum"

LEVEL = 2e-3
"""One standard error away the objective falls by half a nat. If by less than this, it is level."""
WEAK = 1e-3
"""A direction with less than this share of the complete data's information may have none."""
UNRESOLVED = 1e-5
"""And one with less than this has to be measured again, with longer steps."""
SHORT_OF_MAXIMUM = 0.1
"""In nats. A point further below the maximum is half a standard error from it."""


@dataclass(frozen=True, eq=False)
class Curvature:
    """The Gaussian approximation at a point, in `u`."""

    space: Space
    u: np.ndarray
    root: np.ndarray
    """(axis, coordinate): moves of one standard error, along the axes that have one."""
    blind: np.ndarray
    """(axis, coordinate): the other axes, each as long as the complete data's standard error."""
    saddle: bool
    """Whether the objective curves upwards along one of those."""
    held: np.ndarray
    """For each coordinate, the reason that no axis moves it, or ""."""
    spreads: np.ndarray
    """Each coordinate's standard error given the latents; zero where no axis moves it."""
    gain: float
    """The nats that a Newton step would still gain."""
    inward: np.ndarray
    """For each coordinate, a move to a value that is typical of its prior."""

    @property
    def at_maximum(self) -> bool:
        return not self.saddle and self.gain < SHORT_OF_MAXIMUM

    def released(self, reason: str) -> np.ndarray:
        """`u` with the coordinates that are held for this reason moved well away."""
        return self.u + np.where(self.held == reason, self.inward, 0)

    @property
    def covariance(self) -> np.ndarray:
        """Of `u`. The largest entry of each simplex is the reference, so it has no variance."""
        return self.root.T @ self.root


def find_curvature(
    landscape: Landscape, x: np.ndarray, unused: np.ndarray | None = None
) -> Curvature:
    """The curvature at `x`. `unused` marks coordinates of `u` to leave out."""
    space = landscape.space
    u = np.nan_to_num(space.unconstrained(x), posinf=LOGIT_LIMIT, neginf=-LOGIT_LIMIT)
    pinned = boundary.distance(space, u) < 1e-12
    held = np.where(pinned, BOUNDARY, "").astype(object)
    if unused is not None:
        held[unused] = UNIDENTIFIED
    chart = Chart(landscape, u, space.places[pinned])
    free = np.flatnonzero((held == "") & ~_references(space, u))
    spreads = np.zeros(space.size)
    spreads[free] = chart.spreads(free)
    basis = chart.along(free, spreads[free])
    information = _information(chart, basis)

    lengths = np.fmax(np.abs(np.diag(information)), 1e-8) ** -0.5
    score = chart.scores(np.zeros((1, len(u))))[0] / landscape.nat
    falls = chart.falls(basis * lengths[:, None]) / landscape.nat
    level = (falls < LEVEL) | ~np.isfinite(np.diag(information))
    # A coordinate that is still far from its best is level on one side too.
    rise = np.fmax(-falls, np.minimum(np.abs(basis @ score) * lengths, 1) ** 2 / 2)
    held[free[level]] = _why_level(chart, free[level])
    spreads[free[level]] = 0
    basis, information = basis[~level], np.nan_to_num(information[np.ix_(~level, ~level)])

    values, vectors = np.linalg.eigh(information)
    gain = np.sum((vectors.T @ basis @ score) ** 2 / values / 2, where=values > WEAK)
    gain = float(np.nanmax(rise, initial=gain))
    if (values < WEAK).any() and gain < 0.01:
        # Along a curved ridge, any slope that is left passes for curvature.
        strong = values > WEAK
        chart = _polished(chart, (vectors[:, strong] / np.sqrt(values[strong])).T @ basis)
        values, vectors = np.linalg.eigh(np.nan_to_num(_information(chart, basis)))
    root, blind = _split_axes(chart, values, vectors.T @ basis)
    saddle = bool((values < -WEAK).any())
    root /= landscape.nat**0.5
    return Curvature(space, chart.u, root, blind, saddle, held, spreads, gain, _inward(chart))


def _references(space: Space, u: np.ndarray) -> np.ndarray:
    """The largest entry of each simplex: only differences from it matter."""
    at, flags = space.where[Scale.SIMPLEX], np.zeros(space.size, bool)
    ranked = at[np.argsort(-u[at], kind="stable")]
    flags[ranked[np.unique(space.groups[ranked], return_index=True)[1]]] = True
    return flags


def _information(chart: Chart, basis: np.ndarray) -> np.ndarray:
    moves = (chart.u + STEP * basis) - chart.u  # The steps that floating point can take.
    steps = moves.sum(1) / basis.sum(1)
    matrix = np.nan_to_num(chart.bends(moves), nan=0) @ basis.T / steps[:, None]
    return (matrix + matrix.T) / (2 * chart.landscape.nat)


def _inward(chart: Chart) -> np.ndarray:
    distances = chart.space.unconstrained(chart.landscape.blueprint.typical) - chart.u
    return np.where(np.abs(distances) > 0.1, distances, 0.5)


def _why_level(chart: Chart, coordinates: np.ndarray) -> np.ndarray:
    """A coordinate on a boundary matters further inside; one that is not identified never does."""
    moves = chart.along(coordinates, _inward(chart)[coordinates])
    here, *there = chart.heights(np.concatenate([np.zeros((1, len(chart.u))), moves]))
    return np.where(np.abs(np.subtract(there, here)) < 1e-5, UNIDENTIFIED, BOUNDARY)


def _polished(chart: Chart, root: np.ndarray) -> Chart:
    """The chart after Newton's steps along these axes, for as long as the slope falls."""
    best, least = chart, np.inf
    for _ in range(6):
        slope = root @ chart.scores(np.zeros((1, len(chart.u))))[0] / chart.landscape.nat
        if not slope @ slope < least:
            break
        best, least = chart, slope @ slope
        chart = replace(chart, u=chart.u + slope @ root)
    return best


def _split_axes(chart: Chart, values: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The principal axes with a standard error, scaled to it, and those without."""
    weak, matrix, nat = values < UNRESOLVED, np.diag(values), chart.landscape.nat
    kept = ~weak
    if weak.any():
        # Noise and curved ridges give curvatures that change with the step; collinearity does not.
        measured = []
        for step in (0.03, 0.01):
            steps = step * np.maximum(np.abs(values[weak, None]), 1e-14) ** -0.5
            matrix[weak] = chart.bends(steps * axes[weak]) @ axes.T / (steps * nat)
            explained = matrix[np.ix_(weak, ~weak)] ** 2 @ (1 / values[~weak])
            measured.append(np.diag(matrix)[weak] - explained)
        kept[weak] = (measured[1] > 1e-14) & (np.abs(measured[0] / measured[1] - 1) < 0.02)
        matrix[:, weak] = matrix[weak].T
    matrix = matrix[np.ix_(kept, kept)]
    scale = np.diag(matrix) ** -0.5
    # The symmetric root stays close to the principal axes.
    shares, turns = np.linalg.eigh(matrix * scale * scale[:, None])
    root = (turns * np.maximum(shares, 1e-6) ** -0.5) @ turns.T * scale @ axes[kept]
    level = chart.falls(root) < LEVEL * nat
    return root[~level], np.concatenate([axes[~kept], axes[kept][level]])
