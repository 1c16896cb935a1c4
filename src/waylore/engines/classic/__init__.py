"""Statistics and boosted trees, which fit in seconds."""

from waylore.engines.base import Engine

_ESTIMATORS = {
    "travel-time": "travel_time:ClassicTravelTime",
    "destination": "destination:ClassicDestination",
    "similar": "similar:ClassicSimilar",
    "driver": "driver:ClassicDriver",
    "anomaly": "anomaly:ClassicAnomaly",
    "mode": "mode:ClassicMode",
    "recovery": "recovery:ClassicRecovery",
}

ENGINE = Engine(
    "classic", {task: f"{__name__}.{where}" for task, where in _ESTIMATORS.items()}, joins_auto=True
)
