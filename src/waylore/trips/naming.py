"""A trip's id: the user's own where that names one trip, and otherwise one made to."""

import polars as pl

from waylore.errors import InputError
from waylore.trips.rows import Account

_FILE_STEM = pl.col("file").cast(pl.String).str.replace(r"(?i)\.\w+(\.gz)?$", "")


def name_trips(trips: pl.DataFrame, several_files: bool, account: Account) -> pl.DataFrame:
    """The columns `trip_id` and `driver` for trips in order of departure, from their labels."""
    given = trips["trip_id"]
    lone_fixes = trips["fixes"].max() == 1
    if lone_fixes and "no trip id" in account.reading().dropped:
        raise InputError("Each trip id is on one row only. Fill it in on every row of its trip.")
    if lone_fixes and len(trips) > 2:
        account.warn(
            "ids",
            "every trip has one fix. If a column that numbers the rows was taken for the trip or "
            "the driver, leave it out with --column trip_id= or --column driver=",
        )
    if given.has_nulls():
        trips = trips.with_columns(_made_up(several_files))
    renamed = 0
    if trips["trip_id"].n_unique() < len(trips):
        trips = _told_apart(trips)
        renamed = int((trips["trip_id"] != given.cast(pl.String)).sum())
    table = trips.select("trip_id")
    if owners := [name for name in ("driver", "vehicle") if trips[name].count()]:
        table = table.with_columns(trips.select(driver=pl.coalesce(owners)))
    if not renamed:
        return table
    account.warn(
        "ids",
        f"{renamed:,} trips share their id with another vehicle's, file's or row's; "
        "their trip_id now says which, and given_id is the original",
    )
    return table.with_columns(given_id=given)


def _made_up(several_files: bool) -> pl.Expr:
    """A log's name, or else its owner's or its file's, and a number if that is not enough."""
    name = pl.col("log").cast(pl.String).replace("", None)
    owner = pl.coalesce(pl.col("vehicle").cast(pl.String), pl.col("driver").cast(pl.String))
    stem = pl.coalesce(name, owner, _FILE_STEM if several_files else None)
    namesakes = (stem, pl.when(name.is_not_null()).then("file"), pl.col("trip_id").is_null())
    number = pl.int_range(1, pl.len() + 1).over(namesakes)
    enough = (pl.len().over(namesakes) == 1) & stem.is_not_null() & owner.is_null()
    made = pl.concat_str(stem, pl.when(~enough).then(number), separator="-", ignore_nulls=True)
    return pl.col("trip_id").cast(pl.String).fill_null(made)


def _told_apart(trips: pl.DataFrame) -> pl.DataFrame:
    """Outputs are keyed by trip id, so ids that clash get what distinguishes them."""
    name = pl.col("trip_id")
    trips = trips.with_columns(name.cast(pl.String), file=_FILE_STEM)
    for scope in ("vehicle", "driver", "file"):
        if trips[scope].n_unique() > 1:
            prefixed = pl.concat_str(scope, name, separator="/", ignore_nulls=True)
            differs = pl.col(scope).n_unique().over(name) > 1
            trips = trips.with_columns(trip_id=pl.when(differs).then(prefixed).otherwise(name))
    while trips["trip_id"].n_unique() < len(trips):
        number = pl.int_range(1, pl.len() + 1).over(name)
        numbered = pl.format("{}#{}", name, number)
        trips = trips.with_columns(trip_id=pl.when(number > 1).then(numbered).otherwise(name))
    return trips
