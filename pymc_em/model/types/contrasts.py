"""Other coordinates for an effect, in which each row reads few sites.

The sites of a `ZeroSumNormal` latent are its Haar coefficients: the mean, the contrast of its two
halves, those of their halves, and so on. They are independent normals, and an element reads a
logarithmic number of them. The model sees the effect without the means, which integrate to one.

The sites of steps that the model sums into a walk are their running sums. Those of an ordered
effect are its least element, and the gaps from each to the next.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse
from pytensor.graph import Variable

from pymc_em.graph.freeze import constant
from pymc_em.graph.running_sums import along, differences


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Each flat element as a weighted sum of sites. The arrays are (level, element)."""

    sites: np.ndarray
    weights: np.ndarray
    with_means: np.ndarray
    """The weights of the whole basis, which is a rotation."""
    sums: tuple[tuple[int, np.ndarray], ...] = ()
    """The axis and the weights of each running sum that leads from the elements to the sites."""

    @classmethod
    def of(cls, shape: tuple[int, ...], n_axes: int) -> Self:
        """For an array that sums to zero along each of its last `n_axes`."""
        sites = np.arange(math.prod(shape[:-n_axes]))[None]
        weights: np.ndarray = np.ones(sites.shape)
        with_means = weights
        for length in shape[-n_axes:]:
            own, haar = _haar(length)
            sites = np.kron(sites * length, np.ones_like(own)) + np.tile(own, sites.shape)
            with_means = np.kron(with_means, haar)
            weights = np.kron(weights, np.where(own > 0, haar, 0))
        return cls(sites, weights, with_means)

    @classmethod
    def of_gaps(cls, shape: tuple[int, ...], ascending: bool) -> Self:
        """For an array that is ordered along its last axis."""
        each, levels = np.arange(math.prod(shape)), np.arange(shape[-1])[:, None]
        place = each % shape[-1]
        weights = 1.0 * (levels <= (place if ascending else shape[-1] - 1 - place))
        return cls(each - place + levels, weights, weights)

    @classmethod
    def of_sums(
        cls, shape: tuple[int, ...], axis: int, weights: np.ndarray, earlier: Self | None
    ) -> Self:
        """For sites that are ``cumsum(weights * a, axis)``, where `a` are the `earlier` sites."""
        sites = earlier.sites if earlier else np.arange(math.prod(shape))[None]
        times = np.unravel_index(sites, shape)[axis]
        own = (earlier.weights if earlier else 1) / weights[times]
        before = np.where(times > 0, sites - math.prod(shape[axis + 1 :]), sites)
        own, sums = np.vstack([own, -own * (times > 0)]), earlier.sums if earlier else ()
        return cls(np.vstack([sites, before]), own, own, (*sums, (axis, weights)))

    @property
    def log_jacobian(self) -> float:
        """Of the map from the sites to the elements, for each of them."""
        return -sum(np.log(np.abs(weights)).mean() for _, weights in self.sums)

    def take(self, kept: np.ndarray) -> Self:
        """For these rising sites, which are whole units."""
        sites = np.searchsorted(kept, self.sites[:, kept])
        return type(self)(sites, self.weights[:, kept], self.with_means[:, kept])

    def graph(self, value: Variable, with_means: bool = False) -> Variable:
        """The effect, in the shape of the sites' `value`."""
        shape = value.type.shape
        if self.sums:
            for axis, weights in reversed(self.sums):  # Steps beyond the fitted ones count as one.
                weights = np.append(weights, np.ones(shape[axis]))[: shape[axis]]
                value = differences(value, axis) * along(1 / weights, axis, len(shape))
            return value
        weights = (self.with_means if with_means else self.weights).T.reshape(*shape, -1)
        index = np.unravel_index(self.sites.T.reshape(*shape, -1), shape)
        return (constant(weights) * value[tuple(map(constant, index))]).sum(-1)

    def elements(self, values: np.ndarray) -> np.ndarray:
        """From (..., site) to (..., element)."""
        levels = (own * values[..., sites] for sites, own in zip(self.sites, self.weights))
        return np.asarray(sum(levels))

    def sites_of(self, elements: np.ndarray) -> np.ndarray:
        """The flat sites that give these elements, which are in the effect's own shape."""
        for axis, weights in self.sums:
            elements = np.cumsum(np.moveaxis(elements, axis, -1) * weights, -1)
            elements = np.moveaxis(elements, -1, axis)
        if self.sums:
            return elements.ravel()
        rows = np.broadcast_to(np.arange(elements.size), self.sites.shape)
        entries = self.weights.ravel(), (rows.ravel(), self.sites.ravel())
        matrix = scipy.sparse.csr_array(entries, (elements.size,) * 2)
        return scipy.sparse.linalg.lsqr(matrix, elements.ravel(), atol=1e-12, btol=1e-12)[0]


def _haar(length: int) -> tuple[np.ndarray, np.ndarray]:
    """The sites and weights along one axis. Site 0 is the mean, and site i the split before i."""
    at, low, high = np.arange(length), np.zeros(length, int), np.full(length, length)
    sites, weights = [low], [np.full(length, length**-0.5)]
    while (splits := high - low > 1).any():
        middle = (low + high) // 2
        left = at < middle
        own, size = np.where(left, middle - low, high - middle), high - low
        sites.append(np.where(splits, middle, 0))
        weights.append(np.where(left, 1, -1) * np.sqrt((size - own) / (own * size)))
        low, high = np.where(left, low, middle), np.where(left, middle, high)
    return np.array(sites), np.array(weights)
