"""What every engine's model for a task can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, runtime_checkable

import polars as pl

from waylore.arrays import Floats
from waylore.tasks import History

Q = TypeVar("Q")
A = TypeVar("A")
Q_contra = TypeVar("Q_contra", contravariant=True)


@dataclass(frozen=True)
class Effort:
    """How much neural training a fit may do, and of which model."""

    budget_s: float = 300.0
    steps: int | None = None
    """If given, exactly this many steps, whatever the time: with the same seed, a run repeats."""
    backbone: str | None = None
    """A causal language model's hub name or folder, if not the engine's own choice."""
    preset: str = "fast"
    without: tuple[str, ...] = ()
    """Parts of the method to leave out, sorted."""
    pretraining_steps: int | None = None
    """If not given: a share of `steps`, or else of the budget."""
    road_model: str | None = None
    """The folder of a road model, whose embeddings seed the segment table."""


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


class Answerer(Protocol[Q_contra]):
    """Anything that answers a task's questions."""

    def predict(self, questions: Q_contra) -> pl.DataFrame: ...


@runtime_checkable
class Embedder(Protocol[Q_contra]):
    """An answerer that can also give a vector for each question."""

    def embed(self, questions: Q_contra) -> Floats: ...


class Predictor(ABC, Generic[Q, A]):
    """One engine's model for one task."""

    local: ClassVar[bool] = False
    """Whether it belongs to the place of its history, even for a task that needs no map."""

    @classmethod
    @abstractmethod
    def fit(cls, history: History[Q, A], effort: Effort) -> Self:
        """Learn from `history.train`; `history.validation` is for stopping and calibrating."""

    @classmethod
    def unfitted(cls) -> Answerer[Q] | None:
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
