"""Find estimates that are infinite, as under separation in a logistic regression.

A climb towards one ends like any other, since its gains vanish. It shows in Q's curvature, which
the direction has at the priors' typical point and has lost at the estimate. A ridge of equal optima
has none at either.
"""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.space import TransformKind
from pymc_em.mstep.forms import WIDEST_BLOCK
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.degeneracy.ridges import rising_ridges
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.thresholds import CERTIFIED

RIDGE = 1e-8
"""A direction with less than this share of a coordinate's curvature has none."""
FADED = 1e-3
"""A direction that keeps less than this share of its curvature may have lost it."""
LEVEL = 1e-3
"""In nats."""
LEFT = 2e3 * CERTIFIED
"""On an exponential tail the curvature is the gain that is left, and a climb goes about twenty
units. So curvature times the square of that way is less than this."""
NAMED = 0.01
"""A coordinate is named if this share of it lies in the directions that lost their curvature."""


class Infinite(NamedTuple):
    """The parameters along which the objective rises to a limit."""

    positions: np.ndarray
    """In `x`."""
    outward: np.ndarray
    """(3, P): `x` moved inward to where the objective has fallen, and two equal steps out."""


def find_infinite(objective: EMObjective, x: np.ndarray) -> Infinite:
    """Those of an optimum."""
    space, ends = objective.space, _outer_ends(objective, x)
    positions, inner = _unbounded(objective, x)
    positions = np.union1d(positions, np.flatnonzero(ends != x))
    inner = np.where(ends != x, ends, inner)
    outward = np.stack([inner, x, 2 * x - inner])
    for ridge in rising_ridges(objective, space.unconstrain(x)):
        positions, points = (
            np.union1d(positions, space.places[ridge.endless]),
            space.constrain(ridge.outward),
        )
        moved = ~np.isclose(points[0], space.constrain(ridge.top.u), 1e-6, 0)
        outward[:, moved] = points[:, moved]
    return Infinite(positions, outward)


def _outer_ends(objective: EMObjective, x: np.ndarray) -> np.ndarray:
    """`x` with the infinite ends of ordered vectors, as of cutpoints past unused ratings, moved in.

    Their transform bends the way out, so they are followed in `x`.
    """
    space, inner, lines = objective.space, x.copy(), []
    for name, support in space.supports.items():
        places = np.atleast_1d(space.layout.value(np.arange(len(x)), name))
        if support.monotone and places.shape[-1] > 1:
            rows = places.reshape(-1, places.shape[-1])
            lines += [line for row in rows for line in (row, row[::-1]) if line[0] in space.places]
    if not lines:
        return inner
    (last, before), moved = np.array([line[:2] for line in lines]).T, x.copy()
    moved[last] += (gaps := x[last] - x[before])
    level = LEVEL * objective.weight_scale
    slopes = objective.marginal.evaluate(moved[None]).score()[0] + objective.prior(moved)[1]
    for line in compress(lines, ~(np.abs(slopes[last] * gaps) > level)):
        for count in range(1, len(line)):
            outer, (edge, next_one) = line[:count], x[line[count - 1 : count + 1]]
            points, sign = np.tile(x, (3, 1)), np.sign(x[line[0]] - x[line[-1]])
            points[0, outer] = next_one + sign * min(abs(edge - next_one), 1) / np.arange(
                2, 2 + count
            )
            points[2, outer] += edge - next_one
            inside, here, outside = objective.values(points)
            if not outside > here - level:
                break
            if inside < here - 100 * level:
                inner[outer] = points[0, outer]
    return inner


def _unbounded(objective: EMObjective, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`find_infinite`, among the parameters that have no transform, or a linear one."""
    none = np.empty(0, int), x
    space, prior = objective.space, objective.prior
    if not objective.m_step.newton:
        return none
    u, typical = space.unconstrain(np.stack([x, objective.model_graph.typical]))
    free = np.isin(np.arange(space.size), objective.m_step.newton.coordinates)
    plain = (space.scale == TransformKind.IDENTITY) & ~objective.log_scales
    plain[coordinates_of(space, (name for name, own in space.supports.items() if own.linear))] = 1
    free &= plain
    free &= prior(space.constrain(u))[1][space.places] == 0
    if not free.any():
        return none
    inner = np.asarray(np.where(free, typical, u))
    # Rows only add curvature, so a coreset that has it in every direction settles the matter.
    guide = objective.extended_to(objective.guide)
    if guide.marginal is not objective.marginal and _lost(guide, u, inner, free)[2]:
        return none
    outward, shares, _ = _lost(objective, u, inner, free)
    if not outward.any():
        return none
    inside, here, outside = objective.logps(np.stack([u - outward, u, u + outward]))
    level = LEVEL * objective.weight_scale
    endless = outside > here - level and inside < here - 100 * level
    return (space.places[shares > NAMED], space.constrain(u - outward)) if endless else none


def _lost(
    objective: EMObjective, u: np.ndarray, inner: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The directions that are curved at `inner` and level at `u`.

    Returns the part of ``u - inner`` that lies in them, each coordinate's share in them, and
    whether every direction is curved at both points.
    """
    newton, q = (
        objective.m_step.newton,
        objective.evaluate(objective.space.constrain(u[None]))[0],
    )
    assert newton
    if newton.bordered and len(newton.coordinates) <= WIDEST_BLOCK:  # A direction may cross it.
        newton = replace(newton, blocks=(newton.coordinates[None],), bordered=False)
    grads = q(np.stack([inner, u])[:, None]).gradient
    before, fd_steps = newton.hessians(q, inner[None], grads[0], newton.fd_steps, 6)
    after = newton.hessians(q, u[None], grads[1], fd_steps, 1)[0]
    outward, shares, n_curved = np.zeros(len(u)), np.zeros(len(u)), 0
    for block, (was,), (now,) in zip(newton.blocks, before, after):
        size = np.sqrt(np.abs(finite(np.diagonal(was, 0, -2, -1)))) * free[block]
        unit = np.where(size > 0, 1 / size, 0)[..., None]
        # Differences spoil a Hessian's symmetry, but leave its left null space exact.
        axes, curvatures, _ = np.linalg.svd(finite(was * unit * unit.mT))
        lengths = np.sqrt(np.where(curvatures > RIDGE, curvatures, 0))
        basis = axes * np.where(lengths > 0, 1 / lengths, 0)[:, None]
        turns, kept, _ = np.linalg.svd(finite(basis.mT @ (now * unit * unit.mT) @ basis))
        travelled = np.vecmat(np.vecmat(size * (u - inner)[block], axes) * lengths, turns)
        level = (kept < RIDGE) | (kept < FADED) & (
            kept * travelled**2 < LEFT * objective.weight_scale
        )
        n_curved += np.sum(~level)
        directions = basis @ turns * level[:, None]
        if directions.any():
            outward[block] = unit[..., 0] * np.matvec(directions, travelled)
            spanning, spans, _ = np.linalg.svd(directions)
            shares[block] = np.matvec(spanning**2, spans > 1e-6)
    return outward, shares, n_curved == free.sum()
