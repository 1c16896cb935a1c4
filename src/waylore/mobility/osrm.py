"""OSRM's segment-speed file: a speed for each pair of consecutive nodes, in one direction."""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._io.files import PathLike, whole_file
from waylore.city import City
from waylore.city.model import Access, MapSource, SegmentFlag
from waylore.city.reading import read_way_nodes
from waylore.errors import InputError
from waylore.mobility.speeds import road_columns
from waylore.mobility.undriven import DrivenTotals, predicted_speeds_mps

_LEAST_KMH = 1.0
"""OSRM closes a road whose speed is 0."""


def osm_source(city: City) -> MapSource:
    """The file that has the city's node ids; an error if there is none."""
    if city.source is None or not city.from_osm:
        raise InputError(
            "OSRM names roads by their nodes' ids, so `osrm=` needs the OpenStreetMap file that "
            "OSRM itself is built from as `city=`."
        )
    return city.source


def node_speeds(speeds: pl.DataFrame, city: City) -> pl.DataFrame:
    """Each pair of nodes, with its speed, road and line, from an ungrouped `summarise`."""
    network, kmh = city.network, _with_unobserved(speeds, city)
    usable = (network.access != Access.WRONG_WAY) & ~city.flagged(SegmentFlag.CONNECTOR)
    segment = np.flatnonzero(np.isfinite(kmh) & usable)
    first = network.vertex_offsets[segment >> 1]
    offsets, vertex = ragged.spans(first, network.vertex_offsets[(segment >> 1) + 1] - first - 1)
    segment = segment[ragged.owners(offsets)]
    steps = pl.DataFrame(
        {
            "segment": segment,
            "vertex": vertex,
            "way_id": city.way_ids[segment],
            "lon": network.lon[vertex],
            "lat": network.lat[vertex],
            "next_lon": network.lon[vertex + 1],
            "next_lat": network.lat[vertex + 1],
            "backward": segment & 1 == 1,
            "speed_kmh": np.maximum(kmh[segment], _LEAST_KMH).round(1),
            "observed": np.isin(segment, speeds["segment"].to_numpy()),
        }
    )
    nodes = read_way_nodes(osm_source(city), city.profile)
    pairs = nodes.with_columns(pl.all().shift(-1).name.prefix("next_")).filter(
        pl.col("way_id") == pl.col("next_way_id"), pl.min_horizontal("node", "next_node") > 0
    )
    table = (
        steps.join(pairs, ["way_id", "lon", "lat", "next_lon", "next_lat"])
        .select(
            from_node=pl.when("backward").then("next_node").otherwise("node"),
            to_node=pl.when("backward").then("node").otherwise("next_node"),
            speed_kmh="speed_kmh",
            observed="observed",
            segment="segment",
            vertex="vertex",
        )
        .sort("from_node", "to_node", "observed", "speed_kmh", "segment")
        .unique(["from_node", "to_node"], keep="last", maintain_order=True)  # ways may overlap
    )
    segment, vertex = table["segment"].to_numpy(), table["vertex"].to_numpy()
    roads = road_columns(city, segment).with_columns(_lines(city, vertex, segment & 1))
    return table.drop("segment", "vertex").hstack(roads)


def write_speed_file(table: pl.DataFrame, path: PathLike) -> None:
    """Write `node_speeds` as OSRM reads them: three columns and no header."""
    with whole_file(path) as staged:
        table.select("from_node", "to_node", "speed_kmh").write_csv(staged, include_header=False)


def _lines(city: City, vertex: Ints, backward: Ints) -> pl.Series:
    """The WKB of the step from each vertex to the next, in the direction of travel."""
    import shapely

    ends = np.column_stack([vertex + backward, vertex + 1 - backward])
    lines = shapely.linestrings(np.stack([city.network.lon[ends], city.network.lat[ends]], axis=-1))
    return pl.Series("geometry", shapely.to_wkb(lines).tolist(), pl.Binary)


def _with_unobserved(speeds: pl.DataFrame, city: City) -> Floats:
    """Each segment's observed or predicted speed; NaN far from any that was observed.

    A road left at OSRM's own speed would draw routes off the observed roads around it.
    """
    driven = DrivenTotals(*(speeds[name].to_numpy() for name in DrivenTotals._fields))
    kmh = 3.6 * predicted_speeds_mps(city, driven)
    kmh[driven.segment] = speeds["speed_kmh"].to_numpy()
    return kmh
