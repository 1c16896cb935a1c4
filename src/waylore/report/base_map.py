"""The roads, water and green of a city, cut down to what a page can hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import counted
from waylore.city import ROAD_CLASSES, City
from waylore.report.shapes import ZOOM, Packed, pack, pixels, simplified

MOST_PIECES = 120_000
_MOST_ROAD_POINTS = 450_000
_MOST_AREAS = 8_000
_MOST_AREA_POINTS = 120_000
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
        return cls(city, np.sort(order[:MOST_PIECES]))

    @cached_property
    def numbers(self) -> Ints:
        """Each of the city's pieces' number in the page; -1 if it is not drawn."""
        numbers = np.full(len(self.city.pieces), -1)
        numbers[self.pieces] = np.arange(len(self.pieces))
        return numbers

    def data(self, lon: Floats, lat: Floats) -> dict[str, Any]:
        """For atlas.js. The map opens on all but the outermost of these places."""
        network, table = self.city.network, self.city.pieces[self.pieces]
        offsets, vertices = ragged.take(network.vertex_offsets, self.pieces)
        points = pixels(network.lon[vertices], network.lat[vertices])
        step, spare = len(lon) // 100_000 + 1, 0.01 if len(lon) > 5_000 else 0
        return {
            "zoom": ZOOM,
            "view": np.quantile(pixels(lon[::step], lat[::step]), [spare, 1 - spare], 0).tolist(),
            "roads": pack(*simplified(points, offsets, _MOST_ROAD_POINTS)),
            "class": coded(pl.Series(ROAD_CLASSES).gather(network.road_class[2 * self.pieces])),
            "name": coded(table["name"]),
            "way": coded(table["way_id"]),
            "green": _areas(self.city.land.filter(pl.col("kind").is_in(_GREEN))),
            "water": _areas(self.city.land.filter(kind="water")),
        }

    def note(self, preferred: str) -> str:
        """What was left out, given which roads had the weight."""
        drawn, total = len(self.pieces), len(self.city.pieces)
        roads = f"all {counted(total, 'piece')} of road that were read"
        if drawn < total:
            roads = (
                f"{drawn:,} of {total:,} pieces of road: {preferred} first, then main roads, "
                "then the most central"
            )
        land = " The smallest parks and ponds may be left out." if len(self.city.land) else ""
        return f"The map draws {roads}.{land}"


def coded(column: pl.Series) -> dict[str, list[Any]]:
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
    largest = parts[np.argsort(-shapely.area(parts))[:_MOST_AREAS]]
    rings, area = shapely.get_rings(shapely.orient_polygons(largest), return_index=True)
    points = pixels(*shapely.get_coordinates(rings).T)
    offsets = ragged.offsets_from(shapely.get_num_coordinates(rings))
    return pack(*simplified(points, offsets, _MOST_AREA_POINTS)) | {"area": area.tolist()}
