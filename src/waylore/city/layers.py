"""Roads and POIs from a vector layer: a GeoPackage, GeoJSON file, shapefile or GeoParquet file.

Lines join where they share a vertex, and columns are read as OpenStreetMap tags of the same name.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow
import pyproj
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Ints
from waylore._core.geometry import Box
from waylore.city.area import UNITS_PER_DEGREE
from waylore.city.bans import with_bans
from waylore.city.model import Profile
from waylore.city.osm import road_tags
from waylore.city.preparation import (
    ID_BITS,
    SURROUNDINGS,
    PreparedMap,
    RoadWays,
    WayNodes,
    address,
    point_columns,
    split_ways,
    splitmix64,
)
from waylore.errors import InputError
from waylore.trips.readers.coordinates import from_wkb
from waylore.trips.readers.frames import TableBatches
from waylore.trips.readers.parquet import open_parquet
from waylore.trips.readers.spatial import list_layers, open_source

_READ_ERRORS = (
    OSError,
    pyarrow.ArrowException,
    pyproj.exceptions.ProjError,
    shapely.errors.ShapelyError,
)

_ID_COLUMNS = ("way_id", "osm_id", "link_id", "road_id", "id")
_CLASS_COLUMNS = ("highway", "fclass", "road_class", "class", "road_type", "type")
_NAME_COLUMNS = ("name", "street_name", "road_name", "full_name", "street")
_ONE_WAY_COLUMNS = ("oneway", "is_oneway")
_KMH_COLUMNS = ("maxspeed", "maxspeed_kmh", "speed_kmh", "speed_kph", "speed_limit", "speed")
_MPH_COLUMNS = ("maxspeed_mph", "speed_limit_mph", "speed_mph")
_CATEGORY_COLUMNS = ("category", "type", "fclass", "kind", "class", "amenity", "shop", "tourism")

_NOT_ROADS = ["construction", "proposed", "planned", "abandoned", "disused", "razed", "raceway"]
_NO = ("no", "n", "false", "f", "0")
_DIRECTIONS = (
    dict.fromkeys((*_NO, "b", "both", "reversible", "alternating"), 0)
    | dict.fromkeys(("yes", "y", "true", "t", "1", "ft", "forward"), 1)
    | dict.fromkeys(("-1", "tf", "reverse", "backward"), -1)
)
_GEOFABRIK_DIRECTIONS = {"f": 1, "t": -1}
"""In a column with B for both, F and T mean forward and backward, not false and true."""


class VectorLayer(NamedTuple):
    """A table with a geometry, in longitude and latitude, for each row."""

    shapes: Array
    table: pl.DataFrame

    def text(self, *names: str) -> pl.Series:
        """The first of these columns that the layer has, whatever its case and punctuation.

        The values are text, with null for a blank; all are null if there is no such column.
        """
        columns = {_normalised(column.name): column for column in self.table}
        for column in (columns.get(_normalised(name)) for name in names):
            if column is None or column.dtype.is_nested() or column.dtype == pl.Binary:
                continue
            if column.dtype.is_float():  # whole numbers with gaps are saved as floats
                return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
            return column.cast(pl.String).str.strip_chars().replace("", None)
        return pl.repeat(None, len(self.shapes), dtype=pl.String, eager=True)

    def has(self, name: str) -> bool:
        return _normalised(name) in map(_normalised, self.table.columns)

    @property
    def from_osm(self) -> bool:
        """Whether it has a column that is typical of OpenStreetMap exports."""
        return any(map(self.has, ("osm_id", "osm_way_id", "highway", "fclass", "amenity")))


def read_layer(path: Path, what: str, kinds: tuple[str, ...]) -> VectorLayer:
    """Read the one layer of a file that has these geometry types, such as LineString."""
    try:
        return as_layer(_open(path, what, kinds), path, what, kinds)
    except _READ_ERRORS as error:
        raise InputError(f"Cannot read {path} as a layer of {what}: {error}") from error


def as_layer(opened: TableBatches, path: object, what: str, kinds: tuple[str, ...]) -> VectorLayer:
    """The rows of a table that have these geometry types. `path` names it in messages."""
    types = [
        shapely.GeometryType[(multi + kind).upper()] for kind in kinds for multi in ("", "multi")
    ]
    table, crs = opened.whole(), opened.crs
    if table.schema.get("geometry") != pl.Binary:
        raise InputError(f"{path} holds no {what} (GeoParquet must have them as WKB).")
    shapes = from_wkb(table["geometry"], path, "ignore")
    kept = np.isin(shapely.get_type_id(shapes), types) & ~shapely.is_empty(shapes)
    if not kept.any():
        raise InputError(f"{path} holds no {what}.")
    return VectorLayer(_in_degrees(shapes[kept], crs, path), table.filter(kept))


def prepare_lines(path: Path, profile: Profile) -> PreparedMap:
    """Prepare the road network of a line layer."""
    layer = read_layer(path, "lines", ("LineString",))
    parts, feature = shapely.get_parts(layer.shapes, return_index=True)
    feature, parts = feature[~shapely.is_empty(parts)], parts[~shapely.is_empty(parts)]
    offsets = ragged.offsets_from(shapely.get_num_coordinates(parts))
    x, y = np.rint(shapely.get_coordinates(parts) * UNITS_PER_DEGREE).astype(np.int64).T
    node = (x << 32) + y
    table = _tags(layer, path)[feature].with_columns(
        **_shape_keys(offsets, node), row=pl.row_index()
    )
    table = road_tags.road_table(_without_duplicates(table), profile)
    table = table.with_columns(highway=pl.col("given_class"), way_id=pl.coalesce("way_id", "shape"))

    offsets, vertices = ragged.take(offsets, table["row"].to_numpy())
    pieces = split_ways(
        RoadWays(
            table.drop("given_class", "shape", "row"),
            offsets,
            node[vertices],
            x[vertices] / UNITS_PER_DEGREE,
            y[vertices] / UNITS_PER_DEGREE,
            signal=np.zeros((len(vertices), 2), bool),
            barrier=np.zeros(len(vertices), bool),
            outside=WayNodes.of(table.clear(), offsets[:1], node[:0]),
        )
    )
    tables = {name: schema.to_frame() for name, schema in SURROUNDINGS.items()}
    box = Box.of(x / UNITS_PER_DEGREE, y / UNITS_PER_DEGREE)
    network = with_bans(pieces)._replace(node_id=node[:0])
    return PreparedMap(network, {"pieces": pieces.table, **tables}, box, layer.from_osm)


def with_pois(prepared: PreparedMap, path: Path) -> PreparedMap:
    """Add a layer of points or polygons to a map's `pois`."""
    layer = read_layer(path, "points or areas", ("Point", "Polygon"))
    pois = pl.concat([prepared.tables["pois"], _pois(layer)])
    return prepared._replace(
        tables=prepared.tables | {"pois": pois}, from_osm=prepared.from_osm or layer.from_osm
    )


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _open(path: Path, what: str, kinds: tuple[str, ...]) -> TableBatches:
    if path.suffix.lower().endswith("parquet"):
        return open_parquet(path, reached=lambda _: None)
    layers = list_layers(path, str(path))
    suitable = [layer for layer in layers if any(wanted in layer.kind for wanted in kinds)]
    suitable = suitable or [layer for layer in layers if layer.kind == "Unknown"]
    if not suitable:
        raise InputError(f"{path} holds no {what}.")
    if len(suitable) > 1:
        raise InputError(
            f"{path} has several layers of {what} ({', '.join(layer.name for layer in suitable)}); "
            "save the one to use in a file of its own."
        )
    return open_source(suitable[0], path, str(path))


def _in_degrees(shapes: Array, crs: str | None, path: object) -> Array:
    if crs:
        transformer = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
        shapes = shapely.transform(shapes, transformer.transform, interleaved=False)
    if not (np.abs(shapely.get_coordinates(shapes)) <= [180, 90]).all():
        raise InputError(
            f"The coordinates in {path} are not degrees, and it does not name the right coordinate "
            "system. Save it again with one (for a shapefile, keep its .prj file beside it)."
        )
    return shapes


def _pois(layer: VectorLayer) -> pl.DataFrame:
    lon, lat = shapely.get_coordinates(shapely.point_on_surface(layer.shapes)).T
    street = pl.lit(layer.text("address", "addr:street", "street"))
    return (
        point_columns(lon, lat)
        .with_columns(
            name=layer.text("name", "title", "label"),
            name_en=layer.text("name:en"),
            category=pl.coalesce(
                *(layer.text(name) for name in _CATEGORY_COLUMNS), pl.lit("place")
            ),
            address=address(street, pl.lit(layer.text("housenumber", "addr:housenumber"))),
        )
        .select(SURROUNDINGS["pois"].names())
    )


def _tags(layer: VectorLayer, path: Path) -> pl.DataFrame:
    table = pl.DataFrame({key: layer.text(key) for key in road_tags.ROAD_KEYS if key != "area"})
    given_class = layer.text(*_CLASS_COLUMNS)
    # Geofabrik's shapefiles write track_grade1 and so on.
    plain = given_class.str.to_lowercase().str.replace_all(" ", "_").str.replace(r"_grade\d$", "")
    highway = pl.lit(plain.replace("local", "residential"))
    known = highway.is_in([*road_tags.HIGHWAYS, *_NOT_ROADS])
    return table.with_columns(
        pl.col("bridge", "tunnel").str.to_lowercase().replace(_NO, "no"),
        way_id=_without_placeholder_ids(layer.text(*_ID_COLUMNS).cast(pl.Int64, strict=False)),
        given_class=given_class,
        highway=pl.when(known).then(highway).otherwise(pl.lit("road")),
        name=layer.text(*_NAME_COLUMNS),
        maxspeed=pl.coalesce(layer.text(*_KMH_COLUMNS), layer.text(*_MPH_COLUMNS) + " mph"),
        area=pl.lit(None, pl.String),
        oneway=_directions(layer, path),
    )


def _directions(layer: VectorLayer, path: Path) -> pl.Series:
    """1 for one-way along the line, -1 against it, 0 for two-way, null if not given."""
    column = layer.text(*_ONE_WAY_COLUMNS)
    values = column.str.to_lowercase()
    found = set(values.drop_nulls())
    if unknown := sorted(found - set(_DIRECTIONS)):
        raise InputError(
            f"The column {column.name!r} of {path} has the value {unknown[0]!r}; "
            "write yes, no, or -1 for one-way against the line."
        )
    meanings = _DIRECTIONS | (_GEOFABRIK_DIRECTIONS if "b" in found or layer.has("fclass") else {})
    return values.replace_strict(meanings, default=None, return_dtype=pl.Int8)


def _without_placeholder_ids(ids: pl.Series) -> pl.Series:
    """The ids, with null for a placeholder that most lines share, such as an editor's 0."""
    shared = pl.len().over("id") > max(len(ids) / 2, 1)
    return ids.to_frame("id").select(pl.when(~shared).then("id")).to_series()


def _shape_keys(offsets: Ints, node: Ints) -> dict[str, Ints]:
    """`shape`, a hash of each line that ignores its direction, and `sense`, that direction."""
    shape = np.add.reduceat(splitmix64(node), offsets[:-1]) >> (64 - ID_BITS)
    first, last = offsets[:-1], offsets[1:] - 1
    loop = node[first] == node[last]
    return {
        "shape": shape.astype(np.int64),
        "sense": np.where(node[first + loop] < node[last - loop], 1, -1),
    }


def _without_duplicates(table: pl.DataFrame) -> pl.DataFrame:
    """One row for each geometry, in an order that does not depend on the file's.

    Routing tools save a two-way street as two lines, which would form a junction at every vertex.
    """
    both_ways = (pl.col("oneway") * pl.col("sense")).n_unique().over("shape") > 1
    return (
        table.with_columns(oneway=pl.when(both_ways).then(0).otherwise("oneway").cast(pl.String))
        .sort("shape", "way_id", "sense")
        .unique("shape", keep="first", maintain_order=True)
        .drop("sense")
    )
