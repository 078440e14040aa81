"""The forward loop of a trellis, written for its number of states."""

from collections.abc import Callable
from functools import cache
from operator import add

import numpy as np

from pymc_em.kernels.assembly import Assembler, Value, Variable
from pymc_em.kernels.chain_code import LOWEST, ChainCode, fold
from pymc_em.kernels.elementary import exp_up_to_one, log
from pymc_em.kernels.slate import BLOCK, PITCH, Slate

DRIFT = 1e30
"""Scaled probabilities are brought back to a total of one only when they stray by this factor."""
TRUSTED = 1e-100
"""Underflow loses less than 1e-278 a step. That cannot matter while each total is above this, and
each next past is reached with at least `TRUSTED` ** 1.5."""


@cache
def forward_loop(n_values: int, order: int, algebra: str) -> Callable[..., None]:
    """Fills `pasts` (past, step) and `levels`, the logarithm of what was taken out of them.

    Takes the arguments of `ChainCode`, then `singles`, `levels`, and room for one number. That ends
    above `TRUSTED` if nothing was lost. A scaled loop has levels for the last steps alone.
    """
    return _Forward(n_values, order, algebra).write()


class _Forward(ChainCode):
    def __init__(self, n_values: int, order: int, algebra: str):
        super().__init__(n_values, order, algebra, 3)
        self.singles, self.levels, self.verdict = self.own_arguments
        self.after, self.level = self.room(self.n_pasts), _Total(self.a)
        self.least_total = Variable(self.a.number(1, 1))
        self.least_reach = Variable(self.a.number(1, n_values))

    def write(self) -> Callable[..., None]:
        a, width, end = self.a, self.width, self.bounds[self.n_sequences]
        sequence, began, ends = (Variable(i) for i in (a.index(0), self.bounds[0], self.bounds[1]))
        lines = self.room((width + 1) * PITCH)
        self.restart()
        for first in a.range(self.bounds[0], end, BLOCK):
            block = Slate(a, lines, (end - first).at_most(BLOCK))
            if self.scaled:
                self._read_odds(block, first)
            for row in block.rows(1):
                with a.when((step := first + row).equals(ends.value)):
                    self.levels[step - 1] = self.level.take()
                    sequence.value += 1
                    began.value, ends.value = step, self.bounds[sequence.value + 1]
                    self.restart()
                with a.when((kind := self.kinds[step]).differs(self.kind.value)):
                    self.read_matrix(kind)
                if self.scaled:
                    self.level.add(block[width][row] + self.matrix_level.value)
                    self._scaled_step(self.column(lines + row, PITCH), step - began.value)
                else:
                    self._log_step(self.column(self.singles + step, self.n_steps))
                    self.levels[step] = self.level.value
                for vector in self.each(self.n_vectors):
                    self.before[vector * width] = reached = self.vector(self.after, vector)
                    place = self.pasts + (vector * width * self.n_steps + step)
                    self.set_column(place, self.n_steps, reached)
            self.level.settle()
        self.levels[end - 1] = self.level.value
        least_reach = fold(self.least_reach.value, Value.at_most) / TRUSTED**0.5
        self.verdict[0] = self.least_total.value.at_most(least_reach)
        return a.compile()

    def _read_odds(self, block: Slate, first: Value) -> None:
        """Each step's singles against its best, which goes in the last line.

        Here the steps lie side by side, and the exponentials do not wait for the recursion.
        """
        tops = block[self.width]
        for row in block.rows():
            tops[row] = self.a.number(LOWEST)
        for value in self.a.range(0, self.width):
            block.read(value, self.singles + (value * self.n_steps + first))
            for row in block.rows():
                tops[row] = block[value].load(row).at_least(tops.load(row))
        for value in self.a.range(0, self.width):
            for row in block.rows():
                block[value][row] = (block[value].load(row) - tops.load(row)).apply(exp_up_to_one)

    def _scaled_step(self, odds: Value, age: Value) -> None:
        width, least, mass = self.width, self.least_reach, Variable(self.a.number(-0.0, self.width))
        for vector in self.each(self.n_vectors):
            reach = self.reach(vector)
            # In its first steps, a sequence cannot have every past, and has lost nothing yet.
            least.value = (age < self.order).choose(least.value, reach.at_most(least.value))
            self.after[vector * width] = reached = reach * odds
            mass.value += reached
        total = fold(mass.value, add)
        with self.a.when((total < 1 / DRIFT) | (total > DRIFT)):
            self.least_total.value = total.at_most(self.least_total.value)
            self.level.add(total.apply(log))
            for vector in self.each(self.n_vectors):
                self.after[vector * width] = self.vector(self.after, vector) / total.spread(width)

    def _log_step(self, singles: Value) -> None:
        width, highest = self.width, Variable(self.a.number(-np.inf, self.width))
        for vector in self.each(self.n_vectors):
            total, top = self.share_out(vector)
            reached = top + singles if self.algebra == "best" else top + singles + total.apply(log)
            self.after[vector * width], highest.value = reached, reached.at_least(highest.value)
        top = fold(highest.value, Value.at_least)
        self.level.add(top := (top > -np.inf).choose(top, 0))
        for vector in self.each(self.n_vectors):
            self.after[vector * width] = self.vector(self.after, vector) - top.spread(width)


class _Total:
    """A sum in two stages. Over a million steps, one would lose as much as a fit's tolerance."""

    def __init__(self, a: Assembler):
        self._zero = a.number(0, 1)
        self._settled, self._recent = Variable(self._zero), Variable(self._zero)

    @property
    def value(self) -> Value:
        return self._settled.value + self._recent.value

    def add(self, number: Value) -> None:
        self._recent.value += number

    def settle(self) -> None:
        """Move the recent part over, less what rounding would drop of it."""
        before, self._settled.value = self._settled.value, self.value
        self._recent.value -= self._settled.value - before

    def take(self) -> Value:
        total, self._settled.value, self._recent.value = self.value, self._zero, self._zero
        return total
