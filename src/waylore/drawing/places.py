"""The layers of points: POIs with their names, and traffic signals."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore.city.model import City
from waylore.drawing import sprites
from waylore.drawing.canvas import OVER_LINES, Canvas, Pen
from waylore.drawing.fonts import legible
from waylore.drawing.labels import CENTRED, TRIES_PER_NAME, names_wanted, place_label, stands
from waylore.drawing.shapes import Shapes, point_shapes
from waylore.drawing.tracks import draw_dots

_COLOUR = "#8a1fa8"
LANDMARKS = (
    *("airport", "station", "bus_station", "ferry_terminal", "hospital", "university", "stadium"),
    *("mall", "museum", "townhall", "attraction", "theatre", "college", "hotel", "park"),
    *("marketplace", "school", "supermarket", "place_of_worship", "cinema", "library", "fuel"),
)
"""What says most about a trip comes first, and is named first."""
_CLOSE_PIXEL_M = 6
_SIGNAL_GAP_PX = 30


class Dots(NamedTuple):
    """The POIs in a picture, in the order in which to name them."""

    rows: Ints
    points: Floats


def draw_signals(canvas: Canvas, city: City, rows: Ints) -> None:
    """A junction's several signals show as one."""
    light = sprites.traffic_light(5 if canvas.view.pixel_m < _CLOSE_PIXEL_M else 4)
    points = _in_view(canvas, city.derived(point_shapes, "signals"), rows).points
    while room := canvas.room((_SIGNAL_GAP_PX,) * 2, points, CENTRED, OVER_LINES):
        canvas.paste(light, room.x, room.y)
        points = points[room.anchor + 1 :]


def draw_pois(canvas: Canvas, city: City, rows: Ints) -> Dots:
    """Thinned where they would bury the trip."""
    rows = rows[np.argsort(city.derived(poi_ranks)[rows], kind="stable")]
    rows, points = _in_view(canvas, city.derived(point_shapes, "pois"), rows)
    width_px, gap_px = (6.5, 14) if canvas.view.pixel_m < _CLOSE_PIXEL_M else (5, 24)
    cells = (points // gap_px).astype(np.int64) @ [1, 1 << 16]
    kept = np.sort(np.unique(cells, return_index=True)[1])
    draw_dots(canvas, points[kept], width_px, _COLOUR)
    return Dots(rows[kept], points[kept])


def name_pois(canvas: Canvas, city: City, dots: Dots) -> None:
    """As many as there is room for, each name once."""
    wanted, named = names_wanted(canvas), set[str]()
    names, english = city.pois["name"], city.pois["name_en"]
    for row, point in zip(dots.rows[: wanted * TRIES_PER_NAME].tolist(), dots.points, strict=False):
        if (
            len(named) < wanted
            and (text := legible(names[row], english[row]))
            and text not in named
        ):
            sprite = sprites.words(text, 14, _COLOUR)
            if place_label(canvas, sprite, point[None], stands(7, 18), Pen(_COLOUR)):
                named.add(text)


def poi_ranks(city: City) -> Ints:
    """Each POI's place among the `LANDMARKS`, or more. Call it through `city.derived`."""
    ranks = {category: rank for rank, category in enumerate(LANDMARKS)}
    rank = pl.col("category").replace_strict(ranks, default=len(ranks), return_dtype=pl.Int64)
    return city.pois.select(rank + pl.col("name").is_null() * 100).to_series().to_numpy()


def _in_view(canvas: Canvas, layer: Shapes, rows: Ints) -> Dots:
    x, y = canvas.view.placed(*layer.points[rows].T)
    shown = canvas.holds(x, y)
    shown[shown] = ~canvas.covered(x[shown], y[shown])
    return Dots(rows[shown], np.column_stack([x[shown], y[shown]]))
