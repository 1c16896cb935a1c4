"""What can be measured of how a trip was driven, and of how its receiver reports."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore.city import ROAD_CLASSES
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips

BINS = {"interval": 44, "first": 14, "last": 14, "offset": 10, "speed": 12, "pace": 11}
"""The kinds of reading, and into about how many bins each is sorted."""

_USUAL_M = 200.0
"""A segment's own pace counts as much as the town's once it has been driven this far."""
_TURN_RAD = 0.8


class Readings(NamedTuple):
    """Any number of values for each trip."""

    trip: Ints
    value: Floats

    @classmethod
    def known(cls, trip: Ints, value: Floats) -> "Readings":
        finite = np.isfinite(value)
        return cls(trip[finite], value[finite])


class Traffic(NamedTuple):
    """The fleet on each known segment, and last on any other."""

    pace: Floats
    """Seconds a metre."""
    popularity: Floats

    @classmethod
    def of(cls, matched: MatchedTrips, known: KnownSegments) -> "Traffic":
        segment, size = known.rows(matched.city)[matched.routes.segment], len(known) + 1
        seconds = matched.exit - matched.enter
        timed = np.isfinite(seconds)
        total_s, total_m = (
            np.bincount(segment[timed], column[timed], size)
            for column in (seconds, matched.routes.metres)
        )
        town = (total_s.sum() + 1) / (total_m.sum() + 10)
        pace = (total_s + _USUAL_M * town) / (total_m + _USUAL_M)
        return cls(pace, np.log1p(np.bincount(segment, minlength=size)))


def read(
    matched: MatchedTrips, known: KnownSegments, traffic: Traffic
) -> tuple[dict[str, Readings], Floats]:
    """The readings named in BINS; and [trips, measures] of whole trips, NaN where unknown."""
    trips, routes = matched.trips, matched.routes
    trip, first, last = ragged.owners(trips.offsets), trips.offsets[:-1], trips.offsets[1:] - 1
    each, segment = np.arange(len(trips)), known.rows(matched.city)[routes.segment]

    interval_s = np.diff(trips.time, prepend=0).round(3)
    interval_s[first] = np.nan
    # Meters and apps send an extra fix as a trip starts and ends, out of the receiver's rhythm.
    second, steady_s = np.minimum(first + 1, last), interval_s.copy()
    steady_s[second] = steady_s[last] = np.nan

    pace = traffic.pace[segment]
    # Whole milliseconds add up exactly, whichever trips come before.
    row_ms = np.rint(1000 * routes.metres * pace)
    row, before_ms = matched.fix_rows, np.append(0, np.cumsum(row_ms))
    within_m = matched.fixes.offset_m - np.append(routes.from_m, np.nan)[row]
    usual_ms = before_ms[row] + np.rint(1000 * within_m * np.append(pace, np.nan)[row])
    haste = _log_ratio(np.maximum(np.diff(usual_ms, prepend=0), 0) / 1000, interval_s)

    readings = {
        "interval": Readings.known(trip, steady_s),
        "first": Readings.known(each, interval_s[second]),
        "last": Readings.known(each, interval_s[last]),
        "offset": Readings.known(trip, matched.fixes.distance_m),
        "speed": Readings.known(trip, trips.step_m() / np.maximum(interval_s, 0.1)),
        "pace": Readings.known(trip, haste),
    }
    usual_s = np.where(routes.counts > 0, ragged.sums(row_ms, routes.offsets) / 1000, np.nan)
    measures = [
        _log_ratio(usual_s, trips.duration_s).clip(-1, 1),
        haste[second],
        haste[last],
        np.log(trips.fix_counts),
        *_route_measures(matched, traffic.popularity[segment]),
    ]
    return readings, np.column_stack(measures)


def _log_ratio(usual_s: Floats, taken_s: Floats) -> Floats:
    return np.asarray(np.log((usual_s + 5) / (taken_s + 5)))


def _route_measures(matched: MatchedTrips, popularity: Floats) -> list[Floats]:
    """The kind of route that a driver chooses: its roads, its turns, how direct it is."""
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


class Bins(NamedTuple):
    """Ranges that share out one kind of reading, whatever the fleet's interval and speed."""

    edges: Floats
    shares: Floats

    @classmethod
    def of(cls, values: Floats, count: int) -> "Bins":
        if not len(values):
            return cls(np.empty(0), np.ones(1))
        # Closer together in the tails, where an odd receiver shows.
        levels = (1 - np.cos(np.linspace(0, np.pi, count + 1)[1:-1])) / 2
        edges, repeats = np.unique(
            np.quantile(values, levels, method="nearest"), return_counts=True
        )
        # A value that many readings share gets a bin to itself.
        edges = np.union1d(edges, np.nextafter(edges[repeats > 1], np.inf))
        counts = np.bincount(np.digitize(values, edges), minlength=len(edges) + 1)
        return cls(edges, counts / len(values))

    def excess(self, trip: Ints, bins: Ints, trips: int) -> Floats:
        """[trips, bins]: each bin's share above the usual, played down where readings are few."""
        size = len(self.shares)
        counts = np.bincount(trip * size + bins, minlength=trips * size).reshape(trips, size)
        total = counts.sum(axis=1, keepdims=True)
        return np.asarray((counts - total * self.shares) / np.sqrt((total + 1) * (total + 3)))
