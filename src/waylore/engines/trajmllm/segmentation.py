"""Trajectory segmentation: the least-cost cut of steps into stretches, by dynamic programming.

A stretch costs its speed variance and its changes of road, each scaled and capped at 1, plus a
tenth of the inverse of its length. Prefix sums give any stretch's cost in constant time.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.jit import kernel, lean_kernel

_FULL_VARIANCE = 50.0
_FULL_CHANGES = 20.0
_LENGTH_WEIGHT = 0.1
MOST_CUT_POINTS = 10_000
"""The work is quadratic, so a longer track may be cut only at every n-th step."""


class _PrefixSums(NamedTuple):
    """Over the steps before each place where a cut may fall."""

    steps: Floats
    speed: Floats
    square: Floats
    changes: Floats
    changes_with_next: Floats
    """A change of road at the cut itself belongs to neither stretch."""


def best_cuts(speed_mps: Floats, road: Ints, counts: range, fewest_steps: int) -> Ints:
    """The bounds, from 0 to the number of steps, of the cheapest stretches.

    Their number is one of `counts`, and each has `fewest_steps` or more. If no such cut exists, the
    whole is one stretch.
    """
    steps = len(speed_mps)
    places = np.append(np.arange(0, steps, max(-(-steps // MOST_CUT_POINTS), 1)), steps)
    changes = np.cumsum(np.concatenate([[0, 0], road[1:] != road[:-1], [0]]))
    columns = (
        places,
        np.append(0, np.cumsum(speed_mps, dtype=float))[places],
        np.append(0, np.cumsum(np.square(speed_mps, dtype=float)))[places],
        changes[places],
        changes[places + 1],
    )
    sums = _PrefixSums._make(column.astype(float) for column in columns)
    bounds = _solve(sums, counts.start, counts.stop - 1, float(fewest_steps))
    return places[bounds] if len(bounds) else np.array([0, steps])


@lean_kernel
def _cost(steps: float, speed: float, square: float, changes: float, fewest: float) -> float:
    share = 1 / steps
    variance = (square - speed * speed * share) * share
    cost = min(variance * (1 / _FULL_VARIANCE), 1.0) + min(changes * (1 / _FULL_CHANGES), 1.0)
    return cost + _LENGTH_WEIGHT * share if steps >= fewest else np.inf


@lean_kernel
def _between(sums: _PrefixSums, start: int, end: int, fewest: float) -> float:
    return _cost(
        sums.steps[end] - sums.steps[start],
        sums.speed[end] - sums.speed[start],
        sums.square[end] - sums.square[start],
        sums.changes[end] - sums.changes_with_next[start],
        fewest,
    )


@lean_kernel
def _costs_from(sums: _PrefixSums, start: int, fewest: float, costs: Floats) -> None:
    """`_between` for every later end. Slices counted from 0 let the compiler vectorise it."""
    steps, speed, square = sums.steps[start:], sums.speed[start:], sums.square[start:]
    changes, opening = sums.changes[start:], sums.changes_with_next[start]
    passed, summed, squared = steps[0], speed[0], square[0]
    for end in range(len(costs)):
        costs[end] = _cost(
            steps[end] - passed,
            speed[end] - summed,
            square[end] - squared,
            changes[end] - opening,
            fewest,
        )


@lean_kernel
def _relax(least: Floats, so_far: float, costs: Floats) -> None:
    for end in range(len(costs)):
        least[end] = min(least[end], so_far + costs[end])


@kernel
def _solve(sums: _PrefixSums, fewest_count: int, most_count: int, fewest: float) -> Ints:
    places = len(sums.steps)
    least = np.full((most_count + 1, places), np.inf)  # [stretches, up to this place]
    least[0, 0] = 0
    costs = np.empty(places)
    for start in range(places - 1):
        _costs_from(sums, start, fewest, costs[start:])
        for count in range(most_count):
            first = places - 1 if count + 1 == most_count else start  # the last one ends the trip
            if least[count, start] < np.inf:
                _relax(least[count + 1, first:], least[count, start], costs[first:])
    count = fewest_count + int(np.argmin(least[fewest_count:, -1]))
    if least[count, -1] == np.inf:
        return np.empty(0, np.int64)
    bounds = np.full(count + 1, places - 1, np.int64)
    for stretch in range(count - 1, -1, -1):
        end = bounds[stretch + 1]
        for start in range(end):
            costs[start] = least[stretch, start] + _between(sums, start, end, fewest)
        bounds[stretch] = np.argmin(costs[:end])
    return bounds
