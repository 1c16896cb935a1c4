"""Prepares a map from an OpenStreetMap file: its roads, turn restrictions and surroundings."""

from pathlib import Path

import numpy as np
import polars as pl

from waylore._io.files import temporary_file
from waylore.city.area import ROUNDING_CELLS, Area
from waylore.city.bans import with_bans
from waylore.city.model import Profile
from waylore.city.osm.access import BARRIER_KEYS, is_blocking
from waylore.city.osm.extract import OsmExtract, TagFilter, read_extract, sample_cells
from waylore.city.osm.pbf import OsmFormatError
from waylore.city.osm.restrictions import RESTRICTION_KEYS, find_restrictions
from waylore.city.osm.road_tags import ROAD_KEYS, WAY_KEYS, road_table
from waylore.city.osm.squares import with_crossings
from waylore.city.osm.surroundings import DETAIL_KEYS, MAIN_KEYS, find_surroundings
from waylore.city.osm.xml import convert_xml
from waylore.city.preparation import PreparedMap, RoadWays, WayNodes, flatten_lists, split_ways
from waylore.errors import InputError

_AFFORDABLE_NODES = 3_000_000
"""About 25 MB of PBF. Twice as many are worth it if they are all the rest of the file."""
_MARGINS = [ROUNDING_CELLS << doubling for doubling in range(6)]
"""In cells: from 7 to 220 km."""
_SIGNAL_DIRECTION = "traffic_signals:direction"
_TAG_FILTER = TagFilter(
    (*WAY_KEYS, *RESTRICTION_KEYS, *MAIN_KEYS),
    (*ROAD_KEYS, *DETAIL_KEYS, *BARRIER_KEYS, _SIGNAL_DIRECTION, "except"),
    node_keys=["barrier"],
)


def prepare_osm(path: Path, area: Area, profile: Profile) -> PreparedMap:
    """Prepare everything in the file that reaches into the area."""
    try:
        extract = _read(path, area)
    except OsmFormatError as error:
        raise InputError(
            f"Cannot read {path} as an OpenStreetMap extract: {error}. Download or export it again."
        ) from error
    pieces = split_ways(_roads(extract, profile))
    network = with_bans(pieces, *find_restrictions(extract.relations, pieces, profile))
    tables = {"pieces": pieces.table, **find_surroundings(extract, area)}
    return PreparedMap(network, tables, extract.box)


def affordable_area(path: Path, area: Area) -> Area:
    """The area with as wide a margin as adds few enough nodes, for the cache to serve later runs.

    Any area costs a scan of the whole file, so a margin is far cheaper than another reading.
    """
    if path.suffix.lower() != ".pbf":
        return Area.everywhere()  # its text takes longer to convert than all of it to prepare
    try:
        cells, nodes_each = sample_cells(path)
    except OsmFormatError:  # the reading itself reports it
        return area
    outside = cells[~area.holds(cells)]
    if len(outside) * nodes_each <= 2 * _AFFORDABLE_NODES:
        return Area.everywhere()
    for wider in map(area.grown, reversed(_MARGINS)):
        if wider.holds(outside).sum() * nodes_each <= _AFFORDABLE_NODES:
            return wider
    return area


def way_nodes(path: Path, area: Area, profile: Profile) -> pl.DataFrame:
    """`way_id`, `node`, `lon` and `lat` along each road. A prepared map does not keep node ids."""
    roads = _roads(_read(path, area), profile)
    way_id = np.repeat(roads.table["way_id"].to_numpy(), np.diff(roads.offsets))
    return pl.DataFrame({"way_id": way_id, "node": roads.node, "lon": roads.lon, "lat": roads.lat})


def _read(path: Path, area: Area) -> OsmExtract:
    """Read the area's elements. XML is first converted to a temporary PBF file."""
    if path.suffix.lower() == ".pbf":
        return read_extract(path, area, _TAG_FILTER)
    with temporary_file("map.osm.pbf") as converted:
        convert_xml(path, converted)
        return read_extract(converted, area, _TAG_FILTER)


def _roads(extract: OsmExtract, profile: Profile) -> RoadWays:
    ways = [extract.ways.with_tags(WAY_KEYS, ROAD_KEYS).with_columns(outside=False)]
    if len(extract.neighbours.table):
        ways.append(extract.neighbours.with_tags(WAY_KEYS, ROAD_KEYS).with_columns(outside=True))
    table = road_table(pl.concat(ways), profile)
    neighbours, table = table.filter("outside"), table.filter(outside=False)
    outside = WayNodes.of(neighbours, *flatten_lists(neighbours["nodes"]))
    table = with_crossings(table, outside.node, extract)
    offsets, node = flatten_lists(table["nodes"])
    barriers = extract.nodes.with_tags(["barrier"], BARRIER_KEYS).filter(is_blocking(profile))
    signals = extract.nodes.with_tags(["highway"], [_SIGNAL_DIRECTION]).filter(
        highway="traffic_signals"
    )
    facing = [
        np.isin(node, signals.filter(pl.col(_SIGNAL_DIRECTION).ne_missing(other))["id"].to_numpy())
        for other in ("backward", "forward")
    ]
    return RoadWays(
        table.drop("nodes", "outside").rename({"id": "way_id"}),
        offsets,
        node,
        *extract.locate(node),
        signal=np.column_stack(facing),
        barrier=pl.Series(node).is_in(barriers["id"].implode()).to_numpy(),
        outside=outside,
    )
