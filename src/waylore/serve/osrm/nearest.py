"""The `nearest` service."""

import numpy as np

from waylore.city import City
from waylore.serve.osrm.places import suitable_places
from waylore.serve.osrm.replies import Json, node_ids, waypoint_objects
from waylore.serve.osrm.request import OsrmRequest
from waylore.workflows.planner import Places, Planner


def answer_nearest(planner: Planner, request: OsrmRequest) -> Json:
    """As in OSRM, several coordinates get a list of waypoints each."""
    lists = []
    for point in range(len(request.points)):
        places = suitable_places(planner, request, point, request.number)
        waypoints = waypoint_objects(planner.city, places, request)
        for waypoint, nodes in zip(waypoints, _nodes_around(planner.city, places), strict=True):
            waypoint["nodes"] = nodes
        lists.append(waypoints)
    return {} if request.skip_waypoints else {"waypoints": lists if len(lists) > 1 else lists[0]}


def _nodes_around(city: City, places: Places) -> list[list[int]]:
    """The node behind each place, and the one ahead."""
    network, vertices = city.network, []
    for segment, offset_m in zip(places.segment.tolist(), places.offset_m.tolist(), strict=True):
        first, end = network.vertex_offsets[segment >> 1 : (segment >> 1) + 2].tolist()
        along_m = network.length_m[segment] - offset_m if segment & 1 else offset_m
        before = first + network.along_m[first + 1 : end - 1].searchsorted(along_m)
        vertices.append((before + 1, before) if segment & 1 else (before, before + 1))
    return list(node_ids(city, np.array(vertices)).tolist())
