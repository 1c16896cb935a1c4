"""`Planner`: a map and a model held ready, to answer one query at a time on plain arrays."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore._core.options import check_count, option_fields
from waylore._core.threads import JOBS
from waylore._io.files import PathLike
from waylore.city import City, covering, read_city
from waylore.city.routes import Routes, locate, route_points
from waylore.engines.common.journeys import JourneyEstimator
from waylore.errors import InputError, WayloreError
from waylore.matching import MatchedTrips, match_trips
from waylore.matching.matcher import check_datum
from waylore.model.coverage import OUT_OF_AREA
from waylore.model.inputs import as_dataset
from waylore.model.journeys import journey_times, leg_model
from waylore.model.matrices import TABLE_STATUSES, PairTimes, TravelTable
from waylore.model.model import Model
from waylore.model.pipeline import NO_ANSWER
from waylore.routing.isochrones import Isochrone
from waylore.routing.router import build_router
from waylore.routing.snapping import SNAP_M, Places, SnappedPoints, nearest_places, snap
from waylore.tasks import OK, Dataset
from waylore.tasks.travel_time.questions import (
    NO_ROUTE,
    OFF_MAP,
    Form,
    RecentTrips,
    RoadPoints,
    Stops,
    TravelTimeQuestions,
    ask_about,
)
from waylore.trips import Trips
from waylore.trips.clock import FARTHEST_S, departures_s, local_time, utc_offsets_s, zone_at
from waylore.workflows.dispatch import as_limits_s, as_lon_lat, as_model, check_table_size

__all__ = ["TABLE_STATUSES", "Journey", "Places", "Planner", "TravelTable"]

Departure: TypeAlias = str | datetime | float

_ONE_TRIP = pl.DataFrame({"trip_id": [1]})
_WEEK_H = 168
_WARM_UP_POINTS, _WARM_UP_STEP_S = 12, 20.0


class Journey(NamedTuple):
    """A route and its time. Unless `status` is "ok", the numbers are NaN and the legs are empty."""

    status: str
    seconds: float
    """Waits included."""
    seconds_p10: float
    seconds_p90: float
    distance_m: float
    departure: float
    """In seconds since 1970."""
    places: Places
    """For each point, where its leg starts; for the last, where the last leg ends."""
    legs: Routes
    row_s: Floats
    """The time on each row of `legs`. A leg's rows add up to its `leg_s`."""
    leg_s: Floats
    leg_p10: Floats
    leg_p90: Floats


class Planner:
    """Routes, tables, matches and isochrones for one query at a time. Threads may share it.

    Points are (longitude, latitude) pairs. A `departure` is "now", a datetime, ISO text or seconds
    since 1970; without a zone, it is local to the origin.

    Args:
        city: A map or its path. All of its file is used, so segment numbers are `planner.city`'s.
        model: A travel-time model or its folder. Without one, times come from physical priors.
        recent: Trips, by whose traffic the times are adjusted.
    """

    def __init__(
        self, city: City | PathLike, model: Model | PathLike | None = None, recent: object = None
    ) -> None:
        self.model = as_model(model)
        self._pairs, area = PairTimes.of(self.model.pipeline), self.model.pipeline.coverage
        if not isinstance(city, City):
            city = read_city(city, profile="car" if area is None else area.profile)
        self.city = covering(city, None)
        if area is not None:
            area.check_profile(self.city)
        self._recent: Dataset | None = None
        self._take_up(recent)

    @property
    def recent(self) -> MatchedTrips | None:
        return None if self._recent is None else self._recent.matched

    def with_recent(self, trips: object) -> Self:
        """A planner that adjusts for these trips instead, or for none."""
        other = copy.copy(self)
        other._take_up(trips)
        return other

    def _take_up(self, trips: object) -> None:
        self._recent, recent = None, None
        if trips is not None:
            self._recent = Dataset(as_dataset(trips, self.city, JOBS.get()).matched)
            recent = self._recent.derived(RecentTrips.of)
            for member in self.model.pipeline.members:
                if isinstance(member.estimator, JourneyEstimator):
                    journeys, legs = member.estimator.journey_parts()
                    journeys.recent_traffic(legs, recent).prepare(self.city)
        self._pairs = replace(self._pairs, recent=recent)

    def route(
        self,
        points: ArrayLike,
        departure: Departure = "now",
        driver: object = None,
        wait_s: ArrayLike | None = None,
        *,
        snapped: SnappedPoints | None = None,
    ) -> Journey:
        """The fastest route through two or more points in order, with `wait_s` at each.

        `snapped` limits the points to some of their `candidates`.
        """
        lon, lat, snapped = self._on_roads(points, snapped)
        if len(lon) < 2:
            raise InputError("A route needs two or more points.")
        waits = np.zeros(len(lon))
        if wait_s is not None:
            waits[1:-1] = _for_each_point("wait_s", wait_s, len(lon))[1:-1]
            if not ((waits >= 0) & (waits < FARTHEST_S)).all():
                raise InputError("`wait_s=` takes seconds, of zero or more.")
        form = Form.PAIR if len(lon) == 2 else Form.ROUND
        stops = Stops(np.array([0, len(lon)]), lon, lat, waits)
        questions = self._ask(form, stops, (lon[:1], lat[:1]), departure, driver, snapped)
        status = OK if np.count_nonzero(snapped.on_map) == len(lon) else OFF_MAP
        if not self._holds_any(lon, lat):
            status = OUT_OF_AREA
        elif status == OK:
            seconds, _, legs, leg_s = journey_times(self.model.pipeline, questions)
            status = _status(legs, seconds[0, 0])
        if status != OK:
            return _no_journey(status, questions.departure[0], snapped.nearest(self.city))
        ends = legs.offsets.copy()
        ends[-1] -= 1
        used = (snapped.places["segment"] == legs.segment[ends, None]).argmax(axis=1)
        places = Places.of(self.city, snapped.places[np.arange(len(lon)), used])
        return self._journey(
            seconds[:, 0] + sum(waits.tolist()), questions.departure[0], places, legs, leg_s
        )

    def time_routes(
        self, routes: Routes, departure: Departure = "now", driver: object = None
    ) -> list[Journey]:
        """The time along each of some routes on `city`, such as those of `match`."""
        if np.count_nonzero(routes.counts) < len(routes):
            raise InputError("A route to be timed must have a segment.")
        if not len(routes):
            return []
        ends = routes.offsets.repeat(2)[1:-1]  # each route's first row and its last
        ends[1::2] -= 1
        segment, offset_m = routes.segment[ends], routes.to_m[ends]
        offset_m[::2] = routes.from_m[ends[::2]]
        lon, lat = locate(self.city, segment, offset_m)
        questions = self._ask(Form.DRIVEN, routes, (lon[::2], lat[::2]), departure, driver, None)
        seconds, found = journey_times(self.model.pipeline, questions).seconds, []
        for row, leaves in enumerate(questions.departure.tolist()):
            two, own_s = slice(2 * row, 2 * row + 2), seconds[:, row : row + 1]
            places = Places(segment[two], offset_m[two], lon[two], lat[two], np.zeros(2))
            legs = routes if len(routes) == 1 else routes.take(np.array([row]))
            status = _status(legs, own_s[0, 0]) if self._holds_any(*places[2:4]) else OUT_OF_AREA
            found.append(
                self._journey(own_s[:, 0], leaves, places, legs, own_s)
                if status == OK
                else _no_journey(status, leaves, places)
            )
        return found

    def table(
        self,
        origins: ArrayLike,
        destinations: ArrayLike | None = None,
        departure: Departure = "now",
        *,
        snapped: tuple[SnappedPoints, SnappedPoints] | None = None,
    ) -> TravelTable:
        """The time and distance from each origin to each destination, or to each other origin."""
        first, second = snapped or (None, None)
        starts = ends = self._on_roads(origins, first)
        if destinations is not None or second is not None:
            ends = self._on_roads(origins if destinations is None else destinations, second)
        check_table_size(len(starts.lon), len(ends.lon))
        return self._pairs.table(self.city, starts, ends, departures_s(departure, *starts[:2]))

    def isochrones(
        self,
        point: ArrayLike,
        minutes: float | Sequence[float] = (5, 10, 15),
        departure: Departure = "now",
    ) -> tuple[str, list[Isochrone]]:
        """A status and, if that is "ok", the area within each of `minutes`, the smallest first."""
        start = RoadPoints.of(self.city, *_one_point(point))
        departure_s = departures_s(departure, *start[:2])
        return self._pairs.isochrones(self.city, start, departure_s, as_limits_s(minutes))

    def match(
        self,
        points: ArrayLike,
        time: ArrayLike | None = None,
        accuracy_m: ArrayLike | None = None,
        heading_deg: ArrayLike | None = None,
        speed_mps: ArrayLike | None = None,
    ) -> MatchedTrips:
        """Match one trip, whose `time` is in seconds since 1970. No fix is dropped or moved."""
        lon, lat = as_lon_lat(points)
        if time is None:
            seconds = np.full(len(lon), np.nan)
        else:
            seconds = _for_each_point("time", time, len(lon))
            in_order = np.count_nonzero(seconds[1:] >= seconds[:-1]) == len(lon) - 1
            if not (in_order and seconds[0] >= -FARTHEST_S and seconds[-1] <= FARTHEST_S):
                raise InputError("`time=` takes seconds since 1970, in order.")
        given = {"accuracy_m": accuracy_m, "heading_deg": heading_deg, "speed_mps": speed_mps}
        values = {
            n: _for_each_point(n, one, len(lon)) for n, one in given.items() if one is not None
        }
        offsets, zone = np.array([0, len(lon)]), zone_at(lon[0], lat[0])
        trips = Trips(_ONE_TRIP, offsets, lon, lat, seconds, seconds[:1], zone, fix_values=values)
        check_datum(trips, self.city)
        return match_trips(trips, self.city)

    def candidates(self, points: ArrayLike) -> SnappedPoints:
        """The places on the roads at which a route may begin or end, for each point."""
        return snap(self.city, as_lon_lat(points))

    def snap(self, points: ArrayLike) -> Places:
        """Each point's nearest place at which a route may begin or end."""
        return self.candidates(points).nearest(self.city)

    def nearest(self, point: ArrayLike, count: int = 1, radius_m: float = SNAP_M) -> Places:
        """The nearest place on each of up to `count` pieces of open road, within at most 300 m."""
        check_count("count", count, 1)
        return nearest_places(self.city, _one_point(point), count, radius_m)

    def predict(self, model: Model, trips: object, **options: Any) -> pl.DataFrame:
        """`model.predict` on this map, with the recent trips if its task takes them."""
        if options.get("recent") is None and "recent" in option_fields(model.task.options):
            options["recent"] = self._recent
        return model.predict(trips, self.city, **{"jobs": JOBS.get(), **options})

    def warm_up(self, *others: Model) -> Self:
        """Load now what a first query would wait for. `others` are models for `predict`."""
        points = self._sample_points()
        lon, lat = points[:1].T
        now_s = departures_s("now", lon, lat)
        wall_s = now_s + utc_offsets_s(lon, lat, now_s) + 3_600 * np.arange(_WEEK_H)
        for member in self.model.pipeline.members:
            leg_model(member.estimator).prepare(self.city, local_time(wall_s, "UTC"))
        self.city.derived(build_router)  # by which `predict` tells whether stops have a route
        self.nearest(points[0])
        seconds = self.table(points).seconds
        start, end = divmod(np.nan_to_num(seconds).argmax(), len(points))
        self.isochrones(points[start], 0.1)
        line, _ = route_points(self.city, self.route(points[[start, end]]).legs)
        if not len(line):
            return self
        line = line[np.linspace(0, len(line) - 1, _WARM_UP_POINTS, dtype=int)]
        step_s = max(seconds[start, end] / len(line), _WARM_UP_STEP_S)
        matched = self.match(line, now_s + step_s * np.arange(len(line)))
        if matched.whole[0]:
            self.time_routes(matched.routes)
        for model in (self.model, *others):
            if model.pipeline.chat is None:
                with suppress(WayloreError):  # it may need an option, or belong to another place
                    self.predict(model, matched.trips)
        return self

    def _sample_points(self) -> Floats:
        """The starts of some roads; of roads that the model knows, if it knows any."""
        segments, area = np.arange(2 * self.city.road_count), self.model.pipeline.coverage
        if area is not None and (known := area.known.rows(self.city) < len(area.known)).any():
            segments = np.flatnonzero(known)
        some = segments[np.linspace(0, len(segments) - 1, _WARM_UP_POINTS, dtype=int)]
        return np.column_stack(locate(self.city, some, np.zeros(len(some))))

    def _on_roads(self, points: ArrayLike, snapped: SnappedPoints | None) -> RoadPoints:
        lon, lat = as_lon_lat(points)
        if snapped is not None and len(snapped) != len(lon):
            raise InputError(f"`snapped=` has {len(snapped):,} points, not {len(lon):,}.")
        return RoadPoints(lon, lat, snap(self.city, (lon, lat)) if snapped is None else snapped)

    def _holds_any(self, lon: Floats, lat: Floats) -> bool:
        area = self.model.pipeline.coverage
        return area is None or any(map(area.holds, lon.tolist(), lat.tolist()))

    def _ask(
        self,
        form: Form,
        journeys: Stops | Routes,
        origins: tuple[Floats, Floats],
        departure: Departure,
        driver: object,
        snapped: SnappedPoints | None,
    ) -> TravelTimeQuestions:
        departure_s = departures_s(departure, *origins)
        clock = departure_s, utc_offsets_s(*origins, departure_s)
        name = None if driver is None else str(driver)
        return ask_about(
            self.city, form, journeys, *clock, name, recent=self._pairs.recent, places=snapped
        )

    def _journey(
        self, seconds: Floats, departure: float, places: Places, legs: Routes, leg_s: Floats
    ) -> Journey:
        model = leg_model(self.model.pipeline.members[0].estimator)
        shares = np.maximum(model.row_seconds(self.city, legs), 1e-6)
        row_s = shares * (leg_s[0] / ragged.sums(shares, legs.offsets)).repeat(legs.counts)
        median, low, high = seconds.tolist()
        distance_m = sum(legs.length_m.tolist())
        return Journey(
            OK, median, low, high, distance_m, float(departure), places, legs, row_s, *leg_s
        )


def _status(legs: Routes, seconds: float) -> str:
    return NO_ROUTE if 0 in legs.counts.tolist() else OK if seconds >= 0 else NO_ANSWER


def _no_journey(status: str, departure: float, places: Places) -> Journey:
    legs, nan = len(places.segment) - 1, np.nan
    times = np.empty(0), *np.full((3, legs), nan)
    return Journey(status, nan, nan, nan, nan, float(departure), places, Routes.empty(legs), *times)


def _one_point(point: ArrayLike) -> tuple[Floats, Floats]:
    lon, lat = as_lon_lat(point)
    if len(lon) > 1:
        raise InputError(f"This takes one point, not {len(lon):,}.")
    return lon, lat


def _for_each_point(name: str, values: ArrayLike, count: int) -> Floats:
    with suppress(TypeError, ValueError):
        if (found := np.array(values, float)).shape == (count,):
            return found
    raise InputError(f"`{name}=` takes a number for each of the {count:,} points.")
