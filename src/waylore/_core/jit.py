"""The two ways Waylore compiles a function. Both cache on disk and release the GIL."""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import is_jitted, overload

from waylore._core.kernel_cache import cache_on_disk

F = TypeVar("F", bound=Callable[..., Any])

_VERSIONED_NAMES: dict[Callable[..., Any], str] = {}


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the pause on a first run."""

    said = False

    def on_start(self, compiling: Any) -> None:
        if not self.said and compiling.data["dispatcher"].__module__.startswith("waylore."):
            self.said = True
            logging.getLogger("waylore").info("Compiling for this machine; later runs skip this.")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def kernel(function: F) -> F:
    """Compile a function that may allocate arrays."""
    return _compile(function)


def lean_kernel(function: F) -> F:
    """Compile a function that allocates nothing, without reference counting.

    Numba otherwise counts every array of a named tuple at every call, with atomic operations that
    cost more than a small function's work and make threads wait for each other.
    """
    return _compile(function, _nrt=False)


def _compile(function: F, **extra: bool) -> F:
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, **extra}

    @functools.cache
    def for_python() -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        if is_jitted(dispatcher):  # NUMBA_DISABLE_JIT leaves it plain
            cache_on_disk(dispatcher)
        return dispatcher

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return for_python()(*arguments, **named)

    # Other kernels call an overload, which halves the time to compile: it has no code to unpack
    # Python objects, and is not compiled anew for each constant that it is given.
    overload(call, jit_options=options, strict=False)(lambda *_, **__: function)
    # Numba's cache watches only a function's own file, so after an upgrade it would go on serving
    # the old code of kernels called from other files. It names its files by `__qualname__`.
    function.__qualname__ += f"_{_version(function.__module__)}"
    _VERSIONED_NAMES[call] = function.__qualname__
    return cast(F, call)


@functools.cache
def _version(name: str) -> str:
    """A digest of a module's source and, through their names, of the kernels that it imports."""
    module = sys.modules[name]
    functions = filter(inspect.isfunction, vars(module).values())
    imported = sorted(_VERSIONED_NAMES[each] for each in functions if each in _VERSIONED_NAMES)
    return hashlib.sha256(repr([inspect.getsource(module), imported]).encode()).hexdigest()[:8]
