"""A trip as far as a question shows it: its segmentation, and its motion in words."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m
from waylore._core.jit import kernel, lean_kernel
from waylore.city import City
from waylore.city.routes import Routes, locate, route_points
from waylore.city.spatial_index import nearest_roads
from waylore.drawing import Line
from waylore.engines.trajmllm.prompt import WEEKDAYS, compass, metres
from waylore.matching import MatchedTrips
from waylore.trips import Trips

_ROUTE_STEP_M = 25.0
_MOST_ROUTE_STEPS = 2_000
_STRETCH_M = 700.0
"""A trip gets at least one stretch for each such length, up to a limit."""
_FEWEST_STEPS = 10
_ON_ROAD_M = 50.0

_STILL_MPS = 0.5

_FULL_VARIANCE = 50.0
_FULL_CHANGES = 20.0
_LENGTH_WEIGHT = 0.1
MOST_CUT_POINTS = 10_000
"""The work is quadratic, so a longer track may be cut only at every n-th step."""


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Points in the order of travel: fixes, or even steps along a route if the fixes are hidden."""

    city: City | None
    lon: Floats
    lat: Floats
    elapsed_s: Floats | None
    """Since the trip's first fix; None where that is hidden or unknown."""
    route: Routes | None = None
    row: Ints | None = None
    """Each point's row in the route, or -1."""
    offset_m: Floats | None = None
    """From the start of that row's segment."""
    has_fixes: bool = True
    drawn_on_route: bool = False
    first: int = 0
    """The number of the first point in the whole trip."""

    @classmethod
    def of_route(cls, city: City, routes: Routes, index: int) -> "Trajectory":
        """From the route alone: the number and spacing of fixes would leak the travel time."""
        route = routes.take(np.array([index]))
        ends_m = np.cumsum(route.metres, dtype=float)
        steps = min(max(round(ends_m[-1] / _ROUTE_STEP_M), 1), _MOST_ROUTE_STEPS)
        along_m = np.linspace(0, ends_m[-1], steps + 1)
        row = np.searchsorted(ends_m, along_m)
        offset_m = route.to_m[row] - (ends_m[row] - along_m)
        lon, lat = locate(city, route.segment[row], offset_m)
        return cls(city, lon, lat, None, route, row, offset_m, has_fixes=False, drawn_on_route=True)

    @classmethod
    def of_track(cls, city: City | None, trips: Trips, index: int) -> "Trajectory":
        own = slice(trips.offsets[index], trips.offsets[index + 1])
        elapsed_s = trips.time[own] - trips.time[own][0]
        return cls(city, trips.lon[own], trips.lat[own], elapsed_s if elapsed_s[-1] > 0 else None)

    @classmethod
    def of_match(cls, matched: MatchedTrips, index: int, *, on_route: bool) -> "Trajectory":
        """`on_route` shows the route and the fixes on it, if it accounts for the whole trip."""
        one = matched.take(np.array([index]))
        on_route = on_route and bool(one.whole[0])
        kept = np.flatnonzero((one.fixes.row >= 0) | (not on_route))
        track = one.trips.select(np.array([0]), np.array([0, len(kept)]), kept)
        return replace(
            cls.of_track(one.city, track, 0),
            route=one.routes if one.routes.counts[0] else None,
            row=one.fixes.row[kept],
            offset_m=one.fixes.offset_m[kept],
            drawn_on_route=on_route,
        )

    @property
    def last(self) -> int:
        return self.first + len(self.lon) - 1

    @cached_property
    def step_m(self) -> Floats:
        return distance_m(self.lon[:-1], self.lat[:-1], self.lon[1:], self.lat[1:])

    @cached_property
    def length_m(self) -> float:
        if self.drawn_on_route and self.route is not None:
            return float(self.route.length_m[0])
        return float(self.step_m.sum())

    @cached_property
    def net_m(self) -> float:
        """In a straight line from the first point to the last."""
        return float(distance_m(self.lon[:1], self.lat[:1], self.lon[-1:], self.lat[-1:])[0])

    @cached_property
    def segments(self) -> Ints:
        """Each point's segment by the route, or else by nearness; -1 where there is none."""
        if self.route is not None and self.row is not None:
            return np.where(self.row >= 0, self.route.segment[self.row], -1)
        if self.city is None:
            return np.full(len(self.lon), -1)
        return (2 * nearest_roads(self.city, self.lon, self.lat, _ON_ROAD_M).piece).clip(-1)

    @cached_property
    def line(self) -> Line:
        if self.drawn_on_route and self.city is not None and self.route is not None:
            return Line(*route_points(self.city, self.route)[0].T)
        return Line(self.lon, self.lat)

    def stretches(self, most: int, *, evenly: bool = False) -> list["Trajectory"]:
        """Parts of similar speed and road; with `evenly`, as many parts of equal size.

        Unconstrained, the costs keep most real trips in one piece, since each further piece adds
        its own variance. So the trip's length sets a minimum number and size of pieces.
        """
        steps = len(self.step_m)
        if not steps:
            return [self]
        fewest_steps = max(steps // (2 * most), min(_FEWEST_STEPS, steps // most), 2)
        fewest = min(math.ceil(self.length_m / _STRETCH_M), most - 1, steps // fewest_steps)
        bounds = best_cuts(*self._speed_and_road(), range(max(fewest, 1), most + 1), fewest_steps)
        if evenly:
            return self.equal_parts(len(bounds) - 1)
        return [self._part(start, end) for start, end in pairwise(bounds.tolist())]

    def equal_parts(self, count: int) -> list["Trajectory"]:
        """So many parts with the same number of steps."""
        bounds = np.linspace(0, len(self.step_m), count + 1).round().astype(int)
        return [self._part(start, end) for start, end in pairwise(bounds.tolist())]

    def _speed_and_road(self) -> tuple[Floats, Ints]:
        """For each step. Without times, the speed is that which the map gives its road."""
        city, segment = self.city, self.segments[1:]
        speed_mps, road = np.zeros(len(segment)), np.zeros(len(segment), int)
        if city is not None:
            speed_mps = np.where(segment >= 0, city.network.speed_mps[segment.clip(0)], 0)
            road = np.where(segment >= 0, city.way_ids[segment.clip(0)], 0)
        if self.elapsed_s is not None:
            speed_mps = self.step_m / np.diff(self.elapsed_s).clip(1)
        return speed_mps, road

    def _part(self, start: int, end: int) -> "Trajectory":
        own = slice(start, end + 1)
        return replace(
            self,
            lon=self.lon[own],
            lat=self.lat[own],
            elapsed_s=None if self.elapsed_s is None else self.elapsed_s[own],
            route=self._route_between(start, end),
            row=None,
            offset_m=None,
            first=self.first + start,
        )

    def _route_between(self, start: int, end: int) -> Routes | None:
        if self.route is None or self.row is None or self.offset_m is None:
            return None
        placed = start + np.flatnonzero(self.row[start : end + 1] >= 0)
        if len(placed) < 2:
            return None
        route, ends = self.route, placed[[0, -1]]
        rows = np.arange(self.row[ends[0]], self.row[ends[1]] + 1)
        from_m, to_m = route.from_m[rows], route.to_m[rows]
        from_m[0], to_m[-1] = self.offset_m[ends]
        return Routes(np.array([0, len(rows)]), route.segment[rows], from_m, to_m, route.part[rows])

    def describe_start(self, departure: float, timezone: str) -> str:
        """Where it starts, and when by the local clock unless that is NaN."""
        place = f"latitude {self.line.lat[0]:.3f}, longitude {self.line.lon[0]:.3f}"
        if np.isnan(departure):
            return f"Starts at {place}."
        clock = datetime.fromtimestamp(departure, ZoneInfo(timezone))
        day = WEEKDAYS[clock.weekday()]
        return f"Starts at {place} on {day} {clock:%Y-%m-%d at %H:%M} local time."

    def describe_motion(self, *, numbered: bool) -> list[str]:
        """Clauses on length, time and speed, the most important first."""
        line = self.line
        ends = line.lon[:1], line.lat[:1], line.lon[-1:], line.lat[-1:]
        net = f"{metres(distance_m(*ends)[0])} {compass(bearing_rad(*ends)[0])}"
        main = f"{metres(self.length_m)} long, ending {net} of its start"
        if numbered:
            main = f"fixes {self.first}-{self.last}, {main}"
        elif self.has_fixes:
            main = f"{len(self.lon)} fixes, {main}"
        clauses = [main]
        if self.elapsed_s is not None and self.elapsed_s[-1] > self.elapsed_s[0]:
            timing, *speeds = self._describe_timing(self.elapsed_s)
            clauses = [f"{main}; {timing}", *speeds]
        if numbered and len(self.step_m):
            longest = int(self.step_m.argmax())
            step = f"longest step {metres(self.step_m[longest])}, after fix {self.first + longest}"
            clauses.insert(1, step)
        return clauses

    def _describe_timing(self, elapsed_s: Floats) -> list[str]:
        step_s, duration_s = np.diff(elapsed_s), elapsed_s[-1] - elapsed_s[0]
        timed = step_s > 0
        step_s, speed_mps = step_s[timed], self.step_m[timed] / step_s[timed]
        # A single bad fix sets the top speed, so the 90th percentile goes beside it.
        low, high, top = 3.6 * np.quantile(speed_mps, [0.1, 0.9, 1])
        mean = 3.6 * self.length_m / duration_s
        still = step_s[speed_mps < _STILL_MPS].sum() / duration_s
        return [
            f"from {elapsed_s[0]:.0f} s to {elapsed_s[-1]:.0f} s, mean {mean:.0f} km/h",
            f"mostly {low:.0f}-{high:.0f}, top {top:.0f} km/h",
            f"still {still:.0%} of the time",
        ]


class _PrefixSums(NamedTuple):
    """Over the steps before each place where a cut may fall."""

    steps: Floats
    speed: Floats
    square: Floats
    changes: Floats
    changes_with_next: Floats
    """A change of road at the cut itself belongs to neither stretch."""


def best_cuts(speed_mps: Floats, road: Ints, counts: range, fewest_steps: int) -> Ints:
    """The bounds, in steps, of the cheapest stretches, by dynamic programming.

    A stretch costs its speed variance and its changes of road, each scaled and capped at 1, plus a
    tenth of the inverse of its length. Prefix sums give any stretch's cost in constant time.

    The number of stretches is one of `counts`, and each has `fewest_steps` or more. If no such cut
    exists, the whole is one stretch.
    """
    steps = len(speed_mps)
    places = np.append(np.arange(0, steps, max(-(-steps // MOST_CUT_POINTS), 1)), steps)
    changes = np.cumsum(np.concatenate([[0, 0], road[1:] != road[:-1], [0]]))
    columns = (
        places,
        np.append(0, np.cumsum(speed_mps, dtype=float))[places],
        np.append(0, np.cumsum(np.square(speed_mps, dtype=float)))[places],
        changes[places],
        changes[places + 1],
    )
    sums = _PrefixSums._make(column.astype(float) for column in columns)
    bounds = _solve(sums, counts.start, counts.stop - 1, float(fewest_steps))
    return places[bounds] if len(bounds) else np.array([0, steps])


@lean_kernel
def _cost(steps: float, speed: float, square: float, changes: float, fewest: float) -> float:
    share = 1 / steps
    variance = (square - speed * speed * share) * share
    cost = min(variance * (1 / _FULL_VARIANCE), 1.0) + min(changes * (1 / _FULL_CHANGES), 1.0)
    return cost + _LENGTH_WEIGHT * share if steps >= fewest else np.inf


@lean_kernel
def _between(sums: _PrefixSums, start: int, end: int, fewest: float) -> float:
    return _cost(
        sums.steps[end] - sums.steps[start],
        sums.speed[end] - sums.speed[start],
        sums.square[end] - sums.square[start],
        sums.changes[end] - sums.changes_with_next[start],
        fewest,
    )


@lean_kernel
def _costs_from(sums: _PrefixSums, start: int, fewest: float, costs: Floats) -> None:
    """`_between` for every later end. Slices counted from 0 let the compiler vectorise it."""
    steps, speed, square = sums.steps[start:], sums.speed[start:], sums.square[start:]
    changes, opening = sums.changes[start:], sums.changes_with_next[start]
    passed, summed, squared = steps[0], speed[0], square[0]
    for end in range(len(costs)):
        costs[end] = _cost(
            steps[end] - passed,
            speed[end] - summed,
            square[end] - squared,
            changes[end] - opening,
            fewest,
        )


@lean_kernel
def _relax(least: Floats, so_far: float, costs: Floats) -> None:
    for end in range(len(costs)):
        least[end] = min(least[end], so_far + costs[end])


@kernel
def _solve(sums: _PrefixSums, fewest_count: int, most_count: int, fewest: float) -> Ints:
    places = len(sums.steps)
    least = np.full((most_count + 1, places), np.inf)  # [stretches, up to this place]
    least[0, 0] = 0
    costs = np.empty(places)
    for start in range(places - 1):
        _costs_from(sums, start, fewest, costs[start:])
        for count in range(most_count):
            first = places - 1 if count + 1 == most_count else start  # the last one ends the trip
            if least[count, start] < np.inf:
                _relax(least[count + 1, first:], least[count, start], costs[first:])
    count = fewest_count + int(np.argmin(least[fewest_count:, -1]))
    if least[count, -1] == np.inf:
        return np.empty(0, np.int64)
    bounds = np.full(count + 1, places - 1, np.int64)
    for stretch in range(count - 1, -1, -1):
        end = bounds[stretch + 1]
        for start in range(end):
            costs[start] = least[stretch, start] + _between(sums, start, end, fewest)
        bounds[stretch] = np.argmin(costs[:end])
    return bounds
