"""Contextual views: what lies within theta of a scene, one kind to a picture.

A new one is a class here, which a task then lists among its layers.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, ClassVar, NamedTuple

import numpy as np
import shapely

from waylore.arrays import Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.grid import nearest_roads
from waylore.city.route_shape import signals_passed, turns_rad
from waylore.city.routes import Routes
from waylore.city.routing import SNAP_M
from waylore.drawing import Nearby
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.wording import counted, metres, named
from waylore.geometry import distance_m, mercator

_TURN_RAD = np.radians(50)
_LISTED = 3
_BESIDE_M = 30.0
_END_M = 150.0


class Context(NamedTuple):
    """A scene's course, and what is within theta of it."""

    city: City
    course: Course
    near: Nearby
    whole: bool


class Layer(ABC):
    """One kind of surroundings."""

    name: ClassVar[str]
    title: ClassVar[str]

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        """The arguments of `draw` that show it. With nothing to show, it gets no picture."""
        return {}

    @abstractmethod
    def describe(self, context: Context) -> list[str]:
        """Clauses, the most needed first. Text from the map goes through `named`."""


class Roads(Layer):
    """The roads driven, and those around them."""

    name, title = "road", "roads"

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"pieces": near.pieces}

    def describe(self, context: Context) -> list[str]:
        city, route = context.city, context.course.route
        recorded = [] if context.course.drawn_on_route else _beside_roads(city, context.course)
        if route is None or not route.length_m[0]:
            return recorded
        network, share = city.network, route.metres / route.length_m[0]
        classes = _classes(network.road_class[route.segment], share)
        turns = int(np.sum(np.abs(turns_rad(city, route)) > _TURN_RAD))
        free_flow_kmh = 3.6 / np.sum(share / network.speed_mps[route.segment])
        shape = f"{counted(turns, 'turn')}, {counted(len(share) - 1, 'junction')}"
        clauses = [classes, f"{shape}, free flow {free_flow_kmh:.0f} km/h"]
        if recorded:
            breaks = f", {counted(route.parts[0] - 1, 'break')}" if route.parts[0] > 1 else ""
            clauses = [
                recorded[0],
                f"matched route {metres(route.length_m[0])}{breaks}",
                clauses[0],
            ]
        names = _streets(city, route)
        return [*clauses, f"along {', '.join(names)}"] if names else clauses


class Places(Layer):
    """Points of interest."""

    name, title = "poi", "places"

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"pois": near.pois}

    def describe(self, context: Context) -> list[str]:
        if not len(context.near.pois):
            return []
        pois = context.city.pois[context.near.pois]
        kinds = Counter(pois["category"].drop_nulls()).most_common(_LISTED)
        clauses = [f"{len(pois)} nearby", ", ".join(f"{n} {named(kind)}" for kind, n in kinds)]
        if not context.whole:
            return clauses
        line, known, at_ends = context.course.line, pois.drop_nulls("name"), []
        for point, label in ((-1, "the last point"), (0, "the start")):
            away_m = distance_m(
                known["lon"].to_numpy(), known["lat"].to_numpy(), line.lon[point], line.lat[point]
            )
            rows = np.argsort(away_m, kind="stable")[:_LISTED]
            places = known[rows[away_m[rows] <= _END_M]].select("name", "category").rows()
            listed = [f"{named(name)} ({named(kind or 'place')})" for name, kind in places]
            at_ends += [f"at {label} {', '.join(listed)}"] if listed else []
        return [clauses[0], *at_ends, clauses[1]]


class Signals(Layer):
    """Traffic signals."""

    name, title = "signal", "traffic signals"

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"signals": near.signals}

    def describe(self, context: Context) -> list[str]:
        route = context.course.route
        if route is None:
            return [f"{len(context.near.signals)} nearby"]
        return [f"{signals_passed(context.city, route).sum():.0f} on the route"]


class Transit(Layer):
    """Railways and bus stops. Railways are on every picture, so this has none of its own."""

    name, title = "transit", "transit"

    def describe(self, context: Context) -> list[str]:
        course, (rail, stops) = context.course, context.city.derived(_transit)
        fixes = shapely.points(*mercator(course.lon, course.lat))
        reach = _BESIDE_M / np.cos(np.radians(course.lat))
        on_rail = len(np.unique(rail.query(fixes, "dwithin", reach)[0])) / len(fixes)
        passed = len(np.unique(stops.query(fixes, "dwithin", reach)[1]))
        return [f"{on_rail:.0%} of fixes by a railway, {counted(passed, 'bus stop')} passed"]


LAYERS: dict[str, Layer] = {
    layer.name: layer for layer in (Roads(), Places(), Signals(), Transit())
}


def _classes(road_class: Ints, share: Floats) -> str:
    totals = np.bincount(road_class, share)
    order = np.argsort(-totals, kind="stable")[:_LISTED]
    return ", ".join(f"{totals[n]:.0%} {ROAD_CLASSES[n]}" for n in order if totals[n] >= 0.05)


def _beside_roads(city: City, course: Course) -> list[str]:
    """How a track that is shown as recorded lies against the roads."""
    nearest = nearest_roads(city, course.lon, course.lat, SNAP_M)
    beside, worst = nearest.distance_m <= _BESIDE_M, int(nearest.distance_m.argmax())
    if beside.all():
        fit = f"all fixes within {metres(_BESIDE_M)} of a road"
    else:
        away_m = nearest.distance_m[worst]
        away = metres(away_m) if away_m < SNAP_M else f"over {metres(SNAP_M)}"
        fit = f"{np.sum(~beside)} fixes off the roads, fix {course.first + worst} by {away}"
    road_class = city.network.road_class[2 * nearest.piece[beside]]
    classes = _classes(road_class, np.full(len(road_class), 1 / len(beside)))
    return [fit, classes] if classes else [fit]


def _streets(city: City, route: Routes) -> list[str]:
    """The longest few, in the order driven."""
    lengths_m: Counter[str] = Counter()
    names = city.pieces["name"].gather(route.segment >> 1)
    for name, length_m in zip(names, route.metres.round().astype(int).tolist(), strict=True):
        if name:
            lengths_m[name] += length_m
    longest = dict(lengths_m.most_common(_LISTED))
    return [named(name) for name in lengths_m if name in longest]


def _transit(city: City) -> tuple[Any, Any]:
    rail = shapely.from_wkb(city.rail["geometry"].to_numpy())
    rail = shapely.transform(rail, mercator, interleaved=False)
    stops = city.stops.filter(kind="bus")
    places = shapely.points(*mercator(stops["lon"].to_numpy(), stops["lat"].to_numpy()))
    return shapely.STRtree(rail), shapely.STRtree(places)
