"""Stay points by the sliding window of Li et al. (2008), and the places at which they recur.

This is trackintel's method, so that results can be compared. `trips.stops` tries a window at every
fix, and so finds stops that this passes over.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import EARTH_RADIUS_M, METRES_PER_DEGREE, distance_m
from waylore._core.jit import lean_kernel
from waylore.errors import InputError
from waylore.mobility.logs import COLD_START_M, WALKING_MPS, Logs
from waylore.trips.cleaning.cutting import GAP_S
from waylore.trips.clock import DAY_S, as_datetimes, utc_offsets_s

_LONGEST_GAP_S = {"waylore": 4.0 * DAY_S, "trackintel": 900.0}
"""By preset. The first holds a long weekend, in which a parked vehicle's tracker sleeps."""


@dataclass(frozen=True)
class StayRules:
    """The validated thresholds of `stays`."""

    radius_m: float
    min_s: float
    max_gap_s: float | None
    preset: str

    def __post_init__(self) -> None:
        if self.preset not in _LONGEST_GAP_S:
            raise InputError(f"`preset=` takes {', '.join(_LONGEST_GAP_S)}; not {self.preset!r}.")
        for name in ("radius_m", "min_s", "max_gap_s"):
            if (limit := getattr(self, name)) is not None and not limit > 0:
                raise InputError(f"`{name}=` must be above zero, not {limit}.")


class Stays(NamedTuple):
    """Stays in order, each with the fixes `first` to `last` of `logs`."""

    logs: Logs
    first: Ints
    last: Ints
    departure: Floats
    lon: Floats
    lat: Floats

    def frame(self) -> pl.DataFrame:
        """With times in seconds, and drivers as numbers."""
        logs, first, last = self.logs, self.first, self.last
        silent_s = np.cumsum(np.where(logs.step_s > GAP_S, logs.step_s, 0))
        after_s = self.departure - logs.time[last]
        return pl.DataFrame(
            {
                "driver": logs.driver[first],
                "lon": self.lon,
                "lat": self.lat,
                "arrival": logs.time[first],
                "departure": self.departure,
                "duration_s": self.departure - logs.time[first],
                "unrecorded_s": silent_s[last] - silent_s[first] + after_s * (after_s > GAP_S),
                "fixes": last - first + 1,
            }
        )


def find_stays(logs: Logs, rules: StayRules) -> Stays:
    """A window opens at a fix, and the first fix beyond the radius opens the next."""
    refined = rules.preset == "waylore"
    logs = _without_spikes(logs, rules) if refined else logs
    is_start = np.isnan(logs.step_s)
    is_cut = is_start | (logs.step_s > (rules.max_gap_s or _LONGEST_GAP_S[rules.preset]))
    opens = is_cut.copy()
    _open_windows(logs.lon, logs.lat, float(rules.radius_m), opens)
    first = np.flatnonzero(opens)
    last = np.append(first[1:], len(opens)) - 1
    after = (last + 1) % len(opens)
    exit_s = np.where(is_cut[after], 0, logs.step_s[after])
    if refined:
        # A silence that ends far away may have been a ride underground, and is no part of a stay.
        exit_m = logs.step_m[after]
        exit_s = np.floor(exit_s - exit_m / WALKING_MPS).clip(0) * (exit_m <= COLD_START_M)
    departure = logs.time[last] + exit_s
    kept = departure - logs.time[first] >= rules.min_s
    if not refined:
        kept &= ~is_cut[after] | is_start[after]
    stays = _located(logs, first[kept], last[kept], departure[kept])
    return _joined(stays, np.cumsum(is_cut), rules) if refined else stays


@lean_kernel
def _open_windows(lon: Floats, lat: Floats, radius_m: float, opens: Bools) -> None:
    """Mark each fix that is `radius_m` or more from the last marked one."""
    anchor = 0
    for fix in range(len(lon)):
        east = abs(lon[fix] - lon[anchor])
        east = min(east, 360 - east) * math.cos(math.radians(lat[fix] + lat[anchor]) / 2)
        away_m = METRES_PER_DEGREE * math.sqrt(east**2 + (lat[fix] - lat[anchor]) ** 2)
        if opens[fix] or away_m >= radius_m:
            opens[fix], anchor = True, fix


def _without_spikes(logs: Logs, rules: StayRules) -> Logs:
    """Drop single fixes that leave the radius, between two that are near in place and time."""
    far = logs.step_m > rules.radius_m
    fix = np.flatnonzero(far[:-1] & far[1:])
    across_m = distance_m(
        logs.lon[fix - 1], logs.lat[fix - 1], logs.lon[fix + 1], logs.lat[fix + 1]
    )
    brief = logs.time[fix + 1] - logs.time[fix - 1] < rules.min_s
    spikes = fix[brief & (across_m < rules.radius_m)]
    return logs.take(np.delete(np.arange(len(far)), spikes)) if len(spikes) else logs


def _located(logs: Logs, first: Ints, last: Ints, departure: Floats) -> Stays:
    """A stay lies at the mean of its fixes, each weighted by the time until the next."""
    offsets, fixes = ragged.spans(first, last - first + 1)
    held_s = logs.time[np.minimum(fixes + 1, len(logs.time) - 1)] - logs.time[fixes]
    held_s[offsets[1:] - 1] = departure - logs.time[last]
    east = (logs.lon[fixes] - np.repeat(logs.lon[first], np.diff(offsets)) + 180) % 360 - 180
    total_s = departure - logs.time[first]
    lon = (logs.lon[first] + ragged.sums(east * held_s, offsets) / total_s + 180) % 360 - 180
    lat = ragged.sums(logs.lat[fixes] * held_s, offsets) / total_s
    return Stays(logs, first, last, departure, lon, lat)


def _joined(stays: Stays, stretch: Ints, rules: StayRules) -> Stays:
    """Join the parts of a stay that drift has split: in one place, and soon after each other."""
    logs, first, last, departure, lon, lat = stays
    opens = np.ones(len(first), bool)
    opens[1:] = (
        (stretch[first[1:]] != stretch[last[:-1]])
        | (logs.time[first[1:]] - departure[:-1] >= rules.min_s)
        | (distance_m(lon[:-1], lat[:-1], lon[1:], lat[1:]) > rules.radius_m)
    )
    closes = np.roll(opens, -1)
    return _located(logs, first[opens], last[closes], departure[closes])


def with_places(stays: pl.DataFrame, radius_m: float) -> pl.DataFrame:
    """Add each stay's `place`, numbered from that with the most time, and its driver's `visits`.

    The longest stay that is not within the radius of a place founds one, and each stay belongs to
    the nearest. Unlike clustering by density, this cannot chain a street of stops into one place.
    """
    from scipy.spatial import KDTree

    lon, lat = (np.radians(stays[axis].to_numpy()) for axis in ("lon", "lat"))
    points = EARTH_RADIUS_M * np.column_stack(
        [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
    )
    duration_s = stays["duration_s"].to_numpy()
    tree, taken, founders = KDTree(points), np.zeros(len(stays), bool), []
    for stay in np.lexsort((lat, lon, -duration_s)).tolist():
        if not taken[stay]:
            founders.append(stay)
            taken[tree.query_ball_point(points[stay], radius_m)] = True
    place = np.asarray(KDTree(points[founders]).query(points)[1], np.int64)
    ranks = np.argsort(np.argsort(-np.bincount(place, duration_s), kind="stable"))
    stays = stays.with_columns(place=ranks[place] + 1)
    return stays.with_columns(visits=pl.len().over("driver", "place").cast(pl.Int64))


def local_clock(table: pl.DataFrame, seconds: str) -> pl.Series:
    """A column of seconds as the clock showed them at each row's `lon` and `lat`."""
    lon, lat, instants = (table[name].to_numpy() for name in ("lon", "lat", seconds))
    local = as_datetimes(np.floor(instants) + utc_offsets_s(lon, lat, instants))
    return local.dt.replace_time_zone(None)


def with_times(table: pl.DataFrame, *names: str) -> pl.DataFrame:
    """Turn columns of seconds into UTC instants, and add each as text in local time."""
    return table.with_columns(
        *(as_datetimes(table[name].to_numpy()).alias(name) for name in names),
        **{f"local_{name}": local_clock(table, name).dt.strftime("%F %T") for name in names},
    )


def stay_table(stays: pl.DataFrame) -> pl.DataFrame:
    """A row for each stay of `with_places`."""
    return with_times(stays, "arrival", "departure").select(
        *("driver", "place", "visits", "lon", "lat", "arrival", "departure", "duration_s"),
        *("local_arrival", "local_departure", "unrecorded_s", "fixes"),
    )


def place_table(stays: pl.DataFrame) -> pl.DataFrame:
    """A row for each place of `with_places`, at its longest stay."""
    duration_s = pl.col("duration_s")
    return (
        stays.with_columns(
            day=local_clock(stays, "arrival").dt.date(),
            arrival=as_datetimes(stays["arrival"].to_numpy()),
        )
        .group_by("place")
        .agg(
            pl.col("lon", "lat").get(duration_s.arg_max()),
            visits=pl.len(),
            drivers=pl.col("driver").n_unique(),
            days=pl.col("day").n_unique(),
            total_s=duration_s.sum(),
            median_s=duration_s.median(),
            first_arrival=pl.col("arrival").min(),
            last_arrival=pl.col("arrival").max(),
        )
        .cast({pl.UInt32: pl.Int64})
        .sort("place")
    )
