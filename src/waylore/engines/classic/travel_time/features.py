"""What the trees see of a route besides its estimated times."""

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore._core.geometry import bearing_rad
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import Routes, locate, route_ends, signals_passed, turns_rad
from waylore.trips.clock import LocalTime

_TURN_RAD = np.radians(45)
_U_TURN_RAD = np.radians(150)


def route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    """A row of features for each route."""
    network, segment, metres = city.network, routes.segment, routes.metres
    first, last = routes.offsets[:-1], routes.offsets[1:] - 1
    origin, destination, straight_m, junctions_m = route_ends(city, routes)
    middle = locate(city, segment[(first + last) // 2], routes.from_m[(first + last) // 2])
    length_m = np.maximum(routes.length_m, 1)
    turns = turns_rad(city, routes)
    per_row = (
        turns > _TURN_RAD,
        turns < -_TURN_RAD,
        np.abs(turns),
        signals_passed(city, routes),
        metres * (network.access[segment] != Access.OPEN),
        metres / network.speed_mps[segment],
    )
    keys = ragged.owners(routes.offsets) * len(ROAD_CLASSES) + network.road_class[segment]
    by_class = np.bincount(keys, metres, len(routes) * len(ROAD_CLASSES))
    columns = [
        clock.hour,
        clock.weekday,
        (clock.weekday * 24 + clock.hour + 163) % 168 // 24,  # a day that ends at 5 in the morning
        length_m,
        straight_m,
        straight_m / length_m,
        bearing_rad(*origin, *destination),
        *origin,
        *middle,
        *destination,
        *junctions_m,
        network.road_class[segment[first]],
        network.road_class[segment[last]],
        routes.counts / length_m,
        ragged.sums(np.abs(turns) > _U_TURN_RAD, routes.offsets),
        *(ragged.sums(values, routes.offsets) / length_m for values in per_row),
        by_class.reshape(-1, len(ROAD_CLASSES)) / length_m[:, None],
    ]
    return np.column_stack(columns)


def with_estimates(features: Floats, estimates: Floats, length_m: Floats) -> Floats:
    """Add the best estimate, its speed, and each level of detail over the next."""
    best = estimates[:, -1]
    return np.column_stack([features, best, length_m / best, estimates[:, :-1] / estimates[:, 1:]])
