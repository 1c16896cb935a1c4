"""One module for each task, which defines `TASK`: its questions, answers, split and metrics."""

from importlib import import_module
from typing import Any, cast

import polars as pl

from waylore._io.files import PathLike, as_path
from waylore.errors import InputError
from waylore.tasks.base import (
    OK,
    Asked,
    Faults,
    Protocol,
    Request,
    Split,
    Task,
    TrainingData,
    UnsuitedError,
    sift,
)
from waylore.tasks.dataset import Dataset

__all__ = [
    "OK",
    "TASK_NAMES",
    "Asked",
    "Dataset",
    "Faults",
    "Protocol",
    "Request",
    "Split",
    "Task",
    "TrainingData",
    "UnsuitedError",
    "find_task",
    "sift",
]

TASK_NAMES = ("travel-time", "destination", "similar", "driver", "anomaly", "mode")


def find_task(name: PathLike, labels: PathLike | pl.DataFrame | None = None) -> Task[Any, Any]:
    """The task of this name, or that of a TOML file with the true answers in `labels`."""
    if name in TASK_NAMES:
        if labels is not None:
            raise InputError(f"--labels is for a task of your own; {name} takes none.")
        return cast(Task[Any, Any], import_module(f"{__name__}.{name}".replace("-", "_")).TASK)
    from waylore.tasks.own import SHIPPED, OwnTask

    path = SHIPPED.get(str(name)) or as_path(name, "task")
    if path.suffix.lower() != ".toml":
        raise InputError(
            f"There is no task {name!r}. Choose from {', '.join([*TASK_NAMES, *SHIPPED])}, "
            "or name a .toml file."
        )
    task = OwnTask(path, labels)
    if task.name in TASK_NAMES:
        raise InputError(f"{path} names its task {task.name}, like a built-in one; rename it.")
    return task
