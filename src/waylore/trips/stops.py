"""Finds where a track stays in one place: for cutting logs, for legs, halts and stays alike.

A stop is time spent in one place, with or without fixes. Time without fixes after which the track
is elsewhere is not a stop.
"""

from typing import NamedTuple, Protocol

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.trips.rows import BATCH_ROWS

_PROBES = 8


class Fixes(Protocol):
    """Flat columns in time order within each track, such as those of `Trips`."""

    @property
    def lon(self) -> Floats: ...
    @property
    def lat(self) -> Floats: ...
    @property
    def time(self) -> Floats: ...


class FoundStops(NamedTuple):
    """Stops in order. `first` and `last` are fixes, counted among those of all the tracks."""

    trip: Ints
    first: Ints
    last: Ints


def find_stops(fixes: Fixes, offsets: Ints, least_s: float, radius_m: float) -> FoundStops:
    """The runs of `still_steps`, those at a track's start and end included."""
    still = still_steps(fixes, offsets, least_s, radius_m)
    edges = np.flatnonzero(np.diff(still, prepend=False, append=False))
    first, last = edges[::2] - 1, edges[1::2] - 1
    return FoundStops(np.searchsorted(offsets, first, side="right") - 1, first, last)


def still_steps(fixes: Fixes, offsets: Ints, least_s: float | Floats, radius_m: float) -> Bools:
    """Whether the step to each fix lies within a stop. `least_s` may differ by track.

    A stop is a union of windows of `least_s` in which evenly sampled fixes stay near the first. An
    outlier rules out only the few windows that sample it, and the others cover it.
    """
    lon, lat, count = fixes.lon, fixes.lat, len(fixes.lon)
    least_ms = np.broadcast_to(least_s, len(offsets) - 1) * 1000
    step_ms = np.rint(np.nan_to_num(np.diff(fixes.time, prepend=np.nan)) * 1000)
    step_ms[offsets[offsets < count]] = 0
    clock = np.cumsum(step_ms)
    edges = np.zeros(count + 1, np.int32)
    for begin in range(0, count, BATCH_ROWS):
        first = np.arange(begin, min(begin + BATCH_ROWS, count))
        track = np.searchsorted(offsets, first, side="right") - 1
        last = np.searchsorted(clock, clock[first] + least_ms[track])
        inside = last < offsets[track + 1]
        first, last = first[inside], last[inside]
        for probe in range(_PROBES, 0, -1):
            at = first + (last - first) * probe // _PROBES
            near = distance_m(lon[first], lat[first], lon[at], lat[at]) <= radius_m
            first, last = first[near], last[near]
        edges[first + 1] += 1
        np.subtract.at(edges, last + 1, 1)
    return np.cumsum(edges[:-1], dtype=np.int32) > 0
