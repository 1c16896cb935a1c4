"""Map preparation: ways are split into pieces at junctions.

Segment ids and the order of pieces depend only on the ways themselves, never on the crop.
Only roads split roads. Where an auxiliary way, such as a ferry, joins a road between two junctions,
the road's piece stays whole, and copies of its parts, the connectors, lead to the new junction.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import Box, distance_m
from waylore.city.area import cells_at
from waylore.city.model import Access, Network, SegmentFlag

ID_BITS = 53
"""Ids of this size are exact as float64, as in JavaScript or a pandas column with nulls."""

_FERRY_MPS = (0.03, 30.0)
"""The least and greatest speed that a ferry's tagged duration may imply."""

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


class WayNodes(NamedTuple):
    """The nodes of some ways, each with the kind of way that it is on."""

    node: Ints
    auxiliary: Bools
    is_open: Bools
    """Whether the way is open in either direction."""

    @classmethod
    def of(cls, table: pl.DataFrame, offsets: Ints, node: Ints) -> "WayNodes":
        """The nodes of the ways in a `road_tags.road_table`."""
        is_open = pl.any_horizontal(
            pl.col("_forward_access", "_backward_access") == Access.OPEN.value
        )
        columns = table.select("_auxiliary", is_open)
        return cls(node, *(np.repeat(column.to_numpy(), np.diff(offsets)) for column in columns))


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
    barrier: Bools
    """Whether a barrier there stops the profile."""
    outside: WayNodes
    """The nodes of ways outside the area that form junctions with these."""


class _Spans(NamedTuple):
    """Pieces, as positions in the ways' nodes. The roads come first."""

    first: Ints
    last: Ints
    road: Ints
    """For a connector, the span that it is a part of; otherwise -1."""
    unused: Bools
    """Whether it is a connector of a road that no open way joins. Routing never needs those."""


class RoadPieces(NamedTuple):
    """The network before its bans, with each piece's attributes and end nodes."""

    network: Network
    table: pl.DataFrame
    end_nodes: Ints
    """[pieces, 2]"""
    end_barriers: Bools
    """[pieces, 2]"""
    connectors: Ints
    """[connectors, 2]: the piece of road and the connector, in order along each road."""


class PreparedMap(NamedTuple):
    """A map as it is cached: everything in some area, and possibly more."""

    network: Network
    tables: dict[str, pl.DataFrame]
    """`pieces` and the tables of `SURROUNDINGS`."""
    box: Box | None
    """The bounding box of the whole source file; None if it is empty."""
    from_osm: bool = True


def split_ways(roads: RoadWays) -> RoadPieces:
    """Split ways into pieces wherever they meet, end, or were clipped."""
    way, vertices = _without_repeated_nodes(roads)
    nodes = WayNodes.of(roads.table, roads.offsets, roads.node)
    nodes = WayNodes._make(column[vertices] for column in nodes)
    spans = _find_spans(way, nodes, np.isfinite(roads.lon[vertices]), roads.outside)
    node, first, last = nodes.node, spans.first, spans.last
    way, end_nodes = way[first], np.column_stack([node[first], node[last]])
    piece_id = _piece_ids(roads.table["way_id"].to_numpy()[way], end_nodes)

    # Two nodes in one place make a piece of zero length. Drop it, and merge its two junctions.
    lon, lat = roads.lon[vertices], roads.lat[vertices]
    moved = np.append(True, (lon[1:] != lon[:-1]) | (lat[1:] != lat[:-1]))
    moves = np.cumsum(moved)
    has_length = moves[last] > moves[first]
    junctions = _merge_nodes(end_nodes, end_nodes[~has_length])

    kept = np.flatnonzero(has_length)
    auxiliary = nodes.auxiliary[first] | (spans.road >= 0)
    position = _z_order(lon[first[kept]], lat[first[kept]])
    kept = kept[np.lexsort((piece_id[kept], position, auxiliary[kept]))]
    first, last, table = first[kept], last[kept], roads.table[way[kept]]
    offsets, members = ragged.spans(first, last - first + 1)
    distinct = moved[members]
    distinct[offsets[:-1]] = True
    offsets, members = ragged.offsets_from(moves[last] - moves[first] + 1), members[distinct]
    along_m = _along_m(offsets, lon[members], lat[members])
    source, target = number_junctions(junctions[kept])
    barrier = roads.barrier[vertices]
    barriers = ragged.offsets_from(barrier)
    blocked, is_connector = barriers[last] > barriers[first + 1], spans.road[kept] >= 0

    def by_direction(name: str, dtype: type) -> Array:
        return (
            table.select(f"_forward_{name}", f"_backward_{name}").to_numpy().astype(dtype).ravel()
        )

    access, flags = by_direction("access", np.uint8), by_direction("flags", np.uint16)
    access[np.repeat(blocked | spans.unused[kept], 2) & (access == Access.OPEN)] = Access.RESTRICTED
    flags[np.repeat(blocked, 2)] |= SegmentFlag.BARRIER.value
    flags[np.repeat(is_connector, 2)] |= SegmentFlag.CONNECTOR | SegmentFlag.AUXILIARY
    ferry_mps = np.repeat(_ferry_speeds(roads)[way[kept]], 2)
    network = Network(
        vertex_offsets=offsets,
        lon=lon[members],
        lat=lat[members],
        along_m=along_m,
        segment_id=np.add.outer(2 * piece_id[kept], [0, 1]).ravel(),
        source=source,
        target=target,
        length_m=np.repeat(along_m[offsets[1:] - 1], 2),
        speed_mps=np.where(np.isnan(ferry_mps), by_direction("mps", np.float32), ferry_mps),
        road_class=np.repeat(table["_road_class"].to_numpy(), 2),
        access=access,
        signals=_signal_counts(roads.signal[vertices], first, last),
        flags=flags,
        banned_turns=np.zeros((0, 2), np.int32),
        banned_path_offsets=np.zeros(1, np.int64),
        banned_path_segments=np.zeros(0, np.int32),
        node_id=node[members],
    )
    piece_of = np.full(len(has_length), -1)
    piece_of[kept] = np.arange(len(kept))
    connectors = np.flatnonzero(has_length & (spans.road >= 0))
    return RoadPieces(
        network,
        table.select(pl.exclude("^_.*$")),
        end_nodes[kept],
        end_barriers=np.column_stack([barrier[first], barrier[last]]),
        connectors=piece_of[np.column_stack([spans.road[connectors], connectors])],
    )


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


def _find_spans(way: Ints, nodes: WayNodes, known: Bools, outside: WayNodes) -> _Spans:
    """The pieces of road, then the connectors and the pieces of auxiliary ways."""
    every = WayNodes._make(map(np.append, nodes, outside))
    count, on_road = len(way), ~every.auxiliary
    shared = _is_repeated(every.node, on_road)
    first, last = _piece_ends(way, shared[:count], known & on_road[:count])

    joined = _is_among(every.node, every.node[every.auxiliary])
    shared |= _is_repeated(every.node, joined)
    more_first, more_last = _piece_ends(way, shared[:count], known)
    road = np.where(on_road[more_first], np.searchsorted(first, more_first, side="right") - 1, -1)
    is_new = (road < 0) | (np.bincount(road + 1)[road + 1] > 1)
    more_first, more_last, road = more_first[is_new], more_last[is_new], road[is_new]

    leads_on = _is_among(nodes.node[more_first], every.node[every.auxiliary & every.is_open])
    needed = road[leads_on & (np.diff(road, prepend=-1) == 0)]  # at a node inside the road
    return _Spans(
        np.append(first, more_first),
        np.append(last, more_last),
        np.append(np.full(len(first), -1), road),
        np.append(np.zeros(len(first), bool), (road >= 0) & ~np.isin(road, needed)),
    )


def _is_repeated(values: Ints, chosen: Bools) -> Bools:
    """Which of the chosen values equal another chosen one."""
    repeated = np.zeros(len(values), bool)
    repeated[chosen] = pl.Series(values[chosen]).is_duplicated().to_numpy()
    return repeated


def _is_among(values: Ints, others: Ints) -> Bools:
    return pl.Series(values).is_in(pl.Series(others).implode()).to_numpy()


def _piece_ends(way: Ints, shared: Bools, known: Bools) -> tuple[Ints, Ints]:
    """The positions at which pieces start, and those at which they end."""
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


def number_junctions(ends: Ints) -> tuple[Ints, Ints]:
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


def _ferry_speeds(roads: RoadWays) -> Floats:
    """The speed that each way's duration implies; NaN if it has none, or if the way is clipped."""
    duration_s = roads.table["_duration_s"].to_numpy()
    timed = np.flatnonzero(np.isfinite(duration_s) & (np.diff(roads.offsets) > 1))
    offsets, start = ragged.spans(roads.offsets[timed], np.diff(roads.offsets)[timed] - 1)
    step_m = distance_m(
        roads.lon[start], roads.lat[start], roads.lon[start + 1], roads.lat[start + 1]
    )
    speed_mps = np.full(len(duration_s), np.nan, np.float32)
    speed_mps[timed] = np.clip(ragged.sums(step_m, offsets) / duration_s[timed], *_FERRY_MPS)
    return speed_mps
