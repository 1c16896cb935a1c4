"""The rows that readers append and cleaning works on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._io import spill
from waylore.trips.encoding import distinct
from waylore.trips.read_log import ReadLog
from waylore.trips.user_columns import UserColumns

BATCH_ROWS = 500_000
_ROAD_M_S, TOP_M_S = 40, 100
"""The greatest plausible speeds of a road vehicle, and of any vehicle on land."""
SEQUENCE, LIKELY_SEQUENCE = "sequence", "likely_sequence"
"""The values that number a route's points, until they are sorted."""
_PENDING_FRAMES = 200
"""Frames are concatenated at this count: each takes about 20 kB, and each file gives one."""
_ATTRIBUTES: dict[str, pl.DataType | type[pl.DataType]] = {
    "file": pl.Categorical(),
    "trip_id": pl.Null,  # ids, drivers and modes take the type they come in
    "driver": pl.Null,
    "vehicle": pl.Null,
    "mode": pl.Null,
    "log": pl.Categorical(),  # set, if only to "", on fixes that come without trip ids
    "part": pl.Int32,  # tells apart the tracks or lines of one file, whatever their names
    "recorded": pl.Boolean,  # a log that someone started and stopped; its order is reliable
    "generic_id": pl.Boolean,  # the id's column did not say whether it names trips or vehicles
    "vacant": pl.Boolean,  # null without an occupancy column
    "planned": pl.Boolean,  # the time is the trip's departure
    "listed": pl.Boolean,  # a planned route that keeps its place in the file
    "row_id": pl.Null,  # the user's id of an origin-destination row; `trip_id` numbers the rows
    "user_row": pl.Int64,  # where the user's other columns are, in `UserColumns`
    "speed_unit": pl.Float64,  # in m/s, if the source states it
    "route_key": pl.UInt64,  # tells apart planned routes that share an id or have none
    "naive": pl.Boolean,  # the time is local, without a UTC offset
    "zone": pl.Categorical(),  # the zone that the file names for a naive time, in capitals
    "date": pl.Categorical(),  # as written; the time then counts from its midnight
    "service_day": pl.Categorical(),  # with the trip id, it names one run of a bus
    "day": pl.Categorical(),  # the calendar date beside a trip id, which may be reused daily
}
"""What is known of a fix besides its position and time. Long runs of fixes share these."""


@dataclass
class FixColumns:
    """Flat columns. `code` is a row of the attribute table; a NaN `lon` marks a dropped row."""

    lon: Floats
    lat: Floats
    time: Floats
    code: Ints
    values: dict[str, Floats] = field(default_factory=dict)
    """The optional columns: those of `Trips.fix_values`, and the destination."""

    def __len__(self) -> int:
        return len(self.lon)

    def __getitem__(self, which: slice | Ints | Bools) -> "FixColumns":
        return self._of([column[which] for column in self._columns()])

    def _columns(self) -> list[Array]:
        return [self.lon, self.lat, self.time, self.code, *self.values.values()]

    def _of(self, columns: list[Array]) -> "FixColumns":
        lon, lat, time, code, *values = columns
        return FixColumns(lon, lat, time, code, dict(zip(self.values, values, strict=True)))

    def put(self, start: int, other: "FixColumns") -> None:
        for ours, theirs in zip(self._columns(), other._columns(), strict=True):
            ours[start : start + len(other)] = theirs

    def step_m(self, lag: int = 1) -> Floats:
        """The distance from each fix to the one `lag` places after it."""
        return distance_m(self.lon[:-lag], self.lat[:-lag], self.lon[lag:], self.lat[lag:])

    def jumps(self, top_speed_m_s: float = _ROAD_M_S) -> Bools:
        """Whether each step to the next fix is too fast for one vehicle, allowing for GPS error."""
        return np.asarray(self.step_m() > 100 + top_speed_m_s * np.diff(self.time))

    def parts(self) -> Iterator["FixColumns"]:
        """Views that fit in memory. The whole columns may be on disk."""
        return (self[rows] for rows in spill.chunks(len(self)))

    def where(
        self, wanted: Callable[["FixColumns"], Bools], most: int | None = None
    ) -> "FixColumns":
        """A copy of the rows that pass a test, up to `most` of them."""
        found = [self[:0]]
        for part in self.parts():
            found.append(part[wanted(part)])
            if most is not None and sum(map(len, found)) >= most:
                break
        columns = zip(*(part._columns() for part in found), strict=True)
        return self._of([np.concatenate(pieces) for pieces in columns])[:most]

    def located(self, chosen: Bools, most: int | None = None) -> "FixColumns":
        """A copy of the rows that have a position and whose code is chosen, up to `most`."""
        return self.where(lambda part: chosen[part.code] & ~np.isnan(part.lon), most)

    def look_up(self, by_code: Ints) -> Ints:
        """A number for each row, from a number for each code."""
        return spill.Column.of((by_code[part.code] for part in self.parts()), np.int32)

    def group(self, keys: Ints, count: int) -> Ints:
        """Sort the rows stably by a key below `count`, and return each key's offsets."""
        offsets = ragged.offsets_from(spill.bincount(keys, count))
        columns = spill.sort_by(keys, offsets, self._columns())
        self.lon, self.lat, self.time, self.code, *values = columns
        self.values = dict(zip(self.values, values, strict=True))
        return offsets


class RowBuffer:
    """Collects rows at 28 bytes each and 8 for each value, with attributes dictionary-encoded."""

    def __init__(self) -> None:
        self.report = ReadLog()
        self.user_columns = UserColumns(self.report)
        self.now_s = datetime.now(UTC).timestamp()
        """What a departure of "now" means, throughout the source."""
        self.folder = ""
        """The name of the folder from which the files' names count."""
        self._columns = [spill.Column(kind) for kind in (float, float, float, np.int32)]
        self._values: dict[str, spill.Column] = {}
        self._length = 0
        self._attrs = [pl.DataFrame(schema=_ATTRIBUTES)]
        self._pending: list[pl.DataFrame] = []
        self._attr_count = 0
        self._merged_attrs = 0
        self._merged_rows = 0

    def add(
        self,
        lon: Floats,
        lat: Floats,
        time: Floats,
        attrs: pl.DataFrame,
        values: Mapping[str, Floats] | None = None,
        **shared: object,
    ) -> None:
        """Append rows, each with its row of `attrs`. `shared` attributes apply to all of them."""
        codes, found = distinct(attrs)
        # Text is copied, or each long id would keep its whole block of the file in memory.
        found = found.with_columns(
            *(cells + "" for cells in found if cells.dtype == pl.String),
            **{name: pl.lit(value) for name, value in shared.items()},
        )
        fixed = {name: _ATTRIBUTES[name] for name in found.columns if _ATTRIBUTES[name] != pl.Null}
        self._pending.append(found.cast(pl.Schema(fixed)))
        if len(self._pending) == _PENDING_FRAMES:
            self._attrs.append(pl.concat(self._pending, how="diagonal_relaxed", rechunk=True))
            self._pending = []
        batches: tuple[Array, ...] = (lon, lat, time, codes + np.int32(self._attr_count))
        for column, batch in zip(self._columns, batches, strict=True):
            column.append(batch)
        self._add_values(values or {}, len(lon))
        self._attr_count += len(found)
        # In unordered files, each batch repeats the attributes of most trips.
        if self._attr_count > 2 * self._merged_attrs + 4 * BATCH_ROWS:
            self._merge_attrs()

    def _add_values(self, values: Mapping[str, Floats], count: int) -> None:
        """Append to the optional columns, which are NaN in the rows of files that lack them."""
        for name in (name for name in values if name not in self._values):
            self._values[name] = spill.Column(float)
            for rows in spill.chunks(self._length):
                self._values[name].append(np.broadcast_to(np.nan, self._length)[rows])
        for name, column in self._values.items():
            column.append(values.get(name, np.broadcast_to(np.nan, count)))
        self._length += count

    def finish(self) -> tuple[FixColumns, pl.DataFrame]:
        """Return the rows, and the attribute table in order of first appearance."""
        self._merge_attrs()
        columns, self._columns = self._columns, []
        lon, lat, time, code = (column.array() for column in columns)
        values = {name: self._values.pop(name).array() for name in list(self._values)}
        return FixColumns(lon, lat, time, code, values), self._attrs.pop()

    def _merge_attrs(self) -> None:
        merged, attrs = distinct(pl.concat(self._attrs + self._pending, how="diagonal_relaxed"))
        self._pending = []
        codes = self._columns[-1].array()[self._merged_rows :]
        for rows in spill.chunks(len(codes)):
            codes[rows] = merged[codes[rows]]
        self._attrs, self._merged_rows = [attrs], self._merged_rows + len(codes)
        self._attr_count = self._merged_attrs = len(attrs)
