"""Searches up the elimination tree of a customised hierarchy, and the routes that they find.

Every node that a search can reach is an ancestor of one of its seeds, so it needs no queue.
"""

from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.routing.hierarchy import DOWN, INFINITE, UP, Hierarchy, Metric, find_arc
from waylore.routing.legal import LegalGraph

UNITS_PER_S = 2.0**32
"""Weights are integers, so that a sum does not depend on the order of its terms."""
_index: Any = np.uint32


class Costs(NamedTuple):
    """The weights of segments and turns."""

    segment: Ints  # int64, without the tie-breaker
    tie_breaker: Ints  # per segment: a tiny weight that depends on its id alone
    length_m: Floats
    turn: Ints  # int64, per link of the legal graph


class WeightedGraph(NamedTuple):
    """All that a query reads."""

    legal: LegalGraph
    hierarchy: Hierarchy
    costs: Costs
    metric: Metric


class TreeSearch(NamedTuple):
    """One thread's working memory for one direction: `UP` from origins, `DOWN` to destinations."""

    direction: int
    weight: Ints  # per rank: from the origin to the node's start, or from there to the destination
    arc: Ints  # per rank: the arc that gave the weight, or -1 - n for a seed from place n
    listed: Array  # per rank: whether it is in the search space
    space: Ints  # its end holds the search space, every node before its ancestors


def new_tree_search(graph: WeightedGraph, direction: int) -> TreeSearch:
    """Allocate the working memory for searches in one direction."""
    nodes = len(graph.hierarchy.rank)
    arc, space = np.empty(nodes, np.int32), np.empty(nodes, np.uint32)
    return TreeSearch(direction, np.full(nodes, INFINITE), arc, np.zeros(nodes, bool), space)


@lean_kernel
def rival_penalty(places: Array, index: int) -> int:
    """The weight that counts against a place in the choice of a route, but not in its time."""
    return int(places[index].penalty_s * UNITS_PER_S)


@lean_kernel
def _stretch_weight(costs: Costs, segment: int, metres: float) -> int:
    if costs.segment[segment] == INFINITE:
        return INFINITE
    share = np.float64(metres) / max(costs.length_m[segment], 1e-9)
    return int(int(share * costs.segment[segment]) + costs.tie_breaker[segment])


@lean_kernel
def end_metres(costs: Costs, places: Array, index: int, direction: int) -> float:
    """The metres from an origin's place to the end of its segment, or up to a destination's."""
    offset_m, length_m = places[index].offset_m, costs.length_m[places[index].segment]
    return float(length_m - offset_m if direction == UP else offset_m)


@lean_kernel
def seed(graph: WeightedGraph, search: TreeSearch, places: Array) -> int:
    """Start a search at a point's places. Its search space is `space[start:]`; return `start`.

    An origin's seeds are the nodes that follow its segments. A route that stays on one segment is
    therefore left to `direct_route`, and one that returns to it is found like any other.
    """
    legal, rank, start = graph.legal, graph.hierarchy.rank, len(search.space)
    for index in range(len(places)):
        segment = places[index].segment
        if segment < 0:
            break
        metres = end_metres(graph.costs, places, index, search.direction)
        weight = _stretch_weight(graph.costs, segment, metres) + rival_penalty(places, index)
        weight, first = min(weight, INFINITE), legal.first_node[segment]
        if search.direction == UP:
            for link in range(legal.first_link[first], legal.first_link[first + 1]):
                node, total = rank[legal.target[link]], weight + graph.costs.turn[link]
                start = _add_seed(graph.hierarchy.parent, search, start, node, total, index)
        else:
            for node in rank[first : legal.first_node[segment + 1]]:
                start = _add_seed(graph.hierarchy.parent, search, start, node, weight, index)
    return start


@lean_kernel
def _add_seed(
    parent: Ints, search: TreeSearch, start: int, node: int, weight: int, place: int
) -> int:
    """Put a node and its new ancestors before `space[start:]`; return the new start."""
    if weight < search.weight[node]:
        search.weight[node], search.arc[node] = weight, -1 - place
    count = 0
    while node >= 0 and not search.listed[_index(node)]:
        search.listed[_index(node)], search.space[count] = True, node
        node, count = parent[_index(node)], count + 1
    for index in range(count - 1, -1, -1):
        search.space[_index(start - count + index)] = search.space[index]
    return start - count


@lean_kernel
def relax(graph: WeightedGraph, search: TreeSearch, node: int) -> None:
    """Lower the weights of a node's upper neighbours."""
    first_arc, upper, weight = graph.hierarchy.first_arc, graph.hierarchy.upper, graph.metric.weight
    row, so_far = 2 * node + search.direction, search.weight[node]
    if so_far < INFINITE:
        for arc in range(first_arc[row], first_arc[row + 1]):
            other, total = upper[arc], so_far + weight[arc]
            if total < search.weight[other]:
                search.weight[other], search.arc[other] = total, arc


@lean_kernel
def clear(search: TreeSearch, space: Ints) -> None:
    """Make the memory ready for the next search."""
    for node in space:
        search.weight[node], search.listed[node] = INFINITE, False


@lean_kernel
def direct_route(costs: Costs, origin: Array, destination: Array) -> tuple[int, int, int]:
    """The weight and the two places of the best route that stays on one segment."""
    best = INFINITE, 0, 0
    for start in range(len(origin)):
        segment = origin[start].segment
        if segment < 0:
            break
        for end in range(len(destination)):
            metres = destination[end].offset_m - origin[start].offset_m
            if destination[end].segment == segment and metres >= 0:
                weight = _stretch_weight(costs, segment, metres)
                weight += rival_penalty(origin, start) + rival_penalty(destination, end)
                if weight < best[0]:
                    best = weight, start, end
    return best


@lean_kernel
def route_pairs(
    graph: WeightedGraph,
    searches: tuple[TreeSearch, TreeSearch],
    ends: tuple[Array, Array],
    found: tuple[Ints, Floats],
    rows: Array,
    stack: Ints,
) -> tuple[int, int]:
    """Route pairs while `rows` surely has space. Return the numbers of pairs and rows done.

    `found` gets each route's number of rows and its seconds.
    """
    (forward, backward), (counts, seconds), used = searches, found, 0
    for pair in range(len(counts)):
        if used + len(forward.space) + 1 > len(rows):
            return pair, used
        origin, destination, route = ends[0][pair], ends[1][pair], rows[used:]
        weight, start, end = direct_route(graph.costs, origin, destination)
        spaces = (
            forward.space[seed(graph, forward, origin) :],
            backward.space[seed(graph, backward, destination) :],
        )
        weight, top = _meet(graph, forward, backward, spaces, weight)
        count = 1
        if top >= 0:
            count, start, end = _unpack(graph, searches, top, route, stack)
        clear(forward, spaces[0])
        clear(backward, spaces[1])
        if weight < INFINITE:
            route[0].segment = origin[start].segment
            for row in route[:count]:
                row.from_m, row.to_m, row.part = 0, graph.costs.length_m[row.segment], 0
            route[0].from_m = origin[start].offset_m
            route[count - 1].to_m = destination[end].offset_m
            weight -= rival_penalty(origin, start) + rival_penalty(destination, end)
            counts[pair], seconds[pair] = count, weight / UNITS_PER_S
            used += count
    return len(counts), used


@lean_kernel
def _meet(
    graph: WeightedGraph,
    forward: TreeSearch,
    backward: TreeSearch,
    spaces: tuple[Ints, Ints],
    best: int,
) -> tuple[int, int]:
    """The least weight under `best` and the highest node of its path; -1 if there is none."""
    for node in spaces[0]:
        if not backward.listed[node] and forward.weight[node] < best:
            relax(graph, forward, node)
    for node in spaces[1]:
        if not forward.listed[node] and backward.weight[node] < best:
            relax(graph, backward, node)
    top = -1
    for node in spaces[0]:
        if backward.listed[node]:
            if forward.weight[node] + backward.weight[node] < best:
                best, top = forward.weight[node] + backward.weight[node], node
            if forward.weight[node] < best:
                relax(graph, forward, node)
            if backward.weight[node] < best:
                relax(graph, backward, node)
    return best, top


@lean_kernel
def _unpack(
    graph: WeightedGraph,
    searches: tuple[TreeSearch, TreeSearch],
    top: int,
    route: Array,
    stack: Ints,
) -> tuple[int, int, int]:
    """Write a path's segments from `route[1]` on. Return the row count and its two places."""
    hierarchy, (forward, backward) = graph.hierarchy, searches
    node, depth = top, 0
    while forward.arc[node] >= 0:
        stack[depth] = forward.arc[node]
        node, depth = hierarchy.row[forward.arc[node]] >> 1, depth + 1
    start, route[1].segment = -1 - forward.arc[node], hierarchy.segment[node]
    count, node = _expand(graph, stack, depth, route, 2), top
    while backward.arc[node] >= 0:
        stack[0] = backward.arc[node]
        node = hierarchy.row[stack[0]] >> 1
        count = _expand(graph, stack, 1, route, count)
    return count, start, -1 - backward.arc[node]


@lean_kernel
def _expand(graph: WeightedGraph, stack: Ints, depth: int, route: Array, count: int) -> int:
    """Append the segments that the stacked arcs lead onto; return the new row count."""
    hierarchy = graph.hierarchy
    while depth:
        arc = stack[depth - 1]
        row, half = hierarchy.row[arc], graph.metric.half[arc]
        if half < 0:
            node = row >> 1 if row & 1 == DOWN else hierarchy.upper[arc]
            route[count].segment = hierarchy.segment[node]
            count, depth = count + 1, depth - 1
        else:
            other = find_arc(hierarchy, hierarchy.row[half] ^ 1, row >> 1)
            stack[depth], stack[depth - 1] = (half, other) if row & 1 == DOWN else (other, half)
            depth += 1
    return count
