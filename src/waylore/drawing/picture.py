"""A map, its layers and a trip to the bytes of one picture."""

import io
from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from waylore.arrays import Ints
from waylore.city.model import City
from waylore.drawing.overlay import Line, Mark
from waylore.drawing.view import View
from waylore.tables import ATTRIBUTION

LEGEND = {
    "trip": "a thick blue line with white arrows in the direction of travel",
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

_COLOURS = {"rest": "#9db8ee", "trip": "#1650d8", "suspect": "#e01020", "fixes": "black"}
_COLOURS |= {"start": "green", "end": "black", "now": "orange", "point": "yellow"}


def draw(
    city: City | None,
    view: View,
    lines: Sequence[Line] = (),
    marks: Sequence[Mark] = (),
    *,
    pois: Ints | None = None,
    signals: Ints | None = None,
    pieces: Ints | None = None,
    format: Literal["jpeg", "png"] = "jpeg",
) -> bytes:
    """One picture, which depends on nothing but the arguments and the installed fonts.

    `pois`, `signals` and `pieces` are rows of the city's tables to show, as `nearby` gives them.
    With no city, the background is plain. Several threads may draw at once.
    """
    image = Image.new("RGB", (view.size_px, view.size_px), "#f2efe9")
    pen = ImageDraw.Draw(image)
    if city is not None:
        x, y = view.pixels(city.network.lon, city.network.lat)
        for piece in pieces if pieces is not None else ():
            span = slice(*city.network.vertex_offsets[piece : piece + 2])
            pen.line(np.column_stack([x[span], y[span]]).ravel().tolist(), "green", 3)
        for table, rows in ((city.pois, pois), (city.signals, signals)):
            if rows is not None:
                places = view.pixels(table["lon"].to_numpy()[rows], table["lat"].to_numpy()[rows])
                for place in np.column_stack(places).tolist():
                    pen.circle(place, 3, "purple")
    for line in lines:
        points = np.column_stack(view.pixels(line.lon, line.lat))
        pen.line(points[np.isfinite(points[:, 0])].ravel().tolist(), _COLOURS[line.role], 5)
    for mark in marks:
        place = np.ravel(view.pixels(np.array(mark.lon), np.array(mark.lat))).tolist()
        pen.circle(place, 8, _COLOURS[mark.kind])
        pen.text(place, mark.label, "black")
    pen.text((4, view.size_px - 14), ATTRIBUTION, "black")
    encoded = io.BytesIO()
    image.save(encoded, format)
    return encoded.getvalue()
