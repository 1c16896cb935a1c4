"""A task with its fitted estimator: from trips to questions, and from answers to a row for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints
from waylore._core.threads import limit_jobs
from waylore.engines.base import Engine, Estimator
from waylore.engines.chat import ChatEstimator, items_named
from waylore.errors import ModelError
from waylore.model.blending import Blend
from waylore.model.coverage import OUT_OF_AREA, Coverage
from waylore.tasks import OK, Dataset, QuestionSet, Task, TaskOptions

NO_ANSWER = "no answer"


class Member(NamedTuple):
    """One engine's part in a model."""

    engine: Engine
    estimator: Estimator[Any, Any]
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Pipeline:
    """All that a saved model holds."""

    task: Task[Any, Any]
    members: tuple[Member, ...]
    """One, or the two of a blend."""
    coverage: Coverage | None = None
    """None for a model that serves anywhere."""
    record: dict[str, Any] = field(default_factory=dict)
    """How it was made: seed, input hashes, map fingerprint, scores. Empty if unfitted."""
    seen: Ints | None = None
    """The `trip_hashes` of its training and validation trips, if they are known."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Text files for people to read, by name."""
    is_replica: bool = False
    """Whether it is a copy of what the main process trained with this one, and will save."""

    @property
    def name(self) -> str:
        return "+".join(member.engine.name for member in self.members)

    @cached_property
    def estimator(self) -> Estimator[Any, Any]:
        first, *others = self.members
        if not others:
            return first.estimator
        return Blend(self.task, first.estimator, others[0].estimator, others[0].weight)

    @property
    def chat(self) -> ChatEstimator | None:
        """The estimator, if it asks a chat model."""
        return self.estimator if isinstance(self.estimator, ChatEstimator) else None

    def has(self, capability: Callable[[Engine], bool]) -> bool:
        """Whether this holds for any of its engines."""
        return any(capability(member.engine) for member in self.members)

    def answer(self, questions: Any, ids: pl.Series) -> pl.DataFrame:
        """The task's predictions. Only a chat model's logs and files get the trips' `ids`."""
        if self.chat is not None:
            return self.chat.answer(questions, items_named(ids))
        found = self.estimator.predict(questions)
        if not isinstance(found, pl.DataFrame):
            raise ModelError(
                f"{self.name} must predict a polars frame, not a {type(found).__module__} one."
            )
        if len(found) != len(ids):
            raise ModelError(f"{self.name} gave {len(found):,} rows for {len(ids):,} questions.")
        if set(self.task.columns) - set(found.columns):
            raise ModelError(
                f"Predictions of {self.task.name} need the columns {', '.join(self.task.columns)}; "
                f"{self.name} gave {', '.join(found.columns)}."
            )
        return found

    def ask(self, data: Dataset, options: TaskOptions) -> tuple[QuestionSet[Any], Bools]:
        """The questions, and which trips lie outside the model's area."""
        outside = np.zeros(len(data), bool)
        if self.coverage is not None:
            outside = self.coverage.out_of_area(data)
        if outside.any() and self.has(lambda engine: engine.costs_money):  # ask nothing of these
            trips = data.trips
            fixes = ragged.spans(trips.offsets[:-1], trips.fix_counts * ~outside)
            data = data.with_trips(trips.select(np.arange(len(trips)), *fixes))
        return self.task.ask(data, options.for_model(self.record.get("training", {}))), outside

    def tabulate(
        self,
        data: Dataset,
        options: TaskOptions,
        answer: Callable[[Any, pl.Series], pl.DataFrame] | None = None,
        *,
        present: bool = True,
    ) -> pl.DataFrame:
        """A row for every trip, with a `status` wherever there is no answer."""
        asked, outside = self.ask(data, options)
        with limit_jobs(data.jobs):
            predictions = (answer or self.answer)(asked.questions, asked.ids)
        table = _with_answers(
            asked.table, predictions, outside, self.task.columns if present else ()
        )
        table = self.task.present(table, options, data) if present else table.drop("^_.*$")
        return table.with_columns(simulated=True) if data.trips.simulated else table


def _with_answers(
    table: pl.DataFrame, predictions: pl.DataFrame, outside: Bools, required: Sequence[str]
) -> pl.DataFrame:
    status = table["status"]
    answered = (status == OK).to_numpy()
    source = np.cumsum(answered) - 1
    if outside.any():
        answered = answered & ~outside
        status = status.clone().scatter(np.flatnonzero(outside), OUT_OF_AREA)
    if not answered.all():
        rows = pl.Series(source).set(pl.Series(~answered), None)
        predictions = predictions.select(pl.all().gather(rows))
    for column in filter(_has_gaps, map(predictions.get_column, required)):
        missing = (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
        status = status.clone().scatter((missing & (status == OK)).arg_true(), NO_ANSWER)
    if "failure" in predictions.columns:
        kind = predictions["failure"].str.split(":").list.first()
        status = kind.zip_with(kind.is_not_null(), status).alias("status")
    asked = [column for column in table.get_columns() if column.name != "status"]
    return pl.DataFrame([*asked, *predictions.get_columns(), status])


def _has_gaps(column: pl.Series) -> bool:
    return column.has_nulls() or (column.dtype.is_float() and np.isnan(column.to_numpy()).any())
