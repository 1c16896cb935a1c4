"""The most likely road positions for a track's key fixes.

A transition costs its route's length, less the straight distance between its fixes. That adds up
along the route, so one search from all live states at once settles a whole column of the trellis,
and no table of distances is needed. Beside the states on roads there are two ways to give up on a
fix: carry the live states past it (an outlier), or leave the network and rejoin it later (a break).
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Ints
from waylore._core.jit import lean_kernel
from waylore.city.grid import find_near, point_at
from waylore.matching.column import Sight, admit, connect, list_goals
from waylore.matching.costs import (
    SPARSE_M,
    STRAY_NATS,
    UNEXPLAINED_FACTOR,
    WAYPOINT_SIGMA_M,
    break_cost,
    metres_per_nat,
    persistence,
    receiver_sigma_m,
)
from waylore.matching.track import Track, gap_m, out_of_reach
from waylore.matching.trellis import BROKEN, MAX_LIVE, NO_ROOM, Column, Matcher, Trellis

_BRIDGE_M = 300.0  # two or more stray fixes that go farther have left the network
_WIDER = 4


class _Survey(NamedTuple):
    """What holds for a whole trip."""

    sigma_m: float
    sparse: bool


class _Exit(NamedTuple):
    """A state at which to end a part, and what it has cost up to now."""

    state: int
    cost: float


@lean_kernel
def decode(matcher: Matcher, trellis: Trellis, track: Track, keys: Ints) -> int:
    """The last state of the best chain; -1 if no fix is on a road, NO_ROOM if memory ran out."""
    survey, beam_m = _survey(matcher, trellis, track, keys), matcher.costs.beam_m
    last = _sweep(matcher, trellis, track, keys, survey, beam_m)
    if _breaks_among_roads(trellis, keys, last):
        # The beam may have lost a road that was far to reach, such as a looping ramp.
        return _sweep(matcher, trellis, track, keys, survey, _WIDER * beam_m)
    return last


@lean_kernel
def _breaks_among_roads(trellis: Trellis, keys: Ints, state: int) -> bool:
    """Whether a chain has a break in which every fix was near some road."""
    index, stranded = len(keys) - 1, False
    while state >= 0 and trellis.states[state].previous >= 0:
        entry = trellis.states[state]
        while keys[index] > trellis.states[entry.previous].fix:
            stranded |= keys[index] < entry.fix and trellis.hit_counts[index] == 0
            index -= 1
        if entry.arrival == BROKEN and not stranded:
            return True
        state, stranded = entry.previous, False
    return False


@lean_kernel
def _sweep(
    matcher: Matcher, trellis: Trellis, track: Track, keys: Ints, survey: _Survey, beam_m: float
) -> int:
    """One pass over the keys; returns what `decode` does."""
    costs, column = matcher.costs, trellis.column
    live, states, paths = 0, 0, 0
    off_road = ended = _Exit(-1, 0.0)
    for index, fix in enumerate(keys):
        before, after = keys[max(index - 1, 0)], keys[min(index + 1, len(keys) - 1)]
        step_m, step_s = gap_m(track, before, fix), track.time[fix] - track.time[before]
        nat_m = metres_per_nat(step_m if index else gap_m(track, fix, after))
        jump = out_of_reach(track, before, fix)
        unexplained = 0.0 if jump else UNEXPLAINED_FACTOR * step_m
        off_road, ended = _plus(off_road, unexplained), _plus(ended, unexplained)
        if live:
            price = break_cost(costs, step_m, step_s)
            off_road = _cheaper(off_road, _best(column.live[:live], 0.0 if jump else price))
            live = 0 if jump else live
        sight = Sight(
            fix,
            trellis.hits[index, : trellis.hit_counts[index]],
            survey.sigma_m,
            nat_m,
            persistence(step_m),
            beam_m,
            survey.sparse,
        )
        goals = list_goals(matcher, column, sight, off_road.cost)
        if goals and live:
            connect(matcher, trellis, track, sight, live, goals)
        if states + goals > len(trellis.states):
            return NO_ROOM
        fresh, paths = admit(trellis, sight, goals, off_road.state, states, paths)
        if paths == NO_ROOM:
            return NO_ROOM
        states += fresh
        stray = STRAY_NATS * nat_m
        live = _carry(column, live, fresh, stray + unexplained, step_m, beam_m)
        off_road = _plus(off_road, stray)
        ended = _cheaper(_plus(ended, stray), _best(column.live[:live], 0.0))
        floor = min(ended.cost, off_road.cost)  # keeps single precision exact enough on long trips
        for entry in column.live[:live]:
            entry.cost -= floor
        off_road, ended = _plus(off_road, -floor), _plus(ended, -floor)
    return ended.state


@lean_kernel
def _survey(matcher: Matcher, trellis: Trellis, track: Track, keys: Ints) -> _Survey:
    """Find the roads near each key, and judge the receiver's error by how near the nearest are."""
    total_m, seen, length_m = 0.0, 0, 0.0
    for index, fix in enumerate(keys):
        hits = trellis.hits[index]
        length_m += gap_m(track, keys[max(index - 1, 0)], fix)
        trellis.hit_counts[index] = find_near(matcher.grid, point_at(track.points, fix), hits)
        if trellis.hit_counts[index]:
            total_m, seen = total_m + min(hits[0].distance_m, 25.0), seen + 1
    sparse = length_m > SPARSE_M * (len(keys) - 1)
    by_hand = sparse and math.isnan(track.time[0])
    return _Survey(WAYPOINT_SIGMA_M if by_hand else receiver_sigma_m(total_m, seen), sparse)


@lean_kernel
def _plus(choice: _Exit, cost: float) -> _Exit:
    return _Exit(choice.state, choice.cost + cost)


@lean_kernel
def _cheaper(first: _Exit, second: _Exit) -> _Exit:
    return second if second.cost < first.cost else first


@lean_kernel
def _best(live: Array, extra: float) -> _Exit:
    best = _Exit(-1, np.inf)
    for entry in live:
        best = _cheaper(best, _Exit(np.int64(entry.state), entry.cost + extra))  # type: ignore[arg-type]
    return best


@lean_kernel
def _carry(
    column: Column, live: int, fresh: int, stray: float, step_m: float, beam_m: float
) -> int:
    """The next live states: the fresh ones, and older ones for which this fix is an outlier."""
    limit = min(_best(column.fresh[:fresh], 0.0).cost, _best(column.live[:live], stray).cost)
    limit += beam_m + 2 * stray + step_m
    count = 0
    for index in range(live):
        entry = column.live[index]
        entry.cost, entry.skipped = entry.cost + stray, entry.skipped + 1
        entry.skipped_m += step_m
        near = entry.skipped == 1 or entry.skipped_m < _BRIDGE_M
        if near and entry.cost < limit and count + fresh < MAX_LIVE:
            column.live[count] = entry
            count += 1
    for index in range(fresh):
        column.live[count + index] = column.fresh[index]
    return count + fresh
