"""Write a whole pass: for each block read the cells, fill the table, share out, and sum up.

Nothing of a block leaves the processor's cache unless the caller asks for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from pymc_em.compute.kernels import linear, softmax
from pymc_em.compute.kernels.loops import Loops
from pymc_em.compute.kernels.scratch import BLOCK, ScratchBuffer
from pymc_em.native.assembly import Assembler, Memory, Value, Variable
from pymc_em.native.program import Program


@dataclass(frozen=True)
class Design:
    """All that the machine code depends on. It holds no data, so other data reuse the code.

    The coefficients are those of the features, then of each program with one spare, then of the
    codes. Their sums have the same layout, and the log-likelihood comes last.
    """

    n_nodes: int
    n_features: int
    programs: tuple[Program, ...]
    dtypes: tuple[str, ...]
    """Those of the cells."""
    codes_per_row: int
    guarded: bool
    """Whether a weight of zero cancels a derivative that is not finite, at some cost in speed."""
    products: bool = False
    """Whether the coefficients, all of codes, come as factors of the likelihood and not as logs."""

    @property
    def n_stored(self) -> int:
        """The features that fill the table, and so are worth storing."""
        return 1 if any(program.replaces_features for program in self.programs) else self.n_features

    @property
    def offsets(self) -> list[int]:
        """Where the coefficients of each program start, and then those of the codes."""
        sizes = (program.n_coefficients + 1 for program in self.programs)
        return list(accumulate(sizes, initial=self.n_features * self.n_nodes))

    @property
    def lines(self) -> list[int]:
        """Where the lines of each program start, and then those of the table."""
        sizes = (Loops(program).n_lines for program in self.programs)
        return list(accumulate(sizes, initial=self.n_features))

    @property
    def n_lines(self) -> int:
        return self.lines[-1] + 2 * self.n_nodes + softmax.N_ROW_LINES


class Arguments(NamedTuple):
    """Counts, and addresses of arrays. An address of zero means that there is no such array."""

    cells: Any
    """(cell, 4): its address, its line, the place of its dtype in the design, and its item size."""
    scaling: Any
    """(cell, 2): what to subtract, and what to multiply by."""
    n_cells: Any
    factors: Any
    """(feature, 2): the lines whose product it is. For a cell, the second is the line of ones."""
    codes: Any
    n_rows: Any
    chunk: Any
    """The rows that share one set of sums."""
    n_chunks: Any
    group: Any
    """A task is one chunk for this many starts. No two tasks write to the same sums."""
    n_claimed: Any
    """The count of tasks that threads have taken, so that a slow thread takes fewer."""
    n_turns: Any
    """Turn 0 sets the nodes' weights, and later turns weigh other coefficients with them."""
    n_starts: Any
    size: Any
    coefficients: Any
    """(turn, start, size)"""
    sums: Any
    """(chunk, turn, start, size + 1)"""
    buffer: Any = 0
    """Each thread has its own."""
    row_weights: Any = 0
    hard: Any = 0
    given_weights: Any = 0
    """(start, node, row), in place of the softmax."""
    table: Any = 0
    """(start, node, row), to be filled. The pass then does nothing else."""
    weights: Any = 0
    """(start, node, row), to be filled."""
    logps: Any = 0
    """(start, row), to be filled with each row's log-likelihood."""
    offsets: Any = 0
    """(start,): the first of the `span` rows that each start has to itself, with a task each."""
    span: Any = 0


@lru_cache(256)
def machine_code(design: Design) -> Callable[..., None]:
    """The pass as a function of `Arguments`."""
    assembler = Assembler(len(Arguments._fields))
    given = Arguments(*assembler.arguments)
    n_tasks = given.n_chunks * ((given.n_starts + given.group - 1) // given.group)
    for task in assembler.claims(assembler.memory(given.n_claimed, "int64"), n_tasks):
        group = task // given.n_chunks
        first_row, first_start = (task - group * given.n_chunks) * given.chunk, group * given.group
        last_row = (first_row + given.chunk).at_most(given.n_rows)
        ends = Variable(first_row), Variable(last_row)
        with assembler.when(given.offsets.differs(0)):
            ends[0].value = assembler.memory(given.offsets, "int64")[first_start]
            ends[1].value = ends[0].value + given.span
        last_start = (first_start + given.group).at_most(given.n_starts)
        for first in assembler.range(ends[0].value, ends[1].value, BLOCK):
            block = _Block(design, assembler, given, first, ends[1].value)
            block.read()
            for start in assembler.range(first_start, last_start):
                for turn in assembler.range(0, given.n_turns):
                    block.visit(start, turn)
    return assembler.compile()


class _Block:
    def __init__(
        self, design: Design, assembler: Assembler, given: Arguments, first: Value, stop: Value
    ):
        self.design, self.assembler, self.given, self.first = design, assembler, given, first
        count = (stop - first).at_most(BLOCK)
        self.features = ScratchBuffer(assembler, assembler.memory(given.buffer), count)
        *lines, table_line = design.lines
        self.loops = [
            (Loops(program, design.guarded), self.features + line, offset)
            for program, line, offset in zip(design.programs, lines, design.offsets)
        ]
        self.table = self.features + table_line
        self.weights = self.table + (design.n_nodes if design.programs else 0)
        self.by_row = self.weights + design.n_nodes
        self.factors = assembler.memory(given.factors, "int64")
        self.codes = assembler.memory(given.codes, "int32") + first * design.codes_per_row

    def read(self) -> None:
        assembler, given, buffer = self.assembler, self.given, self.features
        for cell in assembler.range(0, given.n_cells):
            entry = assembler.memory(given.cells, "int64") + 4 * cell
            scaling, line = assembler.memory(given.scaling) + 2 * cell, buffer[entry[1]]
            centre, factor = scaling[0], scaling[1]
            for number, dtype in enumerate(self.design.dtypes):
                with assembler.when(entry[2].equals(number)):
                    source = assembler.memory(entry[0], dtype) + self.first
                    for row, n in assembler.exactly(buffer.count):
                        line[row] = (source.load(row, n) - centre.spread(n)) * factor.spread(n)
        for feature in assembler.range(0, self.design.n_stored):
            left, right = self.factors[2 * feature], self.factors[2 * feature + 1]
            with assembler.when(right.differs(0)):
                for row in buffer.rows():
                    buffer[feature][row] = buffer[left].load(row) * buffer[right].load(row)
        with assembler.when(given.row_weights.differs(0)):
            self.by_row.read(softmax.ROW_WEIGHT, assembler.memory(given.row_weights) + self.first)
        with assembler.when(given.row_weights.equals(0)):
            for row in buffer.rows():  # An earlier block's spare rows may have left zeros.
                self.by_row[softmax.ROW_WEIGHT][row] = assembler.number(1)

    def _look_ahead(self, row: Value) -> None:
        """Ask for a strip of the next block, so that memory works while the processor does."""
        assembler, given = self.assembler, self.given
        for cell in assembler.range(0, given.n_cells):
            entry = assembler.memory(given.cells, "int64") + 4 * cell
            assembler.memory(entry[0], "int8").prefetch((self.first + BLOCK + row) * entry[3])

    def visit(self, start: Value, turn: Value) -> None:
        assembler, given, n_nodes = self.assembler, self.given, self.design.n_nodes
        point, chunk = turn * given.n_starts + start, self.first // given.chunk
        coefficients = assembler.memory(given.coefficients) + point * given.size
        sums = assembler.memory(given.sums)
        sums += (chunk * given.n_turns * given.n_starts + point) * (given.size + 1)
        if self.design.products:
            per_row = self.design.codes_per_row
            softmax.share_by_code(self.codes, per_row, coefficients, sums, self.by_row, n_nodes)
            sums.add(given.size, softmax.weighted_height(self.by_row))
            return
        sets_weights = turn.equals(0) & given.given_weights.equals(0)
        self._fill(coefficients, sets_weights)
        with assembler.when(given.table.differs(0)):
            for node in assembler.range(0, n_nodes):
                self.table.write(node, self._line(given.table, start * n_nodes + node))
        with assembler.when(given.table.equals(0)):
            with assembler.when(sets_weights):
                sums.add(given.size, self._share_out(start))
            with assembler.when(turn.equals(0) & ~sets_weights):
                for node in assembler.range(0, n_nodes):
                    self.weights.read(node, self._line(given.given_weights, start * n_nodes + node))
            with assembler.when(given.n_turns.equals(1)):
                n_features = self.design.n_features
                factors = self.factors if self.design.n_stored < n_features else None
                linear.sum_features(self.features, n_features, sums, self.weights, n_nodes, factors)
                if per_row := self.design.codes_per_row:
                    own = sums + self.design.offsets[-1]
                    linear.sum_by_code(self.codes, per_row, own, self.weights, n_nodes)
            with assembler.when(given.n_turns.equals(1) | ~sets_weights):
                for loops, lines, offset in self.loops:
                    if not loops.program.replaces_features:
                        loops.pull(lines, coefficients + offset, self.weights, sums + offset)

    def _line(self, address: Value, number: Value) -> Memory:
        """The block's part of one line of an array that has the rows on its last axis."""
        return self.assembler.memory(address) + (number * self.given.n_rows + self.first)

    def _fill(self, coefficients: Memory, whole: Value) -> None:
        design, table = self.design, self.table
        with self.assembler.when(whole):
            linear.fill_from_features(
                self.features, design.n_stored, coefficients, table, design.n_nodes
            )
            if per_row := design.codes_per_row:
                own = coefficients + design.offsets[-1]
                linear.fill_from_codes(self.codes, per_row, own, table, design.n_nodes)
        for loops, lines, offset in self.loops:
            loops.fill(lines, coefficients + offset, table)

    def _share_out(self, start: Value) -> Value:
        assembler, given, n_nodes = self.assembler, self.given, self.design.n_nodes
        hard = given.hard.differs(0)
        softmax.share_out(self.table, n_nodes, self.by_row, self.weights, hard, self._look_ahead)
        height = Variable(assembler.number(0, 1))
        plain = (given.row_weights | given.logps).equals(0)
        with assembler.when(plain):
            height.value = softmax.total_height(self.by_row)
        with assembler.when(~plain):
            height.value = softmax.weighted_height(self.by_row)
        with assembler.when(given.logps.differs(0)):
            self.by_row.write(softmax.TOP, self._line(given.logps, start))
        with assembler.when(given.weights.differs(0)):
            for node in assembler.range(0, n_nodes):
                self.weights.write(node, self._line(given.weights, start * n_nodes + node))
        return height.value
