"""Which rows belong together, and what the resulting trips are called.

A track is the rows of one trip id, or of one log that has yet to be cut into trips.
"""

import numpy as np
import polars as pl

from waylore import ragged
from waylore.arrays import Ints
from waylore.errors import InputError
from waylore.trips.cutting import leaps
from waylore.trips.rows import BATCH_ROWS, Account, Fixes, distinct, flags

_LONGEST_TRIP_S = 12 * 3600
_LONGEST_PAUSE_S = 3600
_OWNERS = ("driver", "vehicle")


def gather_tracks(
    fixes: Fixes, labels: pl.DataFrame, account: Account
) -> tuple[pl.DataFrame, Ints]:
    """Put each track's rows together, in file order. Returns a row per track, and offsets."""
    labels = _settle_plain_ids(fixes, labels, account)
    for owner in _OWNERS:
        if 0 < labels[owner].null_count() < len(labels):  # given on a trip's first row only, say
            named = pl.col(owner).drop_nulls()
            sole = pl.when(named.n_unique() == 1).then(named.first()).over("trip_id", "file")
            sole = pl.when(pl.col("trip_id").is_not_null()).then(sole)
            labels = labels.with_columns(pl.col(owner).fill_null(sole))
    # Nothing ties one file's log to another's but a driver or a vehicle.
    unowned = pl.col("trip_id").is_null() & pl.all_horizontal(pl.col(_OWNERS).is_null())
    own_file = pl.when(unowned | pl.col("part").is_not_null()).then("file")
    keys = labels.select("trip_id", *_OWNERS, "log", "part", own_file)
    track, _ = distinct(keys)
    if labels["file"].n_unique() > 1 and _ids_restart(fixes, labels, track):
        has_id = pl.col("trip_id").is_not_null()
        track, _ = distinct(
            keys.with_columns(file=pl.when(has_id).then(labels["file"]).otherwise("file"))
        )
    first_labels = np.flatnonzero(np.diff(np.maximum.accumulate(track), prepend=-1))
    return labels[first_labels], _group(fixes, track)


def _group(fixes: Fixes, track_of_label: Ints) -> Ints:
    track = track_of_label[fixes.label]
    offsets = ragged.offsets_from(np.bincount(track))
    if (track[1:] < track[:-1]).any():
        # Sorting plain numbers is several times quicker than a stable argsort.
        order = track.astype(np.int64)
        del track
        order <<= 32
        order |= np.arange(len(order), dtype=np.uint32)
        order.sort()
        order &= 0xFFFFFFFF
        fixes.reorder(order)
    return offsets


def _settle_plain_ids(fixes: Fixes, labels: pl.DataFrame, account: Account) -> pl.DataFrame:
    """A column called `id` names vehicles if its values last longer than trips do."""
    plain = flags(labels["plain_id"])
    if not plain.any() or any(labels[owner].count() for owner in _OWNERS):
        return labels
    first, last = np.full(len(labels), np.nan), np.full(len(labels), np.nan)
    np.fmin.at(first, fixes.label, fixes.time)
    np.fmax.at(last, fixes.label, fixes.time)
    spans = labels.select("trip_id", first=first, last=last).filter(plain).group_by("trip_id")
    span_s = spans.agg(s=pl.col("last").max() - pl.col("first").min())["s"].fill_nan(0)
    if (span_s > _LONGEST_TRIP_S).sum() <= len(span_s) / 2:
        return labels
    account.note("ids", "the column 'id' names vehicles; --column trip_id=id makes each one trip")
    return labels.with_columns(
        vehicle=pl.when("plain_id").then("trip_id"),
        trip_id=pl.when(~pl.lit(pl.Series(plain))).then("trip_id"),
        log=pl.when("plain_id").then(pl.lit("")).otherwise("log"),
    )


def _ids_restart(fixes: Fixes, labels: pl.DataFrame, track: Ints) -> bool:
    """Whether files number their trips afresh, as against sharing trips that run on across them."""
    file, _ = distinct(labels.select("file"))
    pairs = pl.DataFrame({"track": track, "file": file}).filter(labels["trip_id"].is_not_null())
    shared = pairs.unique().filter(pl.col("track").is_duplicated())["track"].unique().sort()
    sampled = np.isin(track, shared.gather_every(len(shared) // 1000 + 1).to_numpy())
    part = fixes[sampled[fixes.label] & ~np.isnan(fixes.lon)][: 4 * BATCH_ROWS]
    part = part[np.lexsort((part.time, track[part.label]))]
    joins = (np.diff(track[part.label]) == 0) & (np.diff(file[part.label]) != 0)
    planned = flags(labels["planned"])[part.label[1:]]
    broken = leaps(part) | ~(np.diff(part.time) <= _LONGEST_PAUSE_S) | planned
    return bool((broken & joins).sum() > joins.sum() / 4)


def name_trips(trips: pl.DataFrame, several_files: bool, account: Account) -> pl.DataFrame:
    """The trips' `trip_id` and `driver`, from the labels of their tracks, in order of departure."""
    given = trips["trip_id"]
    if len(trips) > 2 and given.null_count() == 0 and trips["fixes"].max() == 1:
        if "no trip id" in account.reading().dropped:
            raise InputError(
                "Each trip id is on one row only. Fill it in on every row of its trip."
            )
        account.warn("ids", "every trip has one fix; if the ids number rows, use --column trip_id=")
    stem = pl.col("file").str.replace(r"(?i)\.\w+(\.gz)?$", "")
    trips = trips.with_columns(file=stem)
    if given.has_nulls():
        trips = trips.with_columns(_made_up(several_files))
    if trips["trip_id"].n_unique() < len(trips):
        trips = _told_apart(trips)
    driver = trips["driver"] if trips["driver"].count() else trips["vehicle"]
    if 0 < driver.count() < len(driver) and several_files and driver.name == "driver":
        driver = trips.select(pl.coalesce("driver", "vehicle")).to_series()
    table = trips.select("trip_id", **({"driver": driver} if driver.count() else {}))
    if (
        renamed := (given.dtype != table["trip_id"].dtype or given.dtype == pl.String)
        and (given.cast(pl.String) != table["trip_id"].cast(pl.String)).sum()
    ):
        account.warn(
            "ids",
            f"{renamed:,} trips share their id with another vehicle's, file's or row's; "
            "their trip_id now says which, and given_id is the original",
        )
        return table.with_columns(given_id=given)
    return table


def _made_up(several_files: bool) -> pl.Expr:
    """A log's name, or else its owner's or its file's, and a number if that is not enough."""
    named = pl.col("log").replace("", None)
    owner = pl.coalesce(pl.col("vehicle").cast(pl.String), pl.col("driver").cast(pl.String))
    stem = pl.coalesce(named, owner, pl.col("file") if several_files else None)
    group = (
        stem,
        pl.when(named.is_not_null()).then("file").alias("in"),
        pl.col("trip_id").is_null(),
    )
    number = pl.int_range(1, pl.len() + 1).over(group)
    enough = (
        (pl.len().over(group) == 1) & stem.is_not_null() & (named.is_not_null() | owner.is_null())
    )
    made = pl.concat_str(stem, pl.when(~enough).then(number), separator="-", ignore_nulls=True)
    return pl.col("trip_id").cast(pl.String).fill_null(made)


def _told_apart(trips: pl.DataFrame) -> pl.DataFrame:
    """Outputs are keyed by trip id, so ids that clash get what distinguishes them."""
    name = pl.col("trip_id")
    trips = trips.with_columns(name.cast(pl.String))
    for scope in ("vehicle", "driver", "file"):
        prefixed = pl.concat_str(scope, name, separator="/", ignore_nulls=True)
        differs = pl.col(scope).n_unique().over(name) > 1
        if trips[scope].n_unique() > 1:
            trips = trips.with_columns(trip_id=pl.when(differs).then(prefixed).otherwise(name))
    while trips["trip_id"].n_unique() < len(trips):
        number = pl.int_range(1, pl.len() + 1).over(name)
        trips = trips.with_columns(
            trip_id=pl.when(number > 1).then(pl.format("{}#{}", name, number)).otherwise(name)
        )
    return trips
