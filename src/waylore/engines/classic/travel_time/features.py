"""What the trees see of a question, besides its estimated times."""

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m, turn_rad
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import Routes, locate, route_ends, signals_passed, turns_rad
from waylore.tasks.travel_time import TravelTimeQuestions
from waylore.trips.clock import LocalTime

_TURN_RAD = np.radians(45)
_U_TURN_RAD = np.radians(150)
_OPEN = int(Access.OPEN)
_SUMMED = 10
"""The features that `_sum_rows` gives before the share of each road class."""
_BATCH_ROWS = 250_000


def half_day(clock: LocalTime) -> Floats:
    """Of the week, from 0 to 13. A day begins at 5 in the morning."""
    return (clock.weekday * 24 + clock.hour + 163) % 168 // 12


def route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    """[routes, features]: what the trees see besides the estimated times."""
    spans = ragged.batches(routes.offsets, _BATCH_ROWS)
    if len(spans) < 2:
        return _route_features(city, routes, clock)

    def of_span(span: tuple[int, int]) -> Floats:
        some = np.arange(*span)
        return _route_features(city, routes.take(some), LocalTime(*(one[some] for one in clock)))

    return np.concatenate(thread_map(of_span, spans, JOBS.get()))


def _route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    network, segment = city.network, routes.segment
    origin, destination, straight_m, junctions_m = route_ends(city, routes)
    middle = (routes.offsets[:-1] + routes.offsets[1:] - 1) // 2
    length_m = np.maximum(routes.length_m, 1)
    of_whole = (
        clock.hour,
        clock.weekday,
        half_day(clock) // 2,
        length_m,
        straight_m,
        straight_m / length_m,
        bearing_rad(*origin, *destination),
        *origin,
        *locate(city, segment[middle], routes.from_m[middle]),
        *destination,
        *junctions_m,
    )
    features = np.zeros((len(routes), len(of_whole) + _SUMMED + len(ROAD_CLASSES)))
    features[:, : len(of_whole)] = np.array(of_whole).T
    rows = segment, routes.metres, turns_rad(city, routes), signals_passed(city, routes)
    roads = network.road_class, network.access, network.speed_mps
    _sum_rows(routes.offsets, rows, roads, length_m, features)
    return features


@lean_kernel
def _sum_rows(
    offsets: Ints,
    rows: tuple[Ints, Floats, Floats, Floats],
    roads: tuple[Ints, Ints, Floats],
    length_m: Floats,
    features: Floats,
) -> None:
    """Fill the last features: the classes at the ends, the U-turns, and amounts for each metre."""
    (segment, metres, turns, signals), (road_class, access, speed_mps) = rows, roads
    for route in range(len(features)):
        first, end = offsets[route], offsets[route + 1]
        found = features[route, -_SUMMED - len(ROAD_CLASSES) :]
        found[0], found[1] = road_class[segment[first]], road_class[segment[end - 1]]
        found[2] = (end - first) / length_m[route]
        for row in range(first, end):
            found[3] += abs(turns[row]) > _U_TURN_RAD
            found[4] += turns[row] > _TURN_RAD
            found[5] += turns[row] < -_TURN_RAD
            found[6] += abs(turns[row])
            found[7] += signals[row]
            found[8] += metres[row] * (access[segment[row]] != _OPEN)
            found[9] += metres[row] / speed_mps[segment[row]]
            found[_SUMMED + road_class[segment[row]]] += metres[row]
        for column in range(4, len(found)):
            found[column] /= length_m[route]


def stop_features(questions: TravelTimeQuestions) -> Floats:
    """[questions, 2]: how far each origin and destination lies from its road."""
    return np.asarray(questions.snapped.distance_m.reshape(-1, 2))


def progress_features(questions: TravelTimeQuestions, routes: Routes, so_far_s: Floats) -> Floats:
    """For trips under way, with the time expected for the route so far and the route ahead."""
    city, known, stops = questions.city, questions.known, questions.stops
    elapsed_s, speed_mps, bearing = questions.progress.T
    ahead = bearing_rad(stops.lon[::2], stops.lat[::2], stops.lon[1::2], stops.lat[1::2])
    first = routes.segment[routes.offsets[:-1]]
    # The last segment so far, and the first fix; a trip with no match yet has neither.
    last = np.where(known.counts > 0, np.append(known.segment, -1)[known.offsets[1:] - 1], -1)
    start = np.where(known.counts > 0, known.offsets[:-1], -1)
    origin = locate(city, np.append(known.segment, -1)[start], np.append(known.from_m, 0)[start])
    straight_m = distance_m(*origin, stops.lon[1::2], stops.lat[1::2])
    columns = [
        elapsed_s,
        np.log((elapsed_s + 30) / (so_far_s + 30)),
        speed_mps,
        speed_mps / city.network.speed_mps[first],
        np.abs(turn_rad(bearing, ahead)),
        np.abs(
            turn_rad(
                np.where(last >= 0, city.bearings_rad[1][last], np.nan), city.bearings_rad[0][first]
            )
        ),
        (known.length_m + routes.length_m + 100) / (straight_m + 100),
    ]
    return np.column_stack(columns)
