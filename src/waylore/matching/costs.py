"""The emission and transition costs of the hidden Markov model.

Every cost is in metres: the extra route length that is as unlikely as the event. Divided by
`metres_per_nat`, a cost is a negative log probability.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.jit import lean_kernel
from waylore.city import ROAD_CLASSES, Access, City
from waylore.errors import InputError
from waylore.routing.graph import TurnGraph, build_graph, list_turns


class CostParameters(NamedTuple):
    """The parameters for one profile. The defaults are for a car."""

    radius_m: float = 75.0
    """Roads farther from a fix are not candidates for it."""
    spacing_m: float = 25.0
    """The least distance between key fixes. Closer fixes have correlated errors and add little."""
    beam_m: float = 190.0
    """States that cost this much more than the best are pruned."""
    break_mps: float = 10.0
    """How fast the cost of a break grows with the time between fixes."""
    u_turn_m: float = 90.0
    right_angle_m: float = 22.0
    banned_turn_m: float = 150.0
    wrong_way_factor: float = 4.0
    wrong_way_m: float = 130.0
    """For entering a one-way street against its direction. Above `beam_m` it is always pruned."""
    spike_mps: float = 20.0
    """A fix that is reached and left above this speed, out and straight back, is an outlier."""
    top_speed_mps: float = 55.0


COSTS = {
    "car": CostParameters(),
    "bike": CostParameters(
        spacing_m=20.0,
        break_mps=4.0,
        u_turn_m=60.0,
        right_angle_m=15.0,
        banned_turn_m=30.0,
        wrong_way_factor=1.3,
        wrong_way_m=10.0,
        spike_mps=10.0,
        top_speed_mps=22.0,
    ),
    "foot": CostParameters(
        break_mps=1.5,
        u_turn_m=60.0,
        right_angle_m=15.0,
        spike_mps=5.0,
        top_speed_mps=8.0,
    ),
}

OUTLIER_NATS = 6.0
"""The emission cost of a fix that is an outlier or off the network."""
UNMATCHED_FACTOR = 2.5
"""The transition cost per metre to such a fix. It must exceed the circuity of real routes."""
BIAS_M = 25.0
"""The largest lasting offset from the road that GPS drift or a shifted map can explain."""
_BREAK_M = 300.0
_RESTRICTED_FACTOR = 1.5
_PRIOR_SIGMA_M = 6.0
_MIN_SIGMA_M = 4.0
SPARSE_M = 200.0
"""A track with a greater mean gap is sparse: its fixes cannot show wrong-way driving."""
WAYPOINT_SIGMA_M = 30.0
"""The noise of a sparse track without times, whose points were probably placed by hand."""

# Cost per metre by road class: between two fixes, drivers prefer major roads.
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


class RoutePreferences(NamedTuple):
    """What a fleet prefers on one city's roads, as changes to the matcher's own costs.

    Costs are in metres. A segment costs its length, times a factor for its class and access (0.85
    for a motorway, 1.15 for a local street), times `segment_factor`. A turn costs 22 m for a right
    angle and 90 m for a U-turn, plus `turn_cost_m`. One nat is `metres_per_nat` metres: 42 between
    fixes over 260 m apart, falling to 16 between close ones.

    A route competes with skipping a fix or leaving the map, which cost 2.5 for each metre of
    straight line and more. So keep the cost of the usual routes near their length: a factor of
    about 1 and little turn cost on them, more elsewhere. Factors below 1 slow the search.
    Factors of 1 and turn costs of 0 change nothing.
    """

    segment_factor: Floats
    """For each segment of the city; positive."""
    turn_cost_m: Floats
    """For each turn, in the order of `list_turns`; not negative."""
    speed_mps: Floats | None = None
    """Each segment's usual speed, waits included. It replaces the free-flow speed in dividing the
    time between two fixes among the segments."""


def check_preferences(preferences: RoutePreferences, city: City) -> None:
    """Raise an `InputError` unless the preferences fit this city and are in range."""
    sizes = len(city), len(city.derived(list_turns).source), len(city)
    for name, values, size in zip(preferences._fields, preferences, sizes, strict=True):
        if values is None:
            continue
        if np.shape(values) != (size,):
            raise InputError(f"`{name}` has {np.size(values):,} values; this city needs {size:,}.")
        may_be_zero = name == "turn_cost_m"
        if not np.all(np.isfinite(values) & (values >= 0 if may_be_zero else values > 0)):
            wanted = "not negative" if may_be_zero else "positive"
            raise InputError(f"`{name}` must be finite and {wanted}.")


def _segment_factors(city: City, costs: CostParameters) -> Floats:
    network = city.network
    factor = np.array([1, _RESTRICTED_FACTOR, costs.wrong_way_factor])[network.access]
    if city.profile == "car":
        factor *= np.array([_CAR_FACTORS[name] for name in ROAD_CLASSES])[network.road_class]
    return np.asarray(factor)


def matching_graph(
    city: City, costs: CostParameters, preferences: RoutePreferences | None = None
) -> TurnGraph:
    """The graph of transition costs. Nothing is forbidden: drivers break rules, and maps change."""
    network, turns = city.network, city.derived(list_turns)
    wrong_way = network.access == Access.WRONG_WAY
    segment_m = network.length_m * _segment_factors(city, costs)
    bend = np.maximum(np.abs(turns.angle_rad) / (np.pi / 2) - 0.2, 0) / 0.8
    turn_m = costs.right_angle_m * bend**1.5
    u_turn_m = np.where(turns.choices > 0, costs.u_turn_m, costs.u_turn_m / 2)
    turn_m = np.where(turns.reverses, u_turn_m, turn_m) + costs.banned_turn_m * turns.banned
    turn_m += costs.wrong_way_m * (wrong_way[turns.target] & ~wrong_way[turns.source])
    if preferences is not None:
        segment_m, turn_m = segment_m * preferences.segment_factor, turn_m + preferences.turn_cost_m
    return build_graph(city, segment_m, turn_m)


def sparse_graph(
    city: City, costs: CostParameters, preferences: RoutePreferences | None = None
) -> TurnGraph:
    """The graph for sparse tracks, in which driving the wrong way costs more."""
    return matching_graph(city, costs._replace(wrong_way_m=4 * costs.wrong_way_m), preferences)


def entry_costs(city: City, costs: CostParameters) -> Floats:
    """The cost of starting on each segment, at the beginning of a part or after a U-turn."""
    factor = _segment_factors(city, costs)
    against = factor > 1.2 * factor[np.arange(len(city)) ^ 1]  # on a one-way street
    return np.where(against, costs.wrong_way_m, costs.spacing_m * np.maximum(factor - 1.2, 0))


@lean_kernel
def metres_per_nat(gap_m: float) -> float:
    """The scale of the transition distribution, which grows with the gap between two fixes."""
    return min(16 + 0.1 * gap_m, 42.0)


@lean_kernel
def gps_sigma_m(total_m: float, fixes: int) -> float:
    """Estimate GPS noise from the summed distance of some fixes to their nearest roads."""
    return max((total_m + 4 * _PRIOR_SIGMA_M) / (fixes + 4), _MIN_SIGMA_M)


@lean_kernel
def emission_nats(sigmas: float) -> float:
    """The emission cost: Student's t with five degrees of freedom, for urban GPS's heavy tails."""
    return 3.0 * math.log(1 + 0.2 * sigmas * sigmas)


@lean_kernel
def error_correlation(gap_m: float) -> float:
    """The share of an emission cost that is discounted if the previous fix had it too.

    GPS error is autocorrelated and maps may be shifted, so repeated errors are weak evidence.
    """
    return 1 / (1 + gap_m / 200)


@lean_kernel
def break_cost(costs: CostParameters, gap_m: float, gap_s: float) -> float:
    """The cost of a break between two fixes. It bounds the search, so it grows with time."""
    unmatched_m = UNMATCHED_FACTOR * gap_m
    if math.isnan(gap_s):
        return _BREAK_M + unmatched_m + min(gap_m * gap_m / 20, 5000.0)
    # A detour that needs a far higher speed than the fixes show means a road missing from the map.
    drivable_m = max(0.45 * costs.top_speed_mps * gap_s - gap_m, unmatched_m + 150)
    return _BREAK_M + min(unmatched_m + costs.break_mps * min(gap_s, 300.0), drivable_m)
