"""Ragged arrays, kept as flat values and offsets: row i is `offsets[i]:offsets[i + 1]`."""

from itertools import pairwise

import numpy as np

from waylore._core.arrays import Array, Floats, Ints


def offsets_from(counts: Array) -> Ints:
    """The offsets of rows with these lengths."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(np.asarray(counts, np.int64), out=offsets[1:])
    return offsets


def owners(offsets: Ints) -> Ints:
    """The row of each item."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def spans(starts: Ints, counts: Ints, step: int = 1) -> tuple[Ints, Ints]:
    """The offsets and item indexes of new rows, each `counts` items from `starts`, `step` apart."""
    offsets = offsets_from(counts)
    return offsets, np.repeat(starts - offsets[:-1] * step, counts) + np.arange(offsets[-1]) * step


def take(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The offsets and item indexes of the chosen rows, in the order given."""
    return spans(offsets[rows], offsets[rows + 1] - offsets[rows])


def sums(values: Array, offsets: Ints) -> Floats:
    """The sum of each row; zero for an empty one."""
    starts = offsets[:-1]
    filled = offsets[1:] > starts
    if np.count_nonzero(filled) == len(starts):
        return np.add.reduceat(values, starts, dtype=np.float64)
    totals = np.zeros(len(starts))
    totals[filled] = np.add.reduceat(values, starts[filled], dtype=np.float64)
    return totals


def batches(offsets: Ints, items: int) -> list[tuple[int, int]]:
    """Runs of whole rows, as (first, past the last), of about `items` items each."""
    if len(offsets) > 1 and offsets[0] == 0 and offsets[-1] <= items:
        return [(0, len(offsets) - 1)]
    starts = np.searchsorted(offsets[:-1], np.arange(0, max(offsets[-1], 1), items))
    edges = np.unique(np.append(starts, len(offsets) - 1)).tolist()
    return list(pairwise(edges))
