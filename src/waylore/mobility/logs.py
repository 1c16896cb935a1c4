"""Each driver's whole record in time order: the trips, and the fixes between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import counted, log
from waylore._core.geometry import distance_m
from waylore._io import spill
from waylore.errors import InputError
from waylore.trips import Trips
from waylore.trips.cleaning.timestamps import steps
from waylore.trips.encoding import distinct
from waylore.trips.model import BetweenTrips

COLD_START_M = 300.0
"""A receiver that was off or indoors may be carried this far before its first fix."""
WALKING_MPS = 1.4
_BATCH_FIXES = 500_000
_SQUARES_PER_DEGREE = 200


@dataclass(frozen=True, eq=False)
class Logs:
    """Runs of fixes, each by one driver. Trips that overlap in time are in separate logs."""

    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats
    driver: Ints
    """Each fix's row of `FleetRecord.drivers`."""
    trip: Ints
    """Each fix's position in the trips, or -1 between them."""
    timezone: str
    accuracy_m: Floats | None = None
    """NaN between trips, and None if the source states none."""

    @cached_property
    def step_s(self) -> Floats:
        """The time to each fix from the one before; NaN at a log's start."""
        return steps(self.time, self.offsets)

    @cached_property
    def step_m(self) -> Floats:
        """The straight distance to each fix from the one before; zero at a log's start."""
        metres = distance_m(np.roll(self.lon, 1), np.roll(self.lat, 1), self.lon, self.lat)
        return np.where(np.isnan(self.step_s), 0, metres)

    def take(self, fixes: Ints) -> "Logs":
        """These fixes, which are in order and may repeat."""
        places = self.lon[fixes], self.lat[fixes], self.time[fixes]
        offsets = np.searchsorted(fixes, self.offsets)
        accuracy_m = None if self.accuracy_m is None else self.accuracy_m[fixes]
        owners = self.driver[fixes], self.trip[fixes]
        return Logs(offsets, *places, *owners, self.timezone, accuracy_m)

    def cut_before(self, chosen: Bools) -> "Logs":
        """With a new log starting at each of these fixes."""
        return replace(self, offsets=np.union1d(self.offsets, np.flatnonzero(chosen)))

    def as_trips(self, first: Ints, counts: Ints) -> Trips:
        """Runs of these fixes as numbered trips, to be matched or classified."""
        offsets, fixes = ragged.spans(first, counts)
        table = pl.DataFrame({"trip_id": np.arange(len(first))})
        columns = self.lon[fixes], self.lat[fixes], self.time[fixes]
        stated = {} if self.accuracy_m is None else {"accuracy_m": self.accuracy_m[fixes]}
        return Trips(table, offsets, *columns, self.time[first], self.timezone, fix_values=stated)


class FleetRecord:
    """Timed trips and the fixes between them, by driver.

    Without a driver, they are one person's if no two trips overlap in time. Otherwise each file is
    taken for a vehicle, or each trip if those of a file overlap too.
    """

    def __init__(self, trips: Trips) -> None:
        self.trips, self._rows = trips, np.flatnonzero(trips.timed)
        self._between = between = trips.reading.between or _nothing_between(trips)
        if not len(self._rows) and not np.isfinite(between.time).any():
            raise InputError("This needs times, and these trips have none.")
        if untimed := int((~trips.timed & (trips.fix_counts > 0)).sum()):
            log.warning("Left out %s without times.", counted(untimed, "trip"))
        named = [_drivers(trips).to_frame(), between.owners.select("driver")]
        names = pl.concat(named, how="vertical_relaxed")["driver"]
        names = names.cast(pl.String) if names.dtype == pl.Null else names
        keys = pl.DataFrame({"driver": names, "part": np.zeros(len(names), int)})
        if names.has_nulls() and self._overlap(distinct(keys)[0], names):
            files = between.owners["file"].cast(pl.String)
            files = pl.concat([files.gather(between.trip_owner), files])
            if files.n_unique() > 1:
                keys = keys.with_columns(names.cast(pl.String).fill_null(files))
            if self._overlap(distinct(keys)[0], names):
                own = np.where(names.is_null(), np.arange(len(names)).clip(max=len(trips)), 0)
                keys = keys.with_columns(part=own)
        code, found = distinct(keys)
        self.drivers = found["driver"]
        """A name, or null, for each."""
        self._trip_driver, self._owner_driver = code[: len(trips)], code[len(trips) :]

    def _overlap(self, driver: Ints, names: pl.Series) -> bool:
        """Whether two trips without a name overlap in time, and are given to one driver."""
        rows = self._rows[names.is_null().to_numpy()[self._rows]]
        rows = rows[np.lexsort((self.trips.departure[rows], driver[rows]))]
        early = self.trips.departure[rows][1:] < self.trips.at_end(self.trips.time)[rows][:-1]
        return bool((early & (np.diff(driver[rows]) == 0)).any())

    def logs(self) -> Iterator[Logs]:
        """The logs of a few whole drivers at a time, who share a time zone."""
        trips, count, zones = self.trips, len(self.drivers), self._zones()
        rows, row_offsets = _grouped(self._trip_driver[self._rows], count)
        loose, loose_offsets = _grouped(self._owner_driver[self._between.owner], count)
        rows = self._rows[rows]
        sizes = ragged.offsets_from(trips.fix_counts[rows])[row_offsets] + loose_offsets
        for first, last in spill.releasing(ragged.batches(sizes, _BATCH_FIXES)):
            some = rows[row_offsets[first] : row_offsets[last]]
            fixes = loose[loose_offsets[first] : loose_offsets[last]]
            for zone in zones[first:last].unique(maintain_order=True):
                there = (zones == zone).to_numpy()
                logs = self._merge(
                    some[there[self._trip_driver[some]]],
                    fixes[there[self._owner_driver[self._between.owner[fixes]]]],
                    zone,
                )
                if len(logs.time):
                    yield logs

    def _zones(self) -> pl.Series:
        """The zone in which most of each driver's trips start, so that their days never overlap."""
        zones = pl.repeat(self.trips.timezone, len(self.drivers), eager=True)
        if self.trips.zones is None:
            return zones
        each = pl.DataFrame({"driver": self._trip_driver, "zone": self.trips.zones.cast(pl.String)})
        main = each.group_by("driver").agg(pl.col("zone").mode().min()).sort("driver")
        return zones.scatter(main["driver"], main["zone"])

    def _merge(self, rows: Ints, loose: Ints, timezone: str) -> Logs:
        """Put whole trips and single fixes in order of their first times."""
        trips, between = self.trips, self._between
        loose = loose[np.isfinite(between.time[loose])]
        _, fixes = ragged.take(trips.offsets, rows)
        lon, lat, time = (
            np.append(getattr(trips, name)[fixes], getattr(between, name)[loose])
            for name in ("lon", "lat", "time")
        )
        accuracy_m = trips.fix_values.get("accuracy_m")
        if accuracy_m is not None:
            accuracy_m = np.append(accuracy_m[fixes], np.full(len(loose), np.nan))
        counts = np.append(trips.fix_counts[rows], np.ones(len(loose), int))
        trip = np.append(rows, np.full(len(loose), -1))
        driver = np.append(self._trip_driver[rows], self._owner_driver[between.owner[loose]])
        starts = ragged.offsets_from(counts)[:-1]
        order = np.lexsort((time[starts + counts - 1], time[starts], driver))
        # A row that lacks its id in the middle of a trip adds nothing to that trip's own fixes.
        ends = pl.DataFrame({"s": time[starts + counts - 1][order], "driver": driver[order]})
        reached = ends.select(pl.col("s").cum_max().over("driver")).to_series().to_numpy()
        order = order[(trip[order] >= 0) | (time[starts[order]] >= reached)]
        _, fixes = ragged.spans(starts[order], counts[order])
        driver, trip = (np.repeat(one[order], counts[order]) for one in (driver, trip))
        time = time[fixes]
        opens = (np.diff(driver, prepend=-1) != 0) | (np.diff(time, prepend=-np.inf) < 0)
        offsets = np.append(np.flatnonzero(opens), len(time))
        accuracy_m = None if accuracy_m is None else accuracy_m[fixes]
        return Logs(offsets, lon[fixes], lat[fixes], time, driver, trip, timezone, accuracy_m)

    def labelled(self, table: pl.DataFrame) -> pl.DataFrame:
        """A table with names in place of the numbers in any `driver` column, and sorted by them."""
        if "driver" in table.columns:
            table = table.with_columns(driver=self.drivers.gather(table["driver"]))
            table = table.sort("driver", nulls_last=True, maintain_order=True)
        return table.with_columns(simulated=True) if self.trips.simulated else table


def between_trips(trips: Trips) -> Trips:
    """Where the fixes between trips lie, to read a map around: a trip for each small square."""
    between, squares = trips.reading.between or _nothing_between(trips), np.empty(0, complex)
    for rows in spill.chunks(len(between.lon)):
        places = between.lon[rows] + 1j * between.lat[rows]
        squares = np.union1d(squares, np.round(places * _SQUARES_PER_DEGREE))
    squares, numbers = squares / _SQUARES_PER_DEGREE, np.arange(len(squares) + 1)
    table, zeros = pl.DataFrame({"trip_id": numbers[1:]}), np.zeros(len(squares))
    return Trips(table, numbers, squares.real, squares.imag, zeros, zeros, trips.timezone)


def _drivers(trips: Trips) -> pl.Series:
    unknown = pl.repeat(None, len(trips), eager=True).alias("driver")
    return trips.table.get_column("driver", default=unknown)


def _nothing_between(trips: Trips) -> BetweenTrips:
    owners = pl.DataFrame({"driver": [None], "file": [""]})
    none, zeros = np.empty(0), np.zeros(len(trips), int)
    return BetweenTrips(none, none, none, zeros[:0], owners, zeros)


def _grouped(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """The positions in order of their keys, and each key's offsets among them."""
    return np.argsort(keys, kind="stable"), ragged.offsets_from(np.bincount(keys, minlength=count))
