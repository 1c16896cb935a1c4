"""What stands around the roads: places, signals, stops, railways and land."""

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array
from waylore.city.area import Area, cells_at
from waylore.city.extract import Extract, flattened
from waylore.city.pbf import WAY
from waylore.city.prepared import SURROUNDINGS, address, point_columns
from waylore.city.shores import Streets, clipped_water, find_sea
from waylore.city.sieve import find

POI_KEYS = ("amenity", "shop", "tourism", "leisure", "office", "healthcare", "craft", "historic")
MAIN_KEYS = (
    *POI_KEYS,
    *("aeroway", "railway", "public_transport", "landuse", "natural", "waterway"),
)
DETAIL_KEYS = ("name", "name:en", "addr:street", "addr:place", "addr:housenumber", "highway", "bus")

_STREET_FURNITURE = [
    *("bench", "bicycle_parking", "clock", "drinking_water", "grit_bin", "motorcycle_parking"),
    *("parking_entrance", "parking_space", "picnic_table", "post_box", "recycling", "shelter"),
    *("telephone", "vending_machine", "waste_basket", "waste_disposal"),
]
"""Nobody's destination, unless it has a name."""
_STATIONS = ["station", "halt", "tram_stop"]
_TRACKS = ["rail", "light_rail", "subway", "tram", "narrow_gauge", "funicular", "monorail"]
_PARKS = ["park", "garden", "nature_reserve", "golf_course", "pitch", "playground", "common"]
_NATURE = ["wood", "scrub", "heath", "grassland", "wetland", "beach", "sand"]


def find_surroundings(extract: Extract, area: Area) -> dict[str, pl.DataFrame]:
    """The tables of `SURROUNDINGS`."""
    nodes = extract.nodes.having([*MAIN_KEYS, "highway"], DETAIL_KEYS)
    ways = extract.ways.having(MAIN_KEYS, DETAIL_KEYS)
    lon, lat = extract.locate(nodes["id"].to_numpy())
    nodes = _described(nodes).with_columns(point_columns(lon, lat))
    streets = Streets(extract)
    areas = _areas(extract, ways, streets)
    sea = _sea(extract, ways.filter(natural="coastline"), area, streets)
    places = pl.concat([nodes, areas], how="diagonal")
    tables = {
        "pois": places.drop_nulls("category"),
        "signals": nodes.filter("is_signal"),
        "stops": places.drop_nulls("stop").rename({"stop": "kind"}),
        "rail": _rail(extract, ways.filter(pl.col("railway").is_in(_TRACKS))),
        "land": pl.concat([areas.drop_nulls("land").rename({"land": "kind"}), sea], how="diagonal"),
    }
    return {name: tables[name].select(schema.names()) for name, schema in SURROUNDINGS.items()}


def _described(elements: pl.DataFrame) -> pl.DataFrame:
    """What each element is, in columns that are null where it is no such thing."""
    railway, name = pl.col("railway"), pl.col("name")
    category = pl.coalesce(
        *(
            pl.when(pl.col(key) == "yes").then(pl.lit(key)).when(pl.col(key) != "no").then(key)
            for key in POI_KEYS
        ),
        pl.when(pl.col("aeroway").is_in(["aerodrome", "terminal"])).then(pl.lit("airport")),
        pl.when(railway.is_in(["station", "halt"])).then(pl.lit("station")),
    )
    is_bus_stop = (
        (pl.col("highway") == "bus_stop")
        | (pl.col("amenity") == "bus_station")
        | (pl.col("public_transport") == "platform") & (pl.col("bus") == "yes")
    )
    is_water = (
        (pl.col("natural") == "water")
        | pl.col("waterway").is_in(["riverbank", "dock"])
        | pl.col("landuse").is_in(["reservoir", "basin"])
    )
    return elements.select(
        name,
        name_en="name:en",
        category=pl.when(name.is_not_null() | ~category.is_in(_STREET_FURNITURE)).then(category),
        address=address(pl.coalesce("addr:street", "addr:place"), pl.col("addr:housenumber")),
        is_signal=pl.col("highway") == "traffic_signals",
        stop=pl.when(railway.is_in(_STATIONS))
        .then(pl.lit("rail"))
        .when(is_bus_stop)
        .then(pl.lit("bus")),
        land=pl.coalesce(
            pl.when(is_water).then(pl.lit("water")),
            pl.when(pl.col("leisure").is_in(_PARKS)).then(pl.lit("park")),
            "landuse",
            pl.when(pl.col("natural").is_in(_NATURE)).then("natural"),
        ),
    )


def _areas(extract: Extract, ways: pl.DataFrame, streets: Streets) -> pl.DataFrame:
    """Closed ways and multipolygons that are places or land, each with a point inside it."""
    wanted = pl.any_horizontal(pl.col("category", "stop", "land").is_not_null())
    closed = ways.filter(pl.col("nodes").list.first() == pl.col("nodes").list.last())
    rings = _described(closed).with_columns(closed["nodes"]).filter(wanted)
    relations = extract.relations.having(MAIN_KEYS, [*DETAIL_KEYS, "type"])
    relations = relations.filter(type="multipolygon")
    multipolygons = _described(relations).with_columns(relations["members"]).filter(wanted)
    shapes = np.concatenate(
        [_filled(extract.lines(rings["nodes"])), _assembled(extract, multipolygons, streets)]
    )
    kept = shapely.area(shapes) > 0
    inside = shapely.get_coordinates(shapely.point_on_surface(shapes[kept]))
    table = pl.concat([rings.drop("nodes"), multipolygons.drop("members")]).filter(kept)
    return table.with_columns(*_shape_columns(shapes[kept]), lon=inside[:, 0], lat=inside[:, 1])


def _filled(lines: Array) -> Array:
    """The area inside each line. One that the extract clips is closed straight across."""
    points, line = shapely.get_coordinates(lines, return_index=True)
    enough = (shapely.get_num_points(lines) >= 4)[line]
    rings = np.full(len(lines), None)
    if enough.any():
        shapely.linearrings(points[enough], indices=line[enough], out=rings)
    shapes = shapely.polygons(rings)
    crossed = ~shapely.is_valid(shapes)
    shapes[crossed] = shapely.make_valid(shapes[crossed], method="structure", keep_collapsed=False)
    return np.asarray(shapes)


def _assembled(extract: Extract, multipolygons: pl.DataFrame, streets: Streets) -> Array:
    """The area of each multipolygon: what lies inside an odd number of its rings."""
    members = multipolygons["members"]
    table = members.to_frame().with_row_index("relation").explode("members").unnest("members")
    table = table.filter(type=WAY).unique(["relation", "ref"], maintain_order=True)
    rows, found = find(extract.ways.table["id"].to_numpy(), table["ref"].to_numpy())
    lines = extract.lines(extract.ways.table["nodes"].gather(rows[found]))
    offsets = np.searchsorted(table["relation"].to_numpy()[found], np.arange(len(members) + 1))
    shapes = np.full(len(members), None)
    for relation in range(len(members)):
        outline = shapely.multilinestrings(lines[offsets[relation] : offsets[relation + 1]])
        if outline.is_empty:
            continue
        # An outline with a stretch missing could be filled on the wrong side, so it is left out,
        # unless it is water: there the streets can tell.
        if outline.boundary.is_empty:
            shapes[relation] = shapely.build_area(shapely.node(outline))
        elif multipolygons["land"][relation] == "water":
            shapes[relation] = clipped_water(outline, streets)
    return shapes


def _sea(extract: Extract, coastline: pl.DataFrame, area: Area, streets: Streets) -> pl.DataFrame:
    """Rows for `land`. The coast is broken, not bridged, where the file lacks its nodes."""
    offsets, node = flattened(coastline["nodes"])
    missing = np.isnan(extract.locate(node)[0])
    runs = pl.DataFrame({"node": node, "run": ragged.owners(offsets) + np.cumsum(missing)})
    coast = extract.lines(runs.group_by("run", maintain_order=True).agg("node")["node"])
    coast = coast[shapely.length(coast) > 0]
    if extract.box is None or not len(coast):
        return SURROUNDINGS["land"].to_frame()
    tiles, cells = find_sea(coast, extract.box, area, streets)
    columns = {"geometry": shapely.to_wkb(tiles).tolist(), "cells": cells.tolist()}
    columns |= {"kind": ["water"] * len(tiles), "name": [None] * len(tiles)}
    return pl.DataFrame(columns, SURROUNDINGS["land"])


def _rail(extract: Extract, ways: pl.DataFrame) -> pl.DataFrame:
    lines = extract.lines(ways["nodes"])
    kept = shapely.is_geometry(lines)
    return pl.DataFrame([ways["railway"].filter(kept).alias("kind"), *_shape_columns(lines[kept])])


def _shape_columns(shapes: Array) -> list[pl.Series]:
    """`geometry` and `cells`."""
    points, shape = shapely.get_coordinates(shapes, return_index=True)
    vertices = pl.DataFrame({"shape": shape, "cells": cells_at(points[:, 0], points[:, 1])})
    cells = vertices.group_by("shape", maintain_order=True).agg(pl.col("cells").unique())["cells"]
    return [pl.Series("geometry", shapely.to_wkb(shapes).tolist(), pl.Binary), cells]
