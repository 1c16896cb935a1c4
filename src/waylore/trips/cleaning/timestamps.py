"""Cleans each track's times: converts them to UTC, drops invalid ones, and sorts the fixes."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.trips.clock import DAY_S
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import FixColumns

GPS_ERA_S = 631_152_000
"""1990. Clocks that were never set show 1901, 1970 or 1980."""
_FASTEST_M_S = 350
_QUARTER_S = 900
"""UTC offsets change only on a quarter of an hour."""


def keep(fixes: FixColumns, offsets: Ints, kept: Bools) -> tuple[FixColumns, Ints]:
    """Filter the fixes of tracks by a mask, and return them with the new offsets."""
    if kept.all():
        return fixes, offsets
    return fixes[kept], ragged.offsets_from(kept)[offsets]


def extremes(values: Floats, offsets: Ints) -> tuple[Floats, Floats]:
    """Each track's least and greatest value; NaN if it has none."""
    found = np.full((2, len(offsets) - 1), np.nan)
    filled = np.diff(offsets) > 0
    found[0, filled] = np.fmin.reduceat(values, offsets[:-1][filled])
    found[1, filled] = np.fmax.reduceat(values, offsets[:-1][filled])
    return found[0], found[1]


def steps(values: Floats, offsets: Ints) -> Floats:
    """The difference from the previous fix; NaN at each track's start."""
    change = np.diff(values, prepend=np.nan)
    change[offsets[:-1][np.diff(offsets) > 0]] = np.nan
    return change


def resolve_missing_times(
    fixes: FixColumns, offsets: Ints, report: ReadLog
) -> tuple[FixColumns, Ints]:
    """Make each track wholly timed or wholly untimed, whichever loses fewer times or fixes."""
    counts = np.diff(offsets)
    first, last = extremes(fixes.time, offsets)
    if (first < GPS_ERA_S).any():
        fixes.time[(fixes.time < GPS_ERA_S) & np.repeat(last > GPS_ERA_S, counts)] = np.nan
        first, last = extremes(fixes.time, offsets)
    timed = ragged.sums(~np.isnan(fixes.time), offsets)
    patchy = (timed > 0) & (timed < counts / 2)
    frozen = _has_frozen_clock(fixes, offsets, last - first) & ~patchy
    report.tally("untimed tracks", "no times", ((timed == 0) & (counts > 0)).sum())
    report.tally("untimed tracks", "most fixes have no readable time", patchy.sum())
    report.tally("untimed tracks", "the times are placeholders", frozen.sum())
    untimed = np.repeat(patchy | frozen | (timed == 0), counts)
    fixes.time[untimed] = np.nan
    kept = untimed | ~np.isnan(fixes.time)
    report.drop("no readable time", len(kept) - kept.sum())
    return keep(fixes, offsets, kept)


def _has_frozen_clock(fixes: FixColumns, offsets: Ints, span_s: Floats) -> Bools:
    """Tracks that move while their time is constant, or impossibly far within seconds."""
    if not ((span_s < 10) & (np.diff(offsets) > 1)).any():
        return np.zeros(len(span_s), np.bool_)
    (west, east), (south, north) = extremes(fixes.lon, offsets), extremes(fixes.lat, offsets)
    extent_m = distance_m(west, south, east, north)
    stuck = ragged.sums(steps(fixes.time, offsets) == 0, offsets) > np.diff(offsets) / 2
    too_quick = stuck & (span_s < 10) & (extent_m > _FASTEST_M_S * span_s)
    return np.asarray((extent_m > 0) & ((span_s < 0.01) | too_quick))


def sort_by_time(
    fixes: FixColumns, offsets: Ints, recorded: Bools, report: ReadLog
) -> tuple[FixColumns, Ints]:
    """Sort timed tracks, drop repeated fixes and order those that share a time."""
    step_s = steps(fixes.time, offsets)
    if not (step_s <= 0).any():
        return fixes, offsets
    track = ragged.owners(offsets)
    rises, falls = (ragged.sums(change, offsets) > 0 for change in (step_s > 0, step_s < 0))
    if falls.any():
        row = np.arange(len(fixes))
        newest_first = (falls & ~rises)[track]
        fixes = fixes[np.lexsort((np.where(newest_first, -row, row), fixes.time, track))]
        report.tally("order", "tracks sorted by time", falls.sum())
    tied = _tied(fixes, offsets)
    repeats = tied.select(~pl.struct("tie", "lon", "lat").is_first_distinct()).to_series()
    kept = np.ones(len(fixes), np.bool_)
    kept[tied["row"].filter(repeats).to_numpy()] = False
    report.drop("repeated fix", len(kept) - kept.sum())
    fixes, offsets = keep(fixes, offsets, kept)
    ties = ragged.sums(steps(fixes.time, offsets) == 0, offsets)
    if ties.any():
        report.tally("order", "fixes kept that share a time with another", ties.sum())
        # If times are coarser than the sampling, only a sorted file's row order shows the order.
        coarse = (ties >= 3) & (ties >= np.diff(offsets) / 3)
        _order_ties(fixes, offsets, by_position=(rises & falls | ~coarse) & ~recorded)
        _spread_minutes(fixes, offsets, coarse, report)
    return fixes, offsets


def _tied(fixes: FixColumns, offsets: Ints) -> pl.DataFrame:
    """The fixes that share their time with another; `tie` numbers each such group."""
    same = steps(fixes.time, offsets) == 0
    row = np.flatnonzero(same | np.roll(same, -1))
    tie = np.cumsum(~same[row])
    return pl.DataFrame({"row": row, "tie": tie, "lon": fixes.lon[row], "lat": fixes.lat[row]})


def _order_ties(fixes: FixColumns, offsets: Ints, by_position: Bools) -> None:
    """Sort fixes that share a time by their position along the direction of travel."""
    track = ragged.owners(offsets)
    moments = np.append(np.flatnonzero(steps(fixes.time, offsets) != 0), len(fixes))
    sizes, moment = np.diff(moments), ragged.owners(moments)
    rows = np.flatnonzero((sizes > 1)[moment] & by_position[track])
    at = moment[rows]
    before = at - (moments[at] > offsets[track[rows]])
    after = at + (moments[at + 1] < offsets[track[rows] + 1])
    lon, lat = (np.add(*extremes(values, moments)) / 2 for values in (fixes.lon, fixes.lat))
    east = (lon[after] - lon[before]) * np.cos(np.radians(lat[at])) ** 2
    along = fixes.lon[rows] * east + fixes.lat[rows] * (lat[after] - lat[before])
    order = np.arange(len(fixes))
    order[rows] = rows[np.lexsort((fixes.lat[rows], fixes.lon[rows], along, at))]
    fixes.put(0, fixes[order])


def _spread_minutes(fixes: FixColumns, offsets: Ints, coarse: Bools, report: ReadLog) -> None:
    """Spread fixes evenly over their minute where a spreadsheet has cut off the seconds."""
    cut_off = coarse & (ragged.sums(fixes.time % 60 != 0, offsets) == 0)
    if not cut_off.any():
        return
    report.warn("times", "the seconds are missing, so fixes were spread evenly over their minute")
    minutes = np.append(np.flatnonzero(steps(fixes.time, offsets) != 0), len(fixes))
    sizes, minute, track = np.diff(minutes), ragged.owners(minutes), ragged.owners(offsets)
    # A track's first and last minutes are partial: they take the rate of its fullest one.
    fullest = extremes(sizes[minute].astype(np.float64), offsets)[1][track]
    is_first, is_last = minutes[minute] == offsets[track], minutes[minute + 1] == offsets[track + 1]
    slots = np.where(is_first | is_last, fullest, sizes[minute])
    slot = np.arange(len(fixes)) - minutes[minute] + is_first * (slots - sizes[minute])
    fixes.time += np.where(cut_off[track], np.round(60 * slot / slots, 3), 0)


def localise(fixes: FixColumns, offsets: Ints, naive: Bools, zone: tzinfo, report: ReadLog) -> None:
    """Convert the `naive` times of whole tracks, each in file order, to UTC in place."""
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
            _resolve_repeated_hour(fixes[start:end], inside, back_s)
            report.tally("clock changes", "tracks in the hour that autumn repeats", 1)
        else:
            run = _unchanged_clock(wall[start:end], wall[at[first]], -back_s)
            fixes.time[start:end][run] = wall[start:end][run] - old[first]
            report.warn(
                "clock changes",
                f"some times fall in the hour that {zone} skips in spring, and were read as winter "
                "time. If they are not local times, pass `timezone=`",
            )


@lru_cache(maxsize=200_000)
def _offsets_s(zone: tzinfo, quarter: int) -> tuple[float, float]:
    """The UTC offsets before and after any clock change that this quarter-hour falls in."""
    seconds = quarter * _QUARTER_S
    wall = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).replace(tzinfo=zone)
    old, new = (wall.replace(fold=fold).utcoffset() or timedelta() for fold in (0, 1))
    return old.total_seconds(), new.total_seconds()


def _unchanged_clock(wall: Floats, skipped: float, change_s: float) -> Bools:
    """The fixes from a nonexistent time until the clock next jumps: it was not put forward."""
    later = np.sort(wall[wall >= skipped])
    jumps = np.flatnonzero(np.diff(later, append=np.inf) >= change_s)
    return np.asarray((wall >= skipped) & (wall <= later[jumps[0]]))


def _resolve_repeated_hour(track: FixColumns, inside: Ints, back_s: float) -> None:
    """Resolve autumn's ambiguous hour so that the track is shortest in distance and time."""
    near = np.flatnonzero(np.abs(track.time - track.time[inside].min()) < 4 * back_s)
    near = near[np.lexsort((track.lat[near], track.lon[near], track.time[near]))]
    part, repeated = track[near], np.isin(near, inside)

    def cost(second_pass: Bools) -> float:
        time = part.time.copy()
        time[repeated] += second_pass * back_s
        order = np.argsort(time, kind="stable")
        steps_m = part[order].step_m()
        # Squaring favours evenly spaced fixes over one long gap.
        return round(float(np.nansum(steps_m) + np.sum(np.diff(time[order]) ** 2) / back_s), 3)

    best = min(_second_pass_candidates(part[repeated], near[repeated]), key=cost)
    track.time[near[repeated]] += best * back_s


def _second_pass_candidates(hour: FixColumns, rows: Ints) -> Iterator[Bools]:
    """Candidate masks of the fixes, sorted by wall time, that belong to the hour's second pass."""
    count = len(hour)
    yield np.zeros(count, np.bool_)
    yield np.ones(count, np.bool_)
    if count < 2:
        return
    # A trip of under an hour across the change: its early-looking times came last.
    yield np.arange(count) <= np.diff(hour.time).argmax()
    # A longer trip: follow two interleaved tracks, and give each fix to the nearer one.
    second = np.zeros(count, np.bool_)
    step_m = np.nan_to_num(hour.step_m())
    start = int(np.argmax(step_m >= step_m.max() / 4)) + 1
    heads = np.array([start - 1, start])
    for fix in range(start, count):
        away = distance_m(hour.lon[heads], hour.lat[heads], hour.lon[[fix]], hour.lat[[fix]])
        second[fix] = away[1] < away[0]
        heads[int(second[fix])] = fix
    yield second
    yield ~second
    # A file in chronological order shows where the clock went back.
    in_file = np.argsort(rows)
    for order in (in_file, in_file[::-1]):
        back = np.flatnonzero(np.diff(hour.time[order]) < 0)
        if len(back) == 1:
            yield np.isin(np.arange(count), order[back[0] + 1 :])
