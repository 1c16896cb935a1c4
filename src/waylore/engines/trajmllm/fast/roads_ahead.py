"""The fast preset's destination candidates: places that the trip can drive on to, well apart.

A conditional logit gives each segment ahead its chance of being the last. The likeliest becomes a
candidate, which stands for all the segments near it; then the likeliest of the rest, and so on.
"""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import kernel
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.area import Area
from waylore.engines.trajmllm.candidates import as_complex, road_midpoints
from waylore.engines.trajmllm.fast.surroundings import places_by_piece
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.routing.graph import list_turns
from waylore.tasks.destination import HIDDEN_FIXES, RANK_COLUMNS, Horizon

COUNT = 20
_LEAST_REACH_M, _UNKNOWN_REACH_M = 300.0, 2_000.0
_TURN_M, _U_TURN_M = 30.0, 200.0
"""What a right angle and a U-turn add to a distance."""
_SIMILAR_TRIPS = 200
_SHORTLIST = 600
_PRIOR_ENDS, _TRIPS_PER_PRIOR_END = 0.3, 50_000
"""The past ends that any segment is given."""

# As shares of the reach, the distance that the trip is expected to have left:
_FURTHEST = 3.5
_BEHIND = 3.0
_APART = 0.15
_BANDWIDTH = 0.15

_CLASS_ODDS = {"motorway": -3.0, "primary": 0.5, "secondary": 0.5, "tertiary": 0.5, "service": -1.0}
_WEIGHTS = {
    "class": 0.4,
    "log length": 0.75,
    "log places": 0.3,
    "distance": -1.6,
    "distance squared": -0.25,
    "log distance": 1.0,
    "log distance by pace": 0.65,
    "detour": -1.0,
    "turns": -1.75,
    "is here": 1.3,
    "past ends on it": 0.5,
    "past ends on its piece": 0.2,
    "ends of similar trips": 0.7,
}
"""Round figures near those that fit taxi trips in Porto and in San Francisco."""


class RoadsAhead(NamedTuple):
    """The segments that a trip may end on."""

    segment: Ints
    distance_m: Floats
    """By road, to the middle of each."""
    place: Array
    """Of that middle, in metres from the last fix, as a complex number."""
    features: Floats
    """[`_WEIGHTS`, segments]."""


class Candidate(NamedTuple):
    """Segments near one another, the likeliest first. The place and distance are the first's."""

    segments: Ints
    chances: Floats
    distance_m: float
    place: complex


class _Graph(NamedTuple):
    offsets: Ints
    target: Ints
    turn_m: Floats
    """Infinite for a turn that is banned, or onto a closed road."""
    length_m: Floats


def reach_m(prefix: Trajectory, horizon: Horizon) -> float:
    """The distance that a trip is expected to have left."""
    if horizon == "any" or not len(prefix.step_m):
        return max(_UNKNOWN_REACH_M, prefix.length_m / 2)
    return max(HIDDEN_FIXES * float(prefix.step_m[-4 * HIDDEN_FIXES :].mean()), _LEAST_REACH_M)


def roads_ahead(
    city: City, prefix: Trajectory, horizon: Horizon, area: Area, history: History | None
) -> RoadsAhead | None:
    """Those within `area`; None if the last fix is on no road."""
    if (here := int(prefix.segments[-1])) < 0 or prefix.offset_m is None:
        return None
    network, graph, middles = city.network, city.derived(_graph), city.derived(road_midpoints)
    reach, inside = reach_m(prefix, horizon), area.holds(middles.cells)
    left_m = max(float(network.length_m[here] - prefix.offset_m[-1]), 0)
    onward, turning = _search(graph, inside, here, _FURTHEST * reach)
    recent = np.append(np.cumsum(prefix.step_m[::-1])[::-1], 0) <= _BEHIND * reach
    earlier = int(prefix.segments[recent & (prefix.segments >= 0)][0])
    direct, _ = _search(graph, inside, earlier, (_FURTHEST + 2 * _BEHIND) * reach)
    segment = np.flatnonzero(np.isfinite(onward[: 2 * city.road_count]))
    if not len(segment):
        return None
    piece, is_here = segment >> 1, segment == here
    length_m = np.where(is_here, left_m, network.length_m[segment])
    distance_m = left_m + onward[segment] - turning[segment] - length_m / 2
    detour = np.zeros(len(segment))
    if np.isfinite(direct[here]):
        detour = (direct[here] + onward[segment] - direct[segment]).clip(0) / reach
    frame = LocalProjection(prefix.lon[-1], prefix.lat[-1])
    place = as_complex(frame, middles.lon[piece], middles.lat[piece])
    place[is_here] = 0
    share = distance_m / reach
    pace = prefix.step_m[-2:].sum() / 2 * HIDDEN_FIXES / reach if horizon == "near" else 1.0
    by_class = np.array([_CLASS_ODDS.get(name, 0.0) for name in ROAD_CLASSES])
    features = np.zeros((len(_WEIGHTS), len(segment)))
    features[:10] = [
        by_class[network.road_class[segment]],
        np.log(length_m.clip(max=reach) + 10),
        np.log1p(city.derived(places_by_piece).count[piece]),
        share,
        share**2,
        np.log(share + 0.1),
        np.log(share + 0.1) * np.log(pace + 0.3),
        np.log1p(10 * detour),
        np.log1p(turning[segment] / _TURN_M),
        is_here,
    ]
    if history is not None and len(history.end_id):
        ends = _count_ends(history.end_id, network.segment_id[np.stack([segment, segment ^ 1])])
        places, weights = history.similar_ends(prefix, horizon, reach, _SIMILAR_TRIPS, 1.0)
        density = _density(place, as_complex(frame, *places.T), weights, _BANDWIDTH * reach)
        prior = _PRIOR_ENDS + len(history.end_id) / _TRIPS_PER_PRIOR_END
        features[10:] = [*np.log1p(np.stack([ends[0], ends.sum(axis=0)]) / prior), density]
    return RoadsAhead(segment, distance_m, place, features)


def likeliest(
    city: City, ahead: RoadsAhead, reach: float, hint: Mapping[str, Any] | None
) -> list[Candidate]:
    """Up to `COUNT`, the likeliest first. Another engine's segments count for half."""
    odds = np.fromiter(_WEIGHTS.values(), float) @ ahead.features
    chance = np.exp(odds - odds.max())
    chance /= chance.sum()
    if hint is not None:
        ids, theirs = city.network.segment_id[ahead.segment], np.zeros(len(chance))
        for id_column, probability in RANK_COLUMNS:
            theirs[ids == hint.get(id_column)] = hint.get(probability) or 0
        chance = (theirs + (2 - theirs.sum()) * chance) / 2
    rows = np.lexsort((city.network.segment_id[ahead.segment], -chance))[:_SHORTLIST]
    found: list[Candidate] = []
    while len(rows) and len(found) < COUNT:
        place = ahead.place[rows[0]]
        near = np.abs(ahead.place[rows] - place) < _APART * reach
        own, rows = rows[near], rows[~near]
        found.append(Candidate(ahead.segment[own], chance[own], ahead.distance_m[own[0]], place))
    return sorted(found, key=lambda one: -one.chances.sum())


def _count_ends(end_id: Ints, ids: Ints) -> Ints:
    ordered = np.sort(end_id)
    return np.asarray(np.searchsorted(ordered, ids, "right") - np.searchsorted(ordered, ids))


def _graph(city: City) -> _Graph:
    turns, network = city.derived(list_turns), city.network
    turn_m = np.where(turns.choices > 1, _TURN_M * np.abs(turns.angle_rad) / (np.pi / 2), 0)
    turn_m[turns.reverses] = _U_TURN_M
    turn_m[turns.banned | (network.access[turns.target] != Access.OPEN)] = np.inf
    return _Graph(turns.offsets, turns.target, turn_m.astype(float), np.array(network.length_m))


@kernel
def _search(graph: _Graph, inside: Bools, start: int, most_m: float) -> tuple[Floats, Floats]:
    """Dijkstra from one segment's end to the others', and the part of each cost that is turns."""
    cost, turning = np.full(len(graph.length_m), np.inf), np.zeros(len(graph.length_m))
    cost[start], heap = 0, [(0.0, start)]
    while heap:
        so_far, segment = heapq.heappop(heap)
        if so_far > cost[segment] or so_far > most_m:
            continue
        for turn in range(graph.offsets[segment], graph.offsets[segment + 1]):
            onto = graph.target[turn]
            total = so_far + graph.turn_m[turn] + graph.length_m[onto]
            if total < cost[onto] and inside[onto >> 1]:
                cost[onto], turning[onto] = total, turning[segment] + graph.turn_m[turn]
                heapq.heappush(heap, (total, onto))
    return cost, turning


@kernel
def _density(place: Array, ends: Array, weights: Floats, bandwidth_m: float) -> Floats:
    """The logarithm of a kernel density of these ends at each place, over a uniform floor."""
    found = np.zeros(len(place))
    for row in range(len(place)):
        for end in range(len(ends)):
            away = (place[row] - ends[end]) / bandwidth_m
            spread = 1 + away.real * away.real + away.imag * away.imag
            found[row] += weights[end] / (spread * spread)
    return np.asarray(np.log1p(found / (0.02 + 0.002 * weights.sum())))
