"""Statistics and boosted trees, which fit in seconds."""

from dataclasses import dataclass
from numbers import Real

from waylore._core.options import option
from waylore.engines.base import Config, Engine
from waylore.errors import InputError

_ESTIMATORS = {
    "travel-time": "travel_time:ClassicTravelTime",
    "destination": "destination:ClassicDestination",
    "similar": "similar:ClassicSimilar",
    "driver": "driver:ClassicDriver",
    "anomaly": "anomaly:ClassicAnomaly",
    "mode": "mode:ClassicMode",
    "recovery": "recovery:ClassicRecovery",
}


@dataclass(frozen=True)
class ClassicConfig(Config):
    """The options of the classic engine."""

    flagged_share: float | None = option(
        None,
        "For anomaly: the share of the training trips that score 1 or more. By default 0.01.",
        metavar="SHARE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        share = self.flagged_share
        if share is not None and not (isinstance(share, Real) and 0 < share <= 0.5):
            raise InputError(
                f"`flagged_share=` is above 0 and at most 0.5, such as 0.01 for 1%; not {share!r}."
            )


ENGINE = Engine(
    "classic",
    {task: f"{__name__}.{where}" for task, where in _ESTIMATORS.items()},
    ClassicConfig,
    joins_auto=True,
)
