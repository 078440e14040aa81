"""The observed information, as the axes that it makes orthonormal.

Differences of the score resolve only so wide a range of curvatures at once. So each axis that comes
out nearly level is lengthened to what seems one standard error, and measured again. The result does
not depend on the parameters' units or origins.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from pymc_em.model.types.space import TransformKind
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.local import STEP, LocalObjective
from pymc_em.optimize.objective import Objective

STEPS = (STEP, 1e-2, 3e-2, 1e-1, 5e-2, 1e-1)
"""In standard errors. They vary, since noise and curved ridges seem to curve by the step."""
RESOLVED = 1e-5
"""The least share of the complete data's information that the first differences can measure."""
ONE_SIDED = 1e-4
"""The step of a difference whose error is of the first order."""
ACROSS_RULES = 3e-2
"""The step of a difference that a change of quadrature rules would otherwise spoil."""
AGREEMENT = 0.02
LONGEST_AXIS, LONGEST_LOG_AXIS = 1e9, 10.0
"""In standard errors of the complete data, and in a logarithm."""
KINK_STEP, KINK_ROUNDS = 2.0, 12
MOST_CURVED, PROFILE_STEP, PROFILE_ROUNDS = 2, 0.05, 12
KRYLOV_AXES = 30
MANY = 500
"""With more coordinates, principal axes cost far more time and memory than a Cholesky factor."""


@dataclass(frozen=True)
class Information:
    """Moves (axis, coordinate) in `u`."""

    axes: np.ndarray
    """Each one standard error long, or as long as that would be if it curved downwards."""
    upward: np.ndarray
    """Whether the objective curves upwards along each of those."""
    flat: np.ndarray
    """The axes with no curvature, each one standard error of the complete data long."""
    spreads: np.ndarray
    """Each coordinate's standard error given the latents; zero where no axis moves it."""
    kinked: bool = False
    """Whether the curvature is an average over kinks."""
    third: np.ndarray | None = None
    """If measured: the third derivatives twice in the row's coordinate, and once in the column's.

    They are in standard errors of the complete data.
    """
    resolution: float = RESOLVED
    """The least share of the complete data's information that the first differences could show."""

    @property
    def basis(self) -> np.ndarray:
        return np.concatenate([self.axes, self.flat])

    def lengths(self, moves: np.ndarray) -> np.ndarray:
        """In standard errors of the complete data."""
        return _lengths(moves, self.spreads)

    def skews(self, moves: np.ndarray) -> np.ndarray:
        """About how large the third derivative along each move may be; infinite if unknown."""
        if self.third is None:
            return np.full(len(moves), np.inf)
        moves = moves / np.where(self.spreads > 0, self.spreads, 1)
        return np.fmin(np.vecdot(moves**2, np.abs(moves @ self.third.T)), np.inf)


def measure_information(
    local: LocalObjective,
    free: np.ndarray,
    spreads: np.ndarray | None = None,
    steps: tuple[float, ...] = STEPS,
    resolved: float = RESOLVED,
    score: np.ndarray | None = None,
) -> Information:
    """The information on the `free` coordinates, whose `spreads` may be known.

    Given the `score` at the point, the same differences also show the third derivatives.
    """
    lengths, third = np.zeros(len(local.u)), None
    lengths[free] = local.spreads(free) if spreads is None else spreads
    if len(free) > MANY and not local.objective.may_kink:
        if found := _by_cholesky(local, free, lengths, steps[0], resolved):
            return found

    def differences(at: np.ndarray, step: float) -> np.ndarray:
        """The axes, their products with the information, and how far the two sides' differ."""
        moves = _representable(local, step * local.along(at, lengths[at]))
        below, above = local.sides(moves) / (step * (scale := local.objective.weight_scale))
        gaps = (below + above) - 2 * (0 if score is None else score) / scale / step
        return np.stack([moves / step, finite(below - above) / 2, gaps * lengths])

    axes, products, gaps = first = differences(free, steps[0])
    if score is not None:
        third = np.zeros((len(lengths),) * 2)
        third[free] = gaps / steps[0]
    if third is not None and local.objective.marginal.traits.method == "quadrature":
        # The score jumps where a unit changes its rule, and a climb may well end at such a place.
        sizes = np.abs(gaps).max(1, initial=0)
        if (rough := np.flatnonzero(sizes > steps[0])).size:
            longer = differences(free[rough], ACROSS_RULES)
            better = np.abs(longer[2]).max(1) < sizes[rough]
            first[:, rough[better]] = longer[:, better]
            third[free[rough[better]]] = longer[2, better] / ACROSS_RULES
    found = _resolved(local, lengths, axes[:0], (axes, products), steps, resolved)
    found = replace(found, third=third)
    if len(steps) > 1 and local.objective.may_kink and not _is_smooth(local, found):
        return _across_kinks(local, found)
    return found


def measure_again(local: LocalObjective, found: Information, kept: np.ndarray) -> Information:
    """The information at a point very near that of `found`, whose `kept` axes still hold."""
    others = np.concatenate([found.axes[~kept], found.flat])
    first = _products(local, others / found.lengths(others)[:, None], STEPS[0])
    # Few axes say little of the noise, which shows only between two of them.
    again = _resolved(local, found.spreads, found.axes[kept], first, STEPS, found.resolution)
    return replace(again, third=found.third)


def _resolved(
    local: LocalObjective,
    lengths: np.ndarray,
    axes: np.ndarray,
    first: tuple[np.ndarray, ...],
    steps: tuple[float, ...] = STEPS,
    resolved: float = RESOLVED,
) -> Information:
    """Add to some `axes` that curve downwards, from the `first` products along the others."""
    (pending, products), signs = first, np.ones(len(axes))
    flat, resolution = pending, resolved
    for number, step in enumerate(steps):
        if not len(pending):
            break
        if number:
            pending, products = _products(local, pending, step)
        pending = pending - (products @ axes.T * signs) @ axes
        values, pending, noise = _principal(products, pending)
        size, least = np.abs(values), np.clip(30 * noise, resolved, max(resolved, 0.02))
        done = np.abs(size - 1) < AGREEMENT if number else size > least
        resolution = resolution if number else least.max()
        pending = pending / np.sqrt(np.maximum(size, 1e-8))[:, None]
        axes, signs = np.concatenate([axes, pending[done]]), np.append(signs, np.sign(values[done]))
        pending = local.space.shortened(pending[~done], LONGEST_LOG_AXIS)
        pending /= np.maximum(_lengths(pending, lengths) / LONGEST_AXIS, 1)[:, None]
        if done.any() or not number:  # Long steps along a curved ridge only turn its axis astray.
            flat = pending
    if len(steps) == len(STEPS) and 0 < len(flat) <= MOST_CURVED and (signs > 0).all():
        curvatures = _profile_curvatures(local, flat, axes)
        done = np.abs(np.log(curvatures)) < 1
        axes = np.concatenate([axes, flat[done] / np.sqrt(curvatures[done])[:, None]])
        flat, signs = flat[~done], np.ones(len(axes))
    flat = flat / _lengths(flat, lengths)[:, None]
    return Information(axes, signs < 0, flat, lengths, resolution=resolution)


def _profile_curvatures(local: LocalObjective, weak: np.ndarray, firm: np.ndarray) -> np.ndarray:
    """Along each `weak` axis, with the `firm` ones at their best. NaN unless both sides agree.

    A straight step leaves a narrow ridge that curves, and then shows little of the ridge itself.
    """
    moves = PROFILE_STEP * np.concatenate([-weak, weak])
    for _ in range(PROFILE_ROUNDS):
        scores = finite(local.scores(moves)) / local.objective.weight_scale
        moves += local.space.shortened((left := scores @ firm.T) @ firm, 1.0)
        if (is_settled := np.vecdot(left, left) < 1e-10).all():
            break
    slopes = np.where(is_settled, np.vecdot(scores, np.concatenate([weak, -weak])), np.nan)
    below, above = slopes.reshape(2, -1) / PROFILE_STEP
    return np.where(np.abs(np.log(below / above)) < 0.5, (below + above) / 2, np.nan)


def _by_cholesky(
    local: LocalObjective, free: np.ndarray, lengths: np.ndarray, step: float, resolved: float
) -> Information | None:
    """The information if the first differences show that every direction curves downwards."""
    matrix, sizes = np.empty((len(free), len(free))), lengths[free]
    for part in local.parts(len(free)):
        moves, products = _products(local, local.along(free[part], sizes[part]), step)
        matrix[part] = products[:, free] * sizes * (sizes[part] / moves.sum(1))[:, None]
    upper, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
    inverse = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0].T
    if failed or not np.vecdot(inverse, inverse).sum() < 1 / resolved:
        return None
    inverse *= sizes
    axes = inverse
    if not np.array_equal(free, np.arange(len(lengths))):
        axes = np.zeros((len(free), len(lengths)))
        axes[:, free] = inverse
    return Information(axes, np.zeros(len(free), bool), np.empty((0, len(lengths))), lengths)


def _lengths(moves: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    units = 1 / np.where(spreads > 0, spreads, 1)
    return np.sqrt(np.einsum("...i,i,...i,i->...", moves, units, moves, units)) + 1e-300


def _representable(local: LocalObjective, moves: np.ndarray) -> np.ndarray:
    """The nearest moves that floating point can take."""
    return (local.u + moves) - local.u


def _products(local: LocalObjective, axes: np.ndarray, step: float) -> tuple[np.ndarray, ...]:
    """The axes as they were stepped along, and the information times each."""
    below, above = local.sides(moves := _representable(local, step * axes))
    return moves / step, finite(below - above) / (2 * step * local.objective.weight_scale)


def _principal(products: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The curvatures, their axes, and their errors, which show as a lack of symmetry."""
    matrix = finite(products @ axes.T)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return values, vectors.T @ axes, np.abs(matrix - matrix.T).max(0) @ vectors**2


def _is_smooth(local: LocalObjective, found: Information) -> bool:
    """Whether the curvature holds over a longer step, and nothing falls along a flat axis."""
    axes, products = _products(local, found.axes, 0.1)
    holds = np.abs(np.abs(np.vecdot(products, axes)) - 1) < 0.25
    return bool(holds.all() and (local.falls(found.flat) < 1e-3).all())


def _across_kinks(local: LocalObjective, found: Information) -> Information:
    """Between kinks there may be no curvature, and at one it is infinite. So take long steps."""
    free = np.flatnonzero(found.spreads)
    axes = local.along(free, found.spreads[free])
    for number in range(KINK_ROUNDS):
        axes, products = _products(local, local.space.shortened(axes, 1.0), KINK_STEP)
        values = np.vecdot(products, axes)
        if number >= 3:  # Until each has about the right length, the axes cannot be compared.
            values, axes, _ = _principal(products, axes)
        axes = axes / np.sqrt(np.clip(np.abs(values), 1e-4, 1e4))[:, None]
        if number >= 3 and (np.abs(np.abs(values) - 1) < 0.2).all():
            break
    curved, spreads = np.abs(values) > 1e-4, np.linalg.norm(axes, axis=0)
    flat = axes[~curved] / _lengths(axes[~curved], spreads)[:, None]
    return Information(axes[curved], values[curved] < 0, flat, spreads, kinked=True)


def krylov_information(objective: EMObjective, u: np.ndarray, free: np.ndarray) -> Information:
    """The information on the subspace that holds Newton's step, for when parameters are many.

    These are conjugate gradients. EM's step is the score preconditioned by the complete data's
    information, so one pass gives both a Hessian-vector product and the next direction.
    """
    space, moving = objective.space, np.isin(np.arange(len(u)), free)
    m_step, kept = objective.m_step, np.zeros((1, objective.m_step.n_kept))

    def score_and_step(point: np.ndarray) -> np.ndarray:
        q = objective.evaluate(space.constrain(point[None])).q
        (grad,), (target,) = m_step.propose_at_once(q, point[None], kept, ~kept.any(1))
        step = target - point
        step[at] -= space.simplex_total(step[at] * references)
        return finite(np.stack([grad / objective.weight_scale, step])) * moving

    at = space.where[TransformKind.SIMPLEX]
    references = space.references(u)[at]
    residual = start = score_and_step(u)
    axes, products, signs = np.empty((0, len(u))), np.empty((0, len(u))), np.empty(0)
    while len(axes) < KRYLOV_AXES and (size := residual[0] @ residual[1]) > 1e-14:
        axis = (residual[1] - (products @ residual[1] * signs) @ axes) / np.sqrt(size)
        axis = space.shortened(axis, LONGEST_LOG_AXIS)
        change = (start - score_and_step(u + STEP * axis)) / STEP
        if not abs(curvature := change[0] @ axis) > RESOLVED:
            break
        axis, change = axis / np.sqrt(abs(curvature)), change / np.sqrt(abs(curvature))
        residual = residual - np.sign(curvature) * (residual[0] @ axis) * change
        axes, products = np.vstack([axes, axis]), np.vstack([products, change[0]])
        signs = np.append(signs, np.sign(curvature))
    return Information(axes, signs < 0, axes[:0], np.linalg.norm(axes, axis=0))


def count_weak(objective: Objective, u: np.ndarray, found: Information) -> int:
    """How many directions have next to no curvature, or owe much of it to the prior."""
    weak = len(found.flat) + np.sum(found.upward | (found.lengths(found.axes) > 100))
    if len(found.axes) and objective.prior.factors:
        ends = u + STEP * np.stack([-found.axes, found.axes])
        x = objective.space.constrain(ends)
        change = np.subtract(*objective.space.gradient(ends, x, objective.prior(x)[1]))
        shares = _principal(change / (2 * STEP * objective.weight_scale), found.axes)[0]
        weak += np.sum(shares > 0.2)
    return 0 if found.kinked else int(weak)


def whitening_axes(
    objective: Objective, u: np.ndarray, moving: np.ndarray | bool = True
) -> np.ndarray:
    """Moves of about one standard error that span the `moving` coordinates, at any point."""
    local, free = (
        LocalObjective(objective, u),
        np.flatnonzero(moving & ~objective.space.references(u)),
    )
    if objective.may_kink and objective.marginal.traits.has_q:
        found = measure_information(local, free)
    else:  # A solver needs few digits, so differences on one side will do.
        lengths, score = np.zeros(len(u)), local.score
        lengths[free] = local.spreads(free)
        moves = _representable(local, ONE_SIDED * local.along(free, lengths[free]))
        products = finite(score - local.scores(moves)) / (ONE_SIDED * objective.weight_scale)
        steps = STEPS if objective.marginal.traits.has_q else STEPS[:2]
        found = _resolved(local, lengths, moves[:0], (moves / ONE_SIDED, products), steps)
    return found.basis[np.isfinite(found.basis).all(1)]
