"""The network's inputs as flat arrays, and how trips become them.

A point is a fix, or a run of fixes where a trip has too many. Every channel looks only backwards:
the speed or heading towards the next fix would leak that fix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection, bearing_rad, distance_m, mercator, turn_rad
from waylore.city import ROAD_CLASSES, City
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.trips import Trips
from waylore.trips.clock import LocalTime

CHANNELS = (
    *("east", "north", "heading_east", "heading_north", "step_east", "step_north", "metres"),
    *("turn", "winding", "road_east", "road_north", *ROAD_CLASSES, "day_sin", "day_cos"),
    # From fixes, and so never in a travel-time question.
    *("seconds", "elapsed", "fixes", "speed", "acceleration", "top_speed", "jerkiness", "halted"),
    *("off_road", "unmatched", "circuity"),
    # From a route.
    *("usual_seconds", "usual_pace", "signals"),
)
_MAX_SEGMENTS = 60_000
_MIN_TRAVERSALS = 2
"""Rarer segments share one embedding, which therefore learns to stand for an unseen segment."""
_HALT_MPS = 0.6
_STEP_SCALE_M = 200.0
_NOISE_M = 5.0
_UNMATCHED_OFF_ROAD_M = 200.0
_POIS = 3
_POI_RADIUS_M = 1_000
"""Within the margin of any crop, so that a prompt does not depend on how the map was cropped."""
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True, eq=False)
class SpatialContext:
    """A model's coordinate frame and its vocabulary of segments."""

    frame: LocalProjection | None
    """None for a model that works anywhere, and so is given no coordinates."""
    known: KnownSegments
    mapped: bool
    """Whether the model was trained with a map. If not, it ignores one."""

    @classmethod
    def of(cls, data: Dataset, local: bool, has_road_model: bool = False) -> "SpatialContext":
        frame = LocalProjection.around(data.trips.lon, data.trips.lat) if local else None
        if data.map is None or not local:
            return cls(frame, KnownSegments(np.empty(0, np.int64)), data.map is not None)
        segment = data.matched.routes.segment
        traversals = np.sort(np.bincount(segment, minlength=_MAX_SEGMENTS + 1))
        least = max(_MIN_TRAVERSALS, traversals[-_MAX_SEGMENTS - 1] + 1)
        if has_road_model and len(data.city) <= 2 * _MAX_SEGMENTS:  # it embeds undriven ones too
            least = 0
        return cls(frame, KnownSegments.among(data.city, segment, least), True)

    def view(self, data: Dataset) -> Dataset:
        return data if self.mapped else Dataset(data.trips)

    def to_metres(self, lon: Floats, lat: Floats) -> Floats:
        """[..., 2]: metres east and north."""
        if self.frame is None:
            return np.full((*lon.shape, 2), np.nan, np.float32)
        return np.stack(self.frame.to_metres(lon, lat), axis=-1, dtype=np.float32)


class TrajectoryPoints(NamedTuple):
    """The P points of R trajectories: fixes, runs of fixes, or stretches of a route."""

    counts: Ints  # [R]
    lon: Floats  # [P]
    lat: Floats
    channels: Floats  # [P, CHANNELS]
    segment_counts: Ints  # [P] one or more
    segments: Ints  # their rows in the segment table, concatenated
    weights: Floats  # each segment's share of its point


class TripExamples(NamedTuple):
    """The inputs for R questions."""

    points: TrajectoryPoints
    week_hour: Ints  # [R] 168 if unknown
    origin: pl.Series  # [R] the phrase that lists nearby POIs, or ""
    destination: pl.Series
    places: Floats  # [R, K, 2]
    features: Floats  # [R, F]
    targets: Floats  # [R, any] what a task's loss or decoding needs; hidden from the network

    @classmethod
    def concat(cls, parts: Sequence["TripExamples"]) -> "TripExamples":
        points, hours, origins, destinations, *tables = zip(*parts, strict=True)
        return cls(
            TrajectoryPoints._make(np.concatenate(column) for column in zip(*points, strict=True)),
            np.concatenate(hours),
            pl.concat(origins),
            pl.concat(destinations),
            *map(np.concatenate, tables),
        )

    def take(self, rows: Ints) -> "TripExamples":
        counts, lon, lat, channels, segment_counts, segments, weights = self.points
        _, point = ragged.take(ragged.offsets_from(counts), rows)
        _, item = ragged.take(ragged.offsets_from(segment_counts), point)
        by_point = lon[point], lat[point], channels[point], segment_counts[point]
        points = TrajectoryPoints(counts[rows], *by_point, segments[item], weights[item])
        return TripExamples._make([points, *(column[rows] for column in self[1:])])


def as_channels(size: int, named: Mapping[str, Array]) -> Floats:
    """[size, CHANNELS], with NaN in the channels not named."""
    channels = np.full((len(CHANNELS), size), np.nan, np.float32)
    for name, values in named.items():
        channels[CHANNELS.index(name)] = values
    return np.ascontiguousarray(channels.T)


def as_columns(*columns: Array) -> Floats:
    """Vectors and matrices side by side, in float32."""
    return np.concatenate([np.atleast_2d(part.T) for part in columns], dtype=np.float32).T.copy()


def week_hours(clock: LocalTime) -> Ints:
    """Hours since the start of Monday; 168 if unknown."""
    return np.nan_to_num(clock.weekday * 24 + clock.hour, nan=168).astype(np.int64)


def clock_features(clock: LocalTime) -> Floats:
    """Fourier features of the time of day and of the week, and a sign for the weekend."""
    day, week = clock.hour / 24, (clock.weekday * 24 + clock.hour) / 168
    phases = 2 * np.pi * as_columns(*(n * day for n in (1, 2, 3, 4)), week, 2 * week)
    return as_columns(np.sin(phases), np.cos(phases), np.sign(clock.weekday - 4.5))


def poi_phrases(city: City | None, verb: str, lon: Floats, lat: Floats) -> pl.Series:
    """For each place, the nearest named POIs with the first one's address; "" if there are none."""
    if city is None:
        return pl.repeat("", len(lon), eager=True)
    tree, pois = city.derived(_named_pois)
    distance, near = tree.query(np.column_stack(mercator(lon, lat)), _POIS)
    near[distance * np.cos(np.radians(lat))[:, None] > _POI_RADIUS_M] = tree.n
    names = [pois["name" if rank else "addressed"].gather(near[:, rank]) for rank in range(_POIS)]
    listed = pl.concat_str(names, separator=", ", ignore_nulls=True)
    phrase = pl.when(listed != "").then(f" {verb} near: " + listed + ",").otherwise(pl.lit(""))
    return pl.select(phrase).to_series()


def _named_pois(city: City) -> tuple[KDTree, pl.DataFrame]:
    """A spatial index, and the POIs' texts with a last row of nulls for a missing neighbour."""
    pois = city.pois.filter(pl.col("name").str.len_chars() > 0).sort("lon", "lat", "name")
    name, address = (pl.col(text).str.head(_MAX_NAME_LENGTH) for text in ("name", "address"))
    addressed = pl.concat_str(address.replace("", None), name, separator=" ", ignore_nulls=True)
    texts = pois.select(name, addressed=addressed)
    places = np.column_stack(mercator(pois["lon"].to_numpy(), pois["lat"].to_numpy()))
    return KDTree(places), pl.concat([texts, texts.clear(1)])


def trip_examples(data: Dataset, space: SpatialContext, max_points: int) -> TripExamples:
    """Examples of whole trips, each of at least one fix, with no features and no targets yet."""
    data = space.view(data)
    trips, empty = data.trips, np.empty((len(data), 0), np.float32)
    lon = np.column_stack([trips.at_start(trips.lon), trips.at_end(trips.lon)])
    lat = np.column_stack([trips.at_start(trips.lat), trips.at_end(trips.lat)])
    return TripExamples(
        _trip_points(data, space, max_points),
        week_hours(trips.local_time(trips.departure)),
        poi_phrases(data.map, "starts", lon[:, 0], lat[:, 0]),
        poi_phrases(data.map, "ends", lon[:, 1], lat[:, 1]),
        space.to_metres(lon, lat),
        empty,
        empty,
    )


def sample_trips(data: Dataset, max_points: int, total_points: int, seed: int) -> Dataset:
    """Random trips, in their original order, with about `total_points` points between them."""
    order = np.random.default_rng(seed).permutation(len(data))
    total = np.minimum(data.trips.fix_counts, max_points)[order].cumsum()
    return data.take(np.sort(order[: np.searchsorted(total, total_points) + 1]))


def point_runs(trips: Trips, max_points: int) -> tuple[Ints, Ints]:
    """Each trip's number of points, and the offsets of their fixes. The first fix is not pooled."""
    counts = np.minimum(trips.fix_counts, max_points)
    trip = ragged.owners(offsets := ragged.offsets_from(counts))
    rank = np.arange(len(trip)) - offsets[trip]
    last = rank * (trips.fix_counts - 1)[trip] // np.maximum(counts - 1, 1)[trip]
    return counts, np.append(0, trips.offsets[trip] + last + 1)


class Kinematics:
    """The move to each fix, or each of some fixes, from the one before; NaN at a trip's start."""

    def __init__(self, trips: Trips, fixes: Ints | slice, offsets: Ints) -> None:
        self._starts = offsets[:-1]
        lon, lat = trips.lon[fixes], trips.lat[fixes]
        ends = self._previous(lon), self._previous(lat), lon, lat
        self.metres, self.heading = distance_m(*ends), bearing_rad(*ends)
        self.seconds = self.diff(trips.time[fixes])
        self.speed = self.metres / np.maximum(self.seconds, 0.5)
        self.acceleration = self.diff(self.speed) / np.maximum(self.seconds, 0.5)
        # The heading of a move no longer than the GPS noise means nothing.
        self.confidence = self.metres / (self.metres + _NOISE_M)
        turn = turn_rad(self._previous(self.heading), self.heading)
        self.turn = turn * self.confidence * self._previous(self.confidence)

    def _previous(self, values: Array) -> Floats:
        previous = np.roll(values, 1).astype(float)
        previous[self._starts] = np.nan
        return previous

    def diff(self, values: Array) -> Floats:
        return np.asarray(values - self._previous(values))


def _trip_points(data: Dataset, space: SpatialContext, max_points: int) -> TrajectoryPoints:
    trips = data.trips
    counts, runs = point_runs(trips, max_points)
    last, fixes = runs[1:] - 1, np.diff(runs)
    by_fix = Kinematics(trips, slice(None), trips.offsets)
    step = Kinematics(trips, last, ragged.offsets_from(counts))

    def mean(values: Array) -> Floats:
        return ragged.sums(values, runs) / fixes

    lon, lat, time = trips.lon[last], trips.lat[last], trips.time[last]
    east, north = np.sin(step.heading), np.cos(step.heading)
    day = 2 * np.pi * (trips.local_time(time, np.repeat(np.arange(len(trips)), counts)).hour / 24)
    day[np.isnan(np.repeat(trips.departure, counts))] = np.nan  # an undated trip starts at second 0
    named = {
        **dict(zip(("east", "north"), space.to_metres(lon, lat).T, strict=True)),
        "heading_east": east * step.confidence,
        "heading_north": north * step.confidence,
        "step_east": np.arcsinh(east * step.metres / _STEP_SCALE_M),
        "step_north": np.arcsinh(north * step.metres / _STEP_SCALE_M),
        "metres": np.log1p(mean(by_fix.metres) * fixes / _NOISE_M),
        "turn": step.turn,
        "winding": np.log1p(mean(np.abs(by_fix.turn)) * fixes),
        "day_sin": np.sin(day),
        "day_cos": np.cos(day),
        "seconds": np.log1p(step.seconds),
        "elapsed": np.log1p((time - np.repeat(trips.at_start(trips.time), counts)) / 60),
        "fixes": np.log(fixes),
        "speed": np.log1p(step.speed),
        "acceleration": np.arcsinh(10 * step.acceleration),
        "top_speed": np.log1p(np.maximum.reduceat(by_fix.speed, runs[:-1])),
        "jerkiness": np.log1p(10 * mean(np.abs(by_fix.acceleration))),
        "halted": mean(np.heaviside(_HALT_MPS - by_fix.speed, 0)),
    }
    rows = np.full(len(trips.lon), len(space.known))
    if data.map is not None:
        named |= _road_channels(data.matched, runs, step)
        rows = np.append(space.known.rows(data.map), len(space.known))[data.matched.fix_segments]
    weights = np.repeat(1 / fixes, fixes).astype(np.float32)
    channels = as_channels(len(last), named)
    return TrajectoryPoints(counts, lon, lat, channels, fixes, rows.astype(np.int32), weights)


def _road_channels(matched: MatchedTrips, runs: Ints, step: Kinematics) -> dict[str, Floats]:
    city, segment, last, fixes = matched.city, matched.fix_segments, runs[1:] - 1, np.diff(runs)
    classes = np.append(city.network.road_class.astype(np.int8), -1)[segment]
    bearing = np.append(city.bearings_rad[1], np.nan)[segment[last]]
    off_m = np.nan_to_num(matched.fixes.distance_m, nan=_UNMATCHED_OFF_ROAD_M)
    driven_m = np.abs(step.diff(matched.fixes.along_m[last]))
    by_fix = {name: classes == number for number, name in enumerate(ROAD_CLASSES)}
    by_fix |= {"off_road": np.log1p(off_m / _NOISE_M), "unmatched": segment < 0}
    return {
        "road_east": np.sin(bearing),
        "road_north": np.cos(bearing),
        "circuity": np.log((driven_m + 50) / (step.metres + 50)),
        **{name: ragged.sums(values, runs) / fixes for name, values in by_fix.items()},
    }
