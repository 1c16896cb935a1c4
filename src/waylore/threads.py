"""The user's `--jobs`, for engines, which are handed questions and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

JOBS: ContextVar[int | None] = ContextVar("jobs", default=None)


@contextmanager
def at_most(jobs: int | None) -> Iterator[None]:
    """Cap the threads of the work inside the block; None leaves one for each core."""
    token = JOBS.set(jobs)
    try:
        yield
    finally:
        JOBS.reset(token)
