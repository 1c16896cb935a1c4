"""`Trips`: flat columns with offsets, with their summary and their plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import Facts, Summarised, as_distance, as_duration, by_kind, counted
from waylore._core.geometry import Box, distance_m
from waylore._core.processes import refuse_if_forked
from waylore._io import spill
from waylore.errors import InputError
from waylore.plots.axes import BLUE, GREEN, RED, Lines, MapPlot, sample
from waylore.trips.clock import LocalTime, local_time
from waylore.trips.encoding import distinct

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAN_FAULT = "plan_fault"
"""A column of `Trips.table`, if any plan cannot be timed as it was given."""
_SAMPLE_TRIPS = 5_000
_SAMPLE_FIXES = 500_000
_NAMED_MODES = 6
FEW_TRIPS = 20
"""Up to this many trips are drawn with their fixes and end markers."""
_MOST_DOTS = 20_000


class BetweenTrips(NamedTuple):
    """The fixes that belong to no trip: parked, vacant or without a trip id. They are unordered."""

    lon: Floats
    lat: Floats
    time: Floats
    owner: Ints
    """Each fix's row of `owners`."""
    owners: pl.DataFrame
    """`driver`, as in `Trips.table`, and `file`."""
    trip_owner: Ints
    """Each trip's row of `owners`."""


@dataclass(frozen=True)
class Reading:
    """What the reader did with a source. `rows_read` is the kept rows plus all of `dropped`."""

    rows_read: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """Rows, by reason."""
    inferred: dict[str, str] = field(default_factory=dict)
    """What the reader inferred, by subject."""
    between: BetweenTrips | None = field(default=None, repr=False, compare=False)
    """The dropped rows that stays and summaries still need."""


@dataclass(frozen=True, repr=False, eq=False)
class Trips(Summarised):
    """Runs of fixes in time order: trip i has the fixes `offsets[i]:offsets[i + 1]`.

    A trip whose fixes were all dropped stays, with none, so that every output has a row for it.
    """

    table: pl.DataFrame
    """A row per trip: `trip_id` as the user gave it and, where known, `driver` and `mode`.

    Trips under way add `destination_lon` and `destination_lat`, and plans the user's other columns.
    """
    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats
    """Seconds since 1970 UTC for each fix; NaN throughout a planned route or an untimed track."""
    departure: Floats
    """The same for each trip: its first fix's time or its planned departure; NaN if unknown."""
    timezone: str = "UTC"
    """The time zone of most fixes, and of every trip unless there are `zones`."""
    reading: Reading = field(default_factory=Reading)
    simulated: bool = False
    fix_mode: pl.Series | None = None
    """Each fix's mode, if it changes within any trip. A trip in several modes has a null `mode`."""
    fix_values: dict[str, Floats] = field(default_factory=dict)
    """What else the source says of each fix: `heading_deg` (clockwise from north), `speed_mps`,
    `accuracy_m`, and `wait_s` at a planned stop. A key is absent if the source has no such column,
    and a value is NaN where its cell is empty. Whoever moves or retimes fixes must clear these."""
    zones: pl.Series | None = None
    """The zone in which each trip starts, if any differs from `timezone`."""

    def __post_init__(self) -> None:
        for name, values in self.fix_values.items():
            if len(values) != len(self.lon):
                raise InputError(
                    f"`fix_values[{name!r}]` has {counted(len(values), 'value')} for "
                    f"{counted(len(self.lon), 'fix')}. Give one each, or pass `fix_values={{}}`."
                )

    @classmethod
    def join(cls, parts: Sequence["Trips"]) -> "Trips":
        """Concatenate trips. `reading` and `fix_mode` are not kept."""
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(name for trips in parts for name in trips.fix_values)
        same_zone = all(p.zones is None and p.timezone == parts[0].timezone for p in parts)
        return cls(
            pl.concat([trips.table for trips in parts], how="diagonal_relaxed"),
            ragged.offsets_from(np.concatenate([trips.fix_counts for trips in parts])),
            spill.concatenate([trips.lon for trips in parts]),
            spill.concatenate([trips.lat for trips in parts]),
            spill.concatenate([trips.time for trips in parts]),
            np.concatenate([trips.departure for trips in parts]),
            parts[0].timezone,
            simulated=any(trips.simulated for trips in parts),
            fix_values={
                name: spill.concatenate([trips.fix_value(name) for trips in parts])
                for name in names
            },
            zones=None if same_zone else pl.concat(trips._each_zone() for trips in parts),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def ids(self) -> pl.Series:
        return self.table["trip_id"]

    @cached_property
    def fix_counts(self) -> Ints:
        return np.asarray(self.offsets[1:] - self.offsets[:-1])

    @cached_property
    def box(self) -> Box:
        boxes = [Box.of(self.lon[rows], self.lat[rows]) for rows in spill.chunks(len(self.lon))]
        return Box.of(*np.reshape(boxes, (-1, 2)).T)

    @cached_property
    def duration_s(self) -> Floats:
        """From each trip's first fix to its last; NaN without times."""
        return self.at_end(self.time) - self.at_start(self.time)

    @property
    def timed(self) -> Bools:
        return np.isfinite(self.duration_s)

    def zone_of(self, trip: int) -> str:
        """The time zone of the trip at this position."""
        return self.timezone if self.zones is None else str(self.zones[int(trip)])

    def local_time(self, seconds: Floats, trip: Ints | None = None) -> LocalTime:
        """The hour and weekday of an instant for each trip, by that trip's own clock.

        With `trip`, there may be any number of instants, and it gives the position of each's trip.
        """
        if self.zones is None:
            return local_time(seconds, self.timezone)
        code, names = distinct(self.zones.to_frame())
        code, found = code if trip is None else code[trip], np.empty((2, len(seconds)))
        for number, name in enumerate(names.to_series()):
            found[:, code == number] = local_time(seconds[code == number], name)
        return LocalTime(*found)

    def _each_zone(self) -> pl.Series:
        same = pl.repeat(self.timezone, len(self), dtype=pl.String, eager=True)
        return (same if self.zones is None else self.zones).alias("zone")

    def fix_value(self, name: str) -> Floats:
        """One of `fix_values`; read-only and NaN throughout if the source has no such column."""
        return self.fix_values.get(name, np.broadcast_to(np.nan, len(self.lon)))

    def at_start(self, values: Floats) -> Floats:
        """A per-fix column at each trip's first fix; NaN for a trip with none."""
        return self._at(values, self.offsets[:-1])

    def at_end(self, values: Floats) -> Floats:
        """A per-fix column at each trip's last fix; NaN for a trip with none."""
        return self._at(values, self.offsets[1:] - 1)

    def _at(self, values: Floats, fixes: Ints) -> Floats:
        if np.count_nonzero(self.fix_counts) == len(self):
            return spill.take(values, fixes).astype(float, copy=False)
        found = np.full(len(self), np.nan)
        found[self.fix_counts > 0] = spill.take(values, fixes[self.fix_counts > 0])
        return found

    def step_m(self) -> Floats:
        """The straight distance to each fix from the one before; zero at a trip's start."""
        steps = np.zeros(len(self.lon))
        steps[1:] = distance_m(self.lon[:-1], self.lat[:-1], self.lon[1:], self.lat[1:])
        steps[self.offsets[:-1][self.fix_counts > 0]] = 0
        return steps

    def find(self, trip: object) -> Ints:
        """The positions of the trips with this id, or these ids, given as text or as numbers."""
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

    def take(self, rows: Sequence[int] | Ints | pl.Series) -> "Trips":
        """The trips at these positions, in this order. Negative ones count from the end."""
        rows = as_positions(self, rows)
        return self.select(rows, *ragged.take(self.offsets, rows))

    def select(self, rows: Ints, offsets: Ints, fixes: Ints) -> "Trips":
        """The trips at `rows`, the i-th keeping only `fixes[offsets[i]:offsets[i + 1]]`."""
        refuse_if_forked()
        part = replace(
            self,
            table=self.table[rows],
            offsets=offsets,
            lon=self.lon[fixes],
            lat=self.lat[fixes],
            time=self.time[fixes],
            reading=Reading(rows_read=len(fixes)),
            fix_mode=None if self.fix_mode is None else self.fix_mode.gather(fixes),
            fix_values={name: values[fixes] for name, values in self.fix_values.items()},
            zones=None if self.zones is None else self.zones.gather(rows),
        )
        start = part.at_start(part.time)
        return replace(part, departure=np.where(np.isnan(start), self.departure[rows], start))

    def plot(self, ax: "Axes | None" = None, *, trip: object = None, **style: Any) -> "Axes":
        """Draw the tracks, or a random sample if there are very many, and return the axes.

        `trip` is an id, or a list of them. `style` is matplotlib's, such as `color` or `alpha`.
        """
        trips = self if trip is None else self.take(self.find(trip))
        chart, shown = MapPlot(ax), _sample_trips(trips)
        if len(shown) < len(trips):
            chart.note(f"a random {len(shown):,} of {len(trips):,} trips")
        few, lines = len(shown) <= FEW_TRIPS, Lines(shown.lon, shown.lat, shown.offsets)
        # Faint enough for the busier streets to stand out.
        alpha = float(np.clip(6 / np.sqrt(len(shown) + 1), 0.08, 1))
        chart.lines(lines, style, color=BLUE, linewidth=1.2 if few else 0.6, alpha=alpha, zorder=3)
        all_dots = few and len(shown.lon) < _MOST_DOTS
        dots = np.repeat(shown.fix_counts == 1, shown.fix_counts) | all_dots
        chart.points(shown.lon[dots], shown.lat[dots], {}, color=style.get("color", BLUE), s=9)
        if few:
            mark_ends(chart, shown)
        return chart.finish(title_of(trips), chart.view(shown.lon, shown.lat))

    def _summary(self) -> tuple[str, Facts]:
        facts = [("period", "no times")]
        if period := _period(self):
            start, end = (
                f"{at.astimezone(ZoneInfo(self.timezone)):%Y-%m-%d %H:%M}" for at in period
            )
            facts = [("period", f"{start} to {end} ({self.timezone})")]
        if len(self.lon):
            facts += [("area", str(self.box)), *_typical(self)]
        table = self.table
        if "driver" in table.columns:
            facts.append(("drivers", f"{table['driver'].drop_nulls().n_unique():,}"))
        if "mode" in table.columns and len(modes := table["mode"].drop_nulls().value_counts()):
            modes = modes.sort("count", "mode", descending=[True, False])
            more = f", and {len(modes) - _NAMED_MODES:,} more" if len(modes) > _NAMED_MODES else ""
            facts.append(("modes", by_kind(modes.head(_NAMED_MODES).rows()) + more))
        if dropped := by_kind(self.reading.dropped.items()):
            facts.append(("dropped", f"{dropped}; of {counted(self.reading.rows_read, 'row')}"))
        return f"{count_of(self)}, {counted(len(self.lon), 'fix')}", facts


def summarise(trips: Trips) -> dict[str, Any]:
    """What was read, kept, dropped and inferred, ready for JSON."""
    period = _period(trips)
    return {
        "rows_read": trips.reading.rows_read,
        "rows_kept": len(trips.lon),
        "dropped": trips.reading.dropped,
        "trips": len(trips),
        "start": period and period[0].isoformat(),
        "end": period and period[1].isoformat(),
        "bbox": list(trips.box) if len(trips.lon) else None,
        "timezone": trips.timezone,
        "inferred": trips.reading.inferred,
    }


def count_of(trips: Trips) -> str:
    """Such as "200 simulated trips"."""
    return counted(len(trips), "simulated trip" if trips.simulated else "trip")


def _sample_trips(trips: Trips) -> Trips:
    """All the trips, or a random sample that is small enough to measure or draw quickly."""
    most = min(_SAMPLE_TRIPS, max(len(trips) * _SAMPLE_FIXES // max(len(trips.lon), 1), 1))
    return trips if len(trips) <= most else trips.take(sample(len(trips), most))


def _period(trips: Trips) -> tuple[datetime, datetime] | None:
    instants = np.append(trips.departure, trips.at_end(trips.time))
    instants = instants[np.isfinite(instants)]
    if not len(instants):
        return None
    start, end = (
        datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(float(instant), 3))
        for instant in (instants.min(), instants.max())
    )
    return start, end


def _typical(trips: Trips) -> Facts:
    some = _sample_trips(trips)
    moving, step_s = some.fix_counts > 1, np.diff(some.time)
    owner = ragged.owners(some.offsets)
    measures = (
        (ragged.sums(some.step_m(), some.offsets)[moving], as_distance, "{}"),
        (some.duration_s[moving], as_duration, "{}"),
        (step_s[owner[1:] == owner[:-1]], as_duration, "a fix every {}"),
    )
    found = [
        form.format(unit(float(np.nanmedian(values))))
        for values, unit, form in measures
        if np.isfinite(values).any()
    ]
    basis = "" if some is trips else f" (of a random {counted(len(some), 'trip')})"
    return [("median", ", ".join(found) + basis)] if found else []


def mark_ends(chart: MapPlot, trips: Trips) -> None:
    """Mark the start and end of each trip."""
    ends = (("start", trips.at_start, "o", GREEN), ("end", trips.at_end, "s", RED))
    for name, at, marker, colour in ends:
        look = {"marker": marker, "color": colour, "edgecolor": "white", "linewidths": 1}
        chart.legend({name: chart.points(at(trips.lon), at(trips.lat), {}, s=60, zorder=5, **look)})


def title_of(shown: Trips) -> str:
    """The id of one trip, or the count of several."""
    if len(shown) == 1:
        return f"{'simulated ' if shown.simulated else ''}trip {shown.ids[0]}"
    return count_of(shown)


def as_positions(trips: Trips, rows: Sequence[int] | Ints | pl.Series) -> Ints:
    """Any sequence of integers as checked, non-negative positions of these trips."""
    rows = np.asarray(rows)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        raise InputError("`take` needs a sequence of integers. For ids, use `find` first.")
    rows = rows.astype(np.int64, copy=False)
    if len(rows) and not -len(trips) <= rows.min() <= rows.max() < len(trips):
        raise IndexError(f"A position is out of range for {count_of(trips)}.")
    return np.where(rows < 0, rows + len(trips), rows)
