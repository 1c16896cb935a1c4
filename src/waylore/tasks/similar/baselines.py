"""Ranking every trip by a classical distance between fixes."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from waylore import ragged
from waylore.arrays import Floats, Ints
from waylore.compiled import lean_kernel
from waylore.geometry import Frame
from waylore.tasks.similar.questions import Questions, rankings
from waylore.trips import Trips

_MOST_FIXES = 32
"""Longer tracks are thinned to this, since the cost grows with the product of two lengths."""

_Lines = tuple[Ints, Floats]
"""Offsets, and [fixes, 2] metres east and north."""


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
    frame = Frame.around(among.lon, among.lat)
    apart_m = np.empty((len(queries), len(among)), np.float32)
    measure(_thinned(queries, frame, most), _thinned(among, frame, most), apart_m)
    if questions.own:
        np.fill_diagonal(apart_m, np.inf)
    order = np.argsort(apart_m, axis=1)[:, : min(questions.top, len(among) - questions.own)]
    return rankings(order, -np.take_along_axis(apart_m, order, axis=1))


def _thinned(trips: Trips, frame: Frame, most: int) -> _Lines:
    counts = np.minimum(trips.fix_counts, most)
    offsets, step = ragged.spans(np.zeros_like(counts), counts)
    trip = ragged.owners(offsets)
    kept = trips.offsets[trip] + step * (trips.fix_counts - 1)[trip] // (counts - 1).clip(1)[trip]
    return offsets, np.column_stack(frame.to_metres(trips.lon[kept], trips.lat[kept]))


def _ends(queries: _Lines, among: _Lines, apart_m: Floats) -> None:
    ours, theirs = (points[:, 0] + 1j * points[:, 1] for _, points in (queries, among))
    apart_m[:] = np.abs(ours[queries[0][:-1], None] - theirs[among[0][:-1]])
    apart_m += np.abs(ours[queries[0][1:] - 1, None] - theirs[among[0][1:] - 1])


@lean_kernel
def _sspd(queries: _Lines, among: _Lines, apart_m: Floats) -> None:
    for query in range(apart_m.shape[0]):
        ours = queries[1][queries[0][query] : queries[0][query + 1]]
        for other in range(apart_m.shape[1]):
            theirs = among[1][among[0][other] : among[0][other + 1]]
            apart_m[query, other] = (_to_line(ours, theirs) + _to_line(theirs, ours)) / 2


@lean_kernel
def _to_line(points: Floats, line: Floats) -> float:
    total = 0.0
    for point in range(len(points)):
        best = np.inf
        for end in range(len(line)):
            start = max(end - 1, 0)
            dx, dy = line[end, 0] - line[start, 0], line[end, 1] - line[start, 1]
            x, y = points[point, 0] - line[start, 0], points[point, 1] - line[start, 1]
            share = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-9), 0.0), 1.0)
            best = min(best, (x - share * dx) ** 2 + (y - share * dy) ** 2)
        total += math.sqrt(best)
    return total / len(points)
