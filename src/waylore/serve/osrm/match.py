"""The `match` service. A matching is a part of the matched route, cut into legs at its fixes."""

import statistics
from itertools import pairwise

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city.routes import Routes, locate
from waylore.engines.common.journeys import prior_row_seconds
from waylore.matching import MatchedTrips
from waylore.serve.osrm.lines import trace_legs
from waylore.serve.osrm.places import no_segment
from waylore.serve.osrm.replies import Json, add_estimate, route_object, waypoint_objects
from waylore.serve.osrm.request import OsrmRequest, RefusedError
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
        raise RefusedError("NoMatch", "No two coordinates of the trace could be matched.")
    chosen = request.waypoints
    if chosen is not None and not np.isin(chosen, runs[0]).all():
        raise RefusedError(
            "NoMatch", "With the option waypoints, each of them must be on one unbroken matching."
        )
    stops = runs if chosen is None else [chosen]
    reply: Json = {"matchings": [_matching(planner, request, matched, one) for one in stops]}
    if not request.skip_waypoints:
        reply["tracepoints"] = _tracepoints(request, matched, runs, stops)
    return reply


def _runs(matched: MatchedTrips, request: OsrmRequest) -> list[Ints]:
    """The fixes of each matching, which has two or more."""
    fixes = (matched.fixes.row >= 0).nonzero()[0]
    part = matched.routes.part[matched.fixes.row[fixes]]
    ends = part[1:] != part[:-1]
    if request.gaps == "split" and (times := request.timestamps) is not None:
        usual_s = statistics.median_high((times[1:] - times[:-1]).tolist())
        times = times[fixes]
        ends |= times[1:] - times[:-1] > max(_LEAST_GAP_S, _GAP_INTERVALS * usual_s)
    cuts = [0, *(ends.nonzero()[0] + 1).tolist(), len(fixes)]
    return [fixes[first:end] for first, end in pairwise(cuts) if end > first + 1]


def _matching(planner: Planner, request: OsrmRequest, matched: MatchedTrips, stops: Ints) -> Json:
    """It leaves at its first timestamp, moved by as much as `departure` moves the trace's."""
    row, offset_m = matched.fixes.row[stops], matched.fixes.offset_m[stops]
    ends = slice(None, None, len(stops) - 1)
    route, rows = _cut(matched.routes, row[ends], offset_m[ends])
    departure = request.departure or "now"
    if (times := request.timestamps) is not None:
        first_s = times[0]
        if request.departure is not None:
            [first_s] = departures_s(departure, *request.points[:1].T)
        departure = float(first_s + times[stops[0]] - times[0])
    [journey] = planner.time_routes(route, departure, request.driver)
    row_s = journey.row_s if journey.status == OK else prior_row_seconds(planner.city, route)
    metres = route.metres + 1e-6
    legs, leg_rows = _cut(route, row - row[0], offset_m)
    lines = trace_legs(planner.city, legs, legs.metres * (row_s / metres)[leg_rows])
    matching = route_object(planner, lines, request.points[stops], request)
    confidence = matched.traversal_confidence[rows] @ metres / metres.sum()
    matching["confidence"] = round(float(confidence), 4)
    return add_estimate(matching, journey)


def _cut(route: Routes, row: Ints, offset_m: Floats) -> tuple[Routes, Ints]:
    """The legs between some places on a route, and the rows of the route that they have."""
    offsets, rows = ragged.spans(row[:-1], row[1:] - row[:-1] + 1)
    from_m, to_m = route.from_m[rows], route.to_m[rows]
    from_m[offsets[:-1]], to_m[offsets[1:] - 1] = offset_m[:-1], offset_m[1:]
    stretch = from_m, np.maximum(from_m, to_m)
    return Routes(offsets, route.segment[rows], *stretch, route.part[rows]), rows


def _tracepoints(
    request: OsrmRequest, matched: MatchedTrips, runs: list[Ints], stops: list[Ints]
) -> list[Json | None]:
    city, fixes = matched.city, matched.fixes
    segment = matched.routes.segment[fixes.row]
    places = Places(
        segment, fixes.offset_m, *locate(city, segment, fixes.offset_m), fixes.distance_m
    )
    waypoints = waypoint_objects(city, places, request)
    doubted = (matched.traversal_confidence[fixes.row] < _CERTAIN).tolist()
    tracepoints: list[Json | None] = [None] * len(waypoints)
    for number, (run, own) in enumerate(zip(runs, stops, strict=True)):
        positions = {fix: position for position, fix in enumerate(own.tolist())}
        for fix in run.tolist():
            tracepoints[fix] = point = waypoints[fix]
            point["matchings_index"], point["waypoint_index"] = number, positions.get(fix)
            point["alternatives_count"] = int(doubted[fix])
    return tracepoints
