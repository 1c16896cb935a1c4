"""`read_trips`: any source of fixes to `Trips`."""

from pathlib import Path

import numpy as np
import polars as pl
import tzfpy

from waylore import ragged
from waylore.storage import PathLike
from waylore.trips.model import Reading, Trips


def read_trips(source: PathLike | pl.DataFrame) -> Trips:
    """Read a table with a row per fix, the Kaggle Porto layout, or planned routes."""
    if isinstance(source, pl.DataFrame):
        rows = source
    elif Path(source).suffix == ".parquet":
        rows = pl.read_parquet(Path(source))
    else:
        rows = pl.read_csv(Path(source), infer_schema=False)
    if "POLYLINE" in rows.columns:
        points = pl.col("POLYLINE").str.json_decode(pl.List(pl.List(pl.Float64)))
        rows = rows.select(trip_id="TRIP_ID", driver="TAXI_ID", start="TIMESTAMP", at=points)
        rows = rows.explode("at").drop_nulls("at")
        step = pl.int_range(pl.len()).over("trip_id") * 15
        rows = rows.with_columns(
            lon=pl.col("at").list.get(0),
            lat=pl.col("at").list.get(1),
            time=pl.from_epoch(pl.col("start").cast(pl.Int64) + step),
        )
    for name in ("time", "departure"):
        column = pl.col(name) if name in rows.columns else pl.lit(None, pl.Datetime)
        if rows.schema.get(name) == pl.String:
            column = column.str.to_datetime(time_zone="UTC")
        rows = rows.with_columns((column.dt.epoch("ms") / 1000).alias(name))
    if "trip_id" not in rows.columns:
        rows = rows.with_columns(trip_id=0)
    start = pl.coalesce("time", "departure").min().over("trip_id")
    rows = rows.with_columns(start=start).sort("start", "trip_id", "time", maintain_order=True)
    offsets = ragged.offsets_from(rows["trip_id"].rle().struct.field("len").to_numpy())
    firsts = rows[offsets[:-1]]
    lon, lat, time = (np.array(rows[name].cast(pl.Float64)) for name in ("lon", "lat", "time"))
    return Trips(
        firsts.select(name for name in ("trip_id", "driver", "mode") if name in rows.columns),
        offsets,
        lon,
        lat,
        time,
        np.array(firsts["start"]),
        tzfpy.get_tz(float(np.median(lon)), float(np.median(lat))),
        Reading(rows_read=len(rows)),
    )
