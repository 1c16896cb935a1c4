"""The matched fixes of trips, with the distance driven between them and where the trips halt."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.city.routes import locate
from waylore.engines.classic.anomaly.findings import DISPLACED, JUMP, OUTLYING
from waylore.engines.classic.anomaly.usual import BRIEF_STOP_M, BRIEF_STOP_S, UsualRoads
from waylore.matching import MatchedTrips
from waylore.matching.costs import COSTS
from waylore.matching.lengths import NOISE_M
from waylore.trips import Trips
from waylore.trips.cleaning.timestamps import steps
from waylore.trips.stops import find_stops, still_steps

HALT_S, _HALT_M = 120.0, 50.0
_WALKING_MPS = 1.0
_CORNER = 2**0.5
"""The way round a right angle, over the straight line. More may be a matching error."""
_MAX_SPEED_RATIO = 4.0
"""A step that is so many times as fast as is usual on its roads was not driven."""
_CLOCK_ERROR_S = 10.0
_ROUND_TRIP_SHARE = 0.5
"""A round trip ends within this share of its greatest distance from the start."""


def find_halts(matched: MatchedTrips, usual: UsualRoads) -> Bools:
    """Whether the step to each fix is part of a halt.

    A halt is a stop of two minutes, a brief one where traffic does not queue, or two minutes
    without a fix after which the vehicle has hardly moved.
    """
    trips = matched.trips
    seconds = steps(trips.time, trips.offsets)
    halted = still_steps(trips, trips.offsets, HALT_S, _HALT_M)
    halted |= (seconds >= HALT_S) & (trips.step_m() < _WALKING_MPS * seconds)
    _, first, last = find_stops(trips, trips.offsets, BRIEF_STOP_S, BRIEF_STOP_M)
    chosen = ~np.append(usual.queues, False)[matched.fix_segments[last]]
    halted[ragged.spans(first[chosen] + 1, (last - first)[chosen])[1]] = True
    return halted


class Waypoints(NamedTuple):
    """The matched fixes of all trips, in order.

    The running totals are in thousandths, so that a difference does not depend on the other trips.
    """

    fix: Ints
    trip: Ints
    row: Ints
    lon: Floats
    lat: Floats
    """On the road."""
    driven: Ints
    """Metres."""
    confident: Ints
    """Metres, weighted by the confidence of the match."""
    cost: Ints
    usual: Ints
    """Seconds at the fleet's pace."""
    halted: Ints
    """Seconds."""
    joined: Bools
    """Whether the step from the waypoint before was driven, by the same trip."""
    moving: Bools
    """The same, and with no halt on the way."""

    def straight_m(self, start: Ints, end: Ints) -> Floats:
        return distance_m(self.lon[start], self.lat[start], self.lon[end], self.lat[end])


def running(values: Floats) -> Ints:
    """The running total in thousandths."""
    return np.cumsum(np.rint(values * 1000).astype(np.int64))


def list_waypoints(
    matched: MatchedTrips, usual: UsualRoads, faults: Array, halted: Bools
) -> Waypoints:
    """Misplaced fixes are left out, and nothing is measured across a jump."""
    trips, routes = matched.trips, matched.routes
    misplaced = _within(trips, faults[:, DISPLACED]) | _within(trips, faults[:, OUTLYING])
    jumped = _within(trips, faults[:, JUMP], skipped=1)
    fix = np.flatnonzero((matched.fix_rows >= 0) & ~misplaced)
    row, offset_m = matched.fix_rows[fix], matched.fixes.offset_m[fix]
    before = np.maximum(np.arange(len(fix)) - 1, 0)
    trip = ragged.owners(trips.offsets)[fix]
    lon, lat = locate(matched.city, routes.segment[row], offset_m)
    straight_m = distance_m(lon[before], lat[before], lon, lat)
    row_m, left_m = routes.metres.astype(float), routes.to_m[row] - offset_m.astype(float)

    def by_step(per_m: Floats) -> Floats:
        """Per metre of each step's route; across a break, that of the road where it resumes."""
        total = running(row_m * per_m)[row] - np.rint(left_m * per_m[row] * 1000).astype(np.int64)
        return np.where(routed, (total - total[before]) / 1000 / route_m.clip(1), per_m[row])

    route_m = matched.fixes.along_m[fix].astype(float)
    route_m -= route_m[before]
    routed = (routes.part[row] == routes.part[row[before]]) & (route_m >= 1)
    confidence = by_step(matched.traversal_confidence).clip(0, 1)
    pace = by_step(usual.pace[routes.segment])
    driven_m = np.where(routed, np.minimum(route_m, _CORNER * straight_m), straight_m)

    def since_before(flags: Bools | Floats) -> Ints:
        total = running(flags.astype(float))[fix]
        return np.asarray(total - total[before])

    seconds = trips.time[fix] - trips.time[fix[before]]
    too_fast = straight_m > COSTS[matched.city.profile].top_speed_mps * seconds.clip(1) + NOISE_M
    too_fast |= straight_m * pace > _MAX_SPEED_RATIO * seconds + _CLOCK_ERROR_S
    joined = (np.diff(trip, prepend=-1) == 0) & ~too_fast & (since_before(jumped) == 0)
    halted_ms = since_before(np.where(halted, steps(trips.time, trips.offsets), 0))
    driven_m, pace, confidence = (np.where(joined, one, 0) for one in (driven_m, pace, confidence))
    cost = driven_m * np.where(joined, by_step(usual.cost_per_m[routes.segment]), 0)
    driven, confident = running(driven_m + 1e-3), running(driven_m * confidence)
    totals = driven, confident, running(cost), running(driven_m * pace)
    moving = joined & (since_before(halted) == 0)
    return Waypoints(fix, trip, row, lon, lat, *totals, np.cumsum(halted_ms), joined, moving)


def _within(trips: Trips, found: Array, skipped: int = 0) -> Bools:
    """Which fixes lie in their trip's finding, but for the first `skipped`."""
    first = found["first"] + skipped
    counts = np.where(found["strength"] > 0, found["last"] + 1 - first, 0)
    inside = np.zeros(len(trips.lon), bool)
    inside[ragged.spans(trips.offsets[:-1] + first, counts)[1]] = True
    return inside


def runs(linked: Bools) -> tuple[Ints, Ints]:
    """The first and last item of each run, given which items are linked to the one before."""
    edges = np.flatnonzero(np.diff(linked, prepend=False, append=False))
    return edges[::2] - 1, edges[1::2] - 1


def turning_points(points: Waypoints) -> Ints:
    """The farthest waypoint of each round trip, which is taken to be its destination."""
    first = np.flatnonzero(np.diff(points.trip, prepend=-1))
    if not len(first):
        return first
    offsets = np.append(first, len(points.trip))
    owner = ragged.owners(offsets)
    away_m = points.straight_m(first[owner], np.arange(len(owner)))
    farthest_m = np.maximum.reduceat(away_m, first)
    returns = away_m[offsets[1:] - 1] < _ROUND_TRIP_SHARE * farthest_m
    return np.flatnonzero(returns[owner] & (away_m == farthest_m[owner]))
