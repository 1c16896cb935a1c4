"""What lies within a distance of a line."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import mercator
from waylore._core.jit import kernel, lean_kernel
from waylore.city.model import City
from waylore.drawing.overlay import Line
from waylore.drawing.raster import reaching
from waylore.drawing.shapes import Shapes, piece_shapes, point_shapes

_RUN = 24
"""Steps of a line that share one search."""


class Nearby(NamedTuple):
    """Rows of `city.pois`, `city.signals` and `city.pieces`, in the order the line reaches them."""

    pois: Ints
    signals: Ints
    pieces: Ints


def nearby(city: City, line: Line, theta_m: float) -> Nearby:
    """Everything of which some part is within `theta_m` of the line."""
    x, y = mercator(line.lon, line.lat)
    points, reach = x + 1j * y, theta_m / np.cos(np.radians(line.lat))
    known = np.flatnonzero(np.isfinite(points))
    # A position before a break, or at the end, is a step of no length.
    following = known + np.append(np.diff(known) == 1, False)[: len(known)]
    steps = points[known], points[following], reach[known]
    layers = (
        city.derived(point_shapes, "pois"),
        city.derived(point_shapes, "signals"),
        city.derived(piece_shapes),
    )
    found = []
    for shapes in layers:
        rows, reached = _reached(shapes, *steps) if len(known) else (known, known)
        found.append(rows[np.argsort(reached, kind="stable")])
    return Nearby(*found)


@kernel
def _near(boxes: Floats, starts: Floats, ends: Floats, reach: Floats) -> Ints:
    points, most = np.concatenate((starts, ends)), reach.max() + 1
    x, y = points.real, points.imag
    return reaching(boxes, x.min() - most, y.min() - most, x.max() + most, y.max() + most)


@kernel
def _reached(shapes: Shapes, starts: Floats, ends: Floats, reach: Floats) -> tuple[Ints, Floats]:
    """The shapes within reach of any step, and after how many steps. Points are complex."""
    rows = _near(shapes.boxes, starts, ends, reach)
    boxes, reached = shapes.boxes[rows], np.full(len(rows), np.inf)
    for first in range(0, len(starts), _RUN):
        end = min(first + _RUN, len(starts))
        for index in _near(boxes, starts[first:end], ends[first:end], reach[first:end]):
            step = first
            while step < end and reached[index] == np.inf:
                share = _reached_at(shapes, rows[index], starts[step], ends[step], reach[step])
                reached[index], step = step + share, step + 1
    return rows[reached < np.inf], reached[reached < np.inf]


@lean_kernel
def _reached_at(shapes: Shapes, row: int, start: complex, end: complex, reach: float) -> float:
    """How far along a step a shape is passed; infinity if it is out of reach."""
    boxes, points = shapes.boxes, shapes.points
    across = max(
        boxes[row, 0] - max(start.real, end.real), min(start.real, end.real) - boxes[row, 2]
    )
    up = max(boxes[row, 1] - max(start.imag, end.imag), min(start.imag, end.imag) - boxes[row, 3])
    if max(across, up) > reach:
        return np.inf
    last = shapes.offsets[row + 1] - 1
    for vertex in range(shapes.offsets[row], last + 1):
        after = min(vertex + 1, last)
        one = complex(points[vertex, 0], points[vertex, 1])
        other = complex(points[after, 0], points[after, 1])
        share, square = _closest(one, start, end)
        square = min(square, _closest(start, one, other)[1], _closest(end, one, other)[1])
        crossed = _parted(one, other, start, end) and _parted(start, end, one, other)
        if crossed or square <= reach * reach:
            return share
    return np.inf


@lean_kernel
def _closest(point: complex, start: complex, end: complex) -> tuple[float, float]:
    """The share of the way from start to end that is nearest a point, and the squared distance."""
    step, away = end - start, point - start
    share = (away * step.conjugate()).real / ((step * step.conjugate()).real + 1e-12)
    share = min(max(share, 0.0), 1.0)
    away -= share * step
    return share, (away * away.conjugate()).real


@lean_kernel
def _parted(one: complex, other: complex, start: complex, end: complex) -> bool:
    """Whether two points lie on opposite sides of a straight line."""
    turn = (end - start).conjugate()
    return ((one - start) * turn).imag * ((other - start) * turn).imag < 0
