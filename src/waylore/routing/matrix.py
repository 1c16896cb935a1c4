"""Travel times and distances from many origins to many destinations.

Each point is searched once. Its labels are the nodes that it reaches, with their weights, and a
pair's route passes through the node with the least sum. A block of neighbouring origins is held as
a table, so that one destination's label meets the whole block in a few vector instructions.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.routing.hierarchy import DOWN, INFINITE, UP
from waylore.routing.queries import (
    UNITS_PER_S,
    Costs,
    TreeSearch,
    WeightedGraph,
    clear,
    direct_route,
    end_metres,
    new_tree_search,
    relax,
    rival_penalty,
    seed,
)
from waylore.routing.router import Points, Router

_LABEL = np.dtype([("weight", "i8"), ("node", "u4"), ("length_m", "f4"), ("place", "i8")])
_BLOCK_POINTS = 64
_MAX_LABELS = 4_000_000
"""Destinations are taken in groups with about this many labels, to bound the memory."""


class _Labels(NamedTuple):
    """The labels of a block of points."""

    points: Ints
    places: Array
    offsets: Ints
    labels: Array


class _OriginTable(NamedTuple):
    """The labels of a block of origins, in a row for each node that any of them reaches."""

    row_of: Ints  # per rank; -1 for a node that none reaches
    weight: Ints  # [rows, origins]
    label: Ints  # [rows, origins]: an index into the block's labels
    has_segment: Array  # per segment: whether an origin lies on it
    best: Ints  # per origin: the least weight to the current destination
    best_label: Ints  # per origin: the destination's label that gave it


def travel_matrix(
    router: Router, origins: Points, destinations: Points, *, jobs: int | None = None
) -> tuple[Floats, Floats]:
    """The seconds and metres of each fastest route, as [origins, destinations]; inf for none."""
    graph, jobs = router.graph, jobs or JOBS.get()
    starts = router.snapped(origins, jobs).places
    ends = starts if destinations is origins else router.snapped(destinations, jobs).places
    seconds, metres = (np.full((len(starts), len(ends)), np.inf, np.float32) for _ in range(2))
    # Nodes of similar rank are neighbours, and share most of their ancestors.
    on_map = np.flatnonzero(starts["segment"][:, 0] >= 0)
    rank = graph.hierarchy.rank[graph.legal.first_node[starts["segment"][on_map, 0]]]
    origin_blocks = _blocks(on_map[np.argsort(rank)])
    waiting = _blocks(np.flatnonzero(ends["segment"][:, 0] >= 0))
    columns: list[_Labels] = []

    def fill_rows(points: Ints) -> None:
        block = _search_block(graph, starts, points, UP)
        table = _tabulate(graph, block)
        for others in columns:
            _join(graph.costs, block, table, others, (seconds, metres))

    while waiting and origin_blocks:
        columns.clear()
        while waiting and sum(len(block.labels) for block in columns) < _MAX_LABELS:
            some, waiting = waiting[:16], waiting[16:]
            columns += thread_map(lambda block: _search_block(graph, ends, block, DOWN), some, jobs)
        thread_map(fill_rows, origin_blocks, jobs)
    return seconds, metres


def _blocks(points: Ints) -> list[Ints]:
    return np.array_split(points, -(-len(points) // _BLOCK_POINTS)) if len(points) else []


def _search_block(graph: WeightedGraph, places: Array, points: Ints, direction: int) -> _Labels:
    search, places = new_tree_search(graph, direction), places[points]
    counts, nodes = np.zeros(len(points), np.int64), len(search.space)
    labels, position = np.empty(nodes + 1_000 * len(points), _LABEL), np.empty(nodes, np.int32)
    parts, first = [], 0
    while first < len(points):
        done, used = _label_points(graph, search, places[first:], counts[first:], labels, position)
        parts.append(labels[:used].view(np.uint8).copy())
        first += done
    return _Labels(points, places, ragged.offsets_from(counts), np.concatenate(parts).view(_LABEL))


@lean_kernel
def _label_points(
    graph: WeightedGraph,
    search: TreeSearch,
    places: Array,
    counts: Ints,
    labels: Array,
    position: Ints,
) -> tuple[int, int]:
    """Search from points while `labels` surely has space; return the points and labels done."""
    used = 0
    for point in range(len(places)):
        if used + len(search.space) > len(labels):
            return point, used
        space = search.space[seed(graph, search, places[point]) :]
        for node in space:
            if search.weight[node] == INFINITE:
                continue
            relax(graph, search, node)
            label, arc = labels[used], search.arc[node]
            label.node, label.weight, position[node] = node, search.weight[node], used
            if arc < 0:
                label.place = -1 - arc
                label.length_m = end_metres(graph.costs, places[point], -1 - arc, search.direction)
            else:
                before = labels[position[graph.hierarchy.row[arc] >> 1]]
                label.place = before.place
                label.length_m = before.length_m + graph.metric.length_m[arc]
            used += 1
            counts[point] += 1
        clear(search, space)
    return len(places), used


def _tabulate(graph: WeightedGraph, block: _Labels) -> _OriginTable:
    row_of, width = np.full(len(graph.hierarchy.rank), -1, np.int32), len(block.points)
    nodes = block.labels["node"].astype(np.intp)
    row_of[nodes] = 0
    reached = np.flatnonzero(row_of == 0)
    row_of[reached] = np.arange(len(reached))
    weight = np.full((len(reached), width), INFINITE)
    label = np.empty(weight.shape, np.int32)
    cells = row_of[nodes] * width + ragged.owners(block.offsets)
    weight.ravel()[cells], label.ravel()[cells] = block.labels["weight"], np.arange(len(cells))
    has_segment, segments = np.zeros(len(graph.costs.segment), bool), block.places["segment"]
    has_segment[segments[segments >= 0]] = True
    return _OriginTable(row_of, weight, label, has_segment, *np.empty((2, width), np.int64))


@lean_kernel
def _join(
    costs: Costs,
    origins: _Labels,
    table: _OriginTable,
    ends: _Labels,
    matrices: tuple[Floats, Floats],
) -> None:
    """Fill the cells between a block of origins and a block of destinations."""
    seconds, metres = matrices
    for index, column in enumerate(ends.points):
        labels = ends.labels[ends.offsets[index] : ends.offsets[index + 1]]
        _least_sums(table, labels)
        destination, shares_segment = ends.places[index], False
        for place in destination:
            shares_segment |= place.segment >= 0 and table.has_segment[place.segment]
        for lane, row in enumerate(origins.points):
            origin, weight, start, end, length_m = origins.places[lane], INFINITE, 0, 0, 0.0
            if shares_segment:
                weight, start, end = direct_route(costs, origin, destination)
                length_m = destination[end].offset_m - origin[start].offset_m
            if table.best[lane] < weight:
                down = labels[table.best_label[lane]]
                up = origins.labels[table.label[table.row_of[down.node], lane]]
                weight, start, end = table.best[lane], up.place, down.place
                length_m = up.length_m + down.length_m
            if weight < INFINITE:
                weight -= rival_penalty(origin, start) + rival_penalty(destination, end)
                seconds[row, column], metres[row, column] = weight / UNITS_PER_S, length_m


@lean_kernel
def _least_sums(table: _OriginTable, labels: Array) -> None:
    """Set `best` and `best_label` for the destination that has these labels."""
    best, best_label = table.best, table.best_label
    for lane in range(len(best)):
        best[lane] = INFINITE
    for index in range(len(labels)):
        row = table.row_of[labels[index].node]
        if row >= 0:
            weights, rest = table.weight[row], labels[index].weight
            for lane in range(len(best)):
                total, least, label = weights[lane] + rest, best[lane], best_label[lane]
                best[lane] = min(total, least)
                best_label[lane] = index if total < least else label
