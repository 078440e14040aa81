"""Share each row's weight among its nodes."""

from collections.abc import Iterable

from pymc_em.kernels import elementary
from pymc_em.kernels.assembly import Operand, Value, Variable
from pymc_em.kernels.slate import Slate

ROW_WEIGHT, TOP, MASS = range(N_ROW_LINES := 3)
"""The lines of `by_row`. A row's log-likelihood is TOP + log(MASS)."""


def _nodes(table: Slate, first: int, n_nodes: int) -> Iterable[Operand]:
    return range(first, n_nodes) if n_nodes <= 8 else table.assembler.range(first, n_nodes)


def share_out(table: Slate, n_nodes: int, by_row: Slate, weights: Slate, hard: Value) -> None:
    """Fill `weights`, which may be the table's own lines. With `hard`, the first best takes all."""
    assembler = table.assembler
    for row in table.rows():
        top = Variable(table[0].load(row))
        for node in _nodes(table, 1, n_nodes):
            top.value = table[node].load(row).at_least(top.value)
        by_row[TOP][row] = top.value
        by_row[MASS][row] = assembler.number(0)
    with assembler.when(hard):
        for node in assembler.range(0, n_nodes):
            for row in table.rows():
                best = table[node].load(row) >= by_row[TOP].load(row)
                weights[node][row] = share = best.choose(1 - by_row[MASS].load(row), 0)
                by_row[MASS].add(row, share)
    with assembler.when(~hard):
        for node in assembler.range(0, n_nodes):
            for row in table.rows():
                gap = table[node].load(row) - by_row[TOP].load(row)
                weights[node][row] = share = gap.apply(elementary.exp_up_to_one)
                by_row[MASS].add(row, share)
    for row in table.spare_rows():
        for line in (ROW_WEIGHT, TOP, MASS):
            by_row[line][row] = assembler.number(0, 1)
    for row in table.rows():
        by_row[MASS][row] = mass = by_row[MASS].load(row).at_least(1)
        factor = by_row[ROW_WEIGHT].load(row) / mass
        for node in _nodes(table, 0, n_nodes):
            weights[node][row] = weights[node].load(row) * factor


def total_height(by_row: Slate) -> Value:
    """The log-likelihood of rows of weight one, with one logarithm for the whole block."""
    total, product = (Variable(by_row.assembler.number(start)) for start in (0, 1))
    for row in by_row.rows():
        total.value += by_row[TOP].load(row)
        product.value *= by_row[MASS].load(row)
    return (total.value + product.value.apply(elementary.log)).total()


def weighted_height(by_row: Slate) -> Value:
    """The weighted log-likelihood. Each row's own replaces its TOP."""
    total = Variable(by_row.assembler.number(0))
    for row in by_row.rows():
        height = by_row[TOP].load(row) + by_row[MASS].load(row).apply(elementary.log)
        by_row[TOP][row], weight = height, by_row[ROW_WEIGHT].load(row)
        total.value += weight * weight.differs(0).choose(height, 0)
    return total.value.total()
