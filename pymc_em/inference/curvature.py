"""The observed information of the marginal objective, and the directions that have none."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.space import LOGIT_LIMIT, ParameterSpace
from pymc_em.optimize.degeneracy.infinite import Infinite
from pymc_em.optimize.information import STEPS, Information, measure_again, measure_information
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.plateaus import scan_plateaus
from pymc_em.optimize.solvers import boundary

BOUNDARY = "on a boundary"
UNIDENTIFIED = "not identified"
NO_MAXIMUM = "not at a maximum"
NOISE = "lost in Monte Carlo error"

LEVEL = 2e-3
"""One standard error away the objective falls by half a nat. If by less than this, it is level."""
WEAK = 1e-3
"""A direction with less than this share of the complete data's information may have none."""
WEAK_IF_SAMPLED = 0.02
"""The observed information is a difference, of which draws give one side to about this share."""
SKEWED, SKEWED_COORDINATE = 2.0, 0.3
"""With a smaller third derivative, the curvature shows how far the objective falls: over a standard
error, and over one of the complete data."""
SHORT_OF_MAXIMUM = 0.1
"""In nats. A point further below the maximum is half a standard error from it."""


@dataclass(frozen=True, eq=False)
class ObservedInformation:
    """The Gaussian approximation at a point, in `u`."""

    space: ParameterSpace
    u: np.ndarray
    root: np.ndarray
    """(axis, coordinate): moves of one standard error, along the axes that have one."""
    null_space: np.ndarray
    """(axis, coordinate): the other axes, each as long as the complete data's standard error."""
    saddle: bool
    """Whether the objective curves upwards along one of those."""
    held: np.ndarray
    """For each coordinate, the reason that no axis moves it, or ""."""
    spreads: np.ndarray
    """Each coordinate's standard error given the latents; zero where no axis moves it."""
    gain: float
    """The nats that a Newton step would still gain."""
    inward: np.ndarray
    """For each coordinate, a move to a value that is typical of its prior."""
    sampled: bool = False
    """Whether it is an estimate from draws, in which the null space is lost."""
    infinite: Infinite | None = None
    """The estimates that are, if any."""

    @property
    def at_maximum(self) -> bool:
        return not self.saddle and self.gain < SHORT_OF_MAXIMUM

    @property
    def finite(self) -> np.ndarray:
        """`x` with those estimates moved inward."""
        x = self.space.constrain(self.u)
        if self.infinite:
            x[self.infinite.positions] = self.infinite.outward[0, self.infinite.positions]
        return x

    def released(self, reason: str) -> np.ndarray:
        """`u` with the coordinates that are held for this reason moved well away."""
        return self.u + np.where(self.held == reason, self.inward, 0)

    @property
    def covariance(self) -> np.ndarray:
        """Of `u`. The largest entry of each simplex is the reference, so it has no variance."""
        return self.root.T @ self.root


def observed_information(
    objective: Objective, x: np.ndarray, unused: np.ndarray | None = None
) -> ObservedInformation:
    """The curvature at `x`. `unused` marks coordinates of `u` to leave out."""
    space, scale = objective.space, objective.weight_scale
    u = np.nan_to_num(space.unconstrain(x), posinf=LOGIT_LIMIT, neginf=-LOGIT_LIMIT)
    pinned = boundary.distance(space, u) < 1e-12
    held = np.where(pinned, BOUNDARY, "").astype(object)
    held[at_jumps(objective, u)] = BOUNDARY
    if unused is not None:
        held[unused] = UNIDENTIFIED
    local = LocalObjective(objective, u, space.places[pinned])
    inward = np.nan_to_num(space.unconstrain(objective.model_graph.typical), posinf=0, neginf=0) - u
    inward = np.where(np.abs(inward) > 0.1, inward, 0.5)
    if objective.noisy:  # Only points very near this one share its draws.
        free = np.flatnonzero((held == "") & ~space.references(u))
        found = measure_information(local, free, None, STEPS[:1], WEAK_IF_SAMPLED)
        lost, rise, score = found.upward, 0.0, local.score
    else:
        if (held != "").any() or not (known := objective.certified.get(x.tobytes())):
            scan = scan_plateaus(objective, u, held != "")
            held[scan.limits != 0] = BOUNDARY
            local = replace(local, u=scan.inner)
            free = np.flatnonzero((held == "") & ~space.references(local.u))
            known = local.score, measure_information(local, free, score=local.score)
        score, found = known
        local, score, found, rise = _checked(local, score, found, held, inward)
        u, lost = np.where(held == "", local.u, u), found.upward.copy()
        doubted = ~lost & ((found.skews(found.axes) > SKEWED) | ~_is_firm(found))
        lost[doubted] = local.falls(found.axes[doubted])[0] < LEVEL
    lengths, root = found.lengths(found.axes), found.axes[~lost] if lost.any() else found.axes
    grad = (found.axes @ score)[_is_firm(found)] / scale
    gain = 0.0 if found.kinked else float(grad @ grad / 2)
    saddle = not objective.noisy and bool((lengths[found.upward] ** -2 > WEAK).any())
    null_space = np.concatenate([found.flat, found.axes[lost] / lengths[lost, None]])
    return ObservedInformation(
        space,
        u,
        root / scale**0.5 if scale != 1 else root,
        null_space,
        saddle,
        held,
        found.spreads,
        max(gain, rise),
        inward,
        objective.noisy,
    )


def at_jumps(objective: Objective, u: np.ndarray) -> np.ndarray:
    """The coordinates that cannot move without a jump, as a bound that rests on a row cannot.

    A threshold between two rows is level until it jumps.
    """
    at = coordinates_of(objective.space, objective.smoothness.jumps)
    if objective.noisy or not at.size:
        return at[:0]
    local = LocalObjective(objective, u)
    near, far = (local.falls(local.along(at, s * (1 + abs(u[at]))))[1] for s in (1e-8, 2e-8))
    return at[(near > LEVEL) & (near >= 0.9 * far) | (local.score[at] == 0)]


def _is_firm(found: Information) -> np.ndarray:
    return ~found.upward & (found.lengths(found.axes) ** -2 > WEAK)


def _checked(
    local: LocalObjective,
    score: np.ndarray,
    found: Information,
    held: np.ndarray,
    inward: np.ndarray,
) -> tuple[LocalObjective, np.ndarray, Information, float]:
    """The point, score and information to go by, and the most that one coordinate would gain.

    Adds to `held` the coordinates that are level on one side.
    """
    space, scale = local.space, local.objective.weight_scale
    free = np.flatnonzero((held == "") & ~space.references(local.u))
    spreads = local.spreads(free) if found.kinked else found.spreads[free]
    # Without a true Q, a spread may come out far above the standard error, which bounds it.
    squares = sum(np.vecdot(own.T, own.T) for own in (found.axes, found.flat))
    lengths = np.fmin(spreads, np.sqrt(squares)[free])
    slopes, vague = np.abs(score[free] * lengths / scale), space.unitless[free] & (spreads > 2)
    doubted, (lesser, greater) = np.ones(len(free), bool), np.zeros((2, len(free)))
    if found.third is not None and not (len(found.flat) or local.objective.may_kink):
        doubted = vague | ~(np.abs(found.third[free, free]) + 100 * slopes < SKEWED_COORDINATE)
    lesser[doubted], greater[doubted] = local.falls(local.along(free[doubted], spreads[doubted]))
    rise = -lesser if found.kinked else np.fmax(-lesser, np.minimum(slopes, 1) ** 2 / 2)
    if (level := (lesser < LEVEL) & ((greater > 0.1) | vague)).any():
        # A coordinate on a boundary matters further inside; one that is not identified never does.
        change = local.logps(local.along(free[level], inward[free[level]])).ravel()
        matters = np.abs(change - local.logps(np.zeros((1, space.size)))) > 1e-5
        held[free[level]] = np.where(matters, BOUNDARY, UNIDENTIFIED)
        free, spreads = free[~level], spreads[~level]
        found = measure_information(local, free, spreads, score=score)
    firm = _is_firm(found)
    near = np.sum((found.axes @ score / scale)[firm] ** 2) < 0.02
    if firm.sum() < len(free) and near and not found.kinked:
        # Along a curved ridge, any gradient that is left passes for curvature.
        local = _polished(local, found.axes[firm])
        score, found = local.score, measure_again(local, found, firm)
    return local, score, found, float(np.nanmax(rise, initial=0))


def _polished(local: LocalObjective, axes: np.ndarray) -> LocalObjective:
    """After Newton's steps along these axes, for as long as they halve the gradient."""
    best, least = local, np.inf
    for _ in range(6):
        grad = axes @ local.score / local.objective.weight_scale
        if not grad @ grad < least / 4:
            break
        best, least = local, grad @ grad
        local = replace(local, u=local.u + grad @ axes)
    return best
