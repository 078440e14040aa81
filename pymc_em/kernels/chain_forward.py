"""The forward loop of a trellis, written for its number of states."""

from functools import cache, partial

import numpy as np

from pymc_em.kernels.assembly import Memory, Value, Variable
from pymc_em.kernels.chain_code import (
    BEGIN,
    END,
    LOWEST,
    SEQUENCE,
    ChainCode,
    Loop,
    Vectors,
)
from pymc_em.kernels.elementary import exp_up_to_one, log

DRIFT = 1e-30
"""Scaled probabilities are brought back to a total of one only when it falls below this."""
TRUSTED = 1e-100
"""Underflow loses less than 1e-307 a step. That cannot matter while each total is above this, and
each next past is reached with at least `TRUSTED` ** 1.5."""
RECENT, SETTLED, GRACE, LEAST_REACH, LEAST_TOTAL = range(5)


@cache
def forward_loop(n_values: int, order: int, algebra: str) -> Loop:
    """Fills `pasts`, `verdicts`, and `levels`: if scaled, only where a sequence or piece ends."""
    return _Forward(n_values, order, algebra).write()


class _Forward(ChainCode):
    """A level is summed in two stages; over a million steps, one would lose a fit's tolerance."""

    def write(self) -> Loop:
        a = self.a
        self.before, self.tally = self.room(self.n_pasts), self.room(5)
        for group, first, size in self.blocks():
            for lane, piece, count in self.lanes(group, first):
                self._read(lane, piece, piece[BEGIN] + first, count)
                self.mark_edges(lane, first, count)
            if self.scaled:
                self._exponentiate(size)
            for position in a.range(0, size):
                for lane in self.marked_lanes(position):
                    self._attend(lane, group + lane, first + position)
                after, step = (
                    self.row(position),
                    self._scaled_step if self.scaled else self._log_step,
                )
                step(self.values_at(position), after)
                for past in self.each(self.n_pasts):
                    self.before[past] = after[past]
            for lane, piece, count in self.lanes(group, first):
                self._write(lane, piece, piece[BEGIN] + first, count)
            tally, settled = self.tally, self.tally[SETTLED]
            tally[SETTLED] += tally[RECENT]
            tally[RECENT] -= tally[SETTLED] - settled
        return self.compile()

    def _read(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride, marks = self.given.n_steps, self.a.memory(self.given.marks, "int8") + step
        singles = self.of_run(self.given.singles, piece, self.n_values, stride) + step
        for position in self.a.range(0, count):
            self.row(position).lane(lane)[-1] = marks.load(position, 1)
            for value in self.each(self.n_values):
                self.values_at(position).lane(lane)[value] = singles[value * stride + position]

    def _write(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride = self.given.n_steps
        pasts = self.of_run(self.given.pasts, piece, self.n_pasts, stride) + step
        levels = self.of_run(self.given.levels, piece, 1, stride) + step
        for position in self.a.range(0, count):
            for past in self.each(self.n_pasts):
                pasts[past * stride + position] = self.row(position).lane(lane)[past]
            if not self.scaled:
                levels[position] = self.values_at(position).lane(lane)[self.n_values]

    def _exponentiate(self, size: Value) -> None:
        """Each step's singles against its best. Done ahead, this need not wait for the recursion."""
        for position in self.a.range(0, size):
            singles = self.values_at(position)
            top = self.total(singles.__getitem__, Value.at_least).at_least(LOWEST)
            singles[self.n_values] = top
            for value in self.each(self.n_values):
                singles[value] = (singles[value] - top).apply(exp_up_to_one)

    def _attend(self, lane: Value, number: Value, position: Value) -> None:
        a, piece, tally = self.a, self.piece(number), self.tally.lane(lane)
        step, opens = piece[BEGIN] + position, position.equals(0)
        closes, passes = step.equals(piece[END]), step.equals(self.bounds[piece[SEQUENCE] + 1])
        with a.when((closes | passes) & ~opens):
            levels = self.of_run(self.given.levels, piece, 1, self.given.n_steps)
            levels[step - 1] = tally[SETTLED] + tally[RECENT]
            least = tally[LEAST_TOTAL].at_most(tally[LEAST_REACH] / TRUSTED**0.5)
            a.memory(self.given.verdicts)[number] = least
        with a.when(opens):
            tally[LEAST_REACH] = tally[LEAST_TOTAL] = self.number(1, 1)
        with a.when((opens | passes) & ~closes):
            piece[SEQUENCE] = passes.choose(piece[SEQUENCE] + 1, piece[SEQUENCE])
            begins = step.equals(self.bounds[piece[SEQUENCE]])
            self.read_edge(self.before.lane(lane), number, begins)
            tally[SETTLED] = tally[RECENT] = self.number(0, 1)
            # In its first steps, a sequence cannot have every past, and has lost nothing yet.
            tally[GRACE] = begins.choose(self.order, 0)
        with a.when(~closes):
            self.read_matrix(lane, piece, self.kinds[step])

    def _scaled_step(self, odds: Vectors, after: Vectors) -> None:
        tally, total, least = self.tally, Variable(self.number(-0.0)), Variable(self.number(1))
        for middle, value in self.next_pasts():
            reach = self.total(partial(self.way_in, self.before, middle=middle, value=value))
            after[middle * self.n_values + value] = reached = reach * odds[value]
            total.value, least.value = total.value + reached, reach.at_most(least.value)
        tally[LEAST_REACH] = least.value.at_least(tally[GRACE]).at_most(tally[LEAST_REACH])
        tally[GRACE] -= 1
        tally[RECENT] += odds[self.n_values] + self.matrix[self.n_windows]
        with self.a.when((low := total.value < DRIFT).choose(1, 0).total() > 0):
            factor = low.choose(total.value, 1)
            tally[LEAST_TOTAL] = factor.at_most(tally[LEAST_TOTAL])
            tally[RECENT] += factor.apply(log)
            for past in self.each(self.n_pasts):
                after[past] /= factor

    def _log_step(self, singles: Vectors, after: Vectors) -> None:
        tally, highest = self.tally, Variable(self.number(-np.inf))
        for middle in self.a.range(0, self.n_middles):
            for value in self.a.range(0, self.n_values):
                total, top = self.share_out(self.before, middle, value)
                reached = singles[value] + (
                    top if self.algebra == "best" else top + total.apply(log)
                )
                after[middle * self.n_values + value] = reached
                highest.value = reached.at_least(highest.value)
        top = (highest.value > -np.inf).choose(highest.value, 0)
        for past in self.each(self.n_pasts):
            after[past] -= top
        tally[RECENT] += top
        singles[self.n_values] = tally[SETTLED] + tally[RECENT]
