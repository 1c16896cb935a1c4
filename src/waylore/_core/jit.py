"""Decorators that compile a function with numba. Kernels release the GIL and are cached on disk."""

import functools
import hashlib
import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import overload

F = TypeVar("F", bound=Callable[..., Any])

_VERSIONED_NAMES: dict[Callable[..., Any], str] = {}


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Logs once why the first run pauses."""

    logged = False

    def on_start(self, compiling: Any) -> None:
        if not self.logged and compiling.data["dispatcher"].__module__.startswith("waylore."):
            self.logged = True
            logging.getLogger("waylore").info("Compiling for this machine; later runs skip this.")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


def kernel(function: F) -> F:
    """Compile a function that may allocate arrays."""
    return _compile(function)


def lean_kernel(function: F) -> F:
    """Compile a function that allocates nothing, without reference counting.

    Numba otherwise counts every array of a named tuple at every call, with atomic operations that
    cost more than a small function's work and make threads wait for each other. Numba documents
    the option under `numba.extending.register_jitable`.
    """
    return _compile(function, _nrt=False)


def _compile(function: F, **extra: bool) -> F:
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, **extra}
    jit = functools.partial(numba.njit, function, nogil=True, **options)
    dispatcher = functools.cache(jit)
    use_cache = True

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        nonlocal use_cache
        try:
            return dispatcher(cache=use_cache)(*arguments, **named)
        except Exception as error:
            if not _is_cache_error(error):
                raise
        use_cache = False
        with suppress(OSError, RuntimeError):
            jit(cache=True).recompile()  # empties the cache's index, so the next run writes it anew
        return dispatcher(cache=False)(*arguments, **named)

    # Other kernels call an overload, which halves the time to compile: it has no code to unpack
    # Python objects, and is not compiled anew for each constant that it is given.
    overload(call, jit_options=options, strict=False)(lambda *_, **__: function)
    # Numba's cache watches only a function's own file, so after an upgrade it would go on serving
    # the old code of kernels called from other files. It names its files by `__qualname__`.
    function.__qualname__ += f"_{_version(function.__module__)}"
    _VERSIONED_NAMES[call] = function.__qualname__
    return cast(F, call)


def _is_cache_error(error: Exception) -> bool:
    """Whether numba failed to read or write its cache, in which case the kernel has not run."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "numba.core.caching" for frame, _ in frames)


@functools.cache
def _version(name: str) -> str:
    """A digest of a module's source and, through their names, of the kernels that it imports."""
    module = sys.modules[name]
    functions = filter(inspect.isfunction, vars(module).values())
    imported = sorted(_VERSIONED_NAMES[each] for each in functions if each in _VERSIONED_NAMES)
    return hashlib.sha256(repr([inspect.getsource(module), imported]).encode()).hexdigest()[:8]
