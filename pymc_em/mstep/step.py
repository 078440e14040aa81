"""The M-step: apply the updates in stages, and never let Q fall."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from pymc_em.model.properties.shapes import ShapeLimits
from pymc_em.mstep.closed_forms import ClosedForm, Counts
from pymc_em.mstep.forms import choose_updates
from pymc_em.mstep.newton import FD_STEP_IN_SE, Newton
from pymc_em.mstep.penalized_q import PenalizedQ, QValue, finite

NEGLIGIBLE = 1e-9
"""A gain so small that rounding in Q may hide it; the gradient is trusted instead."""
EXACT = 1e-8
"""A sweep that leaves a gradient this small beside its gain has missed by rounding alone."""
LEVEL = 1e-2
"""Only a shape with less gradient than this, and so about as little left to gain, stays stopped."""
RESOLUTION = 1e-4
"""In a logarithm or a logit, or as a share of a spread: a climb ends nearer than this."""
SHORTER = (np.array([0.5, 0.2, 0.05]), 10.0 ** -np.arange(2, 15, 1.5))
LEAST_KEPT_WIDTH = 6
"""A Hessian that takes so many gradients serves several accelerated iterations."""
HESSIAN_LIFE = 6
"""In iterations. A wide one is kept until the passes have cost about as much as it did."""
SHARED_WORK = 30_000
"""Up to this size, one call of Q for all of a stage's points is quicker than several."""

type Look = tuple[QValue, np.ndarray | None]
"""The penalised Q at a point, and perhaps the gradients near it that a stage will ask for."""


class Stage:
    """Updates that Q does not link, so that they can move together."""

    def __init__(self, newton: Newton | None, forms: list[ClosedForm]):
        self.newton, self.forms = newton, forms
        self.asking = [form for form in forms if not isinstance(form, Counts)]
        self.n_points = (newton.n_points if newton else 0) + bool(self.asking)

    def points(self, u: np.ndarray) -> list[np.ndarray]:
        """Arrays (point, start, coordinate): where the updates need the gradient."""
        points = [self._perturbed(u)[None]] if self.asking else []
        return [*points, self.newton.points(u, self.newton.fd_steps)] if self.newton else points

    def look(self, q: PenalizedQ, u: np.ndarray) -> Look:
        here, (grads,) = _look([self], q, u)
        return here, grads

    def step(
        self, q: PenalizedQ, u: np.ndarray, here: QValue, grads: np.ndarray | None
    ) -> np.ndarray:
        perturbed = here.gradient
        if self.asking and grads is not None:
            perturbed, grads = grads[0], grads[1:]
        elif self.asking:
            moving = np.concatenate([form.coordinates for form in self.asking])
            perturbed = q.grads(self._perturbed(u), moving)
        step, newton = np.zeros_like(u), self.newton
        if newton:
            step = newton.step(newton.factored(q, u, here.gradient, grads), here)
        for form in self.forms:
            step[:, form.coordinates] = form.step(u, here, perturbed)
        return step

    def _perturbed(self, u: np.ndarray) -> np.ndarray:
        perturbed = u.copy()
        for form in self.asking:
            perturbed[:, form.coordinates] += form.fd_step(u)
        return perturbed


class MStep:
    """The updates that suit one problem, chosen at the point `u` of a one-start penalised Q."""

    def __init__(
        self, q: PenalizedQ, u: np.ndarray, triangles: list[np.ndarray], shapes: ShapeLimits
    ):
        self.space, self.triangles, self.shapes = q.space, triangles, shapes
        self.newton, (first, *later) = choose_updates(q, u, triangles)
        self.stages = [Stage(self.newton, first), *(Stage(None, forms) for forms in later)]
        self.n_kept, newton = 0, self.newton
        """How many numbers `propose_at_once` keeps for each start."""
        if newton and newton.n_points >= LEAST_KEPT_WIDTH:
            self.n_kept = newton.n_factored
        self.life = max(HESSIAN_LIFE, newton.n_points // 4 if newton else 0)
        """For how many iterations they are kept."""
        # Made at once, two updates of one coordinate would go twice as far as either.
        moved = newton.coordinates if newton else ()
        forms = [[f for f in s.forms if f.coordinates[0] not in moved] for s in self.stages]
        self._afresh = [Stage(None if self.n_kept else newton, forms[0])]
        """What `propose_at_once` works out anew."""
        self._afresh += [Stage(None, own) for own in forms[1:] if own]

    def describe(self) -> dict[str, str]:
        """The update of each parameter, in words."""
        updates = [*filter(None, [self.newton]), *(f for stage in self.stages for f in stage.forms)]
        return {
            name: " and ".join(
                update.description
                for update in updates
                if ((update.coordinates >= block.start) & (update.coordinates < block.stop)).any()
            )
            for name, block in self.space.blocks.items()
        }

    def resolution(self, u: np.ndarray) -> np.ndarray:
        """For each coordinate near `u`, a difference that is far below its standard error."""
        steps = np.zeros(len(u))
        for form in (form for stage in self.stages for form in stage.asking):
            steps[form.coordinates] = RESOLUTION * np.abs(form.fd_step(u[None])[0])
        if self.newton:
            steps = np.where(self.newton.has_units, self.newton.fd_steps, steps)
        return np.where(self.space.unitless & ~self._has_units, RESOLUTION, steps)

    def spreads(self, u: np.ndarray, n_rows: int) -> np.ndarray:
        """For each coordinate near `u`, about its standard error from one row."""
        steps = self.resolution(u)
        spreads = np.where(self._has_units, steps / FD_STEP_IN_SE * n_rows**0.5, steps / RESOLUTION)
        return np.where(self.space.unitless, np.minimum(spreads, 1), spreads)

    @property
    def _has_units(self) -> np.ndarray:
        return self.newton.has_units if self.newton else np.zeros(self.space.size, bool)

    def sweep(self, q: PenalizedQ, u: np.ndarray, here: QValue) -> tuple[np.ndarray, QValue]:
        """Apply each update once. `here` is the penalised Q at `u`."""
        return self._sweep(q, u, (here, None), checks_last=True)

    def propose(self, q: PenalizedQ, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient at `u` and the end of a sweep, for a caller who will evaluate that point.

        Without a prior the closed forms are exact, so Q need not confirm a last stage of them.
        """
        look = self.stages[0].look(q, u)
        checks_last = bool(q.prior or self.stages[-1].newton)
        return look[0].gradient, self._sweep(q, u, look, checks_last)[0]

    def propose_at_once(
        self, q: PenalizedQ, u: np.ndarray, kept: np.ndarray, stale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same with every update made from `u`. It points uphill, but may go too far.

        Wide Hessians cost many gradients, so they are taken from `kept` (start, `n_kept`), where
        those of the `stale` starts are first replaced.
        """
        here, grads = _look(self._afresh, q, u)
        step = np.sum([stage.step(q, u, here, own) for stage, own in zip(self._afresh, grads)], 0)
        if self.newton and self.n_kept:
            if (at := stale.nonzero()[0]).size:
                parts = self.newton.factored(q.take(at), u[at], here.gradient[at])
                kept[at] = np.hstack([part.reshape(len(at), -1) for part in parts])
            step += self.newton.step(self.newton.unpacked(kept), here)
        return here.gradient, u + self._allowed(u, step, here)

    def _allowed(self, u: np.ndarray, step: np.ndarray, here: QValue) -> np.ndarray:
        return self.capped(u, self.space.bounded(u + finite(step)) - u, here.gradient)

    def is_exact(self, q: PenalizedQ) -> bool:
        """Whether one sweep is sure to reach the maximum."""
        return len(self.stages) == 1 and not (q.prior or self.newton)

    def _sweep(
        self, q: PenalizedQ, u: np.ndarray, look: Look, checks_last: bool
    ) -> tuple[np.ndarray, QValue]:
        for stage, following in zip(self.stages, [*self.stages[1:], _NO_STAGE]):
            here = look[0]
            step = self._allowed(u, stage.step(q, u, *look), here)
            if following is _NO_STAGE and not checks_last:
                return u + step, here
            if step.any():
                u, look = _advance(q, u, here, step, partial(following.look, q))
            else:
                look = here, None
        return u, look[0]

    def capped(self, u: np.ndarray, step: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The step, cut short where a shape that tends to its limit would climb on noise."""
        at, low, high = self.shapes
        if at.size:
            here, step = u[:, at], step.copy()
            within = np.clip(step[:, at], np.minimum(low - here, 0), np.maximum(high - here, 0))
            stops = (np.abs(grad[:, at]) < LEVEL) | self.shapes.are_inside(u)
            step[:, at] = np.where(stops, within, step[:, at])
        return step

    def at_cap(self, u: np.ndarray) -> np.ndarray:
        """The shapes among the coordinates of one point that `capped` has stopped."""
        return self.shapes.at[~self.shapes.are_inside(u)]

    def maximise(
        self,
        q: PenalizedQ,
        u: np.ndarray,
        precision: float = 1e-11,
        most_sweeps: int = 200,
        here: QValue | None = None,
    ) -> np.ndarray:
        """Sweep until less than about `precision` nats are left."""
        result, active, here = u.copy(), np.arange(len(u)), here or q(u)
        for _ in range(most_sweeps):
            moved, there = self.sweep(q, u, here)
            result[active] = moved
            left = np.abs(there.gradient * (moved - u)).sum(-1)
            gain = there.value - here.value
            going = (left > np.fmax(precision, EXACT * gain)) & ((gain > 0) | (left > 1e-3))
            going |= gain > 1e3 * np.abs(there.value)
            if not (going := np.flatnonzero(going)).size:
                break
            q, active = q.take(going), active[going]
            u, here = moved[going], there.take(going)
        return result


_NO_STAGE = Stage(None, [])


def _look(stages: list[Stage], q: PenalizedQ, u: np.ndarray) -> tuple[QValue, list]:
    """Q at `u`, and each stage's gradients near it if one call for all of them is quicker."""
    ends = list(accumulate((stage.n_points for stage in stages), initial=1))
    newton = stages[0].newton
    if ends[-1] == 1 or ends[-1] * len(u) * q.q.work > SHARED_WORK or (newton and newton.shear):
        return q(u), [None] * len(stages)
    found = q(np.concatenate([u[None], *(own for stage in stages for own in stage.points(u))]))
    here = QValue(found.value[0], found.gradient[0], found.counts[0])
    return here, [found.gradient[first:stop] for first, stop in pairwise(ends)]


def _advance(
    q: PenalizedQ,
    u: np.ndarray,
    here: QValue,
    step: np.ndarray,
    look: Callable[[np.ndarray], Look],
) -> tuple[np.ndarray, Look]:
    """Take the step, or the best of some shorter ones, or none."""
    there, grads = look(moved := u + step)
    promised = np.abs((here.gradient * step).sum(-1))
    slack = np.where(promised < NEGLIGIBLE + 1e-13 * np.abs(here.value), np.inf, 0)
    failed = np.flatnonzero(~(_usable(there) > np.fmax(here.value - slack, -np.inf)))
    if not failed.size:
        return moved, (there, grads)
    for mine, old in zip((moved, *there), (u, *here)):
        mine[failed] = old[failed]
    for lengths in SHORTER:
        failed = failed[np.isfinite(here.value[failed])]
        if not failed.size:
            break
        points = u[failed] + lengths[:, None, None] * step[failed]
        trial = q.take(failed)(points)
        best = _usable(trial).argmax(0), np.arange(len(failed))
        better = _usable(trial)[best] > here.value[failed]
        for mine, new in zip((moved, *there), (points, *trial)):
            mine[failed[better]] = new[best][better]
        failed = failed[~better]
    return moved, (there, None)


def _usable(height: QValue) -> np.ndarray:
    return np.where(np.isfinite(height.value + height.gradient.sum(-1)), height.value, -np.inf)
