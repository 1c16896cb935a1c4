"""A font for each name, so that no label has a missing glyph.

Roboto comes with Waylore, so Latin, Greek and Cyrillic look the same on every machine. Other
scripts take one of the system's fonts.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np
from PIL import ImageFont, features
from PIL.ImageFont import FreeTypeFont

from waylore.arrays import Array

SYSTEM_FONTS = (
    *("NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc"),
    *("DroidSansFallbackFull.ttf", "DejaVuSans.ttf", "NotoSansThai-Regular.ttf", "FreeSans.ttf"),
    *("Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc", "Arial Unicode.ttf"),  # macOS
    *("msyh.ttc", "YuGothM.ttc", "malgun.ttf", "segoeui.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
"""File names, which Pillow looks for in the system's font folders."""
MAX_CHARACTERS = 30

_OWN = str(files("font_roboto") / "files" / "Roboto-Medium.ttf")
_UNASSIGNED = "\U0010ffff"
_SHAPED_SCRIPTS = ("\u0590", "\u109f")
"""Hebrew to Myanmar: set letter by letter from the left, they would be nonsense."""


@lru_cache(maxsize=1 << 14)
def legible(*names: str | None) -> str:
    """The first name that some font can set, on one short line; empty if there is none."""
    for name in filter(None, names):
        text = " ".join(unicodedata.normalize("NFC", name).split())
        text = "".join(filter(str.isprintable, text))
        if len(text) > MAX_CHARACTERS:
            text = text[: MAX_CHARACTERS - 1].rstrip() + "…"
        if text and _file_for(text):
            return text
    return ""


def ink(text: str, size_px: int) -> Array:
    """How much of each pixel some `legible` text covers, out of 255."""
    file = _file_for(text)
    if file != _OWN:
        return _set(_font(file or _OWN, size_px), text)[0]
    # Setting a whole name takes a tenth as long as the picture; copying its letters does not.
    line, start = np.zeros((4 * size_px, 2 * size_px * (len(text) + 2)), np.uint8), size_px
    for letter in text:
        glyph, left, top, advance = _glyph(letter, size_px)
        spot = line[size_px + top :, start + left :][: glyph.shape[0], : glyph.shape[1]]
        np.maximum(spot, glyph[: spot.shape[0], : spot.shape[1]], out=spot)
        start += advance
    rows, columns = (line.any(axis=axis).nonzero()[0] for axis in (1, 0))
    return line[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else line[:1, :1]


@cache
def _glyph(letter: str, size_px: int) -> tuple[Array, int, int, int]:
    font = _font(_OWN, size_px)
    return *_set(font, letter), round(font.getlength(letter))


def _set(font: FreeTypeFont, text: str) -> tuple[Array, int, int]:
    mask, (left, top) = font.getmask2(text, "L")
    return np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1]), left, top


@lru_cache(maxsize=64)
def _file_for(text: str) -> str | None:
    first, last = _SHAPED_SCRIPTS
    if any(first <= letter <= last for letter in text) and not features.check("raqm"):
        return None
    return next((file for file in _files() if all(_has(file, letter) for letter in text)), None)


def _files() -> Iterator[str]:
    yield _OWN
    yield from filter(None, map(_installed, SYSTEM_FONTS))


@cache
def _installed(name: str) -> str | None:
    try:
        return str(ImageFont.truetype(name).path)
    except OSError:
        return None


@cache
def _font(file: str, size_px: int) -> FreeTypeFont:
    layout = ImageFont.Layout.BASIC if file == _OWN else None
    return ImageFont.truetype(file, size_px, layout_engine=layout)


@cache
def _has(file: str, letter: str) -> bool:
    # A font draws the same thing for every character that it lacks.
    font = _font(file, 24)
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask(_UNASSIGNED))
