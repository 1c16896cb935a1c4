"""Distance and time by driver and day, from all of a log and not only its trips.

Each step from one fix to the next has one state, so that the times of a day add up.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore.city import City
from waylore.matching import match_trips
from waylore.matching.outliers import find_outliers
from waylore.matching.preprocessing import COARSEST_TICK_S, OUTLIER
from waylore.mobility.logs import COLD_START_M, WALKING_MPS, FleetRecord, Logs
from waylore.trips.cleaning.cutting import GAP_S, STOP_S
from waylore.trips.clock import as_datetimes
from waylore.trips.rows import TOP_M_S
from waylore.trips.stops import still_steps

GROUPS = {
    "driver": pl.col("driver"),
    "day": pl.col("day"),
    "week": pl.col("day").dt.truncate("1w"),
    "month": pl.col("day").dt.truncate("1mo"),
}
_STATES = ("driving", "idle", "vacant", "parked", "unrecorded")
_DRIVING, _IDLE, _VACANT, _PARKED, _UNRECORDED = range(len(_STATES))
_IDLE_S, _IDLE_M = 120.0, 50.0
"""Longer than most red lights."""
_DRIFT_M = 150.0
"""A parked receiver wanders this far; the cutting of logs allows as much."""
_MANOEUVRE_S = 60.0
"""At each end of a stop, the vehicle is within its radius but may be moving."""


class _Calendar(NamedTuple):
    """Consecutive local days, and the instant at which each begins."""

    days: pl.Series
    midnights: Floats

    @classmethod
    def covering(cls, instants: Floats, timezone: str) -> "_Calendar":
        zone, epoch = ZoneInfo(timezone), datetime.fromtimestamp(0, UTC)
        first, last = (
            (epoch + timedelta(seconds=float(at))).astimezone(zone).date()
            for at in (instants.min(), instants.max())
        )
        days = pl.date_range(first, last + timedelta(1), eager=True)
        return cls(days, np.array([datetime.combine(d, time(), zone).timestamp() for d in days]))

    def number(self, instants: Floats) -> Ints:
        return np.searchsorted(self.midnights, instants, side="right") - 1


def summary_table(
    fleet: FleetRecord, city: City | None, by: Sequence[str], jobs: int | None
) -> pl.DataFrame:
    """Sums by some of `GROUPS`. Without a map, distances are straight lines between fixes."""
    parts = [part for logs in fleet.logs() for part in _sums(logs, fleet, city, jobs)]
    keys = [GROUPS[name].alias(name) for name in by] or [pl.lit(0).alias("all")]

    def total(unit: str, *states: int) -> pl.Expr:
        return pl.col(unit).filter(pl.col("state").is_in(states)).sum()

    table = (
        pl.concat(parts, how="diagonal_relaxed")
        .group_by(keys)
        .agg(
            trips=pl.col("departure").count().cast(pl.Int64),
            distance_m=pl.col("metres").sum(),
            trip_m=total("metres", _DRIVING, _IDLE),
            vacant_m=total("metres", _VACANT, _PARKED),
            unrecorded_m=total("metres", _UNRECORDED),
            drift_m=pl.col("drift_m").sum(),
            **{f"{name}_s": total("seconds", state) for state, name in enumerate(_STATES)},
            local_first_departure=_clock_at("local_departure", pl.col("departure").arg_min()),
            local_last_arrival=_clock_at("local_arrival", pl.col("arrival").arg_max()),
            first_departure=pl.col("departure").min(),
            last_arrival=pl.col("arrival").max(),
        )
    )
    return fleet.labelled(table.sort(by) if by else table.drop("all"))


def _clock_at(column: str, row: pl.Expr) -> pl.Expr:
    return pl.col(column).get(row).dt.strftime("%F %T")


def _sums(
    logs: Logs, fleet: FleetRecord, city: City | None, jobs: int | None
) -> list[pl.DataFrame]:
    """Frames of trips, seconds and metres, each by driver and day."""
    calendar = _Calendar.covering(logs.time, logs.timezone)

    def frame(fixes: Logs, instants: Floats, **columns: object) -> pl.DataFrame:
        day = calendar.days.gather(calendar.number(instants))
        return pl.DataFrame({"driver": fixes.driver, "day": day, **columns})

    starts = logs.take(np.flatnonzero((logs.trip >= 0) & ~_in_trip(logs)))
    arrival = as_datetimes(starts.time + fleet.trips.duration_s[starts.trip])
    trips = frame(starts, starts.time, departure=as_datetimes(starts.time), arrival=arrival)
    local = pl.col("departure", "arrival").dt.convert_time_zone(logs.timezone)
    trips = trips.with_columns(local.dt.replace_time_zone(None).name.prefix("local_"))

    # Outliers are judged within a trip: after a silence, a first fix is often stale.
    runs = logs.cut_before((np.diff(logs.trip, prepend=-1) != 0) | (logs.step_s > GAP_S)).offsets
    profile = "car" if city is None else city.profile
    logs = logs.take(np.flatnonzero(~find_outliers(runs, logs.lon, logs.lat, logs.time, profile)))
    state = _states(logs)
    times = _seconds(logs, state, calendar, frame)

    kept: Ints = np.flatnonzero(~_drifting(logs, state))
    moving, state = logs.take(kept), state[kept]
    drift_m = (np.diff(np.cumsum(logs.step_m)[kept], prepend=0) - moving.step_m).round(3).clip(0)
    road_m = np.full(len(kept), np.nan)
    if city is not None:
        skipped = _jumps(moving) | (state == _UNRECORDED) | (state == _PARKED)
        kept, road_m = _along_roads(moving.cut_before(skipped), city, jobs)
        moving, state, drift_m = moving.take(kept), state[kept], drift_m[kept]
    straight_m = np.where(_jumps(moving), 0, moving.step_m)
    lengths = {"straight_m": straight_m, "road_m": np.where(np.isnan(road_m), straight_m, road_m)}
    metres = (
        frame(moving, moving.time, state=state, trip=moving.trip, drift_m=drift_m, **lengths)
        .group_by("driver", "day", "state", "trip")
        .sum()
        .with_columns(metres=pl.max_horizontal("straight_m", "road_m"))
    )
    return [trips, *times, metres.select("driver", "day", "state", "metres", "drift_m")]


def _jumps(logs: Logs) -> Bools:
    """The steps that no vehicle could make, even if a stale position was catching up."""
    step_s = np.where(logs.step_s > 0, logs.step_s, COARSEST_TICK_S)
    around_s = np.roll(step_s, 1) + step_s + np.roll(step_s, -1)
    return np.asarray(logs.step_m > _DRIFT_M + TOP_M_S * around_s)


def _in_trip(logs: Logs) -> Bools:
    """Whether the step to each fix is part of a trip."""
    return np.asarray((logs.trip >= 0) & (np.diff(logs.trip, prepend=-1) == 0))


def _states(logs: Logs) -> Ints:
    """The state of the step to each fix."""
    in_trip, silent = _in_trip(logs), logs.step_s > GAP_S
    idle = still_steps(logs, logs.offsets, _IDLE_S, _IDLE_M)
    parked = still_steps(logs, logs.offsets, STOP_S, _DRIFT_M)
    parked |= silent & (logs.step_m <= COLD_START_M)
    # A log that never moves is read as one trip, though nobody drove.
    in_trip &= np.isin(logs.trip, np.unique(logs.trip[in_trip & ~parked]))
    # A sparse log may be of a vehicle on the move, but not if it got no further than a walker.
    driving = in_trip & ~(silent & (logs.step_m < WALKING_MPS * logs.step_s))
    cases = [in_trip & idle, driving, parked & ~in_trip, silent]
    return np.select(cases, [_IDLE, _DRIVING, _PARKED, _UNRECORDED], _VACANT)


def _seconds(
    logs: Logs, state: Ints, calendar: _Calendar, frame: Callable[..., pl.DataFrame]
) -> list[pl.DataFrame]:
    """A step across midnight is shared between the days of its two fixes."""
    before = logs.time - np.nan_to_num(logs.step_s)
    first_day, last_day = calendar.number(before), calendar.number(logs.time)
    early_s = np.minimum(logs.time, calendar.midnights[first_day + 1]) - before
    late_s = (logs.time - calendar.midnights[last_day]) * (last_day > first_day)
    return [
        frame(logs, at, state=state, seconds=seconds).group_by("driver", "day", "state").sum()
        for at, seconds in ((before, early_s), (logs.time, late_s))
    ]


def _drifting(logs: Logs, state: Ints) -> Bools:
    """The fixes in the midst of a parked time, whose steps are only the receiver's noise."""
    parked = state == _PARKED
    began = np.maximum.accumulate(np.where(parked, 0, np.arange(len(state))))
    ends = np.flatnonzero(~np.roll(parked, -1))
    ended = ends[np.searchsorted(ends, np.arange(len(state)))]
    margin_s = np.minimum(logs.time - logs.time[began], logs.time[ended] - logs.time)
    return np.asarray(margin_s > _MANOEUVRE_S)


def _along_roads(logs: Logs, city: City, jobs: int | None) -> tuple[Ints, Floats]:
    """The fixes that matching keeps, and the length of route to each; NaN where there is none."""
    counts = np.diff(logs.offsets)
    trips = logs.as_trips(logs.offsets[:-1][counts > 1], counts[counts > 1])
    matched, given = match_trips(trips, city, jobs=jobs), np.repeat(counts > 1, counts)
    along_m, part, outlier = np.full((3, len(given)), np.nan)
    along_m[given], outlier[given] = matched.fixes.along_m, matched.fixes.status == OUTLIER
    part[given] = np.append(np.cumsum(matched.routes.part_starts), np.nan)[matched.fix_rows]
    kept = np.flatnonzero(outlier != 1)
    joined = np.diff(part[kept], prepend=np.nan) == 0
    return kept, np.where(joined, np.diff(along_m[kept], prepend=np.nan), np.nan)
