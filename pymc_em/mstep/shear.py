"""Axes along which differences can measure Q's curvature, where the coordinates are not such.

On a covariate like a Unix time, intercept and slope are so nearly one direction that a Hessian in
them has no digits left. Moving the intercept against the slope has the effect of centring it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from pymc_em.mstep.penalized_q import PenalizedQ, finite

WEAK = 1e-4
"""An axis that keeps less of its curvature, given the earlier ones, is made conjugate to them."""
NOISE_MARGIN = 10
"""So is a sheared one that keeps less than so many times the Hessian's asymmetry. Along a ridge an
axis is refined until rounding passes for a curvature of its own."""


@dataclass(frozen=True)
class ShearedQ:
    """Q's gradient along `axes` (axis, coordinate), with steps from `origin` taken along them."""

    q: PenalizedQ
    origin: np.ndarray
    axes: scipy.sparse.csr_array

    def along(self, grad: np.ndarray) -> np.ndarray:
        return times(grad, self.axes.T)

    def move(self, step: np.ndarray) -> np.ndarray:
        return times(step, self.axes)

    def grads(self, u: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.along(self.q.grads(self.origin + self.move(u - self.origin), coordinates))

    def take(self, starts: np.ndarray) -> "ShearedQ":
        return replace(self, q=self.q.take(starts), origin=self.origin[starts])


def times(values: np.ndarray, matrix: scipy.sparse.sparray) -> np.ndarray:
    """The product along the last axis."""
    return (values.reshape(-1, values.shape[-1]) @ matrix).reshape(values.shape)


def is_curved(q: PenalizedQ, u: np.ndarray, axis: np.ndarray) -> bool:
    """Whether Q's values bend along one standard error, as its gradients said that they would."""
    below, here, above = q(u + np.multiply.outer([-0.3, 0, 0.3], axis)).value[:, 0]
    return bool(abs(2 * here - below - above) > 0.1 * 0.3**2)


def conjugation(
    blocks: tuple[np.ndarray, ...],
    hessians: list[np.ndarray],
    among: np.ndarray,
    sheared: np.ndarray,
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """By Gram-Schmidt, what to add to each weak axis, and the share of curvature that it keeps.

    `hessians` are those of one start, and only the coordinates `among` take part. A share that
    their error hides is given as just below `WEAK`.
    """
    kept, entries = np.ones(len(among)), [(np.empty(0), *np.empty((2, 0), int))]
    for block, (hessian,) in zip(blocks, hessians):
        diagonal, width = np.abs(finite(np.diagonal(hessian, 0, -2, -1))), block.shape[1]
        unit = np.where(among[block] & (diagonal > 1e-300), diagonal, np.inf) ** -0.5
        scaled = finite((hessian + hessian.mT) / 2 * unit[..., None] * unit[:, None])
        errors = finite(np.abs(hessian - hessian.mT) * unit[..., None] * unit[:, None]).max(-1)
        least = np.maximum(WEAK, NOISE_MARGIN * errors * sheared[block])
        with suppress(np.linalg.LinAlgError):  # Mostly none is weak, which LAPACK sees sooner.
            root = np.linalg.cholesky(scaled + (unit == 0)[..., None] * np.eye(width))
            if (root.diagonal(0, -2, -1) ** 2 >= least).all():
                continue
        rows = np.concatenate([scaled, np.broadcast_to(np.eye(width), scaled.shape)], -1)
        for j in range(width - 1):
            pivot = np.where(np.abs(rows[:, j, j]) < least[:, j], np.inf, rows[:, j, j])
            rows[:, j + 1 :] -= rows[:, j + 1 :, j, None] / pivot[:, None, None] * rows[:, None, j]
        shares = np.where(unit > 0, np.abs(np.diagonal(rows, 0, -2, -1)), 1)
        kept[block] = np.where(shares < least, np.minimum(shares, WEAK / 2), shares)
        added = np.tril(rows[..., width:], -1) * (kept[block] < WEAK)[..., None]
        b, axis, other = added.nonzero()
        values = added[b, axis, other] * unit[b, other] / unit[b, axis]
        entries.append((values, block[b, axis], block[b, other]))
    values, *places = map(np.concatenate, zip(*entries))
    return scipy.sparse.csr_array((values, tuple(places)), (len(among),) * 2), kept
