"""Finds the ways and multipolygons that surround or cross an area without a node in it.

That takes the rough place of every node in the file. Nodes with successive ids were mostly drawn
together, so their tiles are kept run-length encoded, in a small part of the file's size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Ints
from waylore.city.area import Area, corners, tiles_of


class NodeTiles(NamedTuple):
    """The nodes from `first_id[i]` until the next lie in `tile[i]`."""

    first_id: Ints
    tile: Ints

    @classmethod
    def of(cls, ids: Ints, cells: Ints, interleaved: bool = False) -> "NodeTiles":
        """For one block. If other blocks' ids are `interleaved` with these, a gap ends a run."""
        order = np.argsort(ids, kind="stable")
        ids, tiles = ids[order], tiles_of(cells[order])
        starts = np.append(True, (np.diff(tiles) != 0) | (interleaved and np.diff(ids) > 1))
        return cls(ids[starts], tiles[starts])

    @classmethod
    def join(cls, parts: Sequence["NodeTiles"]) -> "NodeTiles":
        first_id, tile = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(first_id, kind="stable")
        return cls(first_id[order], tile[order])

    def extents(self, offsets: Ints, nodes: Ints) -> Ints:
        """[ways, 2]: the south-west and north-east tile of each way; zeros if it has no nodes.

        A node that the file lacks gets some other node's tile, which can only enlarge an extent.
        """
        tiles = self.tile[(np.searchsorted(self.first_id, nodes, "right") - 1).clip(0)]
        return _extents(offsets, tiles)


def joined_extents(offsets: Ints, members: Ints) -> Ints:
    """The extent of each relation, from those of its members."""
    return _extents(2 * offsets, members.ravel())


def _extents(offsets: Ints, tiles: Ints) -> Ints:
    found, filled = np.zeros((len(offsets) - 1, 2), np.int32), np.diff(offsets) > 0
    found[filled] = np.column_stack(corners(tiles, offsets[:-1][filled]))
    return found


def spanning(extents: Ints, area: Area) -> Bools:
    """Which extents take in several tiles, and meet an area of whole tiles."""
    found = extents[:, 0] != extents[:, 1]
    found[found] = area.meets(*extents[found].T)
    return np.asarray(found)
