import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from waylore.engines.common.spatial import (
    BLOCK_SIZE,
    MAX_DISTANCE,
    BlockIndex,
    block_order,
    to_blocks,
    weiszfeld,
)


@given(st.integers(1, 700), st.integers(1, 12), st.integers(0, 2**32))
def test_a_search_agrees_with_brute_force(count, wanted, seed):
    random = np.random.default_rng(seed)
    points, queries = random.random((count, 3), np.float32), random.random((4, 3), np.float32)
    order = block_order(points)
    assert sorted(order) == list(range(count))
    blocks = BlockIndex.of(points[order])
    near = blocks.nearest_blocks(queries, wanted)
    to_centres = ((blocks.centres.T - queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_allclose(
        np.take_along_axis(to_centres, near, 1), np.sort(to_centres)[:, :wanted], rtol=1e-5
    )
    expected = np.full((4, len(blocks.points) * BLOCK_SIZE), MAX_DISTANCE**2)
    expected[:, :count] = ((points[order] - queries[:, None]) ** 2).sum(axis=2)
    expected = np.take_along_axis(expected.reshape(4, -1, BLOCK_SIZE), near[:, :, None], 1)
    np.testing.assert_allclose(blocks.squared_distances(queries, near), expected, rtol=1e-5)


def test_a_few_blocks_hold_the_true_neighbours():
    random = np.random.default_rng(0)
    points, queries = random.random((20_000, 2), np.float32), random.random((50, 2), np.float32)
    blocks = BlockIndex.of(points[block_order(points)])
    found = blocks.squared_distances(queries, blocks.nearest_blocks(queries, 12)).reshape(50, -1)
    exact = ((points - queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_allclose(np.sort(found)[:, :50], np.sort(exact)[:, :50], rtol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 5, 200])
def test_the_geometric_median_has_the_least_weighted_distance(count):
    random = np.random.default_rng(count)
    points, weights = random.exponential(500, (count, 2)), random.random(count)

    def mean_m(place):
        return np.average(np.linalg.norm(points - place, axis=1), weights=weights)

    least_m = minimize(mean_m, [400, 400], method="Nelder-Mead").fun
    blocks = to_blocks(np.column_stack([points, weights]).astype(np.float32), 0)
    assert mean_m(weiszfeld(blocks, np.empty_like(blocks[0]), 50, 0.1)) < 1.002 * least_m + 0.1
