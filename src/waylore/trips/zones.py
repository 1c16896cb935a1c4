"""The place's time zone, and wall-clock times to instants across daylight-saving changes."""

import re
import statistics
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

import numpy as np
import polars as pl
import tzfpy

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._io import spill
from waylore.errors import InputError
from waylore.trips.dates import DAY_S
from waylore.trips.options import zone_named
from waylore.trips.rows import Account, Fixes

_STRIPS_PER_DEGREE = 200
_QUARTER_S = 900
"""Clocks change on a quarter of an hour."""


def place_zone(lon: Floats, lat: Floats) -> str:
    """The commonest zone among five fixes, spread from west to east whatever the rows' order."""
    counts = np.zeros(360 * _STRIPS_PER_DEGREE + 1, np.int64)
    for rows in spill.stretches(len(lon)):
        counts += np.bincount(_strips(lon[rows][~np.isnan(lon[rows])]), minlength=len(counts))
    ranks = counts.sum() * np.array([5, 3, 7, 1, 9]) // 10
    probes = np.searchsorted(counts.cumsum(), ranks, side="right")
    westmost = np.full(len(probes), np.inf + 0j)  # complex numbers sort by lon, and then by lat
    for rows in spill.stretches(len(lon)):
        strips = _strips(np.fmin(lon[rows], 360))
        inside = (np.flatnonzero(strips == probe) for probe in probes.tolist())
        found = [(lon[rows][at] + 1j * lat[rows][at]).min(initial=np.inf) for at in inside]
        westmost = np.minimum(westmost, found)
    return statistics.mode(tzfpy.get_tz(at.real, at.imag) or "UTC" for at in westmost.tolist())


def _strips(lon: Floats) -> Ints:
    return ((lon + 180) * _STRIPS_PER_DEGREE).astype(np.int32)


def with_header_zone(times: pl.DataFrame, header: str) -> pl.DataFrame:
    """Times in the zone that their column's name states, as in time_utc or Time (GMT+8)."""
    if found := re.search(
        r"(?i)(?:UTC(?!ome|h)|GMT)\s?([+-](?:0?\d|1[0-4])(?::?[0-5]\d)?\b)?", header
    ):
        ahead = zone_named(found[1] or "+0").utcoffset(None) or timedelta()
        shift_s = pl.col("naive") * ahead.total_seconds()
        return times.with_columns(pl.col("time") - shift_s, naive=False)
    if found := re.search(r"[(\[]([A-Z]{2,3}T)[)\]]", header):
        return times.with_columns(pl.col("zone").fill_null(found[1]))
    return times


def clock_zone(labels: pl.DataFrame, place: str, given: str | None, account: Account) -> tzinfo:
    """The zone of the wall-clock times: the user's, else the file's, else the place's."""
    zone = zone_named(given or place)
    if not labels["naive"].any():
        return zone
    said = given or f"{place}, the place's zone; --timezone overrides it"
    named = set(labels["zone"].filter(labels["naive"]).unique())
    own = {None, place.upper(), *(datetime(2024, m, 1, tzinfo=zone).tzname() for m in (1, 7))}
    if not given and (foreign := sorted(named - own)):
        unclear = InputError(
            f"Times are marked {foreign[0]}, which is not a name of the place's zone, {place}. "
            "Say which zone they are in with --timezone, such as America/Chicago or -06:00."
        )
        if len(named) > 1 or re.fullmatch(r"[+-]\d{3}", foreign[0]):  # -300 may be minutes
            raise unclear
        try:
            zone, said = zone_named(foreign[0]), f"{foreign[0]}, which the file names"
        except InputError:
            raise unclear from None
    account.note("time zone", f"times without a zone were read as {said}")
    return zone


def localise(fixes: Fixes, offsets: Ints, naive: Bools, zone: tzinfo, account: Account) -> None:
    """Turn the `naive` times of whole tracks, each in file order, into instants."""
    wall = fixes.time.copy()
    at = np.flatnonzero(naive & np.isfinite(wall))
    quarters = (wall[at] // _QUARTER_S).astype(np.int64)
    seen = pl.Series(quarters).unique().sort().to_numpy()
    table = np.array([_offsets_s(zone, quarter) for quarter in seen.tolist()]).reshape(-1, 2)
    old, new = table[np.searchsorted(seen, quarters)].T
    fixes.time[at] -= old
    odd = np.flatnonzero(old != new)
    track = np.searchsorted(offsets, at[odd], side="right") - 1
    changes = pl.DataFrame({"odd": odd, "track": track, "night": wall[at[odd]] // DAY_S})
    for (number, _), group in changes.sort("night").group_by("track", "night", maintain_order=True):
        start, end = offsets[number], offsets[number + 1]
        first = group["odd"][0]
        inside, back_s = at[group["odd"].to_numpy()] - start, old[first] - new[first]
        if back_s > 0:
            _place_repeated_hour(fixes[start:end], inside, back_s)
            account.tally("clock changes", "tracks in the hour that autumn repeats", 1)
        else:
            run = _unchanged_clock(wall[start:end], wall[at[first]], -back_s)
            fixes.time[start:end][run] = wall[start:end][run] - old[first]
            account.warn(
                "clock changes",
                f"some times fall in the hour that {zone} skips in spring, and were read as winter "
                "time. If they are not local times, set --timezone",
            )


@lru_cache(maxsize=200_000)
def _offsets_s(zone: tzinfo, quarter: int) -> tuple[float, float]:
    """A wall clock's lead on UTC before and after any change that this quarter-hour falls in."""
    seconds = quarter * _QUARTER_S
    wall = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).replace(tzinfo=zone)
    old, new = (wall.replace(fold=fold).utcoffset() or timedelta() for fold in (0, 1))
    return old.total_seconds(), new.total_seconds()


def _unchanged_clock(wall: Floats, skipped: float, change_s: float) -> Bools:
    """A clock that shows a skipped time was not put forward: the fixes until it next jumps."""
    later = np.sort(wall[wall >= skipped])
    jumps = np.flatnonzero(np.diff(later, append=np.inf) >= change_s)
    return np.asarray((wall >= skipped) & (wall <= later[jumps[0]]))


def _place_repeated_hour(track: Fixes, inside: Ints, back_s: float) -> None:
    """Move to the hour's second pass those fixes that then make the shortest, briefest track."""
    near = np.flatnonzero(np.abs(track.time - track.time[inside].min()) < 4 * back_s)
    near = near[np.lexsort((track.lat[near], track.lon[near], track.time[near]))]
    part, repeated = track[near], np.isin(near, inside)

    def cost(second_pass: Bools) -> float:
        time = part.time.copy()
        time[repeated] += second_pass * back_s
        order = np.argsort(time, kind="stable")
        lon, lat = part.lon[order], part.lat[order]
        steps_m = distance_m(lon[:-1], lat[:-1], lon[1:], lat[1:])
        # Squares favour evenly spaced fixes over one long silence.
        return round(float(np.nansum(steps_m) + np.sum(np.diff(time[order]) ** 2) / back_s), 3)

    best = min(_guesses(part[repeated], near[repeated]), key=cost)
    track.time[near[repeated]] += best * back_s


def _guesses(hour: Fixes, rows: Ints) -> Iterator[Bools]:
    """Which of the repeated hour's fixes, in clock order, may belong to its second pass."""
    count = len(hour)
    yield np.zeros(count, np.bool_)
    yield np.ones(count, np.bool_)
    if count < 2:
        return
    # A trip of under an hour across the change: its early-looking times came last.
    yield np.arange(count) <= np.diff(hour.time).argmax()
    # A longer one: two vehicles, as it were, each fix following on from the nearer.
    second = np.zeros(count, np.bool_)
    leaps = distance_m(hour.lon[:-1], hour.lat[:-1], hour.lon[1:], hour.lat[1:])
    start = int(np.argmax(np.nan_to_num(leaps) >= np.nan_to_num(leaps).max() / 4)) + 1
    heads = np.array([start - 1, start])
    for fix in range(start, count):
        away = distance_m(hour.lon[heads], hour.lat[heads], hour.lon[[fix]], hour.lat[[fix]])
        second[fix] = away[1] < away[0]
        heads[int(second[fix])] = fix
    yield second
    yield ~second
    # A file in true order shows where the clock went back.
    in_file = np.argsort(rows)
    for order in (in_file, in_file[::-1]):
        back = np.flatnonzero(np.diff(hour.time[order]) < 0)
        if len(back) == 1:
            yield np.isin(np.arange(count), order[back[0] + 1 :])
