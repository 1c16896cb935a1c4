"""TrajCogn: a sequence model that is pretrained on a city's trips, with a head for each task."""

from waylore.engines.base import Engine
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.presets import ESTIMATORS, ByPreset

_LEAST_BUDGET_S = 10.0
_FEWEST_TRIPS = 5_000
"""The validation tenth of fewer cannot show a gain of the few percent that it makes."""
_BEHIND = ("anomaly", "mode")


def _declines(config: TrajCognConfig, task: str, trips: int) -> str | None:
    """It is always tried if any of its own options is given."""
    if config.steps is None and config.budget_s < _LEAST_BUDGET_S:
        return f"needs a budget of {_LEAST_BUDGET_S:.0f} s or more"
    if config != TrajCognConfig(config.budget):
        return None
    if task in _BEHIND:
        return f"is not the better engine for {task}"
    if trips < _FEWEST_TRIPS:
        return f"seldom gains on under {_FEWEST_TRIPS:,} training trips; name it to try"
    return None


ENGINE = Engine(
    "trajcogn",
    dict.fromkeys(ESTIMATORS, ByPreset),
    TrajCognConfig,
    joins_auto=True,
    is_neural=True,
    needs=("neural", ("torch", "transformers", "peft", "accelerate")),
    declines=_declines,
)
