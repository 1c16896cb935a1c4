"""Simulated trips on a real map, with the routes that they really took."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection, turn_rad
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, locate
from waylore.errors import InputError
from waylore.routing.router import build_router, fastest_routes
from waylore.trips import Reading, Trips
from waylore.trips.zones import place_zone
from waylore.workflows.demo.habits import DAYS, Drivers, Plans, invent_drivers, plan_trips, rush
from waylore.workflows.demo.places import Places, scatter_places

HELSINKI = Path(__file__).parent / "data" / "helsinki.osm.pbf"
"""Central Helsinki, © OpenStreetMap contributors; see the NOTICE beside it."""

_FIRST_MONDAY = (2025, 5, 5)
_TRIPS_PER_DRIVER = 150
_CRUISING_SHARE = 0.85
"""Of the speed limit, on an empty road."""
_RUSH_DELAY = {"motorway": 1.0, "primary": 0.9, "secondary": 0.7, "tertiary": 0.5}
"""The time that the rush hour adds, as a share; other classes get `_SIDE_STREET_DELAY`."""
_SIDE_STREET_DELAY = 0.25
_RIGHT_ANGLE_S = 3.0
_RED_SHARE = 0.3
_RED_S = 35.0
_REST_S = 120
"""The least time between two trips of one driver."""
_DRIFT_S = 30.0
"""How long a receiver's error takes to change."""


@dataclass(frozen=True, eq=False)
class Simulation:
    """Trips in order of departure, and the truth about each."""

    trips: Trips
    routes: Routes


class _Timing(NamedTuple):
    """Seconds for each row of the routes."""

    driving_s: Floats
    waiting_s: Floats
    """At its end."""


def simulate(
    city: City, trips: int = 3_000, *, seed: int = 0, interval_s: float = 15, noise_m: float = 6
) -> Simulation:
    """Four weeks of trips by a small fleet.

    There is a fix at departure, one every `interval_s`, and one on arrival. `noise_m` is the
    standard deviation of their error along each axis. Neither changes the routes or their timing.
    """
    if trips < 1 or not interval_s > 0 or not noise_m >= 0:
        raise InputError("Simulating needs a trip or more, a positive interval and noise from 0 m.")
    random = np.random.default_rng(seed)
    places = scatter_places(city, random)
    drivers = invent_drivers(max(trips // _TRIPS_PER_DRIVER, 4), places, random)
    plans = plan_trips(trips, drivers, places, random)
    # Some streets are always slower than their limit says, and only trips can show which.
    slowness = np.exp(random.normal(0, 0.2, len(city))) / _CRUISING_SHARE / city.network.speed_mps
    routes = _choose_routes(city, slowness, plans, drivers, places)
    timing = _time_routes(city, slowness, routes, plans, drivers, random)
    duration_s = np.ceil(ragged.sums(timing.driving_s + timing.waiting_s, routes.offsets))

    offsets, step = ragged.spans(
        np.zeros(trips, int), np.ceil(duration_s / interval_s).astype(int) + 1
    )
    trip = ragged.owners(offsets)
    elapsed_s = np.minimum(step * interval_s, duration_s[trip])
    lon, lat = _positions(city, routes, timing, trip, elapsed_s)
    frame = LocalProjection.around(lon, lat)
    east_m, north_m = frame.to_metres(lon, lat)
    east_m = east_m + noise_m * _drifting_noise(len(lon), interval_s, random)
    north_m = north_m + noise_m * _drifting_noise(len(lon), interval_s, random)

    timezone = place_zone(places.lon, places.lat)
    departure = _departures(plans, duration_s, timezone)
    order = np.argsort(departure, kind="stable")
    table = pl.DataFrame(
        {
            "trip_id": [f"sim-trip-{number + 1:05}" for number in np.argsort(order)],
            "driver": [f"sim-{number + 1:02}" for number in plans.driver],
        }
    )
    fixes = (*frame.to_degrees(east_m, north_m), departure[trip] + elapsed_s)
    by_driver = Trips(table, offsets, *fixes, departure, timezone, Reading(), simulated=True)
    return Simulation(by_driver.take(order), routes.take(order))


def _choose_routes(
    city: City, slowness: Floats, plans: Plans, drivers: Drivers, places: Places
) -> Routes:
    network, parts = city.network, []
    seconds = network.length_m * slowness + network.signals * (_RED_SHARE * _RED_S / 2)
    for driver in np.unique(plans.driver):
        router = build_router(city, seconds * drivers.dislike[driver, network.road_class])
        ends = (place[plans.driver == driver] for place in (plans.origin, plans.destination))
        parts.append(fastest_routes(router, *((places.lon[end], places.lat[end]) for end in ends)))
    return Routes.join(parts)


def _time_routes(
    city: City,
    slowness: Floats,
    routes: Routes,
    plans: Plans,
    drivers: Drivers,
    random: np.random.Generator,
) -> _Timing:
    trip, segment = ragged.owners(routes.offsets), routes.segment
    busy = rush(plans.day, plans.hour)[trip]
    delay = np.array([_RUSH_DELAY.get(name, _SIDE_STREET_DELAY) for name in ROAD_CLASSES])
    luck = np.exp(random.normal(0, 0.06, len(routes))[trip] + random.normal(0, 0.15, len(trip)))
    driving_s = routes.metres * slowness[segment] * luck / drivers.pace[plans.driver[trip]]
    driving_s *= 1 + busy * delay[city.network.road_class[segment]]

    goes_on = np.append(trip[1:] == trip[:-1], False)
    start, end = city.bearings_rad
    right_angles = np.abs(turn_rad(end[segment], start[np.roll(segment, -1)])) / (np.pi / 2)
    red = (city.network.signals[segment] > 0) & (random.random(len(trip)) < _RED_SHARE)
    waiting_s = red * random.uniform(0, _RED_S, len(trip)) * (1 + 0.5 * busy)
    return _Timing(driving_s + goes_on * right_angles * _RIGHT_ANGLE_S, goes_on * waiting_s)


def _positions(
    city: City, routes: Routes, timing: _Timing, trip: Ints, elapsed_s: Floats
) -> tuple[Floats, Floats]:
    """Where trips really were, so long after their departure."""
    enter_s = np.append(0, np.cumsum(timing.driving_s + timing.waiting_s))
    first_row, end_row = routes.offsets[trip], routes.offsets[trip + 1]
    clock_s = enter_s[first_row] + elapsed_s
    row = np.clip(np.searchsorted(enter_s, clock_s, side="right") - 1, first_row, end_row - 1)
    done = np.minimum((clock_s - enter_s[row]) / np.maximum(timing.driving_s[row], 1e-9), 1)
    return locate(city, routes.segment[row], routes.from_m[row] + done * routes.metres[row])


def _drifting_noise(count: int, interval_s: float, random: np.random.Generator) -> Floats:
    """Errors of unit variance, mostly shared with the fixes just before."""
    memory = np.exp(-np.arange(0, 5 * _DRIFT_S, interval_s) / _DRIFT_S)
    drift = np.convolve(random.normal(size=count + len(memory) - 1), memory, "valid")
    return np.asarray(0.96 * drift / np.linalg.norm(memory) + 0.28 * random.normal(size=count))


def _departures(plans: Plans, duration_s: Floats, timezone: str) -> Floats:
    """Seconds since 1970: as planned, or else once the driver's trip before is over."""
    monday = datetime(*_FIRST_MONDAY, tzinfo=ZoneInfo(timezone))
    midnight = np.array([(monday + timedelta(days=day)).timestamp() for day in range(DAYS)])
    departure = np.round(midnight[plans.day] + plans.hour * 3600)
    for driver in np.unique(plans.driver):
        own = plans.driver == driver
        busy_before_s = np.append(0, np.cumsum(duration_s[own] + _REST_S)[:-1])
        departure[own] = np.maximum.accumulate(departure[own] - busy_before_s) + busy_before_s
    return np.asarray(departure)
