"""Potentials that are only ever 0 or minus infinity: start inside them, and follow their edge.

A climb stops where it first meets an edge, since its steps point across. Sequential quadratic
programming goes on from there, with the inequalities that the Potentials' graphs state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize, nnls

from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import whitening_axes

CLEARANCE = 1e-8
"""In standard errors: an edge itself may be outside, and rounding must not cross it."""
START_CLEARANCE = 1e-3
FD_STEP = 1e-5
SETTLED = 1e-4
"""In nats, and in standard errors from an edge."""
MOST_ITERATIONS = 200
"""SLSQP needs a few for each coordinate. Where components tie on an edge, it uses all it gets."""


def relabelled_inside(
    objective: EMObjective, swaps: Sequence[Callable[[np.ndarray], np.ndarray]], u: np.ndarray
) -> np.ndarray:
    """Each start with its components swapped for as long as that brings it nearer the support."""
    while True:
        moved = np.stack([u, *(swap(u) for swap in swaps)], 1)
        short = np.fmin(_margins(objective, moved), 0)
        best = (short < 0).sum(-1).argmin(1)
        if not best.any():
            return u
        u = moved[np.arange(len(u)), best]


def moved_inside(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """Each start, or else a point near it that lies in the support."""
    u, space, rng = u.copy(), objective.space, np.random.default_rng(0)
    for row in np.flatnonzero(~_is_inside(objective, u)):
        size = np.where(space.scale == TransformKind.IDENTITY, np.abs(u[row]) + (u[row] == 0), 1.0)
        # From some points, such as the centre of an excluded ball, no direction shows the way.
        for spread in (0, 0.01, 0.3, 1, 3, 10):
            origin = u[row] + spread * size * rng.normal(size=len(size))
            point = projected(objective, origin, np.diag(size), START_CLEARANCE)
            if _is_inside(objective, point):
                u[row] = point
                break
    return u


def projected(
    objective: EMObjective, u: np.ndarray, root: np.ndarray, clearance: float = CLEARANCE
) -> np.ndarray:
    """The nearest point of the support, where each column of `root` has unit length."""
    if _is_inside(objective, u):
        return u
    step = _solve(objective, lambda step: (step @ step / 2, step), u, root, clearance).x
    return objective.space.bounded(u + root @ step)


def is_blocked(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """Whether the EM step from each point would leave the support."""
    free = objective.with_prior(objective.prior.unlimited)
    q = free.evaluate(free.space.constrain(u))[0]
    return ~_is_inside(objective, free.m_step.sweep(q, u, q(u))[0])


def along_edge(objective: EMObjective, u: np.ndarray) -> tuple[np.ndarray, bool, int]:
    """The highest point found from `u`, whether it is an optimum, and the passes that it took."""
    free, space, tried = objective.with_prior(objective.prior.unlimited), objective.space, []

    def value_and_grad(point: np.ndarray) -> tuple[float, np.ndarray]:
        point = space.bounded(point)[None]
        q, (value,), _ = free.evaluate(space.constrain(point))
        inside = _is_inside(objective, point[0]) and np.isfinite(value)
        tried.append((value if inside else -np.inf, point[0]))
        return value, np.nan_to_num(q(point).gradient[0], posinf=0, neginf=0)

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = value_and_grad(u + root @ step)
        return (level - value) / objective.weight_scale, -grad @ root / objective.weight_scale

    # The second round has the curvature at the first one's end, and so confirms or mends it.
    for _ in range(3):
        level = value_and_grad(u)[0]
        root = _root(free, u)
        result = _solve(objective, loss, u, root, CLEARANCE)
        best, u = max(tried, key=lambda pair: pair[0])
        optimal = (
            result.success and abs((best - level) / objective.weight_scale + result.fun) < SETTLED
        )
        if best - level < SETTLED * objective.weight_scale:
            break
    return u, bool(optimal), len(tried) + len(u)


def _margins(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    return objective.prior.margins(objective.space.constrain(objective.space.bounded(u)))


def _is_inside(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    return objective.prior.support(objective.space.constrain(u))[0] > -np.inf


def _root(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """A matrix whose columns are steps of one standard error, or one unit of a logarithm."""
    axes = whitening_axes(objective, u)
    covariance = axes.T @ axes
    errors = np.sqrt(np.diag(covariance))
    errors = np.where(errors > 0, errors, 1)
    values, vectors = np.linalg.eigh(covariance / errors / errors[:, None])
    errors = np.where(
        objective.space.scale == TransformKind.IDENTITY, errors, np.minimum(errors, 1)
    )
    return errors[:, None] * vectors * np.sqrt(np.where(values > 0, values, 1))


def _solve(
    objective: EMObjective, loss: Callable, u: np.ndarray, root: np.ndarray, clearance: float
) -> OptimizeResult:
    """Minimise over the steps for which ``u + root @ step`` is in the support."""

    def margins(steps: np.ndarray) -> np.ndarray:
        return np.nan_to_num(_margins(objective, u + steps @ root.T), nan=-1, posinf=1, neginf=-1)

    def jacobian(step: np.ndarray) -> np.ndarray:
        up, down = margins(step + FD_STEP * np.multiply.outer([1, -1], np.eye(len(step))))
        return (up - down).T / (2 * FD_STEP)

    start = np.zeros(root.shape[1])
    units = np.linalg.norm(jacobian(start), axis=1)
    spare, units = clearance * (units > 0), np.where(units > 0, units, 1)
    inside: dict[str, Any] = {
        "type": "ineq",
        "fun": lambda step: margins(step) / units - spare,
        "jac": lambda step: jacobian(step) / units[:, None],
    }
    options = {"ftol": CLEARANCE / 10, "maxiter": min(40 + 2 * len(start), MOST_ITERATIONS)}
    result = minimize(loss, start, jac=True, method="SLSQP", constraints=inside, options=options)
    if not result.success and np.isfinite(result.x + result.jac).all():
        # Its line search also fails at an optimum, so test the Karush-Kuhn-Tucker conditions.
        normals = inside["jac"](result.x) * (inside["fun"](result.x) < SETTLED)[:, None]
        result.success = nnls(normals.T, result.jac)[1] ** 2 < SETTLED
    return result
