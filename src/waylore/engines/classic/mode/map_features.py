"""Features of the railways, stops and roads along a leg. Saved trees rely on their order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Floats
from waylore._core.geometry import METRES_PER_DEGREE, mercator
from waylore.city import City
from waylore.city.model import ROAD_CLASSES
from waylore.engines.classic.mode.features import FeatureColumns, LegMotion, quantiles, ratio
from waylore.tasks.legs import find_steps
from waylore.trips import Trips

_UNDER_OR_IN_STREETS = ["tram", "subway"]
_POINTS_APART_M = 15
_ON_RAIL_M = 35
_STOPS = (("station", "stations", 150), ("stop", "bus_stops", 35))
"""The name of each kind of stop, its layer, and the metres within which a halt is at one."""
_FARTHEST_M = 400
_ROAD_GROUPS = {"motorway": ["motorway"], "main": ["primary", "secondary"], "lesser": ["tertiary"]}
_ON_ROAD_M = 25
_ROAD_STEP_S = 15


def transit_layers(city: City | None) -> list[str]:
    """The kinds of rail and of stop that a map has."""
    return [] if city is None else list(city.derived(_build_index))


def transit_features(motion: LegMotion, city: City) -> FeatureColumns:
    """Shares and distances; each is NaN if the map has nothing of its kind."""
    trips, steps, index = motion.trips, motion.steps, city.derived(_build_index)
    lon, lat = trips.lon[steps.end], trips.lat[steps.end]
    moved_m = steps.metres * ~motion.halted
    starts, offsets = motion.runs()
    halt = motion.halted[starts]

    def share_of_way(distance_m: Floats, within_m: float) -> Floats:
        return ratio(steps.total(moved_m * _within(distance_m, within_m)), steps.total(moved_m))

    columns = {
        f"{layer}_share": share_of_way(_distance_m(index.get(layer), lon, lat), _ON_RAIL_M)
        for layer in ("railway", "street_rail")
    }
    columns["halts"] = ragged.sums(halt, offsets)
    for name, layer, within_m in _STOPS:
        tree = index.get(layer)
        distance_m = _distance_m(tree, lon, lat)
        served = _within(np.minimum.reduceat(distance_m, starts), within_m) * halt
        ends = [
            _distance_m(tree, at(trips.lon), at(trips.lat)) for at in (trips.at_start, trips.at_end)
        ]
        columns |= {
            f"{name}_way_share": share_of_way(distance_m, within_m),
            f"{name}_halt_share": ratio(ragged.sums(served, offsets), columns["halts"]),
            f"{name}_nearer_end_m": np.minimum(*ends),
            f"{name}_farther_end_m": np.maximum(*ends),
        }
    return columns


def road_features(legs: Trips, city: City) -> FeatureColumns:
    """The classes of road that a leg follows, and how far it keeps from roads, rails and stops."""
    steps = find_steps(legs, _ROAD_STEP_S)
    roads, transit = city.derived(_build_road_index), city.derived(_build_index)
    lon = np.concatenate([legs.at_start(legs.lon), legs.at_end(legs.lon), legs.lon[steps.end]])
    lat = np.concatenate([legs.at_start(legs.lat), legs.at_end(legs.lat), legs.lat[steps.end]])
    ends = 2 * len(legs)
    away = {name: _distance_m(roads.get(name), lon, lat) for name in (*_ROAD_GROUPS, "minor")}
    away["road"] = np.fmin.reduce(list(away.values()))
    columns = {
        f"{name}_share": ratio(
            steps.total(steps.metres * (metres[ends:] < _ON_ROAD_M)), steps.total(steps.metres)
        )
        for name, metres in away.items()
    }
    rails = (_distance_m(transit.get(layer), lon, lat) for layer in ("railway", "street_rail"))
    away["rail"], away["stop"] = np.fmin(*rails), _distance_m(transit.get("bus_stops"), lon, lat)
    for name in ("road", "rail", "stop"):
        at_ends, on_way = away[name][:ends].reshape(2, -1), away[name][ends:]
        columns |= quantiles(f"{name}_m", on_way, steps.metres, steps.offsets, [25, 50, 90])
        columns |= {f"{name}_least_m": at_ends.min(axis=0), f"{name}_most_m": at_ends.max(axis=0)}
    return columns


def _within(distance_m: Floats, limit_m: float) -> Floats:
    return np.asarray(np.heaviside(limit_m - distance_m, 1))


def _distance_m(tree: Any, lon: Floats, lat: Floats) -> Floats:
    if tree is None:
        return np.full(len(lon), np.nan)
    scale = np.cos(np.radians(lat))
    points, reach = np.column_stack(mercator(lon, lat)), _FARTHEST_M / scale.min(initial=1)
    away, _ = tree.query(points, distance_upper_bound=reach)
    return np.asarray(np.minimum(away * scale, _FARTHEST_M))


def _build_index(city: City) -> dict[str, Any]:
    """A k-d tree in Mercator units for each layer of public transport that the map has."""
    import shapely

    layers, in_streets = {}, pl.col("kind").is_in(_UNDER_OR_IN_STREETS)
    for name, chosen in (("railway", ~in_streets), ("street_rail", in_streets)):
        layers[name] = _points(shapely.from_wkb(city.rail.filter(chosen)["geometry"].to_numpy()))
    for name, kind in (("stations", "rail"), ("bus_stops", "bus")):
        layers[name] = city.stops.filter(kind=kind).select("lon", "lat").to_numpy()
    if city.source is None or (outline := city.source.outline) is None:
        return _trees(layers)
    # A kind that the file has only beyond this crop is far away, not unknown.
    in_file = {
        "railway": bool(outline.rail.difference(_UNDER_OR_IN_STREETS)),
        "street_rail": not outline.rail.isdisjoint(_UNDER_OR_IN_STREETS),
        "stations": "rail" in outline.stops,
        "bus_stops": "bus" in outline.stops,
    }
    return _trees(layers, [name for name, found in in_file.items() if found])


def _build_road_index(city: City) -> dict[str, Any]:
    """The same for each group of road classes."""
    import shapely

    network, count = city.network, city.road_count
    piece = ragged.owners(network.vertex_offsets[: count + 1])
    lines = shapely.linestrings(network.lon[: len(piece)], network.lat[: len(piece)], indices=piece)
    classes = np.array(ROAD_CLASSES)[network.road_class[: 2 * count : 2]]
    groups = {name: np.isin(classes, members) for name, members in _ROAD_GROUPS.items()}
    groups["minor"] = ~np.any(list(groups.values()), axis=0)
    return _trees({name: _points(lines[chosen]) for name, chosen in groups.items()})


def _points(lines: Array) -> Floats:
    import shapely

    dense = shapely.segmentize(lines, _POINTS_APART_M / METRES_PER_DEGREE)
    return np.asarray(shapely.get_coordinates(dense))


def _trees(layers: dict[str, Floats], even_if_empty: Sequence[str] = ()) -> dict[str, Any]:
    from scipy.spatial import KDTree

    kept = {name: at for name, at in layers.items() if len(at) or name in even_if_empty}
    return {name: KDTree(np.column_stack(mercator(*at.T))) for name, at in kept.items()}
