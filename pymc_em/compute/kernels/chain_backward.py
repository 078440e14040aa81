"""The backward loop of a trellis: each past hands its weight to those that led to it.

It needs the filtered pasts and the moves alone, and its weights are probabilities in any algebra.
"""

from functools import cache, partial
from itertools import product
from typing import Any

from pymc_em.compute.kernels.chain_code import (
    BEGIN,
    COUNTS,
    END,
    KIND,
    SEQUENCE,
    ChainCode,
    Design,
    Loop,
    Vectors,
    transposed,
)
from pymc_em.compute.kernels.linear import TILE
from pymc_em.native.assembly import LANES, Memory, Operand, Value, Variable


@cache
def backward_loop(design: Design) -> Loop:
    """Takes `ends` and `handed`, turns `pasts` into the values' weights, and adds to `counts`."""
    return _Backward(design).write()


class _Backward(ChainCode):
    """Positions count back from a piece's end, and each holds the pasts of the step before."""

    def write(self) -> Loop:
        a, self.keeps = self.a, self.given.counts.differs(0)
        self.later, self.earlier = self.room_for_pasts(), self.room(self.n_pasts)
        self.used, self.ratios = (
            self.room(self.n_windows),
            self.room(self.block_size * self.n_pasts),
        )
        for group, first, size in self.blocks():
            with a.when(at_once := self.is_full(group, first)):
                self._read_vectors(self.pasts_from(group, END, -1 - LANES - first))
            for lane, piece, count in self.lanes(group, first):
                with a.when(~at_once):
                    self._read(lane, piece, piece[END] - 1 - first, count)
                self.mark(lane, first, count, piece[END] - 1 - first, -1)
            self.counted = Variable(a.index(0))
            for position in a.range(0, size):
                for lane in self.marked_lanes(position, self._catch_up):
                    self._attend(lane, group + lane, first + position, self.row(position))
                self._step(position)
            self._catch_up(size)
            with a.when(self.keeps):
                if self.features:
                    self._sum_features(group, first, size)
                else:
                    for lane, piece, count in self.lanes(group, first):
                        self._write(lane, piece, piece[END] - 1 - first, count)
        return self.compile()

    def _read(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride = self.given.n_steps
        pasts = self.of_run(self.given.pasts, piece, self.n_pasts, stride) + (step - 1)
        inside = count.at_most(step - piece[BEGIN])  # What lies before the piece is in `edges`.
        for position in self.a.range(0, inside):
            row = self.row(position).lane(lane)
            for past in self.each(self.n_pasts):
                row[past] = pasts[past * stride - position]
        with self.a.when((inside < count) & (inside >= 0)):
            self.row(inside).lane(lane)[-1] = self.number(1, 1)

    def _read_vectors(self, places: list[Memory]) -> None:
        for past in self.a.range(0, self.n_pasts):
            for position in self.a.range(0, self.block_size, LANES):
                by_lane = [p.load(past * self.given.n_steps - position, LANES) for p in places]
                for back, vector in enumerate(transposed(by_lane)[::-1]):
                    self.row(position + back)[past] = vector

    def _write(self, lane: Value, piece: Memory, step: Value, count: Value) -> None:
        stride = self.given.n_steps
        pasts = self.of_run(self.given.pasts, piece, self.n_pasts, stride) + step
        for position in self.a.range(0, count):
            for value in self.each(self.n_values):
                pasts[value * stride - position] = self.values_at(position).lane(lane)[value]

    def _sum_features(self, group: Value, first: Value, size: Value) -> None:
        a, n_features = self.a, len(self.features)
        for lane, piece, count in self.lanes(group, first):
            for position in a.range(0, count):
                self.read_cells(lane, position, piece[END] - 1 - first - position)
            for position in a.range(count.at_least(0), size):
                for value in self.each(self.n_values):
                    self.values_at(position).lane(lane)[value] = self.number(0, 1)
        for value, n_values in a.tiles(self.n_values, max(TILE // n_features, 1)):
            places = list(product(range(n_features), range(n_values)))
            totals = [Variable(self.number(0)) for _ in places]
            for position in a.range(0, size):
                features, weights = self.features_at(position), self.values_at(position) + value
                for (feature, own), total in zip(places, totals):
                    total.value += features[feature] * weights[own]
            for (feature, own), total in zip(places, totals):
                for offset, number in enumerate(total.value.lanes()):
                    line = (group + offset) * n_features + feature
                    a.memory(self.given.sums).add(line * self.n_values + value + own, number)

    def _attend(self, lane: Value, number: Value, position: Value, before: Vectors) -> None:
        a, given, piece = self.a, self.given, self.piece(number)
        step, opens, later = piece[END] - 1 - position, position.equals(0), self.later.lane(lane)
        handed = a.memory(given.handed) + number * self.n_pasts
        kind, closes = self.kinds[step.at_least(0)], step < piece[BEGIN]
        with a.when(opens | closes | kind.differs(piece[KIND])):
            self._count_used(lane, piece, self.keeps & ~opens)
            self.read_matrix(lane, piece, kind)
        for past in a.range(0, (opens | closes).choose(a.index(self.n_pasts), 0)):
            later[past] = handed[past] = opens.choose(handed[past], later[past])
        with a.when(~closes):
            passes = step < self.bounds[piece[SEQUENCE]]
            piece[SEQUENCE] = sequence = passes.choose(piece[SEQUENCE] - 1, piece[SEQUENCE])
            with a.when(step.equals(self.bounds[sequence + 1] - 1)):
                ends = self.of_run(given.ends, piece, self.n_pasts, given.n_sequences) + sequence
                for past in a.range(0, self.n_pasts):
                    later[past] = ends[past * given.n_sequences]
            with a.when((begins := step.equals(self.bounds[sequence])) | step.equals(piece[BEGIN])):
                self.read_edge(before.lane(lane), number, begins)

    def _count_used(self, lane: Value, piece: Memory, keeps: Value) -> None:
        """Add what was used of the matrix to the counts of its kind."""
        stride, used, matrix = self.given.n_kinds, self.used.lane(lane), self.matrix.lane(lane)
        counts = self.a.memory(self.given.counts) + piece[COUNTS] * self.n_windows * stride
        for window in self.a.range(0, self.n_windows):
            with self.a.when(keeps):
                count = used[window] * matrix[window] if self.scaled else used[window]
                counts.add(window * stride + piece[KIND], count)
            used[window] = self.number(0, 1)

    def _step(self, position: Value) -> None:
        """Note the weights of this step's values, and move those of the pasts one step back."""
        weights = self.values_at(position)
        for value in self.each(self.n_values):
            weights[value] = self.later[value]
            for middle in self.each(self.n_middles - 1) if self.order > 1 else ():
                weights[value] += self.later[(middle + 1) * self.n_values + value]
        (self._hand_scaled if self.scaled else self._hand_shares)(position)

    def _hand_scaled(self, position: Value) -> None:
        n_values, kept = self.n_values, self.ratios + position * self.n_pasts
        before: Any = self.row(position)
        ratios: Any = kept
        if self.unrolled:
            before, ratios = [before[past] for past in range(self.n_pasts)], {}
        for middle, value in self.next_pasts():
            reach = self.total(partial(self.way_in, before, middle=middle, value=value))
            past = middle * n_values + value
            kept[past] = ratios[past] = self.later[past] / reach.at_least(1e-300)

        def way_out(past: Operand, middle: Operand, value: Operand) -> Value:
            return self.matrix[past * n_values + value] * ratios[middle * n_values + value]

        for middle, oldest in self.next_pasts():
            past = oldest * self.n_middles + middle
            self.later[past] = before[past] * self.total(partial(way_out, past, middle))

    def _catch_up(self, position: Value) -> None:
        """Add the scaled steps before `position` to `used`, but for the matrix's own factor."""
        a, n_values = self.a, self.n_values
        for middle in self.each(self.n_middles) if self.scaled else ():
            for oldest, height in a.tiles(n_values, 2):
                for value, width in a.tiles(n_values, 4):
                    pasts = [(oldest + i) * self.n_middles + middle for i in range(height)]
                    places = list(product(range(height), range(width)))
                    used = [self.used + (pasts[i] * n_values + value + j) for i, j in places]
                    totals = [Variable(place[0]) for place in used]
                    for at in a.range(self.counted.value, position):
                        ratios = self.ratios + (at * self.n_pasts + middle * n_values + value)
                        for (i, j), total in zip(places, totals):
                            total.value += self.row(at)[pasts[i]] * ratios[j]
                    for place, total in zip(used, totals):
                        place[0] = total.value
        self.counted.value = position

    def _hand_shares(self, position: Value) -> None:
        a, n_values, before = self.a, self.n_values, self.row(position)
        for past in self.each(self.n_pasts):
            self.earlier[past] = self.number(0)
        for middle in a.range(0, self.n_middles):
            for value in a.range(0, n_values):
                total = self.share_out(before, middle, value)[0].at_least(1)
                ratio = self.later[middle * n_values + value] / total
                for oldest in self.each(n_values):
                    past, handed = oldest * self.n_middles + middle, self.shares[oldest] * ratio
                    self.used[past * n_values + value] += handed
                    self.earlier[past] += handed
        for past in self.each(self.n_pasts):
            self.later[past] = self.earlier[past]
