"""A compiled pass together with its data. It runs on threads, with one result on any number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from pymc_em.compute.kernels.row_code import Arguments, Design, machine_code
from pymc_em.compute.kernels.scratch import BLOCK, PITCH
from pymc_em.compute.threads import in_threads, thread_count
from pymc_em.native.assembly import scratch
from pymc_em.native.program import Program

MOST_CHUNKS = 64
LEAST_CHUNK = 32 * BLOCK
LEAST_SHARED_WORK = 100_000
"""Waking a thread takes as long as a pass over a table of this many entries."""
LEAST_FOR_PRODUCTS, MOST_PRODUCT_NODES = 20_000, 16
"""The rows that repay a second kernel, and the nodes that it can keep in registers."""


@dataclass(frozen=True)
class Part:
    """What one term gives the table: products with features, a program, or lookups by code."""

    columns: Sequence[np.ndarray] = ()
    """With the rows on the last axis."""
    cells: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """Which of the columns' cells to read, counted through all of them."""
    scaling: np.ndarray | None = None
    """(cell, 2): the centre of each cell, and the factor to multiply it by."""
    pairs: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    program: Program | None = None
    codes: np.ndarray | None = None
    """(row, position): the entries whose coefficients add up to each row's log-probability."""
    n_codes: int = 0


class RowKernel:
    """The pass over `parts`. `slices` says where the coefficients of each one lie.

    The first `n_nodes` coefficients are a constant, which all parts share.
    """

    def __init__(self, n_rows: int, n_nodes: int, parts: Sequence[Part]):
        self.n_rows, self.n_nodes, self.parts = n_rows, n_nodes, parts
        self._columns = [_readable(column) for part in parts for column in part.columns]
        dtypes = sorted({column.dtype.name for column in self._columns})
        n_features = 1 + sum(len(p.cells) + len(p.pairs) for p in parts if not p.program)
        programs = tuple(part.program for part in parts if part.program)
        per_row = sum(part.codes.shape[1] for part in parts if part.codes is not None)
        guarded = any(program.routes_rows for program in programs)
        design = Design(n_nodes, n_features, programs, tuple(dtypes), per_row, guarded)
        self._design, self._code, self._n_lines = design, machine_code(design), design.n_lines
        self._lay_out(design)
        least = max(n_rows / MOST_CHUNKS, LEAST_CHUNK, 8 * self.size / n_nodes)
        self._chunk = math.ceil(least / BLOCK) * BLOCK

    def __reduce__(self) -> tuple:
        return RowKernel, (self.n_rows, self.n_nodes, self.parts)

    def _lay_out(self, design: Design) -> None:
        """Place the coefficients, cells, products and codes."""
        self.slices, self.size = [], design.offsets[-1]
        cells, columns = [np.empty((0, 4))], iter(enumerate(self._columns))
        scaling, codes = [np.empty((0, 2))], []
        self._factors = np.arange(design.n_features, dtype="int64")[:, None] * [1, 0]
        feature, for_programs = 1, zip(design.lines, design.offsets)
        for part in self.parts:
            line, n_cells = feature, len(part.cells)
            if part.program:
                line, offset = next(for_programs)
                self.slices.append(slice(offset, offset + part.program.n_coefficients + 1))
            elif part.codes is not None:
                codes.append(part.codes * self.n_nodes + (self.size - design.offsets[-1]))
                self.slices.append(slice(self.size, self.size + part.n_codes * self.n_nodes))
                self.size = self.slices[-1].stop
            else:
                feature += n_cells + len(part.pairs)
                self.slices.append(slice(line * self.n_nodes, feature * self.n_nodes))
                self._factors[line + n_cells : feature] = part.pairs + line
            places = [
                (number, cell, design.dtypes.index(column.dtype.name))
                for number, column in islice(columns, len(part.columns))
                for cell in range(column.size // self.n_rows)
            ]
            cells.append(np.c_[np.reshape(places, (-1, 3))[part.cells], line : line + n_cells])
            scaling.append(np.tile([0, 1], (n_cells, 1)) if part.scaling is None else part.scaling)
        self._scaling = np.ascontiguousarray(np.concatenate(scaling), float)
        self._codes = np.ascontiguousarray(np.hstack(codes or [[]]), "int32")
        self._column_of, place, dtype, own_line = np.concatenate(cells).astype("int64").T
        size = np.array([c.itemsize for c in self._columns], "int64")[self._column_of]
        self._cells = np.column_stack([place * self.n_rows * size, own_line, dtype, size])

    def _locate_cells(self) -> np.ndarray:
        """`Arguments.cells`. Addresses are never kept, because the columns may move to disk."""
        cells = self._cells.copy()
        cells[:, 0] += np.array([c.ctypes.data for c in self._columns], "int64")[self._column_of]
        return cells

    def __call__(
        self, coefficients: np.ndarray, hard: bool = False, **arrays: np.ndarray | None
    ) -> np.ndarray:
        """The sums (turn, start, size + 1) for `coefficients` (turn, start, size).

        `arrays` are the optional ones of `Arguments`, as C-ordered float64.
        """
        coefficients = np.ascontiguousarray(coefficients, float)
        plain = not hard and all(a is None for name, a in arrays.items() if name != "row_weights")
        if plain and (sums := self._by_products(coefficients, arrays)) is not None:
            return sums
        sums = self._run(self._code, coefficients, hard, arrays)
        if self._design.programs and not self._design.guarded and np.isnan(sums).any():
            guarded = machine_code(replace(self._design, guarded=True))
            return self._run(guarded, coefficients, hard, arrays)
        return sums

    def _by_products(self, coefficients: np.ndarray, arrays: dict) -> np.ndarray | None:
        """The sums for a table of codes alone, whose exponentials can be taken before the pass."""
        design, shape = self._design, (*coefficients.shape[:2], -1, self.n_nodes)
        if design.programs or design.n_features > 1 or not design.codes_per_row:
            return None
        if self.n_rows < LEAST_FOR_PRODUCTS or not 1 < self.n_nodes <= MOST_PRODUCT_NODES:
            return None
        logs, ones = coefficients.reshape(shape), np.ones(self.n_nodes)
        tops = np.ascontiguousarray(logs.mT).max(-2).clip(min=-1e300)
        factors = np.exp(logs - tops[..., None]).reshape(coefficients.shape)
        sums = self._run(machine_code(replace(design, products=True)), factors, False, arrays)
        sums[..., -1] += np.vecdot(sums[..., :-1].reshape(shape) @ ones, tops)
        return sums if np.isfinite(sums[..., -1]).all() else None

    def on_spans(
        self,
        coefficients: np.ndarray,
        offsets: np.ndarray,
        span: int,
        hard: bool,
        row_weights: np.ndarray,
    ) -> np.ndarray:
        """The sums (start, size + 1), where each start has the `span` rows from its offset."""
        arrays = {"offsets": np.ascontiguousarray(offsets, "int64"), "row_weights": row_weights}
        return self._run(self._code, np.ascontiguousarray(coefficients[None]), hard, arrays, span)[
            0
        ]

    def _run(
        self,
        code: Callable[..., None],
        coefficients: np.ndarray,
        hard: bool,
        arrays: dict,
        span: int = 0,
    ) -> np.ndarray:
        n_turns, n_starts, size = coefficients.shape
        chunk = self.n_rows if span else self._chunk
        n_chunks = -(-self.n_rows // chunk)
        work = (span or self.n_rows) * self._n_lines * n_turns * n_starts // 3
        n_threads = max(min(thread_count(), max(n_chunks, n_starts), work // LEAST_SHARED_WORK), 1)
        group = -(-n_starts // n_threads) if n_chunks < 4 * n_threads else n_starts
        sums = np.zeros((n_chunks, n_turns, n_starts, size + 1))
        cells, n_claimed = self._locate_cells(), np.zeros(1, "int64")
        arguments = Arguments(
            cells=cells.ctypes.data,
            scaling=self._scaling.ctypes.data,
            n_cells=len(self._cells),
            factors=self._factors.ctypes.data,
            codes=self._codes.ctypes.data,
            n_rows=self.n_rows,
            chunk=chunk,
            span=span,
            n_chunks=n_chunks,
            group=1 if span else group,
            n_claimed=n_claimed.ctypes.data,
            n_turns=n_turns,
            n_starts=n_starts,
            size=size,
            coefficients=coefficients.ctypes.data,
            sums=sums.ctypes.data,
            hard=hard,
            **{name: array.ctypes.data for name, array in arrays.items() if array is not None},
        )

        def run(thread: int) -> None:
            buffer = scratch(self._n_lines * PITCH)
            buffer[:] = 1
            code(*arguments._replace(buffer=buffer.ctypes.data))

        in_threads(run, range(n_threads))
        return sums.sum(0)


def _readable(column: np.ndarray) -> np.ndarray:
    """The column as the machine code can read it, with no copy if it already can."""
    native = column.dtype.kind != "f" and column.dtype.isnative
    return np.ascontiguousarray(column, None if native else float)
