"""From a chain of states to a route, with every fix placed on it and every row timed."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.grid import closest_on, point_at
from waylore.matching.track import MATCHED, OFF_ROAD, OUTLIER, Track, gap_m
from waylore.matching.trellis import BROKEN, NO_ROOM, TURNED, Matcher, Trellis

PLACE = np.dtype([("row", "i4"), ("offset_m", "f4"), ("distance_m", "f4"), ("along_m", "f4")])
"""Where a fix lies: its row of the trip's route (-1 if none), and metres from the route's start."""

_EMPTY_M = 0.01


class Sheet(NamedTuple):
    """Where one trip's results are written."""

    rows: Array  # `routes.ROW`
    times: Floats  # [rows, 2]: enter, exit
    places: Array


@lean_kernel
def list_chain(trellis: Trellis, last: int, chain: Ints) -> int:
    """List the states that lead to `last` at the end of `chain`, and say where they begin.

    A part of a single fix is left out, unless it is all there is: any stray fix is near some road.
    """
    first, state, alone = len(chain), last, True
    while state >= 0:
        entry = trellis.states[state]
        only_part = state == last and entry.previous < 0
        if only_part or not (alone and entry.arrival == BROKEN):
            first -= 1
            chain[first] = state
        state, alone = entry.previous, entry.arrival == BROKEN
    return first


@lean_kernel
def lay_route(matcher: Matcher, trellis: Trellis, chain: Ints, sheet: Sheet) -> int:
    """Write the route's rows and note each key fix's place; returns the number of rows."""
    rows, length_m = sheet.rows, matcher.graph.length_m
    count, part = 0, -1
    for number in chain:
        state = trellis.states[number]
        if count + state.path_length + 3 > len(rows):
            return NO_ROOM
        if state.arrival == BROKEN:
            part += 1
            count = _begin(rows, count, state.segment, state.offset_m, part)
        elif state.arrival == TURNED:
            segment, offset_m = rows[count - 1].segment, rows[count - 1].to_m
            count = _begin(rows, count, segment ^ 1, length_m[segment] - offset_m, part)
        for index in range(state.path_length, -1, -1):
            rows[count - 1].to_m = length_m[rows[count - 1].segment]
            segment = trellis.paths[state.path + index - 1] if index else state.segment
            count = _begin(rows, count, segment, np.float32(0), part)
        rows[count - 1].to_m = state.offset_m
        place = sheet.places[state.fix]
        place.row, place.offset_m = count - 1, state.offset_m
    return count


@lean_kernel
def _begin(rows: Array, count: int, segment: int, offset_m: "np.float32", part: int) -> int:
    row = rows[count]
    row.segment, row.from_m, row.to_m, row.part = segment, offset_m, offset_m, part
    return count + 1


@lean_kernel
def place_fixes(matcher: Matcher, track: Track, sheet: Sheet) -> None:
    """Put the fixes between keys on the route, never backwards, and give every fix its status."""
    places, rows, key = sheet.places, sheet.rows, -1
    for fix in range(len(places) + 1):
        if fix < len(places) and places[fix].row < 0:
            continue
        inside = key >= 0 and fix < len(places)
        if inside and rows[places[key].row].part == rows[places[fix].row].part:
            _place_between(matcher, track, sheet, key, fix)
        else:
            _place_outside(matcher, track, sheet, key, fix)
        if fix < len(places):
            _place(matcher, track, sheet, fix, fix, fix)
        key = fix


@lean_kernel
def _place_between(matcher: Matcher, track: Track, sheet: Sheet, first: int, last: int) -> None:
    for fix in range(first + 1, last):
        if track.status[fix] == MATCHED:
            _place(matcher, track, sheet, fix, first, last)
            if sheet.places[fix].distance_m > 1.5 * matcher.costs.radius_m:
                sheet.places[fix].row, track.status[fix] = -1, OUTLIER
            else:
                first = fix


@lean_kernel
def _place_outside(matcher: Matcher, track: Track, sheet: Sheet, before: int, after: int) -> None:
    """Fixes that linger at the end of a part belong to it; others in a break are off the road."""
    for fix in range(before + 1, after):
        if track.status[fix] != MATCHED:
            continue
        if before >= 0 and gap_m(track, before, fix) < matcher.costs.spacing_m:
            _place(matcher, track, sheet, fix, before, before)
        else:
            track.status[fix], before = OFF_ROAD, -1


@lean_kernel
def _place(matcher: Matcher, track: Track, sheet: Sheet, fix: int, first: int, last: int) -> None:
    """Put a fix at the nearest point of the route between two placed fixes."""
    low, high, point = sheet.places[first], sheet.places[last], point_at(track.points, fix)
    best_m, best_row, best_offset_m = np.inf, low.row, low.offset_m
    for index in range(low.row, high.row + 1):
        row = sheet.rows[index]
        from_m = np.float64(low.offset_m if index == low.row else row.from_m)
        to_m = np.float64(high.offset_m if index == high.row else row.to_m)
        length_m, backward = matcher.graph.length_m[row.segment], row.segment & 1
        stretch = (length_m - to_m, length_m - from_m) if backward else (from_m, to_m)
        distance_m, along_m = closest_on(
            matcher.grid, row.segment >> 1, stretch[0], stretch[1], point
        )
        if distance_m < best_m - _EMPTY_M:  # on a road driven both ways, the earlier pass
            offset_m = length_m - along_m if backward else along_m
            best_m, best_row, best_offset_m = distance_m, index, min(max(offset_m, from_m), to_m)
    place = sheet.places[fix]
    place.row, place.offset_m, place.distance_m = best_row, best_offset_m, best_m


@lean_kernel
def drop_empty_rows(sheet: Sheet, count: int) -> int:
    """Remove rows of no length, left by fixes at a junction, unless a part has nothing else."""
    rows, kept = sheet.rows, 0
    renumbered = sheet.times  # free until the rows are timed
    for index in range(count):
        row = rows[index]
        follows = kept > 0 and rows[kept - 1].part == row.part
        leads = index + 1 < count and rows[index + 1].part == row.part
        if row.to_m - row.from_m > _EMPTY_M or not (follows or leads):
            renumbered[index, 0], renumbered[index, 1] = kept, np.nan
            rows[kept] = row
            kept += 1
        elif follows:  # its fixes move to the end of the row before
            renumbered[index, 0], renumbered[index, 1] = kept - 1, np.inf
        else:  # or to the start of the next
            renumbered[index, 0], renumbered[index, 1] = kept, -np.inf
    for place in sheet.places:
        if place.row >= 0:
            place.row, side = int(renumbered[place.row, 0]), renumbered[place.row, 1]
            if not np.isnan(side):
                place.offset_m = rows[place.row].to_m if side > 0 else rows[place.row].from_m
    return kept


@lean_kernel
def time_rows(speed_mps: Floats, track: Track, sheet: Sheet, count: int) -> None:
    """Time each row's ends, sharing out the time between two fixes by free-flow time."""
    rows, times = sheet.rows, sheet.times
    along_m, clock = 0.0, 0.0  # at the start of row `reached`; the clock runs at free flow
    reached, first, last, last_clock = 0, 0, -1, 0.0
    for fix, place in enumerate(sheet.places):
        if place.row < 0:
            continue
        while reached < place.row:
            metres = rows[reached].to_m - rows[reached].from_m
            along_m, clock = along_m + metres, clock + metres / speed_mps[rows[reached].segment]
            times[reached, 1] = clock
            reached += 1
        into_m = place.offset_m - rows[reached].from_m
        place.along_m = along_m + into_m
        fix_clock = clock + into_m / speed_mps[rows[reached].segment]
        if last < 0 or rows[first].part != rows[reached].part:
            times[reached, 0] = track.time[fix]
            if last >= 0:
                times[first, 1] = track.time[last]
        elif _shares_time_with_next(track, sheet, fix):
            continue  # or one row would get a whole tick of the clock, and the others nothing
        else:
            pace = (track.time[fix] - track.time[last]) / max(fix_clock - last_clock, 1e-9)
            for index in range(first, reached):
                seconds = max(times[index, 1] - last_clock, 0.0) * pace
                times[index, 1] = times[index + 1, 0] = min(
                    track.time[last] + seconds, track.time[fix]
                )
        first, last, last_clock = reached, fix, fix_clock
    if count:
        times[count - 1, 1] = track.time[last]


@lean_kernel
def _shares_time_with_next(track: Track, sheet: Sheet, fix: int) -> bool:
    places, rows = sheet.places, sheet.rows
    if fix + 1 == len(places) or track.time[fix + 1] != track.time[fix] or places[fix + 1].row < 0:
        return False
    return bool(rows[places[fix + 1].row].part == rows[places[fix].row].part)
