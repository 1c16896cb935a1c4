"""Work on a few hundred rows at a time, on every core."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from waylore._core.arrays import Ints
from waylore._core.threads import JOBS, cores, thread_map

T = TypeVar("T")


def in_batches(run: Callable[[Ints], T], rows: Ints, size: int) -> list[T]:
    """What `run` returns for each batch, in order. It is never given an empty one."""
    batches = np.split(rows, range(size, len(rows), size)) if len(rows) else []
    return thread_map(run, batches, JOBS.get() or min(cores(), 8))
