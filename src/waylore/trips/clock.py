"""Time zones, and instants as table columns or as local hours and weekdays."""

import math
import re
import statistics
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from numbers import Real
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import polars as pl
import tzfpy

from waylore._core.arrays import Floats, Ints
from waylore._io import spill
from waylore.errors import InputError

DAY_S = 86_400
FARTHEST_S = 7e9
"""Times further from 1970, such as the years 1 and 9999, are placeholders for unknown."""
_STRIPS_PER_DEGREE = 200
_ZONE_DECIMALS = 3
"""Places within about 100 m share one look-up of their zone."""
_FEW_PLACES = 16
"""Fewer are quicker to look up one by one."""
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
    wall_ms = np.rint(seconds * 1000)
    if timezone != "UTC":
        wall_ms += 1000 * _zone_offsets_s(timezone, seconds)
    hours = wall_ms / 3_600_000
    return LocalTime(hours % 24, (hours // 24 + 3) % 7)  # 1 January 1970 was a Thursday


def utc_offsets_s(lon: Floats, lat: Floats, seconds: Floats) -> Floats:
    """How far the local time at each place is ahead of UTC at each instant; NaN if unknown."""
    lon, lat = lon.round(_ZONE_DECIMALS), lat.round(_ZONE_DECIMALS)
    if len(lon) < _FEW_PLACES:
        return np.array(list(map(_offset_s, lon.tolist(), lat.tolist(), seconds.tolist())), float)
    known = np.flatnonzero(np.isfinite(lon + lat + seconds))
    squares, square = np.unique(lon[known] + 1j * lat[known], return_inverse=True)
    zones = [zone_at(at.real, at.imag) for at in squares.tolist()]
    names, zone = np.unique(zones, return_inverse=True)
    offsets = np.full(len(lon), np.nan)
    for number, name in enumerate(names.tolist()):
        rows = known[zone[square] == number]
        offsets[rows] = _zone_offsets_s(name, seconds[rows])
    return offsets


def _offset_s(lon: float, lat: float, seconds: float) -> float:
    if not math.isfinite(lon + lat + seconds):
        return math.nan
    zone = zone_at(lon, lat)
    steady_s = steady_offset_s(zone, seconds // DAY_S)
    return _look_up_offsets_s(zone, np.array([seconds])).item() if steady_s is None else steady_s


def _zone_offsets_s(zone: str, seconds: Floats) -> Floats:
    """Polars is asked only about many instants, or on the day of a clock change."""
    if len(seconds) >= _FEW_PLACES and (seconds == seconds[0]).all():
        return _zone_offsets_s(zone, seconds[:1]).repeat(len(seconds))
    if len(seconds) < _FEW_PLACES:
        steady = [steady_offset_s(zone, one // DAY_S) for one in seconds.tolist()]
        if None not in steady:
            return np.array(steady, float)
    return _look_up_offsets_s(zone, seconds)


@lru_cache(4_096)
def steady_offset_s(zone: str, day: float) -> float | None:
    """The offset throughout a day since 1970; None if it changes."""
    start, end = _look_up_offsets_s(zone, np.array([day, day + 1]) * DAY_S).tolist()
    return start if start == end else None


def _look_up_offsets_s(zone: str, seconds: Floats) -> Floats:
    instants = as_datetimes(seconds)
    wall = instants.dt.convert_time_zone(zone).dt.replace_time_zone(None)
    return np.asarray(
        (wall.cast(pl.Int64) - instants.cast(pl.Int64)).cast(pl.Float64).to_numpy() / 1000
    )


def zone_at(lon: float, lat: float) -> str:
    """The name of the time zone at a place; UTC if that is unknown."""
    return (math.isfinite(lon + lat) and tzfpy.get_tz(lon, lat)) or "UTC"


def departures_s(departure: object, lon: Floats, lat: Floats) -> Floats:
    """When each place is left, in seconds since 1970. A time without a zone is local to each."""
    given, found = departure, None
    with suppress(ValueError, OverflowError):
        if isinstance(given, str):
            text = given.strip()
            given = datetime.now(UTC) if text.lower() == "now" else datetime.fromisoformat(text)
        if isinstance(given, datetime) and given.tzinfo is None:
            zones = map(ZoneInfo, map(zone_at, lon.tolist(), lat.tolist()))
            found = [given.replace(tzinfo=zone).timestamp() for zone in zones]
        elif isinstance(given, datetime | Real):
            found = [given.timestamp() if isinstance(given, datetime) else float(given)] * len(lon)
    if found is None or not all(abs(one) <= FARTHEST_S for one in found[:1]):
        raise InputError(
            f"`departure=` takes now, or a time such as 2026-03-02T08:30; not {departure!r}."
        )
    return np.array(found)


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
    zones = ([zone_at(at.real, at.imag) for at in np.sort(westmost[p])] for p in probes)
    return _commonest([_commonest(voters) for voters in zones])


def _commonest(zones: list[str]) -> str:
    """Of two that are as common, a zone on land is likelier than one at sea."""
    return min(statistics.multimode(zones), key=lambda zone: zone.startswith("Etc/"))


def _strips(lon: Floats) -> Ints:
    return ((lon + 180) * _STRIPS_PER_DEGREE).astype(np.int32)
