"""The forward and backward loops of a trellis, written for its number of states.

The values of a step lie side by side in one vector. A *past* is the last `order` values, so pasts
that differ in their oldest value alone lead to the same vector of next pasts. The loops come in
three algebras: "scaled" probabilities, which are quick; "log", which cannot underflow; and "best".
"""

from collections.abc import Callable, Iterable
from functools import cache
from operator import add

import numpy as np
from llvmlite.ir import ArrayType

from pymc_em.kernels.assembly import Assembler, Memory, Operand, Value, Variable, pack
from pymc_em.kernels.elementary import DOUBLE, exp, log
from pymc_em.passes.normalise import TIE

MOST_UNROLLED = 64
"""Up to this many windows, the loops over pasts are written out and their numbers stay in registers."""
DRIFT = 1e30
"""Scaled probabilities are brought back to a total of one only when they stray by this factor."""
TRUSTED = 1e-100
"""Underflow loses less than 1e-278 a step. That cannot matter while each total is above this, and
each next past is reached with at least `TRUSTED` ** 1.5."""
LOWEST = -1e300


@cache
def forward_loop(n_values: int, order: int, algebra: str) -> Callable[..., None]:
    """Fills `pasts` (past, step) and `levels`, the logarithm of what was taken out of them.

    Takes the arguments of `_Writer`, then `singles`, `levels`, and the address of one number. A
    scaled loop writes there what must exceed `TRUSTED`, and has levels for the last steps alone.
    """
    return _Writer(n_values, order, algebra, 3).forward()


@cache
def backward_loop(n_values: int, order: int, algebra: str) -> Callable[..., None]:
    """Turns the first rows of `pasts` into the weights of the values, and adds to `counts`.

    Takes the arguments of `_Writer`, then `ends` (past, sequence), which has the weights of the
    last steps, and `counts`, which is shaped as `moves`.
    """
    return _Writer(n_values, order, algebra, 2).backward()


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes, half with half."""
    if vector.width == 1:
        return vector
    lanes, half = vector.lanes(), vector.width // 2
    folded = _fold(combine(pack(lanes[:half]), pack(lanes[half : 2 * half])), combine)
    return combine(folded, lanes[-1]) if vector.width % 2 else folded


class _Writer:
    """Both loops begin with: n_sequences, n_steps, n_kinds, bounds, kinds, moves, pasts."""

    def __init__(self, n_values: int, order: int, algebra: str, n_own_arguments: int):
        self.a = a = Assembler(7 + n_own_arguments)
        self.width, self.order, self.algebra = n_values, order, algebra
        self.n_pasts, self.n_vectors = n_values**order, n_values ** (order - 1)
        self.scaled = algebra == "scaled"
        self.n_sequences, self.n_steps, self.n_kinds, bounds, kinds, moves, pasts = a.arguments[:7]
        self.bounds, self.kinds = a.memory(bounds, "int64"), a.memory(kinds, "int32")
        self.moves, self.pasts = a.memory(moves), a.memory(pasts)
        self.matrix, self.before = self._room(self.n_pasts * n_values), self._room(self.n_pasts)
        self.shares = self._room(n_values**2)
        self.kind, self.matrix_level = Variable(a.index(-1)), Variable(a.number(0, 1))

    def _room(self, size: int) -> Memory:
        with self.a.builder.goto_entry_block():
            place = self.a.builder.alloca(ArrayType(DOUBLE, size))
        return Memory(
            self.a.builder, self.a.builder.bitcast(place, DOUBLE.as_pointer()), np.dtype(float)
        )

    def _each(self, count: int) -> Iterable[Operand]:
        small = self.n_pasts * self.width <= MOST_UNROLLED or count == 1
        return range(count) if small else self.a.range(0, count)

    def _column(self, memory: Memory, first: Operand, stride: Operand, at: Operand) -> Value:
        """A vector from `width` rows of a matrix."""
        return pack([memory[(first + row) * stride + at] for row in range(self.width)])

    def _set_column(
        self, memory: Memory, first: Operand, stride: Value, at: Value, vector: Value
    ) -> None:
        for row, number in enumerate(vector.lanes()):
            memory[(first + row) * stride + at] = number

    def _read_matrix(self, kind: Value) -> None:
        a, width = self.a, self.width
        self.kind.value, top = kind, Variable(a.number(LOWEST, width))
        for past in self._each(self.n_pasts):
            row = self._column(self.moves, past * width, self.n_kinds, kind)
            self.matrix[past * width], top.value = row, row.at_least(top.value)
        if self.scaled:
            self.matrix_level.value = level = _fold(top.value, Value.at_least)
            for past in self._each(self.n_pasts):
                row = self.matrix.load(past * width, width)
                self.matrix[past * width] = (row - level.spread(width)).apply(exp)

    def _at_start(self, past: Operand) -> Value:
        """A sequence begins from the past of all zeros."""
        one, zero = (1.0, 0.0) if self.scaled else (0.0, -np.inf)
        return self.a.index(past).equals(0).choose(one, zero)

    def _arrive(self, vector: Operand) -> tuple[Value, Value]:
        """For one vector of next pasts, put in `shares` how much comes from each oldest value.

        Returns the shares' total, and the logarithm of what was taken out of them.
        """
        a, width = self.a, self.width
        total, top = Variable(a.number(0, width)), Variable(a.number(-np.inf, width))
        for oldest in self._each(width):
            past = oldest * self.n_vectors + vector
            reached, row = self.before[past].spread(width), self.matrix.load(past * width, width)
            share = self.shares[oldest * width] = reached * row if self.scaled else reached + row
            if self.scaled:
                total.value = share if oldest == 0 else total.value + share
            else:
                top.value = share.at_least(top.value)
        if not self.scaled:
            shift = top.value.at_least(LOWEST)
            for turn in self._each(width):
                at = (width - 1 - turn) * width  # Ties go to the higher value, as in `Halving`.
                gap = self.shares.load(at, width) - shift
                if self.algebra == "best":
                    share = (gap >= TIE * (-100 - shift.intrinsic("fabs"))).choose(
                        1 - total.value, 0
                    )
                else:
                    share = gap.apply(exp)
                self.shares[at], total.value = share, total.value + share
        return total.value, top.value

    def forward(self) -> Callable[..., None]:
        a, width = self.a, self.width
        singles, levels, verdict = map(a.memory, a.arguments[7:])
        least_total, least_reach = Variable(a.number(1, 1)), Variable(a.number(1, width))
        after = self._room(self.n_pasts)
        for sequence in a.range(0, self.n_sequences):
            first, stop, level = self.bounds[sequence], self.bounds[sequence + 1], _Total(a)
            for past in self._each(self.n_pasts):
                self.before[past] = self._at_start(past)
            for step in a.range(first, stop):
                with a.when((kind := self.kinds[step]).differs(self.kind.value)):
                    self._read_matrix(kind)
                single = self._column(singles, 0, self.n_steps, step)
                if self.scaled:
                    total = self._scaled_step(single, after, level, least_reach, step - first)
                    least_total.value = total.at_most(least_total.value)
                else:
                    self._log_step(single, after, level)
                    levels[step] = level.value
                for vector in self._each(self.n_vectors):
                    self.before[vector * width] = reached = after.load(vector * width, width)
                    self._set_column(self.pasts, vector * width, self.n_steps, step, reached)
            levels[stop - 1] = level.value
        verdict[0] = least_total.value.at_most(
            _fold(least_reach.value, Value.at_most) / TRUSTED**0.5
        )
        return a.compile()

    def _scaled_step(
        self, single: Value, after: Memory, level: "_Total", least: Variable, age: Value
    ) -> Value:
        a, width = self.a, self.width
        top = _fold(single, Value.at_least).at_least(LOWEST)
        odds, mass = (single - top.spread(width)).apply(exp), Variable(a.number(0, width))
        level.add(top + self.matrix_level.value)
        for vector in self._each(self.n_vectors):
            reach = self._arrive(vector)[0]
            # In its first steps, a sequence cannot have every past, and has lost nothing yet.
            least.value = (age < self.order).choose(least.value, reach.at_most(least.value))
            after[vector * width] = reached = reach * odds
            mass.value = mass.value + reached
        total = _fold(mass.value, add)
        with a.when((total < 1 / DRIFT) | (total > DRIFT)):
            level.add(total.apply(log))
            for vector in self._each(self.n_vectors):
                after[vector * width] = after.load(vector * width, width) / total.spread(width)
        return total

    def _log_step(self, single: Value, after: Memory, level: "_Total") -> None:
        width, highest = self.width, Variable(self.a.number(-np.inf, self.width))
        for vector in self._each(self.n_vectors):
            total, top = self._arrive(vector)
            reached = top + single if self.algebra == "best" else top + single + total.apply(log)
            after[vector * width], highest.value = reached, reached.at_least(highest.value)
        top = _fold(highest.value, Value.at_least)
        level.add(top := (top > -np.inf).choose(top, 0))
        for vector in self._each(self.n_vectors):
            after[vector * width] = after.load(vector * width, width) - top.spread(width)

    def backward(self) -> Callable[..., None]:
        a, width = self.a, self.width
        ends, counts = map(a.memory, a.arguments[7:])
        later, earlier, used = (self._room(self.n_pasts * n) for n in (1, 1, width))
        for past in self._each(self.n_pasts):
            used[past * width] = a.number(0, width)
        for sequence in a.range(0, self.n_sequences):
            first, stop = self.bounds[sequence], self.bounds[sequence + 1]
            for past in self._each(self.n_pasts):
                later[past] = ends[past * self.n_sequences + sequence]
            for back in a.range(0, stop - first):
                step = stop - 1 - back
                with a.when((kind := self.kinds[step]).differs(self.kind.value)):
                    self._hand_over(used, counts)
                    self._read_matrix(kind)
                for past in self._each(self.n_pasts):
                    self.before[past] = self.pasts[past * self.n_steps + (step - 1).at_least(first)]
                with a.when(step.equals(first)):
                    for past in self._each(self.n_pasts):
                        self.before[past] = self._at_start(past)
                by_value = self._backward_step(later, earlier, used)
                self._set_column(self.pasts, 0, self.n_steps, step, by_value)
        self._hand_over(used, counts)
        return a.compile()

    def _backward_step(self, later: Memory, earlier: Memory, used: Memory) -> Value:
        """Each past hands its weight to those that led to it, in the shares that they did."""
        width, by_value = self.width, Variable(self.a.number(0, self.width))
        for vector in self._each(self.n_vectors):
            weights = self._column(later, vector * width, 1, 0)
            by_value.value = by_value.value + weights
            whole = 1 / self._arrive(vector)[0].at_least(1e-300)
            for oldest in self._each(width):
                past = oldest * self.n_vectors + vector
                handed = self.shares.load(oldest * width, width) * whole * weights
                used.add(past * width, handed)
                earlier[past] = _fold(handed, add)
        for past in self._each(self.n_pasts):
            later[past] = earlier[past]
        return by_value.value

    def _hand_over(self, used: Memory, counts: Memory) -> None:
        """Add what was used of the matrix to the counts of its kind."""
        width, kind = self.width, self.kind.value
        with self.a.when(kind >= 0):
            for past in self._each(self.n_pasts):
                place = counts, past * width, self.n_kinds, kind
                self._set_column(*place, self._column(*place) + used.load(past * width, width))
                used[past * width] = self.a.number(0, width)


class _Total:
    """Kahan's sum: over a million steps, a plain one would lose more than the fit's tolerance."""

    def __init__(self, a: Assembler):
        self._sum, self._excess = Variable(a.number(0, 1)), Variable(a.number(0, 1))

    @property
    def value(self) -> Value:
        return self._sum.value

    def add(self, number: Value) -> None:
        number, before = number - self._excess.value, self._sum.value
        self._sum.value = before + number
        self._excess.value = self._sum.value - before - number
