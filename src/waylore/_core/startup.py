"""Savings that only the command may make, since in Python the process is the caller's."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_own_process = False


def claim_process() -> None:
    """Say that nothing but Waylore will run in this process."""
    global _own_process
    _own_process = True
    # Imports make a million lasting objects. Searching them for garbage, as they come and again at
    # exit, is a fifth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


@contextmanager
def hiding(*packages: str) -> Iterator[None]:
    """In the command, have a library that is imported in the block take these for not installed."""
    hidden = [name for name in packages if _own_process and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
