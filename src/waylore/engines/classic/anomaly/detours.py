"""Detours: stretches that are both longer and slower than the way that the fleet usually drives.

Overlapping windows of every length are compared with the router, so that a detour counts the same
in a short trip as in a long one. What halts do not explain is padding, and the rest is an errand.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city import Access
from waylore.city.routes import Routes
from waylore.engines.classic.anomaly.usual import UsualRoads
from waylore.engines.classic.anomaly.waypoints import (
    HALT_S,
    Waypoints,
    list_waypoints,
    runs,
    turning_points,
)
from waylore.matching import MatchedTrips
from waylore.routing.router import fastest_routes
from waylore.routing.snapping import MAX_PLACES, PLACE, SnappedPoints, snap

_TOLERANCE = 0.25
"""By this share, another way may be longer than the stretch that it replaces, and be no detour."""
_SHORTEST_WINDOW_MM = 1_000_000
_OVERLAP = 4
"""How many windows of one length hold each point."""
_USUAL_CIRCUITY, _BLOCK_M = 1.3, 200.0
"""A window is routed only if it exceeds the straight line by this factor and this length."""

_EXPECTED = np.dtype(
    [
        ("metres", "f8"),
        ("cost", "f8"),
        ("seconds", "f8"),
        ("replaced_m", "f8"),  # without the start and the end that it shares with the driven route
        ("shared_before", "i8"),  # in rows
        ("shared_after", "i8"),
    ]
)


class Stretches(NamedTuple):
    """Stretches between two waypoints, each compared with the expected route."""

    start: Ints
    end: Ints
    """Narrowed to where the trip leaves the expected route and where it rejoins."""
    excess_m: Floats
    """The strength of the finding: the extra distance that nothing accounts for."""
    extra_m: Floats
    extra_s: Floats
    expected_s: Floats

    def take(self, rows: Ints) -> "Stretches":
        return Stretches._make(column[rows] for column in self)


class Detours(NamedTuple):
    """A row for each trip."""

    padding: Stretches
    """The worst stretch that halts do not explain. Its `excess_m` is 0 if there is none."""
    overall: Stretches
    """The worst if halts are ignored."""
    extra_m: Floats
    extra_s: Floats
    """Of the whole trip; NaN if it cannot be compared."""
    is_round: Bools
    points: Waypoints


def find_detours(matched: MatchedTrips, usual: UsualRoads, faults: Array, halted: Bools) -> Detours:
    """`halted` says so of the step to each fix. `faults` are those to leave out, as FINDING."""
    points, count = list_waypoints(matched, usual, faults, halted), len(matched)
    turns, moving = turning_points(points), points.moving.copy()
    moving[turns] = False
    whole = runs(points.joined)
    windows = _windows(points, *whole), _windows(points, *runs(moving))
    keys = np.unique(np.concatenate(windows))
    start, end = keys >> 32, keys & 0xFFFF_FFFF
    found, trip = compare(matched, usual, points, start, end)[0], points.trip[start]

    # A brief stop may have been traffic after all, so it accounts for only part of the excess.
    halted_s = (points.halted[found.end] - points.halted[found.start]) / 1000
    turned = np.searchsorted(turns, found.start, "right") < np.searchsorted(
        turns, found.end, "right"
    )
    unexplained = (1 - halted_s / HALT_S).clip(0) * ~turned

    def worst(found: Stretches) -> Stretches:
        rows = np.flatnonzero(found.excess_m > 0)
        rows = rows[np.lexsort((-found.excess_m[rows], trip[rows]))]
        rows = rows[np.diff(trip[rows], prepend=-1) > 0]
        columns = [np.zeros(count, column.dtype) for column in found]
        for column, values in zip(columns, found.take(rows), strict=True):
            column[trip[rows]] = values
        return Stretches._make(columns)

    rows = np.searchsorted(keys, whole[0] << 32 | whole[1])
    compared = np.bincount(trip[rows], minlength=count) > 0
    extra_m, extra_s = (
        np.where(compared, np.bincount(trip[rows], column[rows], count), np.nan)
        for column in (found.extra_m, found.extra_s)
    )
    return Detours(
        worst(found._replace(excess_m=found.excess_m * unexplained)),
        worst(found),
        extra_m,
        extra_s,
        np.isin(np.arange(count), points.trip[turns]),
        points,
    )


def _windows(points: Waypoints, first: Ints, last: Ints) -> Ints:
    """Start << 32 | end: of these runs of waypoints, and of the windows in them that may be odd."""
    keys, driven, length = [first << 32 | last], points.driven, _SHORTEST_WINDOW_MM
    while (longer := driven[last] - driven[first] > length + length // _OVERLAP).any():
        first, last, stride = first[longer], last[longer], length // _OVERLAP
        counts = (driven[last] - driven[first] - length) // stride + 2
        offsets, at = ragged.spans(driven[first], counts, stride)
        start = np.searchsorted(driven, at, "right") - 1
        end = np.minimum(np.searchsorted(driven, at + length), last[ragged.owners(offsets)])
        usual_m = _USUAL_CIRCUITY * points.straight_m(start, end) + _BLOCK_M
        keys.append((start << 32 | end)[driven[end] - driven[start] > 1000 * usual_m])
        length *= 2
    return np.concatenate(keys)


def compare(
    matched: MatchedTrips, usual: UsualRoads, points: Waypoints, start: Ints, end: Ints
) -> tuple[Stretches, Routes]:
    """Compare stretches with their expected routes. Figures are NaN where there is no route."""
    routes = fastest_routes(usual.router, *(_places(matched, points, one) for one in (start, end)))
    expected = np.zeros(len(start), _EXPECTED)
    _measure(
        (routes.offsets, routes.segment, routes.metres),
        (matched.routes.segment, points.row[start], points.row[end]),
        (usual.cost_per_m, usual.pace),
        expected,
    )
    driven_m, confident_m, cost, usual_s, halted_s = (
        (total[end] - total[start]) / 1000
        for total in (points.driven, points.confident, points.cost, points.usual, points.halted)
    )
    missing = np.where(routes.counts > 0, 0, np.nan)
    extra_m = driven_m - expected["metres"] + missing
    # A longer way that is no slower, or a slower one that is no longer, is a fair choice.
    slower_m = driven_m * (1 - expected["cost"] / cost.clip(1e-3))
    excess_m = np.minimum(extra_m, slower_m) - _TOLERANCE * expected["replaced_m"]
    excess_m *= confident_m / driven_m
    # The expected route is timed in this trip's traffic, by its own time over the usual one.
    seconds = matched.trips.time[points.fix[end]] - matched.trips.time[points.fix[start]]
    expected_s = (seconds - halted_s) * expected["seconds"] / usual_s.clip(1) + missing
    leave = np.searchsorted(points.row, points.row[start] + expected["shared_before"]) - 1
    rejoin = np.searchsorted(points.row, points.row[end] - expected["shared_after"], "right")
    leave = leave.clip(start, end - 1)
    stretches = Stretches(
        leave, rejoin.clip(leave + 1, end), excess_m, extra_m, seconds - expected_s, expected_s
    )
    return stretches, routes


def _places(matched: MatchedTrips, points: Waypoints, chosen: Ints) -> SnappedPoints:
    """Where these waypoints were matched; or the nearest open road, if the router bars that one."""
    segment = matched.routes.segment[points.row[chosen]]
    places = np.zeros((len(chosen), MAX_PLACES), PLACE)
    places["segment"][:, 0], places["segment"][:, 1:] = segment, -1
    places["offset_m"][:, 0] = matched.fixes.offset_m[points.fix[chosen]]
    closed = np.flatnonzero(matched.city.network.access[segment] != Access.OPEN)
    if len(closed):
        lon, lat = points.lon[chosen[closed]], points.lat[chosen[closed]]
        places[closed] = snap(matched.city, (lon, lat)).places
    return SnappedPoints(places)


@lean_kernel
def _measure(
    routes: tuple[Ints, Ints, Floats],
    driven: tuple[Ints, Ints, Ints],
    per_m: tuple[Floats, Floats],
    found: Array,
) -> None:
    """Total each expected route, and find how much of it is shared with the driven rows."""
    (offsets, segment, metres), (taken, first, last) = routes, driven
    for index, total in enumerate(found):
        begin, end = offsets[index], offsets[index + 1]
        most = min(end - begin, last[index] - first[index] + 1)
        before = after = 0
        while before < most and segment[begin + before] == taken[first[index] + before]:
            before += 1
        while before + after < most and segment[end - 1 - after] == taken[last[index] - after]:
            after += 1
        total.shared_before, total.shared_after = before, after
        for row in range(begin, end):
            total.metres += metres[row]
            total.cost += metres[row] * per_m[0][segment[row]]
            total.seconds += metres[row] * per_m[1][segment[row]]
            total.replaced_m += metres[row] * (begin + before <= row < end - after)
