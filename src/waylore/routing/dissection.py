"""A nested dissection order of segments, by Inertial Flow (Schild and Sommer, 2015).

A cell of junctions is sorted along a direction, and a minimum cut separates its first junctions
from its last. The segments that cross the cut separate the turn graph, so they rank above all those
on either side (Buchhold, Wagner, Zeitz and Zündorf, 2020). Any order gives the same routes; a good
one gives a small hierarchy.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import lean_kernel
from waylore.city.model import Access, City

_DIRECTIONS = 4
_TERMINAL_SHARE = 0.3
"""The share of a cell's junctions that are sources, and the share that are sinks."""
_UNREACHED = np.iinfo(np.int32).max


class _FlowNetwork(NamedTuple):
    """The roads inside cells. An edge is one direction of a piece; junctions are sorted by cell."""

    first_edge: Ints  # per junction, and one more
    head: Ints  # per edge
    reverse: Ints
    residual: Ints
    level: Ints  # per junction: the number of edges to a sink
    cursor: Ints
    stack: Ints


def dissection_keys(city: City) -> Ints:
    """A sort key for each segment, by which a separator follows the two cells that it separates."""
    network = city.network
    open_count = (network.access == Access.OPEN).reshape(-1, 2).sum(axis=1).repeat(2)
    starts = city.end_vertices[0]
    places = np.zeros((2, network.source.max(initial=-1) + 1))
    places[:, network.source] = mercator(network.lon[starts], network.lat[starts])
    # The segments that no cut has crossed yet, in pairs, and the positions of their junctions.
    uncut = np.flatnonzero((open_count > 0) & (network.source != network.target))
    tail = network.source[uncut]
    keys, cells, depth = np.zeros(len(city), np.int64), np.array([0, places.shape[1]]), 0
    while len(uncut):
        cell = ragged.owners(cells)
        side = _bisect(places, cells, tail, open_count[uncut])
        crosses = side[tail] != side[tail[np.arange(len(tail)) ^ 1]]
        # Segments that cross in one direction come first: no shortcut can then join two of them.
        cut = tail[crosses]
        keys[uncut[crosses]] = (cells[cell[cut] + 1] << 16) - 2 * depth + side[cut]
        order = np.argsort(2 * cell + side, kind="stable")
        position = np.empty_like(order)
        position[order] = np.arange(len(order))
        cells = ragged.offsets_from(np.unique(2 * cell + side, return_counts=True)[1])
        places, uncut, tail = places[:, order], uncut[~crosses], position[tail[~crosses]]
        depth += 1
    return keys


def _bisect(places: Floats, cells: Ints, tail: Ints, capacity: Ints) -> Ints:
    """The side, 0 or 1, of each junction in the best of several cuts through its cell."""
    cell, sizes, count = ragged.owners(cells), np.diff(cells), cells[-1]
    by_tail = np.argsort(tail, kind="stable")
    edge = np.empty_like(by_tail)
    edge[by_tail] = np.arange(len(edge))
    first_edge = ragged.offsets_from(np.bincount(tail, minlength=count))
    columns = first_edge, tail[by_tail ^ 1], edge[by_tail ^ 1], capacity[by_tail]
    flow = _FlowNetwork(*(c.astype(np.int32) for c in columns), *np.empty((3, count), np.int32))
    terminals = np.maximum(sizes * _TERMINAL_SHARE, 1).astype(np.int64)
    best_side, best_ratio = np.zeros(count, np.int64), np.full(len(sizes), np.inf)
    for angle in np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS:
        along = places[0] * np.cos(angle) + places[1] * np.sin(angle)
        order = np.argsort(cell * (np.ptp(along) + 1) + (along - along.min()))
        flow.residual[:] = capacity[by_tail]
        cut, active = np.zeros(len(sizes), np.int64), sizes > 1
        while active.any():
            _flow_phase(flow, order, cells, terminals, active, cut)
        side = flow.level == _UNREACHED
        far = np.add.reduceat(side, cells[:-1])
        ratio = np.where(sizes > 1, (cut + 0.1) / np.maximum(far * (sizes - far), 1), np.inf)
        best_side = np.where((ratio < best_ratio)[cell], side, best_side)
        best_ratio = np.minimum(ratio, best_ratio)
    return best_side


@lean_kernel
def _flow_phase(
    flow: _FlowNetwork, order: Ints, cells: Ints, terminals: Ints, active: Bools, cut: Ints
) -> None:
    """One phase of Dinic's algorithm in each active cell. A cell with no more flow is done."""
    for cell in range(len(active)):
        if active[cell]:
            junctions, before = order[cells[cell] : cells[cell + 1]], cut[cell]
            _set_levels(flow, junctions, terminals[cell])
            for source in junctions[: terminals[cell]]:
                while flow.level[source] != _UNREACHED and _augment(flow, source):
                    cut[cell] += 1
            active[cell] = cut[cell] > before


@lean_kernel
def _set_levels(flow: _FlowNetwork, junctions: Ints, sinks: int) -> None:
    """Breadth-first search back from the last junctions, along edges that have capacity left."""
    level, queue = flow.level, flow.stack
    for junction in junctions:
        level[junction], flow.cursor[junction] = _UNREACHED, flow.first_edge[junction]
    for index in range(sinks):
        queue[index] = junctions[len(junctions) - 1 - index]
        level[queue[index]] = 0
    done, count = 0, sinks
    while done < count:
        junction = queue[done]
        done += 1
        for edge in range(flow.first_edge[junction], flow.first_edge[junction + 1]):
            other = flow.head[edge]
            if level[other] == _UNREACHED and flow.residual[flow.reverse[edge]] > 0:
                level[other], queue[count] = level[junction] + 1, other
                count += 1


@lean_kernel
def _augment(flow: _FlowNetwork, source: int) -> bool:
    """Send one unit down the levels from a source to a sink, if a path is left."""
    level, path, length, junction = flow.level, flow.stack, 0, source
    while level[junction] > 0:
        edge = flow.cursor[junction]
        if edge == flow.first_edge[junction + 1]:
            if length == 0:
                return False
            length -= 1
            junction = flow.head[flow.reverse[path[length]]]
            flow.cursor[junction] += 1
        elif flow.residual[edge] > 0 and level[flow.head[edge]] == level[junction] - 1:
            path[length], junction = edge, flow.head[edge]
            length += 1
        else:
            flow.cursor[junction] += 1
    for edge in path[:length]:
        flow.residual[edge] -= 1
        flow.residual[flow.reverse[edge]] += 1
    return True
