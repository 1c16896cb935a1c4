"""How often each driver takes a detour, and whether that is more than chance allows."""

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats

_Z = 1.96
_FALSE_DISCOVERY_RATE = 0.05


def detour_rates(table: pl.DataFrame) -> pl.DataFrame:
    """A row for each driver, from trips' `driver`, `detour_score`, `detour_reason` and `extra_m`.

    The interval is Wilson's, at 95%. `above_fleet` is a one-sided exact test against all other
    drivers. Among hundreds of drivers some stand out by chance, so the tests are corrected.
    """
    from scipy.special import bdtrc

    is_detour = pl.col("detour_reason").cast(pl.String).eq_missing("detour")
    drivers = (
        table.drop_nulls("detour_score")
        .group_by("driver")
        .agg(
            trips=pl.len().cast(pl.Int64),
            detours=is_detour.sum().cast(pl.Int64),
            extra_m=pl.col("extra_m").filter(is_detour).sum(),
        )
    )
    trips, detours = drivers["trips"].to_numpy(), drivers["detours"].to_numpy()
    middle = (detours + _Z**2 / 2) / (trips + _Z**2)
    margin = _Z * np.sqrt(detours * (trips - detours) / trips + _Z**2 / 4) / (trips + _Z**2)
    # Given the fleet's number of detours, a driver's part of them follows their part of the trips.
    chance = bdtrc(detours - 1, detours.sum(), trips / max(trips.sum(), 1))
    return drivers.select(
        "driver",
        "trips",
        "detours",
        rate=detours / trips,
        rate_low=np.where(detours > 0, middle - margin, 0.0),
        rate_high=(middle + margin).clip(max=1),
        extra_m="extra_m",
        above_fleet=_discoveries(chance),
    ).sort("rate_low", "driver", descending=[True, False], nulls_last=True)


def _discoveries(chance: Floats) -> Bools:
    """The Benjamini-Hochberg procedure."""
    rising = np.sort(chance)
    passes = rising <= _FALSE_DISCOVERY_RATE * np.arange(1, len(chance) + 1) / max(len(chance), 1)
    return np.asarray(chance <= rising[passes].max(initial=-1))
