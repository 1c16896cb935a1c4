"""What the matcher believes about drivers and receivers.

Every cost is in metres: how much farther a route may be to avoid the thing. Divided by
`metres_per_nat`, a cost is a negative log probability of the hidden Markov model.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.jit import lean_kernel
from waylore.city import ROAD_CLASSES, Access, City
from waylore.routing.graph import Graph, build_graph, list_turns
from waylore.routing.search import cost_per_m


class Costs(NamedTuple):
    """The settings of one profile; the defaults are a car's."""

    radius_m: float = 75.0
    """Roads farther from a fix are not candidates for it."""
    spacing_m: float = 25.0
    """Closer fixes share their errors and say nothing new, so the search skips them."""
    beam_m: float = 190.0
    """States that cost this much more than the best are dropped."""
    wander_mps: float = 10.0
    """How fast the cost of a break grows with the time between fixes."""
    u_turn_m: float = 90.0
    right_angle_m: float = 22.0
    banned_turn_m: float = 150.0
    wrong_way_factor: float = 4.0
    wrong_way_m: float = 130.0
    """For entering a one-way street at its far end. Past the beam, no evidence could show it."""
    spike_mps: float = 20.0
    """Nobody goes out and straight back at this average speed."""
    top_speed_mps: float = 55.0


COSTS = {
    "car": Costs(),
    "bike": Costs(
        spacing_m=20.0,
        wander_mps=4.0,
        u_turn_m=60.0,
        right_angle_m=15.0,
        banned_turn_m=30.0,
        wrong_way_factor=1.3,
        wrong_way_m=10.0,
        spike_mps=10.0,
        top_speed_mps=22.0,
    ),
    "foot": Costs(
        wander_mps=1.5,
        u_turn_m=60.0,
        right_angle_m=15.0,
        spike_mps=5.0,
        top_speed_mps=8.0,
    ),
}

STRAY_NATS = 6.0
"""For a fix that no road explains."""
UNEXPLAINED_FACTOR = 2.5
"""For each metre to such a fix. Routes wind, so giving up must cost more than winding does."""
BIAS_M = 25.0
"""How far a drifting receiver or a shifted map may keep a track from its road."""
_BREAK_M = 300.0
_RESTRICTED_FACTOR = 1.5
_USUAL_SIGMA_M = 6.0
_LEAST_SIGMA_M = 4.0
SPARSE_M = 200.0
"""Fixes this far apart, on average, cannot show that a one-way street was driven backwards."""
WAYPOINT_SIGMA_M = 30.0
"""Points far apart and without times were placed by hand, and only roughly."""

# Between two fixes, drivers keep to the larger roads.
_CAR_FACTORS = {
    "motorway": 0.85,
    "primary": 0.95,
    "secondary": 1.0,
    "tertiary": 1.05,
    "local": 1.15,
    "service": 1.5,
    "path": 1.5,
    "unknown": 1.15,
}


def matching_graph(city: City, costs: Costs) -> Graph:
    """Price the network. Nothing is forbidden: fleets use depots, and maps outlive tracks."""
    network, turns = city.network, city.derived(list_turns)
    wrong_way = network.access == Access.WRONG_WAY
    factor = np.array([1, _RESTRICTED_FACTOR, costs.wrong_way_factor])[network.access]
    if city.profile == "car":
        factor *= np.array([_CAR_FACTORS[name] for name in ROAD_CLASSES])[network.road_class]
    bend = np.maximum(np.abs(turns.angle_rad) / (np.pi / 2) - 0.2, 0) / 0.8
    turn_m = costs.right_angle_m * bend**1.5
    u_turn_m = np.where(turns.choices > 0, costs.u_turn_m, costs.u_turn_m / 2)
    turn_m = np.where(turns.reverses, u_turn_m, turn_m) + costs.banned_turn_m * turns.banned
    turn_m += costs.wrong_way_m * (wrong_way[turns.target] & ~wrong_way[turns.source])
    return build_graph(city, network.length_m * factor, turn_m)


def lawful_graph(city: City, costs: Costs) -> Graph:
    """The same, for sparse tracks, in which only a long way round would justify the wrong way."""
    return matching_graph(city, costs._replace(wrong_way_m=4 * costs.wrong_way_m))


@lean_kernel
def entry_cost(graph: Graph, costs: Costs, segment: int) -> float:
    """For being on a segment without having driven onto it: at a start, or after turning round."""
    factor = cost_per_m(graph, segment)
    if factor > 1.2 * cost_per_m(graph, segment ^ 1):  # only a one-way street costs more in reverse
        return costs.wrong_way_m
    return costs.spacing_m * max(factor - 1.2, 0)


@lean_kernel
def metres_per_nat(gap_m: float) -> float:
    """The farther apart two fixes are, the less surprising a route that strays from the line."""
    return min(16 + 0.1 * gap_m, 42.0)


@lean_kernel
def receiver_sigma_m(total_m: float, fixes: int) -> float:
    """A receiver's error, from the total distance of so many fixes to their nearest roads."""
    return max((total_m + 4 * _USUAL_SIGMA_M) / (fixes + 4), _LEAST_SIGMA_M)


@lean_kernel
def residual_nats(sigmas: float) -> float:
    """Student's t with five degrees of freedom: among buildings, large errors are not rare."""
    return 3.0 * math.log(1 + 0.2 * sigmas * sigmas)


@lean_kernel
def persistence(gap_m: float) -> float:
    """The share of a residual that is forgiven if the last fix had it too.

    Receivers drift slowly and maps are shifted, so a long run of like residuals is little evidence.
    """
    return 1 / (1 + gap_m / 200)


@lean_kernel
def break_cost(costs: Costs, gap_m: float, gap_s: float) -> float:
    """For giving up on a connection. It also bounds the search, so it grows with elapsed time."""
    winding_m = UNEXPLAINED_FACTOR * gap_m
    if math.isnan(gap_s):
        return _BREAK_M + winding_m + min(gap_m * gap_m / 20, 5000.0)
    # A way round that needs a far higher speed than the fixes show means a hole in the map.
    drivable_m = max(0.45 * costs.top_speed_mps * gap_s - gap_m, winding_m + 150)
    return _BREAK_M + min(winding_m + costs.wander_mps * min(gap_s, 300.0), drivable_m)
