"""The tasks: each owns its questions, answers, split, protocols and metrics."""

from waylore._core.options import option
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Split,
    Task,
    TaskOptions,
    TrainingData,
    UnsuitableDataError,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.registry import TASKS, all_tasks, find_task, register_task

__all__ = [
    "OK",
    "TASKS",
    "Dataset",
    "Exclusions",
    "Protocol",
    "QuestionSet",
    "ReportText",
    "Split",
    "Task",
    "TaskOptions",
    "TrainingData",
    "UnsuitableDataError",
    "all_tasks",
    "find_task",
    "option",
    "register_task",
    "statuses",
]
