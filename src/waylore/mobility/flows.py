"""Origin-destination flows: the trips from each zone to each other one."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import shapely

from waylore._core.arrays import Array, Floats
from waylore._core.display import counted, log
from waylore._core.geometry import distance_m
from waylore.errors import InputError
from waylore.mobility.periods import USUAL_PERIODS, Period
from waylore.mobility.zones import Zoned
from waylore.trips import Trips
from waylore.trips.clock import DAY_S, local_time

_PERIOD_OF_HOUR = {
    hour: name
    for name, hours in USUAL_PERIODS.items()
    for hour in np.flatnonzero(Period.parse(hours, "by").holds(60 * np.arange(24))).tolist()
}
GROUPS = {
    "hour": pl.col("hour").cast(pl.Int64),
    "period": pl.col("hour").cast(pl.Int64).replace_strict(_PERIOD_OF_HOUR, return_dtype=pl.String),
    "day_type": pl.when(pl.col("weekday") >= 5)
    .then(pl.lit("weekend"))
    .when(pl.col("weekday") < 5)
    .then(pl.lit("weekday")),
    "day": pl.col("day").cast(pl.Int32).cast(pl.Date),
    "driver": pl.col("driver"),
    "mode": pl.col("mode"),
}


def zoned_trips(
    trips: Trips, locate: Callable[[Floats, Floats], Zoned], by: Sequence[str]
) -> tuple[pl.DataFrame, Zoned]:
    """A row for each trip with two ends: its zones' numbers, or null, and its `GROUPS`."""
    for name in {"driver", "mode"}.intersection(by).difference(trips.table.columns):
        raise InputError(f"`by=` names {name}, and these trips have none.")
    if {"hour", "period", "day_type", "day"}.intersection(by) and np.isnan(trips.departure).all():
        raise InputError("`by=` needs times here, and these trips have none.")
    rows = np.flatnonzero(trips.fix_counts > 1)
    if not len(rows):
        raise InputError("Flows need trips of two or more fixes, and there are none.")
    if len(rows) < len(trips):
        log.warning("Left out %s of under two fixes.", counted(len(trips) - len(rows), "trip"))
    lon, lat = (
        np.stack([trips.at_start(axis)[rows], trips.at_end(axis)[rows]])
        for axis in (trips.lon, trips.lat)
    )
    zoned = locate(lon.ravel(), lat.ravel())
    if (zoned.zone < 0).all():
        raise InputError(f"No trip starts or ends in a zone. The trips lie at {trips.box}.")
    origin, destination = (pl.Series(end).replace(-1, None) for end in zoned.zone.reshape(2, -1))
    if outside := int((origin.is_null() | destination.is_null()).sum()):
        share = f"{outside:,} of {counted(len(rows), 'trip')}"
        log.warning("An end lies outside every zone in %s; its zone is left empty.", share)
    hour, weekday = trips.local_time(trips.departure)
    day = trips.departure // DAY_S
    day += (weekday - local_time(trips.departure, "UTC").weekday + 1) % 7 - 1
    clock = pl.DataFrame({"hour": hour, "weekday": weekday, "day": day}, nan_to_null=True)
    table = trips.table.with_columns(clock)[rows]
    return table.select(
        *(GROUPS[name].alias(name) for name in by),
        origin=origin,
        destination=destination,
        duration_s=pl.Series(trips.duration_s[rows], nan_to_null=True),
        straight_m=distance_m(lon[0], lat[0], lon[1], lat[1]),
    ), zoned


def flow_table(ends: pl.DataFrame, zoned: Zoned, by: Sequence[str]) -> pl.DataFrame:
    """A row for each pair of zones with trips, the busiest first, and a line between them."""
    keys = ["origin", "destination", *by]
    table = (
        ends.group_by(keys)
        .agg(
            trips=pl.len().cast(pl.Int64),
            median_duration_s=pl.col("duration_s").median(),
            median_straight_m=pl.col("straight_m").median(),
        )
        .sort(-pl.col("trips"), *keys, nulls_last=True)
    )
    pairs = table.select("origin", "destination").drop_nulls().unique()
    centres = shapely.get_coordinates(shapely.point_on_surface(zoned.shapes))
    pairs = pairs.with_columns(geometry=_wkb(shapely.linestrings(centres[pairs.to_numpy()])))
    table = table.join(pairs, ["origin", "destination"], "left", maintain_order="left")
    return table.with_columns(zoned.names.gather(table[end]).alias(end) for end in keys[:2])


def zone_table(ends: pl.DataFrame, zoned: Zoned, by: Sequence[str]) -> pl.DataFrame:
    """A row for each zone with its polygon; with `by`, for each zone and group that has trips."""
    within = (pl.col("origin") == pl.col("destination")).fill_null(False)
    sides = [
        ends.select(*by, zone="origin", departures=1, internal=within),
        ends.select(*by, zone="destination", arrivals=1),
        *([] if by else [pl.DataFrame({"zone": np.arange(len(zoned.names))})]),
    ]
    table = (
        pl.concat(sides, how="diagonal_relaxed")
        .drop_nulls("zone")
        .group_by("zone", *by)
        .agg(pl.col("departures", "arrivals", "internal").sum().cast(pl.Int64))
        .sort("zone", *by, nulls_last=True)
    )
    zone = table["zone"]
    return table.with_columns(
        zone=zoned.names.gather(zone), geometry=_wkb(zoned.shapes).gather(zone)
    )


def _wkb(shapes: Array) -> pl.Series:
    return pl.Series(shapely.to_wkb(shapes).tolist(), dtype=pl.Binary)
