"""The inputs of `commands.py`: places and files that Waylore's speed was not tuned on.

python benchmarks/command_inputs.py DATA FOLDER [GEOLIFE]
"""

import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
from pypolyline.cutil import encode_coordinates

from waylore import read_city
from waylore._core import ragged
from waylore.workflows.demo.simulator import simulate

sys.path.append(str(Path(__file__).parents[1]))
from tests.trips import exports

FORMAT_FIXES = {"small": 20_000, "large": 200_000}
FLEETS = {"small": ("copenhagen", 500), "large": ("honolulu", 6_000)}
GEOLIFE_USERS = {
    "small": ("021", "056", "058", "060", "064"),
    "large": ("010", "020", "052", "062"),
}


def fixes_of(trips):
    """A row for each fix, as a fleet's tracker would export them."""
    seconds = pl.from_epoch(pl.Series(trips.time.astype(int)))
    return trips.table[ragged.owners(trips.offsets)].with_columns(
        time=seconds.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        lon=pl.Series(trips.lon).round(6),
        lat=pl.Series(trips.lat).round(6),
    )


def write_formats(count, folder):
    """One log of a fix a second in each format, as encoded lines, and as files of 20 fixes."""
    steps = np.random.default_rng(0).normal(0, 0.05, count).cumsum()
    lon, lat = (np.round(10 + 1e-4 * turn(steps).cumsum(), 6) for turn in (np.cos, np.sin))
    fixes = pl.DataFrame({"time": 1_700_000_000 + np.arange(count), "lon": lon, "lat": lat + 40})
    (folder / "files").mkdir(parents=True)
    for name, write in exports.WRITERS.items():
        content = write(fixes)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", fixes.write_csv())
    lines = (part.drop("time").rows() for part in fixes.iter_slices(200))
    encoded = pl.DataFrame({"polyline": [encode_coordinates(line, 5).decode() for line in lines]})
    encoded.write_csv(folder / "polylines.csv")
    for number, part in enumerate(fixes.with_columns(pl.from_epoch("time")).iter_slices(20)):
        part.write_csv(folder / "files" / f"{number}.csv")


def prepare(data, folder, geolife=None):
    for size, count in FORMAT_FIXES.items():
        write_formats(count, folder / f"{size}-formats")
    for size, (place, count) in FLEETS.items():
        trips = simulate(read_city(data / "cities" / f"{place}.osm.pbf"), count).trips
        fixes_of(trips).write_csv(folder / f"{size}.csv")
        fixes_of(trips.take(np.arange(count // 100))).write_csv(folder / f"{size}-few.csv")
    drive = pl.read_csv(data / "matching-truth-large/13/track.csv", try_parse_dates=True)
    drive = drive.with_columns(pl.col("time").dt.epoch("s"))
    (folder / "drive.gpx").write_text(exports.gpx(drive), encoding="utf-8")
    if geolife:
        for size, users in GEOLIFE_USERS.items():
            for user in {*users, *GEOLIFE_USERS["small"]}:
                shutil.copytree(geolife / user, folder / f"{size}-geolife" / user)


if __name__ == "__main__":
    prepare(*map(Path, sys.argv[1:]))
