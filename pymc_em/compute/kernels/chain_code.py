"""What the forward and backward loops of a trellis share.

Each step waits for the one before, so a single sequence would leave most of the processor idle. The
loops go along several *pieces* at once, one in each lane of a vector. At the few steps that are
*marked*, a lane changes its matrix or its sequence by itself.

A *past* is the last `order` values. The loops come in three algebras: "scaled" probabilities, which
are quick; "log", which cannot underflow; and "best", for Viterbi's path.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from pymc_em.compute.kernels.softmax import TIE
from pymc_em.native.assembly import (
    LANES,
    Assembler,
    Memory,
    Operand,
    Value,
    Variable,
    pack,
)
from pymc_em.native.elementary import exp_below_overflow

MOST_UNROLLED = 36
"""Up to this many windows, loops over the pasts are written out."""
BLOCK_PASTS, MOST_BLOCK_STEPS = 2048, 32
"""A block has at most this many pasts over all of its steps, to stay in the cache."""
RANK_STEPS = 64
LOWEST = -1e300
N_FIELDS = 6
RUN, BEGIN, END, SEQUENCE, COUNTS, KIND = range(N_FIELDS)
"""The columns of `Arguments.pieces`. The loops keep a piece's SEQUENCE and KIND up to date."""


class Design(NamedTuple):
    """All that the machine code depends on."""

    n_values: int
    order: int
    algebra: str
    features: tuple[tuple[int, ...], ...] = ()
    """If the singles are a polynomial, the cells that each feature is the product of."""


class Arguments(NamedTuple):
    """Counts, and addresses of arrays."""

    n_steps: Any
    n_kinds: Any
    n_sequences: Any
    bounds: Any
    kinds: Any
    marks: Any
    """The steps at which a lane needs attention, in order."""
    ranks: Any
    """How many marks come before each multiple of `RANK_STEPS`."""
    moves: Any
    """(run, window + 1, kind), in the loop's algebra. The last row has what was taken out."""
    pasts: Any
    """(run, past, step): filtered. Going backward, the values' weights replace the first rows."""
    n_pieces: Any
    """A multiple of `LANES`."""
    pieces: Any
    edges: Any
    """(piece, past): the filtered pasts just before it, unless it begins a sequence."""
    workspace: Any
    singles: Any = 0
    """(run, value, step), or a polynomial's coefficients (run, feature, value)."""
    cells: Any = 0
    """(cell, step), for a polynomial."""
    scaling: Any = 0
    """(cell, 2): the centre of each cell, and the factor that standardises it."""
    levels: Any = 0
    """(run, step): the logarithm of what was taken out of the pasts."""
    least_totals: Any = 0
    """(piece,): above `TRUSTED` if nothing was lost to underflow."""
    ends: Any = 0
    """(run, past, sequence): the weights at the last steps."""
    handed: Any = 0
    """(piece, past): the weights at its last step, replaced by those just before it."""
    counts: Any = 0
    """(COUNTS, window, kind), to add to. Without it, going backward writes `handed` alone."""
    sums: Any = 0
    """(piece, feature, value): for a polynomial, the weighted features. `pasts` then stay."""


class Loop(NamedTuple):
    """Machine code that takes `Arguments`, and how many zeros it needs as a workspace."""

    run: Callable[..., None]
    workspace: int


@dataclass(frozen=True)
class Vectors:
    """An array of vectors in the workspace, or one lane of it."""

    memory: Memory
    width: int = LANES

    def __getitem__(self, index: Operand) -> Value:
        return self.memory.load(index * LANES, self.width)

    def __setitem__(self, index: Operand, value: Value) -> None:
        self.memory[index * LANES] = value

    def __add__(self, index: Operand) -> "Vectors":
        return replace(self, memory=self.memory + index * LANES)

    def lane(self, lane: Value) -> "Vectors":
        return Vectors(self.memory + lane, 1)


class Registers:
    """Vectors that stay in registers, and go back to their place while lanes are attended to."""

    def __init__(self, place: Vectors, count: int):
        self.place, self.lane = place, place.lane
        self._variables = [Variable(place[index]) for index in range(count)]

    def __getitem__(self, index: Any) -> Value:
        return self._variables[index].value

    def __setitem__(self, index: Any, value: Value) -> None:
        self._variables[index].value = value

    def store(self) -> None:
        for index, variable in enumerate(self._variables):
            self.place[index] = variable.value

    def load(self) -> None:
        for index, variable in enumerate(self._variables):
            variable.value = self.place[index]


type Numbers = Vectors | Registers


def transposed(vectors: list[Value]) -> list[Value]:
    """A vector for each lane of these, of which there are as many as lanes."""
    return [pack(numbers) for numbers in zip(*(vector.lanes() for vector in vectors))]


class ChainCode:
    """A block holds a mark and then a vector for each past, for each of its steps."""

    def __init__(self, design: Design):
        n_values, order, algebra, self.features = design
        self.a = a = Assembler(len(Arguments._fields))
        self.given = given = Arguments(*a.arguments)
        self.n_values, self.order, self.algebra = n_values, order, algebra
        self.n_pasts, self.n_windows = n_values**order, n_values ** (order + 1)
        self.n_middles, self.scaled = n_values ** (order - 1), algebra == "scaled"
        self.bounds, self.kinds = a.memory(given.bounds, "int64"), a.memory(given.kinds, "int32")
        self.size, self.block_size = (
            0,
            min(max(BLOCK_PASTS // self.n_pasts // 8 * 8, 8), MOST_BLOCK_STEPS),
        )
        self.matrix, self.shares = self.room(self.n_windows + 1), self.room(self.n_pasts)
        self.block = self.room(self.block_size * (1 + self.n_pasts))
        self._values = self.room(self.block_size * (n_values + 1))
        self.unrolled = self.n_windows <= MOST_UNROLLED
        self.n_cells = sum(len(feature) == 1 for feature in self.features)
        self._cells = self.room(self.block_size * self.n_cells)
        self._registers: list[Registers] = []

    def room(self, n_vectors: int) -> Vectors:
        self.size += n_vectors
        return Vectors(self.a.memory(self.given.workspace)) + (self.size - n_vectors)

    def registers(self, count: int) -> Registers:
        self._registers.append(Registers(self.room(count), count))
        return self._registers[-1]

    def room_for_pasts(self) -> Numbers:
        return (self.registers if self.unrolled and self.scaled else self.room)(self.n_pasts)

    def compile(self) -> Loop:
        return Loop(self.a.compile(), self.size * LANES)

    def number(self, number: float, width: int = LANES) -> Value:
        return self.a.number(number, width)

    def each(self, count: int) -> Iterable[Operand]:
        return range(count) if self.unrolled or count == 1 else self.a.range(0, count)

    def total(self, term: Callable[[Operand], Value], combine: Callable = add) -> Value:
        """A term for each value, combined."""
        if self.n_values > 16:
            total = Variable(term(0))
            for value in self.a.range(1, self.n_values):
                total.value = combine(total.value, term(value))
            return total.value
        return reduce(combine, map(term, range(self.n_values)))

    def row(self, position: Value) -> Vectors:
        """The block's pasts at one of its steps. The mark is at -1."""
        return self.block + (position * (1 + self.n_pasts) + 1)

    def values_at(self, position: Value) -> Vectors:
        """A vector for each value at one of the block's steps, and then one for a level."""
        return self._values + position * (self.n_values + 1)

    def read_cells(self, lane: Value, position: Value, step: Value) -> None:
        cells = self.a.memory(self.given.cells) + step
        for cell in range(self.n_cells):
            self._cells.lane(lane)[position * self.n_cells + cell] = cells[
                cell * self.given.n_steps
            ]

    def features_at(self, position: Value) -> list[Value]:
        scaling, cells = self.a.memory(self.given.scaling), []
        for cell in range(self.n_cells):
            centre, factor = (scaling[2 * cell + i].spread(LANES) for i in (0, 1))
            cells.append((self._cells[position * self.n_cells + cell] - centre) * factor)
        return [reduce(mul, [cells[c] for c in f] or [self.number(1)]) for f in self.features]

    def piece(self, number: Value) -> Memory:
        return self.a.memory(self.given.pieces, "int64") + number * N_FIELDS

    def of_run(self, address: Value, piece: Memory, n_rows: int, row_length: Value) -> Memory:
        return self.a.memory(address) + piece[RUN] * n_rows * row_length

    def blocks(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each group's first piece, and its blocks' first positions and sizes.

        A piece has one position more than it has steps, at which it is closed.
        """
        for group in self.a.range(0, self.given.n_pieces, LANES):
            pieces = [self.piece(group + lane) for lane in range(LANES)]
            longest = reduce(Value.at_least, [piece[END] - piece[BEGIN] + 1 for piece in pieces])
            for first in self.a.range(0, longest, self.block_size):
                yield group, first, (longest - first).at_most(self.block_size)

    def lanes(self, group: Value, first: Value) -> Iterator[tuple[Value, Memory, Value]]:
        """Each lane, its piece, and how many of the block's positions are steps of it."""
        for lane in self.a.range(0, LANES):
            piece = self.piece(group + lane)
            yield lane, piece, (piece[END] - piece[BEGIN] - first).at_most(self.block_size)

    def is_full(self, group: Value, first: Value) -> Value:
        """Whether every piece goes on past the block, so that pasts can move in whole vectors."""
        pieces = [self.piece(group + lane) for lane in range(LANES)]
        shortest = reduce(Value.at_most, [piece[END] - piece[BEGIN] for piece in pieces])
        return shortest > first + self.block_size

    def pasts_from(self, group: Value, field: int, shift: Value) -> list[Memory]:
        """For each lane, the first past at the step that lies `shift` from its piece's `field`."""
        pieces = [self.piece(group + lane) for lane in range(LANES)]
        runs = (self.of_run(self.given.pasts, p, self.n_pasts, self.given.n_steps) for p in pieces)
        return [pasts + (piece[field] + shift) for pasts, piece in zip(runs, pieces)]

    def mark(self, lane: Value, first: Value, count: Value, step: Value, direction: int) -> None:
        """Mark a piece's first and closing positions, and its marked steps from `step` on."""
        a, one = self.a, self.number(1, 1)
        marks, ranks = (a.memory(x, "int32") for x in (self.given.marks, self.given.ranks))
        with a.when(count > 0):
            low = step if direction > 0 else step + 1 - count
            for number in a.range(ranks[low // RANK_STEPS], ranks[(low + count) // RANK_STEPS + 1]):
                with a.when((marks[number] >= low) & (marks[number] < low + count)):
                    self.row((marks[number] - step) * direction).lane(lane)[-1] = one
        with a.when((count >= 0) & (count < self.block_size)):
            self.row(count).lane(lane)[-1] = one
        with a.when(first.equals(0)):
            self.block.lane(lane)[0] = one

    def marked_lanes(self, position: Value, prepare: Callable = lambda _: None) -> Iterator[Value]:
        """The lanes that need attention, after a call to `prepare` if there are any."""
        marks = self.row(position) + -1
        with self.a.when(marks[0].total() > 0):
            for registers in self._registers:
                registers.store()
            prepare(position)
            for lane in self.a.range(0, LANES):
                with self.a.when(marks.lane(lane)[0] > 0):
                    yield lane
            marks[0] = self.number(0)
            for registers in self._registers:
                registers.load()

    def read_matrix(self, lane: Value, piece: Memory, kind: Value) -> None:
        stride, n_rows = self.given.n_kinds, self.n_windows + 1
        moves, piece[KIND] = self.of_run(self.given.moves, piece, n_rows, stride) + kind, kind
        for window in self.a.range(0, n_rows):
            self.matrix.lane(lane)[window] = moves[window * stride]

    def read_edge(self, pasts: Vectors, number: Value, begins_sequence: Value) -> None:
        """The filtered pasts before a step. A sequence begins from the past of all zeros."""
        one, zero = (1.0, 0.0) if self.scaled else (0.0, -np.inf)
        edge = self.a.memory(self.given.edges) + number * self.n_pasts
        for past in self.a.range(0, self.n_pasts):
            pasts[past] = begins_sequence.choose(past.equals(0).choose(one, zero), edge[past])

    def next_pasts(self) -> Iterator[tuple[Operand, Operand]]:
        """Each next past, as the values that it keeps of the one before, and its newest."""
        return ((m, v) for m in self.each(self.n_middles) for v in self.each(self.n_values))

    def way_in(self, before: Numbers, oldest: Operand, middle: Operand, value: Operand) -> Value:
        past = oldest * self.n_middles + middle
        reached, move = before[past], self.matrix[past * self.n_values + value]
        return reached * move if self.scaled else reached + move

    def share_out(self, before: Numbers, middle: Operand, value: Operand) -> tuple[Value, Value]:
        """Put in `shares` how much of a next past comes from each oldest value.

        Returns the shares' total, and the logarithm of what was taken out of them.
        """
        top = self.total(lambda oldest: self.way_in(before, oldest, middle, value), Value.at_least)
        shift, total = top.at_least(LOWEST), Variable(self.number(0))
        for turn in self.a.range(0, self.n_values):
            oldest = (
                self.n_values - 1 - turn
            )  # Ties go to the higher value, as in `AssociativeScan`.
            gap = self.way_in(before, oldest, middle, value) - shift
            if self.algebra == "best":
                share = (gap >= TIE * (-100 - shift.intrinsic("fabs"))).choose(1 - total.value, 0)
            else:
                share = gap.apply(exp_below_overflow)
            self.shares[oldest], total.value = share, total.value + share
        return total.value, top
