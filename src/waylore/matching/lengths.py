"""How much of each trip's straight length lies on its route, and how much off the map."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import lean_kernel
from waylore.matching.preprocessing import COARSEST_TICK_S, OUTLIER

NOISE_M = 30.0
_SHORTEST_STEP_M = 50.0
"""Shorter steps are joined before they are measured, so that jitter adds no length."""
_ON_ROUTE, _TOO_FAST, _OFF_MAP, _JUMP = range(4)


class PlacedFixes(NamedTuple):
    """The fixes of several trips, with their places on the routes."""

    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats
    status: Ints
    part: Ints  # -1 for a fix that is not matched
    along_m: Floats


class TripLengths(NamedTuple):
    """For each trip, from the straight lines between its fixes, outliers aside."""

    matched_share: Floats
    plausible_share: Floats
    """The share that is matched at a possible speed."""
    off_map_m: Floats
    """The length outside the parts, without jumps that no vehicle could make."""


def measure_trips(fixes: PlacedFixes, routed: Bools, top_speed_mps: float) -> TripLengths:
    """Measure the trips. `routed` gives the shares of a trip that has no length."""
    metres = np.zeros((len(routed), 4))
    _sum_steps(PlacedFixes._make(map(np.array, fixes)), top_speed_mps, metres)
    total_m = metres.sum(axis=1)
    matched, plausible = (
        np.where(total_m > 0, part_m / np.maximum(total_m, 1e-9), routed)
        for part_m in (metres[:, _ON_ROUTE] + metres[:, _TOO_FAST], metres[:, _ON_ROUTE])
    )
    return TripLengths(matched, plausible, metres[:, _OFF_MAP])


@lean_kernel
def _sum_steps(fixes: PlacedFixes, top_speed_mps: float, metres: Floats) -> None:
    """Add each step's length to its trip's row of `metres`, in the column for its kind."""
    for trip in range(len(metres)):
        anchor, before, kind = -1, -1, _ON_ROUTE
        pending_m = 0.0  # from `anchor` to `before`
        for fix in range(fixes.offsets[trip], fixes.offsets[trip + 1]):
            if fixes.status[fix] == OUTLIER:
                continue
            if before >= 0:
                next_kind = _kind_of_step(fixes, top_speed_mps, before, fix)
                if anchor < 0 or next_kind != kind or pending_m >= _SHORTEST_STEP_M:
                    metres[trip, kind] += pending_m
                    anchor, kind = before, next_kind
                pending_m = _straight_m(fixes, anchor, fix)
            before = fix
        metres[trip, kind] += pending_m


@lean_kernel
def _kind_of_step(fixes: PlacedFixes, top_speed_mps: float, start: int, end: int) -> int:
    seconds = fixes.time[end] - fixes.time[start]
    reach_m = top_speed_mps * (COARSEST_TICK_S if seconds == 0 else seconds) + NOISE_M
    if fixes.part[start] >= 0 and fixes.part[start] == fixes.part[end]:
        return _TOO_FAST if fixes.along_m[end] - fixes.along_m[start] > reach_m else _ON_ROUTE
    return _JUMP if _straight_m(fixes, start, end) > reach_m else _OFF_MAP


@lean_kernel
def _straight_m(fixes: PlacedFixes, start: int, end: int) -> float:
    """The equirectangular distance, which is within a thousandth up to several hundred km."""
    east = abs(fixes.lon[end] - fixes.lon[start])
    east = min(east, 360 - east) * math.cos(math.radians(fixes.lat[start] + fixes.lat[end]) / 2)
    return float(METRES_PER_DEGREE * math.sqrt(east**2 + (fixes.lat[end] - fixes.lat[start]) ** 2))
