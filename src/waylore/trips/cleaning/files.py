"""What the names of files say: whose fixes they hold, and which files are copies."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from waylore.trips.encoding import distinct
from waylore.trips.options import FILE_NAME
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import FixColumns

FILE_STEM = (
    pl.col("file")
    .cast(pl.String)
    .str.replace(r"(?i)\.[a-z]\w*(\.gz|\.bz2)?$", "")
    .str.replace_all(r"(?i)\.(zip|kmz|xls[xm]?)/", "/")
)
"""A file's path without extensions. A zip file's members and a workbook's sheets lie below it."""
_BASE_NAME = FILE_STEM.str.split("/").list.last()
_SAME_DEGREES = 2e-5


def with_owners(attrs: pl.DataFrame, owners: Mapping[str, str], folder: str) -> pl.DataFrame:
    """Fill the roles that are to come from each file's name, or from its folder's."""
    parent = FILE_STEM.str.split("/").list.get(-2, null_on_oob=True).fill_null(folder)
    return attrs.with_columns(
        **{role: _BASE_NAME if name == FILE_NAME else parent for role, name in owners.items()}
    )


def drop_copies(fixes: FixColumns, attrs: pl.DataFrame, report: ReadLog) -> pl.DataFrame:
    """Drop a file whose fixes another of its name has in another format, as ride.gpx and ride.fit.

    Of the copies, the first one that has times is kept.
    """
    if attrs["file"].n_unique() < 2:
        return attrs
    file, files = distinct(attrs.select("file"))
    written = pl.col("file").cast(pl.String)
    files = files.with_columns(name=_BASE_NAME, kind=written.str.extract(r"(\.[^/]*)$"))
    files = files.with_columns(alike=pl.col("kind").n_unique().over("name") > 1)
    if not files["alike"].any():
        return attrs
    sums = np.zeros((5, len(files)))
    for part in fixes.parts():
        part = part[~np.isnan(part.lon)]
        dated = np.isfinite(part.time)
        terms = None, part.lon, part.lat, dated, np.where(dated, part.time, 0)
        sums += [np.bincount(file[part.code], weights, len(files)) for weights in terms]
    count, lon, lat, dated, time = sums
    files = files.with_columns(
        count=count, lon=lon / count.clip(1), lat=lat / count.clip(1), time=time / dated.clip(1)
    )
    files = files.with_row_index("row").filter("alike").sort(pl.col("time") == 0, "row")

    def near(name: str, most: float) -> pl.Expr:
        return (pl.col(name) - pl.col(name).first()).abs() < most

    # One copy may have local times and the other UTC.
    same = near("lon", _SAME_DEGREES) & near("lat", _SAME_DEGREES)
    same &= near("time", 14 * 3600) | (pl.col("time") == 0)
    same &= pl.col("kind") != pl.col("kind").first()
    copy = np.isin(file, files.filter(same.over("name", "count"))["row"].to_numpy())
    for part in fixes.parts() if copy.any() else ():
        repeated = copy[part.code] & ~np.isnan(part.lon)
        part.lon[repeated] = np.nan
        report.drop("copy of a file in another format", repeated.sum())
    unnamed = {"trip_id": None, "row_id": None, "log": pl.lit("", pl.Categorical)}
    return attrs.with_columns(
        pl.when(pl.Series(copy)).then(value).otherwise(name).alias(name)
        for name, value in unnamed.items()
    )
