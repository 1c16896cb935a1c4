"""Which traversals measure traffic, and the few columns that speeds need of them.

Times between two fixes are interpolated, so a fault between them spoils every traversal there.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._io import spill
from waylore.city import City
from waylore.city.model import SegmentFlag
from waylore.matching import MatchedTrips
from waylore.matching.costs import COSTS
from waylore.mobility.periods import local_minutes

_LEAST_CONFIDENCE = 0.6
_LEAST_SHARE = 0.5
"""Of a segment's length. A shorter stretch may miss the queue at its end, or be nothing else."""
_LONGEST_GAP_S = 600.0
_TIMING_ERROR_S = 2.0
"""What rounded times and position errors can take off the time between two fixes."""
_HALT_M, _HALT_S = 50.0, 180.0
"""Less progress than this in this time, which is longer than a signal's red, is not traffic."""
_STANDING_M, _STANDING_S = 20.0, 25.0
"""Less progress than this is a standstill. At either end of a trip it is a wait for the load."""
_LONG_STANDING_S, _QUEUEING_SHARE = 60.0, 0.05
"""A standstill this long is traffic only at a signal, or where this share of other passes stand."""
_BATCH_TRAVERSALS = 500_000


class Verdict(IntEnum):
    """Whether a traversal is used for speeds, or else why not."""

    USED = 0
    IMPOSSIBLE = 1
    HALTED = 2
    """Parked or waiting, or pulling away or in at an end of the trip."""
    UNSURE = 3
    PARTIAL = 4
    """Less than half of a segment, or of no road, such as a ferry."""
    UNTIMED = 5


class _RouteFixes(NamedTuple):
    """The matched fixes, in order."""

    row: Ints
    offset_m: Floats
    place_cm: Ints
    """Along the route; never falling, and with the parts far apart."""
    time: Floats
    part: Ints
    """Numbered through all the trips."""
    trip: Ints


def speed_ceiling_mps(city: City) -> Floats:
    """The most that is believed on each segment, and never over the profile's top speed."""
    lenient_mps = 1.2 * city.network.speed_mps + 50 / 3.6
    return np.asarray(np.minimum(lenient_mps, COSTS[city.profile].top_speed_mps))


def screen(matched: MatchedTrips) -> Ints:
    """A `Verdict` for each row of the routes. It depends on the row's own trip alone."""
    fixes = _matched_fixes(matched)
    return _verdicts(matched, fixes, _seconds(matched, fixes))


def _seconds(matched: MatchedTrips, fixes: _RouteFixes) -> Floats:
    """Each traversal's time, at no more than the map's speed unless the fixes around it show more.

    The matcher divides time in proportion to the map's speeds. A car that holds 100 km/h from a
    slip road mapped at 50 onto a motorway mapped at 120 would otherwise do 160 on the latter.
    """
    routes = matched.routes
    gap_mps = np.diff(fixes.place_cm) / 100 / np.maximum(np.diff(fixes.time), 1e-3)
    gap_mps[(np.diff(fixes.part) != 0) | np.isnan(gap_mps)] = 0
    most_mps = matched.city.network.speed_mps[routes.segment].astype(float)
    np.maximum.at(most_mps, fixes.row[:-1], gap_mps)
    crossed = np.maximum(np.diff(fixes.row), 0)
    _, entered = ragged.spans(fixes.row[:-1] + 1, crossed)
    most_mps[entered] = np.maximum(most_mps[entered], np.repeat(gap_mps, crossed))
    return np.asarray(np.maximum(matched.exit - matched.enter, routes.metres / most_mps))


def _verdicts(matched: MatchedTrips, fixes: _RouteFixes, seconds: Floats) -> Ints:
    city, routes = matched.city, matched.routes
    segment, metres = routes.segment, routes.metres
    ceiling_mps = city.derived(speed_ceiling_mps)[segment]
    gap_s = np.where(np.diff(fixes.part) == 0, np.diff(fixes.time), np.nan)
    too_quick = gap_s + _TIMING_ERROR_S < _gap_times_s(matched, fixes, ceiling_mps)
    # Where fixes are sparse or stop coming, a halt shows only as time that driving cannot explain.
    lost_s = gap_s - 2 * _gap_times_s(matched, fixes, city.network.speed_mps[segment])
    halted = (lost_s >= _HALT_S) | _halted_gaps(fixes)

    def within(gaps: Bools) -> Bools:
        return _covered(fixes.row[:-1][gaps], fixes.row[1:][gaps] + 1, len(segment))

    ends = np.zeros(len(segment), bool)
    ends[routes.offsets[:-1][routes.counts > 2]] = True
    ends[routes.offsets[1:][routes.counts > 2] - 1] = True
    no_road = city.flagged(SegmentFlag.FERRY | SegmentFlag.CONNECTOR)[segment]
    faults = {
        Verdict.UNTIMED: np.isnan(seconds),
        Verdict.PARTIAL: no_road | (metres < _LEAST_SHARE * city.network.length_m[segment]),
        Verdict.IMPOSSIBLE: within(too_quick) | (metres > ceiling_mps * seconds),
        Verdict.HALTED: within(halted) | ends,
        Verdict.UNSURE: within(gap_s > _LONGEST_GAP_S)
        | (matched.traversal_confidence < _LEAST_CONFIDENCE),
    }
    return np.select(list(faults.values()), list(map(np.uint8, faults)), np.uint8(Verdict.USED))


def traversal_columns(matched: MatchedTrips) -> pl.DataFrame:
    """A row for each row of the routes, and whether `screen` lets it be `used`.

    `minute` is the local time of entry, and `standing` is 1 for a standstill and 2 for a long one.
    `driver` is a number; a trip whose driver is not known counts as a driver of its own.
    """
    trips, routes, fixes = matched.trips, matched.routes, _matched_fixes(matched)
    names = [name for name in ("driver", "trip_id") if name in trips.table.columns]
    drivers = trips.table.select(pl.coalesce(pl.col(n).cast(pl.String) + n for n in names).hash())
    seconds, last = _seconds(matched, fixes), _furthest(fixes, slice(None), _STANDING_M)
    standing = np.zeros(len(routes.segment), np.uint8)
    for least_s in (_STANDING_S, _LONG_STANDING_S):
        long = fixes.time[last] - fixes.time >= least_s
        standing += _covered(fixes.row[long], fixes.row[last[long]] + 1, len(standing))
    return pl.DataFrame(
        {
            "segment": routes.segment,
            "minute": local_minutes(trips, matched.enter, ragged.owners(routes.offsets)),
            "metres": routes.metres,
            "seconds": seconds.astype(np.float32),
            "standing": standing,
            "driver": np.repeat(drivers.to_series().to_numpy().astype(np.uint32), routes.counts),
            "used": _verdicts(matched, fixes, seconds) == Verdict.USED,
        }
    )


def used_traversals(matched: MatchedTrips, drivers: bool = False) -> pl.DataFrame:
    """The `traversal_columns` that are used, with `driver` only if that is asked for."""
    return traversal_columns(matched).filter("used").drop("used", *([] if drivers else ["driver"]))


def by_segment(parts: Iterable[pl.DataFrame], city: City) -> Iterator[pl.DataFrame]:
    """Sort traversals by segment, on disk if need be, and yield batches of whole segments.

    Long standstills where the other traffic does not stand are left out.
    """
    held: dict[str, spill.Column] = {}
    for part in parts:
        for name, column in part.to_dict().items():
            values = column.to_numpy()
            held.setdefault(name, spill.Column(values.dtype)).append(values)
    columns = {name: column.array() for name, column in held.items()}
    segment = columns.pop("segment")
    counts = spill.bincount(segment, len(city))
    offsets = ragged.offsets_from(counts)
    ordered = spill.sort_by(segment, offsets, list(columns.values()))
    for first, last in spill.releasing(ragged.batches(offsets, _BATCH_TRAVERSALS)):
        rows, passes = slice(offsets[first], offsets[last]), counts[first:last]
        batch = {name: column[rows] for name, column in zip(columns, ordered, strict=True)}
        standing = batch.pop("standing")
        others = ragged.sums(standing > 0, ragged.offsets_from(passes)) - 1
        queues = (others > _QUEUEING_SHARE * passes) | (city.network.signals[first:last] > 0)
        segments = np.repeat(np.arange(first, last, dtype=np.int32), passes)
        is_traffic = (standing < 2) | np.repeat(queues, passes)
        yield pl.DataFrame({"segment": segments, **batch}).filter(is_traffic)


def _matched_fixes(matched: MatchedTrips) -> _RouteFixes:
    kept = np.flatnonzero(matched.fix_rows >= 0)
    row, fixes = matched.fix_rows[kept], matched.fixes
    part = np.cumsum(matched.routes.part_starts.astype(np.int64))[row]
    return _RouteFixes(
        row,
        fixes.offset_m[kept],
        np.maximum.accumulate((part << 32) + (100 * fixes.along_m[kept]).astype(np.int64)),
        matched.trips.time[kept],
        part,
        ragged.owners(matched.trips.offsets)[kept],
    )


def _gap_times_s(matched: MatchedTrips, fixes: _RouteFixes, speed_mps: Floats) -> Floats:
    """The time from each fix to the next at a speed for each row of the routes."""
    routes = matched.routes
    # Whole milliseconds add up exactly, so that no trip's result depends on those before it.
    row_ms = (1000 * routes.metres / speed_mps).astype(np.int64)
    into_ms = 1000 * (fixes.offset_m - routes.from_m[fixes.row]) / speed_mps[fixes.row]
    return np.diff(ragged.offsets_from(row_ms)[fixes.row] + into_ms.astype(np.int64)) / 1000


def _halted_gaps(fixes: _RouteFixes) -> Bools:
    """Which gaps between fixes hold some of a halt, including the gaps into and out of it."""
    every = np.arange(len(fixes.row))
    starts = np.flatnonzero(np.diff(fixes.trip, prepend=-1))
    ends = np.flatnonzero(np.diff(fixes.trip, append=-1))
    halted = np.zeros(max(len(every) - 1, 0), bool)
    for first, last, least_s in (
        (every, _furthest(fixes, every, _HALT_M), _HALT_S),
        (starts, _furthest(fixes, starts, _STANDING_M), _STANDING_S),
        (_furthest(fixes, ends, -_STANDING_M), ends, _STANDING_S),
    ):
        long = fixes.time[last] - fixes.time[first] >= least_s
        halted |= _covered(np.maximum(first[long] - 1, 0), last[long] + 1, len(halted))
    return np.asarray(halted & (np.diff(fixes.part) == 0))


def _furthest(fixes: _RouteFixes, start: Ints | slice, metres: float) -> Ints:
    """The last fix within so many metres ahead of some fixes, or the first within those behind."""
    reach_cm = fixes.place_cm[start] + int(100 * metres)
    if metres < 0:
        return np.searchsorted(fixes.place_cm, reach_cm)
    return np.searchsorted(fixes.place_cm, reach_cm, "right") - 1


def _covered(starts: Ints, stops: Ints, length: int) -> Bools:
    """Which of so many items lie in any of these half-open ranges."""
    opened, closed = (np.bincount(at, minlength=length)[:length] for at in (starts, stops))
    return np.asarray(np.cumsum(opened - closed) > 0)
