"""A Gaussian that stands for the latents at each start, and the likelihood and score it gives."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_em.compute.q import Q, QTerm
from pymc_em.compute.terms.sigma_points import simplex
from pymc_em.estep.contract import Responsibilities
from pymc_em.estep.laplace.modes import Mode
from pymc_em.estep.laplace.system import Linear, Precision, Spread, total_grad, total_logp

FD_STEP = 4e-3
"""In standard deviations, for second differences of the gradient."""
RUNAWAY = 1e3
"""A mode whose mean seems this many standard deviations away lies on a plateau without end."""

type Points = tuple[np.ndarray, np.ndarray]
"""Draws (start, point, slot, cell), and weights that broadcast to (start, point, cell)."""


class Approximation(ABC):
    """What Laplace's approximation and its correction have in common."""

    mean: np.ndarray
    precision: Precision
    by_unit: np.ndarray
    """The log-likelihood of each (start, unit); -inf where there is no approximation."""

    def __init__(self, mode: Mode):
        self.mode, self.x, self.parts = mode, mode.x, mode.parts
        self.system = mode.precision.system

    @cached_property
    def spreads(self) -> list[Spread]:
        return [part.spread(self.precision.covariance) for part in self.parts]

    @property
    def log_likelihood(self) -> np.ndarray:
        weights = self.system.unit_weights
        return np.where(weights > 0, self.by_unit * weights, 0).sum(1)

    @abstractmethod
    def _score_points(self) -> Iterator[Points]:
        """For each part, points at which the log-density's gradients add up to the score."""

    @cached_property
    def score(self) -> np.ndarray:
        q, grad = self._weighted(self._score_points(), None), np.zeros(self.x.shape)
        q.add_grad(grad, self.x, self.system.layout.parameters)
        return grad

    def q(self, given: Responsibilities | None = None) -> Q:
        """The complete-data log-density, averaged over points with the Gaussian's moments."""
        points = (sigma_points(p, self.mean, own) for p, own in zip(self.parts, self.spreads))
        return self._weighted(points, given)

    @cached_property
    def _q_here(self) -> tuple[Q, np.ndarray, np.ndarray]:
        return (q := self.q()), *q(self.x)

    def _weighted(self, points: Iterator[Points], given: Responsibilities | None) -> Q:
        count, terms = len(self.x), []
        for part, (draws, weights) in zip(self.parts, points):
            shape = count, draws.shape[1], len(part.design.weights)
            weights = np.broadcast_to(weights * part.design.weights, shape)
            terms.append(part.cells.q(self.x, draws, weights, given))
        for rows, by_unit in self.system.plain:
            weights = self.system.unit_weights[by_unit.groups]
            terms.append(rows.weighted(np.broadcast_to(weights, (count, 1, len(weights)))))
        return Q(terms)

    def _log_integral(self, logps: Iterator[np.ndarray]) -> np.ndarray:
        """By unit, from the other cells' `logps`. The Gaussian cells are taken at the mean."""
        by_cell = (
            part.cells.logp(self.x, part(self.mean)[:, None])[:, 0]
            if part.cells.is_gaussian
            else next(logps)
            for part in self.parts
        )
        checks = (part.cells.check(self.x, part.draws(self.mean)) for part in self.parts)
        total = total_logp(self.parts, map(np.add, by_cell, checks)) + self.system.plain_logps(
            self.x
        )
        return total + self.precision.log_volume


def sigma_points(part: Linear, mean: np.ndarray, spread: Spread) -> Points:
    """The fewest points that have the predictors' mean and covariance."""
    points = simplex(part.cells.n_predictors)
    return placed(points, part, mean, spread), np.full((len(points), 1), 1 / len(points))


def placed(points: np.ndarray, part: Linear, mean: np.ndarray, spread: Spread) -> np.ndarray:
    """The draws at `points` (point, axis), which are in standard deviations."""
    n_starts, n_axes, *shape = spread.moves.shape
    moves = points @ spread.moves.reshape(n_starts, n_axes, -1)
    return part.draws(mean)[:, None] + moves.reshape(n_starts, -1, *shape)


class Laplace(Approximation):
    """The Gaussian with the mode and the curvature of the latents' density."""

    def __init__(self, mode: Mode):
        super().__init__(mode)
        self.mean, self.precision = mode.t, mode.precision
        self._skew = np.zeros(mode.t.shape)
        """The gradient of the log-volume in the latents, which takes third derivatives."""
        curved = []
        for part, own, spread in zip(self.parts, mode.expansions, self.spreads):
            if not part.cells.is_gaussian:
                moves = FD_STEP * spread.root.swapaxes(1, 2)
                points = own.at[:, None] + np.concatenate([moves, -moves], 1)
                change = part.cells.grad(self.x, points) - own.grad[:, None]
                self._skew += part.pull_back(change.sum(1) / (2 * FD_STEP**2))
                curved.append(own.logp)
        grad = total_grad(self.parts, mode.expansions) / 2 + self._skew
        total = self._log_integral(iter(curved)) + self.system.by_unit(grad * mode.step)
        self.shift = self.precision.solve(self._skew) + mode.step
        """From the mode to the true mean, to first order."""
        size = self.system.sites.size
        self.runaway = self.shift[:, :size] ** 2 > RUNAWAY**2 * self.precision.covariance[:, :size]
        found = mode.found & (self.system.by_unit(1.0 * self.runaway) == 0)
        self.by_unit = np.where(found & (total < np.inf), total, -np.inf)

    def _score_points(self) -> Iterator[Points]:
        """Differences for half the trace of covariance times Hessian, and for the mode's move."""
        for part, spread in zip(self.parts, self.spreads):
            centre, move = part.draws(self.mean)[:, None], part.draws(self.shift)[:, None]
            if part.cells.is_gaussian:
                draws, weights = sigma_points(part, self.mean, spread)
                blocks = [draws, centre + move, centre - move]
                weights = np.append(weights, [0.5, -0.5])
            else:
                size, moves = part.cells.n_predictors, FD_STEP * spread.moves
                moved = centre + FD_STEP**2 / size * move
                blocks = [centre, moved + moves, moved - moves]
                weights = np.append(1 - size / FD_STEP**2, np.full(2 * size, 0.5 / FD_STEP**2))
            n_cells = len(part.cells.units)
            blocks = [np.broadcast_to(own, (*own.shape[:-1], n_cells)) for own in blocks]
            yield np.concatenate(blocks, 1), weights[:, None]


@dataclass(frozen=True)
class MatchedQ(QTerm):
    """An approximation's Q, plus the linear term that makes its gradient the score.

    A quasi-Newton solver asks for nothing but that gradient, so the rest waits until it is needed.
    """

    approximation: Approximation
    starts: np.ndarray

    def take(self, starts: np.ndarray) -> "MatchedQ":
        return MatchedQ(self.approximation, self.starts[starts])

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        own, starts = self.approximation, self.starts
        entropy = own.precision.log_volume + own.system.unit_sizes / 2
        value += (own.log_likelihood - entropy @ own.system.unit_weights)[starts]
        grad += own.score[starts]
        if not np.array_equal(x, own.x[starts]):
            q, here, slope = own._q_here
            q.take(starts).add_to(value, grad, x)
            value += np.vecdot(x - own.x[starts], (own.score - slope)[starts]) - here[starts]
            grad -= slope[starts]

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        own, starts = self.approximation, self.starts
        q, _, slope = own._q_here
        q.take(starts).add_grad(grad, x, names)
        grad += (own.score - slope)[starts]
