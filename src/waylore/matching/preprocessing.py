"""The first step before Viterbi: mark the fixes that are outliers, frozen or inaccurate."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.matching.costs import TURN_BACK_S, CostParameters

MATCHED, OUTLIER, OFF_ROAD = 0, 1, 2
FIX_STATUSES = ("matched", "outlier", "off-road")

_IMPOSSIBLE_MPS = 90.0
JITTER_M = 80.0
DRIFT_MPS = 1.5
LOOK_AHEAD = 30
_FEW_FIXES = 5
_LONGEST_RUN = 128
_FAULT_S = 120.0  # a GPS fault seldom lasts longer
FROZEN_M = 0.5

COARSEST_TICK_S = 60.0
"""The coarsest timestamp resolution: two fixes with the same time may be this far apart."""


READING = np.dtype([("heading_deg", "f4"), ("speed_mps", "f4"), ("accuracy_m", "f4")])
"""What a receiver reports beside a position; NaN where it does not."""


class GpsTrack(NamedTuple):
    """The fixes of one trip."""

    points: Floats  # from `mercator_points`
    time: Floats
    readings: Array  # READING
    status: Ints  # written by the matcher


@lean_kernel
def gap_m(track: GpsTrack, first: int, second: int) -> float:
    """The straight distance between two fixes."""
    points = track.points
    x, y = points[second, 0] - points[first, 0], points[second, 1] - points[first, 1]
    return float(math.sqrt(x * x + y * y) * max(points[first, 2], points[second, 2]))


@lean_kernel
def gap_s(track: GpsTrack, first: int, second: int) -> float:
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
    return gap_m(track, first, second) > _IMPOSSIBLE_MPS * (gap_s(track, first, second) + 1)


@lean_kernel
def _speed_mps(track: GpsTrack, first: int, second: int) -> float:
    if first < 0 or second == len(track.time):
        return 0.0
    return gap_m(track, first, second) / gap_s(track, first, second)


@lean_kernel
def _is_jump(track: GpsTrack, first: int, second: int, min_mps: float, nearby_mps: float) -> bool:
    """Whether a step is impossible, or fast and over twice the speed of its neighbours."""
    fast = _speed_mps(track, first, second) > max(min_mps, 2 * nearby_mps)
    return (fast and gap_m(track, first, second) > JITTER_M) or is_unreachable(track, first, second)


@lean_kernel
def _is_spike(track: GpsTrack, costs: CostParameters, before: int, fix: int) -> bool:
    """Whether the track goes out to `fix` and comes straight back at high speed."""
    if fix + 1 == len(track.time):
        return False
    out_m, back_m = gap_m(track, before, fix), gap_m(track, fix, fix + 1)
    sharp = gap_m(track, before, fix + 1) < 0.5 * (out_m + back_m)
    back_mps = _speed_mps(track, fix, fix + 1)
    if not (sharp and back_mps > costs.spike_mps):
        return False
    if min(gap_s(track, before, fix), gap_s(track, fix, fix + 1)) < TURN_BACK_S:
        return True
    # With sparse fixes, the far end of a real trip there and back looks the same but for its speed.
    fastest_mps = max(_speed_mps(track, before, fix), back_mps)
    nearby_mps = max(_speed_mps(track, before - 1, before), _speed_mps(track, fix + 1, fix + 2))
    alone = len(track.time) == 3
    return fastest_mps > costs.top_speed_mps or (not alone and fastest_mps > 1.75 * nearby_mps)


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
    patience = LOOK_AHEAD if is_unreachable(track, before, fix) else 0
    for later in range(fix + 1, min(fix + _LONGEST_RUN, len(track.time))):
        if later - fix > patience and gap_s(track, before, later) > _FAULT_S:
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
    around_s = gap_s(track, max(before - 1, 0), min(fix + 1, len(track.time) - 1))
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
    return (brief or extent_m < JITTER_M) and extent_m + JITTER_M < jump_m


@lean_kernel
def _outlier_range(
    track: GpsTrack, costs: CostParameters, before: int, fix: int
) -> tuple[int, int]:
    """The range of outliers that the step from `before` to `fix` reveals; usually empty."""
    jump_m = gap_m(track, before, fix)
    if not (jump_m > JITTER_M and jump_m > costs.spike_mps * gap_s(track, before, fix)):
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
def _mark_inaccurate(track: GpsTrack, costs: CostParameters) -> None:
    """Mark the fixes whose reported error exceeds the search radius, unless most are so poor."""
    poor = 0
    for reading in track.readings:
        poor += reading.accuracy_m > costs.radius_m
    if 0 < poor <= len(track.time) // 2:
        for fix, reading in enumerate(track.readings):
            if reading.accuracy_m > costs.radius_m:
                track.status[fix] = OUTLIER


@lean_kernel
def _mark_frozen(track: GpsTrack, costs: CostParameters) -> None:
    """Mark the repeats of a position, if a jump then shows that the vehicle had driven on."""
    first = 0
    for fix in range(1, len(track.time)):
        if gap_m(track, first, fix) < FROZEN_M:
            continue
        if 0 < first < fix - 1:
            mean_mps = _speed_mps(track, first, fix)
            nearby_mps = max(mean_mps, _speed_mps(track, fix, fix + 1))
            if DRIFT_MPS < mean_mps < costs.top_speed_mps and _is_jump(
                track, fix - 1, fix, costs.spike_mps, nearby_mps
            ):
                track.status[first + 1 : fix] = OUTLIER
        first = fix


@lean_kernel
def mark_outliers(track: GpsTrack, costs: CostParameters) -> None:
    """Set each fix's status to OUTLIER or, for now, MATCHED."""
    track.status[:] = MATCHED
    _mark_inaccurate(track, costs)
    _mark_frozen(track, costs)
    before = -1
    for fix in range(len(track.time)):
        if track.status[fix] == MATCHED and before < 0:
            before = fix
        elif track.status[fix] == MATCHED:
            first, end = _outlier_range(track, costs, before, fix)
            track.status[first:end] = OUTLIER
            before = fix if track.status[fix] == MATCHED else before
