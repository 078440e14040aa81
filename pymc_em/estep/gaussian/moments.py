"""A Gaussian term's share of Q, from the means and covariances of the latents that it reads.

The term is quadratic in them, so its expectation is its mean over any points with those moments.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_em.compute.q import QTerm, ValueAndGrad
from pymc_em.compute.terms.rows import has_nan
from pymc_em.compute.terms.sigma_points import simplex
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import TermGraph

BLOCK_ELEMENTS = 2**16
FEW_SLOTS = 6


@cache
def slot_pairs(n_slots: int) -> tuple[np.ndarray, ...]:
    """Every two slots, and each with itself."""
    return np.tril_indices(n_slots)


def matched_noise(n_dimensions: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(dimension, draw): normal draws in opposite pairs. If enough, their covariance is exact."""
    half = rng.standard_normal((n_dimensions, (count + 1) // 2))
    if 1 < half.shape[1] >= n_dimensions:
        basis, triangle = np.linalg.qr(half.T)
        half = (basis * np.sign(np.diag(triangle))).T * np.sqrt(len(basis))
    return np.hstack([half, -half])[:, :count]


class Moments(NamedTuple):
    """The latents in a term's slots, given the data."""

    mean: np.ndarray
    """(start, slot, node, row)"""
    covariance: np.ndarray
    """(start, pair of slots, node, row)"""

    def points(self) -> np.ndarray:
        """(start, point, slot, node, row), to be weighted equally."""
        n_slots = self.mean.shape[1]
        lower = np.zeros((n_slots, n_slots, len(self.mean), *self.mean.shape[2:]))
        lower[slot_pairs(n_slots)] = self.covariance.swapaxes(0, 1)
        offsets = np.tensordot(simplex(n_slots), cholesky_by_row(lower), (1, 1))
        return self.mean[:, None] + np.moveaxis(offsets, 2, 0)


def cholesky_by_row(lower: np.ndarray) -> np.ndarray:
    """Cholesky factors over the first two axes, where a pivot may be zero. Overwrites `lower`."""
    if len(lower) > FEW_SLOTS:
        with suppress(np.linalg.LinAlgError):
            matrices = np.moveaxis(lower, (0, 1), (-2, -1))
            return np.moveaxis(np.linalg.cholesky(matrices), (-2, -1), (0, 1))
    for slot in range(len(lower)):
        column = lower[slot:, slot]
        column *= np.where(column[0] > 0, column[0], np.inf) ** -0.5
        lower[slot + 1 :, slot + 1 :] -= column[1:, None] * column[1:]
        lower[:slot, slot] = 0
    return lower


@dataclass(frozen=True)
class Points(QTerm):
    """A graph at weighted points. Each array has leading axes (start, case); the cases add up."""

    layout: Layout
    graph: TermGraph
    columns: tuple[np.ndarray, ...]
    """The graph's first columns, which are the same for every start."""
    arrays: tuple[np.ndarray, ...]
    """Its other inputs."""
    weights: np.ndarray
    """(start, case, node, row)"""
    by_row: bool = True
    """Whether the rows can be taken in blocks."""

    def take(self, starts: np.ndarray) -> "Points":
        arrays = tuple(array[starts] for array in self.arrays)
        return replace(self, arrays=arrays, weights=self.weights[starts])

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        found = self._sums(x, tuple(range(1 + len(self.graph.parameters))))
        value += found[0]
        grad += found[1]

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        if wanted := tuple(i for i, p in enumerate(self.graph.parameters, 1) if p.name in names):
            grad += self._sums(x, wanted)[1]

    def _sums(self, x: np.ndarray, wanted: tuple[int, ...]) -> ValueAndGrad:
        """From some outputs of the graph: its value (0), and its gradient in each parameter."""
        graph, (*_, n_cases, n_nodes, n_rows) = self.graph, self.weights.shape
        if x.ndim == 3 and len(x) > 2:  # Difference steps in other parameters change nothing here.
            read = [self.layout.value(x, p.name).reshape(len(x), -1) for p in graph.parameters]
            keys = [row.tobytes() for row in np.hstack([np.empty((len(x), 0)), *read])]
            if len(distinct := {key: number for number, key in enumerate(keys)}) < len(x):
                fresh, at = np.unique([distinct[key] for key in keys], return_inverse=True)
                value, grad = self._sums(x[fresh], wanted)
                return value[at], grad[at]
        parameters = [self.layout.value(x[..., None, :], p.name) for p in graph.parameters]
        value, by_case = np.zeros(x.shape[:-1]), np.zeros((*x.shape[:-1], n_cases, x.shape[-1]))
        width = max((math.prod(column.shape[:-1]) for column in self.columns), default=1)
        step = max(BLOCK_ELEMENTS // (value.size * n_cases * n_nodes * width), 128)
        step, backward = step if self.by_row else n_rows, graph.backward.only(wanted)
        first = int(0 in wanted)
        for start in range(0, n_rows, step):
            inputs = (*self.columns, *self.arrays, self.weights)
            *values, weights = (array[..., start : start + step] for array in inputs)
            found = backward(*parameters, *values, weights)
            if first:
                total = np.vecdot(weights, found[0]).sum((-2, -1))
                if not np.isfinite(total).all():
                    total = np.where(weights == 0, 0, weights * found[0]).sum((-3, -2, -1))
                value += total
            if has_nan(found[first:]):
                found = backward.absorbing(*parameters, *values, weights)
            for output, part in zip(wanted[first:], found[first:]):
                self.layout.add(by_case, graph.parameters[output - 1], part)
        return value, by_case.sum(-2)
