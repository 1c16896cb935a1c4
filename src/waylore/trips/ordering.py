"""Each track's fixes in time order, without repeats, and with times only where they are real."""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.trips.rows import Account, Fixes

GPS_ERA_S = 631_152_000
"""1990. Clocks that were never set show 1901, 1970 or 1980."""
_FASTEST_M_S = 350


def keep(fixes: Fixes, offsets: Ints, kept: Bools) -> tuple[Fixes, Ints]:
    """Tracks reduced to some of their fixes."""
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
    """The change from the fix before; NaN at each track's start."""
    change = np.diff(values, prepend=np.nan)
    change[offsets[:-1][np.diff(offsets) > 0]] = np.nan
    return change


def settle_times(fixes: Fixes, offsets: Ints, account: Account) -> tuple[Fixes, Ints]:
    """Make each track wholly timed or wholly untimed, at the cost of the fewest fixes."""
    counts = np.diff(offsets)
    first, last = extremes(fixes.time, offsets)
    if (first < GPS_ERA_S).any():
        fixes.time[(fixes.time < GPS_ERA_S) & np.repeat(last > GPS_ERA_S, counts)] = np.nan
        first, last = extremes(fixes.time, offsets)
    timed = ragged.sums(~np.isnan(fixes.time), offsets)
    patchy = (timed > 0) & (timed < counts / 2)
    frozen = _frozen(fixes, offsets, last - first) & ~patchy
    account.tally("untimed tracks", "no times", ((timed == 0) & (counts > 0)).sum())
    account.tally("untimed tracks", "most fixes have no readable time", patchy.sum())
    account.tally("untimed tracks", "the times are placeholders", frozen.sum())
    untimed = np.repeat(patchy | frozen | (timed == 0), counts)
    fixes.time[untimed] = np.nan
    kept = untimed | ~np.isnan(fixes.time)
    account.drop("no readable time", len(kept) - kept.sum())
    return keep(fixes, offsets, kept)


def _frozen(fixes: Fixes, offsets: Ints, span_s: Floats) -> Bools:
    """Tracks that move while their clock stands still, or within seconds cross a whole town."""
    if not ((span_s < 10) & (np.diff(offsets) > 1)).any():
        return np.zeros(len(span_s), np.bool_)
    (west, east), (south, north) = extremes(fixes.lon, offsets), extremes(fixes.lat, offsets)
    extent_m = distance_m(west, south, east, north)
    stuck = ragged.sums(steps(fixes.time, offsets) == 0, offsets) > np.diff(offsets) / 2
    too_quick = stuck & (span_s < 10) & (extent_m > _FASTEST_M_S * span_s)
    return np.asarray((extent_m > 0) & ((span_s < 0.01) | too_quick))


def put_in_order(
    fixes: Fixes, offsets: Ints, recorded: Bools, account: Account
) -> tuple[Fixes, Ints]:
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
        account.tally("order", "tracks sorted by time", falls.sum())
    tied = _tied(fixes, offsets)
    repeats = tied.select(~pl.struct("tie", "lon", "lat").is_first_distinct()).to_series()
    kept = np.ones(len(fixes), np.bool_)
    kept[tied["row"].filter(repeats).to_numpy()] = False
    account.drop("repeated fix", len(kept) - kept.sum())
    fixes, offsets = keep(fixes, offsets, kept)
    ties = ragged.sums(steps(fixes.time, offsets) == 0, offsets)
    if ties.any():
        account.tally("order", "fixes kept that share a time with another", ties.sum())
        # Where the clock is coarser than the receiver, a file in time order is the only witness.
        coarse = (ties >= 3) & (ties >= np.diff(offsets) / 3)
        _order_ties(fixes, offsets, by_position=(rises & falls | ~coarse) & ~recorded)
        _spread_minutes(fixes, offsets, coarse, account)
    return fixes, offsets


def _tied(fixes: Fixes, offsets: Ints) -> pl.DataFrame:
    """The fixes that share their time with another; `tie` numbers each such group."""
    same = steps(fixes.time, offsets) == 0
    row = np.flatnonzero(same | np.roll(same, -1))
    tie = np.cumsum(~same[row])
    return pl.DataFrame({"row": row, "tie": tie, "lon": fixes.lon[row], "lat": fixes.lat[row]})


def _order_ties(fixes: Fixes, offsets: Ints, by_position: Bools) -> None:
    """Order fixes of one time along the way from those before them to those after."""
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


def _spread_minutes(fixes: Fixes, offsets: Ints, coarse: Bools, account: Account) -> None:
    """Spread fixes evenly over their minute where a spreadsheet has cut off the seconds."""
    cut_off = coarse & (ragged.sums(fixes.time % 60 != 0, offsets) == 0)
    if not cut_off.any():
        return
    account.warn("times", "the seconds are missing, so fixes were spread evenly over their minute")
    minutes = np.append(np.flatnonzero(steps(fixes.time, offsets) != 0), len(fixes))
    sizes, minute, track = np.diff(minutes), ragged.owners(minutes), ragged.owners(offsets)
    # A track's first and last minutes are partial: they take the pace of its fullest one.
    fullest = extremes(sizes[minute].astype(np.float64), offsets)[1][track]
    is_first, is_last = minutes[minute] == offsets[track], minutes[minute + 1] == offsets[track + 1]
    slots = np.where(is_first | is_last, fullest, sizes[minute])
    slot = np.arange(len(fixes)) - minutes[minute] + is_first * (slots - sizes[minute])
    fixes.time += np.where(cut_off[track], np.round(60 * slot / slots, 3), 0)
