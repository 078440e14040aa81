# mypy: disable-error-code="no-untyped-def"
"""The E-step for a label per row: cells, table, softmax and statistics, one block at a time.

Feature f of a row is ``cells[pairs[f, 0]] * cells[pairs[f, 1]]``, and cell 0 is one. Neither the
features nor a block's table ever leave the processor's cache.
"""

import numba
import numpy as np

from pymc_em.kernels.jit import helper, kernel, vexp, vlog
from pymc_em.kernels.lanes import WIDTH, larger, load, pointer, splat, store, total

BLOCK = 256
TILE = 4
"""This many nodes share each product of two cells."""


def workspace(n_cells: int, n_nodes: int) -> tuple[np.ndarray, ...]:
    """Room for a block's cells, its table, and its rows' weights and log-likelihoods."""
    ends = np.cumsum([1 + n_cells, n_nodes, 2])
    # A row's spare length keeps the rows from competing for the same cache lines.
    memory = np.zeros(ends[-1] * (BLOCK + 8) + 8)
    aligned = memory[-memory.ctypes.data % 64 // 8 :][: len(memory) - 8].reshape(ends[-1], -1)
    aligned[0] = 1
    return aligned[: ends[0]], aligned[ends[0] : ends[1]], aligned[ends[1] :]


@helper
def read_cells(lines, centres, scales, first, count, cells):
    """Each of `lines` is the address of a cell's values, and whether they are flags."""
    for cell in range(len(lines)):
        centre, factor = centres[cell], 1 / scales[cell]
        if lines[cell, 1]:
            flags = numba.carray(pointer(lines[cell, 0] + first), count, np.uint8)
            for i in range(count):
                cells[cell + 1, i] = flags[i]
        else:
            values = numba.carray(pointer(lines[cell, 0] + 8 * first), count, np.float64)
            for i in range(count):
                cells[cell + 1, i] = (values[i] - centre) * factor


@helper
def fill_table(coefficients, pairs, cells, table):
    """``table = coefficients.T @ features``, for a multiple of `TILE` nodes."""
    for k in range(0, len(table), TILE):
        for i in range(0, BLOCK, WIDTH):
            a, b = splat(coefficients[0, k]), splat(coefficients[0, k + 1])
            c, d = splat(coefficients[0, k + 2]), splat(coefficients[0, k + 3])
            for f in range(1, len(pairs)):
                feature = load(cells, pairs[f, 0], i) * load(cells, pairs[f, 1], i)
                a += splat(coefficients[f, k]) * feature
                b += splat(coefficients[f, k + 1]) * feature
                c += splat(coefficients[f, k + 2]) * feature
                d += splat(coefficients[f, k + 3]) * feature
            store(table, k, i, a)
            store(table, k + 1, i, b)
            store(table, k + 2, i, c)
            store(table, k + 3, i, d)


@helper
def add_statistics(table, pairs, cells, statistics):
    """``statistics += features @ table.T``, for a multiple of `TILE` nodes."""
    for k in range(0, len(table), TILE):
        for f in range(len(pairs)):
            left, right = pairs[f, 0], pairs[f, 1]
            a = b = c = d = splat(0.0)
            for i in range(0, BLOCK, WIDTH):
                feature = load(cells, left, i) * load(cells, right, i)
                a += load(table, k, i) * feature
                b += load(table, k + 1, i) * feature
                c += load(table, k + 2, i) * feature
                d += load(table, k + 3, i) * feature
            statistics[f, k] += total(a)
            statistics[f, k + 1] += total(b)
            statistics[f, k + 2] += total(c)
            statistics[f, k + 3] += total(d)


@helper
def _softmax(table, n_nodes, by_row):
    """Share each row's weight, ``by_row[0]``, among its nodes; its height goes to ``by_row[1]``."""
    height = splat(0.0)
    for i in range(0, BLOCK, WIDTH):
        top = load(table, 0, i)
        for k in range(1, n_nodes):
            top = larger(load(table, k, i), top)
        shift, mass = larger(top, splat(-1e300)), splat(0.0)
        for k in range(n_nodes):
            share = vexp(load(table, k, i) - shift)
            store(table, k, i, share)
            mass += share
        mass = larger(splat(1.0), mass)
        weight, row_height = load(by_row, 0, i), top + vlog(mass)
        store(by_row, 1, i, row_height)
        height += weight * row_height
        factor = weight / mass
        for k in range(n_nodes):
            store(table, k, i, load(table, k, i) * factor)
    return total(height)


@kernel
def feature_pass(
    lines, centres, scales, pairs, first, n_rows, weights, coefficients, n_nodes,
    statistics, extra, heights, cells, table, by_row,
):  # fmt: skip
    """The log-likelihood of `n_rows` rows from `first` on. Adds to `statistics` (feature, node).

    Each of these may be empty: the rows' `weights`; `extra` (node, row), which is added to the
    table and overwritten with the nodes' weights; and `heights`, for each row's log-likelihood.
    """
    log_likelihood = 0.0
    for start in range(0, n_rows, BLOCK):
        count = min(BLOCK, n_rows - start)
        read_cells(lines, centres, scales, first + start, count, cells)
        fill_table(coefficients, pairs, cells, table)
        for k in range(len(extra)):
            given = extra[k, start : start + count]
            for i in range(count):
                table[k, i] += given[i]
        if len(weights):
            given = weights[start : start + count]
            for i in range(count):
                by_row[0, i] = given[i]
        elif start == 0:
            for i in range(count):
                by_row[0, i] = 1.0
        for i in range(count, BLOCK):
            by_row[0, i] = table[0, i] = 0.0
        log_likelihood += _softmax(table, n_nodes, by_row)
        add_statistics(table, pairs, cells, statistics)
        for k in range(len(extra)):
            given = extra[k, start : start + count]
            for i in range(count):
                given[i] = table[k, i]
        if len(heights):
            for i in range(count):
                heights[start + i] = by_row[1, i]
    return log_likelihood
