"""Add rows up by group."""

import numpy as np

SHORT = 6
"""NumPy spends longer on starting a segment than on adding so many numbers."""


class SegmentSum:
    """Sums the last axis of an array into `n_groups` entries."""

    def __init__(self, groups: np.ndarray, n_groups: int):
        self.groups, self.n_groups = groups, n_groups
        self._order = None
        if (groups[1:] < groups[:-1]).any():
            self._order = np.argsort(groups, kind="stable").astype(np.min_scalar_type(len(groups)))
        counts = np.bincount(groups, minlength=n_groups)
        self._filled = counts > 0
        self._starts = (np.cumsum(counts) - counts)[self._filled]
        self._width = len(groups) // n_groups if n_groups and not np.ptp(counts) else 0

    def sum(self, values: np.ndarray) -> np.ndarray:
        if values.shape[-1] != len(self.groups):
            values = np.broadcast_to(values, (*values.shape[:-1], len(self.groups)))
        if self._order is not None:
            values = values.take(self._order, -1)
        if 0 < self._width <= SHORT and values.dtype == float:
            totals = values[..., :: self._width].copy()
            for offset in range(1, self._width):
                totals += values[..., offset :: self._width]
            return totals
        totals = np.add.reduceat(values, self._starts, -1)
        if len(self._starts) == self.n_groups:
            return totals
        padded = np.zeros((*values.shape[:-1], self.n_groups))
        padded[..., self._filled] = totals
        return padded


def distinct_rows(columns: list[np.ndarray], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind, and each row's kind. The arrays have their rows on the last axis."""
    kinds, count = np.zeros(n_rows, "int64"), 1
    for line in (line for column in columns for line in column.reshape(-1, n_rows)):
        if line.dtype.kind == "f" or np.ptp(line := line.astype("int64")) >= n_rows:
            line = np.unique(line, return_inverse=True)[1]
        span = int(np.ptp(line)) + 1
        if count * span >= 2**62:
            kinds, count = np.unique(kinds, return_inverse=True)[1], n_rows
        kinds, count = kinds * span + (line - line.min()), count * span
    if count > 4 * n_rows:
        distinct, kinds = np.unique(kinds, return_inverse=True)
        count = len(distinct)
    first = np.full(count, n_rows)
    np.minimum.at(first, kinds, np.arange(n_rows))
    present = first < n_rows
    return first[present], (np.cumsum(present) - 1)[kinds]


def repeated_rows(
    columns: list[np.ndarray], n_rows: int, at_most: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """`distinct_rows`, if there are at most so many. A sample spares the sort if there are not."""
    size = int(12 * n_rows**0.5)
    if size < n_rows / 4:
        sample = np.random.default_rng(0).choice(n_rows, size, replace=False)
        found = len(distinct_rows([column[..., sample] for column in columns], size)[0])
        # The most kinds show if all are equally common. Then about this many rows repeat another.
        repeats = size - at_most * (1 - (1 - size / n_rows) ** (n_rows / at_most))
        if size - found < repeats / 2:
            return None
    first, kinds = distinct_rows(columns, n_rows)
    return (first, kinds) if len(first) <= at_most else None
