"""Anomalies injected into copies of real trips.

Each `inject_` function changes raw fixes only, and omits a trip that it cannot alter.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, LocalProjection, bearing_rad, distance_m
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
_VIA_OFFSET_M = (400, 1_200)
_LEAST_EXTRA_M = 500
_EXTRA_SHARE = (0.25, 1.5)
"""What a driven detour adds to the length of its trip."""
_DETOUR_ATTEMPTS = 6
_SLOWEST_MPS = 2.0
_SPLICE_RATIO = (1.7, 2.6)
_ENDS_MEET_M, _FIXES_MEET_M = 100.0, 50.0
_MEETINGS = 16
"""The nearest fixes that are tried for each fix."""
_MOST_MEETING_FIXES = 20_000
_LEAST_SPLICED_STEPS = 2


class InjectedAnomalies(NamedTuple):
    """Anomalous copies of some trips, and the position of each one's original."""

    trips: Trips
    rows: Ints


def inject_shift(
    data: Dataset, random: np.random.Generator, share: float, sideways_m: float
) -> InjectedAnomalies:
    """Move one inner stretch, of this share of the fixes, at right angles to its direction."""
    trips = data.trips
    counts = np.rint(share * trips.fix_counts).astype(int).clip(1)
    first = trips.offsets[:-1] + random.integers(1, trips.fix_counts - counts)
    sideways = _sideways_rad(trips, first - 1, first + counts, random)
    _, moved = ragged.spans(first, counts)
    lon, lat = trips.lon.copy(), trips.lat.copy()
    lon[moved], lat[moved] = _moved(lon[moved], lat[moved], np.repeat(sideways, counts), sideways_m)
    return InjectedAnomalies(replace(trips, lon=lon, lat=lat, fix_values={}), np.arange(len(trips)))


def inject_switch(data: Dataset, random: np.random.Generator, mu: float) -> InjectedAnomalies:
    """Keep this share of the fixes, then go on with the rest of another trip.

    The other trip has the nearest endpoints among those that are elsewhere at the switch.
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
    new = _NewFixes(offsets, lon[rest], lat[rest], clock)
    return InjectedAnomalies(
        _splice(trips, rows, cut, new, last[rows] + 1, np.zeros(len(rows))), rows
    )


def inject_splice(data: Dataset, random: np.random.Generator) -> InjectedAnomalies:
    """Drive one trip as far as a place where it meets another, and go on as that one.

    Every fix is real. Trips that end where another starts come first, and then those that meet one
    on the way, since a small fleet has few of the former.
    """
    trips = data.trips
    owner, fixes = ragged.owners(trips.offsets), np.arange(len(trips.lon))
    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    inner = fixes[np.minimum(fixes - first[owner], last[owner] - fixes) >= _LEAST_SPLICED_STEPS]
    inner = random.permutation(inner)[:_MOST_MEETING_FIXES]
    meetings = (
        _meetings(trips, last, first, _ENDS_MEET_M),
        _meetings(trips, inner, inner, _FIXES_MEET_M),
    )
    cut, resume = np.concatenate([random.permutation(each) for each in meetings]).T
    chosen = np.sort(np.unique(owner[cut], return_index=True)[1])
    cut, resume = cut[chosen], resume[chosen]
    rows, time = owner[cut], trips.time
    offsets, rest = ragged.spans(resume + 1, last[owner[resume]] - resume)
    clock = time[rest] + np.repeat(time[cut] - time[resume], np.diff(offsets))
    new = _NewFixes(offsets, trips.lon[rest], trips.lat[rest], clock)
    return InjectedAnomalies(
        _splice(trips, rows, cut + 1, new, last[rows] + 1, np.zeros(len(rows))), rows
    )


def _meetings(trips: Trips, cuts: Ints, resumes: Ints, within_m: float) -> Ints:
    """[pairs, 2] of fixes that are this close, of two trips that make a detour when joined there.

    In straight lines, the way from the first trip's origin through that place to the second's
    destination must be `_SPLICE_RATIO` times the direct distance.
    """
    from scipy.spatial import KDTree

    lon, lat, owner = trips.lon, trips.lat, ragged.owners(trips.offsets)
    points = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat))
    near = KDTree(points[resumes]).query(points[cuts], _MEETINGS, distance_upper_bound=within_m)[1]
    met = near < len(resumes)
    cut, resume = cuts[np.nonzero(met)[0]], resumes[near[met]]
    origin, destination = trips.offsets[owner[cut]], trips.offsets[owner[resume] + 1] - 1

    def apart_m(one: Ints, other: Ints) -> Floats:
        return distance_m(lon[one], lat[one], lon[other], lat[other])

    via_m, direct_m = (
        apart_m(origin, cut) + apart_m(resume, destination),
        apart_m(origin, destination),
    )
    low, high = (ratio * direct_m for ratio in _SPLICE_RATIO)
    fits = (low <= via_m) & (via_m <= high) & (via_m - direct_m >= _LEAST_EXTRA_M)
    fits &= (owner[cut] != owner[resume]) & (trips.timed[owner[cut]] == trips.timed[owner[resume]])
    return np.column_stack([cut, resume])[fits]


def inject_detour(data: Dataset, random: np.random.Generator) -> InjectedAnomalies:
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
    new = _NewFixes(offsets, lon, lat, trips.time[leave][detour] + step * interval_s[detour])
    delay_s = steps * interval_s - (trips.time[rejoin] - trips.time[leave])
    return InjectedAnomalies(_splice(trips, rows, leave + 1, new, rejoin, delay_s), rows)


def _find_detours(
    trips: Trips, city: City, on_road: Bools, random: np.random.Generator
) -> tuple[Ints, Ints, Ints, Routes]:
    """The trips for which one is found, the fixes where it leaves and rejoins, and its route."""
    router, lon, lat = city.derived(build_router), trips.lon, trips.lat
    fix_m, length_m = np.cumsum(trips.step_m()), track_length_m(trips)
    pending, found, routes = np.arange(len(trips)), [], []
    for _ in range(_DETOUR_ATTEMPTS):
        span = np.rint(_REPLACED_SHARE * trips.fix_counts[pending]).astype(int)
        leave = trips.offsets[pending] + random.integers(0, trips.fix_counts[pending] - span)
        rejoin = leave + span
        middle = (lon[leave] + lon[rejoin]) / 2, (lat[leave] + lat[rejoin]) / 2
        sideways = _sideways_rad(trips, leave, rejoin, random)
        via = _moved(*middle, sideways, random.uniform(*_VIA_OFFSET_M, len(pending)))
        out = fastest_routes(router, (lon[leave], lat[leave]), via)
        good = np.flatnonzero((out.counts > 0) & on_road[leave] & on_road[rejoin])
        turn = along_routes(city, out, good, out.length_m[good])
        leave, rejoin, tried = leave[good], rejoin[good], pending[good]
        back = fastest_routes(router, turn, (lon[rejoin], lat[rejoin]))
        extra_m = out.length_m[good] + back.length_m - (fix_m[rejoin] - fix_m[leave])
        low, high = (share * length_m[tried] for share in _EXTRA_SHARE)
        fits = (back.counts > 0) & (extra_m >= low.clip(_LEAST_EXTRA_M)) & (extra_m <= high)
        chosen = np.flatnonzero(fits)
        pairs = np.column_stack([good[chosen], len(out) + chosen]).ravel()
        legs = Routes.join([out, back]).take(pairs)
        routes.append(replace(legs, offsets=legs.offsets[::2].copy()))
        found.append(np.stack([tried, leave, rejoin])[:, chosen])
        pending = np.setdiff1d(pending, tried[chosen])
    rows, leave, rejoin = np.concatenate(found, axis=1)
    return rows, leave, rejoin, Routes.join(routes)


class _NewFixes(NamedTuple):
    """New fixes for each of some trips."""

    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats


def _splice(
    trips: Trips, rows: Ints, cut: Ints, new: _NewFixes, resume: Ints, delay_s: Floats
) -> Trips:
    """These trips with new fixes in place of `cut:resume`, and what follows delayed."""
    first, end = trips.offsets[rows], trips.offsets[rows + 1]
    starts = np.column_stack([first, len(trips.lon) + new.offsets[:-1], resume]).ravel()
    counts = np.column_stack([cut - first, np.diff(new.offsets), end - resume]).ravel()
    offsets, fixes = ragged.spans(starts, counts)
    both = replace(
        trips,
        fix_values={},
        lon=np.append(trips.lon, new.lon),
        lat=np.append(trips.lat, new.lat),
        time=np.append(trips.time, new.time),
    )
    spliced = both.select(rows, offsets[::3].copy(), fixes)
    delays = np.column_stack([np.zeros((len(rows), 2)), delay_s]).ravel()
    return replace(spliced, time=spliced.time + np.repeat(delays, counts))


def _sideways_rad(trips: Trips, start: Ints, end: Ints, random: np.random.Generator) -> Floats:
    """A bearing at right angles to the line between two fixes, left or right at random."""
    ahead = bearing_rad(trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end])
    return np.asarray(ahead + random.choice([-np.pi / 2, np.pi / 2], len(start)))


def _moved(
    lon: Floats, lat: Floats, bearing: Floats, by_m: Floats | float
) -> tuple[Floats, Floats]:
    degrees = by_m / METRES_PER_DEGREE
    east = degrees * np.sin(bearing) / np.cos(np.radians(lat))
    return lon + east, lat + degrees * np.cos(bearing)
