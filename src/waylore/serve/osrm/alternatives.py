"""Alternative routes, each the fastest way through one place on a main road.

The conditions are those of Abraham, Delling, Goldberg and Werneck's "Alternative Routes in Road
Networks": a limited stretch, limited sharing, and local optimality around the via.
"""

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import Routes, locate
from waylore.serve.osrm.places import exactly_at
from waylore.tasks import OK
from waylore.workflows.planner import Journey, Planner

_MOST_STRETCH = 1.25
"""Of the time, over the fastest route's."""
_MOST_SHARED = 0.7
"""Of the length, with the routes already chosen."""
_LOCAL_SHARE = 0.15
"""So much of the length on each side of the via must be the fastest way between its ends."""
_VIAS, _TRIED_VIAS = 48, 10


def find_alternatives(
    planner: Planner, fastest: Journey, driver: str | None, count: int
) -> list[Journey]:
    """Up to `count` other routes between the places of a journey of one leg."""
    city, ends, departure = planner.city, fastest.places, fastest.departure
    taken, tried = np.zeros(len(city), bool), np.zeros(len(city), bool)
    taken[fastest.legs.segment] = True
    chosen: list[Routes] = []
    attempts = 0
    for via in _promising_vias(planner, fastest).tolist():
        if len(chosen) == count or attempts == _TRIED_VIAS:
            break
        if tried[via]:
            continue
        attempts += 1
        segment, offset_m = np.insert(ends.segment, 1, via), np.insert(ends.offset_m, 1, 0)
        if (legs := _legs_through(planner, segment, offset_m, departure)) is None:
            continue
        route = _joined(legs)
        tried[route.segment] = True
        is_new = route.metres[taken[route.segment]].sum() <= _MOST_SHARED * route.length_m[0]
        if is_new and _is_direct(planner, route, legs.offsets[1] - 1, departure):
            taken[route.segment] = True
            chosen.append(route)
    return _timed(planner, fastest, chosen, driver) if chosen else []


def main_roads(city: City) -> tuple[Ints, Floats, Floats]:
    """The open segments above local streets, or all if there are none, and where they start."""
    is_open = city.network.access == Access.OPEN
    is_main = is_open & (city.network.road_class < ROAD_CLASSES.index("local"))
    segment = np.flatnonzero(is_main if is_main.any() else is_open)
    return segment, *locate(city, segment, np.zeros(len(segment)))


def _promising_vias(planner: Planner, fastest: Journey) -> Ints:
    """Segments off the fastest route whose starts cost little more, the cheapest first."""
    ends, (segment, lon, lat) = fastest.places, planner.city.derived(main_roads)
    before_m, after_m = (distance_m(lon, lat, *end) for end in zip(ends.lon, ends.lat, strict=True))
    is_near = before_m + after_m < _MOST_STRETCH * fastest.distance_m
    is_midway = np.minimum(before_m, after_m) > np.maximum(before_m, after_m) / 3
    rows = np.flatnonzero(is_near & is_midway & ~np.isin(segment, fastest.legs.segment))
    if not len(rows):
        return rows
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _VIAS), dtype=int)]
    # The two ends are among the vias, so that the same tables time the fastest route.
    points = np.column_stack([np.append(ends.lon, lon[rows]), np.append(ends.lat, lat[rows])])
    places = exactly_at(np.append(ends.segment, segment[rows]), np.append(ends.offset_m, 0 * rows))
    start, end, departure = slice(0, 1), slice(1, 2), fastest.departure
    there = planner.table(points[start], points, departure, snapped=(places.take(start), places))
    on = planner.table(points, points[end], departure, snapped=(places, places.take(end)))
    seconds = there.seconds[0] + on.seconds[:, 0]
    order = np.argsort(seconds[2:])[: (seconds[2:] <= _MOST_STRETCH**1.5 * seconds[0]).sum()]
    return np.asarray(segment[rows[order]])


def _legs_through(
    planner: Planner, segment: Ints, offset_m: Floats, departure: float
) -> Routes | None:
    points = np.column_stack(locate(planner.city, segment, offset_m))
    journey = planner.route(points, departure, snapped=exactly_at(segment, offset_m))
    return journey.legs if journey.status == OK else None


def _joined(legs: Routes) -> Routes:
    """Two legs as one route. The first ends at the very start of a segment, so that row goes."""
    rows = np.delete(np.arange(len(legs.segment)), legs.offsets[1] - 1)
    stretch, part = (legs.from_m[rows], legs.to_m[rows]), np.zeros_like(legs.part[rows])
    return Routes(np.array([0, len(rows)]), legs.segment[rows], *stretch, part)


def _is_direct(planner: Planner, route: Routes, via_row: int, departure: float) -> bool:
    """Whether a route passes no junction twice, and makes no detour to reach its via."""
    junctions = planner.city.network.target[route.segment[:-1]]
    if len(np.unique(junctions)) < len(junctions):
        return False
    along_m = route.metres.cumsum()
    reach_m = along_m[via_row - 1] + _LOCAL_SHARE * along_m[-1] * np.array([-1, 1])
    rows = np.minimum(along_m.searchsorted(reach_m), len(along_m) - 1)
    offset_m = np.array([route.from_m[rows[0]], route.to_m[rows[1]]])
    direct = _legs_through(planner, route.segment[rows], offset_m, departure)
    return direct is not None and route.segment[via_row] in direct.segment


def _timed(
    planner: Planner, fastest: Journey, routes: list[Routes], driver: str | None
) -> list[Journey]:
    """The fastest route's time, scaled by how the model compares each route with it as driven."""
    base, *others = planner.time_routes(
        Routes.join([fastest.legs, *routes]), fastest.departure, driver
    )
    found = []
    for other in sorted(others, key=lambda one: one.seconds):
        if other.seconds <= _MOST_STRETCH * base.seconds and base.seconds > 0:
            ratio = other.seconds / base.seconds
            names = "seconds", "seconds_p10", "seconds_p90", "leg_s", "leg_p10", "leg_p90"
            times = {name: ratio * getattr(fastest, name) for name in names}
            found.append(
                other._replace(row_s=other.row_s * fastest.seconds / base.seconds, **times)
            )
    return found
