"""The line of a route, with the node, distance and time at each of its points."""

from typing import Any, NamedTuple

import numpy as np
import shapely
from pypolyline.cutil import encode_coordinates

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.city.routes import Routes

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


class _Vertices(NamedTuple):
    offsets: Ints
    columns: Floats  # [vertices, 3]: longitude, latitude, metres along the piece


def trace_legs(city: City, legs: Routes, row_s: Floats) -> LegLines:
    """The lines of legs, none of them empty. Each row's seconds are spread evenly along it."""
    vertices = city.derived(_list_vertices)
    rows = np.empty((4, len(row_s)))
    rows[0], rows[1], rows[2], rows[3] = legs.segment, legs.from_m, legs.to_m, row_s
    size = _count_vertices(vertices.offsets, rows)
    offsets, labels = np.zeros(len(legs.offsets), np.int64), np.zeros((3, size), np.int64)
    points, totals = np.empty((size, 2)), np.empty((2, size))
    used = _trace(*vertices, legs.offsets.astype(np.int64), rows, offsets, points, totals, labels)
    return LegLines(offsets, points[:used], totals[:, :used], *labels[:, :used])


def _list_vertices(city: City) -> _Vertices:
    network = city.network
    columns = np.column_stack([network.lon, network.lat, network.along_m])
    return _Vertices(np.array(network.vertex_offsets, np.int64), columns)


@lean_kernel
def _count_vertices(vertex_offsets: Ints, rows: Floats) -> int:
    count = 0
    for segment in rows[0]:
        count += vertex_offsets[(int(segment) >> 1) + 1] - vertex_offsets[int(segment) >> 1]
    return count


@lean_kernel
def _trace(
    vertex_offsets: Ints,
    vertices: Floats,
    leg_offsets: Ints,
    rows: Floats,
    offsets: Ints,
    points: Floats,
    totals: Floats,
    labels: Ints,
) -> int:
    """Fill the fields of `LegLines`, the last three as `labels`; return the number of points."""
    count, metres, seconds = 0, 0.0, 0.0
    for leg in range(len(leg_offsets) - 1):
        begin, last_row = count, leg_offsets[leg + 1] - 1
        totals[0, begin], totals[1, begin] = metres, seconds
        for row in range(leg_offsets[leg], last_row + 1):
            segment, from_m, to_m, row_s = (
                int(rows[0, row]),
                rows[1, row],
                rows[2, row],
                rows[3, row],
            )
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


def overview_points(lines: LegLines, simplified: bool) -> Floats:
    """The legs as one line, with a single point where one starts at the end of another."""
    points, offsets = lines.points, lines.offsets
    if simplified:
        points, offsets = _simplify(points, offsets)
    if len(offsets) == 2:
        return points
    starts, kept = offsets[1:-1], np.ones(len(points), bool)
    kept[starts] = (points.take(starts, 0) != points.take(starts - 1, 0)).any(axis=1)
    return points.compress(kept, axis=0)


def _simplify(points: Floats, offsets: Ints) -> tuple[Floats, Ints]:
    """By Douglas and Peucker's method. Each leg keeps its ends."""
    scale = np.array([np.cos(np.radians(points[0, 1])), 1]) * METRES_PER_DEGREE
    plane = points * scale
    tolerance_m = ((plane.max(axis=0) - plane.min(axis=0)) / _VIEW_PIXELS).max()
    leg = np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])
    simple = shapely.simplify(
        shapely.linestrings(plane, indices=leg), tolerance_m, preserve_topology=False
    )
    kept, leg = shapely.get_coordinates(simple, return_index=True)
    return (kept / scale).round(6), leg.searchsorted(np.arange(len(offsets)))


def geometry(points: Floats, form: str) -> str | dict[str, Any]:
    """A line in one of the forms of OSRM's `geometries`."""
    if form == "geojson":
        return {"type": "LineString", "coordinates": points}
    return str(encode_coordinates(points, 6 if form == "polyline6" else 5), "ascii")
