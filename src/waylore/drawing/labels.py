"""Labels and marks, each where it hides nothing. All text is level: models misread slants."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore.drawing import sprites
from waylore.drawing.canvas import APART, CROWDED, OVER_LINES, Canvas, Care, Pen
from waylore.drawing.fonts import legible
from waylore.drawing.overlay import Mark, MarkKind

TRIES_PER_NAME = 3

_MARKS: dict[MarkKind, tuple[sprites.Shape, int, str]] = {
    "point": ("disc", 12, "black"),
    "start": ("disc", 28, "#0b8a35"),
    "end": ("square", 18, "#111111"),
    "now": ("disc", 22, "#e86a00"),
}
"""Later kinds lie on top. The start is the largest, so it shows around the end of a round trip."""
_SIDES = np.array([[1, 0], [-1, 0], [0, -1], [0, 1], [1, -1], [-1, -1], [1, 1], [-1, 1]], float)
CENTRED = np.zeros((1, 4))


@cache
def stands(*gaps_px: float) -> Floats:
    """Right of a point, left, above, below and at the corners, at each of these distances."""
    bearings = _SIDES / np.hypot(*_SIDES.T)[:, None]
    return np.vstack([np.hstack([bearings * gap_px, _SIDES]) for gap_px in gaps_px])


def place_label(
    canvas: Canvas,
    sprite: Array,
    anchors: Floats,
    stands: Floats,
    leader: Pen,
    care: Care = APART,
) -> bool:
    """Put a sprite in the first free place by any anchor, with a line to it, if there is one."""
    room = canvas.room(sprite.shape, anchors, stands, care)
    if room is None:
        return False
    (x, y), (east, south, *_) = anchors[room.anchor].tolist(), stands[room.stand].tolist()
    if east or south:
        canvas.stroke(np.array([[x, y, x + east, y + south]]), 1.4, leader)
    canvas.paste(sprite, room.x, room.y, is_label=True)
    return True


def names_wanted(canvas: Canvas) -> int:
    """Of one kind. A wide view is there to show the shape of a trip, so it has fewer."""
    return canvas.view.size_px**2 // (45_000 if canvas.view.pixel_m < 12 else 80_000)


def draw_marks(canvas: Canvas, marks: Sequence[Mark]) -> None:
    """Every mark in view gets its tag, on a longer line where there is no room beside it."""
    x, y = canvas.view.pixels(*np.reshape([mark[:2] for mark in marks], (-1, 2)).T)
    shown = [(marks[row], x[row], y[row]) for row in np.flatnonzero(canvas.holds(x, y)).tolist()]
    symbols = {kind: sprites.symbol(*style) for kind, style in _MARKS.items()}
    # Tags keep off the symbols, and then the symbols cover the ends of the tags' lines.
    _paste_symbols(canvas, symbols, shown)
    for mark, *point in shown:
        if mark.kind != "point":
            tag = sprites.tag(mark.kind.upper(), 15, "white", _MARKS[mark.kind][2])
        elif text := legible(mark.label):
            tag = sprites.tag(text, 16, "black", "#ffe14d")
        else:
            continue
        gaps_px = [len(symbols[mark.kind]) / 2 + gap for gap in (2, 10, 20, 34, 52, 76, 105, 140)]
        anchor, pen = np.array([point]), Pen("black")
        if not (
            place_label(canvas, tag, anchor, stands(*gaps_px[:4]), pen)
            or place_label(canvas, tag, anchor, stands(*gaps_px), pen, OVER_LINES)
            or place_label(canvas, tag, anchor, stands(*gaps_px), pen, CROWDED)
        ):
            canvas.paste(tag, point[0], point[1] - gaps_px[1])
    _paste_symbols(canvas, symbols, shown)


def _paste_symbols(
    canvas: Canvas, symbols: dict[MarkKind, Array], shown: list[tuple[Mark, float, float]]
) -> None:
    for kind, symbol in symbols.items():
        for mark, x, y in shown:
            if mark.kind == kind:
                canvas.paste(symbol, x, y)
