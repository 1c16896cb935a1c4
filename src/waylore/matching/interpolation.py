"""The step after Viterbi: build the route, project every fix onto it, and interpolate its times."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.city.routes import ROW
from waylore.city.spatial_index import RoadGrid, point_at, project_on_piece
from waylore.matching.ferries import FERRY_RADIUS_M
from waylore.matching.preprocessing import MATCHED, OFF_ROAD, OUTLIER, GpsTrack, gap_m
from waylore.matching.search import BUFFER_FULL
from waylore.matching.trellis import BREAK, U_TURN, Matcher, Trellis

FIX_POSITION = np.dtype(
    [("row", "i4"), ("offset_m", "f4"), ("distance_m", "f4"), ("along_m", "f4")]
)
"""A fix's position on its trip's route. The fields are those of `MatchedFixes`."""

RATED_ROW = np.dtype([*ROW.descr, ("cost", "f4"), ("margin_m", "f4")])
"""A row of a route, with the path's cost at its end and the margin to its closest rival."""

_EMPTY_M = 0.01


class RouteBuffers(NamedTuple):
    """The buffers for the results of one trip, or of a batch."""

    rows: Array  # RATED_ROW
    times: Floats  # [rows, 2]: enter, exit
    places: Array


@lean_kernel
def build_route(matcher: Matcher, trellis: Trellis, chain: Ints, output: RouteBuffers) -> int:
    """Write the route of a path of states, and each key fix's position; return the row count."""
    rows, segments, steps = output.rows, matcher.segments, trellis.search.steps
    count, part = 0, -1
    for number in chain:
        state = trellis.states[number]
        added, step = 0, state.step
        while step >= 0:
            added, step = added + 1, steps[step].parent
        if count + added + 2 > len(rows):
            return BUFFER_FULL
        if state.arrival == BREAK:
            part += 1
            count = _append_row(rows, count, state.segment, state.offset_m, part)
        elif state.arrival == U_TURN:
            segment, offset_m = rows[count - 1].segment, rows[count - 1].to_m
            count = _append_row(
                rows, count, segment ^ 1, segments[segment].length_m - offset_m, part
            )
        segment, step, count = state.segment, state.step, count + added
        for index in range(count - 1, count - 1 - added, -1):
            row = rows[index]
            row.segment, row.from_m, row.part = segment, 0, part
            segment, step = steps[step].segment, steps[step].parent
            rows[index - 1].to_m = segments[segment].length_m
        rows[count - 1].to_m = state.offset_m
        place = output.places[trellis.keys[state.key].fix]
        place.row, place.offset_m = count - 1, state.offset_m
    return count


@lean_kernel
def _append_row(rows: Array, count: int, segment: int, offset_m: "np.float32", part: int) -> int:
    row = rows[count]
    row.segment, row.from_m, row.to_m, row.part = segment, offset_m, offset_m, part
    return count + 1


@lean_kernel
def place_fixes(matcher: Matcher, track: GpsTrack, output: RouteBuffers) -> None:
    """Project the other fixes onto the route, in order, and set each fix's status."""
    places, rows, key = output.places, output.rows, -1
    for fix in range(len(places) + 1):
        if fix < len(places) and places[fix].row < 0:
            continue
        if fix > key + 1:
            inside = key >= 0 and fix < len(places)
            if inside and rows[places[key].row].part == rows[places[fix].row].part:
                _place_between(matcher, track, output, key, fix)
            else:
                _place_outside(matcher, track, output, key, fix)
        if fix < len(places):
            _place(matcher.segments, matcher.grid, track.points, output, (fix, fix, fix))
        key = fix


@lean_kernel
def _place_between(
    matcher: Matcher, track: GpsTrack, output: RouteBuffers, first: int, last: int
) -> None:
    for fix in range(first + 1, last):
        if track.status[fix] == MATCHED:
            _place(matcher.segments, matcher.grid, track.points, output, (fix, first, last))
            place = output.places[fix]
            afloat = matcher.segments[output.rows[place.row].segment].ferry
            if place.distance_m > (FERRY_RADIUS_M if afloat else 1.5 * matcher.costs.radius_m):
                place.row, track.status[fix] = -1, OUTLIER
            else:
                first = fix


@lean_kernel
def _place_outside(
    matcher: Matcher, track: GpsTrack, output: RouteBuffers, before: int, after: int
) -> None:
    """Place fixes near the end of a part on it, and mark the rest of a break as off-road."""
    for fix in range(before + 1, after):
        if track.status[fix] != MATCHED:
            continue
        if before >= 0 and gap_m(track, before, fix) < matcher.costs.spacing_m:
            _place(matcher.segments, matcher.grid, track.points, output, (fix, before, before))
        else:
            track.status[fix], before = OFF_ROAD, -1


@lean_kernel
def _place(
    segments: Array,
    grid: RoadGrid,
    points: Floats,
    output: RouteBuffers,
    fixes: tuple[int, int, int],
) -> None:
    """Project the first of three fixes onto the route between the other two, which are placed."""
    fix, first, last = fixes
    low, high, point = output.places[first], output.places[last], point_at(points, fix)
    best_m, best_row, best_offset_m = np.inf, low.row, low.offset_m
    for index in range(low.row, high.row + 1):
        row = output.rows[index]
        from_m = np.float64(low.offset_m if index == low.row else row.from_m)
        to_m = np.float64(high.offset_m if index == high.row else row.to_m)
        length_m, backward = segments[row.segment].length_m, row.segment & 1
        stretch = (length_m - to_m, length_m - from_m) if backward else (from_m, to_m)
        distance_m, along_m = project_on_piece(
            grid, row.segment >> 1, stretch[0], stretch[1], point
        )
        if distance_m < best_m - _EMPTY_M:  # on a road driven twice, prefer the earlier pass
            offset_m = length_m - along_m if backward else along_m
            best_m, best_row, best_offset_m = distance_m, index, min(max(offset_m, from_m), to_m)
    place = output.places[fix]
    place.row, place.offset_m, place.distance_m = best_row, best_offset_m, best_m


@lean_kernel
def drop_empty_rows(output: RouteBuffers, count: int) -> int:
    """Remove the zero-length rows left by fixes at a junction, unless a part has no other."""
    rows, kept = output.rows, 0
    renumbered = output.times  # scratch space until `time_rows` fills it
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
    for place in output.places:
        if place.row >= 0:
            place.row, side = int(renumbered[place.row, 0]), renumbered[place.row, 1]
            if not np.isnan(side):
                place.offset_m = rows[place.row].to_m if side > 0 else rows[place.row].from_m
    return kept


@lean_kernel
def time_rows(segments: Array, track: GpsTrack, output: RouteBuffers, count: int) -> None:
    """Interpolate each row's enter and exit times between fixes, weighted by usual time."""
    rows, times = output.rows, output.times
    along_m, usual_s = 0.0, 0.0  # distance and usual time to the start of row `reached`
    reached, first, last, last_usual_s = 0, 0, -1, 0.0
    for fix, place in enumerate(output.places):
        if place.row < 0:
            continue
        while reached < place.row:
            metres = rows[reached].to_m - rows[reached].from_m
            along_m, usual_s = (
                along_m + metres,
                usual_s + metres / segments[rows[reached].segment].usual_mps,
            )
            times[reached, 1] = usual_s
            reached += 1
        into_m = place.offset_m - rows[reached].from_m
        place.along_m = along_m + into_m
        fix_usual_s = usual_s + into_m / segments[rows[reached].segment].usual_mps
        if last < 0 or rows[first].part != rows[reached].part:
            times[reached, 0] = track.time[fix]
            if last >= 0:
                times[first, 1] = track.time[last]
        elif _shares_time_with_next(track, output, fix):
            continue  # otherwise one row would get all the time between two timestamps
        else:
            pace = (track.time[fix] - track.time[last]) / max(fix_usual_s - last_usual_s, 1e-9)
            for index in range(first, reached):
                seconds = max(times[index, 1] - last_usual_s, 0.0) * pace
                times[index, 1] = times[index + 1, 0] = min(
                    track.time[last] + seconds, track.time[fix]
                )
        first, last, last_usual_s = reached, fix, fix_usual_s
    if count:
        times[count - 1, 1] = track.time[last]


@lean_kernel
def _shares_time_with_next(track: GpsTrack, output: RouteBuffers, fix: int) -> bool:
    places, rows = output.places, output.rows
    if fix + 1 == len(places) or track.time[fix + 1] != track.time[fix] or places[fix + 1].row < 0:
        return False
    return bool(rows[places[fix + 1].row].part == rows[places[fix].row].part)
