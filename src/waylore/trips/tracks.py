"""Which rows belong together.

A track is the rows of one trip id, or of one log that has yet to be cut into trips.
"""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints
from waylore._io import spill
from waylore.trips.aliases import one_spelling
from waylore.trips.cutting import ROAD_M_S, STOP_S, leaps
from waylore.trips.plans import route_departures
from waylore.trips.rows import BATCH_ROWS, Account, Fixes, distinct, flags, subset

_LONGEST_TRIP_S = 12 * 3600
_LONGEST_PAUSE_S = 3600
_HANDOVER_S = 90
_OWNERS = ("driver", "vehicle")


def gather_tracks(
    fixes: Fixes, labels: pl.DataFrame, account: Account
) -> tuple[pl.DataFrame, Ints]:
    """Put each track's rows together, in file order. Returns a row per track, and offsets."""
    labels = _settle_plain_ids(fixes, labels, account)
    for owner in _OWNERS:
        labels = labels.with_columns(one_spelling(fixes, labels[owner], account))
        if 0 < labels[owner].null_count() < len(labels):  # given on a trip's first row only, say
            named = pl.col(owner).drop_nulls()
            sole = pl.when(named.n_unique() == 1).then(named.first()).over("trip_id", "file")
            sole = pl.when(pl.col("trip_id").is_not_null()).then(sole)
            labels = labels.with_columns(pl.col(owner).fill_null(sole))
    labels = _join_handovers(fixes, labels, account)
    # Nothing ties one file's log to another's but a driver or a vehicle.
    unowned = pl.col("trip_id").is_null() & pl.all_horizontal(pl.col(_OWNERS).is_null())
    own_file = pl.when(unowned | pl.col("part").is_not_null()).then("file")
    keys = labels.select(
        "trip_id", *_OWNERS, "log", "part", own_file, route_departures(fixes, labels)
    )
    track, _ = distinct(keys)
    if labels["file"].n_unique() > 1 and _ids_restart(fixes, labels, track):
        has_id = pl.col("trip_id").is_not_null()
        track, _ = distinct(
            keys.with_columns(file=pl.when(has_id).then(labels["file"]).otherwise("file"))
        )
    first_labels = np.flatnonzero(np.diff(np.maximum.accumulate(track), prepend=-1))
    return subset(labels, first_labels), _group(fixes, labels, track)


def _group(fixes: Fixes, labels: pl.DataFrame, track_of_label: Ints) -> Ints:
    count = int(track_of_label.max()) + 1
    in_log = flags(labels["log"].is_not_null() & labels["vehicle"].is_not_null())
    if not in_log.any() or not 0 < labels["driver"].null_count() < len(labels):
        return fixes.group(fixes.look_up(track_of_label), count)
    vehicle, vehicles = distinct(labels.select("vehicle"))
    offsets = fixes.group(fixes.look_up(vehicle), len(vehicles))
    track, driver = fixes.look_up(track_of_label), labels["driver"].rank("dense")
    for first, last in spill.paced(ragged.batches(offsets, BATCH_ROWS)):
        rows = slice(offsets[first], offsets[last])
        _adopt_driverless(fixes[rows], track[rows], in_log, vehicle, driver)
    return fixes.group(track, count)


def _adopt_driverless(
    fixes: Fixes, track: Ints, in_log: Bools, vehicle: Ints, driver: pl.Series
) -> None:
    """In a vehicle's log, put fixes that lack a driver in the `track` of its driver just then."""
    row = np.flatnonzero(in_log[fixes.label] & np.isfinite(fixes.time))
    label = fixes.label[row]
    log = pl.DataFrame({"row": row, "vehicle": vehicle[label], "time": fixes.time[row]})
    log = log.with_columns(driver=driver.gather(label)).sort("time", "driver")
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


def _settle_plain_ids(fixes: Fixes, labels: pl.DataFrame, account: Account) -> pl.DataFrame:
    """A column called `id` names vehicles if its values last longer than trips do."""
    plain = flags(labels["plain_id"])
    if not plain.any() or any(labels[owner].count() for owner in _OWNERS):
        return labels
    first, last = np.full(len(labels), np.nan), np.full(len(labels), np.nan)
    for part in fixes.parts():
        np.fmin.at(first, part.label, part.time)
        np.fmax.at(last, part.label, part.time)
    spans = labels.select("trip_id", first=first, last=last).filter(plain).group_by("trip_id")
    span_s = spans.agg(s=pl.col("last").max() - pl.col("first").min())["s"].fill_nan(0)
    if (span_s > _LONGEST_TRIP_S).sum() <= len(span_s) / 2:
        return labels
    account.note("ids", "the column 'id' names vehicles; --column trip_id=id makes each one trip")
    return labels.with_columns(
        vehicle=pl.when("plain_id").then("trip_id"),
        trip_id=pl.when(~pl.lit(pl.Series(plain))).then("trip_id"),
        log=pl.when("plain_id").then(pl.lit("", pl.Categorical)).otherwise("log"),
    )


def _join_handovers(fixes: Fixes, labels: pl.DataFrame, account: Account) -> pl.DataFrame:
    """Give a trip that carries straight on under another driver, or a typo, to its main one.

    Any other id that two drivers or vehicles share stands for two trips.
    """
    if labels["trip_id"].drop_nulls().n_unique() == labels["trip_id"].count():
        return labels
    owner, owners = distinct(labels.select(_OWNERS))
    ids = labels.select("trip_id", owner=owner)
    shared = (pl.col("owner").n_unique().over("trip_id") > 1) & pl.col("trip_id").is_not_null()
    part = fixes.placed(ids.select(shared).to_series().to_numpy(), 4 * BATCH_ROWS)
    if not 0 < len(part) < 4 * BATCH_ROWS:  # beyond that, each vehicle counts its own trips
        return labels
    trip, _ = distinct(labels.select("trip_id"))
    part = part[np.lexsort((part.time, trip[part.label]))]
    step_s = np.diff(part.time)
    smooth = np.append(True, ~leaps(part, ROAD_M_S) & (step_s > 0) & (step_s <= _HANDOVER_S))
    change = pl.col("owner").diff().fill_null(0) != 0
    blank = (labels["driver"].cast(pl.String) == "NA")[part.label]  # R's word, on any row at all
    main = (
        ids[part.label]
        .with_columns(smooth=smooth, blank=blank)
        .group_by("trip_id")
        .agg(
            main=pl.col("owner").mode().min(),
            joined=((change.sum() <= 2) | pl.col("blank").any())
            & (pl.col("smooth") | ~change).all(),
        )
        .filter("joined")
    )
    account.tally("drivers", "trips given to the main one of several", len(main))
    found = ids.join(main, "trip_id", "left", maintain_order="left")
    return labels.with_columns(owners[found["main"].fill_null(found["owner"])])


def _ids_restart(fixes: Fixes, labels: pl.DataFrame, track: Ints) -> bool:
    """Whether files number their trips afresh, as against sharing trips that run on across them."""
    file, _ = distinct(labels.select("file"))
    pairs = pl.DataFrame({"track": track, "file": file}).filter(labels["trip_id"].is_not_null())
    shared = pairs.unique().filter(pl.col("track").is_duplicated())["track"].unique().sort()
    sampled = np.isin(track, shared.gather_every(len(shared) // 1000 + 1).to_numpy())
    part = fixes.placed(sampled, 4 * BATCH_ROWS)
    part = part[np.lexsort((part.time, track[part.label]))]
    joins = (np.diff(track[part.label]) == 0) & (np.diff(file[part.label]) != 0)
    planned = flags(labels["planned"])[part.label[1:]]
    broken = leaps(part) | ~(np.diff(part.time) <= _LONGEST_PAUSE_S) | planned
    return bool((broken & joins).sum() > joins.sum() / 4)
