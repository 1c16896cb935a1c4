"""A file that is cut short, or has a flipped bit, gives a result or a message."""

import gzip
import json
import os
import shutil
import zipfile
from contextlib import suppress

import polars as pl
import pyogrio
import pytest
import shapely

from tests import maps
from tests.chat_server import batch_output
from tests.faults.disasters import damaged
from tests.language.asking import GOOD, questions
from tests.trips.samples import drive
from waylore import WayloreError, read_city, read_trips
from waylore.language.jsonl import export_requests, import_replies
from waylore.roads.alignment.taxonomy import read_taxonomy
from waylore.tasks import find_task
from waylore.tasks.own.definition import SHIPPED, Field
from waylore.tasks.own.labels import read_labels

COPIES = int(os.environ.get("WAYLORE_DAMAGED_COPIES", 12))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    fixes = drive(12, trip_id="a", label="yes").with_columns(pl.from_epoch("time"))
    fixes.write_csv(folder / "a.csv")
    fixes.write_parquet(folder / "a.parquet", compression="uncompressed")
    line = shapely.linestrings(fixes.select("lon", "lat").to_numpy())
    lines = pl.DataFrame({"id": [1], "name": ["Rua"], "geometry": [line.wkb]})
    lines.with_columns(geometry=pl.lit(line.wkt)).write_csv(folder / "wkt.csv")
    geo = {"primary_column": "geometry", "columns": {"geometry": {"crs": "EPSG:4258"}}}
    lines.write_parquet(folder / "lines.parquet", metadata={"geo": json.dumps(geo)})
    shapes = {"geometry_name": "geometry", "geometry_type": "LineString", "crs": "EPSG:4326"}
    for suffix in ("geojson", "gpkg", "shp"):
        pyogrio.write_arrow(lines.to_arrow(), folder / f"lines.{suffix}", **shapes)
    with zipfile.ZipFile(folder / "lines.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for suffix in ("shp", "shx", "dbf", "prj"):
            archive.write(folder / f"lines.{suffix}", f"lines.{suffix}")
    rows = list(fixes.select("lon", "lat", "time").iter_rows())
    points = "".join('<trkpt lon="{}" lat="{}"><time>{}Z</time></trkpt>'.format(*r) for r in rows)
    (folder / "a.gpx").write_text(f"<gpx><trk><name>a</name><trkseg>{points}</trkseg></trk></gpx>")
    plt = "".join("{1},{0},0,9,4,{2:%F,%T}\n".format(*row) for row in rows)
    (folder / "a.plt").write_text("header\n" * 6 + plt)
    (folder / "labels.txt").write_text("header\n2024/01/15 08:00:00\t2024/01/15 09:00:00\tbus\n")
    for name in ("a.csv", "a.gpx"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes(), mtime=0))
    town = maps.grid(3, 3, signals=True, pois=True)
    for suffix in ("osm", "osm.gz", "osm.bz2", "osm.pbf"):
        town.write(folder / f"town.{suffix}")
    maps.write_elements(folder / "raw.osm.pbf", town.elements(), "pbf,pbf_compression=none")
    shutil.copy(SHIPPED["purpose"], folder / "task.toml")
    (folder / "terms.csv").write_text('label,description\nMain,"Wide, fast"\nSide,Narrow\n')
    [requests] = export_requests(questions(2), folder / "requests.jsonl")
    (folder / "replies.jsonl").write_text("".join(batch_output(requests, lambda _: GOOD)))
    return folder


def labels(path):
    return read_labels(path, "label", Field(type="choice", choices=("yes", "no")))


def replies(path):
    return import_replies(questions(2), [path])


LAYERS = "lines.geojson lines.gpkg lines.shp lines.shx lines.dbf lines.prj lines.parquet"
FILES = {
    read_trips: f"a.csv a.csv.gz wkt.csv a.parquet a.gpx a.gpx.gz a.plt labels.txt {LAYERS}",
    read_city: f"town.osm town.osm.gz town.osm.bz2 town.osm.pbf raw.osm.pbf lines.zip {LAYERS}",
    find_task: "task.toml",
    read_taxonomy: "terms.csv",
    labels: "a.csv a.parquet",
    replies: "replies.jsonl",
}
READ_WITH = dict.fromkeys(("lines.shx", "lines.dbf", "lines.prj"), "lines.shp")
READ_WITH["labels.txt"] = "a.plt"


@pytest.mark.parametrize(
    ("read", "name"), [(read, name) for read, names in FILES.items() for name in names.split()]
)
def test_damage_gives_a_result_or_a_message(sound, tmp_path, cache, read, name):
    folder = shutil.copytree(sound, tmp_path / "files")
    named = folder / READ_WITH.get(name, name)
    read(named)
    for content in damaged((folder / name).read_bytes(), COPIES):
        (folder / name).write_bytes(content)
        with suppress(WayloreError):
            read(named)
