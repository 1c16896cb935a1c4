"""The places where routes may begin, turn and end, under the request's conditions."""

import numpy as np

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import bearing_rad
from waylore.city import Access, City
from waylore.city.routes import locate
from waylore.routing.snapping import MAX_PLACES, PLACE, SNAP_M, SnappedPoints
from waylore.serve.osrm.driving_side import keeps_left
from waylore.serve.osrm.request import OsrmError, OsrmRequest
from waylore.tasks.travel_time.questions import OFF_MAP
from waylore.workflows.planner import Departure, Places, Planner

_UNUSED = np.array((-1, np.nan, np.inf, 0), PLACE)
_SEARCHED_PIECES = 200
"""How many of the nearest pieces of road are tried for one with the right bearing."""
_ROUNDING_M = 0.2
"""A point that was snapped and written with six decimals is within this of its road."""
_HEADING_M = 0.5


def no_segment(request: OsrmRequest, point: int) -> OsrmError:
    """The refusal for a coordinate with no road that suits it."""
    facing = request.bearings is not None and not np.isnan(request.bearings[point, 0])
    radius_m = _radiuses_m(request)[point]
    return OsrmError(
        "NoSegment",
        f"Coordinate {point} has no open road {'with that bearing ' * facing}within {radius_m:g} m"
        + (", which is the largest radius." if radius_m == SNAP_M else "."),
        OFF_MAP,
    )


def _radiuses_m(request: OsrmRequest) -> Floats:
    if request.radiuses is None:
        return np.full(len(request.points), SNAP_M)
    return np.asarray(np.fmin(request.radiuses, SNAP_M))


def allowed_places(planner: Planner, request: OsrmRequest) -> SnappedPoints:
    """Each coordinate's places that suit it. Refuses one that has conditions, and no such place."""
    snapped = planner.candidates(request.points)
    if request.radiuses is None and request.bearings is None and request.approaches is None:
        return snapped
    places, is_limited = snapped.places, np.zeros(len(snapped), bool)
    if request.radiuses is not None:
        is_limited |= ~np.isnan(request.radiuses)
    if request.bearings is not None:
        is_limited |= ~np.isnan(request.bearings[:, 0])
    if request.approaches is not None:
        is_limited |= request.approaches != 0
    kept = places["segment"] >= 0
    rows, slots = np.nonzero(kept)
    kept[rows, slots] = _suits(planner.city, request, rows, Places.of(planner.city, places[kept]))
    order = np.argsort(~kept, axis=1, kind="stable")
    places = np.take_along_axis(np.where(kept, places, _UNUSED), order, axis=1)
    for point in np.flatnonzero(is_limited & ~kept.any(axis=1)).tolist():
        found = suitable_places(planner, request, point, 1)
        places[point, 0] = found.segment[0], found.offset_m[0], found.distance_m[0], 0
    return SnappedPoints(places)


def suitable_places(planner: Planner, request: OsrmRequest, point: int, count: int) -> Places:
    """The nearest pieces of road that suit a coordinate. Refuses one that has none."""
    city, is_free = planner.city, request.bearings is None and request.approaches is None
    found = planner.nearest(request.points[point], count if is_free else _SEARCHED_PIECES + count)
    rows = np.full(len(found.segment), point)
    kept = _suits(city, request, rows, found)
    if not is_free:
        length_m = city.network.length_m[found.segment]
        back = found._replace(segment=found.segment ^ 1, offset_m=length_m - found.offset_m)
        found = Places._make(np.where(kept, *pair) for pair in zip(found, back, strict=True))
        kept |= _is_open(city, back.segment) & _suits(city, request, rows, back)
    if not kept.any():
        raise no_segment(request, point)
    return Places._make(column[kept][:count] for column in found)


def _suits(city: City, request: OsrmRequest, rows: Ints, places: Places) -> Bools:
    """Whether places have the radius, bearing and approach of the coordinates at `rows`."""
    kept = places.distance_m <= _radiuses_m(request)[rows] + _ROUNDING_M
    if request.bearings is None and request.approaches is None:
        return np.asarray(kept)
    segment = places.segment
    behind_m = np.maximum(places.offset_m - _HEADING_M, 0)
    ahead_m = np.minimum(places.offset_m + _HEADING_M, city.network.length_m[segment])
    heading = bearing_rad(*locate(city, segment, behind_m), *locate(city, segment, ahead_m))
    if request.bearings is not None:
        bearing, spread = request.bearings[rows].T
        kept &= ~(np.abs((np.degrees(heading) - bearing + 180) % 360 - 180) > spread + 0.5)
    if request.approaches is not None:  # as in OSRM, either side of a one-way street will do
        toward = bearing_rad(places.lon, places.lat, *request.points[rows].T)
        right_m = places.distance_m * np.sin(toward - heading)
        curb_m = -right_m if keeps_left(*request.points[0].tolist()) else right_m
        kept &= (curb_m * request.approaches[rows] > -_ROUNDING_M) | ~_is_open(city, segment ^ 1)
    return np.asarray(kept)


def _is_open(city: City, segment: Ints) -> Bools:
    return np.asarray(city.network.access[segment] == Access.OPEN)


def exactly_at(segment: Ints, offset_m: Floats) -> SnappedPoints:
    """Points that each have this one place."""
    places = np.full((len(segment), MAX_PLACES), _UNUSED)
    places[:, 0] = np.zeros(1, PLACE)
    places["segment"][:, 0], places["offset_m"][:, 0] = segment, offset_m
    return SnappedPoints(places)


def on_one_road(snapped: SnappedPoints, chosen: Bools) -> SnappedPoints:
    """Leave each `chosen` point with its nearest road, so that its two legs meet."""
    piece = snapped.places["segment"] >> 1
    is_dropped = chosen[:, None] & (piece != piece[:, :1])
    return SnappedPoints(np.where(is_dropped, _UNUSED, snapped.places))


def without_u_turns(
    planner: Planner, points: Floats, snapped: SnappedPoints, straight: Bools, departure: Departure
) -> SnappedPoints:
    """Leave each `straight` point with one place, so that its two legs share a direction.

    The places are those of the quickest whole route, by dynamic programming over the points.
    """
    choices = [_choices(row, one) for row, one in zip(snapped.places, straight, strict=True)]
    if not all(map(len, choices)):
        return snapped
    costs, best_before = np.zeros(len(choices[0])), []
    for point in range(1, len(choices)):
        pair = SnappedPoints(choices[point - 1]), SnappedPoints(choices[point])
        starts, ends = (points[[at]].repeat(len(choices[at]), axis=0) for at in (point - 1, point))
        seconds = planner.table(starts, ends, departure, snapped=pair).seconds
        totals = costs[:, None] + np.nan_to_num(seconds, nan=np.inf)
        best_before.append(totals.argmin(axis=0))
        costs = totals.min(axis=0) + choices[point]["penalty_s"][:, 0]
    places, chosen = snapped.places.copy(), 0
    for point in range(len(choices) - 2, 0, -1):
        chosen = best_before[point][chosen]
        places[point] = choices[point][chosen]
    return SnappedPoints(places)


def _choices(places: Array, singly: bool) -> Array:
    """A point's places as one row, or each of them in a row of its own."""
    if not singly:
        return places[None]
    used = places[places["segment"] >= 0]
    rows = np.full((len(used), MAX_PLACES), _UNUSED)
    rows[:, 0] = used
    return rows
