"""Ladders of ever finer rules, for integrands that are about as wide as a standard normal."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import roots_hermitenorm, roots_legendre

HERMITE_SIZES = {1: (6, 10, 16, 25), 2: (5, 8, 12), 3: (4, 6, 9, 13), 4: (3, 5, 7, 10, 14)}
"""By dimension, the nodes along each axis."""
FITTED_SIZES = {2: (21, 32, 44), 3: (18, 24)}
"""Grids that span each unit's own integrand, for a skewed one."""
STRETCHED_SIZES = {1: (80, 120, 180, 270, 420, 840), 2: (64, 96, 144), 3: (36,), 4: ()}
"""These take over where heavy tails or a kink keep the others from settling."""
TOLERANCES = {1: 2e-5, 2: 1e-4, 3: 5e-4, 4: 2e-3}
"""The change in nats, from one rule to the next, at which a unit has settled. The finer rule is
then used, and its own error is far smaller."""
MOST_DIMENSIONS = max(HERMITE_SIZES)
REACH = 3.3
"""The stretched rules span sinh(sinh(REACH)), over 300,000 standard deviations."""
NEGLIGIBLE = 1e-13


@dataclass(frozen=True)
class Rule:
    """The integral of f is about the sum of exp(log_weights) f(points)."""

    points: np.ndarray
    """(node, dimension)."""
    log_weights: np.ndarray
    split: bool = False
    """Whether it takes each side of zero on its own, so that a kink there does no harm."""
    fitted: int = 0
    """If not zero, each unit places so many nodes on each axis, which `points` number."""


def probes(points: np.ndarray) -> np.ndarray:
    """Bounded stand-ins for the first two moments, along the last axis.

    Two rules may agree on an integral by chance, but hardly on these too.
    """
    bell = np.exp(-(points**2) / 32)
    return np.concatenate([points * bell / 8, bell], -1)


def _product(line: np.ndarray, log_weights: np.ndarray, dimension: int) -> Rule:
    index = np.indices((len(line),) * dimension).reshape(dimension, -1).T
    return Rule(line[index], log_weights[index].sum(1))


def hermite(size: int, dimension: int) -> Rule:
    """The Gauss-Hermite product rule, without the corners that carry no weight."""
    line, weights = roots_hermitenorm(size)
    rule = _product(line, np.log(weights), dimension)
    kept = (rule.log_weights > np.log(NEGLIGIBLE)) | (dimension == 1)
    return Rule(rule.points[kept], (rule.log_weights + (rule.points**2).sum(1) / 2)[kept])


def stretched(size: int, dimension: int) -> Rule:
    """A rule after a double-exponential stretch, under which any tail dies quickly.

    In one dimension it is Gauss-Legendre on each side of zero, and otherwise the trapezoid rule.
    """
    steps, widths = np.linspace(-REACH, REACH, size, retstep=True)
    if dimension == 1:
        half, weights = roots_legendre(size // 2)
        steps, widths = np.r_[half - 1, half + 1] * REACH / 2, np.tile(weights, 2) * REACH / 2
    inner = np.sinh(steps)
    rule = _product(np.sinh(inner), np.log(widths * np.cosh(steps) * np.cosh(inner)), dimension)
    return replace(rule, split=dimension == 1)


@cache
def ladder(dimension: int) -> list[Rule]:
    """The rules to try, in order."""
    rules = [hermite(size, dimension) for size in HERMITE_SIZES[dimension]]
    for size in FITTED_SIZES.get(dimension, ()):
        rules.append(replace(_product(np.arange(size), np.zeros(size), dimension), fitted=size))
    return rules + [stretched(size, dimension) for size in STRETCHED_SIZES[dimension]]
