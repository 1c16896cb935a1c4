"""OSRM's result objects: routes, their legs and annotations, and waypoints.

Distances and durations are differences of running totals that were rounded to a tenth, so the legs,
the steps and the annotations each add up to the route.
"""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.serve.osrm.lines import LegLines, geometry, overview_points
from waylore.serve.osrm.maneuvers import RoadSigns
from waylore.serve.osrm.request import OsrmRequest
from waylore.serve.osrm.steps import StepWriter
from waylore.tasks import OK
from waylore.workflows.planner import Journey, Places, Planner

Json: TypeAlias = dict[str, Any]
"""An object whose values may be contiguous numpy arrays, in which NaN stands for null."""


def route_object(planner: Planner, lines: LegLines, given: Floats, request: OsrmRequest) -> Json:
    """A route between the `given` coordinates."""
    city = planner.city
    tenths, form = np.rint(10 * lines.totals), request.geometries
    offsets = lines.offsets.tolist()
    ends_m, ends_s = tenths.take([0, *(end - 1 for end in offsets[1:])], axis=1).tolist()
    legs: list[Json] = []
    for (from_m, to_m), (from_s, to_s) in zip(pairwise(ends_m), pairwise(ends_s), strict=True):
        metres, seconds = (to_m - from_m) / 10, (to_s - from_s) / 10
        legs.append(
            {"distance": metres, "duration": seconds, "weight": seconds, "summary": "", "steps": []}
        )
    if request.steps:
        writer = StepWriter(city, lines, given, form)
        for number, leg in enumerate(legs):
            leg["steps"], leg["summary"] = writer.leg(number)
    if request.annotations:
        columns = _annotations(city, lines, tenths, request.annotations)
        for leg, (first, end) in zip(legs, pairwise(offsets), strict=True):
            leg["annotation"] = {
                name: column[first : end - (name != "nodes")] for name, column in columns.items()
            }
            if "datasources" in columns:
                leg["annotation"]["metadata"] = {"datasource_names": [planner.model.engine]}
    route = {
        "distance": ends_m[-1] / 10,
        "duration": ends_s[-1] / 10,
        "weight": ends_s[-1] / 10,
        "weight_name": "duration",
        "legs": legs,
    }
    if request.overview == "by_legs":
        for leg, (first, end) in zip(legs, pairwise(offsets), strict=True):
            leg["geometry"] = geometry(lines.points[first:end], form)
    elif request.overview != "false":
        points = overview_points(lines.points, lines.offsets, request.overview != "full")
        route["geometry"] = geometry(points, form)
    return route


def add_range(timed: Json, seconds: float, low_s: float, high_s: float) -> None:
    """Give a route or a leg a range, in the proportions that these have to `seconds`."""
    scale = timed["duration"] / seconds if seconds > 0 else 0.0
    timed["duration_low"], timed["duration_high"] = (
        round(scale * low_s, 1),
        round(scale * high_s, 1),
    )


def add_estimate(route: Json, journey: Journey) -> Json:
    """Add what OSRM's routes lack: the status, the departure and the range."""
    route["status"], route["departure"] = journey.status, int(journey.departure)
    if journey.status == OK:
        add_range(route, journey.seconds, journey.seconds_p10, journey.seconds_p90)
    else:
        route["duration_low"] = route["duration_high"] = None
    return route


def _annotations(city: City, lines: LegLines, tenths: Floats, names: tuple[str, ...]) -> Json:
    """Nodes by point, and the rest from each point to the next."""
    metres, seconds = np.ascontiguousarray(tenths[:, 1:] - tenths[:, :-1]) / 10
    columns: Json = {"distance": metres, "duration": seconds, "weight": seconds}
    if "nodes" in names:
        columns["nodes"] = node_ids(city, lines.vertex)
    if "datasources" in names:
        columns["datasources"] = np.zeros(len(metres), np.int64)
    if "speed" in names:
        exact_m, exact_s = lines.totals[:, 1:] - lines.totals[:, :-1]
        columns["speed"] = (exact_m / np.maximum(exact_s, 1e-3)).round(1)
    return {name: columns[name] for name in names}


def node_ids(city: City, vertices: Ints) -> Ints:
    """OpenStreetMap's ids; zeros for a map that is a layer of lines."""
    ids = city.network.node_id
    return ids[vertices] if len(ids) else np.zeros(vertices.shape, np.int64)


def waypoint_objects(city: City, places: Places, request: OsrmRequest) -> list[Json]:
    """Snapping is quick, so hints hold nothing."""
    hint = {"hint": ""} if request.generate_hints else {}
    names = city.derived(RoadSigns).names(places.segment)
    columns = places.lon.tolist(), places.lat.tolist(), places.distance_m.tolist()
    return [
        {"name": name, "location": [round(x, 6), round(y, 6)], "distance": round(metres, 2), **hint}
        for name, x, y, metres in zip(names, *columns, strict=True)
    ]
