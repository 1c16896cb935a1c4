"""`summary`'s distances beside the straight lines between fixes, and the routes of `match`.

python benchmarks/summary.py TRIPS MAP [--drivers 50]
"""

import argparse
import time

import numpy as np
import polars as pl

import waylore as wl
from waylore._core.geometry import distance_m
from waylore.trips.clock import as_datetimes


def straight_lines(matched):
    """By driver and day, from fix to fix across all trips, without the matcher's outliers."""
    trips = matched.trips
    fixes = matched.fix_table().with_columns(
        driver=trips.table["driver"].gather(np.repeat(np.arange(len(trips)), trips.fix_counts)),
        day=as_datetimes(trips.time).dt.convert_time_zone(trips.timezone).dt.date(),
    )
    fixes = fixes.filter(pl.col("status") != "outlier").sort("driver", "time", maintain_order=True)
    lon, lat = fixes["lon"].to_numpy(), fixes["lat"].to_numpy()
    fixes = fixes.with_columns(step_m=distance_m(np.roll(lon, 1), np.roll(lat, 1), lon, lat))
    return fixes.group_by("driver", "day").agg(straight_m=pl.col("step_m").slice(1).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--drivers", type=int, default=50)
    arguments = parser.parse_args()
    trips = wl.read_trips(arguments.trips)
    drivers = trips.table["driver"]
    some = drivers.unique().sort().head(arguments.drivers)
    matched = wl.match(trips.take(drivers.is_in(some.implode()).arg_true()), arguments.map)
    start = time.process_time()
    table = wl.summary(matched)
    print(f"{len(matched.trips.lon):,} fixes in {time.process_time() - start:.1f} s of CPU time")
    table = table.join(straight_lines(matched), ["driver", "day"]).filter(pl.col("straight_m") > 0)
    ratio, whole_m = table["distance_m"] / table["straight_m"], table["distance_m"].sum()
    with_drift = ratio + table["drift_m"] / table["straight_m"]
    print(
        f"{len(table):,} days of a driver: {(ratio < 1 - 1e-6).sum()} below the straight lines, "
        f"{(with_drift < 1 - 1e-6).sum()} with parked drift; "
        f"least ratio {ratio.min():.3f}, median {ratio.median():.3f}. "
        f"The routes of `match` are {matched.routes.length_m.sum() / whole_m:.0%} of the distance."
    )


if __name__ == "__main__":
    main()
