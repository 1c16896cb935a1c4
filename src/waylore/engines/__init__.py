"""The engines. Each is a package with a module for each task it answers, which defines `MODEL`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

from waylore.engines.base import Config, Estimator, Predictor
from waylore.errors import InputError, missing_extra
from waylore.tasks import TASK_NAMES

__all__ = [
    "ASKING_ENGINE",
    "ENGINE_TASKS",
    "Config",
    "Estimator",
    "Predictor",
    "check_engine",
    "find_predictor",
]

ASKING_ENGINE = "trajmllm"
"""It has no `MODEL` to fit, and runs only when named: it may cost money and send trips away."""
ENGINE_TASKS = {
    "classic": TASK_NAMES,
    "trajcogn": TASK_NAMES,
    ASKING_ENGINE: ("travel-time", "destination", "anomaly", "mode"),
}
_NEURAL_PACKAGES = ("torch", "transformers", "peft", "accelerate")


def check_engine(engine: str, task: str) -> None:
    """Raise unless this engine exists, answers this task and is installed."""
    if engine not in ENGINE_TASKS:
        raise InputError(
            f"There is no engine {engine!r}. Choose from auto, {', '.join(ENGINE_TASKS)}."
        )
    if task not in TASK_NAMES and engine != ASKING_ENGINE:
        raise InputError(f"Only trajmllm answers a task such as {task}: pass --engine trajmllm.")
    if task in TASK_NAMES and task not in ENGINE_TASKS[engine]:
        raise InputError(f"The {engine} engine answers only {', '.join(ENGINE_TASKS[engine])}.")
    if engine == "trajcogn" and not all(find_spec(name) for name in _NEURAL_PACKAGES):
        raise missing_extra("neural", "The trajcogn engine needs")


def find_predictor(engine: str, task: str) -> type[Estimator[Any, Any]]:
    """The class with which an engine answers a task."""
    check_engine(engine, task)
    if engine == "trajcogn" and task in ("driver", "mode"):
        module = import_module(f"{__name__}.trajcogn.classification")
        return cast(type[Estimator[Any, Any]], getattr(module, f"{task.upper()}_MODEL"))
    module = import_module(f"{__name__}.{engine}.{task.replace('-', '_')}")
    return cast(type[Estimator[Any, Any]], module.MODEL)
