"""Decide whether a run has ended at an optimum, whatever solver took it there, and if not go on.

It has if no level coordinate rises further inward, Newton's step promises next to nothing, and no
axis along which the objective is flat or curves upwards leads higher.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_em.estep.fixed_labels import FixedLabels
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.optimize.degeneracy.ridges import out_of_rounding, rising_ridges
from pymc_em.optimize.degeneracy.unresolved import infinite_spreads
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import (
    Information,
    count_weak,
    krylov_information,
    measure_information,
)
from pymc_em.optimize.local import LONGEST_LOG_STEP, LocalObjective
from pymc_em.optimize.plateaus import Scan, scan_plateaus
from pymc_em.optimize.signed_factors import through_zero
from pymc_em.optimize.solvers import boundary, support
from pymc_em.optimize.solvers.barrier import Barrier
from pymc_em.optimize.solvers.em import ESCAPE_LEVELS, climb_from
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, Status, run_at
from pymc_em.optimize.thresholds import ASCENT, CERTIFIED, DOUBTFUL
from pymc_em.settings import SearchOptions

PROBES = 10.0 ** np.arange(-2, 4)
DENSE_SIZE, DENSE_WORK = 60, 2e7
"""The information is measured in full for this many parameters, or at this cost."""
MOST_ROUNDS = 12
LEAST_ENDLESS_SKEW = 30.0
"""Where a climb towards infinity is certified, the third derivative is in the hundreds."""


def certify(
    objective: EMObjective,
    run: Run,
    options: SearchOptions,
    observe: Callable[[Run], None] = lambda run: None,
) -> None:
    """Take a run that has stopped to an optimum, and set its status and its limits."""
    if not options.tol or run.status not in (Status.CONVERGED, Status.STALLED) or not run.u.size:
        return
    if objective.prior.support.factors and support.is_blocked(objective, run.u[None])[0]:
        return  # The conditions at that edge have been checked.
    for turn in range(MOST_ROUNDS):
        if infinite_spreads(objective, run.points[-1]):
            return  # Any further gain would be the integral's own error.
        if (turn or run.status == Status.STALLED) and not options.hard:
            if _along_edge(objective, run):
                observe(run)
                return
        n_iter = run.n_iter
        verdict = _Certificate(_with_labels(objective, run, options), run, options).check()
        if run.n_iter > n_iter:
            observe(run)
        if verdict or run.n_iter >= options.max_iter:
            run.status = verdict or Status.RUNNING
            if verdict and not (run.is_regular or options.hard):
                for ridge in rising_ridges(objective, run.u):
                    run.end_at(ridge.top)
            return
    run.status = Status.STALLED


def _along_edge(objective: EMObjective, run: Run) -> bool:
    """Whether the run had stalled on an edge of the likelihood, and has now converged there."""
    if not ((barrier := Barrier.at(objective, run.u)) and (top := barrier.climb())):
        return False
    end = run_at(objective, top.u)
    if end.objective < run.objective - ASCENT * objective.weight_scale:
        return False
    run.end_at(end)
    run.n_weak = 0  # What was measured across the edge means nothing.
    return True


def solve(objective: EMObjective, u: np.ndarray, earlier: Run, options: SearchOptions) -> Run:
    """`climb_from`, with a certificate."""
    certify(objective, run := climb_from(objective, u, earlier, options), options)
    return run


def _with_labels(objective: EMObjective, run: Run, options: SearchOptions) -> EMObjective:
    if not options.hard:
        return objective
    fixed = replace(objective, marginal=FixedLabels(objective.marginal, run.points[-1]))
    return replace(fixed, guide=fixed)


@dataclass(frozen=True)
class _Certificate:
    """One examination of a run's last point."""

    objective: EMObjective
    run: Run
    options: SearchOptions

    @property
    def tolerance(self) -> float:
        rounding = 1e-13 * abs(self.run.objective) / self.objective.weight_scale
        return max(2 * self.options.tol, CERTIFIED) + rounding

    def check(self) -> Status | None:
        """The run's status, or None if it has moved on and must be examined again."""
        objective, run, space = self.objective, self.run, self.objective.space
        jumps = np.isin(np.arange(space.size), coordinates_of(space, objective.smoothness.jumps))
        scan, run.is_regular = scan_plateaus(objective, run.u, jumps), False
        if self._moved_to(np.reshape([*self._inward(scan)], (-1, space.size))):
            return None
        run.limits = scan.limits
        if scan.limits.any() and self._approached_limits():
            return None
        outward = boundary.inward(space, run.u) * run.grad <= 0
        gaps, pulls = boundary.distance(space, run.u), np.abs(run.grad) / objective.weight_scale
        arrived = outward & (gaps < boundary.NEAR) & (pulls < self.tolerance)
        arrived |= scan.limits != 0
        arrived[objective.m_step.at_cap(run.u)] = True
        arrived |= (gaps < 1e-12) & ((pulls < DOUBTFUL) | bool(objective.prior.factors))
        free = np.flatnonzero(~(arrived | jumps | space.references(run.u)))
        u = np.where(arrived, scan.inner, run.u)
        grad = run.grad if np.array_equal(u, run.u) else run_at(objective, u).grad

        guide = replace(objective.extended_to(objective.guide), weight_scale=objective.weight_scale)
        if guide.marginal is not objective.marginal:  # It has nearly this curvature.
            found = _information(guide.with_prior(objective.prior), u, free)
            saddle = (found.lengths(found.axes[found.upward]) < 5).any()
            if self._decrement(found, grad) < self.tolerance and not (saddle or found.kinked):
                run.n_weak = count_weak(objective, u, found)
                return Status.CONVERGED
        found = _information(objective, u, free, grad)
        decrement = self._decrement(found, grad)
        if decrement > self.tolerance or found.kinked:
            if self._climbed(u, arrived, found):
                return None
        doubtful = np.concatenate([found.axes[found.upward], found.flat])
        moves = np.multiply.outer([PROBES, -PROBES], doubtful).reshape(-1, space.size)
        if self._moved_to(u + space.shortened(moves, LONGEST_LOG_STEP)):
            return None
        run.n_weak = count_weak(objective, u, found)
        passed = decrement < max(DOUBTFUL, self.tolerance) or found.kinked
        if passed and found.third is not None and not (arrived | jumps).any():
            self._hand_on(found)
        return Status.CONVERGED if passed else Status.STALLED

    def _hand_on(self, found: Information) -> None:
        """Spare what follows the search from measuring an interior optimum again."""
        run, certified = self.run, self.objective.certified
        certified.clear()
        certified[run.points[-1].tobytes()] = run.grad, found
        is_bounded = (found.skews(found.axes) < LEAST_ENDLESS_SKEW).all()
        is_bounded &= out_of_rounding(self.objective, run.u) is run.u
        run.is_regular = bool(is_bounded and not (run.n_weak or self.options.hard))

    def _decrement(self, found: Information, grad: np.ndarray) -> float:
        return float(np.sum((found.basis @ grad / self.objective.weight_scale) ** 2) / 2)

    def _inward(self, scan: Scan) -> Iterator[np.ndarray]:
        """Points further from the boundaries, where the objective may be higher."""
        objective, u, grad = self.objective, self.run.u, self.run.grad
        if scan.gained:
            yield scan.best
        levels = ESCAPE_LEVELS[:-1]
        moves = boundary.escape(objective.space, np.tile(u, (len(levels), 1)), grad, levels)
        yield from u + moves[moves.any(1)]
        if not scan.gained:
            yield from through_zero(objective, scan.inner, scan.limits)

    def _approached_limits(self) -> bool:
        """Stride towards them for as long as the gains shrink as they should, unlike rounding."""
        objective, run, before = self.objective, self.run, self.run.objective
        outward = run.limits.copy()
        outward[objective.m_step.at_cap(run.u)] = 0
        points = run.u + np.arange(12)[:, None] * outward
        gains = np.diff(objective.logps(points)) / objective.weight_scale
        tol = self.options.tol
        real = (gains[:-1] > tol) & (gains[1:] < 0.7 * gains[:-1]) & (gains[1:] > -10 * tol)
        if strides := np.cumprod(real).sum():
            self._go_to(points[strides])
        return run.objective - before > DOUBTFUL * objective.weight_scale

    def _go_to(self, u: np.ndarray) -> None:
        self.run.extend(run_at(self.objective, u))

    def _moved_to(self, points: np.ndarray) -> bool:
        """Climb from the highest of the points, if that is above the run."""
        objective, run = self.objective, self.run
        if not len(points):
            return False
        points = run.u + objective.m_step.capped(run.u[None], points - run.u, run.grad[None])
        gains = (objective.logps(points) - run.objective) / objective.weight_scale
        gains[~np.isfinite(gains)] = -np.inf
        if gains.max() < max(ASCENT, self.tolerance):
            return False
        options = replace(self.options, max_iter=max(self.options.max_iter - run.n_iter - 1, 0))
        run.extend(climb_from(objective, points[gains.argmax()], Run(""), options))
        return True

    def _climbed(self, u: np.ndarray, held: np.ndarray, found: Information) -> bool:
        """Whether quasi-Newton gains anything. It can only find a kink from one side."""
        objective, run, before = self.objective, self.run, self.run.objective
        aside = np.cos(np.arange(len(found.axes))) @ found.axes * 0.05 * found.kinked
        rest = run_at(objective, u + aside)
        limit = min(self.options.max_iter - run.n_iter, 200 + 30 * len(found.basis))
        tol = min(self.options.tol, CERTIFIED)
        quasi_newton(objective, rest, found.basis, tol, limit, capped=objective.m_step.capped)
        restored = np.where(held, run.u, rest.u)
        run.extend(rest)
        if not np.array_equal(restored, rest.u):
            self._go_to(restored)
        return run.objective - before > self.tolerance * objective.weight_scale


def _information(
    objective: EMObjective, u: np.ndarray, free: np.ndarray, score: np.ndarray | None = None
) -> Information:
    if len(free) <= DENSE_SIZE or len(free) * max(objective.work, len(free) ** 2) < DENSE_WORK:
        return measure_information(LocalObjective(objective, u), free, score=score)
    return krylov_information(objective, u, free)
