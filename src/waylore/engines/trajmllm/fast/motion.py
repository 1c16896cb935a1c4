"""How a recorded track moved: its halts, and its speed from start to end."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats
from waylore.drawing import Mark
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.trips.stops import find_stops

_RADIUS_M = 25.0


class Halt(NamedTuple):
    """From one fix to another."""

    first: int
    last: int
    seconds: float

    def mark(self, track: Trajectory) -> Mark:
        middle = (self.first + self.last) // 2
        place = float(track.lon[middle]), float(track.lat[middle])
        return Mark(*place, "halt", f"{self.seconds:.0f} s")


class _Fixes(NamedTuple):
    lon: Floats
    lat: Floats
    time: Floats


def find_halts(track: Trajectory, least_s: float, radius_m: float = _RADIUS_M) -> list[Halt]:
    """In order of time; none if the track has no times."""
    if (time := track.elapsed_s) is None:
        return []
    fixes, offsets = _Fixes(track.lon, track.lat, time), np.array([0, len(time)])
    _, first, last = (column.tolist() for column in find_stops(fixes, offsets, least_s, radius_m))
    return [Halt(a, b, float(time[b] - time[a])) for a, b in zip(first, last, strict=True)]


def longest(halts: list[Halt], count: int) -> list[Halt]:
    """So many of the longest, still in order of time."""
    return sorted(sorted(halts, key=lambda halt: -halt.seconds)[:count])


def speeds_kmh(track: Trajectory, bounds_s: Floats) -> Floats:
    """The mean speed between each two of these times. The track must have times."""
    assert track.elapsed_s is not None
    along_m = np.interp(bounds_s, track.elapsed_s, np.append(0, np.cumsum(track.step_m)))
    return np.asarray(3.6 * np.diff(along_m) / np.diff(bounds_s).clip(1e-3))


def listed(values: Floats) -> str:
    """Whole numbers, with spaces between."""
    return " ".join(f"{value:.0f}" for value in values)
