"""The states of the hidden Markov model, and the memory in which they are worked out."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore.city.grid import HIT, Grid
from waylore.matching.costs import (
    Costs,
)
from waylore.routing.graph import Graph
from waylore.routing.search import (
    GOAL,
    START,
    Search,
    new_search,
)

FORWARD, TURNED, BROKEN = 0, 1, 2
STATE = np.dtype(
    [
        ("fix", "i4"),
        ("segment", "i4"),
        ("offset_m", "f4"),
        ("bias", "f4"),  # the part of the fix's penalty that a lasting offset could explain
        ("previous", "i4"),
        ("arrival", "i4"),  # FORWARD from `previous`, after it TURNED on the spot, or BROKEN
        ("path", "i4"),  # where the segments in between are listed, last first
        ("path_length", "i4"),  # -1 if the previous state's segment was never left
    ]
)
_LIVE = np.dtype([("state", "i4"), ("cost", "f4"), ("skipped", "i4"), ("skipped_m", "f4")])
_PIECES = 12  # candidates for a fix
MAX_LIVE = 6 * _PIECES
NO_ROOM = -2


class Matcher(NamedTuple):
    """All that is shared between trips and threads."""

    graph: Graph
    lawful_graph: Graph
    grid: Grid
    speed_mps: Floats
    costs: Costs


class Column(NamedTuple):
    """Working memory for one fix."""

    goals: Array
    starts: Array  # two for each live state: straight on, and turned round
    live: Array
    fresh: Array


class Trellis(NamedTuple):
    """Working memory for one trip."""

    hits: Array  # [keys, _PIECES]: the roads near each key fix
    hit_counts: Ints
    states: Array
    paths: Ints
    column: Column
    search: Search


def new_trellis(graph: Graph, fixes: int, room: int) -> Trellis:
    """Working memory for a trip of this many fixes, with about `room` states for each."""
    size = room * (fixes + 1000)
    column = Column(
        np.empty(2 * _PIECES, GOAL),
        np.empty(2 * MAX_LIVE, START),
        np.empty(MAX_LIVE, _LIVE),
        np.empty(2 * _PIECES, _LIVE),
    )
    paths = np.empty(4 * size + len(graph.segments), np.int32)
    hits, counts = np.empty((fixes, _PIECES), HIT), np.empty(fixes, np.int64)
    return Trellis(hits, counts, np.empty(size, STATE), paths, column, new_search(graph))
