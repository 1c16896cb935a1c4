"""Parses any table, batch by batch: a row per fix, or a row per line."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore.errors import InputError
from waylore.trips.encoding import distinct
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers import columns, coordinates, measures
from waylore.trips.readers.columns import normalise
from waylore.trips.readers.coordinates import Vertices
from waylore.trips.readers.frames import ATTRIBUTE, TableBatches
from waylore.trips.readers.mixed_logs import check_mixed_vehicles
from waylore.trips.readers.times import (
    TimeKind,
    as_durations,
    has_other_epoch,
    is_day_fraction,
    is_hhmmss,
    join_date,
    join_parts,
    read_times,
    time_kind,
    with_header_zone,
    wrap_clocks,
)
from waylore.trips.readers.utc_offsets import check_axis_order, with_zone_column
from waylore.trips.rows import LIKELY_SEQUENCE, SEQUENCE, FixColumns, RowBuffer

_PORTO_INTERVAL_S = 15
_ID_ROLES = ("trip_id", "generic_id", "driver", "vehicle")
_SEQUENCE = ("seq", "sequence", "stopsequence", "shapeptsequence", "stoporder", "pointorder")
_AMBIGUOUS_SEQUENCE = ("order", "stop", "stopno", "point", "step")


def read_table(table: TableBatches, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append a table's rows."""
    parser = None
    for batch in table.batches:
        if len(batch):
            if any(dtype in (pl.Categorical, pl.Enum) for dtype in batch.dtypes):
                batch = batch.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
            marked = [name for name in batch.columns if name.startswith(ATTRIBUTE)]
            stated = {name[1:]: batch[name].alias(name[1:]) for name in marked}
            batch = join_parts(batch.drop(marked))
            parser = parser or _TableParser(batch, file, table.crs, options, rows)
            parser.add(batch, stated)
    if parser:
        parser.check()


def read_fixes(
    batches: Iterable[pl.DataFrame], file: str, options: ReadOptions, rows: RowBuffer
) -> None:
    """Append the fixes of a format that has a specification, so that the user names no columns.

    The columns are `lon`, `lat`, `time` or `time_utc`, `vehicle`, sensors by their usual names, and
    attributes.
    """
    unused = {role: name for role, name in options.columns.items() if not name}
    for batch in batches:
        filled = [c for c in batch if c.null_count() < len(c) or c.name in ("lon", "lat")]
        time = next((c.name for c in filled if c.name.startswith("time")), "")
        vehicle = next((c.name for c in filled if c.name == "vehicle"), "")
        named = {"lon": "lon", "lat": "lat", "time": time, "vehicle": vehicle} | unused
        table = TableBatches([pl.DataFrame(filled)])
        read_table(table, file, replace(options, columns=named), rows)


class _TableParser:
    """Parses the batches of one table, with the layout inferred from the first."""

    def __init__(
        self,
        sample: pl.DataFrame,
        file: str,
        crs: str | None,
        options: ReadOptions,
        rows: RowBuffer,
    ) -> None:
        self.file, self.options, self.rows, self.report = file, options, rows, rows.report
        self.roles = columns.find_roles(sample, options.columns, file)
        crs = options.crs or (crs if "geometry" in self.roles else None)
        self.converter = coordinates.PositionConverter(file, crs, options.datum, rows.report)
        # A destination that cannot be read drops no row, so its faults go to a log of their own.
        self.destinations = coordinates.PositionConverter(file, crs, options.datum, ReadLog())
        self.nmea = crs is None and "lat" in self.roles and self._is_nmea(sample)
        self.time_role = next((role for role in ("time", "departure") if role in self.roles), None)
        dated = self.roles.keys() >= {"date", "time"}
        self.since_midnight = dated and _is_seconds(sample[self.roles["time"]])
        self.named = self.roles.keys() | options.columns.keys()
        self.may_be_mixed = self.time_role == "time" and self.named.isdisjoint(_ID_ROLES)
        ids = [self.roles[role] for role in _ID_ROLES if role in self.roles]
        self.sequence = None
        if self.time_role != "time" and "lon" in self.roles and ids:
            ids += [self.roles["departure"]] if self.time_role else []
            self.sequence = _sequence_column(sample.drop(self.roles.values()), sample[ids])
        self.has_ends = "origin_lon" in self.roles
        self.measures: dict[str, str] | None = None
        self.kind: TimeKind | None = None
        self.lines_read = 0
        self.last_route: int | None = None
        self.position_example: str | None = None
        self.has_positions = False

    def add(self, batch: pl.DataFrame, stated: dict[str, pl.Series]) -> None:
        """`stated` are the attributes that the file's own reader gives for each row."""
        if self.named & {"driver", "vehicle"}:  # a column says more than a sheet's name
            stated.pop("vehicle", None)
        vertices = self._vertices(batch)
        if not self.has_positions:
            self.has_positions = bool(np.isfinite(vertices.x + vertices.y).any())
            names = map(self.roles.get, ("lon", "lat", "geometry", *columns.END_ROLES))
            cells = batch.select(list(dict.fromkeys(filter(None, names))))
            self.position_example = str(cells.row(-1, named=True))[1:-1][:100]
            self._check_axes(batch, vertices)
        if vertices.counts is not None:
            self._add_lines(batch, vertices, stated)
            return
        attrs = self._times(batch, vertices.x, vertices.y).with_columns(self._attrs(batch))
        attrs = attrs.with_columns(self._run_attrs(batch))
        if self.time_role == "departure":
            # A hash of the departure as written, before its date and zone are resolved.
            when = attrs.select(pl.concat_str("time", pl.col("date").fill_null(""))).to_series()
            route_key = when.hash().set(when.is_null(), None).alias("route_key")
            if "trip_id" not in attrs.columns:  # each departure starts a route
                route_key = route_key.forward_fill().fill_null(pl.lit(self.last_route, pl.UInt64))
                self.last_route = route_key[-1]
            attrs = attrs.with_columns(route_key)
        values = self._values(batch)
        if self.time_role == "departure" and (others := self._other_columns(batch)):
            route, _ = distinct(attrs.drop("time"))
            attrs = attrs.with_columns(self.rows.user_columns.add(others, route))
        speeds = self.roles.get("speed_mps", "")
        placed = *self.converter.convert(vertices.x, vertices.y), attrs["time"].to_numpy()
        if self.may_be_mixed:
            self.may_be_mixed, unused = False, batch.drop(self.roles.values())
            fixes = FixColumns(*placed, np.arange(len(batch)))
            check_mixed_vehicles(fixes, attrs["date"], unused, stated.get("file", self.file))
        shared: dict[str, Any] = {
            "file": self.file,
            "speed_unit": measures.stated_unit("speed_mps", speeds),
            "listed": self.time_role == "departure",
            "log": None if "trip_id" in attrs.columns else "",
            "generic_id": "generic_id" in self.roles,
            "planned": self.time_role == "departure",
        }
        shared = {name: value for name, value in shared.items() if name not in stated}
        self.rows.add(*placed, attrs.drop("time").with_columns(**stated), values, **shared)

    def _check_axes(self, batch: pl.DataFrame, vertices: Vertices) -> None:
        name = self.roles.get("geometry")
        if name and batch[name].dtype == pl.String and vertices.counts is None and self.time_role:
            times = batch[self.roles[self.time_role]]
            check_axis_order(vertices.x, vertices.y, times, name, self.file)

    def _run_attrs(self, batch: pl.DataFrame) -> list[pl.Series]:
        """What tells apart the runs of one trip id."""
        found = []
        for role, key in (("day", "day"), ("service_date", "service_day")):
            if role in self.roles:
                cells = batch[self.roles[role]].cast(pl.String).str.strip_chars()
                cells = cells.str.replace(r"[T :]00:00.*", "")
                if "service_start" in self.roles:
                    start = batch[self.roles["service_start"]].cast(pl.String)
                    cells = (cells + " " + start).fill_null(cells)
                found.append(cells.alias(key))
        return found

    def _values(self, batch: pl.DataFrame) -> dict[str, Floats]:
        """The optional columns of a row per point."""
        given = self.options.columns
        if self.measures is None:
            sensors = () if self.time_role == "departure" else measures.SENSOR_ROLES
            waits = ("wait_s",) if self.time_role == "departure" or given.get("wait_s") else ()
            unused = batch.drop(self.roles.values())
            self.measures = measures.measure_roles(unused, (*sensors, *waits), given)
            self.roles |= self.measures
        values = {
            role: measures.read_waits(batch[name], role in given, self.file)
            if role == "wait_s"
            else measures.read_sensor(role, batch[name])
            for role, name in self.measures.items()
        }
        if self.sequence:
            values[self.sequence[1]] = coordinates.read_coordinates(batch[self.sequence[0]], None)
        if "destination_lon" in self.roles:
            x, y = (self._axis(batch, f"destination_{axis}") for axis in ("lon", "lat"))
            values["destination_lon"], values["destination_lat"] = self.destinations.convert(x, y)
        return values

    def _other_columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        """The columns of planned routes that `Trips` would not otherwise hold."""
        idle = ("occupied", "vehicle") if "driver" in self.roles else ("occupied",)
        used = {name for role, name in self.roles.items() if role not in idle}
        made_up = ("fid", "ogcfid") if "geometry" in self.roles else ()  # GDAL's row numbers
        return [c for c in batch if c.name not in used and normalise(c.name) not in made_up]

    def check(self) -> None:
        self.converter.check()
        if not self.has_positions:
            self.report.note("no positions", f"{self.file} ({self.position_example})")
        used = (f"{role.replace('generic_', '')} = {name}" for role, name in self.roles.items())
        used = (text for text in used if not text.startswith("day = "))
        self.report.note("columns", ", ".join(used))

    def _add_lines(
        self, batch: pl.DataFrame, vertices: Vertices, stated: dict[str, pl.Series]
    ) -> None:
        """Each line is a trip. Its time is its departure, unless it has one for every vertex."""
        assert vertices.counts is not None
        slots = np.maximum(vertices.counts, 1)
        offsets = ragged.offsets_from(slots)
        line = ragged.owners(offsets)
        numbers = pl.Series("part", np.arange(len(batch)) + self.lines_read + 1)
        self.lines_read += len(batch)
        if not self.has_ends:
            self.roles = {r: name for r, name in self.roles.items() if r not in columns.END_ROLES}
        attrs = pl.DataFrame(self._line_attrs(batch, numbers)).with_columns(**stated)
        listed = False
        starts = vertices.x[offsets[:-1]], vertices.y[offsets[:-1]]
        times = self._times(batch, *starts).with_columns(planned=True)
        names = [normalise(self.roles.get(role, "")) for role in ("geometry", "time")]
        if names == ["polyline", "timestamp"] and not self._is_encoded(batch):  # Porto's taxis
            # The file does not say which fixes are missing, so such a trip's times are unknown.
            gappy = [columns.occupancy(c) for c in batch if normalise(c.name) == "missingdata"]
            times = times.with_columns(planned=gappy[0].fill_null(False) if gappy else False)
            times = times.with_columns(pl.col("planned") | pl.Series(vertices.counts == 0))[line]
            counted = pl.Series((np.arange(len(line)) - offsets[line]) * _PORTO_INTERVAL_S)
            times = times.with_columns(pl.col("time") + counted * ~pl.col("planned"))
            attrs = attrs.with_columns(numbers)
            self.report.note("layout", f"Kaggle Porto, fixes {_PORTO_INTERVAL_S} s apart")
        else:
            times = self._with_vertex_times(batch, pl.Series(slots), times[line])
            listed = self.has_ends or (self.time_role is not None and times["planned"].all())
        if listed:
            attrs = attrs.with_columns(self.rows.user_columns.add(self._other_columns(batch)))
        keep = np.ones(len(line), np.bool_)
        if vertices.lone_points is not None:
            keep[offsets[vertices.lone_points]] = False
            self.report.tally("not fixes", "points among lines", len(vertices.lone_points))
        attrs = attrs[line].hstack(times).filter(keep)
        is_row = (vertices.counts > 0)[line[keep]]
        lon, lat = self.converter.convert(vertices.x[keep], vertices.y[keep], is_row)
        time = attrs["time"].to_numpy()
        self.rows.add(lon, lat, time, attrs.drop("time"), file=self.file, listed=listed)

    def _is_encoded(self, batch: pl.DataFrame) -> bool:
        cells = batch[self.roles["geometry"]]
        return cells.dtype == pl.String and coordinates.is_encoded_polyline(cells)

    def _line_attrs(self, batch: pl.DataFrame, numbers: pl.Series) -> list[pl.Series]:
        if "trip_id" not in self.roles and "trip_id" not in self.options.columns:
            for usual in ("id", "name", "fid", "ogcfid"):
                for cells in batch:
                    if normalise(cells.name) == usual and not cells.has_nulls():
                        self.roles.setdefault("trip_id", cells.name)
            self.roles.pop("generic_id", None)
        attrs = {cells.name: cells for cells in self._attrs(batch)}
        if normalise(self.roles.get("trip_id", "name")) == "name":  # names need not be unique
            attrs["part"] = numbers
        if self.has_ends and "trip_id" in attrs:  # each row is a route, whatever its id
            ids = attrs.pop("trip_id")
            if ids.has_nulls():
                ids = ids.cast(pl.String).fill_null("row " + numbers.cast(pl.String))
            attrs |= {"row_id": ids.alias("row_id"), "part": numbers}
        return list(({"trip_id": numbers.alias("trip_id")} | attrs).values())

    def _with_vertex_times(
        self, batch: pl.DataFrame, slots: pl.Series, departures: pl.DataFrame
    ) -> pl.DataFrame:
        """Use a list of times, as GPX converters write, for lines that have one per vertex."""
        for cells in batch:
            name = normalise(cells.name)
            if name == "coordinateproperties" and cells.dtype == pl.String:
                cells = cells.str.json_path_match("$.times")
            elif name not in ("coordtimes", "times", "timestamps", "time"):
                continue
            if cells.dtype == pl.String:
                cells = cells.str.extract_all(r'[^\[\]",\s][^\[\]",]*')
            if cells.dtype != pl.List:
                continue
            fits = ((cells.list.len() == slots) & (slots > 1)).fill_null(False)
            flat = cells.filter(fits).explode()
            if kind := time_kind(flat):
                found = self._zoned(read_times(flat, kind), cells.name).with_columns(planned=False)
                at = np.flatnonzero(np.repeat(fits.to_numpy(), slots.to_numpy()))
                return pl.DataFrame([c.scatter(at, found[c.name]) for c in departures])
        return departures

    def _vertices(self, batch: pl.DataFrame) -> Vertices:
        if "geometry" in self.roles:
            return coordinates.read_shapes(batch[self.roles["geometry"]], self.file, self.report)
        if "lon" not in self.roles:
            ends = np.stack([self._axis(batch, role) for role in columns.END_ROLES], axis=1)
            return Vertices(ends[:, ::2].ravel(), ends[:, 1::2].ravel(), np.full(len(batch), 2))
        x, y = self._axis(batch, "lon"), self._axis(batch, "lat")
        if self.nmea:
            x, y = coordinates.from_nmea(x), coordinates.from_nmea(y)
        return Vertices(x, y)

    def _axis(self, batch: pl.DataFrame, role: str) -> Floats:
        name, axis = self.roles[role], role[-3:]
        shared = self.roles[f"{role[:-3]}lon"] == self.roles[f"{role[:-3]}lat"]
        given = self.options.columns if role == axis else {}
        cells = columns.split_pair(batch[name], axis, given) if shared else batch[name]
        if cells.dtype.is_nested():
            raise InputError(f"Column {name!r} of {self.file} holds lists; give a row per fix.")
        values = coordinates.read_coordinates(cells, axis)
        if normalise(name).endswith(("e6", "e7")):
            values = values / 10 ** int(normalise(name)[-1])
        if letters := self.roles.get(f"{axis}_hemisphere"):
            values = np.abs(values) * coordinates.hemisphere_signs(batch[letters], axis).to_numpy()
        return values

    def _is_nmea(self, sample: pl.DataFrame) -> bool:
        """Whether coordinates with hemisphere letters are too large to be degrees."""
        head = sample.head(1000)
        cells = head[self.roles["lat"]]
        lettered = cells.dtype == pl.String and cells.str.contains("[NS]").any()
        if not lettered and "lat_hemisphere" not in self.roles:
            return False
        size = np.abs(self._axis(head, "lat"))
        return bool(((size > 180) & (size <= 9000)).sum() > (size > 0).sum() / 2)

    def _attrs(self, batch: pl.DataFrame) -> list[pl.Series]:
        attrs = []
        for role in (*_ID_ROLES, "mode"):
            if role in self.roles:
                cells = columns.read_ids(batch[self.roles[role]], self.file)
                attrs.append(cells.alias("trip_id" if role == "generic_id" else role))
        if "occupied" in self.roles:
            attrs.append((~columns.occupancy(batch[self.roles["occupied"]])).alias("vacant"))
        return attrs

    def _time_cells(self, batch: pl.DataFrame) -> tuple[pl.Series | None, pl.Series | float]:
        """The times as written, joined to their dates; and seconds to add if past midnight."""
        if self.time_role is None or batch[self.roles[self.time_role]].dtype.is_nested():
            return None, 0
        cells = batch[self.roles[self.time_role]]
        if cells.dtype == pl.String:
            columns.refuse_rounded(cells, self.file)
        if self.since_midnight:
            cells = as_durations(cells)
        if "half" in self.roles:
            cells = cells.cast(pl.String) + " " + batch[self.roles["half"]]
        if "date" not in self.roles:
            return cells, 0
        cells, later_s = wrap_clocks(cells)
        return join_date(batch[self.roles["date"]], cells), later_s

    def _times(self, batch: pl.DataFrame, x: Floats, y: Floats) -> pl.DataFrame:
        times = self._times_or_now(batch)
        if "zone" not in self.roles or self.options.timezone or not times["naive"].any():
            return times
        said = columns.read_ids(batch[self.roles["zone"]].cast(pl.String), self.file)
        return with_zone_column(times, said, x, y)

    def _times_or_now(self, batch: pl.DataFrame) -> pl.DataFrame:
        name = self.roles.get(self.time_role or "")
        departs = self.time_role == "departure" or "lon" not in self.roles
        if not (departs and name and batch[name].dtype == pl.String):
            return self._written_times(batch)
        if not (now := columns.is_now(batch[name])).any():
            return self._written_times(batch)
        times = self._written_times(batch.with_columns(batch[name].set(now, None)))
        instant = {"time": self.rows.now_s, "naive": False, "zone": None, "date": None}
        return times.with_columns(
            pl.when(now).then(value).otherwise(key).alias(key) for key, value in instant.items()
        )

    def _written_times(self, batch: pl.DataFrame) -> pl.DataFrame:
        cells, later_s = self._time_cells(batch)
        if cells is None or cells.null_count() == len(batch):
            return read_times(pl.repeat(None, len(batch), dtype=pl.Float64, eager=True), "elapsed")
        self.kind = self.kind or self._time_kind(cells)
        times = read_times(cells, self.kind)
        if "date" in self.roles:
            times = times.with_columns(times["time"] + later_s)
        if self.kind == "elapsed":
            if columns.name_words(cells.name) & {"ms", "millis", "milliseconds"}:
                times = times.with_columns(pl.col("time") / 1000)
            if self.time_role == "time" and "departure" in self.roles:
                cells, elapsed_s = batch[self.roles["departure"]], times["time"]
                times = read_times(cells, self._time_kind(cells))
                times = times.with_columns(pl.col("time") + elapsed_s)
            else:
                self.report.warn(
                    "times", f"{cells.name!r} has no dates, so its times count from 1 January 1970"
                )
        elif self.time_role == "departure":
            unread = cells.filter(times["time"].is_null()).drop_nulls().cast(pl.String)
            if len(unread := columns.read_ids(unread, self.file).drop_nulls()):
                self.report.warn("times", f"some departures, such as {unread[0]!r}, are unreadable")
        return self._zoned(times, cells.name)

    def _zoned(self, times: pl.DataFrame, name: str) -> pl.DataFrame:
        header = f"{name} {self.roles.get('date', '')}"
        return times if self.options.timezone else with_header_zone(times, header)

    def _time_kind(self, cells: pl.Series) -> TimeKind:
        kind, example = time_kind(cells), cells.drop_nulls().first()
        if kind == "elapsed" and self.time_role == "departure":
            kind = "serial" if time_kind(cells.drop_nulls().head(1)) == "serial" else kind
        if kind == "epoch" and has_other_epoch(cells):
            raise InputError(
                f"Column {cells.name!r} of {self.file} holds {example!s}, which is not in this "
                "century if it counts from 1970. If it counts from another date, as Apple's and "
                ".NET's times do, or is that old, write times as 2024-01-31 08:00:00."
            )
        if kind not in (None, "clock", "date"):
            return kind
        lack = {None: "is not a time", "clock": "has no date", "date": "has no time of day"}[kind]
        role = "date" if kind == "clock" and "date" not in self.roles else self.time_role
        raise InputError(
            f"Column {cells.name!r} of {self.file} holds {str(example)[:40]!r}, which {lack}. "
            f"Write times as 2024-01-31 08:00:00, "
            f'pass `columns={{"{role}": NAME}}` to use another column, '
            f'or `columns={{"{self.time_role}": ""}}` to use none.'
        )


def _is_seconds(cells: pl.Series) -> bool:
    """Whether the times of day beside a date are seconds since its midnight."""
    if cells.dtype == pl.Duration or time_kind(cells) != "elapsed":
        return False
    return not is_hhmmss(cells) and not is_day_fraction(cells)


def _sequence_column(unused: pl.DataFrame, ids: pl.DataFrame) -> tuple[str, str] | None:
    """The column that numbers each route's points, and the key of its values."""
    for key, names in ((SEQUENCE, _SEQUENCE), (LIKELY_SEQUENCE, _AMBIGUOUS_SEQUENCE)):
        for cells in unused:
            if normalise(cells.name) not in names or cells.dtype.is_nested():
                continue
            numbers = cells.cast(pl.Float64, strict=False)
            repeats = ids.hstack([numbers]).n_unique() < len(numbers)
            if not numbers.has_nulls() and (key == SEQUENCE or not repeats):
                return cells.name, key
    return None
