"""Stretches that were driven a much longer way than the roads require.

Straight lines pick out each trip's most roundabout stretch, so that one search settles the trip.
Only unbroken parts of a route are judged: where the map lacks roads, the best way is unknown.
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
    note,
    one_track,
    size,
)
from waylore.matching import OUTLIER
from waylore.routing.graph import (
    GOAL,
    START,
    SearchMemory,
    SearchTarget,
    TurnGraph,
    build_graph,
    find_paths,
    list_turns,
    new_search,
    trace_back,
)

# A longer way by a larger road is no detour. Costs are metres of an ordinary main street.
_CAR_FACTORS = {"motorway": 0.75, "primary": 0.9, "secondary": 0.95, "local": 1.15}
_CAR_FACTORS |= {"service": 1.4, "path": 1.4}
_ACCESS_FACTORS = (1, 3, 10)
_U_TURN_M = 150.0
_BANNED_TURN_M = 300.0
_WINDING = 1.5
"""The most that roads usually add to a straight line."""
_EXPECTED_FACTOR = 1.1
_GRACE_M = 1_000.0
"""Added to the best way, so that going round a block is not a large share of it."""
_CHECKPOINTS = 24
_HOME_SHARE = 0.4
"""A trip that ends within this share of its greatest distance from the start is a round trip."""

_MARK = np.dtype([("fix", "i8"), ("cost", "f8")])
"""A matched fix, and the cost of the trip up to it."""


class _Roads(NamedTuple):
    graph: TurnGraph
    factor: Floats
    """The cost of a metre of each segment, whether or not it is open."""


class _Rows(NamedTuple):
    segment: Ints
    from_m: Floats
    to_m: Floats


class _Room(NamedTuple):
    search: SearchMemory
    starts: Array
    goals: Array
    path: Ints
    marks: Array


def find_detours(city: City, routes: Routes, offsets: Ints, tracks: Track, found: Array) -> None:
    """Fill in DETOUR or ROUND_TRIP: the needless cost, as a share of the best way's."""
    roads = city.derived(_price)
    marks = np.empty(np.diff(offsets).max(initial=0), _MARK)
    path = np.empty(len(city), np.int32)
    room = _Room(new_search(roads.graph), np.zeros(1, START), np.zeros(1, GOAL), path, marks)
    _scan(roads, _Rows(routes.segment, routes.from_m, routes.to_m), offsets, tracks, room, found)


def _price(city: City) -> _Roads:
    network, turns = city.network, city.derived(list_turns)
    by_class = _CAR_FACTORS if city.profile == "car" else {}
    factor = np.array([by_class.get(name, 1.0) for name in ROAD_CLASSES])[network.road_class]
    cost = network.length_m * factor * np.array(_ACCESS_FACTORS)[network.access]
    turn_m = _U_TURN_M * turns.reverses + _BANNED_TURN_M * turns.banned
    return _Roads(build_graph(city, cost, turn_m), factor)


@lean_kernel
def _scan(
    roads: _Roads, rows: _Rows, offsets: Ints, tracks: Track, room: _Room, found: Array
) -> None:
    for trip in range(len(found)):
        track = one_track(tracks, offsets, trip)
        marks = room.marks[: _list_marks(roads, rows, track, room.marks)]
        first, last = _most_roundabout(track, marks)
        if first < last:
            _judge(roads, rows, track, marks[first : last + 1], room, found[trip])


@lean_kernel
def _list_marks(roads: _Roads, rows: _Rows, track: Track, marks: Array) -> int:
    count, total = 0, 0.0
    for fix in range(len(track.row)):
        if track.row[fix] < 0:
            continue
        if count:
            total += _step_cost(roads, rows, track, marks[count - 1].fix, fix)
        marks[count].fix, marks[count].cost = fix, total
        count += 1
    return count


@lean_kernel
def _step_cost(roads: _Roads, rows: _Rows, track: Track, start: int, end: int) -> float:
    """Only what the fixes bear out: a loop between two of them may be the matcher's invention."""
    cost, metres = 0.0, 0.0
    for row in range(track.row[start], track.row[end] + 1):
        from_m = track.offset_m[start] if row == track.row[start] else rows.from_m[row]
        to_m = track.offset_m[end] if row == track.row[end] else rows.to_m[row]
        cost += (to_m - from_m) * roads.factor[rows.segment[row]]
        metres += to_m - from_m
    return cost * min(_WINDING * size(move_m(track, start, end)) / max(metres, 1.0), 1.0)


@lean_kernel
def _most_roundabout(track: Track, marks: Array) -> tuple[int, int]:
    best, found, stride = 0.0, (0, 0), max(len(marks) // _CHECKPOINTS, 1)
    for first in range(0, len(marks), stride):
        for last in range(len(marks) - 1, first, -stride):
            start, end = marks[first], marks[last]
            beyond = end.cost - start.cost - _WINDING * size(move_m(track, start.fix, end.fix))
            if beyond > best and track.part[start.fix] == track.part[end.fix]:
                best, found = beyond, (first, last)
    return found


@lean_kernel
def _judge(
    roads: _Roads, rows: _Rows, track: Track, marks: Array, room: _Room, found: Array
) -> None:
    """Compare the way between the first and last of these marks with the best."""
    first, last, driven = marks[0].fix, marks[-1].fix, marks[-1].cost - marks[0].cost
    start, goal = room.starts[0], room.goals[0]
    start.segment, start.offset_m = rows.segment[track.row[first]], track.offset_m[first]
    goal.segment, goal.offset_m = rows.segment[track.row[last]], track.offset_m[last]
    goal.cost, goal.step = driven, -1
    best_m, between = np.float64(abs(goal.offset_m - start.offset_m)), 0
    if goal.segment == start.segment:
        goal.cost = best_m * roads.factor[goal.segment]
    else:
        aim = SearchTarget(point_at(track.points, last), _EXPECTED_FACTOR, 0.0, np.inf, 0.0)
        find_paths(roads.graph, room.search, room.starts, room.goals, aim)
        if goal.step < 0:
            return
        between, _ = trace_back(room.search, goal.step, room.path, 0)
        best_m = roads.graph.length_m[start.segment] - start.offset_m + goal.offset_m
        for segment in room.path[:between]:
            best_m += roads.graph.length_m[segment]
    extra_m = max(track.along_m[last] - track.along_m[first] - best_m, 0.0)
    first, last = _parting(rows, track, marks, room.path[:between])
    kind = ROUND_TRIP if _comes_home(track) else DETOUR
    note(found, kind, (driven - goal.cost) / (goal.cost + _GRACE_M), first, last, extra_m)


@lean_kernel
def _parting(rows: _Rows, track: Track, marks: Array, backwards: Ints) -> tuple[int, int]:
    """The last fix before the trip leaves the best way, and the first after it rejoins."""
    leave, rejoin, shared = track.row[marks[0].fix] + 1, track.row[marks[-1].fix] - 1, 0
    while (
        shared < len(backwards) and leave < rejoin and rows.segment[leave] == backwards[-1 - shared]
    ):
        leave, shared = leave + 1, shared + 1
    for segment in backwards[: len(backwards) - shared]:
        if rejoin <= leave or rows.segment[rejoin] != segment:
            break
        rejoin -= 1
    first, last = 0, len(marks) - 1
    while first + 1 < last and track.row[marks[first + 1].fix] < leave:
        first += 1
    while last - 1 > first and track.row[marks[last - 1].fix] > rejoin:
        last -= 1
    return marks[first].fix, marks[last].fix


@lean_kernel
def _comes_home(track: Track) -> bool:
    home, away_m, farthest_m = -1, 0.0, 0.0
    for fix in range(len(track.status)):
        if track.status[fix] != OUTLIER:
            home = fix if home < 0 else home
            away_m = size(move_m(track, home, fix))
            farthest_m = max(farthest_m, away_m)
    return away_m < _HOME_SHARE * farthest_m
