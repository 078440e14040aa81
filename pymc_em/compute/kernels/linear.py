"""Tables that are linear in their coefficients: products with features, and lookups by code.

Coefficients and their sums are laid out as (feature or code, node), and a code is stored as the
place of its first coefficient. Each loop keeps a tile of its results in registers.
"""

from functools import reduce
from itertools import product
from operator import mul

from pymc_em.compute.kernels.scratch import ScratchBuffer
from pymc_em.native.assembly import LANES, STRIP, Memory, Variable, pack

TILE = 12
"""This many registers hold running sums, which leaves four for what is being added."""


def fill_from_features(
    features: ScratchBuffer,
    n_features: int,
    coefficients: Memory,
    table: ScratchBuffer,
    n_nodes: int,
) -> None:
    """``table = coefficients.T @ features``, where the first feature is one."""
    assembler = table.assembler
    for first, size in assembler.tiles(n_nodes, TILE * LANES // STRIP):
        own, lines = coefficients + first, table + first
        for row in table.rows():
            totals = [Variable(own[node].spread(STRIP)) for node in range(size)]
            for feature in assembler.each(1, n_features, 3):
                values, weights = features[feature].load(row), own + feature * n_nodes
                for node, total in enumerate(totals):
                    total.value += weights[node].spread(STRIP) * values
            for node, total in enumerate(totals):
                lines[node][row] = total.value


def sum_features(
    features: ScratchBuffer,
    n_features: int,
    sums: Memory,
    weights: ScratchBuffer,
    n_nodes: int,
    factors: Memory | None = None,
) -> None:
    """``sums += features @ weights.T``. Given their `factors`, products need not be stored."""
    assembler = weights.assembler
    for first_feature, height in assembler.tiles(n_features, 3):
        for first_node, width in assembler.tiles(n_nodes, TILE // 3):
            places = list(product(range(width), range(height)))
            totals = [Variable(assembler.number(0, LANES)) for _ in places]
            numbers = [first_feature + feature for feature in range(height)]
            sources = [(factors[2 * n], factors[2 * n + 1]) if factors else (n,) for n in numbers]
            lines = [[features[line] for line in source] for source in sources]
            tile_weights = weights + first_node
            for row in weights.rows(LANES):
                values = [reduce(mul, (line.load(row, LANES) for line in own)) for own in lines]
                shares = [tile_weights[node].load(row, LANES) for node in range(width)]
                for (node, feature), total in zip(places, totals):
                    total.value += shares[node] * values[feature]
            corner = sums + first_feature * n_nodes + first_node
            for (node, feature), total in zip(places, totals):
                corner.add(feature * n_nodes + node, total.value.total())


def fill_from_codes(
    codes: Memory, per_row: int, coefficients: Memory, table: ScratchBuffer, n_nodes: int
) -> None:
    """Add to each row of the table the coefficients of its codes, which lie as (row, code)."""
    assembler = table.assembler
    for first, size in assembler.tiles(n_nodes, STRIP):
        own, lines = coefficients + first, table + first
        for row in table.rows(1):
            total, of_row = Variable(assembler.number(0, size)), codes + row * per_row
            for position in assembler.each(0, per_row):
                total.value += own.load(of_row[position], size)
            for node, value in enumerate(total.value.lanes()):
                lines[node].add(row, value)


def sum_by_code(
    codes: Memory, per_row: int, sums: Memory, weights: ScratchBuffer, n_nodes: int
) -> None:
    """Add each row's weights to the sums of its codes."""
    assembler = weights.assembler
    for first, size in assembler.tiles(n_nodes, STRIP):
        own, lines = sums + first, weights + first
        for row in weights.rows(1):
            shares, of_row = pack([lines[node][row] for node in range(size)]), codes + row * per_row
            for position in assembler.each(0, per_row):
                own.add(of_row[position], shares)
