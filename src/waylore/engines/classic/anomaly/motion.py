"""Movements that no vehicle makes: wild fixes, displaced stretches and jumps.

The evidence is in the changes of velocity, so it holds off the map too. The map only adds to it,
and by too little to make a fault of a road that the map lacks.
"""

import math

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.anomaly.findings import (
    DISPLACED,
    JUMP,
    WILD,
    Track,
    move_m,
    note,
    one_track,
    size,
)
from waylore.matching.costs import COSTS

_TOP_MPS = COSTS["car"].top_speed_mps
_NOISE_M = 12.0
_LEAST_OFFSET_M = 80.0
"""Two fixes of a sound receiver may disagree by this much among buildings."""
_WILD_FIXES = 3
_SUSPECT_STEPS = 14
_USUAL_MPS = 2.6
"""The usual change of velocity from one step to the next."""
_LATE_SHARE = 0.15
"""How far the time of a fix may be out, as a share of the interval: a change of speed alone."""
_BEND_SHARE = 0.06
"""How far roads usually bend in a step, in radians."""
_FORGETTING_S = 120.0
"""Over a step this long, the usual change doubles."""
_WINDING_MPS = 1.0
"""How much faster than along its straight line a step usually is by road."""
_BROKEN_MPS = 10.0
"""The same, for a step that no road explains."""
_DOUBT_WEIGHT = 1.5
# What the map may add to the case for a displacement, in nats.
_MOST_DOUBT = 4.0
_MOST_WINDING = 3.0
_KERB_NATS = 1.0
"""For a step between a fix on a road and one that is not."""
_LOPSIDED = 0.6

_STEP = np.dtype(
    [
        ("start", "i8"),
        ("end", "i8"),
        ("velocity", "c16"),
        ("seconds", "f8"),
        ("lurch", "f8"),  # the surprise of the change from the step before, in nats
        ("winding", "f8"),  # the surprise of the way that the roads take between its fixes
        ("doubt", "f8"),  # summed over the fixes up to its end
    ]
)


def find_faults(offsets: Ints, tracks: Track, doubt: Floats, found: Array) -> None:
    """Fill in WILD (metres), DISPLACED and JUMP (nats), for trips with times."""
    room = np.empty(np.diff(offsets).max(initial=0), _STEP), np.empty(_SUSPECT_STEPS, np.int64)
    _scan(offsets, tracks, doubt, room, found)


@lean_kernel
def _scan(
    offsets: Ints, tracks: Track, doubt: Floats, room: tuple[Array, Ints], found: Array
) -> None:
    for trip in range(len(found)):
        track = one_track(tracks, offsets, trip)
        if len(track.time) < 2 or math.isnan(track.time[0]):
            continue
        steps = room[0][: _list_steps(track, doubt[offsets[trip] :], room[0], found[trip])]
        for index in range(len(steps)):
            steps[index].lurch = _lurch(steps, index, 0j, 0j)
        _find_jump(steps, found[trip])
        suspects = room[1][: _list_suspects(steps, room[1])]
        for out in suspects:
            for back in suspects:
                if out < back:
                    _try_displacement(track, steps, out, back, found[trip])


@lean_kernel
def _too_far(track: Track, start: int, end: int) -> bool:
    reach_m = _TOP_MPS * (track.time[end] - track.time[start]) + 3 * _NOISE_M
    return bool(size(move_m(track, start, end)) > reach_m)


@lean_kernel
def _wild_run(track: Track, before: int, fix: int) -> int:
    """How many fixes from this one are out of reach, if the track soon ends or comes back."""
    if _too_far(track, before, fix):
        for after in range(fix + 1, min(fix + _WILD_FIXES, len(track.time)) + 1):
            if after == len(track.time):
                return after - fix
            if size(move_m(track, before, after)) < size(move_m(track, after - 1, after)):
                return after - fix
    return 0


@lean_kernel
def _first_sound(track: Track, found: Array) -> int:
    """A receiver may begin with the place where it was switched off."""
    for fix in range(1, min(_WILD_FIXES + 1, len(track.time) - 1)):
        if _too_far(track, fix - 1, fix):
            if _wild_run(track, fix - 1, fix):
                break
            away_m = size(move_m(track, fix - 1, fix))
            note(found, WILD, away_m, 0, fix - 1, away_m)
            return fix
    return 0


@lean_kernel
def _list_steps(track: Track, doubt: Floats, steps: Array, found: Array) -> int:
    """List the steps between the fixes that are not wild, and say how many."""
    before, count, doubted = _first_sound(track, found), 0, 0.0
    fix = before + 1
    while fix < len(track.time):
        moved_m, wild = move_m(track, before, fix), _wild_run(track, before, fix)
        if wild:
            note(found, WILD, size(moved_m), fix, fix + wild - 1, size(moved_m))
            fix += wild
            continue
        step, doubted = steps[count], doubted + doubt[fix]
        step.start, step.end, step.doubt = before, fix, doubted
        step.seconds = max(track.time[fix] - track.time[before], 0.1)
        step.velocity = moved_m / step.seconds
        step.winding = _winding(track, before, fix, step.seconds)
        before, fix, count = fix, fix + 1, count + 1
    return count


@lean_kernel
def _winding(track: Track, start: int, end: int, seconds: float) -> float:
    if track.part[start] < 0 or track.part[end] < 0:
        return _KERB_NATS if track.part[start] >= 0 or track.part[end] >= 0 else 0.0
    extra_m = _BROKEN_MPS * seconds
    if track.part[start] == track.part[end]:
        extra_m = track.along_m[end] - track.along_m[start] - 1.2 * size(move_m(track, start, end))
    return 1.5 * math.log1p((max(extra_m, 0.0) / (_WINDING_MPS * seconds + _NOISE_M)) ** 2)


@lean_kernel
def _lurch(steps: Array, index: int, earlier_m: complex, later_m: complex) -> float:
    """The surprise of the change into a step, once it and the one before have these added.

    Changes of speed and of direction each follow Student's t, the first with the heavier tail.
    """
    if index < 1:
        return 0.0
    one, two = steps[index - 1], steps[index]
    old, new = one.velocity + earlier_m / one.seconds, two.velocity + later_m / two.seconds
    usual = _USUAL_MPS * (1 + max(one.seconds, two.seconds) / _FORGETTING_S)
    usual += _NOISE_M / min(one.seconds, two.seconds)
    faster = size(new) - size(old)
    slower = min(size(old), size(new))
    along = (faster / (usual + _LATE_SHARE * slower)) ** 2
    across = max(size(new - old) ** 2 - faster**2, 0.0) / (usual + _BEND_SHARE * slower) ** 2
    return 2 * math.log1p(along / 3) + 2.5 * math.log1p(across / 4)


@lean_kernel
def _abruptness(steps: Array, index: int) -> float:
    """The lesser surprise of the changes into a step and out of it."""
    last = len(steps) - 1
    return float(min(steps[min(max(index, 1), last)].lurch, steps[min(index + 1, last)].lurch))


@lean_kernel
def _find_jump(steps: Array, found: Array) -> None:
    for index, step in enumerate(steps):
        before = size(steps[index - 1].velocity) if index else 0.0
        after = size(steps[index + 1].velocity) if index + 1 < len(steps) else 0.0
        speed = size(step.velocity)
        if speed > max(before, after):
            strength = _abruptness(steps, index) + step.winding
            note(found, JUMP, strength, step.start, step.end, speed * step.seconds)


@lean_kernel
def _list_suspects(steps: Array, suspects: Ints) -> int:
    """The most abrupt steps, so that the pairs to try do not grow with the trip."""
    count = 0
    for index in range(len(steps)):
        slot, abruptness = count, _abruptness(steps, index)
        while slot > 0 and _abruptness(steps, suspects[slot - 1]) < abruptness:
            if slot < len(suspects):
                suspects[slot] = suspects[slot - 1]
            slot -= 1
        if slot < len(suspects):
            suspects[slot], count = index, min(count + 1, len(suspects))
    return count


@lean_kernel
def _try_displacement(track: Track, steps: Array, out: int, back: int, found: Array) -> None:
    """Weigh the idea that one offset was added in step `out` and taken away in step `back`."""
    touched = (out, out + 1, back if back > out + 1 else 0, back + 1)
    # The least-squares offset: each change of velocity that it touches is one equation.
    pull, stiffness = 0j, 0.0
    for index in touched:
        if 0 < index < len(steps):
            one, two = steps[index - 1], steps[index]
            lever = (
                _sign(index, out, back) / two.seconds - _sign(index - 1, out, back) / one.seconds
            )
            pull, stiffness = pull + lever * (two.velocity - one.velocity), stiffness + lever**2
    offset_m = pull / stiffness
    if size(offset_m) < _LEAST_OFFSET_M:
        return
    leaving, returning = (
        min(steps[out].winding, _MOST_WINDING),
        min(steps[back].winding, _MOST_WINDING),
    )
    for index in touched:
        if 0 < index < len(steps):
            earlier, later = _sign(index - 1, out, back), _sign(index, out, back)
            gain = steps[index].lurch - _lurch(steps, index, -earlier * offset_m, -later * offset_m)
            share = 0.5 if earlier and later else int(index <= out + 1)
            leaving, returning = leaving + share * gain, returning + (1 - share) * gain
    # Both ends must bear it out, or one jump would pass for a displacement of half its size.
    gain = leaving + returning - _LOPSIDED * abs(leaving - returning)
    # Unless the trip is on a road before and after, it may simply have left the map.
    if track.part[steps[out].start] >= 0 and track.part[steps[back].end] >= 0:
        doubt = steps[back - 1].doubt - (steps[out - 1].doubt if out else 0.0)
        gain += min(_DOUBT_WEIGHT * doubt, _MOST_DOUBT)
    gain -= math.log(back - out + 3)  # the more places there are to look, the more chance finds
    note(found, DISPLACED, gain, steps[out].end, steps[back].start, size(offset_m))


@lean_kernel
def _sign(step: int, out: int, back: int) -> int:
    return int(step == out) - int(step == back)
