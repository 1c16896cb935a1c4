"""A van's day in round numbers, on the maps of `tests.maps`."""

import numpy as np
import polars as pl

from tests.drives import drive
from tests.maps import degrees

EIGHT = 1_772_434_800
"""08:00 on Monday 2 March 2026, local time."""


def wait(place, start_s, end_s, every_s=20):
    seconds = np.arange(start_s + every_s, end_s, every_s)
    return np.column_stack([np.tile(place, (len(seconds), 1)), seconds])


def go(start_s, *corners, **options):
    return drive(*corners, start_s=start_s, **({"every_s": 20} | options))


def log(*parts, **columns):
    east, north, seconds = np.vstack(parts).T
    lon, lat = degrees(east, north)
    return pl.DataFrame({"lon": lon, "lat": lat, "time": EIGHT + seconds}).with_columns(
        **{name: pl.lit(value) for name, value in columns.items()}
    )


def round_trip(**columns):
    """An hour at the depot, 2 km out, half an hour there, 2 km back, 20 minutes at the depot."""
    depot, shop = (0, 0), (2000, 0)
    return log(
        wait(depot, -20, 3600),
        go(3600, depot, shop),
        wait(shop, 3800, 5600),
        go(5600, shop, depot),
        wait(depot, 5800, 7020),
        **columns,
    )
