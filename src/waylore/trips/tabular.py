"""Any table, batch by batch, to rows: a row per fix, or a row per line."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore.errors import InputError
from waylore.trips.columns import find_roles, occupancy, plain, words
from waylore.trips.crowds import refuse_crowd
from waylore.trips.ids import read_ids, refuse_rounded
from waylore.trips.options import Options
from waylore.trips.pairs import END_ROLES, half_of
from waylore.trips.plans import departure_keys, in_driving_order
from waylore.trips.positions import Placer, from_nmea, hemisphere_signs, read_coordinates
from waylore.trips.rows import Fixes, Rows
from waylore.trips.shapes import Vertices, read_shapes
from waylore.trips.times import (
    Kind,
    as_durations,
    has_other_epoch,
    is_since_midnight,
    join_date,
    join_parts,
    kind_of,
    read_times,
)
from waylore.trips.zones import with_header_zone

PORTO_INTERVAL_S = 15
_ID_ROLES = ("trip_id", "plain_id", "driver", "vehicle")


def read_table(
    batches: Iterable[pl.DataFrame], file: str, crs: str | None, options: Options, rows: Rows
) -> None:
    """Add a table's rows. `crs` is the coordinate system that the file itself states."""
    table = None
    for batch in batches:
        if len(batch):
            if any(dtype in (pl.Categorical, pl.Enum) for dtype in batch.dtypes):
                batch = batch.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
            batch = join_parts(batch)
            table = table or _Table(batch, file, crs, options, rows)
            table.add(batch)
    if table:
        table.check()


class _Table:
    """One table's layout, worked out from its first batch."""

    def __init__(
        self, sample: pl.DataFrame, file: str, crs: str | None, options: Options, rows: Rows
    ) -> None:
        self.file, self.options, self.rows, self.account = file, options, rows, rows.account
        self.roles = find_roles(sample, options.columns, file)
        crs = options.crs or (crs if "geometry" in self.roles else None)
        self.placer = Placer(file, crs, options.datum, rows.account)
        self.nmea = crs is None and "lat" in self.roles and self._is_nmea(sample)
        self.time_role = next((role for role in ("time", "departure") if role in self.roles), None)
        self.since_midnight = self.roles.keys() >= {"date", "time"} and is_since_midnight(
            sample[self.roles["time"]]
        )
        named = self.roles.keys() | options.columns.keys()
        self.may_be_crowd = self.time_role == "time" and named.isdisjoint(_ID_ROLES)
        self.kind: Kind | None = None
        self.lines_read = 0
        self.last_leaves: int | None = None
        self.position_example: str | None = None
        self.has_positions = False

    def add(self, batch: pl.DataFrame) -> None:
        keys = [self.roles[role] for role in _ID_ROLES if role in self.roles]
        if self.time_role != "time" and "lon" in self.roles:
            batch = in_driving_order(batch, keys, self.account)
        vertices = self._vertices(batch)
        if not self.has_positions:
            self.has_positions = bool(np.isfinite(vertices.x + vertices.y).any())
            names = map(self.roles.get, ("lon", "lat", "geometry", *END_ROLES))
            cells = batch.select(list(dict.fromkeys(filter(None, names))))
            self.position_example = str(cells.row(-1, named=True))[1:-1][:100]
        if vertices.counts is not None:
            self._add_lines(batch, vertices)
            return
        labels = self._times(batch).with_columns(self._labels(batch))
        if self.time_role == "departure":
            leaves = departure_keys(labels)
            if "trip_id" not in labels.columns:  # each departure opens a route
                leaves = leaves.forward_fill().fill_null(pl.lit(self.last_leaves, pl.UInt64))
                self.last_leaves = leaves[-1]
            labels = labels.with_columns(leaves)
        placed = *self.placer.place(vertices.x, vertices.y), labels["time"].to_numpy()
        if self.may_be_crowd:
            self.may_be_crowd, unused = False, batch.drop(self.roles.values())
            refuse_crowd(Fixes(*placed, np.arange(len(batch))), labels["date"], unused, self.file)
        self.rows.add(
            *placed,
            labels.drop("time"),
            file=self.file,
            log=None if "trip_id" in labels.columns else "",
            plain_id="plain_id" in self.roles,
            planned=self.time_role == "departure",
        )

    def check(self) -> None:
        self.placer.check()
        if not self.has_positions:
            self.account.note("no positions", f"{self.file} ({self.position_example})")
        used = (f"{role.replace('plain_', '')} = {name}" for role, name in self.roles.items())
        self.account.note("columns", ", ".join(used))

    def _add_lines(self, batch: pl.DataFrame, vertices: Vertices) -> None:
        """Each line is a trip. Its time is its departure, unless it has one for every vertex."""
        assert vertices.counts is not None
        slots = np.maximum(vertices.counts, 1)
        offsets = ragged.offsets_from(slots)
        line = ragged.owners(offsets)
        numbers = pl.Series("part", np.arange(len(batch)) + self.lines_read + 1)
        self.lines_read += len(batch)
        labels = pl.DataFrame(self._line_labels(batch, numbers))
        times = self._times(batch).with_columns(planned=True)
        if self._is_porto():
            # Where fixes are missing, nobody knows which: the times cannot be counted off.
            gappy = [occupancy(cells) for cells in batch if plain(cells.name) == "missingdata"]
            times = times.with_columns(planned=gappy[0].fill_null(False) if gappy else False)
            times = times.with_columns(pl.col("planned") | pl.Series(vertices.counts == 0))[line]
            counted = pl.Series((np.arange(len(line)) - offsets[line]) * PORTO_INTERVAL_S)
            times = times.with_columns(pl.col("time") + counted * ~pl.col("planned"))
            labels = labels.with_columns(numbers)
            self.account.note("layout", f"Kaggle Porto, fixes {PORTO_INTERVAL_S} s apart")
        else:
            times = self._with_vertex_times(batch, pl.Series(slots), times[line])
        keep = np.ones(len(line), np.bool_)
        if vertices.loose_points is not None:
            keep[offsets[vertices.loose_points]] = False
            self.account.tally("not fixes", "points among lines", len(vertices.loose_points))
        labels = labels[line].hstack(times).filter(keep)
        is_row = (vertices.counts > 0)[line[keep]]
        lon, lat = self.placer.place(vertices.x[keep], vertices.y[keep], is_row)
        self.rows.add(lon, lat, labels["time"].to_numpy(), labels.drop("time"), file=self.file)

    def _is_porto(self) -> bool:
        names = [plain(self.roles.get(role, "")) for role in ("geometry", "time")]
        return names == ["polyline", "timestamp"]

    def _line_labels(self, batch: pl.DataFrame, numbers: pl.Series) -> list[pl.Series]:
        if "trip_id" not in self.roles and "trip_id" not in self.options.columns:
            for usual in ("id", "name", "fid", "ogcfid"):
                for cells in batch:
                    if plain(cells.name) == usual and not cells.has_nulls():
                        self.roles.setdefault("trip_id", cells.name)
            self.roles.pop("plain_id", None)
        labels = {cells.name: cells for cells in self._labels(batch)}
        if plain(self.roles.get("trip_id", "name")) == "name":  # names need not be unique
            labels["part"] = numbers
        return list(({"trip_id": numbers.alias("trip_id")} | labels).values())

    def _with_vertex_times(
        self, batch: pl.DataFrame, slots: pl.Series, departures: pl.DataFrame
    ) -> pl.DataFrame:
        """Use a list of times, as GPX converters write, for lines that have one per vertex."""
        for cells in batch:
            name = plain(cells.name)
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
            if kind := kind_of(flat):
                found = self._zoned(read_times(flat, kind), cells.name).with_columns(planned=False)
                at = np.flatnonzero(np.repeat(fits.to_numpy(), slots.to_numpy()))
                return pl.DataFrame([c.scatter(at, found[c.name]) for c in departures])
        return departures

    def _vertices(self, batch: pl.DataFrame) -> Vertices:
        if "geometry" in self.roles:
            return read_shapes(batch[self.roles["geometry"]], self.file)
        if "lon" not in self.roles:
            ends = np.stack([self._axis(batch, role) for role in END_ROLES], axis=1)
            return Vertices(ends[:, ::2].ravel(), ends[:, 1::2].ravel(), np.full(len(batch), 2))
        x, y = self._axis(batch, "lon"), self._axis(batch, "lat")
        return Vertices(from_nmea(x), from_nmea(y)) if self.nmea else Vertices(x, y)

    def _axis(self, batch: pl.DataFrame, role: str) -> Floats:
        name, axis = self.roles[role], role[-3:]
        shared = self.roles[f"{role[:-3]}lon"] == self.roles[f"{role[:-3]}lat"]
        cells = half_of(batch[name], axis) if shared else batch[name]
        if cells.dtype.is_nested():
            raise InputError(f"Column {name!r} of {self.file} holds lists; give a row per fix.")
        values = read_coordinates(cells, axis)
        if plain(name).endswith(("e6", "e7")):
            values = values / 10 ** int(plain(name)[-1])
        if letters := self.roles.get(f"{axis}_hemisphere"):
            values = np.abs(values) * hemisphere_signs(batch[letters], axis).to_numpy()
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

    def _labels(self, batch: pl.DataFrame) -> list[pl.Series]:
        labels = []
        for role in (*_ID_ROLES, "mode"):
            if role in self.roles:
                cells = read_ids(batch[self.roles[role]], self.file)
                labels.append(cells.alias("trip_id" if role == "plain_id" else role))
        if "occupied" in self.roles:
            labels.append((~occupancy(batch[self.roles["occupied"]])).alias("vacant"))
        return labels

    def _time_cells(self, batch: pl.DataFrame) -> pl.Series | None:
        if self.time_role is None or batch[self.roles[self.time_role]].dtype.is_nested():
            return None
        cells = batch[self.roles[self.time_role]]
        if cells.dtype == pl.String:
            refuse_rounded(cells, self.file)
        if self.since_midnight:
            cells = as_durations(cells)
        if "half" in self.roles:
            cells = cells.cast(pl.String) + " " + batch[self.roles["half"]]
        return join_date(batch[self.roles["date"]], cells) if "date" in self.roles else cells

    def _times(self, batch: pl.DataFrame) -> pl.DataFrame:
        cells = self._time_cells(batch)
        if cells is None or cells.null_count() == len(batch):
            return read_times(pl.repeat(None, len(batch), dtype=pl.Float64, eager=True), "elapsed")
        self.kind = self.kind or self._time_kind(cells)
        times = read_times(cells, self.kind)
        if self.kind == "elapsed":
            if words(cells.name) & {"ms", "millis", "milliseconds"}:
                times = times.with_columns(pl.col("time") / 1000)
            if self.time_role == "time" and "departure" in self.roles:
                cells, elapsed_s = batch[self.roles["departure"]], times["time"]
                times = read_times(cells, self._time_kind(cells))
                times = times.with_columns(pl.col("time") + elapsed_s)
            else:
                self.account.warn(
                    "times", f"{cells.name!r} has no dates, so its times count from 1 January 1970"
                )
        elif self.time_role == "departure":
            unread = cells.filter(times["time"].is_null()).drop_nulls().cast(pl.String)
            if len(unread := read_ids(unread, self.file).drop_nulls()):
                self.account.warn("times", f"some departures, such as {unread[0]!r}, are no times")
        if "zone" in self.roles:
            said = read_ids(batch[self.roles["zone"]].cast(pl.String), self.file)
            times = times.with_columns(pl.col("zone").fill_null(said.str.to_uppercase()))
        return self._zoned(times, cells.name)

    def _zoned(self, times: pl.DataFrame, name: str) -> pl.DataFrame:
        header = f"{name} {self.roles.get('date', '')}"
        return times if self.options.timezone else with_header_zone(times, header)

    def _time_kind(self, cells: pl.Series) -> Kind:
        kind, example = kind_of(cells), cells.drop_nulls().first()
        if kind == "elapsed" and self.time_role == "departure":
            kind = "serial" if kind_of(cells.drop_nulls().head(1)) == "serial" else kind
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
            f"Write times as 2024-01-31 08:00:00, name another column with --column {role}=NAME, "
            f"or go without: --column {self.time_role}="
        )
