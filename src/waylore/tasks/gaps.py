"""The gaps between the fixes of matched trips, and positions within them.

Distances and times along routes are whole millimetres and milliseconds. Running sums over many
trips are then exact, so that no trip's answer depends on the trips before it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.city.routes import locate
from waylore.matching import OUTLIER, MatchedTrips
from waylore.matching.costs import COSTS
from waylore.matching.preprocessing import FROZEN_M
from waylore.trips import Trips

_SPIKE_S = 60.0
"""An outlier is a spike if its neighbours are no farther apart than this."""


class Instants(NamedTuple):
    """Some times within each trip, in seconds since 1970."""

    offsets: Ints
    time: Floats


class Positions(NamedTuple):
    """A place for each instant."""

    lon: Floats
    lat: Floats
    segment: Ints
    """-1 off the map."""
    confidence: Floats
    """That of its traversal; NaN off the map."""


def thousandths(values: Floats) -> Ints:
    """Metres as whole millimetres, or seconds as whole milliseconds."""
    return np.asarray(np.rint(1000 * np.asarray(values, float)), np.int64)


def interpolate(at: Ints, known: Ints, values: Ints) -> Ints:
    """`np.interp` for running sums, with a result that does not depend on where they start."""
    after = np.searchsorted(known, at).clip(1, len(known) - 1)
    share = (at - known[after - 1]) / np.maximum(known[after] - known[after - 1], 1)
    step = np.rint(share.clip(0, 1) * (values[after] - values[after - 1]))
    return np.asarray(values[after - 1] + step.astype(np.int64))


def trip_clock_ms(trips: Trips, instants: Instants) -> Ints:
    """The instants on a clock that runs through all the trips, one after another."""
    trip = ragged.owners(instants.offsets)
    starts = ragged.offsets_from(thousandths(trips.duration_s) + 1)
    return np.asarray(starts[trip] + thousandths(instants.time - trips.at_start(trips.time)[trip]))


@dataclass(frozen=True, eq=False)
class Gaps:
    """Gap i runs from the fix `start[i]` to `end[i]`. A trip's last fix has a gap to itself."""

    trips: Trips
    start: Ints
    end: Ints

    @classmethod
    def between(cls, trips: Trips, used: Bools) -> "Gaps":
        """The gaps between these fixes, and each trip's first and last. No trip may be empty."""
        is_last = np.zeros(len(used), bool)
        is_last[trips.offsets[1:] - 1] = True
        start = np.flatnonzero(used | is_last | np.roll(is_last, 1))
        return cls(trips, start, np.where(is_last[start], start, np.roll(start, -1)))

    @cached_property
    def seconds(self) -> Floats:
        return np.asarray(self.trips.time[self.end] - self.trips.time[self.start])

    def find(self, instants: Instants) -> tuple[Ints, Floats]:
        """The gap that holds each instant, and the share of its time that has passed."""
        trips = self.trips
        fixes_ms = trip_clock_ms(trips, Instants(trips.offsets, trips.time))
        at_ms = trip_clock_ms(trips, instants)
        gap = np.searchsorted(fixes_ms[self.start], at_ms, "right") - 1
        from_ms, to_ms = fixes_ms[self.start[gap]], fixes_ms[self.end[gap]]
        return gap, (at_ms - from_ms) / np.maximum(to_ms - from_ms, 1)

    def straight(self, gap: Ints, elapsed: Floats) -> Positions:
        """Positions at a constant speed on the straight line across each of these gaps."""
        lon, lat, start, end = self.trips.lon, self.trips.lat, self.start[gap], self.end[gap]
        east = (lon[end] - lon[start] + 180) % 360 - 180
        found = lon[start] + elapsed * east
        found -= 360 * np.sign(found) * (np.abs(found) > 180)
        north = elapsed * (lat[end] - lat[start])
        return Positions(
            found, lat[start] + north, np.full(len(gap), -1), np.full(len(gap), np.nan)
        )


def _usable_fixes(matched: MatchedTrips) -> Bools:
    """The fixes that are no outliers, and those that only the map speaks against.

    Such a fix is neither frozen nor inaccurate, and there was time to drive to it and back at an
    ordinary speed. The vehicle was probably there, on a road that the map lacks.
    """
    trips, costs = matched.trips, COSTS[matched.city.profile]
    usable = np.asarray(matched.fixes.status != OUTLIER)
    good, fix = np.flatnonzero(usable), np.flatnonzero(~usable)
    slot = np.searchsorted(good, fix)
    inner = (slot > 0) & (slot < len(good))
    fix, before, after = fix[inner], good[slot[inner] - 1], good[slot[inner]]
    lon, lat, time, trip = trips.lon, trips.lat, trips.time, ragged.owners(trips.offsets)
    real = (trip[before] == trip[after]) & (time[fix + 1] - time[fix - 1] > _SPIKE_S)
    real &= distance_m(lon[fix - 1], lat[fix - 1], lon[fix], lat[fix]) >= FROZEN_M
    real &= ~(trips.fix_value("accuracy_m")[fix] > costs.radius_m)
    for other in (before, after, fix - 1, fix + 1):
        reach_m = costs.spike_mps * np.abs(time[other] - time[fix])
        real &= distance_m(lon[other], lat[other], lon[fix], lat[fix]) <= reach_m
    usable[fix[real]] = True
    return usable


def _stand_ins(trips: Trips, usable: Bools) -> Ints:
    """Each fix itself; but for a trip's first and last, the nearest usable one if it has any."""
    fixes, before = np.arange(len(usable)), ragged.offsets_from(usable)[trips.offsets]
    some, chosen = np.diff(before) > 0, np.flatnonzero(usable)
    fixes[trips.offsets[:-1][some]] = chosen[before[:-1][some]]
    fixes[trips.offsets[1:][some] - 1] = chosen[before[1:][some] - 1]
    return fixes


class RoutedGaps:
    """Gaps with their stretches of route. A distance is counted along all routes, end to end.

    Faulty fixes bound no gap. One at the end of a trip takes the place of the nearest other fix.
    """

    def __init__(self, matched: MatchedTrips) -> None:
        self.matched, trips, routes = matched, matched.trips, matched.routes
        usable = _usable_fixes(matched)
        fixes = _stand_ins(trips, usable)
        self.gaps = Gaps.between(replace(trips, lon=trips.lon[fixes], lat=trips.lat[fixes]), usable)
        start, end = fixes[self.gaps.start], fixes[self.gaps.end]
        self.row_mm = ragged.offsets_from(thousandths(routes.to_m) - thousandths(routes.from_m))
        self.first_row, self.last_row = matched.fix_rows[start], matched.fix_rows[end]
        part = np.append(routes.part, -1)
        self.on_route = (self.first_row >= 0) & (part[self.first_row] == part[self.last_row])
        self.from_mm = self._distance_mm(start)
        self.to_mm = np.where(self.on_route, self._distance_mm(end), self.from_mm)

    def _distance_mm(self, fixes: Ints) -> Ints:
        row = self.matched.fix_rows[fixes]
        into_mm = thousandths(np.nan_to_num(self.matched.fixes.offset_m[fixes]))
        into_mm -= thousandths(np.append(self.matched.routes.from_m, 0)[row])
        return np.asarray(self.row_mm[row] + into_mm)

    def paced(self, gap: Ints, elapsed: Floats, edge_mm: Ints, clock_ms: Ints) -> Ints:
        """The distance reached in each gap, if its time is divided as on this clock.

        `clock_ms` is the running sum of the usual time to each distance in `edge_mm`.
        """
        if len(edge_mm) < 2:
            return self.from_mm[gap]
        from_ms, to_ms = (interpolate(at, edge_mm, clock_ms) for at in (self.from_mm, self.to_mm))
        at_ms = from_ms[gap] + np.rint(elapsed * (to_ms - from_ms)[gap]).astype(np.int64)
        return interpolate(at_ms, clock_ms, edge_mm).clip(self.from_mm[gap], self.to_mm[gap])

    def at_free_flow(self, gap: Ints, elapsed: Floats) -> Ints:
        """The distance reached if the time is divided by free-flow speeds, as the matcher does."""
        routes = self.matched.routes
        row_s = routes.metres / self.matched.city.network.speed_mps[routes.segment]
        return self.paced(gap, elapsed, self.row_mm, ragged.offsets_from(thousandths(row_s)))

    def positions(self, gap: Ints, elapsed: Floats, reached_mm: Ints) -> Positions:
        """The places at these distances; a straight line in a gap that has no route."""
        found, routes = self.gaps.straight(gap, elapsed), self.matched.routes
        routed = np.flatnonzero(self.on_route[gap] | ((elapsed == 0) & (self.first_row[gap] >= 0)))
        gap, at_fix = gap[routed], elapsed[routed] == 0
        reached_mm = np.where(at_fix, self.from_mm[gap], reached_mm[routed])
        row = np.searchsorted(self.row_mm, reached_mm, "right") - 1
        first_row = self.first_row[gap]
        row = row.clip(first_row, np.where(at_fix, first_row, self.last_row[gap]))
        offset_m = routes.from_m[row] + (reached_mm - self.row_mm[row]) / 1000
        found.segment[routed] = segment = routes.segment[row]
        found.confidence[routed] = self.matched.traversal_confidence[row]
        found.lon[routed], found.lat[routed] = locate(self.matched.city, segment, offset_m)
        return found
