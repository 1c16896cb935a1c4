"""One trip as the kernels see it, and which of its fixes the search visits."""

import math
from typing import NamedTuple

from waylore.arrays import Floats, Ints
from waylore.compiled import lean_kernel
from waylore.matching.costs import Costs

MATCHED, OUTLIER, OFF_ROAD = 0, 1, 2
FIX_STATUSES = ("matched", "outlier", "off-road")

_IMPOSSIBLE_MPS = 90.0
_JITTER_M = 80.0
_DRIFT_MPS = 1.5
_LOOK_AHEAD = 30


class Track(NamedTuple):
    """The fixes of one trip."""

    points: Floats  # rows of `grid.flatten`
    time: Floats
    status: Ints  # written by the matcher


@lean_kernel
def gap_m(track: Track, first: int, second: int) -> float:
    """The straight distance between two fixes."""
    points = track.points
    x, y = points[second, 0] - points[first, 0], points[second, 1] - points[first, 1]
    return float(math.sqrt(x * x + y * y) * points[second, 2])


@lean_kernel
def out_of_reach(track: Track, first: int, second: int) -> bool:
    """Whether nothing on a road could get from one fix to the other. Never, without times."""
    seconds = track.time[second] - track.time[first]
    return bool(gap_m(track, first, second) > _IMPOSSIBLE_MPS * (seconds + 1))


@lean_kernel
def _is_spike(track: Track, costs: Costs, before: int, fix: int) -> bool:
    """Whether a fix leaps away from a track that then carries on without it."""
    out_m, out_s = gap_m(track, before, fix), track.time[fix] - track.time[before]
    if not out_m > max(costs.spike_mps * out_s, _JITTER_M) or fix + 1 == len(track.time):
        return out_of_reach(track, before, fix)
    if out_of_reach(track, before, fix):
        for later in range(fix + 1, min(fix + _LOOK_AHEAD, len(track.time))):
            if out_of_reach(track, later - 1, later) and not out_of_reach(track, before, later):
                return True
    back_m, back_s = gap_m(track, fix, fix + 1), track.time[fix + 1] - track.time[fix]
    sharp = gap_m(track, before, fix + 1) < 0.5 * (out_m + back_m)
    return bool(sharp and back_m > costs.spike_mps * back_s)


@lean_kernel
def _is_under_way(track: Track, fix: int) -> bool:
    """Whether the fixes around this one run in a line, and faster than a receiver drifts."""
    if fix < 2 or fix + 1 == len(track.time):
        return False
    winding_m = (
        gap_m(track, fix - 2, fix - 1) + gap_m(track, fix - 1, fix) + gap_m(track, fix, fix + 1)
    )
    straight_m, seconds = gap_m(track, fix - 2, fix + 1), track.time[fix + 1] - track.time[fix - 2]
    return bool(straight_m > 0.9 * winding_m and not straight_m < _DRIFT_MPS * seconds)


@lean_kernel
def _is_jitter(track: Track, costs: Costs, key: int, fix: int) -> bool:
    """Whether a fix is near the last key, or strays a little from where the vehicle is parked."""
    if gap_m(track, key, fix) < costs.spacing_m:
        return True
    lingering = fix - key
    for later in range(fix, min(fix + _LOOK_AHEAD, len(track.time))):
        distance_m = gap_m(track, key, later)
        if distance_m > _JITTER_M:
            break
        lingering += distance_m < costs.spacing_m
        if distance_m < costs.spacing_m and lingering > 3:
            return not _is_under_way(track, fix)
    return False


@lean_kernel
def choose_keys(track: Track, costs: Costs, keys: Ints) -> int:
    """Mark spikes as outliers, list the fixes worth a search in `keys`, and say how many."""
    track.status[:] = MATCHED
    last = 0
    if len(track.time) > 2 and out_of_reach(track, 0, 1) and not out_of_reach(track, 1, 2):
        track.status[0], last = OUTLIER, 1  # a receiver often starts where it was last switched off
    keys[0], count = last, 1
    for fix in range(last + 1, len(track.time)):
        if _is_spike(track, costs, last, fix):
            track.status[fix] = OUTLIER
            continue
        if not _is_jitter(track, costs, keys[count - 1], fix):
            if out_of_reach(track, last, fix) and keys[count - 1] != last:
                keys[count] = last  # so that the part before a jump keeps its whole length
                count += 1
            keys[count] = fix
            count += 1
        last = fix
    if keys[count - 1] != last:
        keys[count] = last
        count += 1
    return count
