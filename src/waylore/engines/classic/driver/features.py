"""What tells drivers apart: tokens of time and place, and numeric features of driving style."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.engines.common.spatial import block_means, block_order
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    Measurements,
    QuantileBins,
    driving_features,
)
from waylore.matching import MatchedTrips

SHIFTS = 14
"""The half-days of a week. They start at 04:00 and 16:00, when taxis change drivers."""
PERIODS = {
    "always": np.zeros(SHIFTS + 1, np.int64),
    "day or night": np.append(np.arange(SHIFTS) % 2, 2),
    "shift": np.arange(SHIFTS + 1),
}
"""Ways of grouping shifts. The last shift is that of trips with no times."""

_ID_RANGE = 2**47 - 115
"""Segment ids are taken modulo this, to leave room in an integer for a column and a period."""
_CENTRES = 32
_CENTRE_M = 600.0


class DriverTokens(NamedTuple):
    """Categorical values of one kind: any number of integers for each trip."""

    trip: Ints
    token: Ints
    period: str = "always"
    """Drivers are compared within each period of this grouping in PERIODS."""


class DriverFeatures(NamedTuple):
    """What the ensemble reads of each trip."""

    shift: Ints
    hour: Ints
    """The hour of departure, plus 24 at weekends; 48 if unknown."""
    tokens: dict[str, DriverTokens]
    numeric: Floats
    """[trips, features], NaN where unknown."""

    def take(self, kept: Bools) -> "DriverFeatures":
        number = np.cumsum(kept) - 1
        tokens = {
            name: DriverTokens(number[trip[kept[trip]]], token[kept[trip]], period)
            for name, (trip, token, period) in self.tokens.items()
        }
        return DriverFeatures(self.shift[kept], self.hour[kept], tokens, self.numeric[kept])


@dataclass(frozen=True, eq=False)
class DriverExtractor:
    """The statistics of the fleet that features are relative to."""

    projection: LocalProjection
    known: KnownSegments
    fleet: FleetProfile
    centres: Floats
    """[clusters, 2]: the centres of equal-sized clusters of trip starts, in metres."""
    bins: dict[str, QuantileBins]

    @classmethod
    def of(cls, matched: MatchedTrips) -> tuple["DriverExtractor", DriverFeatures]:
        """The extractor fitted to some trips, and the features of those trips."""
        trips, known = matched.trips, KnownSegments.among(matched.city, matched.routes.segment)
        projection = LocalProjection.around(trips.lon, trips.lat)
        start = np.column_stack(projection.to_metres(*map(trips.at_start, (trips.lon, trips.lat))))
        size = len(trips) // _CENTRES + 1
        centres = block_means(start[block_order(start, size)], size)
        fleet = FleetProfile.of(matched, known)
        measurements, numeric = driving_features(matched, known, fleet)
        bins = {
            name: QuantileBins.of(measurements[name].value, n) for name, n in BIN_COUNTS.items()
        }
        extractor = cls(projection, known, fleet, centres, bins)
        return extractor, extractor._extract(matched, measurements, numeric)

    def extract(self, matched: MatchedTrips) -> DriverFeatures:
        """The features of trips that have at least one fix each."""
        return self._extract(matched, *driving_features(matched, self.known, self.fleet))

    def _extract(
        self, matched: MatchedTrips, measurements: dict[str, Measurements], numeric: Floats
    ) -> DriverFeatures:
        trips = matched.trips
        hour, weekday = trips.local_time(trips.departure)
        shift_hour = (weekday * 24 + hour - 4) % 168
        tokens = _time_tokens(matched, hour, shift_hour) | _place_tokens(matched, self.projection)
        columns = [numeric, self._memberships(trips.at_start(trips.lon), trips.at_start(trips.lat))]
        for name, (trip, value) in measurements.items():
            bins = np.digitize(value, self.bins[name].edges)
            columns.append(self.bins[name].excess(trip, bins, len(trips)))
            if name not in ("speed", "pace"):  # single values mostly reflect traffic
                tokens[name] = DriverTokens(trip, bins)
        return DriverFeatures(
            np.nan_to_num(shift_hour // 12, nan=SHIFTS).astype(np.int64),
            np.nan_to_num(hour + 24 * (weekday >= 5), nan=48).astype(np.int64),
            tokens,
            np.concatenate(columns, axis=1, dtype=np.float32),
        )

    def _memberships(self, lon: Floats, lat: Floats) -> Floats:
        """[trips, clusters]: the soft assignment of these starts to the centres."""
        east, north = self.projection.to_metres(lon, lat)
        dx, dy = east[:, None] - self.centres[:, 0], north[:, None] - self.centres[:, 1]
        weights = 1 / (1 + (dx**2 + dy**2) / _CENTRE_M**2) ** 2
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _tokenise(*values: Floats | Ints, period: str = "always") -> DriverTokens:
    """A token from each per-trip column, rounded down. Coarse ones back off unseen fine ones."""
    table = np.column_stack(values)
    trip, column = np.nonzero(np.isfinite(table))
    token = np.floor(table[trip, column]).astype(np.int64) * len(values) + column
    return DriverTokens(trip, token, period)


def _time_tokens(
    matched: MatchedTrips, hour: Floats, shift_hour: Floats
) -> dict[str, DriverTokens]:
    trips = matched.trips
    trip, second = Measurements.known(ragged.owners(trips.offsets), trips.time % 60)
    return {
        "hour": _tokenise(hour * 2, hour, hour / 3),
        "week": _tokenise(shift_hour, shift_hour / 4, shift_hour / 12),
        "phase": DriverTokens(trip, second.astype(np.int64)),
    }


def _place_tokens(matched: MatchedTrips, projection: LocalProjection) -> dict[str, DriverTokens]:
    trips, routes = matched.trips, matched.routes
    ids = matched.city.network.segment_id

    def cells(fixes: Ints, *sides_m: float) -> list[Floats]:
        east, north = projection.to_metres(trips.lon[fixes], trips.lat[fixes])
        return [east // side_m * 2**20 + north // side_m for side_m in sides_m]

    def segment_token(fixes: Ints) -> Floats:
        segment = matched.fix_segments[fixes]
        return np.where(segment >= 0, ids[segment] % _ID_RANGE, np.nan)

    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    # Consecutive segments are largely redundant, so a third of them is enough.
    some = np.flatnonzero(ids[routes.segment] % 3 == 0)
    trip, road = ragged.owners(routes.offsets)[some], ids[routes.segment[some]]
    return {
        "start": _tokenise(segment_token(first), *cells(first, 100, 400)),
        "stand": _tokenise(segment_token(first), *cells(first, 300), period="day or night"),
        "district": _tokenise(*cells(first, 700, 1_500), period="day or night"),
        "district in shift": _tokenise(*cells(first, 1_200), period="shift"),
        "end": _tokenise(segment_token(last), *cells(last, 100, 400)),
        "roads": DriverTokens(trip, road % _ID_RANGE, "day or night"),
    }
