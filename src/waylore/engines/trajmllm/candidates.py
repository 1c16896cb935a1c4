"""The roads among which the model picks a destination, chosen from the trip so far alone."""

from typing import NamedTuple

import numpy as np

from waylore.arrays import Array, Floats, Ints
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.area import Area, cells_at
from waylore.city.route_lines import locate
from waylore.engines.trajmllm.course import Course
from waylore.geometry import Frame
from waylore.tasks.destination import HIDDEN_FIXES, Horizon

_RINGS = ((0.25, 5, 144), (0.6, 6, 110), (1.0, 5, 70), (1.6, 3, 35))
"""A fan ahead of the trip: radius as a share of its reach, targets, and degrees to each side."""
_LEAST_REACH_M = 400.0
_UNKNOWN_REACH_M = 2_000.0
_SPREAD = 0.12
"""How far a candidate may lie from its target, as a share of the reach."""
_APPEAL = {"motorway": 0.02, "primary": 2, "secondary": 2, "tertiary": 1.5, "service": 0.2}
"""Per metre, against a local street. Nobody stops on a motorway."""
_LONGEST_M = 250.0
_FEWEST_ROADS = 4


class _Middles(NamedTuple):
    """Of each piece."""

    lon: Floats
    lat: Floats
    cells: Ints
    """Of its first vertex."""
    appeal: Floats


class Candidates(NamedTuple):
    """The first is where the trip is now."""

    lon: Floats
    lat: Floats
    segment: Ints
    """-1 for a place on no road."""


def find_candidates(city: City, course: Course, horizon: Horizon, area: Area) -> Candidates:
    """The likeliest road within `area` near each target; off the map, the targets themselves."""
    frame, reach_m = Frame(course.lon[-1], course.lat[-1]), _reach_m(course, horizon)
    targets = reach_m * _fan(_complex(frame, course.lon, course.lat), reach_m)
    here = course.segments[-1]
    middles = city.derived(_middles)
    places = _complex(frame, middles.lon, middles.lat)
    near = np.flatnonzero(np.abs(places) < 2 * reach_m)
    near = near[area.holds(middles.cells[near]) & (middles.appeal[near] > 0)]
    near = near[near != here >> 1]
    pieces = near[_pick(places[near], middles.appeal[near], targets, _SPREAD * reach_m)]
    lon, lat = middles.lon[pieces], middles.lat[pieces]
    segment = _outward(city, pieces, places[pieces])
    if len(pieces) < _FEWEST_ROADS:
        lon, lat = frame.to_degrees(targets.real, targets.imag)
        segment = np.full(len(targets), -1)
    return Candidates(
        np.append(frame.lon, lon), np.append(frame.lat, lat), np.append(here, segment)
    )


def _pick(places: Array, appeal: Floats, targets: Array, spread_m: float) -> Ints:
    """The best place for each target that has one near, without repeats."""
    if not len(places):
        return np.empty(0, int)
    apart = np.abs(places - targets[:, None]) / spread_m
    best = np.argmax(np.log(appeal) - apart**2 / 2, axis=1)
    best = best[apart[np.arange(len(best)), best] < 3]
    return np.asarray(best[np.sort(np.unique(best, return_index=True)[1])])


def _complex(frame: Frame, lon: Floats, lat: Floats) -> Array:
    east, north = frame.to_metres(lon, lat)
    return np.asarray(east + 1j * north)


def _reach_m(course: Course, horizon: Horizon) -> float:
    """About how far the trip still has to go along its roads."""
    if horizon == "any" or not len(course.step_m):
        return max(_UNKNOWN_REACH_M, course.length_m / 2)
    return max(HIDDEN_FIXES * float(course.step_m[-4 * HIDDEN_FIXES :].mean()), _LEAST_REACH_M)


def _fan(track: Array, reach_m: float) -> Array:
    """Targets around the last fix, which is at 0. With no heading yet, they lie all round it."""
    behind = track[np.abs(track) > reach_m / 2]
    origin = behind[-1] if len(behind) else track[0]
    headed = abs(origin) > _LEAST_REACH_M / 4
    targets = []
    for radius, count, half_degrees in _RINGS:
        half = np.radians(half_degrees) if headed else np.pi * (1 - 1 / count)
        targets.append(radius * np.exp(1j * (np.angle(-origin) + np.linspace(half, -half, count))))
    return np.concatenate(targets)


def _outward(city: City, pieces: Ints, places: Array) -> Ints:
    """The open direction of each piece; of two, that which leads away from the trip."""
    is_open = city.network.access.reshape(-1, 2)[pieces] == Access.OPEN
    bearing = city.bearings_rad[0][2 * pieces]
    inward = places.real * np.sin(bearing) + places.imag * np.cos(bearing) < 0
    return np.asarray(2 * pieces + np.where(is_open.all(axis=1), inward, is_open[:, 1]))


def _middles(city: City) -> _Middles:
    network = city.network
    length_m, first = network.length_m[::2], network.vertex_offsets[:-1]
    by_class = np.array([_APPEAL.get(name, 1.0) for name in ROAD_CLASSES])
    is_open = (network.access == Access.OPEN).reshape(-1, 2).any(axis=1)
    return _Middles(
        *locate(city, np.arange(0, len(city), 2), length_m / 2),
        cells_at(network.lon[first], network.lat[first]),
        by_class[network.road_class[::2]] * length_m.clip(max=_LONGEST_M) * is_open,
    )
