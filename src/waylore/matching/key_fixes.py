"""The second step before Viterbi: choose the key fixes that the model observes, and describe them.

Fixes that are close to the last key fix, or that belong to a stop, are placed on the route later.
"""

import math

import numpy as np

from waylore._core.arrays import Array
from waylore._core.jit import lean_kernel
from waylore.matching.costs import CostParameters
from waylore.matching.preprocessing import (
    DRIFT_MPS,
    JITTER_M,
    LOOK_AHEAD,
    MATCHED,
    OUTLIER,
    GpsTrack,
    gap_m,
    gap_s,
    is_unreachable,
)
from waylore.matching.search import CORRIDOR_M

KEY = np.dtype(
    [
        ("fix", "i8"),
        ("step_m", "f4"),  # the straight distance from the key fix before
        ("step_s", "f4"),
        ("pace_mps", "f4"),  # the highest speed on that step that is no surprise
        ("jump", "?"),  # no route is sought for that step
        ("silent", "?"),  # fixes that were due on that step did not come
        ("hits", "i4"),  # set by the decoder: the number of pieces near it
        ("credible", "?"),  # set by the decoder: it is on a road, and there was time to get there
        ("states", "i4"),  # set by the decoder
        ("first_step", "i4"),  # set by the decoder: its search tree
        ("end_step", "i4"),
    ],
    align=True,
)

_STOP_SPACINGS = 6  # how far fixes may scatter during a stop, in units of `spacing_m`
_STOP_VISITS = 4
_CALL_S = 25.0  # a shorter stop says little about where the vehicle was going
_STILL_MPS = 0.3
_LEAST_SILENCE_S = 10.0
# `Area.of_trips` keeps no roads along a step that is longer or faster, unless it is planned.
_LONGEST_STEP_M = 50_000.0
_FASTEST_STEP_MPS = 70.0


@lean_kernel
def _is_within(track: GpsTrack, fix: int, x: float, y: float, radius_m: float) -> bool:
    points = track.points
    square = (points[fix, 0] - x) ** 2 + (points[fix, 1] - y) ** 2
    return bool(square * points[fix, 2] ** 2 < radius_m**2)


@lean_kernel
def _cluster(track: GpsTrack, costs: CostParameters, start: int) -> tuple[int, float, float]:
    """The end of the cluster of fixes that begins at `start`, and its centroid."""
    points, count = track.points, 0
    x, y = points[start, 0], points[start, 1]
    for fix in range(start, len(track.time)):
        if track.status[fix] == MATCHED:
            if not _is_within(track, fix, x, y, _STOP_SPACINGS * costs.spacing_m):
                return fix, x, y
            count += 1
            x, y = x + (points[fix, 0] - x) / count, y + (points[fix, 1] - y) / count
    return len(track.time), x, y


@lean_kernel
def _find_stop(track: GpsTrack, costs: CostParameters, start: int) -> tuple[int, int, int]:
    """The arrival and departure of a noisy stop in the next cluster, and the cluster's end.

    A moving vehicle passes the centroid once or twice; the fixes of a stopped one keep returning.
    """
    end, x, y = _cluster(track, costs, start)
    arrival, departure, visits, away = end, end, 0, True
    for fix in range(start, end):
        if track.status[fix] == MATCHED:
            near = _is_within(track, fix, x, y, costs.spacing_m)
            if near:
                arrival, departure, visits = min(arrival, fix), fix, visits + away
            away = not near
    stopped = visits >= _STOP_VISITS and _driven_share(track, arrival, departure) <= 0.25
    return (arrival if stopped else end), departure, end


@lean_kernel
def _driven_share(track: GpsTrack, first: int, last: int) -> float:
    """The share of the distance between two fixes that is real driving, as in a yard."""
    total_m = driven_m = 0.0
    for fix in range(first + 1, last + 1):
        step_m = gap_m(track, fix - 1, fix)
        total_m, driven_m = total_m + step_m, driven_m + step_m * _is_moving(track, fix)
    return driven_m / max(total_m, 1e-9)


@lean_kernel
def _is_moving(track: GpsTrack, fix: int) -> bool:
    """Whether the fixes around this one form a line, at a higher speed than GPS drift."""
    if fix < 2 or fix + 1 == len(track.time):
        return False
    path_m = (
        gap_m(track, fix - 2, fix - 1) + gap_m(track, fix - 1, fix) + gap_m(track, fix, fix + 1)
    )
    straight_m, seconds = gap_m(track, fix - 2, fix + 1), track.time[fix + 1] - track.time[fix - 2]
    return bool(straight_m > 0.9 * path_m and not straight_m < DRIFT_MPS * seconds)


@lean_kernel
def _stood_still(track: GpsTrack, first: int, last: int) -> bool:
    """Whether the receiver reports no motion, and often enough to have seen any."""
    for fix in range(last, max(first, last - LOOK_AHEAD), -1):
        if not (track.readings[fix].speed_mps < _STILL_MPS and gap_s(track, fix - 1, fix) <= 15):
            return False
    return True


@lean_kernel
def _is_jitter(track: GpsTrack, costs: CostParameters, key: int, fix: int) -> bool:
    """Whether a fix is near the last key fix, or is noise around a parked vehicle."""
    if gap_m(track, key, fix) < costs.spacing_m:
        return True
    readings = track.readings
    if readings[key].speed_mps < _STILL_MPS and readings[fix].speed_mps < _STILL_MPS:
        drift_m = min(DRIFT_MPS * gap_s(track, key, fix), JITTER_M)
        if gap_m(track, key, fix) < drift_m and _stood_still(track, key, fix):
            return True
    lingering = fix - key
    for later in range(fix, min(fix + LOOK_AHEAD, len(track.time))):
        distance_m = gap_m(track, key, later)
        if distance_m > JITTER_M:
            break
        lingering += distance_m < costs.spacing_m
        if distance_m < costs.spacing_m and lingering > 3:
            return not _is_moving(track, fix)
    return False


@lean_kernel
def _distance_to_chord_m(track: GpsTrack, first: int, last: int, x: float, y: float) -> float:
    points = track.points
    east, north = points[last, 0] - points[first, 0], points[last, 1] - points[first, 1]
    x, y = x - points[first, 0], y - points[first, 1]
    along = min(max((x * east + y * north) / (east * east + north * north + 1e-9), 0.0), 1.0)
    return float(math.sqrt((x - along * east) ** 2 + (y - along * north) ** 2) * points[first, 2])


@lean_kernel
def _stop_between(track: GpsTrack, costs: CostParameters, first: int, last: int) -> int:
    """A fix at a stop that fills the time between two key fixes, off their line; or -1."""
    points, third = track.points, (last - first) // 3
    low, high = first + max(third, 1), last - max(third, 1) + 1
    x = y = 0.0
    for fix in range(low, high):
        x, y = x + points[fix, 0] / (high - low), y + points[fix, 1] / (high - low)
    if _distance_to_chord_m(track, first, last, x, y) < costs.apex_m:
        return -1
    centre, least, near = -1, np.inf, 0
    for fix in range(first + 1, last):
        if track.status[fix] == MATCHED and _is_within(track, fix, x, y, costs.apex_m):
            square, near = (points[fix, 0] - x) ** 2 + (points[fix, 1] - y) ** 2, near + 1
            centre, least = (fix, square) if square < least else (centre, least)
    return centre if 2 * near >= last - first - 1 else -1


@lean_kernel
def _apex_between(track: GpsTrack, costs: CostParameters, first: int, last: int) -> int:
    """The far end of a short side trip that would pass for jitter between two key fixes; or -1."""
    apex, farthest_m = -1, costs.apex_m
    for fix in range(first + 1, last):
        if track.status[fix] == MATCHED:
            x, y = track.points[fix, 0], track.points[fix, 1]
            away_m = _distance_to_chord_m(track, first, last, x, y)
            apex, farthest_m = (fix, away_m) if away_m > farthest_m else (apex, farthest_m)
    if apex < 0 or _driven_share(track, first, last) > 0.5:
        return apex
    stopped = track.time[last] - track.time[first] > _CALL_S
    return _stop_between(track, costs, first, last) if stopped else -1


@lean_kernel
def _append_key(track: GpsTrack, costs: CostParameters, keys: Array, count: int, fix: int) -> int:
    if count and keys[count - 1].fix < fix - 1:
        before = keys[count - 1].fix
        apex = _apex_between(track, costs, before, fix)
        out_m, back_m = gap_m(track, before, apex), gap_m(track, apex, fix)
        if apex >= 0 and out_m + back_m > 1.5 * gap_m(track, before, fix):  # more than a corner
            keys[count].fix = apex
            count += 1
    keys[count].fix = fix
    return count + 1


@lean_kernel
def choose_key_fixes(track: GpsTrack, costs: CostParameters, keys: Array) -> int:
    """Write the key fixes among those that are not outliers to `keys`, and return their count."""
    count = key = last = arrival = departure = end = 0
    for fix in range(len(track.time)):
        if track.status[fix] == OUTLIER:
            continue
        if fix >= end:
            arrival, departure, end = _find_stop(track, costs, fix)
        if not count or not (arrival < fix <= departure or _is_jitter(track, costs, key, fix)):
            if count and key != last and is_unreachable(track, last, fix):
                # The part before a jump keeps its full length.
                count = _append_key(track, costs, keys, count, last)
            count, key = _append_key(track, costs, keys, count, fix), fix
        last = fix
    return _append_key(track, costs, keys, count, last) if key != last else count


@lean_kernel
def describe_keys(track: GpsTrack, costs: CostParameters, keys: Array, planned: bool) -> None:
    """Fill in what the fixes around each key fix say about the step to it."""
    silence_s = max(3 * _usual_interval_s(track, keys), _LEAST_SILENCE_S)
    for index, key in enumerate(keys):
        fix, before = key.fix, keys[max(index - 1, 0)].fix
        key.step_m, seconds = gap_m(track, before, fix), track.time[fix] - track.time[before]
        key.step_s = gap_s(track, before, fix) if index else np.inf
        key.pace_mps = key.step_m / key.step_s
        beyond = key.step_m > _LONGEST_STEP_M or key.step_m > _FASTEST_STEP_MPS * seconds
        key.jump = index > 0 and is_unreachable(track, before, fix)
        key.jump |= beyond and key.step_m > CORRIDOR_M and not planned
        key.silent = seconds > silence_s and _has_silence(track, costs, before, fix, silence_s)
    before_mps = 0.0
    for index, key in enumerate(keys):
        nearby_mps = max(before_mps, key.pace_mps, keys[min(index + 1, len(keys) - 1)].pace_mps)
        before_mps, key.pace_mps = key.pace_mps, max(1.3 * nearby_mps, 0.3 * costs.top_speed_mps)


@lean_kernel
def _usual_interval_s(track: GpsTrack, keys: Array) -> float:
    """The usual time between fixes on the move: a geometric mean, which a few gaps hardly change.

    It is sampled at key fixes, so that a long stop with frequent fixes does not decide it.
    """
    product, count = 1.0, 0
    for index in range(1, len(keys), len(keys) // 24 + 1):
        product, count = product * gap_s(track, keys[index].fix - 1, keys[index].fix), count + 1
    return float(product ** (1 / max(count, 1)))


@lean_kernel
def _has_silence(
    track: GpsTrack, costs: CostParameters, first: int, last: int, silence_s: float
) -> bool:
    """Whether the vehicle moved on while no usable fix came for this long."""
    for fix in range(first + 1, last + 1):
        if track.status[fix] == MATCHED:
            late = track.time[fix] - track.time[first] > silence_s
            if late and gap_m(track, first, fix) > 2 * costs.spacing_m:
                return True
            first = fix
    return False


@lean_kernel
def is_call(track: GpsTrack, costs: CostParameters, key: int) -> bool:
    """Whether the vehicle drove up to this fix and stayed, rather than drifted past it."""
    first, last = _span_near(track, key, costs.spacing_m)
    wide_first, wide_last = _span_near(track, key, JITTER_M)
    time = track.time
    return bool(time[last] - time[first] > max(_CALL_S, (time[wide_last] - time[wide_first]) / 3))


@lean_kernel
def _span_near(track: GpsTrack, key: int, radius_m: float) -> tuple[int, int]:
    """The first and last of the consecutive fixes around one that are within a radius of it."""
    first = last = key
    while first > 0 and gap_m(track, key, first - 1) < radius_m:
        first -= 1
    while last + 1 < len(track.time) and gap_m(track, key, last + 1) < radius_m:
        last += 1
    return first, last
