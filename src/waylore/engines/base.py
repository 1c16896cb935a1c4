"""What every engine's model for a task can do."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, runtime_checkable

import polars as pl

from waylore._core.arrays import Floats
from waylore._core.options import check_options, option
from waylore.errors import InputError
from waylore.tasks import TrainingData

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

    words: pl.DataFrame | None = None
    """A row per point that a language model read, in order: `lon`, `lat`, and a column for each
    anchor word with its share of the point's attention."""
    prompt: str = ""
    shown: Sequence[str | bytes] = ()
    """The text and the JPEG pictures that a chat model was given after its prompt, in order."""
    follow_ups: Sequence[tuple[str, pl.DataFrame]] = ()
    """What it was told next, each with its answer then."""


class Predictor(Protocol[Q_contra]):
    """Anything that answers a task's questions."""

    def predict(self, questions: Q_contra) -> pl.DataFrame: ...


@runtime_checkable
class Embedder(Protocol[Q_contra]):
    """An answerer that can also give a vector for each question."""

    def embed(self, questions: Q_contra) -> Floats: ...


class Estimator(ABC, Generic[Q, A]):
    """One engine's model for one task."""

    local: ClassVar[bool] = False
    """Whether it belongs to the place of its history, even for a task that needs no map."""

    @classmethod
    @abstractmethod
    def fit(cls, training: TrainingData[Q, A], config: Any, /) -> Self:
        """Learn from `training.train`; `training.validation` is for stopping and calibrating."""

    @classmethod
    def validation_limit(cls, config: Any) -> int | None:
        """The most validation trips that it can score in good time, if there is a limit."""
        return None

    @classmethod
    def unfitted(cls) -> Predictor[Q] | None:
        """A model made of physical priors alone, if the task can be answered that way."""
        return None

    @abstractmethod
    def predict(self, questions: Q) -> pl.DataFrame:
        """A row per question. No row depends on which other questions are asked with it."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write into an empty folder: safetensors, JSON or a library's text format."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote. The caller has checked that the files are intact."""

    def explain(self, questions: Q) -> Explanation:
        """For questions that hold exactly one."""
        return Explanation()

    def settings(self) -> dict[str, Any]:
        """What the manifest should record about how this model was made."""
        return {}
