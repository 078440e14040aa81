"""The general pass: a term's own graph, run on its rows in blocks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_em.structure.space import Layout
from pymc_em.structure.terms import TermGraph

BLOCK_ELEMENTS = 2**16
"""The size of one temporary array, chosen so that a few of them fit the cache."""


def has_nan(slopes: Iterable[np.ndarray]) -> bool:
    """Whether a gradient must be worked out again with zero times infinity as zero."""
    return any(math.isnan(part.sum()) for part in slopes)


@dataclass(frozen=True)
class Rows:
    """A graph with the arrays that it runs on: its columns, and then any draws."""

    layout: Layout
    graph: TermGraph
    arrays: tuple[np.ndarray, ...]

    def _blocks(self, x: np.ndarray) -> Iterator[tuple[slice, list[np.ndarray]]]:
        parameters = [self.layout.value(x, p.name) for p in self.graph.parameters]
        if x.ndim > 2 and len(x) > 2:  # Nudges move some parameters; work on the others once.
            parameters = [p[:1] if (p[1:] == p[0]).all() else p for p in parameters]
        n_rows = max((array.shape[-1] for array in self.arrays), default=1)
        widest = max((math.prod(a.shape[:-1]) for a in self.arrays), default=1)
        per_row = math.prod(x.shape[:-1]) * self.graph.logp.type.shape[0] * widest
        step = max(BLOCK_ELEMENTS // per_row, 256)
        for start in range(0, n_rows, step):
            rows = slice(start, start + step) if n_rows > step else slice(None)
            yield rows, parameters + [array[..., rows] for array in self.arrays]

    def table(self, x: np.ndarray) -> np.ndarray:
        """The log-probabilities as (..., node, row); -inf where they are not defined."""
        blocks = [self.graph.forward(*values)[0] for _, values in self._blocks(x)]
        table = np.fmax(blocks[0] if len(blocks) == 1 else np.concatenate(blocks, -1), -np.inf)
        if table.shape[:-2] == x.shape[:-1]:
            return table
        return np.broadcast_to(table, np.broadcast_shapes((*x.shape[:-1], 1, 1), table.shape))

    def weighted(self, weights: np.ndarray) -> "WeightedRows":
        """These rows with a weight for each (start, node, row)."""
        for axis, constant in zip((-2, -1), self.graph.logp.type.broadcastable):
            if constant and weights.shape[axis] > 1:
                weights = weights.sum(axis, keepdims=True)
        return WeightedRows(self, weights)


@dataclass(frozen=True)
class WeightedRows:
    """One term's share of Q."""

    rows: Rows
    weights: np.ndarray

    def take(self, starts: np.ndarray) -> "WeightedRows":
        return replace(self, weights=self.weights[starts])

    def add_to(self, value: np.ndarray, slope: np.ndarray, x: np.ndarray) -> None:
        """Add the weighted log-probability to `value` and its gradient to `slope`."""
        graph = self.rows.graph
        for rows, values in self.rows._blocks(x):
            weights = self.weights[..., rows]
            logp, *slopes = graph.backward(*values, weights)
            total = np.einsum("...ij,...ij->...", weights, logp)
            if not np.isfinite(total).all():
                total = np.where(weights == 0, 0, weights * logp).sum((-2, -1))
            if has_nan(slopes):
                slopes = graph.backward.absorbing(*values, weights)[1:]
            value += total
            for parameter, part in zip(graph.parameters, slopes):
                self.rows.layout.add(slope, parameter, part)
