"""The area of a map that a set of trips needs, as cells of one global grid."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, Box, distance_m
from waylore._io import spill
from waylore._io.limits import TRIP_FIXES
from waylore.trips.model import Trips

UNITS_PER_DEGREE = 10_000_000
"""Stored coordinates are integers in this unit, about a centimetre, as in OpenStreetMap."""

CELLS_PER_DEGREE = 64
_CELL_M = METRES_PER_DEGREE / CELLS_PER_DEGREE
_COLUMN_BITS = 15
_COLUMNS, _ROWS = 360 * CELLS_PER_DEGREE, 180 * CELLS_PER_DEGREE

ROUNDING_CELLS = 4
"""A large map is prepared in tiles of about 7 km, so that similar trips share a cache entry."""

_MARGIN_M = 2_000
_MAX_MARGIN_M = 64_000
_DETOUR_SHARE = 0.4
"""How far a route may deviate from the straight line, as a share of that line's length."""
_MAX_SPEED_MPS = 70
_MAX_TRACK_GAP_M = 50_000
"""A longer step in a recorded track is an outlier or a break, and gets no corridor."""
_MAX_PLAN_GAP_M = 2_000_000
"""The same in a planned route, where a missing point is often written as 0, 0."""
_MAX_CORRIDOR_STEPS = 256
"""Only a line over a pole or the 180th meridian has more steps; it gets no corridor."""
_CORRIDOR_BATCH = 50_000


def cells_at(lon: Floats, lat: Floats) -> Ints:
    """The cell of each point. Cells are numbered along rows, from the south-west."""
    column = ((lon + 180) * CELLS_PER_DEGREE).astype(np.int32)
    return (((lat + 90) * CELLS_PER_DEGREE).astype(np.int32) << _COLUMN_BITS) + column


def cells_between(first: Ints, last: Ints, apart: int = 1) -> tuple[Ints, Ints]:
    """Offsets and cells on the line between each pair of cells, at most `apart` cells apart."""
    (row, column), (last_row, last_column) = _row_column(first), _row_column(last)
    north, east = last_row - row, last_column - column
    steps = np.maximum(np.abs(north), np.abs(east)) // apart + 1
    offsets, step = ragged.spans(np.zeros_like(steps), steps + 1)
    line = ragged.owners(offsets)
    share = step / steps[line]
    rows = np.rint(row[line] + share * north[line]).astype(np.int64)
    columns = np.rint(column[line] + share * east[line]).astype(np.int64)
    return offsets, (rows << _COLUMN_BITS) + columns


def corners(cells: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """The south-west and north-east cell of the rectangle round each run of cells."""
    first, last = (
        extreme.reduceat(cells >> _COLUMN_BITS, starts) << _COLUMN_BITS
        | extreme.reduceat(cells & (1 << _COLUMN_BITS) - 1, starts)
        for extreme in (np.minimum, np.maximum)
    )
    return first, last


def tiles_of(cells: Ints) -> Ints:
    """The south-west cell of each one's tile of `ROUNDING_CELLS`, which is a power of two."""
    return cells & ~((ROUNDING_CELLS - 1) * (1 << _COLUMN_BITS | 1))


def _row_column(cells: Ints) -> tuple[Ints, Ints]:
    return cells >> _COLUMN_BITS, cells & ((1 << _COLUMN_BITS) - 1)


def _centres(cells: Ints) -> tuple[Floats, Floats]:
    row, column = _row_column(cells)
    return (column + 0.5) / CELLS_PER_DEGREE - 180, (row + 0.5) / CELLS_PER_DEGREE - 90


class Area(NamedTuple):
    """A set of cells as half-open runs: `edges[0]:edges[1]`, `edges[2]:edges[3]`, and so on."""

    edges: Ints

    @classmethod
    def everywhere(cls) -> "Area":
        return cls(np.array([0, (_ROWS + 1) << _COLUMN_BITS]))

    @classmethod
    def of_box(cls, box: Box) -> "Area":
        lon, lat = np.clip([box.west, box.east], -180, 180), np.clip(box[1::2], -90, 90)
        row, column = _row_column(cells_at(lon, lat))
        return cls._of_rectangles(column[:1], row[:1], column[1:], row[1:])

    @classmethod
    def of_trips(cls, trips: Trips) -> "Area":
        """A buffer around the fixes, and a corridor along each long step between two fixes."""
        longest = int(trips.fix_counts.argmax())
        TRIP_FIXES.check(trips.fix_counts[longest], f"Trip {trips.ids[longest]}")
        parts = []
        for first, last in spill.releasing(ragged.batches(trips.offsets, 500_000)):
            fixes = slice(trips.offsets[first], trips.offsets[last])
            cells = cells_at(trips.lon[fixes], trips.lat[fixes])
            moves = np.flatnonzero(cells[1:] != cells[:-1])
            parts.append(cls._buffer(np.append(cells[:1], cells[moves + 1]), _MARGIN_M))
            (row, column), (next_row, next_column) = (
                _row_column(cells[moves]),
                _row_column(cells[moves + 1]),
            )
            jumps = moves[(np.abs(next_row - row) > 1) | (np.abs(next_column - column) > 1)]
            jumps = jumps[_is_drivable(trips, fixes.start + jumps)]
            pairs = _distinct((cells[jumps].astype(np.int64) << 32) + cells[jumps + 1])
            for start in range(0, len(pairs), _CORRIDOR_BATCH):
                some = pairs[start : start + _CORRIDOR_BATCH]
                parts = [cls.union(parts + cls._corridors(some >> 32, some & 0xFFFF_FFFF))]
        return cls.union(parts)

    @classmethod
    def within_reach(cls, trips: Trips) -> "Area":
        """Each trip buffered by its length: room for any route up to twice as long as it."""
        parts = []
        for first, last in spill.releasing(ragged.batches(trips.offsets, 500_000)):
            some = trips.take(np.arange(first, last))
            steps_m = some.step_m()
            length_m = ragged.sums(steps_m * (steps_m <= _MAX_TRACK_GAP_M), some.offsets)
            doublings = np.repeat(_doublings(length_m), some.fix_counts)
            cells = cells_at(some.lon, some.lat)
            for doubling in np.flatnonzero(np.bincount(doublings)).tolist():
                parts.append(cls._buffer(cells[doublings == doubling], _MARGIN_M << doubling))
            parts = [cls.union(parts)] if parts else []
        return cls.union([cls(np.empty(0, np.int64)), *parts])

    @classmethod
    def union(cls, areas: list["Area"]) -> "Area":
        edges = np.concatenate([area.edges for area in areas])
        return cls._of_runs(edges[::2], edges[1::2])

    @classmethod
    def _corridors(cls, first: Ints, last: Ints) -> list["Area"]:
        doublings = _doublings(_DETOUR_SHARE * distance_m(*_centres(first), *_centres(last)))
        columns = np.abs(_row_column(last)[1] - _row_column(first)[1])
        corridors = []
        for doubling in np.unique(doublings).tolist():
            chosen = (doublings == doubling) & (columns >> doubling <= _MAX_CORRIDOR_STEPS)
            cells = cells_between(first[chosen], last[chosen], 1 << doubling)[1]
            corridors.append(cls._buffer(cells, _MARGIN_M << doubling))
        return corridors

    @classmethod
    def _buffer(cls, cells: Ints, margin_m: float) -> "Area":
        cells = _distinct(cells).astype(np.int64)
        row, column = _row_column(cells)
        width_m = _CELL_M * np.cos(np.radians(np.clip(_centres(cells)[1], -85, 85)))
        high, wide = int(np.ceil(margin_m / _CELL_M)), np.ceil(margin_m / width_m).astype(np.int64)
        area, grown = cls._of_rectangles(column - wide, row, column + wide, row), 0
        # Dilating north and south by doubling keeps the runs merged; rectangles would multiply.
        while grown < high:
            step = min(grown + 1, high - grown)
            area, grown = cls.union([area._shifted(-step), area, area._shifted(step)]), grown + step
        return area

    def _shifted(self, rows: int) -> "Area":
        """Shift north by this many rows, dropping the runs that leave the grid."""
        edges = self.edges + (rows << _COLUMN_BITS)
        return Area(edges[(edges >= 0) & (edges >> _COLUMN_BITS <= _ROWS)])

    @classmethod
    def _of_rectangles(cls, west: Ints, south: Ints, east: Ints, north: Ints) -> "Area":
        """The union of rectangles, given by their outermost columns and rows."""
        south, north = np.maximum(south, 0), np.minimum(north, _ROWS)
        offsets, rows = ragged.spans(south, north - south + 1)
        rectangle, row_start = ragged.owners(offsets), rows << _COLUMN_BITS
        west, east = np.maximum(west, 0), np.minimum(east, _COLUMNS)
        return cls._of_runs(row_start + west[rectangle], row_start + east[rectangle] + 1)

    @classmethod
    def _of_runs(cls, starts: Ints, ends: Ints) -> "Area":
        starts, ends = np.sort(starts), np.sort(ends)
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        starts, ends = np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:])
        return cls(np.column_stack([starts, ends]).ravel())

    def grown(self, cells: int) -> "Area":
        """The area with a margin of so many cells."""
        (row, west), east = _row_column(self.edges[::2]), _row_column(self.edges[1::2] - 1)[1]
        return self._of_rectangles(west - cells, row - cells, east + cells, row + cells)

    def tiled(self, cells: int) -> "Area":
        """The area extended to whole tiles of `cells` by `cells`."""
        (row, west), east = _row_column(self.edges[::2]), _row_column(self.edges[1::2] - 1)[1]
        south, west, east = row - row % cells, west - west % cells, east - east % cells
        return self._of_rectangles(west, south, east + cells - 1, south + cells - 1)

    def holds(self, cells: Ints) -> Bools:
        return (np.searchsorted(self.edges, cells, side="right") & 1).astype(bool)

    def meets(self, first: Ints, last: Ints) -> Bools:
        """Whether any cell of each rectangle, given by its corners, is in the area."""
        (south, west), (north, east) = _row_column(first), _row_column(last)
        rows = np.unique(self.edges[::2] >> _COLUMN_BITS)
        low, high = np.searchsorted(rows, south), np.searchsorted(rows, north, "right")
        found, left = self.holds(first), np.arange(len(first))
        while len(left := left[~found[left] & (low[left] < high[left])]):
            start = rows[low[left]] << _COLUMN_BITS
            before, after = (
                np.searchsorted(self.edges, start + side[left], "right") for side in (west, east)
            )
            found[left] = (before & 1 == 1) | (before != after)
            low[left] += 1
        return found

    def covers(self, other: "Area") -> bool:
        return np.array_equal(self.union([self, other]).edges, self.edges)


def _doublings(margin_m: Floats) -> Ints:
    """How often the least margin is doubled to reach each of these, or the greatest."""
    ratio = np.clip(margin_m, _MARGIN_M, _MAX_MARGIN_M) / _MARGIN_M
    return np.asarray(np.ceil(np.log2(ratio)).astype(np.int64))


def _distinct(values: Ints) -> Ints:
    return pl.Series(values).unique().to_numpy()


def _is_drivable(trips: Trips, fixes: Ints) -> Bools:
    """Whether the step from each of these fixes to the next may have been driven."""
    trip = np.searchsorted(trips.offsets, fixes, side="right") - 1
    gap_m = distance_m(
        trips.lon[fixes], trips.lat[fixes], trips.lon[fixes + 1], trips.lat[fixes + 1]
    )
    gap_s = trips.time[fixes + 1] - trips.time[fixes]
    planned = np.isnan(gap_s) & (np.isfinite(trips.departure[trip]) | (trips.fix_counts[trip] == 2))
    longest_m = np.where(
        planned, _MAX_PLAN_GAP_M, np.fmin(_MAX_TRACK_GAP_M, _MAX_SPEED_MPS * gap_s)
    )
    return np.asarray((fixes + 1 < trips.offsets[trip + 1]) & (gap_m <= longest_m))
