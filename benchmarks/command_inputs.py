"""The inputs of `commands.py`: places and files that Waylore's speed was not tuned on.

python benchmarks/command_inputs.py DATA FOLDER [GEOLIFE]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl

from waylore import read_city
from waylore._core import ragged
from waylore.workflows.demo.simulator import simulate

FLEETS = {"small": ("copenhagen", 500), "large": ("honolulu", 6_000)}
GEOLIFE_USERS = {
    "small": ("021", "056", "058", "060", "064"),
    "large": ("010", "020", "052", "062"),
}
_GPX = '<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1"><trk><trkseg>{}</trkseg></trk></gpx>'
_POINT = '<trkpt lat="{lat}" lon="{lon}"><time>{time}</time></trkpt>\n'


def fixes_of(trips):
    """A row for each fix, as a fleet's tracker would export them."""
    seconds = pl.from_epoch(pl.Series(trips.time.astype(int)))
    return trips.table[ragged.owners(trips.offsets)].with_columns(
        time=seconds.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        lon=pl.Series(trips.lon).round(6),
        lat=pl.Series(trips.lat).round(6),
    )


def write_gpx(fixes, path):
    points = "".join(_POINT.format(**fix) for fix in fixes.iter_rows(named=True))
    path.write_text(_GPX.format(points), encoding="utf-8")


def prepare(data, folder, geolife=None):
    for size, (place, count) in FLEETS.items():
        trips = simulate(read_city(data / "cities" / f"{place}.osm.pbf"), count).trips
        fixes_of(trips).write_csv(folder / f"{size}.csv")
        fixes_of(trips.take(np.arange(count // 100))).write_csv(folder / f"{size}-few.csv")
    write_gpx(pl.read_csv(data / "matching-truth-large/13/track.csv"), folder / "drive.gpx")
    if geolife:
        for size, users in GEOLIFE_USERS.items():
            for user in {*users, *GEOLIFE_USERS["small"]}:
                shutil.copytree(geolife / user, folder / f"{size}-geolife" / user)


if __name__ == "__main__":
    prepare(*map(Path, sys.argv[1:]))
