"""The forms of a travel-time question, and how trips as a user gives them become questions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import Box, bearing_rad, distance_m
from waylore.city import City, covering
from waylore.city.routes import Routes
from waylore.matching import MatchedTrips
from waylore.routing.router import Router, build_router, fastest_routes
from waylore.routing.snapping import SnappedPoints, snap
from waylore.tasks.dataset import Dataset
from waylore.trips import Trips
from waylore.trips.clock import LocalTime, local_time, utc_offsets_s

OFF_MAP, NO_ROUTE = "a stop is off the map", "no route"
_DETOUR = 1.5
"""The most that a route by learnt times is taken to exceed the fastest at free flow, in time."""
_LEAST_MARGIN_M, _WIDEST_MARGIN_M = 4_000.0, 1e6
_FIRST_TWO = slice(0, 1), slice(1, 2)
_NO_DRIVER = pl.Series("driver", [None], pl.String)


class Form(IntEnum):
    """What a question gives."""

    DRIVEN = 0
    """The route of a recorded trip."""
    LINE = 1
    """A planned route, to be followed."""
    PAIR = 2
    """An origin and a destination."""
    ROUND = 3
    """Three or more stops, to be visited in order."""
    UNDER_WAY = 4
    """A trip so far, and its destination."""


FORM_NAMES = (
    "driven route",
    "planned line",
    "origin and destination",
    "round of stops",
    "time left",
)


class Stops(NamedTuple):
    """Question i has the stops `offsets[i]:offsets[i + 1]`; none if its route is given."""

    offsets: Ints
    lon: Floats
    lat: Floats
    wait_s: Floats
    """Before leaving each stop. It is zero at the first and the last."""

    @classmethod
    def none(cls, count: int) -> Self:
        return cls(np.zeros(count + 1, np.int64), np.empty(0), np.empty(0), np.empty(0))

    @classmethod
    def pairs(cls, origins: tuple[Floats, Floats], destinations: tuple[Floats, Floats]) -> Self:
        lon, lat = (
            np.column_stack(axis).ravel() for axis in zip(origins, destinations, strict=True)
        )
        return cls(np.arange(0, len(lon) + 1, 2), lon, lat, np.zeros(len(lon)))

    @property
    def leg_counts(self) -> Ints:
        return np.asarray(np.maximum(self.offsets[1:] - self.offsets[:-1] - 1, 0))

    @property
    def leg_starts(self) -> Ints:
        """The stop at which each leg begins."""
        return ragged.spans(self.offsets[:-1], self.leg_counts)[1]

    def take(self, rows: Ints) -> Self:
        offsets, stops = ragged.take(self.offsets, rows)
        return type(self)(offsets, *(column[stops] for column in self[1:]))


class RoadPoints(NamedTuple):
    """Points, and their places on the roads."""

    lon: Floats
    lat: Floats
    places: SnappedPoints

    @classmethod
    def of(cls, city: City, lon: Floats, lat: Floats) -> Self:
        return cls(lon, lat, snap(city, (lon, lat)))

    def take(self, rows: Ints) -> Self:
        return type(self)(self.lon[rows], self.lat[rows], self.places.take(rows))


class RecentTrips(NamedTuple):
    """Finished trips in order of arrival. A question may use only the first `count_before`."""

    trips: "TravelTimeQuestions"
    arrival: Floats
    row_s: Floats
    """The time taken on each row of `trips.routes`."""
    cache: dict[object, Any]
    """For what an engine computes from these trips."""

    @classmethod
    def of(cls, data: Dataset) -> "RecentTrips":
        timed = data.take(np.flatnonzero(data.trips.timed)).matched
        usable = np.flatnonzero(timed.whole & (timed.duration_s > 0))
        arrival = timed.trips.at_end(timed.trips.time)[usable]
        order = np.argsort(arrival, kind="stable")
        matched = timed.take(usable[order])
        return cls(driven_questions(matched), arrival[order], matched.exit - matched.enter, {})

    def count_before(self, instants: Floats) -> Ints:
        """Only whole trips count, since the match of a trip's start depends on its later fixes."""
        return np.searchsorted(self.arrival, instants)


@dataclass(frozen=True, eq=False)
class TravelTimeQuestions:
    """Where to go and when. Nothing in it depends on when or how often later fixes were taken."""

    city: City
    form: Ints
    departure: Floats
    """For a trip under way, the time of its last fix."""
    utc_offset_s: Floats
    """Of the local time at each origin."""
    driver: pl.Series
    """As text; null if unknown."""
    known: Routes
    """The given route; for a trip under way, its route so far; otherwise empty."""
    stops: Stops
    progress: Floats
    """[questions, 3], NaN unless under way: the seconds so far, and the speed and bearing of the
    last step."""
    asked_at: Floats
    """The departure of the whole round that a leg belongs to: nothing later may be known."""
    recent: RecentTrips | None = None
    wants_geometry: bool = False
    places: SnappedPoints | None = field(default=None, repr=False)
    """The stops on the roads, if that is known already."""

    def __len__(self) -> int:
        return len(self.form)

    @cached_property
    def wall_clock_s(self) -> Floats:
        """Each departure by the local clock, as if that showed UTC."""
        return self.departure + self.utc_offset_s

    @cached_property
    def clock(self) -> LocalTime:
        """The local hour and weekday of each departure."""
        return local_time(self.wall_clock_s, "UTC")

    @cached_property
    def has_route(self) -> Bools:
        return np.asarray(self.form <= Form.LINE.value)  # NumPy is slow to take an enum

    @cached_property
    def has_all_routes(self) -> bool:
        return int(np.count_nonzero(self.has_route)) == len(self.form)

    @cached_property
    def snapped(self) -> SnappedPoints:
        return (
            snap(self.city, (self.stops.lon, self.stops.lat))
            if self.places is None
            else self.places
        )

    @cached_property
    def routes(self) -> Routes:
        """The route to time: as given, or the fastest at free flow with a part for each leg.

        It is empty if any leg has no route.
        """
        if self.has_all_routes:
            return self.known
        legs, counts = self.free_flow_legs, self.stops.leg_counts
        return self._or_known(join_legs(legs, ragged.offsets_from(counts)))

    @cached_property
    def free_flow_legs(self) -> Routes:
        """The fastest route at free flow for each leg of all the stops."""
        starts, router = self.stops.leg_starts, self.city.derived(build_router)
        return fastest_routes(router, self.snapped.take(starts), self.snapped.take(starts + 1))

    def routed(self, router: Callable[[int], Router], keys: Ints) -> Routes:
        """For questions of one leg: the given route, or the fastest by the router for its key."""
        if self.has_all_routes:
            return self.known
        if len(keys) == 1:
            return fastest_routes(router(keys.item()), *map(self.snapped.take, _FIRST_TWO))
        (rows,) = (~self.has_route).nonzero()
        parts, groups = [], group_rows(keys[rows])
        for key, some in groups:
            origins = self.stops.offsets[rows[some]]
            ends = self.snapped.take(origins), self.snapped.take(origins + 1)
            parts.append(fastest_routes(router(key), *ends))
        if len(groups[0][1]) == len(self):
            return parts[0]
        order = np.arange(len(self))
        order[rows[np.concatenate([some for _, some in groups])]] = len(self) + np.arange(len(rows))
        return Routes.join([self.known, *parts]).take(order)

    def _or_known(self, found: Routes) -> Routes:
        if not self.has_route.any():
            return found
        return Routes.join([found, self.known]).take(
            np.arange(len(self)) + len(self) * self.has_route
        )

    def with_routes(self, routes: Routes) -> Self:
        """The same departures, as questions about these routes."""
        form, stops = np.full(len(self), Form.DRIVEN), Stops.none(len(self))
        return replace(self, form=form, known=routes, stops=stops, places=None)

    def take(self, rows: Ints) -> Self:
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(self))):
            return self
        stops, places = self.stops.take(rows), None
        if len(stops.lon):
            places = self.snapped.take(ragged.take(self.stops.offsets, rows)[1])
        return self._rows(rows, stops, places)

    def leg(self, rows: Ints, number: int, after_s: Floats) -> Self:
        """One leg of these questions, begun so long after their departure."""
        offsets, two = ragged.spans(self.stops.offsets[rows] + number, 2 * ~self.has_route[rows])
        stops = Stops(offsets, self.stops.lon[two], self.stops.lat[two], np.zeros(len(two)))
        part = self._rows(rows, stops, self.snapped.take(two) if len(two) else None)
        form = np.where(part.form == Form.ROUND, Form.PAIR, part.form)
        return replace(part, form=form, departure=part.departure + after_s)

    def _rows(self, rows: Ints, stops: Stops, places: SnappedPoints | None) -> Self:
        columns = ("form", "departure", "utc_offset_s", "driver", "progress", "asked_at")
        taken = {name: getattr(self, name)[rows] for name in columns}
        return replace(self, **taken, known=self.known.take(rows), stops=stops, places=places)


def group_rows(keys: Ints) -> list[tuple[int, Ints]]:
    """Each of some small numbers that occurs, with its rows."""
    if len(keys) == 1:
        return [(keys.item(), np.zeros(1, int))]
    return [(key, (keys == key).nonzero()[0]) for key in np.bincount(keys).nonzero()[0].tolist()]


def join_legs(legs: Routes, offsets: Ints) -> Routes:
    """A route for each run of legs, with a part for each; empty if any of them is."""
    if len(offsets) == len(legs) + 1 and (offsets[1:] > offsets[:-1]).all():
        return Routes(legs.offsets, legs.segment, legs.from_m, legs.to_m, np.zeros_like(legs.part))
    complete = ragged.sums(legs.counts == 0, offsets) == 0
    kept_offsets, kept = ragged.spans(offsets[:-1], np.diff(offsets) * complete)
    legs = legs.take(kept)
    number = np.arange(len(kept)) - kept_offsets[ragged.owners(kept_offsets)]
    part = np.repeat(number, legs.counts).astype(legs.part.dtype)
    return Routes(legs.offsets[kept_offsets], legs.segment, legs.from_m, legs.to_m, part)


def make_questions(
    city: City, trips: Trips, form: Form | Ints, known: Routes | None, stops: Stops | None
) -> TravelTimeQuestions:
    """Questions with these trips' departures and drivers. One under way leaves at its last fix."""
    forms = np.broadcast_to(form, len(trips)).astype(np.int8)
    under_way, progress = forms == Form.UNDER_WAY, np.full((len(trips), 3), np.nan)
    if under_way.any():
        progress[under_way] = _progress(trips.take(np.flatnonzero(under_way)))
    departure = np.where(under_way, trips.at_end(trips.time), trips.departure)
    origins = trips.at_start(trips.lon), trips.at_start(trips.lat)
    driver = trips.table["driver"] if "driver" in trips.table else _no_drivers(len(trips))
    return TravelTimeQuestions(
        city,
        forms,
        departure,
        utc_offsets_s(*origins, departure),
        driver.cast(pl.String),
        Routes.empty(len(trips)) if known is None else known,
        Stops.none(len(trips)) if stops is None else stops,
        progress,
        departure,
    )


def ask_about(
    city: City,
    form: Form,
    journeys: Stops | Routes,
    departure: Floats,
    utc_offset_s: Floats,
    driver: str | None = None,
    **more: Any,
) -> TravelTimeQuestions:
    """Questions about journeys that have not begun. `more` are further fields of them."""
    count, is_routed = len(departure), isinstance(journeys, Routes)
    return TravelTimeQuestions(
        city,
        np.full(count, form.value, np.int8),
        departure,
        utc_offset_s,
        _no_drivers(count) if driver is None else pl.Series("driver", [driver] * count, pl.String),
        cast(Routes, journeys) if is_routed else Routes.empty(count),
        Stops.none(count) if is_routed else cast(Stops, journeys),
        np.full((count, 3), np.nan),
        departure,
        **more,
    )


def _no_drivers(count: int) -> pl.Series:
    return _NO_DRIVER if count == 1 else _NO_DRIVER.new_from_index(0, count)


def driven_questions(matched: MatchedTrips) -> TravelTimeQuestions:
    """The routes of matched trips, with nothing of their fixes."""
    return make_questions(matched.city, matched.trips, Form.DRIVEN, matched.routes, None)


def _progress(trips: Trips) -> Floats:
    last = trips.offsets[1:] - 1
    before = np.maximum(last - 1, trips.offsets[:-1])
    step = trips.lon[before], trips.lat[before], trips.lon[last], trips.lat[last]
    step_s = np.where(last > before, trips.time[last] - trips.time[before], np.nan)
    step_m = distance_m(*step)
    bearing = np.where(step_m > 0, bearing_rad(*step), np.nan)
    return np.column_stack([trips.duration_s, step_m / np.maximum(step_s, 1), bearing])


def routing_map(city: City, stops: Stops) -> City:
    """Enough of the map file that no fastest route between these stops could leave it."""

    def longest_s(city: City) -> float:
        points, starts = snap(city, (stops.lon, stops.lat)), stops.leg_starts
        starts = starts[points.on_map[starts] & points.on_map[starts + 1]]
        ends = points.take(starts), points.take(starts + 1)
        return _DETOUR * float(
            fastest_routes(city.derived(build_router), *ends).seconds.max(initial=0)
        )

    known = np.isfinite(stops.lon + stops.lat)
    if not known.any():
        return city
    return map_within(city, Box.of(stops.lon[known], stops.lat[known]), longest_s)


def map_within(
    city: City, box: Box, longest_s: Callable[[City], float], always: bool = False
) -> City:
    """Widen a crop until it holds every route between points of a box that is quick enough.

    A route of a given time lies within half of that time, at top speed, of one of its ends.
    `longest_s` gives that time on a crop. It is asked of the whole map too if `always`.
    """
    margin_m = _LEAST_MARGIN_M
    while True:
        city = covering(city, box.grown(margin_m) if margin_m < _WIDEST_MARGIN_M else None)
        is_whole = city.source is None or city.source.covers(None)
        if is_whole and not always:
            return city
        needed_m = longest_s(city) * float(city.network.speed_mps.max(initial=0)) / 2
        if is_whole or needed_m <= margin_m:
            return city
        margin_m = needed_m if math.isfinite(needed_m) else 8 * margin_m
