"""The fastest routes between points, obeying access rules and turn restrictions."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.city.model import Access, City
from waylore.city.routes import ROW, Routes
from waylore.city.spatial_index import (
    HIT,
    MercatorPoint,
    RoadGrid,
    build_grid,
    find_near_pieces,
    mercator_points,
    point_at,
)
from waylore.routing.graph import (
    GOAL,
    START,
    SearchMemory,
    SearchTarget,
    TurnGraph,
    build_graph,
    cost_per_m,
    find_paths,
    list_turns,
    new_search,
    trace_back,
)

SNAP_M = 300.0
"""The greatest distance from an origin or a destination to its road."""
_SNAP_S_PER_M = 3.0  # slower than walking, so that a route ends at the nearest usable road
_RIGHT_ANGLE_S = 4.0
_U_TURN_S = 40.0


class Router(NamedTuple):
    """A graph with costs in seconds, and the index that snaps points to it."""

    graph: TurnGraph
    grid: RoadGrid
    min_s_per_m: float


def build_router(city: City, seconds: Floats | None = None) -> Router:
    """Build a router from each segment's travel time, which is free flow by default."""
    network, turns = city.network, city.derived(list_turns)
    if seconds is None:
        seconds = network.length_m / network.speed_mps
    turn_s = np.where(turns.choices > 1, np.abs(turns.angle_rad) / (np.pi / 2) * _RIGHT_ANGLE_S, 0)
    turn_s = np.where(turns.banned, np.inf, np.where(turns.reverses, _U_TURN_S, turn_s))
    graph = build_graph(city, np.where(network.access == Access.OPEN, seconds, np.inf), turn_s)
    min_s_per_m = max(float(np.min(seconds / network.length_m)), 1e-3)
    return Router(graph, city.derived(build_grid, SNAP_M), min_s_per_m)


def fastest_routes(
    router: Router, origins: tuple[Floats, Floats], destinations: tuple[Floats, Floats]
) -> Routes:
    """A route for each pair of (longitude, latitude); an empty one where there is none."""
    points = mercator_points(*origins), mercator_points(*destinations)
    return Routes.of_rows(*_route_all(router, new_search(router.graph), *points))


@kernel
def _route_all(
    router: Router, search: SearchMemory, origins: Floats, destinations: Floats
) -> tuple[Ints, Array]:
    hits, starts, goals = np.empty(32, HIT), np.empty(64, START), np.empty(64, GOAL)
    path = np.empty(len(search.labels) + 2, np.int32)
    counts, rows, used = np.zeros(len(origins), np.int64), np.empty(len(path), ROW), 0
    for trip in range(len(origins)):
        if used + len(path) > len(rows):
            rows = np.concatenate((rows, rows))
        origin, destination = point_at(origins, trip), point_at(destinations, trip)
        first = starts[: _snap(router, origin, hits, starts)]
        last = goals[: _snap(router, destination, hits, goals)]
        straight = math.hypot(destination.x - origin.x, destination.y - origin.y)
        limit_s = 7200 + straight * destination.scale  # allows for a long detour, or for walking
        target = SearchTarget(destination, router.min_s_per_m, 0.0, limit_s, 0.0)
        counts[trip] = _route_one(router.graph, search, first, last, target, path, rows[used:])
        used += counts[trip]
    return counts, rows[:used]


@lean_kernel
def _snap(router: Router, point: MercatorPoint, hits: Array, ends: Array) -> int:
    """Write a start or a goal for each open segment near a point; return the count."""
    graph, count = router.graph, 0
    for hit in hits[: find_near_pieces(router.grid, point, hits)]:
        for segment in (2 * hit.piece, 2 * hit.piece + 1):
            if graph.segments[segment].cost < np.inf:
                end = ends[count]
                end.segment, end.cost = segment, hit.distance_m * _SNAP_S_PER_M
                length_m = graph.length_m[segment]
                along_m = min(hit.along_m, length_m)
                end.offset_m = length_m - along_m if segment & 1 else along_m
                count += 1
    return count


@lean_kernel
def _route_one(
    graph: TurnGraph,
    search: SearchMemory,
    starts: Array,
    goals: Array,
    target: SearchTarget,
    path: Ints,
    rows: Array,
) -> int:
    """Write the cheapest route from any start to any goal to `rows`; return the row count."""
    # The search misses a goal that lies ahead on a start's own segment, so try those first.
    for goal in goals:
        goal.penalty, goal.cost = goal.cost, np.inf
        for index, start in enumerate(starts):
            if start.segment == goal.segment and start.offset_m <= goal.offset_m:
                ahead = (goal.offset_m - start.offset_m) * cost_per_m(graph, goal.segment)
                goal.cost, goal.step = start.cost + ahead + goal.penalty, -1 - index
    if len(goals):
        find_paths(graph, search, starts, goals, target)
    best, best_cost = -1, np.inf
    for index, goal in enumerate(goals):
        if goal.cost < best_cost:
            best, best_cost = index, goal.cost
    if best < 0:
        return 0
    goal = goals[best]
    path[0], count, first = goal.segment, 1, -1 - goal.step
    if goal.step >= 0:
        count, first = trace_back(search, goal.step, path, 1)
        path[count] = starts[first].segment
        count += 1
    for index in range(count):
        row, segment = rows[index], path[count - 1 - index]
        row.segment, row.from_m, row.to_m, row.part = segment, 0, graph.length_m[segment], 0
    rows[0].from_m, rows[count - 1].to_m = starts[first].offset_m, goal.offset_m
    return count
