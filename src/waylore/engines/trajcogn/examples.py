"""What a network is shown about some trips, as flat arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES
from waylore.engines.common.state import KnownSegments
from waylore.tasks import Dataset
from waylore.trips.clock import LocalTime

CHANNELS = (
    *("east", "north", "heading_east", "heading_north", "step_east", "step_north", "metres"),
    *("turn", "winding", "road_east", "road_north", *ROAD_CLASSES, "day_sin", "day_cos"),
    # From fixes, and so never in a travel-time question.
    *("seconds", "elapsed", "fixes", "speed", "acceleration", "top_speed", "jerkiness", "halted"),
    *("off_road", "unmatched", "roundabout"),
    # From a route.
    *("usual_seconds", "usual_pace", "signals"),
)
_MOST_KNOWN = 60_000
_LEAST_MET = 2
"""Rarer segments share one row of the table, which so learns what an unknown street is like."""


@dataclass(frozen=True, eq=False)
class Ground:
    """How a model names places and segments."""

    frame: LocalProjection | None
    """None if the model is to work anywhere, and so is told no place."""
    known: KnownSegments
    mapped: bool
    """Whether it learnt with a map. If not, it does not look at one."""

    @classmethod
    def of(cls, data: Dataset, local: bool, seeded: bool = False) -> "Ground":
        frame = LocalProjection.around(data.trips.lon, data.trips.lat) if local else None
        if data.map is None or not local:
            return cls(frame, KnownSegments(np.empty(0, np.int64)), data.map is not None)
        segment = data.matched.routes.segment
        met = np.sort(np.bincount(segment, minlength=_MOST_KNOWN + 1))
        least = max(_LEAST_MET, met[-_MOST_KNOWN - 1] + 1)
        if seeded and len(data.city) <= 2 * _MOST_KNOWN:  # a seed tells of a street never driven
            least = 0
        return cls(frame, KnownSegments.among(data.city, segment, least), True)

    def view(self, data: Dataset) -> Dataset:
        return data if self.mapped else Dataset(data.trips)

    def place(self, lon: Floats, lat: Floats) -> Floats:
        """[..., 2]: metres east and north."""
        if self.frame is None:
            return np.full((*lon.shape, 2), np.nan, np.float32)
        return np.stack(self.frame.to_metres(lon, lat), axis=-1, dtype=np.float32)


class Points(NamedTuple):
    """The P points of R trajectories: fixes, runs of fixes, or stretches of a route."""

    counts: Ints  # [R]
    lon: Floats  # [P]
    lat: Floats
    channels: Floats  # [P, CHANNELS]
    segment_counts: Ints  # [P] one or more
    segments: Ints  # their numbers in the model, end to end
    weights: Floats  # their shares of their points


class Examples(NamedTuple):
    """R questions. One with no POI near an end, or none that it may see, has "" there."""

    points: Points
    week_hour: Ints  # [R] 168 if unknown
    origin: pl.Series
    destination: pl.Series
    places: Floats  # [R, K, 2]
    facts: Floats  # [R, F]
    answers: Floats  # [R, any] what a loss or a read-out needs, hidden from the network

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        points, hours, origins, destinations, *tables = zip(*parts, strict=True)
        return cls(
            Points._make(np.concatenate(column) for column in zip(*points, strict=True)),
            np.concatenate(hours),
            pl.concat(origins),
            pl.concat(destinations),
            *map(np.concatenate, tables),
        )

    def take(self, rows: Ints) -> "Examples":
        counts, lon, lat, channels, segment_counts, segments, weights = self.points
        _, point = ragged.take(ragged.offsets_from(counts), rows)
        _, item = ragged.take(ragged.offsets_from(segment_counts), point)
        by_point = lon[point], lat[point], channels[point], segment_counts[point]
        points = Points(counts[rows], *by_point, segments[item], weights[item])
        return Examples._make([points, *(column[rows] for column in self[1:])])


def as_channels(size: int, named: Mapping[str, Array]) -> Floats:
    """[size, CHANNELS], NaN in those not named."""
    channels = np.full((len(CHANNELS), size), np.nan, np.float32)
    for name, values in named.items():
        channels[CHANNELS.index(name)] = values
    return np.ascontiguousarray(channels.T)


def as_columns(*columns: Array) -> Floats:
    """Single columns and tables side by side."""
    return np.concatenate([np.atleast_2d(part.T) for part in columns], dtype=np.float32).T.copy()


def week_hours(clock: LocalTime) -> Ints:
    """Hours since Monday began; 168 if unknown."""
    return np.nan_to_num(clock.weekday * 24 + clock.hour, nan=168).astype(np.int64)


def clock_facts(clock: LocalTime) -> Floats:
    """The time of day and of the week, smoothly."""
    day, week = clock.hour / 24, (clock.weekday * 24 + clock.hour) / 168
    phases = 2 * np.pi * as_columns(*(n * day for n in (1, 2, 3, 4)), week, 2 * week)
    return as_columns(np.sin(phases), np.cos(phases), np.sign(clock.weekday - 4.5))
