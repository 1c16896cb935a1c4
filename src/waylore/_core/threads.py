"""Threads, and the user's `--jobs` for engines, which are handed questions and nothing else."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")

JOBS: ContextVar[int | None] = ContextVar("jobs", default=None)


@contextmanager
def at_most(jobs: int | None) -> Iterator[None]:
    """Cap the threads of the work inside the block; None leaves one for each core."""
    token = JOBS.set(jobs)
    try:
        yield
    finally:
        JOBS.reset(token)


def cores() -> int:
    """How many this process may use: a batch scheduler often grants few of a machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_threads(
    run: Callable[[Piece], Result], pieces: Sequence[Piece], jobs: int | None
) -> list[Result]:
    """What `run` returns for each piece, in order. None for `jobs` is a thread for each core."""
    threads = min(jobs or cores(), len(pieces))
    if threads < 2:
        return [run(piece) for piece in pieces]
    with ThreadPoolExecutor(threads, initializer=JOBS.set, initargs=(1,)) as pool:
        return list(pool.map(run, pieces))
