"""This process's rank among those that a launcher, such as `accelerate launch`, has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_ALONE: ContextVar[bool] = ContextVar("alone", default=False)


def count() -> int:
    """The number of processes; 1 without a launcher, and inside `alone`."""
    launched = all(name in os.environ for name in _LAUNCHER_VARIABLES)
    return int(os.environ["WORLD_SIZE"]) if launched and not _ALONE.get() else 1


def rank() -> int:
    """This process's number. Only the main process, 0, writes results and shows progress."""
    return int(os.environ["RANK"]) if count() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Ignore the launcher in the calling thread or task, so that it waits for no other process."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)
