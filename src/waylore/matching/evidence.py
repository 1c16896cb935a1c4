"""What is known for and against each traversal of a route, for the confidence model."""

from typing import NamedTuple

from waylore._core.arrays import Array, Floats
from waylore._core.jit import lean_kernel
from waylore.matching.interpolation import RouteBuffers
from waylore.matching.preprocessing import GpsTrack, gap_m


class Evidence(NamedTuple):
    """For each traversal. Its step joins the matched fixes before and after its middle."""

    margin_m: Floats
    """The extra cost of the best path that avoids it, up to `WIDEST_MARGIN_M`."""
    nearest_fix_m: Floats
    """Along the route from the traversal; 0 if a fix is on it."""
    straight_m: Floats
    route_m: Floats
    seconds: Floats
    free_flow_s: Floats
    residual_m: Floats
    """The greater distance of the step's two fixes from the route."""
    length_m: Floats
    """The stretch driven."""
    at_end: Floats
    """1 for the first and last traversals of a part."""
    reverses: Floats
    """1 before and after a U-turn."""
    unusual: Floats
    """1 on a service road or a restricted one, or the wrong way."""
    trip_unmatched: Floats
    """The share of its trip's fixes that are not matched."""
    trip_reverses: Floats
    """The share of its route's length that is before or after a U-turn."""


@lean_kernel
def gather_evidence(
    segments: Array, track: GpsTrack, route: RouteBuffers, count: int, found: Floats, at: int
) -> None:
    """Write the `Evidence` for a route's rows to the columns of `found` from `at` on."""
    rows, places = route.rows, route.places
    start_m, before, after, known = 0.0, -1, -1, (-1, -1)
    straight_m = free_flow_s = reversing_m = 0.0
    for index, row in enumerate(rows[:count]):
        end_m = start_m + (row.to_m - row.from_m)
        for fix in range(after + 1, len(places)):
            if places[fix].row < 0:
                continue
            if after >= 0 and rows[places[after].row].part == row.part:
                passed = places[after].row < index or 2 * places[after].along_m < start_m + end_m
                if rows[places[fix].row].part != row.part or (before != after and not passed):
                    break
                before, after = after, fix
            else:
                before = after = fix
        first, last = places[before], places[after]
        if known != (before, after):
            known, straight_m = (before, after), gap_m(track, before, after)
            free_flow_s = _free_flow_s(segments, route, before, after)
        follows = index > 0 and rows[index - 1].part == row.part
        leads = index + 1 < count and rows[index + 1].part == row.part
        reverses = follows and rows[index - 1].segment == row.segment ^ 1
        reverses |= leads and rows[index + 1].segment == row.segment ^ 1
        column = found[:, at + index]
        column[0] = row.margin_m
        column[1] = max(min(start_m - first.along_m, last.along_m - end_m), 0.0)
        column[2], column[3] = straight_m, max(last.along_m - first.along_m, 0.0)
        column[4], column[5] = track.time[after] - track.time[before], free_flow_s
        column[6], column[7] = max(first.distance_m, last.distance_m), end_m - start_m
        column[8], column[9] = not (follows and leads), reverses
        column[10] = segments[row.segment].unusual
        start_m, reversing_m = end_m, reversing_m + reverses * (end_m - start_m)
    unmatched = 0
    for place in places:
        unmatched += place.row < 0
    found[11, at : at + count] = unmatched / len(places)
    found[12, at : at + count] = reversing_m / max(start_m, 1.0)


@lean_kernel
def _free_flow_s(segments: Array, route: RouteBuffers, before: int, after: int) -> float:
    first, last, seconds = route.places[before], route.places[after], 0.0
    for index in range(first.row, last.row + 1):
        row = route.rows[index]
        from_m = first.offset_m if index == first.row else row.from_m
        to_m = last.offset_m if index == last.row else row.to_m
        seconds += max(to_m - from_m, 0.0) / segments[row.segment].free_flow_mps
    return seconds
