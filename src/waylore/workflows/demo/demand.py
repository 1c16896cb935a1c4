"""Simulated travel demand: the drivers, and the times, origins and destinations of their trips."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import locate
from waylore.errors import InputError
from waylore.routing.legal import build_legal_graph

_PLACES = 2_000
_WALK_M = 80
"""The distance from the road within which a POI attracts trips."""
_CLASS_WEIGHTS = {"motorway": 0.01, "service": 0.1, "path": 0.1}

DAYS = 28
_POPULAR_PLACES = 24
_FAVOURITES = 4
_SHIFT_MIDDLES_H = (8.0, 13.0, 17.5, 21.5)
_MAIN_ROADS = np.isin(ROAD_CLASSES, ["motorway", "primary", "secondary"])


class Endpoints(NamedTuple):
    """Places on the roads where a trip can start or end. Each can be reached from every other."""

    lon: Floats
    lat: Floats
    xy_m: Floats
    """[places, 2]"""
    popularity: Floats
    """The probability of choosing each place, which grows with the POIs near it."""


def sample_endpoints(city: City, random: np.random.Generator) -> Endpoints:
    """Sample places along the roads where a vehicle could stop."""
    network = city.network
    share = np.array([_CLASS_WEIGHTS.get(name, 1) for name in ROAD_CLASSES])[network.road_class]
    share[np.repeat(city.pieces["tunnel"].to_numpy(), 2)] = 0
    weight = network.length_m * share * _largest_strong_component(city)
    if np.count_nonzero(weight) < 2:
        raise InputError("Trips cannot be simulated on this map: no road leads out and back.")
    segment = random.choice(len(city), _PLACES, p=weight / weight.sum())
    lon, lat = locate(city, segment, network.length_m[segment] * random.uniform(0.1, 0.9, _PLACES))
    frame = LocalProjection.around(lon, lat)
    xy_m = np.column_stack(frame.to_metres(lon, lat))
    pois = frame.to_metres(city.pois["lon"].to_numpy(), city.pois["lat"].to_numpy())
    counts = 1 + KDTree(np.column_stack(pois)).query_ball_point(xy_m, _WALK_M, return_length=True)
    return Endpoints(lon, lat, xy_m, counts / counts.sum())


def _largest_strong_component(city: City) -> Bools:
    """The largest strongly connected set of segments. The map's edge cuts the others off."""
    graph = city.derived(build_legal_graph)
    turns = graph.segment[graph.source], graph.segment[graph.target]
    links = csr_array((np.ones(len(graph.source)), turns), (len(city),) * 2)
    component = connected_components(links, connection="strong")[1]
    return np.asarray(component == np.bincount(component).argmax())


class Fleet(NamedTuple):
    """A row for each driver."""

    home: Ints
    """The place around which most of their trips start."""
    favourites: Ints
    """[drivers, places]"""
    speed_factor: Floats
    """Their speed, as a multiple of the traffic's."""
    class_penalty: Floats
    """[drivers, road classes]: the factor on travel time when choosing a route."""
    shift_middle_h: Floats


class Demand(NamedTuple):
    """A row for each trip, in order of driver."""

    driver: Ints
    day: Ints
    """Day 0 is a Monday."""
    hour: Floats
    origin: Ints
    destination: Ints


def congestion(day: Ints, hour: Floats) -> Floats:
    """How busy the roads are: 0 at night, about 1 at the peak of a weekday's rush hour."""
    peaks = _peak(hour, 8, 1.0) + _peak(hour, 16.75, 1.3)
    return np.asarray(0.25 * _peak(hour, 13.5, 4) + np.where(day % 7 < 5, 0.85 * peaks, 0))


def sample_fleet(count: int, places: Endpoints, random: np.random.Generator) -> Fleet:
    """Drivers who each differ in where, when and how they drive."""
    main_road_penalty = random.normal(0, 0.3, (count, 1)) * _MAIN_ROADS
    class_penalty = np.exp(main_road_penalty + random.normal(0, 0.1, (count, len(ROAD_CLASSES))))
    class_penalty[:, ROAD_CLASSES.index("service")] *= 2
    return Fleet(
        home=random.choice(len(places.lon), count),
        favourites=random.choice(len(places.lon), (count, _FAVOURITES), p=places.popularity),
        speed_factor=np.exp(random.normal(0, 0.1, count)),
        class_penalty=class_penalty,
        shift_middle_h=np.resize(_SHIFT_MIDDLES_H, count) + random.normal(0, 0.7, count),
    )


def sample_demand(
    count: int, drivers: Fleet, places: Endpoints, random: np.random.Generator
) -> Demand:
    """Trips shared evenly among the drivers."""
    popular = random.choice(len(places.lon), _POPULAR_PLACES, p=places.popularity)
    driver = np.sort(np.arange(count) % len(drivers.home))
    parts = []
    for number, trips in enumerate(np.bincount(driver)):
        day, hour = _sample_times(trips, drivers.shift_middle_h[number], random)
        ends = _sample_ends(
            trips, drivers.home[number], drivers.favourites[number], popular, places, random
        )
        parts.append((day, hour, *ends))
    return Demand(driver, *(np.concatenate(column) for column in zip(*parts, strict=True)))


def _peak(hour: Floats, middle_h: float, width_h: float) -> Floats:
    """A Gaussian over the 24-hour clock, with a height of 1."""
    apart_h = (hour - middle_h + 12) % 24 - 12
    return np.asarray(np.exp(-0.5 * (apart_h / width_h) ** 2))


def _sample_times(count: int, middle_h: float, random: np.random.Generator) -> tuple[Ints, Floats]:
    """Days and hours in order: within the shift, and more of them when the roads are busy."""
    day, minute = np.divmod(np.arange(DAYS * 24 * 60), 24 * 60)
    weight = _peak(minute / 60, middle_h, 3) * (0.4 + congestion(day, minute / 60))
    chosen = np.sort(random.choice(len(weight), count, p=weight / weight.sum()))
    return day[chosen], (minute[chosen] + random.random(count)) / 60


def _sample_ends(
    count: int,
    home: int,
    favourites: Ints,
    popular: Ints,
    places: Endpoints,
    random: np.random.Generator,
) -> tuple[Ints, Ints]:
    xy_m = places.xy_m
    radius_m = min(np.sqrt(xy_m.var(axis=0).sum()), 1_500)
    near_home = np.exp(-np.hypot(*(xy_m - xy_m[home]).T) / (0.3 * radius_m))
    favourite, common = (_zipf_weights(favourites, len(xy_m)), _zipf_weights(popular, len(xy_m)))
    from_weight = 0.6 * near_home / near_home.sum() + 0.2 * common + 0.2 * places.popularity
    origin = random.choice(len(xy_m), count, p=from_weight)
    to_weight = 0.45 * favourite + 0.35 * common + 0.2 * places.popularity
    # Very short trips are unrealistic, so take the first candidate that is far enough away.
    candidates = random.choice(len(xy_m), (count, 24), p=to_weight)
    apart_m = np.linalg.norm(xy_m[candidates] - xy_m[origin, None], axis=2)
    return origin, candidates[np.arange(count), np.minimum(apart_m, radius_m).argmax(axis=1)]


def _zipf_weights(ranked: Ints, places: int) -> Floats:
    """A probability for each place, inversely proportional to its rank."""
    weight = np.bincount(ranked, 1 / np.arange(1, len(ranked) + 1), minlength=places)
    return np.asarray(weight / weight.sum())
