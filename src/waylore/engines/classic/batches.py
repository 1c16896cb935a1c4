"""Work on a few hundred rows at a time, on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from waylore.arrays import Ints
from waylore.threads import JOBS

T = TypeVar("T")


def in_batches(run: Callable[[Ints], T], rows: Ints, size: int) -> list[T]:
    """What `run` returns for each batch, in order. It is never given an empty one."""
    batches = np.split(rows, range(size, len(rows), size)) if len(rows) else []
    if len(batches) < 2:
        return [run(batch) for batch in batches]
    threads = JOBS.get() or min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(threads, initializer=JOBS.set, initargs=(1,)) as pool:
        return list(pool.map(run, batches))
