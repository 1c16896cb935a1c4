"""Ranking every trip by a classical distance between fixes."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.tasks.similar.questions import Questions, rankings
from waylore.trips import Trips

_MOST_FIXES = 32
"""Longer tracks are thinned to this, since the cost grows with the product of two lengths."""
_BATCH = 50

_Line = tuple[Floats, Floats]
_Lines = tuple[Ints, Floats, Floats]
"""Offsets, and the metres east and north of each fix."""


def nearest_ends(questions: Questions) -> pl.DataFrame:
    """By the distance between the starts plus that between the ends."""
    return _rank(questions, 2, _ends)


def sspd(questions: Questions) -> pl.DataFrame:
    """Symmetric segment-path distance: the mean from each track's fixes to the other's line."""
    return _rank(questions, _MOST_FIXES, _sspd)


def _rank(
    questions: Questions, most: int, measure: Callable[[_Lines, _Lines, Floats], None]
) -> pl.DataFrame:
    queries, among = questions.queries.trips, questions.among.trips
    frame = LocalProjection.around(among.lon, among.lat)
    apart_m = np.empty((len(queries), len(among)), np.float32)
    measure(_thinned(queries, frame, most), _thinned(among, frame, most), apart_m)
    if questions.own:
        np.fill_diagonal(apart_m, np.inf)
    order = np.argsort(apart_m, axis=1)[:, : min(questions.top, len(among) - questions.own)]
    return rankings(order, -np.take_along_axis(apart_m, order, axis=1))


def _thinned(trips: Trips, frame: LocalProjection, most: int) -> _Lines:
    counts = np.minimum(trips.fix_counts, most)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    trip = ragged.owners(offsets)
    kept = trips.offsets[trip] + step * (trips.fix_counts - 1)[trip] // (counts - 1).clip(1)[trip]
    return offsets, *frame.to_metres(trips.lon[kept], trips.lat[kept])


def _ends(queries: _Lines, among: _Lines, apart_m: Floats) -> None:
    ours, theirs = (east + 1j * north for _, east, north in (queries, among))
    apart_m[:] = np.abs(ours[queries[0][:-1], None] - theirs[among[0][:-1]])
    apart_m += np.abs(ours[queries[0][1:] - 1, None] - theirs[among[0][1:] - 1])


def _sspd(queries: _Lines, among: _Lines, apart_m: Floats) -> None:
    def run(rows: slice) -> None:
        some = (queries[0][rows.start : rows.stop + 1], *queries[1:])
        _sspd_into(some, among, np.empty(_MOST_FIXES), apart_m[rows])

    starts = range(0, len(apart_m), _BATCH)
    thread_map(run, [slice(start, start + _BATCH) for start in starts], JOBS.get())


@lean_kernel
def _sspd_into(queries: _Lines, among: _Lines, best: Floats, apart_m: Floats) -> None:
    for query in range(apart_m.shape[0]):
        ours = _line(queries, query)
        for other in range(apart_m.shape[1]):
            theirs = _line(among, other)
            apart_m[query, other] = (
                _to_line(ours, theirs, best) + _to_line(theirs, ours, best)
            ) / 2


@lean_kernel
def _line(lines: _Lines, row: int) -> _Line:
    offsets, east, north = lines
    return east[offsets[row] : offsets[row + 1]], north[offsets[row] : offsets[row + 1]]


@lean_kernel
def _to_line(points: _Line, line: _Line, best: Floats) -> float:
    east, north = points
    for point in range(len(east)):
        best[point] = np.inf
    for end in range(len(line[0])):
        start_x, start_y = line[0][max(end - 1, 0)], line[1][max(end - 1, 0)]
        dx, dy = line[0][end] - start_x, line[1][end] - start_y
        for point in range(len(east)):  # innermost, so that the processor takes several at a time
            x, y = east[point] - start_x, north[point] - start_y
            share = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-9), 0.0), 1.0)
            best[point] = min(best[point], (x - share * dx) ** 2 + (y - share * dy) ** 2)
    total = 0.0
    for point in range(len(east)):
        total += math.sqrt(best[point])
    return total / len(east)
