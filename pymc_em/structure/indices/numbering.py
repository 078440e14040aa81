"""The numbers 0 to n - 1, held once.

In a plain mixture the rows, the sites and the units are all numbered so, and a copy for each would
take several times the memory of the data.
"""

from weakref import WeakValueDictionary

import numpy as np

_held: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def numbering(count: int) -> np.ndarray:
    """``np.arange(count)``, shared and read-only."""
    if (numbers := _held.get(count)) is None:
        numbers = _held[count] = np.arange(count)
        numbers.flags.writeable = False
    return numbers


def is_numbering(numbers: np.ndarray) -> bool:
    """Whether this is a whole `numbering`, or a view of it. No entry is read."""
    held = _held.get(len(numbers))
    whole = isinstance(numbers, np.ndarray) and numbers.strides == (numbers.itemsize,)
    return whole and held is not None and (numbers is held or numbers.base is held)


def shared(numbers: np.ndarray) -> np.ndarray:
    """The `numbering` that these numbers equal, or else themselves."""
    ends = len(numbers) and numbers[0] == 0 and numbers[-1] == len(numbers) - 1
    return numbering(len(numbers)) if ends and (numbers[1:] > numbers[:-1]).all() else numbers
