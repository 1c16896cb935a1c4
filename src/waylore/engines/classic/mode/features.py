"""The kinematic features of a leg.

A feature is NaN where a leg has nothing to measure. Saved trees rely on the order of the features.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m, turn_rad
from waylore._core.jit import kernel
from waylore.tasks.legs import Steps, find_steps
from waylore.trips import Trips

FeatureColumns: TypeAlias = dict[str, Floats]
"""Named features, each with a value for every leg."""

_SCALES_S = (2, 5, 15, 60)
_MAIN_S = 5
_BANDS_MPS = (0.4, 1, 1.8, 2.8, 4.5, 7, 10, 14, 19, 25, 35)
_SPEED_RANGES_MPS = ((2.5, 6), (6, 11), (11, np.inf))
_HALTED_MPS = 1.0


def quantiles(
    name: str, values: Floats, weights: Array, offsets: Ints, percents: Sequence[int]
) -> FeatureColumns:
    """Weighted quantiles of each row, at rising `percents`. Items with no weight are ignored."""
    found = np.full((len(percents), len(offsets) - 1), np.nan)
    _quantiles(values, weights.astype(float), offsets, np.array(percents) / 100, found)
    return {f"{name}_p{percent}": row for percent, row in zip(percents, found, strict=True)}


def ratio(numerator: Array, denominator: Floats) -> Floats:
    """Quotients; NaN where there is nothing to divide by."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


@kernel
def _quantiles(values: Floats, weights: Floats, offsets: Ints, shares: Floats, out: Floats) -> None:
    items = np.empty(len(values), np.int64)
    for row in range(len(offsets) - 1):
        count, total = 0, 0.0
        for item in range(offsets[row], offsets[row + 1]):
            if weights[item] > 0:
                items[count] = item
                count, total = count + 1, total + weights[item]
        level, seen = 0, 0.0
        for place in np.argsort(values[items[:count]]):
            seen += weights[items[place]]
            while level < len(shares) and seen >= shares[level] * total * (1 - 1e-9):
                out[level, row] = values[items[place]]
                level += 1


class LegMotion(NamedTuple):
    """Legs as steps of a few seconds: short enough to show halts, long enough to average noise."""

    trips: Trips
    steps: Steps
    gap: Bools
    """Steps far longer than their leg's median, as in a tunnel."""
    halted: Bools

    @classmethod
    def of(cls, trips: Trips) -> "LegMotion":
        steps = find_steps(trips, _MAIN_S)
        return cls(trips, steps, _is_gap(steps), steps.speed_mps < _HALTED_MPS)

    def runs(self) -> tuple[Ints, Ints]:
        """The first step of each halt and each run between halts, and the legs' offsets there."""
        starts = np.flatnonzero(self.steps.first | (self.halted != np.roll(self.halted, 1)))
        return starts, np.searchsorted(starts, self.steps.offsets)


def motion_features(motion: LegMotion) -> FeatureColumns:
    """The features that do not depend on where a leg is."""
    columns = _totals(motion) | _halts(motion) | _gaps(motion)
    for scale_s in _SCALES_S:
        steps = motion.steps if scale_s == _MAIN_S else find_steps(motion.trips, scale_s)
        found = _dynamics(steps, by_speed=scale_s == _MAIN_S)
        columns |= {f"{name}_{scale_s}s": values for name, values in found.items()}
    return columns


def median_step_s(steps: Steps) -> Floats:
    """For each leg."""
    ones = np.ones(len(steps.seconds))
    return quantiles("step", steps.seconds, ones, steps.offsets, [50])["step_p50"]


def _is_gap(steps: Steps) -> Bools:
    return steps.seconds > 3 * median_step_s(steps)[steps.trip] + 15


def _totals(motion: LegMotion) -> FeatureColumns:
    trips, steps = motion.trips, motion.steps
    ends = [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
    length_m, straight_m = steps.total(steps.metres), distance_m(*ends)
    logged_s = steps.seconds * ~motion.gap
    bands = len(_BANDS_MPS) + 1
    band = steps.trip * bands + np.searchsorted(_BANDS_MPS, steps.speed_mps)
    in_band_s = np.bincount(band, logged_s, len(trips) * bands).reshape(-1, bands).T
    shares = ratio(in_band_s, steps.total(logged_s))
    return {
        "length_m": length_m,
        "straight_m": straight_m,
        "duration_s": trips.duration_s,
        "straightness": ratio(straight_m, length_m),
        "mean_mps": ratio(length_m, trips.duration_s),
        "straight_mps": ratio(straight_m, trips.duration_s),
        "moving_mps": ratio(length_m, steps.total(steps.seconds * ~motion.halted)),
        **{f"band_{number}": share for number, share in enumerate(shares)},
        **quantiles("cruise_mps", steps.speed_mps, steps.metres, steps.offsets, [25, 50, 75]),
    }


def _dynamics(steps: Steps, by_speed: bool) -> FeatureColumns:
    """Time-weighted quantiles, which are robust to outlying fixes and uneven sampling."""
    speed, logged = steps.speed_mps, ~_is_gap(steps)
    before = np.roll(speed, 1)
    between_s = (steps.seconds + np.roll(steps.seconds, 1)) / 2
    paired_s = between_s * (logged & np.roll(logged, 1) & ~steps.first)
    either_s = paired_s * (np.maximum(speed, before) > 0.7)
    both_s = paired_s * (np.minimum(speed, before) > 0.7)
    change = (speed - before) / between_s
    turn = np.abs(turn_rad(np.roll(steps.bearing_rad, 1), steps.bearing_rad))
    unevenness = np.abs(speed - before) / (speed + before + 0.1)
    cornering = turn * np.minimum(speed, before) / between_s
    offsets = steps.offsets
    columns = (
        quantiles("speed", speed, steps.seconds * logged, offsets, [10, 25, 50, 75, 90, 97])
        | quantiles("acceleration", change, either_s, offsets, [3, 15, 85, 97])
        | quantiles("unevenness", unevenness, both_s, offsets, [25, 50, 85])
        | quantiles("turn", turn, both_s, offsets, [25, 50, 75, 93])
        | quantiles("cornering", cornering, both_s, offsets, [50, 95])
    )
    # At the same speed, a car accelerates harder than a bus, and a train hardly turns.
    for low, high in _SPEED_RANGES_MPS if by_speed else ():
        in_range_s = paired_s * (speed + before >= 2 * low) * (speed + before < 2 * high)
        columns |= quantiles(f"acceleration_from_{low}", change, in_range_s, offsets, [10, 90])
        columns |= quantiles(f"speed_change_from_{low}", np.abs(change), in_range_s, offsets, [50])
        columns |= quantiles(f"turn_from_{low}", turn, in_range_s, offsets, [50, 90])
    return columns


def _halts(motion: LegMotion) -> FeatureColumns:
    """A bus halts briefly every few hundred metres, a train at even spacing, a car irregularly."""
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


def _gaps(motion: LegMotion) -> FeatureColumns:
    steps, gap = motion.steps, motion.gap
    gap_m = steps.metres * gap
    return {
        "gap_time": ratio(steps.total(steps.seconds * gap), steps.total(steps.seconds)),
        "gap_way": ratio(steps.total(gap_m), steps.total(steps.metres)),
        **quantiles("gap_mps", steps.speed_mps, gap_m, steps.offsets, [50]),
        **quantiles("gap_m", steps.metres, gap, steps.offsets, [50, 100]),
    }
