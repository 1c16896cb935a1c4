"""Sorts the points of untimed routes by the column that numbers them."""

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._io import spill
from waylore.trips.cleaning.timestamps import extremes, steps
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import BATCH_ROWS, LIKELY_SEQUENCE, SEQUENCE, FixColumns


def sort_by_sequence(fixes: FixColumns, offsets: Ints, report: ReadLog) -> None:
    """Sort each route whose points all have different numbers, and forget the numbers."""
    for name in (name for name in (SEQUENCE, LIKELY_SEQUENCE) if name in fixes.values):
        numbers = fixes.values.pop(name)
        batches = list(ragged.batches(offsets, BATCH_ROWS))
        if name == LIKELY_SEQUENCE:  # 1, 2, 3, and not the codes of stops or orders
            highest = (
                extremes(numbers[offsets[a] : offsets[b]], offsets[a : b + 1] - offsets[a])[1]
                for a, b in batches
            )
            if (np.concatenate(list(highest)) > np.diff(offsets)).any():
                continue
        for first, last in spill.releasing(batches):
            rows, bounds = slice(offsets[first], offsets[last]), offsets[first : last + 1]
            bounds = bounds - bounds[0]
            route = ragged.owners(bounds)
            order = np.lexsort((numbers[rows], route))
            ordered = numbers[rows][order]
            usable = ragged.sums(np.isnan(ordered) | (steps(ordered, bounds) == 0), bounds) == 0
            order = np.where(usable[route], order, np.arange(len(order)))
            fixes.put(rows.start, fixes[rows][order])
            report.tally("order", "routes whose points follow their numbers", usable.sum())
