"""Where a trip will end, given the trip so far.

A prefix is matched on its own, because a match of the whole trip would leak the later fixes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, percent
from waylore._core.geometry import METRES_PER_DEGREE, LocalProjection, distance_m
from waylore._core.options import option
from waylore.city.model import City, segment_numbers
from waylore.city.routes import locate
from waylore.matching import MatchedTrips
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.cards import CardPart, Entry, Overlay, Pin, ReportModel, TripDetails
from waylore.tasks.dataset import Dataset
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK, accuracies
from waylore.tasks.tracks import endpoints_m
from waylore.trips import Trips

Horizon: TypeAlias = Literal["near", "any"]
HORIZONS: tuple[Horizon, ...] = ("near", "any")

HIDDEN_FIXES = 5
_MAIN_PROTOCOL = "last 5 fixes hidden"
_SHOWN_PCT = {"at 30%": 30, "at 50%": 50, "at 70%": 70}
_RATE_FACTOR = 3.0
"""A trip whose fixes are so many times closer or further apart is unlike the training trips."""
_NEIGHBOURS = 200
_REGION_M = 500
_FEWEST_FIXES_TO_HALVE = 4
"""With fewer, the first half of a trip has no direction."""
_LEAST_LISTED_PROBABILITY = 0.001
"""A report lists no less likely road, as when a trip has left the map."""
RANK_COLUMNS = [(f"segment_id_{n}", f"probability_{n}") for n in range(1, TOP_K + 1)]


@dataclass(frozen=True)
class DestinationOptions(TaskOptions):
    """The stage that the trips have reached."""

    horizon: Horizon = option(
        "near", "About five fixes from the end, or at any stage.", choices=HORIZONS
    )

    interval_s: float | None = None
    """The usual time between the fixes of the model's training trips."""

    any_rate: bool = False
    """Ask about trips as they are, whatever their sampling rate."""

    def for_model(self, facts: Mapping[str, Any]) -> Self:
        return self if self.any_rate else replace(self, interval_s=facts.get("interval_s"))

    @property
    def assumption(self) -> str | None:
        if self.horizon == "any":
            return None
        return (
            "Assuming that each trip is about five fixes from its end. "
            'For trips at an unknown stage, use `horizon="any"`.'
        )


@dataclass(frozen=True, eq=False)
class DestinationQuestions:
    """Prefixes of trips, each with at least one fix."""

    prefixes: MatchedTrips
    horizon: Horizon

    def __len__(self) -> int:
        return len(self.prefixes)


class TripEnds(NamedTuple):
    """The last fix of each trip."""

    lon: Floats
    lat: Floats
    segment_id: Ints
    """NO_LABEL if it is on no road; no answer is then right."""

    @classmethod
    def of(cls, matched: MatchedTrips) -> "TripEnds":
        trips = matched.trips
        last = trips.offsets[1:] - 1
        ids = np.append(matched.city.network.segment_id, NO_LABEL)
        return cls(trips.lon[last], trips.lat[last], ids[matched.fix_segments[last]])


def as_predictions(lon: Floats, lat: Floats, segment_ids: TopK) -> pl.DataFrame:
    """The frame of predictions that every engine returns."""
    return pl.DataFrame({"lon": lon, "lat": lat, **segment_ids.columns(RANK_COLUMNS)})


def any_stage_protocol(data: Dataset, seed: int) -> Protocol[DestinationQuestions, TripEnds]:
    """Each trip cut at a random fix: the training set for the horizon `any`."""
    return _protocol("any stage", data, _shown_counts(data.trips, "any", seed), "any")


def _shown_counts(trips: Trips, horizon: Horizon, seed: int) -> Ints:
    if horizon == "near":
        return trips.fix_counts - HIDDEN_FIXES
    return np.asarray(np.random.default_rng(seed).integers(1, trips.fix_counts))


def _prefixes(trips: Trips, shown: Ints) -> Trips:
    so_far = trips.select(np.arange(len(trips)), *ragged.spans(trips.offsets[:-1], shown))
    return replace(
        so_far, table=so_far.table.drop("destination_lon", "destination_lat", strict=False)
    )


def _protocol(
    name: str, data: Dataset, shown: Ints, horizon: Horizon
) -> Protocol[DestinationQuestions, TripEnds]:
    questions = DestinationQuestions(data.with_trips(_prefixes(data.trips, shown)).matched, horizon)
    return Protocol(name, questions, TripEnds.of(data.matched), np.arange(len(data)))


def _interval_s(trips: Trips) -> Floats:
    """The median time between each trip's fixes; NaN if it has no times or under four fixes."""
    owner = ragged.owners(trips.offsets)
    steps = pl.DataFrame({"trip": owner[1:], "step_s": np.diff(trips.time)}).filter(
        np.diff(owner) == 0
    )
    trip, median_s = (column.to_numpy() for column in steps.group_by("trip").median())
    found = np.full(len(trips), np.nan)
    found[trip] = median_s
    return np.where(trips.fix_counts >= 4, found, np.nan)


def _thinned(trips: Trips, every_s: Floats) -> Trips:
    """The first fix, and one for each so many seconds counted back from the last; 0 keeps all."""
    owner = ragged.owners(trips.offsets)
    slot = (trips.at_end(trips.time)[owner] - trips.time) // np.maximum(every_s, 1e-9)[owner]
    kept = (every_s[owner] == 0) | (np.diff(slot, append=-1) != 0)
    for ends in (trips.offsets[:-1], trips.offsets[1:] - 1):
        kept[ends[trips.fix_counts > 0]] = True
    offsets = ragged.offsets_from(np.bincount(owner[kept], minlength=len(trips)))
    return trips.select(np.arange(len(trips)), offsets, np.flatnonzero(kept))


def _regions(lon: Floats, lat: Floats) -> Ints:
    """The square of one worldwide grid that each place lies in; NO_LABEL if it is unknown."""
    side = _REGION_M / METRES_PER_DEGREE
    row = lat // side
    width = side / np.cos(np.radians((row + 0.5) * side))
    square = (row + 2**16) * 2**20 + (lon + 180) // width
    return np.asarray(np.nan_to_num(square, nan=NO_LABEL).astype(np.int64))


def _likeliest_regions(city: City, predictions: pl.DataFrame, ranked: TopK) -> TopK:
    """That of the predicted place, then those of the listed segments by their probabilities."""
    segment = segment_numbers(city, ranked.labels.ravel())
    middles = locate(city, segment, city.network.length_m[segment] / 2)
    first = _regions(*(predictions[axis].cast(pl.Float64).to_numpy() for axis in ("lon", "lat")))
    votes = np.column_stack([first, _regions(*middles).reshape(ranked.labels.shape)])
    return TopK.of_votes(votes, np.column_stack([np.full(len(first), 2.0), ranked.probability]))


def _stay_put(questions: DestinationQuestions) -> pl.DataFrame:
    here = TripEnds.of(questions.prefixes)
    return as_predictions(here.lon, here.lat, TopK.of_votes(here.segment_id[:, None], 1.0))


def _nearest_prefixes(
    training: TrainingData[DestinationQuestions, TripEnds], horizon: Horizon
) -> Callable[[Trips], pl.DataFrame]:
    """A vote among the training prefixes whose first and last fixes are nearest."""
    from scipy.spatial import KDTree

    ends, whole = TripEnds.of(training.train.matched), training.train.trips
    frame = LocalProjection.around(ends.lon, ends.lat)
    tree = KDTree(
        endpoints_m(_prefixes(whole, _shown_counts(whole, horizon, training.seed)), frame)
    )
    count = min(_NEIGHBOURS, len(whole))

    def vote(prefixes: Trips) -> pl.DataFrame:
        near = tree.query(endpoints_m(prefixes, frame), count)[1].reshape(-1, count)
        lon, lat = (np.median(axis[near], axis=1) for axis in (ends.lon, ends.lat))
        return as_predictions(lon, lat, TopK.of_votes(ends.segment_id[near], 1 / count))

    return vote


class Destination(Task[DestinationQuestions, TripEnds]):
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
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"fewer than six fixes": data.trips.fix_counts <= HIDDEN_FIXES}

    def ask(self, data: Dataset, options: DestinationOptions) -> QuestionSet[DestinationQuestions]:
        ratio = _interval_s(data.trips) / (options.interval_s or np.nan)
        too_dense, too_sparse = ratio < 1 / _RATE_FACTOR, ratio > _RATE_FACTOR
        if options.horizon == "any" and options.interval_s and too_dense.any():
            data = data.with_trips(_thinned(data.trips, np.where(too_dense, options.interval_s, 0)))
            too_dense[:] = False
        exclusions = {
            "no fixes": data.trips.fix_counts == 0,
            "not at the model's sampling rate": too_dense | too_sparse,
            "no fix near a road": ragged.sums(data.matched.fixes.row >= 0, data.trips.offsets) == 0,
        }
        table, rows = statuses(data, exclusions)
        return QuestionSet(table, DestinationQuestions(data.take(rows).matched, options.horizon))

    def standalone_options(self, data: Dataset) -> DestinationOptions:
        return DestinationOptions(any_rate=True)

    def training_facts(self, data: Dataset) -> dict[str, Any]:
        interval_s = _interval_s(data.trips)
        known = interval_s[np.isfinite(interval_s)]
        if not len(known):
            return {}
        low, usual, high = np.quantile(known, [0.05, 0.5, 0.95])
        is_one_rate = low * _RATE_FACTOR >= usual >= high / _RATE_FACTOR
        return {"interval_s": float(usual)} if is_one_rate else {}

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[DestinationQuestions, TripEnds]:
        if name is None or name == _MAIN_PROTOCOL:
            return _protocol(_MAIN_PROTOCOL, data, _shown_counts(data.trips, "near", seed), "near")
        return _protocol(name, data, (data.trips.fix_counts * _SHOWN_PCT[name] + 50) // 100, "any")

    def errors(
        self, protocol: Protocol[DestinationQuestions, TripEnds], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        lon, lat, segment_id = protocol.answers
        error_m = distance_m(lon, lat, predictions["lon"].to_numpy(), predictions["lat"].to_numpy())
        # A missing answer counts as one in the opposite direction: twice the remaining distance.
        here = TripEnds.of(protocol.questions.prefixes)
        error_m = np.where(np.isnan(error_m), 2 * distance_m(lon, lat, here.lon, here.lat), error_m)
        ranked = TopK.of_columns(predictions, RANK_COLUMNS)
        regions = _likeliest_regions(protocol.questions.prefixes.city, predictions, ranked)
        in_region = regions.hits(_regions(lon, lat)).rename(lambda name: f"region_{name}")
        return ranked.hits(segment_id).with_columns(
            *in_region, actual_lon=lon, actual_lat=lat, error_m=error_m
        )

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        error_m = errors["error_m"].to_numpy()
        scores = {"mean_error_m": error_m.mean(), "median_error_m": np.median(error_m)}
        scores |= accuracies(errors)
        scores |= {
            f"region_acc{k}_pct": 100 * errors[f"region_top{k}"].sum() / len(errors) for k in (1, 5)
        }
        return {name: float(value) for name, value in scores.items()}

    def baselines(
        self, training: TrainingData[DestinationQuestions, TripEnds]
    ) -> dict[str, Callable[[DestinationQuestions], pl.DataFrame]]:
        voter = cache(lambda horizon: _nearest_prefixes(training, horizon))
        return {
            "staying put": _stay_put,
            "nearest prefixes": lambda asked: voter(asked.horizon)(asked.prefixes.trips),
        }

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        lon, lat = (first[axis] * (1 - weight) + second[axis] * weight for axis in ("lon", "lat"))
        ours, theirs = (TopK.of_columns(frame, RANK_COLUMNS) for frame in (first, second))
        # The weight is chosen for the place, and is no evidence that the second ranks better.
        ranked = ours.mixed(theirs, min(weight, 0.5))
        return as_predictions(lon.to_numpy(), lat.to_numpy(), ranked)

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        """The destination as predicted from the first half of each trip, matched alone."""
        trips, rows = details.data.trips, details.featured
        rows = rows[trips.fix_counts[rows] >= _FEWEST_FIXES_TO_HALVE]
        if not models or (basis := models[0].basis) is None or not len(rows):
            return
        shown = trips.fix_counts[rows] // 2
        prefixes = details.data.with_trips(_prefixes(trips.take(rows), shown))
        answers = models[0].predict(prefixes, DestinationOptions("any"))
        answers = answers.with_columns(row=rows, shown=shown).filter(status=OK)
        for answer in answers.iter_rows(named=True):
            part = _card_part(answer, details.track(answer["row"]), details.data.city)
            details.parts[answer["row"]].append(part._replace(note=basis[answer["row"]]))


def _card_part(answer: dict[str, Any], track: Floats, city: City) -> CardPart:
    """The best guess and the likeliest roads, each with its distance from the true end."""
    likely = [
        (answer[segment_id], answer[chance])
        for segment_id, chance in RANK_COLUMNS
        if (answer[chance] or 0) >= _LEAST_LISTED_PROBABILITY
    ]
    segments = segment_numbers(city, np.array([segment_id for segment_id, _ in likely], np.int64))
    lon, lat = locate(city, segments, city.network.length_m[segments] / 2)
    off_m, items = distance_m(lon, lat, *track[-1]), []
    asked_lon, asked_lat = track[answer["shown"] - 1]
    pins = [Pin(asked_lon, asked_lat, "?"), Pin(answer["lon"], answer["lat"], "★")]
    for at in np.flatnonzero(segments >= 0).tolist():
        name = city.pieces["name"][int(segments[at]) >> 1]
        line = f"{percent(likely[at][1])} likely · {as_distance(off_m[at])} from the true end"
        items.append(Entry(name or f"Unnamed road, way {city.way_ids[segments[at]]}", line))
        pins.append(Pin(lon[at], lat[at], str(len(items))))
    error_m = float(distance_m(answer["lon"], answer["lat"], *track[-1]))
    text = (
        f"Asked with only the first {answer['shown']:,} of {len(track):,} positions (?), the best "
        f"guess (★) lay {as_distance(error_m)} from the true end."
    )
    layer = Overlay("guesses", "Likely destinations", pins=pins)
    return CardPart("Likely destinations", text=text, items=items, layers=[layer])


TASK = Destination()
