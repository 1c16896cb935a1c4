"""The cheapest paths from several starts to several goals that lie around one point.

This is A* over segments, so that turns can have a price. Its queue is a row of buckets instead of a
heap; a segment is queued again when a cheaper way to it turns up, so their width costs no accuracy.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Array, Ints
from waylore._core.jit import lean_kernel
from waylore.city.grid import Point
from waylore.routing.graph import Graph

START = np.dtype(
    [
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("cost", "f4"),
        ("leaving", "f4"),  # the search's own: the cost at the segment's end
        ("estimate", "f4"),  # and with what is still to go
    ]
)
GOAL = np.dtype(
    [
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("penalty", "f4"),  # for ending here rather than at another goal
        ("cost", "f4"),  # the lowest so far, penalty included; a search only lowers it
        ("step", "i4"),  # the step that ends where this segment begins; untouched if not lowered
        ("rebate", "f4"),  # from the cost at the segment's end to the cost at the goal
    ]
)
# `parent` is an earlier step, or -1 - n on the segment of start n.
_STEP = np.dtype([("segment", "i4"), ("parent", "i4"), ("next", "i4"), ("cost", "f4")])
_LABEL = np.dtype([("cost", "f4"), ("goal", "i4")])
_BUCKETS = 1024
_index: Any = np.uint32
"""An unsigned index spares numba its test for a negative one, which tells in the inner loops."""


class Search(NamedTuple):
    """One thread's working memory."""

    labels: Array
    steps: Array
    buckets: Ints


class Aim(NamedTuple):
    """Where a search heads and when it stops."""

    point: Point
    cost_per_m: float
    """What a metre of straight distance is expected to cost; the least possible keeps it exact."""
    slack_m: float
    """The most by which a goal, with its penalty, can be nearer than the point."""
    limit: float
    """No path may cost more."""
    beam: float
    """Goals that cost this much more than the best are not looked for."""


def new_search(graph: Graph) -> Search:
    """Working memory for searches on this graph."""
    labels = np.empty(len(graph.segments), _LABEL)
    labels["cost"], labels["goal"] = np.inf, -1
    steps = np.empty(8 * len(labels) + 4096, _STEP)
    return Search(labels, steps, np.full(_BUCKETS + 1, -1, np.int32))


@lean_kernel
def cost_per_m(graph: Graph, segment: int) -> float:
    """A segment's cost, spread evenly along it."""
    return float(graph.segments[segment].cost / graph.length_m[segment])


@lean_kernel
def _still_to_go(links: Array, index: int, aim: Aim) -> float:
    point = aim.point
    straight = math.sqrt((links[index].x - point.x) ** 2 + (links[index].y - point.y) ** 2)
    return float(max(straight * point.scale - aim.slack_m, 0.0) * aim.cost_per_m)


@lean_kernel
def _queue(search: Search, step: int, bucket: int, segment: int, parent: int, cost: float) -> None:
    search.labels[segment].cost = cost
    entry = search.steps[step]
    entry.segment, entry.parent, entry.cost = segment, parent, cost
    entry.next = search.buckets[bucket]
    search.buckets[bucket] = step


@lean_kernel
def find_paths(graph: Graph, search: Search, starts: Array, goals: Array, aim: Aim) -> None:
    """Lower each goal's cost by the paths that leave a start's segment. One goal to a segment."""
    limit = aim.limit
    for index in range(len(goals)):
        goal = goals[index]
        search.labels[goal.segment].goal = index
        rest_m = graph.length_m[goal.segment] - goal.offset_m
        goal.rebate = rest_m * cost_per_m(graph, goal.segment) - goal.penalty
        limit = min(limit, goal.cost + aim.beam)
    base = limit
    for start in starts:
        rest_m = graph.length_m[start.segment] - start.offset_m
        start.leaving = start.cost + rest_m * cost_per_m(graph, start.segment)
        start.estimate = start.leaving + _still_to_go(graph.segments, start.segment, aim)
        base = min(base, start.estimate)
    per_cost = 1 / max((limit - base) / _BUCKETS, 24 * aim.cost_per_m)
    count = 0
    for index, start in enumerate(starts):
        if start.estimate < limit and start.leaving < search.labels[start.segment].cost:
            slot = int((start.estimate - base) * per_cost)
            _queue(search, count, slot, start.segment, -1 - index, start.leaving)
            count += 1
    count = _explore(graph, search, goals, aim, (base, per_cost, limit), count)
    for slot in range(int((limit - base) * per_cost) + 1):
        search.buckets[_index(slot)] = -1
    for step in range(count):
        search.labels[_index(search.steps[step].segment)].cost = np.inf
    for index in range(len(goals)):
        search.labels[goals[index].segment].goal = -1


@lean_kernel
def _explore(
    graph: Graph,
    search: Search,
    goals: Array,
    aim: Aim,
    span: tuple[float, float, float],
    count: int,
) -> int:
    """Empty the buckets in order, up to the limit; return the number of steps made."""
    base, per_cost, limit = span
    labels, steps, buckets, links = search.labels, search.steps, search.buckets, graph.links
    bucket = 0
    while bucket < (limit - base) * per_cost:
        step = buckets[_index(bucket)]
        if step < 0:
            bucket += 1
            continue
        here = steps[_index(step)]
        buckets[_index(bucket)], at, so_far = here.next, _index(here.segment), here.cost
        if so_far > labels[at].cost:
            continue
        for link in range(_index(graph.first_link[at]), _index(graph.first_link[at + _index(1)])):
            segment, cost = links[link].segment, so_far + links[link].cost
            label = labels[_index(segment)]
            if label.goal >= 0 and cost - goals[label.goal].rebate < goals[label.goal].cost:
                goal = goals[label.goal]
                goal.cost, goal.step = cost - goal.rebate, step
                limit = min(limit, goal.cost + aim.beam)
            estimate = cost + _still_to_go(links, link, aim)
            if (estimate < limit) & (cost < label.cost) & (count < len(steps)):
                slot = max(int((estimate - base) * per_cost), bucket)
                _queue(search, _index(count), _index(slot), _index(segment), step, cost)
                count += 1
    return count


@lean_kernel
def trace_back(search: Search, step: int, path: Ints, at: int) -> tuple[int, int]:
    """Write the segments between a goal's and its start's to `path[at:]`, last first.

    Returns where they end and which start it was. There must be room for every segment of the city.
    """
    while search.steps[step].parent >= 0:
        path[at] = search.steps[step].segment
        at, step = at + 1, search.steps[step].parent
    return at, -1 - search.steps[step].parent
