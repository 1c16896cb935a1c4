"""Trips as points: a fix each, or a run of fixes each where a trip has too many.

Every channel looks back. Speed or heading towards the next fix would give that fix away.
"""

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m, turn_rad
from waylore.city import ROAD_CLASSES
from waylore.engines.trajcogn.examples import Examples, Ground, Points, as_channels, week_hours
from waylore.engines.trajcogn.wording import ENDS_NEAR, STARTS_NEAR, poi_phrases
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.trips import Trips
from waylore.trips.clock import local_time

_HALT_MPS = 0.6
_BLOCK_M = 200.0
_NOISE_M = 5.0
_FAR_OFF_M = 200.0


def trip_examples(data: Dataset, ground: Ground, most: int) -> Examples:
    """Whole trips, of a fix or more, with no facts and no answers yet."""
    data = ground.view(data)
    trips, nothing = data.trips, np.empty((len(data), 0), np.float32)
    lon, lat = (
        np.column_stack([trips.at_start(axis), trips.at_end(axis)])
        for axis in (trips.lon, trips.lat)
    )
    return Examples(
        _points(data, ground, most),
        week_hours(local_time(trips.departure, trips.timezone)),
        poi_phrases(data.map, STARTS_NEAR, lon[:, 0], lat[:, 0]),
        poi_phrases(data.map, ENDS_NEAR, lon[:, 1], lat[:, 1]),
        ground.place(lon, lat),
        nothing,
        nothing,
    )


def some_trips(data: Dataset, most: int, points: int, seed: int) -> Dataset:
    """Random trips, in their order, with about so many points in all when each has `most`."""
    order = np.random.default_rng(seed).permutation(len(data))
    total = np.minimum(data.trips.fix_counts, most)[order].cumsum()
    return data.take(np.sort(order[: np.searchsorted(total, points) + 1]))


def point_runs(trips: Trips, most: int) -> tuple[Ints, Ints]:
    """The points of each trip, and the offsets of their fixes. A first fix is a point by itself."""
    counts = np.minimum(trips.fix_counts, most)
    trip = ragged.owners(offsets := ragged.offsets_from(counts))
    rank = np.arange(len(trip)) - offsets[trip]
    last = rank * (trips.fix_counts - 1)[trip] // np.maximum(counts - 1, 1)[trip]
    return counts, np.append(0, trips.offsets[trip] + last + 1)


class Steps:
    """The move to each of some fixes from the one before; NaN at the start of a trip."""

    def __init__(self, trips: Trips, fixes: Ints, offsets: Ints) -> None:
        self._starts = offsets[:-1]
        lon, lat = trips.lon[fixes], trips.lat[fixes]
        ends = self.before(lon), self.before(lat), lon, lat
        self.metres, self.heading = distance_m(*ends), bearing_rad(*ends)
        self.seconds = self.change(trips.time[fixes])
        self.speed = self.metres / np.maximum(self.seconds, 0.5)
        self.acceleration = self.change(self.speed) / np.maximum(self.seconds, 0.5)
        # The heading of a step that is all noise means nothing.
        self.sure = self.metres / (self.metres + _NOISE_M)
        turn = turn_rad(self.before(self.heading), self.heading)
        self.turn = turn * self.sure * self.before(self.sure)

    def before(self, values: Array) -> Floats:
        earlier = np.roll(values, 1).astype(float)
        earlier[self._starts] = np.nan
        return earlier

    def change(self, values: Array) -> Floats:
        return np.asarray(values - self.before(values))


def _points(data: Dataset, ground: Ground, most: int) -> Points:
    trips = data.trips
    counts, runs = point_runs(trips, most)
    last, fixes = runs[1:] - 1, np.diff(runs)
    fine = Steps(trips, np.arange(len(trips.lon)), trips.offsets)
    step = Steps(trips, last, ragged.offsets_from(counts))

    def mean(values: Array) -> Floats:
        return ragged.sums(values, runs) / fixes

    lon, lat, time = trips.lon[last], trips.lat[last], trips.time[last]
    east, north = np.sin(step.heading), np.cos(step.heading)
    day = 2 * np.pi * np.where(np.repeat(trips.departure, counts) > -np.inf, 1, np.nan)
    day *= local_time(time, trips.timezone).hour / 24
    named = {
        **dict(zip(("east", "north"), ground.place(lon, lat).T, strict=True)),
        "heading_east": east * step.sure,
        "heading_north": north * step.sure,
        "step_east": np.arcsinh(east * step.metres / _BLOCK_M),
        "step_north": np.arcsinh(north * step.metres / _BLOCK_M),
        "metres": np.log1p(mean(fine.metres) * fixes / _NOISE_M),
        "turn": step.turn,
        "winding": np.log1p(mean(np.abs(fine.turn)) * fixes),
        "day_sin": np.sin(day),
        "day_cos": np.cos(day),
        "seconds": np.log1p(step.seconds),
        "elapsed": np.log1p((time - np.repeat(trips.at_start(trips.time), counts)) / 60),
        "fixes": np.log(fixes),
        "speed": np.log1p(step.speed),
        "acceleration": np.arcsinh(10 * step.acceleration),
        "top_speed": np.log1p(np.maximum.reduceat(fine.speed, runs[:-1])),
        "jerkiness": np.log1p(10 * mean(np.abs(fine.acceleration))),
        "halted": mean(np.heaviside(_HALT_MPS - fine.speed, 0)),
    }
    rows = np.full(len(trips.lon), len(ground.known))
    if data.map is not None:
        named |= _on_roads(data.matched, runs, step)
        segment = data.matched.fix_segments
        rows = np.append(ground.known.rows(data.map), len(ground.known))[segment]
    weights = np.repeat(1 / fixes, fixes).astype(np.float32)
    channels = as_channels(len(last), named)
    return Points(counts, lon, lat, channels, fixes, rows.astype(np.int32), weights)


def _on_roads(matched: MatchedTrips, runs: Ints, step: Steps) -> dict[str, Floats]:
    city, segment, last, fixes = matched.city, matched.fix_segments, runs[1:] - 1, np.diff(runs)
    classes = np.append(city.network.road_class.astype(np.int8), -1)[segment]
    bearing = np.append(city.bearings_rad[1], np.nan)[segment[last]]
    off_m = np.nan_to_num(matched.fixes.distance_m, nan=_FAR_OFF_M)
    driven_m = np.abs(step.change(matched.fixes.along_m[last]))
    shares = {name: classes == number for number, name in enumerate(ROAD_CLASSES)}
    shares |= {"off_road": np.log1p(off_m / _NOISE_M), "unmatched": segment < 0}
    return {
        "road_east": np.sin(bearing),
        "road_north": np.cos(bearing),
        "roundabout": np.log((driven_m + 50) / (step.metres + 50)),
        **{name: ragged.sums(values, runs) / fixes for name, values in shares.items()},
    }
