"""Mends or drops the few fixes of a track that a receiver dated in another year."""

from datetime import UTC, datetime

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore.trips.cleaning.timestamps import GPS_ERA_S, extremes
from waylore.trips.clock import DAY_S
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import FixColumns

_APART_S = 300 * DAY_S
_ROLLOVER_S = 1024 * 7 * DAY_S
"""GPS counts weeks in ten bits, so a receiver's date may be out by a multiple of this."""
_FEW = 0.25
"""The most stray fixes for each one of the main year."""
_NEAR_S = 3600


def mend_years(
    fixes: FixColumns, offsets: Ints, is_log: Bools, planned: Bools, report: ReadLog
) -> None:
    """Mend tracks in file order, in place. A fix that cannot be mended loses its position."""
    if (
        not np.fmax.reduce(fixes.time, initial=0) - np.fmin.reduce(fixes.time, initial=np.inf)
        > _APART_S
    ):
        return
    usable = (fixes.time > GPS_ERA_S) & ~np.isnan(fixes.lon) & ~planned
    dated = np.where(usable, fixes.time, np.nan)
    first, last = extremes(dated, offsets)
    for track in np.flatnonzero(last - first > _APART_S):
        start, end = offsets[track], offsets[track + 1]
        rows = start + np.flatnonzero(~np.isnan(dated[start:end]))
        time = dated[rows]
        report.tally("dates", "fixes moved by whole GPS eras of 1,024 weeks", _unroll(time))
        strays = rows[_strays(time, is_log[track])]
        fixes.time[rows] = time
        fixes.lon[strays] = np.nan
        report.drop("dated in another year", len(strays))


def _periods(time: Floats) -> Ints:
    """A number for each time, shared by those that no long gap divides."""
    ordered = np.sort(time)
    return np.searchsorted(ordered[1:][np.diff(ordered) > _APART_S], time, side="right")


def _unroll(time: Floats) -> int:
    """Move periods by whole rollovers into the latest one that is not in the future."""
    period, moved = _periods(time), 0
    past = period[time < datetime.now(UTC).timestamp() + DAY_S]
    if not len(past):
        return 0
    right = time[period == past.max()]
    for number in range(period.max() + 1):
        own = time[period == number]
        shift_s = round((np.median(right) - np.median(own)) / _ROLLOVER_S) * _ROLLOVER_S
        begins, ends = own.min() + shift_s, own.max() + shift_s
        if shift_s and begins < right.max() + _NEAR_S and ends > right.min() - _NEAR_S:
            time[period == number] += shift_s
            moved += len(own)
    return moved


def _strays(time: Floats, is_log: bool) -> Bools:
    """The few fixes outside a track's main period."""
    period = _periods(time)
    sizes = np.bincount(period)
    main = period == sizes.argmax()
    strays = ~main & (sizes[period] <= _FEW * sizes.max())
    if not is_log:
        return np.asarray(strays)
    # A log may really resume a year later. A stray interrupts its order, or is all but alone.
    rows, rises = np.flatnonzero(main), np.diff(time[main])
    among = np.zeros(len(time), np.bool_)
    if min((rises > 0).sum(), (rises < 0).sum()) <= len(rises) / 20:
        among[rows[0] : rows[-1]] = True
    return np.asarray(strays & (among | (sizes[period] <= 2)))
