"""The two ways Waylore compiles a function. Both cache on disk and release the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile a function that may allocate arrays."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def lean_kernel(function: F) -> F:
    """Compile a function that allocates nothing, without reference counting.

    Numba otherwise counts every array of a named tuple at every call, with atomic operations that
    cost more than a small function's work and make threads wait for each other.
    """
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function))
