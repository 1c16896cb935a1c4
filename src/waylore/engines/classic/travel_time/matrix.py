"""Times for millions of pairs: an additive model distilled from the trees for single pairs.

A pair's time is its router time t plus sqrt(t) times a sum of terms: one for the origin, one for
the destination, and one each for t, the route's speed and its circuity. All vary with the hour.
Trees with interaction constraints learn the terms, so they run once for each point, not each pair.
"""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from waylore._core import boosting
from waylore._core.arrays import Floats
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.engines.classic.travel_time.legs import ClassicLegs
from waylore.engines.classic.travel_time.traffic import period_of
from waylore.routing.router import fastest_routes
from waylore.tasks.travel_time import Form, TravelTimeQuestions
from waylore.tasks.travel_time.questions import RoadPoints
from waylore.trips.clock import LocalTime

_CLOCK, _ORIGIN, _DESTINATION, _ROUTE = slice(0, 2), slice(2, 8), slice(8, 14), slice(14, 17)
_GROUPS = [range(2, 8), range(8, 14), [14], [15], [16]]
_SETTINGS = {
    "objective": "huber",
    "alpha": 1.0,
    "learning_rate": 0.25,
    "num_leaves": 31,
    "min_data_in_leaf": 30,
    "interaction_constraints": [[0, 1, *group] for group in _GROUPS],
}
_ROUNDS = 200
_KNOTS = 48
_RANGES = np.array([[2.5, 9.0], [0.0, 30.0], [0.0, 1.0]])
"""Of log t, the speed in metres a second, and the straight distance over the route's length."""
_AT_KNOTS = [np.linspace(low, high, _KNOTS) for low, high in _RANGES]
_FILE = "matrix.txt"


class _Terms(NamedTuple):
    origin: Floats
    destination: Floats
    curves: Floats
    """[3, _KNOTS]: the terms of the route's three features, evenly spaced over `_RANGES`."""


class MatrixTrees(NamedTuple):
    """The trees that hold the terms."""

    trees: boosting.Booster

    @classmethod
    def fit(cls, legs: ClassicLegs, pairs: TravelTimeQuestions, seed: int) -> Self:
        """From pairs that have a route. Their drivers must be unknown, as in a matrix."""
        city, periods = pairs.city, period_of(pairs.clock)
        every = RoadPoints(pairs.stops.lon, pairs.stops.lat, pairs.snapped)
        origins, destinations = (every.take(np.arange(end, len(every.lon), 2)) for end in (0, 1))
        seconds, metres, target_s = np.empty((3, len(pairs)))
        for period in np.unique(periods).tolist():
            rows, router = (
                np.flatnonzero(periods == period),
                city.derived(legs.traffic.routers)(period),
            )
            routes = fastest_routes(
                router, origins.places.take(rows), destinations.places.take(rows)
            )
            seconds[rows], metres[rows] = np.maximum(routes.seconds, 1), routes.length_m
            inputs = legs.inputs(Form.PAIR, pairs.take(rows), routes)
            target_s[rows] = inputs.estimate_s * np.exp(
                legs.trees[Form.PAIR].median.predict(inputs.features)
            )
        east = (origins.lon - destinations.lon) * np.cos(np.radians(origins.lat))
        straight_m = METRES_PER_DEGREE * np.hypot(east, origins.lat - destinations.lat)
        ends = (_point_features(legs, city, *one) for one in enumerate((origins, destinations)))
        route = np.log(seconds), metres / seconds, straight_m / np.maximum(metres, 1)
        features = np.column_stack([*pairs.clock, *ends, *route])
        examples = boosting.TrainingRows(features, (target_s - seconds) / np.sqrt(seconds))
        return cls(boosting.boost(_SETTINGS, examples, None, _ROUNDS, seed))

    def correct(
        self,
        legs: ClassicLegs,
        city: City,
        clock: LocalTime,
        ends: tuple[RoadPoints, RoadPoints],
        matrices: tuple[Floats, Floats],
    ) -> None:
        """Turn a router's seconds into expected ones, in place. `matrices`: seconds, metres."""
        count, others = (len(points.lon) for points in ends)
        table = np.zeros((count + others + 3 * _KNOTS + 1, _ROUTE.stop))
        table[:, _CLOCK] = np.ravel(clock)
        table[:count, _ORIGIN] = _point_features(legs, city, 0, ends[0])
        table[count : count + others, _DESTINATION] = _point_features(legs, city, 1, ends[1])
        for number, knots in enumerate(_AT_KNOTS):
            first = count + others + number * _KNOTS
            table[first : first + _KNOTS, _ROUTE.start + number] = knots
        # The last row is all zeros. Each other row differs from it in one term alone.
        values = self.trees.predict(table)
        origin, destination, curves = np.split(values[:-1] - values[-1], [count, count + others])
        terms = _Terms(origin + values[-1], destination, curves.reshape(3, _KNOTS))
        starts, stops = (np.column_stack([points.lon, points.lat]) for points in ends)
        _apply(terms, starts, stops, *matrices)

    def save(self, folder: Path) -> None:
        boosting.save_trees(self.trees, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        return cls(boosting.load_trees(folder / _FILE)) if (folder / _FILE).exists() else None


def _point_features(legs: ClassicLegs, city: City, end: int, points: RoadPoints) -> Floats:
    """[points, 6], for origins (`end` 0) or destinations (1)."""
    known, places = legs.traffic.typical.known, points.places.places
    segment = np.maximum(places["segment"][:, 0], 0)
    assert legs.pair_correction is not None
    by_segment = legs.pair_correction.reshape(3, -1)[1 + end]
    # A route may use either direction of the nearest road.
    correction = sum(by_segment[known.rows(city)[one]] for one in (segment, segment ^ 1))
    pace = city.derived(legs.traffic.typical.pace)[segment]
    road_class = city.network.road_class[segment]
    return np.column_stack(
        [points.lon, points.lat, points.places.distance_m, road_class, pace, correction]
    )


@lean_kernel
def _apply(
    terms: _Terms, origins: Floats, destinations: Floats, seconds: Floats, metres: Floats
) -> None:
    for row in range(len(origins)):
        east_scale = math.cos(math.radians(origins[row, 1]))
        for column in range(len(destinations)):
            time_s, length_m = seconds[row, column], metres[row, column]
            if not 0 < length_m < np.inf or time_s <= 0:
                continue
            east = (origins[row, 0] - destinations[column, 0]) * east_scale
            north = origins[row, 1] - destinations[column, 1]
            straight_m = METRES_PER_DEGREE * math.sqrt(east * east + north * north)
            total = terms.origin[row] + terms.destination[column]
            total += _interpolate(terms.curves, 0, math.log(time_s))
            total += _interpolate(terms.curves, 1, length_m / time_s)
            total += _interpolate(terms.curves, 2, straight_m / length_m)
            seconds[row, column] = max(time_s + math.sqrt(time_s) * total, time_s / 2)


@lean_kernel
def _interpolate(curves: Floats, number: int, value: float) -> float:
    low, high = _RANGES[number, 0], _RANGES[number, 1]
    at = min(max((value - low) / (high - low), 0.0), 1.0) * (_KNOTS - 1)
    knot = min(int(at), _KNOTS - 2)
    return float(
        curves[number, knot] + (at - knot) * (curves[number, knot + 1] - curves[number, knot])
    )
