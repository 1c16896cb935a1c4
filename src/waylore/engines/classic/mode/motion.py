"""How a leg moves: speeds, changes of speed and heading, halts and silences."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore.engines.classic.mode.summaries import Columns, quantiles, ratio
from waylore.tasks.mode.steps import Steps, find_steps
from waylore.trips import Trips

_SCALES_S = (2, 5, 15, 60)
_MAIN_S = 5
_BANDS_MPS = (0.4, 1, 1.8, 2.8, 4.5, 7, 10, 14, 19, 25, 35)
_GEARS_MPS = ((2.5, 6), (6, 11), (11, np.inf))
_HALTED_MPS = 1.0


class Motion(NamedTuple):
    """Legs as steps of a few seconds, on which halts show but noise is not yet speed."""

    trips: Trips
    steps: Steps
    silent: Bools
    """Steps far longer than is usual in their leg, as in a tunnel."""
    halted: Bools

    @classmethod
    def of(cls, trips: Trips) -> "Motion":
        steps = find_steps(trips, _MAIN_S)
        return cls(trips, steps, _silent(steps), steps.speed_mps < _HALTED_MPS)

    def runs(self) -> tuple[Ints, Ints]:
        """The first step of each halt and each run between halts, and the legs' offsets there."""
        starts = np.flatnonzero(self.steps.first | (self.halted != np.roll(self.halted, 1)))
        return starts, np.searchsorted(starts, self.steps.offsets)


def motion_features(motion: Motion) -> Columns:
    """Everything that can be told from a leg without knowing where it is."""
    columns = _outline(motion) | _halts(motion) | _silences(motion)
    for scale_s in _SCALES_S:
        steps = motion.steps if scale_s == _MAIN_S else find_steps(motion.trips, scale_s)
        found = _dynamics(steps, by_gear=scale_s == _MAIN_S)
        columns |= {f"{name}_{scale_s}s": values for name, values in found.items()}
    return columns


def usual_step_s(steps: Steps) -> Floats:
    """The median duration of each leg's steps."""
    ones = np.ones(len(steps.seconds))
    return quantiles("step", steps.seconds, ones, steps.offsets, [50])["step_p50"]


def _silent(steps: Steps) -> Bools:
    return steps.seconds > 3 * usual_step_s(steps)[steps.trip] + 15


def _outline(motion: Motion) -> Columns:
    trips, steps = motion.trips, motion.steps
    ends = [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
    length_m, beeline_m = steps.total(steps.metres), distance_m(*ends)
    heard_s = steps.seconds * ~motion.silent
    bands = len(_BANDS_MPS) + 1
    band = steps.trip * bands + np.searchsorted(_BANDS_MPS, steps.speed_mps)
    in_band_s = np.bincount(band, heard_s, len(trips) * bands).reshape(-1, bands).T
    shares = ratio(in_band_s, steps.total(heard_s))
    return {
        "length_m": length_m,
        "beeline_m": beeline_m,
        "duration_s": trips.duration_s,
        "straightness": ratio(beeline_m, length_m),
        "mean_mps": ratio(length_m, trips.duration_s),
        "beeline_mps": ratio(beeline_m, trips.duration_s),
        "moving_mps": ratio(length_m, steps.total(steps.seconds * ~motion.halted)),
        **{f"band_{number}": share for number, share in enumerate(shares)},
        **quantiles("cruise_mps", steps.speed_mps, steps.metres, steps.offsets, [25, 50, 75]),
    }


def _dynamics(steps: Steps, by_gear: bool) -> Columns:
    """Time-weighted quantiles, which neither a wild fix nor an uneven rate can move far."""
    speed, heard = steps.speed_mps, ~_silent(steps)
    before = np.roll(speed, 1)
    between_s = (steps.seconds + np.roll(steps.seconds, 1)) / 2
    paired_s = between_s * (heard & np.roll(heard, 1) & ~steps.first)
    either_s = paired_s * (np.maximum(speed, before) > 0.7)
    both_s = paired_s * (np.minimum(speed, before) > 0.7)
    change = (speed - before) / between_s
    turn = np.abs(turn_rad(np.roll(steps.bearing_rad, 1), steps.bearing_rad))
    unevenness = np.abs(speed - before) / (speed + before + 0.1)
    cornering = turn * np.minimum(speed, before) / between_s
    offsets = steps.offsets
    columns = (
        quantiles("speed", speed, steps.seconds * heard, offsets, [10, 25, 50, 75, 90, 97])
        | quantiles("acceleration", change, either_s, offsets, [3, 15, 85, 97])
        | quantiles("unevenness", unevenness, both_s, offsets, [25, 50, 85])
        | quantiles("turn", turn, both_s, offsets, [25, 50, 75, 93])
        | quantiles("cornering", cornering, both_s, offsets, [50, 95])
    )
    # At the same speed, a car pulls away harder than a bus, and a train hardly turns.
    for low, high in _GEARS_MPS if by_gear else ():
        in_gear_s = paired_s * (speed + before >= 2 * low) * (speed + before < 2 * high)
        columns |= quantiles(f"acceleration_from_{low}", change, in_gear_s, offsets, [10, 90])
        columns |= quantiles(f"jolt_from_{low}", np.abs(change), in_gear_s, offsets, [50])
        columns |= quantiles(f"turn_from_{low}", turn, in_gear_s, offsets, [50, 90])
    return columns


def _halts(motion: Motion) -> Columns:
    """A bus halts briefly every few hundred metres, a train evenly, a car as the lights fall."""
    steps = motion.steps
    starts, offsets = motion.runs()
    seconds, metres = (np.add.reduceat(of, starts) for of in (steps.seconds, steps.metres))
    peak_mps = np.maximum.reduceat(steps.speed_mps, starts)
    halt = motion.halted[starts]
    run = ~halt & (metres > 50)
    km = steps.total(steps.metres) / 1000

    def per_km(counted: Bools) -> Floats:
        return ratio(ragged.sums(counted, offsets), km)

    slow = steps.speed_mps < 3
    return {
        "halts_per_km": per_km(halt),
        "brief_halts_per_km": per_km(halt & (seconds >= 10) & (seconds <= 40)),
        "long_halts_per_km": per_km(halt & (seconds > 40)),
        "runs_per_km": per_km(run),
        "slowings_per_km": ratio(steps.total(slow & ~np.roll(slow, 1) & ~steps.first), km),
        **quantiles("halt_s", seconds, halt, offsets, [25, 50, 75, 100]),
        **quantiles("run_m", metres, metres * run, offsets, [10, 50, 100]),
        **quantiles("run_s", seconds, run, offsets, [25, 50, 75]),
        **quantiles("run_peak_mps", peak_mps, run, offsets, [25, 50, 75]),
    }


def _silences(motion: Motion) -> Columns:
    steps, silent = motion.steps, motion.silent
    silent_m = steps.metres * silent
    return {
        "silent_time": ratio(steps.total(steps.seconds * silent), steps.total(steps.seconds)),
        "silent_way": ratio(steps.total(silent_m), steps.total(steps.metres)),
        **quantiles("silent_mps", steps.speed_mps, silent_m, steps.offsets, [50]),
        **quantiles("silent_m", steps.metres, silent, steps.offsets, [50, 100]),
    }
