"""Land, water, railways and roads: quiet colours, so that the trip stands out."""

from typing import NamedTuple

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore.city.model import ROAD_CLASSES, City
from waylore.drawing.canvas import Canvas, Pen, packed
from waylore.drawing.shapes import Shapes, piece_shapes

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
"""Later colours lie on top."""
_CASING_PX = 1.0


class RoadStyle(NamedTuple):
    """How a class of road looks at any zoom."""

    colour: str
    casing: str
    width_px: float
    """At 2 m a pixel."""
    thin_from_m: float
    """From this many metres a pixel it is a hairline in the casing's colour."""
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
"""Later classes lie on top."""
_TUNNEL, _SUBWAY, _TRAM, _TRAIN = map(Pen, ("#dcd7cf", "#b4b4c4", "#8a8a94", "#6c6c76"))
_HIGHLIGHT = Pen("#5fd38a", "#14803f", 1)


class Scenery(NamedTuple):
    """A city as shapes."""

    roads: dict[str, Shapes]
    """Above ground, by class."""
    tunnels: Shapes
    rings: Shapes
    ring_area: Ints
    area_colour: Ints
    trains: Shapes
    trams: Shapes
    subways: Shapes


def build_scenery(city: City) -> Scenery:
    """Call it through `city.derived`."""
    pieces = city.derived(piece_shapes)
    road_class, tunnel = city.network.road_class[::2], city.pieces["tunnel"].to_numpy()
    roads = {
        name: pieces.take(np.flatnonzero((road_class == number) & ~tunnel))
        for number, name in enumerate(ROAD_CLASSES)
    }
    minor = np.isin(road_class, [ROAD_CLASSES.index(name) for name in ("service", "path")])
    tunnels = pieces.take(np.flatnonzero(tunnel & ~minor))
    land = pl.DataFrame(
        [(kind, packed(colour)) for colour, kinds in LAND.items() for kind in kinds],
        ["kind", "colour"],
        orient="row",
    ).join(city.land, "kind", maintain_order="left_right")
    polygons, area = shapely.get_parts(shapely.from_wkb(land["geometry"]), return_index=True)
    rings, polygon = shapely.get_rings(polygons, return_index=True)
    kind = pl.col("kind")
    rails = (
        _lines(shapely.from_wkb(city.rail.filter(chosen)["geometry"]))
        for chosen in (~kind.is_in(["tram", "subway"]), kind == "tram", kind == "subway")
    )
    colours = np.array(land["colour"], np.int64)
    return Scenery(roads, tunnels, _lines(rings), area[polygon], colours, *rails)


def _lines(lines: Array) -> Shapes:
    offsets = ragged.offsets_from(shapely.get_num_coordinates(lines))
    return Shapes.of(offsets, *shapely.get_coordinates(lines).T)


def draw_base_map(canvas: Canvas, city: City, highlighted: Ints | None) -> None:
    """Everything under the trip, with some pieces of road picked out."""
    scenery, pixel_m = city.derived(build_scenery), canvas.view.pixel_m
    edges, ring = canvas.edges(scenery.rings)
    area = scenery.ring_area[ring]
    canvas.fill(edges, area, scenery.area_colour)
    shores = edges[scenery.area_colour[area] == packed(WATER)]
    canvas.stroke(shores, 1, Pen(WATER))  # a fill has hard edges

    street_px = ROADS["local"].width_at(pixel_m)
    canvas.stroke(canvas.edges(scenery.tunnels)[0], street_px + 1, _TUNNEL)
    canvas.stroke(canvas.edges(scenery.subways)[0], 1.5, _SUBWAY)
    canvas.stroke_together(
        [
            (canvas.edges(scenery.roads[name])[0], *style.at(pixel_m))
            for name, style in ROADS.items()
            if pixel_m < style.hidden_from_m
        ]
    )
    canvas.stroke(canvas.edges(scenery.trams)[0], 1, _TRAM)
    canvas.stroke(canvas.edges(scenery.trains)[0], 1.6, _TRAIN)
    if highlighted is not None:
        edges = canvas.edges(city.derived(piece_shapes), highlighted)[0]
        canvas.stroke(edges, street_px + 2, _HIGHLIGHT)
