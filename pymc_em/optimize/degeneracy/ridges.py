"""Ridges that rise to a limit, as where a saturation curve tends to a line.

Several parameters then run off together, and the ridge is too narrow and too curved for a straight
probe. So it is followed by the profile likelihood of a logarithm, whose gains towards a limit
shrink by a constant factor. A ridge of equal optima gains nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pymc_em.model.types.space import LOGIT_LIMIT, TransformKind
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import measure_information, whitening_axes
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.plateaus import rounding_noise
from pymc_em.optimize.solvers import boundary
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, Status, run_at
from pymc_em.optimize.thresholds import ASCENT, CERTIFIED

FAR = 3.0
"""A logarithm on its way to a limit is at least so far from its prior's typical value."""
ROUNDED = 15.0
"""Further out, rounding may spoil the gradient, as in ``1 - exp(-rate * x)``."""
MOST_COORDINATES, MOST_STRIDES = 100, 45
QUICK = 6
"""In iterations. A climb that is slower needs the curvature measured again."""
FALLEN, LOST = 0.03, 5.0
"""In nats: a stride's fall that rounding seldom mimics, and a whole fall that ends the walk."""


@dataclass(frozen=True)
class Ridge:
    """Points on a ridge, and the coordinates that have no limit along it."""

    top: Run
    """Where it has all but reached its limit. Further out, rounding soon passes for a gain."""
    outward: np.ndarray
    """(3, coordinate): `u` where the objective has clearly fallen, and two strides further out."""
    endless: np.ndarray


def rising_ridges(objective: EMObjective, u: np.ndarray) -> Iterator[Ridge]:
    """Those through an optimum. Each is followed from the top of the last."""
    outward = u - objective.space.unconstrain(objective.model_graph.typical)
    open_ = _loose(objective, start := out_of_rounding(objective, u), outward)
    while open_.any():
        at = int(np.argmax(np.abs(outward) * open_))
        open_[at] = False
        if ridge := _follow(objective, start, at, np.sign(outward[at])):
            noise = rounding_noise(objective, u, outward)
            slack = 3 * ASCENT * objective.weight_scale + LOST * noise
            if ridge.top.objective > objective.logps(u[None])[0] - slack:
                start, open_ = ridge.top.u, open_ & ~ridge.endless
                yield ridge


def out_of_rounding(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """The point with the furthest logarithms moved in together, if that is about as high."""
    outward = u - objective.space.unconstrain(objective.model_graph.typical)
    logarithms = objective.log_scales | (objective.space.scale == TransformKind.LOGIT)
    if (furthest := logarithms & (np.abs(outward) > ROUNDED)).sum() < 2:
        return u
    if not (furthest & objective.log_scales).any():  # Probabilities of 0 or 1 keep their digits.
        return u
    inner = u - furthest * np.sign(outward) * (np.abs(outward[furthest]).min() - ROUNDED)
    here, there = objective.logps(np.stack([u, inner]))
    noise = rounding_noise(objective, u, inner - u)
    return inner if there > here - LOST * (objective.weight_scale + noise) else u


def _loose(objective: EMObjective, u: np.ndarray, outward: np.ndarray) -> np.ndarray:
    """The far logarithms that the data hold only through their ties to other coordinates."""
    space, local = objective.space, LocalObjective(guide := objective.guide, u)
    far = objective.log_scales & (np.abs(outward) > FAR) & (space.size <= MOST_COORDINATES)
    if far.any():
        far &= objective.prior(space.constrain(u))[1][space.places] == 0
    if far.any():  # One that is level by itself is on a plateau.
        far[far] = local.falls(np.eye(len(u))[far])[0] > FALLEN
    if far.any():
        found = measure_information(local, np.flatnonzero(_inside(guide, u)))
        flat = np.linalg.norm(found.flat, axis=0) * far
        far &= (np.linalg.norm(found.axes, axis=0) > 1) | (flat > flat.max() / 10)
    return far


def _inside(objective: Objective, u: np.ndarray) -> np.ndarray:
    space = objective.space
    is_inside = np.where(
        space.scale == TransformKind.LOGIT,
        np.abs(u) < LOGIT_LIMIT - 1,
        boundary.distance(space, u) > 1e-10,
    )
    return is_inside & ~space.references(u)


def _follow(objective: EMObjective, u: np.ndarray, at: int, sign: float) -> Ridge | None:
    """The ridge of one coordinate, if it rises to a limit."""
    scale, inward = objective.weight_scale, islice(_profile(objective, u, at, -sign), MOST_STRIDES)
    path = [next(inward), start := run_at(objective, u)]
    if start.objective > path[0].objective + ASCENT * scale:
        room = int(np.clip(objective.shapes.room(u, at, int(sign)), 0, MOST_STRIDES))
        for further in islice(_profile(objective, u, at, sign), room):
            if _n_rising(path := [*path, further], scale) < len(path):
                break
        gains = np.diff([run.objective for run in path[-3:]]) / scale
        if room and not (-gains[0] / 20 < gains[-1] or abs(gains[-1]) < ASCENT / 2):
            return None  # An optimum, however broad.
    while not _is_geometric(np.diff([run.objective for run in path[:4]]) / scale):
        if not (run := next(inward, None)) or not run.objective > start.objective - LOST * scale:
            return None
        path.insert(0, run)
    points = np.array([run.u for run in path[:4]])
    inner, _, outer = np.diff(points, axis=0)
    spreads = LocalObjective(objective, points[0]).spreads(np.arange(len(u)))
    endless = (outer / inner > 0.6) & (np.abs(inner) > spreads)
    endless[at] = True
    return Ridge(path[_n_rising(path, scale) - 1], points[:3], endless)


def _is_geometric(gains: np.ndarray) -> bool:
    """Whether three gains shrink by about one factor, and are more than rounding."""
    if len(gains) < 3 or not (gains[0] > FALLEN and gains[1] > gains[2] > ASCENT):
        return False
    return bool(gains[1] < 0.8 * gains[0] and 0.5 < gains[0] * gains[2] / gains[1] ** 2 < 2)


def _n_rising(outward: list[Run], scale: float) -> int:
    """For how many points the gains go on, and shrink as they should."""
    gains = np.diff([run.objective for run in outward]) / scale
    real = (gains[1:] < 0.8 * gains[:-1]) & (gains[1:] > 0) & (gains[:-1] > ASCENT)
    return 2 + int(np.cumprod(real).sum())


def _profile(objective: EMObjective, u: np.ndarray, at: int, sign: float) -> Iterator[Run]:
    """The highest points with one coordinate held, a stride further each time."""
    space, local = objective.space, LocalObjective(objective, u)
    unit, step = sign * np.eye(1, len(u), at), local.spreads(np.r_[at]) / 10
    axes = whitening_axes(objective, u, moving := _inside(objective, u) & (unit[0] == 0))
    below, above = local.sides(step * unit)[:, 0]
    move = unit[0] + axes @ (above - below) @ axes / (2 * step * objective.weight_scale)
    # A plain coordinate may keep pace with the logarithm, or with its power.
    factor, plain = np.exp(np.clip(move / u, -3, 3)), moving & ~space.unitless
    while True:
        guesses = np.stack([u + move, np.where(plain & np.isfinite(factor), u * factor, u + move)])
        run = run_at(objective, guesses[objective.logps(guesses).argmax()])
        quasi_newton(objective, run, axes, CERTIFIED / 100, QUICK)
        if run.n_iter > QUICK // 2 or run.status != Status.CONVERGED or plain.any():
            axes = whitening_axes(objective, run.u, moving)
            quasi_newton(objective, run, axes, CERTIFIED / 100, 10 * QUICK)
        u, move, factor = run.u, run.u - u, run.u / u
        yield run
