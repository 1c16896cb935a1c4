"""Points along tracks and routes, and trips stripped of what a question must not show."""

from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.city.routes import Routes, locate
from waylore.matching import MatchedTrips
from waylore.trips import Reading, Trips


def anonymous(trips: Trips) -> Trips:
    """The same trips with their positions for ids, and no driver or other label.

    `fix_values` go too: they tell one device from another, and a real trip from an altered one.
    """
    table = pl.DataFrame({"trip_id": np.arange(len(trips))})
    return replace(trips, table=table, reading=Reading(), fix_mode=None, fix_values={})


def anonymous_matches(matched: MatchedTrips) -> MatchedTrips:
    """The same for matched trips. Ids go too, since they often name the vehicle."""
    return replace(matched, trips=anonymous(matched.trips))


def undated(trips: Trips) -> Trips:
    """Anonymous trips with no date or clock time: each one's first fix is at second 0."""
    start = np.repeat(trips.at_start(trips.time), trips.fix_counts)
    return replace(anonymous(trips), time=trips.time - start, departure=np.full(len(trips), np.nan))


def undated_matches(matched: MatchedTrips) -> MatchedTrips:
    """The same for matched trips."""
    trips = matched.trips
    start = np.repeat(trips.at_start(trips.time), matched.routes.counts)
    return replace(
        matched, trips=undated(trips), enter=matched.enter - start, exit=matched.exit - start
    )


def endpoints(trips: Trips) -> Floats:
    """[trips, 4]: longitude and latitude of the first fix, then of the last."""
    return np.column_stack(
        [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
    )


def endpoints_m(trips: Trips, frame: LocalProjection) -> Floats:
    """The same in metres east and north."""
    return np.column_stack(frame.to_metres(*endpoints(trips).reshape(-1, 2).T)).reshape(-1, 4)


def along_tracks(trips: Trips, trip: Ints, share: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude at these shares of the straight lines through trips' fixes."""
    # The trips laid end to end, a metre apart.
    step_m = trips.step_m()
    step_m[trips.offsets[:-1][trips.fix_counts > 0]] = 1
    fix_m = np.cumsum(step_m)
    at_m = trips.at_start(fix_m)[trip] * (1 - share) + trips.at_end(fix_m)[trip] * share
    return np.interp(at_m, fix_m, trips.lon), np.interp(at_m, fix_m, trips.lat)


def track_length_m(trips: Trips) -> Floats:
    """The length of the straight lines through each trip's fixes."""
    return ragged.sums(trips.step_m(), trips.offsets)


def along_routes(city: City, routes: Routes, route: Ints, along_m: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude at these distances along routes. Quickest in driving order."""
    segment, offset_m = np.empty(len(route), np.int64), along_m.astype(np.float64)
    rows = (routes.offsets, routes.segment, routes.from_m, routes.to_m)
    _find_segments(rows, route.astype(np.int64), segment, offset_m)
    return locate(city, segment, offset_m)


@lean_kernel
def _find_segments(
    rows: tuple[Ints, Ints, Floats, Floats], route: Ints, found: Ints, at_m: Floats
) -> None:
    """Find each point's segment, and change `at_m` from along the route to along that segment."""
    offsets, segment, from_m, to_m = rows
    row, passed_m = 0, np.inf
    for point in range(len(route)):
        if at_m[point] <= passed_m or route[point] != route[point - 1]:
            row, passed_m = offsets[route[point]], 0.0
        last = offsets[route[point] + 1] - 1
        while row < last and passed_m + (to_m[row] - from_m[row]) < at_m[point]:
            row, passed_m = row + 1, passed_m + (to_m[row] - from_m[row])
        found[point] = segment[row]
        at_m[point] = min(from_m[row] + (at_m[point] - passed_m), to_m[row])
