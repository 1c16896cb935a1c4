"""Anti-aliased strokes, fills and sprites on an array of pixels.

A view of a whole city has tens of thousands of roads, each a few pixels long, and a drawing library
spends its time on outlining them. Here each pixel only notes how deep it lies inside a line, and
with which pen. A palette then turns that into casing and filling at once, with clean junctions.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.drawing.shapes import Shapes

PENS, DEPTHS = 8, 32
"""A pixel's note is one byte: its depth * PENS + the pen."""
BLOCK = 8
"""Notes are kept in squares of this side, which the processor works through a row at a time."""
FREE, LINE, SYMBOL, LABEL = 0, 1, 2, 4

_TOLERANCE_PX = 0.6
_MIDDLE = (BLOCK - 1) / 2
_DOWN, _ACROSS = np.indices((BLOCK, BLOCK), np.float32).reshape(2, -1)


class Surface(NamedTuple):
    """A square of pixels, whole blocks wide."""

    pixels: Array  # uint32 [size, size]: red in the lowest byte, then green and blue
    claims: Array  # uint8 [size, size]: FREE, or the bits of what a label must keep off
    notes: Array  # uint8 [blocks down, blocks across, BLOCK * BLOCK]
    noted: Array  # bool [blocks down, blocks across]
    scratch: Array  # uint32 [size]


@kernel
def reaching(boxes: Floats, west: float, south: float, east: float, north: float) -> Ints:
    """The rows of the boxes that overlap this one."""
    rows, count = np.empty(len(boxes) + 1, np.int64), 0
    for row in range(len(boxes)):
        rows[count] = row
        across = (boxes[row, 0] < east) & (boxes[row, 2] > west)
        count += across & (boxes[row, 1] < north) & (boxes[row, 3] > south)
    return rows[:count]


@kernel
def project(
    shapes: Shapes, rows: Ints, west: float, north: float, pixel: float
) -> tuple[Floats, Ints]:
    """The simplified edges of some shapes as x0, y0, x1, y1 in pixels, and the shape of each."""
    offsets, points, scale = shapes.offsets, shapes.points, 1 / pixel
    room = 0
    for row in rows:
        room += offsets[row + 1] - offsets[row]
    edges, owners, count = np.empty((room, 4)), np.empty(room, np.int64), 0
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
def _square(points: Floats, one: int, other: int) -> float:
    east, north = points[one, 0] - points[other, 0], points[one, 1] - points[other, 1]
    return float(east * east + north * north)


@lean_kernel
def _straight_until(points: Floats, start: int, last: int, tolerance: float) -> int:
    """A path that is barely longer than its chord cannot stray far from it."""
    length = math.sqrt(_square(points, start, start + 1))
    for end in range(start + 2, last + 1):
        length += math.sqrt(_square(points, end - 1, end))
        if length * length - _square(points, start, end) > 4 * tolerance * tolerance:
            return end - 1
    return last


@lean_kernel
def _mix(under: Array, over: Array) -> None:
    """Lay a run of pixels, with their opacity in the highest byte, over another."""
    for index in range(len(under)):
        old, new = under[index], over[index]
        share = (new >> 24) + (new >> 31)
        red_blue = np.uint32((old & 0xFF00FF) * (256 - share) + (new & 0xFF00FF) * share)
        green = np.uint32((old & 0xFF00) * (256 - share) + (new & 0xFF00) * share)
        under[index] = (red_blue & 0xFF00FF00 | green & 0xFF0000) >> 8


@lean_kernel
def _first_pixel(position: float, size: int) -> int:
    """The first one whose centre is at or past a position; `size` if there is none."""
    return math.ceil(min(max(position - 0.5, 0.0), size))


@lean_kernel
def _span(one: float, other: float, reach: float, size: int) -> tuple[int, int]:
    """The range of pixels between two positions, or within reach of them."""
    return _first_pixel(min(one, other) - reach, size), _first_pixel(max(one, other) + reach, size)


@lean_kernel
def trace(surface: Surface, edges: Floats, width: float, ramp: float, pen: int) -> None:
    """Note lines with round ends, whose depth is full at `ramp` pixels from where they fade out."""
    size, reach = len(surface.pixels), width / 2 + 0.5
    # Single precision and unsigned indexes let the compiler take a block's row in one step.
    zero, one, deepest = np.float32(0), np.float32(1), np.float32(DEPTHS - 1)
    per_pixel = np.float32(deepest / ramp)
    notes, rim = surface.notes, np.float32(reach * per_pixel + 0.5)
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
                surface.noted[down, across] = True
                for place in range(first, end):
                    x, y = np.float32(east) + _ACROSS[place], np.float32(south) + _DOWN[place]
                    along = min(max((x * dx + y * dy) * inverse, zero), one)
                    x, y = x - along * dx, y - along * dy
                    depth = min(max(rim - np.sqrt(x * x + y * y) * per_pixel, zero), deepest)
                    note = np.uint8(np.int32(depth) * PENS) | np.uint8(pen)
                    notes[down, across, place] = max(notes[down, across, place], note)


@lean_kernel
def develop(surface: Surface, palette: Array, claim: int) -> None:
    """Turn the notes into colours, and clear them."""
    for down in range(len(surface.noted)):
        noted, first = surface.noted[down], 0
        while first < len(noted):
            end = first
            while end < len(noted) and noted[end]:
                noted[end] = False
                end += 1
            if end > first:
                _develop_run(surface, palette, claim, down, first, end)
            first = end + 1


@lean_kernel
def _develop_run(
    surface: Surface, palette: Array, claim: int, down: int, first: int, end: int
) -> None:
    notes, colours = surface.notes[down, first:end], surface.scratch
    for y in range(BLOCK):
        for block in range(len(notes)):
            for x in range(BLOCK):
                colours[block * BLOCK + x] = palette[notes[block, y * BLOCK + x]]
        _mix(surface.pixels[down * BLOCK + y, first * BLOCK : end * BLOCK], colours)
        if claim:
            claims = surface.claims[down * BLOCK + y, first * BLOCK : end * BLOCK]
            for x in range(len(claims)):
                claims[x] |= claim * (colours[x] >> 31)
    for block in range(len(notes)):
        for place in range(BLOCK * BLOCK):
            notes[block, place] = 0


@kernel
def crossings(edges: Floats, areas: Ints, size: int) -> Ints:
    """Where outlines cross each row of pixels: the area, row and column in one sortable number."""
    room = 0
    for edge in range(len(edges)):
        room += abs(_first_pixel(edges[edge, 1], size) - _first_pixel(edges[edge, 3], size))
    found, count = np.empty(room, np.int64), 0
    for edge in range(len(edges)):
        x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
        for row in range(_first_pixel(min(y0, y1), size), _first_pixel(max(y0, y1), size)):
            column = _first_pixel(x0 + (x1 - x0) * (row + 0.5 - y0) / (y1 - y0), size)
            found[count] = areas[edge] << 32 | row << 16 | column
            count += 1
    return found


@lean_kernel
def fill(surface: Surface, ordered: Ints, colours: Ints) -> None:
    """Colour each area between its sorted `crossings`, with hard edges."""
    for pair in range(0, len(ordered) - 1, 2):
        start, end = ordered[pair], ordered[pair + 1]
        span = surface.pixels[start >> 16 & 0xFFFF, start & 0xFFFF : end & 0xFFFF]
        colour = colours[start >> 32]
        for column in range(len(span)):
            span[column] = colour


@lean_kernel
def paste(surface: Surface, sprite: Array, x: float, y: float, claim: int) -> None:
    """Centre pixels with an opacity on a place, and claim their rectangle."""
    size, (high, wide) = len(surface.pixels), sprite.shape
    left, top = round(x - wide / 2), round(y - high / 2)
    first, end = max(left, 0), max(min(left + wide, size), 0)
    for row in range(max(top, 0), min(top + high, size)):
        _mix(surface.pixels[row, first:end], sprite[row - top, first - left :])
        surface.claims[row, first:end] = claim


@lean_kernel
def find_room(
    claims: Array, anchors: Floats, stands: Floats, high: int, wide: int, barred: tuple[int, int]
) -> tuple[int, int, float, float]:
    """The first stand and anchor that give a rectangle room, and its centre; -1 if none does.

    A stand is a step from the anchor (x, y) and the side on which the rectangle then lies (x, y).
    `barred` has the claims that the rectangle must keep off, and those that the step must.
    """
    for stand in range(len(stands)):
        for anchor in range(len(anchors)):
            x = anchors[anchor, 0] + stands[stand, 0] + stands[stand, 2] * wide / 2
            y = anchors[anchor, 1] + stands[stand, 1] + stands[stand, 3] * high / 2
            free = _is_free(claims, round(x - wide / 2), round(y - high / 2), high, wide, barred[0])
            if free and not _crosses(claims, anchors[anchor], stands[stand], barred[1]):
                return stand, anchor, x, y
    return -1, -1, 0.0, 0.0


@lean_kernel
def _crosses(claims: Array, start: Floats, step: Floats, barred: int) -> bool:
    count = int(abs(step[0]) + abs(step[1])) // 2
    for index in range(1, count):
        share = index / count
        if claims[int(start[1] + share * step[1]), int(start[0] + share * step[0])] & barred:
            return True
    return False


@lean_kernel
def _is_free(claims: Array, left: int, top: int, high: int, wide: int, barred: int) -> bool:
    if min(left, top) < 0 or max(left + wide, top + high) > len(claims):
        return False
    for row in range(top, top + high):
        for claim in claims[row, left : left + wide]:
            if claim & barred:
                return False
    return True
