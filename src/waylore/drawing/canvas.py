"""A drawing surface over the rasteriser, which tracks the pixels that labels must avoid."""

import io
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.city.area import Area, cells_at
from waylore.drawing import raster
from waylore.drawing.geometry import MapShapes, View, query_boxes
from waylore.drawing.raster import BLOCK, DEPTHS, FREE, LABEL, PENS, SYMBOL

_SPILL_PX = 16
"""A little over half the width of the widest road."""
_REACH_PX = 32
"""No stroke extends further than this from its centre line."""
_ENCODINGS = {"jpeg": {"quality": 80}, "png": {"compress_level": 1}}


@cache
def pack_colour(colour: str) -> int:
    """A colour as a 32-bit pixel."""
    return int.from_bytes(ImageColor.getrgb(colour), "little")


class Pen(NamedTuple):
    """A line's colour, and the colour and width of its casing (outline)."""

    colour: str
    casing: str = "white"
    casing_px: float = 0


@cache
def _palette(*pens: Pen) -> Array:
    """The RGBA colour of each coverage code that `raster.rasterise_lines` writes."""
    palette = np.zeros((DEPTHS, PENS, 4))
    for number, pen in enumerate(pens):
        depth_px = np.linspace(0, pen.casing_px + 1, DEPTHS)
        inner = np.clip(depth_px - pen.casing_px, 0, 1)[:, None] if pen.casing_px else 1
        colour, casing = np.array([ImageColor.getrgb(name) for name in pen[:2]])
        palette[:, number, :3] = inner * colour + (1 - inner) * casing
        palette[:, number, 3] = np.minimum(depth_px, 1) * 255
    return palette.round().astype(np.uint8).view(np.uint32).ravel()


class Canvas:
    """Positions are in pixels. What is drawn later lies on top."""

    def __init__(self, view: View, colour: str) -> None:
        self.view = view
        blocks = -(-view.size_px // BLOCK)
        square = (blocks * BLOCK, blocks * BLOCK)
        self._buffers = raster.RasterBuffers(
            np.full(square, pack_colour(colour), np.uint32),
            np.zeros(square, np.uint8),
            np.zeros((blocks, blocks, BLOCK**2), np.uint8),
            np.zeros((blocks, blocks), bool),
            np.empty(blocks * BLOCK, np.uint32),
        )
        self._occupancy = self._buffers.occupancy
        self._occupancy[view.size_px :] = self._occupancy[:, view.size_px :] = SYMBOL  # padding
        self.occupant = FREE
        """What strokes mark their pixels as. Labels avoid `LINE`."""
        self._masked: Bools | None = None

    def edges(self, shapes: MapShapes, rows: Ints | None = None) -> tuple[Floats, Ints]:
        """The pixel edges of these rows (by default, of all in view), and the row of each."""
        west, north, pixel, size_px = self.view
        if rows is None:
            near, far = _REACH_PX * pixel, (size_px + _REACH_PX) * pixel
            rows = query_boxes(shapes.boxes, west - near, north - far, west + far, north + near)
        return raster.project_edges(shapes, rows, west, north, pixel)

    def stroke(self, edges: Floats, width_px: float, pen: Pen) -> None:
        """Draw edges (x0, y0, x1, y1); one of no length is a dot. The width includes the casing."""
        if len(edges):
            self.stroke_together([(edges, width_px, pen)])

    def stroke_together(self, strokes: list[tuple[Floats, float, Pen]]) -> None:
        """Draw up to `PENS` strokes in one pass, so that no casing crosses their junctions."""
        for number, (edges, width_px, pen) in enumerate(strokes):
            raster.rasterise_lines(
                self._buffers, edges, float(width_px), pen.casing_px + 1.0, number
            )
        raster.composite(self._buffers, _palette(*(pen for *_, pen in strokes)), self.occupant)

    def dots(self, points: Floats, width_px: float, colour: str) -> None:
        """Draw dots with a white rim."""
        self.stroke(np.hstack([points, points]), width_px + 2.5, Pen(colour, "white", 1.25))

    def fill(self, edges: Floats, areas: Ints, colours: Ints) -> None:
        """Fill closed outlines, given the area that each edge bounds and the packed colours."""
        crossings = raster.scanline_crossings(edges, areas, self.view.size_px)
        raster.fill_scanlines(self._buffers, np.sort(crossings), colours)

    def mask_outside(self, area: Area, colour: str) -> None:
        """Paint over every pixel that is outside an area, or that a road outside it could touch."""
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
            self._masked = outside[:, :size_px] | outside[:, -size_px:]
            self._buffers.pixels[:size_px, :size_px][self._masked] = pack_colour(colour)

    def is_masked(self, x: Floats, y: Floats) -> Bools:
        """Whether `mask_outside` painted over these points, which must be in view."""
        if self._masked is None:
            return np.zeros(len(x), bool)
        return np.asarray(self._masked[y.astype(int), x.astype(int)])

    def in_view(self, x: Floats, y: Floats) -> Bools:
        return (np.minimum(x, y) >= 0) & (np.maximum(x, y) < self.view.size_px)

    def is_occupied(self, x: Floats, y: Floats) -> Bools:
        """Whether labels must avoid these points, which must be in view."""
        return np.asarray(self._occupancy[y.astype(int), x.astype(int)] != FREE)

    def blit(self, sprite: Array, x: float, y: float, *, is_label: bool = False) -> None:
        """Draw a sprite centred on a point."""
        raster.blit(self._buffers, sprite, x, y, LABEL if is_label else SYMBOL)

    def find_placement(
        self, shape: tuple[int, ...], anchors: Floats, offsets: Floats, avoid: tuple[int, int]
    ) -> tuple[int, int, float, float] | None:
        """Where a sprite of this shape fits without a collision: see `raster.find_placement`."""
        height, width = shape
        found = raster.find_placement(self._occupancy, anchors, offsets, height, width, avoid)
        return found if found[0] >= 0 else None

    def encode(self, format: str) -> bytes:
        pixels, size = self._buffers.pixels, (self.view.size_px, self.view.size_px)
        image = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", pixels.strides[0], 1)
        if format == "png":
            image = image.convert("RGB")
        file = io.BytesIO()
        image.save(file, format, **_ENCODINGS[format])
        return file.getvalue()
