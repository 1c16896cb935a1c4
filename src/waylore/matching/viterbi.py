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

from waylore._core.arrays import Array, Ints
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import point_at
from waylore.matching.costs import (
    BIAS_M,
    DENSE,
    OUTLIER_NATS,
    SILENT,
    SILENT_FACTOR,
    SPARSE,
    UNMATCHED_FACTOR,
    CostParameters,
    beam_width_m,
    break_cost,
    error_correlation,
    is_impossible_detour,
    metres_per_nat,
    side_trip_cost,
)
from waylore.matching.preprocessing import GpsTrack, gap_m
from waylore.matching.search import BUFFER_FULL, CORRIDOR_M, SearchGraph, SearchTarget, find_paths
from waylore.matching.trellis import (
    BREAK,
    MAX_ACTIVE,
    REJOINED,
    U_TURN,
    Matcher,
    Observation,
    TrackNoise,
    Trellis,
    emission_cost,
    is_dead_end_call,
    list_candidates,
    observe,
    prefetch_candidates,
)

_MAX_SKIP_M = 300.0  # a run of outliers that goes farther is a break
_RETRY_BEAM_FACTOR = 4
_CLOCK_ERROR_S = 2.0


class _Roads(NamedTuple):
    """The part of a `Matcher` that each column needs. A call copies every array's header."""

    segments: Array
    costs: CostParameters


class _PathEnd(NamedTuple):
    """The last state of a path, and the path's cost so far."""

    state: int
    cost: float


@lean_kernel
def decode(
    matcher: Matcher, trellis: Trellis, track: GpsTrack, keys: Array, noise: TrackNoise
) -> int:
    """The last state of the best path; -1 if no fix is matched, BUFFER_FULL if a buffer is full."""
    for factor in (1, _RETRY_BEAM_FACTOR):
        last = _forward_pass(matcher, trellis, track, keys, noise, factor)
        # The beam may have pruned a road that takes a long route to reach, such as a loop ramp.
        if not _has_avoidable_break(trellis.states, keys, last):
            break
    return last


@lean_kernel
def backtrack(states: Array, last: int, chain: Ints) -> int:
    """Write the states of the path to `last` at the end of `chain`; return the first index.

    A part of one fix is dropped unless it is the only part: any outlier is near some road.
    """
    first, state, alone = len(chain), last, True
    while state >= 0:
        entry = states[state]
        only_part = state == last and entry.previous < 0
        if only_part or not (alone and entry.arrival == BREAK):
            first -= 1
            chain[first] = state
        state, alone = entry.previous, entry.arrival == BREAK
    return first


@lean_kernel
def graph_kind(keys: Array, index: int, noise: TrackNoise) -> int:
    """Which of the matcher's graphs prices the step to a key fix."""
    return SILENT if keys[index].silent else SPARSE if noise.sparse else DENSE


@lean_kernel
def _forward_pass(
    matcher: Matcher,
    trellis: Trellis,
    track: GpsTrack,
    keys: Array,
    noise: TrackNoise,
    beam_factor: int,
) -> int:
    """Fill the trellis, a column for each key fix. Returns the same as `decode`."""
    segments, costs = roads = _Roads(matcher.segments, matcher.costs)
    active, states, steps = 0, 0, 0
    # The best path that is off the network and may rejoin it, and the best that ends for good.
    off_road = ended = _PathEnd(-1, 0.0)
    for index, key in enumerate(keys):
        step_m, step_s = key.step_m, track.time[key.fix] - track.time[keys[max(index - 1, 0)].fix]
        nat_m = metres_per_nat(keys[min(max(index, 1), len(keys) - 1)].step_m)
        beam_m = beam_factor * beam_width_m(costs, step_m, noise.sparse and index > 0)
        unmatched_cost = 0.0 if key.jump else UNMATCHED_FACTOR * step_m
        off_road, ended = _plus(off_road, unmatched_cost), _plus(ended, unmatched_cost)
        if active:
            leave_cost = 0.0 if key.jump else break_cost(costs, step_m, step_s)
            off_road = _cheaper(off_road, _best(trellis.active[:active], leave_cost))
            active = 0 if key.jump else active
        if index + 1 < len(keys):
            nodes = matcher.graphs[graph_kind(keys, index + 1, noise)].nodes
            hits = trellis.hits[index + 1, : keys[index + 1].hits]
            prefetch_candidates(segments, nodes, trellis.search.labels, hits)
        observation = observe(track, keys, trellis.hits, index, noise, (nat_m, beam_m))
        spread = beam_factor * costs.candidate_m
        goals = list_candidates(
            segments, matcher.grid, trellis.goals, observation, off_road.cost, spread
        )
        key.first_step = steps
        if goals and active:
            kind = graph_kind(keys, index, noise)
            graph, per_m = matcher.graphs[kind], matcher.heuristic_per_m
            per_m *= SILENT_FACTOR if kind == SILENT else 1.0
            counts = active, goals
            steps = _relax_transitions(graph, roads, trellis, track, observation, counts, per_m)
        key.end_step = steps
        if steps == BUFFER_FULL or states + goals > len(trellis.states):
            return BUFFER_FULL
        added = _add_states(roads, trellis, track, observation, goals, (states, off_road))
        states, key.states = states + added, added
        outlier_cost = OUTLIER_NATS * nat_m
        side_trip = _side_trip_cost(costs, track, keys, observation) if noise.sparse else 0.0
        key.credible, skip_cost = side_trip > 0, outlier_cost + unmatched_cost + side_trip
        active = _prune(trellis, active, added, skip_cost, step_m, beam_m)
        off_road = _plus(off_road, outlier_cost)
        ended = _cheaper(_plus(ended, outlier_cost), _best(trellis.active[:active], 0.0))
        floor = min(ended.cost, off_road.cost)  # rescaling keeps float32 precise on long trips
        for entry in trellis.active[:active]:
            entry.cost -= floor
        off_road, ended = _plus(off_road, -floor), _plus(ended, -floor)
    return ended.state


@lean_kernel
def _side_trip_cost(
    costs: CostParameters, track: GpsTrack, keys: Array, observation: Observation
) -> float:
    """What skipping a key fix costs beyond an outlier, by the tighter of the steps beside it."""
    index, hits = observation.key, observation.hits
    if not (0 < index < len(keys) - 1 and len(hits) and hits[0].distance_m < BIAS_M):
        return 0.0
    # The times are to the very next fixes: any between two key fixes would have seen the drive.
    fix, time = observation.fix, track.time
    return min(
        side_trip_cost(costs, keys[index].step_m, time[fix] - time[fix - 1]),
        side_trip_cost(costs, keys[index + 1].step_m, time[fix + 1] - time[fix]),
    )


@lean_kernel
def _relax_transitions(
    graph: SearchGraph,
    roads: _Roads,
    trellis: Trellis,
    track: GpsTrack,
    observation: Observation,
    counts: tuple[int, int],
    heuristic_per_m: float,
) -> int:
    """Lower each candidate's cost to that of its best transition from an active state.

    `counts` are those of the active states and the candidates. Returns what `find_paths` does.
    """
    keys, points, index = trellis.keys, track.points, observation.key
    active, goals = trellis.active[: counts[0]], trellis.goals[: counts[1]]
    slack_m = -np.inf
    for number, goal in enumerate(goals):  # a candidate may be nearer than the fix itself
        slack_m = max(slack_m, observation.hits[number // 2].distance_m - goal.penalty)
    target = SearchTarget(
        point_at(points, observation.fix),
        heuristic_per_m,
        slack_m,
        observation.beam_m,
        keys[index].step_s,
        (point_at(points, keys[max(index - 2, 0)].fix), point_at(points, keys[index - 1].fix)),
        CORRIDOR_M,
    )
    # States far behind the best seldom matter. They get a search of their own if they still can.
    low, high = -np.inf, _best(active, 0.0).cost + 3 * observation.beam_m
    steps, first = keys[index].first_step, 0
    for _ in range(2):
        end, least = first, np.inf
        for entry in active:
            if entry.cost > high:
                least = min(least, entry.cost)
            elif entry.cost > low:
                state = trellis.states[entry.state]
                state.start_cost = entry.cost - gap_m(track, keys[state.key].fix, observation.fix)
                _write_starts(roads.segments, trellis.states, entry.state, trellis.starts, end)
                end += 2
        starts, labels = trellis.starts[first:end], trellis.search.labels
        _stay_on_segment(graph.nodes, roads.costs, labels, starts, goals, observation, first)
        steps = find_paths(graph, trellis.search, starts, goals, target, steps)
        limit = np.inf
        for goal in goals:
            limit = min(limit, goal.cost + observation.beam_m + 2 * roads.costs.radius_m)
        if steps == BUFFER_FULL or least > limit:
            break
        low, high, first = high, limit, end
    return int(steps)


@lean_kernel
def _write_starts(segments: Array, states: Array, number: int, starts: Array, at: int) -> None:
    """Write a state's two starts: forward, and after a U-turn."""
    state, ahead, turned = states[number], starts[at], starts[at + 1]
    ahead.segment, ahead.offset_m, ahead.cost = state.segment, state.offset_m, state.start_cost
    ahead.origin, turned.origin = 2 * number, 2 * number + U_TURN
    turned.segment, turned.cost = state.segment ^ 1, ahead.cost + state.u_turn_m
    turned.cost += 2 * segments[turned.segment].entry_cost  # rarer than driving in
    turned.offset_m = segments[state.segment].length_m - state.offset_m


@lean_kernel
def _stay_on_segment(
    nodes: Array,
    costs: CostParameters,
    labels: Array,
    starts: Array,
    goals: Array,
    observation: Observation,
    first: int,
) -> None:
    """Try the transitions within one segment. A small step backwards is treated as noise.

    `first` is the index of the first of these starts among all.
    """
    for number, goal in enumerate(goals):
        labels[goal.segment].goal = number  # `find_paths` clears these
    for index, start in enumerate(starts):
        number = labels[start.segment].goal
        if number < 0:
            continue
        goal = goals[number]
        moved_m = goal.offset_m - start.offset_m
        if moved_m < -costs.radius_m:
            continue
        if moved_m >= 0:
            cost = goal.penalty + moved_m * nodes[goal.segment].cost_per_m
        else:
            distance_m = observation.hits[number // 2].distance_m
            cost = goal.penalty - emission_cost(observation, distance_m) - moved_m
            cost += emission_cost(observation, math.sqrt(moved_m**2 + distance_m**2))
        if start.cost + cost < goal.cost:
            goal.cost, goal.step = start.cost + cost, -2 - first - index


@lean_kernel
def _add_states(
    roads: _Roads,
    trellis: Trellis,
    track: GpsTrack,
    observation: Observation,
    goals: int,
    after: tuple[int, _PathEnd],
) -> int:
    """Add the candidates within the beam as states, and return their count.

    `after` is the number of states so far, and the best path that is off the network.
    """
    (segments, costs), states = roads, trellis.states
    key, best, count = trellis.keys[observation.key], np.inf, 0
    max_bias, correlation = emission_cost(observation, BIAS_M), error_correlation(key.step_m)
    turns_back = is_dead_end_call(segments, costs, track, observation)
    for goal in trellis.goals[:goals]:
        best = min(best, goal.cost)
    for number, goal in enumerate(trellis.goals[:goals]):
        if goal.cost > best + observation.beam_m:
            continue
        state = states[after[0] + count]
        state.key, state.segment, state.offset_m = observation.key, goal.segment, goal.offset_m
        bias = goal.penalty
        if segments[goal.segment].covered or observation.has_readings:
            bias = emission_cost(observation, observation.hits[number // 2].distance_m)
        state.bias = min(bias, max_bias)
        state.u_turn_m = costs.turnaround_m if turns_back else costs.u_turn_m
        state.previous, state.arrival, state.step = after[1].state, BREAK, max(goal.step, -1)
        if goal.step != REJOINED:
            if goal.step >= 0:
                origin = trellis.search.steps[goal.step].origin
            else:
                start = trellis.starts[-2 - goal.step]
                origin, state.offset_m = start.origin, max(goal.offset_m, start.offset_m)
            state.previous, state.arrival = origin // 2, origin % 2
            state.leaving, previous = goal.cost + goal.rebate, states[origin // 2]
            seconds = track.time[key.fix] - track.time[trellis.keys[previous.key].fix]
            reach_m = key.pace_mps * (seconds + _CLOCK_ERROR_S) + 2 * costs.spacing_m
            hasty = seconds > 0 and goal.cost - goal.penalty - previous.start_cost > reach_m
            minor = min(segments[goal.segment].surcharge, segments[previous.segment].surcharge) > 0
            goal.cost -= correlation * min(state.bias, previous.bias)
            if hasty or minor:
                steps = trellis.search.steps
                route_m, surcharge = _measure(segments, states, steps, after[0] + count)
                goal.cost += costs.haste_factor * max(route_m - reach_m, 0.0) if hasty else 0.0
                goal.cost -= surcharge
                straight_m = gap_m(track, trellis.keys[previous.key].fix, key.fix)
                if hasty and is_impossible_detour(costs, route_m, straight_m, seconds):
                    state.previous, state.arrival, state.step = after[1].state, BREAK, -1
                    goal.cost = after[1].cost + goal.penalty + segments[goal.segment].entry_cost
        if state.arrival == BREAK and observation.hits[number // 2].distance_m > costs.radius_m:
            continue  # only a vehicle that boarded a ferry can be so far from its line
        entry, state.cost = trellis.added[count], goal.cost
        entry.state, entry.cost, entry.skipped, entry.skipped_m = after[0] + count, goal.cost, 0, 0
        count += 1
    return count


@lean_kernel
def _measure(segments: Array, states: Array, steps: Array, number: int) -> tuple[float, float]:
    """The length of the transition to a state, and its surcharge if it keeps to minor roads.

    Few vehicles enter such a road, but it is no surprise that one which did carries on along it.
    """
    state = states[number]
    previous, road = states[state.previous], segments[state.segment]
    behind_m = previous.offset_m
    if state.arrival == U_TURN:
        behind_m = segments[previous.segment].length_m - behind_m
    route_m, least, step = state.offset_m - behind_m, road.surcharge, state.step
    while step >= 0:
        road, step = segments[steps[step].segment], steps[step].parent
        route_m, least = route_m + road.length_m, min(least, road.surcharge)
    return route_m, route_m * least


@lean_kernel
def _prune(
    trellis: Trellis,
    active: int,
    added: int,
    outlier_cost: float,
    step_m: float,
    beam_m: float,
) -> int:
    """Update the active states: the new ones, and older ones that skip this fix as an outlier."""
    skipping = _best(trellis.active[:active], outlier_cost)
    limit = min(_best(trellis.added[:added], 0.0).cost, skipping.cost)
    limit += beam_m + 2 * outlier_cost + step_m
    count = 0
    for index in range(active):
        entry = trellis.active[index]
        entry.cost, entry.skipped = entry.cost + outlier_cost, entry.skipped + 1
        entry.skipped_m += step_m
        near = entry.skipped == 1 or entry.skipped_m < _MAX_SKIP_M
        if near and entry.cost < limit and count + added < MAX_ACTIVE:
            trellis.active[count] = entry
            count += 1
    for index in range(added):
        trellis.active[count + index] = trellis.added[index]
    return count + added


@lean_kernel
def _has_avoidable_break(states: Array, keys: Array, state: int) -> bool:
    """Whether the path to a state has a break in which every fix has candidates."""
    while state >= 0 and states[state].previous >= 0:
        entry = states[state]
        if entry.arrival == BREAK:
            off_map = False
            for key in keys[states[entry.previous].key + 1 : entry.key]:
                off_map |= key.hits == 0
            if not off_map:
                return True
        state = entry.previous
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
