"""Whether a leg follows a railway, and whether it halts and ends where public transport does."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats
from waylore._core.geometry import METRES_PER_DEGREE, mercator
from waylore.city import City
from waylore.engines.classic.mode.motion import Motion
from waylore.engines.classic.mode.summaries import Columns, ratio

_UNDER_OR_IN_STREETS = ["tram", "subway"]
_RAIL_POINTS_M = 15
_ON_RAIL_M = 35
_AT_BUS_STOP_M = 35
_AT_STATION_M = 150
_FARTHEST_M = 400
_MARGIN_M = 500


class Index(NamedTuple):
    """K-d trees in Mercator units; None for what the map lacks."""

    railway: Any
    street_rail: Any
    stations: Any
    bus_stops: Any


def shown_by(city: City | None) -> list[str]:
    """The parts of `Index` that a map has."""
    if city is None:
        return []
    return [kind for kind, tree in city.derived(_build_index)._asdict().items() if tree is not None]


def on_map(motion: Motion, city: City | None) -> Bools:
    """The legs that lie mostly within a map that shows public transport."""
    trips = motion.trips
    if city is None or not shown_by(city):
        return np.zeros(len(trips), bool)
    inside = city.box.grown(_MARGIN_M).holds(trips.lon, trips.lat)
    return ragged.sums(inside, trips.offsets) >= 0.8 * trips.fix_counts


def transit_features(motion: Motion, city: City) -> Columns:
    """Shares and distances; each is NaN if the map has nothing of its kind."""
    trips, steps, index = motion.trips, motion.steps, city.derived(_build_index)
    lon, lat = trips.lon[steps.end], trips.lat[steps.end]
    moved_m = steps.metres * ~motion.halted
    starts, offsets = motion.runs()
    halt = motion.halted[starts]

    def share_of_way(distance_m: Floats, within_m: float) -> Floats:
        return ratio(steps.total(moved_m * _within(distance_m, within_m)), steps.total(moved_m))

    columns = {
        "railway_share": share_of_way(_distance_m(index.railway, lon, lat), _ON_RAIL_M),
        "street_rail_share": share_of_way(_distance_m(index.street_rail, lon, lat), _ON_RAIL_M),
        "halts": ragged.sums(halt, offsets),
    }
    stops = {"station": (index.stations, _AT_STATION_M), "stop": (index.bus_stops, _AT_BUS_STOP_M)}
    for name, (tree, within_m) in stops.items():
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


def _within(distance_m: Floats, limit_m: float) -> Floats:
    return np.asarray(np.heaviside(limit_m - distance_m, 1))


def _distance_m(tree: Any, lon: Floats, lat: Floats) -> Floats:
    if tree is None:
        return np.full(len(lon), np.nan)
    scale = np.cos(np.radians(lat))
    points, reach = np.column_stack(mercator(lon, lat)), _FARTHEST_M / scale.min(initial=1)
    return np.asarray(
        np.minimum(tree.query(points, distance_upper_bound=reach)[0] * scale, _FARTHEST_M)
    )


def _build_index(city: City) -> Index:
    import shapely
    from scipy.spatial import KDTree

    def tree(points: Floats) -> Any:
        return KDTree(np.column_stack(mercator(*points.T))) if len(points) else None

    def along(rail: pl.DataFrame) -> Any:
        lines = shapely.from_wkb(rail["geometry"].to_numpy())
        close = shapely.segmentize(lines, _RAIL_POINTS_M / METRES_PER_DEGREE)
        return tree(shapely.get_coordinates(close))

    def stops(kind: str) -> Any:
        return tree(city.stops.filter(kind=kind).select("lon", "lat").to_numpy())

    shared = pl.col("kind").is_in(_UNDER_OR_IN_STREETS)
    rails = along(city.rail.filter(~shared)), along(city.rail.filter(shared))
    return Index(*rails, stops("rail"), stops("bus"))
