"""Quasi-Newton acceleration of EM, after Jamshidian and Jennrich (1997), with limited memory.

An EM step is the gradient times the inverse of the complete-data information. BFGS takes that
matrix as its first guess and learns only what the missing information adds. Nocedal's (1980) two
loops give the direction. They run as machine code, since each start has its own count of pairs.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from pymc_em.native.assembly import STRIP, Assembler, Memory, Value, Variable

MEMORY = 12
MOVE, GRAD_FALL, STEP_FALL, GRAD, EM_STEP = range(5)
"""The vectors that a start gives: its last move and the falls along it, then where it is now."""


class LBFGSMemory:
    """The latest moves of each start, and how its gradient and its EM step fell along them."""

    def __init__(self, n_starts: int, size: int):
        self.pairs = np.zeros((n_starts, MEMORY, 3, size))
        self.curvatures = np.zeros((n_starts, MEMORY))
        self.n_learnt = np.zeros(n_starts, "int64")
        """A new pair takes the place of the oldest."""

    def of(self, start: int) -> tuple[np.ndarray, ...]:
        """Views of all that one start remembers."""
        return self.pairs[start], self.curvatures[start], self.n_learnt[start : start + 1]

    def forget(self, starts: np.ndarray | slice | int) -> None:
        self.n_learnt[starts] = 0

    def update(self, starts: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From `vectors` (start, 5, coordinate): whether each move was concave, and the next one.

        Only a concave move is remembered.
        """
        starts, vectors = np.ascontiguousarray(starts, "int64"), np.array(vectors, float, order="C")
        before, shares = self.n_learnt[starts], np.empty(MEMORY)
        arrays = starts, vectors, shares, self.pairs, self.curvatures, self.n_learnt
        _two_loops()(len(starts), self.pairs.shape[-1], *map(id, arrays))
        return self.n_learnt[starts] > before, vectors[:, EM_STEP]


@cache
def _two_loops() -> Callable[..., None]:
    """It leaves the direction in place of the EM step."""
    assembler = Assembler(8)
    count, size, starts, *arrays, n_learnt = assembler.arguments
    vectors, shares, pairs, curvatures = map(assembler.array, arrays)
    counts = assembler.array(n_learnt, "int64")

    def dot(a: Memory, b: Memory) -> Value:
        totals = {width: Variable(assembler.number(0, width)) for width in (STRIP, 1)}
        for at, width in assembler.exactly(size):
            totals[width].value += a.load(at, width) * b.load(at, width)
        return totals[STRIP].value.total() + totals[1].value

    def add(total: Memory, factor: Value, vector: Memory) -> None:
        for at, width in assembler.exactly(size):
            total.add(at, factor.spread(width) * vector.load(at, width))

    for number in assembler.range(0, count):
        start = assembler.array(starts, "int64")[number]
        given = [vectors + (5 * number + kind) * size for kind in range(5)]

        def pair(turn: Value, start: Value = start) -> tuple[Value, list[Memory]]:
            place = start * MEMORY + turn - turn // MEMORY * MEMORY
            return place, [pairs + (3 * place + kind) * size for kind in range(3)]

        curvature = dot(given[MOVE], given[GRAD_FALL])
        is_finite = curvature + dot(given[STEP_FALL], given[STEP_FALL]) < math.inf
        with assembler.when((curvature > 1e-300) & is_finite):
            place, own = pair(counts[start])
            for at in assembler.range(0, 3 * size):
                own[MOVE][at] = given[MOVE][at]
            curvatures[place], counts[start] = curvature, counts[start] + 1
        n_kept = counts[start].at_most(MEMORY)
        for age in assembler.range(0, n_kept):
            place, own = pair(counts[start] - 1 - age)
            shares[age] = share = dot(own[MOVE], given[GRAD]) / curvatures[place]
            add(given[GRAD], -share, own[GRAD_FALL])
            add(given[EM_STEP], -share, own[STEP_FALL])
        for turn in assembler.range(0, n_kept):
            place, own = pair(counts[start] - n_kept + turn)
            seen = dot(own[GRAD_FALL], given[EM_STEP]) / curvatures[place]
            add(given[EM_STEP], shares[n_kept - 1 - turn] - seen, own[MOVE])
    return assembler.compile()
