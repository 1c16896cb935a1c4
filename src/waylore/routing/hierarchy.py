"""A customisable contraction hierarchy (Dibbelt, Strasser and Wagner, 2016) of the legal graph.

The arcs depend on the map alone. Customisation gives them weights for one set of travel times.
Nodes are numbered by rank, and an arc is stored at its lower end: row 2v lists the arcs driven
upwards from node v, and row 2v + 1 those driven downwards into it. Arcs are directed, so one that
no legal path can use is never stored.
"""

import hashlib
import io
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore._io.cache import cache_folder, evict, read_entry, write_entry
from waylore.city.model import City
from waylore.routing.dissection import dissection_keys
from waylore.routing.legal import LegalGraph, build_legal_graph

UP, DOWN = 0, 1
INFINITE = 2**62 - 1
"""The weight where there is no path. Two of them add up without overflow."""

_STEPS_PER_CALL = 50_000_000
"""A kernel returns after about this many steps, so that Ctrl-C is noticed."""
_CACHE_FROM_NODES = 5_000
_CACHE_MAX_BYTES = 256 << 20
_CACHE_MAX_FILES = 100
_index: Any = np.uint32
"""An unsigned index skips numba's check for a negative one, which matters in the inner loops."""


class Hierarchy(NamedTuple):
    """The part of the hierarchy that all travel times share."""

    rank: Ints  # per node of the legal graph
    segment: Ints  # per rank
    parent: Ints  # per rank, in the elimination tree; -1 at a root
    first_arc: Ints  # per row, and one more
    upper: Ints  # per arc: its upper end, ascending within a row
    row: Ints
    last_below: Ints  # per row: an arc in that direction whose upper end is the row's node, or -1
    next_below: Ints  # per arc: the next such arc, or -1
    link_arc: Ints  # per link of the legal graph; -1 for a link from a node to itself


class Metric(NamedTuple):
    """Each arc's best path, from the start of its first segment to the start of its last."""

    weight: Ints  # int64
    length_m: Floats
    half: Ints
    """Of a shortcut's two halves, the one that shares its upper end; -1 for a single turn."""


def build_hierarchy(city: City) -> Hierarchy:
    """Order and contract a city's legal graph. Call it through `city.derived`."""
    graph = city.derived(build_legal_graph)
    rank = _ranks(city, graph)
    source, target, nodes = rank[graph.source], rank[graph.target], len(rank)
    row = 2 * np.minimum(source, target).astype(np.int64) + (source > target)
    upper = np.maximum(source, target)
    links = np.flatnonzero(source != target)
    links = links[np.argsort(row[links], kind="stable")]
    first_link = ragged.offsets_from(np.bincount(row[links], minlength=2 * nodes))
    segment, parent = np.empty(nodes, np.int32), np.full(nodes, -1, np.int32)
    segment[rank] = graph.segment
    by_upper = np.argsort(upper, kind="stable")
    _link_tree(row[by_upper] >> 1, upper[by_upper], parent, parent.copy())

    hierarchy = Hierarchy(
        *(rank, segment, parent),
        first_arc=np.zeros(2 * nodes + 1, np.uint32),
        upper=np.empty(0, np.uint32),
        row=np.empty(0, np.int32),
        last_below=np.full(2 * nodes, -1, np.int32),
        next_below=np.empty(0, np.int32),
        link_arc=np.full(len(source), -1, np.int32),
    )
    listed, link_upper, done = np.full(nodes, -1, np.int32), upper[links], 0
    while done < 2 * nodes:
        if len(hierarchy.upper) < int(hierarchy.first_arc[done]) + nodes:
            hierarchy = _resized(hierarchy, 2 * len(hierarchy.upper) + 8 * nodes)
        done = _contract(hierarchy, first_link, link_upper, listed, done)
    hierarchy = _resized(hierarchy, int(hierarchy.first_arc[-1]))
    _find_link_arcs(hierarchy, links, row, upper)
    return hierarchy


def customise(hierarchy: Hierarchy, link_weight: Ints, link_m: Floats) -> Metric:
    """Weigh every arc, from a positive weight and a length for each link of the legal graph."""
    arcs, nodes, stored = len(hierarchy.upper), len(hierarchy.rank), hierarchy.link_arc >= 0
    metric, best = (
        Metric(np.full(size, INFINITE), np.zeros(size, np.float32), np.full(size, -1, np.int32))
        for size in (arcs, nodes)
    )
    metric.weight[hierarchy.link_arc[stored]] = link_weight[stored]
    metric.length_m[hierarchy.link_arc[stored]] = link_m[stored]
    done = 0
    while done < 2 * nodes:
        done = _relax_triangles(hierarchy, metric, best, done)
    return metric


def _ranks(city: City, graph: LegalGraph) -> Ints:
    """Each node's rank. The order takes most of the time to build, so it is cached on disk."""
    digest = hashlib.sha256(city.network.segment_id[graph.segment].tobytes())
    entry = cache_folder() / "routing" / f"{digest.hexdigest()[:24]}.order"
    if stored := read_entry(entry):
        with suppress(OSError):
            entry.touch()
        return np.asarray(np.load(io.BytesIO(stored), allow_pickle=False))
    rank = np.empty(len(graph.segment), np.int32)
    rank[np.argsort(dissection_keys(city)[graph.segment], kind="stable")] = np.arange(len(rank))
    if len(rank) >= _CACHE_FROM_NODES:
        np.save(content := io.BytesIO(), rank, allow_pickle=False)
        write_entry(entry, content.getvalue())
        limits = {"max_bytes": _CACHE_MAX_BYTES, "max_files": _CACHE_MAX_FILES}
        evict(entry.parent, "*.order", keep=entry, **limits)
    return rank


def _resized(hierarchy: Hierarchy, arcs: int) -> Hierarchy:
    columns = {}
    for name in ("upper", "row", "next_below"):
        old = getattr(hierarchy, name)[:arcs]
        columns[name] = np.empty(arcs, old.dtype)
        columns[name][: len(old)] = old
    return hierarchy._replace(**columns)


@lean_kernel
def _link_tree(lower: Ints, upper: Ints, parent: Ints, ancestor: Ints) -> None:
    """Liu's algorithm for the elimination tree, from links sorted by their upper end."""
    for link in range(len(lower)):
        node = lower[link]
        while 0 <= node < upper[link]:
            following, ancestor[node] = ancestor[node], upper[link]
            if following < 0:
                parent[node] = upper[link]
            node = following


@lean_kernel
def _contract(
    hierarchy: Hierarchy, first_link: Ints, link_upper: Ints, listed: Ints, row: int
) -> int:
    """List the arcs of rows from `row` on, while there is space; return the next row.

    A row holds its node's own links, and a shortcut for each path through one lower node.
    """
    first_arc, upper, steps = hierarchy.first_arc, hierarchy.upper, 0
    end = np.int64(first_arc[row])
    while row < 2 * len(listed) and steps < _STEPS_PER_CALL and end + len(listed) <= len(upper):
        for other in link_upper[first_link[row] : first_link[row + 1]]:
            listed[other], upper[end] = row, other
            end += 1
        below = hierarchy.last_below[row ^ 1]
        while below >= 0:
            lower_row = hierarchy.row[below] ^ 1
            for arc in range(first_arc[lower_row + 1] - 1, first_arc[lower_row] - 1, -1):
                other = upper[_index(arc)]
                if other <= row >> 1:
                    break
                if listed[other] != row:
                    listed[other], upper[end] = row, other
                    end += 1
                steps += 1
            below = hierarchy.next_below[below]
        _sort(upper[first_arc[row] : end])
        for arc in range(first_arc[row], end):
            upper_row = 2 * upper[arc] + (row & 1)
            hierarchy.row[arc], hierarchy.next_below[arc] = row, hierarchy.last_below[upper_row]
            hierarchy.last_below[upper_row] = arc
        row += 1
        first_arc[row] = end
    return row


@lean_kernel
def _sort(values: Ints) -> None:
    """Shell sort, which needs no memory and compiles far quicker than numba's own sort."""
    gap = len(values)
    while gap > 1:
        gap = gap // 3 + 1
        for index in range(gap, len(values)):
            value, slot = values[index], index
            while slot >= gap and values[slot - gap] > value:
                values[slot] = values[slot - gap]
                slot -= gap
            values[slot] = value


@lean_kernel
def find_arc(hierarchy: Hierarchy, row: int, upper: int) -> int:
    """The arc of a row that has this upper end. It must exist."""
    low, high = np.int64(hierarchy.first_arc[row]), hierarchy.first_arc[row + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if hierarchy.upper[middle] < upper else (low, middle)
    return int(low)


@lean_kernel
def _find_link_arcs(hierarchy: Hierarchy, links: Ints, row: Ints, upper: Ints) -> None:
    for link in links:
        hierarchy.link_arc[link] = find_arc(hierarchy, row[link], upper[link])


@lean_kernel
def _relax_triangles(hierarchy: Hierarchy, metric: Metric, best: Metric, row: int) -> int:
    """Weigh the arcs of rows from `row` on by their lower triangles; return the next row.

    `best` holds the current row's weights and halves by upper end, and its lengths by lower node.
    """
    first_arc, upper, weight, steps = hierarchy.first_arc, hierarchy.upper, metric.weight, 0
    while row < len(first_arc) - 1 and steps < _STEPS_PER_CALL:
        for arc in range(first_arc[row], first_arc[row + 1]):
            best.weight[upper[arc]], best.half[upper[arc]] = weight[arc], -1
        below = hierarchy.last_below[row ^ 1]
        while below >= 0:
            lower_row, so_far = hierarchy.row[below] ^ 1, weight[below]
            best.length_m[lower_row >> 1] = metric.length_m[below]
            for arc in range(first_arc[lower_row + 1] - 1, first_arc[lower_row] - 1, -1):
                other, total = upper[_index(arc)], so_far + weight[_index(arc)]
                if other <= row >> 1:
                    break
                if total < best.weight[other]:
                    best.weight[other], best.half[other] = total, arc
                steps += 1
            below = hierarchy.next_below[below]
        for arc in range(first_arc[row], first_arc[row + 1]):
            half = best.half[upper[arc]]
            if half >= 0:
                weight[arc], metric.half[arc] = best.weight[upper[arc]], half
                other_half_m = best.length_m[hierarchy.row[half] >> 1]
                metric.length_m[arc] = metric.length_m[half] + other_half_m
        row += 1
    return row
