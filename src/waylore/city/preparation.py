"""Map preparation: ways are split into pieces at junctions, and the result is cropped to a `City`.

Segment ids and the order of pieces depend only on the ways themselves, never on the crop.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import Box, distance_m
from waylore.city.area import Area, cells_at, cells_between
from waylore.city.model import City, MapSource, Network, Profile

ID_BITS = 53
"""Ids of this size are exact as float64, as in JavaScript or a pandas column with nulls."""

_POINT = {"lon": pl.Float64(), "lat": pl.Float64()}
_CELLS = {"cells": pl.List(pl.Int32)}
SURROUNDINGS = {
    "pois": pl.Schema(
        _POINT | dict.fromkeys(["name", "name_en", "category", "address"], pl.String()) | _CELLS
    ),
    "signals": pl.Schema(_POINT | _CELLS),
    "stops": pl.Schema(_POINT | dict.fromkeys(["name", "name_en", "kind"], pl.String()) | _CELLS),
    "rail": pl.Schema({"kind": pl.String(), "geometry": pl.Binary()} | _CELLS),
    "land": pl.Schema({"kind": pl.String(), "name": pl.String(), "geometry": pl.Binary()} | _CELLS),
}
"""A `City`'s tables other than `pieces`, each with the grid cells in which a row has a vertex."""


class RoadWays(NamedTuple):
    """Whole ways, each a sequence of nodes."""

    table: pl.DataFrame
    """A row per way: `way_id`, and the columns of `road_tags.road_table`."""
    offsets: Ints
    # Per node of each way.
    node: Ints
    lon: Floats
    """NaN for a node that the map lacks."""
    lat: Floats
    signal: Bools
    """[nodes, 2]: whether a traffic signal there faces forward traffic, and backward traffic."""
    outside_nodes: Ints
    """The nodes of roads outside the area that form junctions with these."""


class RoadPieces(NamedTuple):
    """The network before turn restrictions, with each piece's attributes and end nodes."""

    network: Network
    table: pl.DataFrame
    end_nodes: Ints
    """[pieces, 2]"""


class PreparedMap(NamedTuple):
    """A map as it is cached: everything in some area, and possibly more."""

    network: Network
    tables: dict[str, pl.DataFrame]
    """`pieces` and the tables of `SURROUNDINGS`."""
    box: Box | None
    """The bounding box of the whole source file; None if it is empty."""
    from_osm: bool = True

    def crop(self, area: Area, profile: Profile, source: MapSource) -> City:
        """The city of the pieces that pass through an area, whole and in the same order."""
        kept = _passing_through(self.network, area)
        tables = {name: _rows_within(self.tables[name], area) for name in SURROUNDINGS}
        network = self.network if kept.all() else _subnetwork(self.network, kept)
        pieces = self.tables["pieces"].filter(kept)
        return City(
            profile,
            network,
            pieces,
            fingerprint=source.digests[0],
            from_osm=self.from_osm,
            source=source,
            **tables,
        )


def split_ways(roads: RoadWays) -> RoadPieces:
    """Split ways into pieces wherever they meet, end, or were clipped."""
    way, vertices = _without_repeated_nodes(roads)
    node = roads.node[vertices]
    first, last = _piece_ends(way, node, np.isfinite(roads.lon[vertices]), roads.outside_nodes)
    way, end_nodes = way[first], np.column_stack([node[first], node[last]])
    piece_id = _piece_ids(roads.table["way_id"].to_numpy()[way], end_nodes)

    # Two nodes in one place make a piece of zero length. Drop it, and merge its two junctions.
    lon, lat = roads.lon[vertices], roads.lat[vertices]
    moved = np.append(True, (lon[1:] != lon[:-1]) | (lat[1:] != lat[:-1]))
    moves = np.cumsum(moved)
    has_length = moves[last] > moves[first]
    junctions = _merge_nodes(end_nodes, end_nodes[~has_length])

    kept = np.flatnonzero(has_length)
    kept = kept[np.lexsort((piece_id[kept], _z_order(lon[first[kept]], lat[first[kept]])))]
    first, last, table = first[kept], last[kept], roads.table[way[kept]]
    offsets, members = ragged.spans(first, last - first + 1)
    distinct = moved[members]
    distinct[offsets[:-1]] = True
    offsets, members = ragged.offsets_from(moves[last] - moves[first] + 1), members[distinct]
    along_m = _along_m(offsets, lon[members], lat[members])
    source, target = _number_junctions(junctions[kept])

    def by_direction(name: str, dtype: type) -> Array:
        return (
            table.select(f"_forward_{name}", f"_backward_{name}").to_numpy().astype(dtype).ravel()
        )

    network = Network(
        vertex_offsets=offsets,
        lon=lon[members],
        lat=lat[members],
        along_m=along_m,
        segment_id=np.add.outer(2 * piece_id[kept], [0, 1]).ravel(),
        source=source,
        target=target,
        length_m=np.repeat(along_m[offsets[1:] - 1], 2),
        speed_mps=by_direction("mps", np.float32),
        road_class=np.repeat(table["_road_class"].to_numpy(), 2),
        access=by_direction("access", np.uint8),
        signals=_signal_counts(roads.signal[vertices], first, last),
        flags=np.zeros(len(source), np.uint16),
        banned_turns=np.zeros((0, 2), np.int32),
        banned_path_offsets=np.zeros(1, np.int64),
        banned_path_segments=np.zeros(0, np.int32),
    )
    return RoadPieces(network, table.select(pl.exclude("^_.*$")), end_nodes[kept])


def splitmix64(*columns: Ints) -> Array:
    """A 64-bit hash of each row, by SplitMix64's finaliser. Saved models depend on its values."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = (state ^ column.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def point_columns(lon: Floats, lat: Floats) -> pl.DataFrame:
    """A table of `lon`, `lat` and `cells`."""
    points = pl.DataFrame({"lon": lon, "lat": lat, "cells": cells_at(lon, lat)})
    return points.with_columns(pl.concat_list("cells"))


def address(street: pl.Expr, number: pl.Expr) -> pl.Expr:
    """A street with its house number, if it has one."""
    both = pl.concat_str(street, number, separator=" ", ignore_nulls=True)
    return pl.when(street.is_not_null()).then(both)


def flatten_lists(lists: pl.Series) -> tuple[Ints, Ints]:
    """A list column as offsets and items."""
    counts = lists.list.len().to_numpy()
    return ragged.offsets_from(counts), lists.filter(counts > 0).explode().to_numpy()


def _without_repeated_nodes(roads: RoadWays) -> tuple[Ints, Ints]:
    """The way and the index of each node, without consecutive duplicates."""
    way = ragged.owners(roads.offsets)
    distinct = np.ones(len(way), bool)
    distinct[1:] = (roads.node[1:] != roads.node[:-1]) | (way[1:] != way[:-1])
    return way[distinct], np.flatnonzero(distinct)


def _piece_ends(way: Ints, node: Ints, known: Bools, outside_nodes: Ints) -> tuple[Ints, Ints]:
    """The positions at which pieces start, and those at which they end."""
    shared = pl.Series(np.append(node, outside_nodes)).is_duplicated().to_numpy()[: len(node)]
    joined = (way[1:] == way[:-1]) & known[1:] & known[:-1]
    has_next, has_previous = np.append(joined, False), np.append(False, joined)
    return np.flatnonzero(has_next & (shared | ~has_previous)), np.flatnonzero(
        has_previous & (shared | ~has_next)
    )


def _piece_ids(way_id: Ints, end_nodes: Ints) -> Ints:
    # A way that loops can run between the same two nodes more than once.
    key = splitmix64(way_id, end_nodes[:, 0], end_nodes[:, 1])
    order = np.argsort(key, kind="stable")
    repeat = np.empty(len(key), np.int64)
    repeat[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
    return np.asarray(np.maximum(splitmix64(key, repeat) >> (65 - ID_BITS), 1), np.int64)


def _merge_nodes(nodes: Ints, pairs: Ints) -> Ints:
    """Replace each node by the lowest id in its connected component of `pairs`."""
    if not len(pairs):
        return nodes
    distinct, ends = np.unique(pairs, return_inverse=True)
    lowest = np.arange(len(distinct))
    while (lowest[ends[:, 0]] != lowest[ends[:, 1]]).any():
        np.minimum.at(lowest, ends, lowest[ends[:, ::-1]])
        lowest = lowest[lowest]
    merged, paired = nodes.copy(), np.isin(nodes, distinct)
    merged[paired] = distinct[lowest[np.searchsorted(distinct, nodes[paired])]]
    return merged


def _number_junctions(ends: Ints) -> tuple[Ints, Ints]:
    """Each segment's source and target junction, numbered in order of first appearance."""
    _, first_seen, inverse = np.unique(ends.ravel(), return_index=True, return_inverse=True)
    source = np.argsort(np.argsort(first_seen)).astype(np.int32)[inverse]
    return source, source.reshape(-1, 2)[:, ::-1].flatten()


def _z_order(lon: Floats, lat: Floats) -> Ints:
    """The Morton code of each point's 100 m cell. Sorting by it keeps nearby pieces together."""
    column, row = ((lon + 180) * 1024).astype(np.int64), ((lat + 90) * 1024).astype(np.int64)
    position = np.zeros(len(lon), np.int64)
    for bit in range(19):
        position |= (column & 1 << bit) << bit | (row & 1 << bit) << bit + 1
    return position


def _along_m(offsets: Ints, lon: Floats, lat: Floats) -> Floats:
    # Integer micrometres sum exactly, so a length does not depend on the pieces before it.
    step_um = np.zeros(len(lon), np.int64)
    step_um[1:] = np.ceil(distance_m(lon[:-1], lat[:-1], lon[1:], lat[1:]) * 1e6)
    total_um = np.cumsum(step_um)
    return np.asarray((total_um - np.repeat(total_um[offsets[:-1]], np.diff(offsets))) / 1e6)


def _signal_counts(signal: Bools, first: Ints, last: Ints) -> Ints:
    forward, backward = ragged.offsets_from(signal[:, 0]), ragged.offsets_from(signal[:, 1])
    counts = np.column_stack(
        [forward[last + 1] - forward[first + 1], backward[last] - backward[first]]
    )
    return np.minimum(counts, 255).astype(np.uint8).ravel()


def _rows_within(table: pl.DataFrame, area: Area) -> pl.DataFrame:
    offsets, cells = flatten_lists(table["cells"])
    return table.drop("cells").filter(ragged.sums(area.holds(cells), offsets) > 0)


def _passing_through(network: Network, area: Area) -> Bools:
    cells = cells_at(network.lon, network.lat)
    inside = area.holds(cells)
    # A long straight road may cross the area between two vertices.
    crossing = np.append(~inside[:-1] & (cells[:-1] != cells[1:]), False)
    crossing[network.vertex_offsets[1:] - 1] = False
    start = np.flatnonzero(crossing)
    offsets, between = cells_between(cells[start], cells[start + 1])
    inside[start] = ragged.sums(area.holds(between), offsets) > 0
    return ragged.sums(inside, network.vertex_offsets) > 0


def _subnetwork(network: Network, kept: Bools) -> Network:
    """The network of the kept pieces, with junctions and segments renumbered."""
    offsets, vertices = ragged.take(network.vertex_offsets, np.flatnonzero(kept))
    segments = np.repeat(kept, 2)
    source, target = _number_junctions(network.source[segments])
    turns = network.banned_turns[segments[network.banned_turns].all(axis=1)]
    per_segment = (
        "segment_id",
        "length_m",
        "speed_mps",
        "road_class",
        "access",
        "signals",
        "flags",
    )
    return Network(
        vertex_offsets=offsets,
        source=source,
        target=target,
        banned_turns=(np.cumsum(segments) - 1)[turns].astype(np.int32),
        banned_path_offsets=network.banned_path_offsets,
        banned_path_segments=network.banned_path_segments,
        **{name: getattr(network, name)[vertices] for name in ("lon", "lat", "along_m")},
        **{name: getattr(network, name)[segments] for name in per_segment},
    )
