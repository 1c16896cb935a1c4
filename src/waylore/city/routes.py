"""`Routes`, a chain of segments for each trip, and their geometry, ends and turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore._core.jit import lean_kernel
from waylore.city.model import City

ROW = np.dtype([("segment", "i4"), ("from_m", "f4"), ("to_m", "f4"), ("part", "i4")])
"""A row of `Routes`, as numba kernels write it."""
_COLUMNS = ("segment", "from_m", "to_m", "part")
_NO_ROWS = [np.empty(0, ROW[name]) for name in _COLUMNS]

_WKB_LINE, _WKB_MULTI_LINE, _WKB_HEADER_BYTES = 2, 5, 9

_turn_rad: Any = lean_kernel(turn_rad)


@dataclass(frozen=True, eq=False)
class Routes:
    """Route i has the rows `offsets[i]:offsets[i + 1]`; none if there is no route.

    Within a part, each row begins where the one before ends. A new part begins after a break.
    """

    offsets: Ints
    segment: Ints
    """The segment's index in `City.network`."""
    from_m: Floats
    to_m: Floats
    """The stretch used, in metres from the segment's start."""
    part: Ints

    @classmethod
    def of_rows(cls, counts: Ints, rows: np.ndarray) -> "Routes":
        return cls(ragged.offsets_from(counts), *[rows[name].copy() for name in _COLUMNS])

    @classmethod
    def empty(cls, count: int) -> "Routes":
        """So many routes with no rows."""
        return Routes(np.zeros(count + 1, np.int64), *_NO_ROWS)

    @classmethod
    def join(cls, parts: Sequence["Routes"]) -> "Routes":
        if len(parts) == 1:
            return parts[0]
        counts, *columns = (
            np.concatenate([getattr(routes, name) for routes in parts])
            for name in ("counts", *_COLUMNS)
        )
        return cls(ragged.offsets_from(counts), *columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def counts(self) -> Ints:
        """The number of rows in each route."""
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    @property
    def metres(self) -> Floats:
        """The length of each row."""
        return self.to_m - self.from_m

    @cached_property
    def length_m(self) -> Floats:
        """The length of each route."""
        return ragged.sums(self.metres, self.offsets)

    @property
    def part_starts(self) -> Bools:
        """Which rows begin a part."""
        starts = np.empty(len(self.part) + 1, bool)
        np.not_equal(self.part[1:], self.part[:-1], out=starts[1:-1])
        starts[self.offsets] = True
        return starts[:-1]

    @property
    def parts(self) -> Ints:
        """The number of parts in each route."""
        return ragged.sums(self.part_starts, self.offsets).astype(np.int32)

    def take(self, routes: Ints) -> "Routes":
        offsets, rows = ragged.take(self.offsets, routes)
        return Routes(offsets, *(getattr(self, name)[rows] for name in _COLUMNS))


class RouteEnds(NamedTuple):
    """Where routes begin and end."""

    origin: tuple[Floats, Floats]
    destination: tuple[Floats, Floats]
    straight_m: Floats
    junctions_m: list[Floats]
    """The distances to the junctions behind and ahead of the origin, then of the destination."""


def route_ends(city: City, routes: Routes) -> RouteEnds:
    """The origins and destinations of routes. No route may be empty."""
    first, last = routes.offsets[:-1], routes.offsets[1:] - 1
    segment = routes.segment[np.concatenate([first, last])]
    offset_m = np.concatenate([routes.from_m[first], routes.to_m[last]])
    (lon, lat), ahead_m = locate(city, segment, offset_m), city.network.length_m[segment] - offset_m
    start, end = slice(len(first)), slice(len(first), None)
    origin, destination = (lon[start], lat[start]), (lon[end], lat[end])
    junctions_m = [offset_m[start], ahead_m[start], offset_m[end], ahead_m[end]]
    return RouteEnds(origin, destination, distance_m(*origin, *destination), junctions_m)


def turns_rad(city: City, routes: Routes) -> Floats:
    """The turn angle onto each row, positive to the right; zero at the start of a part."""
    turns = np.zeros(len(routes.segment), np.float32)
    _fill_turns(*city.bearings_rad, routes.offsets, routes.segment, routes.part, turns)
    return turns


@lean_kernel
def _fill_turns(
    start: Floats, end: Floats, offsets: Ints, segment: Ints, part: Ints, turns: Floats
) -> None:
    for route in range(len(offsets) - 1):
        for row in range(offsets[route] + 1, offsets[route + 1]):
            if part[row] == part[row - 1]:
                turns[row] = _turn_rad(end[segment[row - 1]], start[segment[row]])


def signals_passed(city: City, routes: Routes) -> Floats:
    """The traffic signals on each row, scaled by the share of the segment that is driven."""
    network, segment = city.network, routes.segment.astype(np.intp)
    return np.asarray(network.signals[segment] * (routes.metres / network.length_m[segment]))


class PieceVertices(NamedTuple):
    """The lines of a city's pieces, for kernels."""

    vertex_offsets: Ints
    vertices: Floats  # [vertices, 3]: longitude, latitude, metres along the piece


def locate(city: City, segment: Ints, offset_m: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude at a distance along each segment; NaN for segment -1."""
    points = np.empty((len(segment), 2))
    _locate_all(
        city.derived(piece_vertices), segment.astype(np.int32), offset_m.astype(float), points
    )
    return points[:, 0], points[:, 1]


def route_points(city: City, routes: Routes) -> tuple[Floats, Ints]:
    """The vertices of each part of each route in driving order, and the parts' offsets."""
    shapes = city.derived(piece_vertices)
    piece = routes.segment >> 1
    capacity = (shapes.vertex_offsets[piece + 1] - shapes.vertex_offsets[piece]).sum()
    starts = routes.part_starts
    points, offsets = np.empty((capacity, 2)), np.empty(starts.sum() + 1, np.int64)
    _trace_parts(shapes, routes.segment, routes.from_m, routes.to_m, starts, (points, offsets))
    return points[: offsets[-1]], offsets


def route_wkb(city: City, routes: Routes) -> pl.Series:
    """Each route as a WKB MultiLineString with a line for each part; null where there is none."""
    import pyarrow as pa

    points, starts = route_points(city, routes)
    data = np.empty(points.nbytes + _WKB_HEADER_BYTES * (len(starts) + len(routes)), np.uint8)
    offsets = np.zeros(len(routes) + 1, np.int64)
    _write_wkb(points.ravel().view(np.uint8), starts, routes.parts, data, offsets)
    present = np.packbits(routes.counts > 0, bitorder="little")
    buffers = [pa.py_buffer(buffer) for buffer in (present, offsets, data)]
    return pl.Series("geometry", pa.Array.from_buffers(pa.large_binary(), len(routes), buffers))


def piece_vertices(city: City) -> PieceVertices:
    """Call it through `city.derived`."""
    network = city.network
    vertices = np.column_stack([network.lon, network.lat, network.along_m])
    return PieceVertices(np.array(network.vertex_offsets), vertices)


@lean_kernel
def locate_point(shapes: PieceVertices, segment: int, offset_m: float, point: Floats) -> None:
    """Write the longitude and latitude at a distance along a segment to `point`."""
    first, end = shapes.vertex_offsets[segment >> 1], shapes.vertex_offsets[(segment >> 1) + 1]
    vertices = shapes.vertices
    along_m = vertices[end - 1, 2] - offset_m if segment & 1 else offset_m
    after = first + 1
    while after < end - 1 and vertices[after, 2] < along_m:
        after += 1
    share = (along_m - vertices[after - 1, 2]) / (vertices[after, 2] - vertices[after - 1, 2])
    share = 0.0 if share < 1e-4 else 1.0 if share > 1 - 1e-4 else share  # snaps to vertices
    for axis in range(2):
        point[axis] = (1 - share) * vertices[after - 1, axis] + share * vertices[after, axis]


@lean_kernel
def _locate_all(shapes: PieceVertices, segment: Ints, offset_m: Floats, points: Floats) -> None:
    for index in range(len(segment)):
        if segment[index] >= 0:
            locate_point(shapes, segment[index], offset_m[index], points[index])
        else:
            points[index, 0] = points[index, 1] = np.nan


@lean_kernel
def _trace_parts(
    shapes: PieceVertices,
    segment: Ints,
    from_m: Floats,
    to_m: Floats,
    starts: Bools,
    lines: tuple[Floats, Ints],
) -> None:
    """Write the vertices of each part, and the parts' offsets, to `lines`."""
    points, offsets = lines
    vertices, count, parts = shapes.vertices, 0, 0
    for row in range(len(segment)):
        number, backward = segment[row], segment[row] & 1
        if starts[row]:
            offsets[parts] = count
            locate_point(shapes, number, float(from_m[row]), points[count])
            count, parts = count + 1, parts + 1
        first = shapes.vertex_offsets[number >> 1]
        last = shapes.vertex_offsets[(number >> 1) + 1] - 1
        for inner in range(1, last - first):
            vertex = last - inner if backward else first + inner
            offset_m = vertices[last, 2] - vertices[vertex, 2] if backward else vertices[vertex, 2]
            if from_m[row] < offset_m < to_m[row]:
                points[count, 0], points[count, 1] = vertices[vertex, 0], vertices[vertex, 1]
                count += 1
        locate_point(shapes, number, float(to_m[row]), points[count])
        count += 1
    offsets[parts] = count


@lean_kernel
def _write_wkb_header(data: Array, at: int, kind: int, count: int) -> int:
    data[at] = 1  # little-endian
    for byte in range(4):
        data[at + 1 + byte], data[at + 5 + byte] = kind >> 8 * byte, count >> 8 * byte
    return at + _WKB_HEADER_BYTES


@lean_kernel
def _write_wkb(raw: Array, starts: Ints, parts: Ints, data: Array, offsets: Ints) -> None:
    """Write each route's WKB and its offset. shapely would add a tenth to the time of matching."""
    part, at = 0, 0
    for route, count in enumerate(parts):
        at = _write_wkb_header(data, at, _WKB_MULTI_LINE, count)
        for _ in range(count):
            line = raw[16 * starts[part] : 16 * starts[part + 1]]
            at = _write_wkb_header(data, at, _WKB_LINE, len(line) // 16)
            target = data[at : at + len(line)]
            for byte in range(len(line)):
                target[byte] = line[byte]
            part, at = part + 1, at + len(line)
        offsets[route + 1] = at
