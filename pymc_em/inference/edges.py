"""The curvature along the edge of a hard constraint, across which the objective still rises."""

from dataclasses import dataclass

import numpy as np
import scipy  # It loads `optimize`, which is slow to import, on first use.

from pymc_em.inference.curvature import BOUNDARY, LEVEL, SHORT_OF_MAXIMUM, WEAK, ObservedInformation
from pymc_em.optimize.information import measure_information
from pymc_em.optimize.local import STEP, LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.solvers import boundary
from pymc_em.optimize.solvers.barrier import WEIGHTS, Barrier

ON_EDGE = 1e-3
"""In standard errors."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EdgeInformation(ObservedInformation):
    """The Gaussian approximation on the edge."""

    across: np.ndarray
    """(axis, coordinate): the moves that leave the edge, about one standard error long."""


@dataclass(frozen=True, eq=False)
class Edges:
    """The hard constraints around ``u + z @ axes``."""

    objective: Objective
    u: np.ndarray
    axes: np.ndarray

    def margins(self, z: np.ndarray) -> np.ndarray:
        """Numbers that are all positive within the support."""
        space = self.objective.space
        found = self.objective.prior.margins(space.constrain(space.bounded(self.u + z @ self.axes)))
        return np.nan_to_num(found, nan=-1, posinf=1, neginf=-1)

    def normals(self, z: np.ndarray) -> np.ndarray:
        """(margin, axis): their gradients."""
        steps = STEP * np.eye(len(z))
        return (self.margins(z + steps) - self.margins(z - steps)).T / (2 * STEP)

    def reached(self, z: np.ndarray) -> np.ndarray:
        """Whether the point is on each."""
        return self.margins(z) < ON_EDGE * np.linalg.norm(self.normals(z), axis=1)


def at_likelihood_edge(objective: Objective, x: np.ndarray) -> EdgeInformation | None:
    """If the likelihood's own checks hold the point back: the curvature under a light barrier.

    Along the edge that is the Lagrangian's. Across it, nearly all is the barrier's own.
    """
    space, weight = objective.space, WEIGHTS[-2]
    if x.tobytes() in objective.certified:  # It is an interior optimum.
        return None
    barrier = Barrier.at(objective, u := space.unconstrain(x))
    if not (barrier and (run := barrier.climb(WEIGHTS[:-1]))) or run.axes is None:
        return None
    here, there = objective.logps(np.stack([u, run.u])) / objective.weight_scale
    if there > here + SHORT_OF_MAXIMUM:
        return None
    logs = np.log(barrier.all_margins(run.u + STEP * weight**0.5 * np.vstack([0 * u, run.axes])))
    slopes = (logs[1:] - logs[0]) / STEP
    shares, turns = np.linalg.eigh(slopes @ slopes.T)
    axes = turns.T @ run.axes / objective.weight_scale**0.5
    root, across = axes[shares < 0.5], axes[shares >= 0.5] / weight**0.5
    stuck = np.linalg.norm(root, axis=0) < ON_EDGE * np.linalg.norm(across, axis=0)
    root[:, stuck], local = 0, LocalObjective(barrier.weighted(weight), run.u)
    is_level = local.falls(root / 10)[1] < LEVEL / 100
    held, spreads = np.where(stuck, BOUNDARY, "").astype(object), np.linalg.norm(root, axis=0)
    inward = space.unconstrain(objective.model_graph.typical) - u
    rest = root[is_level], False, held, spreads, 0.0, inward
    return EdgeInformation(space, u, root[~is_level], *rest, across=across)


def along_edge(objective: Objective, found: ObservedInformation) -> ObservedInformation:
    """If constraints hold the point back: the curvature of the Lagrangian, along their edge."""
    space, u, scale = objective.space, found.u, objective.weight_scale
    pinned = space.places[boundary.distance(space, u) < 1e-12]
    local = LocalObjective(objective.with_prior(objective.prior.unlimited), u, pinned)
    free = np.flatnonzero((found.held == "") & ~space.references(u))
    information = measure_information(local, free)
    basis = information.basis
    edges, origin = Edges(objective, u, basis), np.zeros(len(basis))
    if not (reached := edges.reached(origin)).any():
        return found
    normals, slope = edges.normals(origin)[reached], basis @ local.score / scale
    multipliers = scipy.optimize.nnls(normals.T, -slope)[0]
    if not multipliers.any():
        return found
    binding = normals[multipliers > 0]
    binding /= np.linalg.norm(binding, axis=1, keepdims=True)
    tangents = scipy.linalg.null_space(binding, 1e-6).T
    signs = np.r_[np.where(information.upward, -1, 1), np.zeros(len(information.flat))]
    matrix = (tangents * signs) @ tangents.T
    for row, move in zip(matrix, 10 * STEP * tangents):
        turn = (edges.normals(move) - edges.normals(-move))[reached] / (20 * STEP)
        row -= tangents @ (multipliers @ turn)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    tangents, firm = vectors.T @ tangents, values > WEAK
    tangents[firm] /= np.sqrt(values[firm, None])
    axes = tangents @ basis
    stuck = np.linalg.norm(axes, axis=0) < 1e-6 * np.linalg.norm(basis, axis=0)
    axes[:, stuck] = 0
    changes = {
        "root": axes[firm] / scale**0.5,
        "null_space": axes[~firm] / information.lengths(axes[~firm])[:, None],
        "saddle": bool((values < -WEAK).any()),
        "held": np.where(stuck, BOUNDARY, found.held),
        "gain": float(np.sum((tangents[firm] @ slope) ** 2) / 2),
    }
    across = scipy.linalg.orth(binding.T, 1e-6).T @ basis / scale**0.5
    return EdgeInformation(**vars(found) | changes, across=across)
