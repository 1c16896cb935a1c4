"""Who makes the simulated trips, when, and between which places."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore.city import ROAD_CLASSES
from waylore.workflows.demo.places import Places

DAYS = 28
_POPULAR_PLACES = 24
_FAVOURITES = 4
_SHIFT_MIDDLES_H = (8.0, 13.0, 17.5, 21.5)
_MAIN_ROADS = np.isin(ROAD_CLASSES, ["motorway", "primary", "secondary"])


class Drivers(NamedTuple):
    """A row for each driver."""

    home: Ints
    """The place around which most of their trips start."""
    favourites: Ints
    """[drivers, places]"""
    pace: Floats
    """Their speed, as a multiple of the traffic's."""
    dislike: Floats
    """[drivers, road classes]: how long a second on a class of road feels when choosing a route."""
    shift_middle_h: Floats


class Plans(NamedTuple):
    """A row for each trip, in order of driver."""

    driver: Ints
    day: Ints
    """Day 0 is a Monday."""
    hour: Floats
    origin: Ints
    destination: Ints


def rush(day: Ints, hour: Floats) -> Floats:
    """How busy the roads are: 0 at night, about 1 at the peak of a weekday's rush hour."""
    peaks = _bump(hour, 8, 1.0) + _bump(hour, 16.75, 1.3)
    return np.asarray(0.25 * _bump(hour, 13.5, 4) + np.where(day % 7 < 5, 0.85 * peaks, 0))


def invent_drivers(count: int, places: Places, random: np.random.Generator) -> Drivers:
    """Drivers who each differ in where, when and how they drive."""
    shuns_main_roads = random.normal(0, 0.3, (count, 1)) * _MAIN_ROADS
    dislike = np.exp(shuns_main_roads + random.normal(0, 0.1, (count, len(ROAD_CLASSES))))
    dislike[:, ROAD_CLASSES.index("service")] *= 2
    return Drivers(
        home=random.choice(len(places.lon), count),
        favourites=random.choice(len(places.lon), (count, _FAVOURITES), p=places.appeal),
        pace=np.exp(random.normal(0, 0.1, count)),
        dislike=dislike,
        shift_middle_h=np.resize(_SHIFT_MIDDLES_H, count) + random.normal(0, 0.7, count),
    )


def plan_trips(count: int, drivers: Drivers, places: Places, random: np.random.Generator) -> Plans:
    """Trips shared evenly among the drivers."""
    popular = random.choice(len(places.lon), _POPULAR_PLACES, p=places.appeal)
    driver = np.sort(np.arange(count) % len(drivers.home))
    parts = []
    for number, trips in enumerate(np.bincount(driver)):
        day, hour = _departures(trips, drivers.shift_middle_h[number], random)
        ends = _ends(
            trips, drivers.home[number], drivers.favourites[number], popular, places, random
        )
        parts.append((day, hour, *ends))
    return Plans(driver, *(np.concatenate(column) for column in zip(*parts, strict=True)))


def _bump(hour: Floats, middle_h: float, width_h: float) -> Floats:
    apart_h = (hour - middle_h + 12) % 24 - 12
    return np.asarray(np.exp(-0.5 * (apart_h / width_h) ** 2))


def _departures(count: int, middle_h: float, random: np.random.Generator) -> tuple[Ints, Floats]:
    """Days and hours in order: within the shift, and more of them when the roads are busy."""
    day, minute = np.divmod(np.arange(DAYS * 24 * 60), 24 * 60)
    weight = _bump(minute / 60, middle_h, 3) * (0.4 + rush(day, minute / 60))
    chosen = np.sort(random.choice(len(weight), count, p=weight / weight.sum()))
    return day[chosen], (minute[chosen] + random.random(count)) / 60


def _ends(
    count: int,
    home: int,
    favourites: Ints,
    popular: Ints,
    places: Places,
    random: np.random.Generator,
) -> tuple[Ints, Ints]:
    xy_m = places.xy_m
    radius_m = min(np.sqrt(xy_m.var(axis=0).sum()), 1_500)
    near_home = np.exp(-np.hypot(*(xy_m - xy_m[home]).T) / (0.3 * radius_m))
    favourite, well_known = _shares(favourites, len(xy_m)), _shares(popular, len(xy_m))
    from_weight = 0.6 * near_home / near_home.sum() + 0.2 * well_known + 0.2 * places.appeal
    origin = random.choice(len(xy_m), count, p=from_weight)
    to_weight = 0.45 * favourite + 0.35 * well_known + 0.2 * places.appeal
    # Nobody drives round the corner: take the first of several ideas that is far enough.
    ideas = random.choice(len(xy_m), (count, 24), p=to_weight)
    apart_m = np.linalg.norm(xy_m[ideas] - xy_m[origin, None], axis=2)
    return origin, ideas[np.arange(count), np.minimum(apart_m, radius_m).argmax(axis=1)]


def _shares(ranked: Ints, places: int) -> Floats:
    """A probability for each place, falling with its rank."""
    weight = np.bincount(ranked, 1 / np.arange(1, len(ranked) + 1), minlength=places)
    return np.asarray(weight / weight.sum())
