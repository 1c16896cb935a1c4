"""How many trips used each road, and how fast they went in each hour."""

from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore.city import City
from waylore.matching import MatchedTrips
from waylore.report.base_map import BaseMap

_MOST_CELLS = 1_200_000
"""Speeds, each of one segment in one hour."""
_FEWEST_PASSES = 3
_SMALL_FLEET = 100
"""With fewer trips than this, a single pass is all that most roads have."""


def passes(matched: MatchedTrips) -> Ints:
    """How often each segment was driven."""
    routes = matched.routes
    return np.bincount(routes.segment[routes.metres > 0], minlength=len(matched.city))


def busiest_street(matched: MatchedTrips) -> tuple[str, int] | None:
    """Of the streets with the most driven pieces, the one that most trips used; and how many."""
    names, routes = matched.city.pieces["name"], matched.routes
    counts = pl.DataFrame({"name": names, "passes": passes(matched).reshape(-1, 2).sum(axis=1)})
    busy = counts.filter(pl.col("passes") > 0).drop_nulls().sort("passes", "name", descending=True)
    used = {}
    for name in busy["name"].unique(maintain_order=True).head(5):
        on_it = np.repeat(names.eq_missing(name).to_numpy(), 2)[routes.segment]
        used[name] = int(np.count_nonzero(ragged.sums(on_it, routes.offsets)))
    return max(used.items(), key=lambda pair: pair[1], default=None)


def traffic_data(
    matched: MatchedTrips, speed_sums: pl.DataFrame, base: BaseMap
) -> tuple[dict[str, Any], list[str]]:
    """For traffic.js, with notes on what is left out. The sums are `frames.speed_sums`."""
    counts = passes(matched)
    drawn = np.add.outer(2 * base.pieces, [0, 1]).ravel()
    segment, hour = np.divmod(speed_sums["key"].to_numpy(), 24)
    cells = speed_sums.with_columns(
        segment=2 * base.numbers[segment >> 1] + (segment & 1), hour=hour, busy=counts[segment]
    )
    cells, notes = cells.filter(pl.col("segment") >= 0), []
    if len(cells) > _MOST_CELLS:
        least = cells["busy"].sort(descending=True)[_MOST_CELLS]
        cells = cells.filter(pl.col("busy") > least)
        notes = [f"Speeds are shown only for roads driven more than {least:,} times each way."]
    cells = cells.sort("segment", "hour")
    key = (cells["segment"] * 24 + cells["hour"]).to_numpy()
    data = {
        "passes": counts[drawn].tolist(),
        "fewestPasses": 1 if len(matched) < _SMALL_FLEET else _FEWEST_PASSES,
        "cellSteps": np.diff(key, prepend=0).tolist(),
        "cellPasses": cells["traversals"].to_list(),
        "cellTenthsKmh": (36 * cells["metres"] / cells["seconds"]).round().cast(int).to_list(),
        # Speeds add up by time, not by passes: a trip may cover only a few metres of a road.
        "cellSeconds": [float(f"{seconds:.3g}") for seconds in cells["seconds"]],
    }
    return data, notes


def segment_numbers(city: City, ids: Ints) -> Ints:
    """The number of the segment with each id; -1 where the city has none."""
    known = city.network.segment_id
    order = np.argsort(known)
    found = order[np.searchsorted(known, ids, sorter=order).clip(max=len(order) - 1)]
    return np.where(known[found] == ids, found, -1)
