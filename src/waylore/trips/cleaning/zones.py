"""Chooses the zone of each track's naive times: the user's, else the file's, else the local one."""

import re
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import tzfpy

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._io import spill
from waylore.errors import InputError
from waylore.trips.cleaning.cutting import GAP_S
from waylore.trips.cleaning.timestamps import GPS_ERA_S, extremes, localise
from waylore.trips.clock import zone_named
from waylore.trips.encoding import distinct, flags
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import TOP_M_S, FixColumns

_SQUARES_PER_DEGREE = 500
"""A zone is looked up at the middle of a square of about 200 m."""
_UNTIMED = 1e300
"""Ranks a fix without a time of its own after all that have one."""
_DEGREE_M = 112_000
_TOWN_M = 30_000
"""A log that stays within this distance keeps one clock, even beside a border."""


def to_utc(
    fixes: FixColumns, offsets: Ints, attrs: pl.DataFrame, given: str | None, report: ReadLog
) -> None:
    """Convert the naive times of whole tracks to UTC in place, each track by its own zone."""
    naive = flags(attrs["naive"])[fixes.code] & ~np.isnan(fixes.time)
    if not naive.any():
        return
    if given:
        report.note("time zone", f"times without a zone were read as {given}")
        localise(fixes, offsets, naive, zone_named(given), report)
        return
    is_log = attrs["log"].is_not_null().to_numpy() & ~flags(attrs["planned"])
    offsets = _split_at_zone_changes(fixes, offsets, is_log[fixes.code[offsets[:-1]]])
    naive = flags(attrs["naive"])[fixes.code] & ~np.isnan(fixes.time)
    first = _first_fixes(fixes, offsets, flags(attrs["planned"])[fixes.code])
    tracks = pl.DataFrame({"local": _zones_at(fixes.lon[first], fixes.lat[first])})
    if attrs["zone"].count():
        tracks = tracks.with_columns(_marks(attrs["zone"], fixes.code, offsets, naive))
    kind, kinds = distinct(tracks)
    for number, track in enumerate(kinds.iter_rows(named=True)):
        rows = naive if len(kinds) == 1 else naive & np.repeat(kind == number, np.diff(offsets))
        if track["local"] is None:  # no position, and so no zone
            fixes.time[rows] = np.nan
        elif rows.any():
            zone = _zone_of(track["local"], set(track.get("marks") or ()), report)
            localise(fixes, offsets, rows, zone, report)


def trip_zones(fixes: FixColumns, offsets: Ints, usual: str) -> pl.Series | None:
    """The zone in which each trip starts; None if that is the `usual` one for all."""
    filled = np.flatnonzero(np.diff(offsets))
    first, last = offsets[filled], offsets[filled + 1] - 1

    def fixes_at(rows: Ints) -> FixColumns:
        lon, lat, time = (spill.take(values, rows) for values in (fixes.lon, fixes.lat, fixes.time))
        return FixColumns(lon, lat, time, rows)

    starts, seconds = fixes_at(first), fixes_at(np.minimum(first + 1, last))
    # Few first steps are long enough, even by this generous measure, to start at a stray fix.
    degrees = np.abs(seconds.lon - starts.lon) + np.abs(seconds.lat - starts.lat)
    some = np.flatnonzero(degrees * _DEGREE_M > TOP_M_S * (seconds.time - starts.time))
    if len(some):
        heads = fixes_at(np.minimum(first[some, None] + np.arange(3), last[some, None]).ravel())
        sound = _first_fixes(heads, np.arange(len(some) + 1) * 3, np.zeros(len(heads), np.bool_))
        starts.lon[some], starts.lat[some] = heads.lon[sound], heads.lat[sound]
    found = _zones_at(starts.lon, starts.lat)
    if (found == usual).all():
        return None
    return pl.Series("zone", [usual]).new_from_index(0, len(offsets) - 1).scatter(filled, found)


def _split_at_zone_changes(fixes: FixColumns, offsets: Ints, is_log: Bools) -> Ints:
    """Offsets that also divide a log wherever it resumes in another zone after a long gap.

    Such a log is sorted by time in place. The gap must outlast the change of the clock, or the
    stretches would overlap.
    """
    (west, east), (south, north) = extremes(fixes.lon, offsets), extremes(fixes.lat, offsets)
    wide = is_log & (distance_m(west, south, east, north) > _TOWN_M)
    found = [offsets]
    for start, end in zip(offsets[:-1][wide], offsets[1:][wide], strict=True):
        log = fixes[start:end]
        placed_s = np.where(np.isnan(log.lon), np.nan, log.time)
        order = np.argsort(placed_s, kind="stable")
        order_s = placed_s[order]
        gaps_s = np.diff(order_s, prepend=-np.inf)
        resumes = np.flatnonzero(gaps_s > GAP_S)
        zones = _zones_at(log.lon[order[resumes]], log.lat[order[resumes]])
        splits, zone = [], zones.first()
        for at, name in zip(resumes[1:], zones[1:], strict=True):
            if name != zone and gaps_s[at] > _clock_change_s(str(zone), name, order_s[at]):
                splits.append(start + at)
                zone = name
        if splits:
            log.put(0, log[order])
            found.append(np.array(splits))
    return np.sort(np.concatenate(found))


def _clock_change_s(old: str, new: str, seconds: float) -> float:
    before, after = (datetime.fromtimestamp(seconds, ZoneInfo(z)).utcoffset() for z in (old, new))
    return ((after or timedelta()) - (before or timedelta())).total_seconds()


def _marks(zones: pl.Series, code: Ints, offsets: Ints, naive: Bools) -> pl.Series:
    """For each track, the list of zones that its naive times are marked with, null included."""
    rows = pl.DataFrame({"track": ragged.owners(offsets)[naive], "marks": zones[code[naive]]})
    found = rows.unique().cast({"marks": pl.String}).sort("marks").group_by("track").agg("marks")
    tracks = pl.DataFrame({"track": np.arange(len(offsets) - 1)}).cast(rows["track"].dtype)
    return tracks.join(found, "track", "left", maintain_order="left")["marks"]


def _zone_of(local: str, marks: set[str | None], report: ReadLog) -> tzinfo:
    """The zone of a track, from its local zone and the zones that its times are marked with."""
    zone: tzinfo = ZoneInfo(local)
    said = f"{local}, the local zone; `timezone=` overrides it"
    own = {local.upper(), *(datetime(2024, m, 1, tzinfo=zone).tzname() for m in (1, 7))}
    if foreign := sorted(mark for mark in marks if mark is not None and mark not in own):
        fault = f"is not a name of the local zone, {local}"
        if re.fullmatch(r"[+-]?\d+", foreign[0]):
            fault = f"is an offset of unclear sign or unit, and not that of the local zone, {local}"
        unclear = InputError(
            f"Times are marked {foreign[0]}, which {fault}. "
            "Say which zone they are in with `timezone=`, such as America/Chicago or -06:00."
        )
        if len(marks) > 1 or re.fullmatch(r"[+-]\d{3,4}", foreign[0]):  # -300 may be minutes
            raise unclear
        try:
            zone, said = zone_named(foreign[0]), f"{foreign[0]}, which the file names"
        except InputError:
            raise unclear from None
    report.note("time zone", f"times without a zone were read as {said}")
    return zone


def _first_fixes(fixes: FixColumns, offsets: Ints, planned: Bools) -> Ints:
    """Each track's earliest located fix, or the next if that one is a stray. No track is empty."""
    rank = np.where(planned | ~(fixes.time > GPS_ERA_S), _UNTIMED, fixes.time)
    rank[np.isnan(fixes.lon)] = np.inf
    (first, second, third), third_rank = _three_least(rank, offsets)

    def jumps(a: Ints, b: Ints) -> Bools:
        apart_m = distance_m(fixes.lon[a], fixes.lat[a], fixes.lon[b], fixes.lat[b])
        return np.asarray(apart_m > 100 + TOP_M_S * (fixes.time[b] - fixes.time[a]))

    strays = np.flatnonzero(third_rank < _UNTIMED)
    strays = strays[jumps(first[strays], second[strays])]
    strays = strays[~jumps(second[strays], third[strays])]
    first[strays] = second[strays]
    return first


def _three_least(rank: Floats, offsets: Ints) -> tuple[list[Ints], Floats]:
    """Each track's three rows of least rank, and the third's rank: infinite if it has fewer."""
    starts, counts = offsets[:-1], np.diff(offsets)
    falls = rank[1:] < rank[:-1]
    falls[starts[1:] - 1] = False
    if not falls.any():
        found = [starts + np.minimum(place, counts - 1) for place in range(3)]
        return found, np.where(counts < 3, np.inf, rank[found[-1]])
    found, rank = [], rank.copy()
    for _ in range(3):
        least = np.minimum.reduceat(rank, starts)
        rows = np.flatnonzero(rank == np.repeat(least, counts))
        found.append(rows[np.searchsorted(rows, starts)])
        rank[found[-1]] = np.inf
    return found, least


def _zones_at(lon: Floats, lat: Floats) -> pl.Series:
    """The zone at each position; null where that is NaN."""
    corners = pl.DataFrame({"x": lon, "y": lat}).select(
        (pl.all() * _SQUARES_PER_DEGREE).floor().cast(pl.Int32, strict=False)
    )
    squares = corners.drop_nulls().unique()
    names = pl.Series("zone", [_zone_in(*square) for square in squares.iter_rows()], pl.String)
    return corners.join(squares.hstack([names]), ["x", "y"], "left", maintain_order="left")["zone"]


@lru_cache(maxsize=50_000)
def _zone_in(x: int, y: int) -> str:
    lon, lat = (x + 0.5) / _SQUARES_PER_DEGREE, (y + 0.5) / _SQUARES_PER_DEGREE
    return tzfpy.get_tz(min(lon, 180), min(lat, 90)) or "UTC"
