"""Where every format's reader leaves its rows, and the account of what became of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import log
from waylore._io import spill
from waylore.trips.model import Reading

BATCH_ROWS = 500_000
_LOOSE_FRAMES = 200
"""A frame takes about 20 kB however few rows it has, and a folder gives one for each file."""

LABELS: dict[str, pl.DataType | type[pl.DataType]] = {
    "file": pl.Categorical(),
    "trip_id": pl.Null,  # ids, drivers and modes take the type they come in
    "driver": pl.Null,
    "vehicle": pl.Null,
    "mode": pl.Null,
    "log": pl.Categorical(),  # set, if only to "", on fixes that come without trip ids
    "part": pl.Int32,  # tells apart the tracks or lines of one file, whatever their names
    "recorded": pl.Boolean,  # someone started and stopped this log, and its order is the true one
    "plain_id": pl.Boolean,  # the id's column did not say whether it names trips or vehicles
    "vacant": pl.Boolean,  # null without an occupancy column
    "planned": pl.Boolean,  # the time is the trip's departure
    "leaves": pl.UInt64,  # tells apart planned routes that share an id or have none
    "naive": pl.Boolean,  # the time is a wall clock's
    "zone": pl.Categorical(),  # the name that the file gives a wall clock's zone, in capitals
    "date": pl.Categorical(),  # as written; the time then counts from its midnight
}
"""What is known of a fix besides its position and time. Few fixes differ in these."""


class Account:
    """A `Reading` in the making."""

    def __init__(self) -> None:
        self.rows_read = 0
        self._dropped: Counter[str] = Counter()
        self._notes: dict[str, dict[str, None]] = {}
        self._tallies: Counter[tuple[str, str]] = Counter()

    def drop(self, reason: str, rows: int) -> None:
        self._dropped[reason] += int(rows)

    def reject(self, reason: str, rows: int) -> None:
        """Count as read, and drop, rows that never become fixes."""
        self.rows_read += int(rows)
        self.drop(reason, rows)

    def note(self, subject: str, text: str) -> None:
        self._notes.setdefault(subject, {})[text] = None

    def warn(self, subject: str, text: str) -> None:
        """Note something that the user should hear of without asking."""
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
class Fixes:
    """Flat columns. `label` is a row of the labels table; a row with a NaN `lon` is no fix."""

    lon: Floats
    lat: Floats
    time: Floats
    label: Ints

    def __len__(self) -> int:
        return len(self.lon)

    def __getitem__(self, which: slice | Ints | Bools) -> "Fixes":
        return Fixes(self.lon[which], self.lat[which], self.time[which], self.label[which])

    def put(self, start: int, other: "Fixes") -> None:
        for column in fields(self):
            getattr(self, column.name)[start : start + len(other)] = getattr(other, column.name)

    def parts(self) -> Iterator["Fixes"]:
        """Views that are small enough to work on in memory, as the whole may not be."""
        return (self[rows] for rows in spill.stretches(len(self)))

    def where(self, wanted: Callable[["Fixes"], Bools], most: int | None = None) -> "Fixes":
        """A copy of the rows that are wanted, or of the first so many."""
        found = [self[:0]]
        for part in self.parts():
            found.append(part[wanted(part)])
            if most is not None and sum(map(len, found)) >= most:
                break
        joined = (np.concatenate([getattr(p, c.name) for p in found]) for c in fields(self))
        return Fixes(*joined)[:most]

    def placed(self, labels: Bools, most: int | None = None) -> "Fixes":
        """The same for the rows that have a position and one of these labels."""
        return self.where(lambda part: labels[part.label] & ~np.isnan(part.lon), most)

    def look_up(self, by_label: Ints) -> Ints:
        """A number for each row, from one for each label."""
        return spill.Column.of((by_label[part.label] for part in self.parts()), np.int32)

    def group(self, keys: Ints, count: int) -> Ints:
        """Bring together the rows of each of `count` keys, still in order; returns offsets."""
        offsets = ragged.offsets_from(spill.tally(keys, count))
        columns = [self.lon, self.lat, self.time, self.label]
        self.lon, self.lat, self.time, self.label = spill.sort_by(keys, offsets, columns)
        return offsets


class Rows:
    """Gathers batches of rows at 28 bytes each, with every distinct set of labels stored once."""

    def __init__(self) -> None:
        self.account = Account()
        self._columns = [spill.Column(kind) for kind in (float, float, float, np.int32)]
        self._labels = [pl.DataFrame(schema=LABELS)]
        self._loose: list[pl.DataFrame] = []
        self._label_count = 0
        self._merged_labels = 0
        self._merged_rows = 0

    def add(
        self, lon: Floats, lat: Floats, time: Floats, labels: pl.DataFrame, **shared: object
    ) -> None:
        """Add rows, each with its row of `labels` and with the labels that all of them share."""
        codes, found = distinct(labels)
        # Text is copied, or each long id would keep its whole block of the file in memory.
        found = found.with_columns(
            *(cells + "" for cells in found if cells.dtype == pl.String),
            **{name: pl.lit(value) for name, value in shared.items()},
        )
        fixed = {name: LABELS[name] for name in found.columns if LABELS[name] != pl.Null}
        self._loose.append(found.cast(pl.Schema(fixed)))
        if len(self._loose) == _LOOSE_FRAMES:
            self._labels.append(pl.concat(self._loose, how="diagonal_relaxed", rechunk=True))
            self._loose = []
        values: tuple[Array, ...] = (lon, lat, time, codes + np.int32(self._label_count))
        for column, batch in zip(self._columns, values, strict=True):
            column.append(batch)
        self._label_count += len(found)
        # In unordered files each batch meets most trips again.
        if self._label_count > 2 * self._merged_labels + 4 * BATCH_ROWS:
            self._merge_labels()

    def finish(self) -> tuple[Fixes, pl.DataFrame]:
        """Hand over the rows, and the labels in order of first appearance."""
        self._merge_labels()
        columns, self._columns = self._columns, []
        return Fixes(*(column.array() for column in columns)), self._labels.pop()

    def _merge_labels(self) -> None:
        merged, labels = distinct(pl.concat(self._labels + self._loose, how="diagonal_relaxed"))
        self._loose = []
        codes = self._columns[-1].array()[self._merged_rows :]
        for rows in spill.stretches(len(codes)):
            codes[rows] = merged[codes[rows]]
        self._labels, self._merged_rows = [labels], self._merged_rows + len(codes)
        self._label_count = self._merged_labels = len(labels)


def distinct(frame: pl.DataFrame) -> tuple[Ints, pl.DataFrame]:
    """A frame's distinct rows in order of first appearance, and the place of each row in them."""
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
    """The rows at rising positions, without a copy if that is all of them."""
    return frame if len(rising) == len(frame) else frame[rising]


def flags(column: pl.Series) -> Bools:
    """A true-or-false column as an array, in which null is false."""
    if column.null_count() == len(column):
        return np.zeros(len(column), np.bool_)
    return column.fill_null(False).to_numpy()
