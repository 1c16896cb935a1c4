"""A user's own layers: road lines that meet at shared vertices, and points of interest."""

from pathlib import Path

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._core.geometry import Box
from waylore.city import rules
from waylore.city.layers import Layer, read_layer
from waylore.city.model import Profile
from waylore.city.pieces import ID_BITS, Roads, cut, scramble
from waylore.city.prepared import SURROUNDINGS, UNITS_PER_DEGREE, Prepared, address, point_columns
from waylore.errors import InputError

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
"""Beside B for both, F and T are not false and true but the end that traffic comes from."""


def prepare_lines(path: Path, profile: Profile) -> Prepared:
    """The roads of a line layer. Its columns are read as the tags of the same name would be."""
    layer = read_layer(path, "lines", ("LineString",))
    parts, feature = shapely.get_parts(layer.shapes, return_index=True)
    feature, parts = feature[~shapely.is_empty(parts)], parts[~shapely.is_empty(parts)]
    offsets = ragged.offsets_from(shapely.get_num_coordinates(parts))
    x, y = np.rint(shapely.get_coordinates(parts) * UNITS_PER_DEGREE).astype(np.int64).T
    node = (x << 32) + y
    table = _tags(layer, path)[feature].with_columns(
        **_shape_keys(offsets, node), row=pl.row_index()
    )
    table = rules.roads(_without_twins(table), profile)
    table = table.with_columns(highway=pl.col("given_class"), way_id=pl.coalesce("way_id", "shape"))

    offsets, vertices = ragged.take(offsets, table["row"].to_numpy())
    pieces = cut(
        Roads(
            table.drop("given_class", "shape", "row"),
            offsets,
            node[vertices],
            x[vertices] / UNITS_PER_DEGREE,
            y[vertices] / UNITS_PER_DEGREE,
            signal=np.zeros((len(vertices), 2), bool),
            outside_nodes=node[:0],
        )
    )
    tables = {name: schema.to_frame() for name, schema in SURROUNDINGS.items()}
    box = Box.of(x / UNITS_PER_DEGREE, y / UNITS_PER_DEGREE)
    return Prepared(pieces.network, {"pieces": pieces.table, **tables}, box, layer.from_osm)


def with_pois(prepared: Prepared, path: Path) -> Prepared:
    """A map with a layer of points or areas added to its `pois`."""
    layer = read_layer(path, "points or areas", ("Point", "Polygon"))
    pois = pl.concat([prepared.tables["pois"], _pois(layer)])
    return prepared._replace(
        tables=prepared.tables | {"pois": pois}, from_osm=prepared.from_osm or layer.from_osm
    )


def _pois(layer: Layer) -> pl.DataFrame:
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


def _tags(layer: Layer, path: Path) -> pl.DataFrame:
    table = pl.DataFrame({key: layer.text(key) for key in rules.ROAD_KEYS if key != "area"})
    given_class = layer.text(*_CLASS_COLUMNS)
    # Geofabrik's shapefiles write track_grade1 and so on.
    plain = given_class.str.to_lowercase().str.replace_all(" ", "_").str.replace(r"_grade\d$", "")
    highway = pl.lit(plain.replace("local", "residential"))
    known = highway.is_in([*rules.HIGHWAYS, *_NOT_ROADS])
    return table.with_columns(
        pl.col("bridge", "tunnel").str.to_lowercase().replace(_NO, "no"),
        way_id=_own_ids(layer.text(*_ID_COLUMNS).cast(pl.Int64, strict=False)),
        given_class=given_class,
        highway=pl.when(known).then(highway).otherwise(pl.lit("road")),
        name=layer.text(*_NAME_COLUMNS),
        maxspeed=pl.coalesce(layer.text(*_KMH_COLUMNS), layer.text(*_MPH_COLUMNS) + " mph"),
        area=pl.lit(None, pl.String),
        oneway=_directions(layer, path),
    )


def _directions(layer: Layer, path: Path) -> pl.Series:
    """1, -1, 0, or null where the layer does not say."""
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


def _own_ids(ids: pl.Series) -> pl.Series:
    """Without a value that most lines share, such as the 0 with which an editor fills a column."""
    shared = pl.len().over("id") > max(len(ids) / 2, 1)
    return ids.to_frame("id").select(pl.when(~shared).then("id")).to_series()


def _shape_keys(offsets: Ints, node: Ints) -> dict[str, Ints]:
    """A number for each line's `shape`, whichever way it is drawn, and that way as `sense`."""
    shape = np.add.reduceat(scramble(node), offsets[:-1]) >> (64 - ID_BITS)
    first, last = offsets[:-1], offsets[1:] - 1
    loop = node[first] == node[last]
    return {
        "shape": shape.astype(np.int64),
        "sense": np.where(node[first + loop] < node[last - loop], 1, -1),
    }


def _without_twins(table: pl.DataFrame) -> pl.DataFrame:
    """One row for each shape, in an order that the file's own does not affect.

    Routing tools save a two-way street as two lines. Left so, they would meet at every vertex.
    """
    both_ways = (pl.col("oneway") * pl.col("sense")).n_unique().over("shape") > 1
    return (
        table.with_columns(oneway=pl.when(both_ways).then(0).otherwise("oneway").cast(pl.String))
        .sort("shape", "way_id", "sense")
        .unique("shape", keep="first", maintain_order=True)
        .drop("sense")
    )
