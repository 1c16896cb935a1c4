"""DeepWalk: a vector for each piece, alike for pieces that random walks visit together.

Skip-gram with negative sampling, on walks that are made as they are needed and never stored.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore._core.jit import kernel

WIDTH = 32
_WALKS_PER_PIECE = 10
_WALK_LENGTH = 20
_WINDOW = 5
_NEGATIVES = 3
_FIRST_RATE = 0.05


class _Tables(NamedTuple):
    offsets: Ints
    neighbours: Ints
    vectors: Floats  # float32 [pieces, WIDTH]
    contexts: Floats  # float32 [pieces, WIDTH]


def deepwalk(offsets: Ints, neighbours: Ints, seed: int) -> Floats:
    """Vectors of length 1, from each piece's row of neighbours."""
    random, count = np.random.default_rng(seed), len(offsets) - 1
    vectors = (random.random((count, WIDTH), np.float32) - 0.5) / WIDTH
    tables = _Tables(offsets, neighbours, vectors, np.zeros_like(vectors))
    with progress("Walking the roads", _WALKS_PER_PIECE) as advance:
        for done in range(_WALKS_PER_PIECE):
            rate = _FIRST_RATE * (1 - done / _WALKS_PER_PIECE)
            _walk_from(random.permutation(count), tables, rate, random)
            advance(1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


@kernel
def _walk_from(starts: Ints, tables: _Tables, rate: float, random: np.random.Generator) -> None:
    offsets, neighbours, vectors, contexts = tables
    walk = np.empty(_WALK_LENGTH, np.int64)
    change = np.empty(WIDTH, np.float32)
    for start in starts:
        if offsets[start] == offsets[start + 1]:
            continue
        walk[0] = start
        for step in range(1, _WALK_LENGTH):
            first, last = offsets[walk[step - 1]], offsets[walk[step - 1] + 1]
            walk[step] = neighbours[first + int(random.random() * (last - first))]
        for step in range(_WALK_LENGTH):
            vector, reach = vectors[walk[step]], 1 + int(random.random() * _WINDOW)
            change[:] = 0
            for other in range(max(step - reach, 0), min(step + reach + 1, _WALK_LENGTH)):
                if other != step:
                    _pull(vector, contexts[walk[other]], 1.0, rate, change)
            # The window's pairs share their negatives, each of which then counts for more.
            for _ in range(_NEGATIVES):
                stranger = neighbours[int(random.random() * len(neighbours))]
                _pull(vector, contexts[stranger], 0.0, rate * reach, change)
            vector += change


@kernel
def _pull(vector: Floats, context: Floats, wanted: float, rate: float, change: Floats) -> None:
    """One step of logistic regression of `wanted` on the product of two vectors."""
    product = np.float32(0)
    for axis in range(WIDTH):
        product += vector[axis] * context[axis]
    step = np.float32(rate * (wanted - 1 / (1 + np.exp(-product))))
    for axis in range(WIDTH):
        change[axis] += step * context[axis]
        context[axis] += step * vector[axis]
