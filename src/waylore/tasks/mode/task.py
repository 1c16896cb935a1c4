"""The questions, answers and metrics. A question is one leg, without its label, user or id."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints, f1_by_label
from waylore._core.options import option
from waylore.city import City
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Split,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.mode.labels import labelled_legs, split_by_user
from waylore.tasks.mode.legs import find_legs
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

MODES = ("walk", "bike", "bus", "car", "train")
_GEOLIFE_FEWEST_FIXES = 20


@dataclass(frozen=True)
class ModeOptions(TaskOptions):
    """Whether each track is one leg."""

    legs: bool = option(False, "Cut tracks into legs first.")

    @property
    def cuts_logs(self) -> bool:
        return not self.legs


@dataclass(frozen=True, eq=False)
class Questions:
    """Legs of two or more timed fixes, numbered in order, and the map if there is one."""

    legs: Trips
    map: City | None

    def __len__(self) -> int:
        return len(self.legs)


def _questions(data: Dataset, starts: Ints, counts: Ints) -> Questions:
    trips = data.trips
    offsets, fixes = ragged.spans(starts, counts)
    table = pl.DataFrame({"trip_id": np.arange(len(starts))})
    columns = trips.lon[fixes], trips.lat[fixes], trips.time[fixes]
    return Questions(Trips(table, offsets, *columns, trips.time[starts], trips.timezone), data.map)


def _unanswerable(trips: Trips) -> Exclusions:
    return {"fewer than two fixes": trips.fix_counts < 2, "no times": ~(trips.duration_s > 0)}


def mode_errors(actual: pl.Series, predicted: pl.Series) -> pl.DataFrame:
    """The true and the predicted modes, as numbers that stand for the same modes in both."""
    both = pl.concat([actual.cast(pl.String), predicted.cast(pl.String)])
    numbers = both.rank("dense").fill_null(0)
    true, said = numbers[: len(actual)], numbers[len(actual) :]
    return pl.DataFrame(
        {"actual": actual, "correct": true == said, "_actual": true, "_predicted": said}
    )


class Mode(Task[Questions, pl.Series]):
    """Predictions have `mode` and its `probability`."""

    name = "mode"
    headline = "accuracy_pct"
    higher_is_better = True
    needs_map = False
    columns = ("mode",)
    options = ModeOptions
    fewest_trips = 10
    report_text = ReportText(
        "Travel mode",
        "Legs labelled correctly",
        "The travel mode is right for {} of legs.",
        "{:.1f}%",
        "The baseline always names the commonest mode.",
        on_first_screen=True,
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        trips = data.trips
        legs = labelled_legs(trips)
        labelled = np.bincount(legs.trip, minlength=len(trips)) > 0
        exclusions = {**_unanswerable(trips), "no mode label": ~labelled}
        # Scores on GeoLife can be compared with others' only if the same legs are left out.
        if trips.reading.inferred.get("layout", "").startswith("GeoLife"):
            usual = legs.trip[legs.mode.is_in(MODES).to_numpy()]
            exclusions["in a rare mode"] = np.bincount(usual, minlength=len(trips)) == 0
            exclusions[f"under {_GEOLIFE_FEWEST_FIXES} fixes"] = (
                trips.fix_counts < _GEOLIFE_FEWEST_FIXES
            )
        return exclusions

    def split(self, data: Dataset, test_share: float, seed: int) -> Split:
        return split_by_user(data.trips, test_share, seed)

    def ask(self, data: Dataset, options: ModeOptions) -> QuestionSet[Questions]:
        trips = data.trips
        table, rows = statuses(data, _unanswerable(trips))
        if not options.legs:
            return QuestionSet(table, _questions(data, trips.offsets[rows], trips.fix_counts[rows]))
        usable = data.with_trips(trips.take(rows))
        legs, time = find_legs(usable.trips), usable.trips.time
        found = pl.DataFrame(
            {
                "row": rows[legs.trip],
                "leg": np.arange(len(legs.trip)) - np.searchsorted(legs.trip, legs.trip) + 1,
                "start": as_datetimes(time[legs.start]),
                "end": as_datetimes(time[legs.start + legs.fixes - 1]),
                "fixes": legs.fixes,
                "ended_by": legs.ended_by,
            }
        )
        status = pl.col("status")
        still = (status == OK) & pl.col("leg").is_null()
        table = (
            table.with_columns(row=np.arange(len(table)))
            .join(found, "row", "left", maintain_order="left_right")
            .with_columns(
                status=pl.when(still).then(pl.lit("only stays and gaps")).otherwise(status)
            )
        )
        return QuestionSet(table.drop("row"), _questions(usable, legs.start, legs.fixes))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, pl.Series]:
        legs = labelled_legs(data.trips)
        return Protocol("", _questions(data, legs.start, legs.fixes), legs.mode, legs.trip)

    def errors(
        self, protocol: Protocol[Questions, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        return mode_errors(protocol.answers, predictions["mode"])

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        actual, predicted = errors["_actual"].to_numpy(), errors["_predicted"].to_numpy()
        f1, legs = f1_by_label(actual, predicted)
        return {
            "accuracy_pct": float(100 * np.sum(actual == predicted) / len(errors)),
            "macro_f1": float(f1.mean()),
            "weighted_f1": float(np.average(f1, weights=legs)),
        }

    def baselines(
        self, training: TrainingData[Questions, pl.Series]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        shares = training.train_set.answers.value_counts(name="probability", normalize=True)
        commonest = shares.sort("probability", "mode", descending=[True, False]).head(1)
        return {"commonest mode": lambda asked: commonest[np.zeros(len(asked), np.int64)]}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        legs = labelled_legs(data.trips)
        return [legs.mode, pl.Series(legs.start), pl.Series(legs.fixes)]


TASK = Mode()
