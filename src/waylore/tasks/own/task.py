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
from waylore.tasks.base import Asked, Faults, Protocol, Request, Task, TrainingData, sift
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
        self.definition, self.text = read_definition(path)
        self.name = self.definition.name
        self.scored, self.field = next(iter(self.definition.answer.items()))
        self.higher_is_better = self.field.type != "number"
        self.headline = "accuracy_pct" if self.higher_is_better else "mae"
        self._labels = None if labels is None else read_labels(labels, self.scored, self.field)

    def faults(self, data: Dataset) -> Faults:
        return {"no label": self._truth(data).is_null().to_numpy(), **self._unanswerable(data)}

    def _unanswerable(self, data: Dataset) -> Faults:
        faults = {"fewer than two fixes": data.trips.fix_counts < 2}
        if "fixes" not in self.definition.visible:
            faults["not wholly matched"] = ~data.matched.whole
        return faults

    def _truth(self, data: Dataset) -> pl.Series:
        if self._labels is None:
            raise InputError(
                f"To fit or score {self.name}, pass --labels: a table with the columns "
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

    def ask(self, data: Dataset, request: Request) -> Asked[Questions]:
        table, rows = sift(data, self._unanswerable(data))
        return Asked(table, self._questions(data.take(rows)))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, pl.Series]:
        return Protocol("", self._questions(data), self._truth(data), np.arange(len(data)))

    def errors(
        self, exam: Protocol[Questions, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """A missing choice is wrong, and a missing number as wrong as its range allows."""
        given, actual = predictions[self.scored], exam.answers
        if self.higher_is_better:
            return pl.DataFrame({self.headline: 100.0 * given.eq_missing(actual).cast(pl.Float64)})
        low, high = self.field.bounds
        worst = pl.Series(np.maximum(actual.to_numpy() - low, high - actual.to_numpy()))
        return pl.DataFrame(
            {self.headline: (given - actual).abs().zip_with(given.is_not_null(), worst)}
        )

    def metrics(self, marks: pl.DataFrame) -> dict[str, float]:
        return {self.headline: float(marks[self.headline].to_numpy().mean())}

    def baselines(
        self, history: TrainingData[Questions, pl.Series]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        known = self._truth(history.train)
        name, usual = (
            ("commonest answer", known.mode().min())
            if self.higher_is_better
            else ("median answer", known.median())
        )
        return {name: lambda asked: pl.DataFrame({self.scored: [usual] * len(asked)})}
