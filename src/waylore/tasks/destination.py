"""Where a trip will end, given the trip so far.

A prefix is matched alone: a match of the whole trip chooses its roads knowing where they lead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection, distance_m
from waylore.matching import MatchedTrips
from waylore.tasks.base import Asked, Faults, Protocol, Request, Task, TrainingData, sift
from waylore.tasks.dataset import Dataset
from waylore.tasks.shortlist import LENGTH, NOTHING, Shortlist, accuracies
from waylore.trips import Trips

Horizon: TypeAlias = Literal["near", "any"]
HORIZONS: tuple[Horizon, ...] = ("near", "any")

HIDDEN_FIXES = 5
_MAIN_EXAM = "last 5 fixes hidden"
_SHOWN_PCT = {"at 30%": 30, "at 50%": 50, "at 70%": 70}
_NEIGHBOURS = 200
_COLUMNS = [(f"segment_id_{n}", f"probability_{n}") for n in range(1, LENGTH + 1)]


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


def any_stage_exam(data: Dataset, seed: int) -> Protocol[Questions, Ends]:
    """Each trip cut at a random fix: what an engine learns the horizon "any" from."""
    return _exam("any stage", data, _shown(data.trips, "any", seed), "any")


def _shown(trips: Trips, horizon: Horizon, seed: int) -> Ints:
    if horizon == "near":
        return trips.fix_counts - HIDDEN_FIXES
    return np.asarray(np.random.default_rng(seed).integers(1, trips.fix_counts))


def _cut(trips: Trips, shown: Ints) -> Trips:
    return trips.select(np.arange(len(trips)), *ragged.spans(trips.offsets[:-1], shown))


def _exam(name: str, data: Dataset, shown: Ints, horizon: Horizon) -> Protocol[Questions, Ends]:
    questions = Questions(data.with_trips(_cut(data.trips, shown)).matched, horizon)
    return Protocol(name, questions, Ends.of(data.matched), np.arange(len(data)))


def _stay_put(questions: Questions) -> pl.DataFrame:
    here = Ends.of(questions.prefixes)
    return as_predictions(here.lon, here.lat, Shortlist.of_votes(here.segment_id[:, None], 1.0))


def _nearest_prefixes(
    history: TrainingData[Questions, Ends], horizon: Horizon
) -> Callable[[Trips], pl.DataFrame]:
    """A vote among the prefixes that start and stop nearest to this one."""
    from scipy.spatial import KDTree

    ends, whole = Ends.of(history.train.matched), history.train.trips
    frame = LocalProjection.around(ends.lon, ends.lat)

    def places(trips: Trips) -> Floats:
        start = frame.to_metres(trips.at_start(trips.lon), trips.at_start(trips.lat))
        stop = frame.to_metres(trips.at_end(trips.lon), trips.at_end(trips.lat))
        return np.column_stack([*start, *stop])

    tree = KDTree(places(_cut(whole, _shown(whole, horizon, history.seed))))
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
    protocol_names = (_MAIN_EXAM, *_SHOWN_PCT)
    options = ("horizon",)

    def faults(self, data: Dataset) -> Faults:
        return {"fewer than six fixes": data.trips.fix_counts <= HIDDEN_FIXES}

    def ask(self, data: Dataset, request: Request) -> Asked[Questions]:
        faults = {
            "no fixes": data.trips.fix_counts == 0,
            "no fix near a road": ragged.sums(data.matched.fixes.row >= 0, data.trips.offsets) == 0,
        }
        table, rows = sift(data, faults)
        return Asked(table, Questions(data.take(rows).matched, request.horizon))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Questions, Ends]:
        if name is None or name == _MAIN_EXAM:
            return _exam(_MAIN_EXAM, data, _shown(data.trips, "near", seed), "near")
        return _exam(name, data, (data.trips.fix_counts * _SHOWN_PCT[name] + 50) // 100, "any")

    def errors(self, exam: Protocol[Questions, Ends], predictions: pl.DataFrame) -> pl.DataFrame:
        lon, lat, segment_id = exam.answers
        error_m = distance_m(lon, lat, predictions["lon"].to_numpy(), predictions["lat"].to_numpy())
        # No answer is as bad as one that points the opposite way: twice as far off as staying put.
        here = Ends.of(exam.questions.prefixes)
        error_m = np.where(np.isnan(error_m), 2 * distance_m(lon, lat, here.lon, here.lat), error_m)
        marks = Shortlist.of_columns(predictions, _COLUMNS).marks(segment_id)
        return marks.with_columns(error_m=error_m)

    def metrics(self, marks: pl.DataFrame) -> dict[str, float]:
        error_m = marks["error_m"].to_numpy()
        errors = {"mean_error_m": error_m.mean(), "median_error_m": np.median(error_m)}
        return {name: float(value) for name, value in errors.items()} | accuracies(marks)

    def baselines(
        self, history: TrainingData[Questions, Ends]
    ) -> dict[str, Callable[[Questions], pl.DataFrame]]:
        voter = cache(lambda horizon: _nearest_prefixes(history, horizon))
        return {
            "staying put": _stay_put,
            "nearest prefixes": lambda asked: voter(asked.horizon)(asked.prefixes.trips),
        }

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        lon, lat = (first[axis] * (1 - weight) + second[axis] * weight for axis in ("lon", "lat"))
        ours, theirs = (Shortlist.of_columns(frame, _COLUMNS) for frame in (first, second))
        return as_predictions(lon.to_numpy(), lat.to_numpy(), ours.mixed(theirs, weight))


TASK = Destination()
