"""Words and symbols as small arrays of pixels, each drawn once."""

from functools import cache, lru_cache
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image, ImageDraw

from waylore._core.arrays import Array
from waylore._core.jit import kernel
from waylore.drawing import fonts
from waylore.drawing.canvas import packed

Shape: TypeAlias = Literal["disc", "square"]

_HALO_PX = 2
_FINE = 4
"""Pillow's shapes have hard edges, so they are drawn this much larger and reduced."""


@lru_cache(maxsize=4096)
def words(text: str, size_px: int, colour: str) -> Array:
    """Text with a white halo, which keeps it readable over roads."""
    return _haloed(fonts.ink(text, size_px).copy(), _shades(colour))


@kernel
def _haloed(letters: Array, shades: Array) -> Array:
    high, wide = letters.shape
    halo = np.zeros((high + 2 * _HALO_PX, wide + 2 * _HALO_PX), np.uint8)
    for down in range(2 * _HALO_PX + 1):
        for across in range(2 * _HALO_PX + 1):
            for row in range(high):
                spread, ink = halo[row + down, across:], letters[row]
                for column in range(wide):
                    spread[column] = max(spread[column], ink[column])
    sprite = np.empty(halo.shape, np.uint32)
    for row, column in np.ndindex(halo.shape):
        y, x = row - _HALO_PX, column - _HALO_PX
        shade = shades[letters[y, x] if 0 <= y < high and 0 <= x < wide else 0]
        sprite[row, column] = shade | min(2 * int(halo[row, column]), 255) << 24
    return sprite


@lru_cache(maxsize=512)
def tag(text: str, size_px: int, colour: str, ground: str) -> Array:
    """Text on a plate."""
    ink = Image.fromarray(fonts.ink(text, size_px))
    high = max(size_px, ink.height) + 7
    wide = max(ink.width + 12, high)
    image, pen = _sheet(wide, high)
    pen.rounded_rectangle(_whole(image), 5 * _FINE, ground, colour, _FINE)
    image = image.reduce(_FINE)
    image.paste(colour, ((wide - ink.width) // 2, (high - ink.height) // 2), ink)
    return _pixels(image)


@cache
def symbol(shape: Shape, side_px: int, colour: str) -> Array:
    """A shape with a white rim."""
    image, pen = _sheet(side_px, side_px)
    radius = side_px * _FINE // 2 if shape == "disc" else _FINE
    pen.rounded_rectangle(_whole(image), radius, colour, "white", side_px * _FINE // 8)
    return _pixels(image.reduce(_FINE))


@cache
def traffic_light(lamp_px: int) -> Array:
    """Three lamps in a dark case."""
    image, pen = _sheet(lamp_px + 5, 3 * lamp_px + 5)
    pen.rounded_rectangle(_whole(image), 3 * _FINE, "#1c1c1c", "white", _FINE)
    for lamp, colour in enumerate(("#ff3b30", "#ffd60a", "#30e060")):
        centre = (image.width / 2, (2.5 + lamp_px * (lamp + 0.5)) * _FINE)
        pen.circle(centre, (lamp_px / 2 - 0.2) * _FINE, colour)
    return _pixels(image.reduce(_FINE))


@cache
def _shades(colour: str) -> Array:
    """From white to a colour, in 256 steps."""
    full = np.array([packed(colour)], np.uint32).view(np.uint8)
    steps = np.linspace((255, 255, 255, 0), full, 256).round().astype(np.uint8)
    return steps.view(np.uint32).ravel()


def _sheet(wide_px: int, high_px: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGBA", (wide_px * _FINE, high_px * _FINE))
    return image, ImageDraw.Draw(image)


def _whole(image: Image.Image) -> tuple[int, int, int, int]:
    return 0, 0, image.width - 1, image.height - 1


def _pixels(image: Image.Image) -> Array:
    return np.array(image).view(np.uint32).reshape(image.height, image.width)
