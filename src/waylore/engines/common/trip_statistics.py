"""Statistics of matched trips that the classic and the neural engine both use.

For travel time: segment times and their cross-fitting. For driver
identification: features of driving style and of the receiver's sampling.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.mobility.undriven import DrivenTotals, predicted_speeds_mps
from waylore.routing.router import Router, build_router

_FOLDS = 5
_PRIOR_S = 60.0
"""The weight of a segment's road class as its prior, in seconds of free-flow driving."""
_MAX_DELAY_S = 180.0
"""A longer delay on one segment is a stop rather than traffic, and is capped."""
_NO_SEGMENTS = KnownSegments(np.zeros(0, np.int64))

BIN_COUNTS = {"interval": 44, "first": 14, "last": 14, "offset": 10, "speed": 12, "pace": 11}
"""The kinds of measurement, each with the rough number of bins in its histogram."""

_PACE_PRIOR_M = 200.0
"""The weight of the fleet's overall pace as a segment's prior, in metres driven."""
_TURN_RAD = 0.8


class ObservedTimes(NamedTuple):
    """The observed and the free-flow time of each traversal."""

    segment: Ints
    free_flow_s: Floats
    seconds: Floats

    @classmethod
    def of(cls, matched: MatchedTrips) -> "ObservedTimes":
        routes = matched.routes
        free_flow_s = routes.metres / matched.city.network.speed_mps[routes.segment]
        seconds = np.minimum(matched.exit - matched.enter, free_flow_s + _MAX_DELAY_S)
        return cls(routes.segment, free_flow_s, seconds.astype(np.float32))

    def where(self, chosen: Bools) -> "ObservedTimes":
        return ObservedTimes._make(column[chosen] for column in self)


def shrunk_ratio(
    keys: Ints, actual: Floats, expected: Floats, prior: Floats, weight: float
) -> Floats:
    """For each key, actual over expected, shrunk towards its prior where there is little data."""
    total, base = np.bincount(keys, actual, len(prior)), np.bincount(keys, expected, len(prior))
    return np.asarray((total + weight * prior) / (base + weight))


@dataclass(frozen=True, eq=False)
class SegmentTimes:
    """Typical time over free-flow time: by segment if driven or predicted, else by road class."""

    known: KnownSegments
    by_segment: Floats
    by_class: Floats
    undriven: KnownSegments = _NO_SEGMENTS
    by_undriven: Floats = field(default_factory=lambda: np.zeros(0, np.float32))

    @classmethod
    def learn(cls, city: City, known: KnownSegments, observed: ObservedTimes) -> "SegmentTimes":
        segment, free_flow_s, seconds = observed
        classes, rows = city.network.road_class, known.rows(city)
        overall = np.full(
            len(ROAD_CLASSES), seconds.sum(dtype=float) / free_flow_s.sum(dtype=float)
        )
        by_class = shrunk_ratio(classes[segment], seconds, free_flow_s, overall, 10 * _PRIOR_S)
        by_segment = np.ones(len(known) + 1)
        by_segment[rows] = shrunk_ratio(segment, seconds, free_flow_s, by_class[classes], _PRIOR_S)
        return cls(known, by_segment, by_class)

    def with_undriven(self, city: City, observed: ObservedTimes) -> "SegmentTimes":
        """With a prediction for each segment near the known ones."""
        mapped_mps, ids = city.network.speed_mps, city.network.segment_id
        free_flow_s, seconds = (
            np.bincount(observed.segment, one, len(city)).astype(float)
            for one in (observed.free_flow_s, observed.seconds)
        )
        driven = DrivenTotals(np.arange(len(city)), free_flow_s * mapped_mps, seconds)
        ratio = (mapped_mps / predicted_speeds_mps(city, driven)).astype(np.float32)
        rows = np.flatnonzero(np.isfinite(ratio) & (self.known.rows(city) == len(self.known)))
        rows = rows[np.argsort(ids[rows])]
        return replace(self, undriven=KnownSegments(ids[rows]), by_undriven=ratio[rows])

    def pace(self, city: City) -> Floats:
        """Seconds per metre on each of a city's segments; call it through `city.derived`."""
        rows, network = self.known.rows(city), city.network
        ratio = np.append(self.by_undriven, np.nan)[self.undriven.rows(city)]
        ratio = np.where(np.isnan(ratio), self.by_class[network.road_class], ratio)
        ratio = np.where(rows < len(self.known), self.by_segment[rows], ratio)
        return np.asarray(ratio / network.speed_mps, np.float32)

    def seconds(self, city: City, routes: Routes) -> Floats:
        """The typical time for each row of `routes`."""
        return np.asarray(city.derived(self.pace)[routes.segment] * routes.metres)

    def router(self, city: City) -> Router:
        return build_router(city, city.derived(self.pace) * city.network.length_m)

    def arrays(self) -> dict[str, Array]:
        found = {"known": self.known.ids, "by_segment": self.by_segment, "by_class": self.by_class}
        if len(self.undriven):
            found |= {"undriven": self.undriven.ids, "by_undriven": self.by_undriven}
        return found

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "SegmentTimes":
        driven = KnownSegments(arrays["known"]), arrays["by_segment"], arrays["by_class"]
        if "undriven" not in arrays:
            return cls(*driven)
        return cls(*driven, KnownSegments(arrays["undriven"]), arrays["by_undriven"])


def cross_fitting_folds(matched: MatchedTrips) -> Iterator[tuple[Bools, Bools]]:
    """For each fold: a mask of the held-out trips, and one of all other trips' traversals.

    A model stacked on learnt times must train on out-of-fold times. Whole days are held out if
    there are enough of them, since the day of a new trip is unseen too.
    """
    _, day = np.unique(matched.trips.departure // 86_400, return_inverse=True)
    fold = (day if day.max() >= 2 * _FOLDS else np.arange(len(day))) % _FOLDS
    owner_fold = fold.astype(np.int8)[ragged.owners(matched.routes.offsets)]
    for number in range(_FOLDS):
        yield fold == number, owner_fold != number


class Measurements(NamedTuple):
    """Any number of values of one kind for each trip."""

    trip: Ints
    value: Floats

    @classmethod
    def known(cls, trip: Ints, value: Floats) -> "Measurements":
        finite = np.isfinite(value)
        return cls(trip[finite], value[finite])


class FleetProfile(NamedTuple):
    """The fleet's use of each known segment. The last row is for all unknown ones."""

    pace: Floats
    """Seconds per metre."""
    popularity: Floats

    @classmethod
    def of(cls, matched: MatchedTrips, known: KnownSegments) -> "FleetProfile":
        segment, size = known.rows(matched.city)[matched.routes.segment], len(known) + 1
        seconds = matched.exit - matched.enter
        timed = np.isfinite(seconds)
        total_s, total_m = (
            np.bincount(segment[timed], column[timed], size)
            for column in (seconds, matched.routes.metres)
        )
        overall = (total_s.sum() + 1) / (total_m.sum() + 10)
        pace = (total_s + _PACE_PRIOR_M * overall) / (total_m + _PACE_PRIOR_M)
        return cls(pace, np.log1p(np.bincount(segment, minlength=size)))


def driving_features(
    matched: MatchedTrips, known: KnownSegments, fleet: FleetProfile
) -> tuple[dict[str, Measurements], Floats]:
    """The measurements named in BIN_COUNTS, and [trips, features] with NaN where unknown."""
    trips, routes = matched.trips, matched.routes
    trip, first, last = ragged.owners(trips.offsets), trips.offsets[:-1], trips.offsets[1:] - 1
    each, segment = np.arange(len(trips)), known.rows(matched.city)[routes.segment]
    route_choice = _route_features(matched, fleet.popularity[segment])  # before more is in memory

    interval_s = np.diff(trips.time, prepend=0).round(3)
    interval_s[first] = np.nan
    # Taximeters and apps send an extra fix as a trip starts and ends, off the regular interval.
    second, steady_s = np.minimum(first + 1, last), interval_s.copy()
    steady_s[second] = steady_s[last] = np.nan

    pace = fleet.pace[segment]
    # Whole milliseconds sum exactly, so the result does not depend on the trips before.
    row_ms = np.rint(1000 * routes.metres * pace)
    row, before_ms = matched.fix_rows, np.append(0, np.cumsum(row_ms))
    within_m = matched.fixes.offset_m - np.append(routes.from_m, np.nan)[row]
    typical_ms = before_ms[row] + np.rint(1000 * within_m * np.append(pace, np.nan)[row])
    speed_ratio = _log_ratio(np.maximum(np.diff(typical_ms, prepend=0), 0) / 1000, interval_s)

    measurements = {
        "interval": Measurements.known(trip, steady_s),
        "first": Measurements.known(each, interval_s[second]),
        "last": Measurements.known(each, interval_s[last]),
        "offset": Measurements.known(trip, matched.fixes.distance_m),
        "speed": Measurements.known(trip, trips.step_m() / np.maximum(interval_s, 0.1)),
        "pace": Measurements.known(trip, speed_ratio),
    }
    typical_s = np.where(routes.counts > 0, ragged.sums(row_ms, routes.offsets) / 1000, np.nan)
    features = [
        _log_ratio(typical_s, trips.duration_s).clip(-1, 1),
        speed_ratio[second],
        speed_ratio[last],
        np.log(trips.fix_counts),
        *route_choice,
    ]
    return measurements, np.column_stack(features)


def _log_ratio(typical_s: Floats, taken_s: Floats) -> Floats:
    return np.asarray(np.log((typical_s + 5) / (taken_s + 5)))


def _route_features(matched: MatchedTrips, popularity: Floats) -> list[Floats]:
    """Route choice: road class shares, length, straightness, turn rates and popularity."""
    trips, routes, city = matched.trips, matched.routes, matched.city
    trip, classes = ragged.owners(routes.offsets), len(ROAD_CLASSES)
    length_m = np.where(routes.counts > 0, routes.length_m + 50, np.nan)
    cells = trip * classes + city.network.road_class[routes.segment]
    class_m = np.bincount(cells, routes.metres, len(trips) * classes).reshape(-1, classes)
    entering, leaving = city.bearings_rad
    turn = turn_rad(leaving[np.roll(routes.segment, 1)], entering[routes.segment])
    turn[routes.part_starts] = 0
    ends = (at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat))
    return [
        *(class_m.T / length_m),
        np.log(length_m),
        np.minimum(distance_m(*ends) / length_m, 1.2),
        np.log((ragged.sums(turn > _TURN_RAD, routes.offsets) + 1) / length_m),
        np.log((ragged.sums(turn < -_TURN_RAD, routes.offsets) + 1) / length_m),
        ragged.sums(popularity * routes.metres, routes.offsets) / length_m,
    ]


class QuantileBins(NamedTuple):
    """Histogram bins for one kind of measurement, placed at the fleet's quantiles."""

    edges: Floats
    shares: Floats

    @classmethod
    def of(cls, values: Floats, count: int) -> "QuantileBins":
        if not len(values):
            return cls(np.empty(0), np.ones(1))
        # Bins are narrower in the tails, where an unusual receiver stands out.
        levels = (1 - np.cos(np.linspace(0, np.pi, count + 1)[1:-1])) / 2
        edges, repeats = np.unique(
            np.quantile(values, levels, method="nearest"), return_counts=True
        )
        # A value that many readings share gets a bin to itself.
        edges = np.union1d(edges, np.nextafter(edges[repeats > 1], np.inf))
        counts = np.bincount(np.digitize(values, edges), minlength=len(edges) + 1)
        return cls(edges, counts / len(values))

    def excess(self, trip: Ints, bins: Ints, trips: int) -> Floats:
        """[trips, bins]: a trip's share in each bin minus the fleet's, shrunk if it has few."""
        size = len(self.shares)
        counts = np.bincount(trip * size + bins, minlength=trips * size).reshape(trips, size)
        total = counts.sum(axis=1, keepdims=True)
        return np.asarray((counts - total * self.shares) / np.sqrt((total + 1) * (total + 3)))
