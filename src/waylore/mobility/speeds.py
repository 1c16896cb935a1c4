"""Observed speeds by segment and time: means, percentiles, free-flow speed and delay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._io import spill
from waylore.city import City
from waylore.city.model import ROAD_CLASSES
from waylore.city.routes import ROW, Routes, route_wkb
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.mobility.periods import Grouping
from waylore.mobility.speed_options import SpeedOptions
from waylore.mobility.traversals import by_segment, used_traversals

WIDE_COLUMNS = ("speed_kmh", "delay_s", "traversals")
_PERCENTILES = (15, 50, 85)
_FREE_FLOW_PERCENTILE, _FREE_FLOW_TRAVERSALS = 85, 10
_BATCH_FIXES = 100_000


class Cells(NamedTuple):
    """Rows sorted by a key, and within each key by a value."""

    keys: Ints
    offsets: Ints
    order: Ints
    values: Floats
    """In that order."""

    @classmethod
    def of(cls, keys: Ints, values: Floats) -> "Cells":
        """Keys and values must not be negative; nor keys reach 2**40."""
        rank = values.astype(np.float32).view(np.int32) >> 8  # ordered as the floats are
        order = np.argsort(keys.astype(np.int64) << 23 | rank)
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        return cls(keys[starts], np.append(starts, len(keys)), order, values[order].astype(float))

    @property
    def counts(self) -> Ints:
        return np.diff(self.offsets)

    def sums(self, column: Floats) -> Floats:
        return ragged.sums(column[self.order], self.offsets)

    def percentile(self, percent: float) -> Floats:
        """Of each key's values, interpolated linearly."""
        below, share = np.divmod((self.counts - 1) * percent / 100, 1)
        low = self.offsets[:-1] + below.astype(np.int64)
        high = np.minimum(low + 1, self.offsets[1:] - 1)
        return np.asarray((1 - share) * self.values[low] + share * self.values[high])


def speed_table(matched: MatchedTrips, **options: Any) -> pl.DataFrame:
    """The plain table of `waylore.speeds`: `segment_speeds` with each road's id, name and line."""
    return with_roads(segment_speeds(matched, **options), matched.city, matched.trips.simulated)


def segment_speeds(matched: MatchedTrips, **options: Any) -> pl.DataFrame:
    """`summarise` for trips that are already matched. The options are `SpeedOptions`."""
    settings, city = SpeedOptions(**options), matched.city
    summary = partial(summarise, city=city, least=settings.least(len(matched)))
    return tabulate(by_segment(_in_parts(matched), city), summary, settings, WIDE_COLUMNS)


def _in_parts(matched: MatchedTrips) -> Iterator[pl.DataFrame]:
    for span in spill.releasing(ragged.batches(matched.trips.offsets, _BATCH_FIXES) or [(0, 0)]):
        yield used_traversals(matched.take(np.arange(*span)))


def tabulate(
    batches: Iterable[pl.DataFrame],
    summary: Callable[[pl.DataFrame, Grouping], pl.DataFrame],
    options: SpeedOptions,
    wide_columns: Sequence[str],
) -> pl.DataFrame:
    """Summarise each batch: a row for each `segment` and group or, if `wide`, for each segment."""
    grouping = options.grouping
    if not (options.wide and grouping.by):
        return pl.concat(summary(batch, grouping) for batch in batches)
    pairs = [(summary(one, replace(grouping, by=[])), summary(one, grouping)) for one in batches]
    whole, grouped = (pl.concat(tables) for tables in zip(*pairs, strict=True))
    return _widened(whole, grouped, grouping, wide_columns)


def summarise(batch: pl.DataFrame, grouping: Grouping, city: City, least: int) -> pl.DataFrame:
    """A row for each `segment` (its index) and group, with the sums `metres` and `seconds`."""
    free_flow = free_flow_speeds(batch, city)
    group = grouping.groups(batch["minute"].to_numpy())
    segment, metres, seconds = (
        batch[name].to_numpy()[group >= 0] for name in ("segment", "metres", "seconds")
    )
    keys = segment.astype(np.int64) * grouping.count + group[group >= 0]
    cells = Cells.of(keys, 3.6 * metres / seconds)
    segment, group = np.divmod(cells.keys, grouping.count)
    total_m, total_s = cells.sums(metres), cells.sums(seconds)
    free_flow = free_flow[np.searchsorted(free_flow["segment"].to_numpy(), segment)]
    length_m = city.network.length_m[segment]
    travel_time_s = length_m * total_s / total_m
    free_flow_s = 3.6 * length_m / free_flow["free_flow_kmh"].to_numpy()
    return pl.DataFrame(
        {
            "segment": segment,
            **{column.name: column for column in grouping.columns(group)},
            "traversals": cells.counts,
            "metres": total_m,
            "seconds": total_s,
            "speed_kmh": 3.6 * total_m / total_s,
            **{f"speed_kmh_p{percent}": cells.percentile(percent) for percent in _PERCENTILES},
            **free_flow.drop("segment").to_dict(),
            "travel_time_s": travel_time_s,
            "delay_s": np.maximum(travel_time_s - free_flow_s, 0),
        }
    ).filter(cells.counts >= least)


def free_flow_speeds(batch: pl.DataFrame, city: City) -> pl.DataFrame:
    """Each segment's 85th percentile at all hours; the map's speed if it has few traversals."""
    speed_kmh = (3.6 * batch["metres"] / batch["seconds"]).to_numpy()
    cells = Cells.of(batch["segment"].to_numpy(), speed_kmh)
    observed = cells.counts >= _FREE_FLOW_TRAVERSALS
    mapped_kmh = (3.6 * city.network.speed_mps[cells.keys].astype(float)).round(3)
    kmh = np.where(observed, cells.percentile(_FREE_FLOW_PERCENTILE), mapped_kmh)
    return pl.DataFrame(
        {"segment": cells.keys, "free_flow_kmh": kmh, "free_flow_observed": observed}
    )


def with_roads(table: pl.DataFrame, city: City, simulated: bool) -> pl.DataFrame:
    """Replace `segment` by the segment's ids, name, class, length and line, and drop the sums."""
    segment = table["segment"].to_numpy()
    distinct, which = np.unique(segment, return_inverse=True)
    lines = segment_lines(city, distinct, np.ones(len(distinct), np.int64))
    roads = road_columns(city, segment).with_columns(length_m=city.network.length_m[segment])
    table = roads.hstack(table.drop("segment", "metres", "seconds", strict=False))
    table = table.with_columns(lines.gather(which))
    return table.with_columns(simulated=True) if simulated else table


def road_columns(city: City, segment: Ints) -> pl.DataFrame:
    """The ids, name and class of each of these segments."""
    return pl.DataFrame(
        {
            "segment_id": city.network.segment_id[segment],
            "way_id": city.way_ids[segment],
            "name": road_names(city).gather(segment >> 1),
            "road_class": pl.Series(ROAD_CLASSES).gather(city.network.road_class[segment]),
        }
    )


def road_names(city: City) -> pl.Series:
    """Each piece's name or, for want of one, its route number."""
    return city.pieces.select(pl.coalesce("name", "ref")).to_series()


def segment_lines(city: City, segments: Ints, counts: Ints) -> pl.Series:
    """The WKB of chains of whole segments, with so many in each chain."""
    rows = np.zeros(len(segments), ROW)
    rows["segment"], rows["to_m"] = segments, city.network.length_m[segments]
    return route_wkb(city, Routes.of_rows(counts, rows))


def _widened(
    whole: pl.DataFrame, grouped: pl.DataFrame, grouping: Grouping, values: Sequence[str]
) -> pl.DataFrame:
    """Add to the ungrouped table the values of each group, in columns such as `speed_kmh_08`."""
    parts = grouped.partition_by(grouping.by, as_dict=True)
    every = pl.DataFrame(grouping.columns(np.arange(grouping.count))).rows()
    added = []
    for value in values:
        for labels in filter(parts.__contains__, every):
            suffix = "_".join(f"{one:02}" if isinstance(one, int) else one for one in labels)
            found = whole.select("segment").join(
                parts[labels].select("segment", value), "segment", "left", maintain_order="left"
            )
            added.append(found[value].alias(f"{value}_{suffix}"))
    if clash := {column.name for column in added} & set(whole.columns):
        raise InputError(f"The table already has a column {min(clash)}; rename that `period=`.")
    return whole.with_columns(added)
