"""Software prefetching for kernels.

Matching reads the map at scattered places and mostly waits for memory. Asking for a record as soon
as its index is known lets several of those waits overlap.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic

from waylore._core.arrays import Array
from waylore._core.jit import lean_kernel

_READ, _KEEP_IN_ALL_CACHES, _DATA = 0, 3, 1


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, option = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, option, option, option])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        options = [option(value) for value in (_READ, _KEEP_IN_ALL_CACHES, _DATA)]
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *options])

    return types.none(types.intp), generate


@lean_kernel
def prefetch(values: Array, index: int) -> None:
    """Start loading an item of a contiguous array into the cache. Any index is safe."""
    _prefetch_address(np.intp(values.ctypes.data) + np.intp(index) * values.itemsize)
