"""How often each driver shows each mark, and what that says about a new trip."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.driver.traits import PERIODS, SHIFTS, Marks

_DOUBTS = 4.0 ** np.arange(8)
"""In trips: how many a driver needs before their own marks count as much as the fleet's."""


class Habit(NamedTuple):
    """One kind of mark: the log odds of each driver are their `lift`, less `cost` for any mark."""

    keys: Ints
    """Sorted: a mark within a period."""
    offsets: Ints
    driver: Ints  # int32
    lift: Floats  # float32
    cost: Floats
    """[periods, drivers]"""

    def evidence(self, marks: Marks, shift: Ints) -> Floats:
        """[trips, drivers]. Marks that no one has shown say nothing."""
        period, keys, weight = _keyed(marks, shift)
        row = np.searchsorted(self.keys, keys)
        seen = row < len(self.keys)
        seen[seen] = self.keys[row[seen]] == keys[seen]
        trip, weight = marks.trip[seen], weight[seen]
        nats = self.cost[period] * -np.bincount(trip, weight, len(shift))[:, None].astype(
            np.float32
        )
        _add_lifts(self, trip, row[seen], weight, nats)
        return soften(nats)


def soften(nats: Floats) -> Floats:
    """Damp strong evidence, in place: anyone has an odd trip now and then."""
    _soften(nats.reshape(-1))
    return nats


def learn_habit(
    past: tuple[Marks, Ints], driver: Ints, check: tuple[Marks, Ints], right: Ints, base: Floats
) -> Habit:
    """Count marks (each pair has their trips' shifts), smoothed as names the `right` drivers best.

    A private car's home gives it away at once, while cabs differ only over hundreds of trips.
    """
    from scipy.sparse import csr_array
    from scipy.special import log_softmax

    marks, drivers = past[0], len(base)
    period, keys, weight = _keyed(*past)
    keys, row = np.unique(keys, return_inverse=True)
    owner = driver[marks.trip]
    counts = csr_array((weight, (row, owner)), (len(keys), drivers))
    cell = period[marks.trip] * drivers + owner
    totals = np.bincount(cell, weight, (SHIFTS + 1) * drivers).reshape(-1, drivers)
    usual = counts.sum(axis=1) / totals.sum(axis=1)[keys % (SHIFTS + 1)]
    above_usual = (counts.data / np.repeat(usual, np.diff(counts.indptr))).astype(np.float32)
    offsets, who = counts.indptr.astype(np.int64), counts.indices.astype(np.int32)

    def smoothed(doubt: float) -> Habit:
        lift, cost = np.log1p(above_usual / doubt), np.log1p(totals / doubt)
        return Habit(keys, offsets, who, lift, cost.astype(np.float32))

    def fit(habit: Habit) -> float:
        scores = log_softmax(base + habit.evidence(*check), axis=1)
        return float(scores[np.arange(len(right)), right].sum(dtype=float))

    per_trip = max(float(weight.sum()), 1) / len(driver)
    return max((smoothed(float(doubt * per_trip)) for doubt in _DOUBTS[::-1]), key=fit)


def _keyed(marks: Marks, shift: Ints) -> tuple[Ints, Ints, Floats]:
    """Each trip's period; and each mark's key and weight, for those of one trip are much alike."""
    period = PERIODS[marks.period][shift]
    weight = 1 / np.sqrt(np.bincount(marks.trip)[marks.trip], dtype=np.float32)
    return period, marks.mark * (SHIFTS + 1) + period[marks.trip], weight


@lean_kernel
def _soften(nats: Floats) -> None:
    for index in range(len(nats)):
        nats[index] /= np.sqrt(np.float32(1) + np.float32(0.6) * abs(nats[index]))


@lean_kernel
def _add_lifts(habit: Habit, trip: Ints, row: Ints, weight: Floats, nats: Floats) -> None:
    for mark in range(len(trip)):
        first, end = habit.offsets[row[mark]], habit.offsets[row[mark] + 1]
        drivers, lifts, scores = habit.driver[first:end], habit.lift[first:end], nats[trip[mark]]
        for index in range(len(drivers)):
            scores[np.uint32(drivers[index])] += weight[mark] * lifts[index]
