"""The roads among which the model picks a destination, chosen from the trip so far alone."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.area import Area, cells_at
from waylore.city.routes import locate
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.tasks.destination import HIDDEN_FIXES, Horizon

_COUNT = 19
_LEAST_REACH_M = 400.0
_UNKNOWN_REACH_M = 2_000.0
_CLASS_PRIOR = {"motorway": 0.02, "primary": 2, "secondary": 2, "tertiary": 1.5, "service": 0.2}
"""The prior weight of a metre of road as a destination, relative to a local street."""
_LONGEST_M = 250.0
_FEWEST_ROADS = 4

# As shares of the reach, the distance that the trip is expected to have left:
_RADIUS, _BEHIND = 3.0, 2.0
_TYPICAL_DISTANCE, _NEAR_DISTANCE = 0.9, 0.15
_TYPICAL_DETOUR = 0.2
_SUPPRESSION_RADIUS = 0.22

_RINGS = ((0.25, 5, 144), (0.6, 6, 110), (1.0, 5, 70), (1.6, 3, 35))
"""A fan ahead of the trip: radius as a share of its reach, places, and degrees to each side."""


class Midpoints(NamedTuple):
    """The midpoint of each piece of road, and its prior weight."""

    lon: Floats
    lat: Floats
    cells: Ints
    """The map cell of its first vertex."""
    prior: Floats


class DestinationCandidates(NamedTuple):
    """Possible destinations. The first is where the trip is now."""

    lon: Floats
    lat: Floats
    segment: Ints
    """-1 for a place on no road."""


def find_candidates(
    city: City, prefix: Trajectory, horizon: Horizon, area: Area
) -> DestinationCandidates:
    """Likely roads within `area`, spread out; off the map, a fan of places ahead."""
    frame, reach_m = LocalProjection(prefix.lon[-1], prefix.lat[-1]), _reach_m(prefix, horizon)
    midpoints, here = city.derived(road_midpoints), prefix.segments[-1]
    places = as_complex(frame, midpoints.lon, midpoints.lat) / reach_m
    near = np.flatnonzero(np.abs(places) < _RADIUS)
    near = near[area.holds(midpoints.cells[near]) & (near < city.road_count)]
    roads: Ints = np.column_stack([2 * near, 2 * near + 1]).ravel()
    roads = roads[city.network.access[roads] == Access.OPEN]
    apart = np.abs(places[roads >> 1])
    segment = roads[:0]
    if len(roads) and (here >= 0 or apart.min() < 1):
        start = here if here >= 0 else roads[apart.argmin()]
        score = _likelihood(city, prefix, roads, start, reach_m)
        score *= midpoints.prior[roads >> 1]
        segment = roads[_pick_spread_out(places[roads >> 1], score * (roads != here))]
    lon, lat = midpoints.lon[segment >> 1], midpoints.lat[segment >> 1]
    if len(segment) < _FEWEST_ROADS:
        fan = reach_m * _fan(as_complex(frame, prefix.lon, prefix.lat), reach_m)
        (lon, lat), segment = frame.to_degrees(fan.real, fan.imag), np.full(len(fan), -1)
    lon, lat = np.append(frame.lon, lon), np.append(frame.lat, lat)
    return DestinationCandidates(lon, lat, np.append(here, segment))


def _likelihood(city: City, prefix: Trajectory, roads: Ints, start: int, reach_m: float) -> Floats:
    """Of each road as the end: high if at about the reach, and reached without a detour."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    network = city.network
    recent = np.append(np.cumsum(prefix.step_m[::-1])[::-1], 0) <= _BEHIND * reach_m
    earlier = np.append(prefix.segments[recent & (prefix.segments >= 0)], start)[0]
    source, target = network.source[roads], network.target[roads]
    length = network.length_m[roads] / reach_m
    ends = network.target[start], network.source[earlier]
    junctions = int(max(source.max(), target.max(), *ends)) + 1
    order = np.argsort(length)  # a sparse array would add up roads between the same junctions
    kept = order[np.unique((source.astype(int) * junctions + target)[order], return_index=True)[1]]
    graph = csr_array((length[kept], (source[kept], target[kept])), (junctions, junctions))
    onward, direct = dijkstra(graph, indices=ends).clip(max=10 * _RADIUS)
    distance = onward[source] + length / 2
    detour = (direct[ends[0]] + onward[target] - direct[target]).clip(0)
    score = np.exp(-((distance / _TYPICAL_DISTANCE) ** 2) / 2) / (distance + _NEAR_DISTANCE)
    return np.where(onward[source] < _RADIUS, score / (1 + detour / _TYPICAL_DETOUR) ** 2, 0)


def _pick_spread_out(places: Array, score: Floats) -> Ints:
    """Soft non-maximum suppression: pick the best place, lower the scores near it, repeat."""
    rows = np.flatnonzero(score)
    places, score, picked = places[rows], score[rows], list[int]()
    while len(picked) < _COUNT and score.any():
        picked.append(best := int(score.argmax()))
        score *= 1 - np.exp(-((np.abs(places - places[best]) / _SUPPRESSION_RADIUS) ** 2))
    return rows[picked]


def as_complex(frame: LocalProjection, lon: Floats, lat: Floats) -> Array:
    """Metres east and north of the frame's origin."""
    east, north = frame.to_metres(lon, lat)
    return np.asarray(east + 1j * north)


def _reach_m(prefix: Trajectory, horizon: Horizon) -> float:
    if horizon == "any" or not len(prefix.step_m):
        return max(_UNKNOWN_REACH_M, prefix.length_m / 2)
    return max(HIDDEN_FIXES * float(prefix.step_m[-4 * HIDDEN_FIXES :].mean()), _LEAST_REACH_M)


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


def road_midpoints(city: City) -> Midpoints:
    """Cache them with `city.derived`."""
    network = city.network
    length_m, first = network.length_m[::2], network.vertex_offsets[:-1]
    by_class = np.array([_CLASS_PRIOR.get(name, 1.0) for name in ROAD_CLASSES])
    return Midpoints(
        *locate(city, np.arange(0, len(city), 2), length_m / 2),
        cells_at(network.lon[first], network.lat[first]),
        by_class[network.road_class[::2]] * length_m.clip(max=_LONGEST_M),
    )
