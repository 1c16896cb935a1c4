"""What each row of a route is like, apart from its segment's own attributes."""

import numpy as np

from waylore.arrays import Floats
from waylore.city.model import City
from waylore.city.routes import Routes
from waylore.geometry import turn_rad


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
