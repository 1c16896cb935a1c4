"""Tracks cut into legs at stays, long gaps and changes between walking and riding."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m
from waylore._core.jit import lean_kernel
from waylore.tasks.fix_filter import keep_fixes, reliable_fixes
from waylore.trips import Trips
from waylore.trips.cleaning import timestamps
from waylore.trips.cleaning.cutting import GAP_S
from waylore.trips.stops import still_steps

_STAY_S, _STAY_M = 300.0, 50.0
_SMALLEST_EXTENT_M = 100
"""A receiver indoors wanders about this far."""
SHORTEST_LEG_S = 30
"""A briefer move cannot be told from a receiver that corrects its position."""
_STEP_S = 15
_SPEEDS_MPS, _RIDING_EVIDENCE = (0.3, 0.8, 1.8, 2.3, 3.0, 5.0), (0, -1, -1, 0, 1.5, 3)
"""The evidence for riding, per second at each speed. Standing gives none, as all modes stop."""
_CHANGE_COST = 90.0
"""The cost of a change of state, in seconds of plain walking."""
_LONGEST_STEP_S = 120


@dataclass(frozen=True, eq=False)
class Steps:
    """Consecutive moves between fixes, long enough to hardly depend on the sampling rate."""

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
    """Steps of at least `least_s`, except a trip's last. Fixes are skipped, not interpolated."""
    return steps_between(trips, downsample(trips, least_s))


def steps_between(trips: Trips, kept: Bools) -> Steps:
    """The steps from each of these fixes to the next."""
    fixes = np.flatnonzero(kept)
    trip = np.searchsorted(trips.offsets, fixes, side="right") - 1
    joined = trip[1:] == trip[:-1]
    start, end, trip = fixes[:-1][joined], fixes[1:][joined], trip[1:][joined]
    ends = trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end]
    offsets = ragged.offsets_from(np.bincount(trip, minlength=len(trips)))
    seconds = trips.time[end] - trips.time[start]
    return Steps(offsets, trip, start, end, seconds, distance_m(*ends), bearing_rad(*ends))


def downsample(trips: Trips, least_s: float | Array) -> Bools:
    """A mask of the fixes left if they must be `least_s` apart, which may differ by trip."""
    kept = np.zeros(len(trips.time), bool)
    _downsample(trips.offsets, trips.time, np.full(len(trips), least_s, float), kept)
    return kept


@lean_kernel
def _downsample(offsets: Ints, time: Floats, least_s: Floats, kept: Bools) -> None:
    for trip in range(len(offsets) - 1):
        latest = -np.inf
        for fix in range(offsets[trip], offsets[trip + 1]):
            waited = time[fix] - latest
            if waited >= least_s[trip] or (fix == offsets[trip + 1] - 1 and waited > 0):
                kept[fix], latest = True, time[fix]


class Legs(NamedTuple):
    """Runs of fixes in order. Legs that meet with no stay between them share a fix."""

    trip: Ints
    start: Ints
    fixes: Ints
    ended_by: pl.Series
    """stay, gap, change (of mode) or end (of the track)."""


def find_legs(trips: Trips) -> Legs:
    """The legs of timed trips. A trip that never leaves one place has none."""
    reliable = reliable_fixes(trips)
    legs = _cut(keep_fixes(trips, reliable))
    start, last = reliable[legs.start], reliable[legs.start + legs.fixes - 1]
    return legs._replace(start=start, fixes=last - start + 1)


def _cut(trips: Trips) -> Legs:
    trip, first, counts = _moving_stretches(trips)
    stretches = trips.select(trip, *ragged.spans(first, counts))
    steps = find_steps(stretches, _STEP_S)
    evidence = np.interp(steps.speed_mps, _SPEEDS_MPS, _RIDING_EVIDENCE)
    riding = np.zeros(len(evidence), bool)
    _viterbi(steps.offsets, evidence * np.minimum(steps.seconds, _LONGEST_STEP_S), riding)

    opens = steps.first | (riding != np.roll(riding, 1))
    stretch = steps.trip[opens]
    shift = (first - stretches.offsets[:-1])[stretch]
    start, last = steps.start[opens] + shift, steps.end[np.roll(opens, -1)] + shift
    closes_stretch = np.roll(steps.first[opens], -1)
    last[closes_stretch] = (first + counts - 1)[stretch[closes_stretch]]
    ended_by = np.where(closes_stretch, _end_reason(trips, trip[stretch], last), "change")
    return Legs(trip[stretch], start, last - start + 1, pl.Series(ended_by, dtype=pl.String))


def _moving_stretches(trips: Trips) -> tuple[Ints, Ints, Ints]:
    """The trip, first fix and number of fixes of each stretch between stays and gaps."""
    step_s = timestamps.steps(trips.time, trips.offsets)
    still = still_steps(trips, trips.offsets, _STAY_S, _STAY_M)
    first = np.flatnonzero(still | (step_s > GAP_S) | np.isnan(step_s))
    offsets = np.append(first, len(trips.lon))
    west, east = timestamps.extremes(trips.lon, offsets)
    south, north = timestamps.extremes(trips.lat, offsets)
    moves = distance_m(west, south, east, north) >= _SMALLEST_EXTENT_M
    moves &= trips.time[offsets[1:] - 1] - trips.time[first] >= SHORTEST_LEG_S
    trip = np.searchsorted(trips.offsets, first, side="right") - 1
    return trip[moves], first[moves], np.diff(offsets)[moves]


def _end_reason(trips: Trips, trip: Ints, last: Ints) -> Array:
    """What follows these fixes. A long time without fixes is a gap only if it ends elsewhere."""
    after = np.minimum(last + 1, trips.offsets[trip + 1] - 1)
    away_m = distance_m(trips.lon[last], trips.lat[last], trips.lon[after], trips.lat[after])
    gap = (trips.time[after] - trips.time[last] > GAP_S) & (away_m > _STAY_M)
    return np.select([after == last, gap], ["end", "gap"], "stay")


@lean_kernel
def _viterbi(offsets: Ints, evidence: Floats, riding: Bools) -> None:
    """The best sequence of walking and riding for each row, with a cost for every change.

    With two states, only the lead of one over the other is needed, and it overwrites `evidence`.
    In backtracking, the state changes where the other's lead exceeds the cost.
    """
    for row in range(len(offsets) - 1):
        lead = 0.0
        for step in range(offsets[row], offsets[row + 1]):
            lead = min(max(lead, -_CHANGE_COST), _CHANGE_COST) + evidence[step]
            evidence[step] = lead
        state = lead > 0
        for step in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            if abs(evidence[step]) > _CHANGE_COST:
                state = evidence[step] > 0
            riding[step] = state
