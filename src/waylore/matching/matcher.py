"""`match_trips`, which matches batches of trips on threads, and the check of their datum."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import progress
from waylore._core.jit import lean_kernel
from waylore._core.threads import thread_map
from waylore.city import City
from waylore.city.routes import Routes
from waylore.city.spatial_index import build_grid, mercator_points, nearest_roads
from waylore.errors import InputError
from waylore.matching.confidence import traversal_confidence
from waylore.matching.costs import (
    COSTS,
    RoutePreferences,
    check_preferences,
    describe_segments,
    matching_graphs,
)
from waylore.matching.evidence import Evidence, gather_evidence
from waylore.matching.ferries import list_ferries
from waylore.matching.interpolation import (
    FIX_POSITION,
    RATED_ROW,
    RouteBuffers,
    build_route,
    drop_empty_rows,
    place_fixes,
    time_rows,
)
from waylore.matching.key_fixes import choose_key_fixes, describe_keys
from waylore.matching.margins import RouteMarks, find_margins, new_marks
from waylore.matching.matched_trips import MatchedFixes, MatchedTrips
from waylore.matching.preprocessing import READING, GpsTrack, mark_outliers
from waylore.matching.search import BUFFER_FULL
from waylore.matching.trellis import Matcher, Trellis, new_trellis, survey
from waylore.matching.viterbi import backtrack, decode
from waylore.trips import Trips
from waylore.trips.readers.coordinates import CHINA, to_wgs84

_BATCH_FIXES = 12_500
_CAPACITY = 8
_KEPT_FIXES = 1_000
"""Memory for trips up to this long is kept from one batch or call to the next."""

_DATUM_SAMPLE_FIXES = 2000
_ON_ROAD_M = 15.0
_MIN_DATUM_PLACES = 20


class _MatchBatch(NamedTuple):
    """Several trips, concatenated, and the buffers for their results."""

    offsets: Ints
    planned: Bools
    track: GpsTrack
    output: RouteBuffers
    evidence: Floats  # [fields of `Evidence`, rows]
    counts: Ints
    marks: RouteMarks


def match_trips(
    trips: Trips,
    city: City,
    *,
    jobs: int | None = None,
    preferences: RoutePreferences | None = None,
) -> MatchedTrips:
    """Match trips to a city's roads. A trip's result depends on no other trip, nor on `jobs`.

    `preferences` changes the costs of routes; `RoutePreferences` says how they are scaled.
    """
    return match_and_rate(trips, city, traversal_confidence, jobs, preferences)


def match_and_rate(
    trips: Trips,
    city: City,
    rate: Callable[[Evidence], Floats],
    jobs: int | None = None,
    preferences: RoutePreferences | None = None,
) -> MatchedTrips:
    """Match trips, with `rate` giving the confidence of each batch's traversals."""
    places, status = np.empty(len(trips.lon), FIX_POSITION), np.empty(len(trips.lon), np.uint8)
    planned = ~trips.timed & (np.isfinite(trips.departure) | (trips.fix_counts == 2))
    spare = city.derived(_spare_memory)

    def run(span: tuple[int, int]) -> tuple[Routes, Floats, Floats]:
        offsets = trips.offsets[span[0] : span[1] + 1]
        fixes = slice(offsets[0], offsets[-1])
        track = _track(trips, fixes, status)
        trips_in = offsets - offsets[0], planned[span[0] : span[1]], track
        routes, times, evidence = _match_batch(matcher, *trips_in, places[fixes], spare)
        advance(len(track.time))
        return routes, times, rate(Evidence(*evidence))

    spans = ragged.batches(trips.offsets, _BATCH_FIXES) or [(0, 0)]
    with progress("Matching", len(trips.lon)) if len(spans) > 1 else nullcontext(int) as advance:
        plain = preferences is None
        matcher = city.derived(_build_matcher) if plain else _build_matcher(city, preferences)
        results = thread_map(run, spans, jobs)
    routes, times, confidence = zip(*results, strict=True)
    columns = (np.ascontiguousarray(places[name]) for name in MatchedFixes._fields[1:])
    enter, exit_ = (np.concatenate([each[:, side] for each in times]) for side in (0, 1))
    fixes = MatchedFixes(status, *columns)
    return MatchedTrips(
        trips, city, fixes, Routes.join(routes), enter, exit_, np.concatenate(confidence)
    )


def _track(trips: Trips, fixes: slice, status: Ints) -> GpsTrack:
    time = np.array(trips.time[fixes])  # numba would compile again for a read-only array
    readings = np.empty(len(time), READING)
    values = trips.fix_values
    for name in READING.names or ():
        readings[name] = values[name][fixes] if name in values else np.nan
    points = mercator_points(trips.lon[fixes], trips.lat[fixes])
    return GpsTrack(points, time, readings, status[fixes])


def _build_matcher(city: City, preferences: RoutePreferences | None = None) -> Matcher:
    costs, heuristic_per_m = COSTS[city.profile], 1.0
    if preferences is not None:
        check_preferences(preferences, city)
        heuristic_per_m = float(preferences.segment_factor.min(initial=1.0))
    return Matcher(
        matching_graphs(city, costs, preferences),
        describe_segments(city, costs, preferences),
        city.derived(build_grid, costs.radius_m),
        city.derived(list_ferries),
        heuristic_per_m,
        costs,
    )


def _spare_memory(_: City) -> list[tuple[Trellis, RouteMarks]]:
    """What searches have finished with. It grows with the map, so one trip should not fill it."""
    return []


def _match_batch(
    matcher: Matcher,
    offsets: Ints,
    planned: Bools,
    track: GpsTrack,
    places: Array,
    spare: list[tuple[Trellis, RouteMarks]],
) -> tuple[Routes, Floats, Floats]:
    """Allocate for the kernels. If a trip does not fit, resume at it with larger buffers."""
    longest = int(np.diff(offsets).max(initial=0))
    counts, segments = np.zeros(len(offsets) - 1, np.int64), len(matcher.segments)
    try:
        first_trellis, marks = spare.pop()
    except IndexError:
        first_trellis, marks = new_trellis(segments, _KEPT_FIXES, _CAPACITY), new_marks(segments)
    rows: list[Array] = []
    times, evidence, done, capacity = [], [], 0, _CAPACITY
    while not rows or done < len(counts):
        size = capacity * (len(places) + 64)
        output = RouteBuffers(np.empty(size, RATED_ROW), np.empty((size, 2)), places)
        found = np.empty((len(Evidence._fields), size), np.float32)
        batch = _MatchBatch(offsets, planned, track, output, found, counts, marks)
        fits = not rows and longest <= _KEPT_FIXES
        trellis = first_trellis if fits else new_trellis(segments, longest, capacity)
        done, used = _match_from(matcher, trellis, batch, done)
        rows.append(output.rows[:used])
        times.append(output.times[:used])
        evidence.append(found[:, :used])
        capacity *= 4
    if len(rows) == 1:
        spare.append((first_trellis, marks))
        return Routes.of_rows(counts, rows[0]), times[0].copy(), evidence[0]
    return Routes.of_rows(counts, np.concatenate(rows)), np.concatenate(times), np.hstack(evidence)


@lean_kernel
def _match_from(
    matcher: Matcher, trellis: Trellis, batch: _MatchBatch, first: int
) -> tuple[int, int]:
    """Match trips until one does not fit. Returns its index and the number of rows written."""
    used, whole, output = 0, batch.track, batch.output
    for trip in range(first, len(batch.counts)):
        start, end = batch.offsets[trip], batch.offsets[trip + 1]
        if start == end:
            continue
        track = GpsTrack(
            whole.points[start:end],
            whole.time[start:end],
            whole.readings[start:end],
            whole.status[start:end],
        )
        route = RouteBuffers(output.rows[used:], output.times[used:], output.places[start:end])
        count = _match_trip(matcher, trellis, track, batch.planned[trip], route, batch.marks)
        if count == BUFFER_FULL:
            return trip, used
        gather_evidence(matcher.segments, track, route, count, batch.evidence, used)
        batch.counts[trip] = count
        used += count
    return len(batch.counts), used


@lean_kernel
def _match_trip(
    matcher: Matcher,
    trellis: Trellis,
    track: GpsTrack,
    planned: bool,
    output: RouteBuffers,
    marks: RouteMarks,
) -> int:
    """Match one trip. Returns the number of rows in its route, or BUFFER_FULL."""
    mark_outliers(track, matcher.costs)
    keys = trellis.keys[: choose_key_fixes(track, matcher.costs, trellis.keys)]
    describe_keys(track, matcher.costs, keys, planned)
    noise = survey(matcher.grid, matcher.ferries, trellis.hits, track, keys)
    last = decode(matcher, trellis, track, keys, noise)
    if last == BUFFER_FULL:
        return BUFFER_FULL
    for place in output.places:
        place.row = -1
    chain = trellis.chain[backtrack(trellis.states, last, trellis.chain) :]
    count = build_route(matcher, trellis, chain, output)
    if count == BUFFER_FULL:
        return BUFFER_FULL
    find_margins(matcher, trellis, chain, noise, output.rows[:count], output.places, marks)
    place_fixes(matcher, track, output)
    count = drop_empty_rows(output, count)
    time_rows(matcher.segments, track, output, count)
    for place in output.places:
        if place.row < 0:
            place.offset_m = place.distance_m = place.along_m = np.nan
    return count


def check_datum(trips: Trips, city: City) -> None:
    """Raise an `InputError` if a Chinese datum puts far more fixes on roads than WGS84 does.

    The offset is a few hundred metres, so matching would otherwise give plausible but wrong routes.
    """
    sample = slice(None, None, max(len(trips.lon) // _DATUM_SAMPLE_FIXES, 1))
    lon, lat = trips.lon[sample], trips.lat[sample]
    if not CHINA.holds(lon, lat).any():
        return
    # Keep one fix per 50 m cell, so that a parked vehicle does not dominate the sample.
    _, distinct = np.unique(np.round(np.column_stack([lon, lat]) * 2000), axis=0, return_index=True)
    if len(distinct) < _MIN_DATUM_PLACES:
        return
    lon, lat = lon[distinct], lat[distinct]
    as_given = _share_on_road(city, lon, lat)
    shares = {name: _share_on_road(city, *to_wgs84(lon, lat, name)) for name in ("gcj02", "bd09")}
    best = max(shares, key=shares.__getitem__)
    if (
        shares[best] > 0.6
        and 1 - shares[best] < 0.5 * (1 - as_given)
        and shares[best] > as_given + 0.2
    ):
        raise InputError(
            f"{as_given:.0%} of the fixes lie on a road as given, but {shares[best]:.0%} do if "
            f'they are read as {best}. Read the trips with `datum="{best}"`.'
        )


def _share_on_road(city: City, lon: Floats, lat: Floats) -> float:
    nearest = nearest_roads(city, lon, lat, COSTS[city.profile].radius_m)
    return float(np.mean(nearest.distance_m < _ON_ROAD_M))
