"""Points packed into small blocks of neighbours, so that a search reads whole blocks.

Thousands of neighbours are wanted for each question, which a tree would fetch one at a time.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import lean_kernel

SIZE = 64
FAR = 1e3
"""Distances are capped here, and the spare places of the last block lie farther still."""


class Blocks(NamedTuple):
    """Point i is at `points[i // SIZE, :, i % SIZE]`."""

    centres: Floats  # float32 [dimensions, blocks]
    points: Floats  # float32 [blocks, dimensions, SIZE]


def block_order(points: Floats, size: int = SIZE) -> Ints:
    """An order in which each run of `size` points lies close together."""
    order, pending = np.arange(len(points)), [(0, len(points))]
    while pending:
        first, end = pending.pop()
        if end - first > size:
            part, half = points[order[first:end]], -(-(end - first) // size) // 2 * size
            widest = part[:: len(part) // 256 + 1].var(axis=0).argmax()
            order[first:end] = order[first:end][np.argpartition(part[:, widest], half)]
            pending += [(first, first + half), (first + half, end)]
    return order


def run_means(values: Floats, size: int) -> Floats:
    """The mean of each run of `size` rows."""
    starts = np.arange(0, len(values), size)
    return np.asarray(np.add.reduceat(values, starts) / np.diff([*starts, len(values)])[:, None])


def lay_out(values: Array, spare: float) -> Array:
    """Rows that are in `block_order`, as [blocks, columns, SIZE]."""
    padded = np.pad(values, ((0, -len(values) % SIZE), (0, 0)), constant_values=spare)
    return np.ascontiguousarray(padded.reshape(-1, SIZE, values.shape[1]).transpose(0, 2, 1))


def pack(points: Floats) -> Blocks:
    """Index points that are in `block_order`."""
    centres = np.ascontiguousarray(run_means(points, SIZE).T, np.float32)
    return Blocks(centres, lay_out(points.astype(np.float32), 3 * FAR))


def nearest_blocks(blocks: Blocks, queries: Floats, count: int) -> Ints:
    """[queries, count or fewer]: the blocks with the nearest centres, nearest first."""
    count, squares = min(count, len(blocks.points)), np.empty(len(blocks.points), np.float32)
    ranks = np.empty((len(queries), len(squares)), np.int64)
    _rank_blocks(blocks.centres, queries, squares, squares.view(np.int32), ranks)
    ranks.partition(count - 1, axis=1)
    return np.sort(ranks[:, :count], axis=1) & 0xFFFFFFFF


def squares_within(blocks: Blocks, queries: Floats, near: Ints) -> Floats:
    """[queries, blocks, SIZE]: the squared distance to each point of the `near` blocks."""
    squares = np.empty((*near.shape, SIZE), np.float32)
    _squares_within(blocks.points, queries, near, squares)
    return np.asarray(np.minimum(squares, FAR**2, out=squares))


@lean_kernel
def _measure(points: Floats, query: Floats, squares: Floats) -> None:
    squares[:] = 0
    for dimension in range(len(query)):
        value = query[dimension]
        for point in range(len(squares)):
            apart = points[dimension, point] - value
            squares[point] += apart * apart


@lean_kernel
def _rank_blocks(
    centres: Floats, queries: Floats, squares: Floats, bits: Ints, ranks: Ints
) -> None:
    """Distance and number in one integer, which numpy partitions far faster than by index."""
    for query in range(len(queries)):
        _measure(centres, queries[query], squares)
        for block in range(len(bits)):
            ranks[query, block] = np.int64(bits[block]) << 32 | block


@lean_kernel
def _squares_within(points: Floats, queries: Floats, near: Ints, squares: Floats) -> None:
    for query in range(len(queries)):
        for slot in range(near.shape[1]):
            _measure(points[near[query, slot]], queries[query], squares[query, slot])
