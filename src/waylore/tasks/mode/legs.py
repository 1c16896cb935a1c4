"""Tracks to legs: cut at stays, at long gaps, and where walking and riding take turns."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._core.jit import lean_kernel
from waylore.tasks.mode.steps import find_steps
from waylore.trips import Trips
from waylore.trips.cleaning import timestamps
from waylore.trips.cleaning.cutting import GAP_S, still_steps
from waylore.trips.rows import FixColumns

_STAY_S, _STAY_M = 300.0, 50.0
_SMALLEST_M = 100
"""A receiver indoors wanders about this far."""
_STEP_S = 15
_SPEEDS_MPS, _RIDING = (0.3, 0.8, 1.8, 2.3, 3.0, 5.0), (0, -1, -1, 0, 1.5, 3)
"""What each second at a speed says for riding. Standing says nothing: everybody waits."""
_CHANGE = 90.0
"""The evidence that a change needs, in seconds of plain walking."""
_LONGEST_STEP_S = 120


class Legs(NamedTuple):
    """Runs of fixes in order. Legs that meet with no stay between them share a fix."""

    trip: Ints
    start: Ints
    fixes: Ints
    ended_by: pl.Series
    """stay, gap, change (of mode) or end (of the track)."""


def find_legs(trips: Trips) -> Legs:
    """The legs of timed trips. A trip that never leaves one place has none."""
    trip, first, counts = _outings(trips)
    outings = trips.select(trip, *ragged.spans(first, counts))
    steps = find_steps(outings, _STEP_S)
    evidence = np.interp(steps.speed_mps, _SPEEDS_MPS, _RIDING)
    riding = np.zeros(len(evidence), bool)
    _decide(steps.offsets, evidence * np.minimum(steps.seconds, _LONGEST_STEP_S), riding)

    opens = steps.first | (riding != np.roll(riding, 1))
    outing = steps.trip[opens]
    shift = (first - outings.offsets[:-1])[outing]
    start, last = steps.start[opens] + shift, steps.end[np.roll(opens, -1)] + shift
    closes_outing = np.roll(steps.first[opens], -1)
    last[closes_outing] = (first + counts - 1)[outing[closes_outing]]
    ended_by = np.where(closes_outing, _interruption(trips, trip[outing], last), "change")
    return Legs(trip[outing], start, last - start + 1, pl.Series(ended_by, dtype=pl.String))


def _outings(trips: Trips) -> tuple[Ints, Ints, Ints]:
    """The trip, first fix and number of fixes of each stretch between stays and gaps."""
    fixes = FixColumns(trips.lon, trips.lat, trips.time, np.zeros(len(trips.lon), np.int32))
    step_s = timestamps.steps(trips.time, trips.offsets)
    still = still_steps(fixes, trips.offsets, step_s, np.full(len(trips), _STAY_S), _STAY_M)
    first = np.flatnonzero(still | (step_s > GAP_S) | np.isnan(step_s))
    offsets = np.append(first, len(fixes))
    west, east = timestamps.extremes(trips.lon, offsets)
    south, north = timestamps.extremes(trips.lat, offsets)
    moves = distance_m(west, south, east, north) >= _SMALLEST_M
    trip = np.searchsorted(trips.offsets, first, side="right") - 1
    return trip[moves], first[moves], np.diff(offsets)[moves]


def _interruption(trips: Trips, trip: Ints, last: Ints) -> Array:
    """What follows these fixes. A silence is a gap only if it ends somewhere else."""
    after = np.minimum(last + 1, trips.offsets[trip + 1] - 1)
    away_m = distance_m(trips.lon[last], trips.lat[last], trips.lon[after], trips.lat[after])
    gap = (trips.time[after] - trips.time[last] > GAP_S) & (away_m > _STAY_M)
    return np.select([after == last, gap], ["end", "gap"], "stay")


@lean_kernel
def _decide(offsets: Ints, evidence: Floats, riding: Bools) -> None:
    """The best run of walking and riding through each row, with a cost for every change.

    With two states, Viterbi's search needs only the lead of one over the other, which overwrites
    `evidence`. Going back, the state changes where the other's lead would pay for it.
    """
    for row in range(len(offsets) - 1):
        lead = 0.0
        for step in range(offsets[row], offsets[row + 1]):
            lead = min(max(lead, -_CHANGE), _CHANGE) + evidence[step]
            evidence[step] = lead
        state = lead > 0
        for step in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            if abs(evidence[step]) > _CHANGE:
                state = evidence[step] > 0
            riding[step] = state
