"""The choice of an estimator by preset when fitting, and by its files when loading."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Self, cast

from waylore._core.display import log
from waylore.engines.base import Estimator
from waylore.engines.trajcogn.config import COMPACT, PRESETS, TrajCognConfig
from waylore.tasks import Task, TrainingData

ESTIMATORS = {
    "travel-time": ("travel_time", "TravelTime"),
    "destination": ("destination", "Destination"),
    "similar": ("similar", "Similar"),
    "driver": ("classification", "Driver"),
    "anomaly": ("anomaly", "Anomaly"),
    "mode": ("classification", "Mode"),
    "recovery": ("recovery", "Recovery"),
}
"""By task: the module, and the end of the class's name."""
COMPACT_ONLY = ("recovery",)
"""The tasks for which the presets with a language model have no head."""
PROMPTED_WEIGHTS = "weights.safetensors"
"""The file that only a model with a language model has."""


class ByPreset(Estimator[Any, Any]):
    """Never made itself. It imports a language model's libraries only for a preset that has one."""

    kind: ClassVar[str]

    @classmethod
    def for_task(cls, task: Task[Any, Any]) -> type[Self]:
        return type(cls.__name__, (cls,), {"kind": task.kind, "local": task.kind != "mode"})

    @classmethod
    def _estimator(cls, is_compact: bool) -> type[Self]:
        module, name = ESTIMATORS[cls.kind]
        where = f"compact.{module}:Compact{name}" if is_compact else f"{module}:TrajCogn{name}"
        return cast(type[Self], resolve_name(f"{__package__}.{where}"))

    @classmethod
    def fit(cls, training: TrainingData[Any, Any], config: TrajCognConfig, /) -> Self:
        is_compact = config.chosen_preset == COMPACT
        if not is_compact and cls.kind in COMPACT_ONLY:
            log.warning("Only the %s preset answers %s, so it is used.", COMPACT, cls.kind)
            is_compact = True
        return cls._estimator(is_compact).fit(training, config)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls._estimator(not (folder / PROMPTED_WEIGHTS).exists()).load(folder)

    @classmethod
    def validation_limit(cls, config: TrajCognConfig) -> int | None:
        preset = config.chosen_preset
        return None if preset == COMPACT else PRESETS[preset].most_judged
