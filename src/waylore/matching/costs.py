"""The emission and transition costs of the hidden Markov model.

Every cost is in metres: the extra route length that is as unlikely as the event. Divided by
`metres_per_nat`, a cost is a negative log probability.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore._core.jit import lean_kernel
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.model import SegmentFlag
from waylore.errors import InputError
from waylore.matching.search import SearchGraph, build_graph
from waylore.routing.graph import list_turns


class CostParameters(NamedTuple):
    """The parameters for one profile. The defaults are for a car."""

    radius_m: float = 75.0
    """Roads farther from a fix are not candidates for it."""
    spacing_m: float = 25.0
    """The least distance between key fixes. Closer fixes have correlated errors and add little."""
    beam_m: float = 190.0
    """States that cost this much more than the best are pruned."""
    candidate_m: float = 250.0
    """A road whose emission costs this much more than the nearest one's is no candidate."""
    sparse_beam_m: float = 110.0
    beam_per_m: float = 0.07
    """A sparse track's beam begins narrower and widens with the gap, as costs grow less certain."""
    break_mps: float = 10.0
    """How fast the cost of a break grows with the time between fixes."""
    u_turn_m: float = 90.0
    right_angle_m: float = 22.0
    dense_right_angle_m: float = 15.0
    """Less, since dense fixes show the turns."""
    banned_turn_m: float = 150.0
    wrong_way_factor: float = 4.0
    wrong_way_m: float = 130.0
    """For entering a one-way street against its direction. Above `beam_m` it is always pruned."""
    spike_mps: float = 20.0
    """A fix that is reached and left above this speed, out and straight back, is an outlier."""
    top_speed_mps: float = 55.0
    turnaround_m: float = 10.0
    """Replaces `u_turn_m` at a stop in a dead end."""
    haste_factor: float = 1.0
    """For each metre of a route beyond what the elapsed time allows."""
    apex_m: float = 20.0
    """An excursion from the line between two key fixes gets a key fix if it is this long."""


COSTS = {
    "car": CostParameters(),
    "bus": CostParameters(),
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
TURN_BACK_S = 20.0
"""Between fixes this far apart, a vehicle can turn back and keep its speed."""
_BREAK_M = 300.0
_USUAL_CIRCUITY = 1.5
_RESTRICTED_FACTOR = 1.5
_BUS_LANE_FACTOR = 1.25  # taxis use them, and buses are often matched as cars
_CONNECTOR_FACTOR = 1.02
_ORDINARY_FACTOR = 1.2
_BOARDING_M = 100.0
_DEAD_END_PIECES = 3
DENSE, SPARSE, SILENT = 0, 1, 2
"""The kinds of step between key fixes. In a silent one, fixes that were due did not come."""
SILENT_FACTOR = 0.7
"""On the cost of a tunnel or a ferry in a silent step, since either explains the silence."""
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

_SEGMENT = np.dtype(
    [
        ("length_m", "f4"),
        ("free_flow_mps", "f4"),
        ("usual_mps", "f4"),
        ("entry_cost", "f4"),  # for starting on it, at the beginning of a part or after a U-turn
        ("surcharge", "f4"),  # its cost per metre above a local street's, if it is a minor road
        ("covered", "?"),
        ("ferry", "?"),
        ("unusual", "?"),  # a service road, a restricted one, or the wrong way
        ("dead_end", "?"),  # part of a street with no other way out
    ],
    align=True,
)


class RoutePreferences(NamedTuple):
    """What a fleet prefers on one city's roads, as changes to the matcher's own costs.

    Costs are in metres. A segment costs its length, times a factor for its class and access (0.85
    for a motorway, 1.15 for a local street), times `segment_factor`. A turn costs 22 m for a right
    angle (15 m in a dense track) and 90 m for a U-turn, plus `turn_cost_m`. One nat is
    `metres_per_nat` metres: 42 between fixes over 260 m apart, falling to 16 between close ones.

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
    """The cost of a metre of each segment."""
    network = city.network
    factor = np.array([1, _RESTRICTED_FACTOR, costs.wrong_way_factor])[network.access]
    for_buses = city.flagged(SegmentFlag.BUS_ONLY) & (network.access == Access.RESTRICTED)
    factor[for_buses] = _BUS_LANE_FACTOR
    if city.profile in ("car", "bus"):
        by_class = np.array([_CAR_FACTORS[name] for name in ROAD_CLASSES])[network.road_class]
        # A ferry or a busway has the class of a minor road, but is a main route for its users.
        factor *= np.where(city.flagged(SegmentFlag.FERRY | SegmentFlag.BUS_ONLY), 1, by_class)
    return np.asarray(factor * np.where(city.flagged(SegmentFlag.CONNECTOR), _CONNECTOR_FACTOR, 1))


def matching_graphs(
    city: City, costs: CostParameters, preferences: RoutePreferences | None
) -> tuple[SearchGraph, SearchGraph, SearchGraph]:
    """The transition costs for DENSE, SPARSE and SILENT steps.

    Nothing is forbidden: drivers break rules, and maps change.
    """
    network, turns = city.network, city.derived(list_turns)
    per_m = _segment_factors(city, costs)
    bend = np.maximum(np.abs(turns.angle_rad) / (np.pi / 2) - 0.2, 0) / 0.8
    right_angles = bend**1.5 * ~turns.reverses
    u_turn_m = np.where(turns.choices > 0, costs.u_turn_m, costs.u_turn_m / 2)
    turn_m = u_turn_m * turns.reverses + costs.banned_turn_m * turns.banned
    wrong_way, ferry = network.access == Access.WRONG_WAY, city.flagged(SegmentFlag.FERRY)
    turn_m += _BOARDING_M * (ferry[turns.target] & ~ferry[turns.source])
    entering_m = costs.wrong_way_m * (wrong_way[turns.target] & ~wrong_way[turns.source])
    if preferences is not None:
        per_m, turn_m = per_m * preferences.segment_factor, turn_m + preferences.turn_cost_m
    unseen = np.where(city.flagged(SegmentFlag.COVERED | SegmentFlag.FERRY), SILENT_FACTOR, 1)
    dense_m = turn_m + costs.dense_right_angle_m * right_angles + entering_m
    sparse_m = turn_m + costs.right_angle_m * right_angles + 4 * entering_m
    return (
        build_graph(city, per_m, dense_m, costs.banned_turn_m),
        build_graph(city, per_m, sparse_m, costs.banned_turn_m),
        build_graph(city, per_m * unseen, sparse_m, costs.banned_turn_m),
    )


def describe_segments(
    city: City, costs: CostParameters, preferences: RoutePreferences | None
) -> Array:
    """What the kernels need to know about each segment, as `_SEGMENT` records."""
    network, turns = city.network, city.derived(list_turns)
    factor, wrong_way = _segment_factors(city, costs), network.access == Access.WRONG_WAY
    segments = np.empty(len(city), _SEGMENT)
    segments["length_m"] = network.length_m
    segments["free_flow_mps"] = segments["usual_mps"] = network.speed_mps
    if preferences is not None and preferences.speed_mps is not None:
        segments["usual_mps"] = preferences.speed_mps
    unusual = np.maximum(factor - _ORDINARY_FACTOR, 0)
    segments["entry_cost"] = np.where(wrong_way, costs.wrong_way_m, costs.spacing_m * unusual)
    segments["entry_cost"] += city.flagged(SegmentFlag.CONNECTOR)  # the road itself wins a tie
    segments["surcharge"] = np.where(wrong_way | (unusual == 0), 0, factor - _CAR_FACTORS["local"])
    segments["covered"] = city.flagged(SegmentFlag.COVERED)
    segments["ferry"] = city.flagged(SegmentFlag.FERRY)
    segments["unusual"] = unusual > 0
    dead_end = np.zeros(len(city), bool)
    for _ in range(_DEAD_END_PIECES):
        ways_on = ~turns.reverses & ~dead_end[turns.target]
        dead_end = np.bincount(turns.source, ways_on, len(city)) == 0
    segments["dead_end"] = dead_end.reshape(-1, 2).any(axis=1).repeat(2)
    return segments


@lean_kernel
def metres_per_nat(gap_m: float) -> float:
    """The scale of the transition distribution, which grows with the gap between two fixes."""
    return min(16 + 0.1 * gap_m, 42.0)


@lean_kernel
def beam_width_m(costs: CostParameters, gap_m: float, sparse: bool) -> float:
    """How much more than the best a state may cost before it is pruned."""
    return costs.sparse_beam_m + costs.beam_per_m * min(gap_m, 5000.0) if sparse else costs.beam_m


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


@lean_kernel
def side_trip_cost(costs: CostParameters, gap_m: float, gap_s: float) -> float:
    """The extra cost of skipping a fix on a road, if there was time to drive to it. Else 0."""
    if not gap_s > TURN_BACK_S:
        return 0.0
    spare_m = min(
        costs.break_mps * (min(gap_s, 300.0) - TURN_BACK_S), costs.spike_mps * gap_s - gap_m
    )
    return max(spare_m, 0.0)


@lean_kernel
def is_impossible_detour(costs: CostParameters, route_m: float, gap_m: float, gap_s: float) -> bool:
    """Whether a route is both indirect and too long for its time.

    A direct one is allowed at any speed at which the fixes are: the fault is then in the clock.
    """
    return route_m > max(costs.top_speed_mps * gap_s, _USUAL_CIRCUITY * gap_m + _BREAK_M)


@lean_kernel
def covered_nats(depth_m: float) -> float:
    """The cost of a fix this far inside a tunnel. It is small: some receivers dead-reckon."""
    return 1.5 * min(depth_m / 50, 1.0)


@lean_kernel
def heading_nats(cosine: float) -> float:
    """The cost of the angle between a reported heading and a segment: a von Mises with a floor."""
    return 4.0 * min(1 - cosine, 1.0)


@lean_kernel
def speeding_nats(reported_mps: float, free_flow_mps: float) -> float:
    """The cost of a reported speed that is far above a road's. 0 if none is reported."""
    excess_mps = reported_mps - 1.6 * free_flow_mps - 3
    return min(excess_mps / 4, 2.0) if excess_mps > 0 else 0.0
