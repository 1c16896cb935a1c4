"""Routes as points: stretches of equal length.

A point for each fix would tell the model the travel time. These depend on the route alone.
"""

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, route_ends, signals_passed, turns_rad
from waylore.engines.trajcogn.examples import (
    Examples,
    Ground,
    Points,
    as_channels,
    as_columns,
    clock_facts,
    week_hours,
)
from waylore.engines.trajcogn.wording import ENDS_NEAR, STARTS_NEAR, poi_phrases
from waylore.tasks.tracks import along_routes
from waylore.trips.clock import LocalTime

_STRETCH_M = 250.0


def route_examples(
    city: City, routes: Routes, clock: LocalTime, usual_s: Floats, ground: Ground, most: int
) -> Examples:
    """Given the usual time for each row. The one column of answers is that for the whole route."""
    ends, length_m = route_ends(city, routes), np.maximum(routes.length_m, 1)
    total_s = np.maximum(ragged.sums(usual_s, routes.offsets), 1)
    facts = as_columns(
        np.log(ends.straight_m + 50),
        ends.straight_m / length_m,
        np.log(length_m),
        np.log(total_s),
        np.log(total_s / length_m),
        np.log1p(ragged.sums(np.abs(turns_rad(city, routes)), routes.offsets)),
        np.log1p(ragged.sums(signals_passed(city, routes), routes.offsets)),
        *np.log(np.maximum(ends.junctions_m, 0) + 3),
        clock_facts(clock),
    )
    return Examples(
        _stretches(city, routes, clock, usual_s, ground, most),
        week_hours(clock),
        poi_phrases(city, STARTS_NEAR, *ends.origin),
        poi_phrases(city, ENDS_NEAR, *ends.destination),
        np.stack([ground.place(*ends.origin), ground.place(*ends.destination)], axis=1),
        facts,
        as_columns(total_s),
    )


def _stretches(
    city: City, routes: Routes, clock: LocalTime, usual_s: Floats, ground: Ground, most: int
) -> Points:
    length_m = np.maximum(routes.length_m, 1e-3)
    counts = np.clip(np.ceil(length_m / _STRETCH_M), 1, most).astype(np.int64)
    route = ragged.owners(offsets := ragged.offsets_from(counts))
    row, point, share = _overlaps(routes, length_m, offsets)
    stretch_m = (length_m / counts)[route]

    def total(values: Array) -> Array:
        return np.bincount(point, values[row] * share, len(route))

    def mean(values: Array) -> Floats:
        return total(values * routes.metres) / stretch_m

    middle_m = (np.arange(len(route)) - offsets[route] + 0.5) * stretch_m
    lon, lat = along_routes(city, routes, route, middle_m)
    heading, turns = city.bearings_rad[0][routes.segment], turns_rad(city, routes)
    classes, seconds = city.network.road_class[routes.segment], total(usual_s)
    day = 2 * np.pi * clock.hour[route] / 24
    named = {
        **dict(zip(("east", "north"), ground.place(lon, lat).T, strict=True)),
        "heading_east": mean(np.sin(heading)),
        "heading_north": mean(np.cos(heading)),
        "metres": np.log1p(stretch_m / 5),
        "turn": total(turns),
        "winding": np.log1p(total(np.abs(turns))),
        **{name: mean(classes == number) for number, name in enumerate(ROAD_CLASSES)},
        "day_sin": np.sin(day),
        "day_cos": np.cos(day),
        "usual_seconds": np.log1p(seconds),
        "usual_pace": np.log((seconds + 0.1) / (stretch_m + 1)),
        "signals": np.log1p(total(signals_passed(city, routes))),
    }
    return Points(
        counts,
        lon,
        lat,
        as_channels(len(route), named),
        np.bincount(point, minlength=len(route)),
        ground.known.rows(city)[routes.segment[row]].astype(np.int32),
        (routes.metres[row] * share / stretch_m[point]).astype(np.float32),
    )


def _overlaps(routes: Routes, length_m: Floats, offsets: Ints) -> tuple[Ints, Ints, Floats]:
    """Each meeting of a row and a point, in order: the row, the point, and the row's share."""
    owner, metres = ragged.owners(routes.offsets), routes.metres.astype(float)
    counts = np.diff(offsets)[owner]
    # Whole millimetres add up exactly, whichever routes come before.
    millimetres = np.rint(1000 * metres)
    end = np.cumsum(millimetres)
    end -= (end - millimetres)[routes.offsets[:-1]][owner]
    scale = counts / (1000 * length_m[owner])
    start, end = (end - millimetres) * scale, end * scale
    first, last = (np.clip(place.astype(np.int64), 0, counts - 1) for place in (start, end))
    meetings, rank = ragged.spans(first, last - first + 1)
    row = ragged.owners(meetings)
    inside = np.minimum(end[row], rank + 1) - np.maximum(start[row], rank)
    share = np.clip(inside / np.maximum(end - start, 1e-9)[row], 0, 1)
    return row, offsets[owner[row]] + rank, share
