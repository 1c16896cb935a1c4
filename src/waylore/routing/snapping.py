"""Snapping points to the roads where a route may begin or end.

A point's places are on its nearest usable road and on a few rivals that are almost as near, such as
the other carriageway or the cross street. Whether a road is usable depends only on the map within
`_REACH_M` of it, so the choice is the same on any crop that holds those surroundings.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.city.model import City, SegmentFlag
from waylore.city.routes import locate
from waylore.city.spatial_index import (
    HIT,
    RoadGrid,
    build_grid,
    find_near_pieces,
    mercator_points,
    point_at,
)
from waylore.errors import InputError
from waylore.routing.legal import build_legal_graph

SNAP_M = 300.0
"""The default for the greatest distance from an origin or a destination to its road."""
PLACE = np.dtype([("segment", "i4"), ("offset_m", "f4"), ("distance_m", "f4"), ("penalty_s", "f4")])
"""A position along a segment, and its distance from the point. Segment -1 is an unused slot."""
MAX_PLACES = 8
_NO_PLACES = np.array([(-1, np.nan, np.inf, 0)] * MAX_PLACES, PLACE).tobytes()

_RIVAL_M = 40.0
"""How much farther than the nearest usable road a rival may be."""
_RIVAL_S_PER_M = 3.0  # slower than walking, so that a route prefers the nearest usable road
_CONNECTOR_S = 5.0  # so that a route prefers a road to the connector that copies it
_REACH_M = 1_500.0
"""A road that leads this far away, and can be reached from as far, is always usable."""
_REACH_SLACK_M = 50.0
_BATCH_POINTS = 8_192

LonLat: TypeAlias = tuple[Floats, Floats]


@dataclass(frozen=True, eq=False)
class SnappedPoints:
    """Points on the roads of one city. Every router of that city can use them."""

    places: Array
    """[points, MAX_PLACES] of `PLACE`, the nearest first."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def on_map(self) -> Bools:
        """Whether each point has an open road within the radius."""
        return np.asarray(self.places["segment"][:, 0] >= 0)

    @property
    def distance_m(self) -> Floats:
        """The distance to each point's nearest usable road; infinite if it is off the map."""
        return np.asarray(self.places["distance_m"][:, 0])

    def nearest(self, city: City) -> "Places":
        """Each point's nearest place."""
        return Places.of(city, self.places[:, 0])

    def take(self, points: Ints | slice) -> "SnappedPoints":
        if isinstance(points, slice):
            return SnappedPoints(np.ascontiguousarray(self.places[points]))
        return SnappedPoints(self.places.take(points, axis=0))


class Places(NamedTuple):
    """Positions on the roads that stand for some points. Segment -1 is for a point with none."""

    segment: Ints
    offset_m: Floats
    lon: Floats
    lat: Floats
    distance_m: Floats
    """From the point."""

    @classmethod
    def of(cls, city: City, places: Array) -> "Places":
        """From a flat array of `PLACE`."""
        segment, offset_m = places["segment"], places["offset_m"]
        return cls(segment, offset_m, *locate(city, segment, offset_m), places["distance_m"])


class _SnapIndex(NamedTuple):
    grid: RoadGrid
    length_m: Floats
    reach_m: Floats
    is_connector: Bools


def snap(
    city: City, points: LonLat, radius_m: float = SNAP_M, *, jobs: int | None = None
) -> SnappedPoints:
    """Snap (longitude, latitude) to usable roads. A point with none in the radius is flagged."""
    lon, lat = (np.asarray(axis, np.float64) for axis in points)
    if lon.ndim != 1 or lon.shape != lat.shape:
        raise InputError("Longitudes and latitudes must be two flat arrays of the same length.")
    if not 1 <= radius_m < math.inf:
        raise InputError(f"`radius_m=` must be at least 1 and finite, not {radius_m}.")
    places = np.frombuffer(bytearray(_NO_PLACES) * len(lon), PLACE).reshape(-1, MAX_PLACES)
    if not len(city):
        return SnappedPoints(places)
    roads = city.derived(_index_roads, float(radius_m))
    (valid,) = ((np.abs(lon) <= 180) & (np.abs(lat) <= 90)).nonzero()

    def snap_batch(start: int) -> None:
        waiting, hit_count = valid[start : start + _BATCH_POINTS], 12
        while len(waiting):  # most points are settled by their few nearest roads
            projected = mercator_points(lon[waiting], lat[waiting])
            left = _snap_points(roads, projected, waiting, np.empty(hit_count, HIT), places)
            waiting, hit_count = waiting[:left], hit_count * 8

    thread_map(snap_batch, range(0, len(valid), _BATCH_POINTS), jobs or JOBS.get())
    return SnappedPoints(places)


def nearest_places(city: City, point: LonLat, count: int, radius_m: float = SNAP_M) -> Places:
    """The nearest place on each of up to `count` pieces of open road, within at most `SNAP_M`."""
    roads, size = city.derived(_index_roads, SNAP_M), count + 12
    while True:
        hits = np.empty(size, HIT)
        hits = hits[: _find_hits(roads.grid, mercator_points(*point), hits)]
        is_forward = roads.reach_m[2 * hits["piece"]] >= 0
        segment = 2 * hits["piece"] + ~is_forward
        is_road = (roads.reach_m[segment] >= 0) & ~roads.is_connector[segment]
        kept = np.flatnonzero(is_road & (hits["distance_m"] <= radius_m))[:count]
        if len(kept) == count or len(hits) < size:
            break
        size *= 8
    places, length_m = np.zeros(len(hits), PLACE), roads.length_m[segment]
    along_m = np.minimum(hits["along_m"], length_m)
    places["segment"], places["distance_m"] = segment, hits["distance_m"]
    places["offset_m"] = np.where(is_forward, along_m, length_m - along_m)
    return Places.of(city, places[kept])


def _index_roads(city: City, radius_m: float) -> _SnapIndex:
    return _SnapIndex(
        city.derived(build_grid, radius_m),
        city.network.length_m.astype(np.float32),
        np.where(city.flagged(SegmentFlag.FERRY), np.float32(-1), city.derived(_reach_m)),
        city.flagged(SegmentFlag.CONNECTOR),
    )


def _reach_m(city: City) -> Floats:
    """How far one can drive from each segment, or to it if that is less; -1 if it is closed.

    It is the greatest distance north, south, east or west, up to `_REACH_M`.
    """
    network, graph = city.network, city.derived(build_legal_graph)
    reach_m = np.full(len(city), _REACH_M, np.float32)
    start, end = (vertices[graph.segment] for vertices in city.end_vertices)
    for vertex, tail, head in (
        (end, graph.source, graph.target),
        (start, graph.target, graph.source),
    ):
        x, y = mercator(network.lon[vertex], network.lat[vertex])
        own = np.array([x, -x, y, -y])
        farthest = (_reachable_maximum(own, tail, head) - own).max(axis=0)
        by_node = (farthest * np.cos(np.radians(network.lat[vertex]))).astype(np.float32)
        by_segment = np.full(len(city), -1, np.float32)
        np.maximum.at(by_segment, graph.segment, by_node)
        reach_m = np.minimum(reach_m, by_segment)
    return reach_m


def _reachable_maximum(values: Floats, tail: Ints, head: Ints) -> Floats:
    """For each row of values by node, the maximum over the nodes that each node can reach."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(tail), bool), (tail, head)), (values.shape[1],) * 2)
    count, component = connected_components(links, connection="strong")
    between = component[tail] != component[head]
    tail, head = component[tail[between]], component[head[between]]
    maxima = np.full((len(values), count), -np.inf)
    for maximum, row in zip(maxima, values, strict=True):
        np.maximum.at(maximum, component, row)
        while (rises := maximum[head] > maximum[tail]).any():
            np.maximum.at(maximum, tail[rises], maximum[head[rises]])
    return np.asarray(maxima[:, component])


@lean_kernel
def _find_hits(grid: RoadGrid, points: Floats, hits: Array) -> int:
    return find_near_pieces(grid, point_at(points, 0), hits)


@lean_kernel
def _snap_points(roads: _SnapIndex, points: Floats, rows: Ints, hits: Array, places: Array) -> int:
    """Fill these rows of `places`. Move those that need more hits to the front, and count them."""
    left = 0
    for index, row in enumerate(rows):
        count = find_near_pieces(roads.grid, point_at(points, index), hits)
        best_m = 0.0
        for hit in hits[:count]:
            best_m = max(best_m, roads.reach_m[2 * hit.piece], roads.reach_m[2 * hit.piece + 1])
        # A road is a stub if another in the radius leads more than twice as far.
        least_m = max(best_m / 2 - _REACH_SLACK_M, 0.0)
        has_all = count < len(hits)
        if has_all or best_m >= _REACH_M:
            has_all |= _write_places(roads, hits[:count], least_m, places[row])
        if not has_all:
            rows[left] = row
            left += 1
    return left


@lean_kernel
def _write_places(roads: _SnapIndex, hits: Array, least_reach_m: float, places: Array) -> bool:
    """Write the usable directions of the nearest hits; return whether no farther hit can count."""
    count, pieces = 0, 0
    for hit in hits:
        if 2 * pieces == len(places) or hit.distance_m > places[0].distance_m + _RIVAL_M:
            return True
        before = count
        for segment in range(2 * hit.piece, 2 * hit.piece + 2):
            if roads.reach_m[segment] >= least_reach_m:
                place, length_m = places[count], roads.length_m[segment]
                along_m = min(hit.along_m, length_m)
                place.segment, place.distance_m = segment, hit.distance_m
                place.offset_m = length_m - along_m if segment & 1 else along_m
                place.penalty_s = (hit.distance_m - places[0].distance_m) * _RIVAL_S_PER_M
                place.penalty_s += _CONNECTOR_S * roads.is_connector[segment]
                count += 1
        pieces += count > before
    return False
