"""How much slower or faster than expected a route will be, judged by trips that have just finished.

Observed and expected seconds are summed with exponential decay for all roads, each road class, each
grid square and each segment. Each ratio is shrunk towards that of the level above. The adjustment
is a weighted sum of a route's log ratios at these levels, for a short and a long half-life.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.city.routes import Routes
from waylore.tasks.travel_time.questions import RecentTrips

_HALF_LIVES_S = np.array([1_800.0, 6 * 3_600.0, 48 * 3_600.0])
_PRIOR_S = np.array([3_000.0, 3_000.0, 1_500.0, 300.0])
"""For each level, the expected seconds of driving that weigh as much as the level above."""
_SQUARE_DEGREES = 0.015
_MOST_LOG_RATIO = 0.6
"""A trip that differs more from its expected time counts as if it differed by this much."""
_MOST_DELAY_S = 120.0
"""A longer delay on one segment is a stop rather than traffic."""
DEFAULT_WEIGHTS = np.array([0, 0, 0.2, 0.2, 0, 0, 0.1, 0.3, 0, 0, 0, 0.2, -0.02])
"""For each half-life and level, then the intercept: delays are skewed, so sums of times overstate
the median trip."""
_DEFAULT_TRIPS = 5.0
"""The strength of the default weights in the fit."""


class Observations(NamedTuple):
    """The rows of recent trips, in order of arrival."""

    arrival: Floats
    offsets: Ints
    slots: Ints
    """[rows, levels]: positions in `keys`."""
    seconds: Floats
    """[rows, 2]: observed and expected."""
    keys: Ints
    """Sorted. A key names a level and a place in it, on any crop of the map."""

    @classmethod
    def of(cls, recent: RecentTrips, expected_row_s: Floats) -> "Observations":
        routes = recent.trips.known
        taken_s = np.minimum(recent.row_s, expected_row_s + _MOST_DELAY_S)
        ratio = ragged.sums(taken_s, routes.offsets) / ragged.sums(expected_row_s, routes.offsets)
        limited = ratio.clip(math.exp(-_MOST_LOG_RATIO), math.exp(_MOST_LOG_RATIO))
        taken_s = taken_s * np.repeat(limited / np.maximum(ratio, 1e-9), routes.counts)
        by_segment = recent.trips.city.derived(_keys)
        keys = np.unique(by_segment[np.unique(routes.segment)])
        slots = np.searchsorted(keys, by_segment).astype(np.int32)[routes.segment]
        seconds = np.column_stack([taken_s, expected_row_s]).astype(np.float32)
        return cls(recent.arrival, routes.offsets, slots, seconds, keys)

    def log_ratios(
        self, city: City, routes: Routes, expected_row_s: Floats, asked_at: Floats, usable: Ints
    ) -> Floats:
        """[routes, half-lives * levels + 1], each from the first `usable` trips alone."""
        keys = city.derived(_keys)[routes.segment]
        slots = np.searchsorted(self.keys, keys)
        slots = np.where(np.append(self.keys, -1)[slots] == keys, slots, len(self.keys))
        found = np.zeros((len(routes), len(_HALF_LIVES_S), len(_PRIOR_S)))
        sums = np.zeros((len(self.keys) + 1, 1 + 2 * len(_HALF_LIVES_S)))
        evidence = np.zeros(len(routes))
        queries = _Queries(routes.offsets, slots, expected_row_s.astype(float), asked_at, usable)
        _sweep(self, queries, np.argsort(usable, kind="stable"), sums, (found, evidence))
        total_s = np.maximum(ragged.sums(expected_row_s, routes.offsets), 1e-9)
        ratios = np.log1p(found.reshape(len(routes), -1) / total_s[:, None])
        return np.column_stack([ratios, evidence])


class _Queries(NamedTuple):
    offsets: Ints
    slots: Ints
    expected_s: Floats
    asked_at: Floats
    usable: Ints


def _keys(city: City) -> Ints:
    """[segments, levels]. Segment ids are positive, so the other levels take negative numbers."""
    network, start = city.network, city.end_vertices[0]
    east, north = ((axis[start] + 180) // _SQUARE_DEGREES for axis in (network.lon, network.lat))
    square = (east * 100_000 + north).astype(np.int64)
    road_class = network.road_class.astype(np.int64)
    return np.column_stack(
        [np.full(len(city), -2), -3 - road_class, -100 - square, network.segment_id]
    )


@lean_kernel
def _sweep(
    seen: Observations, queries: _Queries, order: Ints, sums: Floats, outputs: tuple[Floats, Floats]
) -> None:
    """A row of `sums` is a slot's last update, then observed and expected for each half-life."""
    (found, evidence), done = outputs, 0
    for query in order:
        while done < queries.usable[query]:
            _add_trip(seen, done, sums)
            done += 1
        for row in range(queries.offsets[query], queries.offsets[query + 1]):
            for life in range(len(_HALF_LIVES_S)):
                ratio = 1.0
                for level in range(len(_PRIOR_S)):
                    slot = sums[queries.slots[row, level]]
                    decay = 0.5 ** (max(queries.asked_at[query] - slot[0], 0) / _HALF_LIVES_S[life])
                    observed, expected = decay * slot[1 + 2 * life], decay * slot[2 + 2 * life]
                    ratio = (observed + _PRIOR_S[level] * ratio) / (expected + _PRIOR_S[level])
                    if level == 0 and life == 1:
                        evidence[query] = expected / (expected + _PRIOR_S[0])
                    found[query, life, level] += queries.expected_s[row] * (ratio - 1)


@lean_kernel
def _add_trip(seen: Observations, trip: int, sums: Floats) -> None:
    for row in range(seen.offsets[trip], seen.offsets[trip + 1]):
        for level in range(len(_PRIOR_S)):
            slot = sums[seen.slots[row, level]]
            age_s, slot[0] = max(seen.arrival[trip] - slot[0], 0), seen.arrival[trip]
            for life in range(len(_HALF_LIVES_S)):
                decay = 0.5 ** (age_s / _HALF_LIVES_S[life]) if age_s else 1.0
                for side in range(2):
                    at = 1 + 2 * life + side
                    slot[at] = slot[at] * decay + seen.seconds[row, side]


def fit_weights(log_ratios: Floats, log_errors: Floats) -> Floats:
    """Robust ridge regression of held-out trips' log errors, towards the default weights.

    Their sum is held near the default's, so that a lasting change on all roads is followed even if
    the held-out days had none. The last weight is an intercept, on the strength of the evidence.
    """
    is_ratio = np.arange(len(DEFAULT_WEIGHTS)) < len(DEFAULT_WEIGHTS) - 1
    penalty = _DEFAULT_TRIPS * np.eye(len(is_ratio)) + len(log_errors) * np.outer(
        is_ratio, is_ratio
    )
    weights = DEFAULT_WEIGHTS
    for _ in range(10):  # iteratively reweighted least squares, for the absolute error
        weighted = log_ratios.T / np.maximum(np.abs(log_errors - log_ratios @ weights), 0.03)
        weights = np.linalg.solve(
            weighted @ log_ratios + penalty, weighted @ log_errors + penalty @ DEFAULT_WEIGHTS
        )
    return weights
