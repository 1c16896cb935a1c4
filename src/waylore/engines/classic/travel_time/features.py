"""What the trees see of a question, besides its estimated times."""

from typing import Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m, turn_rad
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import (
    PieceVertices,
    Routes,
    locate,
    locate_point,
    piece_vertices,
    signals_passed,
    turns_rad,
)
from waylore.tasks.travel_time import TravelTimeQuestions
from waylore.trips.clock import LocalTime

_TURN_RAD = np.radians(45)
_U_TURN_RAD = np.radians(150)
_OPEN = int(Access.OPEN)
_OF_WHOLE, _SUMMED = 17, 10
"""The features of `_describe_whole`, and those of `_sum_rows` before each road class's share."""
_BATCH_ROWS = 250_000

_distance_m: Any = lean_kernel(distance_m)
_bearing_rad: Any = lean_kernel(bearing_rad)


class _RoadColumns(NamedTuple):
    shapes: PieceVertices
    length_m: Floats
    road_class: Ints
    access: Ints
    speed_mps: Floats


class _Rows(NamedTuple):
    """Routes, with the turn onto each row and its signals."""

    offsets: Ints
    segment: Ints
    from_m: Floats
    to_m: Floats
    turn_rad: Floats
    signals: Floats


def half_day(hour: Floats, weekday: Floats) -> Floats:
    """Of the week, from 0 to 13. A day begins at 5 in the morning."""
    return (weekday * 24 + hour + 163) % 168 // 12


_half_day: Any = lean_kernel(half_day)


def route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    """[routes, features]: what the trees see besides the estimated times."""
    if len(routes.segment) <= _BATCH_ROWS:
        return _route_features(city, routes, clock)

    def of_span(span: tuple[int, int]) -> Floats:
        some = np.arange(*span)
        return _route_features(city, routes.take(some), LocalTime(*(one[some] for one in clock)))

    spans = ragged.batches(routes.offsets, _BATCH_ROWS)
    return np.concatenate(thread_map(of_span, spans, JOBS.get()))


def _route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    features = np.zeros((len(routes), _OF_WHOLE + _SUMMED + len(ROAD_CLASSES)))
    features[:, 0], features[:, 1] = clock
    stretches = routes.offsets, routes.segment, routes.from_m, routes.to_m
    rows = _Rows(*stretches, turns_rad(city, routes), signals_passed(city, routes))
    _describe(city.derived(_road_columns), rows, routes.length_m, features)
    return features


def _road_columns(city: City) -> _RoadColumns:
    columns = (getattr(city.network, name) for name in _RoadColumns._fields[1:])
    return _RoadColumns(city.derived(piece_vertices), *columns)


@lean_kernel
def _describe(roads: _RoadColumns, rows: _Rows, length_m: Floats, features: Floats) -> None:
    for route in range(len(features)):
        span, metres = (rows.offsets[route], rows.offsets[route + 1]), max(length_m[route], 1)
        features[route, 2] = _half_day(features[route, 0], features[route, 1]) // 2
        _describe_whole(roads, rows, span, metres, features[route, 3:_OF_WHOLE])
        _sum_rows(roads, rows, span, metres, features[route, _OF_WHOLE:])


@lean_kernel
def _describe_whole(
    roads: _RoadColumns, rows: _Rows, span: tuple[int, int], length_m: float, found: Floats
) -> None:
    """Lengths and bearing; the origin, middle and destination; the ends' distances to junctions."""
    first, last = span[0], span[1] - 1
    middle, start_m, end_m = (first + last) // 2, rows.from_m[first], rows.to_m[last]
    locate_point(roads.shapes, rows.segment[first], np.float64(start_m), found[4:6])
    locate_point(roads.shapes, rows.segment[middle], np.float64(rows.from_m[middle]), found[6:8])
    locate_point(roads.shapes, rows.segment[last], np.float64(end_m), found[8:10])
    ends = found[4], found[5], found[8], found[9]
    found[0], found[1], found[3] = length_m, _distance_m(*ends), _bearing_rad(*ends)
    found[2] = found[1] / length_m
    found[10], found[11] = start_m, roads.length_m[rows.segment[first]] - start_m
    found[12], found[13] = end_m, roads.length_m[rows.segment[last]] - end_m


@lean_kernel
def _sum_rows(
    roads: _RoadColumns, rows: _Rows, span: tuple[int, int], length_m: float, found: Floats
) -> None:
    """The classes at the ends, the U-turns, and amounts for each metre."""
    (first, end), road_class = span, roads.road_class
    found[0], found[1] = road_class[rows.segment[first]], road_class[rows.segment[end - 1]]
    found[2] = (end - first) / length_m
    for row in range(first, end):
        segment, turn = rows.segment[row], rows.turn_rad[row]
        metres = rows.to_m[row] - rows.from_m[row]
        found[3] += abs(turn) > _U_TURN_RAD
        found[4] += turn > _TURN_RAD
        found[5] += turn < -_TURN_RAD
        found[6] += abs(turn)
        found[7] += rows.signals[row]
        found[8] += metres * (roads.access[segment] != _OPEN)
        found[9] += metres / roads.speed_mps[segment]
        found[_SUMMED + road_class[segment]] += metres
    for column in range(4, len(found)):
        found[column] /= length_m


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
