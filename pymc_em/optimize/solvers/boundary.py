"""Probabilities at 0 or 1, and scales at 0: leave them if the fit pulls away, else reach them."""

import numpy as np

from pymc_em.model.types.space import ParameterSpace, TransformKind

NEAR = 1e-4


def distance(space: ParameterSpace, u: np.ndarray) -> np.ndarray:
    """How far each probability is from its nearer bound; 1 for every other coordinate."""
    logit = space.scale == TransformKind.LOGIT
    fractions = space.fractions(np.where(logit, -np.abs(u), u))
    return np.where(space.probabilities, fractions, 1.0)


def is_inside(space: ParameterSpace, u: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Whether each coordinate is clear of its bound, and stays so on its way to `target`."""
    reach = np.where(space.probabilities, np.maximum(np.abs(u), np.abs(target)), 0)
    if reach.max(initial=0) < 15:
        return np.ones(u.shape, bool)
    return (distance(space, u) > 1e-10) & (distance(space, target) > 1e-14)


def inward(space: ParameterSpace, u: np.ndarray) -> np.ndarray:
    """The sign of a move away from the nearer bound."""
    return np.where((space.scale == TransformKind.LOGIT) & (u > 0), -1.0, 1.0)


def escape(space: ParameterSpace, u: np.ndarray, grad: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The move that puts each stuck probability at `level` from its bound.

    EM multiplies a probability, so one that is tiny gains nothing for many steps although the
    objective rises away from the bound.
    """
    gap, sign = distance(space, u), inward(space, u)
    stuck = (gap < level[:, None] / 10) & (sign * grad * level[:, None] > 1e-7 * gap)
    return np.where(stuck, sign * np.log(level[:, None] / gap), 0.0)


def snapped(space: ParameterSpace, u: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """`x` with each probability that is near its bound, and pulls towards it, exactly there."""
    gap, sign = distance(space, u), inward(space, u)
    arrived = (gap < 1e-12) | ((gap < NEAR) & (sign * grad < 0))
    return space.constrain(np.where(arrived, -sign * np.inf, u))
