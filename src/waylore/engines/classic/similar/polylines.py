"""Trips as short timed polylines, and the distances between two of them.

A polyline passes through some of a trip's fixes and follows the matched route between them. Each
distance is symmetric, and zero for a copy.
"""

import math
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

_MAX_FIXES = 16
_MAX_EDGES = 48
_MAX_STRIDE = 6
_BATCH_FIXES = 200_000
_OUTLINE = (0.05, 0.35, 0.65, 0.95)
"""The shares of a polyline's length at which it is sampled for the index."""

DISTANCES = ("route", "widest", "heading", "ends", "overhang", "pace", "duration", "length")
_ROUTE, _WIDEST, _HEADING, _ENDS, _OVERHANG, _PACE, _DURATION, _LENGTH = range(len(DISTANCES))

# The scale of each kind of distance.
_NOISE_M = 20.0
_BLOCK_M = 100.0
_END_M = 200.0
_SIGNAL_S = 40.0
_ROUTE_ERROR_SHARE = 0.3
"""The uncertainty of a route between fixes, as a share of the distance to the nearest fix."""
_EDGE_BITS = 63

_Triple = tuple[np.float32, np.float32, np.float32]


class Polylines(NamedTuple):
    """Polyline i has the vertices `offsets[i]:offsets[i + 1]`; every `stride[i]`-th is a fix."""

    offsets: Ints
    stride: Ints
    origin: Floats
    """[polylines, 3]: the first vertex in Mercator units, and the metres in a unit there."""
    vertices: Floats
    """[vertices, 3]: Mercator units east and north of the origin, and seconds since the start."""
    length_m: Floats
    outline: Floats
    """[polylines, 8]: four points at even distances along it, in Mercator units."""


def to_polylines(data: Dataset) -> Polylines:
    """For trips that have at least one fix each. Without a route, straight lines join the fixes."""
    source = data if data.map is None else Dataset(data.matched)
    spans = ragged.batches(data.trips.offsets, _BATCH_FIXES) or [(0, 0)]
    parts = [_batch_polylines(source.take(np.arange(*span))) for span in spans]
    offsets = ragged.offsets_from(np.concatenate([np.diff(part.offsets) for part in parts]))
    _, *columns = zip(*parts, strict=True)
    return Polylines(offsets, *map(np.concatenate, columns))


def _batch_polylines(data: Dataset) -> Polylines:
    trips = data.trips
    matched = None if data.map is None else data.matched
    fixes, counts = _choose_fixes(trips, matched)
    gaps = counts - 1
    stride = (_MAX_EDGES // gaps.clip(1)).clip(max=_MAX_STRIDE)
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
        part = np.append(matched.routes.part, -1)[matched.fix_rows]
        routed = (part[start] >= 0) & (part[start] == part[end]) & (share > 0)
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
    return Polylines(offsets, stride, origin, vertices, length * origin[:, 2], outline)


def _choose_fixes(trips: Trips, matched: MatchedTrips | None) -> tuple[Ints, Ints]:
    """The fixes that represent the trips, and how many each trip has."""
    valid = np.ones(len(trips.lon), bool) if matched is None else matched.fixes.status != OUTLIER
    valid[trips.offsets[:-1][ragged.sums(valid, trips.offsets) == 0]] = True
    fixes = np.flatnonzero(valid)
    offsets = np.searchsorted(fixes, trips.offsets)
    kept = np.ones(len(fixes), bool)
    _thin(offsets, trips.select(np.arange(len(trips)), offsets, fixes).step_m(), kept)
    return fixes[kept], ragged.sums(kept, offsets).astype(np.int64)


@lean_kernel
def _thin(offsets: Ints, step_m: Floats, kept: Bools) -> None:
    """Of a long trip's fixes, keep the first, the last and some at even distances between."""
    for trip in range(len(offsets) - 1):
        first, end = offsets[trip], offsets[trip + 1]
        if end - first > _MAX_FIXES:
            spacing_m, walked_m = step_m[first:end].sum() / (_MAX_FIXES - 1) + 1e-3, 0.0
            for fix in range(first + 1, end - 1):
                kept[fix] = (walked_m + step_m[fix]) // spacing_m > walked_m // spacing_m
                walked_m += step_m[fix]


@lean_kernel
def _outline(offsets: Ints, vertices: Floats, lengths: Floats, outline: Floats) -> None:
    """Measure each polyline, and add each outline point's offset from the origin to `outline`."""
    for trip in range(len(outline)):
        line = vertices[offsets[trip] : offsets[trip + 1]]
        for end in range(1, len(line)):
            lengths[trip] += _edge_length(line, end)
        length, point, walked = lengths[trip], 0, 0.0
        for end in range(1, len(line)):
            edge = _edge_length(line, end)
            walked += edge
            while point < len(_OUTLINE) and walked > _OUTLINE[point] * length:
                back = (walked - _OUTLINE[point] * length) / edge
                for axis in range(2):
                    at = line[end, axis] + back * (line[end - 1, axis] - line[end, axis])
                    outline[trip, 2 * point + axis] += at
                point += 1


@lean_kernel
def _edge_length(line: Floats, end: int) -> float:
    """The distance from vertex `end` to the one before it."""
    dx, dy = line[end, 0] - line[end - 1, 0], line[end, 1] - line[end - 1, 1]
    return float(np.sqrt(dx**2 + dy**2))


class _Polyline(NamedTuple):
    """One polyline, prepared for projecting points on it."""

    vertices: Floats
    edges: Floats
    """[5, _MAX_EDGES]: x, y, dx, dy, and one over the squared length."""
    stride: int
    x: float
    y: float
    scale: float
    length_m: float


def pair_distances(queries: Polylines, among: Polylines, rows: Ints, candidates: Ints) -> Floats:
    """[rows, candidates, DISTANCES], between each of these queries and its row of candidates."""
    found = np.zeros((len(rows), candidates.shape[1], len(DISTANCES)), np.float32)
    scratch = np.zeros((2, 5, _MAX_EDGES), np.float32), np.empty(2 * _MAX_FIXES)
    _pair_distances(queries, among, rows, candidates, scratch, found)
    return found


@lean_kernel
def _pair_distances(
    queries: Polylines,
    among: Polylines,
    rows: Ints,
    candidates: Ints,
    scratch: tuple[Floats, Floats],
    found: Floats,
) -> None:
    edges, lags = scratch
    for index in range(len(rows)):
        query = _polyline(queries, rows[index], edges[0])
        for column in range(candidates.shape[1]):
            other = _polyline(among, candidates[index, column], edges[1])
            _add_distances(query, other, lags, found[index, column])


@lean_kernel
def _polyline(lines: Polylines, row: int, edges: Floats) -> _Polyline:
    line, origin = lines.vertices[lines.offsets[row] : lines.offsets[row + 1]], lines.origin
    last, progress_step = len(line) - 1, _progress_step(len(line) - 1)
    edges[0, 0], edges[1, 0], edges[2:4] = 0, 0, 0
    edges[0, 1:] = 1e15  # out of reach, unless overwritten
    for start in range(last):
        x, y = line[start, 0], line[start, 1]
        edges[0, start], edges[1, start] = x, y
        edges[2, start], edges[3, start] = line[start + 1, 0] - x, line[start + 1, 1] - y
    for start in range(_MAX_EDGES):
        square = edges[2, start] ** 2 + edges[3, start] ** 2 + progress_step**2
        edges[4, start] = np.float32(1) / square
    origin_x, origin_y, scale = origin[row, 0], origin[row, 1], origin[row, 2]
    return _Polyline(line, edges, lines.stride[row], origin_x, origin_y, scale, lines.length_m[row])


@lean_kernel
def _add_distances(one: _Polyline, other: _Polyline, lags: Floats, found: Floats) -> None:
    ours = _add_directed_distances(one, other, lags, found)
    count = ours + _add_directed_distances(other, one, lags[ours:], found)
    found[_LENGTH] = abs(math.log((one.length_m + _END_M) / (other.length_m + _END_M)))
    one_s, other_s = one.vertices[-1, 2], other.vertices[-1, 2]
    if math.isnan(one_s + other_s):
        return
    # A track may have missed up to one interval of its trip.
    slack_s = max(
        one_s * one.stride / max(len(one.vertices) - 1, 1),
        other_s * other.stride / max(len(other.vertices) - 1, 1),
    )
    found[_DURATION] = math.log1p(max(abs(one_s - other_s) - slack_s, 0) / _SIGNAL_S)
    # At the same pace, one trip passes every place equally long after the other.
    mean_lag_s = 0.0
    for index in range(count):
        if index >= ours:
            lags[index] = -lags[index]
        mean_lag_s += lags[index] / count
    product = 1.0
    for index in range(count):
        product *= _cauchy_factor((lags[index] - mean_lag_s) / _SIGNAL_S)
    found[_PACE] = math.log(product) / max(count, 1)


@lean_kernel
def _cauchy_factor(error: float) -> float:
    """The exponential of the Cauchy loss, which keeps one bad fix from dominating."""
    return min(1 + error * error, 1e6)


@lean_kernel
def _add_directed_distances(one: _Polyline, other: _Polyline, lags: Floats, found: Floats) -> int:
    """Add the distances from one polyline's fixes to the other polyline.

    `lags` is filled with how much later the other trip passes each fix. Returns how many there are.
    """
    ours, line, scale = one.vertices, other.vertices, (one.scale + other.scale) / 2
    last, count, widest_m, product = len(line) - 1, 0, 0.0, 1.0
    weight = 1 / ((len(ours) - 1) // one.stride + 1)
    for fix in range(0, len(ours), one.stride):
        x, y = ours[fix, 0] + (one.x - other.x), ours[fix, 1] + (one.y - other.y)
        progress = np.float32(fix / max(len(ours) - 1, 1))
        start, share, away = _nearest(other.edges, last, np.float32(x), np.float32(y), progress)
        end, away_m = min(start + 1, last), away * scale
        before = start - start % other.stride
        after = min(before + other.stride, last)
        found[_HEADING] += weight * _heading_distance(ours, fix, line, start)
        if (fix == 0 and start + share == 0) or (fix == len(ours) - 1 and start + share >= last):
            gap_m = _distance(line, before, line[after, 0], line[after, 1]) * scale
            found[_ENDS] += weight * math.log1p(away_m / _END_M)
            found[_OVERHANG] += weight * math.log1p(max(away_m - gap_m / 2, 0) / _END_M)
        else:
            known_m = min(_distance(line, before, x, y), _distance(line, after, x, y)) * scale
            product *= _cauchy_factor(away_m / (_NOISE_M + _ROUTE_ERROR_SHARE * known_m))
            lags[count] = line[start, 2] + share * (line[end, 2] - line[start, 2]) - ours[fix, 2]
            count, widest_m = count + 1, max(widest_m, away_m)
    found[_ROUTE] += weight * math.log(product)
    found[_WIDEST] += math.log1p(widest_m / _BLOCK_M)
    return count


@lean_kernel
def _nearest(
    edges: Floats, count: int, x: np.float32, y: np.float32, progress: np.float32
) -> tuple[int, float, float]:
    """The edge nearest to a fix, the share of the way along it, and the distance.

    Progress through the trip is a third axis with a small weight. It breaks ties where a road is
    driven twice, and between the fixes of a halt.
    """
    progress_step, best = _progress_step(count), np.int32(2**31 - 1)
    point = x, y, progress * np.float32(_NOISE_M)
    # Positive floats sort as their bits do. With the edge's number in the lowest bits, and a fixed
    # number of edges, the loop compiles to vector instructions.
    for edge in range(_MAX_EDGES):
        _, square, lead = _project(edges, edge, progress_step, point)
        bits = np.float32(square + lead * lead).view(np.int32)
        best = min(best, np.int32(bits & ~_EDGE_BITS | edge))
    edge = int(best & _EDGE_BITS)
    share, square, _ = _project(edges, edge, progress_step, point)
    return edge, float(share), math.sqrt(square)


@lean_kernel
def _progress_step(count: int) -> np.float32:
    """The extent of each of `count` edges along the progress axis."""
    return np.float32(_NOISE_M / max(count, 1))


@lean_kernel
def _project(edges: Floats, edge: int, progress_step: np.float32, point: _Triple) -> _Triple:
    """The share of the way along an edge, the squared distance, and the lead in progress."""
    east, north = point[0] - edges[0, edge], point[1] - edges[1, edge]
    lead, dx, dy = point[2] - np.float32(edge) * progress_step, edges[2, edge], edges[3, edge]
    share = (east * dx + north * dy + lead * progress_step) * edges[4, edge]
    share = min(max(share, np.float32(0)), np.float32(1))
    east, north = east - share * dx, north - share * dy
    return share, east * east + north * north, lead - share * progress_step


@lean_kernel
def _heading_distance(ours: Floats, fix: int, line: Floats, start: int) -> float:
    """From 0 to 1: how directly both edges at a fix oppose an edge of the other polyline."""
    end, least = min(start + 1, len(line) - 1), 1.0
    dx, dy = line[end, 0] - line[start, 0], line[end, 1] - line[start, 1]
    for edge in range(max(fix, 1), min(fix + 2, len(ours))):
        east, north = ours[edge, 0] - ours[edge - 1, 0], ours[edge, 1] - ours[edge - 1, 1]
        against = -(east * dx + north * dy)
        if against <= 0:
            return 0.0
        lengths = _edge_length(ours, edge) * _edge_length(line, end)
        least = min(least, against / (lengths + _NOISE_M))
    return least if len(ours) > 1 else 0.0


@lean_kernel
def _distance(line: Floats, vertex: int, x: float, y: float) -> float:
    return math.sqrt((line[vertex, 0] - x) ** 2 + (line[vertex, 1] - y) ** 2)
