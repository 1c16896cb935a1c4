"""Features of prefixes, and statistics of the segments on which trips end.

Places and movements are complex numbers: metres east, plus i times metres north.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City
from waylore.engines.common.spatial import block_means, block_order
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.tasks.destination import HIDDEN_FIXES, Horizon, TripEnds
from waylore.trips.clock import LocalTime

_TIME_SLOTS = 48
_LOOK_BACK_FIXES = (1, 2, 4)
DIMENSION_GROUPS = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8])
"""For each column of `Prefixes.vectors`. A 2-D vector's components share one scale."""

CLOSE_ZONES = 6
_ZONES_AROUND = 24
_ZONE_TRIPS = 64
_PRIOR_TRIPS = 20.0
"""The weight of the city's arrival hours as the prior for a segment's own, in trips."""

_TOLERANCE_FIXES = 1.2


class Prefixes(NamedTuple):
    """The features of some prefixes, a row for each."""

    here: Array
    start: Array
    fixes: Ints
    segment: Ints
    """The last fix's segment, as `KnownSegments` numbers it."""
    segment_id: Ints
    slot: Ints
    """See `_time_slots`."""
    context: Floats
    """The columns of `vectors` that do not come from the trees. Unknown values are 0."""
    features: Floats
    """The input of the trees."""

    def take(self, rows: Ints) -> "Prefixes":
        return Prefixes._make(column[rows] for column in self)

    def vectors(self, estimate: Array) -> Floats:
        """The vectors for the nearest-neighbour search, given the trees' estimate of each end."""
        return np.column_stack([*_components(self.here, estimate), self.context])


def to_plane(projection: LocalProjection, lon: Floats, lat: Floats) -> Array:
    """Positions as complex metres."""
    east, north = projection.to_metres(lon, lat)
    return np.asarray(east + 1j * north)


def _headings(city: City, segments: Ints) -> Array:
    """The direction at the end of each segment, as a unit vector."""
    return np.asarray(1j * np.exp(-1j * city.bearings_rad[1][segments]))


def as_pairs(places: Array) -> Floats:
    """Complex metres as two columns."""
    return np.column_stack(_components(places)).astype(np.float32)


def _time_slots(clock: LocalTime) -> Ints:
    """The hour, plus 24 from Friday evening to Sunday evening; _TIME_SLOTS if unknown."""
    weekend = (clock.weekday * 24 + clock.hour + 4) % 168 >= 120
    return np.nan_to_num(clock.hour + 24 * weekend, nan=_TIME_SLOTS).astype(np.int64)


def prefix_features(
    matched: MatchedTrips, projection: LocalProjection, known: KnownSegments
) -> Prefixes:
    """The features of prefixes that have at least one fix each."""
    trips, city = matched.trips, matched.city
    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    place = to_plane(projection, trips.lon, trips.lat)
    here, start, segment = place[last], place[first], matched.fix_segments[last]
    moves = [here - place[np.maximum(last - back, first)] for back in _LOOK_BACK_FIXES]
    moves.append(here - start)

    heading, limit_mps = np.zeros(len(trips), complex), np.zeros(len(trips))
    on_road = segment >= 0
    heading[on_road] = _headings(city, segment[on_road])
    limit_mps[on_road] = city.network.speed_mps[segment[on_road]]

    clock = trips.local_time(trips.time[last])
    driven_m = matched.routes.length_m
    context = [
        *_components(start, direction(here - start, 200), np.exp(1j * clock.hour * np.pi / 12)),
        clock.weekday >= 5,
        np.log(trips.fix_counts),
        driven_m / (trips.duration_s + 30),
        limit_mps,
    ]
    features = [
        *context,
        *_components(here, heading, direction(moves[0], 50), *moves),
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
        TripEnds.of(matched).segment_id,
        _time_slots(clock),
        np.nan_to_num(np.array(context, np.float32).T),
        np.array(features, np.float32).T,
    )


def direction(move: Array, damping_m: float) -> Array:
    """A unit vector, shortened where the move is too small to have a direction."""
    return np.asarray(move / (np.abs(move) + damping_m))


def _components(*vectors: Array) -> list[Floats]:
    return [component for vector in vectors for component in (vector.real, vector.imag)]


class CandidateSegments(NamedTuple):
    """Where trips may end: a row for each known segment, and a last one for anywhere else.

    The model stores these itself, since the map that is read may cover only the prefixes.
    """

    place: Floats  # float32 [candidates, 2]
    heading: Floats  # float32 [candidates, 2]
    trips: Floats
    """How many training trips ended there."""
    time_lift: Floats
    """[candidates, slots + 1]: the log ratio of its share of arrivals in a slot to overall."""
    zone: Ints
    """Zones are clusters of trip ends, so are small where many end. The last row has its own."""
    zones: Ints
    """[candidates, zones around], nearest first."""
    trips_around: Floats
    """[candidates, 2]: how many ended in the close zones, and in all the zones around."""


def summarise_arrivals(
    matched: MatchedTrips, known: KnownSegments, projection: LocalProjection
) -> tuple[CandidateSegments, Array, Ints]:
    """Aggregate where and when trips ended. Also returns each trip's end, and its candidate."""
    from scipy.spatial import KDTree

    trips, city, last = matched.trips, matched.city, matched.trips.offsets[1:] - 1
    end, rows = to_plane(projection, trips.lon[last], trips.lat[last]), known.rows(city)
    candidate = np.append(rows, len(known))[matched.fix_segments[last]]
    ended = np.bincount(candidate, minlength=len(known) + 1)

    # A candidate lies at the mean of its trips' ends, or mid-segment if it has none.
    vertex = to_plane(projection, city.network.lon, city.network.lat)
    place = np.zeros(len(ended), complex)
    place[rows] = (vertex[city.end_vertices[0]] + vertex[city.end_vertices[1]]) / 2
    place[candidate] = 0
    np.add.at(place, candidate, end / ended[candidate])
    heading = np.zeros(len(ended), complex)
    heading[rows] = _headings(city, np.arange(len(city)))
    ended[-1] = heading[-1] = 0

    size = int(np.clip(np.sqrt(len(end)) / 6, 1, _ZONE_TRIPS))
    centres = block_means(as_pairs(end)[block_order(as_pairs(end), size)], size)
    around = list(range(1, min(_ZONES_AROUND, len(centres)) + 1))
    zones = KDTree(centres).query(as_pairs(place), around)[1]
    in_zones = np.bincount(zones[:, 0], ended, len(centres))[zones]
    trips_around = np.column_stack([in_zones[:, :CLOSE_ZONES].sum(axis=1), in_zones.sum(axis=1)])

    slot = _time_slots(trips.local_time(trips.time[last]))
    candidates = CandidateSegments(
        as_pairs(place),
        as_pairs(heading),
        ended.astype(np.float32),
        _time_lift(candidate, slot, len(ended)).astype(np.float16),
        np.append(zones[:-1, 0], len(centres)).astype(np.uint32),
        zones.astype(np.uint32),
        trips_around.astype(np.float32),
    )
    return candidates, end, candidate.astype(np.uint32)


def _time_lift(candidate: Ints, slot: Ints, size: int) -> Floats:
    counts = np.bincount(candidate * (_TIME_SLOTS + 1) + slot, minlength=size * (_TIME_SLOTS + 1))
    days = counts.reshape(size, -1)[:, :_TIME_SLOTS].reshape(size, 2, 24)
    days = 0.5 * days + 0.25 * (np.roll(days, 1, axis=2) + np.roll(days, -1, axis=2))
    smooth = (0.85 * days + 0.15 * days[:, ::-1]).reshape(size, _TIME_SLOTS)
    overall = (smooth.sum(axis=0) + 1) / (smooth.sum() + _TIME_SLOTS)
    own = (smooth + _PRIOR_TRIPS * overall) / (smooth.sum(axis=1, keepdims=True) + _PRIOR_TRIPS)
    return np.pad(np.log(own / overall), ((0, 0), (0, 1)))


class Transitions(NamedTuple):
    """Votes from each segment for the candidates that its trips went on to, as a CSR matrix.

    A trip has one prefix but passes dozens of segments, so this has far more data on where one
    street leads than the nearest neighbours have. The last row, for unknown segments, is empty.
    """

    offsets: Ints
    candidate: Ints  # uint32
    votes: Floats  # float32
    totals: Floats
    """The sum of each row."""


def count_transitions(
    matched: MatchedTrips, known: KnownSegments, end: Ints, horizon: Horizon, seed: int
) -> tuple[Transitions, Transitions]:
    """Transitions to where trips ended (`end`, for each trip), and to their place five fixes on.

    For the near horizon, the first counts only segments passed about five fixes before the end.
    """
    segment = known.rows(matched.city)[matched.routes.segment]
    trip, random = ragged.owners(matched.routes.offsets), np.random.default_rng(seed)
    fixes = np.flatnonzero(matched.fix_rows >= 0)

    def gather(rows: Ints, target: Ints, votes: Floats, sample: int) -> Transitions:
        from scipy.sparse import csr_array

        start = segment[rows]
        sampled = random.random(len(rows)) * np.bincount(start)[start] < sample
        kept = sampled & (target < len(known))
        table = csr_array((votes[kept], (start[kept], target[kept])), (len(known) + 1,) * 2)
        sums = (column.astype(np.float32) for column in (table.data, table.sum(axis=1)))
        return Transitions(table.indptr.astype(np.int64), table.indices.astype(np.uint32), *sums)

    every = np.arange(len(trip))
    if horizon == "any" or not len(trip):
        nothing = gather(every[:0], every[:0], np.ones(0), 0)
        return gather(every, end[trip], np.ones(len(trip)), 800), nothing
    later = np.interp(every, matched.fix_rows[fixes], fixes) + HIDDEN_FIXES
    early = matched.trips.offsets[1:][trip] - 1 - later
    ending = np.flatnonzero(np.abs(early) < 2.2 * _TOLERANCE_FIXES)
    votes = np.exp(-0.5 * (early[ending] / _TOLERANCE_FIXES) ** 2)
    going = np.flatnonzero(early >= 0)
    reached = np.rint(np.interp(later[going], fixes, matched.fix_rows[fixes])).astype(np.int64)
    going, reached = (rows[trip[reached] == trip[going]] for rows in (going, reached))
    return (
        gather(ending, end[trip[ending]], votes, 3_000),
        gather(going, segment[reached], np.ones(len(going)), 800),
    )
