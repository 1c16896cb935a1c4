"""The tasks by name."""

from pkgutil import resolve_name
from typing import Any, cast

import polars as pl

from waylore._io.files import PathLike, as_path
from waylore.errors import InputError
from waylore.tasks.base import Task

TASKS: dict[str, Task[Any, Any] | str] = {
    "travel-time": "waylore.tasks.travel_time:TASK",
    "destination": "waylore.tasks.destination:TASK",
    "similar": "waylore.tasks.similar:TASK",
    "driver": "waylore.tasks.driver:TASK",
    "anomaly": "waylore.tasks.anomaly:TASK",
    "mode": "waylore.tasks.mode:TASK",
    "recovery": "waylore.tasks.recovery:TASK",
}
"""Each task, or where to import it from when it is first wanted."""


def register_task(task: Task[Any, Any]) -> None:
    """Make a task known by its name to `fit`, `evaluate`, `analyze`, `load` and the commands."""
    if isinstance(TASKS.get(task.name), str):
        raise InputError(f"{task.name} is a built-in task; choose another name.")
    TASKS[task.name] = task


def all_tasks() -> list[Task[Any, Any]]:
    """The registered tasks, in order."""
    return [find_task(name) for name in TASKS]


def find_task(name: PathLike, labels: PathLike | pl.DataFrame | None = None) -> Task[Any, Any]:
    """The task of this name, or that of a TOML file with the true answers in `labels`."""
    if isinstance(name, str) and name in TASKS:
        if labels is not None:
            raise InputError(f"`labels=` is for a task of your own; {name} takes none.")
        found = TASKS[name]
        return cast(Task[Any, Any], resolve_name(found) if isinstance(found, str) else found)
    from waylore.tasks.own import SHIPPED, OwnTask  # pydantic is slow to import

    path = SHIPPED.get(str(name)) or as_path(name, "task")
    if path.suffix.lower() != ".toml":
        raise InputError(
            f"There is no task {name!r}. Choose from {', '.join([*TASKS, *SHIPPED])}, "
            "or name a .toml file."
        )
    task = OwnTask(path, labels)
    if task.name in TASKS:
        raise InputError(f"{path} names its task {task.name}, like a built-in one; rename it.")
    return task
