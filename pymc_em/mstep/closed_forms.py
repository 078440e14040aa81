"""Updates that reach the maximum in one step, where Q has the form that they assume.

Each moves its `coordinates`. It may first ask for the gradient at a few perturbed points, and from
that it solves for the sufficient statistics. With a prior of another form the step is still a good
one, and the M-step repeats it.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.mstep.penalized_q import QValue, finite

FD_STEP = 0.1
SMALLEST_RATIO = 1e-10
"""Rounding hides a greater change than this in one step."""


@dataclass(frozen=True)
class Counts:
    """Q = sum of n log w over a simplex, so w is proportional to n."""

    coordinates: np.ndarray
    space: ParameterSpace
    description = "normalised counts"

    def step(self, u: np.ndarray, here: QValue, perturbed: np.ndarray) -> np.ndarray:
        simplex = self.space.where[TransformKind.SIMPLEX]
        counts = np.maximum(here.counts, 0)
        top = self.space.simplex_total(counts, np.maximum)
        step = np.where(top > 0, np.log(counts / top + 1e-300) - u[:, simplex], 0)
        return step[:, np.searchsorted(simplex, self.coordinates)]


@dataclass(frozen=True)
class Odds:
    """Q = a log p + b log(1 - p), so the odds are a / b."""

    coordinates: np.ndarray
    description = "ratio of counts"

    def fd_step(self, u: np.ndarray) -> np.ndarray:
        return np.where(u[..., self.coordinates] > 0, -1.0, 1.0)

    def solve(
        self, logit: np.ndarray, grad: np.ndarray, moved: np.ndarray, grad_moved: np.ndarray
    ) -> tuple:
        p, q, p_moved, q_moved = expit(logit), expit(-logit), expit(moved), expit(-moved)
        determinant = q * p_moved - p * q_moved
        a, b = grad * p_moved - grad_moved * p, grad * q_moved - grad_moved * q
        return a / determinant, b / determinant

    def step(self, u: np.ndarray, here: QValue, perturbed: np.ndarray) -> np.ndarray:
        logit, grad = u[:, self.coordinates], here.gradient[:, self.coordinates]
        a, b = self.solve(logit, grad, logit + self.fd_step(u), perturbed[:, self.coordinates])
        step = np.log(np.maximum(a, 1e-300)) - np.log(np.maximum(b, 1e-300)) - logit
        return np.where((a > 0) | (b > 0), step, np.sign(grad))

    def predict(self, u: np.ndarray, grads: np.ndarray) -> np.ndarray:
        """The gradient at a third point, from that at the first two."""
        a, b = self.solve(u[0], grads[0], u[1], grads[1])
        return a * expit(-u[2]) - b * expit(u[2])


def _root(
    grad: np.ndarray, grad_perturbed: np.ndarray, power: int
) -> tuple[np.ndarray, np.ndarray]:
    """Solve gradient = sign(power) (a - b t) for a and b, where t = 1 at the first point."""
    b = np.sign(power) * (grad - grad_perturbed) / np.expm1(power * FD_STEP)
    return np.sign(power) * grad + b, b


@dataclass(frozen=True)
class Power:
    """Q = (a log t - b t) / |power| for t = x^power, so t = a / b: a rate, or a scale."""

    coordinates: np.ndarray
    power: int

    @property
    def description(self) -> str:
        return "weighted rate" if self.power > 0 else "weighted spread"

    def fd_step(self, u: np.ndarray) -> np.ndarray:
        return np.full_like(u[..., self.coordinates], FD_STEP)

    def step(self, u: np.ndarray, here: QValue, perturbed: np.ndarray) -> np.ndarray:
        grad = here.gradient[:, self.coordinates]
        a, b = _root(grad, perturbed[:, self.coordinates], self.power)
        floor = SMALLEST_RATIO * np.abs(grad) + 1e-300
        return (np.log(np.maximum(a, floor)) - np.log(np.maximum(b, floor))) / self.power

    def predict(self, u: np.ndarray, grads: np.ndarray) -> np.ndarray:
        t = np.expm1(self.power * (u - u[0]))
        return grads[0] + (grads[1] - grads[0]) * t[2] / t[1]


@dataclass(frozen=True)
class Scatter:
    """Q = -n log det L - tr(S / LL') / 2 for a Cholesky factor L, so LL' = S / n."""

    triangles: np.ndarray
    description = "weighted covariance"

    @property
    def coordinates(self) -> np.ndarray:
        return self.triangles.ravel()

    @cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(int(np.sqrt(2 * self.triangles.shape[1])))

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return np.equal(*self._entries)

    def _matrix(self, entries: np.ndarray) -> np.ndarray:
        rows, columns = self._entries
        matrix = np.zeros((*entries.shape[:-1], rows[-1] + 1, rows[-1] + 1))
        matrix[..., rows, columns] = entries
        return matrix

    def well_conditioned(self, entries: np.ndarray) -> np.ndarray:
        """The factors with each diagonal entry as large as the rest of its row."""
        diagonal = self._diagonal
        rest = np.abs(self._matrix(np.where(diagonal, 0, entries))).sum(-1)[..., self._entries[0]]
        return np.where(diagonal, np.maximum(entries, np.log(rest)), entries)

    def fd_step(self, u: np.ndarray) -> np.ndarray:
        """Scale each factor up."""
        shift = np.where(self._diagonal, FD_STEP, np.expm1(FD_STEP) * u[..., self.triangles])
        return shift.reshape(*u.shape[:-1], -1)

    def factor(self, entries: np.ndarray) -> np.ndarray:
        return self._matrix(np.exp(entries, entries.copy(), where=self._diagonal))

    def excess(self, entries: np.ndarray, grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """L, and the scatter in L's own coordinates less n times the identity."""
        factor, grad = self.factor(entries), grad.copy()
        grad[..., self._diagonal] /= factor.diagonal(0, -2, -1)
        lower = factor.mT @ self._matrix(grad)
        return factor, np.where(np.tri(factor.shape[-1], dtype=bool), lower, lower.mT)

    def _mean_excess(self, entries: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The mean of the diagonal of `excess`, which is the slope along the factor's scale."""
        return np.vecdot(np.where(self._diagonal, 1, entries), grad) / self._diagonal.sum()

    def step(self, u: np.ndarray, here: QValue, perturbed: np.ndarray) -> np.ndarray:
        entries, grads = u[:, self.triangles], here.gradient[:, self.triangles]
        factor, excess = self.excess(entries, grads)
        grad = self._mean_excess(entries, grads)
        grad_moved = self._mean_excess(entries * np.exp(FD_STEP), perturbed[:, self.triangles])
        count = np.maximum(_root(grad, grad_moved, -2)[0], SMALLEST_RATIO * np.abs(grad))
        new = factor @ _factor_above_identity(finite(excess / count[..., None, None]))
        new = new[..., *self._entries]
        np.log(np.abs(new), new, where=self._diagonal)
        return (new - entries).reshape(len(u), -1)


def _factor_above_identity(excess: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the identity plus `excess`, with no direction lost in rounding."""
    with suppress(np.linalg.LinAlgError):
        root = np.linalg.cholesky(np.eye(excess.shape[-1]) + excess)
        if (np.abs(np.log(root.diagonal(0, -2, -1))) < 5).all():
            return root
    values, vectors = np.linalg.eigh(excess)
    values = np.maximum(1 + values, SMALLEST_RATIO * np.maximum(1, values[..., -1:] / 1e4))
    root = np.linalg.qr((vectors * np.sqrt(values)[..., None, :]).mT, mode="r").mT
    return root * np.sign(np.einsum("...ii->...i", root))[..., None, :]


@dataclass(frozen=True)
class Mean:
    """Q = -n (m - mean)' (LL')^-1 (m - mean) / 2, so the step to m is LL' gradient / n."""

    vectors: np.ndarray
    """(mean, element)"""
    scatter: Scatter
    """The factor L of each."""
    description = "weighted mean"

    @property
    def coordinates(self) -> np.ndarray:
        return self.vectors.ravel()

    def fd_step(self, u: np.ndarray) -> np.ndarray:
        return (
            self.scatter.factor(u[..., self.scatter.triangles]).sum(-1).reshape(*u.shape[:-1], -1)
        )

    def step(self, u: np.ndarray, here: QValue, perturbed: np.ndarray) -> np.ndarray:
        factor, grad = self.scatter.factor(u[:, self.scatter.triangles]), here.gradient
        count = (factor.sum(-1) * (grad - perturbed)[:, self.vectors]).mean(-1, keepdims=True)
        step = np.matvec(factor, np.vecmat(grad[:, self.vectors], factor))
        return (step / np.where(count > 0, count, np.inf)).reshape(len(u), -1)


ClosedForm = Counts | Mean | Odds | Power | Scatter
