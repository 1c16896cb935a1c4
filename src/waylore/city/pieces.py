"""Roads cut into pieces at their junctions."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.city.model import Network

ID_BITS = 53
"""Ids this short survive a column of floats, as in JavaScript, or in pandas beside a null."""


class Roads(NamedTuple):
    """Whole ways, each a run of nodes."""

    table: pl.DataFrame
    """A row per way: `way_id`, and what `rules.roads` gives."""
    offsets: Ints
    # Per node of each way.
    node: Ints
    lon: Floats
    """NaN for a node that the map lacks."""
    lat: Floats
    signal: Bools
    """[nodes, 2]: whether a traffic signal there faces those going along the way, and against."""
    outside_nodes: Ints
    """The nodes of roads that are not among these, but that make junctions with them."""


class Pieces(NamedTuple):
    """A network with no banned turns yet, and where it came from."""

    network: Network
    table: pl.DataFrame
    end_nodes: Ints
    """[pieces, 2]"""


def cut(roads: Roads) -> Pieces:
    """Cut roads wherever they meet, end, or were clipped."""
    way, vertices = _without_repeated_nodes(roads)
    node = roads.node[vertices]
    first, last = _piece_ends(way, node, np.isfinite(roads.lon[vertices]), roads.outside_nodes)
    way, end_nodes = way[first], np.column_stack([node[first], node[last]])
    piece_id = _piece_ids(roads.table["way_id"].to_numpy()[way], end_nodes)

    # Two nodes in one place make a piece with no length. It goes, and its ends become one junction.
    lon, lat = roads.lon[vertices], roads.lat[vertices]
    moved = np.append(True, (lon[1:] != lon[:-1]) | (lat[1:] != lat[:-1]))
    moves = np.cumsum(moved)
    has_length = moves[last] > moves[first]
    junctions = _merged(end_nodes, end_nodes[~has_length])

    kept = np.flatnonzero(has_length)
    kept = kept[np.lexsort((piece_id[kept], _z_order(lon[first[kept]], lat[first[kept]])))]
    first, last, table = first[kept], last[kept], roads.table[way[kept]]
    offsets, members = ragged.spans(first, last - first + 1)
    distinct = moved[members]
    distinct[offsets[:-1]] = True
    offsets, members = ragged.offsets_from(moves[last] - moves[first] + 1), members[distinct]
    along_m = _along_m(offsets, lon[members], lat[members])
    source, target = number_junctions(junctions[kept])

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
        banned_turns=np.zeros((0, 2), np.int32),
    )
    return Pieces(network, table.select(pl.exclude("^_.*$")), end_nodes[kept])


def number_junctions(ends: Ints) -> tuple[Ints, Ints]:
    """Each segment's source and target from its piece's two ends, numbered as they first appear."""
    _, first_seen, inverse = np.unique(ends.ravel(), return_index=True, return_inverse=True)
    source = np.argsort(np.argsort(first_seen)).astype(np.int32)[inverse]
    return source, source.reshape(-1, 2)[:, ::-1].flatten()


def scramble(*columns: Ints) -> Array:
    """A 64-bit hash of each row, by SplitMix64's finaliser. Saved models depend on its values."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = (state ^ column.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def _without_repeated_nodes(roads: Roads) -> tuple[Ints, Ints]:
    """The way and the position of every node that does not merely repeat the one before it."""
    way = ragged.owners(roads.offsets)
    fresh = np.ones(len(way), bool)
    fresh[1:] = (roads.node[1:] != roads.node[:-1]) | (way[1:] != way[:-1])
    return way[fresh], np.flatnonzero(fresh)


def _piece_ends(way: Ints, node: Ints, known: Bools, outside_nodes: Ints) -> tuple[Ints, Ints]:
    """The positions at which pieces start, and those at which they end."""
    shared = pl.Series(np.append(node, outside_nodes)).is_duplicated().to_numpy()[: len(node)]
    joined = (way[1:] == way[:-1]) & known[1:] & known[:-1]
    goes_on, came = np.append(joined, False), np.append(False, joined)
    return np.flatnonzero(goes_on & (shared | ~came)), np.flatnonzero(came & (shared | ~goes_on))


def _piece_ids(way_id: Ints, end_nodes: Ints) -> Ints:
    # A way that loops can run between the same two nodes more than once.
    key = scramble(way_id, end_nodes[:, 0], end_nodes[:, 1])
    order = np.argsort(key, kind="stable")
    repeat = np.empty(len(key), np.int64)
    repeat[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
    return np.asarray(np.maximum(scramble(key, repeat) >> (65 - ID_BITS), 1), np.int64)


def _merged(nodes: Ints, pairs: Ints) -> Ints:
    """The nodes, with the lowest id standing for all that the pairs join."""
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


def _z_order(lon: Floats, lat: Floats) -> Ints:
    """Positions on a curve through the world's 100 m cells, which keeps neighbours near."""
    column, row = ((lon + 180) * 1024).astype(np.int64), ((lat + 90) * 1024).astype(np.int64)
    position = np.zeros(len(lon), np.int64)
    for bit in range(19):
        position |= (column & 1 << bit) << bit | (row & 1 << bit) << bit + 1
    return position


def _along_m(offsets: Ints, lon: Floats, lat: Floats) -> Floats:
    # Whole micrometres add up exactly, so a length cannot depend on which pieces come before.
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
