"""Scales that have all but reached zero, where the objective is level in their logarithm.

A climb cannot tell an optimum there from a plateau below a higher one, so a scan decides.
"""

from dataclasses import dataclass

import numpy as np

from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.solvers.run import run_at
from pymc_em.optimize.thresholds import ASCENT

LEVEL = 0.02
"""In nats for each unit of a logarithm."""
FALL = 1.0
"""A scan ends once the objective has fallen this many nats below its best."""
STRIDES_PER_PASS = 6
LONGEST_SCAN = 48
DEEPEST = 20.0
"""A coordinate at the limit of floating point is scanned from this far beyond a typical value."""


@dataclass(frozen=True)
class Scan:
    """What lies along the level coordinates of a point."""

    best: np.ndarray
    """The highest point found, which is the first unless another gains more than rounding."""
    gained: bool
    limits: np.ndarray
    """-1 or 1 for each coordinate whose optimum lies at that end of its range, and 0 elsewhere."""
    inner: np.ndarray
    """The point with those coordinates as far inward as the objective stays level.

    Latents with a scale near zero pin their mean, whose score then has no digits left.
    """


def scan_plateaus(objective: Objective, u: np.ndarray, skipped: np.ndarray | bool = False) -> Scan:
    """Follow each level coordinate until the objective falls."""
    space, limits, inner, gained = objective.space, objective.shapes.reached(u), u.copy(), False
    level = np.flatnonzero(_is_level(objective, u) & ~np.asarray(skipped))
    logp = objective.logps(u[None])[0] if level.size else 0.0
    typical = space.unconstrain(objective.model_graph.typical)
    for coordinate in level.tolist():
        start, axis = u.copy(), np.eye(1, len(u), coordinate)[0]
        if space.unitless[coordinate] and abs(gap := (u - typical)[coordinate]) > LONGEST_SCAN:
            start[coordinate] = typical[coordinate] + DEEPEST * np.sign(gap)
        high = space.scale[coordinate] == TransformKind.LOGIT and u[coordinate] > 0
        for sign in (-1, 1) if high else (1, -1):
            room = objective.shapes.room(start, coordinate, sign)
            distance, top, fell, plateau = _follow(objective, start, sign * axis, logp, room)
            if top > logp + LEVEL / 10 * objective.weight_scale:
                u, logp, gained = start + distance * sign * axis, top, True
            elif not fell:
                continue
            elif _is_at_limit(objective, u, sign * axis, logp):
                limits[coordinate] = -sign
                if objective.problem.effects and plateau:
                    inner[coordinate] = start[coordinate] + sign * plateau
            break
    return Scan(u, gained, limits, inner)


def _is_level(objective: Objective, u: np.ndarray) -> np.ndarray:
    """Whether each coordinate has a limit, and still no gradient after all such have moved."""
    space, scale = objective.space, objective.weight_scale
    logits = space.scale == TransformKind.LOGIT
    bounded = objective.log_scales | logits | (space.scale == TransformKind.OTHER) & ~space.circular
    if not bounded.any():
        return bounded
    # Under the long move, one coordinate may take another off its plateau.
    lengths = np.array([1, 0.04][: 1 if objective.problem.effects else 2])[:, None, None]
    moved = space.bounded(u + lengths * bounded / 2)
    # Labels are held, or so long a move could empty a state and level all of its parameters.
    origin = moved[0] if objective.problem.effects else u[None]
    grads = objective.evaluate(space.constrain(origin)).q(moved).gradient
    grad = np.fmin.reduce(np.abs(grads) / lengths)[0]
    # Where a probability's own slope does not vanish, its sign settles the matter.
    return bounded & (grad < LEVEL * scale * np.where(logits, np.exp(-np.abs(u)), 1))


def _is_at_limit(objective: Objective, u: np.ndarray, inward: np.ndarray, logp: float) -> bool:
    """False at an optimum that is close to the limit, but falls away on both sides."""
    inside, outside = objective.logps(np.stack([u + inward, u - inward]))
    if objective.space.scale[inward != 0] == TransformKind.OTHER:  # It may have large units.
        inside, outside = objective.logps(np.stack([u + 20 * inward, u - 20 * inward]))
    return not (inside < logp - 10 * ASCENT and outside < logp - ASCENT / 10)


def rescaled(objective: Objective, u: np.ndarray) -> np.ndarray:
    """The point after a coarse search along all scales together, and then each parameter's."""
    space, scales = objective.space, objective.log_scales
    numbers = np.arange(space.size)
    own = [scales & (numbers >= at.start) & (numbers < at.stop) for at in space.blocks.values()]
    distance, grad, logp = 1.0, np.zeros(space.size), 0.0
    for members in filter(np.any, [scales, *own]):
        if distance:
            q, (logp,), _ = objective.evaluate(space.constrain(u[None]))
            grad = np.nan_to_num(q(u[None]).gradient[0])
        move = members * (1.0 if grad @ members > 0 else -1.0)
        if grad @ members > 0:
            distance = _follow(objective, u, move, logp)[0]
        elif members is scales or not objective.is_costly:
            distance = _descend(objective, u, move, logp, grad)
        else:  # One M-step brings all of these most of the way down at once.
            distance = 0
        u = u + distance * move
    return u


def _descend(
    objective: Objective, u: np.ndarray, move: np.ndarray, logp: float, grad: np.ndarray
) -> float:
    """How many strides towards zero each gain. The fall that ends a scan may never come."""
    least = FALL * objective.weight_scale
    slope = promised = grad @ move
    for distance in range(LONGEST_SCAN):
        if not promised > least:
            return distance
        there = run_at(objective, u + (distance + 1) * move)
        if not there.objective > logp + least:
            return distance
        logp, before, slope = there.objective, slope, there.grad @ move
        promised = slope - max(before - slope, 0) / 2
    return LONGEST_SCAN


def _follow(
    objective: Objective, u: np.ndarray, move: np.ndarray, logp: float, room: float = np.inf
) -> tuple[float, float, bool, float]:
    """How far along `move` it is highest, that logp, whether it fell, and how far it was level."""
    best, together = 0.0, 1 if objective.is_costly else STRIDES_PER_PASS
    plateau, was_level = 0.0, False
    last, level, rounding = logp, False, ASCENT * objective.weight_scale
    for distances in np.arange(1.0, LONGEST_SCAN + 1).reshape(-1, together):
        for distance, found in zip(distances, objective.logps(u + distances[:, None] * move)):
            if distance > room:
                return best, logp, False, plateau
            change = abs(found - last)
            if (was_level := was_level or level) and rounding < change < np.inf:
                noise = rounding_noise(objective, u + distance * move, move)
                if noise > FALL / 10 * objective.weight_scale and noise > change / 10:
                    return best, logp, False, plateau
                if noise > change / 10:
                    continue
                was_level = noise > change / 1000  # Else the plateau has ended in a slope.
            last, level = found, change <= rounding
            if not found > logp - FALL * objective.weight_scale:
                return best, logp, bool(np.isfinite(found)), plateau
            if found > logp - rounding:
                plateau = distance
            if found > logp + level * rounding:
                best, logp = distance, found
    return best, logp, False, plateau


def rounding_noise(objective: Objective, u: np.ndarray, move: np.ndarray) -> float:
    """How much the objective varies among points that all but coincide.

    A plateau may end in rounding and not in a gradient, as a Gamma's does once its shape is huge.
    """
    logps = objective.logps(u + 1e-5 * np.arange(STRIDES_PER_PASS)[:, None] * move)
    return float(np.ptp(logps)) if np.isfinite(logps).all() else 0.0
