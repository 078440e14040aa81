"""Stand a few made-up rows in for all of a term's rows.

If the log-probability is a polynomial in the columns, its values at as many *anchor* rows as it
has coefficients fix it everywhere. The table is then ``coefficients @ features``, and Q is a
weighted sum over the anchors alone, so an M-step costs the same for any number of rows.
"""

import sys
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pymc_em.model.properties.polynomial import Polynomial, monomials
from pymc_em.model.types.term import Term

type Matrix = np.ndarray | scipy.sparse.sparray

MOST_DENSE = 160
"""With up to this many features, a sparse product costs more to call than it saves."""
ROUNDING_BUDGET = 2e-7
"""The most nats that rounding in the features may cost over all rows, up to a million of them."""
ROUGHEST = 1e7
"""No coefficient may be larger, however few rows its node has."""


def largest_coefficient(n_rows: int) -> float:
    """How large the coefficients may be, on average over the rows.

    A component far tighter than the data would lose its digits in the polynomial.
    """
    return ROUNDING_BUDGET / sys.float_info.epsilon / min(max(n_rows, 1e3), 1e6)


def are_rough(coefficients: np.ndarray, n_rows: int) -> np.ndarray:
    """Whether each start, on the first axis, has a coefficient that is too large."""
    return ~(
        np.abs(coefficients).reshape(len(coefficients), -1).max(1) < largest_coefficient(n_rows)
    )


@dataclass(frozen=True)
class Features:
    """The features of a row are 1, its varying cells, and the listed products of two cells."""

    columns: tuple[np.ndarray, ...]
    varying: np.ndarray
    """The cells that differ between rows, counted through all columns."""
    scaling: np.ndarray
    """(cell, 2): the centre of each of those, and the factor that standardises it."""
    pairs: np.ndarray
    anchors: tuple[np.ndarray, ...]
    """The term's columns at the anchor rows."""
    interpolation: Matrix
    """(feature, anchor): from the values at the anchors to the coefficients."""

    def __len__(self) -> int:
        return 1 + len(self.varying) + len(self.pairs)

    def cells(self) -> np.ndarray:
        """The varying cells as (cell, row). A lone column that varies throughout is not copied."""
        lines = [_lines(column) for column in self.columns]
        cells = lines[0] if len(lines) == 1 else np.concatenate(lines)
        return np.asarray(cells if len(cells) == len(self.varying) else cells[self.varying], float)

    def of_rows(self) -> np.ndarray:
        """The features as (feature, row)."""
        cells = (self.cells() - self.scaling[:, :1]) * self.scaling[:, 1:]
        products = cells[self.pairs[:, 0]] * cells[self.pairs[:, 1]]
        return np.concatenate([np.ones((1, cells.shape[1])), cells, products])

    def coefficients(self, at_anchors: np.ndarray) -> np.ndarray:
        return _last_axis(self.interpolation, at_anchors)

    def anchor_weights(self, statistics: np.ndarray) -> np.ndarray:
        """Weights, of either sign, under which the anchors have these sums of features."""
        return _last_axis(self.interpolation.T, statistics)


def _last_axis(matrix: Matrix, values: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1, values.shape[-1])
    if isinstance(matrix, np.ndarray):
        return (flat @ matrix.T).reshape(values.shape)
    return np.ascontiguousarray((matrix @ flat.T).T).reshape(values.shape)


def _lines(column: np.ndarray) -> np.ndarray:
    return column.reshape(-1, column.shape[-1])


def find_features(term: Term, at_most: float) -> Features | None:
    """The term's features, if its graph shows that it has some and they are few enough."""
    polynomial = monomials(term.graph) if term.columns and not term.effects else None
    return None if polynomial is None else features_of(polynomial, term.columns, at_most)


def features_of(
    polynomial: Polynomial, columns: tuple[np.ndarray, ...], at_most: float
) -> Features | None:
    """The features of a polynomial in these columns, if there are at most so many."""
    ends = np.cumsum([0, *(column[..., 0].size for column in columns)])
    ids = [np.arange(a, b).reshape(c.shape[:-1]) for a, b, c in zip(ends, ends[1:], columns)]
    flags = np.concatenate([np.full(i.size, c.dtype == bool) for i, c in zip(ids, columns)])
    pairs = _pairs(polynomial, ids, at_most)
    if pairs is None:
        return None
    used = {number for monomial in polynomial for number in monomial.columns}
    extents = [
        _extent(cell if number in used else cell[:1])
        for number, column in enumerate(columns)
        for cell in _lines(column)
    ]
    centre, step = np.array(extents).T
    varying = np.flatnonzero(step)
    pairs = pairs[(pairs[:, 0] != pairs[:, 1]) | ~flags[pairs[:, 0]]]  # A flag is its own square.
    pairs = np.searchsorted(varying, pairs[step[pairs].all(1)])
    if 1 + len(varying) + len(pairs) > at_most or not np.isfinite(centre[varying]).all():
        return None
    steps, interpolation = _design(len(varying), pairs)
    points = np.repeat(centre[:, None], steps.shape[1], 1)
    points[varying] += step[varying, None] * steps
    anchors = tuple(
        points[i].astype(float if step[i].any() and column.dtype != bool else column.dtype)
        for i, column in zip(ids, columns)
    )
    scaling = np.c_[centre[varying], 1 / step[varying]]
    return Features(columns, varying, scaling, pairs, anchors, interpolation)


@np.errstate(all="ignore")
def _extent(cell: np.ndarray) -> tuple[float, float]:
    """A centre, and a step from it that is exact in floating point; zero if nothing varies."""
    if len(cell) == 1 or (cell[0] == cell[-1] and cell.min() == cell.max()):
        return float(cell[0]), 0.0
    if cell.dtype == bool:
        return 0.0, 1.0
    centre = cell.mean(dtype=float)
    offsets = (part - centre for part in np.array_split(cell, len(cell) // 2**16 + 1))
    spread = max(
        np.sqrt(sum(part @ part for part in offsets) / len(cell)), 4 * np.spacing(abs(centre))
    )
    if not 1e-150 < spread < np.inf:
        return np.nan, 1.0
    step = np.ldexp(1.0, np.frexp(spread)[1] - 1)
    return centre - np.fmod(centre, step / 4), step


def _pairs(polynomial: Polynomial, ids: list[np.ndarray], at_most: float) -> np.ndarray | None:
    pairs = [np.empty((0, 2), int)]
    for monomial in polynomial:
        if len(monomial.columns) == 2:
            a, b = (ids[column] for column in monomial.columns)
            if not monomial.aligned:
                if a.size * b.size > 2 * at_most:
                    return None
                a, b = a.reshape(-1, 1), b.reshape(1, -1)
            pairs.append(np.stack(np.broadcast_arrays(a, b), -1).reshape(-1, 2))
    return np.unique(np.sort(np.concatenate(pairs), 1), axis=0)


def _design(n_cells: int, pairs: np.ndarray) -> tuple[np.ndarray, Matrix]:
    """Anchors at 0, at a step along each cell, and at a step back or across for each pair."""
    n_features = 1 + n_cells + len(pairs)
    steps = np.eye(n_cells, n_features, 1)
    squared = {a: 1 + n_cells + f for f, (a, b) in enumerate(pairs.tolist()) if a == b}
    entries: list[tuple[int, int, float]] = [(0, 0, 1)]
    for cell in range(n_cells):
        up, back = 1 + cell, squared.get(cell)
        entries += [(up, up, 0.5), (up, back, -0.5)] if back else [(up, up, 1), (up, 0, -1)]
    for f, (a, b) in enumerate(pairs.tolist(), 1 + n_cells):
        steps[[a, b], f] = -1 if a == b else 1
        if a == b:
            entries += [(f, f, 0.5), (f, 1 + a, 0.5), (f, 0, -1)]
        else:
            entries += [(f, f, 1), (f, 1 + a, -1), (f, 1 + b, -1), (f, 0, 1)]
    rows, columns, values = zip(*entries)
    matrix = scipy.sparse.csr_array((values, (rows, columns)), dtype=float)
    return steps, matrix.toarray() if n_features <= MOST_DENSE else matrix
