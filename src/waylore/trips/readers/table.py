"""Parses any table, batch by batch: a row per fix, or a row per line."""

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
from waylore.trips.readers.frames import TableBatches
from waylore.trips.readers.mixed_logs import check_mixed_vehicles
from waylore.trips.readers.times import (
    TimeKind,
    as_durations,
    has_other_epoch,
    is_since_midnight,
    join_date,
    join_parts,
    read_times,
    time_kind,
    with_header_zone,
)
from waylore.trips.rows import FixColumns, RowBuffer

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
            batch = join_parts(batch)
            parser = parser or _TableParser(batch, file, table.crs, options, rows)
            parser.add(batch)
    if parser:
        parser.check()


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
        self.since_midnight = dated and is_since_midnight(sample[self.roles["time"]])
        named = self.roles.keys() | options.columns.keys()
        self.may_be_mixed = self.time_role == "time" and named.isdisjoint(_ID_ROLES)
        self.has_ends = "origin_lon" in self.roles
        self.measures: dict[str, str] | None = None
        self.kind: TimeKind | None = None
        self.lines_read = 0
        self.last_route: int | None = None
        self.position_example: str | None = None
        self.has_positions = False

    def add(self, batch: pl.DataFrame) -> None:
        keys = [self.roles[role] for role in _ID_ROLES if role in self.roles]
        if self.time_role != "time" and "lon" in self.roles:
            batch = _in_driving_order(batch, keys, self.report)
        vertices = self._vertices(batch)
        if not self.has_positions:
            self.has_positions = bool(np.isfinite(vertices.x + vertices.y).any())
            names = map(self.roles.get, ("lon", "lat", "geometry", *columns.END_ROLES))
            cells = batch.select(list(dict.fromkeys(filter(None, names))))
            self.position_example = str(cells.row(-1, named=True))[1:-1][:100]
        if vertices.counts is not None:
            self._add_lines(batch, vertices)
            return
        attrs = self._times(batch).with_columns(self._attrs(batch))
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
            check_mixed_vehicles(fixes, attrs["date"], unused, self.file)
        self.rows.add(
            *placed,
            attrs.drop("time"),
            values,
            file=self.file,
            speed_unit=measures.stated_unit("speed_mps", speeds),
            listed=self.time_role == "departure",
            log=None if "trip_id" in attrs.columns else "",
            generic_id="generic_id" in self.roles,
            planned=self.time_role == "departure",
        )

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
        self.report.note("columns", ", ".join(used))

    def _add_lines(self, batch: pl.DataFrame, vertices: Vertices) -> None:
        """Each line is a trip. Its time is its departure, unless it has one for every vertex."""
        assert vertices.counts is not None
        slots = np.maximum(vertices.counts, 1)
        offsets = ragged.offsets_from(slots)
        line = ragged.owners(offsets)
        numbers = pl.Series("part", np.arange(len(batch)) + self.lines_read + 1)
        self.lines_read += len(batch)
        if not self.has_ends:
            self.roles = {r: name for r, name in self.roles.items() if r not in columns.END_ROLES}
        attrs = pl.DataFrame(self._line_attrs(batch, numbers))
        listed = False
        times = self._times(batch).with_columns(planned=True)
        names = [normalise(self.roles.get(role, "")) for role in ("geometry", "time")]
        if names == ["polyline", "timestamp"]:  # Kaggle's Porto taxis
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
            return coordinates.read_shapes(batch[self.roles["geometry"]], self.file)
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
        cells = columns.split_pair(batch[name], axis) if shared else batch[name]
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

    def _time_cells(self, batch: pl.DataFrame) -> pl.Series | None:
        if self.time_role is None or batch[self.roles[self.time_role]].dtype.is_nested():
            return None
        cells = batch[self.roles[self.time_role]]
        if cells.dtype == pl.String:
            columns.refuse_rounded(cells, self.file)
        if self.since_midnight:
            cells = as_durations(cells)
        if "half" in self.roles:
            cells = cells.cast(pl.String) + " " + batch[self.roles["half"]]
        return join_date(batch[self.roles["date"]], cells) if "date" in self.roles else cells

    def _times(self, batch: pl.DataFrame) -> pl.DataFrame:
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
        cells = self._time_cells(batch)
        if cells is None or cells.null_count() == len(batch):
            return read_times(pl.repeat(None, len(batch), dtype=pl.Float64, eager=True), "elapsed")
        self.kind = self.kind or self._time_kind(cells)
        times = read_times(cells, self.kind)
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
        if "zone" in self.roles:
            said = columns.read_ids(batch[self.roles["zone"]].cast(pl.String), self.file)
            times = times.with_columns(pl.col("zone").fill_null(said.str.to_uppercase()))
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


def _in_driving_order(batch: pl.DataFrame, ids: list[str], report: ReadLog) -> pl.DataFrame:
    """Sort each route's points by the column that numbers them, if there is one."""
    for name in batch.columns if ids else []:
        if normalise(name) not in _SEQUENCE + _AMBIGUOUS_SEQUENCE or batch[name].dtype.is_nested():
            continue
        number = pl.col(name).cast(pl.Float64, strict=False)
        usable = number.is_not_null() & pl.struct(*ids, number.alias("\0")).is_unique()
        if normalise(name) in _AMBIGUOUS_SEQUENCE:  # 1, 2, 3, and not the codes of stops or orders
            usable &= (number.max() <= pl.len()).over(ids)
        if batch.select(usable.all()).item():
            report.note("order", f"points follow the column {name!r}")
            return batch.sort(pl.int_range(pl.len()).min().over(ids), number)
    return batch
