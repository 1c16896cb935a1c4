"""The nodes, ways and relations of an .osm.pbf file that bear on an area.

The file is read in passes, a block at a time, and only what lies in the area is kept, so memory
does not grow with the file. Nothing is assumed about the order of its elements.
"""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from waylore import ragged
from waylore.arrays import Bools, Floats, Ints
from waylore.city.area import Area, cells_at
from waylore.city.pbf import NODE, RELATION, WAY, Block, Place, find_blocks
from waylore.city.prepared import UNITS_PER_DEGREE
from waylore.geometry import Box
from waylore.progress import progress

T = TypeVar("T")


class Wanted(NamedTuple):
    """Which elements and tags are worth keeping."""

    main_keys: Collection[str]
    """An element is kept if it has one of these, or is part of one that has."""
    keys: Sequence[str]
    """All the tags that are kept."""


class Elements(NamedTuple):
    """Nodes, ways or relations."""

    table: pl.DataFrame
    """In order of `id`: `lon` and `lat` of a node, `nodes` of a way, `members` of a relation."""
    tags: pl.DataFrame
    """`id`, `key`, `value`."""

    def having(self, main_keys: Collection[str], keys: Collection[str]) -> pl.DataFrame:
        """Those with any of the main keys, with a text column for each key of either kind."""
        ids = self.tags.filter(pl.col("key").is_in(list(main_keys)))["id"]
        table = self.table.filter(pl.col("id").is_in(ids.implode()))
        names = list(dict.fromkeys([*main_keys, *keys]))
        tags = self.tags.filter(
            pl.col("key").is_in(names), pl.col("id").is_in(table["id"].implode())
        )
        columns = {name: pl.repeat(None, len(table), dtype=pl.String, eager=True) for name in names}
        for (key,), part in tags.partition_by("key", as_dict=True).items():
            rows = np.searchsorted(table["id"].to_numpy(), part["id"].to_numpy())
            columns[key] = columns[key].scatter(rows, part["value"])
        return table.with_columns(**columns)


class Extract(NamedTuple):
    """Every wanted element with a node in the area, whole."""

    nodes: Elements
    ways: Elements
    relations: Elements
    neighbours: Elements
    """Ways outside the area that meet a highway of `ways`: they decide where its junctions are."""
    box: Box | None
    """Of all the nodes in the file."""

    def locate(self, node_ids: Ints) -> tuple[Floats, Floats]:
        """Longitudes and latitudes; NaN for nodes that were clipped from the file."""
        table = self.nodes.table
        rows, found = find(table["id"].to_numpy(), node_ids)
        lon, lat = np.full((2, len(node_ids)), np.nan)
        lon[found] = table["lon"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        lat[found] = table["lat"].to_numpy()[rows[found]] / UNITS_PER_DEGREE
        return lon, lat


def find(ordered: Ints, values: Ints) -> tuple[Ints, Bools]:
    """Where values stand in a sorted array, and whether they are there at all."""
    rows = np.searchsorted(ordered, values)
    found = rows < len(ordered)
    found[found] = ordered[rows[found]] == values[found]
    return rows, found


def flattened(lists: pl.Series) -> tuple[Ints, Ints]:
    """A list column as offsets and items."""
    counts = lists.list.len().to_numpy()
    return ragged.offsets_from(counts), lists.filter(counts > 0).explode().to_numpy()


class _Ids:
    """A set of ids that is quick to say no, which is the answer for most of a large file."""

    def __init__(self, ids: Ints) -> None:
        self.ordered = pl.Series(ids).unique().sort().to_numpy()
        self._mask = (1 << (16 * len(ids)).bit_length()) - 1
        self._maybe = np.zeros(self._mask + 1, bool)
        self._maybe[ids & self._mask] = True

    def has(self, ids: Ints) -> Bools:
        held = self._maybe[ids & self._mask]
        held[held] = find(self.ordered, ids[held])[1]
        return held

    def without(self, other: "_Ids") -> "_Ids":
        return _Ids(self.ordered[~other.has(self.ordered)])

    def any_between(self, low: int, high: int) -> bool:
        return bool(np.searchsorted(self.ordered, low) < np.searchsorted(self.ordered, high + 1))


class _Survey(NamedTuple):
    """What the first pass learns of a block."""

    place: Place
    has_ways: bool
    has_relations: bool
    node_range: tuple[int, int] | None
    box: Box | None
    nodes: Elements | None


def read_extract(path: Path, area: Area, wanted: Wanted) -> Extract:
    """Read what lies in an area, and the rest of each way or outline that reaches into it."""
    reader = _Reader(path, wanted)
    surveys = reader.each("nodes", find_blocks(path), lambda b, p: reader.survey(b, p, area))
    nodes = reader.joined(NODE, [survey.nodes for survey in surveys])
    inside = _Ids(nodes.table["id"].to_numpy())

    way_blocks = [survey.place for survey in surveys if survey.has_ways]
    touching = reader.each("ways", way_blocks, lambda block, _: reader.touching(block, inside))
    ways = reader.joined(WAY, [part for part, _ in touching])
    near = _Ids(np.concatenate([np.zeros(0, np.int64), *(ids for _, ids in touching)]))

    blocks = [survey.place for survey in surveys if survey.has_relations]
    parts = reader.each("relations", blocks, lambda block, _: reader.relations(block, near))
    relations = reader.joined(RELATION, parts)

    known = _Ids(ways.table["id"].to_numpy())
    members = relations.table["members"].explode().struct.unnest().filter(pl.col("type") == WAY)
    outlines = _Ids(members["ref"].to_numpy()).without(known)
    fringe = _Ids(flattened(ways.having(["highway"], [])["nodes"])[1]).without(inside)
    rest = reader.each("outlines", way_blocks, lambda b, _: reader.rest(b, outlines, fringe, known))
    ways = reader.joined(WAY, [ways, *(part for part, _ in rest)])
    neighbours = reader.joined(WAY, [part for _, part in rest])

    outside = _Ids(flattened(ways.table["nodes"])[1]).without(inside)
    blocks = [s.place for s in surveys if s.node_range and outside.any_between(*s.node_range)]
    parts = reader.each("borders", blocks, lambda block, _: reader.nodes_among(block, outside))
    nodes = reader.joined(NODE, [nodes, *parts])

    corners = np.array([survey.box for survey in surveys if survey.box]).reshape(-1, 2)
    box = Box.of(corners[:, 0], corners[:, 1]) if len(corners) else None
    return Extract(nodes, ways, relations, neighbours, box)


_MEMBER = pl.Struct({"type": pl.Int64, "ref": pl.Int64, "role": pl.String})
_SCHEMAS = {
    NODE: pl.Schema({"id": pl.Int64(), "lon": pl.Int32(), "lat": pl.Int32()}),
    WAY: pl.Schema({"id": pl.Int64(), "nodes": pl.List(pl.Int64)}),
    RELATION: pl.Schema({"id": pl.Int64(), "members": pl.List(_MEMBER)}),
}


class _Reader(NamedTuple):
    """The work that each pass does on a block."""

    path: Path
    wanted: Wanted

    def each(self, what: str, places: list[Place], work: Callable[[Block, Place], T]) -> list[T]:
        results = []
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
        try:
            with progress(f"Reading the map's {what}", len(places)) as advance:
                for result in pool.map(lambda place: work(Block(self.path, place), place), places):
                    results.append(result)
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def joined(self, kind: int, parts: Sequence[Elements | None]) -> Elements:
        """One table in order of id. Files that were merged may hold an element twice."""
        tag_schema = pl.Schema(
            {"id": pl.Int64, "key": pl.Enum(self.wanted.keys), "value": pl.String}
        )
        given = [Elements(_SCHEMAS[kind].to_frame(), tag_schema.to_frame()), *filter(None, parts)]
        table = pl.concat([part.table for part in given], rechunk=True)
        if not (np.diff(table["id"].to_numpy()) > 0).all():
            table = table.sort("id", maintain_order=True)
            table = table.filter(np.diff(table["id"].to_numpy(), append=1 << 62) != 0)
        return Elements(table, pl.concat([part.tags for part in given], rechunk=True))

    def survey(self, block: Block, place: Place, area: Area) -> _Survey:
        survey = _Survey(place, block.has(WAY), block.has(RELATION), None, None, None)
        ids, x, y = block.locations()
        rows = _on_earth(x, y)
        if not len(rows):
            return survey
        lon, lat = x[rows] / UNITS_PER_DEGREE, y[rows] / UNITS_PER_DEGREE
        return survey._replace(
            node_range=(int(ids.min()), int(ids.max())),
            box=Box.of(lon, lat),
            nodes=self._nodes(block, rows[area.holds(cells_at(lon, lat))], (ids, x, y)),
        )

    def nodes_among(self, block: Block, chosen: _Ids) -> Elements | None:
        ids, x, y = block.locations()
        rows = _on_earth(x, y)
        return self._nodes(block, rows[chosen.has(ids[rows])], (ids, x, y))

    def _nodes(self, block: Block, rows: Ints, columns: Sequence[Ints]) -> Elements | None:
        if not len(rows):
            return None
        table = pl.DataFrame([column[rows] for column in columns], _SCHEMAS[NODE], orient="col")
        return Elements(table, self._main_tags(block, NODE, rows))

    def touching(self, block: Block, nodes: _Ids) -> tuple[Elements | None, Ints]:
        """The wanted ways with any of these nodes, and the ids of all ways with any."""
        offsets, refs = block.way_nodes()
        rows = _rows_with(offsets, nodes.has(refs))
        return self._ways(block, rows, only_main=True), block.ids(WAY)[rows]

    def rest(
        self, block: Block, outlines: _Ids, fringe: _Ids, known: _Ids
    ) -> tuple[Elements | None, Elements | None]:
        """The ways among `outlines`, and the wanted ways not yet known with a node in `fringe`."""
        ids, (offsets, refs) = block.ids(WAY), block.way_nodes()
        rows = _rows_with(offsets, fringe.has(refs))
        # An outline's own tags are left out: it may be a road, of which nothing lies in the area.
        members = self._ways(block, np.flatnonzero(outlines.has(ids)), only_main=False)
        return (
            members and members._replace(tags=members.tags.clear()),
            self._ways(block, rows[~known.has(ids[rows])], only_main=True),
        )

    def _ways(self, block: Block, rows: Ints, *, only_main: bool) -> Elements | None:
        if not len(rows):
            return None
        ids, tags = block.ids(WAY), self._main_tags(block, WAY, rows)
        if only_main:
            rows = rows[np.isin(ids[rows], tags["id"].to_numpy())]
        offsets, refs = block.way_nodes()
        return Elements(_gathered(ids, offsets, rows, pl.Series("nodes", refs)), tags)

    def relations(self, block: Block, ways: _Ids) -> Elements | None:
        """The wanted relations with any of these ways, but not routes or borders: they run far."""
        ids, members = block.ids(RELATION), block.members()
        rows = _rows_with(members.offsets, (members.type == WAY) & ways.has(members.ref))
        if not len(rows):
            return None
        tags = self._main_tags(block, RELATION, rows)
        local = pl.col("value").str.contains("^(multipolygon|restriction)")
        rows = rows[
            np.isin(ids[rows], tags.filter(pl.col("key") == "type", local)["id"].to_numpy())
        ]
        columns = {"type": members.type, "ref": members.ref, "role": block.strings(members.role)}
        items = pl.DataFrame(columns).to_struct("members")
        return Elements(_gathered(ids, members.offsets, rows, items), tags)

    def _main_tags(self, block: Block, kind: int, rows: Ints) -> pl.DataFrame:
        """The wanted tags of those rows that have a main key."""
        tags = block.tag_table(kind, rows, self.wanted.keys)
        main = tags["key"].is_in(list(self.wanted.main_keys)).to_numpy()
        ids = tags["id"].to_numpy()
        return tags.filter(np.isin(ids, ids[main]))


def _on_earth(x: Ints, y: Ints) -> Ints:
    """The rows with a location: osmium writes an unknown one as a number out of range."""
    east, north = 180 * UNITS_PER_DEGREE, 90 * UNITS_PER_DEGREE
    return np.flatnonzero((x >= -east) & (x <= east) & (y >= -north) & (y <= north))


def _rows_with(offsets: Ints, marked: Bools) -> Ints:
    """The rows that have a marked item."""
    return np.flatnonzero(np.diff(np.searchsorted(np.flatnonzero(marked), offsets)))


def _gathered(ids: Ints, offsets: Ints, rows: Ints, items: pl.Series) -> pl.DataFrame:
    """A frame of the chosen rows' ids and lists of items. Empty rows are left out."""
    chosen_offsets, chosen = ragged.take(offsets, rows)
    table = pl.DataFrame([pl.Series("row", rows[ragged.owners(chosen_offsets)]), items[chosen]])
    lists = table.group_by("row", maintain_order=True).agg(items.name)
    return pl.DataFrame([pl.Series("id", ids[lists["row"].to_numpy()]), lists[items.name]])
