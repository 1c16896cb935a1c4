"""The step before Viterbi: mark outliers, and choose the key fixes that the model observes.

Fixes that are close to the last key fix, or that belong to a stop, are placed on the route later.
"""

import math
from typing import NamedTuple

from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.matching.costs import CostParameters

MATCHED, OUTLIER, OFF_ROAD = 0, 1, 2
FIX_STATUSES = ("matched", "outlier", "off-road")

_IMPOSSIBLE_MPS = 90.0
_JITTER_M = 80.0
_DRIFT_MPS = 1.5
_LOOK_AHEAD = 30
_FEW_FIXES = 5
_LONGEST_RUN = 128
_FAULT_S = 120.0  # a GPS fault seldom lasts longer
_STOP_SPACINGS = 6  # how far fixes may scatter during a stop, in units of `spacing_m`
_STOP_VISITS = 4

COARSEST_TICK_S = 60.0
"""The coarsest timestamp resolution: two fixes with the same time may be this far apart."""


class GpsTrack(NamedTuple):
    """The fixes of one trip."""

    points: Floats  # from `mercator_points`
    time: Floats
    status: Ints  # written by the matcher


@lean_kernel
def gap_m(track: GpsTrack, first: int, second: int) -> float:
    """The straight distance between two fixes."""
    points = track.points
    x, y = points[second, 0] - points[first, 0], points[second, 1] - points[first, 1]
    return float(math.sqrt(x * x + y * y) * max(points[first, 2], points[second, 2]))


@lean_kernel
def _gap_s(track: GpsTrack, first: int, second: int) -> float:
    """The time between two fixes; the timestamps' resolution if they are equal."""
    time = track.time
    if time[second] != time[first]:
        return float(time[second] - time[first])
    for away in range(1, _LONGEST_RUN):
        tick_s = time[min(second + away, len(time) - 1)] - time[max(first - away, 0)]
        if tick_s > 0:
            return float(min(tick_s, COARSEST_TICK_S))
    return COARSEST_TICK_S


@lean_kernel
def is_unreachable(track: GpsTrack, first: int, second: int) -> bool:
    """Whether the speed between two fixes is impossible on a road. False without times."""
    return gap_m(track, first, second) > _IMPOSSIBLE_MPS * (_gap_s(track, first, second) + 1)


@lean_kernel
def _speed_mps(track: GpsTrack, first: int, second: int) -> float:
    if first < 0 or second == len(track.time):
        return 0.0
    return gap_m(track, first, second) / _gap_s(track, first, second)


@lean_kernel
def _is_jump(track: GpsTrack, first: int, second: int, min_mps: float, nearby_mps: float) -> bool:
    """Whether a step is impossible, or fast and over twice the speed of its neighbours."""
    fast = _speed_mps(track, first, second) > max(min_mps, 2 * nearby_mps)
    return (fast and gap_m(track, first, second) > _JITTER_M) or is_unreachable(
        track, first, second
    )


@lean_kernel
def _is_spike(track: GpsTrack, costs: CostParameters, before: int, fix: int) -> bool:
    """Whether the track goes out to `fix` and comes straight back at high speed."""
    if fix + 1 == len(track.time):
        return False
    out_m, back_m = gap_m(track, before, fix), gap_m(track, fix, fix + 1)
    sharp = gap_m(track, before, fix + 1) < 0.5 * (out_m + back_m)
    return sharp and _speed_mps(track, fix, fix + 1) > costs.spike_mps


@lean_kernel
def _jumps_back(track: GpsTrack, before: int, fix: int, later: int) -> bool:
    """Whether the step to `later` cancels the one from `before` to `fix`."""
    points = track.points
    x = points[fix, 0] - points[before, 0] + points[later, 0] - points[later - 1, 0]
    y = points[fix, 1] - points[before, 1] + points[later, 1] - points[later - 1, 1]
    residual_m = min(math.sqrt(x * x + y * y) * points[before, 2], gap_m(track, before, later))
    return bool(residual_m < 0.5 * (gap_m(track, before, fix) + gap_m(track, later - 1, later)))


@lean_kernel
def _end_of_outlier_run(track: GpsTrack, costs: CostParameters, before: int, fix: int) -> int:
    """The fix at which a track that jumps away at `fix` jumps back; `fix` if there is none."""
    min_mps = 1.5 * costs.spike_mps
    if not _is_jump(track, before, fix, min_mps, _speed_mps(track, before - 1, before)):
        return fix
    patience = _LOOK_AHEAD if is_unreachable(track, before, fix) else 0
    for later in range(fix + 1, min(fix + _LONGEST_RUN, len(track.time))):
        if later - fix > patience and _gap_s(track, before, later) > _FAULT_S:
            break  # long enough for a real drive there and back
        onward_mps = _speed_mps(track, later, later + 1)
        if (
            _is_jump(track, later - 1, later, min_mps, onward_mps)
            and max(onward_mps, _speed_mps(track, before, later)) < _IMPOSSIBLE_MPS
            and _jumps_back(track, before, fix, later)
        ):
            return later
    return fix


@lean_kernel
def _is_discontinuity(track: GpsTrack, costs: CostParameters, before: int, fix: int) -> bool:
    """Whether a step is impossible, or too long a jump for a stale position catching up."""
    around_s = _gap_s(track, max(before - 1, 0), min(fix + 1, len(track.time) - 1))
    if gap_m(track, before, fix) < costs.spike_mps * around_s:
        return is_unreachable(track, before, fix)
    nearby_mps = max(_speed_mps(track, before - 1, before), _speed_mps(track, fix, fix + 1))
    return _is_jump(track, before, fix, costs.top_speed_mps, nearby_mps)


@lean_kernel
def _is_fragment(track: GpsTrack, first: int, last: int, jump_m: float) -> bool:
    """Whether these fixes are few, brief or stationary, and span less than the jump from them."""
    if last - first >= _LONGEST_RUN or 3 * (last - first + 1) > len(track.time):
        return False
    extent_m = 0.0
    for fix in range(first + 1, last + 1):
        extent_m = max(extent_m, gap_m(track, first, fix))
    brief = bool(track.time[last] - track.time[first] <= _FAULT_S)
    return (brief or extent_m < _JITTER_M) and extent_m + _JITTER_M < jump_m


@lean_kernel
def _outlier_range(
    track: GpsTrack, costs: CostParameters, before: int, fix: int
) -> tuple[int, int]:
    """The range of outliers that the step from `before` to `fix` reveals; usually empty."""
    jump_m = gap_m(track, before, fix)
    if not (jump_m > _JITTER_M and jump_m > costs.spike_mps * _gap_s(track, before, fix)):
        return fix, fix
    if _is_spike(track, costs, before, fix):
        return fix, fix + 1
    end, count = _end_of_outlier_run(track, costs, before, fix), len(track.time)
    if _is_discontinuity(track, costs, before, fix):
        # A track often starts with a stale position (a cold start), or ends with indoor noise.
        short_run = 0 < end - fix <= max(fix, _FEW_FIXES)
        if not short_run and _is_fragment(track, 0, before, jump_m):
            return 0, fix
        if end == fix and _is_fragment(track, fix, count - 1, jump_m):
            return fix, count
    return fix, end


@lean_kernel
def _mark_outliers(track: GpsTrack, costs: CostParameters) -> None:
    track.status[:] = MATCHED
    before = 0
    for fix in range(1, len(track.time)):
        if track.status[fix] == MATCHED:
            first, end = _outlier_range(track, costs, before, fix)
            track.status[first:end] = OUTLIER
            before = fix if track.status[fix] == MATCHED else before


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
    stopped = visits >= _STOP_VISITS and not _is_manoeuvre(track, arrival, departure)
    return (arrival if stopped else end), departure, end


@lean_kernel
def _is_manoeuvre(track: GpsTrack, first: int, last: int) -> bool:
    """Whether much of the distance between two fixes is real driving, as in a yard."""
    total_m = driven_m = 0.0
    for fix in range(first + 1, last + 1):
        step_m = gap_m(track, fix - 1, fix)
        total_m, driven_m = total_m + step_m, driven_m + step_m * _is_moving(track, fix)
    return driven_m > total_m / 4


@lean_kernel
def _is_moving(track: GpsTrack, fix: int) -> bool:
    """Whether the fixes around this one form a line, at a higher speed than GPS drift."""
    if fix < 2 or fix + 1 == len(track.time):
        return False
    path_m = (
        gap_m(track, fix - 2, fix - 1) + gap_m(track, fix - 1, fix) + gap_m(track, fix, fix + 1)
    )
    straight_m, seconds = gap_m(track, fix - 2, fix + 1), track.time[fix + 1] - track.time[fix - 2]
    return bool(straight_m > 0.9 * path_m and not straight_m < _DRIFT_MPS * seconds)


@lean_kernel
def _is_jitter(track: GpsTrack, costs: CostParameters, key: int, fix: int) -> bool:
    """Whether a fix is near the last key fix, or is noise around a parked vehicle."""
    if gap_m(track, key, fix) < costs.spacing_m:
        return True
    lingering = fix - key
    for later in range(fix, min(fix + _LOOK_AHEAD, len(track.time))):
        distance_m = gap_m(track, key, later)
        if distance_m > _JITTER_M:
            break
        lingering += distance_m < costs.spacing_m
        if distance_m < costs.spacing_m and lingering > 3:
            return not _is_moving(track, fix)
    return False


@lean_kernel
def choose_key_fixes(track: GpsTrack, costs: CostParameters, keys: Ints) -> int:
    """Mark the outliers, write the key fixes to `keys`, and return their count."""
    _mark_outliers(track, costs)
    count = last = arrival = departure = end = 0
    for fix in range(len(track.time)):
        if track.status[fix] == OUTLIER:
            continue
        if fix >= end:
            arrival, departure, end = _find_stop(track, costs, fix)
        if not count or not (
            arrival < fix <= departure or _is_jitter(track, costs, keys[count - 1], fix)
        ):
            if count and is_unreachable(track, last, fix) and keys[count - 1] != last:
                keys[count] = last  # so that the part before a jump keeps its full length
                count += 1
            keys[count] = fix
            count += 1
        last = fix
    if keys[count - 1] != last:
        keys[count] = last
        count += 1
    return count
