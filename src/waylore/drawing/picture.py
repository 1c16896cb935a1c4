"""Drawing one picture: the base map, then the trip's lines, then the labels."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.city.area import Area
from waylore.city.cropping import roads_only
from waylore.city.model import ROAD_CLASSES, City
from waylore.drawing.canvas import Canvas, Pen, pack_colour
from waylore.drawing.geometry import Line, MapShapes, Mark, Role, View, piece_shapes
from waylore.drawing.labels import annotate
from waylore.drawing.raster import LINE
from waylore.drawing.road_marks import draw_one_ways, shade_unmapped

_MASKED = "#d4d4d4"
LEGEND = {
    "trip": "a thick blue line with arrowheads in the direction of travel",
    "rest": "a pale blue line",
    "suspect": "a thick red line",
    "expected": "a green line",
    "fixes": "small black dots",
    "start": "a green disc labelled START",
    "end": "a black square labelled END",
    "now": "an orange disc labelled NOW",
    "point": "yellow tags",
    "halt": "pink discs",
    "pois": "purple dots",
    "signals": "small traffic lights",
    "pieces": "green roads",
}
"""How each role, kind of mark and layer looks, in words for a prompt or a caption."""

GROUND = "#eeebe4"
WATER = "#a9d3e8"
LAND = {
    "#e6e0e6": ("industrial", "railway", "port", "military"),
    "#f1e2dd": ("commercial", "retail"),
    "#e8ecd5": ("farmland", "farm", "orchard", "vineyard", "allotments", "scrub", "heath"),
    "#f6ecc4": ("beach", "sand"),
    "#bcdcb0": ("forest", "wood", "wetland"),
    "#cde8bf": ("park", "grass", "grassland", "meadow", "cemetery", "recreation_ground"),
    WATER: ("water",),
}
"""The kinds of land that each colour shows, in drawing order. Muted, so the trip stands out."""
_CASING_PX = 1.0

_LINE_STYLES: dict[Role, tuple[float, str]] = {
    "expected": (4.0, "#0fa343"),
    "rest": (4.5, "#86a5f0"),
    "trip": (5.5, "#1447d6"),
    "suspect": (6.5, "#e3101e"),
}
"""Width and colour, in drawing order."""
_ARROW = np.array([10, -8 + 8j, -4, -8 - 8j])
"""An arrowhead's corners as complex numbers, so that a product rotates them."""
_TAIL_AND_TIP_PX = np.array([[-8], [8]])
_ARROW_GAP_PX = 110
_MAX_ARROWS = 2000
"""Per line. A line with so many is mostly out of view."""


class RoadStyle(NamedTuple):
    """How a class of road looks at any zoom."""

    colour: str
    casing: str
    width_px: float
    """At 2 m per pixel."""
    thin_from_m: float
    """From this many metres per pixel, the road is a hairline in the casing's colour."""
    hidden_from_m: float

    def width_at(self, pixel_m: float) -> float:
        return float(self.width_px * min(2 / pixel_m, 4) ** 0.45)

    def at(self, pixel_m: float) -> tuple[float, Pen]:
        """The width with its casing, and the pen."""
        width_px = self.width_at(pixel_m)
        if pixel_m >= self.thin_from_m:
            return min(max(width_px / 2.5, 0.5), 1.3), Pen(self.casing, self.casing, _CASING_PX)
        return width_px + 2 * _CASING_PX, Pen(self.colour, self.casing, _CASING_PX)


ROADS = {
    "path": RoadStyle("#ffffff", "#c2b8a8", 1.5, 0.8, 6),
    "service": RoadStyle("#ffffff", "#cbc6bd", 2.6, 2.5, 5),
    "unknown": RoadStyle("#ffffff", "#b8b3aa", 4.6, 7, 150),
    "local": RoadStyle("#ffffff", "#b8b3aa", 4.6, 7, 40),
    "tertiary": RoadStyle("#ffffff", "#8f8a82", 6.6, 16, 150),
    "secondary": RoadStyle("#fbf0a6", "#b3a254", 7.2, 40, 400),
    "primary": RoadStyle("#fccf8a", "#c08f45", 8.5, 150, np.inf),
    "motorway": RoadStyle("#f0a285", "#b5654a", 9.5, 400, np.inf),
}
"""In drawing order."""
_TUNNEL, _SUBWAY, _TRAM, _TRAIN = map(Pen, ("#dcd7cf", "#b4b4c4", "#8a8a94", "#6c6c76"))
_HIGHLIGHT = Pen("#5fd38a", "#14803f", 1)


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
    one_ways: bool = False,
    map_edge: bool = False,
    format: Literal["jpeg", "png"] = "jpeg",
) -> bytes:
    """One encoded picture, which depends only on the arguments and the installed fonts.

    `pois`, `signals` and `pieces` are rows of the city's tables to show, as `nearby` gives them.
    Outside `area` the map is left out, so that any crop which holds it gives the same picture.
    `one_ways` puts arrows on one-way streets in close views, and `map_edge` greys what is far from
    any road. With no city, the background is plain. Several threads may draw at once.
    """
    canvas = Canvas(view, GROUND)
    if city is not None:
        city = roads_only(city)
        if map_edge:
            shade_unmapped(canvas, city, _MASKED)
        _draw_base_map(canvas, city, pieces)
        if one_ways:
            draw_one_ways(canvas, city)
    if area is not None:
        canvas.mask_outside(area, _MASKED)
    canvas.occupant = LINE
    _draw_lines(canvas, lines)
    annotate(canvas, city, marks, pois, signals)
    return canvas.encode(format)


class _BaseMap(NamedTuple):
    """A city's roads, land and railways, ready to draw."""

    roads: dict[str, MapShapes]
    """Above ground, by class."""
    tunnels: MapShapes
    rings: MapShapes
    ring_area: Ints
    area_colour: Ints
    trains: MapShapes
    trams: MapShapes
    subways: MapShapes


def _base_map(city: City) -> _BaseMap:
    pieces = city.derived(piece_shapes)
    road_class, tunnel = city.network.road_class[::2], city.pieces["tunnel"].to_numpy()
    roads = {
        name: pieces.take(np.flatnonzero((road_class == number) & ~tunnel))
        for number, name in enumerate(ROAD_CLASSES)
    }
    minor = np.isin(road_class, [ROAD_CLASSES.index(name) for name in ("service", "path")])
    tunnels = pieces.take(np.flatnonzero(tunnel & ~minor))
    land = pl.DataFrame(
        [(kind, pack_colour(colour)) for colour, kinds in LAND.items() for kind in kinds],
        ["kind", "colour"],
        orient="row",
    ).join(city.land, "kind", maintain_order="left_right")
    polygons, area = shapely.get_parts(shapely.from_wkb(land["geometry"]), return_index=True)
    rings, polygon = shapely.get_rings(polygons, return_index=True)
    kind = pl.col("kind")
    rails = (
        _shapes_of(shapely.from_wkb(city.rail.filter(chosen)["geometry"]))
        for chosen in (~kind.is_in(["tram", "subway"]), kind == "tram", kind == "subway")
    )
    colours = np.array(land["colour"], np.int64)
    return _BaseMap(roads, tunnels, _shapes_of(rings), area[polygon], colours, *rails)


def _shapes_of(lines: Array) -> MapShapes:
    offsets = ragged.offsets_from(shapely.get_num_coordinates(lines))
    return MapShapes.of(offsets, *shapely.get_coordinates(lines).T)


def _draw_base_map(canvas: Canvas, city: City, highlighted: Ints | None) -> None:
    """Draw land, water, roads and railways, with the `highlighted` road pieces in green."""
    base, pixel_m = city.derived(_base_map), canvas.view.pixel_m
    edges, ring = canvas.edges(base.rings)
    area = base.ring_area[ring]
    canvas.fill(edges, area, base.area_colour)
    shorelines = edges[base.area_colour[area] == pack_colour(WATER)]
    canvas.stroke(shorelines, 1, Pen(WATER))  # anti-aliases the fill's edge

    street_px = ROADS["local"].width_at(pixel_m)
    canvas.stroke(canvas.edges(base.tunnels)[0], street_px + 1, _TUNNEL)
    canvas.stroke(canvas.edges(base.subways)[0], 1.5, _SUBWAY)
    canvas.stroke_together(
        [
            (canvas.edges(base.roads[name])[0], *style.at(pixel_m))
            for name, style in ROADS.items()
            if pixel_m < style.hidden_from_m
        ]
    )
    canvas.stroke(canvas.edges(base.trams)[0], 1, _TRAM)
    canvas.stroke(canvas.edges(base.trains)[0], 1.6, _TRAIN)
    if highlighted is not None:
        edges = canvas.edges(city.derived(piece_shapes), highlighted)[0]
        canvas.stroke(edges, street_px + 2, _HIGHLIGHT)


def _draw_lines(canvas: Canvas, lines: Sequence[Line]) -> None:
    """Draw each role's lines, then their arrowheads, then the fixes."""
    runs = {
        role: [_edges(canvas, line) for line in lines if line.role == role] for role in _LINE_STYLES
    }
    edges = {role: np.concatenate(own) for role, own in runs.items() if own}
    for role, own in edges.items():
        width_px, colour = _LINE_STYLES[role]
        canvas.stroke(own, width_px + 3, Pen(colour, "white", 1.5))
    for number, role in enumerate(edges):
        width_px, colour = _LINE_STYLES[role]
        arrows = np.concatenate([_arrows(run, width_px / 5.5) for run in runs[role]])
        arrows = arrows[canvas.in_view(*arrows[:, 0].T)]
        for above in list(edges.values())[number + 1 :]:
            arrows = arrows[_far_from(arrows[:, 2], above, 12.0)]
        sides = np.concatenate([arrows, arrows[:, [1, 2, 3, 0]]], axis=2).reshape(-1, 4)
        canvas.stroke(sides, 3.5, Pen("white"))
        owners = np.arange(len(sides)) // len(_ARROW)
        canvas.fill(sides, owners, np.full(len(arrows), pack_colour(colour)))
        canvas.stroke(sides, 1, Pen(colour))
    for line in lines:
        if line.role == "fixes":
            points = _points(canvas, line)
            canvas.dots(points[np.isfinite(points).all(axis=1)], 4.5, "black")


def _far_from(points: Floats, edges: Floats, gap_px: float) -> Bools:
    start, end = edges.view(complex).T
    step, away = end - start, points.copy().view(complex) - start
    along = np.clip((away * step.conj()).real / (np.abs(step) ** 2 + 1e-9), 0, 1)
    return np.asarray((np.abs(away - along * step) > gap_px).all(axis=1))


def _points(canvas: Canvas, line: Line) -> Floats:
    return np.column_stack(canvas.view.pixels(line.lon, line.lat)).astype(float)


def _edges(canvas: Canvas, line: Line) -> Floats:
    points = _points(canvas, line)
    known = np.isfinite(points[:, 0] + points[:, 1])
    return np.concatenate([points[:-1], points[1:]], axis=1)[known[:-1] & known[1:]]


def _arrows(edges: Floats, scale: float) -> Floats:
    """The corners of evenly spaced arrowheads: [arrows, corners, 2]."""
    starts, ends = edges.view(complex).T
    lengths = np.abs(ends - starts)
    reached = lengths.cumsum()
    if not len(edges) or reached[-1] < _ARROW_GAP_PX / 3:
        return np.zeros((0, len(_ARROW), 2))
    count = int(min(max(reached[-1] / _ARROW_GAP_PX, 1), _MAX_ARROWS))
    # An arrow follows the line from its tail to its tip, not the jitter of a single step.
    along = (np.arange(count) + 0.5) * (reached[-1] / count) + _TAIL_AND_TIP_PX
    edge = reached.searchsorted(along)
    tail, tip = ends[edge] - (ends - starts)[edge] * (reached[edge] - along) / lengths[edge]
    span = np.abs(tip - tail)
    kept = (span > 12) & (span < 17)  # neither at a hairpin nor across a break
    ahead = (tip - tail)[kept] / span[kept]
    corners = (tail + tip)[kept, None] / 2 + scale * ahead[:, None] * _ARROW
    return np.asarray(corners.view(float).reshape(-1, len(_ARROW), 2))
