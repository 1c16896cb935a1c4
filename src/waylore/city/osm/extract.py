"""The nodes, ways and relations of an .osm.pbf file, filtered by area and by tag.

The file is read in passes, a block at a time, and only what lies in the area is kept, so memory
hardly grows with the file. Nothing is assumed about the order of its elements.
"""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import progress
from waylore._core.geometry import Box
from waylore._io import limits
from waylore.city.area import ROUNDING_CELLS, UNITS_PER_DEGREE, Area, cells_at
from waylore.city.osm.extents import NodeTiles, joined_extents, spanning
from waylore.city.osm.pbf import NODE, RELATION, WAY, BlockSpan, PrimitiveBlock, find_blocks
from waylore.city.osm.road_tags import WAY_KEYS
from waylore.city.preparation import flatten_lists

T = TypeVar("T")

_Columns: TypeAlias = dict[str, Array]
"""Columns of some elements: `id`, and `tagged`, `key` and `value` for each of their tags.

Nodes have `lon` and `lat`. Ways have a `count` of `nodes`; relations, of `type`, `ref` and `role`.
"""

_SAMPLED_BLOCKS, _SAMPLED_NODES = 256, 64
"""`sample_cells` decodes at least so many blocks, and takes one in so many of their nodes."""

_NO_TAGS: _Columns = dict.fromkeys(["tagged", "key", "value"], np.zeros(0, np.int64))


class OsmElements(NamedTuple):
    """The nodes, ways or relations of an extract, with their tags."""

    table: pl.DataFrame
    """In order of `id`: `lon` and `lat` of a node, `nodes` of a way, `members` of a relation."""
    tags: pl.DataFrame
    """`id`, `key`, `value`."""

    def with_tags(self, main_keys: Collection[str], keys: Collection[str]) -> pl.DataFrame:
        """The elements with any of the main keys, and a text column for each key given."""
        ids = self.tags.filter(pl.col("key").is_in(list(main_keys)))["id"]
        table = self.table.filter(pl.col("id").is_in(ids.implode()))
        names = list(dict.fromkeys([*main_keys, *keys]))
        tags = self.tags.filter(
            pl.col("key").is_in(names), pl.col("id").is_in(table["id"].implode())
        )
        blank = pl.repeat(None, len(table), dtype=pl.String, eager=True)
        columns = dict.fromkeys(names, blank)
        for (key,), part in tags.partition_by("key", as_dict=True).items():
            rows = np.searchsorted(table["id"].to_numpy(), part["id"].to_numpy())
            columns[key] = blank.clone().scatter(rows, part["value"])
        return table.with_columns(**columns)


class OsmExtract(NamedTuple):
    """The elements that pass the tag filter and reach into or round the area, with their nodes."""

    nodes: OsmElements
    ways: OsmElements
    relations: OsmElements
    neighbours: OsmElements
    """Ways outside the area that meet a highway or ferry of `ways`, and so make junctions on it."""
    box: Box | None
    """The bounding box of all the nodes in the file."""

    def locate(self, node_ids: Ints) -> tuple[Floats, Floats]:
        """Longitudes and latitudes; NaN for nodes that were clipped from the file."""
        table = self.nodes.table
        rows, found = search_sorted(table["id"].to_numpy(), node_ids)
        lon, lat = np.full((2, len(node_ids)), np.nan)
        lon[found] = table["lon"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        lat[found] = table["lat"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        return lon, lat

    def lines(self, nodes: pl.Series) -> Array:
        """A line through the known nodes of each way; None where there are fewer than two."""
        offsets, node = flatten_lists(nodes)
        lon, lat = self.locate(node)
        way, known = ragged.owners(offsets), np.isfinite(lon)
        known &= (ragged.sums(known, offsets) >= 2)[way]
        lines = np.full(len(nodes), None)
        if known.any():
            shapely.linestrings(lon[known], lat[known], indices=way[known], out=lines)
        return lines


class _IdSet:
    """A set of ids. A bitmap rejects most non-members before the binary search."""

    def __init__(self, *parts: Ints) -> None:
        ids = np.concatenate([np.zeros(0, np.int64), *parts])
        self._ordered = pl.Series(ids).sort().unique(maintain_order=True).to_numpy()
        self._mask = (1 << (8 * len(self._ordered)).bit_length()) - 1
        self._maybe = np.zeros(self._mask + 1, bool)
        self._maybe[ids & self._mask] = True

    def __len__(self) -> int:
        return len(self._ordered)

    def positions_in(self, ids: Ints) -> Ints:
        """The indexes of those of `ids` that are in the set."""
        maybe = np.flatnonzero(self._maybe[ids & self._mask])
        return maybe[search_sorted(self._ordered, ids[maybe])[1]]

    def missing(self, ids: Ints) -> "_IdSet":
        """Those of `ids` that are not in the set."""
        return _IdSet(ids[~pl.Series(ids).is_in(pl.Series(self._ordered).implode()).to_numpy()])

    def any_in(self, ids: range) -> bool:
        first, last = np.searchsorted(self._ordered, [ids.start, ids.stop])
        return bool(first < last)


class _BlockScan(NamedTuple):
    """The result of the first pass over a block."""

    has_ways: bool
    has_relations: bool
    node_ids: range = range(0)
    box: Box | None = None
    nodes: _Columns | None = None
    tiles: NodeTiles | None = None


class _Reach(NamedTuple):
    """What it takes to find the ways and multipolygons with no node in an area that they span."""

    area: Area
    tiles: NodeTiles
    offsets: Ints
    ways: Ints
    """The members of each of the file's multipolygons."""
    members: _IdSet


class _WayScan(NamedTuple):
    """The result of the first pass over a block's ways."""

    tagged: _Columns | None
    near: Ints
    """The ids of the ways that reach the area, tagged or not."""
    members: Ints
    extents: Ints
    """Of those that are members of a multipolygon."""


class TagFilter:
    """Keeps the elements that have one of `main_keys`, with those tags, `other_keys` and `type`.

    Each public method is one pass over one block. A country has thousands of blocks with little to
    keep in each, so they use numpy: the fixed cost of a data frame would be most of the time.
    """

    def __init__(
        self,
        main_keys: Collection[str],
        other_keys: Collection[str],
        node_keys: Collection[str] = (),
    ) -> None:
        """`node_keys` are main keys for nodes only."""
        self.keys: Sequence[str] = list(
            dict.fromkeys([*main_keys, *node_keys, *other_keys, "type"])
        )
        self._codes = {key: code for code, key in enumerate(self.keys)}
        self._main_count = len(set(main_keys))
        self._node_main_count = len({*main_keys, *node_keys})

    def scan(self, area: Area, interleaved: bool, block: PrimitiveBlock) -> _BlockScan:
        """Record which kinds of element the block has, and keep all its nodes in the area."""
        kinds = block.has(WAY), block.has(RELATION)
        ids, x, y = block.locations
        rows = _valid_locations(x, y)
        if not len(rows):
            return _BlockScan(*kinds)
        lon, lat = x[rows] / UNITS_PER_DEGREE, y[rows] / UNITS_PER_DEGREE
        cells = cells_at(lon, lat)
        nodes = self._nodes(block, rows[area.holds(cells)])
        node_ids = range(int(ids.min()), int(ids.max()) + 1)
        return _BlockScan(
            *kinds, node_ids, Box.of(lon, lat), nodes, NodeTiles.of(ids[rows], cells, interleaved)
        )

    def nodes_among(self, chosen: _IdSet, block: PrimitiveBlock) -> _Columns | None:
        ids, x, y = block.locations
        rows = chosen.positions_in(ids)
        return self._nodes(block, rows[_valid_locations(x[rows], y[rows])])

    def ways_touching(self, nodes: _IdSet, reach: _Reach | None, block: PrimitiveBlock) -> _WayScan:
        """The ways with any of these nodes, or with an extent that meets the area."""
        ids, (offsets, refs) = block.ids(WAY), block.way_nodes
        rows = _rows_with(offsets, nodes.positions_in(refs))
        if reach is None:
            return _WayScan(self._tagged_ways(block, rows), ids[rows], ids[:0], ids[:0])
        extents, members = reach.tiles.extents(offsets, refs), reach.members.positions_in(ids)
        rows = np.union1d(rows, np.flatnonzero(spanning(extents, reach.area)))
        return _WayScan(self._tagged_ways(block, rows), ids[rows], ids[members], extents[members])

    def outlines(self, block: PrimitiveBlock) -> tuple[Ints, Ints]:
        """For each tagged multipolygon the number of its ways, and the ids of them all."""
        members = block.members()
        owner, tags = self._main_tags(block, RELATION, np.arange(len(members.offsets) - 1))
        rows = owner[(tags["key"] == self._codes["type"]) & (tags["value"] == "multipolygon")]
        offsets, items = ragged.take(members.offsets, rows)
        is_way = members.type[items] == WAY
        return ragged.sums(is_way, offsets).astype(np.int64), members.ref[items[is_way]]

    def ways_beyond(
        self, member_ways: _IdSet, border_nodes: _IdSet, known: _IdSet, block: PrimitiveBlock
    ) -> tuple[_Columns | None, _Columns | None]:
        """The member ways, and the tagged ways that touch a border node and are not known."""
        ids, (offsets, refs) = block.ids(WAY), block.way_nodes
        rows = _rows_with(offsets, border_nodes.positions_in(refs))
        neighbours = self._tagged_ways(block, np.delete(rows, known.positions_in(ids[rows])))
        # A member's own tags are dropped: it may be a road that lies wholly outside the area.
        return _ways(block, member_ways.positions_in(ids), _NO_TAGS), neighbours

    def relations_with(self, ways: _IdSet, block: PrimitiveBlock) -> _Columns | None:
        """The tagged multipolygons and restrictions with any of these ways as a member."""
        ids, members = block.ids(RELATION), block.members()
        found = ways.positions_in(members.ref)
        rows = _rows_with(members.offsets, found[members.type[found] == WAY])
        if not len(rows):
            return None
        owner, tags = self._main_tags(block, RELATION, rows)
        typed = tags["key"] == self._codes["type"]
        # Other types, such as routes and boundaries, reach far beyond the area.
        local = [kind.startswith(("multipolygon", "restriction")) for kind in tags["value"][typed]]
        rows = owner[typed][local]
        offsets, items = ragged.take(members.offsets, rows)
        return tags | {
            "id": ids[rows],
            "count": np.diff(offsets),
            "type": members.type[items],
            "ref": members.ref[items],
            "role": block.strings(members.role[items]),
        }

    def _nodes(self, block: PrimitiveBlock, rows: Ints) -> _Columns | None:
        if not len(rows):
            return None
        ids, x, y = block.locations
        columns = {
            "id": ids[rows],
            "lon": x[rows].astype(np.int32),
            "lat": y[rows].astype(np.int32),
        }
        return columns | self._main_tags(block, NODE, rows)[1]

    def _tagged_ways(self, block: PrimitiveBlock, rows: Ints) -> _Columns | None:
        if not len(rows):
            return None
        owner, tags = self._main_tags(block, WAY, rows)
        return _ways(block, np.flatnonzero(np.bincount(owner)), tags)

    def _main_tags(self, block: PrimitiveBlock, kind: int, rows: Ints) -> tuple[Ints, _Columns]:
        """The kept tags of those rows that have a main key, and the row of each tag."""
        owner, key, value = block.tags(kind)
        kept = np.flatnonzero(np.isin(owner, rows, kind="table"))
        code = block.strings(key[kept], lambda key: self._codes.get(key, -1)).astype(np.int16)
        main_count = self._node_main_count if kind == NODE else self._main_count
        main = owner[kept[(code >= 0) & (code < main_count)]]
        wanted = (code >= 0) & np.isin(owner[kept], main, kind="table")
        owner, value = owner[kept[wanted]], block.strings(value[kept[wanted]])
        return owner, {"tagged": block.ids(kind)[owner], "key": code[wanted], "value": value}


def read_extract(path: Path, area: Area, tag_filter: TagFilter) -> OsmExtract:
    """Read what lies in an area, and the rest of each way or relation that reaches into it."""
    spans = find_blocks(path)
    scans = _map_blocks(path, "nodes", spans, partial(tag_filter.scan, area, False))
    blocks = list(zip(spans, scans, strict=True))
    node_parts = [scan.nodes for scan in scans]
    inside = _IdSet(*(part["id"] for part in node_parts if part))

    way_spans = [span for span, scan in blocks if scan.has_ways]
    reach = _reach(path, area, blocks, tag_filter)
    touching = _map_blocks(
        path, "ways", way_spans, partial(tag_filter.ways_touching, inside, reach)
    )
    way_parts = [scan.tagged for scan in touching]
    near = _IdSet(*(scan.near for scan in touching), _spanning_members(reach, touching))
    ways = _concatenate(WAY, way_parts, tag_filter)

    spans = [span for span, scan in blocks if scan.has_relations]
    parts = _map_blocks(path, "relations", spans, partial(tag_filter.relations_with, near))
    relations = _concatenate(RELATION, parts, tag_filter)

    known = _IdSet(ways.table["id"].to_numpy())
    members = relations.table["members"].explode().struct.unnest().filter(type=WAY)
    member_ways = known.missing(members["ref"].to_numpy())
    outside = inside.missing(flatten_lists(ways.table["nodes"])[1])
    border_nodes = outside  # a whole file that is not clipped has none
    if outside:
        border_nodes = inside.missing(flatten_lists(ways.with_tags(WAY_KEYS, [])["nodes"])[1])
    spans = way_spans if member_ways or border_nodes else []
    rest = _map_blocks(
        path, "outlines", spans, partial(tag_filter.ways_beyond, member_ways, border_nodes, known)
    )
    if member_parts := [part for part, _ in rest if part]:
        ways = _concatenate(WAY, [*way_parts, *member_parts], tag_filter)
        outside = inside.missing(flatten_lists(ways.table["nodes"])[1])
    neighbours = _concatenate(WAY, [part for _, part in rest], tag_filter)

    spans = [span for span, scan in blocks if outside.any_in(scan.node_ids)]
    node_parts += _map_blocks(path, "borders", spans, partial(tag_filter.nodes_among, outside))

    corners = np.array([scan.box for scan in scans if scan.box]).reshape(-1, 2)
    box = Box.of(corners[:, 0], corners[:, 1]) if len(corners) else None
    return OsmExtract(_concatenate(NODE, node_parts, tag_filter), ways, relations, neighbours, box)


def sample_cells(path: Path) -> tuple[Ints, int]:
    """The cells of an even sample of a file's nodes, and how many nodes each stands for."""

    def sample(block: PrimitiveBlock) -> Ints:
        _, x, y = block.locations
        rows = _valid_locations(x, y)[::_SAMPLED_NODES]
        return cells_at(x[rows] / UNITS_PER_DEGREE, y[rows] / UNITS_PER_DEGREE)

    spans = find_blocks(path)
    step = int(np.clip(len(spans) // _SAMPLED_BLOCKS, 1, 16))
    parts = _map_blocks(path, "density", spans[::step], sample)
    return np.concatenate([np.zeros(0, np.int32), *parts]), step * _SAMPLED_NODES


def _reach(
    path: Path, area: Area, blocks: list[tuple[BlockSpan, _BlockScan]], tag_filter: TagFilter
) -> _Reach | None:
    """None if the area leaves out no node."""
    placed = [(span, scan) for span, scan in blocks if scan.tiles]
    if not placed or area.covers(Area.everywhere()):
        return None
    scans = sorted((scan for _, scan in placed), key=lambda scan: scan.node_ids.start)
    if any(one.node_ids.stop > other.node_ids.start for one, other in pairwise(scans)):
        again = partial(tag_filter.scan, Area(np.empty(0, np.int64)), True)
        scans = _map_blocks(path, "nodes", [span for span, _ in placed], again)
    spans = [span for span, scan in blocks if scan.has_relations]
    none = np.zeros(0, np.int64)
    outlines = [(none, none), *_map_blocks(path, "areas", spans, tag_filter.outlines)]
    counts, ways = map(np.concatenate, zip(*outlines, strict=True))
    tiles = NodeTiles.join([scan.tiles for scan in scans if scan.tiles])
    return _Reach(
        area.tiled(ROUNDING_CELLS), tiles, ragged.offsets_from(counts), ways, _IdSet(ways)
    )


def _spanning_members(reach: _Reach | None, scans: list[_WayScan]) -> Ints:
    """A member of each multipolygon whose extent meets the area."""
    if reach is None or not scans:
        return np.zeros(0, np.int64)
    ids = np.concatenate([scan.members for scan in scans])
    order = np.argsort(ids)
    rows, found = search_sorted(ids[order], reach.ways)
    extents = np.concatenate([scan.extents for scan in scans])[order[rows[found]]]
    offsets = ragged.offsets_from(ragged.sums(found, reach.offsets).astype(np.int64))
    chosen = spanning(joined_extents(offsets, extents), reach.area)
    return np.asarray(reach.ways[found][offsets[:-1][chosen]])


def search_sorted(ordered: Ints, values: Ints) -> tuple[Ints, Bools]:
    """The index of each value in a sorted array, and whether it is there."""
    rows = np.searchsorted(ordered, values)
    found = rows < len(ordered)
    found[found] = ordered[rows[found]] == values[found]
    return rows, found


def _map_blocks(
    path: Path, what: str, spans: list[BlockSpan], work: Callable[[PrimitiveBlock], T]
) -> list[T]:
    """Apply a function to these blocks on threads, and refuse a decompression bomb."""

    def read(span: BlockSpan) -> tuple[int, T]:
        return len(block := PrimitiveBlock(path, span)), work(block)

    results, unpacked, size = [], 0, path.stat().st_size
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        with progress(f"Reading the map's {what}", len(spans)) as advance:
            for length, result in pool.map(read, spans):
                unpacked += length * limits.NUMBER_BYTES  # each byte may decode to a number
                limits.check_expansion(unpacked, size, path)
                results.append(result)
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _concatenate(kind: int, found: Sequence[_Columns | None], tag_filter: TagFilter) -> OsmElements:
    """Concatenate the blocks' columns in order of id, without the duplicates of merged files."""
    parts = [part for part in found if part]

    def column(name: str, dtype: type[pl.DataType] = pl.Int64) -> pl.Series:
        values = np.concatenate([part[name] for part in parts] or [np.zeros(0)])
        return pl.Series(name, values.tolist() if dtype == pl.String else values).cast(dtype)

    table = column("id").to_frame()
    if kind == NODE:
        table = table.with_columns(column("lon", pl.Int32), column("lat", pl.Int32))
    else:
        if kind == WAY:
            items = column("nodes")
        else:
            members = [column("type"), column("ref"), column("role", pl.String)]
            items = pl.DataFrame(members).to_struct("members")
        rows = pl.Series("row", ragged.owners(ragged.offsets_from(column("count").to_numpy())))
        lists = pl.DataFrame([rows, items]).group_by("row", maintain_order=True).agg(items.name)
        table = table[lists["row"]].with_columns(lists[items.name])
    if not (np.diff(table["id"].to_numpy()) > 0).all():
        table = table.sort("id", maintain_order=True).filter(
            pl.col("id").ne_missing(pl.col("id").shift(-1))
        )
    keys = pl.Series(tag_filter.keys, dtype=pl.Enum(tag_filter.keys)).gather(column("key"))
    tags = pl.DataFrame({"id": column("tagged"), "key": keys, "value": column("value", pl.String)})
    return OsmElements(table, tags)


def _ways(block: PrimitiveBlock, rows: Ints, tags: _Columns) -> _Columns | None:
    if not len(rows):
        return None
    offsets, refs = block.way_nodes
    offsets, items = ragged.take(offsets, rows)
    return tags | {"id": block.ids(WAY)[rows], "count": np.diff(offsets), "nodes": refs[items]}


def _valid_locations(x: Ints, y: Ints) -> Ints:
    """The rows with a valid location. osmium writes an unknown one as a number out of range."""
    east, north = 180 * UNITS_PER_DEGREE, 90 * UNITS_PER_DEGREE
    return np.flatnonzero((x >= -east) & (x <= east) & (y >= -north) & (y <= north))


def _rows_with(offsets: Ints, items: Ints) -> Ints:
    """The rows that hold any of these items."""
    rows = np.searchsorted(offsets, items, side="right") - 1
    return np.flatnonzero(np.bincount(rows))
