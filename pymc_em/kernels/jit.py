"""How every Numba kernel is compiled, and the `exp` and `log` that vectorise inside one."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic

from pymc_em.kernels import elementary

# No "nnan" or "ninf": impossible states are -inf. No "reassoc": it would undo `exp`'s rounding.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def kernel(function: Callable) -> Callable:
    """Compile on the first call, free of the GIL, and keep the code on disk.

    Numba keeps it beside the source, or in the user's cache folder if the package is read-only.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither can be written.
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable) -> Callable:
    """A part of a kernel. It has no entry from Python, so it compiles sooner."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@intrinsic
def vexp(_: Any, x: Any) -> tuple:
    """exp of a float64 or of `Lanes`; exactly zero below -708."""
    return x(x), lambda context, builder, signature, values: elementary.exp(builder, *values)


@intrinsic
def vlog(_: Any, x: Any) -> tuple:
    """log of a float64 or of `Lanes`."""
    return x(x), lambda context, builder, signature, values: elementary.log(builder, *values)
