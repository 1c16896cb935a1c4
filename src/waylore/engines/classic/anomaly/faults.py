"""GPS faults: outlying fixes, displaced stretches and jumps.

They are detected from changes of velocity, so also off the map. The map and the density of the
fleet's fixes add evidence, but it is bounded, so that an unmapped road is never a fault by itself.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import lean_kernel
from waylore.city.spatial_index import nearest_roads
from waylore.engines.classic.anomaly.findings import (
    DISPLACED,
    FINDING,
    JUMP,
    OUTLYING,
    Track,
    move_m,
    norm,
    one_track,
    record,
    tracks_of,
)
from waylore.engines.common.state import flatten
from waylore.matching import MatchedTrips
from waylore.matching.costs import COSTS
from waylore.routing.snapping import SNAP_M
from waylore.trips import Trips

_FINE_M = 25
"""The height of a cell. Cells are square in degrees, so narrower far from the equator."""
_RATIO = 16
"""Fine cells along a side of a coarse one."""
_ROW = 1 << 32
_ROAD_M = 12.0
"""The typical distance from a good fix to its road."""
_ROAD_SHARE = 0.3
"""The share of a town's area that lies within that distance of a road."""
_ROAD_TRIPS = 0.5
"""The pseudo-count of a mapped road, in trips."""
_CELL_TRIPS = 0.02
"""The pseudo-count of every cell, in trips."""
_STRAY_SHARE = 0.03
"""The share of the traffic nearby that strays into any cell."""

_TOP_MPS = COSTS["car"].top_speed_mps
_NOISE_M = 12.0
_MIN_OFFSET_M = 80.0
"""Among tall buildings, two fixes of a working receiver may disagree by this much."""
_MAX_OUTLYING_FIXES = 3
_SUSPECT_STEPS = 14
_TYPICAL_CHANGE_MPS = 2.6
"""The typical change of velocity from one step to the next."""
_TIMING_ERROR_SHARE = 0.15
"""The error of a fix's time, as a share of the interval. It changes speed but not direction."""
_BEND_RAD = 0.06
"""How far roads typically bend in one step."""
_DOUBLING_S = 120.0
"""Over a step this long, the typical change doubles."""
_CIRCUITY_MPS = 1.0
"""By how much a step's speed by road typically exceeds its straight-line speed."""
_BROKEN_MPS = 10.0
"""The same, for a step across a break in the route."""
_OFF_ROAD_WEIGHT = 1.5
# Bounds on the map's evidence for a displacement.
_MAX_OFF_ROAD_NATS = 4.0
_MAX_ROUTE_NATS = 3.0
_LEAVING_ROAD_NATS = 1.0
"""For a step between a fix on a road and one that is not."""
_ASYMMETRY_PENALTY = 0.6

_STEP = np.dtype(
    [
        ("start", "i8"),
        ("end", "i8"),
        ("velocity", "c16"),
        ("seconds", "f8"),
        ("motion_nats", "f8"),  # the surprisal of the change from the step before, in nats
        ("route_nats", "f8"),  # the surprisal of the matched route between its fixes
        ("off_road", "f8"),  # log-odds, summed over the fixes up to its end
    ]
)


class _CellCounts(NamedTuple):
    """Trip counts on a global grid, which is the same for every map."""

    cells: Ints
    """Sorted."""
    trips: Floats

    def at(self, cells: Ints) -> Floats:
        if not len(self.cells):
            return np.zeros(len(cells))
        rows = np.searchsorted(self.cells[:-1], cells)
        return np.where(self.cells[rows] == cells, self.trips[rows], 0)


class FixDensity(NamedTuple):
    """The density of a fleet's fixes, in small cells and averaged over the neighbourhood."""

    fine: _CellCounts
    coarse: _CellCounts

    @classmethod
    def of(cls, trips: Trips) -> Self:
        cells = _cells(trips)
        owner = ragged.owners(trips.offsets)
        order = np.argsort(cells, kind="stable")
        cells, owner = cells[order], owner[order]
        new = (np.diff(cells, prepend=-1) != 0) | (np.diff(owner, prepend=-1) != 0)
        cells, counts = np.unique(cells[new], return_counts=True)
        # Leave one trip out of each count, so that a training trip does not support itself.
        cells, others = cells[counts > 1], counts[counts > 1] - 1.0
        return cls(_blurred(cells, others), _blurred(_coarser(cells), others / _RATIO**2))

    @classmethod
    def unknown(cls) -> Self:
        nothing = _CellCounts(np.empty(0, np.int64), np.empty(0, np.float32))
        return cls(nothing, nothing)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        return cls(*(_CellCounts(arrays[f"{g}_cells"], arrays[f"{g}_trips"]) for g in cls._fields))

    def arrays(self) -> dict[str, Array]:
        return {name.replace(".", "_"): array for name, array in flatten(self._asdict()).items()}

    def off_road_odds(self, matched: MatchedTrips) -> Floats:
        """For each fix, the log-odds that it lies there by error rather than by driving."""
        trips, away_m = matched.trips, matched.fixes.distance_m.astype(np.float64)
        unplaced = np.flatnonzero(np.isnan(away_m))
        if len(unplaced):
            lon, lat = trips.lon[unplaced], trips.lat[unplaced]
            away_m[unplaced] = nearest_roads(matched.city, lon, lat, SNAP_M).distance_m
        cells = _cells(trips)
        # Far from every road the map has ended, and gives no evidence.
        by_chance = self.coarse.at(_coarser(cells)) + _ROAD_TRIPS * _ROAD_SHARE * (away_m < SNAP_M)
        driven = self.fine.at(cells) + _ROAD_TRIPS / (1 + (away_m / _ROAD_M) ** 2) ** 1.5
        return np.log((by_chance + _CELL_TRIPS) / (driven + _STRAY_SHARE * by_chance + _CELL_TRIPS))


def _cells(trips: Trips) -> Ints:
    per_degree = METRES_PER_DEGREE / _FINE_M
    row = ((trips.lat + 90) * per_degree).astype(np.int64)
    return row * _ROW + ((trips.lon + 180) * per_degree).astype(np.int64)


def _coarser(cells: Ints) -> Ints:
    return cells // _ROW // _RATIO * _ROW + cells % _ROW // _RATIO


def _blurred(cells: Ints, counts: Floats) -> _CellCounts:
    """Share each count with the eight cells around."""
    side, share = np.arange(-1, 2), np.array([0.2, 0.6, 0.2])
    near = cells[:, None] + np.add.outer(side * _ROW, side).ravel()
    distinct, where = np.unique(near.ravel(), return_inverse=True)
    spread = np.outer(counts, np.outer(share, share)).ravel()
    return _CellCounts(distinct, np.bincount(where, spread).astype(np.float32))


def find_faults(matched: MatchedTrips, density: FixDensity) -> Array:
    """[trips, kinds] of FINDING: OUTLYING in metres, the others in nats. None without times."""
    offsets, found = np.array(matched.trips.offsets), np.zeros((len(matched), 3), FINDING)
    scratch = np.empty(np.diff(offsets).max(initial=0), _STEP), np.empty(_SUSPECT_STEPS, np.int64)
    _scan(offsets, tracks_of(matched), density.off_road_odds(matched), scratch, found)
    return found


@lean_kernel
def _scan(
    offsets: Ints, tracks: Track, off_road: Floats, scratch: tuple[Array, Ints], found: Array
) -> None:
    for trip in range(len(found)):
        track = one_track(tracks, offsets, trip)
        if len(track.time) < 2 or math.isnan(track.time[0]):
            continue
        steps = scratch[0][: _list_steps(track, off_road[offsets[trip] :], scratch[0], found[trip])]
        for index in range(len(steps)):
            steps[index].motion_nats = _motion_nats(steps, index, 0j, 0j)
        _find_jump(steps, found[trip])
        suspects = scratch[1][: _list_suspects(steps, scratch[1])]
        for out in suspects:
            for back in suspects:
                if out < back:
                    _try_displacement(track, steps, out, back, found[trip])


@lean_kernel
def _too_far(track: Track, start: int, end: int) -> bool:
    reach_m = _TOP_MPS * (track.time[end] - track.time[start]) + 3 * _NOISE_M
    return bool(norm(move_m(track, start, end)) > reach_m)


@lean_kernel
def _outlying_run(track: Track, before: int, fix: int) -> int:
    """How many fixes from this one are out of reach, if the track soon ends or comes back."""
    if _too_far(track, before, fix):
        for after in range(fix + 1, min(fix + _MAX_OUTLYING_FIXES, len(track.time)) + 1):
            if after == len(track.time):
                return after - fix
            if norm(move_m(track, before, after)) < norm(move_m(track, after - 1, after)):
                return after - fix
    return 0


@lean_kernel
def _first_valid(track: Track, found: Array) -> int:
    """Skip initial outliers: a receiver may first report the place where it was switched off."""
    for fix in range(1, min(_MAX_OUTLYING_FIXES + 1, len(track.time) - 1)):
        if _too_far(track, fix - 1, fix):
            if _outlying_run(track, fix - 1, fix):
                break
            away_m = norm(move_m(track, fix - 1, fix))
            record(found, OUTLYING, away_m, 0, fix - 1, away_m)
            return fix
    return 0


@lean_kernel
def _list_steps(track: Track, off_road: Floats, steps: Array, found: Array) -> int:
    """List the steps between fixes that are not outliers, and return their number."""
    before, count, total = _first_valid(track, found), 0, 0.0
    fix = before + 1
    while fix < len(track.time):
        moved_m, run = move_m(track, before, fix), _outlying_run(track, before, fix)
        if run:
            record(found, OUTLYING, norm(moved_m), fix, fix + run - 1, norm(moved_m))
            fix += run
            continue
        step, total = steps[count], total + off_road[fix]
        step.start, step.end, step.off_road = before, fix, total
        step.seconds = max(track.time[fix] - track.time[before], 0.1)
        step.velocity = moved_m / step.seconds
        step.route_nats = _route_nats(track, before, fix, step.seconds)
        before, fix, count = fix, fix + 1, count + 1
    return count


@lean_kernel
def _route_nats(track: Track, start: int, end: int, seconds: float) -> float:
    if track.part[start] < 0 or track.part[end] < 0:
        return _LEAVING_ROAD_NATS if track.part[start] >= 0 or track.part[end] >= 0 else 0.0
    extra_m = _BROKEN_MPS * seconds
    if track.part[start] == track.part[end]:
        extra_m = track.along_m[end] - track.along_m[start] - 1.2 * norm(move_m(track, start, end))
    return 1.5 * math.log1p((max(extra_m, 0.0) / (_CIRCUITY_MPS * seconds + _NOISE_M)) ** 2)


@lean_kernel
def _motion_nats(steps: Array, index: int, earlier_m: complex, later_m: complex) -> float:
    """The surprisal of the velocity change into a step, after these offsets are added to both.

    Changes of speed and of direction each follow Student's t, the first with the heavier tail.
    """
    if index < 1:
        return 0.0
    one, two = steps[index - 1], steps[index]
    old, new = one.velocity + earlier_m / one.seconds, two.velocity + later_m / two.seconds
    scale = _TYPICAL_CHANGE_MPS * (1 + max(one.seconds, two.seconds) / _DOUBLING_S)
    scale += _NOISE_M / min(one.seconds, two.seconds)
    faster = norm(new) - norm(old)
    slower = min(norm(old), norm(new))
    along = (faster / (scale + _TIMING_ERROR_SHARE * slower)) ** 2
    across = max(norm(new - old) ** 2 - faster**2, 0.0) / (scale + _BEND_RAD * slower) ** 2
    return 2 * math.log1p(along / 3) + 2.5 * math.log1p(across / 4)


@lean_kernel
def _abruptness(steps: Array, index: int) -> float:
    """The lesser surprisal of the changes into a step and out of it."""
    last = len(steps) - 1
    into, out = steps[min(max(index, 1), last)], steps[min(index + 1, last)]
    return float(min(into.motion_nats, out.motion_nats))


@lean_kernel
def _find_jump(steps: Array, found: Array) -> None:
    for index, step in enumerate(steps):
        before = norm(steps[index - 1].velocity) if index else 0.0
        after = norm(steps[index + 1].velocity) if index + 1 < len(steps) else 0.0
        speed = norm(step.velocity)
        if speed > max(before, after):
            strength = _abruptness(steps, index) + step.route_nats
            record(found, JUMP, strength, step.start, step.end, speed * step.seconds)


@lean_kernel
def _list_suspects(steps: Array, suspects: Ints) -> int:
    """The most abrupt steps, so that the number of pairs to test does not grow with the trip."""
    count = 0
    for index in range(len(steps)):
        slot, abruptness = count, _abruptness(steps, index)
        while slot > 0 and _abruptness(steps, suspects[slot - 1]) < abruptness:
            if slot < len(suspects):
                suspects[slot] = suspects[slot - 1]
            slot -= 1
        if slot < len(suspects):
            suspects[slot], count = index, min(count + 1, len(suspects))
    return count


@lean_kernel
def _try_displacement(track: Track, steps: Array, out: int, back: int, found: Array) -> None:
    """A likelihood-ratio test: was one offset added in step `out` and removed in step `back`?"""
    touched = (out, out + 1, back if back > out + 1 else 0, back + 1)
    # The least-squares offset: each change of velocity that it touches is one equation.
    moment, precision = 0j, 0.0
    for index in touched:
        if 0 < index < len(steps):
            one, two = steps[index - 1], steps[index]
            earlier, later = _sign(index - 1, out, back), _sign(index, out, back)
            coefficient = later / two.seconds - earlier / one.seconds
            moment += coefficient * (two.velocity - one.velocity)
            precision += coefficient**2
    offset_m = moment / precision
    if norm(offset_m) < _MIN_OFFSET_M:
        return
    leaving = min(steps[out].route_nats, _MAX_ROUTE_NATS)
    returning = min(steps[back].route_nats, _MAX_ROUTE_NATS)
    for index in touched:
        if 0 < index < len(steps):
            earlier, later = _sign(index - 1, out, back), _sign(index, out, back)
            corrected = _motion_nats(steps, index, -earlier * offset_m, -later * offset_m)
            gain = steps[index].motion_nats - corrected
            share = 0.5 if earlier and later else int(index <= out + 1)
            leaving, returning = leaving + share * gain, returning + (1 - share) * gain
    # Both ends must support it, or one jump would pass for a displacement of half its size.
    gain = leaving + returning - _ASYMMETRY_PENALTY * abs(leaving - returning)
    # Unless the trip is on a road before and after, it may simply have left the map.
    if track.part[steps[out].start] >= 0 and track.part[steps[back].end] >= 0:
        off_road = steps[back - 1].off_road - (steps[out - 1].off_road if out else 0.0)
        gain += min(_OFF_ROAD_WEIGHT * off_road, _MAX_OFF_ROAD_NATS)
    gain -= math.log(back - out + 3)  # a penalty for multiple comparisons
    record(found, DISPLACED, gain, steps[out].end, steps[back].start, norm(offset_m))


@lean_kernel
def _sign(step: int, out: int, back: int) -> int:
    return int(step == out) - int(step == back)
