"""Gathered rows to `Trips`, a batch of whole tracks at a time."""

from datetime import tzinfo

import numpy as np
import polars as pl

from waylore import ragged
from waylore.arrays import Bools, Floats, Ints
from waylore.errors import InputError
from waylore.trips.cutting import cut_logs, leaps
from waylore.trips.dates import read_dates
from waylore.trips.model import Trips
from waylore.trips.options import Options, zone_named
from waylore.trips.ordering import GPS_ERA_S, extremes, keep, put_in_order, settle_times, steps
from waylore.trips.rows import BATCH_ROWS, Account, Fixes, Rows, distinct, flags
from waylore.trips.tracks import gather_tracks, name_trips
from waylore.trips.zones import localise, place_zone


def assemble(rows: Rows, options: Options, source: str) -> Trips:
    """Group, order, cut and name the rows of a whole source."""
    fixes, labels = rows.finish()
    account = rows.account
    if np.isnan(fixes.lon).all():
        raise _no_trips(source, account)
    _add_dates(fixes, labels["date"], options.date_order, account)
    place = place_zone(fixes.lon, fixes.lat)
    if labels["naive"].any():
        said = options.timezone or f"{place}, the place's zone; --timezone overrides it"
        account.note("time zone", f"times without a zone were read as {said}")
    tracks, offsets = gather_tracks(fixes, labels, account)
    tidier = _Tidier(labels, zone_named(options.timezone or place), options, account)
    found, written = [], 0
    for first, last in ragged.batches(offsets, BATCH_ROWS):
        bounds = offsets[first : last + 1]
        kept, trips = tidier.trips(
            fixes[bounds[0] : bounds[-1]], bounds - bounds[0], tracks[first:last]
        )
        found.append(trips.with_columns(pl.col("track") + first, pl.col("start") + written))
        fixes.put(written, kept)
        written += len(kept)
    if not written:
        raise _no_trips(source, account)
    trips = _by_departure(pl.concat(found), tracks)
    table = name_trips(trips, labels["file"].n_unique() > 1, account)
    counts = trips["fixes"].to_numpy()
    fixes.reorder(_fix_order(trips["start"].to_numpy(), counts))
    offsets = ragged.offsets_from(counts)
    mode, fix_mode = _modes(labels["mode"], fixes.label, offsets, account)
    return Trips(
        table if mode is None else table.with_columns(mode=mode),
        offsets,
        fixes.lon,
        fixes.lat,
        fixes.time,
        trips["departure"].to_numpy(writable=True),
        place,
        account.reading(),
        fix_mode=fix_mode,
    )


class _Tidier:
    """Turns batches of tracks into trips."""

    def __init__(
        self, labels: pl.DataFrame, zone: tzinfo, options: Options, account: Account
    ) -> None:
        self.zone, self.options, self.account = zone, options, account
        self.naive, self.planned = flags(labels["naive"]), flags(labels["planned"])
        # A meter that never says occupied is not connected.
        connected = labels["vacant"].eq(False).any()
        self.vacant = labels["vacant"].cast(pl.Float32).to_numpy() + (0 if connected else np.nan)

    def trips(
        self, fixes: Fixes, offsets: Ints, tracks: pl.DataFrame
    ) -> tuple[Fixes, pl.DataFrame]:
        """The kept fixes, and each trip's `track`, `start`, `fixes` and `departure`."""
        if self.naive.any():
            localise(fixes, offsets, self.naive[fixes.label], self.zone, self.account)
        planned = self.planned[fixes.label]
        stated, latest = extremes(fixes.time, offsets)
        is_plan = ragged.sums(planned, offsets) > 0
        stated[~is_plan & ((stated != latest) | (stated < GPS_ERA_S))] = np.nan
        fixes.time[planned] = np.nan

        is_log, recorded = tracks["log"].is_not_null().to_numpy(), flags(tracks["recorded"])
        has_id = tracks["trip_id"].is_not_null().to_numpy()
        placed, stray = ~np.isnan(fixes.lon), np.repeat(~is_log & ~has_id, np.diff(offsets))
        self.account.drop("no trip id", (placed & stray).sum())
        fixes, offsets = settle_times(*keep(fixes, offsets, placed & ~stray), self.account)
        fixes, offsets = put_in_order(fixes, offsets, recorded, self.account)
        _refuse_mixed_vehicles(fixes, offsets, is_log & ~recorded, tracks)

        counts = np.diff(offsets)
        track: Ints = np.flatnonzero(counts)
        starts = offsets[track]
        if self.options.cut and is_log.any():
            vacant = self.vacant[fixes.label]
            opens, kept = cut_logs(
                fixes, offsets, is_log, recorded, vacant, self.options, self.account
            )
            track, starts = ragged.owners(offsets)[opens & kept], np.flatnonzero(opens[kept])
            fixes = fixes[kept]
        departure = np.where(np.isnan(fixes.time[starts]), stated[track], fixes.time[starts])
        empty = np.flatnonzero(
            (counts == 0) & (has_id | (is_log & (tracks["log"] != "").fill_null(False).to_numpy()))
        )
        return fixes, pl.DataFrame(
            {
                "track": np.append(track, empty),
                "start": np.append(starts, np.zeros_like(empty)),
                "fixes": np.append(np.diff(starts, append=len(fixes)), np.zeros_like(empty)),
                "departure": np.append(departure, stated[empty]),
            }
        )


def _refuse_mixed_vehicles(
    fixes: Fixes, offsets: Ints, is_log: Bools, tracks: pl.DataFrame
) -> None:
    """A log that leaps to and fro is several vehicles whose column was not recognised."""
    unowned = is_log & (tracks["driver"].is_null() & tracks["vehicle"].is_null()).to_numpy()
    if not unowned.any() or not len(fixes):
        return
    leaping = np.append(False, leaps(fixes)) & ~np.isnan(steps(fixes.time, offsets))
    mixed = unowned & (ragged.sums(leaping, offsets) > np.maximum(np.diff(offsets) * 0.3, 5))
    if mixed.any():
        raise InputError(
            f"The fixes of {tracks['file'][int(mixed.argmax())]} leap to and fro, as if from "
            "several vehicles. Name the column that tells them apart with --column driver=NAME or "
            "--column trip_id=NAME, or check the times."
        )


def _no_trips(source: str, account: Account) -> InputError:
    reading = account.reading()
    causes = [f"{reason}: {rows:,} rows" for reason, rows in reading.dropped.items()]
    causes += [reading.inferred[s] for s in ("no positions", "not fixes") if s in reading.inferred]
    return InputError(f"No trips in {source}: {'; '.join(causes) or 'it has no fixes'}.")


def _add_dates(fixes: Fixes, dates: pl.Series, order: str | None, account: Account) -> None:
    if dates.count():
        known = read_dates(dates.drop_nulls().unique(), order, account)
        midnight = dates.replace_strict(known, default=np.nan, return_dtype=pl.Float64)
        fixes.time += midnight.set(dates.is_null(), 0).to_numpy()[fixes.label]


def _by_departure(trips: pl.DataFrame, tracks: pl.DataFrame) -> pl.DataFrame:
    """Trips with their tracks' names. Those without a departure come last, in file order."""
    names = ["trip_id", "driver", "vehicle", "log", "file"]
    trips = trips.hstack(tracks.select(names)[trips["track"]])
    if (np.diff(trips["departure"].to_numpy()) > 0).all():
        return trips
    dated = pl.col("departure").is_not_nan()
    keys = [pl.when(dated).then(name) for name in [*names, "fixes"] if trips[name].count()]
    return trips.sort("departure", *keys, "track", "start")


def _fix_order(starts: Ints, counts: Ints) -> Ints:
    offsets = ragged.offsets_from(counts)
    order = np.empty(offsets[-1], np.int64)
    for first, last in ragged.batches(offsets, BATCH_ROWS):
        order[offsets[first] : offsets[last]] = ragged.spans(
            starts[first:last], counts[first:last]
        )[1]
    return order


def _modes(
    modes: pl.Series, label: Ints, offsets: Ints, account: Account
) -> tuple[pl.Series | None, pl.Series | None]:
    """Each trip's mode if it has just one, and each fix's if any trip's fixes differ."""
    if not modes.count():
        return None, None
    codes, found = distinct(modes.to_frame())
    names = found.to_series()
    known: Floats = np.where(modes.is_null().to_numpy(), np.nan, codes).astype(np.float32)[label]
    low, high = extremes(known, offsets)
    sole = pl.Series(np.where(low == high, low, np.nan)).cast(pl.Int64, strict=False)
    unlabelled = ragged.sums(np.isnan(known), offsets)
    account.tally("modes", "trips in several, labelled fix by fix", (low < high).sum())
    if not ((low < high) | ((low == high) & (unlabelled > 0))).any():
        return names.gather(sole), None
    compact = names.cast(pl.Categorical) if names.dtype == pl.String else names
    return names.gather(sole), compact.gather(codes[label])
