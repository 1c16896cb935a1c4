"""Markers, POIs, signals, street names and the scale bar, placed greedily to avoid collisions.

All text is horizontal, because vision models misread slanted text.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
from PIL import Image, ImageDraw

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import mercator
from waylore.city.model import City
from waylore.city.routes import locate
from waylore.drawing.canvas import Canvas, Pen, pack_colour
from waylore.drawing.fonts import first_renderable, text_mask
from waylore.drawing.geometry import Mark, MarkKind, View, point_shapes
from waylore.drawing.raster import FREE, LABEL, LINE, SYMBOL

_Label: TypeAlias = tuple[Sequence[str | None], list[tuple[Floats, Floats]]]
"""Alternative names, and the anchors and offsets at which to try them, in order of preference."""
_CANDIDATES_PER_LABEL = 3
_AVOID_ALL = (SYMBOL | LABEL | LINE, LABEL)
"""The occupancy bits that a label must avoid, and those that its leader line must."""
_ALLOW_LINES = (SYMBOL | LABEL, LABEL)
_ALLOW_CROSSING = (SYMBOL | LABEL, FREE)

_HALT_COLOUR = "#c4007a"
_MARKS: dict[MarkKind, tuple[str, int, str]] = {
    "point": ("disc", 12, "black"),
    "halt": ("disc", 16, _HALT_COLOUR),
    "start": ("disc", 28, "#0b8a35"),
    "end": ("square", 18, "#111111"),
    "now": ("disc", 22, "#e86a00"),
}
"""Shape, size and colour, in drawing order. The start is largest, so that a round trip shows it."""
_SIDES = np.array([[1, 0], [-1, 0], [0, -1], [0, 1], [1, -1], [-1, -1], [1, 1], [-1, 1]], float)
_CENTRED = np.zeros((1, 4))

_POI_COLOUR = "#8a1fa8"
LANDMARKS = (
    *("airport", "station", "bus_station", "ferry_terminal", "hospital", "university", "stadium"),
    *("mall", "museum", "townhall", "attraction", "theatre", "college", "hotel", "park"),
    *("marketplace", "school", "supermarket", "place_of_worship", "cinema", "library", "fuel"),
)
"""POI categories in order of labelling: those that say most about a trip come first."""
_CLOSE_UP_PIXEL_M = 6
_SIGNAL_GAP_PX = 30

_CLASS_WEIGHTS = np.array([6, 6, 4, 2.5, 1, 0.3, 0.3, 1])
"""What a metre of each of the `ROAD_CLASSES` adds to a street's labelling priority."""
_TRAVELLED_WEIGHT = 20
_ANCHOR_GAP_M = 40
_ANCHORS_RANKED, _ANCHORS_TRIED = 1500, 12
_HORIZONTAL_COSINE = 0.97
"""The cosine of the largest angle at which a road can carry its name along it."""
_STREET_COLOUR = "#2b2b2b"

_HALO_PX = 2
_SUPERSAMPLING = 4
"""Pillow does not anti-alias shapes, so they are drawn this much larger and reduced."""


def annotate(
    canvas: Canvas,
    city: City | None,
    marks: Sequence[Mark],
    pois: Ints | None,
    signals: Ints | None,
) -> None:
    """Draw the point layers and all text. The canvas must hold the trip, and nothing over it."""
    streets: Iterator[_Label] = iter(())
    places = None
    if city is not None:
        streets = _street_labels(canvas, city)
        if pois is not None:
            places = _draw_pois(canvas, city, pois)
        if signals is not None:
            _draw_signals(canvas, city, signals)
    _draw_scale_and_credit(canvas, "" if city is None else city.credit)
    _draw_marks(canvas, marks)
    # A wide view is meant to show the shape of a trip, so it has fewer names.
    limit = canvas.view.size_px**2 // (45_000 if canvas.view.pixel_m < 12 else 80_000)
    if places is not None:
        _place_names(canvas, places, limit, 14, _POI_COLOUR)
        limit //= 2
    _place_names(canvas, streets, limit, 13, _STREET_COLOUR)


@cache
def _offsets_around(*gaps_px: float) -> Floats:
    """The eight candidate positions round a point, in order of preference, at each distance."""
    bearings = _SIDES / np.hypot(*_SIDES.T)[:, None]
    return np.vstack([np.hstack([bearings * gap_px, _SIDES]) for gap_px in gaps_px])


def _place_label(
    canvas: Canvas,
    sprite: Array,
    anchors: Floats,
    offsets: Floats,
    leader: Pen,
    obstacles: tuple[int, int] = _AVOID_ALL,
) -> bool:
    """Draw a label and its leader line at the first free position; False if there is none."""
    found = canvas.find_placement(sprite.shape, anchors, offsets, obstacles)
    if found is None:
        return False
    offset, anchor, centre_x, centre_y = found
    (x, y), (east, south, *_) = anchors[anchor].tolist(), offsets[offset].tolist()
    if east or south:
        canvas.stroke(np.array([[x, y, x + east, y + south]]), 1.4, leader)
    canvas.blit(sprite, centre_x, centre_y, is_label=True)
    return True


def _place_names(
    canvas: Canvas, labels: Iterator[_Label], limit: int, size_px: int, colour: str
) -> None:
    """Draw up to `limit` of the first labels, each name once."""
    placed = set[str]()
    for names, positions in islice(labels, limit * _CANDIDATES_PER_LABEL):
        if len(placed) == limit:
            break
        if (text := first_renderable(*names)) and text not in placed:
            sprite = _text_sprite(text, size_px, colour)
            if any(_place_label(canvas, sprite, *where, Pen(colour)) for where in positions):
                placed.add(text)


def _draw_marks(canvas: Canvas, marks: Sequence[Mark]) -> None:
    """Draw each marker in view with its tag, on a longer leader line where it is crowded."""
    x, y = canvas.view.pixels(*np.reshape([mark[:2] for mark in marks], (-1, 2)).T)
    shown = [(marks[row], x[row], y[row]) for row in np.flatnonzero(canvas.in_view(x, y)).tolist()]
    # Symbols are drawn twice: first so that tags avoid them, then to cover the leaders' ends.
    _draw_symbols(canvas, shown)
    for mark, *point in shown:
        if mark.kind == "halt":
            tag = _tag_sprite(first_renderable(mark.label) or "HALT", 14, "white", _HALT_COLOUR)
        elif mark.kind != "point":
            tag = _tag_sprite(mark.kind.upper(), 15, "white", _MARKS[mark.kind][2])
        elif text := first_renderable(mark.label):
            tag = _tag_sprite(text, 16, "black", "#ffe14d")
        else:
            continue
        gaps_px = [_MARKS[mark.kind][1] / 2 + gap for gap in (2, 10, 20, 34, 52, 76, 105, 140)]
        anchor, pen = np.array([point]), Pen("black")
        near, far = _offsets_around(*gaps_px[:4]), _offsets_around(*gaps_px)
        attempts = ((near, _AVOID_ALL), (far, _ALLOW_LINES), (far, _ALLOW_CROSSING))
        if not any(_place_label(canvas, tag, anchor, at, pen, avoid) for at, avoid in attempts):
            canvas.blit(tag, point[0], point[1] - gaps_px[1])
    _draw_symbols(canvas, shown)


def _draw_symbols(canvas: Canvas, shown: list[tuple[Mark, float, float]]) -> None:
    for kind, style in _MARKS.items():
        for mark, x, y in shown:
            if mark.kind == kind:
                canvas.blit(_marker_sprite(*style), x, y)


def _draw_signals(canvas: Canvas, city: City, rows: Ints) -> None:
    """Draw traffic signals, thinned so that a junction's several signals show as one."""
    light = _signal_sprite(5 if canvas.view.pixel_m < _CLOSE_UP_PIXEL_M else 4)
    points = _visible(canvas, city.derived(point_shapes, "signals").points, rows)[1]
    while found := canvas.find_placement((_SIGNAL_GAP_PX,) * 2, points, _CENTRED, _ALLOW_LINES):
        _, anchor, x, y = found
        canvas.blit(light, x, y)
        points = points[anchor + 1 :]


def _draw_pois(canvas: Canvas, city: City, rows: Ints) -> Iterator[_Label]:
    """Draw POIs as dots, thinned on a grid. Return the labels of those drawn, by priority."""
    rows = rows[np.argsort(city.derived(poi_ranks)[rows], kind="stable")]
    rows, points = _visible(canvas, city.derived(point_shapes, "pois").points, rows)
    width_px, gap_px = (6.5, 14) if canvas.view.pixel_m < _CLOSE_UP_PIXEL_M else (5, 24)
    cells = (points // gap_px).astype(np.int64) @ [1, 1 << 16]
    kept = np.sort(np.unique(cells, return_index=True)[1])
    canvas.dots(points[kept], width_px, _POI_COLOUR)
    names, english = city.pois["name"], city.pois["name_en"]
    return (
        ((names[row], english[row]), [(point[None], _offsets_around(7, 18))])
        for row, point in zip(rows[kept].tolist(), points[kept], strict=True)
    )


def poi_ranks(city: City) -> Ints:
    """Each POI's labelling priority, lowest first. Cache it with `city.derived`."""
    ranks = {category: rank for rank, category in enumerate(LANDMARKS)}
    rank = pl.col("category").replace_strict(ranks, default=len(ranks), return_dtype=pl.Int64)
    return city.pois.select(rank + pl.col("name").is_null() * 100).to_series().to_numpy()


def _visible(canvas: Canvas, points: Floats, rows: Ints) -> tuple[Ints, Floats]:
    """Those of these rows of Mercator points that are in view and not masked, and their pixels."""
    x, y = canvas.view.project(*points[rows].T)
    shown = canvas.in_view(x, y)
    shown[shown] = ~canvas.is_masked(x[shown], y[shown])
    return rows[shown], np.column_stack([x[shown], y[shown]])


class _StreetAnchors(NamedTuple):
    """Candidate label positions, evenly spaced along each named piece, sorted by `y`."""

    x: Floats
    y: Floats
    horizontal: Bools
    weight: Floats
    street: Ints
    names: list[tuple[str | None, ...]]
    """Per street, in order: `name`, `name_en`, `ref`."""


def _street_labels(canvas: Canvas, city: City) -> Iterator[_Label]:
    """Street names by priority, the trip's own first: along a horizontal road, or beside any."""
    anchors = city.derived(_street_anchors)
    west, north, pixel, size_px = canvas.view
    width = pixel * (size_px - 1)
    first, end = np.searchsorted(anchors.y, [north - width, north])
    x = anchors.x[first:end]
    rows = first + np.flatnonzero((x > west) & (x < west + width))
    rows = rows[~canvas.is_masked(*canvas.view.project(anchors.x[rows], anchors.y[rows]))]
    rows = rows[:: len(rows) // _ANCHORS_RANKED + 1]
    points = np.column_stack(canvas.view.project(anchors.x[rows], anchors.y[rows]))
    streets, horizontal = anchors.street[rows], anchors.horizontal[rows]
    travelled = canvas.is_occupied(*points.T)
    totals = np.bincount(streets, anchors.weight[rows] * (1 + _TRAVELLED_WEIGHT * travelled))
    present = np.flatnonzero(totals > 0)

    def label(street: int) -> _Label:
        own = (streets == street).nonzero()[0]
        own = own[_middle_first(len(own))]
        along, beside = points[own[horizontal[own]]], points[own]
        return anchors.names[street], [(along, _CENTRED), (beside, _offsets_around(11, 22))]

    return map(label, present[np.argsort(-totals[present], kind="stable")].tolist())


@cache
def _middle_first(count: int) -> Ints:
    spread = np.arange(0, count, count // _ANCHORS_TRIED + 1)
    return spread[np.argsort(np.abs(spread - count / 2), kind="stable")]


def _street_anchors(city: City) -> _StreetAnchors:
    network = city.network
    table = city.pieces.select("name", "name_en", "ref").with_row_index("piece")
    table = table.filter(pl.any_horizontal(pl.col("name", "name_en", "ref").is_not_null()))
    # A bare number would be taken for one of the caller's marks.
    ref = pl.when(pl.col("name").is_null()).then(pl.col("ref").str.replace(r"^\d+$", "Road $0"))
    table = table.with_columns(ref=ref)
    table = table.sort(pl.all().exclude("piece"), maintain_order=True)
    is_new = table.select(pl.struct(pl.exclude("piece")).is_first_distinct()).to_series()
    segment = 2 * table["piece"].to_numpy().astype(np.int64)
    counts = np.ceil(network.length_m[segment] / _ANCHOR_GAP_M).astype(np.int64)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    row = ragged.owners(offsets)
    segment, gap_m = segment[row], (network.length_m[segment] / counts)[row]
    before, middle, after = (
        np.array(mercator(*locate(city, segment, (step + share) * gap_m)))
        for share in (0.1, 0.5, 0.9)
    )
    horizontal = np.abs(np.cos(np.arctan2(*(after - before)[::-1]))) > _HORIZONTAL_COSINE
    weight = gap_m * _CLASS_WEIGHTS[network.road_class[segment]]
    street = np.cumsum(is_new.to_numpy())[row] - 1
    order = np.argsort(middle[1], kind="stable")
    names = table.filter(is_new).drop("piece").rows()
    x, y = middle[:, order]
    return _StreetAnchors(x, y, horizontal[order], weight[order], street[order], names)


def scale_bar_m(view: View) -> float:
    """The longest round distance that takes up to 30% of the picture."""
    longest_m = 0.3 * view.width_m
    power = 10.0 ** math.floor(math.log10(longest_m))
    return max((step * power for step in (2, 5) if step * power <= longest_m), default=power)


def _draw_scale_and_credit(canvas: Canvas, credit: str) -> None:
    """Draw the scale bar, and the map's attribution if it has one."""
    size_px = canvas.view.size_px
    if credit:
        sprite = _text_sprite(credit, min(12, size_px // 16), "#444444")
        canvas.blit(sprite, size_px - sprite.shape[1] / 2 - 2, size_px - sprite.shape[0] / 2 - 2)
    length_m = scale_bar_m(canvas.view)
    left, right = 12, 12 + length_m / canvas.view.pixel_m
    # In a small picture the trip or the credit may need the lower corner.
    corner = np.array([[right / 2, size_px - 24.0]])
    is_free = canvas.find_placement((44, int(right) - 2), corner, _CENTRED, _AVOID_ALL)
    y = size_px - 12.5 if is_free else 26.5
    bar = np.array([[left, y - 6, left, y], [left, y, right, y], [right, y, right, y - 6]])
    canvas.stroke(bar, 6, Pen("black", "white", 2))
    text = f"{length_m:g} m" if length_m < 1000 else f"{length_m / 1000:g} km"
    canvas.blit(_text_sprite(text, 14, "black"), (left + right) / 2, y - 12)


@lru_cache(maxsize=4096)
def _text_sprite(text: str, size_px: int, colour: str) -> Array:
    """Text with a white halo, which keeps it readable over roads."""
    mask = np.pad(text_mask(text, size_px), _HALO_PX)
    halo = mask.astype(np.uint32)
    # Dilate a pixel at a time along each axis. Importing scipy.ndimage would take 0.2 s.
    for rows in (halo, halo.T) * _HALO_PX:
        rows[1:] = np.maximum(rows[1:], rows[:-1])
        rows[:-1] = np.maximum(rows[:-1], rows[1:])
    return np.asarray(_colour_ramp(colour)[mask] | np.minimum(2 * halo, 255) << 24)


@lru_cache(maxsize=512)
def _tag_sprite(text: str, size_px: int, colour: str, background: str) -> Array:
    """Text in a rounded box."""
    mask = Image.fromarray(text_mask(text, size_px))
    height = max(size_px, mask.height) + 7
    width = max(mask.width + 12, height)
    image = _rounded_box(width, height, 5 * _SUPERSAMPLING, background, colour)
    image = image.reduce(_SUPERSAMPLING)
    image.paste(colour, ((width - mask.width) // 2, (height - mask.height) // 2), mask)
    return _as_sprite(image)


@cache
def _marker_sprite(shape: str, side_px: int, colour: str) -> Array:
    """A disc or a square with a white rim."""
    radius = side_px * _SUPERSAMPLING // 2 if shape == "disc" else _SUPERSAMPLING
    image = _rounded_box(side_px, side_px, radius, colour, "white", side_px * _SUPERSAMPLING // 8)
    return _as_sprite(image.reduce(_SUPERSAMPLING))


@cache
def _signal_sprite(lamp_px: int) -> Array:
    """A traffic light."""
    image = _rounded_box(lamp_px + 5, 3 * lamp_px + 5, 3 * _SUPERSAMPLING, "#1c1c1c", "white")
    for lamp, colour in enumerate(("#ff3b30", "#ffd60a", "#30e060")):
        centre = (image.width / 2, (2.5 + lamp_px * (lamp + 0.5)) * _SUPERSAMPLING)
        ImageDraw.Draw(image).circle(centre, (lamp_px / 2 - 0.2) * _SUPERSAMPLING, colour)
    return _as_sprite(image.reduce(_SUPERSAMPLING))


@cache
def _colour_ramp(colour: str) -> Array:
    """From white to a colour, in 256 steps."""
    full = np.array([pack_colour(colour)], np.uint32).view(np.uint8)
    steps = np.linspace((255, 255, 255, 0), full, 256).round().astype(np.uint8)
    return steps.view(np.uint32).ravel()


def _rounded_box(
    width_px: int, height_px: int, radius: int, fill: str, rim: str, rim_width: int = _SUPERSAMPLING
) -> Image.Image:
    """A supersampled image of a rounded rectangle. `radius` and `rim_width` are in its pixels."""
    image = Image.new("RGBA", (width_px * _SUPERSAMPLING, height_px * _SUPERSAMPLING))
    bounds = (0, 0, image.width - 1, image.height - 1)
    ImageDraw.Draw(image).rounded_rectangle(bounds, radius, fill, rim, rim_width)
    return image


def _as_sprite(image: Image.Image) -> Array:
    return np.array(image).view(np.uint32).reshape(image.height, image.width)
