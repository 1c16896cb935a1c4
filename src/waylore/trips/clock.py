"""Time zones, and instants as table columns or as local hours and weekdays."""

import re
import statistics
from datetime import timedelta, timezone, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import polars as pl
import tzfpy

from waylore._core.arrays import Floats, Ints
from waylore._io import spill
from waylore.errors import InputError

DAY_S = 86_400
_STRIPS_PER_DEGREE = 200
_ZONE_DECIMALS = 3
"""Places within about 100 m share one look-up of their zone."""
_VOTERS = 5
"""This many fixes decide the zone of a strip, so that one wrong position cannot."""


class LocalTime(NamedTuple):
    """Local hours and weekdays. Both are NaN where the instant is unknown."""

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


def utc_offsets_s(lon: Floats, lat: Floats, seconds: Floats) -> Floats:
    """How far the local time at each place is ahead of UTC at each instant; NaN if unknown."""
    known = np.flatnonzero(np.isfinite(lon + lat + seconds))
    squares, square = np.unique(
        np.round(lon[known], _ZONE_DECIMALS) + 1j * np.round(lat[known], _ZONE_DECIMALS),
        return_inverse=True,
    )
    zones = [tzfpy.get_tz(at.real, at.imag) or "UTC" for at in squares]
    names, zone = np.unique(zones, return_inverse=True)
    offsets = np.full(len(lon), np.nan)
    for number, name in enumerate(names.tolist()):
        rows = known[zone[square] == number]
        local = as_datetimes(seconds[rows]).dt.convert_time_zone(name).dt
        offsets[rows] = (local.base_utc_offset() + local.dst_offset()).dt.total_seconds()
    return offsets


def zone_named(name: str) -> tzinfo:
    """A zone from its name in any case, or from an offset such as +08:00 or UTC-3."""
    if offset := re.fullmatch(r"(?i)(?:UTC|GMT)?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", name):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-ahead if offset[1] == "-" else ahead)
    if known := _zone_names().get(name.lower()):
        return ZoneInfo(known)
    raise InputError(f"`timezone=` takes a zone like Europe/Lisbon, UTC or +08:00, not {name!r}.")


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def local_zone(lon: Floats, lat: Floats) -> str:
    """The commonest zone at five quantiles of longitude, so that row order does not matter."""
    counts = np.zeros(360 * _STRIPS_PER_DEGREE + 1, np.int64)
    for rows in spill.chunks(len(lon)):
        counts += np.bincount(_strips(lon[rows][~np.isnan(lon[rows])]), minlength=len(counts))
    ranks = counts.sum() * np.array([5, 3, 7, 1, 9]) // 10
    probes = np.searchsorted(counts.cumsum(), ranks, side="right")
    westmost = {probe: np.empty(0, complex) for probe in probes.tolist()}  # sorts by lon, then lat
    for rows in spill.chunks(len(lon)):
        strips = _strips(np.fmin(lon[rows], 360))
        for probe, held in westmost.items():
            at = np.flatnonzero(strips == probe)
            found = np.append(held, lon[rows][at] + 1j * lat[rows][at])
            westmost[probe] = np.partition(found, min(_VOTERS, len(found) - 1))[:_VOTERS]
    zones = (
        [tzfpy.get_tz(at.real, at.imag) or "UTC" for at in np.sort(westmost[p])] for p in probes
    )
    return _commonest([_commonest(voters) for voters in zones])


def _commonest(zones: list[str]) -> str:
    """Of two that are as common, a zone on land is likelier than one at sea."""
    return min(statistics.multimode(zones), key=lambda zone: zone.startswith("Etc/"))


def _strips(lon: Floats) -> Ints:
    return ((lon + 180) * _STRIPS_PER_DEGREE).astype(np.int32)
