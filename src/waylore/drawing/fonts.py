"""Font fallback and text rendering, so that no label has a missing glyph.

Roboto comes with Waylore, so Latin, Greek and Cyrillic look the same on every machine. Other
scripts use one of the system's fonts.
"""

import unicodedata
from functools import cache, lru_cache
from importlib.resources import files
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from PIL import ImageFont, features
from PIL.ImageFont import FreeTypeFont

from waylore._core.arrays import Array

SYSTEM_FONTS = (
    *("NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc"),
    *("DroidSansFallbackFull.ttf", "DejaVuSans.ttf", "NotoSansThai-Regular.ttf", "FreeSans.ttf"),
    *("Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc", "Arial Unicode.ttf"),  # macOS
    *("msyh.ttc", "YuGothM.ttc", "malgun.ttf", "segoeui.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
"""File names, which Pillow looks for in the system's font folders."""
MAX_CHARACTERS = 30

_BUNDLED = str(files("font_roboto") / "files" / "Roboto-Medium.ttf")
_UNASSIGNED = "\U0010ffff"
_SHAPED_SCRIPTS = ("\u0590", "\u109f")
"""Hebrew to Myanmar, which are unreadable without text shaping (libraqm)."""


class _Glyph(NamedTuple):
    mask: Array
    left: int
    top: int
    advance: int


@lru_cache(maxsize=1 << 14)
def first_renderable(*names: str | None) -> str:
    """The first name that some font can render, as one short line; empty if there is none."""
    for name in filter(None, names):
        words = unicodedata.normalize("NFC", name).split()
        text = " ".join(filter(None, ("".join(filter(str.isprintable, word)) for word in words)))
        if len(text) > MAX_CHARACTERS:
            text = text[: MAX_CHARACTERS - 1].rstrip() + "…"
        if text and _font_file_for(text):
            return text
    return ""


def text_mask(text: str, size_px: int) -> Array:
    """The 8-bit alpha mask of a text that `first_renderable` gave."""
    file = _font_file_for(text)
    if file != _BUNDLED:
        return _render(_font(file or _BUNDLED, size_px), text)[0]
    # Rendering one name with FreeType takes a tenth of a picture's time, so glyphs are cached.
    glyphs = [_glyph(letter, size_px) for letter in text]
    lefts = [*accumulate((glyph.advance for glyph in glyphs), initial=0)]
    visible = [
        (glyph, x + glyph.left) for glyph, x in zip(glyphs, lefts, strict=False) if glyph.mask.size
    ]
    top, left = min(glyph.top for glyph in glyphs), min((x for _, x in visible), default=0)
    bottom = max(glyph.top + len(glyph.mask) for glyph in glyphs)
    right = max((x + glyph.mask.shape[1] for glyph, x in visible), default=0)
    line = np.zeros((bottom - top, right - left), np.uint8)
    for glyph, x in visible:
        (height, width), y = glyph.mask.shape, glyph.top - top
        line[y : y + height, x - left : x - left + width] |= glyph.mask
    return line


@cache
def _glyph(letter: str, size_px: int) -> _Glyph:
    font = _font(_BUNDLED, size_px)
    return _Glyph(*_render(font, letter), round(font.getlength(letter)))


def _render(font: FreeTypeFont, text: str) -> tuple[Array, int, int]:
    mask, (left, top) = font.getmask2(text, "L")
    return np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1]), left, top


@lru_cache(maxsize=64)
def _font_file_for(text: str) -> str | None:
    first, last = _SHAPED_SCRIPTS
    if any(first <= letter <= last for letter in text) and not features.check("raqm"):
        return None
    fonts = chain([_BUNDLED], filter(None, map(_installed, SYSTEM_FONTS)))
    return next((file for file in fonts if all(_has_glyph(file, letter) for letter in text)), None)


@cache
def _installed(name: str) -> str | None:
    try:
        return str(ImageFont.truetype(name).path)
    except OSError:
        return None


@cache
def _font(file: str, size_px: int) -> FreeTypeFont:
    layout = ImageFont.Layout.BASIC if file == _BUNDLED else None
    return ImageFont.truetype(file, size_px, layout_engine=layout)


@cache
def _has_glyph(file: str, letter: str) -> bool:
    # A font draws the same placeholder for every character that it lacks.
    font = _font(file, 24)
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask(_UNASSIGNED))
