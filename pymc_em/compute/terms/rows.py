"""The general pass: a term's own graph, run on its rows in blocks."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from pymc_em.compute.q import QTerm
from pymc_em.compute.threads import in_threads
from pymc_em.graph.function import Function
from pymc_em.graph.tape import Tape
from pymc_em.limits import LIMITS
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import TermGraph, for_each_graph

BLOCK_ELEMENTS = 2**16
"""The size of one temporary array, chosen so that a few of them fit the cache."""
LEAST_BLOCK = 256
FEW_ELEMENTS = 2000


def has_nan(grads: Iterable[np.ndarray]) -> bool:
    """Whether a gradient must be worked out again with zero times infinity as zero."""
    return any(math.isnan(part.sum()) for part in grads)


@dataclass(frozen=True)
class Rows:
    """A graph with the arrays that it runs on: its columns, and then any draws."""

    layout: Layout
    graph: TermGraph
    arrays: tuple[np.ndarray, ...]

    @property
    def tape(self) -> Tape | None:
        return None

    def on(self, arrays: Iterable[np.ndarray]) -> "Rows":
        """The same graph on other arrays."""
        return Rows(self.layout, self.graph, tuple(arrays))

    @cached_property
    def _extent(self) -> tuple[int, int]:
        """The rows, and the size of a temporary array for each row and point."""
        widest = max((math.prod(a.shape[:-1]) for a in self.arrays), default=1)
        n_rows = max((array.shape[-1] for array in self.arrays), default=1)
        *core, n_nodes, _ = self.graph.elements.type.shape
        return n_rows, (n_nodes or 1) * max(widest, math.prod(filter(None, core)))

    def _batches(self, x: np.ndarray) -> list[slice]:
        """Cut a first axis of difference steps, if the shortest block of rows is too large."""
        n_rows, width = self._extent
        size = math.prod(x.shape[:-1]) * width * min(n_rows, LEAST_BLOCK)
        count = min(math.ceil(size / LIMITS.row_batch_entries), len(x)) if x.ndim > 2 else 1
        return [slice(len(x) * i // count, len(x) * (i + 1) // count) for i in range(count)]

    def _blocks(self, x: np.ndarray) -> Iterator[tuple[slice, list[np.ndarray]]]:
        parameters = [self.layout.value(x, p.name) for p in self.graph.parameters]
        n_rows, width = self._extent
        size = math.prod(x.shape[:-1]) * width
        if x.ndim > 2 and len(x) > 2 and size * n_rows > FEW_ELEMENTS:
            # Difference steps move some parameters; work on the others once.
            parameters = [p[:1] if (p[1:] == p[0]).all() else p for p in parameters]
        # Each block repeats the work on the parameters alone, such as inverting a matrix.
        least = max(LEAST_BLOCK, min(16 * x.shape[-1] // width, 4 * LEAST_BLOCK))
        step = max(BLOCK_ELEMENTS // size, min(least, 16 * BLOCK_ELEMENTS // size), 8)
        for start in range(0, n_rows, step):
            rows = slice(start, start + step) if n_rows > step else slice(None)
            yield rows, parameters + [array[..., rows] for array in self.arrays]

    def table(self, x: np.ndarray) -> np.ndarray:
        """The log-probabilities as (..., node, row); -inf where they are not defined."""
        if tape := self.tape:
            return np.fmax(tape(x), -np.inf)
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
class LastingRows(Rows):
    """Rows that serve a whole search. If they are few, that repays recording a tape."""

    @cached_property
    def tape(self) -> Tape | None:
        if math.prod(self._extent) > LIMITS.most_tape_steps // 4:
            return None
        contents = tuple((array.dtype, array.shape, array.tobytes()) for array in self.arrays)
        return _tapes(self.graph)(self.graph.forward, self.layout, contents)


@for_each_graph
def _tapes(graph: TermGraph) -> Callable[[Function, Layout, tuple], Tape | None]:
    """The latest few, since the passes, the probes and the posterior mostly have the same rows."""
    names = [parameter.name for parameter in graph.parameters]

    @lru_cache(4)
    def recorded(forward: Function, layout: Layout, contents: tuple) -> Tape | None:
        places = layout.places
        arrays = [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in contents]
        return forward.tape([places[name] for name in names], arrays)

    return recorded


@dataclass(frozen=True)
class WeightedRows(QTerm):
    """One term's share of Q."""

    rows: Rows
    weights: np.ndarray

    @property
    def work(self) -> float:
        return math.prod(self.rows._extent)

    def take(self, starts: np.ndarray) -> "WeightedRows":
        return WeightedRows(self.rows, self.weights[starts])

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        """Add the weighted log-probability to `value` and its gradient to `grad`."""
        if tape := self.rows.tape:
            own = tape.weighted(x, self.weights)
            value += own[0]
            grad += own[1]
            return
        graph = self.rows.graph
        for rows, values in self.rows._blocks(x):
            weights = self.weights[..., rows]
            logp, *grads = graph.backward(*values, weights)
            total = np.einsum("...ij,...ij->...", weights, logp)
            if not np.isfinite(total).all():
                total = np.where(weights == 0, 0, weights * logp).sum((-2, -1))
            if has_nan(grads):
                grads = graph.backward.absorbing(*values, weights)[1:]
            value += total
            for parameter, part in zip(graph.parameters, grads):
                self.rows.layout.add(grad, parameter, part)

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        """Add the gradient in these parameters alone, which takes far fewer steps."""
        graph = self.rows.graph
        wanted = {i: p for i, p in enumerate(graph.parameters, 1) if p.name in names}
        if not wanted:
            return
        if tape := self.rows.tape:
            grad += tape.weighted(x, self.weights)[1]
            return
        backward = graph.backward.only(tuple(wanted))

        def add(batch: slice) -> None:
            for rows, values in self.rows._blocks(x[batch]):
                values.append(self.weights[..., rows])
                if has_nan(grads := backward(*values)):
                    grads = backward.absorbing(*values)
                for parameter, part in zip(wanted.values(), grads):
                    self.rows.layout.add(grad[batch], parameter, part)

        in_threads(add, self.rows._batches(x))


@dataclass(frozen=True)
class OwnRows(QTerm):
    """Weighted rows whose arrays have the starts on a first axis."""

    share: WeightedRows

    @property
    def work(self) -> float:
        return self.share.work / len(self.share.weights)

    def take(self, starts: np.ndarray) -> "OwnRows":
        rows = self.share.rows.on(array[starts] for array in self.share.rows.arrays)
        return OwnRows(replace(self.share.take(starts), rows=rows))

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        self.share.add_to(value, grad, x)

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        self.share.add_grad(grad, x, names)


def merged(
    shares: Sequence[Any], kind_of: Callable[[TermGraph], TermGraph | None] = lambda graph: graph
) -> list[Any]:
    """The same Q from fewer shares: the rows of blocks with one kind of graph go into one call."""
    kept: list[Any] = []
    alike: dict[TermGraph, list[WeightedRows]] = {}
    for share in shares:
        plain = type(share) is WeightedRows and share.rows.graph.draws is None
        if plain and (kind := kind_of(share.rows.graph)):
            alike.setdefault(kind, []).append(share)
        else:
            kept.append(share)
    for group in alike.values():
        rows, weights = group[0].rows, [share.weights for share in group]
        arrays = tuple(np.concatenate(same, -1) for same in zip(*(s.rows.arrays for s in group)))
        kept.append(rows.on(arrays).weighted(np.concatenate(weights, -1)))
    return kept
