"""Detours: stretches that were driven a much longer way than the shortest path.

Straight-line distances select each trip's most circuitous stretch, so a trip needs only one search.
Only unbroken parts of a route are tested: where the map lacks roads, the shortest path is unknown.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes
from waylore.city.spatial_index import point_at
from waylore.engines.classic.anomaly.findings import (
    DETOUR,
    ROUND_TRIP,
    Track,
    move_m,
    norm,
    one_track,
    record,
)
from waylore.matching import OUTLIER
from waylore.matching.search import (
    GOAL,
    START,
    SearchGraph,
    SearchMemory,
    SearchTarget,
    build_graph,
    find_paths,
    new_search,
    trace_back,
)
from waylore.routing.graph import list_turns

# A longer route on larger roads is no detour. Costs are in metres of an ordinary main street.
_CAR_FACTORS = {"motorway": 0.75, "primary": 0.9, "secondary": 0.95, "local": 1.15}
_CAR_FACTORS |= {"service": 1.4, "path": 1.4}
_ACCESS_FACTORS = (1, 3, 10)
_U_TURN_M = 150.0
_BANNED_TURN_M = 300.0
_MAX_CIRCUITY = 1.5
"""The most by which a road distance usually exceeds the straight line, as a factor."""
_HEURISTIC_FACTOR = 1.1
_SLACK_M = 1_000.0
"""Added to the shortest path's cost, so that going round a block is a small share of it."""
_CHECKPOINTS = 24
_ROUND_TRIP_SHARE = 0.4
"""A trip that ends within this share of its greatest distance from the start is a round trip."""

_WAYPOINT = np.dtype([("fix", "i8"), ("cost", "f8")])
"""A matched fix, and the cost of the trip up to it."""


class _PricedRoutes(NamedTuple):
    """The rows of all routes, and the graph in which to find their alternatives."""

    graph: SearchGraph
    factor: Floats
    """The cost of a metre of each segment, whether or not it is open."""
    segment: Ints
    from_m: Floats
    to_m: Floats


class _DetourScratch(NamedTuple):
    search: SearchMemory
    starts: Array
    goals: Array
    path: Ints
    points: Array


def find_detours(city: City, routes: Routes, offsets: Ints, tracks: Track, found: Array) -> None:
    """Fill in DETOUR or ROUND_TRIP: the excess cost, as a share of the shortest path's."""
    graph, factor = city.derived(_detour_graph)
    rows = _PricedRoutes(graph, factor, routes.segment, routes.from_m, routes.to_m)
    points = np.empty(np.diff(offsets).max(initial=0), _WAYPOINT)
    ends, path = (np.zeros(1, START), np.zeros(1, GOAL)), np.empty(len(city), np.int32)
    search = new_search(len(city), 8 * len(city) + 4096)
    _scan(rows, offsets, tracks, _DetourScratch(search, *ends, path, points), found)


def _detour_graph(city: City) -> tuple[SearchGraph, Floats]:
    network, turns = city.network, city.derived(list_turns)
    by_class = _CAR_FACTORS if city.profile == "car" else {}
    factor = np.array([by_class.get(name, 1.0) for name in ROAD_CLASSES])[network.road_class]
    per_m = factor * np.array(_ACCESS_FACTORS)[network.access]
    turn_m = _U_TURN_M * turns.reverses + _BANNED_TURN_M * turns.banned
    return build_graph(city, per_m, turn_m, 0.0), factor


@lean_kernel
def _scan(
    rows: _PricedRoutes, offsets: Ints, tracks: Track, scratch: _DetourScratch, found: Array
) -> None:
    for trip in range(len(found)):
        track = one_track(tracks, offsets, trip)
        points = scratch.points[: _list_waypoints(rows, track, scratch.points)]
        first, last = _most_circuitous(track, points)
        if first < last:
            _test_stretch(rows, track, points[first : last + 1], scratch, found[trip])


@lean_kernel
def _list_waypoints(rows: _PricedRoutes, track: Track, points: Array) -> int:
    count, total = 0, 0.0
    for fix in range(len(track.row)):
        if track.row[fix] < 0:
            continue
        if count:
            total += _step_cost(rows, track, points[count - 1].fix, fix)
        points[count].fix, points[count].cost = fix, total
        count += 1
    return count


@lean_kernel
def _step_cost(rows: _PricedRoutes, track: Track, start: int, end: int) -> float:
    """Capped by the straight line, since a loop between two fixes may be a matching error."""
    cost, metres = 0.0, 0.0
    for row in range(track.row[start], track.row[end] + 1):
        from_m = track.offset_m[start] if row == track.row[start] else rows.from_m[row]
        to_m = track.offset_m[end] if row == track.row[end] else rows.to_m[row]
        cost += (to_m - from_m) * rows.factor[rows.segment[row]]
        metres += to_m - from_m
    return cost * min(_MAX_CIRCUITY * norm(move_m(track, start, end)) / max(metres, 1.0), 1.0)


@lean_kernel
def _most_circuitous(track: Track, points: Array) -> tuple[int, int]:
    best, found, stride = 0.0, (0, 0), max(len(points) // _CHECKPOINTS, 1)
    for first in range(0, len(points), stride):
        for last in range(len(points) - 1, first, -stride):
            start, end = points[first], points[last]
            excess = end.cost - start.cost - _MAX_CIRCUITY * norm(move_m(track, start.fix, end.fix))
            if excess > best and track.part[start.fix] == track.part[end.fix]:
                best, found = excess, (first, last)
    return found


@lean_kernel
def _test_stretch(
    rows: _PricedRoutes, track: Track, points: Array, scratch: _DetourScratch, found: Array
) -> None:
    """Compare the route from the first to the last waypoint with the shortest path."""
    first, last, driven = points[0].fix, points[-1].fix, points[-1].cost - points[0].cost
    start, goal = scratch.starts[0], scratch.goals[0]
    start.segment, start.offset_m = rows.segment[track.row[first]], track.offset_m[first]
    goal.segment, goal.offset_m = rows.segment[track.row[last]], track.offset_m[last]
    goal.cost, goal.step = driven, -1
    best_m, between = np.float64(abs(goal.offset_m - start.offset_m)), 0
    if goal.segment == start.segment:
        goal.cost = best_m * rows.factor[goal.segment]
    else:
        end = point_at(track.points, last)
        aim = SearchTarget(end, _HEURISTIC_FACTOR, 0.0, 0.0, np.inf, (end, end), np.inf)
        find_paths(rows.graph, scratch.search, scratch.starts, scratch.goals, aim, 0)
        if goal.step < 0:
            return
        between = trace_back(scratch.search.steps, goal.step, scratch.path)
        best_m = rows.graph.nodes[start.segment].length_m - start.offset_m + goal.offset_m
        for segment in scratch.path[:between]:
            best_m += rows.graph.nodes[segment].length_m
    extra_m = max(track.along_m[last] - track.along_m[first] - best_m, 0.0)
    first, last = _divergence(rows, track, points, scratch.path[:between])
    kind = ROUND_TRIP if _is_round_trip(track) else DETOUR
    record(found, kind, (driven - goal.cost) / (goal.cost + _SLACK_M), first, last, extra_m)


@lean_kernel
def _divergence(
    rows: _PricedRoutes, track: Track, points: Array, backwards: Ints
) -> tuple[int, int]:
    """The last fix before the trip leaves the shortest path, and the first after it rejoins."""
    leave, rejoin, shared = track.row[points[0].fix] + 1, track.row[points[-1].fix] - 1, 0
    for segment in backwards[::-1]:
        if rejoin <= leave or rows.segment[leave] != segment:
            break
        leave, shared = leave + 1, shared + 1
    for segment in backwards[: len(backwards) - shared]:
        if rejoin <= leave or rows.segment[rejoin] != segment:
            break
        rejoin -= 1
    first, last = 0, len(points) - 1
    while first + 1 < last and track.row[points[first + 1].fix] < leave:
        first += 1
    while last - 1 > first and track.row[points[last - 1].fix] > rejoin:
        last -= 1
    return points[first].fix, points[last].fix


@lean_kernel
def _is_round_trip(track: Track) -> bool:
    origin, away_m, farthest_m = -1, 0.0, 0.0
    for fix in range(len(track.status)):
        if track.status[fix] != OUTLIER:
            origin = fix if origin < 0 else origin
            away_m = norm(move_m(track, origin, fix))
            farthest_m = max(farthest_m, away_m)
    return away_m < _ROUND_TRIP_SHARE * farthest_m
