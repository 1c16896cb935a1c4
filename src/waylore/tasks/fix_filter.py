"""The fixes of a phone that show how it moved.

A phone mixes satellite fixes with Wi-Fi and cell positions, which may be a kilometre out. It also
repeats a stale position and then jumps. Taken as they come, these make a walk look like a ride.
"""

import math

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import kernel, lean_kernel
from waylore.trips import Trips

GPS_ERROR_M = 10.0
"""The error of a fix that states none, and the least that is believed."""
_ERROR_GROWTH_MPS = 3.0
"""How fast a fix loses its worth as an estimate of the position at other times."""
_MOST_ACCELERATION_MPS2 = 2.0
"""Sustained for seconds on end, by any vehicle in traffic."""
_SPIKE_M, _SPIKE_RETURN = 100.0, 0.3
"""The tip of a spike is this far out, and the track comes back to within this share of that."""
_SPEED_ERROR_MPS, _ERRORS_IN_A_STEP = 1.5, 3.0
"""A step is long enough if its speed is known this well, or it is this many errors long."""


def error_m(trips: Trips) -> Floats:
    """How far each fix may be from the true position."""
    return np.asarray(np.fmax(trips.fix_value("accuracy_m"), GPS_ERROR_M))


def reliable_fixes(trips: Trips) -> Ints:
    """The fixes left without coarse ones near better ones, impossible jumps and spikes."""
    error, kept = error_m(trips), np.ones(len(trips.time), bool)
    _drop_coarse(trips.offsets, trips.time, error, kept)
    _drop_jumps(trips.offsets, trips.lon, trips.lat, trips.time, kept)
    return np.flatnonzero(kept)


def keep_fixes(trips: Trips, fixes: Ints) -> Trips:
    """Every trip, with only these fixes, which are in order."""
    return trips.select(np.arange(len(trips)), np.searchsorted(fixes, trips.offsets), fixes)


def downsample_by_error(trips: Trips, least_s: float, least_m: float) -> Bools:
    """A mask of fixes at least so far apart, and farther where their errors would hide the motion.

    A remainder at a trip's end lengthens its last step.
    """
    kept = np.zeros(len(trips.time), bool)
    columns = trips.lon, trips.lat, trips.time, error_m(trips)
    _downsample(trips.offsets, *columns, float(least_s), float(least_m), kept)
    return kept


@lean_kernel
def _downsample(
    offsets: Ints,
    lon: Floats,
    lat: Floats,
    time: Floats,
    error: Floats,
    least_s: float,
    least_m: float,
    kept: Bools,
) -> None:
    for trip in range(len(offsets) - 1):
        first, last = offsets[trip], offsets[trip + 1] - 1
        if last < first:
            continue
        latest = first
        for fix in range(first + 1, last + 1):
            seconds = time[fix] - time[latest]
            if seconds < least_s:
                continue
            metres = abs(_offset_m(lon, lat, latest, fix))
            unsure_m = math.hypot(error[latest], error[fix])
            # A step that is asked for its direction has to move; one asked for its speed need not.
            slow = least_m == 0 and unsure_m <= _SPEED_ERROR_MPS * seconds
            if metres >= least_m and (slow or metres >= _ERRORS_IN_A_STEP * unsure_m):
                kept[fix], latest = True, fix
        kept[latest] = False
        kept[first] = kept[last] = True


@lean_kernel
def _drop_coarse(offsets: Ints, time: Floats, error: Floats, kept: Bools) -> None:
    """Drop each fix that an earlier or later one places more closely than it does itself."""
    for trip in range(len(offsets) - 1):
        first, last = offsets[trip], offsets[trip + 1] - 1
        for start, stop, way in ((first, last + 1, 1), (last, first - 1, -1)):
            best = start
            for fix in range(start, stop, way):
                grown = error[best] + _ERROR_GROWTH_MPS * abs(time[fix] - time[best])
                if error[fix] <= grown:
                    best = fix
                elif error[fix] > grown + GPS_ERROR_M:
                    kept[fix] = False


@kernel
def _drop_jumps(offsets: Ints, lon: Floats, lat: Floats, time: Floats, kept: Bools) -> None:
    """Each fix removes those before it until it can be reached.

    A trip's first or last fix is itself removed if its step is by far the faster one.
    """
    stack = np.empty(len(time), np.int64)
    for trip in range(len(offsets) - 1):
        size, last = 0, offsets[trip + 1] - 1
        for fix in range(offsets[trip], last + 1):
            if size and time[fix] <= time[stack[size - 1]]:
                kept[fix] = False
            while kept[fix] and size > 1:
                before, middle = stack[size - 2], stack[size - 1]
                came, went = _offset_m(lon, lat, before, middle), _offset_m(lon, lat, middle, fix)
                came_s, went_s = time[middle] - time[before], time[fix] - time[middle]
                if not _is_jump(came, came_s, went, went_s):
                    break
                lead = abs(came) * went_s / (abs(went) * came_s + 1e-9)
                if fix == last and lead < 0.5:
                    kept[fix] = False
                elif size == 2 and lead > 2:
                    kept[before], stack[0], size = False, middle, 1
                else:
                    kept[middle], size = False, size - 1
            if kept[fix]:
                stack[size] = fix
                size += 1


@lean_kernel
def _is_jump(came: complex, came_s: float, went: complex, went_s: float) -> bool:
    """Whether a fix is too far from where its neighbours place it, or is the tip of a spike."""
    off_m = abs(came * went_s - went * came_s) / (came_s + went_s)
    if off_m > _MOST_ACCELERATION_MPS2 * came_s * went_s / 2 + GPS_ERROR_M:
        return True
    out_m = min(abs(came), abs(went))
    return out_m > _SPIKE_M and abs(came + went) < _SPIKE_RETURN * out_m


@lean_kernel
def _offset_m(lon: Floats, lat: Floats, start: int, end: int) -> complex:
    """Metres east and north."""
    east = ((lon[end] - lon[start] + 180) % 360 - 180) * math.cos(math.radians(lat[start]))
    return complex(east, lat[end] - lat[start]) * METRES_PER_DEGREE
