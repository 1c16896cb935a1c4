"""A file that is cut short, or has a flipped bit, is refused or read correctly.

Without a checksum, damage can turn a file into another valid one, as when a digit changes.
So each file also goes to a strict reference reader, built on a general-purpose library. Data
that differs from the original's is correct only if the reference finds that same data in the file.
Less data is correct only if the result says that some was dropped.
"""

import csv
import gzip
import json
import os
import shutil
import tomllib
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from xml.etree import ElementTree

import geopandas
import numpy as np
import osmium
import polars as pl
import pyarrow.parquet as pq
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
from waylore.tasks.own import SHIPPED, AnswerField, read_labels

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


# Waylore's readers. Each gives a set of records, and whether it reported that any were dropped.


def position(lon, lat):
    return round(float(lon), 5), round(float(lat), 5)


def trips(path):
    found = read_trips(path, timezone="UTC")
    modes = found.table["mode"].drop_nulls() if "mode" in found.table.columns else []
    times = [None if np.isnan(time) else round(time, 3) for time in found.time.tolist()]
    fixes = {(*position(*at), time) for *at, time in zip(found.lon, found.lat, times, strict=True)}
    return fixes | set(modes), any(found.reading.dropped.values())


def roads(path):
    network = read_city(path).network
    return {(*position(*at), None) for at in zip(network.lon, network.lat, strict=True)}, False


def town(path):
    city = read_city(path)
    tables = (city.pieces, city.pois, city.signals)
    return {
        *(column.tobytes() for column in city.network),
        *(repr(t.rows()) for t in tables),
    }, False


def task(path):
    return {repr(vars(find_task(path)))}, False


def terms(path):
    return {tuple(term) for term in read_taxonomy(path)}, False


def labels(path):
    return set(
        read_labels(path, "label", AnswerField(type="choice", choices=("yes", "no"))).rows()
    ), False


def replies(path):
    found = import_replies(questions(2), [path])
    answered = {reply.text for reply in found if reply.failure is None}
    return answered, any(reply.failure for reply in found)


# The reference readers. Each gives the same records, or raises if the file is not valid.


def fix(lon, lat, time):
    moment = time if isinstance(time, datetime) else datetime.fromisoformat(time)
    return *position(lon, lat), round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 3)


def strict_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = filter(None, csv.reader(file, strict=True))
    # Spreadsheets leave out a row's empty last cells, so a short row is valid.
    return [dict(zip(header, row + [""] * (len(header) - len(row)), strict=True)) for row in rows]


def table_fixes(path):
    return {fix(row["lon"], row["lat"], row["time"]) for row in strict_rows(path)}


def gpx_fixes(path):
    points = ElementTree.parse(path).iter("trkpt")
    return {fix(point.get("lon"), point.get("lat"), point.findtext("time")) for point in points}


def geolife_fixes(path):
    rows = [line.split(",") for line in path.read_text().splitlines()[6:]]
    fixes = {fix(lon, lat, f"{day} {clock}") for lat, lon, _, _, _, day, clock in rows}
    times = [time for *_, time in fixes]
    for line in path.with_name("labels.txt").read_text().splitlines()[1:]:
        start, end, mode = line.replace("/", "-").split("\t")
        if fix(0, 0, start)[2] <= max(times) and min(times) <= fix(0, 0, end)[2]:
            fixes.add(mode)
    return fixes


def vertices(path):
    if path.suffix == ".csv":
        shapes = shapely.from_wkt([row["geometry"] for row in strict_rows(path)])
    elif path.suffix == ".parquet":
        geo = json.loads(pq.read_metadata(path).metadata[b"geo"])
        wkb = [row["geometry"] for row in strict_rows(path)]
        shapes = geopandas.GeoSeries.from_wkb(wkb, crs=geo["columns"]["geometry"]["crs"]).to_crs(
            4326
        )
    else:
        shapes = geopandas.read_file(path).geometry.to_crs(4326)
    return {(*position(*at), None) for at in shapely.get_coordinates(shapes)}


def rewritten_town(path):
    """The town in a new file, which osmium writes from what it reads."""
    with osmium.SimpleWriter(copy := path.with_name("copy.osm.pbf"), overwrite=True) as writer:
        for element in osmium.FileProcessor(path):
            writer.add(element)
    return town(copy)[0]


def valid_task(path):
    """Any value is taken on trust, but a misspelt key must not pass."""

    def keys(table):
        inner = (keys(value) for name, value in table.items() if isinstance(value, dict))
        return {name for name, value in table.items() if not isinstance(value, dict)}.union(*inner)

    assert keys(tomllib.loads(path.read_text())) <= keys(
        tomllib.loads(SHIPPED["purpose"].read_text())
    )
    return task(path)[0]


def table_terms(path):
    return {tuple(" ".join(cell.split()) for cell in row.values()) for row in strict_rows(path)}


def table_labels(path):
    return {(row["trip_id"], row["label"].lower()) for row in strict_rows(path) if row["label"]}


def reply_texts(path):
    bodies = (json.loads(line)["response"]["body"] for line in path.read_text().splitlines())
    return {body["choices"][0]["message"]["content"] for body in bodies}


def checksummed(path):
    raise ValueError(f"{path} has a checksum, so no damage leaves a valid file with other data.")


LAYERS = "lines.geojson lines.gpkg lines.shp lines.shx lines.dbf lines.prj lines.parquet"
CASES = [
    (trips, table_fixes, "a.csv a.parquet"),
    (trips, gpx_fixes, "a.gpx"),
    (trips, geolife_fixes, "a.plt labels.txt"),
    (trips, vertices, f"wkt.csv {LAYERS}"),
    (trips, checksummed, "a.csv.gz a.gpx.gz"),
    (roads, vertices, LAYERS),
    (roads, checksummed, "lines.zip"),
    (town, rewritten_town, "town.osm town.osm.pbf raw.osm.pbf"),
    (town, checksummed, "town.osm.gz town.osm.bz2"),
    (task, valid_task, "task.toml"),
    (terms, table_terms, "terms.csv"),
    (labels, table_labels, "a.csv a.parquet"),
    (replies, reply_texts, "replies.jsonl"),
]
READ_WITH = dict.fromkeys(("lines.shx", "lines.dbf", "lines.prj"), "lines.shp")
READ_WITH["labels.txt"] = "a.plt"


def misread(read, reference, file, copies):
    """Where the copies of a file that are neither refused nor read correctly differ from it."""
    path, intact, wrong = file.with_name(READ_WITH.get(file.name, file.name)), file.read_bytes(), []
    original, _ = read(path)
    assert original
    assert reference is checksummed or reference(path) == original
    for content in copies(intact):
        file.write_bytes(content)
        try:
            found, reports_loss = read(path)
        except WayloreError:
            continue
        valid = original
        if found != original:
            with suppress(Exception):  # each library has its own errors for an invalid file
                valid = reference(path)
        if found != valid and not (reports_loss and found <= original | valid):
            at = len(os.path.commonprefix([intact, content]))  # noqa: RUF071 (not paths)
            wrong.append((content[max(at - 25, 0) : at + 15], found - original))
    return wrong


@pytest.fixture
def folder(sound, tmp_path, cache):
    return shutil.copytree(sound, tmp_path / "files")


@pytest.mark.parametrize(
    ("read", "reference", "name"),
    [(read, reference, name) for read, reference, names in CASES for name in names.split()],
)
def test_a_damaged_file_is_refused_or_read_correctly(folder, read, reference, name):
    assert not misread(read, reference, folder / name, lambda intact: damaged(intact, COPIES))


@pytest.mark.parametrize("broken", [b"41.1 4", b"41 04"])
def test_a_space_in_a_gpx_coordinate(folder, broken):
    file = folder / "a.gpx"
    assert not misread(trips, gpx_fixes, file, lambda old: [old.replace(b"41.104", broken)])


def test_a_space_among_the_decimals_of_a_csv_coordinate(folder):
    file = folder / "a.csv"
    assert not misread(trips, table_fixes, file, lambda old: [old.replace(b"41.104", b"41.1 4")])


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("lost", [1, 4])
def test_a_geolife_row_cut_off_in_its_time_is_dropped(folder, labelled, lost):
    if not labelled:
        (folder / "labels.txt").unlink()
    path = folder / "a.plt"
    path.write_bytes(path.read_bytes().rstrip()[:-lost])
    found = read_trips(path)
    assert (len(found), len(found.lon)) == (1, 11)
    assert found.reading.dropped == {"no readable time": 1}


def test_a_labelled_geolife_file_without_any_readable_time_is_refused(folder):
    path = folder / "a.plt"
    path.write_text(path.read_text().replace(":", "?"))
    with pytest.raises(WayloreError, match="no readable time: 12 rows"):
        read_trips(path)


def test_a_reply_that_is_not_utf8_is_not_guessed(folder):
    file = folder / "replies.jsonl"
    assert not misread(replies, reply_texts, file, lambda old: [old.replace(b"short", b"s\xe8ort")])


def test_one_wrong_latitude_does_not_change_the_time_zone(folder):
    path = folder / "a.csv"
    path.write_text(path.read_text().replace("41.105", "01.105"))
    assert read_trips(path).timezone == "Europe/Lisbon"
