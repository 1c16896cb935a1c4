"""One module for each task, which defines `TASK`: its questions, answers, split and metrics."""

from importlib import import_module
from typing import Any, cast

from waylore.errors import InputError
from waylore.tasks.contract import (
    OK,
    Asked,
    Exam,
    Faults,
    History,
    Request,
    Split,
    Task,
    UnsuitedError,
    sift,
)
from waylore.tasks.dataset import Dataset

__all__ = [
    "OK",
    "TASK_NAMES",
    "Asked",
    "Dataset",
    "Exam",
    "Faults",
    "History",
    "Request",
    "Split",
    "Task",
    "UnsuitedError",
    "find_task",
    "sift",
]

TASK_NAMES = ("travel-time", "destination", "similar", "driver", "anomaly", "mode")


def find_task(name: str) -> Task[Any, Any]:
    """The task of this name."""
    if name not in TASK_NAMES:
        raise InputError(f"There is no task {name!r}. Choose from {', '.join(TASK_NAMES)}.")
    return cast(Task[Any, Any], import_module(f"{__name__}.{name.replace('-', '_')}").TASK)
