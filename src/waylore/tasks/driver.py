"""Who drove a whole trip, of the drivers seen in training."""

from collections.abc import Callable
from math import isqrt

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints, f1_by_label
from waylore._core.geometry import LocalProjection
from waylore.matching import MatchedTrips
from waylore.tasks.base import (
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
from waylore.tasks.shortlist import LENGTH, NOTHING, Shortlist, accuracies
from waylore.tasks.tracks import anonymous_matches
from waylore.trips import Trips
from waylore.trips.clock import local_time

_NEIGHBOURS = 200
_METRES_PER_HOUR = 400
"""How far apart two trips an hour apart are, for the nearest-trips baseline."""
_COLUMNS = [("driver", "probability")] + [
    (f"driver_{n}", f"probability_{n}") for n in range(2, LENGTH + 1)
]


def roster(drivers: pl.Series) -> pl.Series:
    """Each driver once, in an order that does not depend on that of the trips."""
    distinct = drivers.drop_nulls().unique()
    return distinct.gather(distinct.cast(pl.String).arg_sort()).rename("driver")


def numbers(drivers: pl.Series, known: pl.Series) -> Ints:
    """Positions in a roster; NOTHING for others. 7 in one file is "7" in another."""
    places = pl.Series(np.arange(len(known)))
    text = drivers.cast(pl.String).replace_strict(known.cast(pl.String), places, default=NOTHING)
    return text.cast(pl.Int64).to_numpy()


def as_predictions(known: pl.Series, likeliest: Shortlist) -> pl.DataFrame:
    """The frame that every engine answers with, from positions in its roster."""
    columns = likeliest.columns(_COLUMNS)
    return pl.DataFrame(columns | {name: known.gather(columns[name]) for name, _ in _COLUMNS})


def _named(predictions: pl.DataFrame) -> pl.Series:
    return pl.concat([predictions[name] for name, _ in _COLUMNS if name in predictions])


def _shortlist(predictions: pl.DataFrame, known: pl.Series) -> Shortlist:
    numbered = {
        name: numbers(predictions[name], known) for name, _ in _COLUMNS if name in predictions
    }
    return Shortlist.of_columns(predictions.with_columns(**numbered), _COLUMNS)


def _place_and_hour(trips: Trips, frame: LocalProjection) -> Floats:
    start = frame.to_metres(trips.at_start(trips.lon), trips.at_start(trips.lat))
    angle = local_time(trips.departure, trips.timezone).hour * (np.pi / 12)
    dial = np.nan_to_num([np.cos(angle), np.sin(angle)]) * (_METRES_PER_HOUR * 12 / np.pi)
    return np.column_stack([*start, *dial])


class Driver(Task[MatchedTrips, pl.Series]):
    """Predictions have `driver` and `probability`, then `driver_2`, `probability_2` up to 5."""

    name = "driver"
    headline = "acc1_pct"
    higher_is_better = True
    columns = ("driver",)
    report_text = ReportText(
        "Driver",
        "Named at the first try",
        "The driver is named correctly for {} of trips.",
        "{:.1f}%",
        "Nearest trips is a vote among earlier trips that started close by, at a similar hour.",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        table = data.trips.table
        if "driver" not in table.columns:
            return {"no driver column": np.ones(len(data), bool)}
        unnamed, empty = table["driver"].is_null().to_numpy(), data.trips.fix_counts == 0
        alone = table["driver"].filter(~unnamed & ~empty).n_unique() < 2
        return {
            "no driver": unnamed,
            "no fixes": empty,
            "all by one driver": np.full(len(data), alone),
        }

    def split(self, data: Dataset, test_share: float, seed: int) -> Split:
        """With no test share, half of each driver's trips train, so that a newcomer is known."""
        split = super().split(data, test_share, seed)
        if test_share:
            return split
        order = np.append(split.train, split.validation)
        drivers = data.trips.table[order].select("driver")
        later = (2 * pl.int_range(pl.len()) >= pl.len()).over("driver")
        held = drivers.select(later).to_series().to_numpy() & np.isin(order, split.validation)
        return Split(order[~held], order[held], split.test) if held.any() else split

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[MatchedTrips]:
        table, rows = statuses(data, {"no fixes": data.trips.fix_counts == 0})
        return QuestionSet(table, anonymous_matches(data.take(rows).matched))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[MatchedTrips, pl.Series]:
        return Protocol(
            "", anonymous_matches(data.matched), data.trips.table["driver"], np.arange(len(data))
        )

    def errors(
        self, protocol: Protocol[MatchedTrips, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        known = roster(
            pl.concat([protocol.answers.cast(pl.String), _named(predictions).cast(pl.String)])
        )
        actual, likeliest = numbers(protocol.answers, known), _shortlist(predictions, known)
        return likeliest.hits(actual).with_columns(
            actual=protocol.answers, _actual=actual, _predicted=likeliest.labels[:, 0]
        )

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        f1, _ = f1_by_label(errors["_actual"].to_numpy(), errors["_predicted"].to_numpy())
        return accuracies(errors) | {"macro_f1": float(f1.mean())}

    def baselines(
        self, training: TrainingData[MatchedTrips, pl.Series]
    ) -> dict[str, Callable[[MatchedTrips], pl.DataFrame]]:
        from scipy.spatial import KDTree

        trips = training.train.trips
        known = roster(trips.table["driver"])
        driver = numbers(trips.table["driver"], known)
        busiest = Shortlist.of_votes(driver[None], 1 / len(driver))
        frame = LocalProjection.around(trips.lon, trips.lat)
        tree = KDTree(_place_and_hour(trips, frame))
        count = min(_NEIGHBOURS, isqrt(len(trips)))

        def commonest(asked: MatchedTrips) -> pl.DataFrame:
            return as_predictions(known, busiest)[np.zeros(len(asked), np.int64)]

        def nearest(asked: MatchedTrips) -> pl.DataFrame:
            near = tree.query(_place_and_hour(asked.trips, frame), count)[1].reshape(-1, count)
            return as_predictions(known, Shortlist.of_votes(driver[near], 1 / count))

        return {"commonest driver": commonest, "nearest trips": nearest}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        return [data.trips.table["driver"]]

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        known = roster(pl.concat([_named(first), _named(second)]))
        mixed = _shortlist(first, known).mixed(_shortlist(second, known), weight)
        return as_predictions(known, mixed)


TASK = Driver()
