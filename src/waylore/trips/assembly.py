"""Gathered rows to `Trips`, a batch of whole tracks at a time."""

from datetime import tzinfo

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._io import spill
from waylore.errors import InputError
from waylore.trips.aliases import one_form, without_fillers
from waylore.trips.cutting import cut_logs, has_owner, leaps, zigzags
from waylore.trips.dates import DAY_S, read_dates
from waylore.trips.model import Trips
from waylore.trips.naming import name_trips
from waylore.trips.options import Options
from waylore.trips.ordering import GPS_ERA_S, extremes, keep, put_in_order, settle_times, steps
from waylore.trips.rows import BATCH_ROWS, Account, Fixes, Rows, distinct, flags
from waylore.trips.tracks import gather_tracks
from waylore.trips.zones import clock_zone, localise, place_zone

_FARTHEST_S = 7e9
"""Times further from 1970, such as the years 1 and 9999, are how databases say unknown."""


def assemble(rows: Rows, options: Options, source: str) -> Trips:
    """Group, order, cut and name the rows of a whole source."""
    fixes, labels = rows.finish()
    account = rows.account
    if all(np.isnan(part.lon).all() for part in fixes.parts()):
        raise _no_trips(source, account)
    _add_dates(fixes, labels["date"], options.date_order, account)
    labels = labels.with_columns(one_form(labels[n]) for n in ("trip_id", "driver", "vehicle"))
    if not options.columns.get("trip_id"):
        labels = labels.with_columns(without_fillers(fixes, labels, account))
    place = place_zone(fixes.lon, fixes.lat)
    zone = clock_zone(labels, place, options.timezone, account)
    trips = _find_trips(fixes, labels, zone, options, account)
    if not trips["fixes"].sum():
        raise _no_trips(source, account)
    table = name_trips(trips, labels["file"].n_unique() > 1, account)
    fixes = fixes[: int(trips["fixes"].sum())]
    offsets = fixes.group(_owners(trips["start"].to_numpy(), trips["fixes"].to_numpy()), len(trips))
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


def _find_trips(
    fixes: Fixes, labels: pl.DataFrame, zone: tzinfo, options: Options, account: Account
) -> pl.DataFrame:
    """Move kept fixes to the front. Returns each trip's names, `start`, `fixes`, `departure`."""
    tracks, offsets = gather_tracks(fixes, labels, account)
    naive, planned = flags(labels["naive"]), flags(labels["planned"])
    vacant = labels["vacant"].cast(pl.Float32).to_numpy()
    if not (vacant == 0).any():  # a meter that never says occupied is not connected
        vacant = np.full_like(vacant, np.nan)
    found, written = [], 0
    for first, last in spill.paced(ragged.batches(offsets, BATCH_ROWS)):
        part, bounds = fixes[offsets[first] : offsets[last]], offsets[first : last + 1]
        bounds = bounds - bounds[0]
        part.time[np.abs(part.time) > _FARTHEST_S] = np.nan
        if naive.any():
            localise(part, bounds, naive[part.label], zone, account)
        stated = _stated_departures(part, bounds, planned[part.label])
        part, bounds = _clean(part, bounds, tracks[first:last], account)
        _check_pauses(part, bounds, tracks[first:last], options, account)
        _check_leaps(part, bounds, tracks[first:last], account)
        part, trips = _cut(part, bounds, tracks[first:last], vacant, options, account)
        unknown = pl.Series(stated).gather(trips["track"])
        found.append(
            trips.with_columns(
                pl.col("track") + first,
                pl.col("start") + written,
                pl.col("departure").fill_nan(pl.lit(unknown)),
            )
        )
        fixes.put(written, part)
        written += len(part)
    return _by_departure(pl.concat(found), tracks)


def _stated_departures(fixes: Fixes, offsets: Ints, planned: Bools) -> Floats:
    """What a track's times say of its departure, should they prove not to be its fixes' own."""
    first, last = extremes(fixes.time, offsets)
    is_plan = ragged.sums(planned, offsets) > 0
    fixes.time[planned] = np.nan
    return np.where(is_plan | ((first == last) & (first > GPS_ERA_S)), first, np.nan)


def _clean(
    fixes: Fixes, offsets: Ints, tracks: pl.DataFrame, account: Account
) -> tuple[Fixes, Ints]:
    is_log, recorded = tracks["log"].is_not_null().to_numpy(), flags(tracks["recorded"])
    placed = ~np.isnan(fixes.lon)
    stray = np.repeat(~is_log & tracks["trip_id"].is_null().to_numpy(), np.diff(offsets))
    account.drop("no trip id", (placed & stray).sum())
    fixes, offsets = settle_times(*keep(fixes, offsets, placed & ~stray), account)
    return put_in_order(fixes, offsets, recorded, account)


def _cut(
    fixes: Fixes,
    offsets: Ints,
    tracks: pl.DataFrame,
    vacant: Floats,
    options: Options,
    account: Account,
) -> tuple[Fixes, pl.DataFrame]:
    counts = np.diff(offsets)
    track: Ints = np.flatnonzero(counts)
    starts = offsets[track]
    if options.cut and tracks["log"].count() and len(fixes):
        opens, kept = cut_logs(fixes, offsets, tracks, vacant[fixes.label], options, account)
        track, starts = ragged.owners(offsets)[opens & kept], np.flatnonzero(opens[kept])
        fixes = fixes[kept]
    named = tracks["trip_id"].is_not_null().to_numpy() | flags(tracks["log"] != "")
    empty = np.flatnonzero((counts == 0) & named)
    return fixes, pl.DataFrame(
        {
            "track": np.append(track, empty),
            "start": np.append(starts, np.zeros_like(empty)),
            "fixes": np.append(np.diff(starts, append=len(fixes)), np.zeros_like(empty)),
            "departure": np.append(fixes.time[starts], np.full(len(empty), np.nan)),
        }
    )


def _check_pauses(
    fixes: Fixes, offsets: Ints, tracks: pl.DataFrame, options: Options, account: Account
) -> None:
    """Catch ids that are used again day after day."""
    has_id = tracks["log"].is_null().to_numpy() & ~flags(tracks["recorded"])
    paused = has_id & (ragged.sums(steps(fixes.time, offsets) > DAY_S / 2, offsets) > 0)
    if not paused.any() or options.columns.get("trip_id") or not options.cut:
        return
    advice = (
        "pause for over 12 hours. If their ids are used again and again, --column trip_id= cuts "
        "trips at gaps and stops instead; --column trip_id=NAME keeps each id as one trip"
    )
    if paused.sum() > max(has_id.sum() / 2, 2):
        raise InputError(f"Most trips {advice}.")
    account.warn("ids", f"some trips {advice}")


def _check_leaps(fixes: Fixes, offsets: Ints, tracks: pl.DataFrame, account: Account) -> None:
    """Catch tracks that are really several, for want of a column that was not recognised."""
    is_log, step_s = tracks["log"].is_not_null().to_numpy(), steps(fixes.time, offsets)
    unowned = ~flags(tracks["recorded"]) & ~has_owner(tracks)
    if not unowned.any() or not len(fixes):
        return
    leaping = np.append(False, leaps(fixes)) & ~np.isnan(step_s)
    mixed = unowned & (ragged.sums(leaping, offsets) > np.maximum(np.diff(offsets) * 0.3, 5))
    if (unowned & is_log).any():  # a minute apart, leaps across a town are not too quick
        turns = ragged.sums(zigzags(fixes, step_s), offsets)
        mixed |= unowned & is_log & (turns > np.maximum(np.diff(offsets) * 0.1, 10))
    advice = (
        "leap to and fro, as if from several vehicles. Name the column that tells them apart with "
        "--column driver=NAME or --column trip_id=NAME, or check the times"
    )
    if (mixed & is_log).any():
        raise InputError(f"The fixes of {tracks['file'][int((mixed & is_log).argmax())]} {advice}.")
    if mixed.any():
        account.warn("ids", f"the fixes of some trips {advice}")


def _no_trips(source: str, account: Account) -> InputError:
    reading = account.reading()
    causes = [f"{reason}: {rows:,} rows" for reason, rows in reading.dropped.items()]
    causes += [reading.inferred[s] for s in ("no positions", "not fixes") if s in reading.inferred]
    return InputError(f"No trips in {source}: {'; '.join(causes) or 'it has no fixes'}.")


def _add_dates(fixes: Fixes, dates: pl.Series, order: str | None, account: Account) -> None:
    if dates.count():
        dates = dates.cast(pl.String)
        known = read_dates(dates.drop_nulls().unique(), order, account)
        midnight = dates.replace_strict(known, default=np.nan, return_dtype=pl.Float64)
        midnight_s = midnight.set(dates.is_null(), 0).to_numpy()
        for part in fixes.parts():
            part.time += midnight_s[part.label]


def _by_departure(trips: pl.DataFrame, tracks: pl.DataFrame) -> pl.DataFrame:
    """Trips with their tracks' names. Those without a departure come last, in file order."""
    names = ["trip_id", "driver", "vehicle", "log", "file"]
    departure = trips["departure"].to_numpy()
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
    return trips.drop("track").hstack(tracks.select(names)[trips["track"]])


def _owners(starts: Ints, counts: Ints) -> Ints:
    """The trip of each fix, where trips lie end to end in some other order."""
    trips = np.argsort(starts)
    batches = ragged.batches(ragged.offsets_from(counts[trips]), BATCH_ROWS)
    some = (trips[first:last] for first, last in batches)
    return spill.Column.of((np.repeat(rows, counts[rows]) for rows in some), np.int32)


def _modes(
    modes: pl.Series, label: Ints, offsets: Ints, account: Account
) -> tuple[pl.Series | None, pl.Series | None]:
    """Each trip's mode if it has just one, and each fix's if any trip's fixes differ."""
    if not modes.count():
        return None, None
    codes, found = distinct(modes.to_frame())
    names = found.to_series()
    by_label: Floats = np.where(modes.is_null().to_numpy(), np.nan, codes).astype(np.float32)
    low, high, unlabelled = np.empty((3, len(offsets) - 1))
    for first, last in spill.paced(ragged.batches(offsets, BATCH_ROWS)):
        known = by_label[label[offsets[first] : offsets[last]]]
        bounds = offsets[first : last + 1] - offsets[first]
        low[first:last], high[first:last] = extremes(known, bounds)
        unlabelled[first:last] = ragged.sums(np.isnan(known), bounds)
    sole = pl.Series(np.where(low == high, low, np.nan)).cast(pl.Int64, strict=False)
    account.tally("modes", "trips in several, labelled fix by fix", (low < high).sum())
    if not ((low < high) | ((low == high) & (unlabelled > 0))).any():
        return names.gather(sole), None
    compact = names.cast(pl.Categorical) if names.dtype == pl.String else names
    each = (compact.gather(codes[label[rows]]) for rows in spill.stretches(len(label)))
    return names.gather(sole), pl.concat(each, rechunk=True)
