"""Tracks as steps of some least duration, so that what is measured hardly depends on the device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m
from waylore._core.jit import lean_kernel
from waylore.trips import Trips


@dataclass(frozen=True, eq=False)
class Steps:
    """Straight moves from fix to fix, each starting where the last of its trip ended."""

    offsets: Ints
    trip: Ints
    start: Ints
    """The fix at which each step starts."""
    end: Ints
    seconds: Floats
    metres: Floats
    bearing_rad: Floats

    @cached_property
    def speed_mps(self) -> Floats:
        return self.metres / self.seconds

    @cached_property
    def first(self) -> Bools:
        """Whether each step begins its trip."""
        return np.asarray(np.diff(self.trip, prepend=-1) != 0)

    def total(self, values: Array) -> Floats:
        """The sum of a per-step column over each trip."""
        return np.bincount(self.trip, values, len(self.offsets) - 1).astype(float)


def find_steps(trips: Trips, least_s: float) -> Steps:
    """Steps of at least `least_s`, but for a trip's last. Fixes are skipped and never invented."""
    kept = spaced(trips, least_s)
    fixes = np.flatnonzero(kept)
    trip = np.searchsorted(trips.offsets, fixes, side="right") - 1
    joined = trip[1:] == trip[:-1]
    start, end, trip = fixes[:-1][joined], fixes[1:][joined], trip[1:][joined]
    ends = trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end]
    offsets = ragged.offsets_from(np.bincount(trip, minlength=len(trips)))
    seconds = trips.time[end] - trips.time[start]
    return Steps(offsets, trip, start, end, seconds, distance_m(*ends), bearing_rad(*ends))


def spaced(trips: Trips, least_s: float | Array) -> Bools:
    """The fixes that a device would have kept, had it waited `least_s` after each (by trip)."""
    kept = np.zeros(len(trips.time), bool)
    _space(trips.offsets, trips.time, np.full(len(trips), least_s, float), kept)
    return kept


@lean_kernel
def _space(offsets: Ints, time: Floats, least_s: Floats, kept: Bools) -> None:
    for trip in range(len(offsets) - 1):
        latest = -np.inf
        for fix in range(offsets[trip], offsets[trip + 1]):
            waited = time[fix] - latest
            if waited >= least_s[trip] or (fix == offsets[trip + 1] - 1 and waited > 0):
                kept[fix], latest = True, time[fix]
