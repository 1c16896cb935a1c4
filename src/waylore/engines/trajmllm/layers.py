"""Contextual views: what lies within theta of a trajectory, one kind to a picture.

To add one, write a class here, list it in `LAYERS`, and name it in a task template's `layers`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m, mercator
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, signals_passed, turns_rad
from waylore.city.spatial_index import nearest_roads
from waylore.drawing import Mark, Nearby
from waylore.drawing.labels import LANDMARKS, poi_ranks
from waylore.engines.trajmllm.prompt import metres, quoted_name, with_count
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.routing.snapping import SNAP_M

TURN_RAD = np.radians(50)
_LISTED = 3
_BESIDE_M = 30.0
_END_M = 150.0


class LayerContext(NamedTuple):
    """The whole trip or a stretch of it, and what is within theta of that."""

    city: City
    trajectory: Trajectory
    near: Nearby
    whole: bool


class Layer(ABC):
    """One kind of surroundings."""

    name: ClassVar[str]
    title: ClassVar[str]
    shows_candidates: ClassVar[bool] = False

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        """The arguments of `draw` that show it. With nothing to show, it gets no picture."""
        return {}

    @abstractmethod
    def describe(self, context: LayerContext) -> list[str]:
        """Clauses, the most important first. Text from the map goes through `quoted_name`."""

    def describe_candidates(self, city: City, near: Nearby, marks: Sequence[Mark]) -> list[str]:
        """Clauses on what is near candidate destinations, if `shows_candidates`."""
        return []


class RoadLayer(Layer):
    """The roads driven, and those around them."""

    name, title = "road", "roads"

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"pieces": near.pieces}

    def describe(self, context: LayerContext) -> list[str]:
        city, trajectory, route = context.city, context.trajectory, context.trajectory.route
        recorded = [] if trajectory.drawn_on_route else _describe_fit(city, trajectory)
        if route is None or not route.length_m[0]:
            return recorded
        network, share = city.network, route.metres / route.length_m[0]
        classes = _classes(network.road_class[route.segment], share)
        turns = int(np.sum(np.abs(turns_rad(city, route)) > TURN_RAD))
        free_flow_kmh = 3.6 / np.sum(share / network.speed_mps[route.segment])
        shape = f"{with_count(turns, 'turn')}, {with_count(len(share) - 1, 'junction')}"
        clauses = [classes, f"{shape}, free flow {free_flow_kmh:.0f} km/h"]
        if recorded:
            breaks = f", {with_count(route.parts[0] - 1, 'break')}" if route.parts[0] > 1 else ""
            matched = f"matched route {metres(route.length_m[0])}{breaks}"
            clauses = [recorded[0], matched, classes]
        names = _streets(city, route)
        return [*clauses, f"along {', '.join(names)}"] if names else clauses


class PoiLayer(Layer):
    """Points of interest."""

    name, title = "poi", "places"
    shows_candidates = True

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"pois": near.pois}

    def describe(self, context: LayerContext) -> list[str]:
        if not len(context.near.pois):
            return []
        pois = context.city.pois[context.near.pois]
        kinds = Counter(pois["category"].drop_nulls()).most_common(_LISTED)
        clauses = [
            f"{len(pois)} nearby",
            ", ".join(f"{n} {quoted_name(kind)}" for kind, n in kinds),
        ]
        if not context.whole:
            return clauses
        line, known, at_ends = context.trajectory.line, _ranked_pois(context.city, context.near), []
        for point, label in ((-1, "the last point"), (0, "the start")):
            away_m = _away_m(known, line.lon[point], line.lat[point])
            rows = np.flatnonzero(away_m <= _END_M)
            rows = rows[np.lexsort((away_m[rows], known["rank"].to_numpy()[rows]))][:_LISTED]
            listed = [_place(place) for place in known[rows].iter_rows(named=True)]
            at_ends += [f"at {label} {', '.join(listed)}"] if listed else []
        return [clauses[0], *at_ends, clauses[1]]

    def describe_candidates(self, city: City, near: Nearby, marks: Sequence[Mark]) -> list[str]:
        places, best = pl.DataFrame(marks), dict[str, str]()
        landmarks = _ranked_pois(city, near).filter(pl.col("rank") < len(LANDMARKS))
        for place in landmarks.sort("rank", maintain_order=True).iter_rows(named=True):
            nearest = marks[int(_away_m(places, place["lon"], place["lat"]).argmin())]
            best.setdefault(nearest.label, f"by {nearest.label} {_place(place)}")
        return list(best.values())[: 2 * _LISTED]


class SignalLayer(Layer):
    """Traffic signals."""

    name, title = "signal", "traffic signals"

    def drawn(self, near: Nearby) -> dict[str, Ints]:
        return {"signals": near.signals}

    def describe(self, context: LayerContext) -> list[str]:
        route = context.trajectory.route
        if route is None:
            return [f"{len(context.near.signals)} nearby"]
        return [f"{signals_passed(context.city, route).sum():.0f} on the route"]


class TransitLayer(Layer):
    """Railways and bus stops. Railways are on every picture, so this has none of its own."""

    name, title = "transit", "transit"

    def describe(self, context: LayerContext) -> list[str]:
        trajectory, (rail, stops) = context.trajectory, context.city.derived(_transit_indexes)
        fixes = shapely.points(*mercator(trajectory.lon, trajectory.lat))
        reach = _BESIDE_M / np.cos(np.radians(trajectory.lat))
        on_rail = len(np.unique(rail.query(fixes, "dwithin", reach)[0])) / len(fixes)
        passed = len(np.unique(stops.query(fixes, "dwithin", reach)[1]))
        return [f"{on_rail:.0%} of fixes by a railway, {with_count(passed, 'bus stop')} passed"]


LAYERS: dict[str, Layer] = {
    layer.name: layer for layer in (RoadLayer(), PoiLayer(), SignalLayer(), TransitLayer())
}


def _ranked_pois(city: City, near: Nearby) -> pl.DataFrame:
    """The nearby places that have a name, with a `rank` that is low for a landmark."""
    rank = city.derived(poi_ranks)[near.pois]
    return city.pois[near.pois].with_columns(rank=rank).drop_nulls("name")


def _away_m(places: pl.DataFrame, lon: Any, lat: Any) -> Floats:
    return distance_m(places["lon"].to_numpy(), places["lat"].to_numpy(), lon, lat)


def _place(place: dict[str, Any]) -> str:
    return f"{quoted_name(place['name'])} ({quoted_name(place['category'] or 'place')})"


def _classes(road_class: Ints, share: Floats) -> str:
    totals = np.bincount(road_class, share)
    order = np.argsort(-totals, kind="stable")[:_LISTED]
    return ", ".join(f"{totals[n]:.0%} {ROAD_CLASSES[n]}" for n in order if totals[n] >= 0.05)


def _describe_fit(city: City, trajectory: Trajectory) -> list[str]:
    """Clauses on how far a raw track is from the roads, and on their classes."""
    nearest = nearest_roads(city, trajectory.lon, trajectory.lat, SNAP_M)
    beside, worst = nearest.distance_m <= _BESIDE_M, int(nearest.distance_m.argmax())
    if beside.all():
        fit = f"all fixes within {metres(_BESIDE_M)} of a road"
    else:
        away_m = nearest.distance_m[worst]
        away = metres(away_m) if away_m < SNAP_M else f"over {metres(SNAP_M)}"
        fit = f"{np.sum(~beside)} of {len(beside)} fixes off the roads, at worst by {away}"
        fit += f" (fix {trajectory.first + worst})"
    road_class = city.network.road_class[2 * nearest.piece[beside]]
    classes = _classes(road_class, np.full(len(road_class), 1 / len(beside)))
    return [fit, classes] if classes else [fit]


def _streets(city: City, route: Routes) -> list[str]:
    """The names of the longest few streets, in the order driven."""
    lengths_m: Counter[str] = Counter()
    names = city.pieces["name"].gather(route.segment >> 1)
    for name, length_m in zip(names, route.metres.round().astype(int).tolist(), strict=True):
        if name:
            lengths_m[name] += length_m
    longest = dict(lengths_m.most_common(_LISTED))
    return [quoted_name(name) for name in lengths_m if name in longest]


def _transit_indexes(city: City) -> tuple[Any, Any]:
    rail = shapely.from_wkb(city.rail["geometry"].to_numpy())
    rail = shapely.transform(rail, mercator, interleaved=False)
    stops = city.stops.filter(kind="bus")
    places = shapely.points(*mercator(stops["lon"].to_numpy(), stops["lat"].to_numpy()))
    return shapely.STRtree(rail), shapely.STRtree(places)
