"""Stretch a grid to the reach of each unit's integrand, on each side of each axis.

The logarithm of a Gamma variable has a wall on one side and a long tail on the other. Under a
hyperbolic sine that is centred near the wall, the trapezoid rule needs few nodes for both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pymc_em.estep.quadrature.mode_and_scale import ModeAndScale
from pymc_em.estep.quadrature.rules import Rule, probes

DISTANCES = np.array([0.5, 1, 2, 3.2, 4.6, 6.5, 10, 18, 40, 150, 1e3, 3e4])
"""In standard deviations: where the integrand is tried."""
FALL = 15.0
"""In nats: what lies further below the peak is left out."""
CORE = 4.0
"""In standard deviations: the spacing grows beyond this, or beyond the nearer end."""
WIDER = 0.04
"""For each node of an axis. Finer rules reach further, and so notice mass off the axes."""


@dataclass(frozen=True)
class FittedGrid:
    """A product rule for each (start, unit)."""

    frames: ModeAndScale
    numbers: np.ndarray
    """(axis, node): each node's place along each axis."""
    lines: np.ndarray
    """(start, place, unit, axis), in standard deviations."""
    line_weights: np.ndarray

    @staticmethod
    def of(
        rule: Rule, frames: ModeAndScale, logps_at: Callable[[np.ndarray], np.ndarray]
    ) -> "FittedGrid":
        return FittedGrid(frames, rule.points.T, *_lines(rule.fitted, frames, logps_at))

    @property
    def points(self) -> np.ndarray:
        """(start, node, unit, dimension)."""
        steps = self.lines[..., None, :] * self.frames.root[:, None]
        return self._over_axes(steps) + self.frames.centre[:, None]

    @property
    def log_weights(self) -> np.ndarray:
        return self._over_axes(self.line_weights)

    def moments(self, weights: np.ndarray) -> np.ndarray:
        """The sums (start, function, unit) of the `probes`, under weights (start, node, unit)."""
        places = np.arange(self.lines.shape[1])[:, None]
        margins = np.stack([1.0 * (places == own) @ weights for own in self.numbers], -1)
        return (np.tile(margins, 2) * probes(self.lines)).sum(1).mT

    def _over_axes(self, parts: np.ndarray) -> np.ndarray:
        return reduce(
            np.add, (parts[..., axis].take(at, 1) for axis, at in enumerate(self.numbers))
        )


def _lines(
    size: int, frames: ModeAndScale, logps_at: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    n_starts, n_units, dimension = frames.centre.shape
    rays = np.multiply.outer([-DISTANCES, DISTANCES], np.eye(dimension)).reshape(-1, dimension)
    logps = logps_at(frames.place(rays)).reshape(n_starts, 2, -1, dimension, n_units)
    logps = logps.transpose(1, 0, 4, 3, 2) - frames.height[..., None, None]
    low, high = _reach(logps + np.log(DISTANCES) + FALL)[:, :, None]
    width = np.minimum(np.minimum(low, high), CORE)
    centre, margin = width * (low - high) / (low + high) / 2, WIDER * (size - 16)
    steps, spacing = np.linspace(
        np.arcsinh((-low - centre) / width)[:, 0] - margin,
        np.arcsinh((high - centre) / width)[:, 0] + margin,
        size,
        retstep=True,
        axis=1,
    )
    weights = width * np.cosh(steps) * np.expand_dims(spacing, 1)
    return centre + width * np.sinh(steps), np.log(weights)


def _reach(excess: np.ndarray) -> np.ndarray:
    """The last distance at which `excess` (..., distance) falls through zero."""
    last = np.where(excess[..., :-1] > 0, np.arange(len(DISTANCES) - 1), 0).max(-1)
    above, below = (np.take_along_axis(excess, last[..., None] + i, -1)[..., 0] for i in (0, 1))
    # Before a wall, a straight line would cross too soon.
    share = np.nan_to_num(above / (above - np.maximum(below, -3 * FALL)), nan=1).clip(0, 1) ** 0.5
    return DISTANCES[last] + share * np.diff(DISTANCES)[last]
