"""The contract of an engine: its options, its capabilities, and an estimator for each task."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast, runtime_checkable

import polars as pl

from waylore._core.arrays import Floats
from waylore._core.options import check_options, option
from waylore._io.files import PathLike
from waylore.errors import InputError, ModelError, missing_extra
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, Task, TrainingData

Q = TypeVar("Q")
A = TypeVar("A")
Q_contra = TypeVar("Q_contra", contravariant=True)

_UNITS_S = {"h": 3600, "m": 60, "min": 60, "s": 1}


@dataclass(frozen=True)
class Config:
    """An engine's options. Each engine that has more subclasses it with fields made by `option`."""

    budget: str | float = option("5m", "Wall time for all neural training, such as 90s or 15m.")

    def __post_init__(self) -> None:
        check_options(self)
        _seconds(self.budget)

    @property
    def budget_s(self) -> float:
        return _seconds(self.budget)

    @property
    def starting_model(self) -> PathLike | None:
        """The folder of a model that training starts from, and whose trips it has thus seen."""
        return None


def _seconds(budget: object) -> float:
    if isinstance(budget, str):
        term = r"(\d+(?:\.\d+)?)\s*(h|min|m|s)\s*"
        if not re.fullmatch(f"(?:{term})+", text := budget.strip().lower()):
            raise InputError(
                f"`budget=` takes a time with its unit, such as 90s, 15m or 1h, not {budget!r}."
            )
        return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(term, text))
    if not isinstance(budget, Real) or not 0 <= float(budget) < math.inf:
        raise InputError(f"The budget must be zero seconds or more, not {budget}.")
    return float(budget)


@dataclass(frozen=True, eq=False)
class Explanation:
    """What lies behind an engine's answer to one question."""

    prompt: str = ""
    shown: Sequence[str | bytes] = ()
    """The text and the JPEG pictures that a chat model was given after its prompt, in order."""
    follow_ups: Sequence[tuple[str, pl.DataFrame]] = ()
    """What it was told next, each with its answer then."""


@runtime_checkable
class Embedder(Protocol[Q_contra]):
    """An estimator that can also give a vector for each question."""

    def embed(self, questions: Q_contra) -> Floats: ...


@runtime_checkable
class RouteLearner(Protocol):
    """An estimator that has learnt which routes a fleet takes, and can match trips by that."""

    def match(self, data: Dataset) -> MatchedTrips: ...


class Estimator(ABC, Generic[Q, A]):
    """One engine's model for one task. Only `fit` and `predict` are required."""

    local: ClassVar[bool] = False
    """Whether it belongs to the place of its training trips, even for a task that needs no map."""

    @classmethod
    @abstractmethod
    def fit(cls, training: TrainingData[Q, A], config: Any, /) -> Self:
        """Learn from `training.train`; `training.validation` is for stopping and calibrating."""

    @abstractmethod
    def predict(self, questions: Q) -> pl.DataFrame:
        """A row per question. No row depends on which other questions are asked with it."""

    def save(self, folder: Path) -> None:
        """Write into an empty folder: safetensors, JSON or a library's text format."""
        raise ModelError(f"{type(self).__name__} has no `save` method.")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote. The caller has checked that the files are intact."""
        raise ModelError(f"{cls.__name__} has no `load` method.")

    @classmethod
    def unfitted(cls) -> "Estimator[Q, A] | None":
        """A model that needs no training, if the task can be answered that way."""
        return None

    @classmethod
    def for_task(cls, task: Task[Q, A]) -> type[Self]:
        """A class that serves several tasks binds one of them here."""
        return cls

    @classmethod
    def validation_limit(cls, config: Any) -> int | None:
        """The most validation trips that it can score in good time, if there is a limit."""
        return None

    def configured(self, config: Any) -> Self:
        """With the options that `load` and `unfitted` were given."""
        return self

    def explain(self, questions: Q) -> Explanation:
        """For questions that hold exactly one."""
        return Explanation()

    def caveat(self) -> str:
        """A few words to show beside its scores if they understate the method; else nothing."""
        return ""

    def settings(self) -> dict[str, Any]:
        """What the manifest should record about how this model was made."""
        return {}


@dataclass(frozen=True, eq=False)
class Engine:
    """A family of estimators under one name, and what the rest of Waylore may assume of them."""

    name: str
    estimators: Mapping[str, type[Estimator[Any, Any]] | str]
    """By task: a class, or "module:name" to import it only when it is wanted."""
    config: type[Config] = Config
    joins_auto: bool = False
    """Whether `auto` tries it. The first such engine is the one that the others must beat."""
    runs_in_partitions: bool = True
    """Whether a large input may be answered in parts, which can resume and use a cluster."""
    costs_money: bool = False
    """If so, it is asked about a sample in `evaluate` and `analyze`, and only when named."""
    is_neural: bool = False
    """It trains until its budget is spent, in several processes if launched so, and is slow."""
    draws_map: bool = False
    """Whether it needs the map well beyond the trips."""
    needs: tuple[str, tuple[str, ...]] | None = None
    """An extra of Waylore, and the packages of it that must be installed."""
    declines: Callable[[Any, str, int], str | None] = lambda config, task, trips: None
    """Why `auto` should not try it with this config, kind of task and number of training trips,
    as the end of a sentence."""

    def answers(self, task: Task[Any, Any]) -> bool:
        return task.kind in self.estimators

    def check_installed(self) -> None:
        if self.needs is not None and not all(map(find_spec, self.needs[1])):
            raise missing_extra(self.needs[0], f"The {self.name} engine needs")

    def estimator(self, task: Task[Any, Any]) -> type[Estimator[Any, Any]]:
        """The class with which it answers a task."""
        self.check_installed()
        found = self.estimators[task.kind]
        kind = resolve_name(found) if isinstance(found, str) else found
        return cast(type[Estimator[Any, Any]], kind.for_task(task))
