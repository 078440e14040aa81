"""Q plus the log-prior, as a function of the unconstrained parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_em.estep.contract import Expectation
from pymc_em.structure.parameters.space import Scale, Space

LogPrior = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def finite(values: np.ndarray) -> np.ndarray:
    """Zero in place of NaN and infinity, far sooner than by `np.nan_to_num`."""
    return np.where(np.isfinite(values), values, 0)


class Height(NamedTuple):
    """The surrogate at some points."""

    value: np.ndarray
    gradient: np.ndarray
    counts: np.ndarray
    """For each simplex entry w, w dQ/dw: its expected count, if Q is a sum of n log w."""

    def take(self, starts: np.ndarray) -> "Height":
        return Height(*(part[starts] for part in self))


@dataclass(frozen=True)
class Surrogate:
    """The function that an M-step raises, for each start."""

    space: Space
    expectation: Expectation
    prior: LogPrior | None

    def __call__(self, u: np.ndarray) -> Height:
        """Evaluate at `u` (..., start, coordinate)."""
        x = self.space.natural(u)
        value, slope = self.expectation.q(x)
        if self.prior:
            log_prior, prior_slope = self.prior(x)
            value, slope = value + log_prior, slope + prior_slope
        simplex = self.space.places[self.space.where[Scale.SIMPLEX]]
        counts = x[..., simplex] * slope[..., simplex]
        return Height(value, self.space.gradient(u, x, slope), counts)

    def slopes(self, u: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """The gradient at `u`, right only in these coordinates."""
        x = self.space.natural(u)
        slope = self.expectation.slopes(x, self.space.moved_by(coordinates))
        return self.space.gradient(u, x, slope + self.prior(x)[1] if self.prior else slope)

    def take(self, starts: np.ndarray) -> "Surrogate":
        return replace(self, expectation=self.expectation.take(starts))
