"""What surrounds the roads: POIs, signals, stops, railways, land use and water.

The sea is built from the coastline. An extract usually clips the coastline, and the outlines of
wide rivers and lakes. Closing such an outline is a guess, and a wrong guess floods a town, so each
result is checked against the streets and doubtful water is left out.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import Box
from waylore.city.area import CELLS_PER_DEGREE, ROUNDING_CELLS, UNITS_PER_DEGREE, Area, cells_at
from waylore.city.osm.extract import OsmExtract, search_sorted
from waylore.city.osm.pbf import WAY
from waylore.city.osm.road_tags import HIGHWAYS, OPEN
from waylore.city.preparation import SURROUNDINGS, address, flatten_lists, point_columns

_POI_KEYS = ("amenity", "shop", "tourism", "leisure", "office", "healthcare", "craft", "historic")
MAIN_KEYS = (
    *_POI_KEYS,
    *("aeroway", "railway", "public_transport", "landuse", "natural", "waterway"),
)
DETAIL_KEYS = ("name", "name:en", "addr:street", "addr:place", "addr:housenumber", "highway", "bus")

_STREET_FURNITURE = [
    *("bench", "bicycle_parking", "clock", "drinking_water", "grit_bin", "motorcycle_parking"),
    *("parking_entrance", "parking_space", "picnic_table", "post_box", "recycling", "shelter"),
    *("telephone", "vending_machine", "waste_basket", "waste_disposal"),
]
"""These are POIs only if they have a name."""
_STATIONS = ["station", "halt", "tram_stop"]
_RAILWAYS = ["rail", "light_rail", "subway", "tram", "narrow_gauge", "funicular", "monorail"]
_PARKS = ["park", "garden", "nature_reserve", "golf_course", "pitch", "playground", "common"]
_NATURE = ["wood", "scrub", "heath", "grassland", "wetland", "beach", "sand"]

_TILE = ROUNDING_CELLS / CELLS_PER_DEGREE
"""The sea is cut into the tiles that maps are prepared in, so that a crop does not change it."""
_OFFSHORE_TILES = 4
_ERROR_SHARE = 0.02
"""The share of streets in the water, or of coastline drawn backwards, allowed as map errors."""
_ISLAND_STREETS = 5
_MAX_CHORD_SHARE = 0.5
"""The longest total of the chords that close an outline, as a share of the outline's length."""
_STREETS = [
    name for name, way in HIGHWAYS.items() if way.car == OPEN and way.road_class != "service"
]


class _StreetIndex:
    """A spatial index of the public roads that must be on land: all but bridges and tunnels."""

    def __init__(self, extract: OsmExtract) -> None:
        self._extract = extract

    @cached_property
    def _lines(self) -> Any:
        ways = self._extract.ways.with_tags(["highway"], ["bridge", "tunnel"]).filter(
            pl.col("highway").is_in(_STREETS), pl.col("bridge", "tunnel").fill_null("no") == "no"
        )
        return shapely.STRtree(self._extract.lines(ways["nodes"]))

    @cached_property
    def _midpoints(self) -> Any:
        lines = self._lines.geometries
        return shapely.STRtree(shapely.line_interpolate_point(lines, 0.5, normalized=True))

    def __len__(self) -> int:
        return len(self._lines)

    def inside(self, areas: Array) -> Ints:
        return _counts(self._midpoints, areas, "contains")

    def crossing(self, lines: Array) -> Ints:
        return _counts(self._lines, lines, "intersects")


def find_surroundings(extract: OsmExtract, area: Area) -> dict[str, pl.DataFrame]:
    """Build the tables of `SURROUNDINGS`."""
    nodes = extract.nodes.with_tags([*MAIN_KEYS, "highway"], DETAIL_KEYS)
    ways = extract.ways.with_tags(MAIN_KEYS, DETAIL_KEYS)
    lon, lat = extract.locate(nodes["id"].to_numpy())
    nodes = _classify(nodes).with_columns(point_columns(lon, lat))
    streets = _StreetIndex(extract)
    areas = _areas(extract, ways, streets)
    sea = _sea(extract, ways.filter(natural="coastline"), area, streets)
    places = pl.concat([nodes, areas], how="diagonal")
    tables = {
        "pois": places.drop_nulls("category"),
        "signals": nodes.filter("is_signal"),
        "stops": places.drop_nulls("stop").rename({"stop": "kind"}),
        "rail": _rail(extract, ways.filter(pl.col("railway").is_in(_RAILWAYS))),
        "land": pl.concat([areas.drop_nulls("land").rename({"land": "kind"}), sea], how="diagonal"),
    }
    return {name: tables[name].select(schema.names()) for name, schema in SURROUNDINGS.items()}


def _classify(elements: pl.DataFrame) -> pl.DataFrame:
    """Classify each element by its tags. A column is null where it does not apply."""
    railway, name = pl.col("railway"), pl.col("name")
    category = pl.coalesce(
        *(
            pl.when(pl.col(key) == "yes").then(pl.lit(key)).when(pl.col(key) != "no").then(key)
            for key in _POI_KEYS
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


def _areas(extract: OsmExtract, ways: pl.DataFrame, streets: _StreetIndex) -> pl.DataFrame:
    """Closed ways and multipolygons that are places or land, each with a point inside it."""
    wanted = pl.any_horizontal(pl.col("category", "stop", "land").is_not_null())
    closed = ways.filter(pl.col("nodes").list.first() == pl.col("nodes").list.last())
    rings = _classify(closed).with_columns(closed["nodes"]).filter(wanted)
    relations = extract.relations.with_tags(MAIN_KEYS, [*DETAIL_KEYS, "type"])
    relations = relations.filter(type="multipolygon")
    multipolygons = _classify(relations).with_columns(relations["members"]).filter(wanted)
    shapes = np.concatenate(
        [
            _ring_polygons(extract.lines(rings["nodes"])),
            _multipolygons(extract, multipolygons, streets),
        ]
    )
    kept = shapely.area(shapes) > 0
    inside = shapely.get_coordinates(shapely.point_on_surface(shapes[kept]))
    table = pl.concat([rings.drop("nodes"), multipolygons.drop("members")]).filter(kept)
    return table.with_columns(*_shape_columns(shapes[kept]), lon=inside[:, 0], lat=inside[:, 1])


def _ring_polygons(lines: Array) -> Array:
    """The polygon inside each ring. A clipped ring is closed with a straight line."""
    points, line = shapely.get_coordinates(lines, return_index=True)
    enough = (shapely.get_num_points(lines) >= 4)[line]
    rings = np.full(len(lines), None)
    if enough.any():
        shapely.linearrings(points[enough], indices=line[enough], out=rings)
    shapes = shapely.polygons(rings)
    crossed = ~shapely.is_valid(shapes)
    shapes[crossed] = shapely.make_valid(shapes[crossed], method="structure", keep_collapsed=False)
    return np.asarray(shapes)


def _multipolygons(
    extract: OsmExtract, multipolygons: pl.DataFrame, streets: _StreetIndex
) -> Array:
    """The area of each multipolygon, by the even-odd rule."""
    members = multipolygons["members"]
    table = members.to_frame().with_row_index("relation").explode("members").unnest("members")
    table = table.filter(type=WAY).unique(["relation", "ref"], maintain_order=True)
    rows, found = search_sorted(extract.ways.table["id"].to_numpy(), table["ref"].to_numpy())
    lines = extract.lines(extract.ways.table["nodes"].gather(rows[found]))
    offsets = np.searchsorted(table["relation"].to_numpy()[found], np.arange(len(members) + 1))
    shapes = np.full(len(members), None)
    for relation in range(len(members)):
        outline = shapely.multilinestrings(lines[offsets[relation] : offsets[relation + 1]])
        if outline.is_empty:
            continue
        # An incomplete outline could be filled on the wrong side, so it is left out, unless it is
        # water, which can be checked against the streets.
        if outline.boundary.is_empty:
            shapes[relation] = shapely.build_area(shapely.node(outline))
        elif multipolygons["land"][relation] == "water":
            shapes[relation] = _close_clipped_water(outline, streets)
    return shapes


def _close_clipped_water(outline: Any, streets: _StreetIndex) -> Any:
    """Close a clipped outline by joining mutually nearest ends. None if that is doubtful."""
    ends = shapely.get_coordinates(outline.boundary)
    gaps = np.linalg.norm(ends[:, None] - ends, axis=2)
    np.fill_diagonal(gaps, np.inf)
    partner = gaps.argmin(axis=1)
    if (partner[partner] != np.arange(len(ends))).any():
        return None
    chords = shapely.linestrings(np.stack([ends, ends[partner]], axis=1))
    chords = chords[partner > np.arange(len(ends))]
    if shapely.length(chords).sum() > _MAX_CHORD_SHARE * outline.length:
        return None
    water = shapely.build_area(shapely.union_all([outline, *chords]))
    return None if streets.inside(np.array([water]))[0] else water


def _rail(extract: OsmExtract, ways: pl.DataFrame) -> pl.DataFrame:
    lines = extract.lines(ways["nodes"])
    kept = shapely.is_geometry(lines)
    return pl.DataFrame([ways["railway"].filter(kept).alias("kind"), *_shape_columns(lines[kept])])


def _shape_columns(shapes: Array) -> list[pl.Series]:
    """The columns `geometry` and `cells`."""
    points, shape = shapely.get_coordinates(shapes, return_index=True)
    vertices = pl.DataFrame({"shape": shape, "cells": cells_at(points[:, 0], points[:, 1])})
    cells = vertices.group_by("shape", maintain_order=True).agg(pl.col("cells").unique())["cells"]
    return [pl.Series("geometry", shapely.to_wkb(shapes).tolist(), pl.Binary), cells]


def _sea(
    extract: OsmExtract, coastline: pl.DataFrame, area: Area, streets: _StreetIndex
) -> pl.DataFrame:
    """The sea as rows of `land`. The coastline is split where the file lacks its nodes."""
    offsets, node = flatten_lists(coastline["nodes"])
    missing = np.isnan(extract.locate(node)[0])
    runs = pl.DataFrame({"node": node, "run": ragged.owners(offsets) + np.cumsum(missing)})
    coast = extract.lines(runs.group_by("run", maintain_order=True).agg("node")["node"])
    coast = coast[shapely.length(coast) > 0]
    if extract.box is None or not len(coast):
        return SURROUNDINGS["land"].to_frame()
    tiles, cells = _sea_tiles(coast, extract.box, area, streets)
    columns = {"geometry": shapely.to_wkb(tiles).tolist(), "cells": cells.tolist()}
    columns |= {"kind": ["water"] * len(tiles), "name": [None] * len(tiles)}
    return pl.DataFrame(columns, SURROUNDINGS["land"])


def _sea_tiles(coast: Array, box: Box, area: Area, streets: _StreetIndex) -> tuple[Array, Ints]:
    """The sea in square tiles, and the cells of each. Land is on the left of a coastline."""
    tiles = _tiles_near(coast, area)
    frame = shapely.union_all(shapely.box(*(tiles * _TILE).T, *((tiles + 1) * _TILE).T))
    coast = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(coast), directed=True))
    loose = coast[~shapely.is_closed(coast)]
    tails, heads = (
        shapely.get_coordinates(ends[shapely.intersects(frame, ends)])
        for ends in (shapely.get_point(loose, -1), shapely.get_point(loose, 0))
    )
    links = list(_close_coastline(tails, heads, coast, box, streets))
    if len(tails) or len(heads):  # the coastline is unknown beyond the file's bounding box
        frame = frame.intersection(shapely.box(*box))
    if not frame.area:
        return coast[:0], tiles[:0]
    edges = shapely.union_all([*coast, *links, *shapely.boundary(shapely.get_parts(frame))])
    faces = shapely.get_parts(shapely.polygonize([edges]))
    faces = faces[shapely.contains(frame, shapely.point_on_surface(faces))]
    left, right = (_counts(probes, faces, "contains") for probes in _side_probes(coast))
    is_water = (left < _ERROR_SHARE * right) & (
        streets.inside(faces) <= _ERROR_SHARE * len(streets)
    )
    parts = np.array(list(_split_into_tiles(shapely.union_all(faces[is_water]), tiles)))
    # Streets in a tile's water mean an island whose coastline is missing, so the tile is dropped.
    kept = (shapely.area(parts) > 0) & (streets.inside(parts) < _ISLAND_STREETS)
    within = (np.indices((ROUNDING_CELLS,) * 2).reshape(2, 1, -1) + 0.5) / CELLS_PER_DEGREE
    return parts[kept], cells_at(*(tiles[kept].T[:, :, None] * _TILE + within))


def _tiles_near(coast: Array, area: Area) -> Ints:
    """The sorted columns and rows of the area's tiles that are near the coastline."""
    touched = np.unique(np.floor(shapely.get_coordinates(coast) / _TILE).astype(int), axis=0)
    steps = np.indices((2 * _OFFSHORE_TILES + 1,) * 2).reshape(2, -1).T - _OFFSHORE_TILES
    tiles = np.unique((touched[:, None] + steps).reshape(-1, 2), axis=0)
    tiles = tiles[(np.abs((tiles + 0.5) * _TILE) < [180, 90]).all(axis=1)]
    return np.asarray(tiles[area.holds(cells_at(*((tiles + 0.5) * _TILE).T))])


def _close_coastline(
    tails: Floats, heads: Floats, coast: Array, box: Box, streets: _StreetIndex
) -> Iterator[Any]:
    """Join each loose end to another, or to the box, by the shortest line that crosses nothing."""
    ends = np.concatenate([tails, heads])
    is_tail = np.arange(len(ends)) < len(tails)
    loose, tree = np.ones(len(ends), bool), shapely.STRtree(coast)
    west, south, east, north = box.grown(1)
    for end, (lon, lat) in enumerate(ends):
        if not loose[end]:
            continue
        others = np.flatnonzero(loose & (is_tail != is_tail[end]))
        others = others[np.argsort(np.linalg.norm(ends[others] - ends[end], axis=1))[:1]]
        goals = [*ends[others], (west, lat), (east, lat), (lon, south), (lon, north)]
        links = shapely.linestrings([[(lon, lat), goal] for goal in goals])
        clear = _counts(tree, links, "crosses") + streets.crossing(links) == 0
        if clear.any():
            best = np.where(clear, shapely.length(links), np.inf).argmin()
            loose[[end, *others[best:]]] = False
            yield links[best]


def _side_probes(coast: Array) -> list[Any]:
    """Indexes of a point just left of each coastline edge, and of one just right."""
    points, line = shapely.get_coordinates(coast, return_index=True)
    start = np.flatnonzero(line[1:] == line[:-1])
    step = points[start + 1] - points[start]
    left = step[:, ::-1] * [-1, 1] / np.linalg.norm(step, axis=1)[:, None] / UNITS_PER_DEGREE
    middle = points[start] + step / 2
    return [shapely.STRtree(shapely.points(middle + side * left)) for side in (1, -1)]


def _split_into_tiles(sea: Any, tiles: Ints) -> Iterator[Any]:
    """The sea's part in each tile. Recursive halving avoids clipping all of it for each tile."""
    bounds = shapely.box(*tiles.min(axis=0) * _TILE, *(tiles.max(axis=0) + 1) * _TILE)
    parts = shapely.get_parts(sea.intersection(bounds))
    sea = shapely.multipolygons(parts[shapely.area(parts) > 0])
    if len(tiles) == 1:
        yield shapely.normalize(shapely.set_precision(sea, 1 / UNITS_PER_DEGREE))
    else:
        for half in np.array_split(tiles, 2):
            yield from _split_into_tiles(sea, half)


def _counts(tree: Any, shapes: Array, predicate: str) -> Ints:
    return np.bincount(tree.query(shapes, predicate)[0], minlength=len(shapes))
