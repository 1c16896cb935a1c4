"""One trip from a frame that needs no inference and no cleaning, without the reader's cost.

The reader takes about 10 ms for any input. A frame is passed on to it unless all of this holds: its
columns have the standard names, no cell is empty, and the reader would neither change nor warn.
"""

import re
import sys
from collections.abc import Sized
from datetime import UTC, datetime
from typing import cast

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore.trips.clock import DAY_S, departures_s, steady_offset_s, zone_at
from waylore.trips.model import Reading, Trips
from waylore.trips.readers import frames
from waylore.trips.readers.columns import is_plain_id
from waylore.trips.rows import TOP_M_S, FixColumns

_MOST_ROWS = 10_000
_DESTINATION = ("destination_lon", "destination_lat")
_ENDS = ("origin_lon", "origin_lat", *_DESTINATION)
_LAYOUTS = (
    ({"lon", "lat", "time", "trip_id"}, {"driver"}),
    ({"lon", "lat", "time", "trip_id", *_DESTINATION}, {"driver"}),
    ({"lon", "lat", "departure"}, {"wait_s"}),
    ({"lon", "lat", "departure", "trip_id"}, {"driver", "wait_s"}),
    ({*_ENDS, "departure"}, {"trip_id", "driver"}),
)
"""The columns that each must have, and those that it may have."""
_ISO = re.compile(r"20\d\d-\d\d-\d\d[T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:\d\d)?", re.ASCII)
_EARLIEST_S, _LATEST_S = 1e9, 4e9
_SHORTEST_STEP_S = 0.1
_WHOLE = (pl.Int64, pl.Int32)


class _NotPlainError(Exception):
    """The frame is for the reader."""


def plain_trip(source: object) -> Trips | None:
    """What `read_trips` would give, but for its notes; None if that is in any doubt."""
    pandas = sys.modules.get("pandas")
    is_pandas = pandas is not None and type(source) is pandas.DataFrame
    if is_pandas and 0 < len(cast(Sized, source)) <= _MOST_ROWS:
        source = frames.open_frame(source).whole()
    if not isinstance(source, pl.DataFrame) or not 0 < len(source) <= _MOST_ROWS:
        return None
    columns = {cells.name: cells for cells in source.get_columns()}
    try:
        _require(any(needed <= columns.keys() <= needed | more for needed, more in _LAYOUTS))
        _require(not any(cells.has_nulls() for cells in columns.values()))
        return _trip(columns)
    except _NotPlainError:
        return None


def _trip(columns: dict[str, pl.Series]) -> Trips:
    table = [_id(columns[name]) for name in ("trip_id", "driver") if name in columns]
    if "lon" in columns:
        lon, lat = _positions(columns["lon"], columns["lat"])
        table += [_sole(columns[name]) for name in _DESTINATION if name in columns]
        if "destination_lon" in columns:
            _positions(*table[-2:])
        numbered = pl.Series("trip_id", ["1"])
    else:
        ends = [columns[name] for name in _ENDS]
        _require(len(ends[0]) == 1)
        lon, lat = map(
            np.concatenate, zip(_positions(*ends[:2]), _positions(*ends[2:]), strict=True)
        )
        numbered = pl.Series("trip_id", [1])
    zone = zone_at(lon[0], lat[0])
    _require(all(zone == zone_at(lon[at], lat[at]) for at in (len(lon) // 2, -1)))
    if "time" in columns:
        time = _instants(columns["time"], zone)
        _require(
            (time[1:] - time[:-1] >= _SHORTEST_STEP_S).all() and time[-1] - time[0] < DAY_S / 2
        )
        _require(not FixColumns(lon, lat, time, np.empty(0, int)).jumps(TOP_M_S).any())
        departure = time[:1].copy()
    else:
        time, cells = np.full(len(lon), np.nan), _sole(columns["departure"])
        is_now = cells.dtype == pl.String and cells[0] == "now"
        departure = departures_s("now", lon[:1], lat[:1]) if is_now else _instants(cells, zone)
    values = {}
    if "wait_s" in columns:
        values["wait_s"] = _numbers(columns["wait_s"])
        _require(((values["wait_s"] >= 0) & (values["wait_s"] < np.inf)).all())
    frame = pl.DataFrame(table if "trip_id" in columns else [numbered, *table])
    offsets, reading = np.array([0, len(lon)]), Reading(len(lon))
    return Trips(frame, offsets, lon, lat, time, departure, zone, reading, fix_values=values)


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlainError


def _sole(cells: pl.Series) -> pl.Series:
    """The one value that a column has throughout."""
    _require(not cells.dtype.is_nested() and cells.dtype != pl.Object)
    _require(len(cells) == 1 or cells.n_unique() == 1)
    return cells[:1]


def _id(cells: pl.Series) -> pl.Series:
    _require(cells.dtype in _WHOLE or (cells.dtype == pl.String and is_plain_id(cells[0])))
    return _sole(cells)


def _numbers(cells: pl.Series) -> Floats:
    _require(cells.dtype in (pl.Float64, *_WHOLE))
    return np.array(cells.to_list(), float)


def _positions(longitudes: pl.Series, latitudes: pl.Series) -> tuple[Floats, Floats]:
    lon, lat = _numbers(longitudes), _numbers(latitudes)
    _require(((np.abs(lon) <= 180) & (np.abs(lat) <= 90) & (lon != 0)).all())
    return lon, lat


def _instants(cells: pl.Series, zone: str) -> Floats:
    """Seconds since 1970. Times without a zone must not be near a clock change."""
    is_local = False
    if isinstance(cells.dtype, pl.Datetime):
        ticks = cells.cast(pl.Int64).to_numpy()
        per_ms = {"ms": 1, "us": 1_000, "ns": 1_000_000}[cells.dtype.time_unit]
        seconds, is_local = ticks // per_ms / 1000, cells.dtype.time_zone is None
    elif cells.dtype == pl.String:
        texts = cells.to_list()
        _require(all(map(_ISO.fullmatch, texts)) and len(set(map(len, texts))) == 1)
        try:
            moments = list(map(datetime.fromisoformat, texts))
        except ValueError as error:
            raise _NotPlainError from error
        seconds = np.array([one.replace(tzinfo=one.tzinfo or UTC).timestamp() for one in moments])
        is_local = moments[0].tzinfo is None
    else:
        seconds = _numbers(cells).round(3)
    _require(((seconds > _EARLIEST_S) & (seconds < _LATEST_S)).all())
    _require((seconds % DAY_S).any())  # or they may stand for dates
    if not is_local:
        return np.asarray(seconds)
    offsets = {steady_offset_s(zone, seconds[0] // DAY_S + days) for days in (-1, 0, 1, 2)}
    offset_s = offsets.pop()
    _require(offset_s is not None and not offsets)
    return np.asarray(seconds - (offset_s or 0))
