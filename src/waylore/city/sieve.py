"""What each pass over an extract keeps of one block.

A country has thousands of blocks with a little to keep in each, so this is plain numpy: the fixed
cost of a data frame would be most of the time.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Ints
from waylore._core.geometry import Box
from waylore.city.area import Area, cells_at
from waylore.city.pbf import NODE, RELATION, WAY, Block
from waylore.city.prepared import UNITS_PER_DEGREE

Part: TypeAlias = dict[str, Array]
"""Columns of some elements: `id`, and `tagged`, `key` and `value` for each of their tags.

Nodes have `lon` and `lat`. Ways have a `count` of `nodes`; relations, of `type`, `ref` and `role`.
"""


def find(ordered: Ints, values: Ints) -> tuple[Ints, Bools]:
    """Where values stand in a sorted array, and whether they are there at all."""
    rows = np.searchsorted(ordered, values)
    found = rows < len(ordered)
    found[found] = ordered[rows[found]] == values[found]
    return rows, found


class IdSet:
    """A set of ids that is quick to say no, which is the answer for most of a large file."""

    def __init__(self, *parts: Ints) -> None:
        ids = np.concatenate([np.zeros(0, np.int64), *parts])
        self._ordered = pl.Series(ids).sort().unique(maintain_order=True).to_numpy()
        self._mask = (1 << (8 * len(self._ordered)).bit_length()) - 1
        self._maybe = np.zeros(self._mask + 1, bool)
        self._maybe[ids & self._mask] = True

    def __len__(self) -> int:
        return len(self._ordered)

    def positions_in(self, ids: Ints) -> Ints:
        """Which of these ids are in the set."""
        maybe = np.flatnonzero(self._maybe[ids & self._mask])
        return maybe[find(self._ordered, ids[maybe])[1]]

    def without(self, other: "IdSet") -> "IdSet":
        return IdSet(np.delete(self._ordered, other.positions_in(self._ordered)))

    def any_in(self, ids: range) -> bool:
        first, last = np.searchsorted(self._ordered, [ids.start, ids.stop])
        return bool(first < last)


class Survey(NamedTuple):
    """What the first pass learns of a block."""

    has_ways: bool
    has_relations: bool
    node_ids: range = range(0)
    box: Box | None = None
    nodes: Part | None = None


class Sieve:
    """Keeps the elements that have one of `main_keys`, with those tags and `other_keys`."""

    def __init__(self, main_keys: Collection[str], other_keys: Collection[str]) -> None:
        self.keys: Sequence[str] = list(dict.fromkeys([*main_keys, *other_keys]))
        self._codes = {key: code for code, key in enumerate(self.keys)}
        self._main_count = len(set(main_keys))

    def survey(self, area: Area, block: Block) -> Survey:
        """Note what kind of block it is, and keep all its nodes in the area."""
        kinds = block.has(WAY), block.has(RELATION)
        ids, x, y = block.locations
        rows = _on_earth(x, y)
        if not len(rows):
            return Survey(*kinds)
        lon, lat = x[rows] / UNITS_PER_DEGREE, y[rows] / UNITS_PER_DEGREE
        nodes = self._nodes(block, rows[area.holds(cells_at(lon, lat))])
        return Survey(*kinds, range(int(ids.min()), int(ids.max()) + 1), Box.of(lon, lat), nodes)

    def nodes_among(self, chosen: IdSet, block: Block) -> Part | None:
        ids, x, y = block.locations
        rows = chosen.positions_in(ids)
        return self._nodes(block, rows[_on_earth(x[rows], y[rows])])

    def ways_touching(self, nodes: IdSet, block: Block) -> tuple[Part | None, Ints]:
        """The wanted ways with any of these nodes, and the ids of all ways with any."""
        offsets, refs = block.way_nodes
        rows = _rows_with(offsets, nodes.positions_in(refs))
        return self._wanted_ways(block, rows), block.ids(WAY)[rows]

    def ways_beyond(
        self, outlines: IdSet, fringe: IdSet, known: IdSet, block: Block
    ) -> tuple[Part | None, Part | None]:
        """The ways among `outlines`, and the wanted ways not yet known with a node in `fringe`."""
        ids, (offsets, refs) = block.ids(WAY), block.way_nodes
        rows = _rows_with(offsets, fringe.positions_in(refs))
        neighbours = self._wanted_ways(block, np.delete(rows, known.positions_in(ids[rows])))
        # An outline's own tags are left out: it may be a road, of which nothing lies in the area.
        return _ways(block, outlines.positions_in(ids), _NO_TAGS), neighbours

    def relations_with(self, ways: IdSet, block: Block) -> Part | None:
        """The wanted multipolygons and restrictions with any of these ways. Other kinds run far."""
        ids, members = block.ids(RELATION), block.members()
        found = ways.positions_in(members.ref)
        rows = _rows_with(members.offsets, found[members.type[found] == WAY])
        if not len(rows):
            return None
        owner, tags = self._main_tags(block, RELATION, rows)
        typed = tags["key"] == self._codes["type"]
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

    def _nodes(self, block: Block, rows: Ints) -> Part | None:
        if not len(rows):
            return None
        ids, x, y = block.locations
        columns = {
            "id": ids[rows],
            "lon": x[rows].astype(np.int32),
            "lat": y[rows].astype(np.int32),
        }
        return columns | self._main_tags(block, NODE, rows)[1]

    def _wanted_ways(self, block: Block, rows: Ints) -> Part | None:
        if not len(rows):
            return None
        owner, tags = self._main_tags(block, WAY, rows)
        return _ways(block, np.flatnonzero(np.bincount(owner)), tags)

    def _main_tags(self, block: Block, kind: int, rows: Ints) -> tuple[Ints, Part]:
        """The wanted tags of those rows that have a main key, and the row of each."""
        owner, key, value = block.tags(kind)
        kept = np.flatnonzero(np.isin(owner, rows, kind="table"))
        code = block.strings(key[kept], lambda key: self._codes.get(key, -1)).astype(np.int16)
        main = owner[kept[(code >= 0) & (code < self._main_count)]]
        wanted = (code >= 0) & np.isin(owner[kept], main, kind="table")
        owner, value = owner[kept[wanted]], block.strings(value[kept[wanted]])
        return owner, {"tagged": block.ids(kind)[owner], "key": code[wanted], "value": value}


_NO_TAGS: Part = dict.fromkeys(["tagged", "key", "value"], np.zeros(0, np.int64))


def _ways(block: Block, rows: Ints, tags: Part) -> Part | None:
    if not len(rows):
        return None
    offsets, refs = block.way_nodes
    offsets, items = ragged.take(offsets, rows)
    return tags | {"id": block.ids(WAY)[rows], "count": np.diff(offsets), "nodes": refs[items]}


def _on_earth(x: Ints, y: Ints) -> Ints:
    """The rows with a location: osmium writes an unknown one as a number out of range."""
    east, north = 180 * UNITS_PER_DEGREE, 90 * UNITS_PER_DEGREE
    return np.flatnonzero((x >= -east) & (x <= east) & (y >= -north) & (y <= north))


def _rows_with(offsets: Ints, items: Ints) -> Ints:
    """The rows that hold any of these items."""
    rows = np.searchsorted(offsets, items, side="right") - 1
    return np.flatnonzero(np.bincount(rows))
