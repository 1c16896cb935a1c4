"""Stays beside trackintel's on GeoLife: agreement and CPU time. Needs benchmarks/requirements.txt.

python benchmarks/stays.py GEOLIFE/Data [--every 12]
"""

import argparse
import time
from pathlib import Path

import geopandas
import numpy as np
import polars as pl
import trackintel

import waylore as wl
from waylore._core.geometry import distance_m
from waylore.mobility.logs import COLD_START_M
from waylore.trips.clock import as_datetimes

THRESHOLDS = ((100, 300), (50, 600))
GAP_S = 900


def timed(call, *arguments, **options):
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def peer_stays(positions, radius_m, min_s):
    """trackintel's stay points with the fix that ends each, and its seconds."""
    (_, found), seconds = timed(
        positions.generate_staypoints,
        dist_threshold=radius_m,
        time_threshold=min_s / 60,
        gap_threshold=GAP_S / 60,
        include_last=True,
    )
    table = pl.from_pandas(found[["user_id", "started_at", "finished_at"]])
    table.columns = ["driver", "arrival", "departure"]
    return table.cast({pl.Datetime: pl.Datetime("ms", "UTC")}), seconds


def overlaps(stays, others):
    """For each stay, whether one of the others is by the same driver at the same time."""
    latest = (
        stays.with_row_index()
        .sort("departure")
        .join_asof(
            others.select("driver", since="arrival", until="departure").sort("since"),
            left_on="departure",
            right_on="since",
            by="driver",
            allow_exact_matches=False,
            check_sortedness=False,
        )
    )
    return (
        latest.sort("index")
        .select(pl.col("until") > pl.col("arrival"))
        .to_series()
        .fill_null(False)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=12, help="take every n-th user")
    arguments = parser.parse_args()
    trips = wl.read_trips(sorted(arguments.data.glob("[0-9]*"))[:: arguments.every], cut=False)
    fixes = pl.DataFrame({"lon": trips.lon, "lat": trips.lat}).with_columns(
        user_id=trips.table["driver"].gather(np.repeat(np.arange(len(trips)), trips.fix_counts)),
        tracked_at=as_datetimes(trips.time),
    )
    fixes = fixes.unique(["user_id", "tracked_at"], keep="first").sort("user_id", "tracked_at")
    trips = wl.read_trips(fixes.rename({"user_id": "driver", "tracked_at": "time"}), cut=False)
    points = geopandas.points_from_xy(fixes["lon"], fixes["lat"])
    frame = fixes.select("user_id", "tracked_at").to_pandas()
    positions = trackintel.Positionfixes(geopandas.GeoDataFrame(frame, geometry=points, crs=4326))
    lon, lat = fixes["lon"].to_numpy(), fixes["lat"].to_numpy()
    jumps = fixes.filter(distance_m(np.roll(lon, 1), np.roll(lat, 1), lon, lat) > COLD_START_M)
    jumps = jumps.select(driver="user_id", departure="tracked_at")
    since = pl.col("tracked_at").shift().over("user_id") - pl.duration(seconds=1)
    gaps = fixes.select(driver="user_id", arrival=since, departure="tracked_at")
    gaps = gaps.filter((pl.col("departure") - pl.col("arrival")).dt.total_seconds() > GAP_S + 1)
    print(f"{len(fixes):,} fixes of {fixes['user_id'].n_unique()} users")
    wl.stays(trips.take([0]))  # compiles
    for radius_m, min_s in THRESHOLDS:
        theirs, their_s = peer_stays(positions, radius_m, min_s)
        limits = {"radius_m": radius_m, "min_s": min_s}
        same, same_s = timed(wl.stays, trips, preset="trackintel", **limits)
        ours, our_s = timed(wl.stays, trips, **limits)
        equal = len(same.join(theirs, theirs.columns, "semi"))
        missed = theirs.filter(~overlaps(theirs, ours))
        extra = ours.filter(~overlaps(ours, theirs))
        rides = len(missed.join(jumps, jumps.columns, "semi"))
        print(
            f"{radius_m} m, {min_s} s: trackintel {len(theirs):,} stays in {their_s:.2f} s\n"
            f"  preset trackintel: {len(same):,} in {same_s:.2f} s ({their_s / same_s:.0f}x); "
            f"{equal:,} with the same arrival and departure\n"
            f"  default: {len(ours):,} in {our_s:.2f} s ({their_s / our_s:.0f}x); overlaps "
            f"{1 - len(missed) / len(theirs):.1%} of trackintel's; of the other {len(missed)}, "
            f"{rides} end in a jump of over {COLD_START_M:.0f} m; "
            f"of the {len(extra):,} that overlap none of trackintel's, "
            f"{overlaps(extra, gaps).sum():,} hold or end in a silence of over {GAP_S} s"
        )


if __name__ == "__main__":
    main()
