"""A* search on the edge-based road graph, from several starts to several goals.

The graph's nodes are segments and its links are turns, so that a turn can have a cost. The search
uses a bucket queue instead of a heap. A segment is queued again when a cheaper path to it is
found, so the width of the buckets does not affect the result. Each search appends its tree to one
array of steps, where paths and their alternatives can be looked up later.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import lean_kernel
from waylore.city.model import City, SegmentFlag
from waylore.city.spatial_index import MercatorPoint
from waylore.matching.prefetch import prefetch
from waylore.routing.graph import list_turns

_NODE = np.dtype(
    [
        ("first_link", "u4"),
        ("links", "u2"),
        ("crossing_s", "u2"),  # the least time that a ferry takes; 0 for a road
        ("junction", "i4"),  # at its end
        ("x", "f4"),  # the segment's end, in Mercator units
        ("y", "f4"),
        ("cost_per_m", "f4"),
        ("length_m", "f4"),
        ("ban", "i4"),  # the first banned path whose last segment but one this is, or -1
    ]
)
_LINK = np.dtype(
    [("segment", "u4"), ("cost", "f4"), ("x", "f4"), ("y", "f4"), ("first_link", "u4")]
)
"""A turn onto a segment: the cost of the turn plus the segment, and a copy of part of its node."""
_BAN = np.dtype([("first", "i4"), ("last", "i4"), ("cost", "f4")])

START = np.dtype(
    [
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("cost", "f4"),
        ("origin", "i4"),  # the caller's name for it, which its steps carry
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
        ("rebate", "f4"),  # the cost at the segment's end minus that here
    ]
)
_STEP = np.dtype(
    [
        ("segment", "i4"),
        ("parent", "i4"),  # an earlier step, or -1 on the segment of a start
        ("next", "i4"),  # in its bucket
        ("cost", "f4"),  # at the segment's end
        ("origin", "i4"),
        ("junction", "i4"),  # at the segment's end if the step was expanded, or else -1
    ]
)
_LABEL = np.dtype([("cost", "f4"), ("goal", "i4")])
_BUCKETS = 1024
_BUCKET_M = 40.0
_FERRY_TIME_SHARE = 0.4  # of the map's duration, which may be a guess or include boarding
BUFFER_FULL = -2
"""Returned by a kernel whose buffers are too small. The caller retries with larger ones."""

_index: Any = np.uint32
"""An unsigned index skips numba's check for a negative one, which matters in the inner loops."""
_single: Any = np.float32


class SearchGraph(NamedTuple):
    """A network with costs in metres, as adjacency lists."""

    nodes: Array
    links: Array
    bans: Array  # `first` and `last` index `banned_segments`
    banned_segments: Ints


class SearchMemory(NamedTuple):
    """One thread's working memory: a label per segment, the search trees, and the queue."""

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
    beam: float
    """The search stops at this much more than the cost of the best goal."""
    seconds: float
    """The time available, which may rule out a ferry. NaN if it is unknown."""
    corridor: tuple[MercatorPoint, MercatorPoint]
    """Two earlier points, oldest first. Paths stay near the line through them to `point`."""
    corridor_m: float
    """How near, at least."""


CORRIDOR_M = 2000.0
_CORRIDOR_SHARE = 0.3
"""The matcher's corridor reaches `CORRIDOR_M` to each side, or this share of its length.
`Area.of_trips` keeps that much of a map, so the crop does not decide which path is found."""


def build_graph(city: City, cost_per_m: Floats, turn_cost: Floats, ban_cost: float) -> SearchGraph:
    """Build a graph from costs per metre of each segment, per turn, and for a banned path."""
    network, turns = city.network, city.derived(list_turns)
    nodes, links = (each.copy() for each in city.derived(_topology))
    nodes["cost_per_m"] = cost_per_m
    links["cost"] = (cost_per_m * network.length_m)[turns.target] + turn_cost
    offsets, segments = network.banned_path_offsets, np.array(network.banned_path_segments)
    order = np.argsort(segments[offsets[1:] - 2], kind="stable")
    bans = np.empty(len(order), _BAN)
    bans["first"], bans["last"], bans["cost"] = offsets[order], offsets[order + 1] - 1, ban_cost
    before_last, first = np.unique(segments[bans["last"] - 1], return_index=True)
    nodes["ban"][before_last] = first
    return SearchGraph(nodes, links, bans, segments)


def _topology(city: City) -> tuple[Array, Array]:
    network, turns, end = city.network, city.derived(list_turns), city.end_vertices[1]
    nodes, links = np.zeros(len(city), _NODE), np.zeros(len(turns.target), _LINK)
    nodes["first_link"], nodes["links"] = turns.offsets[:-1], np.diff(turns.offsets)
    nodes["junction"] = network.target
    nodes["x"], nodes["y"] = mercator(network.lon[end], network.lat[end])
    nodes["length_m"], nodes["ban"] = network.length_m, -1
    ferry = city.flagged(SegmentFlag.FERRY)
    crossing_s = _FERRY_TIME_SHARE * ferry * network.length_m / network.speed_mps
    nodes["crossing_s"] = np.minimum(crossing_s, np.iinfo(np.uint16).max)
    links["segment"] = turns.target
    for name in ("x", "y", "first_link"):
        links[name] = nodes[name][turns.target]
    return nodes, links


def new_search(segments: int, steps: int) -> SearchMemory:
    """Allocate the working memory for searches whose trees have this many steps together."""
    labels = np.empty(segments, _LABEL)
    labels["cost"], labels["goal"] = np.inf, -1
    return SearchMemory(labels, np.empty(steps, _STEP), np.full(_BUCKETS + 2, -1, np.int32))


@lean_kernel
def find_paths(
    graph: SearchGraph,
    search: SearchMemory,
    starts: Array,
    goals: Array,
    target: SearchTarget,
    first_step: int,
) -> int:
    """Lower each goal's cost to that of the cheapest path from any start.

    Only paths that leave their start's segment count. No two goals may share a segment, and one
    must have a finite cost. Returns the end of the tree, or BUFFER_FULL.
    """
    labels, limit = search.labels, np.inf
    if first_step + len(starts) > len(search.steps):
        return BUFFER_FULL
    for index, goal in enumerate(goals):
        node = graph.nodes[_index(goal.segment)]
        labels[_index(goal.segment)].goal = index
        goal.rebate = (node.length_m - goal.offset_m) * node.cost_per_m - goal.penalty
        limit = min(limit, goal.cost + target.beam)
    base, lowest, point = limit, limit, target.point
    for start in starts:
        node = graph.nodes[_index(start.segment)]
        _prefetch_links(graph.links, node.first_link)
        start.leaving = start.cost + (node.length_m - start.offset_m) * node.cost_per_m
        straight_m = math.sqrt((node.x - point.x) ** 2 + (node.y - point.y) ** 2) * point.scale
        start.estimate = start.leaving + max(straight_m - target.slack_m, 0.0) * target.cost_per_m
        base, lowest = min(base, start.estimate), min(lowest, start.cost)
    per_cost, count = 1 / max((limit - base) / _BUCKETS, _BUCKET_M), first_step
    for start in starts:
        if start.estimate < limit:
            step, label = search.steps[_index(count)], labels[_index(start.segment)]
            step.segment, step.parent, step.junction = start.segment, -1, -1
            step.cost, step.origin = start.leaving, start.origin
            if start.leaving < label.cost:
                slot = _index((start.estimate - base) * per_cost)
                label.cost, step.next = start.leaving, search.buckets[slot]
                search.buckets[slot] = count
            count += 1
    count, full = _expand(graph, search, goals, target, (base, per_cost, limit, lowest), count)
    for slot in range(int((limit - base) * per_cost) + 2):  # one more for rounding in float32
        search.buckets[_index(slot)] = -1
    for index in range(first_step, count):
        labels[_index(search.steps[_index(index)].segment)].cost = np.inf
    for goal in goals:
        labels[_index(goal.segment)].goal = -1
    return BUFFER_FULL if full else count


@lean_kernel
def _expand(
    graph: SearchGraph,
    search: SearchMemory,
    goals: Array,
    target: SearchTarget,
    span: tuple[float, float, float, float],
    count: int,
) -> tuple[int, bool]:
    """Expand the queued steps in bucket order. Returns the tree's end, and whether it was cut."""
    labels, steps, buckets, links = search.labels, search.steps, search.buckets, graph.links
    base, per_cost, limit = _single(span[0]), _single(span[1]), _single(span[2])
    far, point = span[3] + target.corridor_m / 2, target.point
    x, y, beam = _single(point.x), _single(point.y), _single(target.beam)
    rate = _single(point.scale * target.cost_per_m)
    slack, bucket = _single(target.slack_m * target.cost_per_m), 0
    while bucket < (limit - base) * per_cost:
        step = buckets[_index(bucket)]
        if step < 0:
            bucket += 1
            continue
        here = steps[_index(step)]
        buckets[_index(bucket)], so_far = here.next, here.cost
        if so_far > labels[_index(here.segment)].cost:
            continue
        node = graph.nodes[_index(here.segment)]
        too_slow = node.crossing_s > target.seconds and here.parent >= 0
        if too_slow or (so_far > far and not _is_in_corridor(node.x, node.y, target)):
            continue
        if count + node.links >= len(steps):
            return count, True
        banned, here.junction, first = node.ban >= 0, node.junction, _index(count)
        # Pricing the links apart from queueing them lets the processor overlap their square roots.
        for index in range(_index(node.links)):
            link, entry = links[node.first_link + index], steps[first + index]
            segment, cost = link.segment, so_far + link.cost
            if banned:
                cost += _ban_cost(graph, steps, step, segment)
            east, north = link.x - x, link.y - y
            ahead = np.sqrt(east * east + north * north) * rate - slack
            estimate, label = cost + max(ahead, _single(0)), labels[segment]
            slot = max(int((min(estimate, limit) - base) * per_cost), bucket)
            entry.segment, entry.cost = segment, cost
            entry.next = slot | -np.int64((estimate >= limit) | (cost >= label.cost))
            prefetch(graph.nodes, segment)
            _prefetch_links(links, link.first_link)
            if label.goal >= 0:
                goal = goals[_index(label.goal)]
                if cost - goal.rebate < goal.cost:
                    goal.cost, goal.step = cost - goal.rebate, step
                    limit = min(limit, goal.cost + beam)
        count = _queue_priced(search, step, first, node.links)
    return count, False


@lean_kernel
def _queue_priced(search: SearchMemory, parent: int, first: int, priced: int) -> int:
    """Queue the new steps whose `next` holds a bucket, and drop the rest; return the tree's end."""
    steps, buckets, count = search.steps, search.buckets, first
    origin = steps[_index(parent)].origin
    for index in range(first, first + priced):
        segment, cost, slot = steps[index].segment, steps[index].cost, steps[index].next
        if slot >= 0:
            entry = steps[_index(count)]
            entry.segment, entry.parent, entry.cost = segment, parent, cost
            entry.next, entry.origin, entry.junction = buckets[_index(slot)], origin, -1
            buckets[_index(slot)], search.labels[_index(segment)].cost = count, cost
            count += _index(1)
    return np.int64(count)  # type: ignore[return-value]


@lean_kernel
def _prefetch_links(links: Array, first: int) -> None:
    prefetch(links, first)
    prefetch(links, first + 3)  # a crossroads' links span two cache lines


@lean_kernel
def _ban_cost(graph: SearchGraph, steps: Array, step: int, segment: int) -> "np.float32":
    """The cost of completing a banned path by going on from a step to a segment."""
    segments, here = graph.banned_segments, steps[step].segment
    for ban in graph.bans[graph.nodes[here].ban :]:
        if segments[ban.last - 1] != here:
            break
        at, earlier = ban.last - 1, step
        while at >= ban.first and earlier >= 0 and steps[earlier].segment == segments[at]:
            at, earlier = at - 1, steps[earlier].parent
        if at < ban.first and segments[ban.last] == segment:
            return np.float32(ban.cost)
    return np.float32(0)


@lean_kernel
def _is_in_corridor(x: float, y: float, target: SearchTarget) -> bool:
    oldest, last = target.corridor
    least = target.corridor_m / last.scale
    return _is_beside(x, y, last, target.point, least) or _is_beside(x, y, oldest, last, least)


@lean_kernel
def _is_beside(x: float, y: float, start: MercatorPoint, end: MercatorPoint, least: float) -> bool:
    east, north = end.x - start.x, end.y - start.y
    square = east * east + north * north
    along = min(max(((x - start.x) * east + (y - start.y) * north) / (square + 1e-9), 0.0), 1.0)
    aside = (x - start.x - along * east) ** 2 + (y - start.y - along * north) ** 2
    return aside < max(least**2, _CORRIDOR_SHARE**2 * square)


@lean_kernel
def trace_back(steps: Array, step: int, path: Ints) -> int:
    """Write the segments between a goal's and its start's to `path`, last first; count them."""
    count = 0
    while steps[step].parent >= 0:
        path[count] = steps[step].segment
        count, step = count + 1, steps[step].parent
    return count
