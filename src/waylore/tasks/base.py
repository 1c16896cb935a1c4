"""Tasks ask, engines answer.

A task turns trips into questions, which hold only what could be known at that moment, and keeps the
answers apart. An engine learns from `TrainingData`; to predict it gets questions and nothing else.
Predictions are a frame with one row per question, in order, whose columns each task defines.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Ints
from waylore.errors import InputError
from waylore.tasks.dataset import Dataset

Q = TypeVar("Q")
A = TypeVar("A")

Faults: TypeAlias = Mapping[str, Bools]
"""Why trips cannot be used: a reason in a few words, and the trips it holds for."""

OK = "ok"


class UnsuitedError(InputError):
    """Trips from which a task cannot be learnt, though other tasks may be."""


class Split(NamedTuple):
    """Positions of trips."""

    train: Ints
    validation: Ints
    test: Ints


@dataclass(frozen=True)
class Request:
    """What a user may say about a prediction. Each task reads what concerns it."""

    horizon: Literal["near", "any"] = "near"
    """destination: about five fixes from the end, or at an unknown stage."""
    among: Dataset | None = None
    """similar: the trips to search, if not the ones asked about."""
    top: int = 10
    """similar: matches for each trip."""
    legs: bool = False
    """mode: cut tracks into legs first."""
    first: int | None = None
    """similar: if the trips asked about are a run of `among`, the position there of the first."""


@dataclass(frozen=True)
class Asked(Generic[Q]):
    """Questions about trips as a user gave them."""

    table: pl.DataFrame
    """A row per trip (or leg): `trip_id`, `status`, and any other columns the user should see."""
    questions: Q
    """One for each row whose status is OK, in order."""


@dataclass(frozen=True)
class Protocol(Generic[Q, A]):
    """Questions made by hiding something, and what was hidden."""

    name: str
    questions: Q
    answers: A
    rows: Ints
    """The trip behind each question, by position in the dataset. Never shown to an engine."""


@dataclass(frozen=True)
class TrainingData(Generic[Q, A]):
    """What an engine may learn from: whole trips, and a later or separate share to choose by."""

    task: "Task[Q, A]"
    train: Dataset
    validation: Dataset
    seed: int
    common: Callable[[], Dataset] | None = None
    """Early trips, none of them held out, that other tasks on the same input get too where their
    splits allow: for learning without labels, once for all."""
    keep_training: Callable[[Any], bool] | None = None
    """Early stopping: an estimator that learns by steps shows this the model so far each time that
    its training has doubled, and stops if it says no."""

    @cached_property
    def train_set(self) -> Protocol[Q, A]:
        return self.task.protocol(self.train, self.seed)

    @cached_property
    def validation_set(self) -> Protocol[Q, A]:
        return self.task.protocol(self.validation, self.seed)


class Task(ABC, Generic[Q, A]):
    """One kind of question, with its split and its metrics."""

    name: str
    headline: str
    """The metric by which engines are compared."""
    higher_is_better: bool
    protocol_names: ClassVar[tuple[str, ...]] = ("",)
    """The protocols; the first is the main one."""
    needs_map: ClassVar[bool] = True
    """Also: whether a fitted model belongs to one place."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `Request` that it reads."""
    fewest_trips: ClassVar[int] = 30
    """Usable trips below which nothing is fitted."""

    @abstractmethod
    def faults(self, data: Dataset) -> Faults:
        """The trips that can be neither learnt from nor scored."""

    def split(self, data: Dataset, test_share: float, seed: int) -> Split:
        """Share out usable trips. By departure, since a model is used on later days than it saw."""
        order = by_departure(data, seed)
        test = len(order) - round(test_share * len(order))
        validation = test - max(round(0.1 * len(order)), 1)
        return Split(order[:validation], order[validation:test], order[test:])

    @abstractmethod
    def ask(self, data: Dataset, request: Request) -> Asked[Q]:
        """Questions about trips as they are given, with nothing cut."""

    @abstractmethod
    def protocol(self, data: Dataset, seed: int, name: str | None = None) -> Protocol[Q, A]:
        """One of `protocol_names` (the main one unless named) on usable trips."""

    @abstractmethod
    def errors(self, exam: Protocol[Q, A], predictions: pl.DataFrame) -> pl.DataFrame:
        """A row per question, holding all that `metrics` needs. A null answer counts as wrong."""

    @abstractmethod
    def metrics(self, marks: pl.DataFrame) -> dict[str, float]:
        """The scores of some marks. Called on hundreds of resamples, so it must be quick."""

    @abstractmethod
    def baselines(self, history: TrainingData[Q, A]) -> dict[str, Callable[[Q], pl.DataFrame]]:
        """Simple ways to answer, by name, to be scored beside the engines."""

    def present(self, table: pl.DataFrame, request: Request, data: Dataset) -> pl.DataFrame:
        """The user's frame, from `Asked.table` with the predictions beside it (null if not OK)."""
        return table

    def blend(
        self, first: pl.DataFrame, second: pl.DataFrame, weight: float
    ) -> pl.DataFrame | None:
        """Two engines' predictions mixed, with this weight on the second; None if impossible."""
        return None


def by_departure(data: Dataset, seed: int) -> Ints:
    """The positions of trips: the undated ones shuffled, and then the rest from the earliest."""
    departure = data.trips.departure
    undated = np.random.default_rng(seed).permutation(np.flatnonzero(np.isnan(departure)))
    return np.append(undated, np.argsort(departure, kind="stable")[: len(data) - len(undated)])


def sift(data: Dataset, faults: Faults) -> tuple[pl.DataFrame, Ints]:
    """`trip_id` and `status` (the first fault that holds, or OK), and the positions of the OK."""
    codes = np.zeros(len(data), np.int64)
    for code, holds in reversed(list(enumerate(faults.values(), 1))):
        codes[holds] = code
    status = pl.Series("status", [OK, *faults]).gather(codes)
    return pl.DataFrame([data.trips.ids, status]), np.flatnonzero(codes == 0)
