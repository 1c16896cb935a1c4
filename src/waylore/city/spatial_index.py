"""A spatial hash that finds the roads near a point.

Each cell of a Mercator grid lists every edge (the straight line between two vertices) within a
fixed radius of it, so a query reads one list. Cells are hashed into buckets: memory grows with the
roads and not with their bounding box, and a collision only adds edges that fail the distance test.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import lean_kernel
from waylore.city.model import City

_EDGE = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("dx", "f4"),
        ("dy", "f4"),
        ("inverse_square", "f4"),
        ("along_m", "f4"),
        ("length_m", "f4"),
        ("piece", "i4"),
    ]
)
"""A straight line from (x, y) in Mercator units, and its place along its piece."""
HIT = np.dtype([("piece", "i4"), ("along_m", "f4"), ("distance_m", "f4")])


class MercatorPoint(NamedTuple):
    """A position in Mercator units. One unit is `scale` metres at this latitude."""

    x: float
    y: float
    scale: float


class RoadGrid(NamedTuple):
    """The index of a city's edges for one search radius."""

    edges: Array
    first_edge: Ints  # per piece, and one more
    buckets: Ints
    members: Ints
    cell: float
    radius_m: float


class NearestRoads(NamedTuple):
    """The closest road to each point: piece -1 and an infinite distance if none is in range."""

    piece: Ints
    along_m: Floats
    distance_m: Floats


def mercator_points(lon: Floats, lat: Floats) -> Floats:
    """The `MercatorPoint` of each position, as the rows of an array."""
    return np.column_stack([*mercator(lon, lat), np.cos(np.radians(lat))])


def nearest_roads(city: City, lon: Floats, lat: Floats, radius_m: float) -> NearestRoads:
    """The closest road within `radius_m` of each point. The index is cached on the city."""
    hits = np.empty(len(lon), HIT)
    _nearest_into(city.derived(build_grid, radius_m), mercator_points(lon, lat), hits)
    return NearestRoads(hits["piece"], hits["along_m"], hits["distance_m"])


def build_grid(city: City, radius_m: float) -> RoadGrid:
    """Index a city's roads for searches of this radius."""
    edges, reach = city.derived(_list_edges)
    cell = float(radius_m)
    cells_touched = ((np.abs(edges["dx"]) + np.abs(edges["dy"])).sum() / cell + len(edges)) * 2
    buckets = np.zeros(2 ** int(math.log2(cells_touched) + 1) + 2, np.int64)
    first_edge = city.network.vertex_offsets - np.arange(len(city.network.vertex_offsets))
    grid = RoadGrid(edges, first_edge, buckets, np.empty(0, np.uint32), cell, float(radius_m))
    _fill_buckets(grid, reach * radius_m, buckets[2:], False)
    np.cumsum(buckets, out=buckets)
    grid = grid._replace(members=np.empty(buckets[-1], np.uint32))
    _fill_buckets(grid, reach * radius_m, buckets[1:], True)
    return grid


def _list_edges(city: City) -> tuple[Array, Floats]:
    """Every edge, and the Mercator units per metre at its start."""
    network = city.network
    x, y = mercator(network.lon, network.lat)
    start = np.delete(np.arange(len(x)), network.vertex_offsets[1:] - 1)
    edges = np.empty(len(start), _EDGE)
    edges["x"], edges["y"] = x[start], y[start]
    edges["dx"], edges["dy"] = x[start + 1] - x[start], y[start + 1] - y[start]
    edges["inverse_square"] = 1 / np.maximum(edges["dx"] ** 2 + edges["dy"] ** 2, 1e-12)
    edges["along_m"] = network.along_m[start]
    edges["length_m"] = network.along_m[start + 1] - network.along_m[start]
    edges["piece"] = ragged.owners(network.vertex_offsets)[start]
    return edges, 1 / np.cos(np.radians(network.lat[start]))


@lean_kernel
def bucket_of(grid: RoadGrid, column: int, row: int) -> int:
    """The index into `grid.buckets` of a cell's list of edges."""
    return (column * 2654435761 + row) & (len(grid.buckets) - 3)


@lean_kernel
def _fill_buckets(grid: RoadGrid, reach: Floats, cursors: Ints, write: bool) -> None:
    """Count each edge in the buckets within its reach. With `write`, also list it there."""
    for index in range(len(grid.edges)):
        edge = grid.edges[index]
        west, east = min(edge.x, edge.x + edge.dx), max(edge.x, edge.x + edge.dx)
        r = reach[index]
        for column in range(math.floor((west - r) / grid.cell), int((east + r) // grid.cell) + 1):
            y0, y1 = edge.y, edge.y + edge.dy
            if east - west > grid.cell:  # only the part of a long edge that passes this column
                slope = edge.dy / edge.dx
                y0 = edge.y + slope * (max(west, column * grid.cell - r) - edge.x)
                y1 = edge.y + slope * (min(east, (column + 1) * grid.cell + r) - edge.x)
            south, north = min(y0, y1) - r, max(y0, y1) + r
            for row in range(math.floor(south / grid.cell), math.floor(north / grid.cell) + 1):
                bucket = bucket_of(grid, column, row)
                if write:
                    grid.members[cursors[bucket]] = index
                cursors[bucket] += 1


@lean_kernel
def point_at(points: Floats, index: int) -> MercatorPoint:
    """One row of `mercator_points`."""
    return MercatorPoint(points[index, 0], points[index, 1], points[index, 2])


@lean_kernel
def project_on_edge(
    edges: Array, index: int, point: MercatorPoint, low: float, high: float
) -> tuple[float, float]:
    """The squared Mercator distance to an edge, and the closest point's metres along its piece.

    Only the part of the edge between the fractions `low` and `high` is considered.
    """
    edge = edges[index]
    x, y = point.x - edge.x, point.y - edge.y
    fraction = min(max((x * edge.dx + y * edge.dy) * edge.inverse_square, low), high)
    square = (x - fraction * edge.dx) ** 2 + (y - fraction * edge.dy) ** 2
    return square, edge.along_m + fraction * edge.length_m


@lean_kernel
def find_near_pieces(grid: RoadGrid, point: MercatorPoint, hits: Array) -> int:
    """Write the closest point of each piece in range to `hits`, nearest first; count them."""
    bucket = bucket_of(grid, math.floor(point.x / grid.cell), math.floor(point.y / grid.cell))
    limit = (grid.radius_m / point.scale) ** 2
    count, piece, best, best_along = 0, -1, limit, 0.0
    for index in grid.members[grid.buckets[bucket] : grid.buckets[bucket + 1]]:
        square, along = project_on_edge(grid.edges, index, point, 0.0, 1.0)
        if square >= limit:
            continue
        if grid.edges[index].piece != piece:  # a piece's edges are consecutive
            if piece >= 0:
                count = _insert_hit(hits, count, piece, best_along, math.sqrt(best) * point.scale)
            piece, best = grid.edges[index].piece, limit
        if square < best:
            best, best_along = square, along
    if piece >= 0:
        count = _insert_hit(hits, count, piece, best_along, math.sqrt(best) * point.scale)
    return count


@lean_kernel
def _insert_hit(hits: Array, count: int, piece: int, along_m: float, distance_m: float) -> int:
    """Insert a hit in order of distance, dropping the farthest if `hits` is full."""
    slot = count
    while slot > 0 and hits[slot - 1].distance_m > np.float32(distance_m):
        if slot < len(hits):
            hits[slot] = hits[slot - 1]
        slot -= 1
    if slot < len(hits):
        hits[slot].piece, hits[slot].along_m, hits[slot].distance_m = piece, along_m, distance_m
    return min(count + 1, len(hits))


@lean_kernel
def project_on_piece(
    grid: RoadGrid, piece: int, low_m: float, high_m: float, point: MercatorPoint
) -> tuple[float, float]:
    """The distance in metres to a stretch of a piece, and the closest point's metres along it."""
    first, end = grid.first_edge[piece], grid.first_edge[piece + 1]
    last = end - 1
    while first < last:
        middle = (first + last + 1) // 2
        first, last = (middle, last) if grid.edges[middle].along_m <= low_m else (first, middle - 1)
    best, best_along = np.inf, low_m
    for index in range(first, end):
        edge = grid.edges[index]
        if index > first and edge.along_m > high_m:
            break
        low = max((low_m - edge.along_m) / edge.length_m, 0.0)
        high = min((high_m - edge.along_m) / edge.length_m, 1.0)
        square, along = project_on_edge(grid.edges, index, point, low, high)
        if square < best:
            best, best_along = square, along
    return math.sqrt(best) * point.scale, best_along


@lean_kernel
def _nearest_into(grid: RoadGrid, points: Floats, hits: Array) -> None:
    for index in range(len(points)):
        if not find_near_pieces(grid, point_at(points, index), hits[index : index + 1]):
            hits[index].piece, hits[index].along_m, hits[index].distance_m = -1, np.nan, np.inf
