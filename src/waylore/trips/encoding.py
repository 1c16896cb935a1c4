"""Dictionary encoding of a frame's rows, and other small steps between frames and arrays."""

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Ints


def distinct(frame: pl.DataFrame) -> tuple[Ints, pl.DataFrame]:
    """A code for each row, and the distinct rows in order of first appearance."""
    filled = [c for c in frame if c.null_count() < len(frame)] if len(frame) > 1 else []
    keys = [column for column in filled if column.ne_missing(column[:1]).any()]
    if not keys:
        return np.zeros(len(frame), np.int32), frame.head(1)
    changed = np.zeros(len(frame), np.bool_)
    changed[0] = True
    for key in keys:
        changed[1:] |= key[1:].ne_missing(key[:-1]).to_numpy()
    starts = np.flatnonzero(changed)
    runs = subset(pl.DataFrame(keys), starts)
    first_run = _first_equal(runs)
    is_first = first_run == np.arange(len(starts))
    codes = (np.cumsum(is_first, dtype=np.int32) - 1)[first_run]
    return np.repeat(codes, np.diff(starts, append=len(frame))), subset(frame, starts[is_first])


def _first_equal(frame: pl.DataFrame) -> Ints:
    """For each row, the first that equals it. A column of row numbers saves the hashing."""
    numbers = (c.to_numpy() for c in frame if c.dtype in (pl.Int32, pl.Int64) and not c.has_nulls())
    if any((values[1:] > values[:-1]).all() for values in numbers):
        return np.arange(len(frame))
    first = frame.with_row_index("run").select(pl.col("run").first().over(frame.columns))
    return first.to_series().to_numpy()


def subset(frame: pl.DataFrame, rising: Ints) -> pl.DataFrame:
    """The rows at ascending positions, without a copy if that is all of them."""
    return frame if len(rising) == len(frame) else frame[rising]


def flags(column: pl.Series) -> Bools:
    """A true-or-false column as an array, in which null is false."""
    if column.null_count() == len(column):
        return np.zeros(len(column), np.bool_)
    return column.fill_null(False).to_numpy()
