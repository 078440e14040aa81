"""Share each row's weight among its nodes."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from pymc_em.compute.kernels.scratch import ScratchBuffer
from pymc_em.native import elementary
from pymc_em.native.assembly import Memory, Value, Variable

TIE = 1e-13
"""Log-weights this close, for their size, differ by rounding alone. The first of them wins."""
LEAST_MASS = 1e-200
ROW_WEIGHT, TOP, MASS = range(N_ROW_LINES := 3)
"""The lines of `by_row`. A row's log-likelihood is TOP + log(MASS)."""


def share_out(
    table: ScratchBuffer,
    n_nodes: int,
    by_row: ScratchBuffer,
    weights: ScratchBuffer,
    hard: Value,
    meanwhile: Callable[[Value], None] = lambda row: None,
) -> None:
    """Fill `weights`, which may be the table's own lines. With `hard`, the first best takes all.

    `meanwhile` is written once for each strip, beside its exponentials.
    """
    assembler = table.assembler
    for row in table.rows():
        top = Variable(table[0].load(row))
        for node in assembler.each(1, n_nodes):
            top.value = table[node].load(row).at_least(top.value)
        by_row[TOP][row] = top.value
    with assembler.when(hard):
        for row in table.rows():
            _fill_shares(table, n_nodes, by_row, weights, row, _all_or_nothing)
    with assembler.when(~hard):
        for row in table.rows():
            meanwhile(row)
            _fill_shares(table, n_nodes, by_row, weights, row, _in_proportion)
    for row in table.spare_rows():
        by_row[ROW_WEIGHT][row] = by_row[TOP][row] = assembler.number(0, 1)
        by_row[MASS][row] = assembler.number(1, 1)
    for row in table.rows():
        factor = by_row[ROW_WEIGHT].load(row) / by_row[MASS].load(row)
        for node in assembler.each(0, n_nodes):
            weights[node][row] = weights[node].load(row) * factor


def share_by_code(
    codes: Memory, per_row: int, factors: Memory, sums: Memory, by_row: ScratchBuffer, n_nodes: int
) -> None:
    """Multiply each row's factors, and add its shares to their sums, with no table and no `exp`.

    The first factors are those of every row. A row that comes near to underflow gets a mass of NaN.
    """
    assembler, common = by_row.assembler, factors.load(0, n_nodes)
    for row in by_row.rows():
        by_row[TOP][row], by_row[MASS][row] = assembler.number(0), assembler.number(1)
    totals, factors, own = Variable(assembler.number(0, n_nodes)), factors + n_nodes, sums + n_nodes
    for row in by_row.rows(1):
        product, of_row = Variable(common), codes + row * per_row
        for position in assembler.each(0, per_row):
            product.value *= factors.load(of_row[position], n_nodes)
        mass = reduce(add, product.value.lanes())
        by_row[MASS][row] = mass = (mass > LEAST_MASS).choose(mass, math.nan)
        shares = product.value * (by_row[ROW_WEIGHT][row] / mass).spread(n_nodes)
        totals.value += shares
        for position in assembler.each(0, per_row):
            own.add(of_row[position], shares)
    sums.add(0, totals.value)


def _all_or_nothing(height: Value, top: Value, taken: Value) -> Value:
    return (height >= top).choose(1 - taken, 0)


def _in_proportion(height: Value, top: Value, taken: Value) -> Value:
    return (height - top).apply(elementary.exp_below_overflow)


def _fill_shares(
    table: ScratchBuffer,
    n_nodes: int,
    by_row: ScratchBuffer,
    weights: ScratchBuffer,
    row: Value,
    rule: Callable[..., Value],
) -> None:
    top, mass = by_row[TOP].load(row), Variable(table.assembler.number(0))
    for node in table.assembler.each(0, n_nodes, 3):
        weights[node][row] = share = rule(table[node].load(row), top, mass.value)
        mass.value += share
    by_row[MASS][row] = mass.value.at_least(1)


def total_height(by_row: ScratchBuffer) -> Value:
    """The log-likelihood of rows of weight one, with one logarithm for the whole block."""
    total, product = (Variable(by_row.assembler.number(start)) for start in (0, 1))
    for row in by_row.rows():
        total.value += by_row[TOP].load(row)
        product.value *= by_row[MASS].load(row)
    return (total.value + product.value.apply(elementary.log)).total()


def weighted_height(by_row: ScratchBuffer) -> Value:
    """The weighted log-likelihood. Each row's own replaces its TOP."""
    total = Variable(by_row.assembler.number(0))
    for row in by_row.rows():
        height = by_row[TOP].load(row) + by_row[MASS].load(row).apply(elementary.log)
        by_row[TOP][row], weight = height, by_row[ROW_WEIGHT].load(row)
        total.value += weight * weight.differs(0).choose(height, 0)
    return total.value.total()
