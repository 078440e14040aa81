"""Invert stacks of Hessians that were measured by differences, and need not be definite."""

from functools import cache

import numpy as np

from pymc_em.graph.tape import Recorder, Tape, record
from pymc_em.mstep.penalized_q import finite

SADDLE = 1e4
STRONG_LINK = 2.0
"""As a correlation, which no concave function takes above one."""
EQUILIBRATIONS = 20
DAMPING = 0.3
"""Where Q curves upward, no curvature is taken as less than this share of the greatest such."""
LEAST_NOISE, MOST_NOISE, NOISE_POWER = 1e-14, 1e-4, 0.7
"""No curvature is taken as less than this power of the differences' squared error."""


def inverse_root(hessians: np.ndarray) -> np.ndarray:
    """R with RR' the inverse. Every curvature is taken as downward, so a step points uphill."""
    if (width := hessians.shape[-1]) == 1:
        return _unit_lengths(np.abs(hessians[..., 0]))
    if not (tape := _by_cholesky(width)):
        return _by_eigenvectors(hessians)
    roots = tape(hessians.reshape(*hessians.shape[:-2], -1))
    if (doubtful := np.isnan(roots[..., 0, 0])).any():
        roots[doubtful] = _by_eigenvectors(hessians[doubtful])
    return roots


def off_saddle(hessians: np.ndarray, least: np.ndarray, count: int) -> np.ndarray:
    """Give curvature to coordinates with far less than the `least` that their links allow.

    No concave function has such, and they would hold every coordinate that they are linked to.
    """
    lacking = least > SADDLE * np.abs(hessians.diagonal(0, -2, -1))
    if not lacking.any():
        return hessians
    added = np.where(lacking, 2 * count * least, 0)
    return hessians + added[..., None] * np.eye(hessians.shape[-1])


def are_saddles(hessians: np.ndarray) -> np.ndarray:
    """Whether each links some coordinates far more strongly than their own curvatures allow."""
    sizes = np.abs(hessians)
    root = np.sqrt(sizes.diagonal(0, -2, -1))[..., None]
    return (np.minimum(sizes, sizes.mT) > STRONG_LINK * root * root.mT).any((-2, -1))


def curvatures(hessians: np.ndarray) -> np.ndarray:
    """Each coordinate's own; or near a saddle, what gives every row the same size.

    Loadings of zero have no curvature of their own, and only their links show their units.
    """
    own = np.abs(hessians.diagonal(0, -2, -1))
    if (at := are_saddles(hessians)).any():
        sizes, root = finite(np.abs(hessians[at])), np.ones(own[at].shape)
        links = np.minimum(sizes, sizes.mT)
        for _ in range(EQUILIBRATIONS):
            root = np.sqrt(root * np.matvec(links, finite(1 / root)))
        own[at] = root**2
    return own


def _unit_lengths(diagonal: np.ndarray) -> np.ndarray:
    return np.where(diagonal > 1e-300, diagonal, np.inf)[..., None] ** -0.5


def _by_eigenvectors(hessians: np.ndarray) -> np.ndarray:
    unit = _unit_lengths(curvatures(hessians))
    half = finite(hessians * unit * unit.mT) / 2
    values, vectors = np.linalg.eigh(half + half.mT)
    # Asymmetry shows the differences' error. A ridge seems to curve by its square, and no more.
    noise = (((half - half.mT) @ vectors) ** 2).sum(-2)
    least = np.maximum(
        noise.clip(LEAST_NOISE, MOST_NOISE) ** NOISE_POWER, -DAMPING * values[..., :1]
    )
    return vectors * unit / np.sqrt(np.maximum(np.abs(values), least))[..., None, :]


@cache
def _by_cholesky(width: int) -> Tape | None:
    """The same inverse where no eigenvalue needs mending, and NaN where one may."""

    def write(recorder: Recorder) -> np.ndarray:
        apply, number = recorder.apply, recorder.constants

        def squares(matrix: np.ndarray) -> np.ndarray:
            return recorder.combine("Add", apply("Sqr", matrix).ravel())

        hessian = np.arange(width**2).reshape(width, width)
        unit = apply("Reciprocal", apply("Sqrt", hessian.diagonal()))[:, None]
        half = apply("Mul", hessian, apply("Mul", apply("Mul", unit, number(0.5)), unit.T))
        factor = recorder.lower_factor(apply("Add", half, half.T))
        root = recorder.substituted(factor, number(np.eye(width))).T
        noise = apply("Maximum", squares(apply("Sub", half, half.T)), number(LEAST_NOISE))
        least = apply("Exp", apply("Mul", apply("Log", noise), number(NOISE_POWER)))
        # The trace of the inverse is above its largest eigenvalue.
        bound = apply("Reciprocal", squares(root))
        safe = apply(
            "OR", apply("GT", bound, least), apply("GT", bound, number(MOST_NOISE**NOISE_POWER))
        )
        return apply("Switch", safe, apply("Mul", root, unit), number(np.nan))

    return record(width**2, write)
