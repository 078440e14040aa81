"""When compiling pays."""

LEAST_TABLE = 100_000
"""A search makes a thousand passes or more, so on a table of this many entries NumPy would lose
about as many seconds as Numba takes to compile."""


def repays_compiling(n_entries: float) -> bool:
    """Whether passes over a table of this size, rows times states, should be compiled.

    Size alone decides, never a clock or the state of a cache, so one seed gives one result.
    """
    return n_entries >= LEAST_TABLE
