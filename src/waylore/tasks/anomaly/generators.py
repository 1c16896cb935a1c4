"""Ways to make an ordinary trip odd, for exams. No engine learns from them.

Each takes trips and returns altered copies, with the position of the trip behind each copy. It
changes raw fixes only, and leaves out a trip that it cannot alter.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, bearing_rad, distance_m
from waylore.city import City
from waylore.city.routes import Routes
from waylore.city.spatial_index import nearest_roads
from waylore.matching.costs import COSTS
from waylore.routing.router import build_router, fastest_routes
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import along_routes, track_length_m
from waylore.trips import Trips

_SWITCH_M = 500
"""How far away another trip must be, at the moment of a switch, to count as another route."""
_REPLACED_SHARE = 0.3
_ASIDE_M = (400, 1_200)
_LEAST_EXTRA_M = 500
_EXTRA_SHARE = (0.25, 1.5)
"""What a driven detour adds to the length of its trip."""
_ATTEMPTS = 6
_SLOWEST_MPS = 2.0


class Altered(NamedTuple):
    """Odd copies of some trips."""

    trips: Trips
    rows: Ints


def shift(data: Dataset, random: np.random.Generator, share: float, sideways_m: float) -> Altered:
    """Move one inner stretch, of this share of the fixes, at right angles to its direction."""
    trips = data.trips
    counts = np.rint(share * trips.fix_counts).astype(int).clip(1)
    first = trips.offsets[:-1] + random.integers(1, trips.fix_counts - counts)
    aside = _aside_rad(trips, first - 1, first + counts, random)
    _, moved = ragged.spans(first, counts)
    lon, lat = trips.lon.copy(), trips.lat.copy()
    lon[moved], lat[moved] = _moved(lon[moved], lat[moved], np.repeat(aside, counts), sideways_m)
    return Altered(replace(trips, lon=lon, lat=lat, fix_values={}), np.arange(len(trips)))


def switch(data: Dataset, random: np.random.Generator, mu: float) -> Altered:
    """Keep this share of the fixes, then go on with the rest of another trip.

    That is the one whose ends are nearest, among those that are somewhere else at the switch.
    """
    trips = data.trips
    lon, lat, time = trips.lon, trips.lat, trips.time
    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    kept = np.rint(mu * trips.fix_counts).astype(int)

    def apart_m(ours: Ints, theirs: Ints) -> Floats:
        return distance_m(lon[ours, None], lat[ours, None], lon[theirs], lat[theirs])

    ends_m = apart_m(first, first) + apart_m(last, last)
    ends_m[apart_m(first + kept, first + kept) < _SWITCH_M] = np.inf
    rows = np.flatnonzero(np.isfinite(ends_m.min(axis=1)))
    donor = ends_m.argmin(axis=1)[rows]
    cut, resume = (first + kept)[rows], (first + kept)[donor]
    offsets, rest = ragged.spans(resume, last[donor] + 1 - resume)
    clock = time[rest] + np.repeat(time[cut] - time[resume], np.diff(offsets))
    new = _Stretches(offsets, lon[rest], lat[rest], clock)
    return Altered(_splice(trips, rows, cut, new, last[rows] + 1, np.zeros(len(rows))), rows)


def drive(data: Dataset, random: np.random.Generator) -> Altered:
    """Replace a stretch by the fastest legal way round a point to one side of it.

    The new fixes have their trip's sampling interval, mean speed and distance from the road.
    """
    trips, city = data.trips, data.city
    found = nearest_roads(city, trips.lon, trips.lat, COSTS[city.profile].radius_m)
    on_road = found.piece >= 0
    square_m = ragged.sums(np.where(on_road, found.distance_m, 0) ** 2, trips.offsets)
    noise_m = np.sqrt(square_m / ragged.sums(on_road, trips.offsets).clip(1))
    rows, leave, rejoin, routes = _find_detours(trips, city, on_road, random)

    # Without times, only the spacing of the fixes matters: count a second for each.
    duration_s = np.where(trips.timed, trips.duration_s, trips.fix_counts - 1)[rows].clip(1)
    interval_s = duration_s / (trips.fix_counts[rows] - 1)
    speed_mps = (track_length_m(trips)[rows] / duration_s).clip(_SLOWEST_MPS)
    steps = np.rint(routes.length_m / speed_mps / interval_s).astype(int).clip(2)
    offsets, step = ragged.spans(np.ones_like(steps), steps - 1)
    detour = ragged.owners(offsets)
    # Traffic makes the steps uneven.
    covered = np.cumsum(random.gamma(3.0, size=steps.sum()))
    ends = np.append(0, covered)[ragged.offsets_from(steps)]
    share = (np.delete(covered, np.cumsum(steps) - 1) - ends[detour]) / np.diff(ends)[detour]
    lon, lat = along_routes(city, routes, detour, share * routes.length_m[detour])
    error_m = random.rayleigh(noise_m[rows][detour])
    lon, lat = _moved(lon, lat, random.uniform(0, 2 * np.pi, len(lon)), error_m)
    interval_s = interval_s.round().clip(1)
    new = _Stretches(offsets, lon, lat, trips.time[leave][detour] + step * interval_s[detour])
    delay_s = steps * interval_s - (trips.time[rejoin] - trips.time[leave])
    return Altered(_splice(trips, rows, leave + 1, new, rejoin, delay_s), rows)


def _find_detours(
    trips: Trips, city: City, on_road: Bools, random: np.random.Generator
) -> tuple[Ints, Ints, Ints, Routes]:
    """The trips for which one is found, the fixes where it leaves and rejoins, and its route."""
    router, lon, lat = city.derived(build_router), trips.lon, trips.lat
    fix_m, length_m = np.cumsum(trips.step_m()), track_length_m(trips)
    waiting, found, routes = np.arange(len(trips)), [], []
    for _ in range(_ATTEMPTS):
        span = np.rint(_REPLACED_SHARE * trips.fix_counts[waiting]).astype(int)
        leave = trips.offsets[waiting] + random.integers(0, trips.fix_counts[waiting] - span)
        rejoin = leave + span
        middle = (lon[leave] + lon[rejoin]) / 2, (lat[leave] + lat[rejoin]) / 2
        aside = _aside_rad(trips, leave, rejoin, random)
        via = _moved(*middle, aside, random.uniform(*_ASIDE_M, len(waiting)))
        out = fastest_routes(router, (lon[leave], lat[leave]), via)
        good = np.flatnonzero((out.counts > 0) & on_road[leave] & on_road[rejoin])
        turn = along_routes(city, out, good, out.length_m[good])
        leave, rejoin, tried = leave[good], rejoin[good], waiting[good]
        back = fastest_routes(router, turn, (lon[rejoin], lat[rejoin]))
        extra_m = out.length_m[good] + back.length_m - (fix_m[rejoin] - fix_m[leave])
        low, high = (share * length_m[tried] for share in _EXTRA_SHARE)
        fits = (back.counts > 0) & (extra_m >= low.clip(_LEAST_EXTRA_M)) & (extra_m <= high)
        chosen = np.flatnonzero(fits)
        pairs = np.column_stack([good[chosen], len(out) + chosen]).ravel()
        legs = Routes.join([out, back]).take(pairs)
        routes.append(replace(legs, offsets=legs.offsets[::2].copy()))
        found.append(np.stack([tried, leave, rejoin])[:, chosen])
        waiting = np.setdiff1d(waiting, tried[chosen])
    rows, leave, rejoin = np.concatenate(found, axis=1)
    return rows, leave, rejoin, Routes.join(routes)


class _Stretches(NamedTuple):
    """New fixes for each of some trips."""

    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats


def _splice(
    trips: Trips, rows: Ints, cut: Ints, new: _Stretches, resume: Ints, delay_s: Floats
) -> Trips:
    """These trips with new fixes in place of `cut:resume`, and what follows delayed."""
    first, end = trips.offsets[rows], trips.offsets[rows + 1]
    starts = np.column_stack([first, len(trips.lon) + new.offsets[:-1], resume]).ravel()
    counts = np.column_stack([cut - first, np.diff(new.offsets), end - resume]).ravel()
    offsets, fixes = ragged.spans(starts, counts)
    both = replace(
        trips,
        lon=np.append(trips.lon, new.lon),
        lat=np.append(trips.lat, new.lat),
        time=np.append(trips.time, new.time),
        fix_values={},
    )
    spliced = both.select(rows, offsets[::3].copy(), fixes)
    delays = np.column_stack([np.zeros((len(rows), 2)), delay_s]).ravel()
    return replace(spliced, time=spliced.time + np.repeat(delays, counts))


def _aside_rad(trips: Trips, start: Ints, end: Ints, random: np.random.Generator) -> Floats:
    """Left or right of the line between two fixes."""
    ahead = bearing_rad(trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end])
    return np.asarray(ahead + random.choice([-np.pi / 2, np.pi / 2], len(start)))


def _moved(
    lon: Floats, lat: Floats, bearing: Floats, by_m: Floats | float
) -> tuple[Floats, Floats]:
    degrees = by_m / METRES_PER_DEGREE
    return lon + degrees * np.sin(bearing) / np.cos(np.radians(lat)), lat + degrees * np.cos(
        bearing
    )
