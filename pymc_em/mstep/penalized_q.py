"""Q plus the log-prior, as a function of the unconstrained parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_em.compute.q import Q
from pymc_em.model.types.space import ParameterSpace, TransformKind

LogPrior = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def finite(values: np.ndarray) -> np.ndarray:
    """Zero in place of NaN and infinity, far sooner than by `np.nan_to_num`."""
    return np.where(np.isfinite(values), values, 0)


class QValue(NamedTuple):
    """The penalised Q at some points."""

    value: np.ndarray
    gradient: np.ndarray
    counts: np.ndarray
    """For each simplex entry w, w dQ/dw: its expected count, if Q is a sum of n log w."""

    def take(self, starts: np.ndarray) -> "QValue":
        return QValue(*(part[starts] for part in self))


@dataclass(frozen=True)
class PenalizedQ:
    """The function that an M-step raises, for each start."""

    space: ParameterSpace
    q: Q
    prior: LogPrior | None
    held: np.ndarray | None = None
    """(start, P): values that the prior reads in place of those in `x`; NaN elsewhere."""
    pinned: np.ndarray | None = None
    """The coordinates that are given no gradient, so that an M-step leaves them."""

    def _prior(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.prior
        if self.held is None:
            return self.prior(x)
        value, grad = self.prior(np.where(free := np.isnan(self.held), x, self.held))
        return value, grad * free

    def __call__(self, u: np.ndarray) -> QValue:
        """Evaluate at `u` (..., start, coordinate)."""
        x = self.space.constrain(u)
        value, grad = self.q(x)
        if self.prior:
            log_prior, prior_slope = self._prior(x)
            value, grad = value + log_prior, grad + prior_slope
        counts = (x * grad).take(self.space.places[self.space.where[TransformKind.SIMPLEX]], -1)
        return QValue(value, self._gradient(u, x, grad), counts)

    def grads(self, u: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """The gradient at `u`, right only in these coordinates."""
        x = self.space.constrain(u)
        self.q.add_grad(grad := np.zeros(x.shape), x, self.space.moved_by(coordinates))
        return self._gradient(u, x, grad + self._prior(x)[1] if self.prior else grad)

    def _gradient(self, u: np.ndarray, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        grad = self.space.gradient(u, x, grad)
        if self.pinned is not None:
            grad[..., self.pinned] = 0
        return grad

    def take(self, starts: np.ndarray) -> "PenalizedQ":
        held = None if self.held is None else self.held[starts]
        return PenalizedQ(self.space, self.q.take(starts), self.prior, held, self.pinned)
