"""When compiling pays."""

LEAST_TABLE = 100_000
"""A search makes a thousand passes or more, so on a table of this many entries NumPy would lose
about as many seconds as Numba takes to compile."""
LEAST_ROWS = 1000
"""The same for code that we emit, whose cost to compile grows with the work in a row."""


def repays_compiling(n_entries: float) -> bool:
    """Whether passes over a table of this size, rows times states, should go to Numba.

    Size alone decides, never a clock or the state of a cache, so one seed gives one result.
    """
    return n_entries >= LEAST_TABLE


def repays_emitting(n_rows: int, share_of_passes: float = 1) -> bool:
    """Whether to emit machine code for these rows, if it serves this share of a search's passes."""
    return n_rows * share_of_passes >= LEAST_ROWS
