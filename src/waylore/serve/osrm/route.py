"""The `route` service."""

from dataclasses import replace

import numpy as np

from waylore._core.arrays import Ints
from waylore.routing.snapping import SnappedPoints
from waylore.serve.osrm.alternatives import find_alternatives
from waylore.serve.osrm.lines import trace_legs
from waylore.serve.osrm.places import allowed_places, no_segment, on_one_road, without_u_turns
from waylore.serve.osrm.replies import Json, add_estimate, add_range, route_object, waypoint_objects
from waylore.serve.osrm.request import OsrmError, OsrmRequest
from waylore.tasks import OK
from waylore.workflows.planner import Journey, Places, Planner


def answer_route(planner: Planner, request: OsrmRequest) -> Json:
    """The fastest route through the coordinates; between two, also any alternatives."""
    points, stops = request.points, request.waypoints
    if stops is not None and len(stops) == len(points):
        stops = None
    snapped = _places(planner, request, stops)
    journey = planner.route(points, request.departure or "now", request.driver, snapped=snapped)
    if journey.status != OK:
        raise OsrmError("NoRoute", f"The route's status is: {journey.status}.", journey.status)
    journeys = [journey]
    if request.alternatives and len(points) == 2:
        journeys += find_alternatives(planner, journey, request.driver, request.alternatives)
    reply: Json = {"routes": [_route(planner, request, one, stops) for one in journeys]}
    if not request.skip_waypoints:
        places = journey.places
        if stops is not None:
            places = Places._make(column[stops] for column in places)
        reply["waypoints"] = waypoint_objects(planner.city, places, request)
    return reply


def _places(planner: Planner, request: OsrmRequest, stops: Ints | None) -> SnappedPoints:
    """A vehicle may leave a stop in any direction, and drives through a via, unless told else."""
    snapped = allowed_places(planner, request)
    if not all(on_map := snapped.on_map.tolist()):
        raise no_segment(request, on_map.index(False))
    if len(snapped) == 2 or (stops is None and not request.continue_straight):
        return snapped
    passed = np.ones(len(snapped), bool)
    passed[[0, -1] if request.continue_straight else stops] = False
    if request.continue_straight is False:
        return on_one_road(snapped, passed)
    return without_u_turns(planner, request.points, snapped, passed, request.departure or "now")


def _route(planner: Planner, request: OsrmRequest, journey: Journey, stops: Ints | None) -> Json:
    legs, given = journey.legs, request.points
    if stops is not None:
        legs, given = replace(legs, offsets=legs.offsets[stops]), given[stops]
    route = route_object(planner, trace_legs(planner.city, legs, journey.row_s), given, request)
    if stops is None:
        times = journey.leg_s.tolist(), journey.leg_p10.tolist(), journey.leg_p90.tolist()
        for leg, *leg_times in zip(route["legs"], *times, strict=True):
            add_range(leg, *leg_times)
    return add_estimate(route, journey)
