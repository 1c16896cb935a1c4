from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waylore.engines.trajmllm.trajectory import MOST_CUT_POINTS, best_cuts


def cost(speed, road, bounds):
    return sum(
        min(np.var(speed[a:b]) / 50, 1)
        + min(np.count_nonzero(np.diff(road[a:b])) / 20, 1)
        + 0.1 / (b - a)
        for a, b in pairwise(bounds)
    )


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.floats(0, 40), st.integers(0, 2)), min_size=1, max_size=11),
    st.integers(1, 4),
    st.integers(0, 7),
    st.integers(1, 3),
)
def test_equals_brute_force(steps, fewest_count, more, fewest_steps):
    speed, road = (np.array(column) for column in zip(*steps, strict=True))
    counts = range(fewest_count, fewest_count + more + 1)
    allowed = [
        bounds
        for count in counts
        for cuts in combinations(range(1, len(steps)), count - 1)
        if min(np.diff(bounds := (0, *cuts, len(steps)))) >= fewest_steps
    ] or [(0, len(steps))]
    found = tuple(best_cuts(speed, road, counts, fewest_steps))
    assert found in allowed
    least = min(cost(speed, road, bounds) for bounds in allowed)
    assert cost(speed, road, found) == pytest.approx(least, abs=1e-9)


def test_equals_brute_force_where_road_changes_pass_their_cap():
    random = np.random.default_rng(0)
    speed, road = random.uniform(0, 12, 48), random.integers(0, 9, 48)
    every = [(0, a, b, 48) for a, b in combinations(range(3, 46), 2) if b - a >= 3]
    best = min(every, key=lambda bounds: cost(speed, road, bounds))
    assert tuple(best_cuts(speed, road, range(3, 4), 3)) == best


def test_cuts_where_speed_and_road_change():
    speed, road = np.repeat([5.0, 25, 5], [30, 50, 20]), np.repeat([1, 2, 3], [30, 50, 20])
    assert best_cuts(speed, road, range(1, 5), 10).tolist() == [0, 30, 80, 100]


def test_a_very_long_track_is_cut_at_fewer_places():
    speed = np.repeat([2.0, 20], [3 * MOST_CUT_POINTS + 1, 7 * MOST_CUT_POINTS - 1])
    bounds = best_cuts(speed, np.zeros(len(speed), int), range(1, 3), 10)
    assert bounds.tolist() == [0, 3 * MOST_CUT_POINTS, 10 * MOST_CUT_POINTS]
