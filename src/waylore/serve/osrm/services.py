"""`Services`, which answers a URL's path and query."""

import math
from functools import lru_cache, partial

import numpy as np

from waylore._core.geometry import METRES_PER_DEGREE, looks_swapped
from waylore.city.routes import Routes
from waylore.errors import InputError
from waylore.serve.osrm.alternatives import main_roads
from waylore.serve.osrm.lines import trace_legs
from waylore.serve.osrm.match import answer_match
from waylore.serve.osrm.nearest import answer_nearest
from waylore.serve.osrm.replies import Json, route_object
from waylore.serve.osrm.request import Limits, OsrmError, OsrmRequest, read_request
from waylore.serve.osrm.route import answer_route
from waylore.serve.osrm.table import answer_table
from waylore.workflows.planner import Planner

_ANSWERS = {
    "route": answer_route,
    "table": answer_table,
    "match": answer_match,
    "nearest": answer_nearest,
}
_SMALL_URL = 4_096
_SMALL_POINTS = {"route": 3, "table": 10, "match": 100, "nearest": 3}
_SMALL_CELLS = 100
_SMALL_TRACE_M = 20_000.0
"""Measured as if at the equator."""


class Services:
    """OSRM's services on one planner. Threads may share it."""

    def __init__(self, planner: Planner, limits: Limits | None = None) -> None:
        self._planner = planner
        self._read = partial(read_request, profile=planner.city.profile, limits=limits or Limits())
        self._read_small = lru_cache(1)(self._read)  # `is_large` is asked first

    def answer(self, path: str, query: str = "") -> tuple[int, Json]:
        """The HTTP status and the content for a decoded path and a raw query string."""
        read = self._read if len(path) + len(query) > _SMALL_URL else self._read_small
        try:
            request = read(path, query)
            return 200, {"code": "Ok"} | _ANSWERS[request.service](self._planner, request)
        except OsrmError as refusal:
            content, box = refusal.content, self._planner.city.box
            is_off_map = content["code"] in ("NoSegment", "NoMatch")
            if is_off_map and looks_swapped(request.points[:, 0], request.points[:, 1], box):
                content["message"] += " The coordinates look swapped: longitude comes first."
            return 400, content
        except InputError as error:
            return 400, {"code": "InvalidValue", "message": str(error)}

    def is_large(self, path: str, query: str = "") -> bool:
        """Whether the answer may take more than a few milliseconds."""
        if len(path) + len(query) > _SMALL_URL:
            return True
        try:
            return not _is_small(self._read_small(path, query))
        except OsrmError:
            return False

    def warm(self) -> None:
        """Build and load now what a first request would wait for. Warm the planner first."""
        city, (segment, lon, lat) = self._planner.city, self._planner.city.derived(main_roads)
        zero = np.zeros(min(len(segment), 1))
        if len(zero):  # a route is made up, since the model may have none on this road
            stay = Routes(np.arange(2), segment[:1], zero, zero, zero.astype(int))
            given = np.array([[lon[0], lat[0]]] * 2)
            request = OsrmRequest("route", given, steps=True)
            route_object(self._planner, trace_legs(city, stay, zero), given, request)


def _is_small(request: OsrmRequest) -> bool:
    points = request.points
    if len(points) > _SMALL_POINTS[request.service] or request.alternatives:
        return False
    if request.service == "match":
        line = points.tolist()
        return sum(map(math.dist, line, line[1:])) * METRES_PER_DEGREE < _SMALL_TRACE_M
    sides = request.sources, request.destinations
    rows, columns = (len(points if side is None else side) for side in sides)
    return rows * columns <= _SMALL_CELLS
