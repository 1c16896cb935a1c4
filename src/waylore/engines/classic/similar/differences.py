"""The ways in which two traces differ. Each is the same both ways round, and zero for a copy."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.similar.traces import MOST_EDGES, MOST_FIXES, Traces, edge_length

DIFFERENCES = ("route", "widest", "heading", "ends", "overhang", "pace", "duration", "length")
_ROUTE, _WIDEST, _HEADING, _ENDS, _OVERHANG, _PACE, _DURATION, _LENGTH = range(len(DIFFERENCES))

# The size at which each kind of difference begins to matter.
_NOISE_M = 20.0
_BLOCK_M = 100.0
_END_M = 200.0
_SIGNAL_S = 40.0
_DOUBT_SHARE = 0.3
"""Between fixes a route is a guess, out by about this share of the way to the nearest fix."""
_EDGE_BITS = 63

_Triple = tuple[np.float32, np.float32, np.float32]


class _Line(NamedTuple):
    """One trace."""

    vertices: Floats
    edges: Floats
    """[5, MOST_EDGES]: x and y, their changes, and one over the square of the length."""
    stride: int
    x: float
    y: float
    scale: float
    length_m: float


def compare(queries: Traces, among: Traces, rows: Ints, candidates: Ints) -> Floats:
    """[rows, candidates, DIFFERENCES], between each of these queries and its row of candidates."""
    found = np.zeros((len(rows), candidates.shape[1], len(DIFFERENCES)), np.float32)
    room = np.zeros((2, 5, MOST_EDGES), np.float32), np.empty(2 * MOST_FIXES)
    _compare(queries, among, rows, candidates, room, found)
    return found


@lean_kernel
def _compare(
    queries: Traces,
    among: Traces,
    rows: Ints,
    candidates: Ints,
    room: tuple[Floats, Floats],
    found: Floats,
) -> None:
    edges, lags = room
    for index in range(len(rows)):
        query = _line(queries, rows[index], edges[0])
        for column in range(candidates.shape[1]):
            other = _line(among, candidates[index, column], edges[1])
            _differ(query, other, lags, found[index, column])


@lean_kernel
def _line(traces: Traces, row: int, edges: Floats) -> _Line:
    line, origin = traces.vertices[traces.offsets[row] : traces.offsets[row + 1]], traces.origin
    last, climb = len(line) - 1, _climb(len(line) - 1)
    edges[0, 0], edges[1, 0], edges[2:4] = 0, 0, 0
    edges[0, 1:] = 1e15  # out of reach, unless overwritten
    for start in range(last):
        x, y = line[start, 0], line[start, 1]
        edges[0, start], edges[1, start] = x, y
        edges[2, start], edges[3, start] = line[start + 1, 0] - x, line[start + 1, 1] - y
    for start in range(MOST_EDGES):
        edges[4, start] = np.float32(1) / (edges[2, start] ** 2 + edges[3, start] ** 2 + climb**2)
    scale = origin[row, 2]
    return _Line(
        line, edges, traces.stride[row], origin[row, 0], origin[row, 1], scale, traces.length_m[row]
    )


@lean_kernel
def _differ(one: _Line, other: _Line, lags: Floats, found: Floats) -> None:
    ours = _hold_against(one, other, lags, found)
    count = ours + _hold_against(other, one, lags[ours:], found)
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
    usual_s = 0.0
    for index in range(count):
        if index >= ours:
            lags[index] = -lags[index]
        usual_s += lags[index] / count
    product = 1.0
    for index in range(count):
        product *= _factor((lags[index] - usual_s) / _SIGNAL_S)
    found[_PACE] = math.log(product) / max(count, 1)


@lean_kernel
def _factor(error: float) -> float:
    """Its logarithm grows ever more slowly, so that one bad fix does not decide."""
    return min(1 + error * error, 1e6)


@lean_kernel
def _hold_against(one: _Line, other: _Line, lags: Floats, found: Floats) -> int:
    """Add how one trace's fixes lie to the other's line. Lists how much later that passes them."""
    ours, line, scale = one.vertices, other.vertices, (one.scale + other.scale) / 2
    last, count, widest_m, product = len(line) - 1, 0, 0.0, 1.0
    weight = 1 / ((len(ours) - 1) // one.stride + 1)
    for fix in range(0, len(ours), one.stride):
        x, y = ours[fix, 0] + (one.x - other.x), ours[fix, 1] + (one.y - other.y)
        stage = np.float32(fix / max(len(ours) - 1, 1))
        start, share, away = _nearest(other.edges, last, np.float32(x), np.float32(y), stage)
        end, away_m = min(start + 1, last), away * scale
        before = start - start % other.stride
        after = min(before + other.stride, last)
        found[_HEADING] += weight * _opposition(ours, fix, line, start)
        if (fix == 0 and start + share == 0) or (fix == len(ours) - 1 and start + share >= last):
            gap_m = _distance(line, before, line[after, 0], line[after, 1]) * scale
            found[_ENDS] += weight * math.log1p(away_m / _END_M)
            found[_OVERHANG] += weight * math.log1p(max(away_m - gap_m / 2, 0) / _END_M)
        else:
            known_m = min(_distance(line, before, x, y), _distance(line, after, x, y)) * scale
            product *= _factor(away_m / (_NOISE_M + _DOUBT_SHARE * known_m))
            lags[count] = line[start, 2] + share * (line[end, 2] - line[start, 2]) - ours[fix, 2]
            count, widest_m = count + 1, max(widest_m, away_m)
    found[_ROUTE] += weight * math.log(product)
    found[_WIDEST] += math.log1p(widest_m / _BLOCK_M)
    return count


@lean_kernel
def _nearest(
    edges: Floats, count: int, x: np.float32, y: np.float32, stage: np.float32
) -> tuple[int, float, float]:
    """The edge that is closest to a fix, how far along it, and the distance.

    The stage of the trip is a faint third axis. It settles which pass is meant where a road is
    driven twice, and which moment of a halt.
    """
    climb, best = _climb(count), np.int32(2**31 - 1)
    point = x, y, stage * np.float32(_NOISE_M)
    # Positive floats sort as their bits do. With the edge's number in the lowest bits, and a fixed
    # number of edges, the processor takes many at a time.
    for edge in range(MOST_EDGES):
        _, square, late = _project(edges, edge, climb, point)
        bits = np.float32(square + late * late).view(np.int32)
        best = min(best, np.int32(bits & ~_EDGE_BITS | edge))
    edge = int(best & _EDGE_BITS)
    share, square, _ = _project(edges, edge, climb, point)
    return edge, float(share), math.sqrt(square)


@lean_kernel
def _climb(count: int) -> np.float32:
    """Along the third axis, for each of so many edges."""
    return np.float32(_NOISE_M / max(count, 1))


@lean_kernel
def _project(edges: Floats, edge: int, climb: np.float32, point: _Triple) -> _Triple:
    """How far along an edge a point lies, the square of its distance, and its lead in stage."""
    east, north = point[0] - edges[0, edge], point[1] - edges[1, edge]
    late, dx, dy = point[2] - np.float32(edge) * climb, edges[2, edge], edges[3, edge]
    share = (east * dx + north * dy + late * climb) * edges[4, edge]
    share = min(max(share, np.float32(0)), np.float32(1))
    east, north = east - share * dx, north - share * dy
    return share, east * east + north * north, late - share * climb


@lean_kernel
def _opposition(ours: Floats, fix: int, line: Floats, start: int) -> float:
    """From 0 to 1: how squarely a trace, both into and out of a fix, runs against an edge."""
    end, least = min(start + 1, len(line) - 1), 1.0
    dx, dy = line[end, 0] - line[start, 0], line[end, 1] - line[start, 1]
    for edge in range(max(fix, 1), min(fix + 2, len(ours))):
        east, north = ours[edge, 0] - ours[edge - 1, 0], ours[edge, 1] - ours[edge - 1, 1]
        against = -(east * dx + north * dy)
        if against <= 0:
            return 0.0
        least = min(least, against / (edge_length(ours, edge) * edge_length(line, end) + _NOISE_M))
    return least if len(ours) > 1 else 0.0


@lean_kernel
def _distance(line: Floats, vertex: int, x: float, y: float) -> float:
    return math.sqrt((line[vertex, 0] - x) ** 2 + (line[vertex, 1] - y) ** 2)
