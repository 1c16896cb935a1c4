"""One column of the trellis: a fix's candidates, the cheapest way to each, and which survive."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array
from waylore._core.jit import lean_kernel
from waylore.city.grid import point_at
from waylore.matching.costs import (
    BIAS_M,
    entry_cost,
    residual_nats,
)
from waylore.matching.track import Track, gap_m
from waylore.matching.trellis import BROKEN, NO_ROOM, Column, Matcher, Trellis
from waylore.routing.search import (
    Aim,
    cost_per_m,
    find_paths,
    trace_back,
)


class Sight(NamedTuple):
    """One key fix, and how far to trust it."""

    fix: int
    hits: Array
    sigma_m: float
    nat_m: float
    persistence: float
    beam_m: float
    sparse: bool


@lean_kernel
def list_goals(matcher: Matcher, column: Column, sight: Sight, rejoin: float) -> int:
    """List the fix's candidates, each reached for now by rejoining the network at that cost."""
    graph, costs, count = matcher.graph, matcher.costs, 0
    for hit in sight.hits:
        penalty = sight.nat_m * residual_nats(hit.distance_m / sight.sigma_m)
        if count and penalty > column.goals[0].penalty + 1.3 * sight.beam_m:
            break
        length_m = graph.length_m[2 * hit.piece]
        along_m = min(hit.along_m, length_m)
        for segment in (2 * hit.piece, 2 * hit.piece + 1):
            goal = column.goals[count]
            goal.segment, goal.penalty, goal.step = segment, penalty, -1
            goal.offset_m = length_m - along_m if segment & 1 else along_m
            goal.cost = rejoin + penalty + entry_cost(graph, costs, segment)
            count += 1
    return count


@lean_kernel
def connect(
    matcher: Matcher, trellis: Trellis, track: Track, sight: Sight, live: int, goals: int
) -> None:
    """Find each goal's cheapest way from the live states."""
    graph = matcher.lawful_graph if sight.sparse else matcher.graph
    costs, column = matcher.costs, trellis.column
    for index in range(live):
        state = trellis.states[column.live[index].state]
        ahead, turned = column.starts[2 * index], column.starts[2 * index + 1]
        ahead.segment, ahead.offset_m = state.segment, state.offset_m
        ahead.cost = column.live[index].cost - gap_m(track, state.fix, sight.fix)
        turned.segment, turned.cost = state.segment ^ 1, ahead.cost + costs.u_turn_m
        turned.cost += 2 * entry_cost(graph, costs, turned.segment)  # rarer than driving in
        turned.offset_m = graph.length_m[state.segment] - state.offset_m
    starts = column.starts[: 2 * live]
    _stay_on_segment(matcher, column, starts, goals, sight)
    slack_m = -np.inf
    for number in range(0, goals, 2):  # a goal off to one side is nearer, but pays for it
        slack_m = max(slack_m, sight.hits[number // 2].distance_m - column.goals[number].penalty)
    aim = Aim(point_at(track.points, sight.fix), 1.0, slack_m, np.inf, sight.beam_m)
    find_paths(graph, trellis.search, starts, column.goals[:goals], aim)


@lean_kernel
def _stay_on_segment(
    matcher: Matcher, column: Column, starts: Array, goals: int, sight: Sight
) -> None:
    """Reach goals without leaving a segment. A fix just behind the vehicle is noise."""
    for index, start in enumerate(starts):
        for hit in range(goals // 2):
            if sight.hits[hit].piece != start.segment >> 1:
                continue
            goal = column.goals[2 * hit + (start.segment & 1)]
            moved_m = goal.offset_m - start.offset_m
            if moved_m < -matcher.costs.radius_m:
                continue
            if moved_m >= 0:
                cost = goal.penalty + moved_m * cost_per_m(matcher.graph, goal.segment)
            else:
                distance_m = math.sqrt(moved_m**2 + sight.hits[hit].distance_m ** 2)
                cost = sight.nat_m * residual_nats(distance_m / sight.sigma_m) - moved_m
            if start.cost + cost < goal.cost:
                goal.cost, goal.step = start.cost + cost, -2 - index


@lean_kernel
def admit(
    trellis: Trellis, sight: Sight, goals: int, left: int, states: int, paths: int
) -> tuple[int, int]:
    """Make states of the goals within the beam. Returns how many, and the new end of the paths."""
    column, best, count = trellis.column, np.inf, 0
    most_bias = sight.nat_m * residual_nats(BIAS_M / sight.sigma_m)
    for goal in column.goals[:goals]:
        best = min(best, goal.cost)
    for goal in column.goals[:goals]:
        if goal.cost > best + sight.beam_m:
            continue
        if paths + len(trellis.search.labels) > len(trellis.paths):
            return 0, NO_ROOM
        state = trellis.states[states + count]
        state.fix, state.segment, state.offset_m = sight.fix, goal.segment, goal.offset_m
        state.bias = min(goal.penalty, most_bias)
        state.previous, state.arrival, state.path, state.path_length = left, BROKEN, paths, -1
        if goal.step != -1:
            start = -2 - goal.step
            if goal.step >= 0:
                paths, start = trace_back(trellis.search, goal.step, trellis.paths, paths)
                state.path_length = paths - state.path
            else:
                state.offset_m = max(goal.offset_m, column.starts[start].offset_m)
            state.previous, state.arrival = column.live[start // 2].state, start % 2
            goal.cost -= sight.persistence * min(state.bias, trellis.states[state.previous].bias)
        entry = column.fresh[count]
        entry.state, entry.cost, entry.skipped, entry.skipped_m = states + count, goal.cost, 0, 0
        count += 1
    return count, paths
