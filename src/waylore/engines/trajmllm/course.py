"""One trip, or a stretch of it, as far as a question shows it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m
from waylore.city import City
from waylore.city.routes import Routes, locate, route_points
from waylore.city.spatial_index import nearest_roads
from waylore.drawing import Line
from waylore.engines.trajmllm.segmentation import best_cuts
from waylore.matching import MatchedTrips
from waylore.trips import Trips

_ROUTE_STEP_M = 25.0
_MOST_ROUTE_STEPS = 2_000
_STRETCH_M = 700.0
"""A trip gets a stretch for each so many metres, up to a limit."""
_FEWEST_STEPS = 10
_ON_ROAD_M = 50.0


@dataclass(frozen=True, eq=False)
class Course:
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
    def of_route(cls, city: City, routes: Routes, index: int) -> "Course":
        """From the route alone: the number and spacing of fixes would give the time away."""
        route = routes.take(np.array([index]))
        ends_m = np.cumsum(route.metres, dtype=float)
        steps = min(max(round(ends_m[-1] / _ROUTE_STEP_M), 1), _MOST_ROUTE_STEPS)
        along_m = np.linspace(0, ends_m[-1], steps + 1)
        row = np.searchsorted(ends_m, along_m)
        offset_m = route.to_m[row] - (ends_m[row] - along_m)
        lon, lat = locate(city, route.segment[row], offset_m)
        return cls(city, lon, lat, None, route, row, offset_m, has_fixes=False, drawn_on_route=True)

    @classmethod
    def of_track(cls, city: City | None, trips: Trips, index: int) -> "Course":
        own = slice(trips.offsets[index], trips.offsets[index + 1])
        elapsed_s = trips.time[own] - trips.time[own][0]
        return cls(city, trips.lon[own], trips.lat[own], elapsed_s if elapsed_s[-1] > 0 else None)

    @classmethod
    def of_match(cls, matched: MatchedTrips, index: int, *, on_route: bool) -> "Course":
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

    def stretches(self, most: int, *, evenly: bool = False) -> list["Course"]:
        """Parts of like speed and road; or, `evenly`, as many parts with equal numbers of points.

        Left free, the costs keep most real trips in one piece, since every further piece adds its
        own variance. So the trip's length sets the least number, and no piece may be a sliver.
        """
        steps = len(self.step_m)
        if not steps:
            return [self]
        fewest_steps = max(steps // (2 * most), min(_FEWEST_STEPS, steps // most), 2)
        fewest = min(math.ceil(self.length_m / _STRETCH_M), most - 1, steps // fewest_steps)
        bounds = best_cuts(*self._speed_and_road(), range(max(fewest, 1), most + 1), fewest_steps)
        if evenly:
            bounds = np.linspace(0, steps, len(bounds)).round().astype(int)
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

    def _part(self, start: int, end: int) -> "Course":
        own = slice(start, end + 1)
        part = replace(
            self,
            lon=self.lon[own],
            lat=self.lat[own],
            elapsed_s=None if self.elapsed_s is None else self.elapsed_s[own],
            route=None,
            row=None,
            offset_m=None,
            first=self.first + start,
        )
        if self.route is None or self.row is None or self.offset_m is None:
            return part
        placed = start + np.flatnonzero(self.row[own] >= 0)
        if len(placed) < 2:
            return part
        route, ends = self.route, placed[[0, -1]]
        rows = np.arange(self.row[ends[0]], self.row[ends[1]] + 1)
        from_m, to_m = route.from_m[rows], route.to_m[rows]
        from_m[0], to_m[-1] = self.offset_m[ends]
        kept = Routes(np.array([0, len(rows)]), route.segment[rows], from_m, to_m, route.part[rows])
        return replace(part, route=kept)
