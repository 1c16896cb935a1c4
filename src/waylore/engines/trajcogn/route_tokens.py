"""Routes cut by distance into a fixed number of stretches, one for each token.

A token for each fix would tell the model the travel time. These depend on the route alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from waylore import ragged
from waylore.arrays import Array, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.route_lines import locate
from waylore.city.route_shape import route_ends, signals_passed, turns_rad
from waylore.city.routes import Routes
from waylore.engines.segment_times import SegmentTimes
from waylore.geometry import Frame
from waylore.trips.clock import LocalTime


class RouteTokens(NamedTuple):
    """R routes of T tokens."""

    week_hour: Ints  # [R]
    usual_s: Floats  # [R] the sum of usual segment times
    channels: Floats  # [R, T, C]
    counts: Ints  # [R, T] the segments under each token
    segments: Ints  # their numbers in the model, end to end
    weights: Floats  # their shares of their tokens

    @classmethod
    def join(cls, parts: Sequence["RouteTokens"]) -> "RouteTokens":
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def tokenise(
    city: City, routes: Routes, clock: LocalTime, times: SegmentTimes, frame: Frame, tokens: int
) -> RouteTokens:
    """Describe each stretch by its roads, turns, signals, usual pace, place and heading."""
    length_m = np.maximum(routes.length_m, 1e-3)
    row, token, share = _overlaps(routes, length_m, tokens)
    size, segment = len(routes) * tokens, routes.segment[row]

    def total(values: Floats) -> Array:
        return np.bincount(token, values[row] * share, size).reshape(-1, tokens)

    stretch_m = length_m[:, None] / tokens
    weights = routes.metres[row] * share / (length_m / tokens)[token // tokens]
    seconds, turns = total(times.seconds(city, routes)), turns_rad(city, routes)
    usual_s = np.maximum(seconds.sum(axis=1), 1)
    middle = frame.to_metres(*locate(city, routes.segment, (routes.from_m + routes.to_m) / 2))
    heading, metres = city.bearings_rad[0][routes.segment], routes.metres
    day = 2 * np.pi * clock.hour[:, None] / 24
    per_metre = (
        *middle,
        np.sin(heading),
        np.cos(heading),
        *(city.network.road_class[routes.segment] == kind for kind in range(len(ROAD_CLASSES))),
    )
    channels = [
        np.log1p(seconds),
        np.log((seconds + 0.1) / (stretch_m + 1)),
        np.log(usual_s)[:, None],
        np.log1p(total(np.maximum(turns, 0))),
        np.log1p(total(np.maximum(-turns, 0))),
        np.log1p(total(signals_passed(city, routes))),
        *(total(values * metres) / stretch_m for values in per_metre),
        *(wave(cycles * day) for cycles in (1, 2, 3) for wave in (np.sin, np.cos)),
        clock.weekday[:, None] >= 5,
        *(values[:, None] for values in _whole_route(city, routes, usual_s)),
    ]
    return RouteTokens(
        (clock.weekday * 24 + clock.hour).astype(np.int64),
        usual_s,
        np.stack(np.broadcast_arrays(*channels), axis=-1, dtype=np.float32),
        np.bincount(token, minlength=size).reshape(-1, tokens),
        times.known.rows(city)[segment].astype(np.int32),
        weights.astype(np.float32),
    )


def _whole_route(city: City, routes: Routes, usual_s: Floats) -> list[Floats]:
    """Its length, directness and usual pace, and how far its ends lie from junctions."""
    ends, length_m = route_ends(city, routes), np.maximum(routes.length_m, 1)
    return [
        np.log(ends.straight_m + 50),
        ends.straight_m / length_m,
        np.log(length_m),
        np.log(usual_s / length_m),
        *np.log(np.maximum(ends.junctions_m, 0) + 3),
    ]


def _overlaps(routes: Routes, length_m: Floats, tokens: int) -> tuple[Ints, Ints, Floats]:
    """Each meeting of a row and a token: the row, the token, and the row's share there."""
    owner, metres = ragged.owners(routes.offsets), routes.metres.astype(float)
    end = np.cumsum(metres)
    end -= (end - metres)[routes.offsets[:-1]][owner]
    start, end = (end - metres) * tokens / length_m[owner], end * tokens / length_m[owner]
    first, last = (np.clip(place.astype(np.int64), 0, tokens - 1) for place in (start, end))
    offsets, token = ragged.spans(first, last - first + 1)
    row = ragged.owners(offsets)
    inside = np.minimum(end[row], token + 1) - np.maximum(start[row], token)
    return (
        row,
        owner[row] * tokens + token,
        np.clip(inside / np.maximum(end - start, 1e-9)[row], 0, 1),
    )
