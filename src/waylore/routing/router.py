"""The fastest legal routes between points, by any travel times."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map
from waylore.city.model import City
from waylore.city.routes import ROW, Routes
from waylore.errors import InputError
from waylore.routing.graph import list_turns
from waylore.routing.hierarchy import DOWN, INFINITE, UP, build_hierarchy, customise
from waylore.routing.legal import build_legal_graph
from waylore.routing.queries import (
    UNITS_PER_S,
    Costs,
    TreeSearch,
    WeightedGraph,
    new_tree_search,
    route_pairs,
)
from waylore.routing.snapping import LonLat, SnappedPoints, snap

_CLOSED_FROM_S = 1e8
_TIE_BREAKER_BITS = 19
"""A tie-breaker is at most 0.12 ms."""
_BATCH_PAIRS = 512
_BATCH_ROWS = 100_000

Points: TypeAlias = LonLat | SnappedPoints
"""Longitudes and latitudes, which are snapped within `SNAP_M`, or the result of `snap`."""


class TurnTimes(NamedTuple):
    """The seconds for each kind of turn at a junction that offers a choice, and for a U-turn.

    Left and right are for a right angle. They grow with the angle, from `straight_s` at none.
    """

    straight_s: float = 0.0
    right_s: float = 4.0
    left_s: float = 4.0
    u_turn_s: float = 40.0

    def by_turn(self, city: City) -> Floats:
        """The seconds for each turn of `list_turns`."""
        turns = city.derived(list_turns)
        extra_s = np.where(turns.angle_rad > 0, self.right_s, self.left_s) - self.straight_s
        seconds = np.maximum(self.straight_s + extra_s * np.abs(turns.angle_rad) / (np.pi / 2), 0)
        return np.where(turns.reverses, self.u_turn_s, np.where(turns.choices > 1, seconds, 0))


@dataclass(frozen=True, eq=False, repr=False)
class Router:
    """A city's hierarchy, customised with one set of travel times. Threads may share it."""

    city: City
    graph: WeightedGraph

    def snapped(self, points: Points, jobs: int | None = None) -> SnappedPoints:
        """The points on this router's roads."""
        if not isinstance(points, SnappedPoints):
            return snap(self.city, points, jobs=jobs)
        if _has_foreign_place(self.graph.legal.first_node, points.places):
            raise InputError("The points were snapped to another city than the router's.")
        return points


@lean_kernel
def _has_foreign_place(first_node: Ints, places: Array) -> bool:
    """Whether any lies on a closed segment, or on one beyond the city's."""
    for point in places:
        for place in point:
            segment = place.segment
            if segment + 1 >= len(first_node) or (
                segment >= 0 and first_node[segment] == first_node[segment + 1]
            ):
                return True
    return False


class _Workspace(NamedTuple):
    """One thread's memory for routes. It grows with the map, so it is kept for the next query."""

    searches: tuple[TreeSearch, TreeSearch]
    rows: Array
    stack: Ints

    @classmethod
    def borrow(cls, router: Router) -> "_Workspace":
        try:
            return router.city.derived(_spare_workspaces).pop()
        except IndexError:
            graph, nodes = router.graph, len(router.graph.hierarchy.rank)
            searches = new_tree_search(graph, UP), new_tree_search(graph, DOWN)
            return cls(searches, np.empty(nodes + _BATCH_ROWS, ROW), np.empty(nodes, np.int32))


def _spare_workspaces(_: City) -> list[_Workspace]:
    return []


@dataclass(frozen=True, eq=False)
class FastestRoutes(Routes):
    """Routes with their times."""

    seconds: Floats
    """Each route's time by the router's segment and turn times; infinite if there is no route."""


def build_router(
    city: City, seconds: Floats | None = None, turn_s: TurnTimes | Floats | None = None
) -> Router:
    """Build a router from each segment's travel time, which is free flow by default.

    `turn_s` gives the time for each kind of turn, or for each turn of `list_turns`. An infinite
    time closes a segment or a turn. The first router of a city also builds the hierarchy.
    """
    network, legal = city.network, city.derived(build_legal_graph)
    if seconds is None:
        seconds = network.length_m / network.speed_mps
    if turn_s is None or isinstance(turn_s, TurnTimes):
        turn_s = (turn_s or TurnTimes()).by_turn(city)
    costs = Costs(
        _weights(seconds, len(city), "seconds"),
        *city.derived(_fixed_costs),
        _weights(turn_s, len(city.derived(list_turns).source), "turn_s")[legal.turn],
    )
    hierarchy, driven = city.derived(build_hierarchy), legal.segment[legal.source]
    whole = np.minimum(costs.segment + costs.tie_breaker, INFINITE)
    link_weight = np.minimum(whole[driven] + costs.turn, INFINITE)
    metric = customise(hierarchy, link_weight, costs.length_m[driven])
    return Router(city, WeightedGraph(legal, hierarchy, costs, metric))


def fastest_routes(
    router: Router, origins: Points, destinations: Points, *, jobs: int | None = None
) -> FastestRoutes:
    """A route from each origin to its destination; an empty one where there is none."""
    starts, ends = router.snapped(origins, jobs).places, router.snapped(destinations, jobs).places
    if len(starts) != len(ends):
        raise InputError(f"There are {len(starts)} origins but {len(ends)} destinations.")
    graph = router.graph
    counts, seconds = np.zeros(len(starts), np.int64), np.full(len(starts), np.inf)

    def route_batch(first: int) -> Routes:
        searches, rows, stack = workspace = _Workspace.borrow(router)
        parts: list[Routes] = []
        last = min(first + _BATCH_PAIRS, len(starts))
        while first < last or not parts:
            rest = slice(first, last)
            pairs, found = (starts[rest], ends[rest]), (counts[rest], seconds[rest])
            done, used = route_pairs(graph, searches, pairs, found, rows, stack)
            parts.append(Routes.of_rows(counts[first : first + done], rows[:used]))
            first += done
        router.city.derived(_spare_workspaces).append(workspace)
        return Routes.join(parts)

    batches = range(0, max(len(starts), 1), _BATCH_PAIRS)
    routes = Routes.join(thread_map(route_batch, batches, jobs or JOBS.get()))
    return FastestRoutes(
        routes.offsets, routes.segment, routes.from_m, routes.to_m, routes.part, seconds
    )


def _weights(seconds: Floats, count: int, name: str) -> Ints:
    seconds = np.asarray(seconds, np.float64)
    if seconds.shape != (count,) or not np.all(seconds >= 0):
        raise InputError(f"`{name}=` must hold {count:,} times, none of them negative or NaN.")
    weights = (np.minimum(seconds, _CLOSED_FROM_S) * UNITS_PER_S).astype(np.int64)
    return np.where(seconds < _CLOSED_FROM_S, weights, INFINITE)


def _fixed_costs(city: City) -> tuple[Ints, Floats]:
    """Each segment's tie-breaker and length.

    Of two routes with equal times, the hierarchy would take the one that its order favours, and
    the order depends on the crop. A hash of each segment's id makes the times differ.
    """
    mixed = city.network.segment_id.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> 31) * np.uint64(0x9E3779B97F4A7C15)
    tie_breaker = (mixed >> 64 - _TIE_BREAKER_BITS).astype(np.int32) + 1
    return tie_breaker, city.network.length_m.astype(np.float32)
