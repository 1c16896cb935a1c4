"""A city's roads, water and parks, reduced and encoded for a page's map.

A page holds coordinates as whole web-Mercator pixels, each as its difference from the one before.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import counted
from waylore._core.geometry import EARTH_RADIUS_M, mercator
from waylore.city import ROAD_CLASSES, City

Packed: TypeAlias = dict[str, list[int]]

_ZOOM = 18
"""The zoom of those pixels: one is 0.6 m at the equator, and less elsewhere."""
_MAX_PIECES = 120_000
_MAX_ROAD_POINTS = 450_000
_MAX_AREAS = 8_000
_MAX_AREA_POINTS = 120_000
_GREEN = (
    *("forest", "wood", "wetland", "park", "grass", "grassland", "meadow", "cemetery"),
    "recreation_ground",
)


@dataclass(frozen=True, eq=False)
class BaseMap:
    """A city and those of its pieces that are drawn. A page numbers them from 0, in this order."""

    city: City
    pieces: Ints

    @classmethod
    def of(cls, city: City, weight: Floats) -> "BaseMap":
        """Past the limit, keep the pieces of most `weight`, then main roads, then central ones."""
        network, first = city.network, city.network.vertex_offsets[:-1]
        places = pixels(network.lon[first], network.lat[first])
        middle = np.median(places[weight > 0] if weight.any() else places, axis=0)
        rank = network.road_class[::2].astype(int)
        rank[rank == ROAD_CLASSES.index("unknown")] = ROAD_CLASSES.index("local")
        order = np.lexsort((np.hypot(*(places - middle).T), rank, -weight))
        return cls(city, np.sort(order[:_MAX_PIECES]))

    @cached_property
    def numbers(self) -> Ints:
        """Each of the city's pieces' number in the page; -1 if it is not drawn."""
        numbers = np.full(len(self.city.pieces), -1)
        numbers[self.pieces] = np.arange(len(self.pieces))
        return numbers

    def data(self, lon: Floats, lat: Floats) -> dict[str, Any]:
        """The data for map.js. The first view holds these points, without their outliers."""
        network, table = self.city.network, self.city.pieces[self.pieces]
        offsets, vertices = ragged.take(network.vertex_offsets, self.pieces)
        points = pixels(network.lon[vertices], network.lat[vertices])
        classes = pl.Series(ROAD_CLASSES).gather(network.road_class[2 * self.pieces])
        step, trim = len(lon) // 100_000 + 1, 0.01 if len(lon) > 5_000 else 0
        return {
            "zoom": _ZOOM,
            "view": np.quantile(pixels(lon[::step], lat[::step]), [trim, 1 - trim], 0).tolist(),
            "roads": pack(points, offsets, _MAX_ROAD_POINTS),
            "class": dictionary_encoded(classes),
            "name": dictionary_encoded(table["name"]),
            "way": dictionary_encoded(table["way_id"]),
            "green": _areas(self.city.land.filter(pl.col("kind").is_in(_GREEN))),
            "water": _areas(self.city.land.filter(kind="water")),
        }

    def note(self, preferred: str) -> str:
        """A sentence on what was left out. `preferred` names the roads of most weight."""
        drawn, total = len(self.pieces), len(self.city.pieces)
        roads = f"all {counted(total, 'piece')} of road that were read"
        if drawn < total:
            roads = (
                f"{drawn:,} of {total:,} pieces of road: {preferred} first, then main roads, "
                "then the most central"
            )
        land = " The smallest parks and ponds may be left out." if len(self.city.land) else ""
        return f"The map draws {roads}.{land}"


def pixels(lon: Floats, lat: Floats) -> Ints:
    """[points, 2], from the world's north-west corner."""
    east, north = mercator(lon, lat)
    turns = np.column_stack([east, -north]) / (2 * np.pi * EARTH_RADIUS_M)
    return np.asarray(np.rint((turns + 0.5) * 256 * 2**_ZOOM), np.int64)


def pack(points: Ints, offsets: Ints, max_points: int, *, always_simplify: bool = False) -> Packed:
    """Lines for `Polylines` in map.js, simplified just enough to leave about `max_points`.

    With `always_simplify`, points that move a line by about a metre go even below that limit.
    """
    counts = np.diff(offsets)
    if len(points) > (0 if always_simplify else max_points):
        lines = shapely.linestrings(points, indices=ragged.owners(offsets))
        for tolerance in 2.0 ** np.arange(1, 14):
            lines = shapely.simplify(lines, tolerance, preserve_topology=False)
            counts = shapely.get_num_coordinates(lines)
            if counts.sum() <= max(max_points, 3 * len(lines)):
                break
        points = shapely.get_coordinates(lines).astype(np.int64)
    steps = np.diff(points, axis=0, prepend=np.zeros((1, 2), np.int64))
    return {"counts": counts.tolist(), "steps": steps.ravel().tolist()}


def dictionary_encoded(column: pl.Series) -> dict[str, list[Any]]:
    """A column as its distinct `texts` and a code for each row; -1 is null.

    Ids go as text, since JavaScript rounds whole numbers past sixteen digits.
    """
    text = column.cast(pl.String)
    texts = text.drop_nulls().unique(maintain_order=True)
    codes = text.cast(pl.Enum(texts)).to_physical().cast(pl.Int64).fill_null(-1)
    return {"texts": texts.to_list(), "codes": codes.to_list()}


def _areas(land: pl.DataFrame) -> Packed:
    """The rings of the largest areas, with holes wound the other way."""
    parts = shapely.get_parts(shapely.from_wkb(land["geometry"].to_numpy()))
    parts = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
    largest = parts[np.argsort(-shapely.area(parts))[:_MAX_AREAS]]
    rings, area = shapely.get_rings(shapely.orient_polygons(largest), return_index=True)
    points = pixels(*shapely.get_coordinates(rings).T)
    offsets = ragged.offsets_from(shapely.get_num_coordinates(rings))
    return pack(points, offsets, _MAX_AREA_POINTS) | {"area": area.tolist()}
