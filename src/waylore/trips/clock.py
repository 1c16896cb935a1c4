"""Instants as table columns, and as the hour and weekday of a place."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats


class LocalTime(NamedTuple):
    """A place's clock. Both are NaN where the instant is unknown."""

    hour: Floats
    """From 0 to 24, with its fraction."""
    weekday: Floats
    """Monday is 0."""


def as_datetimes(seconds: Floats) -> pl.Series:
    """Seconds since 1970 as a UTC column in milliseconds; NaN becomes null."""
    milliseconds = pl.Series(np.rint(seconds * 1000)).cast(pl.Int64, strict=False)
    return milliseconds.cast(pl.Datetime("ms", "UTC"))


def local_time(seconds: Floats, timezone: str) -> LocalTime:
    """The hour and weekday at these instants in a time zone."""
    wall = as_datetimes(seconds).dt.convert_time_zone(timezone).dt.replace_time_zone(None)
    hours = wall.cast(pl.Int64).cast(pl.Float64).to_numpy() / 3_600_000
    return LocalTime(hours % 24, (hours // 24 + 3) % 7)  # 1 January 1970 was a Thursday
