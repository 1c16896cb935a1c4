"""The line of a route, with the node, distance and time at each of its points."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pypolyline.cutil import encode_coordinates

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.city import City
from waylore.city.routes import Routes, piece_vertices

JUNCTION, BETWEEN_JUNCTIONS = 1, 2
"""Where a leg changes segment. It does so between junctions at a U-turn."""

_LEAST_M = 0.01
"""A shorter row adds no point."""
_VIEW_PIXELS = (1024, 640)
"""A simplified line is right to a pixel when it fills a map of this size."""


class LegLines(NamedTuple):
    """Leg i has the points `offsets[i]:offsets[i + 1]`, which are two or more."""

    offsets: Ints
    points: Floats
    """[points, 2], to six decimals."""
    totals: Floats
    """[2, points]: the metres and the seconds from the start of the route."""
    vertex: Ints
    """In the network. At a leg's ends it is the nearest vertex that is not inside the leg."""
    segment: Ints
    """The one that leaves each point; at the end of a leg, the one that arrives."""
    change: Ints
    """0, `JUNCTION` or `BETWEEN_JUNCTIONS`."""


def trace_legs(city: City, legs: Routes, row_s: Floats) -> LegLines:
    """The lines of legs, none of them empty. Each row's seconds are spread evenly along it."""
    offsets = legs.offsets.tolist()
    bounds = [(first, end - 1, -math.inf, math.inf) for first, end in pairwise(offsets)]
    return _lines(city, legs, row_s, np.array(bounds))


def trace_between(
    city: City, route: Routes, row_s: Floats, row: Ints, offset_m: Floats
) -> LegLines:
    """The lines of the legs from each of some places on one route to the next."""
    bounds = np.empty((len(row) - 1, 4))
    bounds[:, 0], bounds[:, 1] = row[:-1], row[1:]
    bounds[:, 2], bounds[:, 3] = offset_m[:-1], offset_m[1:]
    return _lines(city, route, row_s, bounds)


def _lines(city: City, routes: Routes, row_s: Floats, bounds: Floats) -> LegLines:
    """`bounds` has each leg's first and last row, and how far along those it begins and ends."""
    vertices = city.derived(piece_vertices)
    rows = np.array([routes.segment, routes.from_m, routes.to_m, row_s], float)
    size = _count_vertices(vertices.vertex_offsets, bounds, rows)
    offsets, labels = np.zeros(len(bounds) + 1, np.int64), np.zeros((3, size), np.int64)
    points, totals = np.empty((size, 2)), np.empty((2, size))
    used = _trace(*vertices, bounds, rows, offsets, points, totals, labels)
    vertex, segment, change = labels[0, :used], labels[1, :used], labels[2, :used]
    return LegLines(offsets, points[:used], totals[:, :used], vertex, segment, change)


@lean_kernel
def _count_vertices(vertex_offsets: Ints, bounds: Floats, rows: Floats) -> int:
    count = 0
    for leg in range(len(bounds)):
        for row in range(int(bounds[leg, 0]), int(bounds[leg, 1]) + 1):
            piece = int(rows[0, row]) >> 1
            count += vertex_offsets[piece + 1] - vertex_offsets[piece]
    return count


@lean_kernel
def _stretch(bounds: Floats, leg: int, rows: Floats, row: int) -> tuple[float, float, float]:
    """Where a leg begins and ends on one of its rows, and the seconds that it spends there."""
    from_m, to_m, row_s = rows[1, row], rows[2, row], rows[3, row]
    whole_m = to_m - from_m
    if row == bounds[leg, 0]:
        from_m = max(from_m, bounds[leg, 2])
    if row == bounds[leg, 1]:
        to_m = min(to_m, bounds[leg, 3])
    to_m = max(from_m, to_m)
    return from_m, to_m, row_s * (to_m - from_m) / whole_m if whole_m > 0 else row_s


@lean_kernel
def _trace(
    vertex_offsets: Ints,
    vertices: Floats,
    bounds: Floats,
    rows: Floats,
    offsets: Ints,
    points: Floats,
    totals: Floats,
    labels: Ints,
) -> int:
    """Fill the fields of `LegLines`, the last three as `labels`; return the number of points."""
    count, metres, seconds = 0, 0.0, 0.0
    for leg in range(len(bounds)):
        begin, last_row = count, int(bounds[leg, 1])
        totals[0, begin], totals[1, begin] = metres, seconds
        for row in range(int(bounds[leg, 0]), last_row + 1):
            segment = int(rows[0, row])
            from_m, to_m, row_s = _stretch(bounds, leg, rows, row)
            if to_m - from_m >= _LEAST_M or (count == begin and row == last_row):
                start, end = vertex_offsets[segment >> 1], vertex_offsets[(segment >> 1) + 1] - 1
                start, end, step = (end, start, -1) if segment & 1 else (start, end, 1)
                vertex = start + step
                while vertex != end and _along_m(vertices, start, vertex) <= from_m:
                    vertex += step
                if count == begin:
                    _interpolate(vertices, start, vertex - step, vertex, from_m, points[count])
                    labels[0, count], count = vertex - step, count + 1
                elif segment == labels[1, count - 1] and from_m >= _LEAST_M:  # through a via
                    count -= _along_m(vertices, start, vertex - step) < from_m
                else:
                    labels[2, count - 1] = JUNCTION if from_m < _LEAST_M else BETWEEN_JUNCTIONS
                labels[1, count - 1] = segment
                while True:
                    at_m = min(_along_m(vertices, start, vertex), to_m)
                    _interpolate(vertices, start, vertex - step, vertex, at_m, points[count])
                    totals[0, count] = metres + at_m - from_m
                    totals[1, count] = seconds + row_s * (at_m - from_m) / max(to_m - from_m, 1e-9)
                    labels[0, count], labels[1, count], count = vertex, segment, count + 1
                    if vertex == end or at_m == to_m:
                        break
                    vertex += step
            metres, seconds = metres + to_m - from_m, seconds + row_s
        totals[0, count - 1], totals[1, count - 1] = metres, seconds
        offsets[leg + 1] = count
    return count


@lean_kernel
def _along_m(vertices: Floats, start: int, vertex: int) -> float:
    return float(abs(vertices[vertex, 2] - vertices[start, 2]))


@lean_kernel
def _interpolate(
    vertices: Floats, start: int, before: int, after: int, at_m: float, point: Floats
) -> None:
    share = (at_m - _along_m(vertices, start, before)) / _along_m(vertices, before, after)
    for axis in range(2):
        value = (1 - share) * vertices[before, axis] + share * vertices[after, axis]
        point[axis] = np.rint(value * 1e6) / 1e6


@kernel
def overview_points(points: Floats, offsets: Ints, simplified: bool) -> Floats:
    """The legs as one line, with a single point where one starts at the end of another."""
    kept, line, count = np.empty(len(points), np.bool_), np.empty((len(points), 2)), 0
    for point in range(len(points)):
        kept[point] = not simplified
    for leg in range(len(offsets) - 1):
        kept[offsets[leg]] = kept[offsets[leg + 1] - 1] = True
    if simplified:
        _simplify(points, kept)
    for start in offsets[1:-1]:
        lon, lat = points[start - 1, 0], points[start - 1, 1]
        kept[start] = points[start, 0] != lon or points[start, 1] != lat
    for point in range(len(points)):
        if kept[point]:
            line[count, 0], line[count, 1], count = points[point, 0], points[point, 1], count + 1
    return line[:count]


@lean_kernel
def _simplify(points: Floats, kept: Bools) -> None:
    """Mark what Douglas and Peucker's method keeps, between the points that are marked already."""
    narrowing = math.cos(math.radians(points[0, 1]))
    west, south, east, north = math.inf, math.inf, -math.inf, -math.inf
    for point in range(len(points)):
        west, east = min(west, points[point, 0]), max(east, points[point, 0])
        south, north = min(south, points[point, 1]), max(north, points[point, 1])
    pixel = max((east - west) * narrowing / _VIEW_PIXELS[0], (north - south) / _VIEW_PIXELS[1])
    start = 0
    while start < len(points) - 1:
        end = start + 1
        while not kept[end]:
            end += 1
        lon, lat, farthest, most = points[start, 0], points[start, 1], start, pixel * pixel
        dx, dy = (points[end, 0] - lon) * narrowing, points[end, 1] - lat
        for point in range(start + 1, end):
            x, y = (points[point, 0] - lon) * narrowing, points[point, 1] - lat
            share = min(max((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-30), 0.0), 1.0)
            x, y = x - share * dx, y - share * dy
            if x * x + y * y > most:
                farthest, most = point, x * x + y * y
        kept[farthest] = True
        if farthest == start:
            start = end


def geometry(points: Floats, form: str) -> str | dict[str, Any]:
    """A line in one of the forms of OSRM's `geometries`."""
    if form == "geojson":
        return {"type": "LineString", "coordinates": points}
    return str(encode_coordinates(points.data, 6 if form == "polyline6" else 5), "ascii")
