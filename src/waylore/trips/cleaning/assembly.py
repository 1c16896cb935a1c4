"""Builds `Trips` from the rows that were read, a batch of whole tracks at a time."""

from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._io import spill
from waylore.errors import InputError
from waylore.trips.cleaning import timestamps
from waylore.trips.cleaning.cutting import cut_logs, has_owner
from waylore.trips.cleaning.files import FILE_STEM, drop_copies, with_owners
from waylore.trips.cleaning.sensors import check_sensors
from waylore.trips.cleaning.sequences import sort_by_sequence
from waylore.trips.cleaning.timestamps import GPS_ERA_S, extremes, keep, steps
from waylore.trips.cleaning.tracks import group_tracks, unify_numbers, without_placeholders
from waylore.trips.cleaning.wrong_dates import mend_years
from waylore.trips.cleaning.zones import to_utc, trip_zones
from waylore.trips.clock import DAY_S, FARTHEST_S, local_zone
from waylore.trips.encoding import distinct, flags
from waylore.trips.model import PLAN_FAULT, BetweenTrips, Trips
from waylore.trips.options import ANY_ID, ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.times import read_dates
from waylore.trips.rows import BATCH_ROWS, TOP_M_S, FixColumns, RowBuffer


class _SetAside:
    """Collects the fixes that are left out for lying between trips."""

    def __init__(self) -> None:
        self._columns = [spill.Column(kind) for kind in (float, float, float, np.int32)]

    def add(self, fixes: FixColumns, chosen: Bools) -> None:
        values = fixes.lon, fixes.lat, fixes.time, fixes.code
        for column, value in zip(self._columns, values, strict=True):
            column.append(value[chosen])

    def finish(
        self, tracks: pl.DataFrame, track_of_code: Ints, track_of_trip: pl.Series
    ) -> BetweenTrips:
        known = [name for name in ("driver", "vehicle") if tracks[name].count()]
        owner, owners = distinct(tracks.select(driver=pl.coalesce(known or "driver"), file="file"))
        lon, lat, time, code = (column.array() for column in self._columns)
        for rows in spill.chunks(len(code)):
            code[rows] = owner[track_of_code[code[rows]]]
        return BetweenTrips(lon, lat, time, code, owners, owner[track_of_trip])


def assemble(rows: RowBuffer, options: ReadOptions, source: str) -> Trips:
    """Group, order, cut and name the rows of a whole source."""
    fixes, attrs = rows.finish()
    report = rows.report
    if all(np.isnan(part.lon).all() for part in fixes.parts()):
        raise _no_trips(source, report)
    _add_dates(fixes, attrs["date"], options.date_order, report)
    attrs = drop_copies(fixes, with_owners(attrs, options.owners, rows.folder), report)
    attrs = attrs.with_columns(unify_numbers(attrs[n]) for n in ("trip_id", "driver", "vehicle"))
    if not options.columns.get("trip_id"):
        attrs = attrs.with_columns(without_placeholders(fixes, attrs, report))
    local = local_zone(fixes.lon, fixes.lat)
    tracks, offsets, track_of_code = group_tracks(fixes, attrs, report)
    sort_by_sequence(fixes, offsets, report)
    aside = _SetAside()
    trips = _in_order(_find_trips(fixes, attrs, tracks, offsets, options, report, aside), tracks)
    between = aside.finish(tracks, track_of_code, trips["track"])
    others = rows.user_columns.columns(attrs["user_row"], track_of_code, trips["track"])
    del tracks, track_of_code
    if not trips["fixes"].sum():
        raise _no_trips(source, report)
    # A trip under way needs just one fix, and a place is one.
    if "destination_lon" not in fixes.values and options.columns.get("trip_id") != ANY_ID:
        _check_lone_fixes(trips, report)
    table = _name_trips(trips, attrs["file"].n_unique() > 1, report)
    fixes = fixes[: int(trips["fixes"].sum())]
    offsets = fixes.group(_owners(trips["start"].to_numpy(), trips["fixes"].to_numpy()), len(trips))
    mode, fix_mode = _modes(attrs["mode"], fixes.code, offsets, report)
    table = table if mode is None else table.with_columns(mode=mode)
    table = table.hstack([*_destinations(fixes, offsets), *others])
    table = table.hstack([trips[PLAN_FAULT]] if trips[PLAN_FAULT].count() else [])
    check_sensors(fixes, offsets, attrs, report)
    return Trips(
        table,
        offsets,
        fixes.lon,
        fixes.lat,
        fixes.time,
        trips["departure"].to_numpy(writable=True),
        local,
        replace(report.reading(), between=between),
        fix_mode=fix_mode,
        fix_values=fixes.values,
        zones=trip_zones(fixes, offsets, local),
    )


def _find_trips(
    fixes: FixColumns,
    attrs: pl.DataFrame,
    tracks: pl.DataFrame,
    offsets: Ints,
    options: ReadOptions,
    report: ReadLog,
    aside: _SetAside,
) -> pl.DataFrame:
    """Move kept fixes to the front. Returns each trip's `track`, `start`, `fixes`, `departure`."""
    naive, planned = flags(attrs["naive"]), flags(attrs["planned"])
    vacant = attrs["vacant"].cast(pl.Float32).to_numpy()
    if not (vacant == 0).any():  # a meter that never says occupied is not connected
        vacant = np.full_like(vacant, np.nan)
    found, written = [], 0
    for first, last in spill.releasing(ragged.batches(offsets, BATCH_ROWS)):
        part, bounds = fixes[offsets[first] : offsets[last]], offsets[first : last + 1]
        bounds = bounds - bounds[0]
        part.time[np.abs(part.time) > FARTHEST_S] = np.nan
        is_log = tracks["log"][first:last].is_not_null().to_numpy()
        mend_years(part, bounds, is_log, planned[part.code], report)
        if naive.any():
            to_utc(part, bounds, attrs, options.timezone, report)
        faults = _plan_faults(part, bounds, planned[part.code])
        listed = planned[part.code] | (options.columns.get("trip_id") == ANY_ID)
        stated = _stated_departures(part, bounds, planned[part.code])
        part, bounds = _clean(part, bounds, tracks[first:last], listed, report, aside)
        reruns = _reruns(part, bounds, tracks[first:last], options, report)
        _check_jumps(part, bounds, tracks[first:last], report)
        part, trips = _cut(part, bounds, tracks[first:last], vacant, reruns, options, report, aside)
        days = attrs["day"].gather(trips["code"]) if reruns.any() else pl.lit(None, pl.Categorical)
        trips = trips.with_columns(day=days).drop("code")
        departure = pl.col("departure").fill_nan(pl.lit(pl.Series(stated).gather(trips["track"])))
        moved = pl.col("track") + first, pl.col("start") + written
        found.append(trips.with_columns(*moved, departure, faults.gather(trips["track"])))
        fixes.put(written, part)
        written += len(part)
    return pl.concat(found)


def _plan_faults(fixes: FixColumns, offsets: Ints, planned: Bools) -> pl.Series:
    """For each track, why a time for it as a plan would look right and be wrong; mostly null."""
    reasons = pl.Series(
        PLAN_FAULT, [None, "a point is unreadable", "its stops have different departures"]
    )
    if not planned.any():
        return reasons.new_from_index(0, len(offsets) - 1)
    first, last = extremes(np.where(planned, fixes.time, np.nan), offsets)
    unreadable = ragged.sums(planned & np.isnan(fixes.lon), offsets) > 0
    return reasons.gather(np.select([unreadable, first < last], [1, 2], 0) * (np.diff(offsets) > 2))


def _stated_departures(fixes: FixColumns, offsets: Ints, planned: Bools) -> Floats:
    """The departure of each planned or constant-time track. Clears the planned fixes' times."""
    first, last = extremes(fixes.time, offsets)
    is_plan = ragged.sums(planned, offsets) > 0
    fixes.time[planned] = np.nan
    return np.where(is_plan | ((first == last) & (first > GPS_ERA_S)), first, np.nan)


def _clean(
    fixes: FixColumns,
    offsets: Ints,
    tracks: pl.DataFrame,
    listed: Bools,
    report: ReadLog,
    aside: _SetAside,
) -> tuple[FixColumns, Ints]:
    is_log, recorded = tracks["log"].is_not_null().to_numpy(), flags(tracks["recorded"])
    placed = ~np.isnan(fixes.lon)
    stray = np.repeat(~is_log & tracks["trip_id"].is_null().to_numpy(), np.diff(offsets))
    if (placed & stray & listed).any():  # a round or a matrix would silently lack a stop
        raise InputError("Some points have no id, though others do. Fill it in on every row.")
    report.drop("no trip id", (placed & stray).sum())
    aside.add(fixes, placed & stray)
    fixes, offsets = keep(fixes, offsets, placed & ~stray)
    fixes, offsets = timestamps.resolve_missing_times(fixes, offsets, report)
    return timestamps.sort_by_time(fixes, offsets, recorded, report)


def _cut(
    fixes: FixColumns,
    offsets: Ints,
    tracks: pl.DataFrame,
    vacant: Floats,
    reruns: Bools,
    options: ReadOptions,
    report: ReadLog,
    aside: _SetAside,
) -> tuple[FixColumns, pl.DataFrame]:
    counts = np.diff(offsets)
    track: Ints = np.flatnonzero(counts)
    starts = offsets[track]
    if options.cut and (tracks["log"].count() or reruns.any()) and len(fixes):
        opens, kept = cut_logs(fixes, offsets, tracks, vacant[fixes.code], options, report)
        opens |= reruns
        track, starts = ragged.owners(offsets)[opens & kept], np.flatnonzero(opens[kept])
        aside.add(fixes, ~kept)
        fixes = fixes[kept]
    named = tracks["trip_id"].is_not_null().to_numpy() | flags(tracks["log"] != "")
    empty = np.flatnonzero((counts == 0) & named)
    return fixes, pl.DataFrame(
        {
            "track": np.append(track, empty),
            "start": np.append(starts, np.zeros_like(empty)),
            "fixes": np.append(np.diff(starts, append=len(fixes)), np.zeros_like(empty)),
            "departure": np.append(fixes.time[starts], np.full(len(empty), np.nan)),
            "code": pl.Series(fixes.code[starts]).extend_constant(None, len(empty)),
        }
    )


def _reruns(
    fixes: FixColumns, offsets: Ints, tracks: pl.DataFrame, options: ReadOptions, report: ReadLog
) -> Bools:
    """Where trip ids begin again, if most are reused day after day and a column gives the date."""
    has_id = tracks["log"].is_null().to_numpy() & ~flags(tracks["recorded"])
    resumes: Bools = (steps(fixes.time, offsets) > DAY_S / 2) & np.repeat(has_id, np.diff(offsets))
    paused = ragged.sums(resumes, offsets) > 0
    if not paused.any() or options.columns.get("trip_id") or not options.cut:
        return np.zeros_like(resumes)
    if paused.sum() > has_id.sum() / 2 and tracks["day"].filter(paused).count() == paused.sum():
        report.note("ids", "most come back on other days, so a trip is an id and a date")
        return resumes
    advice = (
        'pause for over 12 hours. If their ids are reused, `columns={"trip_id": ""}` cuts trips '
        'at gaps and stops instead; `columns={"trip_id": NAME}` keeps each id as one trip'
    )
    if paused.sum() > max(has_id.sum() / 2, 2):
        raise InputError(f"Most trips {advice}.")
    report.warn("ids", f"some trips {advice}")
    return np.zeros_like(resumes)


def _check_jumps(fixes: FixColumns, offsets: Ints, tracks: pl.DataFrame, report: ReadLog) -> None:
    """Detect tracks that mix several vehicles because an id column was not recognised."""
    is_log, step_s = tracks["log"].is_not_null().to_numpy(), steps(fixes.time, offsets)
    unowned = ~flags(tracks["recorded"]) & ~has_owner(tracks)
    if not unowned.any() or not len(fixes):
        return
    jumping = np.append(False, fixes.jumps(TOP_M_S)) & ~np.isnan(step_s)
    mixed = unowned & (ragged.sums(jumping, offsets) > np.maximum(np.diff(offsets) * 0.3, 5))
    if (unowned & is_log).any():  # in a sparse log, even jumps across a town are slow enough
        # A zigzag is a fix further from both neighbours than they are apart, within minutes.
        step_m, zigzag = fixes.step_m(), np.zeros(len(fixes), np.bool_)
        far = np.minimum(step_m[:-1], step_m[1:]) > np.maximum(fixes.step_m(2), 500)
        zigzag[1:-1] = far & (step_s[1:-1] + step_s[2:] < 180)
        turns = ragged.sums(zigzag, offsets)
        mixed |= unowned & is_log & (turns > np.maximum(np.diff(offsets) * 0.1, 10))
    advice = (
        "jump back and forth, as if from several vehicles. Name the column that tells them apart "
        'with `columns={"driver": NAME}` or `columns={"trip_id": NAME}`, or check the times'
    )
    if (mixed & is_log).any():
        raise InputError(f"The fixes of {tracks['file'][int((mixed & is_log).argmax())]} {advice}.")
    if mixed.any():
        report.warn("ids", f"the fixes of some trips {advice}")


def _no_trips(source: str, report: ReadLog) -> InputError:
    reading = report.reading()
    causes = [f"{reason}: {rows:,} rows" for reason, rows in reading.dropped.items()]
    causes += [reading.inferred[s] for s in ("no positions", "not fixes") if s in reading.inferred]
    return InputError(f"No trips in {source}: {'; '.join(causes) or 'it has no fixes'}.")


def _add_dates(fixes: FixColumns, dates: pl.Series, order: str | None, report: ReadLog) -> None:
    if dates.count():
        dates = dates.cast(pl.String)
        known = read_dates(dates.drop_nulls().unique(), order, report)
        midnight = dates.replace_strict(known, default=np.nan, return_dtype=pl.Float64)
        midnight_s = midnight.set(dates.is_null(), 0).to_numpy()
        for part in fixes.parts():
            part.time += midnight_s[part.code]


def _in_order(trips: pl.DataFrame, tracks: pl.DataFrame) -> pl.DataFrame:
    """Trips with their tracks' names, by departure; then plans and undated ones, in file order."""
    names = ["trip_id", "driver", "vehicle", "log", "file"]
    departure = np.where(flags(tracks["listed"])[trips["track"]], np.nan, trips["departure"])
    order = np.lexsort((trips["start"], trips["track"], departure))
    same = np.diff(departure[order], prepend=np.nan) == 0
    tied = same | np.roll(same, -1)
    if tied.any():
        ties = trips[order[tied]].with_columns(row=order[tied])
        ties = ties.hstack(tracks.select(names)[ties["track"]]).cast({pl.Categorical: pl.String})
        # Shorter first, so that ids sort alike as text and as numbers.
        length = pl.col(pl.String).str.len_bytes().name.suffix(" length")
        ties = ties.with_columns(length)
        keys = [key for name in names for key in (f"{name} length", name) if key in ties.columns]
        order[tied] = ties.sort("departure", *keys, "fixes", maintain_order=True)["row"].to_numpy()
    trips = trips[order]
    trips = trips.hstack(tracks.select(*names, "row_id", "service_day")[trips["track"]])
    return trips.with_columns(day=pl.coalesce("service_day", "day"))


def _owners(starts: Ints, counts: Ints) -> Ints:
    """The trip of each fix, given where each trip starts and how many fixes it has."""
    trips = np.argsort(starts)
    batches = ragged.batches(ragged.offsets_from(counts[trips]), BATCH_ROWS)
    some = (trips[first:last] for first, last in batches)
    return spill.Column.of((np.repeat(rows, counts[rows]) for rows in some), np.int32)


def _modes(
    modes: pl.Series, code: Ints, offsets: Ints, report: ReadLog
) -> tuple[pl.Series | None, pl.Series | None]:
    """Each trip's mode if it has just one, and each fix's if any trip's fixes differ."""
    if not modes.count():
        return None, None
    numbers, found = distinct(modes.to_frame())
    names = found.to_series()
    by_code: Floats = np.where(modes.is_null().to_numpy(), np.nan, numbers).astype(np.float32)
    low, high, unlabelled = np.empty((3, len(offsets) - 1))
    for first, last in spill.releasing(ragged.batches(offsets, BATCH_ROWS)):
        known = by_code[code[offsets[first] : offsets[last]]]
        bounds = offsets[first : last + 1] - offsets[first]
        low[first:last], high[first:last] = extremes(known, bounds)
        unlabelled[first:last] = ragged.sums(np.isnan(known), bounds)
    sole = pl.Series(np.where(low == high, low, np.nan)).cast(pl.Int64, strict=False)
    report.tally("modes", "trips in several, labelled fix by fix", (low < high).sum())
    if not ((low < high) | ((low == high) & (unlabelled > 0))).any():
        return names.gather(sole), None
    compact = names.cast(pl.Categorical) if names.dtype == pl.String else names
    each = (compact.gather(numbers[code[rows]]) for rows in spill.chunks(len(code)))
    return names.gather(sole), pl.concat(each, rechunk=True)


def _destinations(fixes: FixColumns, offsets: Ints) -> list[pl.Series]:
    """Take the destinations out of the fixes' values, and return each trip's last stated one."""
    if "destination_lon" not in fixes.values:
        return []
    axes = {name: fixes.values.pop(name) for name in ("destination_lon", "destination_lat")}
    last = np.full(len(offsets) - 1, -1)
    for rows in spill.chunks(len(fixes)):
        stated = rows.start + np.flatnonzero(~np.isnan(axes["destination_lon"][rows]))
        np.maximum.at(last, np.searchsorted(offsets, stated, side="right") - 1, stated)
    found = np.full((2, len(last)), np.nan)
    found[:, last >= 0] = [spill.take(values, last[last >= 0]) for values in axes.values()]
    return [pl.Series(name, row, nan_to_null=True) for name, row in zip(axes, found, strict=True)]


def _check_lone_fixes(trips: pl.DataFrame, report: ReadLog) -> None:
    lone_fixes = trips["fixes"].max() == 1
    if lone_fixes and "no trip id" in report.reading().dropped:
        raise InputError("Each trip id is on one row only. Fill it in on every row of its trip.")
    if lone_fixes and len(trips) > 2:
        report.warn(
            "ids",
            "every trip has one fix. If a column of row numbers was taken for the trip or driver, "
            'leave it out with `columns={"trip_id": ""}` or `columns={"driver": ""}`',
        )


def _name_trips(trips: pl.DataFrame, several_files: bool, report: ReadLog) -> pl.DataFrame:
    """The columns `trip_id` and `driver`. Only origin-destination rows may share an id."""
    row_ids = trips["row_id"]
    if row_ids.count():
        as_given = pl.coalesce("row_id", "trip_id") if row_ids.has_nulls() else row_ids
        trips = trips.with_columns(trip_id=as_given)
    given = trips["trip_id"]
    if given.has_nulls():
        trips = trips.with_columns(_default_ids(several_files))
    renamed = 0
    if row_ids.has_nulls() and trips["trip_id"].n_unique() < len(trips):
        trips = _make_unique(trips).with_columns(
            trip_id=pl.coalesce(pl.col("row_id").cast(pl.String), "trip_id")
        )
        renamed = int((trips["trip_id"] != given.cast(pl.String)).sum())
    table = trips.select("trip_id")
    if owners := [name for name in ("driver", "vehicle") if trips[name].count()]:
        table = table.with_columns(trips.select(driver=pl.coalesce(owners)))
    if not renamed:
        return table
    report.warn(
        "ids",
        f"{renamed:,} trips share their id with another day's, vehicle's, file's or row's; "
        "their trip_id now says which, and given_id is the original",
    )
    return table.with_columns(given_id=given)


def _default_ids(several_files: bool) -> pl.Expr:
    """Default ids: the name of the log, owner or file, numbered where that is not unique."""
    name = pl.col("log").cast(pl.String).replace("", None)
    owner = pl.coalesce(pl.col("vehicle").cast(pl.String), pl.col("driver").cast(pl.String))
    stem = pl.coalesce(name, owner, FILE_STEM if several_files else None)
    namesakes = (stem, pl.when(name.is_not_null()).then("file"), pl.col("trip_id").is_null())
    number = pl.int_range(1, pl.len() + 1).over(namesakes)
    enough = (pl.len().over(namesakes) == 1) & stem.is_not_null() & owner.is_null()
    made = pl.concat_str(stem, pl.when(~enough).then(number), separator="-", ignore_nulls=True)
    return pl.col("trip_id").cast(pl.String).fill_null(made)


def _make_unique(trips: pl.DataFrame) -> pl.DataFrame:
    """Outputs are keyed by trip id, so prefix duplicates with their day, owner or file."""
    name = pl.col("trip_id")
    trips = trips.with_columns(name.cast(pl.String), file=FILE_STEM)
    for scope in ("day", "vehicle", "driver", "file"):
        if trips[scope].n_unique() > 1:
            prefixed = pl.concat_str(scope, name, separator="/", ignore_nulls=True)
            differs = pl.col(scope).n_unique().over(name) > 1
            trips = trips.with_columns(trip_id=pl.when(differs).then(prefixed).otherwise(name))
    while trips["trip_id"].n_unique() < len(trips):
        number = pl.int_range(1, pl.len() + 1).over(name)
        numbered = pl.format("{}#{}", name, number)
        trips = trips.with_columns(trip_id=pl.when(number > 1).then(numbered).otherwise(name))
    return trips
