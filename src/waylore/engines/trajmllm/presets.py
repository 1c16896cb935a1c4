"""Each task's template in each preset."""

from collections.abc import Callable
from typing import Any

from waylore.engines.trajmllm import templates as paper
from waylore.engines.trajmllm.fast.anomaly import FastAnomaly
from waylore.engines.trajmllm.fast.destination import FastDestination
from waylore.engines.trajmllm.fast.templates import FastMode, FastOwn, FastTravelTime
from waylore.tasks import Task
from waylore.tasks.own import OwnTask

_TEMPLATES: dict[str, tuple[Callable[..., paper.TaskTemplate[Any, Any]], ...]] = {
    "travel-time": (FastTravelTime, paper.TravelTimeTemplate),
    "destination": (FastDestination, paper.DestinationTemplate),
    "anomaly": (FastAnomaly, paper.AnomalyTemplate),
    "mode": (FastMode, paper.ModeTemplate),
    "toml": (FastOwn, paper.OwnTemplate),
}


def template_for(task: Task[Any, Any], preset: str) -> paper.TaskTemplate[Any, Any]:
    """A task's template, as shipped."""
    kind = _TEMPLATES[task.kind][preset == "paper"]
    return kind(task.definition) if isinstance(task, OwnTask) else kind()
