"""Which streets to name, and where: the trip's own first, then the main ones in view."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import mercator
from waylore.city.model import City
from waylore.city.routes import locate
from waylore.drawing import sprites
from waylore.drawing.canvas import Canvas, Pen
from waylore.drawing.fonts import legible
from waylore.drawing.labels import CENTRED, TRIES_PER_NAME, place_label, stands

_WEIGHTS = np.array([6, 6, 4, 2.5, 1, 0.3, 0.3, 1])
"""Of a metre of each of the `ROAD_CLASSES`."""
_TRAVELLED_WEIGHT = 20
_SPOT_GAP_M = 40
_SPOTS_WEIGHED, _SPOTS_TRIED = 1500, 12
_LEVEL = 0.97
"""The cosine of the steepest road on which level text still lies."""
_COLOUR = "#2b2b2b"


class _Spots(NamedTuple):
    """Places for a name, evenly along each named piece, from south to north."""

    x: Floats
    y: Floats
    level: Bools
    weight: Floats
    street: Ints
    names: list[tuple[str | None, ...]]
    """Per street, in order: `name`, `name_en`, `ref`."""


class Streets(NamedTuple):
    """The streets to name, best first, and the spots in view."""

    order: Ints
    street: Ints
    points: Floats
    level: Bools


def rank_streets(canvas: Canvas, city: City) -> Streets:
    """Call it when the trip is drawn, and nothing else over it."""
    spots = city.derived(_spots)
    west, north, pixel, size_px = canvas.view
    width = pixel * (size_px - 1)
    first, end = np.searchsorted(spots.y, [north - width, north])
    rows = first + np.flatnonzero((spots.x[first:end] > west) & (spots.x[first:end] < west + width))
    rows = rows[~canvas.covered(*canvas.view.placed(spots.x[rows], spots.y[rows]))]
    rows = rows[:: len(rows) // _SPOTS_WEIGHED + 1]
    x, y = canvas.view.placed(spots.x[rows], spots.y[rows])
    street = spots.street[rows]
    totals = np.bincount(street, spots.weight[rows] * (1 + _TRAVELLED_WEIGHT * canvas.taken(x, y)))
    present = np.flatnonzero(totals > 0)
    order = present[np.argsort(-totals[present], kind="stable")]
    return Streets(order, street, np.column_stack([x, y]), spots.level[rows])


def name_streets(canvas: Canvas, city: City, streets: Streets, wanted: int) -> None:
    """A name lies along a level street, and points at any other."""
    names, named, pen = city.derived(_spots).names, set[str](), Pen(_COLOUR)
    for street in streets.order[: wanted * TRIES_PER_NAME].tolist():
        if len(named) < wanted and (text := legible(*names[street])) and text not in named:
            own = (streets.street == street).nonzero()[0]
            own = own[_from_the_middle(len(own))]
            points, sprite = streets.points[own], sprites.words(text, 13, _COLOUR)
            along = place_label(canvas, sprite, points[streets.level[own]], CENTRED, pen)
            if along or place_label(canvas, sprite, points, stands(11, 22), pen):
                named.add(text)


@cache
def _from_the_middle(count: int) -> Ints:
    spread = np.arange(0, count, count // _SPOTS_TRIED + 1)
    return spread[np.argsort(np.abs(spread - count / 2), kind="stable")]


def _spots(city: City) -> _Spots:
    network = city.network
    table = city.pieces.select("name", "name_en", "ref").with_row_index("piece")
    table = table.filter(pl.any_horizontal(pl.col("name", "name_en", "ref").is_not_null()))
    # A bare number would be taken for one of the caller's marks.
    ref = pl.when(pl.col("name").is_null()).then(pl.col("ref").str.replace(r"^\d+$", "Road $0"))
    table = table.with_columns(ref=ref)
    table = table.sort(pl.all().exclude("piece"), maintain_order=True)
    fresh = table.select(pl.struct(pl.exclude("piece")).is_first_distinct()).to_series()
    segment = 2 * table["piece"].to_numpy().astype(np.int64)
    counts = np.ceil(network.length_m[segment] / _SPOT_GAP_M).astype(np.int64)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    row = ragged.owners(offsets)
    segment, gap_m = segment[row], (network.length_m[segment] / counts)[row]
    before, middle, after = (
        np.array(mercator(*locate(city, segment, (step + share) * gap_m)))
        for share in (0.1, 0.5, 0.9)
    )
    level = np.abs(np.cos(np.arctan2(*(after - before)[::-1]))) > _LEVEL
    weight = gap_m * _WEIGHTS[network.road_class[segment]]
    street = np.cumsum(fresh.to_numpy())[row] - 1
    order = np.argsort(middle[1], kind="stable")
    x, y, level, weight, street = (column[order] for column in (*middle, level, weight, street))
    return _Spots(x, y, level, weight, street, table.filter(fresh).drop("piece").rows())
