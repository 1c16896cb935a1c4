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
_KEPT_SUMS = 3
_DEFAULT_TRIPS = 5.0
"""The strength of the default weights in the fit."""


class _Observations(NamedTuple):
    """The rows of recent trips, in order of arrival."""

    arrival: Floats
    offsets: Ints
    slots: Ints
    """[rows, levels]: rows of the sums."""
    seconds: Floats
    """[rows, 2]: observed and expected."""


class RecentTraffic:
    """Recent trips beside their expected times. Threads may share it."""

    def __init__(self, recent: RecentTrips, expected_row_s: Floats) -> None:
        routes, city = recent.trips.known, recent.trips.city
        taken_s = np.minimum(recent.row_s, expected_row_s + _MOST_DELAY_S)
        ratio = ragged.sums(taken_s, routes.offsets) / ragged.sums(expected_row_s, routes.offsets)
        limited = ratio.clip(math.exp(-_MOST_LOG_RATIO), math.exp(_MOST_LOG_RATIO))
        taken_s = taken_s * np.repeat(limited / np.maximum(ratio, 1e-9), routes.counts)
        # A key names a level and a place in it, on any crop of the map.
        self._keys = np.unique(city.derived(_keys)[np.unique(routes.segment)])
        slots = city.derived(self._slots)[routes.segment]
        seconds = np.column_stack([taken_s, expected_row_s]).astype(np.float32)
        self._seen = _Observations(recent.arrival, routes.offsets, slots, seconds)
        self._kept_sums: dict[int, Floats] = {}

    def log_ratios(
        self, city: City, routes: Routes, expected_row_s: Floats, asked_at: Floats
    ) -> Floats:
        """[routes, half-lives * levels + 1], each from the trips that ended before `asked_at`."""
        slots = city.derived(self._slots)[routes.segment]
        return self._log_ratios(routes.offsets, slots, expected_row_s.astype(float), asked_at)

    def log_ratios_around(self, city: City, segments: Ints, asked_at: float) -> Floats:
        """The same for driving in the grid squares of these segments, on no road in particular."""
        slots = city.derived(self._slots)[segments]
        slots[:, 1::2] = len(self._keys)
        ones = np.ones(len(segments))
        return self._log_ratios(np.arange(len(segments) + 1), slots, ones, ones * asked_at)

    def prepare(self, city: City) -> None:
        """Work out now what a question asked after all the trips will need."""
        self.log_ratios_around(city, np.zeros(1, int), self._seen.arrival.max(initial=0) + 1)

    def _log_ratios(self, offsets: Ints, slots: Ints, row_s: Floats, asked_at: Floats) -> Floats:
        found = np.zeros((len(asked_at), len(DEFAULT_WEIGHTS)))
        if not len(found):
            return found
        usable = self._seen.arrival.searchsorted(asked_at)
        order = usable.argsort(kind="stable")
        sums = self._sums_of(int(usable[order[0]]))
        if usable[order[-1]] > usable[order[0]]:  # the sweep will add trips
            sums = sums.copy()
        _sweep(self._seen, _Queries(offsets, slots, row_s, asked_at, usable), order, sums, found)
        total_s = np.maximum(ragged.sums(row_s, offsets), 1e-9)
        found[:, :-1] = np.log1p(found[:, :-1] / total_s[:, None])
        return found

    def _sums_of(self, count: int) -> Floats:
        """The sums after the first trips. Those of all trips are kept, and the last few others."""
        kept, every = self._kept_sums, len(self._seen.arrival)
        if count in kept:
            return kept[count]
        done = max((one for one in kept if one < count), default=0)
        shape = len(self._keys) + 1, 1 + 2 * len(_HALF_LIVES_S)
        sums = kept[done].copy() if done else np.zeros(shape)
        _add_trips(self._seen, done, count, sums)
        dropped = [one for one in kept if one != every][:-_KEPT_SUMS]
        self._kept_sums = {one: kept[one] for one in kept if one not in dropped} | {count: sums}
        return sums

    def _slots(self, city: City) -> Ints:
        """[segments, levels]. The last slot is for what no recent trip has passed."""
        keys = city.derived(_keys)
        slots = np.searchsorted(self._keys, keys)
        is_seen = np.append(self._keys, -1)[slots] == keys
        return np.where(is_seen, slots, len(self._keys)).astype(np.int32)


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
    seen: _Observations, queries: _Queries, order: Ints, sums: Floats, found: Floats
) -> None:
    """A row of `sums` is a slot's last update, then observed and expected for each half-life.

    They begin as those of the trips that the first query in `order` may use.
    """
    done = queries.usable[order[0]]
    for query in order:
        _add_trips(seen, done, queries.usable[query], sums)
        done = queries.usable[query]
        for row in range(queries.offsets[query], queries.offsets[query + 1]):
            for life in range(len(_HALF_LIVES_S)):
                ratio = 1.0
                for level in range(len(_PRIOR_S)):
                    slot = sums[queries.slots[row, level]]
                    decay = 0.5 ** (max(queries.asked_at[query] - slot[0], 0) / _HALF_LIVES_S[life])
                    observed, expected = decay * slot[1 + 2 * life], decay * slot[2 + 2 * life]
                    ratio = (observed + _PRIOR_S[level] * ratio) / (expected + _PRIOR_S[level])
                    if level == 0 and life == 1:
                        found[query, -1] = expected / (expected + _PRIOR_S[0])
                    column = life * len(_PRIOR_S) + level
                    found[query, column] += queries.expected_s[row] * (ratio - 1)


@lean_kernel
def _add_trips(seen: _Observations, first: int, end: int, sums: Floats) -> None:
    for trip in range(first, end):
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
