"""The edge-based road graph, and A* search on it from several starts to several goals.

The graph's nodes are segments and its links are turns, so that a turn can have a cost. The search
uses a bucket queue instead of a heap. A segment is queued again when a cheaper path to it is
found, so the width of the buckets does not affect the result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import mercator, turn_rad
from waylore._core.jit import lean_kernel
from waylore.city.model import City
from waylore.city.spatial_index import MercatorPoint

_LINK = np.dtype([("segment", "i4"), ("cost", "f4"), ("x", "f4"), ("y", "f4")])
"""A turn onto a segment: the cost of the turn plus the segment, and the segment's end point."""

START = np.dtype(
    [
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("cost", "f4"),
        ("leaving", "f4"),  # set by the search: the cost at the segment's end
        ("estimate", "f4"),  # set by the search: `leaving` plus the heuristic
    ]
)
GOAL = np.dtype(
    [
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("penalty", "f4"),  # added to the cost of a path that ends here
        ("cost", "f4"),  # the lowest so far, penalty included; a search only lowers it
        ("step", "i4"),  # the path's last step before this segment; set when `cost` is lowered
        ("rebate", "f4"),  # set by the search: the cost at the segment's end minus that here
    ]
)
# `parent` is an earlier step, or -1 - n on the segment of start n.
_STEP = np.dtype([("segment", "i4"), ("parent", "i4"), ("next", "i4"), ("cost", "f4")])
_LABEL = np.dtype([("cost", "f4"), ("goal", "i4")])
_BUCKETS = 1024
_index: Any = np.uint32
"""An unsigned index skips numba's check for a negative one, which matters in the inner loops."""


class Turns(NamedTuple):
    """Every turn from the end of each segment, including U-turns and banned turns."""

    offsets: Ints  # per segment
    source: Ints
    target: Ints
    angle_rad: Floats
    banned: Bools
    choices: Ints
    """The number of exits from the junction other than a U-turn: 0 at a dead end."""

    @property
    def reverses(self) -> Bools:
        return np.asarray(self.target == self.source ^ 1)


class TurnGraph(NamedTuple):
    """A network with costs, in the caller's unit, as adjacency lists."""

    first_link: Ints  # per segment, and one more
    links: Array
    segments: Array  # a link for each segment, with no turn in its cost
    length_m: Floats


def list_turns(city: City) -> Turns:
    """List a city's turns. Call it through `city.derived`."""
    network = city.network
    leaving = np.argsort(network.source, kind="stable")
    offsets, positions = ragged.take(
        ragged.offsets_from(np.bincount(network.source)), network.target
    )
    source, target = ragged.owners(offsets), leaving[positions]
    start, end = city.bearings_rad
    banned = network.banned_turns.astype(np.int64)
    return Turns(
        offsets,
        source,
        target,
        turn_rad(end[source], start[target]),
        np.isin(source * len(city) + target, banned[:, 0] * len(city) + banned[:, 1]),
        np.diff(offsets)[source] - 1,
    )


def build_graph(city: City, segment_cost: Floats, turn_cost: Floats) -> TurnGraph:
    """Build a graph from costs per segment and per turn. An infinite cost removes a link."""
    turns = city.derived(list_turns)
    end = city.end_vertices[1]
    segments = np.empty(len(city), _LINK)
    segments["segment"], segments["cost"] = np.arange(len(city)), segment_cost
    segments["x"], segments["y"] = mercator(city.network.lon[end], city.network.lat[end])
    usable = np.isfinite(turn_cost + segment_cost[turns.target])
    links = segments[turns.target[usable]]
    links["cost"] += turn_cost[usable]
    first_link = ragged.offsets_from(np.bincount(turns.source[usable], minlength=len(city)))
    length_m = city.network.length_m.astype(np.float32)
    return TurnGraph(first_link.astype(np.int32), links, segments, length_m)


class SearchMemory(NamedTuple):
    """One thread's working memory: a label per segment, the search tree, and the queue."""

    labels: Array
    steps: Array
    buckets: Ints


class SearchTarget(NamedTuple):
    """A search's heuristic, which is the straight distance to a point, and its stopping rules."""

    point: MercatorPoint
    cost_per_m: float
    """The heuristic's cost per metre of straight line. A lower bound makes the search exact."""
    slack_m: float
    """The most by which a goal, counting its penalty, can be nearer than `point`."""
    limit: float
    """The highest cost of a path."""
    beam: float
    """The search stops at this much more than the cost of the best goal."""


def new_search(graph: TurnGraph) -> SearchMemory:
    """Allocate the working memory for searches on this graph."""
    labels = np.empty(len(graph.segments), _LABEL)
    labels["cost"], labels["goal"] = np.inf, -1
    steps = np.empty(8 * len(labels) + 4096, _STEP)
    return SearchMemory(labels, steps, np.full(_BUCKETS + 1, -1, np.int32))


@lean_kernel
def cost_per_m(graph: TurnGraph, segment: int) -> float:
    """A segment's cost divided by its length."""
    return float(graph.segments[segment].cost / graph.length_m[segment])


@lean_kernel
def _heuristic(links: Array, index: int, target: SearchTarget) -> float:
    point = target.point
    straight = math.sqrt((links[index].x - point.x) ** 2 + (links[index].y - point.y) ** 2)
    return float(max(straight * point.scale - target.slack_m, 0.0) * target.cost_per_m)


@lean_kernel
def _push(
    search: SearchMemory, step: int, bucket: int, segment: int, parent: int, cost: float
) -> None:
    search.labels[segment].cost = cost
    entry = search.steps[step]
    entry.segment, entry.parent, entry.cost = segment, parent, cost
    entry.next = search.buckets[bucket]
    search.buckets[bucket] = step


@lean_kernel
def find_paths(
    graph: TurnGraph, search: SearchMemory, starts: Array, goals: Array, target: SearchTarget
) -> None:
    """Lower each goal's cost to that of the cheapest path from any start.

    Only paths that leave their start's segment count. No two goals may share a segment.
    """
    limit = target.limit
    for index in range(len(goals)):
        goal = goals[index]
        search.labels[goal.segment].goal = index
        rest_m = graph.length_m[goal.segment] - goal.offset_m
        goal.rebate = rest_m * cost_per_m(graph, goal.segment) - goal.penalty
        limit = min(limit, goal.cost + target.beam)
    base = limit
    for start in starts:
        rest_m = graph.length_m[start.segment] - start.offset_m
        start.leaving = start.cost + rest_m * cost_per_m(graph, start.segment)
        start.estimate = start.leaving + _heuristic(graph.segments, start.segment, target)
        base = min(base, start.estimate)
    per_cost = 1 / max((limit - base) / _BUCKETS, 24 * target.cost_per_m)
    count = 0
    for index, start in enumerate(starts):
        if start.estimate < limit and start.leaving < search.labels[start.segment].cost:
            slot = int((start.estimate - base) * per_cost)
            _push(search, count, slot, start.segment, -1 - index, start.leaving)
            count += 1
    count = _expand(graph, search, goals, target, (base, per_cost, limit), count)
    for slot in range(int((limit - base) * per_cost) + 1):
        search.buckets[_index(slot)] = -1
    for step in range(count):
        search.labels[_index(search.steps[step].segment)].cost = np.inf
    for index in range(len(goals)):
        search.labels[goals[index].segment].goal = -1


@lean_kernel
def _expand(
    graph: TurnGraph,
    search: SearchMemory,
    goals: Array,
    target: SearchTarget,
    span: tuple[float, float, float],
    count: int,
) -> int:
    """Expand the queued steps in bucket order, up to the limit; return the number of steps."""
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
                limit = min(limit, goal.cost + target.beam)
            estimate = cost + _heuristic(links, link, target)
            if (estimate < limit) & (cost < label.cost) & (count < len(steps)):
                slot = max(int((estimate - base) * per_cost), bucket)
                _push(search, _index(count), _index(slot), _index(segment), step, cost)
                count += 1
    return count


@lean_kernel
def trace_back(search: SearchMemory, step: int, path: Ints, at: int) -> tuple[int, int]:
    """Write the segments between a goal's and its start's to `path[at:]`, last first.

    Returns the end of what was written and the start's index. `path` must have space for every
    segment of the city.
    """
    while search.steps[step].parent >= 0:
        path[at] = search.steps[step].segment
        at, step = at + 1, search.steps[step].parent
    return at, -1 - search.steps[step].parent
