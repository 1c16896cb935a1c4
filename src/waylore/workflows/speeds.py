"""`speeds`: the tables of speeds, their changes and a street's times, for any amount of trips."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.display import log
from waylore._core.options import option_fields
from waylore._io.files import PathLike
from waylore._io.tables import check_table_path, is_layer, write_table
from waylore.batch.journal import Tables
from waylore.batch.partitions import Job, in_memory, resumable
from waylore.city import City
from waylore.errors import InputError
from waylore.mobility import osrm
from waylore.mobility.periods import DAY_MINUTES, local_minutes
from waylore.mobility.speed_options import SpeedOptions
from waylore.mobility.speeds import WIDE_COLUMNS, summarise, tabulate, with_roads
from waylore.mobility.traversals import by_segment, used_traversals
from waylore.model.inputs import as_dataset, paths_among
from waylore.tasks import Dataset


def speeds(
    trips: object,
    city: City | PathLike | None = None,
    *,
    output: PathLike | None = None,
    cluster: str | None = None,
    jobs: int | None = None,
    **options: Any,
) -> pl.DataFrame:
    """Observed speeds by segment and hour, with percentiles, free-flow speed and delay.

    `by`, `period`, `when`, `min_traversals` and `wide` shape the table. `before` and `after`
    compare two periods, `street` and `between` time a street, and `osrm` gives each pair of nodes
    an observed or predicted speed, which a .csv holds as OSRM reads it.
    With an `output` to write, a run resumes after a kill and can use a Dask `cluster`.
    """
    settings = checked_options(options, output, paths_among(trips, city))
    if cluster is not None and output is None:
        raise InputError("`cluster=` needs an `output=`, beside which finished work is kept.")
    data = as_dataset(trips, city, jobs)
    _check_inputs(data, settings)
    what = settings.street, settings.compared is not None
    job = Job(partial(_traversals, *what), "Matching for speeds", lambda: what)
    with (
        nullcontext(in_memory(job, data))
        if output is None
        else resumable(job, data, output, cluster)
    ) as frames:
        table = _table(by_segment(frames("traversals"), data.city), data, settings)
        if output is not None and settings.osrm and check_table_path(output) == ".csv":
            osrm.write_speed_file(table, output)
        elif output is not None:
            write_table(table, output, data.city.credit)
    if table.is_empty() and (least := settings.least(len(data))) > 1:
        log.warning("No row rests on %s traversals. Lower `min_traversals=`, or group less.", least)
    return table


def checked_options(
    options: dict[str, Any], output: PathLike | None, inputs: list[PathLike]
) -> SpeedOptions:
    """Check the options and the output, before any trips are read."""
    if unknown := options.keys() - (known := option_fields(SpeedOptions)).keys():
        raise TypeError(f"`speeds` has no option `{min(unknown)}=`; it takes {', '.join(known)}.")
    settings = SpeedOptions(**options)
    if output is None:
        return settings
    check_table_path(output, inputs)
    return replace(settings, wide=is_layer(output)) if settings.wide is None else settings


def _check_inputs(data: Dataset, options: SpeedOptions) -> None:
    """Refuse, before any matching, what could give no row."""
    trips, city = data.trips, data.city
    if not trips.timed.any():
        raise InputError("Speeds need times, and these trips have none.")
    if options.osrm:
        osrm.osm_source(city)
    if options.street is not None:
        from waylore.mobility.corridors import named_segments

        named_segments(city, options.street)
        for name in options.between:
            named_segments(city, name, "between")
    periods = dict(zip(("before", "after"), options.compared or (), strict=False))
    periods |= {"when": options.grouping.when} if options.grouping.when else {}
    if not periods:
        return
    timed = np.flatnonzero(trips.timed)
    first, last = (
        local_minutes(trips, at(trips.time)[timed], timed) // DAY_MINUTES
        for at in (trips.at_start, trips.at_end)
    )
    days = np.unique(ragged.spans(first, np.maximum(last - first, 0) + 1)[1])
    minutes = np.add.outer(DAY_MINUTES * days, np.arange(DAY_MINUTES)).ravel()
    held = {keyword: period.holds(minutes) for keyword, period in periods.items()}
    for keyword in periods:
        if not held[keyword].any():
            start, end = days[[0, -1]].astype("datetime64[D]")
            raise InputError(f"No trip falls in `{keyword}=`. They run from {start} to {end}.")
    if options.compared and not (held["before"] & ~held["after"]).any():
        raise InputError("All of `before=` lies within `after=`, so there is nothing to compare.")


def _traversals(street: str | None, drivers: bool, part: Dataset, first: int) -> Tables:
    if street is None:
        return {"traversals": used_traversals(part.matched, drivers)}
    from waylore.mobility.corridors import named_segments, street_traversals

    on_street = part.city.derived(named_segments, street)
    return {"traversals": street_traversals(part.matched, on_street, first)}


def _table(batches: Iterator[pl.DataFrame], data: Dataset, options: SpeedOptions) -> pl.DataFrame:
    city, least = data.city, options.least(len(data))
    if options.street is not None:
        table = _street_table(pl.concat(batches), city, options.street, options, least)
        return table.with_columns(simulated=True) if data.trips.simulated else table
    if options.compared is not None:
        return with_roads(_changes(batches, options, least), city, data.trips.simulated)
    table = tabulate(batches, partial(summarise, city=city, least=least), options, WIDE_COLUMNS)
    if options.osrm:
        table = osrm.node_speeds(table, city)
        return table.with_columns(simulated=True) if data.trips.simulated else table
    return with_roads(table, city, data.trips.simulated)


def _changes(batches: Iterator[pl.DataFrame], options: SpeedOptions, least: int) -> pl.DataFrame:
    from waylore.mobility import speed_changes  # scipy is slow to import

    assert options.compared is not None
    summary = partial(speed_changes.compare, periods=options.compared, least=least)
    table = tabulate(batches, summary, options, speed_changes.WIDE_COLUMNS)
    table = speed_changes.with_q_values(table)
    log.info("%s", speed_changes.overview(table))
    return table


def _street_table(
    traversals: pl.DataFrame, city: City, street: str, options: SpeedOptions, least: int
) -> pl.DataFrame:
    from waylore.mobility import corridors

    streets, runs = corridors.find_corridors(traversals, city, street, options.between, least)
    if options.compared is not None:
        table = _changes(iter([runs]), options, least)
    else:
        summary = partial(corridors.reliability, corridors=streets, least=least)
        table = tabulate([runs], summary, options, corridors.WIDE_COLUMNS)
        corridors.note_missing_percentiles(table)
    table = streets[table["segment"]].hstack(table.drop("segment"))
    return table.select(pl.exclude("geometry"), "geometry")
