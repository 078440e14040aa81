"""One compiled pass over terms that have the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_em.compute.kernels.row_kernel import Part, RowKernel
from pymc_em.compute.q import QTerm
from pymc_em.compute.terms.compiling import repays_emitting
from pymc_em.compute.terms.features import ROUGHEST, are_rough, largest_coefficient
from pymc_em.compute.terms.readings import FeatureReading, LoopReading, Reading, read_by_loop
from pymc_em.compute.terms.rows import WeightedRows
from pymc_em.model.types.space import Layout

RARELY = 0.05
"""The share of a search's passes at which features are too coarse, if there are any."""
MANY_FEATURES = 40


def _at_nodes(part: Part, nodes: np.ndarray, **changes: Any) -> Part:
    """The part with an output of its program for each joint node."""
    if not part.program:
        return part
    outputs = tuple(part.program.outputs[node] for node in nodes)
    return replace(part, program=replace(part.program, outputs=outputs, **changes))


class FusedPass:
    """The sum of the terms' tables. `nodes` gives each term's own node at each joint one."""

    def __init__(self, layout: Layout, readings: Sequence[Reading], nodes: Sequence[np.ndarray]):
        self.layout, self.readings = layout, readings
        self.nodes = [
            own * (reading.term.graph.logp.type.shape[0] > 1)
            for reading, own in zip(readings, nodes)
        ]
        self.n_rows, self.n_nodes = readings[0].term.n_rows, len(nodes[0])

    @cached_property
    def kernel(self) -> RowKernel:
        parts = [
            _at_nodes(reading.part, nodes) for reading, nodes in zip(self.readings, self.nodes)
        ]
        if self._table_loop:
            loop, nodes = self._table_loop
            parts.append(_at_nodes(loop.part, nodes, replaces_features=True))
        return RowKernel(self.n_rows, self.n_nodes, parts)

    @cached_property
    def _table_loop(self) -> tuple[LoopReading, np.ndarray] | None:
        """A loop that fills the table sooner than the features do, as a regression's does."""
        found = [(r, n) for r, n in zip(self.readings, self.nodes) if isinstance(r, FeatureReading)]
        if len(found) != 1 or not repays_emitting(self.n_rows, RARELY):
            return None
        ((reading, nodes),) = found
        if len(reading.features) < MANY_FEATURES or not (
            loop := read_by_loop(self.layout, reading.term)
        ):
            return None
        quicker = 2 * len(loop.expansion.program.steps) < len(reading.features) * self.n_nodes
        return (loop, nodes) if quicker else None

    @cached_property
    def _without_features(self) -> "FusedPass | None":
        if not repays_emitting(self.n_rows, RARELY):
            return None
        readings = [
            read_by_loop(self.layout, r.term) if isinstance(r, FeatureReading) else r
            for r in self.readings
        ]
        known = [reading for reading in readings if reading]
        return FusedPass(self.layout, known, self.nodes) if known == readings else None

    def evaluate(
        self, x: np.ndarray, row_weights: np.ndarray | None, hard: bool
    ) -> "tuple[LoadedPass, np.ndarray] | None":
        """A pass that is precise at `x`, and its sums with the nodes summed out.

        Rounding counts by the rows that it touches, so a tight node with few rows does no harm.
        """
        largest = largest_coefficient(self.n_rows)
        loaded = self.load(x)
        if loaded and (loaded.sizes.min(1) < largest).all():
            sums = loaded.run(hard, row_weights=row_weights)
            if not (np.vecdot(sums[:, : self.n_nodes], loaded.sizes - largest) > 0).any():
                return loaded, sums
        plain = self._without_features
        return plain.evaluate(x, row_weights, hard) if plain else None

    def at(self, x: np.ndarray) -> "LoadedPass | None":
        """The pass at `x` (start, P); None if only NumPy can keep all of its digits there."""
        if loaded := self.load(x, largest_coefficient(self.n_rows)):
            return loaded
        return self._without_features.at(x) if self._without_features else None

    def are_rough(self, x: np.ndarray) -> np.ndarray:
        """Whether the features may lose digits, at each start."""
        return are_rough(self._coefficients(x)[1], self.n_rows)

    def _coefficients(self, x: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Those of each reading, and `LoadedPass.sizes`."""
        found, sizes = [], np.zeros((len(x), self.n_nodes))
        for reading, nodes in zip(self.readings, self.nodes):
            found.append(reading.coefficients(x))
            if isinstance(reading, FeatureReading):
                sizes += np.abs(found[-1]).max(1)[:, nodes]
        return found, sizes

    def load(self, x: np.ndarray, largest: float = ROUGHEST) -> "LoadedPass | None":
        """The pass at `x`, unless a feature's coefficient there is too large."""
        found, sizes = self._coefficients(x)
        if not sizes.max() < largest:
            return None
        coefficients = np.zeros((len(x), self.kernel.size))
        for reading, own, nodes, place in zip(self.readings, found, self.nodes, self.kernel.slices):
            if isinstance(reading, LoopReading):
                coefficients[:, place] = own
            elif self._table_loop and isinstance(reading, FeatureReading):
                coefficients[:, self.kernel.slices[-1]] = self._table_loop[0].coefficients(x)
            else:
                own = own[..., nodes].reshape(len(x), -1)
                coefficients[:, : self.n_nodes] += own[:, : self.n_nodes]
                coefficients[:, place] = own[:, self.n_nodes :]
        return LoadedPass(self, x.copy(), coefficients, sizes)

    def linear_shares(self, sums: np.ndarray) -> list[WeightedRows]:
        """The shares of Q that a few rows stand in for, from the sums of each start."""
        shares, identity = [], np.arange(self.n_nodes)
        for reading, nodes, place in zip(self.readings, self.nodes, self.kernel.slices):
            if not isinstance(reading, LoopReading):
                own = np.concatenate([sums[:, : self.n_nodes], sums[:, place]], 1)
                own = own.reshape(len(sums), -1, self.n_nodes)
                if (nodes != identity).any():
                    own = own @ (nodes[:, None] == identity[: nodes.max() + 1])
                shares.append(reading.share(own))
        return shares

    @property
    def loops(self) -> list[tuple[LoopReading, slice]]:
        pairs = zip(self.readings, self.kernel.slices)
        return [(reading, place) for reading, place in pairs if isinstance(reading, LoopReading)]


@dataclass(frozen=True)
class LoadedPass:
    """A fused pass with the coefficients of some starts."""

    fused: FusedPass
    x: np.ndarray
    coefficients: np.ndarray
    sizes: np.ndarray
    """(start, node): the largest coefficient of a feature, which rounding grows with."""

    def take(self, starts: np.ndarray) -> "LoadedPass":
        return LoadedPass(self.fused, self.x[starts], self.coefficients[starts], self.sizes[starts])

    def run(self, hard: bool = False, **arrays: np.ndarray | None) -> np.ndarray:
        """The kernel's sums for each start, of which the last is the log-likelihood."""
        return self.fused.kernel(self.coefficients[None], hard, **arrays)[0]

    def table(self) -> np.ndarray:
        """The log-probabilities as (start, node, row)."""
        table = np.empty((len(self.x), self.fused.n_nodes, self.fused.n_rows))
        self.run(table=table)
        return table

    def by_row(self, hard: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows' log-likelihoods (start, row) and their nodes' weights (start, node, row)."""
        weights = np.empty((len(self.x), self.fused.n_nodes, self.fused.n_rows))
        logps = np.empty((len(self.x), self.fused.n_rows))
        self.run(hard, weights=weights, logps=logps)
        return logps, weights

    def shares(self, sums: np.ndarray, row_weights: np.ndarray | None, hard: bool) -> list:
        """The shares of Q, from the sums of a run with these settings."""
        loops = [LoopQ(self, sums, row_weights, hard)] if self.fused.loops else []
        return [*self.fused.linear_shares(sums), *loops]

    def weighted(self, weights: np.ndarray) -> "WeightedRows | LoopQ":
        """The share of Q of a lone term, for a weight at each (start, node, row)."""
        if weights.shape[1] > self.fused.n_nodes:
            weights = weights.sum(1, keepdims=True)
        shape = len(self.x), self.fused.n_nodes, self.fused.n_rows
        weights = np.ascontiguousarray(np.broadcast_to(weights, shape), float)
        if self.fused.loops:
            return LoopQ(self, given_weights=weights)
        return self.fused.linear_shares(self.run(given_weights=weights))[0]


@dataclass(frozen=True)
class LoopQ(QTerm):
    """The share of Q that needs every row.

    Unless they were given, the nodes' weights are worked out again for each block, and never kept.
    """

    origin: LoadedPass
    sums: np.ndarray | None = None
    """Those at the E-step's own point, which give the score with no further pass."""
    row_weights: np.ndarray | None = None
    hard: bool = False
    given_weights: np.ndarray | None = None

    def take(self, starts: np.ndarray) -> "LoopQ":
        given = self.given_weights
        return replace(
            self,
            origin=self.origin.take(starts),
            sums=None if self.sums is None else self.sums[starts],
            given_weights=None if given is None else np.ascontiguousarray(given[starts]),
        )

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        known = self.sums if np.array_equal(x, self.origin.x) else None
        sums = self._sums_at(x) if known is None else known
        for reading, place in self.origin.fused.loops:
            reading.add_to(value, grad, x, sums[..., place])

    def _sums_at(self, x: np.ndarray) -> np.ndarray:
        fused, first = self.origin.fused, int(self.given_weights is None)
        turns = x.reshape(-1, *self.origin.x.shape)
        coefficients = np.repeat(self.origin.coefficients[None], first + len(turns), 0)
        for reading, place in fused.loops:
            coefficients[first:, :, place] = reading.coefficients(turns)
        sums = fused.kernel(
            coefficients, self.hard, row_weights=self.row_weights, given_weights=self.given_weights
        )
        return sums[first:].reshape(*x.shape[:-1], -1)
