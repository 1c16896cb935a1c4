"""A travel diary: each driver's stays, the legs between them with their modes, and the gaps."""

from collections.abc import Callable

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore.mobility.logs import Logs
from waylore.mobility.stays import Stays, with_times
from waylore.tasks.legs import find_legs
from waylore.trips import Trips

_PROMPT_S = 60.0
"""A leg starts at a stay's last fix if the departure followed within this time."""
_SHORTEST_ROW_S = 300.0
"""A shorter time between two rows goes to the leg beside it."""


def leg_rows(stays: Stays, modes: Callable[[Trips], pl.DataFrame]) -> pl.DataFrame:
    """The legs between these stays. `modes` gives trips a `mode` and its `probability`."""
    logs = stays.logs
    prompt = stays.departure - logs.time[stays.last] <= _PROMPT_S
    ends = np.minimum(stays.last + ~prompt, len(logs.time) - 1)
    edges = np.zeros(len(logs.time) + 1, int)
    np.add.at(edges, stays.first + 1, 1)
    np.subtract.at(edges, ends + 1, 1)
    offsets = logs.cut_before(np.cumsum(edges[:-1]) > 0).offsets
    first, counts = offsets[:-1][np.diff(offsets) > 1], np.diff(offsets)[np.diff(offsets) > 1]
    stretches = logs.as_trips(first, counts)
    legs = find_legs(stretches) if len(first) else None
    if legs is None or not len(legs.trip):
        return _rows(logs, first[:0], first[:0])
    start = legs.start + (first - stretches.offsets[:-1])[legs.trip]
    found = modes(logs.as_trips(start, legs.fixes)).select("mode", "probability")
    return _rows(logs, start, start + legs.fixes - 1).hstack(found)


def _rows(logs: Logs, first: Ints, last: Ints) -> pl.DataFrame:
    along_m: Floats = np.cumsum(logs.step_m)
    columns = {
        "driver": logs.driver[first],
        "start": logs.time[first],
        "end": logs.time[last],
        "distance_m": along_m[last] - along_m[first],
        "lon": logs.lon[first],
        "lat": logs.lat[first],
        "end_lon": logs.lon[last],
        "end_lat": logs.lat[last],
    }
    return pl.DataFrame(columns).with_columns(kind=pl.lit("leg"))


def diary_table(stays: pl.DataFrame, legs: list[pl.DataFrame]) -> pl.DataFrame:
    """Stays with their places and legs in order, with a `gap` for any time that neither covers."""
    stays = stays.select(
        *("driver", "place", "lon", "lat"),
        start="arrival",
        end="departure",
        end_lon="lon",
        end_lat="lat",
        kind=pl.lit("stay"),
    )
    no_modes = pl.DataFrame(schema={"mode": pl.String, "probability": pl.Float64})
    table = pl.concat([stays, *legs, no_modes], how="diagonal_relaxed").sort("driver", "start")
    start, end, is_leg = pl.col("start"), pl.col("end"), pl.col("kind") == "leg"
    before, after = end.shift().over("driver"), start.shift(-1).over("driver")
    meets_last = is_leg & ((start - before).abs() < _SHORTEST_ROW_S) & (before < end)
    table = table.with_columns(start=pl.when(meets_last).then(before).otherwise(start))
    meets_next = is_leg & (after - end).is_between(0, _SHORTEST_ROW_S)
    table = table.with_columns(end=pl.when(meets_next).then(after).otherwise(end))
    gaps = table.select(
        "driver",
        start=end.cum_max().over("driver"),
        end=after,
        lon="end_lon",
        lat="end_lat",
        end_lon=pl.col("lon").shift(-1),
        end_lat=pl.col("lat").shift(-1),
        kind=pl.lit("gap"),
    ).filter(end > start)
    table = pl.concat([table, gaps], how="diagonal_relaxed").sort("driver", "start", "end")
    return with_times(table.with_columns(duration_s=end - start), "start", "end").select(
        *("driver", "kind", "local_start", "local_end", "duration_s", "place", "mode"),
        *("probability", "distance_m", "lon", "lat", "end_lon", "end_lat", "start", "end"),
    )
