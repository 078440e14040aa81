"""What the forward and backward loops of a trellis share.

The values of a step lie side by side in one vector. A *past* is the last `order` values, so pasts
that differ in their oldest value alone lead to the same vector of next pasts. The loops come in
three algebras: "scaled" probabilities, which are quick; "log", which cannot underflow; and "best".
"""

from collections.abc import Callable, Iterable

import numpy as np
from llvmlite.ir import ArrayType

from pymc_em.kernels.assembly import Assembler, Memory, Operand, Value, Variable, pack
from pymc_em.kernels.elementary import DOUBLE, exp_up_to_one
from pymc_em.passes.normalise import TIE

MOST_UNROLLED = 64
"""Up to this many windows, loops over pasts are written out, and their numbers stay in registers."""
LOWEST = -1e300


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes, half with half."""
    if vector.width == 1:
        return vector
    lanes, half = vector.lanes(), vector.width // 2
    folded = fold(combine(pack(lanes[:half]), pack(lanes[half : 2 * half])), combine)
    return combine(folded, lanes[-1]) if vector.width % 2 else folded


class ChainCode:
    """A loop's arguments begin: n_sequences, n_steps, n_kinds, bounds, kinds, moves, pasts."""

    def __init__(self, n_values: int, order: int, algebra: str, n_own_arguments: int):
        self.a = a = Assembler(7 + n_own_arguments)
        self.width, self.order, self.algebra = n_values, order, algebra
        self.n_pasts, self.n_vectors = n_values**order, n_values ** (order - 1)
        self.scaled = algebra == "scaled"
        self.n_sequences, self.n_steps, self.n_kinds, bounds, kinds, moves, pasts = a.arguments[:7]
        self.bounds, self.kinds = a.memory(bounds, "int64"), a.memory(kinds, "int32")
        self.moves, self.pasts = a.memory(moves), a.memory(pasts)
        self.own_arguments = [a.memory(address) for address in a.arguments[7:]]
        self.matrix, self.before = self.room(self.n_pasts * n_values), self.room(self.n_pasts)
        self.shares = self.room(n_values**2)
        self.kind, self.matrix_level = Variable(a.index(-1)), Variable(a.number(0, 1))

    def room(self, size: int) -> Memory:
        builder = self.a.builder
        with builder.goto_entry_block():
            place = builder.bitcast(builder.alloca(ArrayType(DOUBLE, size)), DOUBLE.as_pointer())
        return Memory(builder, place, np.dtype(float))

    def each(self, count: int) -> Iterable[Operand]:
        small = self.n_pasts * self.width <= MOST_UNROLLED or count == 1
        return range(count) if small else self.a.range(0, count)

    def vector(self, memory: Memory, number: Operand) -> Value:
        return memory.load(number * self.width, self.width)

    def column(self, memory: Memory, stride: Operand) -> Value:
        """A vector of numbers that lie `stride` apart."""
        return pack([memory[row * stride] for row in range(self.width)])

    def set_column(self, memory: Memory, stride: Operand, vector: Value) -> None:
        for row, number in enumerate(vector.lanes()):
            memory[row * stride] = number

    def combination(self, term: Callable[[Operand], Value]) -> Value:
        """The sum of a vector for each value, in two halves so that neither waits for the other."""
        halves = [Variable(self.a.number(-0.0, self.width)) for _ in "12"]
        for value in self.each(self.width):
            halves[value % 2 if isinstance(value, int) else 0].value += term(value)
        return halves[0].value + halves[1].value

    def read_matrix(self, kind: Value) -> None:
        a, width = self.a, self.width
        self.kind.value, top = kind, Variable(a.number(LOWEST, width))
        for past in self.each(self.n_pasts):
            row = self.column(self.moves + (past * width * self.n_kinds + kind), self.n_kinds)
            self.matrix[past * width], top.value = row, row.at_least(top.value)
        if self.scaled:
            self.matrix_level.value = level = fold(top.value, Value.at_least)
            for past in self.each(self.n_pasts):
                row = self.vector(self.matrix, past) - level.spread(width)
                self.matrix[past * width] = row.apply(exp_up_to_one)

    def restart(self) -> None:
        """A sequence begins from the past of all zeros."""
        one, zero = (1.0, 0.0) if self.scaled else (0.0, -np.inf)
        for past in self.each(self.n_pasts):
            self.before[past] = self.a.index(past).equals(0).choose(one, zero)

    def _ways_in(self, oldest: Operand, vector: Operand) -> tuple[Value, Value]:
        past = oldest * self.n_vectors + vector
        return self.before[past].spread(self.width), self.vector(self.matrix, past)

    def reach(self, vector: Operand) -> Value:
        """The scaled probabilities of one vector of next pasts."""
        return self.combination(lambda oldest: Value.__mul__(*self._ways_in(oldest, vector)))

    def share_out(self, vector: Operand) -> tuple[Value, Value]:
        """For one vector of next pasts, put in `shares` how much comes from each oldest value.

        Returns the shares' total, and the logarithm of what was taken out of them.
        """
        a, width = self.a, self.width
        total, top = Variable(a.number(0, width)), Variable(a.number(-np.inf, width))
        for oldest in self.each(width):
            self.shares[oldest * width] = way = Value.__add__(*self._ways_in(oldest, vector))
            top.value = way.at_least(top.value)
        shift = top.value.at_least(LOWEST)
        for turn in self.each(width):
            oldest = width - 1 - turn  # Ties go to the higher value, as in `Halving`.
            gap = self.vector(self.shares, oldest) - shift
            if self.algebra == "best":
                share = (gap >= TIE * (-100 - shift.intrinsic("fabs"))).choose(1 - total.value, 0)
            else:
                share = gap.apply(exp_up_to_one)
            self.shares[oldest * width], total.value = share, total.value + share
        return total.value, top.value
