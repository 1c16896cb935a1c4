"""Matching a batch of trips on threads."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore._core.progress import Advance, progress
from waylore._core.threads import on_threads
from waylore.city import City
from waylore.city.grid import build_grid, flatten
from waylore.city.routes import ROW, Routes
from waylore.matching.costs import COSTS, lawful_graph, matching_graph
from waylore.matching.placing import (
    PLACE,
    Sheet,
    drop_empty_rows,
    lay_route,
    list_chain,
    place_fixes,
    time_rows,
)
from waylore.matching.result import Fixes, MatchedTrips
from waylore.matching.track import Track, choose_keys
from waylore.matching.trellis import NO_ROOM, Matcher, Trellis, new_trellis
from waylore.matching.viterbi import decode
from waylore.trips import Trips

_BATCH_FIXES = 8_000


class _Batch(NamedTuple):
    """Several trips end to end, and the room for their results."""

    offsets: Ints
    track: Track
    sheet: Sheet
    counts: Ints
    keys: Ints


def match_trips(trips: Trips, city: City, *, jobs: int | None = None) -> MatchedTrips:
    """Put trips on a city's roads. The result for a trip depends on no other, nor on `jobs`."""
    with progress("Matching", len(trips.lon)) as advance:
        return _match(trips, city, jobs, advance)


def _prepare(city: City) -> Matcher:
    costs = COSTS[city.profile]
    grid = city.derived(build_grid, costs.radius_m)
    graphs = matching_graph(city, costs), lawful_graph(city, costs)
    return Matcher(*graphs, grid, np.array(city.network.speed_mps), costs)


def _match(trips: Trips, city: City, jobs: int | None, advance: Advance) -> MatchedTrips:
    matcher = city.derived(_prepare)
    places, status = np.empty(len(trips.lon), PLACE), np.empty(len(trips.lon), np.uint8)

    def run(span: tuple[int, int]) -> tuple[Routes, Floats]:
        offsets = trips.offsets[span[0] : span[1] + 1]
        fixes = slice(offsets[0], offsets[-1])
        time = np.array(trips.time[fixes])  # a read-only column would be compiled for apart
        track = Track(flatten(trips.lon[fixes], trips.lat[fixes]), time, status[fixes])
        result = _match_batch(matcher, offsets - offsets[0], track, places[fixes])
        advance(len(time))
        return result

    results = on_threads(run, ragged.batches(trips.offsets, _BATCH_FIXES) or [(0, 0)], jobs)
    times = np.concatenate([times for _, times in results])
    fixes = Fixes(status, *(np.ascontiguousarray(places[name]) for name in Fixes._fields[1:]))
    routes = Routes.join([routes for routes, _ in results])
    return MatchedTrips(trips, city, fixes, routes, times[:, 0], times[:, 1])


def _match_batch(
    matcher: Matcher, offsets: Ints, track: Track, places: Array
) -> tuple[Routes, Floats]:
    """The kernels allocate nothing: when a trip does not fit, go on from it with more room."""
    longest = int(np.diff(offsets).max(initial=0))
    counts, keys = np.zeros(len(offsets) - 1, np.int64), np.empty(longest, np.int64)
    rows: list[Array] = []
    times, done, room = [], 0, 8
    while not rows or done < len(counts):
        size = room * (len(places) + 64)
        batch = _Batch(
            offsets, track, Sheet(np.empty(size, ROW), np.empty((size, 2)), places), counts, keys
        )
        trellis = new_trellis(matcher.graph, longest, room)
        done, used = _match_from(matcher, trellis, batch, done)
        rows.append(batch.sheet.rows[:used])
        times.append(batch.sheet.times[:used])
        room *= 4
    return Routes.of_rows(counts, np.concatenate(rows)), np.concatenate(times)


@lean_kernel
def _match_from(matcher: Matcher, trellis: Trellis, batch: _Batch, first: int) -> tuple[int, int]:
    """Match trips until one does not fit; returns that trip and the number of rows written."""
    used, whole, sheet = 0, batch.track, batch.sheet
    for trip in range(first, len(batch.counts)):
        start, end = batch.offsets[trip], batch.offsets[trip + 1]
        if start == end:
            continue
        track = Track(whole.points[start:end], whole.time[start:end], whole.status[start:end])
        page = Sheet(sheet.rows[used:], sheet.times[used:], sheet.places[start:end])
        count = _match_trip(matcher, trellis, track, page, batch.keys)
        if count == NO_ROOM:
            return trip, used
        batch.counts[trip] = count
        used += count
    return len(batch.counts), used


@lean_kernel
def _match_trip(matcher: Matcher, trellis: Trellis, track: Track, sheet: Sheet, keys: Ints) -> int:
    last = decode(matcher, trellis, track, keys[: choose_keys(track, matcher.costs, keys)])
    if last == NO_ROOM:
        return NO_ROOM
    for place in sheet.places:
        place.row = -1
    count = lay_route(matcher, trellis, keys[list_chain(trellis, last, keys) :], sheet)
    if count == NO_ROOM:
        return NO_ROOM
    place_fixes(matcher, track, sheet)
    count = drop_empty_rows(sheet, count)
    time_rows(matcher.speed_mps, track, sheet, count)
    for place in sheet.places:
        if place.row < 0:
            place.offset_m = place.distance_m = place.along_m = np.nan
    return count
