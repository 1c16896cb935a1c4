"""The `table` service."""

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m
from waylore.serve.osrm.places import allowed_places, no_segment
from waylore.serve.osrm.replies import Json, waypoint_objects
from waylore.serve.osrm.request import OsrmRequest
from waylore.tasks import OK
from waylore.workflows.planner import TABLE_STATUSES, Places, Planner, TravelTable


def answer_table(planner: Planner, request: OsrmRequest) -> Json:
    """A point that is off the map gets null cells, unless it is so with a whole side."""
    snapped, everyone = allowed_places(planner, request), np.arange(len(request.points))
    sides = [everyone if one is None else one for one in (request.sources, request.destinations)]
    for side in sides:
        if not snapped.on_map[side].any():
            raise no_segment(request, int(side[0]))
    sources, destinations = (request.points[side] for side in sides)
    places = snapped.take(sides[0]), snapped.take(sides[1])
    table = planner.table(sources, destinations, request.departure or "now", snapped=places)
    ends = _or_given(table.origins, sources), _or_given(table.destinations, destinations)
    reply = _statuses(table)
    if request.fallback_speed is not None:
        located = [np.column_stack([one.lon, one.lat]) for one in ends]
        is_input = request.fallback_coordinate == "input"
        between = (sources, destinations) if is_input else located
        reply["fallback_speed_cells"] = _fall_back(table, request.fallback_speed, *between)
    if "duration" in request.annotations or not request.annotations:
        reply["durations"] = _to_tenths(table.seconds, request.scale_factor)
    if "distance" in request.annotations:
        reply["distances"] = _to_tenths(table.metres, 1)
    if not request.skip_waypoints:
        for name, found in zip(("sources", "destinations"), ends, strict=True):
            reply[name] = waypoint_objects(planner.city, found, request)
    return reply


def _or_given(places: Places, given: Floats) -> Places:
    """A point that is off the map stands for itself."""
    is_off = places.segment < 0
    return places._replace(
        lon=np.where(is_off, given[:, 0], places.lon),
        lat=np.where(is_off, given[:, 1], places.lat),
        distance_m=np.where(is_off, np.nan, places.distance_m),
    )


def _statuses(table: TravelTable) -> Json:
    """The commonest reason for cells with no answer, and the number of cells for each reason."""
    if not table.status.any():
        return {"status": OK}
    counts = np.bincount(table.status.ravel()).tolist()
    missing = {name: n for name, n in zip(TABLE_STATUSES, counts, strict=False) if n and name != OK}
    return {"status": max(missing, key=missing.__getitem__), "unanswered_cells": missing}


def _fall_back(table: TravelTable, speed_mps: float, sources: Floats, ends: Floats) -> Ints:
    """Fill the cells that have no answer from straight lines, and list them."""
    rows, columns = np.nonzero(table.status)
    table.metres[rows, columns] = straight_m = distance_m(*sources[rows].T, *ends[columns].T)
    table.seconds[rows, columns] = straight_m / speed_mps
    return np.column_stack([rows, columns])


def _to_tenths(cells: Floats, factor: float) -> Floats:
    """In place, since a table may be large."""
    cells *= 10 * factor
    return np.asarray(np.divide(np.rint(cells, out=cells), 10, out=cells))
