"""Leaving out the trips that a task cannot use, and splitting the rest."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import by_kind
from waylore.errors import InputError
from waylore.tasks import OK, Dataset, Task, TrainingData, UnsuitableDataError, statuses
from waylore.tasks.base import by_departure

_COMMON_SHARE = 0.85
"""Less the test share. It is below any task's training share, as each leaves out other trips."""


class Usable(NamedTuple):
    """The positions of the trips that a task can use, and how many it cannot, by reason."""

    rows: Ints
    left_out: dict[str, int]


class Shares(NamedTuple):
    """A task's training, validation and test trips."""

    training: TrainingData[Any, Any]
    test: Dataset
    test_rows: Ints
    """The test trips' positions among all trips."""
    left_out: dict[str, int]


def usable_trips(task: Task[Any, Any], data: Dataset, fewest: int | None = None) -> Usable:
    """Raises UnsuitableDataError if under `fewest` are left: by default, the task's own minimum."""
    fewest = task.fewest_trips if fewest is None else fewest
    table, rows = statuses(data, task.exclusions(data))
    reasons = table.filter(pl.col("status") != OK).group_by("status", maintain_order=True).len()
    left_out = dict(reasons.sort("len", descending=True, maintain_order=True).iter_rows())
    if len(rows) < fewest:
        why = f" Left out: {by_kind(left_out.items())}." if left_out else ""
        have = "is 1" if len(rows) == 1 else f"are {len(rows)}"
        need = f"{fewest} usable trips" if fewest > 1 else "a usable trip"
        raise UnsuitableDataError(f"{task.name} needs {need}, and there {have}.{why}")
    return Usable(rows, left_out)


def check_seed(seed: int) -> None:
    """Refuse a seed that LightGBM or NumPy would not take."""
    if not 0 <= seed < 2**31:
        raise InputError(f"The seed must be from 0 to {2**31 - 1}, not {seed}.")


def split_trips(
    task: Task[Any, Any], data: Dataset, test_share: float, seed: int, usable: Usable | None = None
) -> Shares:
    """Split the usable trips, which are found here unless they are given."""
    rows, left_out = usable or usable_trips(task, data)
    kept = data.take(rows)
    split = task.split(kept, test_share, seed)

    def common() -> Dataset:
        early = by_departure(data, seed)[: round((_COMMON_SHARE - test_share) * len(data))]
        shared = np.setdiff1d(early, rows[np.append(split.validation, split.test)])
        return data.take(shared if 2 * len(shared) > len(split.train) else rows[split.train])

    training = TrainingData(task, kept.take(split.train), kept.take(split.validation), seed, common)
    return Shares(training, kept.take(split.test), rows[split.test], left_out)
