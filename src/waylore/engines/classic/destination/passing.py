"""Where the trips that drove along each segment went.

A trip has one prefix but passes dozens of segments, so these say far more than neighbours can
about where one particular street leads.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.tasks.destination import HIDDEN_FIXES, Horizon

_GIVE_OR_TAKE_FIXES = 1.2


class Passing(NamedTuple):
    """Votes for kerbs: a run for each known segment, and an empty one for all others."""

    offsets: Ints
    kerb: Ints  # uint32
    votes: Floats  # float32
    totals: Floats
    """Of each run."""


def list_passing(
    matched: MatchedTrips, known: KnownSegments, end: Ints, horizon: Horizon, seed: int
) -> tuple[Passing, Passing]:
    """Where trips ended (`end` is the kerb of each), and where they were five fixes later.

    Near the end, only those count for the first that passed about five fixes before their own.
    """
    segment = known.rows(matched.city)[matched.routes.segment]
    trip, random = ragged.owners(matched.routes.offsets), np.random.default_rng(seed)
    fixes = np.flatnonzero(matched.fix_rows >= 0)

    def gather(rows: Ints, kerb: Ints, votes: Floats, most: int) -> Passing:
        from scipy.sparse import csr_array

        start = segment[rows]
        kept = (random.random(len(rows)) * np.bincount(start)[start] < most) & (kerb < len(known))
        table = csr_array((votes[kept], (start[kept], kerb[kept])), (len(known) + 1,) * 2)
        sums = (column.astype(np.float32) for column in (table.data, table.sum(axis=1)))
        return Passing(table.indptr.astype(np.int64), table.indices.astype(np.uint32), *sums)

    every = np.arange(len(trip))
    if horizon == "any" or not len(trip):
        nothing = gather(every[:0], every[:0], np.ones(0), 0)
        return gather(every, end[trip], np.ones(len(trip)), 800), nothing
    later = np.interp(every, matched.fix_rows[fixes], fixes) + HIDDEN_FIXES
    early = matched.trips.offsets[1:][trip] - 1 - later
    ending = np.flatnonzero(np.abs(early) < 2.2 * _GIVE_OR_TAKE_FIXES)
    votes = np.exp(-0.5 * (early[ending] / _GIVE_OR_TAKE_FIXES) ** 2)
    going = np.flatnonzero(early >= 0)
    reached = np.rint(np.interp(later[going], fixes, matched.fix_rows[fixes])).astype(np.int64)
    going, reached = (rows[trip[reached] == trip[going]] for rows in (going, reached))
    return (
        gather(ending, end[trip[ending]], votes, 3_000),
        gather(going, segment[reached], np.ones(len(going)), 800),
    )
