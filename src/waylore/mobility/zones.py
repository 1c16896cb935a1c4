"""Zones to count trips between: the user's polygons, or a grid."""

import os
from typing import NamedTuple

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import log
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._io.files import as_path
from waylore.city.layers import VectorLayer, as_layer, read_layer
from waylore.errors import InputError
from waylore.trips.readers.frames import open_frame

_NAME_COLUMNS = ("zone", "zone_name", "name", "zone_id", "taz", "geoid", "code", "id")
_BATCH_POINTS = 500_000


class Zoned(NamedTuple):
    """Zones, and the one that each of some points lies in."""

    names: pl.Series
    shapes: Array
    """A MultiPolygon for each name."""
    zone: Ints
    """A position in `names`, or -1 outside all zones."""


def read_zones(zones: object) -> VectorLayer:
    """The polygons of a file or of a GeoPandas frame."""
    if isinstance(zones, str | os.PathLike):
        if not (path := as_path(zones, "zones")).is_file():
            raise InputError(f"There is no file of zones at {path}.")
        return read_layer(path, "polygons", ("Polygon",))
    if not hasattr(zones, "columns"):
        raise InputError(f"`zones=` takes a path or a GeoPandas frame, not {type(zones).__name__}.")
    return as_layer(open_frame(zones), "the frame", "polygons", ("Polygon",))


def in_polygons(layer: VectorLayer, column: str | None, lon: Floats, lat: Floats) -> Zoned:
    """Features of one name make one zone. Where features overlap or meet, the smallest wins."""
    given = _names(layer, column)
    names = given.unique(maintain_order=True)
    zone_of = given.replace_strict(names, np.arange(len(names))).to_numpy()
    order = np.argsort(shapely.area(layer.shapes), kind="stable")
    shapes, smallest = layer.shapes[order], np.full(len(lon), len(order))
    for start in range(0, len(lon), _BATCH_POINTS):
        rows = slice(start, start + _BATCH_POINTS)
        tree = shapely.STRtree(shapely.points(lon[rows], lat[rows]))
        feature, point = tree.query(shapes, predicate="intersects")
        np.minimum.at(smallest[rows], point, feature)
    by_zone = np.argsort(zone_of, kind="stable")
    parts, feature = shapely.get_parts(layer.shapes[by_zone], return_index=True)
    joined = shapely.multipolygons(parts, indices=zone_of[by_zone][feature])
    return Zoned(names, joined, np.append(zone_of[order], -1)[smallest])


def _names(layer: VectorLayer, column: str | None) -> pl.Series:
    """The named column; else the first with a different value for each feature; else numbers."""
    columns = [name for name in layer.table.columns if name != "geometry"]
    if column is not None:
        if not layer.has(column):
            raise InputError(
                f"The zones have no column {column!r}; they have {', '.join(columns)}."
            )
        if blank := (names := layer.text(column)).null_count():
            raise InputError(f"The column {column!r} is empty for {blank:,} of the zones.")
        return names
    texts = layer.table.select(pl.col(pl.String)).columns
    for name in (*_NAME_COLUMNS, *texts, *layer.table.select(pl.selectors.integer()).columns):
        if (names := layer.text(name)).drop_nulls().n_unique() == len(names):
            log.info("Zones are named by the column %r; `zone_column=` takes another.", name)
            return names
    log.info("No column tells the zones apart, so they are numbered; `zone_column=` takes one.")
    return pl.int_range(1, len(layer.shapes) + 1, eager=True).cast(pl.String)


def in_grid(cell_m: float, lon: Floats, lat: Floats) -> Zoned:
    """Squares in rows counted from the equator, so that a cell's name is the same for any trips."""
    height = cell_m / METRES_PER_DEGREE

    def width(row: Floats) -> Floats:
        return np.asarray(height / np.cos(np.radians(((row + 0.5) * height).clip(-89, 89))))

    row = np.floor(lat / height)
    cells, zone = np.unique(row + 1j * np.floor(lon / width(row)), return_inverse=True)
    row, column = cells.real, cells.imag
    squares = shapely.box(
        column * width(row), row * height, (column + 1) * width(row), (row + 1) * height
    )
    numbers = pl.DataFrame({"row": row, "column": column}).cast(pl.Int64)
    names = numbers.select(pl.format("r{}c{}", "row", "column")).to_series()
    return Zoned(names, shapely.multipolygons(squares[:, None]), zone)
