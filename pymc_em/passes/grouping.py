"""Add rows up by group."""

import numpy as np


class Grouping:
    """Sums the last axis of an array into `n_groups` entries."""

    def __init__(self, groups: np.ndarray, n_groups: int):
        self.groups, self.n_groups = groups, n_groups
        self._order = None if (np.diff(groups) >= 0).all() else np.argsort(groups, kind="stable")
        counts = np.bincount(groups, minlength=n_groups)
        self._filled = np.flatnonzero(counts)
        self._starts = (np.cumsum(counts) - counts)[self._filled]

    def sum(self, values: np.ndarray) -> np.ndarray:
        values = np.broadcast_to(values, (*values.shape[:-1], len(self.groups)))
        if self._order is not None:
            values = values.take(self._order, -1)
        totals = np.add.reduceat(values, self._starts, -1)
        if len(self._filled) == self.n_groups:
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
    _, first, kinds = np.unique(kinds, return_index=True, return_inverse=True)
    return first, kinds
