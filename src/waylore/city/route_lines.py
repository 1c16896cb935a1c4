"""Places on segments, and whole routes, as coordinates."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.model import City
from waylore.city.routes import Routes

_LINE, _MULTI_LINE, _HEADER_BYTES = 2, 5, 9


class _Shapes(NamedTuple):
    vertex_offsets: Ints
    vertices: Floats  # [vertices, 3]: longitude, latitude, metres along the piece


class _Lines(NamedTuple):
    points: Floats
    offsets: Ints


def locate(city: City, segment: Ints, offset_m: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude at a distance along each segment; NaN for segment -1."""
    points = np.full((len(segment), 2), np.nan)
    _locate_all(city.derived(_shapes), segment.astype(np.int32), offset_m.astype(float), points)
    return points[:, 0], points[:, 1]


def route_points(city: City, routes: Routes) -> tuple[Floats, Ints]:
    """The vertices of each part of each route in driving order, and the parts' offsets."""
    shapes = city.derived(_shapes)
    room = np.diff(shapes.vertex_offsets)[routes.segment >> 1].sum()
    starts = routes.part_starts
    lines = _Lines(np.empty((room, 2)), np.empty(starts.sum() + 1, np.int64))
    _trace(shapes, routes.segment, routes.from_m, routes.to_m, starts, lines)
    return lines.points[: lines.offsets[-1]], lines.offsets


def route_wkb(city: City, routes: Routes) -> pl.Series:
    """Each route as a WKB MultiLineString with a line for each part; null where there is none."""
    import pyarrow as pa

    points, starts = route_points(city, routes)
    data = np.empty(points.nbytes + _HEADER_BYTES * (len(starts) + len(routes)), np.uint8)
    offsets = np.zeros(len(routes) + 1, np.int64)
    _pack(points.ravel().view(np.uint8), starts, routes.parts, data, offsets)
    present = np.packbits(routes.counts > 0, bitorder="little")
    buffers = [pa.py_buffer(buffer) for buffer in (present, offsets, data)]
    return pl.Series("geometry", pa.Array.from_buffers(pa.large_binary(), len(routes), buffers))


def _shapes(city: City) -> _Shapes:
    network = city.network
    vertices = np.column_stack([network.lon, network.lat, network.along_m])
    return _Shapes(np.array(network.vertex_offsets), vertices)


@lean_kernel
def _locate(shapes: _Shapes, segment: int, offset_m: float, point: Floats) -> None:
    first, end = shapes.vertex_offsets[segment >> 1], shapes.vertex_offsets[(segment >> 1) + 1]
    vertices = shapes.vertices
    along_m = vertices[end - 1, 2] - offset_m if segment & 1 else offset_m
    after = first + 1
    while after < end - 1 and vertices[after, 2] < along_m:
        after += 1
    share = (along_m - vertices[after - 1, 2]) / (vertices[after, 2] - vertices[after - 1, 2])
    share = 0.0 if share < 1e-4 else 1.0 if share > 1 - 1e-4 else share  # junctions come out exact
    for axis in range(2):
        point[axis] = (1 - share) * vertices[after - 1, axis] + share * vertices[after, axis]


@lean_kernel
def _locate_all(shapes: _Shapes, segment: Ints, offset_m: Floats, points: Floats) -> None:
    for index in range(len(segment)):
        if segment[index] >= 0:
            _locate(shapes, segment[index], offset_m[index], points[index])


@lean_kernel
def _trace(
    shapes: _Shapes, segment: Ints, from_m: Floats, to_m: Floats, starts: Bools, lines: _Lines
) -> None:
    points, offsets = lines
    vertices, count, parts = shapes.vertices, 0, 0
    for row in range(len(segment)):
        number, backward = segment[row], segment[row] & 1
        if starts[row]:
            offsets[parts] = count
            _locate(shapes, number, float(from_m[row]), points[count])
            count, parts = count + 1, parts + 1
        first, last = (
            shapes.vertex_offsets[number >> 1],
            shapes.vertex_offsets[(number >> 1) + 1] - 1,
        )
        for inner in range(1, last - first):
            vertex = last - inner if backward else first + inner
            offset_m = vertices[last, 2] - vertices[vertex, 2] if backward else vertices[vertex, 2]
            if from_m[row] < offset_m < to_m[row]:
                points[count, 0], points[count, 1] = vertices[vertex, 0], vertices[vertex, 1]
                count += 1
        _locate(shapes, number, float(to_m[row]), points[count])
        count += 1
    offsets[parts] = count


@lean_kernel
def _header(data: Array, at: int, kind: int, count: int) -> int:
    data[at] = 1  # little-endian
    for byte in range(4):
        data[at + 1 + byte], data[at + 5 + byte] = kind >> 8 * byte, count >> 8 * byte
    return at + _HEADER_BYTES


@lean_kernel
def _pack(raw: Array, starts: Ints, parts: Ints, data: Array, offsets: Ints) -> None:
    """WKB end to end, and its offsets. Going through shapely takes a tenth of `waylore match`."""
    part, at = 0, 0
    for route, count in enumerate(parts):
        at = _header(data, at, _MULTI_LINE, count)
        for _ in range(count):
            line = raw[16 * starts[part] : 16 * starts[part + 1]]
            at = _header(data, at, _LINE, len(line) // 16)
            room = data[at : at + len(line)]
            for byte in range(len(line)):
                room[byte] = line[byte]
            part, at = part + 1, at + len(line)
        offsets[route + 1] = at
