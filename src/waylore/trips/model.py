"""Trips as flat columns with offsets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import Facts, Summarised
from waylore._core.geometry import Box, distance_m
from waylore._io import spill
from waylore.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Reading:
    """What became of a source's rows: `rows_read` is the kept rows plus all of `dropped`."""

    rows_read: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """Rows, by reason."""
    inferred: dict[str, str] = field(default_factory=dict)
    """What the reader worked out for itself, by subject."""


@dataclass(frozen=True, repr=False, eq=False)
class Trips(Summarised):
    """Runs of fixes in time order: trip i has the fixes `offsets[i]:offsets[i + 1]`.

    A trip whose fixes were all dropped stays, with none, so that every output has a row for it.
    """

    table: pl.DataFrame
    """A row per trip: `trip_id` as the user gave it and, where known, `driver` and `mode`."""
    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats
    """Seconds since 1970 UTC for each fix; NaN throughout a planned route or an untimed track."""
    departure: Floats
    """The same for each trip: its first fix's time or its planned departure; NaN if unknown."""
    timezone: str = "UTC"
    """The place's zone, in which hours and weekdays are counted."""
    reading: Reading = field(default_factory=Reading)
    simulated: bool = False
    fix_mode: pl.Series | None = None
    """Each fix's mode, if it changes within any trip. A trip in several modes has a null `mode`."""

    @classmethod
    def join(cls, parts: Sequence["Trips"]) -> "Trips":
        """Trips of one place, end to end."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            pl.concat([trips.table for trips in parts], how="diagonal_relaxed"),
            ragged.offsets_from(np.concatenate([trips.fix_counts for trips in parts])),
            spill.joined([trips.lon for trips in parts]),
            spill.joined([trips.lat for trips in parts]),
            spill.joined([trips.time for trips in parts]),
            np.concatenate([trips.departure for trips in parts]),
            parts[0].timezone,
            simulated=any(trips.simulated for trips in parts),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def ids(self) -> pl.Series:
        return self.table["trip_id"]

    @cached_property
    def fix_counts(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def box(self) -> Box:
        boxes = [Box.of(self.lon[rows], self.lat[rows]) for rows in spill.stretches(len(self.lon))]
        return Box.of(*np.reshape(boxes, (-1, 2)).T)

    @cached_property
    def duration_s(self) -> Floats:
        """From each trip's first fix to its last; NaN without times."""
        return self.at_end(self.time) - self.at_start(self.time)

    @property
    def timed(self) -> Bools:
        return np.isfinite(self.duration_s)

    def at_start(self, values: Floats) -> Floats:
        """A per-fix column at each trip's first fix; NaN for a trip with none."""
        return self._at(values, self.offsets[:-1])

    def at_end(self, values: Floats) -> Floats:
        """A per-fix column at each trip's last fix; NaN for a trip with none."""
        return self._at(values, self.offsets[1:] - 1)

    def _at(self, values: Floats, fixes: Ints) -> Floats:
        found = np.full(len(self), np.nan)
        found[self.fix_counts > 0] = spill.picked(values, fixes[self.fix_counts > 0])
        return found

    def step_m(self) -> Floats:
        """The straight distance to each fix from the one before; zero at a trip's start."""
        steps = np.zeros(len(self.lon))
        steps[1:] = distance_m(self.lon[:-1], self.lat[:-1], self.lon[1:], self.lat[1:])
        steps[self.offsets[:-1][self.fix_counts > 0]] = 0
        return steps

    def find(self, trip: object) -> Ints:
        """The position of the trip with this id as a user would type it, or of each of several."""
        several = isinstance(trip, list | tuple | set | range | np.ndarray | pl.Series)
        given: Any = trip if several else [trip]
        typed = pl.Series([str(one).strip() for one in given], dtype=pl.String)
        ids, wanted = self.ids.cast(pl.String), typed
        if self.ids.dtype.is_float():
            ids, wanted = self.ids, typed.cast(self.ids.dtype, strict=False)
        rows = ids.is_in(wanted.implode()).arg_true()
        missing = typed.filter(~wanted.is_in(ids.gather(rows).implode()).fill_null(False))
        if len(missing):
            some = ", ".join(map(str, self.ids.head(3)))
            raise InputError(f"There is no trip {missing[0]!r}. The ids are like {some}.")
        return rows.to_numpy().astype(np.int64)

    def take(self, rows: Ints) -> "Trips":
        """The trips at these positions, in this order."""
        return self.select(rows, *ragged.take(self.offsets, rows))

    def select(self, rows: Ints, offsets: Ints, fixes: Ints) -> "Trips":
        """The trips at `rows`, reduced to the given fixes (see `ragged.spans`)."""
        part = replace(
            self,
            table=self.table[rows],
            offsets=offsets,
            lon=self.lon[fixes],
            lat=self.lat[fixes],
            time=self.time[fixes],
            reading=Reading(rows_read=len(fixes)),
            fix_mode=None if self.fix_mode is None else self.fix_mode.gather(fixes),
        )
        start = part.at_start(part.time)
        return replace(part, departure=np.where(np.isnan(start), self.departure[rows], start))

    def plot(self, ax: "Axes | None" = None, *, trip: object = None, **style: Any) -> "Axes":
        """Draw the tracks, or a stated sample of very many, and return the axes.

        `trip` is an id, or a list of them. `style` is matplotlib's, such as `color` or `alpha`.
        """
        from waylore.trips.plot import plot_trips

        return plot_trips(self, ax, trip, style)

    def _summary(self) -> tuple[str, Facts]:
        from waylore.trips.summary import describe

        return describe(self)
