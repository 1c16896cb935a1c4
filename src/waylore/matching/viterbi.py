"""Viterbi decoding, with beam pruning, of the road positions of a track's key fixes.

A state is a candidate position on a segment, and its emission cost grows with its distance from
the fix. A transition costs its route's cost minus the straight distance between the two fixes.
That is additive along the route, so one search from all active states finds the best predecessor
of every candidate, and no distance table is needed.

A fix may also go unmatched. Either the active states are carried past it (an outlier), or the
path leaves the network and rejoins it later (a break).
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import HIT, RoadGrid, find_near_pieces, point_at
from waylore.matching.costs import (
    BIAS_M,
    OUTLIER_NATS,
    SPARSE_M,
    UNMATCHED_FACTOR,
    WAYPOINT_SIGMA_M,
    CostParameters,
    break_cost,
    emission_nats,
    error_correlation,
    gps_sigma_m,
    metres_per_nat,
)
from waylore.matching.preprocessing import GpsTrack, gap_m, is_unreachable
from waylore.routing.graph import (
    GOAL,
    START,
    SearchMemory,
    SearchTarget,
    TurnGraph,
    cost_per_m,
    find_paths,
    new_search,
    trace_back,
)

FORWARD, U_TURN, BREAK = 0, 1, 2
_STATE = np.dtype(
    [
        ("fix", "i4"),
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("bias", "f4"),  # the part of the emission cost that a lasting offset could explain
        ("previous", "i4"),  # the back pointer
        ("arrival", "i4"),  # the kind of transition: FORWARD, U_TURN on the spot, or BREAK
        ("path", "i4"),  # the index in `paths` of the segments in between, last first
        ("path_length", "i4"),  # -1 if the previous state's segment was never left
    ]
)
_ACTIVE = np.dtype([("state", "i4"), ("cost", "f4"), ("skipped", "i4"), ("skipped_m", "f4")])
_MAX_PIECES = 12  # the most pieces near a fix; each gives two candidates
_MAX_ACTIVE = 6 * _MAX_PIECES
BUFFER_FULL = -2
"""Returned by a kernel whose buffers are too small. The caller retries with larger ones."""

_MAX_SKIP_M = 300.0  # a run of outliers that goes farther is a break
_RETRY_BEAM_FACTOR = 4
_REJOINED = -1
"""A candidate's `step` after a break. It is -2 - n if it stayed on the segment of start n."""


class Matcher(NamedTuple):
    """The model for one city, shared by all trips and threads."""

    graph: TurnGraph
    sparse_graph: TurnGraph
    grid: RoadGrid
    speed_mps: Floats
    entry_cost: Floats
    heuristic_per_m: float
    costs: CostParameters


class _TrellisColumn(NamedTuple):
    """Working memory for one column of the trellis."""

    goals: Array  # the candidates
    starts: Array  # two for each active state: forward, and after a U-turn
    active: Array
    added: Array  # the states added for this fix, before they become active


class Trellis(NamedTuple):
    """Working memory for one trip."""

    hits: Array  # [keys, _MAX_PIECES]: the pieces near each key fix
    hit_counts: Ints
    states: Array
    paths: Ints
    column: _TrellisColumn
    search: SearchMemory


class _TrackNoise(NamedTuple):
    """The estimated GPS noise of a track, and whether its fixes are sparse."""

    sigma_m: float
    sparse: bool


class _Observation(NamedTuple):
    """A key fix, the pieces near it, and the parameters of its emission cost."""

    fix: int
    hits: Array
    noise: _TrackNoise
    nat_m: float
    correlation: float
    beam_m: float


class _PathEnd(NamedTuple):
    """The last state of a path, and the path's cost so far."""

    state: int
    cost: float


def new_trellis(graph: TurnGraph, fixes: int, capacity: int) -> Trellis:
    """Allocate a trellis for a trip of this many fixes, with about `capacity` states for each."""
    size = capacity * (fixes + 1000)
    column = _TrellisColumn(
        np.empty(2 * _MAX_PIECES, GOAL),
        np.empty(2 * _MAX_ACTIVE, START),
        np.empty(_MAX_ACTIVE, _ACTIVE),
        np.empty(2 * _MAX_PIECES, _ACTIVE),
    )
    paths = np.empty(4 * size + len(graph.segments), np.int32)
    hits, counts = np.empty((fixes, _MAX_PIECES), HIT), np.empty(fixes, np.int64)
    return Trellis(hits, counts, np.empty(size, _STATE), paths, column, new_search(graph))


@lean_kernel
def decode(matcher: Matcher, trellis: Trellis, track: GpsTrack, keys: Ints) -> int:
    """The last state of the best path; -1 if no fix is matched, BUFFER_FULL if a buffer is full."""
    noise, beam_m = _find_nearby_roads(matcher, trellis, track, keys), matcher.costs.beam_m
    last = _forward_pass(matcher, trellis, track, keys, noise, beam_m)
    if _has_avoidable_break(trellis, keys, last):
        # The beam may have pruned a road that takes a long route to reach, such as a loop ramp.
        return _forward_pass(matcher, trellis, track, keys, noise, _RETRY_BEAM_FACTOR * beam_m)
    return last


@lean_kernel
def backtrack(trellis: Trellis, last: int, chain: Ints) -> int:
    """Write the states of the path to `last` at the end of `chain`; return the first index.

    A part of one fix is dropped unless it is the only part: any outlier is near some road.
    """
    first, state, alone = len(chain), last, True
    while state >= 0:
        entry = trellis.states[state]
        only_part = state == last and entry.previous < 0
        if only_part or not (alone and entry.arrival == BREAK):
            first -= 1
            chain[first] = state
        state, alone = entry.previous, entry.arrival == BREAK
    return first


@lean_kernel
def _find_nearby_roads(
    matcher: Matcher, trellis: Trellis, track: GpsTrack, keys: Ints
) -> _TrackNoise:
    """Find the pieces near each key fix, and estimate the noise from the nearest ones."""
    total_m, seen, length_m = 0.0, 0, 0.0
    for index, fix in enumerate(keys):
        hits, point = trellis.hits[index], point_at(track.points, fix)
        length_m += gap_m(track, keys[max(index - 1, 0)], fix)
        trellis.hit_counts[index] = find_near_pieces(matcher.grid, point, hits)
        if trellis.hit_counts[index]:
            total_m, seen = total_m + min(hits[0].distance_m, 25.0), seen + 1
    sparse = length_m > SPARSE_M * (len(keys) - 1)
    by_hand = sparse and math.isnan(track.time[0])
    return _TrackNoise(WAYPOINT_SIGMA_M if by_hand else gps_sigma_m(total_m, seen), sparse)


@lean_kernel
def _forward_pass(
    matcher: Matcher,
    trellis: Trellis,
    track: GpsTrack,
    keys: Ints,
    noise: _TrackNoise,
    beam_m: float,
) -> int:
    """Fill the trellis, a column for each key fix. Returns the same as `decode`."""
    costs, column = matcher.costs, trellis.column
    active, states, paths = 0, 0, 0
    # The best path that is off the network and may rejoin it, and the best that ends for good.
    off_road = ended = _PathEnd(-1, 0.0)
    for index, fix in enumerate(keys):
        before, after = keys[max(index - 1, 0)], keys[min(index + 1, len(keys) - 1)]
        step_m, step_s = gap_m(track, before, fix), track.time[fix] - track.time[before]
        nat_m = metres_per_nat(step_m if index else gap_m(track, fix, after))
        jump = is_unreachable(track, before, fix)
        unmatched_cost = 0.0 if jump else UNMATCHED_FACTOR * step_m
        off_road, ended = _plus(off_road, unmatched_cost), _plus(ended, unmatched_cost)
        if active:
            leave_cost = 0.0 if jump else break_cost(costs, step_m, step_s)
            off_road = _cheaper(off_road, _best(column.active[:active], leave_cost))
            active = 0 if jump else active
        hits = trellis.hits[index, : trellis.hit_counts[index]]
        observation = _Observation(fix, hits, noise, nat_m, error_correlation(step_m), beam_m)
        candidates = _list_candidates(matcher, column, observation, off_road.cost)
        if candidates and active:
            _relax_transitions(matcher, trellis, track, observation, active, candidates)
        if states + candidates > len(trellis.states):
            return BUFFER_FULL
        added, paths = _add_states(trellis, observation, candidates, off_road.state, states, paths)
        if paths == BUFFER_FULL:
            return BUFFER_FULL
        states += added
        outlier_cost = OUTLIER_NATS * nat_m
        active = _prune(column, active, added, outlier_cost + unmatched_cost, step_m, beam_m)
        off_road = _plus(off_road, outlier_cost)
        ended = _cheaper(_plus(ended, outlier_cost), _best(column.active[:active], 0.0))
        floor = min(ended.cost, off_road.cost)  # rescaling keeps float32 precise on long trips
        for entry in column.active[:active]:
            entry.cost -= floor
        off_road, ended = _plus(off_road, -floor), _plus(ended, -floor)
    return ended.state


@lean_kernel
def _emission_cost(observation: _Observation, distance_m: float) -> float:
    return observation.nat_m * emission_nats(distance_m / observation.noise.sigma_m)


@lean_kernel
def _list_candidates(
    matcher: Matcher, column: _TrellisColumn, observation: _Observation, rejoin_cost: float
) -> int:
    """List the fix's candidates, each at the cost of rejoining the network; return the count."""
    graph, count = matcher.graph, 0
    for hit in observation.hits:
        penalty = _emission_cost(observation, hit.distance_m)
        if count and penalty > column.goals[0].penalty + 1.3 * observation.beam_m:
            break
        length_m = graph.length_m[2 * hit.piece]
        along_m = min(hit.along_m, length_m)
        for segment in (2 * hit.piece, 2 * hit.piece + 1):
            goal = column.goals[count]
            goal.segment, goal.penalty, goal.step = segment, penalty, _REJOINED
            goal.offset_m = length_m - along_m if segment & 1 else along_m
            goal.cost = rejoin_cost + penalty + matcher.entry_cost[segment]
            count += 1
    return count


@lean_kernel
def _relax_transitions(
    matcher: Matcher,
    trellis: Trellis,
    track: GpsTrack,
    observation: _Observation,
    active: int,
    goals: int,
) -> None:
    """Lower each candidate's cost to that of its best transition from an active state."""
    graph = matcher.sparse_graph if observation.noise.sparse else matcher.graph
    costs, column = matcher.costs, trellis.column
    for index in range(active):
        state = trellis.states[column.active[index].state]
        ahead, turned = column.starts[2 * index], column.starts[2 * index + 1]
        ahead.segment, ahead.offset_m = state.segment, state.offset_m
        ahead.cost = column.active[index].cost - gap_m(track, state.fix, observation.fix)
        turned.segment, turned.cost = state.segment ^ 1, ahead.cost + costs.u_turn_m
        turned.cost += 2 * matcher.entry_cost[turned.segment]  # rarer than driving in
        turned.offset_m = graph.length_m[state.segment] - state.offset_m
    starts = column.starts[: 2 * active]
    _stay_on_segment(matcher, column, starts, goals, observation)
    slack_m = -np.inf
    for number in range(0, goals, 2):  # a candidate may be nearer than the fix itself
        distance_m = observation.hits[number // 2].distance_m
        slack_m = max(slack_m, distance_m - column.goals[number].penalty)
    point = point_at(track.points, observation.fix)
    target = SearchTarget(point, matcher.heuristic_per_m, slack_m, np.inf, observation.beam_m)
    find_paths(graph, trellis.search, starts, column.goals[:goals], target)


@lean_kernel
def _stay_on_segment(
    matcher: Matcher, column: _TrellisColumn, starts: Array, goals: int, observation: _Observation
) -> None:
    """Try the transitions within one segment. A small step backwards is treated as noise."""
    for index, start in enumerate(starts):
        for hit in range(goals // 2):
            if observation.hits[hit].piece != start.segment >> 1:
                continue
            goal = column.goals[2 * hit + (start.segment & 1)]
            moved_m = goal.offset_m - start.offset_m
            if moved_m < -matcher.costs.radius_m:
                continue
            if moved_m >= 0:
                cost = goal.penalty + moved_m * cost_per_m(matcher.graph, goal.segment)
            else:
                distance_m = math.sqrt(moved_m**2 + observation.hits[hit].distance_m ** 2)
                cost = _emission_cost(observation, distance_m) - moved_m
            if start.cost + cost < goal.cost:
                goal.cost, goal.step = start.cost + cost, -2 - index


@lean_kernel
def _add_states(
    trellis: Trellis,
    observation: _Observation,
    goals: int,
    last_on_road: int,
    states: int,
    paths: int,
) -> tuple[int, int]:
    """Add the candidates within the beam as states. Returns their count and the end of `paths`."""
    column, best, count = trellis.column, np.inf, 0
    max_bias = _emission_cost(observation, BIAS_M)
    for goal in column.goals[:goals]:
        best = min(best, goal.cost)
    for goal in column.goals[:goals]:
        if goal.cost > best + observation.beam_m:
            continue
        if paths + len(trellis.search.labels) > len(trellis.paths):
            return 0, BUFFER_FULL
        state = trellis.states[states + count]
        state.fix, state.segment, state.offset_m = observation.fix, goal.segment, goal.offset_m
        state.bias = min(goal.penalty, max_bias)
        state.previous, state.arrival = last_on_road, BREAK
        state.path, state.path_length = paths, -1
        if goal.step != _REJOINED:
            start = -2 - goal.step
            if goal.step >= 0:
                paths, start = trace_back(trellis.search, goal.step, trellis.paths, paths)
                state.path_length = paths - state.path
            else:
                state.offset_m = max(goal.offset_m, column.starts[start].offset_m)
            state.previous, state.arrival = column.active[start // 2].state, start % 2
            shared_bias = min(state.bias, trellis.states[state.previous].bias)
            goal.cost -= observation.correlation * shared_bias
        entry = column.added[count]
        entry.state, entry.cost, entry.skipped, entry.skipped_m = states + count, goal.cost, 0, 0
        count += 1
    return count, paths


@lean_kernel
def _prune(
    column: _TrellisColumn,
    active: int,
    added: int,
    outlier_cost: float,
    step_m: float,
    beam_m: float,
) -> int:
    """Update the active states: the new ones, and older ones that skip this fix as an outlier."""
    skipping = _best(column.active[:active], outlier_cost)
    limit = min(_best(column.added[:added], 0.0).cost, skipping.cost)
    limit += beam_m + 2 * outlier_cost + step_m
    count = 0
    for index in range(active):
        entry = column.active[index]
        entry.cost, entry.skipped = entry.cost + outlier_cost, entry.skipped + 1
        entry.skipped_m += step_m
        near = entry.skipped == 1 or entry.skipped_m < _MAX_SKIP_M
        if near and entry.cost < limit and count + added < _MAX_ACTIVE:
            column.active[count] = entry
            count += 1
    for index in range(added):
        column.active[count + index] = column.added[index]
    return count + added


@lean_kernel
def _has_avoidable_break(trellis: Trellis, keys: Ints, state: int) -> bool:
    """Whether the path to a state has a break in which every fix has candidates."""
    index, off_map = len(keys) - 1, False
    while state >= 0 and trellis.states[state].previous >= 0:
        entry = trellis.states[state]
        while keys[index] > trellis.states[entry.previous].fix:
            off_map |= keys[index] < entry.fix and trellis.hit_counts[index] == 0
            index -= 1
        if entry.arrival == BREAK and not off_map:
            return True
        state, off_map = entry.previous, False
    return False


@lean_kernel
def _plus(end: _PathEnd, cost: float) -> _PathEnd:
    return _PathEnd(end.state, end.cost + cost)


@lean_kernel
def _cheaper(first: _PathEnd, second: _PathEnd) -> _PathEnd:
    return second if second.cost < first.cost else first


@lean_kernel
def _best(active: Array, extra: float) -> _PathEnd:
    best = _PathEnd(-1, np.inf)
    for entry in active:
        best = _cheaper(best, _PathEnd(np.int64(entry.state), entry.cost + extra))  # type: ignore[arg-type]
    return best
