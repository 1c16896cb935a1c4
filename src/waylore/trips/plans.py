"""Planned routes and other tables of points without times."""

import polars as pl

from waylore._io import spill
from waylore.trips.columns import plain
from waylore.trips.rows import Account, Fixes

_SEQUENCE = ("seq", "sequence", "stopsequence", "shapeptsequence", "stoporder", "pointorder")
_PERHAPS_SEQUENCE = ("order", "stop", "stopno", "point", "step")


def in_driving_order(batch: pl.DataFrame, ids: list[str], account: Account) -> pl.DataFrame:
    """Each route's points by the column that numbers them, if there is one."""
    for name in batch.columns if ids else []:
        if plain(name) not in _SEQUENCE + _PERHAPS_SEQUENCE or batch[name].dtype.is_nested():
            continue
        number = pl.col(name).cast(pl.Float64, strict=False)
        usable = number.is_not_null() & pl.struct(*ids, number.alias("\0")).is_unique()
        if plain(name) in _PERHAPS_SEQUENCE:  # 1, 2, 3, and not the codes of stops or orders
            usable &= (number.max() <= pl.len()).over(ids)
        if batch.select(usable.all()).item():
            account.note("order", f"points follow the column {name!r}")
            return batch.sort(pl.int_range(pl.len()).min().over(ids), number)
    return batch


def departure_keys(times: pl.DataFrame) -> pl.Series:
    """A number for each departure as written, before its date and zone are settled."""
    when = times.select(pl.concat_str("time", pl.col("date").fill_null(""))).to_series()
    return when.hash().set(when.is_null(), None).alias("leaves")


def route_departures(fixes: Fixes, labels: pl.DataFrame) -> pl.Series:
    """`leaves` where it tells routes apart, and null where departures are given stop by stop."""
    if not labels["leaves"].count():
        return labels["leaves"]
    ids = ["trip_id", "driver", "vehicle", "file"]
    plans = labels.select(*ids, "leaves", points=spill.tally(fixes.label, len(labels)))
    shared = (pl.col("points").sum().over(*ids, "leaves") > 1) & pl.col("leaves").is_not_null()
    plans = plans.with_columns(shared=shared)
    return plans.select(pl.when(pl.col("shared").all().over(ids)).then("leaves")).to_series()
