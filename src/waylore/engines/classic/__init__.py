"""Statistics and boosted trees, which fit in seconds."""

from waylore.engines.base import Engine

_TASKS = ("travel-time", "destination", "similar", "driver", "anomaly", "mode")

ENGINE = Engine(
    "classic",
    {task: f"{__name__}.{task.replace('-', '_')}:MODEL" for task in _TASKS},
    joins_auto=True,
)
