"""Bounded queues, so that a large request holds up no small one and overload gets a 503.

A small request is answered on the event loop, since the trip to a thread and back would cost as
much as its work. The others wait for a thread of their size class.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from waylore._core.threads import JOBS
from waylore.serve.replies import RefusalError

T = TypeVar("T")

MOST_WAIT_S = 2.0


async def run_inline(work: Callable[[], T]) -> T:
    """Run after the requests that arrived before, unless they took too long."""
    arrived = monotonic()
    await asyncio.sleep(0)  # all that arrived together note the time before any is answered
    return _in_time(work, arrived + MOST_WAIT_S)


class WorkQueue:
    """Threads, and places for the requests that they work on. Enter it to take a place."""

    def __init__(self, threads: int, places: int, most_wait_s: float, jobs: int) -> None:
        self._pool = ThreadPoolExecutor(threads, initializer=JOBS.set, initargs=(jobs,))
        self._free, self._most_wait_s = places, most_wait_s

    def __enter__(self) -> None:
        if not self._free:
            raise _overloaded()
        self._free -= 1

    def __exit__(self, *_: object) -> None:
        self._free += 1

    async def run(self, work: Callable[[], T]) -> T:
        deadline = monotonic() + self._most_wait_s
        return await asyncio.wrap_future(self._pool.submit(_in_time, work, deadline))


def _in_time(work: Callable[[], T], deadline: float) -> T:
    if monotonic() > deadline:
        raise _overloaded()
    return work()


def _overloaded() -> RefusalError:
    return RefusalError(503, "Overloaded", "The server is busy. Try again.", {"retry-after": "1"})
