"""`match` and `predict` on the Porto sample copied under new ids, up to the full set's size.

python benchmarks/scale.py DATA [COPIES...]
"""

import sys
import tempfile
from pathlib import Path

from matching_speed import measured

COPY = """
import sys, polars as pl
trips, copies = pl.read_csv(sys.argv[1], infer_schema=False), int(sys.argv[3])
with open(sys.argv[2], "wb") as file:
    for n in range(copies):  # out of order, so that they must be sorted
        later = pl.col("TIMESTAMP").cast(int) + n * 7919 % copies * 9000
        copy = trips.with_columns(pl.col("TRIP_ID") + f"-{n}", later)
        copy.write_csv(file, include_header=not n)
"""


def main(data, *counts):
    trips, city = Path(data, "porto", "trips.csv"), Path(data, "porto", "map.osm.pbf")
    waylore = [sys.executable, "-m", "waylore"]
    with tempfile.TemporaryDirectory() as name:
        source, model = Path(name, "trips.csv"), Path(name, "model")
        fit = ["fit", "travel-time", trips, "--engine", "classic", "--map", city, "-o", model]
        measured([*waylore, *fit])
        commands = {
            "matched": ["match"],
            "times.parquet": ["predict", "travel-time", "--model", model],
        }
        for copies in counts or ("90", "900"):
            measured([sys.executable, "-c", COPY, trips, source, copies])
            for output, command in commands.items():
                line = [*waylore, *command, source, "--map", city, "-o", Path(name, output)]
                said, seconds, megabytes = measured(line)
                size = f"{source.stat().st_size / 1e6:,.0f} MB, {said.split()[0]} trips"
                print(f"{command[0]:8}{size:30}{seconds:8.1f} s{megabytes:8,.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
