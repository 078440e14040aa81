"""The forward loop of a trellis, written for its number of states."""

from functools import cache, partial, reduce
from operator import add
from typing import Any

import numpy as np

from pymc_em.compute.kernels.chain_code import (
    BEGIN,
    END,
    LOWEST,
    SEQUENCE,
    ChainCode,
    Design,
    Loop,
    Vectors,
    transposed,
)
from pymc_em.native.assembly import LANES, Memory, Value, Variable
from pymc_em.native.elementary import exp_below_overflow, log

DRIFT = 1e-30
"""Scaled probabilities are brought back to a total of one only when it falls below this."""
TRUSTED = 1e-100
"""Underflow loses less than 1e-307 a step. That cannot matter while each total is above this, and
each next past is reached with at least `TRUSTED` ** 1.5."""
RECENT, GRACE, LEAST_REACH = range(3)


@cache
def forward_loop(design: Design) -> Loop:
    """Fills `pasts`, `least_totals` and `levels`: if scaled, only at ends of pieces."""
    return _Forward(design).write()


class _Forward(ChainCode):
    """A level is summed in two stages; over a million steps, one would lose a fit's tolerance."""

    def write(self) -> Loop:
        a = self.a
        self.before, self.tally = self.room_for_pasts(), self.registers(3)
        self.settled, self.least_total = self.room(1), self.room(1)
        self.coefficients = self.room(len(self.features) * self.n_values)
        for group, first, size in self.blocks():
            for lane, piece, count in self.lanes(group, first):
                self._read(lane, piece, piece[BEGIN] + first, count)
                self.mark(lane, first, count, piece[BEGIN] + first, 1)
            for position in a.range(0, size):
                self._prepare(position)
            for position in a.range(0, size):
                for lane in self.marked_lanes(position):
                    self._attend(lane, group + lane, first + position)
                step = self._scaled_step if self.scaled else self._log_step
                step(self.values_at(position), self.row(position))
            with a.when(at_once := self.is_full(group, first) & int(self.scaled)):
                self._write_vectors(self.pasts_from(group, BEGIN, first))
            with a.when(~at_once):
                for lane, piece, count in self.lanes(group, first):
                    self._write(lane, piece, piece[BEGIN] + first, count)
            earlier = self.settled[0]
            self.settled[0] += self.tally[RECENT]
            self.tally[RECENT] -= self.settled[0] - earlier
        return self.compile()

    def _read(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride = self.given.n_steps
        length = self.a.index(len(self.features)) if self.features else stride
        singles = self.of_run(self.given.singles, piece, self.n_values, length)
        for index in self.a.range(0, len(self.features) * self.n_values):
            self.coefficients.lane(lane)[index] = singles[index]
        for position in self.a.range(0, count):
            self.read_cells(lane, position, step + position)
            for value in () if self.features else self.each(self.n_values):
                single = singles[value * stride + step + position]
                self.values_at(position).lane(lane)[value] = single

    def _write(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride = self.given.n_steps
        pasts = self.of_run(self.given.pasts, piece, self.n_pasts, stride) + step
        levels = self.of_run(self.given.levels, piece, 1, stride) + step
        for position in self.a.range(0, count):
            for past in self.each(self.n_pasts):
                pasts[past * stride + position] = self.row(position).lane(lane)[past]
            if not self.scaled:
                levels[position] = self.values_at(position).lane(lane)[self.n_values]

    def _write_vectors(self, places: list[Memory]) -> None:
        for past in self.a.range(0, self.n_pasts):
            for position in self.a.range(0, self.block_size, LANES):
                by_lane = transposed([self.row(position + i)[past] for i in range(LANES)])
                for place, vector in zip(places, by_lane):
                    place[past * self.given.n_steps + position] = vector

    def _prepare(self, position: Value) -> None:
        """A step's singles; if scaled, against their best. Done ahead, this waits for nothing."""
        place = self.values_at(position)
        singles: Any = {} if self.unrolled and self.scaled and self.features else place
        features = self.features_at(position)[1:]
        for value in self.each(self.n_values) if self.features else ():
            own = self.coefficients + value
            terms = (own[number * self.n_values] * f for number, f in enumerate(features, 1))
            singles[value] = reduce(add, terms, own[0])
        if self.scaled:
            top = self.total(singles.__getitem__, Value.at_least).at_least(LOWEST)
            place[self.n_values] = top
            for value in self.each(self.n_values):
                place[value] = (singles[value] - top).apply(exp_below_overflow)

    def _attend(self, lane: Value, number: Value, position: Value) -> None:
        a, piece, tally = self.a, self.piece(number), self.tally.lane(lane)
        settled, least_total = self.settled.lane(lane), self.least_total.lane(lane)
        step, opens = piece[BEGIN] + position, position.equals(0)
        closes, passes = step.equals(piece[END]), step.equals(self.bounds[piece[SEQUENCE] + 1])
        with a.when((closes | passes) & ~opens):
            levels = self.of_run(self.given.levels, piece, 1, self.given.n_steps)
            levels[step - 1] = settled[0] + tally[RECENT]
            least = least_total[0].at_most(tally[LEAST_REACH] / TRUSTED**0.5)
            a.memory(self.given.least_totals)[number] = least
        with a.when(opens):
            tally[LEAST_REACH] = least_total[0] = self.number(1, 1)
        with a.when((opens | passes) & ~closes):
            piece[SEQUENCE] = passes.choose(piece[SEQUENCE] + 1, piece[SEQUENCE])
            begins = step.equals(self.bounds[piece[SEQUENCE]])
            self.read_edge(self.before.lane(lane), number, begins)
            settled[0] = tally[RECENT] = self.number(0, 1)
            # In its first steps, a sequence cannot have every past, and has lost nothing yet.
            tally[GRACE] = begins.choose(self.order, 0)
        with a.when(~closes):
            self.read_matrix(lane, piece, self.kinds[step])

    def _scaled_step(self, odds: Vectors, after: Vectors) -> None:
        tally, total, least = self.tally, Variable(self.number(-0.0)), Variable(self.number(1))
        reached: Any = {} if self.unrolled else after
        for middle, value in self.next_pasts():
            reach = self.total(partial(self.way_in, self.before, middle=middle, value=value))
            reached[middle * self.n_values + value] = share = reach * odds[value]
            total.value, least.value = total.value + share, reach.at_most(least.value)
        for past in self.each(self.n_pasts):
            self.before[past] = after[past] = reached[past]
        tally[LEAST_REACH] = least.value.at_least(tally[GRACE]).at_most(tally[LEAST_REACH])
        tally[GRACE] -= 1
        tally[RECENT] += odds[self.n_values] + self.matrix[self.n_windows]
        with self.a.when((low := total.value < DRIFT).choose(1, 0).total() > 0):
            factor = low.choose(total.value, 1)
            self.least_total[0] = factor.at_most(self.least_total[0])
            tally[RECENT] += factor.apply(log)
            for past in self.each(self.n_pasts):
                self.before[past] = after[past] = self.before[past] / factor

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
            self.before[past] = after[past] = after[past] - top
        tally[RECENT] += top
        singles[self.n_values] = self.settled[0] + tally[RECENT]
