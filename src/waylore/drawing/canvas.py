"""A picture in the making, which knows where there is still room for a label."""

import io
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageColor

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.city.area import Area, cells_at
from waylore.drawing import raster
from waylore.drawing.raster import BLOCK, DEPTHS, FREE, LABEL, LINE, PENS, SYMBOL
from waylore.drawing.shapes import Shapes
from waylore.drawing.view import View

Care: TypeAlias = tuple[int, int]
"""What a label keeps off, and what the line that leads to it does."""
APART: Care = (SYMBOL | LABEL | LINE, LABEL)
OVER_LINES: Care = (SYMBOL | LABEL, LABEL)
CROWDED: Care = (SYMBOL | LABEL, FREE)

_SPILL_PX = 16
"""Half of the widest road, and a little more."""
_REACH_PX = 32
"""No stroke reaches further than this from its line."""
_ENCODINGS = {"jpeg": {"quality": 80}, "png": {"compress_level": 1}}


@cache
def packed(colour: str) -> int:
    """A colour as a pixel."""
    return int.from_bytes(ImageColor.getrgb(colour), "little")


class Pen(NamedTuple):
    """A line's colour, and that of its edges."""

    colour: str
    casing: str = "white"
    casing_px: float = 0


@cache
def _palette(*pens: Pen) -> Array:
    """The colour and opacity for each note that `raster.trace` makes."""
    palette = np.zeros((DEPTHS, PENS, 4))
    for number, pen in enumerate(pens):
        depth_px = np.linspace(0, pen.casing_px + 1, DEPTHS)
        inner = np.clip(depth_px - pen.casing_px, 0, 1)[:, None] if pen.casing_px else 1
        colour, casing = np.array([ImageColor.getrgb(name) for name in pen[:2]])
        palette[:, number, :3] = inner * colour + (1 - inner) * casing
        palette[:, number, 3] = np.minimum(depth_px, 1) * 255
    return palette.round().astype(np.uint8).view(np.uint32).ravel()


class Room(NamedTuple):
    """A place for a sprite."""

    stand: int
    anchor: int
    x: float
    y: float


class Canvas:
    """Positions are in pixels. What is drawn later lies on top."""

    def __init__(self, view: View, colour: str) -> None:
        self.view = view
        blocks = -(-view.size_px // BLOCK)
        square = (blocks * BLOCK, blocks * BLOCK)
        self._surface = raster.Surface(
            np.full(square, packed(colour), np.uint32),
            np.zeros(square, np.uint8),
            np.zeros((blocks, blocks, BLOCK**2), np.uint8),
            np.zeros((blocks, blocks), bool),
            np.empty(blocks * BLOCK, np.uint32),
        )
        self._claims = self._surface.claims
        self._claims[view.size_px :] = self._claims[:, view.size_px :] = SYMBOL  # cut off later
        self._claim = FREE
        self._covered: Bools | None = None

    def edges(self, shapes: Shapes, rows: Ints | None = None) -> tuple[Floats, Ints]:
        """The edges of these rows, or of all that may show, and the row of each."""
        west, north, pixel, size_px = self.view
        if rows is None:
            near, far = _REACH_PX * pixel, (size_px + _REACH_PX) * pixel
            rows = raster.reaching(shapes.boxes, west - near, north - far, west + far, north + near)
        return raster.project(shapes, rows, west, north, pixel)

    def stroke(self, edges: Floats, width_px: float, pen: Pen) -> None:
        """Edges are rows of x0, y0, x1, y1; one with no length is a dot. Casing is in the width."""
        if len(edges):
            self.stroke_together([(edges, width_px, pen)])

    def stroke_together(self, strokes: list[tuple[Floats, float, Pen]]) -> None:
        """Up to `PENS` strokes that run into each other, with no casing across the joins."""
        for number, (edges, width_px, pen) in enumerate(strokes):
            raster.trace(self._surface, edges, float(width_px), pen.casing_px + 1.0, number)
        raster.develop(self._surface, _palette(*(pen for *_, pen in strokes)), self._claim)

    def fill(self, edges: Floats, areas: Ints, colours: Ints) -> None:
        """Closed outlines, the area that each edge bounds, and every area's `packed` colour."""
        crossings = raster.crossings(edges, areas, self.view.size_px)
        raster.fill(self._surface, np.sort(crossings), colours)

    def cover_beyond(self, area: Area, colour: str) -> None:
        """Paint over all that lies outside an area, or that a stroke from outside could reach."""
        size_px = self.view.size_px
        steps = np.arange(-_SPILL_PX, size_px + _SPILL_PX) + 0.5
        lon, lat = self.view.degrees(steps, steps)
        (_, columns, column), (_, rows, row) = (
            np.unique(cells, return_index=True, return_inverse=True)
            for cells in (cells_at(lon, lat[:1]), cells_at(lon[:1], lat))
        )
        outside = ~area.holds(cells_at(lon[columns], lat[rows, None]))
        if outside.any():
            outside = outside[row][:, column]
            outside = outside[:size_px] | outside[-size_px:]
            self._covered = outside[:, :size_px] | outside[:, -size_px:]
            self._surface.pixels[:size_px, :size_px][self._covered] = packed(colour)

    def covered(self, x: Floats, y: Floats) -> Bools:
        """Whether `cover_beyond` painted over these places, which are in view."""
        if self._covered is None:
            return np.zeros(len(x), bool)
        return np.asarray(self._covered[y.astype(int), x.astype(int)])

    def keep_clear(self) -> None:
        """Labels will keep off the strokes that are drawn from now on."""
        self._claim = LINE

    def holds(self, x: Floats, y: Floats) -> Bools:
        return (np.minimum(x, y) >= 0) & (np.maximum(x, y) < self.view.size_px)

    def taken(self, x: Floats, y: Floats) -> Bools:
        """Whether labels must keep off these places, which are in view."""
        return np.asarray(self._claims[y.astype(int), x.astype(int)] != FREE)

    def paste(self, sprite: Array, x: float, y: float, *, is_label: bool = False) -> None:
        """Centre a sprite on a place."""
        raster.paste(self._surface, sprite, x, y, LABEL if is_label else SYMBOL)

    def room(
        self, shape: tuple[int, ...], anchors: Floats, stands: Floats, care: Care = APART
    ) -> Room | None:
        """Where a sprite of this shape would be whole and hide nothing: see `raster.find_room`."""
        high, wide = shape
        room = Room(*raster.find_room(self._claims, anchors, stands, high, wide, care))
        return room if room.stand >= 0 else None

    def encoded(self, format: str) -> bytes:
        pixels, size = self._surface.pixels, (self.view.size_px, self.view.size_px)
        image = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", pixels.strides[0], 1)
        if format == "png":
            image = image.convert("RGB")
        file = io.BytesIO()
        image.save(file, format, **_ENCODINGS[format])
        return file.getvalue()
