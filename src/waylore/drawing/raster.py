"""A rasteriser for anti-aliased lines, polygons and sprites.

A view of a whole city has tens of thousands of roads, each a few pixels long, and a general library
spends its time building their outlines. Here each pixel records only its distance inside a line and
the line's pen. A palette turns that into casing and fill in one pass, with clean junctions.
benchmarks/drawing_speed.py compares it with Pillow and Agg.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.drawing.geometry import MapShapes

PENS, DEPTHS = 8, 32
"""A pixel's coverage code is one byte: its depth inside a line * PENS + the line's pen."""
BLOCK = 8
"""Coverage is stored in square tiles of this side, so that a tile's row is one SIMD operation."""
FREE, LINE, SYMBOL, LABEL = 0, 1, 2, 4

_TOLERANCE_PX = 0.6
_MIDDLE = (BLOCK - 1) / 2
_DOWN, _ACROSS = np.indices((BLOCK, BLOCK), np.float32).reshape(2, -1)


class RasterBuffers(NamedTuple):
    """The arrays behind a square picture, whose side is a multiple of `BLOCK`."""

    pixels: Array  # uint32 [size, size]: red in the lowest byte, then green and blue
    occupancy: Array  # uint8 [size, size]: FREE, or the bits LINE, SYMBOL and LABEL
    coverage: Array  # uint8 [blocks down, blocks across, BLOCK * BLOCK]
    dirty: Array  # bool [blocks down, blocks across]
    scratch: Array  # uint32 [size]


@kernel
def project_edges(
    shapes: MapShapes, rows: Ints, west: float, north: float, pixel: float
) -> tuple[Floats, Ints]:
    """The simplified edges of some shapes as x0, y0, x1, y1 in pixels, and the shape of each."""
    offsets, points, scale = shapes.offsets, shapes.points, 1 / pixel
    capacity = 0
    for row in rows:
        capacity += offsets[row + 1] - offsets[row]
    edges, owners, count = np.empty((capacity, 4)), np.empty(capacity, np.int64), 0
    for row in rows:
        start, last = offsets[row], offsets[row + 1] - 1
        while start < last:
            end = _straight_until(points, start, last, _TOLERANCE_PX * pixel)
            for column, vertex in ((0, start), (2, end)):
                edges[count, column] = (points[vertex, 0] - west) * scale
                edges[count, column + 1] = (north - points[vertex, 1]) * scale
            owners[count] = row
            start, count = end, count + 1
    return edges[:count], owners[:count]


@lean_kernel
def _squared_distance(points: Floats, one: int, other: int) -> float:
    east, north = points[one, 0] - points[other, 0], points[one, 1] - points[other, 1]
    return float(east * east + north * north)


@lean_kernel
def _straight_until(points: Floats, start: int, last: int, tolerance: float) -> int:
    """The last vertex that one edge can replace: a path barely longer than its chord is near it."""
    length = math.sqrt(_squared_distance(points, start, start + 1))
    for end in range(start + 2, last + 1):
        length += math.sqrt(_squared_distance(points, end - 1, end))
        if length * length - _squared_distance(points, start, end) > 4 * tolerance * tolerance:
            return end - 1
    return last


@lean_kernel
def _alpha_blend(under: Array, over: Array) -> None:
    """Blend a run of pixels, with alpha in the highest byte, over another run."""
    for index in range(len(under)):
        old, new = under[index], over[index]
        share = (new >> 24) + (new >> 31)
        red_blue = np.uint32((old & 0xFF00FF) * (256 - share) + (new & 0xFF00FF) * share)
        green = np.uint32((old & 0xFF00) * (256 - share) + (new & 0xFF00) * share)
        under[index] = (red_blue & 0xFF00FF00 | green & 0xFF0000) >> 8


@lean_kernel
def _first_pixel(position: float, size: int) -> int:
    """The first pixel whose centre is at or past a position; `size` if there is none."""
    return math.ceil(min(max(position - 0.5, 0.0), size))


@lean_kernel
def _span(one: float, other: float, reach: float, size: int) -> tuple[int, int]:
    """The range of pixels between two positions, or within reach of them."""
    return _first_pixel(min(one, other) - reach, size), _first_pixel(max(one, other) + reach, size)


@lean_kernel
def rasterise_lines(
    buffers: RasterBuffers, edges: Floats, width: float, ramp: float, pen: int
) -> None:
    """Record the coverage of round-capped lines. Depth is full `ramp` pixels inside their rim."""
    size, reach = len(buffers.pixels), width / 2 + 0.5
    # Single precision and unsigned indexes let the compiler vectorise a block's row.
    zero, one, deepest = np.float32(0), np.float32(1), np.float32(DEPTHS - 1)
    per_pixel = np.float32(deepest / ramp)
    coverage, rim = buffers.coverage, np.float32(reach * per_pixel + 0.5)
    for edge in range(len(edges)):
        x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
        (top, bottom), (left, right) = _span(y0, y1, reach, size), _span(x0, x1, reach, size)
        if top == bottom or left == right:
            continue
        dx, dy = np.float32(x1 - x0), np.float32(y1 - y0)
        square = dx * dx + dy * dy + np.float32(1e-9)
        inverse, band = one / square, reach * math.sqrt(square) + _MIDDLE * (abs(dx) + abs(dy))
        for down in range(top // BLOCK, (bottom - 1) // BLOCK + 1):
            first = np.uint64(max(top - down * BLOCK, 0) * BLOCK)
            end = np.uint64(min(bottom - down * BLOCK, BLOCK) * BLOCK)
            for across in range(left // BLOCK, (right - 1) // BLOCK + 1):
                east, south = across * BLOCK + 0.5 - x0, down * BLOCK + 0.5 - y0
                if abs((east + _MIDDLE) * dy - (south + _MIDDLE) * dx) > band:
                    continue
                buffers.dirty[down, across] = True
                for place in range(first, end):
                    x, y = np.float32(east) + _ACROSS[place], np.float32(south) + _DOWN[place]
                    along = min(max((x * dx + y * dy) * inverse, zero), one)
                    x, y = x - along * dx, y - along * dy
                    depth = min(max(rim - np.sqrt(x * x + y * y) * per_pixel, zero), deepest)
                    code = np.uint8(np.int32(depth) * PENS) | np.uint8(pen)
                    coverage[down, across, place] = max(coverage[down, across, place], code)


@lean_kernel
def composite(buffers: RasterBuffers, palette: Array, occupant: int) -> None:
    """Blend the recorded coverage into the pixels through a palette, and clear it."""
    for down in range(len(buffers.dirty)):
        dirty, first = buffers.dirty[down], 0
        while first < len(dirty):
            end = first
            while end < len(dirty) and dirty[end]:
                dirty[end] = False
                end += 1
            if end > first:
                _composite_run(buffers, palette, occupant, down, first, end)
            first = end + 1


@lean_kernel
def _composite_run(
    buffers: RasterBuffers, palette: Array, occupant: int, down: int, first: int, end: int
) -> None:
    coverage, colours = buffers.coverage[down, first:end], buffers.scratch
    for y in range(BLOCK):
        for block in range(len(coverage)):
            for x in range(BLOCK):
                colours[block * BLOCK + x] = palette[coverage[block, y * BLOCK + x]]
        _alpha_blend(buffers.pixels[down * BLOCK + y, first * BLOCK : end * BLOCK], colours)
        if occupant:
            occupancy = buffers.occupancy[down * BLOCK + y, first * BLOCK : end * BLOCK]
            for x in range(len(occupancy)):
                occupancy[x] |= occupant * (colours[x] >> 31)
    for block in range(len(coverage)):
        for place in range(BLOCK * BLOCK):
            coverage[block, place] = 0


@kernel
def scanline_crossings(edges: Floats, areas: Ints, size: int) -> Ints:
    """Where outlines cross each row of pixels, as area, row and column in one sortable integer."""
    capacity = 0
    for edge in range(len(edges)):
        capacity += abs(_first_pixel(edges[edge, 1], size) - _first_pixel(edges[edge, 3], size))
    found, count = np.empty(capacity, np.int64), 0
    for edge in range(len(edges)):
        x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
        for row in range(_first_pixel(min(y0, y1), size), _first_pixel(max(y0, y1), size)):
            column = _first_pixel(x0 + (x1 - x0) * (row + 0.5 - y0) / (y1 - y0), size)
            found[count] = areas[edge] << 32 | row << 16 | column
            count += 1
    return found


@lean_kernel
def fill_scanlines(buffers: RasterBuffers, ordered: Ints, colours: Ints) -> None:
    """Fill each area between its sorted crossings by the even-odd rule, without anti-aliasing."""
    for pair in range(0, len(ordered) - 1, 2):
        start, end = ordered[pair], ordered[pair + 1]
        span = buffers.pixels[start >> 16 & 0xFFFF, start & 0xFFFF : end & 0xFFFF]
        colour = colours[start >> 32]
        for column in range(len(span)):
            span[column] = colour


@lean_kernel
def blit(buffers: RasterBuffers, sprite: Array, x: float, y: float, occupant: int) -> None:
    """Blend a sprite centred on a point, and mark its rectangle as occupied."""
    size, (height, width) = len(buffers.pixels), sprite.shape
    left, top = round(x - width / 2), round(y - height / 2)
    first, end = max(left, 0), max(min(left + width, size), 0)
    for row in range(max(top, 0), min(top + height, size)):
        _alpha_blend(buffers.pixels[row, first:end], sprite[row - top, first - left :])
        buffers.occupancy[row, first:end] = occupant


@lean_kernel
def find_placement(
    occupancy: Array,
    anchors: Floats,
    offsets: Floats,
    height: int,
    width: int,
    obstacles: tuple[int, int],
) -> tuple[int, int, float, float]:
    """The first offset and anchor at which a label fits, and its centre; -1 if there is none.

    An offset is a leader line from the anchor (x, y) and the side on which the label lies (x, y).
    `obstacles` holds the occupancy bits that the label must avoid, and those that its leader must.
    """
    for offset in range(len(offsets)):
        for anchor in range(len(anchors)):
            x = anchors[anchor, 0] + offsets[offset, 0] + offsets[offset, 2] * width / 2
            y = anchors[anchor, 1] + offsets[offset, 1] + offsets[offset, 3] * height / 2
            free = _is_free(
                occupancy, round(x - width / 2), round(y - height / 2), height, width, obstacles[0]
            )
            if free and not _crosses(occupancy, anchors[anchor], offsets[offset], obstacles[1]):
                return offset, anchor, x, y
    return -1, -1, 0.0, 0.0


@lean_kernel
def _crosses(occupancy: Array, start: Floats, step: Floats, obstacles: int) -> bool:
    count = int(abs(step[0]) + abs(step[1])) // 2
    for index in range(1, count):
        share = index / count
        if occupancy[int(start[1] + share * step[1]), int(start[0] + share * step[0])] & obstacles:
            return True
    return False


@lean_kernel
def _is_free(
    occupancy: Array, left: int, top: int, height: int, width: int, obstacles: int
) -> bool:
    if min(left, top) < 0 or max(left + width, top + height) > len(occupancy):
        return False
    for row in range(top, top + height):
        for occupant in occupancy[row, left : left + width]:
            if occupant & obstacles:
                return False
    return True
