"""Climb from several starts in step, so that they share each pass over the data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_em.model.types.space import LOG_LIMIT, TransformKind
from pymc_em.mstep.penalized_q import PenalizedQ, finite
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import whitening_axes
from pymc_em.optimize.solvers import boundary, support
from pymc_em.optimize.solvers.lbfgs import EM_STEP, GRAD, GRAD_FALL, MOVE, STEP_FALL, LBFGSMemory
from pymc_em.optimize.solvers.quasi_newton import borrowed_axes, quasi_newton
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.optimize.thresholds import SUNK
from pymc_em.settings import SearchOptions

PLAIN_ITERATIONS = 3
"""EM's first steps are long and safe; acceleration there only changes which optimum is found."""
SHRINKS = 2
LONGEST_STEP = 2.5
"""For a logarithm or a logit, unless EM's own step is longer."""
ESCAPE_LEVELS = np.array([1e-2, 1e-4, 1e-6, 0])
ROUNDING = 2e-15
MOST_IDLE = 12
"""After this many iterations in a row that gain nothing, a run has stalled."""
UNBELIEVABLE = 10.0
"""An accelerated move that gains so many times its promise has left the region where its model
holds, and may have landed in rounding error. A shorter one is tried."""
PATIENCE = 20
MOST_COORDINATES = 300
NEVER = 2**62
SHORT_TOL = 2e-3
"""For a run that cannot win."""


class Until(NamedTuple):
    """Where a climb stops: with less than `tol` nats left, or after `max_iter` iterations."""

    tol: float
    max_iter: int
    pause: int = NEVER
    """Or after so many moves, with those that failed, so all starts reach it in the same pass.
    One whose scale sinks pauses at once."""
    bar: float = -np.inf
    """Below this objective, `SHORT_TOL` is enough."""


class AcceleratedEM:
    """Monotone EM from each row of `u`. `advance` may be called again with a finer tolerance."""

    def __init__(
        self,
        objective: EMObjective,
        u: np.ndarray,
        runs: Sequence[Run],
        options: SearchOptions,
        observe: Callable[[Run], None] = lambda run: None,
    ):
        self.objective, self.options, self.observe = objective, options, observe
        self.accelerate = options.accelerate and not options.hard
        self.patience = _patience(objective) if self.accelerate else np.inf
        plain = objective.space.scale == TransformKind.IDENTITY
        self._longest = np.where(plain, np.inf, LONGEST_STEP)
        self._deepest = np.where(objective.scales, SUNK, np.inf)
        self.runs, self.secants = [Run("")] * len(u), LBFGSMemory(*u.shape)
        self.u, self.grad, self.em_step, self.move = np.zeros((4, *u.shape))
        self.value, self.gain, self.left, self.left_before, self.stretch = np.zeros((5, len(u)))
        self.tries, self.escapes, self.n_iter, self.idle = np.zeros((4, len(u)), int)
        """`tries` counts the accelerated moves still to try; at zero the move is EM's own."""
        self.ended, self.plain_until = np.zeros(len(u), bool), np.zeros(len(u), int)
        self.tol, self.bar = np.zeros((2, len(u)))
        self.limit, self.pause, self.n_failed = np.zeros((3, len(u)), int)
        """With `tol` and `bar`, each start's `Until`."""
        self.hessians = np.zeros((len(u), objective.m_step.n_kept))
        """Zero where a start's Hessians are yet to be measured."""
        self.leader: Run | None = None
        """A run at an optimum which the others are likely to share."""
        if runs:
            self.begin(slice(None), support.moved_inside(objective, u), runs)

    def begin(self, starts: slice, u: np.ndarray, runs: Sequence[Run]) -> None:
        """Give these starts to new runs."""
        self.u[starts], self.runs[starts] = u, runs
        self.secants.forget(starts)
        counts = self.tries, self.escapes, self.n_iter, self.n_failed, self.idle
        for array in (self.grad, self.move, self.em_step, self.hessians, *counts):
            array[starts] = 0
        self.ended[starts], self.stretch[starts] = False, 1
        self.gain[starts] = self.left[starts] = self.left_before[starts] = np.inf
        self.value[starts], self.tol[starts] = -np.inf, np.nan
        self.plain_until[starts] = PLAIN_ITERATIONS
        if self.accelerate and (known := self.objective.pooled_hessians) is not None:
            self.hessians[starts], self.plain_until[starts] = known, 0
        for start, run in zip(range(len(self.runs))[starts], runs):
            run.secants = self.secants.of(start)
            for own, inherited in zip(run.secants, run.parent.secants if run.parent else ()):
                own[:], self.plain_until[start] = inherited, 0
            if run.parent and self.objective.problem.effects and np.isfinite(self.patience):
                run.axes = run.parent.axes

    def objective_at(self, starts: np.ndarray) -> EMObjective:
        """The objective for a point from each of these starts, or for any from a lone one."""
        return self.objective

    def aim_for(self, starts: np.ndarray, until: Until) -> np.ndarray:
        """Set where the starts are to stop, and return those that may have a way to go."""
        tol, max_iter, due = until.tol * self.objective.weight_scale, until.max_iter, []
        for start in starts[~self.ended[starts]].tolist():
            run = self.runs[start]
            if self.tol[start] != tol or (run.status == Status.RUNNING and run.n_iter < max_iter):
                run.status = Status.RUNNING
                due.append(start)
        self.tol[starts], self.limit[starts], self.pause[starts] = tol, max_iter, until.pause
        self.bar[starts] = until.bar
        return np.array(due, int)

    def iterate(self, starts: np.ndarray) -> np.ndarray:
        """Try a move from each start that is still climbing, and return those."""
        starts = self._still_climbing(starts)
        slow = self.n_iter[starts] >= self.patience
        if slow.any() or self.objective.problem.effects:
            slow |= np.array([self.runs[start].axes is not None for start in starts], bool)
            slow &= np.isfinite(self.value[starts]) & (self.tol[starts] > 0)
            for start in starts[slow]:
                self._by_quasi_newton(start)
            starts = starts[~slow]
        for batch in self.objective.batches(starts):
            self._try_moves(batch)
        return starts

    def advance(self, starts: np.ndarray, until: Until) -> None:
        given, starts = starts[~self.ended[starts]], self.aim_for(starts, until)
        while starts.size:
            starts = self.iterate(starts)
        if self.objective.prior.support.factors and until.tol > 0 and not self.options.hard:
            going = (self.value[given] > -np.inf) & (self.n_iter[given] < self.options.max_iter)
            for batch in self.objective.batches(given[going]):
                for start in batch[support.is_blocked(self.objective, self.u[batch])]:
                    self._follow_edge(start)

    def _by_quasi_newton(self, start: int) -> None:
        """Go on without Q, and measure the information again every so often."""
        run, objective, size = self.runs[start], self.objective_at(np.r_[start]), self.u.shape[1]
        tol, capped = self.tol[start] / objective.weight_scale, objective.m_step.capped
        max_iter = int(min(self.limit[start], self.pause[start] - self.n_failed[start]))
        if run.n_iter <= self.patience and run.axes is None and self.leader:
            run.axes = borrowed_axes(self.leader, run, objective.weight_scale)
        while run.n_iter < max_iter and (run.status == Status.RUNNING or run.axes is None):
            if fresh := run.axes is None:
                run.axes = whitening_axes(objective, run.u)
                run.n_passes += size
            limit = min(max_iter, run.n_iter + PATIENCE + 2 * size)
            run.axes = quasi_newton(objective, run, run.axes, tol, limit, self.observe, capped)
            if run.n_iter == limit < max_iter or (run.status == Status.STALLED and not fresh):
                run.axes = None
        self.u[start], self.grad[start], self.value[start] = run.u, run.grad, run.objective
        self.n_iter[start], self.ended[start] = run.n_iter, run.status == Status.STALLED
        self.gain[start] = self.left[start] = np.inf

    def _follow_edge(self, start: int) -> None:
        run, objective = self.runs[start], self.objective
        run.u, optimal, n_passes = support.along_edge(objective, self.u[start])
        found = objective.evaluate((x := objective.space.constrain(run.u))[None])
        run.grad = np.zeros(len(run.u)) if optimal else found.q(run.u[None]).gradient[0]
        run.status = Status.CONVERGED if optimal else Status.STALLED
        run.n_passes += n_passes
        run.record(x, found.log_likelihood[0], found.value[0])
        self.ended[start] = True
        self.observe(run)

    def abandon(self, starts: Sequence[int]) -> None:
        for start in starts:
            self.ended[start], self.runs[start].status = True, Status.STALLED

    def _still_climbing(self, starts: np.ndarray) -> np.ndarray:
        tol, value, n_iter = self.tol[starts], self.value[starts], self.n_iter[starts]
        unvisited, ended = value == -np.inf, self.ended[starts]
        left = np.maximum.reduce([self.gain[starts], self.left[starts], self.left_before[starts]])
        may_end = (tol > 0) & ~(unvisited | ended)
        short = SHORT_TOL * self.objective.weight_scale * (value < self.bar[starts])
        tol = np.maximum(tol, short)
        arrived = may_end & (left < np.maximum(tol, ROUNDING * np.abs(value)))
        idle = may_end & (self.idle[starts] >= MOST_IDLE)
        if (arrived | idle).any():
            if self.accelerate and arrived.any():
                arrived[arrived] = ~self._escape(starts[arrived])
            self.tol[starts[arrived]] = tol[arrived]
            for start in starts[arrived].tolist():
                self.runs[start].status = Status.CONVERGED
            for start in starts[idle & ~arrived]:
                self._end(start)
            ended = ended | arrived | idle
        limit = np.minimum(self.limit[starts], self.pause[starts] - self.n_failed[starts])
        return starts[(unvisited | (n_iter < limit)) & ~ended]

    def _escape(self, starts: np.ndarray) -> np.ndarray:
        levels = ESCAPE_LEVELS[self.escapes[starts]]
        move = boundary.escape(self.objective.space, self.u[starts], self.grad[starts], levels)
        leaving = move.any(1)
        starts = starts[leaving]
        self.move[starts], self.tries[starts], self.left[starts] = move[leaving], 1, np.inf
        self.escapes[starts] += 1
        return leaving

    def _try_moves(self, starts: np.ndarray) -> None:
        objective, before = self.objective_at(starts), self.value[starts]
        u = objective.space.bounded(self.u[starts] + self.move[starts])
        x = objective.space.constrain(u)
        q, value, log_likelihoods = objective.evaluate(x, self.options.hard)
        for start in starts.tolist():
            self.runs[start].n_passes += 1
        slack = np.where(self.tries[starts] > 0, 0, 1e-9 + 50 * ROUNDING * np.abs(before))
        believable = UNBELIEVABLE * (self.left[starts] + objective.weight_scale)
        most = np.where(self.tries[starts] > 0, before + believable, np.inf)
        rose = np.isfinite(value) & (value >= before - slack) & (value < most)
        if not rose.all():
            self._retreat(starts[~rose])
            if not (kept := rose.nonzero()[0]).size:
                return
            starts, q, u, x = starts[kept], q.take(kept), u[kept], x[kept]
            before, value, log_likelihoods = before[kept], value[kept], log_likelihoods[kept]
        self.n_iter[starts] += before > -np.inf
        warm = self.n_iter[starts] >= self.plain_until[starts]
        if (
            self.patience <= PATIENCE
            and (self.n_iter[starts] >= self.patience).all()
            and self.tol[starts].all()
        ):
            grad, target = q(u).gradient, u  # Quasi-Newton takes over, and needs no M-step.
        else:
            grad, target = self._m_step(objective, q, u, starts)
        grad, em_step, gain = finite(grad), target - u, value - before
        gained = gain > ROUNDING * np.abs(value)
        self.idle[starts] = np.where(gained, 0, self.idle[starts] + 1)
        self.left_before[starts] = self.left[starts]
        if self.accelerate:
            self._aim(starts, u, grad, em_step, before > -np.inf, warm)
            self.escapes[starts[gain > 1e-3 * objective.weight_scale]] = 0
        else:  # Aitken: the gains fall geometrically, and this is the sum of those to come.
            rate = np.where(np.isfinite(self.gain[starts]), gain / self.gain[starts], 1)
            left = np.where(rate < 1, gain * rate / (1 - rate), np.inf)
            self.move[starts], self.left[starts] = em_step, np.where(gained, left, 0)
        self._pause_on_sinking(starts, u)
        self.u[starts], self.value[starts], self.gain[starts] = u, value, gain
        self.grad[starts], self.em_step[starts] = grad, em_step
        numbers = starts.tolist(), log_likelihoods.tolist(), value.tolist()
        for start, log_likelihood, logp, point, at, slope in zip(*numbers, x, u, grad):
            run = self.runs[start]
            run.u, run.grad = at, slope
            run.record(point, log_likelihood, logp)
            self.observe(run)

    def _pause_on_sinking(self, starts: np.ndarray, u: np.ndarray) -> None:
        """A scale that collapses costs every start that shares its passes, until it is dropped."""
        if (sunk := np.abs(u - self.objective.pooled) > self._deepest).any():
            sunk &= np.abs(self.u[starts] - self.objective.pooled) <= self._deepest
            self.pause[starts[sunk.any(1) & (self.pause[starts] < NEVER)]] = 0

    def _m_step(
        self, objective: EMObjective, q: PenalizedQ, u: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient at `u`, and where EM goes from there.

        A `warm` start needs only a direction, since the next E-step checks its move.
        """
        m_step, warm = objective.m_step, self.n_iter[starts] >= self.plain_until[starts]
        if not (self.accelerate or m_step.is_exact(q)):
            here, precision = q(u), 1e-11 * objective.weight_scale
            return here.gradient, m_step.maximise(q, u, precision, here=here)
        if not (self.accelerate and warm.any()):
            return m_step.propose(q, u)
        if warm.all():
            kept, n_moves = self.hessians[starts], self.n_iter[starts] + self.n_failed[starts]
            # Moves that failed count too, so that all starts measure theirs in the same pass.
            stale = (n_moves % m_step.life == 0) & (n_moves > 0) | ~kept.any(1)
            found = m_step.propose_at_once(q, u, kept, stale)
            self.hessians[starts] = kept
            return found
        grad, target = np.empty((2, *u.shape))
        for at in warm.nonzero()[0], (~warm).nonzero()[0]:
            grad[at], target[at] = self._m_step(objective, q.take(at), u[at], starts[at])
        return grad, target

    def _aim(
        self,
        starts: np.ndarray,
        u: np.ndarray,
        grad: np.ndarray,
        em_step: np.ndarray,
        seen: np.ndarray,
        warm: np.ndarray,
    ) -> None:
        """Choose the next move, and estimate the gain that is left."""
        m_step, vectors = self.objective.m_step, np.empty((5, *u.shape))
        # A probability or a shape that has all but reached its bound would swamp the secants.
        inside = boundary.is_inside(self.objective.space, u, u + em_step)
        if m_step.shapes.at.size:
            inside &= np.abs(m_step.capped(u, np.where(grad > 0, 1.0, -1.0), grad)) > 1e-9
        vectors[MOVE] = u - self.u[starts]
        vectors[GRAD_FALL] = self.grad[starts] - grad
        vectors[STEP_FALL] = self.em_step[starts] - em_step
        vectors[MOVE, ~seen], vectors[GRAD], vectors[EM_STEP] = 0, grad, em_step
        vectors *= inside
        concave, move = self.secants.update(starts, vectors.swapaxes(0, 1))
        stretch = np.where(concave | ~warm, 1, np.minimum(2 * self.stretch[starts], 1e6))
        if not (uphill := np.vecdot(move, vectors[GRAD]) > 0).all():
            self.secants.forget(starts[~uphill])
            move[~uphill] = em_step[~uphill]
        longest = self._longest + np.abs(em_step)
        move = np.minimum(np.maximum(move * stretch[:, None], -longest), longest)
        move = m_step.capped(u, np.where(inside, move, em_step), grad)
        promised, plain = np.vecdot(move, grad), np.abs(np.vecdot(em_step, grad))
        fast = warm & (promised > 0) & (promised < np.inf)
        self.move[starts], self.stretch[starts] = np.where(fast[:, None], move, em_step), stretch
        self.tries[starts], self.left[starts] = fast * (1 + SHRINKS), np.fmax(promised, plain)

    def _retreat(self, starts: np.ndarray) -> None:
        """After a move that lost: a shorter one, then EM's own, then a checked one, then none."""
        for start in starts.tolist():
            run, tries = self.runs[start], self.tries[start]
            self.n_failed[start] += 1
            if tries > 1 and self.left[start] > max(self.tol[start], 1e-13 * abs(run.objective)):
                self.tries[start] -= 1
                self.move[start] *= 0.25
            elif tries:
                self.tries[start], self.move[start], self.stretch[start] = 0, self.em_step[start], 1
                self.secants.forget(start)
            elif not run.points:
                self.ended[start], run.status = True, Status.IMPOSSIBLE
            elif self.accelerate and self.n_iter[start] >= self.plain_until[start]:
                self.move[start] = self.hessians[start] = 0
                self.plain_until[start] = self.n_iter[start] + 2  # The first only returns to here.
            elif self.tol[start] == 0:
                self.n_iter[start] += 1
                run.record(run.points[-1], run.log_likelihoods[-1], self.value[start])
            else:
                self._end(start)

    def _end(self, start: int) -> None:
        """End a run that can gain no more. It has converged if the gradient agrees."""
        promised, tol = abs(self.em_step[start] @ self.grad[start]), self.tol[start]
        noise = 1e-4 * self.objective.weight_scale + max(tol, 1e-13 * abs(self.value[start]))
        pinned = (np.abs(self.u[start]) >= LOG_LIMIT)[
            self.objective.space.scale == TransformKind.LOG
        ]
        pulled = np.abs(self.grad[start, self.objective.space.scale == TransformKind.LOG]) > noise
        self.ended[start] = True
        arrived = promised < noise and not (pinned & pulled).any()
        self.runs[start].status = Status.CONVERGED if arrived else Status.STALLED


def _patience(objective: EMObjective) -> float:
    """The iterations after which quasi-Newton takes over. It first needs a pass a coordinate."""
    problem, size = objective.problem, objective.space.size
    if size > MOST_COORDINATES or objective.prior.support.factors:
        return np.inf
    if not objective.marginal.traits.has_quick_q:
        return PLAIN_ITERATIONS if problem.labels else 1
    if problem.effects and not problem.labels and objective.is_costly:
        return 1 + size // 4
    return PATIENCE * (1 if not problem.labels else 3 if problem.effects else 20) + size


def climb_from(objective: EMObjective, u: np.ndarray, earlier: Run, options: SearchOptions) -> Run:
    """A whole climb from one point, which takes over from an earlier run."""
    run = Run(earlier.origin, n_passes=earlier.n_passes)
    AcceleratedEM(objective, u[None], [run], options).advance(
        np.arange(1), Until(options.tol, options.max_iter)
    )
    return run
