"""The `match` service. A matching is a part of the matched route, cut into legs at its fixes."""

import statistics
from itertools import pairwise

import numpy as np

from waylore.city.routes import Routes, locate
from waylore.engines.common.journeys import prior_row_seconds
from waylore.matching import MatchedTrips
from waylore.serve.osrm.lines import trace_between
from waylore.serve.osrm.places import no_segment
from waylore.serve.osrm.replies import Json, add_estimate, route_object, waypoint_objects
from waylore.serve.osrm.request import OsrmError, OsrmRequest
from waylore.tasks import OK
from waylore.trips.clock import departures_s
from waylore.workflows.planner import Places, Planner

_LEAST_GAP_S, _GAP_INTERVALS = 60.0, 10
"""A silence is a gap if it is longer than this, and than so many of the trace's usual intervals."""
_CERTAIN = 0.9
"""A tracepoint on a traversal with less confidence is said to have an alternative."""


def answer_match(planner: Planner, request: OsrmRequest) -> Json:
    """The radiuses are the accuracies of the fixes, and the bearings their headings."""
    heading_deg = None if request.bearings is None else request.bearings[:, 0]
    matched = planner.match(request.points, request.timestamps, request.radiuses, heading_deg)
    runs = _runs(matched, request)
    if not runs:
        if not planner.candidates(request.points).on_map.any():
            raise no_segment(OsrmRequest(request.service, request.points), 0)
        raise OsrmError("NoMatch", "No two coordinates of the trace could be matched.")
    stops = runs if request.waypoints is None else [request.waypoints.tolist()]
    if stops is not runs and not set(stops[0]) <= set(runs[0]):
        raise OsrmError(
            "NoMatch", "With the option waypoints, each of them must be on one unbroken matching."
        )
    reply: Json = {"matchings": [_matching(planner, request, matched, one) for one in stops]}
    if not request.skip_waypoints:
        reply["tracepoints"] = _tracepoints(request, matched, runs, stops)
    return reply


def _runs(matched: MatchedTrips, request: OsrmRequest) -> list[list[int]]:
    """The fixes of each matching, which has two or more."""
    parts, runs = matched.routes.part.tolist(), []
    times, gap_s = [0.0] * len(request.points), _LEAST_GAP_S
    if request.gaps == "split" and request.timestamps is not None:
        times = request.timestamps.tolist()
        usual_s = statistics.median_high([end - start for start, end in pairwise(times)])
        gap_s = max(gap_s, _GAP_INTERVALS * usual_s)
    part, run = None, [0]
    for fix, row in enumerate(matched.fixes.row.tolist()):
        if row >= 0:
            if parts[row] != part or times[fix] - times[run[-1]] > gap_s:
                part, run = parts[row], []
                runs.append(run)
            run.append(fix)
    return [run for run in runs if len(run) > 1]


def _matching(
    planner: Planner, request: OsrmRequest, matched: MatchedTrips, stops: list[int]
) -> Json:
    """It leaves at its first timestamp, moved by as much as `departure` moves the trace's."""
    fixes = np.array(stops)
    row, offset_m = matched.fixes.row[fixes], matched.fixes.offset_m[fixes]
    rows = slice(int(row[0]), int(row[-1]) + 1)
    route = _cut(matched.routes, rows, offset_m.item(0), offset_m.item(-1))
    departure = request.departure or "now"
    if (times := request.timestamps) is not None:
        first_s = times.item(0)
        if request.departure is not None:
            [first_s] = departures_s(departure, *request.points[:1].T)
        departure = float(first_s + times.item(stops[0]) - times.item(0))
    [journey] = planner.time_routes(route, departure, request.driver)
    row_s = journey.row_s if journey.status == OK else prior_row_seconds(planner.city, route)
    lines = trace_between(planner.city, route, row_s, row - rows.start, offset_m)
    matching = route_object(planner, lines, request.points.take(fixes, axis=0), request)
    metres, confidence = route.metres.tolist(), matched.traversal_confidence[rows].tolist()
    mean = statistics.fmean(confidence, metres if any(metres) else None)
    matching["confidence"] = round(mean, 4)
    return add_estimate(matching, journey)


def _cut(route: Routes, rows: slice, from_m: float, to_m: float) -> Routes:
    """Some rows of a route, from a distance along the first to a distance along the last."""
    count = rows.stop - rows.start
    if (count, from_m, to_m) == (len(route.segment), route.from_m.item(0), route.to_m.item(-1)):
        return route
    starts, ends = route.from_m[rows].copy(), route.to_m[rows].copy()
    starts[0] = from_m
    ends[-1] = max(to_m, starts[-1])
    return Routes(np.array([0, count]), route.segment[rows], starts, ends, route.part[rows])


def _tracepoints(
    request: OsrmRequest, matched: MatchedTrips, runs: list[list[int]], stops: list[list[int]]
) -> list[Json | None]:
    city, fixes = matched.city, matched.fixes
    segment = matched.routes.segment[fixes.row]
    places = Places(
        segment, fixes.offset_m, *locate(city, segment, fixes.offset_m), fixes.distance_m
    )
    waypoints = waypoint_objects(city, places, request)
    confidence = matched.traversal_confidence[fixes.row].tolist()
    tracepoints: list[Json | None] = [None] * len(waypoints)
    for number, (run, own) in enumerate(zip(runs, stops, strict=True)):
        positions = {fix: position for position, fix in enumerate(own)}
        for fix in run:
            tracepoints[fix] = point = waypoints[fix]
            point["matchings_index"], point["waypoint_index"] = number, positions.get(fix)
            point["alternatives_count"] = int(confidence[fix] < _CERTAIN)
    return tracepoints
