"""Detects a log that holds several vehicles but has no recognised column of ids."""

from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore.errors import InputError
from waylore.trips.clock import DAY_S
from waylore.trips.encoding import distinct
from waylore.trips.rows import FixColumns

_FEWEST_JUMPS = 10
_LONGEST_STEP_S = 150
_JUMP_SHARE = 0.15
"""The least share of a column's changes that are jumps. Speed changes often, but not at jumps."""


def check_mixed_vehicles(
    fixes: FixColumns, dates: pl.Series, unused: pl.DataFrame, files: str | pl.Series
) -> None:
    """Refuse a log without ids whose fixes jump between tracks that some column tells apart.

    The `code` of each fix is its row in `unused`, the columns that have no role. `files` names
    the file, or each row's.
    """
    if not unused.width:
        return
    day, _ = distinct(dates.to_frame())
    fixes = FixColumns(fixes.lon, fixes.lat, fixes.time + 2.0 * DAY_S * day, fixes.code)
    runs = [(len(fixes), files)] if isinstance(files, str) else files.rle().struct.unnest().rows()
    start = 0
    for count, file in runs:
        own = replace(fixes[start : start + count], code=np.arange(count))
        _check_file(own, unused.slice(start, count), file)
        start += count


def _check_file(fixes: FixColumns, unused: pl.DataFrame, file: str) -> None:
    fixes = fixes[np.isfinite(fixes.lon + fixes.time)]
    fixes = fixes[np.argsort(fixes.time, kind="stable")]
    jumping = fixes.jumps()
    if jumping.sum() < _FEWEST_JUMPS:
        return
    names = [c for c in unused if c.dtype == pl.String or c.dtype.is_numeric()]
    repeating = [c for c in names if 1 < c.n_unique() <= len(c) / 5]
    found = {c.name: _explained_jumps(fixes, jumping, c) for c in repeating}
    if max(found.values(), default=0) >= _FEWEST_JUMPS:
        name = max(found, key=found.__getitem__)
        raise InputError(
            f"{file} seems to hold several vehicles at once, told apart by the column {name!r}. "
            f'Pass `columns={{"driver": "{name}"}}`, or the same for vehicle or trip_id. '
            'If the file holds only one vehicle, pass `columns={"vehicle": ""}`.'
        )


def _explained_jumps(fixes: FixColumns, jumping: Bools, cells: pl.Series) -> int:
    value = distinct(cells.to_frame())[0][fixes.code]
    order = np.argsort(value, kind="stable")
    own, moving = fixes[order], np.zeros(len(fixes), bool)
    follows = (np.diff(value[order]) == 0) & (np.diff(own.time) <= _LONGEST_STEP_S)
    moving[order[1:]] = follows & (own.step_m() > 10) & ~own.jumps()
    changes = (np.diff(value) != 0) & (np.diff(fixes.time) <= _LONGEST_STEP_S)
    explained = int((changes & jumping & moving[:-1] & moving[1:]).sum())
    return explained if explained >= max(_JUMP_SHARE * changes.sum(), jumping.sum() / 4) else 0
