"""What a fleet usually does: how fast it drives, which roads it takes, and where it queues."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, route_ends
from waylore.engines.common.paces import known_segments
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.routing.router import Router, build_router, fastest_routes
from waylore.routing.snapping import snap
from waylore.tasks.tracks import endpoints
from waylore.trips import Trips
from waylore.trips.stops import find_stops

BRIEF_STOP_S, BRIEF_STOP_M = 45.0, 15.0
"""Standing still for long enough to set a passenger down."""
_QUEUE_SHARE, _LEAST_QUEUE_STOPS = 0.02, 3
"""A segment has a queue if this share of the passes, and so many, include such a stop."""
_PRIOR_PASSES = 5.0
_SLOWEST_MPS = 1.0
_ROUNDS, _ROUND_TRIPS, _STEP = 6, 4_000, 0.07
_MAX_CIRCUITY = 2.0
"""A route that is longer than this, over the straight line, has other stops to make."""

_CELLS_PER_DEGREE = 128
_LEAST_PAIR_TRIPS, _LEAST_PAIR_DRIVERS = 5, 3
_LEAST_PAIR_EXCESS_M = 100.0


class RoadHabits(NamedTuple):
    """By known segment, but for `class_ratio`."""

    segment_id: Ints
    pace: Floats
    """Seconds per metre."""
    aversion: Floats
    """The factor on a segment's time that makes the router choose as the fleet does."""
    queues: Bools
    class_ratio: Floats
    """By road class: the pace over that of free flow, for the other segments."""


class UsualRoads(NamedTuple):
    """The same for each segment of one city."""

    pace: Floats
    cost_per_m: Floats
    queues: Bools
    router: Router


@dataclass(frozen=True, eq=False)
class FleetHabits:
    """Habits by segment id, which hold on any crop of the map."""

    habits: RoadHabits

    @classmethod
    def unknown(cls) -> Self:
        """Free flow, and queues at traffic signals only."""
        none = np.empty(0, np.float32)
        return cls(
            RoadHabits(none.astype(np.int64), none, none, none > 0, np.ones(len(ROAD_CLASSES)))
        )

    @classmethod
    def of(cls, matched: MatchedTrips, random: np.random.Generator) -> Self:
        city = matched.city
        pace, class_ratio = _paces(matched)
        aversion = _aversion(matched, pace, random)
        used = np.append(matched.routes.segment, np.flatnonzero(aversion != 1))
        known = KnownSegments.among(city, used)
        segments = known_segments(city, known)
        pace, aversion = (one[segments].astype(np.float32) for one in (pace, aversion))
        return cls(RoadHabits(known.ids, pace, aversion, _queues(matched)[segments], class_ratio))

    def on(self, city: City) -> UsualRoads:
        return city.derived(_usual_roads, self)


def _usual_roads(city: City, fleet: FleetHabits) -> UsualRoads:
    network, habits = city.network, fleet.habits
    rows = KnownSegments(habits.segment_id).rows(city)
    by_class = habits.class_ratio[network.road_class] / network.speed_mps
    pace = np.where(rows < len(habits.pace), np.append(habits.pace, 0)[rows], by_class)
    cost_per_m = pace * np.append(habits.aversion, 1)[rows]
    queues = np.append(habits.queues, False)[rows] | (network.signals > 0)
    return UsualRoads(pace, cost_per_m, queues, build_router(city, cost_per_m * network.length_m))


def _paces(matched: MatchedTrips) -> tuple[Floats, Floats]:
    """Each segment's pace, shrunk towards its class's; and each class's over free flow."""
    network, routes, size = matched.city.network, matched.routes, len(matched.city)
    seconds = np.minimum(matched.exit - matched.enter, routes.metres / _SLOWEST_MPS)
    total_s = np.bincount(routes.segment, np.nan_to_num(seconds), size)
    total_m = np.bincount(routes.segment, routes.metres * np.isfinite(seconds), size)
    found_s, free_s = (
        np.bincount(network.road_class, one, len(ROAD_CLASSES))
        for one in (total_s, total_m / network.speed_mps)
    )
    ratio = (found_s + 0.01 * found_s.sum() + 1) / (free_s + 0.01 * free_s.sum() + 1)
    prior_m = _PRIOR_PASSES * network.length_m
    prior_s = prior_m * ratio[network.road_class] / network.speed_mps
    return (total_s + prior_s) / (total_m + prior_m), ratio


def _aversion(matched: MatchedTrips, pace: Floats, random: np.random.Generator) -> Floats:
    """Route the trips again, and raise the cost of what the router takes more than the fleet."""
    city, length_m = matched.city, matched.city.network.length_m
    rows, aversion = np.flatnonzero(matched.routes.parts == 1), np.ones(len(city))

    def passes(routes: Routes) -> Floats:
        metres = np.bincount(routes.segment, routes.metres, len(city))
        return np.asarray(metres / length_m + _PRIOR_PASSES)

    for _ in range(_ROUNDS if len(rows) else 0):
        driven = matched.routes.take(random.permutation(rows)[:_ROUND_TRIPS])
        ends = route_ends(city, driven)
        direct = np.flatnonzero(driven.length_m <= _MAX_CIRCUITY * ends.straight_m)
        places = (snap(city, one).take(direct) for one in (ends.origin, ends.destination))
        routed = fastest_routes(build_router(city, pace * aversion * length_m), *places)
        aversion *= (passes(routed) / passes(driven.take(direct))) ** _STEP
    return aversion


def _queues(matched: MatchedTrips) -> Bools:
    trips, size = matched.trips, len(matched.city)
    trip, first, last = find_stops(trips, trips.offsets, BRIEF_STOP_S, BRIEF_STOP_M)
    inner = (first > trips.offsets[trip]) & (last < trips.offsets[trip + 1] - 1)
    segments = matched.fix_segments[last[inner]]
    stops = np.bincount(segments[segments >= 0], minlength=size)
    passes = np.bincount(matched.routes.segment, minlength=size)
    return np.asarray((stops >= _LEAST_QUEUE_STOPS) & (stops > _QUEUE_SHARE * passes))


class UsualDetours(NamedTuple):
    """Pairs of places between which most drivers go a longer way than the router can explain."""

    pair: Ints
    """Sorted; see `_pairs`."""
    excess_m: Floats

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0))

    @classmethod
    def of(cls, trips: Trips, excess_m: Floats) -> Self:
        """Each driver counts once, so that one driver's habit is not the fleet's."""
        drivers = pl.int_range(len(trips), eager=True)
        if "driver" in trips.table.columns and trips.table["driver"].n_unique() > 1:
            drivers = trips.table["driver"]
        table = pl.DataFrame({"pair": _pairs(trips), "driver": drivers, "excess_m": excess_m})
        usual = (
            table.group_by("pair", "driver")
            .agg(pl.median("excess_m"), trips=pl.len())
            .group_by("pair")
            .agg(pl.col("excess_m").quantile(0.5, "lower"), pl.sum("trips"), drivers=pl.len())
            .filter(
                pl.col("excess_m") > _LEAST_PAIR_EXCESS_M,
                pl.col("trips") >= _LEAST_PAIR_TRIPS,
                pl.col("drivers") >= min(_LEAST_PAIR_DRIVERS, drivers.n_unique()),
            )
            .sort("pair")
        )
        return cls(usual["pair"].to_numpy(), usual["excess_m"].to_numpy())

    def between_ends(self, trips: Trips) -> Floats:
        pairs = _pairs(trips)
        rows = np.searchsorted(self.pair, pairs)
        return np.where(
            np.append(self.pair, -1)[rows] == pairs, np.append(self.excess_m, 0)[rows], 0
        )


def _pairs(trips: Trips) -> Ints:
    """The cells of each trip's origin and destination, about 870 m high, as one number."""
    cells = (np.nan_to_num(endpoints(trips)) + np.array([180, 90, 180, 90])) * _CELLS_PER_DEGREE
    return np.asarray((cells.astype(np.int64) << np.array([46, 31, 15, 0])).sum(axis=1))
