"""The input and the output of the detectors of GPS faults."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import mercator_points
from waylore.matching import MatchedTrips

DISPLACED, JUMP, OUTLYING = range(3)

FINDING = np.dtype([("strength", "f8"), ("first", "i8"), ("last", "i8"), ("size_m", "f8")])
"""A trip's strongest fault of one kind, by its first and last fix. Strength 0 means none."""


class Track(NamedTuple):
    """The fixes of one trip, or of several concatenated."""

    points: Floats  # rows of `mercator_points`
    time: Floats
    part: Ints  # -1 if not matched
    along_m: Floats


def tracks_of(matched: MatchedTrips) -> Track:
    """The fixes of all trips."""
    trips, fixes, rows = matched.trips, matched.fixes, matched.fix_rows
    part = np.append(matched.routes.part, -1)[rows]
    time = np.array(trips.time)  # a copy: Numba compiles again for a read-only array
    points = mercator_points(trips.lon, trips.lat)
    return Track(points, time, part, fixes.along_m)


@lean_kernel
def one_track(tracks: Track, offsets: Ints, trip: int) -> Track:
    """One trip's slice of `tracks_of`."""
    own = slice(offsets[trip], offsets[trip + 1])
    return Track(tracks.points[own], tracks.time[own], tracks.part[own], tracks.along_m[own])


@lean_kernel
def move_m(track: Track, start: int, end: int) -> complex:
    """Metres east (real) and north (imaginary) from one fix to another."""
    points = track.points
    east, north = points[end, 0] - points[start, 0], points[end, 1] - points[start, 1]
    return complex(east * points[end, 2], north * points[end, 2])


@lean_kernel
def norm(vector: complex) -> float:
    """The length of a vector. Faster than `abs`, which guards against overflow."""
    return float(np.sqrt(vector.real**2 + vector.imag**2))


@lean_kernel
def record(found: Array, kind: int, strength: float, first: int, last: int, size_m: float) -> None:
    """Keep a finding if it is the trip's strongest of its kind."""
    kept = found[kind]
    if strength > kept.strength:
        kept.strength, kept.first, kept.last, kept.size_m = strength, first, last, size_m
