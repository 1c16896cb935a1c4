"""The network's banned turns and paths: from restrictions, at barriers, and along connectors."""

from collections.abc import Iterable
from itertools import chain, product
from typing import TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore.city.model import Network
from waylore.city.preparation import RoadPieces

SegmentPath: TypeAlias = tuple[int, ...]


def with_bans(
    pieces: RoadPieces, turns: Ints | None = None, paths: Iterable[SegmentPath] = ()
) -> Network:
    """The network with all its bans. The restrictions, `turns` and `paths`, name no connector."""
    turns = np.zeros((0, 2), np.int64) if turns is None else turns
    chains = _connector_chains(pieces)
    # A connector that begins or ends with its road obeys the road's restrictions at that junction.
    first, last = np.tile(np.arange(len(pieces.network.source)), (2, 1))
    for road, connectors in chains.items():
        first[road], last[road] = connectors[0], connectors[-1]
    banned = {connectors for connectors in chains.values() if len(connectors) > 1}
    for before, *via, after in paths:
        ends = product((before, int(last[before])), (after, int(first[after])))
        banned.update((start, *via, end) for start, end in ends)
    entries, exits = turns.T
    pairs = [
        *(
            np.column_stack(ends)
            for ends in product((entries, last[entries]), (exits, first[exits]))
        ),
        np.array([path for path in banned if len(path) == 2], np.int64).reshape(-1, 2),
        _turns_through_barriers(pieces),
    ]
    keys = np.unique(np.concatenate(pairs).astype(np.int64) @ [1 << 32, 1])
    longer = sorted(path for path in banned if len(path) > 2)
    return pieces.network._replace(
        banned_turns=np.column_stack(np.divmod(keys, 1 << 32)).astype(np.int32),
        banned_path_offsets=ragged.offsets_from(np.array(list(map(len, longer)), np.int64)),
        banned_path_segments=np.fromiter(chain.from_iterable(longer), np.int32),
    )


def _connector_chains(pieces: RoadPieces) -> dict[int, SegmentPath]:
    """For each segment of road that has connectors, those in driving order."""
    chains: dict[int, SegmentPath] = {}
    by_road = pl.DataFrame(pieces.connectors, ["road", "connector"], orient="row").group_by("road")
    for road, connectors in by_road.agg("connector").iter_rows():
        chains[2 * road] = tuple(2 * piece for piece in connectors)
        chains[2 * road + 1] = tuple(2 * piece + 1 for piece in reversed(connectors))
    return chains


def _turns_through_barriers(pieces: RoadPieces) -> Ints:
    """Every turn but a U-turn at the junctions where a barrier stands."""
    source = pieces.network.source
    leaving = np.flatnonzero(np.isin(source, source[pieces.end_barriers.ravel()], kind="table"))
    after = pl.DataFrame({"junction": source[leaving], "after": leaving})
    turns = after.select("junction", before=leaving ^ 1).join(after, on="junction")
    turns = turns.filter(pl.col("before") != pl.col("after") ^ 1)
    return turns.select("before", "after").to_numpy()
