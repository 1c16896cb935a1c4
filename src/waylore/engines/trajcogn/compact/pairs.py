"""Trips as outlines of a fixed size, and how each fix of one trip lies against another trip."""

import math
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore.tasks import Dataset
from waylore.tasks.tracks import along_routes, along_tracks

FIXES, _POINTS = 12, 48
MEASURES = 20
DISCREPANCIES = 8
"""The first of the measures, which are zero between a trip and its copy and never negative."""
_X, _Y, _TIME, _EAST, _NORTH, _OFF = range(6)
_CHUNK_TRIPS = 20_000
_WAYPOINTS = np.array([2, 8, 16, 24, 31, 39, 45])
_TOWN_MPS = 8.0
_LANES = 128
"""Pairs that are measured side by side, in loops that compile to vector instructions."""


class Outlines(NamedTuple):
    """Places are in metres, and times in seconds from each trip's start."""

    counts: Ints
    fixes: Floats
    """[trips, FIXES, 6]: some fixes' places and times, the direction of the line at each, and each
    one's distance from that line."""
    lines: Floats
    """[trips, points, 3]: places and times along the route, or else along the track."""

    @classmethod
    def of(cls, data: Dataset, frame: LocalProjection) -> "Outlines":
        """Of trips that have a fix each."""
        if data.map is not None:
            data = Dataset(data.matched, jobs=data.jobs)
        spans = np.array_split(np.arange(len(data)), len(data) // _CHUNK_TRIPS + 1)
        return cls.join([_outlines(data.take(rows), frame) for rows in spans])

    @classmethod
    def join(cls, parts: list["Outlines"]) -> "Outlines":
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))

    def take(self, rows: Ints) -> "Outlines":
        return Outlines._make(column[rows] for column in self)

    @property
    def duration_s(self) -> Floats:
        return self.lines[:, -1, _TIME]

    def vectors(self) -> Floats:
        """Places at fixed shares of each line, and its duration, in about kilometres."""
        places = self.lines[:, _WAYPOINTS, :2].reshape(len(self.counts), -1)
        reach_m = _TOWN_MPS * self.duration_s
        return np.column_stack([places, reach_m]).astype(np.float32) / 1_000

    def measures(self, own: Ints, others: "Outlines", other: Ints) -> Floats:
        """[fixes of the trips `own`, MEASURES]: each against the trip beside it in `other`."""
        found = np.empty((self.counts[own].sum(), MEASURES), np.float32)
        _measure(self, others, np.column_stack([own, other]).astype(np.int64), found)
        return found

    def track_distances(self, own: Ints, others: "Outlines", other: Ints) -> Floats:
        """[pairs, 2]: the mean root of the metres from each trip's fixes to the other's track."""
        found = np.empty((len(own), 2), np.float32)
        tracks, squares = (np.zeros((n, _LANES), np.float32) for n in (4 * FIXES, FIXES))
        pairs = np.column_stack([own, other]).astype(np.int64)
        _track_distances(self, others, pairs, tracks.reshape(2, FIXES, 2, -1), squares, found)
        return found


def _outlines(data: Dataset, frame: LocalProjection) -> Outlines:
    trips, size = data.trips, len(data)
    owner, first = ragged.owners(trips.offsets), trips.offsets[:-1]
    trip, share = np.repeat(np.arange(size), _POINTS), np.tile(np.linspace(0, 1, _POINTS), size)
    lon, lat = along_tracks(trips, trip, share)
    along_m = np.cumsum(np.rint(trips.step_m()))  # whole metres add up alike in any batch
    along_m -= along_m[first][owner]
    elapsed_s = trips.time - trips.time[first][owner]
    elapsed_s = np.where(np.isnan(elapsed_s), along_m / _TOWN_MPS, elapsed_s)
    length_m = trips.at_end(along_m)
    if data.map is not None:
        matched = data.matched
        routed = matched.whole & (matched.routes.length_m > 0)
        length_m = np.where(routed, matched.routes.length_m, length_m)
        on, at_m = routed[trip], share * length_m[trip]
        lon[on], lat[on] = along_routes(data.map, matched.routes, trip[on], at_m[on])
        along_m = np.where(routed[owner], np.nan_to_num(matched.fixes.along_m), along_m)
    # One interpolation serves all trips, laid end to end with a gap after each.
    clock = np.maximum.accumulate(2 * owner + (along_m / np.maximum(length_m, 1)[owner]).clip(0, 1))
    at = np.clip(2 * trip + share, clock[first][trip], trips.at_end(clock)[trip])
    line = np.column_stack([*frame.to_metres(lon, lat), np.interp(at, clock, elapsed_s)])
    counts = np.minimum(trips.fix_counts, FIXES)
    rank = np.minimum(np.arange(FIXES), counts[:, None] - 1)
    kept = (
        first[:, None]
        + rank * (trips.fix_counts - 1)[:, None] // np.maximum(counts - 1, 1)[:, None]
    )
    fixes = np.zeros((size, FIXES, 6), np.float32)
    fixes[..., :3] = np.stack(
        [*frame.to_metres(trips.lon[kept], trips.lat[kept]), elapsed_s[kept]], 2
    )
    outlines = Outlines(
        counts.astype(np.int64), fixes, line.reshape(size, _POINTS, 3).astype(np.float32)
    )
    _place_on_own_lines(outlines)
    return outlines


@lean_kernel
def _nearest(line: Floats, x: float, y: float) -> tuple[float, float, float, float, float]:
    """Of a line's nearest point: the distance, the time, the direction and the vertex number."""
    best, found, part = np.inf, 0, 0.0
    for start in range(max(len(line) - 1, 1)):
        end = min(start + 1, len(line) - 1)
        dx, dy = line[end, _X] - line[start, _X], line[end, _Y] - line[start, _Y]
        px, py = x - line[start, _X], y - line[start, _Y]
        share = min(max((px * dx + py * dy) / (dx * dx + dy * dy + 1e-6), 0.0), 1.0)
        square = (px - share * dx) ** 2 + (py - share * dy) ** 2
        if square < best:
            best, found, part = square, start, share
    end = min(found + 1, len(line) - 1)
    dx, dy = line[end, _X] - line[found, _X], line[end, _Y] - line[found, _Y]
    length = math.hypot(dx, dy) + 1e-3
    time = line[found, _TIME] + part * (line[end, _TIME] - line[found, _TIME])
    return math.sqrt(best), time, dx / length, dy / length, found + part


@lean_kernel
def _place_on_own_lines(outlines: Outlines) -> None:
    for trip in range(len(outlines.counts)):
        for number in range(outlines.counts[trip]):
            fix = outlines.fixes[trip, number]
            fix[_OFF], _, fix[_EAST], fix[_NORTH], _ = _nearest(
                outlines.lines[trip], fix[_X], fix[_Y]
            )


@lean_kernel
def _measure(ours: Outlines, theirs: Outlines, pairs: Ints, found: Floats) -> None:
    row = 0
    for pair in range(len(pairs)):
        own = ours.fixes[pairs[pair, 0], : ours.counts[pairs[pair, 0]]]
        other = theirs.fixes[pairs[pair, 1], : theirs.counts[pairs[pair, 1]]]
        line, lag_before = theirs.lines[pairs[pair, 1]], 0.0
        own_s, other_s = own[-1, _TIME], other[-1, _TIME]
        step_s = max(own_s / max(len(own) - 1, 1), 1.0)
        for number in range(len(own)):
            fix, before, out = own[number], own[max(number - 1, 0)], found[row + number]
            x, y = fix[_X], fix[_Y]
            route_m, route_s, east, north, point = _nearest(line, x, y)
            track_m, track_s, _, _, vertex = _nearest(other, x, y)
            low = other[min(int(vertex), len(other) - 1)]
            high = other[min(int(vertex) + 1, len(other) - 1)]
            to_low, to_high = (
                math.hypot(x - low[_X], y - low[_Y]),
                math.hypot(x - high[_X], y - high[_Y]),
            )
            chord_m, lag = math.hypot(high[_X] - low[_X], high[_Y] - low[_Y]), track_s - fix[_TIME]
            aside_m = abs((x - line[int(point), _X]) * north - (y - line[int(point), _Y]) * east)
            out[0] = math.log1p(max(route_m - fix[_OFF], 0) / 15)
            out[1] = math.log1p(track_m / 40)
            out[2] = math.log1p(min(to_low, to_high) / 40)
            out[3] = math.hypot(east - fix[_EAST], north - fix[_NORTH])
            out[4] = math.log1p(abs(lag) / 30)
            out[5] = math.log1p(abs(lag - lag_before) / 20) if number else 0.0
            out[6] = math.log1p(abs(own_s - other_s) / 20)
            out[7] = track_m / 1_000
            out[8] = math.asinh(2 * lag / step_s)
            out[9] = math.asinh(2 * (route_s - fix[_TIME]) / step_s)
            out[10] = math.log1p(aside_m / 10) - 2
            out[11] = math.log1p(max(to_low + to_high - chord_m, 0) / 20) - 1
            out[12] = math.log1p(chord_m / 50) - 2
            out[13] = math.log1p(math.hypot(x - before[_X], y - before[_Y]) / 50) - 2
            out[14] = (
                math.asinh(4 * (high[_TIME] - low[_TIME] - fix[_TIME] + before[_TIME]) / step_s) / 2
            )
            out[15] = 2.0 * (point >= len(line) - 1) - 2.0 * (point <= 0)
            out[16] = 2.0 * (number == len(own) - 1) - 2.0 * (number == 0)
            out[17] = math.log1p(fix[_OFF] / 10) - 0.5
            out[18] = math.log(step_s / 60)
            out[19] = math.asinh(4 * (other_s - own_s) / step_s) / 2
            lag_before = lag
        row += len(own)


@lean_kernel
def _track_distances(
    ours: Outlines, theirs: Outlines, pairs: Ints, tracks: Floats, squares: Floats, found: Floats
) -> None:
    for first in range(0, len(pairs), _LANES):
        size = min(_LANES, len(pairs) - first)
        for side, outlines in enumerate((ours, theirs)):
            for lane in range(size):
                fixes = outlines.fixes[pairs[first + lane, side]]
                for number in range(FIXES):
                    tracks[side, number, _X, lane] = fixes[number, _X]
                    tracks[side, number, _Y, lane] = fixes[number, _Y]
        for side, outlines in enumerate((ours, theirs)):
            _squares_to_tracks(tracks[side], tracks[1 - side], squares)
            for lane in range(size):
                count, total = outlines.counts[pairs[first + lane, side]], np.float32(0)
                for number in range(count):
                    total += squares[number, lane]
                found[first + lane, side] = total / count


@lean_kernel
def _squares_to_tracks(points: Floats, tracks: Floats, squares: Floats) -> None:
    """Both are [FIXES, 2, lanes]. A short trip repeats its last fix."""
    zero, one = np.float32(0), np.float32(1)
    for number in range(FIXES):
        x, y, best = points[number, _X], points[number, _Y], squares[number]
        best[:] = np.inf
        for end in range(1, FIXES):
            from_x, from_y = tracks[end - 1, _X], tracks[end - 1, _Y]
            to_x, to_y = tracks[end, _X], tracks[end, _Y]
            for lane in range(len(best)):
                dx, dy = to_x[lane] - from_x[lane], to_y[lane] - from_y[lane]
                px, py = x[lane] - from_x[lane], y[lane] - from_y[lane]
                share = min(max((px * dx + py * dy) / (dx * dx + dy * dy + one), zero), one)
                px, py = px - share * dx, py - share * dy
                best[lane] = min(best[lane], px * px + py * py)
        for lane in range(len(best)):
            best[lane] = np.sqrt(np.sqrt(best[lane]))
