"""Find where each unit's integrand peaks, and how wide it is there.

Each step fits a quadratic through points one standard deviation apart. That needs no derivative,
and it sees a kink or a wall at the scale that the nodes will.
"""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np

from pymc_em.estep.quadrature.blocks import Block

MOST_STEPS = 60
WIDEST_CHANGE = np.log(1e4)
SETTLED_MOVE, SETTLED_WIDTH = 0.4, 0.15
"""The last step, in standard deviations, and the last change in the logarithm of a width."""


@dataclass(frozen=True)
class ModeAndScale:
    """A Gaussian for each (start, unit), which places a rule's points."""

    centre: np.ndarray
    root: np.ndarray
    """(start, unit, dimension, axis): a step of one standard deviation along each axis."""
    height: np.ndarray
    """The log-density near the centre; -inf where there is no peak."""

    @classmethod
    def standard(cls, n_starts: int, block: Block) -> "ModeAndScale":
        shape = n_starts, len(block), block.dimension
        root = np.broadcast_to(np.eye(block.dimension), (*shape, block.dimension))
        return cls(np.zeros(shape), root, np.zeros(shape[:2]))

    def take(self, starts: np.ndarray, units: np.ndarray) -> "ModeAndScale":
        at = np.ix_(starts, units)
        return ModeAndScale(self.centre[at], self.root[at], self.height[at])

    def along_coordinates(self) -> "ModeAndScale":
        """The same Gaussians on triangular axes, as walls and tails mostly follow a coordinate."""
        if self.root.shape[-1] == 1:
            return self
        return ModeAndScale(
            self.centre, np.linalg.qr(np.nan_to_num(self.root).mT, "r").mT, self.height
        )

    def place(self, points: np.ndarray) -> np.ndarray:
        """From (node, axis) in standard deviations to (start, node, unit, dimension)."""
        n_starts, n_units, dimension = self.centre.shape
        offsets = points @ self.root.reshape(n_starts, -1, dimension).mT
        return self.centre[:, None] + offsets.reshape(n_starts, -1, n_units, dimension)

    def squared_distance(self, points: np.ndarray) -> np.ndarray:
        """From the centre to `points` (start, node, unit, dimension), in standard deviations."""
        usable = np.isfinite(self.log_volume)[..., None, None]
        root = np.where(usable, self.root, np.eye(self.root.shape[-1]))
        offsets = points - self.centre[:, None]
        if root.shape[-1] == 1:
            return (offsets[..., 0] / root[:, None, :, 0, 0]) ** 2
        scaled = offsets.swapaxes(1, 2) @ np.linalg.inv(root).mT
        return np.einsum("suna,suna->snu", scaled, scaled)

    @property
    def log_volume(self) -> np.ndarray:
        if self.root.shape[-1] == 1:
            return np.log(np.abs(self.root[..., 0, 0]))
        return np.linalg.slogdet(self.root)[1]

    @property
    def log_mass(self) -> np.ndarray:
        """Laplace's approximation to the integral, up to a constant."""
        return np.fmax(self.height + self.log_volume, -np.inf)


@cache
def _stencil(dimension: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points (node, axis), and maps from their logp to the gradient and minus the Hessian."""
    axes, pairs = np.eye(dimension), list(itertools.combinations(range(dimension), 2))
    # At the corners, so that a wall along one axis shows as no link with another.
    across = np.reshape([axes[a] + axes[b] for a, b in pairs], (-1, dimension))
    points = np.concatenate([np.zeros((1, dimension)), axes, across, -axes, -across])
    squares = (points[:, :, None] * points[:, None]).reshape(len(points), -1)
    grad = np.zeros_like(points)
    grad[1 : 1 + dimension], grad[1 + dimension + len(pairs) :][:dimension] = axes / 2, -axes / 2
    return points, grad, np.linalg.pinv(-squares / 2).T


def _newton(logps: np.ndarray, dimension: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the stencil's logp (pair, node): principal axes, and a move and width on each."""
    points, to_slope, to_bend = _stencil(dimension)
    whole = np.isfinite(logps).all(1)
    rises = np.where(whole[:, None], logps - logps[:, :1], 0)
    bend = (rises @ to_bend).reshape(-1, dimension, dimension)
    if dimension == 1:
        bends, axes = bend[:, 0], np.ones_like(bend)
    else:
        bends, axes = np.linalg.eigh(np.nan_to_num(bend, posinf=1e300, neginf=-1e300))
    size = np.maximum(np.abs(bends), 1e-8)
    move = np.einsum("pd,pda->pa", rises @ to_slope, axes) / size
    move = np.where(bends < -1e-3, np.copysign(np.maximum(np.abs(move), 1), move), move)
    width = -np.log(size) / 2
    # Beside a wall there is no quadratic: go to the best point, and look closer.
    axes[~whole], width[~whole] = np.eye(dimension), np.log(0.3)
    move[~whole] = points[logps[~whole].argmax(1)]
    return axes, move, width


def adapt(
    block: Block, x: np.ndarray, frames: ModeAndScale, most_steps: int = MOST_STEPS
) -> tuple[ModeAndScale, np.ndarray]:
    """Climb from each frame of finite height to a peak. Also gives where that settled."""
    points = _stencil(block.dimension)[0]
    centre, root, active = frames.centre.copy(), frames.root.copy(), frames.height > -np.inf
    best, height = centre.copy(), np.full(active.shape, -np.inf)
    leeway, last_change = np.full(active.shape, WIDEST_CHANGE), np.zeros(active.shape)
    units = np.arange(len(block))
    for _ in range(most_steps):
        if not active.any():
            break
        starts, kept, block = block.narrowed(active[:, units], len(points))
        units = units[kept]
        logps = block(
            x[starts], ModeAndScale(centre, root, height).take(starts, units).place(points)
        )
        rows, columns = np.nonzero(active[np.ix_(starts, units)])
        at, logps = (starts[rows], units[columns]), logps[rows, :, columns]

        fell = (logps[:, 0] < height[at] - 1) | (logps[:, 0] == -np.inf)
        back = at[0][fell], at[1][fell]
        centre[back] = best[back] + 0.2 * (centre[back] - best[back])
        active[back] = height[back] > -np.inf
        at, logps = (at[0][~fell], at[1][~fell]), logps[~fell]
        best[at], height[at] = centre[at], logps[:, 0]

        axes, move, width = _newton(logps, block.dimension)
        # A width that swings to and fro, as it does by a steep wall, is closed in on by halves.
        swung = width.sum(1) * last_change[at] < 0
        leeway[at] = np.where(
            swung, np.minimum(leeway[at], np.abs(last_change[at])) / 2, leeway[at]
        )
        width = np.clip(width, -leeway[at][:, None], leeway[at][:, None])
        leeway[at] = np.minimum(leeway[at] * np.where(swung, 1, 1.5), WIDEST_CHANGE)
        turned = root[at] @ axes if block.dimension > 1 else root[at]
        centre[at] += np.einsum("pda,pa->pd", turned, move)
        root[at] = turned * np.exp(width)[:, None]
        last_change[at] = np.copysign(np.abs(width).max(1), width.sum(1))
        moving = (np.abs(move) * np.exp(-width)).max(1) > SETTLED_MOVE
        active[at] = moving | (np.abs(last_change[at]) > SETTLED_WIDTH)
    found = ModeAndScale(np.where(active[..., None], best, centre), root, height)
    return found, ~active & (height > -np.inf)
