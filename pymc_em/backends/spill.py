"""Keep large arrays in files, so that they take memory only while a pass reads them."""

import mmap
import os
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pymc_em.graph.freeze import compact
from pymc_em.graph.function import Function
from pymc_em.limits import LIMITS
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import TermGraph

SEGMENT_BYTES = 2**29
"""Many arrays share one temporary file, because each open file uses up a descriptor."""


class FileView(mmap.mmap):
    """A read-only map that we made, so its pages are ours to give back."""

    @classmethod
    def of(cls, file: IO[bytes]) -> "FileView":
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ)

    def release(self, array: np.ndarray) -> None:
        """Give back the pages under `array`. They are read again when next needed."""
        if hasattr(mmap, "MADV_DONTNEED"):
            origin = np.frombuffer(self, np.uint8).ctypes.data
            low, high = (bound - origin for bound in byte_bounds(array))
            low -= low % mmap.PAGESIZE
            self.madvise(mmap.MADV_DONTNEED, low, high - low)


_views: WeakValueDictionary[tuple, FileView] = WeakValueDictionary()


def view_of(path: str) -> FileView:
    """The one map that this process has of a file."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        key = path, status.st_ino, status.st_size
        return _views.get(key) or _views.setdefault(key, FileView.of(file))


def owner(array: np.ndarray) -> np.ndarray:
    """The array whose memory this one views."""
    return owner(array.base) if isinstance(array.base, np.ndarray) else array


class SpillStore:
    """Where the blocks of one data set keep their arrays, of which equal ones are kept once.

    Each process has its own temporary files, and each file vanishes with the last array in it.
    """

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._view: FileView | None = None

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def __reduce__(self) -> tuple:
        return SpillStore, ()

    def spill(self, holder: Any) -> None:
        """Move the large arrays within `holder` to disk, and give back the memory of all."""

        def spilled(array: np.ndarray) -> np.ndarray:
            if _on_heap(array):
                array = self._put(array)
            if isinstance(view := owner(array).base, FileView) and array.size:
                view.release(array)
            return array

        _swap_arrays(holder, spilled, {})

    def _put(self, array: np.ndarray) -> np.ndarray:
        values = compact(array)
        order: Any = "F" if values.flags.f_contiguous else "C"
        flat = values.ravel(order)
        key = flat.dtype, flat.size, flat[:: flat.size // 61 + 1].tobytes()
        stored = self._known.get(key)
        if stored is None or not np.array_equal(stored.view("u1"), flat.view("u1")):
            stored = self._known[key] = self._write(flat)
        return np.broadcast_to(stored.reshape(values.shape, order=order), array.shape)

    def _write(self, flat: np.ndarray) -> np.ndarray:
        with self._lock:
            file, view = self._file, self._view
            if not file or not view or file.tell() + flat.nbytes > len(view):
                if file:
                    file.close()
                file = self._file = tempfile.TemporaryFile(prefix="pymc_em")
                file.truncate(max(SEGMENT_BYTES, flat.nbytes))
                view = self._view = FileView.of(file)
            offset = file.tell()
            file.write(flat.view("u1").data)
            file.seek(-flat.nbytes % mmap.PAGESIZE, os.SEEK_CUR)
            file.flush()
            return np.ndarray(flat.shape, flat.dtype, view, offset)


def heap_bytes(holder: Any) -> int:
    """The memory in the large arrays within `holder` that no file backs."""
    roots = map(owner, filter(_on_heap, _arrays(holder)))
    return sum({id(root): root.nbytes for root in roots}.values())


def has_large_array(holder: Any) -> bool:
    """Whether `holder` has an array that is large enough for the disk, wherever it is now."""
    return any(array.nbytes >= LIMITS.least_spilled_bytes for array in _arrays(holder))


def _arrays(holder: Any) -> list[np.ndarray]:
    seen: dict[int, tuple] = {}
    _swap_arrays(holder, lambda array: array, seen)
    return [item for item, _ in seen.values() if isinstance(item, np.ndarray)]


def _on_heap(array: np.ndarray) -> bool:
    root = owner(array)
    large = root.nbytes >= LIMITS.least_spilled_bytes and array.size > 0 and array.dtype != object
    return large and not isinstance(root.base, FileView)


def _swap_arrays(item: Any, swap: Callable[[np.ndarray], np.ndarray], seen: dict) -> Any:
    """`item` with `swap` applied to every array in it; in place, but for tuples."""
    if id(item) in seen:
        return seen[id(item)][1]
    seen[id(item)] = item, item  # Holding the item keeps its id from being used again.
    if isinstance(item, np.ndarray):
        seen[id(item)] = item, swap(item)
    elif isinstance(item, tuple):
        parts = [_swap_arrays(part, swap, seen) for part in item]
        if any(new is not old for new, old in zip(parts, item)):
            seen[id(item)] = item, getattr(item, "_make", tuple)(parts)
    elif isinstance(item, list | dict):
        for key, part in list(item.items() if isinstance(item, dict) else enumerate(item)):
            item[key] = _swap_arrays(part, swap, seen)
    elif type(item).__module__.startswith(("pymc_em.", "scipy.sparse")):
        if hasattr(item, "__dict__") and not isinstance(item, TermGraph | Function | Layout):
            _swap_arrays(vars(item), swap, seen)
    return seen[id(item)][1]
