"""Where a trip will end, given the trip so far.

A prefix is matched alone: a match of the whole trip chooses its roads knowing where they lead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection, distance_m
from waylore._core.options import option
from waylore.matching import MatchedTrips
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportModel,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    TripDetails,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.shortlist import LENGTH, NOTHING, Shortlist, accuracies
from waylore.trips import Trips

Horizon: TypeAlias = Literal["near", "any"]
HORIZONS: tuple[Horizon, ...] = ("near", "any")

HIDDEN_FIXES = 5
_MAIN_PROTOCOL = "last 5 fixes hidden"
_SHOWN_PCT = {"at 30%": 30, "at 50%": 50, "at 70%": 70}
_NEIGHBOURS = 200
_FEWEST_FIXES_TO_HALVE = 4
"""For half of a trip to have a direction."""
_COLUMNS = [(f"segment_id_{n}", f"probability_{n}") for n in range(1, LENGTH + 1)]


@dataclass(frozen=True)
class DestinationOptions(TaskOptions):
    """How far the trips have got."""

    horizon: Horizon = option(
        "near", "About five fixes from the end, or at any stage.", choices=HORIZONS
    )

    @property
    def assumption(self) -> str | None:
        if self.horizon == "any":
            return None
        return (
            "Assuming that each trip is about five fixes from its end. "
            'For trips at an unknown stage, use `horizon="any"`.'
        )


@dataclass(frozen=True, eq=False)
class Questions:
    """Trips so far, each with a fix or more."""

    prefixes: MatchedTrips
    horizon: Horizon
    """About five fixes from the end, or at an unknown stage."""

    def __len__(self) -> int:
        return len(self.prefixes)


class Ends(NamedTuple):
    """The last fix of each trip."""

    lon: Floats
    lat: Floats
    segment_id: Ints
    """NOTHING if it is on no road; no answer is then right."""

    @classmethod
    def of(cls, matched: MatchedTrips) -> "Ends":
        trips = matched.trips
        last = trips.offsets[1:] - 1
        ids = np.append(matched.city.network.segment_id, NOTHING)
        return cls(trips.lon[last], trips.lat[last], ids[matched.fix_segments[last]])


def as_predictions(lon: Floats, lat: Floats, segment_ids: Shortlist) -> pl.DataFrame:
    """The frame that every engine answers with."""
    return pl.DataFrame({"lon": lon, "lat": lat, **segment_ids.columns(_COLUMNS)})


def any_stage_protocol(data: Dataset, seed: int) -> Protocol[Questions, Ends]:
    """Each trip cut at a random fix: what an engine learns the horizon "any" from."""
    return _protocol("any stage", data, _shown(data.trips, "any", seed), "any")


def _shown(trips: Trips, horizon: Horizon, seed: int) -> Ints:
    if horizon == "near":
        return trips.fix_counts - HIDDEN_FIXES
    return np.asarray(np.random.default_rng(seed).integers(1, trips.fix_counts))


def _cut(trips: Trips, shown: Ints) -> Trips:
    return trips.select(np.arange(len(trips)), *ragged.spans(trips.offsets[:-1], shown))


def _protocol(name: str, data: Dataset, shown: Ints, horizon: Horizon) -> Protocol[Questions, Ends]:
    questions = Questions(data.with_trips(_cut(data.trips, shown)).matched, horizon)
    return Protocol(name, questions, Ends.of(data.matched), np.arange(len(data)))


def _stay_put(questions: Questions) -> pl.DataFrame:
    here = Ends.of(questions.prefixes)
    return as_predictions(here.lon, here.lat, Shortlist.of_votes(here.segment_id[:, None], 1.0))


def _nearest_prefixes(
    training: TrainingData[Questions, Ends], horizon: Horizon
) -> Callable[[Trips], pl.DataFrame]:
    """A vote among the prefixes that start and stop nearest to this one."""
    from scipy.spatial import KDTree

    ends, whole = Ends.of(training.train.matched), training.train.trips
    frame = LocalProjection.around(ends.lon, ends.lat)

    def places(trips: Trips) -> Floats:
        start = frame.to_metres(trips.at_start(trips.lon), trips.at_start(trips.lat))
        stop = frame.to_metres(trips.at_end(trips.lon), trips.at_end(trips.lat))
        return np.column_stack([*start, *stop])

    tree = KDTree(places(_cut(whole, _shown(whole, horizon, training.seed))))
    count = min(_NEIGHBOURS, len(whole))

    def vote(prefixes: Trips) -> pl.DataFrame:
        near = tree.query(places(prefixes), count)[1].reshape(-1, count)
        lon, lat = (np.median(axis[near], axis=1) for axis in (ends.lon, ends.lat))
        return as_predictions(lon, lat, Shortlist.of_votes(ends.segment_id[near], 1 / count))

    return vote


class Destination(Task[Questions, Ends]):
    """Predictions have `lon`, `lat`, and `segment_id_1`, `probability_1` and so on up to 5."""

    name = "destination"
    headline = "mean_error_m"
    higher_is_better = False
    protocol_names = (_MAIN_PROTOCOL, *_SHOWN_PCT)
    columns = ("lon", "lat")
    options = DestinationOptions
    asks_finished_trips = False
    report_text = ReportText(
        "Destination",
        "Mean error with the last five fixes hidden",
        "Five fixes from the end, the destination is guessed {} off on average.",
        "{:,.0f} m",
        "Staying put guesses the last fix shown. Nearest prefixes is a vote among earlier trips "
        "that started and had got to about the same places.",
        on_first_screen=True,
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"fewer than six fixes": data.trips.fix_counts <= HIDDEN_FIXES}

    def ask(self, data: Dataset, options: DestinationOptions) -> QuestionSet[Questions]:
        exclusions = {
            "no fixes": data.trips.fix_counts == 0,
            "no fix near a road": ragged.sums(data.matched.fixes.row >= 0, data.trips.offsets) == 0,
        }
        table, rows = statuses(data, exclusions)
        return QuestionSet(table, Questions(data.take(rows).matched, options.horizon))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, Ends]:
        if name is None or name == _MAIN_PROTOCOL:
            return _protocol(_MAIN_PROTOCOL, data, _shown(data.trips, "near", seed), "near")
        return _protocol(name, data, (data.trips.fix_counts * _SHOWN_PCT[name] + 50) // 100, "any")

    def errors(
        self, protocol: Protocol[Questions, Ends], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        lon, lat, segment_id = protocol.answers
        error_m = distance_m(lon, lat, predictions["lon"].to_numpy(), predictions["lat"].to_numpy())
        # No answer is as bad as one that points the opposite way: twice as far off as staying put.
        here = Ends.of(protocol.questions.prefixes)
        error_m = np.where(np.isnan(error_m), 2 * distance_m(lon, lat, here.lon, here.lat), error_m)
        hits = Shortlist.of_columns(predictions, _COLUMNS).hits(segment_id)
        return hits.with_columns(actual_lon=lon, actual_lat=lat, error_m=error_m)

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        error_m = errors["error_m"].to_numpy()
        scores = {"mean_error_m": error_m.mean(), "median_error_m": np.median(error_m)}
        return {name: float(value) for name, value in scores.items()} | accuracies(errors)

    def baselines(
        self, training: TrainingData[Questions, Ends]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        voter = cache(lambda horizon: _nearest_prefixes(training, horizon))
        return {
            "staying put": _stay_put,
            "nearest prefixes": lambda asked: voter(asked.horizon)(asked.prefixes.trips),
        }

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        lon, lat = (first[axis] * (1 - weight) + second[axis] * weight for axis in ("lon", "lat"))
        ours, theirs = (Shortlist.of_columns(frame, _COLUMNS) for frame in (first, second))
        return as_predictions(lon.to_numpy(), lat.to_numpy(), ours.mixed(theirs, weight))

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        """The destination as predicted from the first half of each trip, matched alone."""
        trips, rows = details.data.trips, details.rows
        if not models or (basis := models[0].basis) is None:
            unfitted = "No destination model could be fitted."
            details.destination_basis = dict.fromkeys(rows.tolist(), unfitted)
            return
        rows = rows[trips.fix_counts[rows] >= _FEWEST_FIXES_TO_HALVE]
        if len(rows):
            shown = trips.fix_counts[rows] // 2
            prefixes = details.data.with_trips(_cut(trips.take(rows), shown))
            answers = models[0].predict(prefixes, DestinationOptions("any"))
            answers = answers.with_columns(row=rows, shown=shown).filter(status=OK)
            details.destinations = {one["row"]: one for one in answers.iter_rows(named=True)}
        unasked = "The first half of this trip is too short, or too far from a road, to ask from."
        details.destination_basis = {
            row: text if row in details.destinations else unasked for row, text in basis.items()
        }


TASK = Destination()
