"""The shapes and columns of a GeoPackage, GeoJSON file, shapefile or GeoParquet file."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pyogrio
import pyproj
import shapely

from waylore.arrays import Array
from waylore.errors import InputError

_UNREADABLE = (
    OSError,
    pa.ArrowException,
    pyogrio.errors.DataSourceError,
    pyogrio.errors.DataLayerError,
    pyproj.exceptions.ProjError,
    shapely.errors.ShapelyError,
)


class Layer(NamedTuple):
    """A shape in longitude and latitude for each row of a table."""

    shapes: Array
    table: pa.Table

    def text(self, *names: str) -> pl.Series:
        """The first of these columns that the layer has, whatever its case and punctuation.

        The values are text, with null for a blank; all are null if there is no such column.
        """
        columns = {_plain(field.name): field for field in self.table.schema}
        for field in (columns.get(_plain(name)) for name in names):
            if field is not None and not pa.types.is_nested(field.type):
                values = pl.Series(self.table[field.name].cast(pa.string()), dtype=pl.String)
                return values.str.strip_chars().replace("", None).alias(field.name)
        return pl.repeat(None, len(self.shapes), dtype=pl.String, eager=True)

    def has(self, name: str) -> bool:
        return _plain(name) in map(_plain, self.table.column_names)


def read_layer(path: Path, what: str, kinds: tuple[str, ...]) -> Layer:
    """The shapes of some kinds, such as LineString, from the one layer of a file that has them."""
    try:
        is_parquet = path.suffix.lower().endswith("parquet")
        table, geometry, crs = _from_parquet(path) if is_parquet else _from_gdal(path, what, kinds)
        shapes = shapely.from_wkb(table[geometry].to_numpy(), on_invalid="ignore")
        types = [
            shapely.GeometryType[(multi + kind).upper()]
            for kind in kinds
            for multi in ("", "multi")
        ]
        kept = np.isin(shapely.get_type_id(shapes), types) & ~shapely.is_empty(shapes)
        if not kept.any():
            raise InputError(f"{path} holds no {what}.")
        return Layer(_in_degrees(shapes[kept], crs, path), table.filter(kept))
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {path} as a layer of {what}: {error}") from error


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _from_parquet(path: Path) -> tuple[pa.Table, str, Any]:
    table = pyarrow.parquet.read_table(path)
    geo = json.loads((table.schema.metadata or {}).get(b"geo", "{}"))
    column = geo.get("columns", {}).get(geo.get("primary_column"), {})
    if column.get("encoding") != "WKB":
        raise InputError(f"{path} is not GeoParquet with WKB geometry; save it as that.")
    return table, geo["primary_column"], column.get("crs", "OGC:CRS84")


def _from_gdal(path: Path, what: str, kinds: tuple[str, ...]) -> tuple[pa.Table, str, Any]:
    layers = [(name, kind) for name, kind in pyogrio.list_layers(path) if kind]
    names = [name for name, kind in layers if any(wanted in kind for wanted in kinds)]
    names = names or [name for name, kind in layers if kind == "Unknown"]
    if not names:
        raise InputError(f"{path} holds no {what}.")
    if len(names) > 1:
        raise InputError(
            f"{path} has several layers of {what} ({', '.join(names)}); "
            "save the one to use in a file of its own."
        )
    about, table = pyogrio.read_arrow(path, layer=names[0])
    return table, about["geometry_name"] or "wkb_geometry", about["crs"]


def _in_degrees(shapes: Array, crs: Any, path: Path) -> Array:
    if crs and pyproj.CRS(crs).geodetic_crs is not None:
        transformer = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
        shapes = shapely.transform(shapes, transformer.transform, interleaved=False)
    if not (np.abs(shapely.get_coordinates(shapes)) <= [180, 90]).all():
        raise InputError(
            f"The coordinates in {path} are not degrees, and it does not name the right coordinate "
            "system. Save it again with one (for a shapefile, keep its .prj file beside it)."
        )
    return shapes
