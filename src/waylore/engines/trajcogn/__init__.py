"""TrajCogn: a pretrained language model, fine-tuned on trips."""

from waylore.engines.base import Engine
from waylore.engines.trajcogn.config import TrajCognConfig

_ESTIMATORS = {
    "travel-time": "travel_time:TrajCognTravelTime",
    "destination": "destination:TrajCognDestination",
    "similar": "similar:TrajCognSimilar",
    "driver": "classification:TrajCognDriver",
    "anomaly": "anomaly:TrajCognAnomaly",
    "mode": "classification:TrajCognMode",
}
_LEAST_BUDGET_S = 10.0


def _declines(config: TrajCognConfig) -> str | None:
    too_short = config.steps is None and config.budget_s < _LEAST_BUDGET_S
    return f"needs a budget of {_LEAST_BUDGET_S:.0f} s or more" if too_short else None


ENGINE = Engine(
    "trajcogn",
    {task: f"{__name__}.{where}" for task, where in _ESTIMATORS.items()},
    TrajCognConfig,
    joins_auto=True,
    is_neural=True,
    needs=("neural", ("torch", "transformers", "peft", "accelerate")),
    declines=_declines,
)
