"""Noticing that a log with no ids is several vehicles', told apart by a column of unusual name."""

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore._core.geometry import distance_m
from waylore.errors import InputError
from waylore.trips.cutting import ROAD_M_S, leaps
from waylore.trips.dates import DAY_S
from waylore.trips.rows import Fixes, distinct

_FEWEST_LEAPS = 10
_SOON_S = 150
_LEAPING_SHARE = 0.15
"""Of a column's changes. One of speeds or satellites changes often, and seldom at a leap."""


def refuse_crowd(fixes: Fixes, dates: pl.Series, unused: pl.DataFrame, file: str) -> None:
    """Stop if the fixes leap to and fro between moving tracks, each with its own value in a column.

    `Fixes.label` is the row of `unused`.
    """
    day, _ = distinct(dates.to_frame())
    fixes = Fixes(fixes.lon, fixes.lat, fixes.time + 2.0 * DAY_S * day, fixes.label)
    fixes = fixes[np.isfinite(fixes.lon + fixes.time)]
    fixes = fixes[np.argsort(fixes.time, kind="stable")]
    leaping = leaps(fixes, ROAD_M_S)
    if leaping.sum() < _FEWEST_LEAPS:
        return
    names = [c for c in unused if c.dtype == pl.String or c.dtype.is_numeric()]
    repeating = [c for c in names if 1 < c.n_unique() <= len(c) / 5]
    found = {c.name: _explained_leaps(fixes, leaping, c) for c in repeating}
    if max(found.values(), default=0) >= _FEWEST_LEAPS:
        name = max(found, key=found.__getitem__)
        raise InputError(
            f"{file} seems to hold several vehicles at once, told apart by the column {name!r}. "
            f'Say what it names: --column "driver={name}", or vehicle= or trip_id= in place of '
            "driver=. If the file is one vehicle's, pass --column vehicle= with no name."
        )


def _explained_leaps(fixes: Fixes, leaping: Bools, cells: pl.Series) -> int:
    value = distinct(cells.to_frame())[0][fixes.label]
    order = np.argsort(value, kind="stable")
    own, moving = fixes[order], np.zeros(len(fixes), bool)
    step_m = distance_m(own.lon[:-1], own.lat[:-1], own.lon[1:], own.lat[1:])
    follows = (np.diff(value[order]) == 0) & (np.diff(own.time) <= _SOON_S)
    moving[order[1:]] = follows & (step_m > 10) & ~leaps(own, ROAD_M_S)
    changes = (np.diff(value) != 0) & (np.diff(fixes.time) <= _SOON_S)
    explained = int((changes & leaping & moving[:-1] & moving[1:]).sum())
    return explained if explained >= max(_LEAPING_SHARE * changes.sum(), leaping.sum() / 4) else 0
