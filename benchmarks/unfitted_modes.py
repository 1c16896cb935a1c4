"""Transport modes with no fitted model, on the halves of two data sets that were held out.

python benchmarks/unfitted_modes.py MOBILITYNET_TRIPS GEOLIFE_FOLDER [--map BEIJING]

Routes (within each mode) and users are sorted by name and go in turn to the half on which the
priors were chosen and to the held-out one. Intervals resample routes or users.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from waylore.city import City, read_city
from waylore.engines.classic.mode import ClassicMode
from waylore.evaluation.scoring import intervals
from waylore.tasks import Dataset, statuses
from waylore.tasks.fix_filter import keep_fixes
from waylore.tasks.legs import downsample
from waylore.tasks.mode import MODES, TASK
from waylore.trips import Trips, read_trips

FIVE_MODES = {"ebike": "bike", "escooter": "bike", "subway": "train", "light_rail": "train"}
TURN = pl.col("driver").rank("dense")


def print_halves(name: str, trips: Trips, city: City | None = None) -> None:
    protocol = TASK.protocol(Dataset(trips, city), 0)
    predictions = ClassicMode.unfitted().predict(protocol.questions)
    errors = TASK.errors(protocol, predictions).hstack(predictions)
    held = trips.table["held"].gather(protocol.rows)
    for half, rows in (("chosen on", errors.filter(~held)), ("held out", errors.filter(held))):
        low, high = intervals(TASK, rows, 0)["accuracy_pct"]
        recall = [f"{mode} {rows.filter(actual=mode)['correct'].mean():.0%}" for mode in MODES]
        print(
            f"{name}, {half}: {rows['correct'].mean():.1%} ({low:.0f} to {high:.0f}) of "
            f"{len(rows):,}; {', '.join(recall)}; "
            f"unknown {(rows['mode'] == 'unknown').mean():.1%}; "
            f"mean probability {rows['probability'].mean():.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mobilitynet", type=Path)
    parser.add_argument("geolife", type=Path)
    parser.add_argument("--map", type=Path)
    arguments = parser.parse_args()

    phones = read_trips(arguments.mobilitynet)
    table = phones.table.with_columns(pl.col("mode").cast(pl.String).replace(FIVE_MODES))
    phones = replace(phones, table=table.with_columns(held=TURN.over("mode") % 2 == 0))
    print_halves("MobilityNet", phones)
    print_halves("MobilityNet without accuracy", replace(phones, fix_values={}))

    data = Dataset(read_trips([one.parent for one in arguments.geolife.rglob("labels.txt")]))
    trips = data.trips.take(statuses(data, TASK.exclusions(data))[1])
    trips = replace(trips, table=trips.table.with_columns(held=TURN % 2 == 0))
    print_halves("GeoLife", trips)
    for least_s in (30, 60):
        thinned = keep_fixes(trips, np.flatnonzero(downsample(trips, least_s)))
        print_halves(f"GeoLife at {least_s} s", thinned)
    if arguments.map:
        print_halves("GeoLife with the map", trips, read_city(arguments.map))


if __name__ == "__main__":
    main()
