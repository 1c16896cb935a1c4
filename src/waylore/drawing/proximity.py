"""Buffer queries: the POIs, signals and roads within a distance of a line."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import kernel, lean_kernel
from waylore.city.cropping import roads_only
from waylore.city.model import City
from waylore.drawing.geometry import Line, MapShapes, piece_shapes, point_shapes, query_boxes

_STEPS_PER_QUERY = 24
"""Consecutive steps of a line that share one bounding-box query."""


class Nearby(NamedTuple):
    """Rows of `city.pois`, `city.signals` and `city.pieces`, in the order the line reaches them."""

    pois: Ints
    signals: Ints
    pieces: Ints


def nearby(city: City, line: Line, theta_m: float) -> Nearby:
    """Everything of which some part is within `theta_m` of the line."""
    x, y = mercator(line.lon, line.lat)
    points, radius = x + 1j * y, theta_m / np.cos(np.radians(line.lat))
    known = np.flatnonzero(np.isfinite(points))
    # A position before a break, or at the end, is a step of no length.
    following = known + np.append(np.diff(known) == 1, False)[: len(known)]
    steps = points[known], points[following], radius[known]
    layers = (
        city.derived(point_shapes, "pois"),
        city.derived(point_shapes, "signals"),
        roads_only(city).derived(piece_shapes),
    )
    found = []
    for shapes in layers:
        rows, reached = _contacts(shapes, *steps) if len(known) else (known, known)
        found.append(rows[np.argsort(reached, kind="stable")])
    return Nearby(*found)


@kernel
def _candidates(boxes: Floats, starts: Floats, ends: Floats, radius: Floats) -> Ints:
    points, margin = np.concatenate((starts, ends)), radius.max() + 1
    x, y = points.real, points.imag
    return query_boxes(
        boxes, x.min() - margin, y.min() - margin, x.max() + margin, y.max() + margin
    )


@kernel
def _contacts(
    shapes: MapShapes, starts: Floats, ends: Floats, radius: Floats
) -> tuple[Ints, Floats]:
    """The shapes within the radius, and the step at which each first is. Points are complex."""
    rows = _candidates(shapes.boxes, starts, ends, radius)
    boxes, reached = shapes.boxes[rows], np.full(len(rows), np.inf)
    for first in range(0, len(starts), _STEPS_PER_QUERY):
        end = min(first + _STEPS_PER_QUERY, len(starts))
        for index in _candidates(boxes, starts[first:end], ends[first:end], radius[first:end]):
            step = first
            while step < end and reached[index] == np.inf:
                share = _contact(shapes, rows[index], starts[step], ends[step], radius[step])
                reached[index], step = step + share, step + 1
    return rows[reached < np.inf], reached[reached < np.inf]


@lean_kernel
def _contact(shapes: MapShapes, row: int, start: complex, end: complex, radius: float) -> float:
    """The fraction of a step at which it passes a shape; infinity if beyond the radius."""
    boxes, points = shapes.boxes, shapes.points
    across = max(
        boxes[row, 0] - max(start.real, end.real), min(start.real, end.real) - boxes[row, 2]
    )
    up = max(boxes[row, 1] - max(start.imag, end.imag), min(start.imag, end.imag) - boxes[row, 3])
    if max(across, up) > radius:
        return np.inf
    last = shapes.offsets[row + 1] - 1
    for vertex in range(shapes.offsets[row], last + 1):
        after = min(vertex + 1, last)
        one = complex(points[vertex, 0], points[vertex, 1])
        other = complex(points[after, 0], points[after, 1])
        share, square = _nearest(one, start, end)
        square = min(square, _nearest(start, one, other)[1], _nearest(end, one, other)[1])
        crossed = _straddles(one, other, start, end) and _straddles(start, end, one, other)
        if crossed or square <= radius * radius:
            return share
    return np.inf


@lean_kernel
def _nearest(point: complex, start: complex, end: complex) -> tuple[float, float]:
    """A point's projection on a step, as a fraction of the step, and its squared distance."""
    step, away = end - start, point - start
    share = (away * step.conjugate()).real / ((step * step.conjugate()).real + 1e-12)
    share = min(max(share, 0.0), 1.0)
    away -= share * step
    return share, (away * away.conjugate()).real


@lean_kernel
def _straddles(one: complex, other: complex, start: complex, end: complex) -> bool:
    """Whether two points lie on opposite sides of a straight line."""
    turn = (end - start).conjugate()
    return ((one - start) * turn).imag * ((other - start) * turn).imag < 0
