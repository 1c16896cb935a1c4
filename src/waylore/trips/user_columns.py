"""The user's own columns of planned routes, which end up in `Trips.table`."""

import re

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.trips.encoding import distinct
from waylore.trips.read_log import ReadLog

MOST_COLUMNS = 50
_RESERVED = ("trip_id", "driver", "mode", "given_id", "destination_lon", "destination_lat")
"""These mean something in `Trips.table`, so a column with no role cannot keep such a name."""


class UserColumns:
    """Collects the cells. The attribute `user_row` of a fix is its row here."""

    def __init__(self, report: ReadLog) -> None:
        self._report = report
        self._frames: list[pl.DataFrame] = []
        self._rows = 0
        self._keys: dict[str, str] = {}
        """A plain key for each name, since polars takes some names for patterns."""
        self._by_point: set[str] = set()
        self._varying: set[str] = set()

    def add(self, columns: list[pl.Series], route: Ints | None = None) -> list[pl.Series]:
        """Store a batch, and return its attribute if any column is kept.

        `route` is given for a row per point, and tells which rows surely belong to one route.
        """
        plain = (self._plain(cells) for cells in columns if cells.name not in self._varying)
        kept = []
        for cells in (cells for cells in plain if cells is not None):
            if route is not None and _varies(cells, route):
                self._varying.add(cells.name)
            elif cells.name in self._keys or len(self._keys) < MOST_COLUMNS:
                kept.append(cells.alias(self._keys.setdefault(cells.name, str(len(self._keys)))))
                self._by_point |= set() if route is None else {cells.name}
            else:
                self._report.warn("other columns", f"only the first {MOST_COLUMNS} are kept")
        if not kept:
            return []
        frame = pl.DataFrame(kept)
        codes, frame = (np.arange(len(frame)), frame) if route is None else distinct(frame)
        # Text is copied, or each long cell would keep its whole block of the file in memory.
        self._frames.append(frame.with_columns(pl.col(pl.String) + ""))
        self._rows += len(frame)
        return [pl.Series("user_row", codes + (self._rows - len(frame)), pl.Int64)]

    def _plain(self, cells: pl.Series) -> pl.Series | None:
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
            self._report.note("other columns", f"{cells.name!r} is not text, numbers or times")
            return None
        return cells.dt.to_string("iso") if cells.dtype == pl.Duration else cells

    def columns(self, user_row: pl.Series, track: Ints, wanted: pl.Series) -> list[pl.Series]:
        """A cell for each `wanted` track, given the `user_row` and `track` of each code."""
        found: list[pl.Series] = []
        for name, key in self._keys.items():
            cells = self._joined(key).gather(user_row)
            if name in self._varying or (name in self._by_point and _varies(cells, track)):
                continue
            stated = cells.is_not_null().arg_true().to_numpy()[::-1]
            first = np.full(int(track.max()) + 1, -1)
            first[track[stated]] = stated
            while name in _RESERVED or re.fullmatch(r"\*|\^.*\$", name):
                name = f"given_{name}"
                while name in self._keys:
                    name = f"given_{name}"
            found.append(cells.gather(pl.Series(first[wanted]).replace(-1, None)).alias(name))
        return found

    def _joined(self, key: str) -> pl.Series:
        """One column of all batches; as text if files differ in its type."""
        kinds = {frame[key].dtype for frame in self._frames if key in frame.columns}
        kind = kinds.pop() if len(kinds) == 1 else pl.String()
        return pl.concat(
            frame[key].cast(kind)
            if key in frame.columns
            else pl.repeat(None, len(frame), dtype=kind, eager=True)
            for frame in self._frames
        )


def _varies(cells: pl.Series, group: Ints) -> bool:
    """Whether any group has two different values. An empty cell is no value."""
    pairs = pl.DataFrame({"group": group, "cell": cells}).drop_nulls()
    return pairs.n_unique() > pairs["group"].n_unique()
