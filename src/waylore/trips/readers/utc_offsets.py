"""Offsets from UTC that a table states: in a column of their own, or as evidence of its place."""

import re

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore.errors import InputError
from waylore.trips.clock import utc_offsets_s

_SEASONS_S = np.array([1_705_276_800.0, 1_721_001_600.0])
"""An instant in January and one in July."""
_WITH_MINUTES = r"([+-]?)(0?\d|1[0-4]):([0-5]\d)(?::00)?|([+-])(0\d|1[0-4])(00|30|45)"
_MOST_HOURS = 14


def with_zone_column(times: pl.DataFrame, cells: pl.Series, x: Floats, y: Floats) -> pl.DataFrame:
    """Apply each row's offset to its naive time, or else mark the time with the zone's name."""
    said = cells.str.to_uppercase().set(~times["naive"].fill_null(False), None)
    placed = (np.abs(x) <= 180) & (np.abs(y) <= 90) & ((x != 0) | (y != 0))
    rows = pl.DataFrame({"said": said, "x": x, "y": y, "placed": placed}).drop_nulls("said")
    examples = rows.sort("placed", descending=True).unique("said")
    known = {}
    for text, lon, lat, is_placed in examples.iter_rows():
        meanings = _meanings(text, cells.name)
        if len(meanings) > 1 and is_placed:
            meanings &= _local_offsets_s(lon, lat)
        if len(meanings) == 1:
            known[text] = meanings.pop()
    ahead_s = said.replace_strict(known, default=None, return_dtype=pl.Float64)
    return times.with_columns(
        time=times["time"] - ahead_s.fill_null(0),
        naive=times["naive"] & ahead_s.is_null(),
        zone=times["zone"].fill_null(said).set(ahead_s.is_not_null(), None),
    )


def _meanings(text: str, name: str) -> set[float]:
    """The seconds ahead of UTC that a cell may mean. JavaScript counts minutes behind it."""
    text = re.sub(r"^\(?(UTC|GMT)\s*(?=[+\u2212-])|\).*", "", text).replace("\u2212", "-")
    if found := re.fullmatch(_WITH_MINUTES, text):
        sign, hours, minutes = found.groups()[:3] if found[2] else found.groups()[3:]
        return {(-1 if sign == "-" else 1) * (int(hours) * 3600.0 + int(minutes) * 60)}
    if not re.fullmatch(r"[+-]?\d{1,8}([.,]\d+)?", text):
        return set()
    number = float(text.replace(",", "."))
    if abs(number) <= _MOST_HOURS:
        meanings = {number * 3600}
    elif abs(number) >= 3600:
        meanings = {number, number / 1000}
    elif re.search(r"(?i)(utc|gmt).*min", name):
        meanings = {number * 60}
    else:
        meanings = {number * 60, -number * 60}
        if abs(number) % 100 in (0, 30, 45):  # -0600, after a spreadsheet took it for a number
            meanings.add(int(number / 100) * 3600 + np.fmod(number, 100) * 60)
    return {s for s in meanings if s % 900 == 0 and abs(s) <= _MOST_HOURS * 3600}


def _local_offsets_s(lon: float, lat: float) -> set[float]:
    return set(utc_offsets_s(np.full(2, lon), np.full(2, lat), _SEASONS_S).tolist())


def check_axis_order(x: Floats, y: Floats, times: pl.Series, column: str, file: str) -> None:
    """Refuse points whose times have the offset of the place that swapping the axes would give."""
    usable = np.flatnonzero((np.abs(x) <= 90) & (np.abs(y) <= 90) & (x != 0))
    if times.dtype != pl.String or not len(usable):
        return
    row = int(usable[len(usable) // 2])
    found = re.search(r":\d\d(?:\.\d+)? ?([+-]\d\d(?::?\d\d)?)$", times[row] or "")
    stated = _meanings(found[1], "") - {0} if found else set()
    if stated - _local_offsets_s(x[row], y[row]) and stated & _local_offsets_s(y[row], x[row]):
        raise InputError(
            f"The points of {file} seem to have the latitude first: the time {times[row]} is "
            f"local at latitude {x[row]:.5g}, longitude {y[row]:.5g}, and not the other way round. "
            f'Pass `columns={{"lat_lon": "{column}"}}`, or "lon_lat" if the order is the usual one.'
        )
