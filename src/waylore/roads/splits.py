"""Ways to hold pieces out, and the scores on them.

A random split lets a model copy a label from the next piece of the same street; one by blocks does
not. The two directions of a road are one piece, so they always fall on the same side.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from waylore._core.arrays import Ints, f1_by_label
from waylore.roads.graph import RoadGraph

SplitKind: TypeAlias = Literal["random", "blocks"]

SPLIT_KINDS: tuple[SplitKind, ...] = ("random", "blocks")
BLOCK_M = 1000


class Split(NamedTuple):
    """Piece numbers."""

    train: Ints
    validation: Ints
    test: Ints


def folds(graph: RoadGraph, pieces: Ints, kind: SplitKind, seed: int = 0, count: int = 5) -> Ints:
    """The fold of each of `pieces`, from 0 to `count` - 1. Folds are about equal in size."""
    group = np.arange(len(pieces))
    if kind == "blocks":
        cells = np.column_stack([graph.east_m[pieces], graph.north_m[pieces]]) // BLOCK_M
        group = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    sizes = np.bincount(group)
    order = np.random.default_rng(seed).permutation(len(sizes))
    middle = np.empty(len(sizes))
    middle[order] = np.cumsum(sizes[order]) - sizes[order] / 2
    return np.asarray((middle * count // max(len(pieces), 1)).astype(np.int64)[group])


def split(graph: RoadGraph, pieces: Ints, kind: SplitKind, seed: int = 0) -> Split:
    """Divide `pieces` 7:2:1 for training, validation and test."""
    tenth = folds(graph, pieces, kind, seed, count=10)
    return Split(pieces[tenth < 7], pieces[(tenth == 7) | (tenth == 8)], pieces[tenth == 9])


def macro_f1(actual: Ints, predicted: Ints) -> float:
    """The mean F1 of the labels that are true or predicted somewhere."""
    return float(f1_by_label(actual, predicted)[0].mean())
