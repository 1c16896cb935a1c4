"""Isochrones: the roads that can be reached from a point within time limits, and their outlines.

One sweep down the hierarchy gives the time to every segment (PHAST; Delling and others, 2011). The
outline is a morphological closing of the roads reached, less the map's water.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore.city.model import City, SegmentFlag
from waylore.city.routes import Routes, locate, route_points
from waylore.errors import InputError
from waylore.routing.hierarchy import DOWN, INFINITE, UP
from waylore.routing.queries import (
    UNITS_PER_S,
    TreeSearch,
    WeightedGraph,
    new_tree_search,
    relax,
    seed,
)
from waylore.routing.router import Router
from waylore.routing.snapping import SnappedPoints

_GAP_M = 300.0
"""Land between reached roads is included where they are no farther apart than this."""
_MARGIN_M = 30.0
"""How far the outline lies from a road."""
_BRIDGE_M = 10.0
"""The same where the road crosses water."""
_TOLERANCE_M = 3.0
_NESTING_DEGREES = 1e-7
"""An outline lies a centimetre outside the one before, so that it holds it despite rounding."""
_BATCH_LINES, _BATCH_NODED = 1_000, 20_000


class Isochrone(NamedTuple):
    """What can be reached within one time limit."""

    limit_s: float
    geometry: Any
    """A shapely MultiPolygon in degrees. It is empty if the origin is off the map."""
    road_m: float
    """The length of road reached. A stretch counts once, in whichever directions it is reached."""


class _Entries(NamedTuple):
    """The time at which the fastest route is at some place, and its pace to the segment's end."""

    segment: Ints
    offset_m: Floats
    seconds: Floats
    s_per_m: Floats

    def where(self, kept: Bools) -> "_Entries":
        return _Entries(
            self.segment[kept], self.offset_m[kept], self.seconds[kept], self.s_per_m[kept]
        )


def isochrones(
    router: Router, origin: tuple[float, float] | SnappedPoints, limits_s: Sequence[float] | Floats
) -> list[Isochrone]:
    """An isochrone for each limit, from a (longitude, latitude) or from one snapped point.

    They come in the order of the limits, and that of a longer limit holds that of a shorter one.
    """
    limits = np.asarray(limits_s, np.float64)
    if limits.ndim != 1 or not np.all((limits > 0) & (limits < np.inf)):
        raise InputError("`limits_s=` must be a list of positive, finite times.")
    start = router.snapped(
        origin if isinstance(origin, SnappedPoints) else (np.ravel(origin[0]), np.ravel(origin[1]))
    )
    if len(start) != 1:
        raise InputError(f"Isochrones have one origin, not {len(start)}.")
    if not start.on_map[0]:
        return [Isochrone(limit_s, shapely.MultiPolygon(), 0.0) for limit_s in limits.tolist()]
    city, places = router.city, start.places[0]
    entries = _entries(router, places)
    lon, lat = locate(city, places["segment"][:1], places["offset_m"][:1])
    outliner, found = _Outliner(city, LocalProjection(lon[0], lat[0])), {}
    for limit_s in np.unique(limits).tolist():
        roads = _reached(city, entries, limit_s)
        found[limit_s] = Isochrone(limit_s, outliner.extend(roads), float(roads.length_m.sum()))
    return [found[limit_s] for limit_s in limits.tolist()]


def _entries(router: Router, places: Array) -> _Entries:
    """An entry for each of the origin's places, and for the start of each segment reached."""
    graph, search = router.graph, new_tree_search(router.graph, UP)
    _sweep(graph, search, places)
    nodes = np.flatnonzero(search.weight < INFINITE)
    nodes = nodes[np.argsort(search.weight[nodes], kind="stable")]
    segment, first = np.unique(graph.hierarchy.segment[nodes], return_index=True)
    nodes, own = nodes[first], places[places["segment"] >= 0]
    seconds = search.weight[nodes] / UNITS_PER_S - places["penalty_s"][-1 - search.arc[nodes]]
    segment = np.append(segment, own["segment"])
    weight = graph.costs.segment[segment]
    entries = _Entries(
        segment,
        np.append(np.zeros(len(nodes)), own["offset_m"]),
        np.append(seconds, np.zeros(len(own))),
        np.maximum(weight, 1) / UNITS_PER_S / graph.costs.length_m[segment],
    )
    is_road = ~router.city.flagged(SegmentFlag.FERRY | SegmentFlag.CONNECTOR)[segment]
    return entries.where(is_road & (weight < INFINITE))


@lean_kernel
def _sweep(graph: WeightedGraph, search: TreeSearch, places: Array) -> None:
    """Give every node its least weight. Its `arc` becomes that of the seed where its path began."""
    hierarchy = graph.hierarchy
    for node in search.space[seed(graph, search, places) :]:
        relax(graph, search, node)
        if search.weight[node] < INFINITE and search.arc[node] >= 0:
            search.arc[node] = search.arc[hierarchy.row[search.arc[node]] >> 1]
    for node in range(len(search.weight) - 1, -1, -1):
        row = 2 * node + DOWN
        for arc in range(hierarchy.first_arc[row], hierarchy.first_arc[row + 1]):
            other = hierarchy.upper[arc]
            total = search.weight[other] + graph.metric.weight[arc]
            if total < search.weight[node]:
                search.weight[node], search.arc[node] = total, search.arc[other]


def _reached(city: City, entries: _Entries, limit_s: float) -> Routes:
    """The stretches of pieces that are reached, as routes of one row. No two overlap."""
    segment, from_m, seconds, s_per_m = entries.where(entries.seconds < limit_s)
    length_m = city.network.length_m[segment]
    to_m = np.minimum(from_m + (limit_s - seconds) / s_per_m, length_m)
    from_m, to_m = np.where(segment & 1, [length_m - to_m, length_m - from_m], [from_m, to_m])
    order = np.lexsort((from_m, segment >> 1))
    segment, from_m, to_m = segment[order] & ~1, from_m[order], to_m[order]
    # Lay the pieces end to end, so that one running maximum finds the overlaps within each.
    shift_m = np.cumsum(city.network.length_m + 1)[segment]
    covered_m = np.maximum.accumulate(shift_m + to_m)
    first = np.flatnonzero(shift_m + from_m > np.append(-np.inf, covered_m[:-1]))
    ends_m = from_m[first].astype(np.float32), np.maximum.reduceat(to_m, first).astype(np.float32)
    part = np.zeros(len(first), np.int32)
    return Routes(np.arange(len(first) + 1), segment[first], *ends_m, part)


class _Outliner:
    """Outlines a growing set of roads. Each step buffers only the stretches that are new."""

    def __init__(self, city: City, frame: LocalProjection) -> None:
        self._city, self._frame = city, frame
        self._is_done = np.zeros(len(city), bool)
        self._dilated = self._bridges = self._outline = shapely.MultiPolygon()

    def extend(self, roads: Routes) -> Any:
        """The outline of these roads, which include those of the call before."""
        new = roads.take(np.flatnonzero(~self._is_done[roads.segment]))
        length_m = self._city.network.length_m.astype(np.float32)
        self._is_done[new.segment[new.metres >= length_m[new.segment]]] = True
        if not len(new):
            return self._outline
        points, offsets = route_points(self._city, new)
        lines = shapely.linestrings(points, indices=ragged.owners(offsets))
        self._dilated = shapely.union(self._dilated, self._buffer(lines, _GAP_M / 2))
        closed = shapely.buffer(self._dilated, _MARGIN_M - _GAP_M / 2, quad_segs=4)
        outline = self._in_degrees(shapely.simplify(closed, _TOLERANCE_M))

        waters = self._city.derived(_water_index)
        crossing = np.unique(waters.query(lines, "intersects")[0])
        self._bridges = shapely.union(self._bridges, self._buffer(lines[crossing], _BRIDGE_M))
        water = shapely.union_all(waters.geometries[waters.query(outline, "intersects")])
        outline = outline - _polygons(water - self._in_degrees(self._bridges))
        inner = shapely.buffer(self._outline, _NESTING_DEGREES, join_style="bevel")
        self._outline = _polygons(shapely.union(outline, inner))
        return self._outline

    def _buffer(self, lines: Array, radius_m: float) -> Any:
        """The union of the buffers of lines in degrees, in metres."""
        lines = shapely.transform(lines, self._frame.to_metres, interleaved=False)
        lines = shapely.simplify(lines, _TOLERANCE_M, preserve_topology=False)
        # Neighbours are united in small batches, between which Ctrl-C is noticed.
        west, south = shapely.bounds(lines)[:, :2].T
        lines, parts = lines[np.lexsort((west, south // 3_000))], []
        is_left = np.ones(len(lines), bool)
        for start in range(0, len(lines), _BATCH_NODED):
            batch = slice(start, start + _BATCH_NODED)
            blocks = _filled_blocks(lines[batch], radius_m)
            is_left[batch] = ~shapely.contains_properly(blocks, lines[batch])
            parts.append(shapely.buffer(blocks, radius_m, quad_segs=4))
        lines = lines[is_left]
        for start in range(0, len(lines), _BATCH_LINES):
            some = shapely.line_merge(shapely.multilinestrings(lines[start : start + _BATCH_LINES]))
            buffers = shapely.buffer(shapely.get_parts(some), radius_m, quad_segs=4)
            parts.append(shapely.union_all(buffers))
        return shapely.union_all(parts)

    def _in_degrees(self, shape: Any) -> Any:
        shape = shapely.transform(shape, self._frame.to_degrees, interleaved=False)
        return _polygons(shapely.make_valid(shape, method="structure"))


def _filled_blocks(lines: Array, radius_m: float) -> Any:
    """The land between lines that their buffers will cover, which is quicker to buffer as one.

    A block that is smaller than a circle of this radius has no point so far from its edge.
    """
    noded = shapely.union_all(shapely.multilinestrings(lines))
    blocks = shapely.get_parts(shapely.polygonize([noded]))
    small = shapely.coverage_union_all(blocks[shapely.area(blocks) < 3 * radius_m**2])
    with_edges = shapely.buffer(small, 0.01, join_style="bevel")
    shapely.prepare(with_edges)
    return with_edges


def _polygons(shape: Any) -> Any:
    """The areas of a geometry as a MultiPolygon."""
    parts = shapely.get_parts(shapely.get_parts(shape))
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


def _water_index(city: City) -> Any:
    areas = shapely.from_wkb(city.land.filter(kind="water")["geometry"].to_list())
    return shapely.STRtree(shapely.make_valid(areas, method="structure", keep_collapsed=False))
