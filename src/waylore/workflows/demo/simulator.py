"""Simulated trips on a real map, with their true routes."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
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
from waylore.tasks import Dataset
from waylore.tasks.anomaly import inject_detour, inject_shift
from waylore.trips import Trips
from waylore.trips.clock import local_zone
from waylore.workflows.demo.demand import (
    DAYS,
    Demand,
    Endpoints,
    Fleet,
    congestion,
    sample_demand,
    sample_endpoints,
    sample_fleet,
)

HELSINKI = Path(__file__).parent / "data" / "helsinki.osm.pbf"
"""Central Helsinki, © OpenStreetMap contributors; see the NOTICE beside it."""

_TRIPS_PER_DRIVER = 150
_FREE_FLOW_SHARE = 0.85
"""The speed on an empty road, as a share of the speed limit."""
_RUSH_DELAY = {"motorway": 1.0, "primary": 0.9, "secondary": 0.7, "tertiary": 0.5}
"""The time that the rush hour adds, as a share; other classes get `_SIDE_STREET_DELAY`."""
_SIDE_STREET_DELAY = 0.25
_RIGHT_ANGLE_S = 3.0
_RED_SHARE = 0.3
_RED_S = 35.0
_REST_S = 120
"""The least time between two trips of one driver."""
_NOISE_CORRELATION_S = 30.0
"""The correlation time of the GPS error."""
_ANOMALY_CANDIDATES = 15
_ANOMALY_MIN_FIXES = 15


@dataclass(frozen=True, eq=False)
class Simulation:
    """Trips in order of departure, and the true route of each."""

    trips: Trips
    routes: Routes


def simulate(
    city: City, trips: int = 3_000, *, seed: int = 0, interval_s: float = 15, noise_m: float = 6
) -> Simulation:
    """Four weeks of trips by a small fleet.

    There is a fix at departure, one every `interval_s`, and one on arrival. `noise_m` is the
    standard deviation of their error along each axis. Neither changes the routes or their timing.
    """
    if trips < 1 or not interval_s > 0 or not noise_m >= 0:
        raise InputError("`trips=` and `interval_s=` must be positive, and `noise_m=` at least 0.")
    random = np.random.default_rng(seed)
    places = sample_endpoints(city, random)
    drivers = sample_fleet(max(trips // _TRIPS_PER_DRIVER, 4), places, random)
    demand = sample_demand(trips, drivers, places, random)
    # Seconds per metre. Some streets are slower than their limit says, and only trips show which.
    pace = np.exp(random.normal(0, 0.2, len(city))) / _FREE_FLOW_SHARE / city.network.speed_mps
    routes = _choose_routes(city, pace, demand, drivers, places)
    driving_s, waiting_s = _time_routes(city, pace, routes, demand, drivers, random)
    duration_s = np.ceil(ragged.sums(driving_s + waiting_s, routes.offsets))

    fix_counts = np.ceil(duration_s / interval_s).astype(int) + 1
    offsets, step = ragged.spans(np.zeros(trips, int), fix_counts)
    trip = ragged.owners(offsets)
    elapsed_s = np.minimum(step * interval_s, duration_s[trip])
    lon, lat = _positions(city, routes, driving_s, waiting_s, trip, elapsed_s)
    frame = LocalProjection.around(lon, lat)
    east_m, north_m = frame.to_metres(lon, lat)
    east_m = east_m + noise_m * _correlated_noise(len(lon), interval_s, random)
    north_m = north_m + noise_m * _correlated_noise(len(lon), interval_s, random)

    timezone = local_zone(places.lon, places.lat)
    departure = _departures(demand, duration_s, timezone)
    order = np.argsort(departure, kind="stable")
    table = pl.DataFrame(
        {
            "trip_id": [f"sim-trip-{number + 1:05}" for number in np.argsort(order)],
            "driver": [f"sim-{number + 1:02}" for number in demand.driver],
        }
    )
    fixes = (*frame.to_degrees(east_m, north_m), departure[trip] + elapsed_s)
    by_driver = Trips(table, offsets, *fixes, departure, timezone, simulated=True)
    return Simulation(by_driver.take(order), routes.take(order))


def inject_anomalies(trips: Trips, city: City, seed: int) -> Trips:
    """The same trips, with a detour injected into about a dozen and a GPS fault into as many."""
    random = np.random.default_rng(seed)
    chosen = random.permutation(np.flatnonzero(trips.fix_counts >= _ANOMALY_MIN_FIXES))
    detoured, faulty = np.split(chosen[: 2 * _ANOMALY_CANDIDATES], [_ANOMALY_CANDIDATES])
    detours = inject_detour(Dataset(trips.take(detoured), city), random)
    faults = inject_shift(Dataset(trips.take(faulty), city), random, share=0.15, sideways_m=250)
    order, altered = np.arange(len(trips)), np.append(detoured[detours.rows], faulty[faults.rows])
    order[altered] = len(trips) + np.arange(len(altered))
    return Trips.join([trips, detours.trips, faults.trips]).take(order)


def _choose_routes(
    city: City, pace: Floats, demand: Demand, drivers: Fleet, places: Endpoints
) -> Routes:
    network, parts = city.network, []
    seconds = network.length_m * pace + network.signals * (_RED_SHARE * _RED_S / 2)
    for driver in np.unique(demand.driver):
        router = build_router(city, seconds * drivers.class_penalty[driver, network.road_class])
        ends = (place[demand.driver == driver] for place in (demand.origin, demand.destination))
        parts.append(fastest_routes(router, *((places.lon[end], places.lat[end]) for end in ends)))
    return Routes.join(parts)


def _time_routes(
    city: City,
    pace: Floats,
    routes: Routes,
    demand: Demand,
    drivers: Fleet,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """For each row of the routes, the seconds of driving and of waiting at a signal at its end."""
    trip, segment = ragged.owners(routes.offsets), routes.segment
    busy = congestion(demand.day, demand.hour)[trip]
    delay = np.array([_RUSH_DELAY.get(name, _SIDE_STREET_DELAY) for name in ROAD_CLASSES])
    jitter = np.exp(random.normal(0, 0.06, len(routes))[trip] + random.normal(0, 0.15, len(trip)))
    driving_s = routes.metres * pace[segment] * jitter / drivers.speed_factor[demand.driver[trip]]
    driving_s *= 1 + busy * delay[city.network.road_class[segment]]

    continues = np.append(trip[1:] == trip[:-1], False)
    start, end = city.bearings_rad
    right_angles = np.abs(turn_rad(end[segment], start[np.roll(segment, -1)])) / (np.pi / 2)
    red = (city.network.signals[segment] > 0) & (random.random(len(trip)) < _RED_SHARE)
    waiting_s = red * random.uniform(0, _RED_S, len(trip)) * (1 + 0.5 * busy)
    return driving_s + continues * right_angles * _RIGHT_ANGLE_S, continues * waiting_s


def _positions(
    city: City, routes: Routes, driving_s: Floats, waiting_s: Floats, trip: Ints, elapsed_s: Floats
) -> tuple[Floats, Floats]:
    """The true positions of trips at given times after their departure."""
    enter_s = np.append(0, np.cumsum(driving_s + waiting_s))
    first_row, end_row = routes.offsets[trip], routes.offsets[trip + 1]
    clock_s = enter_s[first_row] + elapsed_s
    row = np.clip(np.searchsorted(enter_s, clock_s, side="right") - 1, first_row, end_row - 1)
    done = np.minimum((clock_s - enter_s[row]) / np.maximum(driving_s[row], 1e-9), 1)
    return locate(city, routes.segment[row], routes.from_m[row] + done * routes.metres[row])


def _correlated_noise(count: int, interval_s: float, random: np.random.Generator) -> Floats:
    """Autocorrelated errors of unit variance, with a little white noise."""
    decay = np.exp(-np.arange(0, 5 * _NOISE_CORRELATION_S, interval_s) / _NOISE_CORRELATION_S)
    drift = np.convolve(random.normal(size=count + len(decay) - 1), decay, "valid")
    return np.asarray(0.96 * drift / np.linalg.norm(decay) + 0.28 * random.normal(size=count))


def _departures(demand: Demand, duration_s: Floats, timezone: str) -> Floats:
    """Departures in Unix seconds: as planned, or delayed until the driver's last trip is over."""
    monday = datetime(2025, 5, 5, tzinfo=ZoneInfo(timezone))
    midnight = np.array([(monday + timedelta(days=day)).timestamp() for day in range(DAYS)])
    departure = np.round(midnight[demand.day] + demand.hour * 3600)
    for driver in np.unique(demand.driver):
        own = demand.driver == driver
        busy_before_s = np.append(0, np.cumsum(duration_s[own] + _REST_S)[:-1])
        departure[own] = np.maximum.accumulate(departure[own] - busy_before_s) + busy_before_s
    return np.asarray(departure)
