"""The segments on which trips may end, and where the trips that passed along each one went."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.engines.trajcogn.compact.inputs import Roads, as_features, to_plane, unit
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES
from waylore.trips import Trips

_MOST_ENDS = 30_000
"""Their rows fit in 16 bits."""
_BANDWIDTHS = (0.25, 0.05)
"""In mean remaining distances. The first is about the finest detail that the mixture has."""
_NEIGHBOURS = 24
PRIOR_TRIPS = 0.3
_VOTES, _PRIOR_VOTERS = 40, 5.0
_NEAR_SPREAD_FIXES = 1.2
_PRIOR_HOUR_TRIPS = 15


class Ends(NamedTuple):
    """The segments on which trips may end. The model keeps them, as a map may be cropped."""

    segment_id: Ints
    place: Floats  # [ends, 2]
    heading: Floats  # [ends, 2]
    trips: Floats
    """How many training trips ended there."""
    density: Floats
    """The log of the trips that ended on a square kilometre around it."""
    features: Floats
    hours: Floats
    """[ends, harmonics]: the mean of `hour_harmonics` over those trips, less that over all."""
    voted: Ints
    """[ends + 1, 3, votes]: where trips that passed along each went most often, as rows; -1 for
    none. The kinds are: an end about five fixes on, any end, and the place five fixes on."""
    votes: Floats
    """Their shares of all such trips."""
    voters: Floats  # [ends + 1, 3]

    @classmethod
    def of(cls, data: Dataset, frame: LocalProjection, scale_m: float) -> "Ends":
        """`scale_m` is the mean distance that is left five fixes from the end."""
        matched, city = data.matched, data.city
        network, last = city.network, matched.fix_segments[data.trips.offsets[1:] - 1]
        trips = np.bincount(last[last >= 0], minlength=len(city))
        passes = np.bincount(matched.routes.segment, minlength=len(city))
        chosen = np.lexsort((network.segment_id, -passes, -trips))[
            : np.clip((passes > 0).sum(), 1, _MOST_ENDS)
        ]
        chosen = chosen[np.argsort(network.segment_id[chosen])]
        place = (
            sum(
                to_plane(frame, network.lon[end[chosen]], network.lat[end[chosen]])
                for end in city.end_vertices
            )
            / 2
        )
        points, roads = as_features(np.asarray(place)), city.derived(Roads.of)
        weight = trips[chosen] + PRIOR_TRIPS
        density, close = (_log_density(points, weight, share * scale_m) for share in _BANDWIDTHS)
        features = as_features(
            roads.features[chosen],
            np.log(passes[chosen] + 3) / 2 - 2,
            close - density,
            _log_density(points, np.ones(len(points)), _BANDWIDTHS[0] * scale_m) / 2 - 2,
        )
        heading = as_features(unit(roads.entering[chosen] + roads.leaving[chosen]))
        counts = trips[chosen].astype(np.float32)
        ids, rows = network.segment_id[chosen], np.full(len(city) + 1, -1)
        rows[chosen] = np.arange(len(chosen))
        tables = zip(
            *(_top_votes(*kind, len(ids) + 1) for kind in _votes(matched, rows)), strict=True
        )
        votes = (np.stack(table, axis=1) for table in tables)
        harmonics, hours = hour_harmonics(data.trips), np.zeros((len(ids) + 1, 6), np.float32)
        np.add.at(hours, rows[last], harmonics - harmonics.mean(axis=0))
        hours = hours[:-1] / (counts[:, None] + _PRIOR_HOUR_TRIPS)
        return cls(
            ids, points, heading, counts, density.astype(np.float32), features, hours, *votes
        )

    def rows(self, segment_id: Ints) -> Ints:
        """The number of ends for a segment that is not among them."""
        found = np.searchsorted(self.segment_id, segment_id)
        return np.where(np.append(self.segment_id, -1)[found] == segment_id, found, len(self.trips))


def hour_harmonics(trips: Trips) -> Floats:
    """[trips, 6]: of the local time of departure; zero if it is unknown."""
    hour = trips.local_time(trips.departure).hour
    return as_features(np.exp(2j * np.pi * hour[:, None] / 24 * np.arange(1, 4)))


def _votes(matched: MatchedTrips, rows: Ints) -> list[tuple[Ints, Ints, Floats]]:
    """For each kind, a vote from every row of the routes: its source, its target and its weight."""
    trips, source = matched.trips, rows[matched.routes.segment]
    every, placed = np.arange(len(source)), np.flatnonzero(matched.fix_rows >= 0)
    fix = np.interp(every, matched.fix_rows[placed], placed) if len(placed) else 0.0 * every
    last, at_fix = (
        np.repeat(trips.offsets[1:] - 1, matched.routes.counts),
        rows[matched.fix_segments],
    )
    early = last - fix - HIDDEN_FIXES
    later = np.minimum(np.rint(fix).astype(np.int64) + HIDDEN_FIXES, last)
    near = np.exp(-0.5 * (early / _NEAR_SPREAD_FIXES) ** 2)
    return [
        (source, at_fix[last], near * (near > 0.1)),
        (source, at_fix[last], np.ones(len(fix))),
        (source, at_fix[later], 1.0 * (early > -0.5)),
    ]


def _top_votes(
    source: Ints, target: Ints, weight: Floats, size: int
) -> tuple[Ints, Floats, Floats]:
    used = (source >= 0) & (target >= 0) & (weight > 0)
    table = coo_array((weight[used], (source[used], target[used])), (size, size)).tocsr()
    owner, total = ragged.owners(table.indptr), table.sum(axis=1)
    order = np.argsort(owner - table.data / (total[owner] + 1), kind="stable")
    rank = np.arange(len(owner)) - table.indptr[owner]
    kept, at = order[rank < _VOTES], (owner[rank < _VOTES], rank[rank < _VOTES])
    voted, votes = np.full((size, _VOTES), -1, np.int16), np.zeros((size, _VOTES), np.float16)
    voted[at], votes[at] = table.indices[kept], table.data[kept] / (total[at[0]] + _PRIOR_VOTERS)
    return voted, votes, total.astype(np.float32)


def _log_density(points: Floats, weight: Floats, bandwidth_m: float) -> Floats:
    """At each point, for a square kilometre, by a Gaussian kernel over grid squares."""
    square = np.unique(points // bandwidth_m, axis=0, return_inverse=True)[1]
    total = np.bincount(square, weight)
    centres = np.column_stack([np.bincount(square, weight * axis) / total for axis in points.T])
    apart_m, near = KDTree(centres).query(points, list(range(1, min(_NEIGHBOURS, len(total)) + 1)))
    nearby = (total[near] * np.exp(-0.5 * (apart_m / bandwidth_m) ** 2)).sum(axis=1)
    return np.asarray(np.log(nearby / (2 * math.pi * (bandwidth_m / 1_000) ** 2)))
