"""Stand a few points in for the rows of a term that is quadratic in many cells.

Its weighted sum depends on the rows only through their mean and covariance, which d + 1 points can
match. Features would take d * d / 2 anchors.
"""

import math
from contextlib import suppress
from functools import cache

import numpy as np
import scipy.linalg

from pymc_em.compute.terms.rows import OwnRows, Rows, WeightedRows
from pymc_em.model.properties.polynomial import monomials
from pymc_em.model.types.term import Term

LEAST_CELLS = 16
ROWS_PER_FEATURE = 20
"""With more rows, the pass outweighs the M-step, and compiled features make the quicker pass."""
NEGLIGIBLE = 1e-30


@cache
def simplex(n_dimensions: int) -> np.ndarray:
    """(point, dimension): the fewest points that have zero mean and unit covariance."""
    return np.sqrt(n_dimensions + 1) * scipy.linalg.helmert(n_dimensions + 1).T


def suits_sigma_points(term: Term) -> bool:
    """Whether they are far fewer than both the term's rows and its features."""
    sizes = [math.prod(column.shape[:-1]) for column in term.columns]
    if term.effects or sum(sizes) < LEAST_CELLS or any(c.dtype == bool for c in term.columns):
        return False
    polynomial = monomials(term.graph) or frozenset()
    if len({number for monomial in polynomial for number in monomial.columns}) < len(sizes):
        return False
    mixed = [m.columns for m in polynomial if len(m.columns) == 2 and not m.aligned]
    n_features = sum(sizes[a] * sizes[b] / (1 + (a == b)) for a, b in mixed)
    n_points = term.graph.logp.type.shape[0] * (sum(sizes) + 1)
    few = (
        2 * n_points <= min(n_features, term.n_rows) and term.n_rows < ROWS_PER_FEATURE * n_features
    )
    return few and all(np.isfinite(column).all() for column in term.columns)


def at_sigma_points(rows: Rows, weights: np.ndarray) -> OwnRows:
    """The same as ``rows.weighted(weights)``, for weights (start, node, row)."""
    lines = [array.reshape(-1, array.shape[-1]) for array in rows.arrays]
    cells, weights = np.concatenate(lines, dtype=float), rows.weighted(weights).weights
    weights = np.broadcast_to(weights, (*weights.shape[:2], cells.shape[1]))
    points = np.array([np.concatenate([_points(cells, w) for w in own]) for own in weights]).mT
    parts = np.split(points, np.cumsum([len(line) for line in lines])[:-1], 1)
    arrays = tuple(
        np.ascontiguousarray(part).reshape(len(part), *array.shape[:-1], -1)
        for part, array in zip(parts, rows.arrays)
    )
    count = len(cells) + 1
    masses = (weights.sum(-1, keepdims=True) / count * np.eye(weights.shape[1])).repeat(count, -1)
    return OwnRows(WeightedRows(rows.on(arrays), masses))


def _points(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(point, cell), with the weighted mean and covariance of `cells` (cell, row)."""
    origin, shares = cells[:, weights.argmax()], weights / weights.sum()
    offsets = cells - origin[:, None]  # Tied values then have no spread at all.
    if (used := weights > NEGLIGIBLE * weights.max()).mean() < 0.7:
        offsets, shares = offsets.compress(used, 1), shares[used]
    offsets -= (mean := offsets @ shares)[:, None]
    offsets *= np.sqrt(shares)
    return origin + mean + simplex(len(mean)) @ _root(offsets.T)


def _root(offsets: np.ndarray) -> np.ndarray:
    """R with R'R = offsets' offsets. Squaring is quicker, unless it costs too many digits."""
    with suppress(np.linalg.LinAlgError):
        covariance = offsets.T @ offsets
        constant = np.diag(1.0 * (covariance.diagonal() == 0))  # As an intercept's column is.
        root = np.linalg.cholesky(covariance + constant, upper=True)
        if (root.diagonal() ** 2 > 1e-6 * covariance.diagonal()).all():
            return root - constant
    root = np.linalg.qr(offsets, mode="r")
    return np.pad(root, ((0, offsets.shape[1] - len(root)), (0, 0)))
