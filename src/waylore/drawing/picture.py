"""A map, its layers and a trip to the bytes of one picture."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from waylore._core.arrays import Ints
from waylore.city.area import Area
from waylore.city.model import City
from waylore.drawing import labels, places, sprites
from waylore.drawing.base_map import GROUND, draw_base_map
from waylore.drawing.canvas import Canvas, Pen
from waylore.drawing.overlay import Line, Mark
from waylore.drawing.street_names import name_streets, rank_streets
from waylore.drawing.tracks import draw_tracks
from waylore.drawing.view import View

_LEFT_OUT = "#d4d4d4"
LEGEND = {
    "trip": "a thick blue line with arrowheads in the direction of travel",
    "rest": "a pale blue line",
    "suspect": "a thick red line",
    "fixes": "small black dots",
    "start": "a green disc labelled START",
    "end": "a black square labelled END",
    "now": "an orange disc labelled NOW",
    "point": "yellow tags",
    "pois": "purple dots",
    "signals": "small traffic lights",
    "pieces": "green roads",
}
"""How each role, kind of mark and layer looks, in words for a prompt or a caption."""


def draw(
    city: City | None,
    view: View,
    lines: Sequence[Line] = (),
    marks: Sequence[Mark] = (),
    *,
    pois: Ints | None = None,
    signals: Ints | None = None,
    pieces: Ints | None = None,
    area: Area | None = None,
    format: Literal["jpeg", "png"] = "jpeg",
) -> bytes:
    """One picture, which depends on nothing but the arguments and the installed fonts.

    `pois`, `signals` and `pieces` are rows of the city's tables to show, as `nearby` gives them.
    Outside `area` the map is left out, so that any crop which holds it gives the same picture.
    With no city, the background is plain. Several threads may draw at once.
    """
    canvas = Canvas(view, GROUND)
    if city is not None:
        draw_base_map(canvas, city, pieces)
    if area is not None:
        canvas.cover_beyond(area, _LEFT_OUT)
    canvas.keep_clear()
    draw_tracks(canvas, lines)
    if city is None:
        _draw_margins(canvas, "")
        labels.draw_marks(canvas, marks)
        return canvas.encoded(format)

    streets = rank_streets(canvas, city)
    dots = None if pois is None else places.draw_pois(canvas, city, pois)
    if signals is not None:
        places.draw_signals(canvas, city, signals)
    _draw_margins(canvas, city.credit)
    labels.draw_marks(canvas, marks)
    if dots is not None:
        places.name_pois(canvas, city, dots)
    name_streets(canvas, city, streets, labels.names_wanted(canvas) // (1 if dots is None else 2))
    return canvas.encoded(format)


def scale_bar_m(view: View) -> float:
    """The longest round distance that takes up to 30% of the picture."""
    longest_m = 0.3 * view.width_m
    power = 10.0 ** math.floor(math.log10(longest_m))
    return max((step * power for step in (2, 5) if step * power <= longest_m), default=power)


def _draw_margins(canvas: Canvas, credit: str) -> None:
    """The credit and the scale bar."""
    size_px = canvas.view.size_px
    if credit:
        words = sprites.words(credit, min(12, size_px // 16), "#444444")
        canvas.paste(words, size_px - words.shape[1] / 2 - 2, size_px - words.shape[0] / 2 - 2)
    length_m = scale_bar_m(canvas.view)
    left, right = 12, 12 + length_m / canvas.view.pixel_m
    # In a small picture the trip or the credit may need the lower corner.
    corner = np.array([[right / 2, size_px - 24.0]])
    y = size_px - 12.5 if canvas.room((44, int(right) - 2), corner, labels.CENTRED) else 26.5
    bar = np.array([[left, y - 6, left, y], [left, y, right, y], [right, y, right, y - 6]])
    canvas.stroke(bar, 6, Pen("black", "white", 2))
    text = f"{length_m:g} m" if length_m < 1000 else f"{length_m / 1000:g} km"
    canvas.paste(sprites.words(text, 14, "black"), (left + right) / 2, y - 12)
