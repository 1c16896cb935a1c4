"""Splitting a task's trips, and scoring any way of answering on them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import by_kind
from waylore.errors import InputError
from waylore.tasks import OK, Dataset, Protocol, Task, TrainingData, UnsuitedError, sift
from waylore.tasks.base import by_departure

_RESAMPLES = 200
_COMMON_SHARE = 0.85
"""Less the test share. Short of any task's training share, as each leaves out other trips."""


class Prepared(NamedTuple):
    """A task's share of some trips."""

    history: TrainingData[Any, Any]
    test: Dataset
    test_rows: Ints
    """The test trips' positions among all trips."""
    left_out: dict[str, int]


class Usable(NamedTuple):
    """The positions of the trips that a task can use, and how many it cannot, by reason."""

    rows: Ints
    left_out: dict[str, int]


def usable_trips(task: Task[Any, Any], data: Dataset, fewest: int, seed: int) -> Usable:
    """Sift the trips; UnsuitedError if under `fewest` are left."""
    if not 0 <= seed < 2**31:
        raise InputError(f"The seed must be from 0 to {2**31 - 1}, not {seed}.")
    table, rows = sift(data, task.faults(data))
    reasons = table.filter(pl.col("status") != OK).group_by("status", maintain_order=True).len()
    left_out = dict(reasons.sort("len", descending=True, maintain_order=True).iter_rows())
    if len(rows) < fewest:
        why = f" Left out: {in_words(left_out)}." if left_out else ""
        have = "is 1" if len(rows) == 1 else f"are {len(rows)}"
        raise UnsuitedError(f"{task.name} needs {fewest} usable trips, and there {have}.{why}")
    return Usable(rows, left_out)


def prepare(
    task: Task[Any, Any], data: Dataset, test_share: float, seed: int, sifted: Usable | None = None
) -> Prepared:
    """Leave out the trips that the task cannot use, unless that is done, and split the rest."""
    rows, left_out = sifted or usable_trips(task, data, task.fewest_trips, seed)
    usable = data.take(rows)
    split = task.split(usable, test_share, seed)

    def common() -> Dataset:
        early = by_departure(data, seed)[: round((_COMMON_SHARE - test_share) * len(data))]
        shared = np.setdiff1d(early, rows[np.append(split.validation, split.test)])
        return data.take(shared if 2 * len(shared) > len(split.train) else rows[split.train])

    history = TrainingData(
        task, usable.take(split.train), usable.take(split.validation), seed, common
    )
    return Prepared(history, usable.take(split.test), rows[split.test], left_out)


def question_names(data: Dataset, exam: Protocol[Any, Any]) -> pl.Series:
    """The id of the trip behind each question, for logs and files."""
    return data.trips.ids.gather(exam.rows)


def in_words(counts: dict[str, int]) -> str:
    """Counts by reason, as a phrase."""
    return by_kind(counts.items())


def score(
    task: Task[Any, Any], exam: Protocol[Any, Any], predict: Callable[[Any], pl.DataFrame]
) -> dict[str, float]:
    """The metrics of one way of answering."""
    return task.metrics(task.errors(exam, predict(exam.questions)))


def resamples(size: int, seed: int) -> Iterator[Ints]:
    """Bootstrap draws of so many rows."""
    random = np.random.default_rng(seed)
    return (random.integers(size, size=size) for _ in range(_RESAMPLES))


def intervals(
    task: Task[Any, Any], marks: pl.DataFrame, seed: int
) -> dict[str, tuple[float, float]]:
    """A 95% bootstrap interval for each metric. One seed gives all engines the same resamples."""
    drawn = [task.metrics(marks[rows]) for rows in resamples(len(marks), seed)]
    scores = pl.DataFrame(drawn).fill_nan(None)
    return {
        column.name: (column.quantile(0.025) or 0.0, column.quantile(0.975) or 0.0)
        for column in scores
    }
