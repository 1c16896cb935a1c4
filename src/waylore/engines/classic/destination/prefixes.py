"""A prefix as numbers. Places and movements are complex: metres east, plus i times metres north."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.tasks.destination import Ends
from waylore.trips.clock import LocalTime, local_time

SLOTS = 48
_LOOK_BACK_FIXES = (1, 2, 4)
KEY_GROUPS = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8])
"""For each column of `Prefixes.keys`: the two halves of a vector are scaled as one."""


class Prefixes(NamedTuple):
    """A row for each prefix."""

    here: Array
    start: Array
    fixes: Ints
    segment: Ints
    """That of the last fix, as `KnownSegments` numbers them."""
    segment_id: Ints
    slot: Ints
    """See `slots`."""
    traits: Floats
    """The keys that need no guess. Unknown values are 0."""
    features: Floats
    """For the trees."""

    def take(self, rows: Ints) -> "Prefixes":
        return Prefixes._make(column[rows] for column in self)

    def keys(self, guess: Array) -> Floats:
        """What makes two prefixes alike."""
        return np.column_stack([*_halves(self.here, guess), self.traits])


def to_plane(frame: LocalProjection, lon: Floats, lat: Floats) -> Array:
    """Positions as complex metres."""
    east, north = frame.to_metres(lon, lat)
    return np.asarray(east + 1j * north)


def headings(city: City, segments: Ints) -> Array:
    """The direction at the end of each segment, as a unit vector."""
    return np.asarray(1j * np.exp(-1j * city.bearings_rad[1][segments]))


def pairs(places: Array) -> Floats:
    """Complex metres as two columns."""
    return np.column_stack(_halves(places)).astype(np.float32)


def slots(clock: LocalTime) -> Ints:
    """The hour, counted apart from Friday evening to Sunday evening; SLOTS if it is unknown."""
    weekend = (clock.weekday * 24 + clock.hour + 4) % 168 >= 120
    return np.nan_to_num(clock.hour + 24 * weekend, nan=SLOTS).astype(np.int64)


def describe(matched: MatchedTrips, frame: LocalProjection, known: KnownSegments) -> Prefixes:
    """Measure prefixes that each have a fix or more."""
    trips, city = matched.trips, matched.city
    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    place = to_plane(frame, trips.lon, trips.lat)
    here, start, segment = place[last], place[first], matched.fix_segments[last]
    moves = [here - place[np.maximum(last - back, first)] for back in _LOOK_BACK_FIXES]
    moves.append(here - start)

    facing, limit_mps = np.zeros(len(trips), complex), np.zeros(len(trips))
    on_road = segment >= 0
    facing[on_road] = headings(city, segment[on_road])
    limit_mps[on_road] = city.network.speed_mps[segment[on_road]]

    clock = local_time(trips.time[last], trips.timezone)
    driven_m = matched.routes.length_m
    traits = [
        *_halves(start, direction(here - start, 200), np.exp(1j * clock.hour * np.pi / 12)),
        clock.weekday >= 5,
        np.log(trips.fix_counts),
        driven_m / (trips.duration_s + 30),
        limit_mps,
    ]
    features = [
        *traits,
        *_halves(here, facing, direction(moves[0], 50), *moves),
        *np.abs(moves),
        np.abs(here - start) / (driven_m + 100),
        matched.fixes.distance_m[last],
        trips.duration_s / np.maximum(last - first, 1),
        clock.hour,
    ]
    return Prefixes(
        here,
        start,
        trips.fix_counts,
        np.where(on_road, known.rows(city)[segment], len(known)),
        Ends.of(matched).segment_id,
        slots(clock),
        np.nan_to_num(np.array(traits, np.float32).T),
        np.array(features, np.float32).T,
    )


def direction(move: Array, unsure_m: float) -> Array:
    """A unit vector, shortened where the move is too small to have a direction."""
    return np.asarray(move / (np.abs(move) + unsure_m))


def _halves(*vectors: Array) -> list[Floats]:
    return [half for vector in vectors for half in (vector.real, vector.imag)]
