"""Quantiles and ratios for each leg, missing where a leg has nothing to measure."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import kernel

Columns: TypeAlias = dict[str, Floats]
"""Named features, each with a value for every leg."""


def quantiles(
    name: str, values: Floats, weights: Array, offsets: Ints, percents: Sequence[int]
) -> Columns:
    """Weighted quantiles of each row, at rising `percents`. Items with no weight are ignored."""
    found = np.full((len(percents), len(offsets) - 1), np.nan)
    _quantiles(values, weights.astype(float), offsets, np.array(percents) / 100, found)
    return {f"{name}_p{percent}": row for percent, row in zip(percents, found, strict=True)}


def ratio(above: Array, below: Floats) -> Floats:
    """Quotients; NaN where there is nothing to divide by."""
    found = np.full(above.shape, np.nan)
    np.divide(above, below, out=found, where=below > 0)
    return found


@kernel
def _quantiles(values: Floats, weights: Floats, offsets: Ints, shares: Floats, out: Floats) -> None:
    items = np.empty(len(values), np.int64)
    for row in range(len(offsets) - 1):
        count, total = 0, 0.0
        for item in range(offsets[row], offsets[row + 1]):
            if weights[item] > 0:
                items[count] = item
                count, total = count + 1, total + weights[item]
        level, seen = 0, 0.0
        for place in np.argsort(values[items[:count]]):
            seen += weights[items[place]]
            while level < len(shares) and seen >= shares[level] * total * (1 - 1e-9):
                out[level, row] = values[items[place]]
                level += 1
