"""The contract of a task.

A task turns trips into questions, which hold only what could be known at that moment, and keeps the
answers apart. An engine learns from `TrainingData`; to predict it gets questions and nothing else.
Predictions are a frame with one row per question, in order, whose columns each task defines.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Ints
from waylore._core.options import check_options
from waylore.errors import InputError
from waylore.tasks.cards import DriverRates, ReportModel, TripDetails, TripList
from waylore.tasks.dataset import Dataset

Q = TypeVar("Q")
A = TypeVar("A")

Exclusions: TypeAlias = Mapping[str, Bools]
"""Why trips cannot be used: a reason in a few words, and a mask of the trips that it holds for."""

OK = "ok"


class UnsuitableDataError(InputError):
    """Trips from which a task cannot be learnt, though other tasks may be."""


class Split(NamedTuple):
    """Positions of trips."""

    train: Ints
    validation: Ints
    test: Ints


@dataclass(frozen=True)
class TaskOptions:
    """The options of `predict`. A task that has any subclasses it with fields made by `option`."""

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def cuts_logs(self) -> bool:
        """Whether the reader should cut a continuous log into trips."""
        return True

    @property
    def assumption(self) -> str | None:
        """What to tell the user that a default assumes."""
        return None

    def for_input(self, data: Dataset) -> Self:
        """Called once with the whole input, before that is cut into partitions."""
        return self

    def for_model(self, facts: Mapping[str, Any]) -> Self:
        """Called with the `training_facts` of the model that will answer, if it has any."""
        return self

    def for_layer(self) -> Self:
        """Called if the answers go to a GIS format, so that a task can add shapes."""
        return self

    def for_partition(self, first: int) -> Self:
        """Called for each partition, with the position in the input of its first trip."""
        return self


@dataclass(frozen=True)
class QuestionSet(Generic[Q]):
    """Questions about trips as a user gave them."""

    table: pl.DataFrame
    """A row per trip (or leg): `trip_id`, `status`, and any other columns the user should see."""
    questions: Q
    """One for each row whose status is OK, in order."""

    @property
    def ids(self) -> pl.Series:
        """The id of the trip behind each question."""
        return self.table["trip_id"].filter(self.table["status"] == OK)


@dataclass(frozen=True)
class Protocol(Generic[Q, A]):
    """Questions made by hiding something of some trips, and the answers that were hidden."""

    name: str
    questions: Q
    answers: A
    rows: Ints
    """The trip behind each question, by position in the dataset. Never shown to an engine."""
    groups: Ints | None = field(default=None, kw_only=True)
    """A number for each question, shared by those whose errors go together, as one person's do.
    If `errors` passes it on as the column `_group`, intervals resample the groups."""


@dataclass(frozen=True)
class TrainingData(Generic[Q, A]):
    """What an engine may learn from: whole trips, and a later or separate share to choose by."""

    task: "Task[Q, A]"
    train: Dataset
    validation: Dataset
    seed: int
    common: Callable[[], Dataset] | None = None
    """Early trips, none of them held out, that other tasks on the same input get too where their
    splits allow. Pretraining on them can be shared between tasks."""
    keep_training: Callable[[Any], bool] | None = None
    """Early stopping: an estimator that learns by steps shows this the model so far each time that
    its training has doubled, and stops if it says no."""
    main_protocol_only: bool = False
    """Whether the model will get no other form of question, so that a fit may skip the rest."""

    @cached_property
    def train_set(self) -> Protocol[Q, A]:
        """The training trips as questions and answers, by the main protocol."""
        return self.task.protocol(self.train, self.seed, self.task.protocol_names[0])

    @cached_property
    def validation_set(self) -> Protocol[Q, A]:
        """The same for the validation trips."""
        return self.task.protocol(self.validation, self.seed, self.task.protocol_names[0])


class ReportText(NamedTuple):
    """How a report words a task's scores."""

    title: str
    measure: str
    """What the headline metric measures."""
    claim: str
    """A sentence with `{}` for the headline score, and any `{protocol}` for its protocol."""
    amount: str = "{:.3g}"
    """The format of that score."""
    key: str = ""
    """What the names of its baselines and protocols mean."""
    on_first_screen: bool = False
    """Whether the score means something to a reader who does not know the protocol."""
    listing: str = ""
    """The list of trips ("detours", "sample") on which a chat model is asked this task."""


class Task(ABC, Generic[Q, A]):
    """One kind of question, with its split, protocols and metrics."""

    name: str
    headline: str
    """The metric by which engines are compared."""
    higher_is_better: bool
    columns: Sequence[str]
    """Those that every engine's predictions must have."""
    protocol_names: ClassVar[tuple[str, ...]] = ("",)
    """The first is the main one."""
    main_pools_others: ClassVar[bool] = False
    """Whether the main one is a sample of the others. If those are scored, `pool` replaces it."""
    featured_protocol: ClassVar[str | None] = None
    """The one whose score leads a report, if users ask it more than the main one."""
    options: ClassVar[type[TaskOptions]] = TaskOptions
    needs_map: ClassVar[bool] = True
    """Also: whether a fitted model belongs to one place."""
    fewest_trips: ClassVar[int] = 30
    """Usable trips below which nothing is fitted."""
    asks_finished_trips: ClassVar[bool] = True
    routes_beyond_trips: ClassVar[bool] = False
    """Whether answers need the map `within_reach` of the trips, which a cluster is then sent."""
    road_columns: ClassVar[tuple[str, ...]] = ()
    """The predictions that hold lines of the map's roads. A file with one credits the map."""
    reads_fixes: ClassVar[bool] = True
    """False if a question holds the route alone."""
    cascade_column: ClassVar[str | None] = None
    """A score by which a cheap engine can pick the trips that a costly one is asked about."""
    trip_columns: ClassVar[Mapping[str, str]] = MappingProxyType({})
    """The predictions that `analyze` puts in its table of trips, and their names there."""
    held_out_column: ClassVar[str | None] = None
    """A column there that says which trips the model was tested on. With one, no trip's
    predictions there come from a model that saw it."""
    source: str | None = None
    """The text of the file that defines the task, if one does."""

    @property
    def kind(self) -> str:
        """The name under which engines list their estimators for it."""
        return self.name

    @abstractmethod
    def exclusions(self, data: Dataset) -> Exclusions:
        """The trips that can be neither learnt from nor scored."""

    def split(self, data: Dataset, test_share: float, seed: int) -> Split:
        """Share out usable trips. By departure, since a model is used on later days than it saw."""
        order = by_departure(data, seed)
        test = len(order) - round(test_share * len(order))
        validation = test - max(round(0.1 * len(order)), 1)
        return Split(order[:validation], order[validation:test], order[test:])

    @abstractmethod
    def ask(self, data: Dataset, options: Any) -> QuestionSet[Q]:
        """Questions about trips as they are given, with nothing hidden."""

    @abstractmethod
    def protocol(self, data: Dataset, seed: int, name: str | None = None) -> Protocol[Q, A]:
        """One of `protocol_names` (the main one unless named) on usable trips."""

    @abstractmethod
    def errors(self, protocol: Protocol[Q, A], predictions: pl.DataFrame) -> pl.DataFrame:
        """Per-sample errors: all that `metrics` needs. A null answer counts as wrong.

        Users get the columns beside the predictions, but for those that begin with `_`.
        """

    @abstractmethod
    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        """The scores of some errors. Called on hundreds of resamples, so it must be quick."""

    def pool(self, tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """The rows of errors of the other protocols as one table, for `main_pools_others`."""
        return pl.concat(tables)

    def baselines(self, training: TrainingData[Q, A]) -> dict[str, Callable[[Q], pl.DataFrame]]:
        """Simple ways to answer, by name, to be scored beside the engines."""
        return {}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        """Answers that are not in the fixes, for a manifest's hash of the input."""
        return []

    def training_facts(self, data: Dataset) -> dict[str, Any]:
        """What a manifest should record of the training trips, to check later questions by."""
        return {}

    def standalone_options(self, data: Dataset) -> TaskOptions:
        """Options under which each of these trips is asked about, even with no other beside it."""
        return self.options()

    def present(self, table: pl.DataFrame, options: Any, data: Dataset) -> pl.DataFrame:
        """The user's frame, from `QuestionSet.table` with the predictions (null if not OK)."""
        return table

    def blend(
        self, first: pl.DataFrame, second: pl.DataFrame, weight: float
    ) -> pl.DataFrame | None:
        """Two engines' predictions mixed, with this weight on the second; None if impossible."""
        return None

    @property
    def report_text(self) -> ReportText:
        return ReportText(self.name, self.headline, f"{self.name} scores {{}} by {self.headline}.")

    def answer_text(self, answer: Mapping[str, Any]) -> str:
        """A row of predictions in a few words."""
        return ", ".join(f"{name} {answer[name]}" for name in self.columns)

    def score_text(self, metrics: Mapping[str, float]) -> str:
        """What else a reader should know of a model's scores, such as its bias, in a sentence."""
        return ""

    def trip_lists(self, table: pl.DataFrame) -> Sequence[TripList]:
        """A report's lists, from the table of trips with `trip_columns` and each one's `row`."""
        return ()

    def driver_rates(self, table: pl.DataFrame) -> DriverRates | None:
        """What a report ranks drivers by, from the same table."""
        return None

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        """Fill in this task's part of a report's trip cards. The best model comes first."""


def by_departure(data: Dataset, seed: int) -> Ints:
    """The positions of trips: the undated ones shuffled, and then the rest from the earliest."""
    departure = data.trips.departure
    undated = np.random.default_rng(seed).permutation(np.flatnonzero(np.isnan(departure)))
    return np.append(undated, np.argsort(departure, kind="stable")[: len(data) - len(undated)])


def statuses(data: Dataset, exclusions: Exclusions) -> tuple[pl.DataFrame, Ints]:
    """`trip_id` and `status` (the first reason that holds, or OK), and the positions of the OK."""
    codes = np.zeros(len(data), np.int64)
    for code, holds in reversed(list(enumerate(exclusions.values(), 1))):
        codes[holds] = code
    status = pl.Series("status", [OK, *exclusions])[codes]
    return pl.DataFrame([data.trips.ids, status]), np.flatnonzero(codes == 0)
