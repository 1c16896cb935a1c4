"""The questions, answers and metrics of a user's task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._io.files import PathLike
from waylore.city import City
from waylore.city.routes import Routes
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.own.definition import read_definition
from waylore.tasks.own.labels import read_labels
from waylore.tasks.tracks import anonymous_matches


@dataclass(frozen=True, eq=False)
class Questions:
    """What the task's file makes visible, and nothing else."""

    city: City
    routes: Routes
    tracks: MatchedTrips | None
    """With times counted from each trip's start, or with none."""
    departure: Floats
    timezone: str

    def __len__(self) -> int:
        return len(self.routes)


class OwnTask(Task[Questions, pl.Series]):
    """Predictions have a column for each field of the answer. The first is scored."""

    def __init__(self, path: Path, labels: PathLike | pl.DataFrame | None = None) -> None:
        self.definition, self.source = read_definition(path)
        self.name = self.definition.name
        self.scored, self.field = next(iter(self.definition.answer.items()))
        self.columns = (self.scored,)
        self.higher_is_better = self.field.type != "number"
        self.headline = "accuracy_pct" if self.higher_is_better else "mae"
        self._labels = None if labels is None else read_labels(labels, self.scored, self.field)

    @property
    def kind(self) -> str:
        return "toml"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnTask) and other.definition == self.definition

    def __hash__(self) -> int:
        return hash(self.name)

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        return [self._truth(data)]

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"no label": self._truth(data).is_null().to_numpy(), **self._unanswerable(data)}

    def _unanswerable(self, data: Dataset) -> Exclusions:
        exclusions = {"fewer than two fixes": data.trips.fix_counts < 2}
        if "fixes" not in self.definition.visible:
            exclusions["not wholly matched"] = ~data.matched.whole
        return exclusions

    def _truth(self, data: Dataset) -> pl.Series:
        if self._labels is None:
            raise InputError(
                f"To fit or score {self.name}, pass `labels=`: a table with the columns "
                f"trip_id and {self.scored}."
            )
        ids = data.trips.ids.cast(pl.String).to_frame()
        return ids.join(self._labels, "trip_id", "left", maintain_order="left")["label"]

    def _questions(self, data: Dataset) -> Questions:
        visible, trips, matched = self.definition.visible, data.trips, data.matched
        tracks = None
        if "fixes" in visible:
            start = trips.departure if "times" in visible else trips.departure * np.nan
            bare = anonymous_matches(matched)
            time = trips.time - np.repeat(start, trips.fix_counts)
            row_start = np.repeat(start, matched.routes.counts)
            tracks = replace(
                bare,
                trips=replace(bare.trips, time=time, departure=start * 0),
                enter=matched.enter - row_start,
                exit=matched.exit - row_start,
            )
        departure = trips.departure if "departure" in visible else trips.departure * np.nan
        return Questions(data.city, matched.routes, tracks, departure, trips.timezone)

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[Questions]:
        table, rows = statuses(data, self._unanswerable(data))
        return QuestionSet(table, self._questions(data.take(rows)))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, pl.Series]:
        return Protocol("", self._questions(data), self._truth(data), np.arange(len(data)))

    def errors(
        self, protocol: Protocol[Questions, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """A missing choice is wrong, and a missing number as wrong as its range allows."""
        given, actual = predictions[self.scored], protocol.answers
        if self.higher_is_better:
            return pl.DataFrame({"actual": actual, "correct": given.eq_missing(actual)})
        low, high = self.field.bounds
        worst = pl.Series(np.maximum(actual.to_numpy() - low, high - actual.to_numpy()))
        error = (given - actual).abs().zip_with(given.is_not_null(), worst)
        return pl.DataFrame({"actual": actual, "error": error})

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        values = (
            100.0 * errors["correct"].to_numpy()
            if self.higher_is_better
            else errors["error"].to_numpy()
        )
        return {self.headline: float(values.mean())}

    def baselines(
        self, training: TrainingData[Questions, pl.Series]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        known = self._truth(training.train)
        name, usual = (
            ("commonest answer", known.mode().min())
            if self.higher_is_better
            else ("median answer", known.median())
        )
        return {name: lambda asked: pl.DataFrame({self.scored: [usual] * len(asked)})}
