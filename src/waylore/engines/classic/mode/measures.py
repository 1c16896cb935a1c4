"""A few measures of a leg that mean the same on any phone and at any sampling rate.

They are taken over steps that are long beside the fixes' errors. A count comes with the distance
over which it could have been seen, so that a sparse track says little, and not "no stops".
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore.engines.classic.mode.features import median_step_s, quantiles, ratio
from waylore.tasks.fix_filter import downsample_by_error, error_m, keep_fixes, reliable_fixes
from waylore.tasks.legs import SHORTEST_LEG_S, Steps, find_steps, steps_between
from waylore.trips import Trips

_SPEED_STEP_S, _LENGTH_STEP_S, _CHORD_M = 15, 45, 100
_LONGEST_WEIGHT_S = 600
"""One step counts for no longer, so that a pause in logging does not outweigh the ride."""
_MOVING_MPS, _RIDING_MPS = 0.5, 4.0
_STOPPED_SHARE = 0.3
"""Of the top speed. A step that holds a brief stop is slow, but seldom still."""
_STOP_S = 20
"""Longer steps miss a growing share of stops."""
_CORNER_RAD = np.radians([50, 130])
"""Rails do not turn so sharply between chords. A sharper turn is mostly a wrong fix."""
_LONGEST_CHORD_M = 1000
_LARGEST_SCATTER_M = 300
_FEWEST_FIXES = 3
_FASTEST_MPS = 100


class Measures(NamedTuple):
    """Each has a value for every leg, or NaN."""

    km: Floats
    journey_mps: Floats
    """The mean speed, stops included."""
    top_mps: Floats
    """The speed that is exceeded for 7% of the time in motion."""
    stops: Floats
    stops_km: Floats
    """The distance over which stops would show."""
    corners: Floats
    corners_km: Floats
    circuity: Floats
    """The share of the length that a straight line would save."""
    unseen_share: Floats
    """The share of the way that was ridden while the phone gave no reliable fix, as in tunnels."""
    step_s: Floats


def reliable_legs(legs: Trips) -> Trips:
    """The reliable fixes. One that states no accuracy gets the scatter of its leg's fixes."""
    kept = reliable_fixes(legs)
    stated = legs.fix_value("accuracy_m")[kept]
    scatter_m = np.minimum(_scatter_m(legs, kept), _LARGEST_SCATTER_M)
    legs = keep_fixes(legs, kept)
    accuracy_m = np.where(np.isnan(stated), np.repeat(scatter_m, legs.fix_counts), stated)
    return replace(legs, fix_values={"accuracy_m": accuracy_m})


def _scatter_m(legs: Trips, kept: Ints) -> Floats:
    """For each leg, how far its fixes lie from the track through the kept ones."""
    owner, off_m = ragged.owners(legs.offsets), np.zeros(len(legs.time))
    dropped = np.delete(np.arange(len(off_m)), kept)
    place = np.searchsorted(kept, dropped)
    before, after = kept[np.maximum(place - 1, 0)], kept[np.minimum(place, len(kept) - 1)]
    inside = (owner[before] == owner[after]) & (before < after)
    fix, before, after = dropped[inside], before[inside], after[inside]
    share = (legs.time[fix] - legs.time[before]) / (legs.time[after] - legs.time[before])
    at = (axis[before] + share * (axis[after] - axis[before]) for axis in (legs.lon, legs.lat))
    off_m[fix] = distance_m(legs.lon[fix], legs.lat[fix], *at)
    return _quantile(off_m, np.ones(len(off_m)), legs.offsets, 85)


def measure(legs: Trips, reliable: Trips) -> Measures:
    """The measures of legs, given their `reliable_legs`."""
    steps, long, chords = (
        steps_between(reliable, downsample_by_error(reliable, *least))
        for least in ((_SPEED_STEP_S, 0), (_LENGTH_STEP_S, 0), (0, _CHORD_M))
    )
    weight_s = np.minimum(long.seconds, _LONGEST_WEIGHT_S)
    journey_mps = ratio(long.total(long.speed_mps * weight_s), long.total(weight_s))
    speed = steps.speed_mps
    moving_s = np.minimum(steps.seconds, _LONGEST_WEIGHT_S) * (speed > _MOVING_MPS)
    top_mps = np.fmax(_quantile(speed, moving_s, steps.offsets, 93), journey_mps)
    stopped = speed < _STOPPED_SHARE * top_mps[steps.trip]
    usual_s = median_step_s(find_steps(legs, 5))
    unseen = (steps.seconds > np.maximum(3 * usual_s, 60)[steps.trip]) & (speed > _RIDING_MPS)
    ends = [
        at(axis)
        for at in (reliable.at_start, reliable.at_end)
        for axis in (reliable.lon, reliable.lat)
    ]
    return Measures(
        long.total(long.metres) / 1000,
        journey_mps,
        top_mps,
        steps.total(stopped & ~np.roll(stopped, 1) & ~steps.first),
        steps.total(steps.metres * np.minimum(_STOP_S / steps.seconds, 1) ** 1.2) / 1000,
        *_corners(chords),
        1 - ratio(distance_m(*ends), chords.total(chords.metres)),
        ratio(steps.total(steps.metres * unseen), steps.total(steps.metres)),
        median_step_s(steps),
    )


def _corners(chords: Steps) -> tuple[Floats, Floats]:
    """The number of corners, and the kilometres over which they would show."""
    turn = np.abs(turn_rad(np.roll(chords.bearing_rad, 1), chords.bearing_rad))
    seen = ~chords.first & (np.maximum(chords.metres, np.roll(chords.metres, 1)) < _LONGEST_CHORD_M)
    corner = seen & (turn > _CORNER_RAD[0]) & (turn < _CORNER_RAD[1])
    return chords.total(corner), chords.total(chords.metres * seen) / 1000


def too_thin(legs: Trips, reliable: Trips, measures: Measures) -> Bools:
    """The legs that are too brief, too short beside their errors, or too fast for the ground."""
    offsets, counts = reliable.offsets, reliable.fix_counts
    start = (np.repeat(reliable.at_start(axis), counts) for axis in (reliable.lon, reliable.lat))
    error = error_m(reliable)
    unsure_m = np.hypot(error, np.repeat(reliable.at_start(error), counts))
    moves = ragged.sums(distance_m(reliable.lon, reliable.lat, *start) > unsure_m, offsets) > 0
    enough = (legs.fix_counts >= _FEWEST_FIXES) & (reliable.duration_s >= SHORTEST_LEG_S)
    return np.asarray(~(enough & moves & (measures.journey_mps <= _FASTEST_MPS)))


def _quantile(values: Floats, weights: Array, offsets: Ints, percent: int) -> Floats:
    return quantiles("", values, weights, offsets, [percent])[f"_p{percent}"]
