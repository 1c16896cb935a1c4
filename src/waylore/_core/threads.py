"""Thread pools, the limit on their size, and the command's garbage collector settings."""

import atexit
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

JOBS: ContextVar[int | None] = ContextVar("jobs", default=None)
"""The caller's `jobs`, for code that is not passed it, such as an engine's `predict`."""


@contextmanager
def limit_jobs(jobs: int | None) -> Iterator[None]:
    """Limit the number of threads inside the block. None allows one for each core."""
    token = JOBS.set(jobs)
    try:
        yield
    finally:
        JOBS.reset(token)


def cores() -> int:
    """How many cores this process may use. A batch scheduler often grants only a few."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None
) -> list[Result]:
    """`map` on up to `jobs` threads, by default one for each core. Nested work gets one thread."""
    if len(items) < 2 or (threads := min(jobs or cores(), len(items))) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads, initializer=JOBS.set, initargs=(1,)) as pool:
        return list(pool.map(function, items))


def tune_garbage_collector() -> None:
    """Collect less often. Only the command calls this, since it affects the whole process."""
    # Imports create a million lasting objects. Scanning them, as they are made and again at exit,
    # takes a fifth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
