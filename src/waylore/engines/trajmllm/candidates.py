"""The roads among which the model picks a destination, chosen from the trip so far alone."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.area import Area, cells_at
from waylore.city.routes import locate
from waylore.engines.trajmllm.course import Course
from waylore.tasks.destination import HIDDEN_FIXES, Horizon

_COUNT = 19
_LEAST_REACH_M = 400.0
_UNKNOWN_REACH_M = 2_000.0
_APPEAL = {"motorway": 0.02, "primary": 2, "secondary": 2, "tertiary": 1.5, "service": 0.2}
"""Per metre, against a local street. Nobody stops on a motorway."""
_LONGEST_M = 250.0
_FEWEST_ROADS = 4

# As shares of the reach:
_RADIUS, _BEHIND = 3.0, 2.0
_USUAL_WAY, _NEAR_WAY = 0.9, 0.15
_USUAL_DETOUR = 0.2
_CROWDED = 0.22

_RINGS = ((0.25, 5, 144), (0.6, 6, 110), (1.0, 5, 70), (1.6, 3, 35))
"""A fan ahead of the trip: radius as a share of its reach, places, and degrees to each side."""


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
    """Likely roads within `area`, spread out; off the map, a fan of places ahead."""
    frame, reach_m = LocalProjection(course.lon[-1], course.lat[-1]), _reach_m(course, horizon)
    middles, here = city.derived(_middles), course.segments[-1]
    places = _complex(frame, middles.lon, middles.lat) / reach_m
    near = np.flatnonzero(np.abs(places) < _RADIUS)
    near = near[area.holds(middles.cells[near])]
    roads: Ints = np.column_stack([2 * near, 2 * near + 1]).ravel()
    roads = roads[city.network.access[roads] == Access.OPEN]
    apart = np.abs(places[roads >> 1])
    segment = roads[:0]
    if len(roads) and (here >= 0 or apart.min() < 1):
        start = here if here >= 0 else roads[apart.argmin()]
        chance = _onward(city, course, roads, start, reach_m)
        chance *= middles.appeal[roads >> 1]
        segment = roads[_spread(places[roads >> 1], chance * (roads != here))]
    lon, lat = middles.lon[segment >> 1], middles.lat[segment >> 1]
    if len(segment) < _FEWEST_ROADS:
        fan = reach_m * _fan(_complex(frame, course.lon, course.lat), reach_m)
        (lon, lat), segment = frame.to_degrees(fan.real, fan.imag), np.full(len(fan), -1)
    return Candidates(
        np.append(frame.lon, lon), np.append(frame.lat, lat), np.append(here, segment)
    )


def _onward(city: City, course: Course, roads: Ints, start: int, reach_m: float) -> Floats:
    """How well each road suits the way still to go, and a driver who makes no detour to it."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    network = city.network
    recent = np.append(np.cumsum(course.step_m[::-1])[::-1], 0) <= _BEHIND * reach_m
    earlier = np.append(course.segments[recent & (course.segments >= 0)], start)[0]
    source, target = network.source[roads], network.target[roads]
    length = network.length_m[roads] / reach_m
    ends = network.target[start], network.source[earlier]
    junctions = int(max(source.max(), target.max(), *ends)) + 1
    order = np.argsort(length)  # a sparse array would add up roads between the same junctions
    kept = order[np.unique((source.astype(int) * junctions + target)[order], return_index=True)[1]]
    graph = csr_array((length[kept], (source[kept], target[kept])), (junctions, junctions))
    onward, direct = dijkstra(graph, indices=ends).clip(max=10 * _RADIUS)
    way = onward[source] + length / 2
    detour = (direct[ends[0]] + onward[target] - direct[target]).clip(0)
    chance = np.exp(-((way / _USUAL_WAY) ** 2) / 2) / (way + _NEAR_WAY)
    return np.where(onward[source] < _RADIUS, chance / (1 + detour / _USUAL_DETOUR) ** 2, 0)


def _spread(places: Array, chance: Floats) -> Ints:
    """The likeliest places in turn, each of which makes those around it less needed."""
    rows = np.flatnonzero(chance)
    places, chance, picked = places[rows], chance[rows], list[int]()
    while len(picked) < _COUNT and chance.any():
        picked.append(best := int(chance.argmax()))
        chance *= 1 - np.exp(-((np.abs(places - places[best]) / _CROWDED) ** 2))
    return rows[picked]


def _complex(frame: LocalProjection, lon: Floats, lat: Floats) -> Array:
    east, north = frame.to_metres(lon, lat)
    return np.asarray(east + 1j * north)


def _reach_m(course: Course, horizon: Horizon) -> float:
    """About how far the trip still has to go along its roads."""
    if horizon == "any" or not len(course.step_m):
        return max(_UNKNOWN_REACH_M, course.length_m / 2)
    return max(HIDDEN_FIXES * float(course.step_m[-4 * HIDDEN_FIXES :].mean()), _LEAST_REACH_M)


def _fan(track: Array, reach_m: float) -> Array:
    """Places around the last fix, which is at 0. With no heading yet, they lie all round it."""
    behind = track[np.abs(track) > reach_m / 2]
    origin = behind[-1] if len(behind) else track[0]
    headed = abs(origin) > _LEAST_REACH_M / 4
    targets = []
    for radius, count, half_degrees in _RINGS:
        half = np.radians(half_degrees) if headed else np.pi * (1 - 1 / count)
        targets.append(radius * np.exp(1j * (np.angle(-origin) + np.linspace(half, -half, count))))
    return np.concatenate(targets)


def _middles(city: City) -> _Middles:
    network = city.network
    length_m, first = network.length_m[::2], network.vertex_offsets[:-1]
    by_class = np.array([_APPEAL.get(name, 1.0) for name in ROAD_CLASSES])
    return _Middles(
        *locate(city, np.arange(0, len(city), 2), length_m / 2),
        cells_at(network.lon[first], network.lat[first]),
        by_class[network.road_class[::2]] * length_m.clip(max=_LONGEST_M),
    )
