"""Two optional parts of the base map: arrows on one-way streets, and where the roads stop."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import mercator
from waylore.city.model import ROAD_CLASSES, Access, City
from waylore.city.routes import locate
from waylore.drawing.canvas import Canvas, Pen, pack_colour

_WIDEST_PIXEL_M = 5.0
"""In a wider view the arrows would hide the streets."""
_SHORTEST_PX, _ARROW_GAP_PX = 14, 22
_ARROW = np.array([[-5, 4], [4, -3.5j], [4, 3.5j]])
"""A shaft and two barbs, as pairs of complex numbers."""
_ARROW_PEN = Pen("#3a3a3a")

_CELL = 400.0
"""In Mercator units. A cell is unmapped if no road passes through it or its eight neighbours."""
_MOST_CELLS = 400
"""Across a picture. In a wider view they are too small to show."""
_NEIGHBOURS = (np.array([-1, 0, 1])[:, None] * 2**32 + [-1, 0, 1]).ravel()


class _OneWays(NamedTuple):
    """The middle of each one-way piece, the longest first."""

    x: Floats
    y: Floats
    heading: Array
    """A complex number of length 1, in pixels' axes."""
    length_m: Floats


def draw_one_ways(canvas: Canvas, city: City) -> None:
    """Draw an arrow on each one-way piece that has room for it."""
    if (pixel_m := canvas.view.pixel_m) > _WIDEST_PIXEL_M:
        return
    found = city.derived(_one_ways)
    x, y = canvas.view.project(found.x, found.y)
    rows = np.flatnonzero(canvas.in_view(x, y) & (found.length_m > _SHORTEST_PX * pixel_m))
    cells = x[rows] // _ARROW_GAP_PX + 1j * (y[rows] // _ARROW_GAP_PX)
    rows = rows[np.unique(cells, return_index=True)[1]]
    ends = (x[rows] + 1j * y[rows])[:, None, None] + found.heading[rows, None, None] * _ARROW
    canvas.stroke(ends.view(float).reshape(-1, 4), 1.2, _ARROW_PEN)


def _one_ways(city: City) -> _OneWays:
    network = city.network
    against = network.access[np.arange(len(city)) ^ 1] == Access.WRONG_WAY
    is_street = network.road_class < ROAD_CLASSES.index("service")
    segment = np.flatnonzero((network.access == Access.OPEN) & against & is_street)
    segment = segment[np.lexsort((network.segment_id[segment], -network.length_m[segment]))]
    length_m = network.length_m[segment]
    before, after = (
        [1, 1j] @ np.array(mercator(*locate(city, segment, share * length_m)))
        for share in (0.45, 0.55)
    )
    middle, heading = (before + after) / 2, np.exp(-1j * np.angle(after - before))
    return _OneWays(middle.real, middle.imag, heading, length_m)


def shade_unmapped(canvas: Canvas, city: City, colour: str) -> None:
    """Fill the cells that are far from every road: beyond the extract's edge, or open country.

    The roads decide, not the city's bounding box, which depends on how the map was cropped.
    """
    west, north, pixel, size_px = canvas.view
    if (width := pixel * size_px) > _MOST_CELLS * _CELL:
        return
    x, y = np.meshgrid(
        np.arange(west // _CELL, (west + width) // _CELL + 1) * _CELL,
        np.arange((north - width) // _CELL, north // _CELL + 1) * _CELL,
    )
    empty = _is_unmapped(city, x + _CELL / 2, y + _CELL / 2)
    left, bottom = canvas.view.project(x[empty], y[empty])
    right, top = canvas.view.project(x[empty] + _CELL, y[empty] + _CELL)
    sides = np.column_stack([left, top, left, bottom, right, top, right, bottom]).reshape(-1, 4)
    canvas.fill(sides, np.arange(len(sides)) // 2, np.full(len(left), pack_colour(colour)))


def is_unmapped(city: City, lon: Floats, lat: Floats) -> Array:
    """Whether each position lies in a cell that `shade_unmapped` fills."""
    return _is_unmapped(city, *mercator(lon, lat))


def _is_unmapped(city: City, x: Floats, y: Floats) -> Array:
    mapped, cells = city.derived(_mapped_cells), _cells(x, y)
    return np.asarray(mapped[np.searchsorted(mapped[:-1], cells)] != cells)


def _cells(x: Floats, y: Floats) -> Ints:
    return (x // _CELL).astype(np.int64) * 2**32 + (y // _CELL).astype(np.int64)


def _mapped_cells(city: City) -> Ints:
    length_m = city.network.length_m[: 2 * city.road_count : 2]
    counts = (length_m // 100).astype(np.int64) + 2
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    piece = ragged.owners(offsets)
    points = locate(city, 2 * piece, length_m[piece] * step / (counts[piece] - 1))
    cells = np.unique(_cells(*mercator(*points)))
    return np.append(np.unique(cells[:, None] + _NEIGHBOURS), np.iinfo(np.int64).max)
