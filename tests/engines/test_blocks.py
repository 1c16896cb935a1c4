import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from waylore.engines.common.blocks import (
    FAR,
    SIZE,
    block_order,
    nearest_blocks,
    pack,
    squares_within,
)


@given(st.integers(1, 700), st.integers(1, 12), st.integers(0, 2**32))
def test_a_search_agrees_with_brute_force(count, wanted, seed):
    random = np.random.default_rng(seed)
    points, queries = random.random((count, 3), np.float32), random.random((4, 3), np.float32)
    order = block_order(points)
    assert sorted(order) == list(range(count))
    blocks = pack(points[order])
    near = nearest_blocks(blocks, queries, wanted)
    to_centres = ((blocks.centres.T - queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_allclose(
        np.take_along_axis(to_centres, near, 1), np.sort(to_centres)[:, :wanted], rtol=1e-5
    )
    expected = np.full((4, len(blocks.points) * SIZE), FAR**2)
    expected[:, :count] = ((points[order] - queries[:, None]) ** 2).sum(axis=2)
    expected = np.take_along_axis(expected.reshape(4, -1, SIZE), near[:, :, None], 1)
    np.testing.assert_allclose(squares_within(blocks, queries, near), expected, rtol=1e-5)


def test_a_few_blocks_hold_the_true_neighbours():
    random = np.random.default_rng(0)
    points, queries = random.random((20_000, 2), np.float32), random.random((50, 2), np.float32)
    blocks = pack(points[block_order(points)])
    found = squares_within(blocks, queries, nearest_blocks(blocks, queries, 12)).reshape(50, -1)
    exact = ((points - queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_allclose(np.sort(found)[:, :50], np.sort(exact)[:, :50], rtol=1e-4)
