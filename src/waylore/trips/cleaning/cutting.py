"""Cuts continuous logs into trips.

A stop is time spent in one place, with or without fixes. A gap is time without fixes after which
the vehicle is elsewhere; a short one, as in a tunnel, is part of the trip.
"""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore.trips.cleaning.timestamps import steps
from waylore.trips.encoding import flags
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import FixColumns
from waylore.trips.stops import still_steps

GAP_S = 1200.0
STOP_S = 600.0
"""Longer than any red light, level crossing or queue that does not move at all."""
_UNOWNED_STOP_S = 1200.0
"""For a log with no driver or vehicle, which is more often one outing than a fleet's day."""
_GPX_PAUSE_S = 3600.0
"""The shortest stop or gap that cuts a GPX track, which was recorded as one outing."""
_SPARSE_GAP_S = 6 * 3600.0
"""The gap limit for a log whose usual interval is over half the default limit."""


def has_owner(tracks: pl.DataFrame) -> Bools:
    """Whether each track's driver or vehicle is known."""
    return (tracks["driver"].is_not_null() | tracks["vehicle"].is_not_null()).to_numpy()


def cut_logs(
    fixes: FixColumns,
    offsets: Ints,
    tracks: pl.DataFrame,
    vacant: Floats,
    options: ReadOptions,
    report: ReadLog,
) -> tuple[Bools, Bools]:
    """Which fixes start a trip, and which are part of one. `vacant` is 1, 0 or NaN for each."""
    counts = np.diff(offsets)
    is_log, recorded = tracks["log"].is_not_null().to_numpy(), flags(tracks["recorded"])
    in_log = np.repeat(is_log, counts)
    step_s = steps(fixes.time, offsets)
    gap_s = np.where(recorded, _GPX_PAUSE_S, GAP_S)
    slow = ragged.sums(step_s > np.repeat(gap_s / 2, counts), offsets)
    gap_s = np.where(slow > (counts - 1) / 2, _SPARSE_GAP_S, gap_s)
    gaps = in_log & (step_s > (options.gap_s or np.repeat(gap_s, counts)))

    # Occupancy overrides the stop limit: a wait with a passenger aboard is part of the trip.
    metered = ragged.sums(~np.isnan(vacant), offsets) > 0
    empty = in_log & (vacant == 1)
    stop_s = np.select([recorded, has_owner(tracks)], [_GPX_PAUSE_S, STOP_S], _UNOWNED_STOP_S)
    stop_s = np.where(is_log & ~metered, options.stop_s or stop_s, np.inf)
    still = still_steps(fixes, offsets, stop_s, options.stop_m)
    still |= _drift(fixes, offsets, still, 3 * options.stop_m)
    still &= np.repeat(ragged.sums(~still, offsets) > 1, counts)  # a log that never moves is kept

    starts = gaps | still | (in_log & np.roll(empty, 1))
    starts[offsets[:-1][counts > 0]] = True
    alone = starts & np.roll(starts, -1)
    parked = alone & (still | np.roll(still, -1))
    report.drop("parked between trips", parked.sum())
    report.drop("vacant between trips", empty.sum())
    if metered.any():
        report.note("trips", 'runs of occupied fixes; `columns={"occupied": ""}` keeps the rest')
    report.tally("trips", "cuts at gaps", (gaps & ~still & ~empty & ~np.roll(empty, 1)).sum())
    report.tally("trips", "stops", (still & ~np.roll(still, 1)).sum())
    return starts, ~(parked | empty)


def _drift(fixes: FixColumns, offsets: Ints, still: Bools, reach_m: float) -> Bools:
    """The steps next to a stop that stay near it: GPS drift while parked."""
    opens = still.copy()
    opens[offsets[:-1][np.diff(offsets) > 0]] = True
    stretches = np.append(np.flatnonzero(opens), len(fixes))
    first, last, sizes = stretches[:-1], stretches[1:] - 1, np.diff(stretches)
    after_stop, before_stop = still[first], np.roll(still, -1)[last]
    anchor = np.repeat(np.where(after_stop, first, last), sizes)
    away = distance_m(fixes.lon[anchor], fixes.lat[anchor], fixes.lon, fixes.lat) > reach_m
    nowhere = (ragged.sums(away, stretches) <= sizes / 5) & ~away[first] & ~away[last]
    return np.asarray(np.repeat(nowhere & (after_stop | before_stop), sizes) & ~opens)
