"""Ids that are not what they seem: one name in two spellings, or a number for "no trip"."""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._io import spill
from waylore.trips.cutting import ROAD_M_S, leaps
from waylore.trips.rows import BATCH_ROWS, Account, Fixes, distinct, flags

_NO_TRIP = ["0", "-1", "0.0", "-1.0"]


def one_form(ids: pl.Series) -> pl.Series:
    """100.0 as 100 where both occur: a data frame writes the first once a cell is missing."""
    if ids.dtype != pl.String or not ids.str.ends_with(".0").any():
        return ids
    whole = ids.str.replace(r"^(-?\d+)\.0$", "$1")
    return whole.zip_with(whole.is_in(ids.implode()).fill_null(False), ids)


def one_spelling(fixes: Fixes, names: pl.Series, account: Account) -> pl.Series:
    """Names that differ only in case or spaces become the commonest, unless they are far apart."""
    if names.dtype != pl.String or len(names) < 2:
        return names
    spellings = names.drop_nulls().unique()
    keys = spellings.str.to_lowercase().str.replace_all(r"\s", "")
    if keys.n_unique() == len(keys):
        return names
    clash = keys.is_duplicated()
    key = names.replace_strict(spellings.filter(clash), keys.filter(clash).rank("dense"), default=0)
    labels = pl.DataFrame({"key": key, "name": names, "spelling": names.rank("dense").fill_null(0)})
    key_of = key.to_numpy()
    sizes = np.bincount(key_of, spill.tally(fixes.label, len(names)) * (key_of > 0))
    found = pl.concat(
        _main_spellings(fixes.placed((key_of >= max(first, 1)) & (key_of < last)), labels)
        for first, last in ragged.batches(ragged.offsets_from(sizes.astype(int)), 4 * BATCH_ROWS)
    ).sort("name")
    if len(found):
        account.warn(
            "ids", "spellings such as {!r} and {!r} were taken for one".format(*found.row(0))
        )
    return names.replace(found["name"], found["main"])


def _main_spellings(fixes: Fixes, labels: pl.DataFrame) -> pl.DataFrame:
    """Each `name` whose fixes run on into those of its key's `main` one."""
    key, spelling = labels["key"].to_numpy(), labels["spelling"].to_numpy()
    fixes = fixes[np.lexsort((fixes.lat, fixes.lon, fixes.time, key[fixes.label]))]
    change, leap = np.zeros((2, len(fixes)), bool)
    change[1:] = (np.diff(key[fixes.label]) == 0) & (np.diff(spelling[fixes.label]) != 0)
    leap[1:] = change[1:] & leaps(fixes, ROAD_M_S)
    return (
        labels[fixes.label]
        .with_columns(change=change, leap=leap)
        .filter((pl.col("leap").sum() <= pl.col("change").sum() / 10).over("key"))
        .select("name", main=pl.col("name").mode().min().over("key"))
        .filter(pl.col("name") != pl.col("main"))
        .unique()
    )


def without_fillers(fixes: Fixes, labels: pl.DataFrame, account: Account) -> pl.Series:
    """The trip ids, with null for a 0 or -1 that fills the time between a vehicle's other trips."""
    ids = labels["trip_id"]
    filler = flags(ids.cast(pl.String).is_in(_NO_TRIP))
    first, last = np.inf, -np.inf
    for some in fixes.parts() if filler.any() else ():
        times = some.time[filler[some.label]]
        first, last = np.fmin.reduce(times, initial=first), np.fmax.reduce(times, initial=last)
    if first > last:
        return ids
    owner, _ = distinct(labels.select("driver", "vehicle", "file"))
    has_filler = np.isin(owner, owner[filler])
    part = fixes.where(
        lambda some: (some.time >= first) & (some.time <= last) & has_filler[some.label],
        4 * BATCH_ROWS,
    )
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
