"""Ids that are not what they seem: one number in two spellings, or a number for "no trip"."""

import numpy as np
import polars as pl

from waylore.trips.rows import BATCH_ROWS, Account, Fixes, distinct, flags

_NO_TRIP = ["0", "-1", "0.0", "-1.0"]


def one_form(ids: pl.Series) -> pl.Series:
    """100.0 as 100 where both occur: a data frame writes the first once a cell is missing."""
    if ids.dtype != pl.String or not ids.str.ends_with(".0").any():
        return ids
    whole = ids.str.replace(r"^(-?\d+)\.0$", "$1")
    return whole.zip_with(whole.is_in(ids.implode()).fill_null(False), ids)


def without_fillers(fixes: Fixes, labels: pl.DataFrame, account: Account) -> pl.Series:
    """The trip ids, with null for a 0 or -1 that fills the time between a vehicle's other trips."""
    ids = labels["trip_id"]
    filler = flags(ids.cast(pl.String).is_in(_NO_TRIP))
    times = fixes.time[filler[fixes.label]] if filler.any() else np.empty(0)
    if np.isnan(times).all():
        return ids
    owner, _ = distinct(labels.select("driver", "vehicle", "file"))
    near = (fixes.time >= np.nanmin(times)) & (fixes.time <= np.nanmax(times))
    near &= np.isin(owner, owner[filler])[fixes.label]
    part = fixes[np.flatnonzero(near)[: 4 * BATCH_ROWS]]
    part = part[np.lexsort((part.time, owner[part.label]))]
    trip = distinct(labels.select("trip_id"))[0][part.label]
    change = np.flatnonzero((np.diff(trip) != 0) & (np.diff(owner[part.label]) == 0))
    starts, ends = filler[part.label[change]], filler[part.label[change + 1]]
    begun = np.unique(np.stack([owner[part.label], trip])[:, change[starts] + 1], axis=1).shape[1]
    # Trips that run side by side take turns again and again; one between fillers begins once.
    if min(starts.sum(), ends.sum(), begun) <= 0.4 * len(change) or len(part) < 3 * len(change):
        return ids
    account.warn(
        "ids",
        f"trip id {ids[int(filler.argmax())]} was taken to mean no trip, since it comes between "
        "the others; --column trip_id=NAME keeps it",
    )
    return ids.set(pl.Series(filler), None)
