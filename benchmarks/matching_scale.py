"""`waylore match` on a Parquet file of trips, and on ten copies of it under new ids.

python benchmarks/matching_scale.py TRIPS.parquet MAP
"""

import sys
import tempfile

from matching_speed import measured

COPY = """
import sys, polars as pl
trips = pl.scan_parquet(sys.argv[1])
copies = (trips.with_columns(pl.col("trip_id").cast(pl.Int64) * 10 + n) for n in range(10))
pl.concat(copies).sink_parquet(sys.argv[2])
"""


def main(trips, city):
    with tempfile.TemporaryDirectory() as folder:
        measured([sys.executable, "-c", COPY, trips, f"{folder}/ten.parquet"])
        for name, source in (("once", trips), ("ten times", f"{folder}/ten.parquet")):
            command = ["-m", "waylore", "match", source, "--map", city, "-o", f"{folder}/out"]
            _, seconds, megabytes = measured([sys.executable, *command])
            print(f"{name:10}{seconds:8.1f} s{megabytes:8,.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
