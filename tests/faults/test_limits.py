import bz2
import gzip
import json
import struct
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from tests import maps
from tests.chat_server import ChatServer, Response
from tests.language.asking import ask_one, chat_with, question
from tests.trips.samples import assert_same, drive
from waylore import InputError, read_city, read_trips
from waylore._io import limits
from waylore.city import area
from waylore.language.jsonl import import_replies
from waylore.tasks import find_task
from waylore.trips import formats
from waylore.trips.readers import coordinates, delimited, gpx
from waylore.trips.readers.parquet import open_parquet

LINE = {"type": "LineString", "coordinates": [[10, 50], [10.001, 50]]}
FEATURE = {"type": "Feature", "properties": {}, "geometry": LINE}
COLLECTION = {"type": "FeatureCollection", "features": [FEATURE]}
LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)) + '<!ENTITY e0 "ha">'
BOMB = "limit of 500 times"


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def small(monkeypatch):
    """Limits that a quick test can pass."""
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", limits.MB)
    monkeypatch.setattr(limits, "LINE", limits.LINE._replace(most=2 * limits.MB))


@pytest.fixture
def server():
    """Notes what is asked of it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.asked, http.url = [], f"http://127.0.0.1:{http.server_port}/x"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = [limit for limit in vars(limits).values() if isinstance(limit, limits.InputLimit)]
    assert stated
    assert [limit for limit in stated if f"{limit.most:,} {limit.of}" not in page] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["a.gpx", "a.gpx.gz", "a.osm", "a.osm.gz"])
@pytest.mark.parametrize("entities", [LAUGHS, '<!ENTITY e9 SYSTEM "{}">'], ids=["laughs", "outer"])
def test_xml_entities_are_refused(save, server, name, encoding, entities):
    root, read = ("gpx", read_trips) if "gpx" in name else ("osm", read_city)
    text = f'<!DOCTYPE {root} [{entities.format(server.url)}]><{root} version="0.6">&e9;</{root}>'
    content = text.encode(encoding)
    with pytest.raises(InputError, match="XML entities"):
        read(save(name, gzip.compress(content) if name.endswith("gz") else content))
    assert not server.asked


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("a.csv.gz", b"lon,lat\n", b"1,1\n"),
        ("a.gpx.gz", b"<gpx>", b"<!---->"),
        ("a.osm.gz", b'<osm version="0.6">', b"<!---->"),
        ("a.osm.bz2", b'<osm version="0.6">', b"<!---->"),
    ],
)
def test_a_compressed_bomb_is_refused(save, small, name, start, filling):
    pack = gzip.compress if name.endswith("gz") else bz2.compress
    path = save(name, pack(start) + pack(filling * 100_000) * 20_000)  # 8 GB or more
    with pytest.raises(InputError, match=BOMB):
        (read_city if "osm" in name else read_trips)(path)


def test_a_parked_vehicles_log_is_no_bomb(save, small):
    rows = (
        f"2024-01-15 08:{n // 600:02}:00,-8.61,41.1,engine off,at the depot\n"
        for n in range(36_000)
    )
    text = f"time,lon,lat,state,place\n{''.join(rows)}".encode()
    path = save("a.csv.gz", gzip.compress(text))
    assert len(text) > max(limits.MB, 200 * path.stat().st_size)
    assert read_trips(path).reading.rows_read == 36_000


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.csv", ""),
        ("a.csv", "lon,lat\n1,"),
        ("a.gpx", '<gpx a="'),
        ("a.gpx", "<gpx>"),
        ("a.osm", '<osm a="'),
    ],
)
def test_an_endless_line_is_refused(save, small, name, start):
    with pytest.raises(InputError, match="characters in a line"):
        (read_city if "osm" in name else read_trips)(save(name, start + "x" * 5 * limits.MB))


def test_too_many_columns_or_padded_cells_are_refused(save, tmp_path):
    with pytest.raises(InputError, match="5,000 columns"):
        read_trips(save("a.csv", "lon,lat" + ",x" * 6000 + "\n1,1\n"))
    with pytest.raises(InputError, match=BOMB):
        read_trips(save("a.csv", "lon,lat" + ",x" * 4000 + "\n1" * 100_000))
    pq.write_table(pa.table({str(n): [1] for n in range(5001)}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="5,000 columns"):
        read_trips(tmp_path / "a.parquet")


def test_pieces_of_a_block_keep_quoted_lines_together(save, monkeypatch):
    path = save("a.csv", drive(50, trip_id=1, note="two\nlines").write_csv())
    whole = read_trips(path)
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 35)
    assert_same(read_trips(path), whole)


@pytest.mark.parametrize(("line", "point"), [("trk", "trkpt"), ("rte", "rtept")])
@pytest.mark.parametrize("batch", [2, 3, 7])
def test_gpx_is_the_same_in_batches(save, monkeypatch, line, point, batch):
    fix = '<{0} lon="10" lat="50.00{1}"><time>2024-01-15T08:00:0{1}Z</time></{0}>'
    fixes = "".join(fix.format(point, n) for n in range(6))
    lines = "".join(f"<{line}><name>{name}</name>{fixes}</{line}>" for name in "aab")
    whole = read_trips(path := save("a.gpx", f"<gpx>{lines}</gpx>"))
    monkeypatch.setattr(gpx, "_BATCH_POINTS", batch)
    assert whole.fix_counts.tolist() == [6, 6, 6]
    assert_same(read_trips(path), whole)


DEEP_WKB = b"\x01\x07\0\0\0\x01\0\0\0" * 200_000
DEEP = {
    "a.gpx": "<gpx>" + "<a>" * 200_000,
    "a.geojson": '{"type": "FeatureCollection", "features": ' + "[" * 200_000,
    "wkt.csv": "id,name,wkt\n1,a," + "GEOMETRYCOLLECTION(" * 200_000,
    "wkb.csv": "id,name,geom\n1,a," + DEEP_WKB.hex(),
    "list.toml": "a = " + "[" * 200_000,
    "key.toml": "a" + ".a" * 200_000 + " = 1",
    "a.jsonl": "[" * 200_000,
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_nesting_is_refused(save, name):
    readers = {"toml": find_task, "jsonl": lambda path: import_replies([question()], [path])}
    with pytest.raises(InputError, match="100 levels"):
        readers.get(name.split(".")[1], read_trips)(save(name, DEEP[name]))


def test_a_map_of_deep_shapes_is_refused(tmp_path):
    pl.DataFrame({"geometry": [DEEP_WKB]}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="100 levels"):
        read_city(tmp_path / "a.parquet")


@pytest.mark.parametrize("options", [{}, {"byte_order": 0, "flavor": "iso"}, {"include_srid": 1}])
def test_the_depth_of_a_shape_is_found_past_its_other_parts(options):
    parts = "POINT Z (1 1 1), POLYGON Z ((0 0 0, 1 0 0, 1 1 0, 0 0 0)), LINESTRING Z (0 0 0, 1 1 1)"
    shape = shapely.from_wkt(f"GEOMETRYCOLLECTION Z ({parts}, " * 5 + "POINT Z (1 1 1)" + ")" * 5)
    assert coordinates._depth(shapely.to_wkb(shapely.set_srid(shape, 4326), **options)) == 6


def test_brackets_in_text_are_not_nesting():
    limits.check_json_nesting(json.dumps(["\\", '"' + "[" * 500, *[[1]] * 500]).encode(), "it")
    limits.check_json_nesting(b"[" * 100, "it")
    with pytest.raises(InputError):
        limits.check_json_nesting(b"[" * 101, "it")


def test_a_parquet_file_of_endless_rows_is_refused(tmp_path):
    rows = pa.table({"lon": np.ones(10_000_000), "lat": np.ones(10_000_000)})
    pq.write_table(rows, tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(InputError, match=BOMB):
        read_trips(tmp_path / "a.parquet")


@pytest.mark.parametrize("form", ["plain", "null first", "list", "typed"])
def test_a_parquet_file_of_one_long_text_repeated_is_refused(tmp_path, form):
    indexes = pa.array([None if form == "null first" else 0] + [0] * 99_999, pa.int32())
    cells = pa.DictionaryArray.from_arrays(indexes, ["x" * 900_000])  # 90 GB
    cells = pa.ListArray.from_arrays([0, len(cells)], cells) if form == "list" else cells
    pq.write_table(pa.table({"a": cells}), tmp_path / "a.parquet", store_schema=form == "typed")
    with pytest.raises(InputError, match=BOMB):
        open_parquet(tmp_path / "a.parquet", lambda _: None).whole()


def test_one_giant_row_group_comes_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("waylore.trips.readers.frames._BATCH_BYTES", 500_000)
    monkeypatch.setattr("waylore.trips.readers.parquet._READ_BYTES", 500_000)
    table = pl.DataFrame({"a": np.random.default_rng(0).random(400_000)}).cast(pl.String)
    table.write_parquet(tmp_path / "a.parquet", row_group_size=len(table))
    batches = list(open_parquet(tmp_path / "a.parquet", lambda _: None).batches)
    assert max(map(len, batches)) < 60_000
    assert pl.concat(batches).equals(table)


def test_a_pbf_file_of_padded_blocks_is_refused(save):
    def field(number, content):
        size = len(content)
        digits = [size >> shift & 127 | 128 for shift in (0, 7, 14)] + [size >> 21]
        return bytes([number << 3 | 2, *digits]) + content

    blob = field(3, zlib.compress(field(15, bytes(8_000_000))))
    header = field(1, b"OSMData") + bytes([3 << 3, len(blob) & 127 | 128, len(blob) >> 7])
    with pytest.raises(InputError, match=BOMB):
        read_city(save("a.osm.pbf", (struct.pack(">I", len(header)) + header + blob) * 500))


def test_a_zipped_layer_is_read_unless_it_is_a_bomb(tmp_path, small):
    for name, padding in (("sound.zip", 0), ("bomb.zip", 9 * limits.MB)):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("roads/a.geojson", json.dumps(COLLECTION) + " " * padding)
    assert len(read_city(tmp_path / "sound.zip")) == 2
    with pytest.raises(InputError, match=BOMB):
        read_city(tmp_path / "bomb.zip")


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp", "a.zip"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_layer_cannot_stand_for_another_file(save, server, name, remote):
    other = f"/vsicurl/{server.url}" if remote else save("x.geojson", json.dumps(COLLECTION))
    layer = f'<OGRVRTLayer name="x"><SrcDataSource>{other}</SrcDataSource></OGRVRTLayer>'
    path = save(name, text := f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    if name == "a.zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.shp", text)
    for read in (read_city, read_trips):
        with pytest.raises(InputError, match=name):
            read(path)
    assert not server.asked


@pytest.mark.parametrize("key", ["crs", "CRS", "\\u0063rs"])
@pytest.mark.parametrize("kind", ["link", "URL"])
def test_a_link_to_a_coordinate_system_is_not_followed(save, server, key, kind):
    crs = {"KEY": {"properties": {"href": server.url, "url": server.url}, "type": kind}}
    inner = COLLECTION | {"features": [FEATURE | {"geometry": LINE | crs}]}
    for layer in (COLLECTION | crs, inner):
        with pytest.raises(InputError, match="as a link"):
            read_city(save("a.geojson", json.dumps(layer).replace("KEY", key)))
    assert not server.asked


def test_other_json_layers_are_still_read(save):
    esri = {
        "geometryType": "esriGeometryPolyline",
        "spatialReference": {"wkid": 4326},
        "fields": [],
        "features": [{"attributes": {}, "geometry": {"paths": [LINE["coordinates"]]}}],
    }
    named = COLLECTION | {"crs": {"type": "name", "properties": {"name": "EPSG:4326"}}}
    for text in (json.dumps(esri), f"{json.dumps(FEATURE)}\n" * 2, json.dumps(named)):
        assert len(read_city(save("a!b.json", text))) == 2


def test_a_huge_file_is_refused_unread(save):
    with (path := save("a.geojson", "{")).open("ab") as file:
        file.truncate(2_001 * limits.MB)
    with pytest.raises(InputError, match="2,000 MB"):
        read_trips(path)


def test_too_many_files_or_fixes_are_refused(save, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FILES", limits.FILES._replace(most=2))
    monkeypatch.setattr(area, "TRIP_FIXES", limits.TRIP_FIXES._replace(most=4))
    paths = [save(f"{name}.csv", drive(5, trip_id=name).write_csv()) for name in "abc"]
    for source in (tmp_path, tmp_path / "*.csv", paths):
        with pytest.raises(InputError, match="limit of 2 files"):
            read_trips(source)
    with pytest.raises(InputError, match="Trip a is past the limit of 4 fixes"):
        area.Area.of_trips(read_trips(paths[0]))


def test_a_map_of_lines_across_the_world_is_refused(tmp_path):
    lines = shapely.linestrings(np.random.default_rng(0).uniform(-80, 80, (500, 2, 2)))
    pl.DataFrame({"geometry": shapely.to_wkb(lines).tolist()}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="km of straight lines"):
        read_city(tmp_path / "a.parquet")


def test_a_route_all_over_the_world_takes_no_more_map_than_there_is(tmp_path):
    dice = np.random.default_rng(0)
    lon, lat = dice.uniform(-9, 9, (2, 20_000)).cumsum(axis=1)
    lon, lat = (lon + 180) % 360 - 180, np.degrees(np.arcsin(np.sin(np.radians(lat))))
    plan = pl.DataFrame({"lon": [10.0, *lon], "lat": [50.0, *lat]})
    trips = read_trips(plan.with_columns(trip_id=1, departure=pl.lit("2024-01-15 08:00Z")))
    assert len(read_city(maps.write_grid(tmp_path / "town.osm.pbf"), around=trips)) == 80


@pytest.mark.parametrize(
    ("response", "limit"),
    [
        (Response(gzip.compress(bytes(20_000_000), 1), 200, {"content-encoding": "gzip"}), "16 MB"),
        (Response(bytes(17_000_000), 500), "16 MB"),
        (Response(b"[" * 200_000, 400), "100 levels"),
    ],
)
def test_a_servers_reply_is_bounded(cache, response, limit):
    with ChatServer(lambda _: response) as chat_server:
        assert limit in ask_one(chat_with(chat_server), question()).failure
    assert len(chat_server.calls) == 1
