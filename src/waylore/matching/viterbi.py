"""The most likely road positions for a track's key fixes.

A transition costs its route's length, less the straight distance between its fixes. That adds up
along the route, so one search from all live states at once settles a whole column of the trellis,
and no table of distances is needed. Beside the states on roads there are two ways to give up on a
fix: carry the live states past it (an outlier), or leave the network and rejoin it later (a break).
"""

import math
from typing import NamedTuple

import numpy as np

from waylore.arrays import Array, Floats, Ints
from waylore.city.graph import Graph
from waylore.city.grid import HIT, Grid, find_near, point_at
from waylore.city.search import (
    GOAL,
    START,
    Aim,
    Search,
    cost_per_m,
    find_paths,
    new_search,
    trace_back,
)
from waylore.compiled import lean_kernel
from waylore.matching.costs import (
    STRAY_NATS,
    UNEXPLAINED_FACTOR,
    Costs,
    break_cost,
    metres_per_nat,
    receiver_sigma_m,
    residual_nats,
)
from waylore.matching.track import Track, gap_m, out_of_reach

FORWARD, TURNED, BROKEN = 0, 1, 2
STATE = np.dtype(
    [
        ("fix", "i4"),
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("previous", "i4"),
        ("arrival", "i4"),  # FORWARD from `previous`, after it TURNED on the spot, or BROKEN
        ("path", "i4"),  # where the segments in between are listed, last first
        ("path_length", "i4"),  # -1 if the previous state's segment was never left
    ]
)
_LIVE = np.dtype([("state", "i4"), ("cost", "f4"), ("skipped", "i4"), ("skipped_m", "f4")])
_PIECES = 12  # candidates for a fix
_MAX_LIVE = 6 * _PIECES
_BRIDGE_M = 300.0  # two or more stray fixes that go farther have left the network
NO_ROOM = -2


class Matcher(NamedTuple):
    """All that is shared between trips and threads."""

    graph: Graph
    grid: Grid
    speed_mps: Floats
    costs: Costs


class Column(NamedTuple):
    """Working memory for one fix."""

    goals: Array
    starts: Array  # two for each live state: straight on, and turned round
    live: Array
    fresh: Array


class Trellis(NamedTuple):
    """Working memory for one trip."""

    hits: Array  # [keys, _PIECES]: the roads near each key fix
    hit_counts: Ints
    states: Array
    paths: Ints
    column: Column
    search: Search


class _Sight(NamedTuple):
    """One key fix, and how far to trust it."""

    fix: int
    hits: Array
    sigma_m: float
    nat_m: float


class _Exit(NamedTuple):
    """A state at which to end a part, and what it has cost up to now."""

    state: int
    cost: float


def new_trellis(graph: Graph, fixes: int, room: int) -> Trellis:
    """Working memory for a trip of this many fixes, with about `room` states for each."""
    size = room * (fixes + 1000)
    column = Column(
        np.empty(2 * _PIECES, GOAL),
        np.empty(2 * _MAX_LIVE, START),
        np.empty(_MAX_LIVE, _LIVE),
        np.empty(2 * _PIECES, _LIVE),
    )
    paths = np.empty(4 * size + len(graph.segments), np.int32)
    hits, counts = np.empty((fixes, _PIECES), HIT), np.empty(fixes, np.int64)
    return Trellis(hits, counts, np.empty(size, STATE), paths, column, new_search(graph))


@lean_kernel
def decode(matcher: Matcher, trellis: Trellis, track: Track, keys: Ints) -> int:
    """The last state of the best chain; -1 if no fix is on a road, NO_ROOM if memory ran out."""
    costs, column = matcher.costs, trellis.column
    sigma_m = _survey(matcher, trellis, track, keys)
    live, states, paths = 0, 0, 0
    off_road = ended = _Exit(-1, 0.0)
    for index, fix in enumerate(keys):
        before, after = keys[max(index - 1, 0)], keys[min(index + 1, len(keys) - 1)]
        step_m = gap_m(track, before, fix)
        nat_m = metres_per_nat(step_m if index else gap_m(track, fix, after))
        jump = out_of_reach(track, before, fix)
        unexplained = 0.0 if jump else UNEXPLAINED_FACTOR * step_m
        off_road, ended = _plus(off_road, unexplained), _plus(ended, unexplained)
        if live:
            price = break_cost(costs, step_m, track.time[fix] - track.time[before])
            off_road = _cheaper(
                off_road, _best(column.live[:live], 0.0 if jump else price + unexplained)
            )
            live = 0 if jump else live
        sight = _Sight(fix, trellis.hits[index, : trellis.hit_counts[index]], sigma_m, nat_m)
        goals = _list_goals(matcher, column, sight, off_road.cost)
        if goals and live:
            _connect(matcher, trellis, track, sight, live, goals)
        if states + goals > len(trellis.states):
            return NO_ROOM
        fresh, paths = _admit(matcher, trellis, fix, goals, off_road.state, states, paths)
        if paths == NO_ROOM:
            return NO_ROOM
        states += fresh
        stray = STRAY_NATS * nat_m
        live = _carry(column, live, fresh, stray + unexplained, step_m, costs.beam_m)
        off_road = _plus(off_road, stray)
        ended = _cheaper(_plus(ended, stray), _best(column.live[:live], 0.0))
        floor = min(ended.cost, off_road.cost)  # keeps single precision exact enough on long trips
        for entry in column.live[:live]:
            entry.cost -= floor
        off_road, ended = _plus(off_road, -floor), _plus(ended, -floor)
    return ended.state


@lean_kernel
def _survey(matcher: Matcher, trellis: Trellis, track: Track, keys: Ints) -> float:
    """Find the roads near each key, and judge the receiver's error by how near the nearest are."""
    total_m, seen = 0.0, 0
    for index, fix in enumerate(keys):
        hits = trellis.hits[index]
        trellis.hit_counts[index] = find_near(matcher.grid, point_at(track.points, fix), hits)
        if trellis.hit_counts[index]:
            total_m, seen = total_m + min(hits[0].distance_m, 25.0), seen + 1
    return receiver_sigma_m(total_m, seen)


@lean_kernel
def _plus(choice: _Exit, cost: float) -> _Exit:
    return _Exit(choice.state, choice.cost + cost)


@lean_kernel
def _cheaper(first: _Exit, second: _Exit) -> _Exit:
    return second if second.cost < first.cost else first


@lean_kernel
def _best(live: Array, extra: float) -> _Exit:
    best = _Exit(-1, np.inf)
    for entry in live:
        best = _cheaper(best, _Exit(np.int64(entry.state), entry.cost + extra))  # type: ignore[arg-type]
    return best


@lean_kernel
def _list_goals(matcher: Matcher, column: Column, sight: _Sight, rejoin: float) -> int:
    """List the fix's candidates, each reached for now by rejoining the network at that cost."""
    graph, costs, count = matcher.graph, matcher.costs, 0
    for hit in sight.hits:
        penalty = sight.nat_m * residual_nats(hit.distance_m / sight.sigma_m)
        if count and penalty > column.goals[0].penalty + 2 * costs.beam_m:
            break
        length_m = graph.length_m[2 * hit.piece]
        along_m = min(hit.along_m, length_m)
        for segment in (2 * hit.piece, 2 * hit.piece + 1):
            goal = column.goals[count]
            goal.segment, goal.penalty, goal.step = segment, penalty, -1
            goal.offset_m = length_m - along_m if segment & 1 else along_m
            # A trip is as unlikely to start on a shunned road as to drive a little way along it.
            goal.cost = (
                rejoin + penalty + costs.spacing_m * max(cost_per_m(graph, segment) - 1.2, 0)
            )
            count += 1
    return count


@lean_kernel
def _connect(
    matcher: Matcher, trellis: Trellis, track: Track, sight: _Sight, live: int, goals: int
) -> None:
    """Find each goal's cheapest way from the live states."""
    graph, costs, column = matcher.graph, matcher.costs, trellis.column
    for index in range(live):
        state = trellis.states[column.live[index].state]
        ahead, turned = column.starts[2 * index], column.starts[2 * index + 1]
        ahead.segment, ahead.offset_m = state.segment, state.offset_m
        ahead.cost = column.live[index].cost - gap_m(track, state.fix, sight.fix)
        turned.segment, turned.cost = state.segment ^ 1, ahead.cost + costs.u_turn_m
        turned.offset_m = graph.length_m[state.segment] - state.offset_m
    starts = column.starts[: 2 * live]
    _stay_on_segment(matcher, column, starts, goals, sight)
    point, slack_m = point_at(track.points, sight.fix), sight.hits[0].distance_m
    aim = Aim(point, 1.0, slack_m, np.inf, costs.beam_m)
    find_paths(graph, trellis.search, starts, column.goals[:goals], aim)


@lean_kernel
def _stay_on_segment(
    matcher: Matcher, column: Column, starts: Array, goals: int, sight: _Sight
) -> None:
    """Reach goals without leaving a segment. A fix just behind the vehicle is noise."""
    for index, start in enumerate(starts):
        for number in range(goals):
            goal = column.goals[number]
            moved_m = goal.offset_m - start.offset_m
            if goal.segment != start.segment or moved_m < -matcher.costs.radius_m:
                continue
            if moved_m >= 0:
                cost = goal.penalty + moved_m * cost_per_m(matcher.graph, goal.segment)
            else:
                distance_m = math.sqrt(moved_m**2 + sight.hits[number // 2].distance_m ** 2)
                cost = sight.nat_m * residual_nats(distance_m / sight.sigma_m) - moved_m
            if start.cost + cost < goal.cost:
                goal.cost, goal.step = start.cost + cost, -2 - index


@lean_kernel
def _admit(
    matcher: Matcher, trellis: Trellis, fix: int, goals: int, left: int, states: int, paths: int
) -> tuple[int, int]:
    """Make states of the goals within the beam. Returns how many, and the new end of the paths."""
    column, best, count = trellis.column, np.inf, 0
    for goal in column.goals[:goals]:
        best = min(best, goal.cost)
    for goal in column.goals[:goals]:
        if goal.cost > best + matcher.costs.beam_m:
            continue
        if paths + len(trellis.search.labels) > len(trellis.paths):
            return 0, NO_ROOM
        state = trellis.states[states + count]
        state.fix, state.segment, state.offset_m = fix, goal.segment, goal.offset_m
        state.previous, state.arrival, state.path, state.path_length = left, BROKEN, paths, -1
        if goal.step != -1:
            start = -2 - goal.step
            if goal.step >= 0:
                paths, start = trace_back(trellis.search, goal.step, trellis.paths, paths)
                state.path_length = paths - state.path
            else:
                state.offset_m = max(goal.offset_m, column.starts[start].offset_m)
            state.previous, state.arrival = column.live[start // 2].state, start % 2
        entry = column.fresh[count]
        entry.state, entry.cost, entry.skipped, entry.skipped_m = states + count, goal.cost, 0, 0
        count += 1
    return count, paths


@lean_kernel
def _carry(
    column: Column, live: int, fresh: int, stray: float, step_m: float, beam_m: float
) -> int:
    """The next live states: the fresh ones, and older ones for which this fix is an outlier."""
    limit = min(_best(column.fresh[:fresh], 0.0).cost, _best(column.live[:live], stray).cost)
    limit += beam_m + 2 * stray + step_m
    count = 0
    for index in range(live):
        entry = column.live[index]
        entry.cost, entry.skipped = entry.cost + stray, entry.skipped + 1
        entry.skipped_m += step_m
        near = entry.skipped == 1 or entry.skipped_m < _BRIDGE_M
        if near and entry.cost < limit and count + fresh < _MAX_LIVE:
            column.live[count] = entry
            count += 1
    for index in range(fresh):
        column.live[count + index] = column.fresh[index]
    return count + fresh
