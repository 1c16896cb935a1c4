"""Approximate nearest neighbours and the geometric median, over points stored in blocks.

A query needs thousands of neighbours, which a k-d tree would fetch one at a time. Blocks of nearby
points are read whole instead, in loops that compile to vector instructions.
"""

import math
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel

BLOCK_SIZE = 64
MAX_DISTANCE = 1e3
"""Distances are capped here. The padding of the last block lies farther still."""
_X, _Y, _WEIGHT = range(3)


class BlockIndex(NamedTuple):
    """Point i is at `points[i // BLOCK_SIZE, :, i % BLOCK_SIZE]`."""

    centres: Floats  # float32 [dimensions, blocks]
    points: Floats  # float32 [blocks, dimensions, BLOCK_SIZE]

    @classmethod
    def of(cls, points: Floats) -> "BlockIndex":
        """Index points that are in `block_order`."""
        centres = np.ascontiguousarray(block_means(points, BLOCK_SIZE).T, np.float32)
        return cls(centres, to_blocks(points.astype(np.float32), 3 * MAX_DISTANCE))

    def nearest_blocks(self, queries: Floats, count: int) -> Ints:
        """[queries, count or fewer]: the blocks with the nearest centres, nearest first."""
        count, squares = min(count, len(self.points)), np.empty(len(self.points), np.float32)
        ranks = np.empty((len(queries), len(squares)), np.int64)
        _rank_blocks(self.centres, queries, squares, squares.view(np.int32), ranks)
        ranks.partition(count - 1, axis=1)
        return np.sort(ranks[:, :count], axis=1) & 0xFFFFFFFF

    def squared_distances(self, queries: Floats, blocks: Ints) -> Floats:
        """[queries, blocks, BLOCK_SIZE]: from each query to each point of its `blocks`."""
        squares = np.empty((*blocks.shape, BLOCK_SIZE), np.float32)
        _measure_blocks(self.points, queries, blocks, squares)
        return np.asarray(np.minimum(squares, MAX_DISTANCE**2, out=squares))


def block_order(points: Floats, size: int = BLOCK_SIZE) -> Ints:
    """The leaf order of a k-d tree, in which each run of `size` points lies close together."""
    order, pending = np.arange(len(points)), [(0, len(points))]
    while pending:
        first, end = pending.pop()
        if end - first > size:
            part, half = points[order[first:end]], -(-(end - first) // size) // 2 * size
            widest = part[:: len(part) // 256 + 1].var(axis=0).argmax()
            order[first:end] = order[first:end][np.argpartition(part[:, widest], half)]
            pending += [(first, first + half), (first + half, end)]
    return order


def block_means(values: Floats, size: int) -> Floats:
    """The mean of each run of `size` rows."""
    starts = np.arange(0, len(values), size)
    return np.asarray(np.add.reduceat(values, starts) / np.diff([*starts, len(values)])[:, None])


def to_blocks(values: Array, padding: float) -> Array:
    """[rows, columns] as [blocks, columns, BLOCK_SIZE]."""
    padded = np.pad(values, ((0, -len(values) % BLOCK_SIZE), (0, 0)), constant_values=padding)
    return np.ascontiguousarray(padded.reshape(-1, BLOCK_SIZE, values.shape[1]).transpose(0, 2, 1))


@lean_kernel
def _measure(points: Floats, query: Floats, squares: Floats) -> None:
    squares[:] = 0
    for dimension in range(len(query)):
        value = query[dimension]
        for point in range(len(squares)):
            difference = points[dimension, point] - value
            squares[point] += difference * difference


@lean_kernel
def _rank_blocks(
    centres: Floats, queries: Floats, squares: Floats, bits: Ints, ranks: Ints
) -> None:
    """Pack distance and block number in one integer: `partition` is far faster than by index."""
    for query in range(len(queries)):
        _measure(centres, queries[query], squares)
        for block in range(len(bits)):
            ranks[query, block] = np.int64(bits[block]) << 32 | block


@lean_kernel
def _measure_blocks(points: Floats, queries: Floats, blocks: Ints, squares: Floats) -> None:
    for query in range(len(queries)):
        for slot in range(blocks.shape[1]):
            _measure(points[blocks[query, slot]], queries[query], squares[query, slot])


@lean_kernel
def weiszfeld(blocks: Floats, scratch: Floats, steps: int, smooth_m: float) -> tuple[float, float]:
    """The geometric median by Weiszfeld's algorithm, starting from the weighted mean.

    `blocks` is float32 [blocks, 3, BLOCK_SIZE] of x, y and weight, and `scratch` is like one block.
    `smooth_m` is added to each distance in quadrature, so that no step divides by zero.
    """
    x = y = 0.0
    for step in range(steps + 1):
        x, y, _ = weighted_mean(blocks, scratch, x, y, smooth_m, step > 0)
    return x, y


@lean_kernel
def weighted_mean(
    blocks: Floats, scratch: Floats, x: float, y: float, smooth_m: float, by_distance: bool
) -> tuple[float, float, float]:
    """The mean and the total weight. `by_distance` divides weights by the distance from (x, y).

    Each of a block's lanes has its own sums, so that the loop compiles to vector instructions.
    """
    scratch[:] = 0
    use_distance, floor = np.float32(by_distance), np.float32(smooth_m**2)
    for block in range(len(blocks)):
        points = blocks[block]
        for lane in range(scratch.shape[1]):
            point_x, point_y = points[_X, lane], points[_Y, lane]
            dx, dy = point_x - np.float32(x), point_y - np.float32(y)
            square = use_distance * (dx * dx + dy * dy) + floor
            weight = points[_WEIGHT, lane] / np.float32(math.sqrt(square))
            scratch[_X, lane] += weight * point_x
            scratch[_Y, lane] += weight * point_y
            scratch[_WEIGHT, lane] += weight
    x = y = total = 0.0
    for lane in range(scratch.shape[1]):
        x += scratch[_X, lane]
        y += scratch[_Y, lane]
        total += scratch[_WEIGHT, lane]
    return x / total, y / total, total * smooth_m
