"""Features of a leg: its kinematics and, with a map, the railways and stops along it.

A feature is NaN where a leg has nothing to measure. Saved trees rely on the order of the features.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, distance_m, mercator, turn_rad
from waylore._core.jit import kernel
from waylore.city import City
from waylore.tasks.legs import Steps, find_steps
from waylore.trips import Trips

FeatureColumns: TypeAlias = dict[str, Floats]
"""Named features, each with a value for every leg."""

_SCALES_S = (2, 5, 15, 60)
_MAIN_S = 5
_BANDS_MPS = (0.4, 1, 1.8, 2.8, 4.5, 7, 10, 14, 19, 25, 35)
_SPEED_RANGES_MPS = ((2.5, 6), (6, 11), (11, np.inf))
_HALTED_MPS = 1.0

_UNDER_OR_IN_STREETS = ["tram", "subway"]
_RAIL_POINTS_M = 15
_ON_RAIL_M = 35
_STOPS = (("station", "stations", 150), ("stop", "bus_stops", 35))
"""The name of each kind of stop, its layer, and the metres within which a halt is at one."""
_FARTHEST_M = 400
_MARGIN_M = 500

_BATCH_FIXES = 100_000


def quantiles(
    name: str, values: Floats, weights: Array, offsets: Ints, percents: Sequence[int]
) -> FeatureColumns:
    """Weighted quantiles of each row, at rising `percents`. Items with no weight are ignored."""
    found = np.full((len(percents), len(offsets) - 1), np.nan)
    _quantiles(values, weights.astype(float), offsets, np.array(percents) / 100, found)
    return {f"{name}_p{percent}": row for percent, row in zip(percents, found, strict=True)}


def _ratio(numerator: Array, denominator: Floats) -> Floats:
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


class _LegMotion(NamedTuple):
    """Legs as steps of a few seconds: short enough to show halts, long enough to average noise."""

    trips: Trips
    steps: Steps
    gap: Bools
    """Steps far longer than their leg's median, as in a tunnel."""
    halted: Bools

    @classmethod
    def of(cls, trips: Trips) -> "_LegMotion":
        steps = find_steps(trips, _MAIN_S)
        return cls(trips, steps, _is_gap(steps), steps.speed_mps < _HALTED_MPS)

    def runs(self) -> tuple[Ints, Ints]:
        """The first step of each halt and each run between halts, and the legs' offsets there."""
        starts = np.flatnonzero(self.steps.first | (self.halted != np.roll(self.halted, 1)))
        return starts, np.searchsorted(starts, self.steps.offsets)


def _motion_features(motion: _LegMotion) -> FeatureColumns:
    """The features that do not depend on where a leg is."""
    columns = _totals(motion) | _halts(motion) | _gaps(motion)
    for scale_s in _SCALES_S:
        steps = motion.steps if scale_s == _MAIN_S else find_steps(motion.trips, scale_s)
        found = _dynamics(steps, by_speed=scale_s == _MAIN_S)
        columns |= {f"{name}_{scale_s}s": values for name, values in found.items()}
    return columns


def _median_step_s(steps: Steps) -> Floats:
    ones = np.ones(len(steps.seconds))
    return quantiles("step", steps.seconds, ones, steps.offsets, [50])["step_p50"]


def _is_gap(steps: Steps) -> Bools:
    return steps.seconds > 3 * _median_step_s(steps)[steps.trip] + 15


def _totals(motion: _LegMotion) -> FeatureColumns:
    trips, steps = motion.trips, motion.steps
    ends = [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
    length_m, straight_m = steps.total(steps.metres), distance_m(*ends)
    logged_s = steps.seconds * ~motion.gap
    bands = len(_BANDS_MPS) + 1
    band = steps.trip * bands + np.searchsorted(_BANDS_MPS, steps.speed_mps)
    in_band_s = np.bincount(band, logged_s, len(trips) * bands).reshape(-1, bands).T
    shares = _ratio(in_band_s, steps.total(logged_s))
    return {
        "length_m": length_m,
        "straight_m": straight_m,
        "duration_s": trips.duration_s,
        "straightness": _ratio(straight_m, length_m),
        "mean_mps": _ratio(length_m, trips.duration_s),
        "straight_mps": _ratio(straight_m, trips.duration_s),
        "moving_mps": _ratio(length_m, steps.total(steps.seconds * ~motion.halted)),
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


def _halts(motion: _LegMotion) -> FeatureColumns:
    """A bus halts briefly every few hundred metres, a train at even spacing, a car irregularly."""
    steps = motion.steps
    starts, offsets = motion.runs()
    seconds, metres = (np.add.reduceat(of, starts) for of in (steps.seconds, steps.metres))
    peak_mps = np.maximum.reduceat(steps.speed_mps, starts)
    halt = motion.halted[starts]
    run = ~halt & (metres > 50)
    km = steps.total(steps.metres) / 1000

    def per_km(counted: Bools) -> Floats:
        return _ratio(ragged.sums(counted, offsets), km)

    slow = steps.speed_mps < 3
    return {
        "halts_per_km": per_km(halt),
        "brief_halts_per_km": per_km(halt & (seconds >= 10) & (seconds <= 40)),
        "long_halts_per_km": per_km(halt & (seconds > 40)),
        "runs_per_km": per_km(run),
        "slowings_per_km": _ratio(steps.total(slow & ~np.roll(slow, 1) & ~steps.first), km),
        **quantiles("halt_s", seconds, halt, offsets, [25, 50, 75, 100]),
        **quantiles("run_m", metres, metres * run, offsets, [10, 50, 100]),
        **quantiles("run_s", seconds, run, offsets, [25, 50, 75]),
        **quantiles("run_peak_mps", peak_mps, run, offsets, [25, 50, 75]),
    }


def _gaps(motion: _LegMotion) -> FeatureColumns:
    steps, gap = motion.steps, motion.gap
    gap_m = steps.metres * gap
    return {
        "gap_time": _ratio(steps.total(steps.seconds * gap), steps.total(steps.seconds)),
        "gap_way": _ratio(steps.total(gap_m), steps.total(steps.metres)),
        **quantiles("gap_mps", steps.speed_mps, gap_m, steps.offsets, [50]),
        **quantiles("gap_m", steps.metres, gap, steps.offsets, [50, 100]),
    }


def transit_layers(city: City | None) -> list[str]:
    """The kinds of rail and of stop that a map has."""
    return [] if city is None else list(city.derived(_build_index))


def _transit_features(motion: _LegMotion, city: City) -> FeatureColumns:
    """Shares and distances; each is NaN if the map has nothing of its kind."""
    trips, steps, index = motion.trips, motion.steps, city.derived(_build_index)
    lon, lat = trips.lon[steps.end], trips.lat[steps.end]
    moved_m = steps.metres * ~motion.halted
    starts, offsets = motion.runs()
    halt = motion.halted[starts]

    def share_of_way(distance_m: Floats, within_m: float) -> Floats:
        return _ratio(steps.total(moved_m * _within(distance_m, within_m)), steps.total(moved_m))

    columns = {
        f"{layer}_share": share_of_way(_distance_m(index.get(layer), lon, lat), _ON_RAIL_M)
        for layer in ("railway", "street_rail")
    }
    columns["halts"] = ragged.sums(halt, offsets)
    for name, layer, within_m in _STOPS:
        tree = index.get(layer)
        distance_m = _distance_m(tree, lon, lat)
        served = _within(np.minimum.reduceat(distance_m, starts), within_m) * halt
        ends = [
            _distance_m(tree, at(trips.lon), at(trips.lat)) for at in (trips.at_start, trips.at_end)
        ]
        columns |= {
            f"{name}_way_share": share_of_way(distance_m, within_m),
            f"{name}_halt_share": _ratio(ragged.sums(served, offsets), columns["halts"]),
            f"{name}_nearer_end_m": np.minimum(*ends),
            f"{name}_farther_end_m": np.maximum(*ends),
        }
    return columns


def _within(distance_m: Floats, limit_m: float) -> Floats:
    return np.asarray(np.heaviside(limit_m - distance_m, 1))


def _distance_m(tree: Any, lon: Floats, lat: Floats) -> Floats:
    if tree is None:
        return np.full(len(lon), np.nan)
    scale = np.cos(np.radians(lat))
    points, reach = np.column_stack(mercator(lon, lat)), _FARTHEST_M / scale.min(initial=1)
    away, _ = tree.query(points, distance_upper_bound=reach)
    return np.asarray(np.minimum(away * scale, _FARTHEST_M))


def _build_index(city: City) -> dict[str, Any]:
    """A k-d tree in Mercator units for each layer that the map has."""
    import shapely
    from scipy.spatial import KDTree

    layers, in_streets = {}, pl.col("kind").is_in(_UNDER_OR_IN_STREETS)
    for name, chosen in (("railway", ~in_streets), ("street_rail", in_streets)):
        lines = shapely.from_wkb(city.rail.filter(chosen)["geometry"].to_numpy())
        dense = shapely.segmentize(lines, _RAIL_POINTS_M / METRES_PER_DEGREE)
        layers[name] = shapely.get_coordinates(dense)
    for name, kind in (("stations", "rail"), ("bus_stops", "bus")):
        layers[name] = city.stops.filter(kind=kind).select("lon", "lat").to_numpy()
    return {n: KDTree(np.column_stack(mercator(*at.T))) for n, at in layers.items() if len(at)}


class LegFeatures(NamedTuple):
    """The features of some legs. `transit` is empty unless some are `mapped`."""

    motion: FeatureColumns
    transit: FeatureColumns
    mapped: Bools
    """The legs that lie mostly within a map that shows public transport."""
    step_s: Floats
    """The median step. The trees do not see it, since a sampling rate identifies a user."""


def leg_features(legs: Trips, city: City | None) -> Iterator[LegFeatures]:
    """The legs' features, a batch at a time so that memory does not grow with their number."""
    for first, last in ragged.batches(legs.offsets, _BATCH_FIXES):
        batch = legs if last - first == len(legs) else legs.take(np.arange(first, last))
        motion, mapped = _LegMotion.of(batch), np.zeros(len(batch), bool)
        if city is not None and transit_layers(city):
            inside = city.box.grown(_MARGIN_M).holds(batch.lon, batch.lat)
            mapped = ragged.sums(inside, batch.offsets) >= 0.8 * batch.fix_counts
        transit = _transit_features(motion, city) if city is not None and mapped.any() else {}
        yield LegFeatures(_motion_features(motion), transit, mapped, _median_step_s(motion.steps))
