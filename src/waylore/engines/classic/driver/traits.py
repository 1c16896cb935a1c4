"""A trip as the driver model sees it: things to count, and things to average."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.engines.common.readings import BINS, Bins, Readings, Traffic, read
from waylore.engines.common.spatial import block_means, block_order
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.trips.clock import local_time

SHIFTS = 14
"""Half-days of a week, from four in the morning and four in the afternoon: a cab changes hands."""
PERIODS = {
    "always": np.zeros(SHIFTS + 1, np.int64),
    "day or night": np.append(np.arange(SHIFTS) % 2, 2),
    "shift": np.arange(SHIFTS + 1),
}
"""Ways of grouping shifts. The last shift is that of trips with no times."""

_ID_RANGE = 2**47 - 115
"""Segment ids are folded into this, to leave room in an integer for a layer and a period."""
_HAUNTS = 32
_HAUNT_M = 600.0


class Marks(NamedTuple):
    """Any number of whole numbers for each trip, which mean nothing but equal or not."""

    trip: Ints
    mark: Ints
    period: str = "always"
    """Drivers are compared within each of these PERIODS."""


class Traits(NamedTuple):
    """Of some trips."""

    shift: Ints
    hour: Ints
    """Counted apart at weekends; 48 if unknown."""
    marks: dict[str, Marks]
    measures: Floats
    """[trips, measures], NaN where unknown."""


@dataclass(frozen=True, eq=False)
class Observer:
    """What is usual in the fleet, against which a trip is described."""

    frame: LocalProjection
    known: KnownSegments
    traffic: Traffic
    haunts: Floats
    """[places, 2], in metres, spread as the starts of trips are."""
    bins: dict[str, Bins]

    @classmethod
    def of(cls, matched: MatchedTrips) -> tuple["Observer", Traits]:
        """From some trips, which are described too."""
        trips, known = matched.trips, KnownSegments.among(matched.city, matched.routes.segment)
        frame, traffic = LocalProjection.around(trips.lon, trips.lat), Traffic.of(matched, known)
        start = np.column_stack(frame.to_metres(*map(trips.at_start, (trips.lon, trips.lat))))
        size = len(trips) // _HAUNTS + 1
        haunts = block_means(start[block_order(start, size)], size)
        readings, measures = read(matched, known, traffic)
        bins = {name: Bins.of(readings[name].value, count) for name, count in BINS.items()}
        observer = cls(frame, known, traffic, haunts, bins)
        return observer, observer._describe(matched, readings, measures)

    def describe(self, matched: MatchedTrips) -> Traits:
        """The traits of trips that each have a fix or more."""
        return self._describe(matched, *read(matched, self.known, self.traffic))

    def _describe(
        self, matched: MatchedTrips, readings: dict[str, Readings], measures: Floats
    ) -> Traits:
        trips = matched.trips
        hour, weekday = local_time(trips.departure, trips.timezone)
        shift_hour = (weekday * 24 + hour - 4) % 168
        marks = _time_marks(matched, hour, shift_hour) | _place_marks(matched, self.frame)
        columns = [measures, self._nearness(matched)]
        for name, (trip, value) in readings.items():
            bins = np.digitize(value, self.bins[name].edges)
            columns.append(self.bins[name].excess(trip, bins, len(trips)))
            if name not in ("speed", "pace"):  # these say more of the traffic, unless averaged
                marks[name] = Marks(trip, bins)
        return Traits(
            np.nan_to_num(shift_hour // 12, nan=SHIFTS).astype(np.int64),
            np.nan_to_num(hour + 24 * (weekday >= 5), nan=48).astype(np.int64),
            marks,
            np.concatenate(columns, axis=1, dtype=np.float32),
        )

    def _nearness(self, matched: MatchedTrips) -> Floats:
        """How each trip's start is shared among the haunts."""
        trips = matched.trips
        east, north = self.frame.to_metres(trips.at_start(trips.lon), trips.at_start(trips.lat))
        squares = (east[:, None] - self.haunts[:, 0]) ** 2 + (
            north[:, None] - self.haunts[:, 1]
        ) ** 2
        nearness = 1 / (1 + squares / _HAUNT_M**2) ** 2
        return np.asarray(nearness / nearness.sum(axis=1, keepdims=True))


def _layers(*values: Floats | Ints, period: str = "always") -> Marks:
    """A mark from each per-trip column, rounded down. Coarse ones stand in for fine ones unseen."""
    table = np.column_stack(values)
    trip, layer = np.nonzero(np.isfinite(table))
    return Marks(trip, np.floor(table[trip, layer]).astype(np.int64) * len(values) + layer, period)


def _time_marks(matched: MatchedTrips, hour: Floats, shift_hour: Floats) -> dict[str, Marks]:
    trips = matched.trips
    trip, second = Readings.known(ragged.owners(trips.offsets), trips.time % 60)
    return {
        "hour": _layers(hour * 2, hour, hour / 3),
        "week": _layers(shift_hour, shift_hour / 4, shift_hour / 12),
        "phase": Marks(trip, second.astype(np.int64)),
    }


def _place_marks(matched: MatchedTrips, frame: LocalProjection) -> dict[str, Marks]:
    trips, routes = matched.trips, matched.routes
    ids = matched.city.network.segment_id
    fix_segments = matched.fix_segments

    def spot(fixes: Ints, *sides_m: float) -> list[Floats]:
        east, north = frame.to_metres(trips.lon[fixes], trips.lat[fixes])
        return [east // side_m * 2**20 + north // side_m for side_m in sides_m]

    def kerb(fixes: Ints) -> Floats:
        segment = fix_segments[fixes]
        return np.where(segment >= 0, ids[segment] % _ID_RANGE, np.nan)

    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    # A segment says little that the ones beside it do not.
    road = ids[routes.segment]
    some = np.flatnonzero(road % 3 == 0)
    return {
        "start": _layers(kerb(first), *spot(first, 100, 400)),
        "stand": _layers(kerb(first), *spot(first, 300), period="day or night"),
        "district": _layers(*spot(first, 700, 1_500), period="day or night"),
        "district in shift": _layers(*spot(first, 1_200), period="shift"),
        "end": _layers(kerb(last), *spot(last, 100, 400)),
        "roads": Marks(ragged.owners(routes.offsets)[some], road[some] % _ID_RANGE, "day or night"),
    }
