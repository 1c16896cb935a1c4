"""Driver identification: which of the drivers seen in training drove a trip, if any did."""

from collections.abc import Callable
from math import isqrt

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints, f1_by_label
from waylore._core.geometry import LocalProjection
from waylore.matching import MatchedTrips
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
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK, accuracies
from waylore.tasks.tracks import anonymous_matches, endpoints_m
from waylore.trips import Trips

_NEIGHBOURS = 200
_METRES_PER_HOUR = 400
"""The distance that an hour between departures adds, in the nearest-trips baseline."""
UNKNOWN_DRIVER = "unknown driver"
_UNKNOWN = "probability_unknown"
_COLUMNS = [("driver", "probability")] + [
    (f"driver_{n}", f"probability_{n}") for n in range(2, TOP_K + 1)
]


def distinct_drivers(drivers: pl.Series) -> pl.Series:
    """Each driver once, in an order that does not depend on that of the trips."""
    distinct = drivers.drop_nulls().unique()
    return distinct.gather(distinct.cast(pl.String).arg_sort()).rename("driver")


def encode_drivers(drivers: pl.Series, known: pl.Series) -> Ints:
    """Positions in `known`, or NO_LABEL. Compared as text, since files differ in their types."""
    codes = pl.Series(np.arange(len(known)))
    text = drivers.cast(pl.String).replace_strict(known.cast(pl.String), codes, default=NO_LABEL)
    return text.cast(pl.Int64).to_numpy()


def as_predictions(
    known: pl.Series, likeliest: TopK, unknown: Floats | None = None
) -> pl.DataFrame:
    """The frame of predictions that every engine returns, from positions in `known`.

    `unknown` is the chance of a driver who is not in `known`; `likeliest` shares the rest.
    """
    if unknown is not None:
        scaled = likeliest._replace(probability=likeliest.probability * (1 - unknown[:, None]))
        return as_predictions(known, scaled).with_columns(pl.Series(_UNKNOWN, unknown))
    columns = likeliest.columns(_COLUMNS)
    return pl.DataFrame(columns | {name: known.gather(columns[name]) for name, _ in _COLUMNS})


def _predicted_drivers(predictions: pl.DataFrame) -> pl.Series:
    return pl.concat([predictions[name] for name, _ in _COLUMNS if name in predictions])


def _top_k(predictions: pl.DataFrame, known: pl.Series) -> TopK:
    encoded = {
        name: encode_drivers(predictions[name], known)
        for name, _ in _COLUMNS
        if name in predictions
    }
    return TopK.of_columns(predictions.with_columns(**encoded), _COLUMNS)


def _if_known(predictions: pl.DataFrame, known: pl.Series) -> TopK:
    """The probabilities given that the driver is one of those seen in training."""
    found = _top_k(predictions, known)
    if _UNKNOWN not in predictions:
        return found
    rest = (1 - predictions[_UNKNOWN].to_numpy()[:, None]).clip(1e-12)
    return found._replace(probability=found.probability / rest)


def _place_and_hour(trips: Trips, frame: LocalProjection) -> Floats:
    angle = trips.local_time(trips.departure).hour * (np.pi / 12)
    hour = np.nan_to_num([np.cos(angle), np.sin(angle)]) * (_METRES_PER_HOUR * 12 / np.pi)
    return np.column_stack([endpoints_m(trips, frame)[:, :2], *hour])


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
        """With no test set, at least half of each driver's trips train, so that all are learnt."""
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
        known = distinct_drivers(
            pl.concat(
                [protocol.answers.cast(pl.String), _predicted_drivers(predictions).cast(pl.String)]
            )
        )
        actual, likeliest = encode_drivers(protocol.answers, known), _top_k(predictions, known)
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
        known = distinct_drivers(trips.table["driver"])
        driver = encode_drivers(trips.table["driver"], known)
        prior = TopK.of_votes(driver[None], 1 / len(driver))
        frame = LocalProjection.around(trips.lon, trips.lat)
        tree = KDTree(_place_and_hour(trips, frame))
        count = min(_NEIGHBOURS, isqrt(len(trips)))

        def commonest(asked: MatchedTrips) -> pl.DataFrame:
            return as_predictions(known, prior)[np.zeros(len(asked), np.int64)]

        def nearest(asked: MatchedTrips) -> pl.DataFrame:
            near = tree.query(_place_and_hour(asked.trips, frame), count)[1].reshape(-1, count)
            return as_predictions(known, TopK.of_votes(driver[near], 1 / count))

        return {"commonest driver": commonest, "nearest trips": nearest}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        return [data.trips.table["driver"]]

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        known = distinct_drivers(pl.concat([_predicted_drivers(first), _predicted_drivers(second)]))
        mixed = _if_known(first, known).mixed(_if_known(second, known), weight)
        unknown = [one[_UNKNOWN].to_numpy() for one in (first, second) if _UNKNOWN in one]
        if not unknown:
            return as_predictions(known, mixed)
        return as_predictions(known, mixed, unknown[0] * (1 - weight) + unknown[-1] * weight)

    def present(self, table: pl.DataFrame, options: TaskOptions, data: Dataset) -> pl.DataFrame:
        if _UNKNOWN not in table:
            return table
        is_unknown = (pl.col(_UNKNOWN) > pl.col("probability")) & (pl.col("status") == OK)
        return table.with_columns(
            status=pl.when(is_unknown).then(pl.lit(UNKNOWN_DRIVER)).otherwise("status")
        )


TASK = Driver()
