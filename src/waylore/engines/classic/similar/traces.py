"""Trips as short timed lines: some of their fixes, and points of the route between those."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import mercator_points
from waylore.matching import OUTLIER, MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.tracks import along_routes
from waylore.trips import Trips

MOST_FIXES = 16
MOST_EDGES = 48
_MOST_STRIDE = 6
_BATCH_FIXES = 200_000
_OUTLINE = (0.05, 0.35, 0.65, 0.95)
"""Shares of a trace's length."""


class Traces(NamedTuple):
    """Trace i has the vertices `offsets[i]:offsets[i + 1]`; every `stride[i]`-th is a fix."""

    offsets: Ints
    stride: Ints
    origin: Floats
    """[traces, 3]: the `grid.Point` of the first vertex."""
    vertices: Floats
    """[vertices, 3]: Mercator units east and north of the origin, and seconds since the start."""
    length_m: Floats
    outline: Floats
    """[traces, 8]: points at even distances along it, in Mercator units."""


def trace(data: Dataset) -> Traces:
    """The traces of trips that each have a fix. Without a route, straight lines join the fixes."""
    source = data if data.map is None else Dataset(data.matched)
    spans = ragged.batches(data.trips.offsets, _BATCH_FIXES) or [(0, 0)]
    parts = [_trace_batch(source.take(np.arange(*span))) for span in spans]
    offsets = ragged.offsets_from(np.concatenate([np.diff(part.offsets) for part in parts]))
    return Traces(
        offsets, *(np.concatenate(column) for column in list(zip(*parts, strict=True))[1:])
    )


def _trace_batch(data: Dataset) -> Traces:
    trips = data.trips
    matched = None if data.map is None else data.matched
    fixes, counts = _choose_fixes(trips, matched)
    gaps = counts - 1
    stride = (MOST_EDGES // gaps.clip(1)).clip(max=_MOST_STRIDE)
    offsets, step = ragged.spans(np.zeros_like(gaps), gaps * stride + 1)
    trip = ragged.owners(offsets)
    gap, share = np.divmod(step, stride[trip])
    gap += ragged.offsets_from(counts)[trip]
    start, end, share = fixes[gap], fixes[gap + (share > 0)], share / stride[trip]
    lon, lat, time = (
        axis[start] + share * (axis[end] - axis[start])
        for axis in (trips.lon, trips.lat, trips.time)
    )
    if matched is not None:
        routed = _on_one_part(matched, start, end) & (share > 0)
        along_m = matched.fixes.along_m
        at_m = along_m[start] + share * (along_m[end] - along_m[start])
        lon[routed], lat[routed] = along_routes(
            data.city, matched.routes, trip[routed], at_m[routed]
        )
    points = mercator_points(lon, lat)
    origin = points[offsets[:-1]]
    vertices = np.column_stack([points[:, :2] - origin[trip, :2], time]).astype(np.float32)
    outline = np.tile(origin[:, :2], len(_OUTLINE))
    length = np.zeros(len(trips))
    _outline(offsets, vertices, length, outline)
    return Traces(offsets, stride, origin, vertices, length * origin[:, 2], outline)


def _on_one_part(matched: MatchedTrips, start: Ints, end: Ints) -> Bools:
    part = np.append(matched.routes.part, -1)[matched.fix_rows]
    return np.asarray((part[start] >= 0) & (part[start] == part[end]))


def _choose_fixes(trips: Trips, matched: MatchedTrips | None) -> tuple[Ints, Ints]:
    """The fixes that stand for the trips, and how many each trip has."""
    sound = np.ones(len(trips.lon), bool) if matched is None else matched.fixes.status != OUTLIER
    sound[trips.offsets[:-1][ragged.sums(sound, trips.offsets) == 0]] = True
    fixes = np.flatnonzero(sound)
    offsets = np.searchsorted(fixes, trips.offsets)
    kept = np.ones(len(fixes), bool)
    _thin(offsets, trips.select(np.arange(len(trips)), offsets, fixes).step_m(), kept)
    return fixes[kept], ragged.sums(kept, offsets).astype(np.int64)


@lean_kernel
def _thin(offsets: Ints, step_m: Floats, kept: Bools) -> None:
    """Of a long trip's fixes, keep the ends and those that pass marks at even distances."""
    for trip in range(len(offsets) - 1):
        first, end = offsets[trip], offsets[trip + 1]
        if end - first > MOST_FIXES:
            spacing_m, walked_m = step_m[first:end].sum() / (MOST_FIXES - 1) + 1e-3, 0.0
            for fix in range(first + 1, end - 1):
                kept[fix] = (walked_m + step_m[fix]) // spacing_m > walked_m // spacing_m
                walked_m += step_m[fix]


@lean_kernel
def _outline(offsets: Ints, vertices: Floats, lengths: Floats, outline: Floats) -> None:
    """Measure each trace, and move its outline's points from the origin to their places."""
    for trip in range(len(outline)):
        line = vertices[offsets[trip] : offsets[trip + 1]]
        for end in range(1, len(line)):
            lengths[trip] += edge_length(line, end)
        length, point, walked = lengths[trip], 0, 0.0
        for end in range(1, len(line)):
            edge = edge_length(line, end)
            walked += edge
            while point < len(_OUTLINE) and walked > _OUTLINE[point] * length:
                back = (walked - _OUTLINE[point] * length) / edge
                for axis in range(2):
                    at = line[end, axis] + back * (line[end - 1, axis] - line[end, axis])
                    outline[trip, 2 * point + axis] += at
                point += 1


@lean_kernel
def edge_length(line: Floats, end: int) -> float:
    """From a vertex to the one before."""
    return float(
        np.sqrt((line[end, 0] - line[end - 1, 0]) ** 2 + (line[end, 1] - line[end - 1, 1]) ** 2)
    )
