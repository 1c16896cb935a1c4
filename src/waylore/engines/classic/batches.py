"""Running a function over batches of rows, on several threads."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from waylore._core.arrays import Ints
from waylore._core.threads import JOBS, cores, thread_map

_Result = TypeVar("_Result")


def in_batches(run: Callable[[Ints], _Result], rows: Ints, size: int) -> list[_Result]:
    """What `run` returns for each batch, in order. No batch is empty."""
    batches = np.split(rows, range(size, len(rows), size)) if len(rows) else []
    return thread_map(run, batches, JOBS.get() or min(cores(), 8))
