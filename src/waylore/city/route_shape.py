"""What a route and its rows are like, apart from their segments' own attributes."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import distance_m, turn_rad
from waylore.city.model import City
from waylore.city.route_lines import locate
from waylore.city.routes import Routes


class Ends(NamedTuple):
    """Where routes begin and end."""

    origin: tuple[Floats, Floats]
    destination: tuple[Floats, Floats]
    straight_m: Floats
    junctions_m: list[Floats]
    """From the origin to the junctions behind and ahead of it; then from the destination."""


def route_ends(city: City, routes: Routes) -> Ends:
    """The ends of routes that each have a row or more."""
    first, last = routes.offsets[:-1], routes.offsets[1:] - 1
    places, junctions_m = [], []
    for segment, offset_m in (
        (routes.segment[first], routes.from_m[first]),
        (routes.segment[last], routes.to_m[last]),
    ):
        places.append(locate(city, segment, offset_m))
        junctions_m += [offset_m, city.network.length_m[segment] - offset_m]
    origin, destination = places
    return Ends(origin, destination, distance_m(*origin, *destination), junctions_m)


def turns_rad(city: City, routes: Routes) -> Floats:
    """The turn onto each row, right being positive; zero at the start of a part."""
    start, end = city.bearings_rad
    turns = np.zeros(len(routes.segment), np.float32)
    turns[1:] = turn_rad(end[routes.segment[:-1]], start[routes.segment[1:]])
    turns[routes.part_starts] = 0
    return turns


def signals_passed(city: City, routes: Routes) -> Floats:
    """The traffic signals on each row, in proportion where only a stretch of a segment is used."""
    network = city.network
    return np.asarray(
        network.signals[routes.segment] * (routes.metres / network.length_m[routes.segment])
    )
