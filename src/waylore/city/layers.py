"""The shapes and columns of a GeoPackage, GeoJSON file, shapefile or GeoParquet file."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow
import pyproj
import shapely

from waylore._core.arrays import Array
from waylore.errors import InputError
from waylore.trips.frames import Table
from waylore.trips.parquet import open_parquet
from waylore.trips.spatial import list_layers, open_source
from waylore.trips.well_known import from_wkb

_UNREADABLE = (
    OSError,
    pyarrow.ArrowException,
    pyproj.exceptions.ProjError,
    shapely.errors.ShapelyError,
)


class Layer(NamedTuple):
    """A shape in longitude and latitude for each row of a table."""

    shapes: Array
    table: pl.DataFrame

    def text(self, *names: str) -> pl.Series:
        """The first of these columns that the layer has, whatever its case and punctuation.

        The values are text, with null for a blank; all are null if there is no such column.
        """
        columns = {_plain(column.name): column for column in self.table}
        for column in (columns.get(_plain(name)) for name in names):
            if column is None or column.dtype.is_nested() or column.dtype == pl.Binary:
                continue
            if column.dtype.is_float():  # whole numbers with gaps are saved as floats
                return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
            return column.cast(pl.String).str.strip_chars().replace("", None)
        return pl.repeat(None, len(self.shapes), dtype=pl.String, eager=True)

    def has(self, name: str) -> bool:
        return _plain(name) in map(_plain, self.table.columns)

    @property
    def from_osm(self) -> bool:
        """Whether it has a column that exports of OpenStreetMap have."""
        return any(map(self.has, ("osm_id", "osm_way_id", "highway", "fclass", "amenity")))


def read_layer(path: Path, what: str, kinds: tuple[str, ...]) -> Layer:
    """The shapes of some kinds, such as LineString, from the one layer of a file that has them."""
    types = [
        shapely.GeometryType[(multi + kind).upper()] for kind in kinds for multi in ("", "multi")
    ]
    try:
        opened = _open(path, what, kinds)
        table, crs = opened.whole(), opened.crs
        if table.schema.get("geometry") != pl.Binary:
            raise InputError(f"{path} holds no {what} (GeoParquet must have them as WKB).")
        shapes = from_wkb(table["geometry"], path, "ignore")
        kept = np.isin(shapely.get_type_id(shapes), types) & ~shapely.is_empty(shapes)
        if not kept.any():
            raise InputError(f"{path} holds no {what}.")
        return Layer(_in_degrees(shapes[kept], crs, path), table.filter(kept))
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {path} as a layer of {what}: {error}") from error


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _open(path: Path, what: str, kinds: tuple[str, ...]) -> Table:
    if path.suffix.lower().endswith("parquet"):
        return open_parquet(path, reached=lambda _: None)
    layers = list_layers(path, str(path))
    fitting = [layer for layer in layers if any(wanted in layer.kind for wanted in kinds)]
    fitting = fitting or [layer for layer in layers if layer.kind == "Unknown"]
    if not fitting:
        raise InputError(f"{path} holds no {what}.")
    if len(fitting) > 1:
        raise InputError(
            f"{path} has several layers of {what} ({', '.join(layer.name for layer in fitting)}); "
            "save the one to use in a file of its own."
        )
    return open_source(fitting[0], path, str(path))


def _in_degrees(shapes: Array, crs: str | None, path: Path) -> Array:
    if crs:
        transformer = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
        shapes = shapely.transform(shapes, transformer.transform, interleaved=False)
    if not (np.abs(shapely.get_coordinates(shapes)) <= [180, 90]).all():
        raise InputError(
            f"The coordinates in {path} are not degrees, and it does not name the right coordinate "
            "system. Save it again with one (for a shapefile, keep its .prj file beside it)."
        )
    return shapes
