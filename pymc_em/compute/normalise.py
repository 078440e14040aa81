"""Turn log-weights into probabilities."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from pymc_em.compute.kernels.softmax import TIE
from pymc_em.native import elementary
from pymc_em.native.assembly import Assembler, Variable


def normalise(table: np.ndarray, axis: int, hard: bool = False) -> np.ndarray:
    """Make `table` into shares along `axis`, in place, and return the logarithm of each total.

    With `hard`, the largest takes all and stands for the total. A total of zero gives no shares.
    """
    if hard:
        top = table.max(axis, keepdims=True)
        best = (table >= top - TIE * (100 + np.abs(top))).argmax(axis, keepdims=True)
        table[:] = 0
        np.put_along_axis(table, best, 1, axis)
        return top.squeeze(axis)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    shares, totals = np.ascontiguousarray(table, float), np.empty(before + after)
    _softmax()(id(shares), id(totals), math.prod(before), table.shape[axis], math.prod(after))
    if shares is not table:
        table[:] = shares
    return totals


@cache
def _softmax() -> Callable[..., None]:
    """For the middle axis of any table. On most processors NumPy's `exp` is five times as slow."""
    assembler = Assembler(5)
    table, totals, n_blocks, n_states, length = assembler.arguments
    for block in assembler.range(0, n_blocks):
        for first, width in assembler.exactly(length):
            lines = assembler.array(table) + (block * n_states * length + first)
            top, mass = (Variable(assembler.number(start, width)) for start in (-math.inf, 0))
            for state in assembler.range(0, n_states):
                value = lines.load(state * length, width)
                top.value = ((value > top.value) | value.differs(value)).choose(value, top.value)
            for state in assembler.range(0, n_states):
                gap = lines.load(state * length, width) - top.value
                lines[state * length] = share = gap.apply(elementary.exp_below_overflow)
                mass.value += share
            mass.value = (top.value < math.inf).choose(mass.value.at_least(1), math.nan)
            factor = 1 / mass.value
            for state in assembler.range(0, n_states):
                lines[state * length] = lines.load(state * length, width) * factor
            total = top.value + mass.value.apply(elementary.log)
            assembler.array(totals)[block * length + first] = total
    return assembler.compile()
