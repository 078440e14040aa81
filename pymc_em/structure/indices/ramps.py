"""Long index arrays that are worked out when they are read, and ways to read any in parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

PART = 2**16


@dataclass(frozen=True, eq=False)
class Ramps(NDArrayOperatorsMixin):
    """Whole numbers in runs: ``offsets[run] + step * position``, between that run's `edges`.

    A slice of it is another. Any other use is that of the array, which is built for the moment.
    """

    edges: np.ndarray
    offsets: np.ndarray
    step: int

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step is None:
            first, stop, _ = index.indices(len(self))
            if first < stop:
                low, high = np.searchsorted(self.edges, [first, stop - 1], "right")
                edges = np.r_[first, self.edges[low:high], stop] - first
                return Ramps(edges, self.offsets[low - 1 : high] + self.step * first, self.step)
        elif not isinstance(index, tuple) and (places := np.asarray(index)).dtype.kind == "i":
            places = np.where(places < 0, places + len(self), places)
            runs = np.searchsorted(self.edges, places, "right") - 1
            return self.offsets[runs] + self.step * places
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rises = np.full(len(self) + 1, self.step)
        rises[0] = 0
        np.add.at(rises, self.edges[:-1], np.diff(self.offsets, prepend=0))
        return np.asarray(np.cumsum(rises, out=rises)[:-1], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(given) if isinstance(given, Ramps) else given for given in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def max(self, *_: Any, **__: Any) -> int:
        filled = np.diff(self.edges) > 0
        return int((self.offsets + self.step * (self.edges[1:] - 1))[filled].max())


def ramps(edges: np.ndarray, offsets: np.ndarray, step: int) -> np.ndarray:
    """`Ramps`, under the type that they stand in for."""
    return Ramps(edges, offsets, step)  # type: ignore[return-value]


def counting(count: int) -> np.ndarray:
    """``np.arange(count)`` as `Ramps`."""
    return ramps(np.array([0, count]), np.zeros(1, int), 1)


def are_same(a: Any, b: Any) -> bool:
    """Whether both are `Ramps`, with the same runs."""
    both = isinstance(a, Ramps) and isinstance(b, Ramps) and a.step == b.step
    return both and np.array_equal(a.edges, b.edges) and np.array_equal(a.offsets, b.offsets)


def parts_of(count: int, size: int = PART) -> Iterator[slice]:
    """Slices that cover so many entries, short enough for temporary arrays not to matter."""
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def count_by(owners: np.ndarray, n_owners: int) -> np.ndarray:
    """How often each owner is named. `np.bincount` would copy an array that is read-only."""
    counts = np.zeros(n_owners, int)
    for part in parts_of(len(owners)):
        np.add.at(counts, np.asarray(owners[part]), 1)
    return counts
