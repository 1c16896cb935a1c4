"""The rows that readers append and cleaning works on, and the log of what was dropped."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import log
from waylore._core.geometry import distance_m
from waylore._io import spill
from waylore.trips.model import Reading

BATCH_ROWS = 500_000
_ROAD_M_S, TOP_M_S = 40, 100
"""The greatest plausible speeds of a road vehicle, and of any vehicle on land."""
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
    "route_key": pl.UInt64,  # tells apart planned routes that share an id or have none
    "naive": pl.Boolean,  # the time is local, without a UTC offset
    "zone": pl.Categorical(),  # the zone that the file names for a naive time, in capitals
    "date": pl.Categorical(),  # as written; the time then counts from its midnight
}
"""What is known of a fix besides its position and time. Long runs of fixes share these."""


class ReadLog:
    """Collects the counts and notes that become `Trips.reading`."""

    def __init__(self) -> None:
        self.rows_read = 0
        self._dropped: Counter[str] = Counter()
        self._notes: dict[str, dict[str, None]] = {}
        self._tallies: Counter[tuple[str, str]] = Counter()

    def drop(self, reason: str, rows: int) -> None:
        self._dropped[reason] += int(rows)

    def reject(self, reason: str, rows: int) -> None:
        """Count rows that never become fixes as both read and dropped."""
        self.rows_read += int(rows)
        self.drop(reason, rows)

    def note(self, subject: str, text: str) -> None:
        self._notes.setdefault(subject, {})[text] = None

    def warn(self, subject: str, text: str) -> None:
        """Add a note, and log it as a warning the first time."""
        if text not in self._notes.get(subject, {}):
            log.warning("%s: %s", subject.capitalize(), text)
        self.note(subject, text)

    def tally(self, subject: str, what: str, count: int) -> None:
        """Add to a note that ends in a count."""
        self._tallies[subject, what] += int(count)

    def reading(self) -> Reading:
        notes = {subject: list(texts) for subject, texts in self._notes.items()}
        for (subject, what), count in (+self._tallies).items():
            notes.setdefault(subject, []).append(f"{what}: {count:,}")
        inferred = {
            subject: "; ".join(texts if len(texts) <= 6 else [*texts[:6], "and more"])
            for subject, texts in notes.items()
        }
        return Reading(self.rows_read, dict(sorted((+self._dropped).items())), inferred)


@dataclass
class FixColumns:
    """Flat columns. `code` is a row of the attribute table; a NaN `lon` marks a dropped row."""

    lon: Floats
    lat: Floats
    time: Floats
    code: Ints

    def __len__(self) -> int:
        return len(self.lon)

    def __getitem__(self, which: slice | Ints | Bools) -> "FixColumns":
        return FixColumns(self.lon[which], self.lat[which], self.time[which], self.code[which])

    def put(self, start: int, other: "FixColumns") -> None:
        for column in fields(self):
            getattr(self, column.name)[start : start + len(other)] = getattr(other, column.name)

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
        joined = (np.concatenate([getattr(p, c.name) for p in found]) for c in fields(self))
        return FixColumns(*joined)[:most]

    def located(self, chosen: Bools, most: int | None = None) -> "FixColumns":
        """A copy of the rows that have a position and whose code is chosen, up to `most`."""
        return self.where(lambda part: chosen[part.code] & ~np.isnan(part.lon), most)

    def look_up(self, by_code: Ints) -> Ints:
        """A number for each row, from a number for each code."""
        return spill.Column.of((by_code[part.code] for part in self.parts()), np.int32)

    def group(self, keys: Ints, count: int) -> Ints:
        """Sort the rows stably by a key below `count`, and return each key's offsets."""
        offsets = ragged.offsets_from(spill.bincount(keys, count))
        columns = [self.lon, self.lat, self.time, self.code]
        self.lon, self.lat, self.time, self.code = spill.sort_by(keys, offsets, columns)
        return offsets


class RowBuffer:
    """Collects rows at 28 bytes each, with their attributes dictionary-encoded."""

    def __init__(self) -> None:
        self.report = ReadLog()
        self._columns = [spill.Column(kind) for kind in (float, float, float, np.int32)]
        self._attrs = [pl.DataFrame(schema=_ATTRIBUTES)]
        self._pending: list[pl.DataFrame] = []
        self._attr_count = 0
        self._merged_attrs = 0
        self._merged_rows = 0

    def add(
        self, lon: Floats, lat: Floats, time: Floats, attrs: pl.DataFrame, **shared: object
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
        values: tuple[Array, ...] = (lon, lat, time, codes + np.int32(self._attr_count))
        for column, batch in zip(self._columns, values, strict=True):
            column.append(batch)
        self._attr_count += len(found)
        # In unordered files, each batch repeats the attributes of most trips.
        if self._attr_count > 2 * self._merged_attrs + 4 * BATCH_ROWS:
            self._merge_attrs()

    def finish(self) -> tuple[FixColumns, pl.DataFrame]:
        """Return the rows, and the attribute table in order of first appearance."""
        self._merge_attrs()
        columns, self._columns = self._columns, []
        return FixColumns(*(column.array() for column in columns)), self._attrs.pop()

    def _merge_attrs(self) -> None:
        merged, attrs = distinct(pl.concat(self._attrs + self._pending, how="diagonal_relaxed"))
        self._pending = []
        codes = self._columns[-1].array()[self._merged_rows :]
        for rows in spill.chunks(len(codes)):
            codes[rows] = merged[codes[rows]]
        self._attrs, self._merged_rows = [attrs], self._merged_rows + len(codes)
        self._attr_count = self._merged_attrs = len(attrs)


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
    first = runs.with_row_index("run").select(pl.col("run").first().over(runs.columns))
    first_run = first.to_series().to_numpy()
    is_first = first_run == np.arange(len(starts))
    codes = (np.cumsum(is_first, dtype=np.int32) - 1)[first_run]
    return np.repeat(codes, np.diff(starts, append=len(frame))), subset(frame, starts[is_first])


def subset(frame: pl.DataFrame, rising: Ints) -> pl.DataFrame:
    """The rows at ascending positions, without a copy if that is all of them."""
    return frame if len(rising) == len(frame) else frame[rising]


def flags(column: pl.Series) -> Bools:
    """A true-or-false column as an array, in which null is false."""
    if column.null_count() == len(column):
        return np.zeros(len(column), np.bool_)
    return column.fill_null(False).to_numpy()
