"""Groups rows into tracks, after repairing their ids.

A track is the rows of one trip id, or of one log that has yet to be cut into trips.
"""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints
from waylore._io import spill
from waylore.trips.cleaning.cutting import STOP_S
from waylore.trips.encoding import distinct, flags, subset
from waylore.trips.read_log import ReadLog
from waylore.trips.rows import BATCH_ROWS, TOP_M_S, FixColumns

_LONGEST_TRIP_S = 12 * 3600
_LONGEST_PAUSE_S = 3600
_HANDOVER_S = 90
_OWNERS = ("driver", "vehicle")
_NO_TRIP = (["-1", "-1.0"], ["0", "0.0"])


def group_tracks(
    fixes: FixColumns, attrs: pl.DataFrame, report: ReadLog
) -> tuple[pl.DataFrame, Ints, Ints]:
    """Put each track's rows together, in file order.

    Returns a row per track in order of first appearance, their offsets, and each code's track.
    """
    attrs = _resolve_generic_ids(fixes, attrs, report)
    for owner in _OWNERS:
        attrs = attrs.with_columns(_unify_spellings(fixes, attrs[owner], report))
        if 0 < attrs[owner].null_count() < len(attrs):  # given on a trip's first row only, say
            named = pl.col(owner).drop_nulls()
            sole = pl.when(named.n_unique() == 1).then(named.first()).over("trip_id", "file")
            sole = pl.when(pl.col("trip_id").is_not_null()).then(sole)
            attrs = attrs.with_columns(pl.col(owner).fill_null(sole))
    attrs = _join_handovers(fixes, attrs, report)
    # Logs in different files are joined only if they share a driver or a vehicle.
    unowned = pl.col("trip_id").is_null() & pl.all_horizontal(pl.col(_OWNERS).is_null())
    own_file = pl.when(unowned | pl.col("part").is_not_null()).then("file")
    attrs = attrs.with_columns(_service_days(attrs))
    names = "trip_id", *_OWNERS, "log", "part", "service_day"
    keys = attrs.select(*names, own_file, _route_keys(fixes, attrs))
    track, _ = distinct(keys)
    if attrs["file"].n_unique() > 1 and _ids_restart(fixes, attrs, track):
        has_id = pl.col("trip_id").is_not_null()
        file = pl.when(has_id).then(attrs["file"]).otherwise("file")
        track, _ = distinct(keys.with_columns(file=file))
    first_codes = np.flatnonzero(np.diff(np.maximum.accumulate(track), prepend=-1))
    return subset(attrs, first_codes), _group(fixes, attrs, track), track


def _service_days(attrs: pl.DataFrame) -> pl.Series:
    """The day that tells apart the runs of a trip id, filled in where a row lacks it."""
    if not attrs["service_day"].count():
        return attrs["service_day"]
    known = pl.col("service_day").forward_fill().backward_fill().over("trip_id", *_OWNERS)
    return attrs.select(pl.when(pl.col("trip_id").is_not_null()).then(known)).to_series()


def _group(fixes: FixColumns, attrs: pl.DataFrame, track_of_code: Ints) -> Ints:
    count = int(track_of_code.max()) + 1
    in_log = flags(attrs["log"].is_not_null() & attrs["vehicle"].is_not_null())
    if not in_log.any() or not 0 < attrs["driver"].null_count() < len(attrs):
        return fixes.group(fixes.look_up(track_of_code), count)
    vehicle, vehicles = distinct(attrs.select("vehicle"))
    offsets = fixes.group(fixes.look_up(vehicle), len(vehicles))
    track, driver = fixes.look_up(track_of_code), attrs["driver"].rank("dense")
    for first, last in spill.releasing(ragged.batches(offsets, BATCH_ROWS)):
        rows = slice(offsets[first], offsets[last])
        _fill_drivers(fixes[rows], track[rows], in_log, vehicle, driver)
    return fixes.group(track, count)


def _fill_drivers(
    fixes: FixColumns, track: Ints, in_log: Bools, vehicle: Ints, driver: pl.Series
) -> None:
    """Move fixes that lack a driver to the `track` of their vehicle's nearest driver in time."""
    row = np.flatnonzero(in_log[fixes.code] & np.isfinite(fixes.time))
    code = fixes.code[row]
    log = pl.DataFrame({"row": row, "vehicle": vehicle[code], "time": fixes.time[row]})
    log = log.with_columns(driver=driver.gather(code)).sort("time", "driver")
    found = log.filter(pl.col("driver").is_null()).join_asof(
        log.drop_nulls("driver"),
        on="time",
        by="vehicle",
        strategy="nearest",
        tolerance=STOP_S,
        check_sortedness=False,
    )
    rows, nearest = found.select("row", "row_right").drop_nulls().to_numpy().T
    track[rows] = track[nearest]


def _resolve_generic_ids(fixes: FixColumns, attrs: pl.DataFrame, report: ReadLog) -> pl.DataFrame:
    """A column called `id` names vehicles if its values last longer than trips do."""
    generic = flags(attrs["generic_id"])
    if not generic.any() or any(attrs[owner].count() for owner in _OWNERS):
        return attrs
    first, last = np.full(len(attrs), np.nan), np.full(len(attrs), np.nan)
    for part in fixes.parts():
        np.fmin.at(first, part.code, part.time)
        np.fmax.at(last, part.code, part.time)
    spans = attrs.select("trip_id", first=first, last=last).filter(generic).group_by("trip_id")
    span_s = spans.agg(s=pl.col("last").max() - pl.col("first").min())["s"].fill_nan(0)
    if (span_s > _LONGEST_TRIP_S).sum() <= len(span_s) / 2:
        return attrs
    report.note("ids", 'the id column names vehicles; `columns={"trip_id": "id"}` names trips')
    return attrs.with_columns(
        vehicle=pl.when("generic_id").then("trip_id"),
        trip_id=pl.when(~pl.lit(pl.Series(generic))).then("trip_id"),
        log=pl.when("generic_id").then(pl.lit("", pl.Categorical)).otherwise("log"),
    )


def _join_handovers(fixes: FixColumns, attrs: pl.DataFrame, report: ReadLog) -> pl.DataFrame:
    """Assign a trip that continues under another driver, or a typo of one, to its main driver.

    Any other id that two drivers or vehicles share stands for two trips.
    """
    if attrs["trip_id"].drop_nulls().n_unique() == attrs["trip_id"].count():
        return attrs
    owner, owners = distinct(attrs.select(_OWNERS))
    ids = attrs.select("trip_id", owner=owner)
    shared = (pl.col("owner").n_unique().over("trip_id") > 1) & pl.col("trip_id").is_not_null()
    chosen = ids.select(shared).to_series().to_numpy() & attrs["row_id"].is_null().to_numpy()
    part = fixes.located(chosen, 4 * BATCH_ROWS)
    if not 0 < len(part) < 4 * BATCH_ROWS:  # beyond that, each vehicle counts its own trips
        return attrs
    trip, _ = distinct(attrs.select("trip_id"))
    part = part[np.lexsort((part.time, trip[part.code]))]
    step_s = np.diff(part.time)
    smooth = np.append(True, ~part.jumps() & (step_s > 0) & (step_s <= _HANDOVER_S))
    change = pl.col("owner").diff().fill_null(0) != 0
    blank = (attrs["driver"].cast(pl.String) == "NA")[part.code]  # R's missing value, on any row
    main = (
        ids[part.code]
        .with_columns(smooth=smooth, blank=blank)
        .group_by("trip_id")
        .agg(
            main=pl.col("owner").mode().min(),
            joined=((change.sum() <= 2) | pl.col("blank").any())
            & (pl.col("smooth") | ~change).all(),
        )
        .filter("joined")
    )
    report.tally("drivers", "trips given to the main one of several", len(main))
    found = ids.join(main, "trip_id", "left", maintain_order="left")
    return attrs.with_columns(owners[found["main"].fill_null(found["owner"])])


def _ids_restart(fixes: FixColumns, attrs: pl.DataFrame, track: Ints) -> bool:
    """Whether each file numbers its own trips, rather than continuing those of another file."""
    file, _ = distinct(attrs.select("file"))
    pairs = pl.DataFrame({"track": track, "file": file}).filter(attrs["trip_id"].is_not_null())
    shared = pairs.unique().filter(pl.col("track").is_duplicated())["track"].unique().sort()
    sampled = np.isin(track, shared.gather_every(len(shared) // 1000 + 1).to_numpy())
    part = fixes.located(sampled, 4 * BATCH_ROWS)
    part = part[np.lexsort((part.time, track[part.code]))]
    joins = (np.diff(track[part.code]) == 0) & (np.diff(file[part.code]) != 0)
    planned = flags(attrs["planned"])[part.code[1:]]
    broken = part.jumps(TOP_M_S) | ~(np.diff(part.time) <= _LONGEST_PAUSE_S) | planned
    return bool((broken & joins).sum() > joins.sum() / 4)


def unify_numbers(ids: pl.Series) -> pl.Series:
    """Rewrite 100.0 as 100 where both occur: pandas writes floats once a value is missing."""
    if ids.dtype != pl.String or not ids.str.ends_with(".0").any():
        return ids
    whole = ids.str.replace(r"^(-?\d+)\.0$", "$1")
    return whole.zip_with(whole.is_in(ids.implode()).fill_null(False), ids)


def _unify_spellings(fixes: FixColumns, names: pl.Series, report: ReadLog) -> pl.Series:
    """Merge names that differ only in case or spaces, unless they are in two places at once."""
    if names.dtype != pl.String or len(names) < 2:
        return names
    spellings = names.drop_nulls().unique()
    keys = spellings.str.to_lowercase().str.replace_all(r"\s", "")
    if keys.n_unique() == len(keys):
        return names
    clash = keys.is_duplicated()
    key = names.replace_strict(spellings.filter(clash), keys.filter(clash).rank("dense"), default=0)
    attrs = pl.DataFrame({"key": key, "name": names, "spelling": names.rank("dense").fill_null(0)})
    key_of = key.to_numpy()
    sizes = np.bincount(key_of, spill.bincount(fixes.code, len(names)) * (key_of > 0))
    found = pl.concat(
        _main_spellings(fixes.located((key_of >= max(first, 1)) & (key_of < last)), attrs)
        for first, last in ragged.batches(ragged.offsets_from(sizes.astype(int)), 4 * BATCH_ROWS)
    ).sort("name")
    if len(found):
        name, main = found.row(0)
        report.warn("ids", f"spellings such as {name!r} and {main!r} were taken for one")
    return names.replace(found["name"], found["main"])


def _main_spellings(fixes: FixColumns, attrs: pl.DataFrame) -> pl.DataFrame:
    """Each `name` whose fixes continue those of `main`, the commonest spelling of its key."""
    key, spelling = attrs["key"].to_numpy(), attrs["spelling"].to_numpy()
    fixes = fixes[np.lexsort((fixes.lat, fixes.lon, fixes.time, key[fixes.code]))]
    change, jump = np.zeros((2, len(fixes)), bool)
    change[1:] = (np.diff(key[fixes.code]) == 0) & (np.diff(spelling[fixes.code]) != 0)
    jump[1:] = change[1:] & fixes.jumps()
    return (
        attrs[fixes.code]
        .with_columns(change=change, jump=jump)
        .filter((pl.col("jump").sum() <= pl.col("change").sum() / 10).over("key"))
        .select("name", main=pl.col("name").mode().min().over("key"))
        .filter(pl.col("name") != pl.col("main"))
        .unique()
    )


def without_placeholders(fixes: FixColumns, attrs: pl.DataFrame, report: ReadLog) -> pl.Series:
    """The trip ids, with null for a 0 or -1 that fills the time between other trips."""
    ids, settled = attrs["trip_id"], np.zeros(len(attrs), np.bool_)
    for spellings in _NO_TRIP:  # a vehicle that uses -1 for no trip may count its trips from 0
        placeholder = flags(attrs["trip_id"].cast(pl.String).is_in(spellings)) & ~settled
        if not placeholder.any():
            continue
        owner, _ = distinct(attrs.select("driver", "vehicle", "file"))
        if _fills_gaps(fixes, attrs, owner, placeholder):
            report.warn(
                "ids",
                f"trip id {ids[int(placeholder.argmax())]} was taken to mean no trip, since it "
                'comes between the others; `columns={"trip_id": NAME}` keeps it',
            )
            ids = ids.set(pl.Series(placeholder), None)
            settled = np.isin(owner, owner[placeholder])
    return ids


def _fills_gaps(fixes: FixColumns, attrs: pl.DataFrame, owner: Ints, placeholder: Bools) -> bool:
    first, last = np.inf, -np.inf
    for some in fixes.parts():
        times = some.time[placeholder[some.code]]
        first, last = np.fmin.reduce(times, initial=first), np.fmax.reduce(times, initial=last)
    if first > last:
        return False
    affected = np.isin(owner, owner[placeholder])
    part = fixes.where(
        lambda some: (some.time >= first) & (some.time <= last) & affected[some.code],
        4 * BATCH_ROWS,
    )
    part = part[np.lexsort((part.time, owner[part.code]))]
    trip = distinct(attrs.select("trip_id"))[0][part.code]
    change = np.flatnonzero((np.diff(trip) != 0) & (np.diff(owner[part.code]) == 0))
    starts, ends = placeholder[part.code[change]], placeholder[part.code[change + 1]]
    begun = np.unique(np.stack([owner[part.code], trip])[:, change[starts] + 1], axis=1).shape[1]
    # Concurrent trips alternate many times; a trip between placeholders begins once.
    between = min(starts.sum(), ends.sum(), begun) > 0.4 * len(change)
    return bool(between and len(part) >= 3 * len(change))


def _route_keys(fixes: FixColumns, attrs: pl.DataFrame) -> pl.Series:
    """`route_key` where it separates routes, and null where each stop has its own departure."""
    if not attrs["route_key"].count():
        return attrs["route_key"]
    ids = ["trip_id", "driver", "vehicle", "file"]
    plans = attrs.select(*ids, "route_key", points=spill.bincount(fixes.code, len(attrs)))
    points = pl.col("points").sum().over(*ids, "route_key")
    plans = plans.with_columns(shared=(points > 1) & pl.col("route_key").is_not_null())
    return plans.select(pl.when(pl.col("shared").all().over(ids)).then("route_key")).to_series()
