"""This process among others: its rank under `accelerate launch`, and whether it was forked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from waylore.errors import UnavailableError

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_ALONE: ContextVar[bool] = ContextVar("alone", default=False)
_first_user: int | None = None
"""The id of the process that first called `refuse_if_forked`. A fork inherits it."""


def refuse_if_forked() -> None:
    """Call this before work with polars, which in a fork waits for ever for lost threads."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise UnavailableError(
            "This process was forked from one that had used Waylore, and would hang in polars. "
            'Start it with `multiprocessing.get_context("spawn")`, or use `jobs=` for threads.'
        )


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
