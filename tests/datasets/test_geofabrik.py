import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.mirror import Reply, serving
from waylore.cli import main
from waylore.datasets import geofabrik
from waylore.workflows.demo.simulator import HELSINKI

MAP = HELSINKI.read_bytes()
GB = 10**9
WORLD = {  # boxes, and the size that the server states
    "europe": ([(-30, 35, 45, 80)], 32 * GB),
    "alps": ([(5, 43, 17, 48)], 2 * GB),
    "portugal": ([(-10, 36, -6, 42)], None),
    "germany": ([(6, 47, 15, 55)], 5 * GB),
    "berlin": ([(13.1, 52.3, 13.8, 52.7)], None),
    "brandenburg": ([(11, 51, 15, 54)], None),
    "asia": ([(45, -10, 180, 80)], 15 * GB),
    "russia": ([(20, 55, 180, 80)], None),
    "fiji": ([(176, -21, 180, -12), (-180, -21, -178, -12)], None),
    "us/california": ([(-125, 32, -114, 42)], None),
}
PORTO, VIGO, BERLIN, POTSDAM = (-8.6, 41.15), (-8.7, 42.2), (13.4, 52.5), (13.05, 52.4)
SHENZHEN, SEA = (114.1, 22.5), (-40.0, -30.0)
LATEST, DATED = "/x/portugal-latest.osm.pbf", "/x/portugal-261120.osm.pbf"


def feature(name, boxes, **more):
    outline = shapely.MultiPolygon([shapely.box(*box) for box in boxes])
    facts = {"id": name, "urls": {"pbf": f"https://site.invalid/x/{name}-latest.osm.pbf"}}
    return {"properties": facts | more, "geometry": outline.__geo_interface__}


def index(*features):
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def md5(content):
    return hashlib.md5(content).hexdigest().encode() + b"  name.osm.pbf\n"


def trips_at(places):
    lon, lat = np.repeat(list(places), list(places.values()), axis=0).T
    table, unknown = pl.DataFrame({"trip_id": range(len(lon))}), np.full(len(lon), np.nan)
    return wl.Trips(table, np.arange(len(lon) + 1), lon, lat, unknown, unknown)


@pytest.fixture
def site(server):
    features = [feature(name, boxes) for name, (boxes, _) in WORLD.items()]
    features += [feature("no-file", [(-9, 41, -8, 42)], urls={})]
    features += [feature("no-outline", []) | {"geometry": None}]
    body = gzip.compress(index(*features))
    server.files["/index-v1.json"] = Reply(body, headers={"Content-Encoding": "gzip"})
    for name, (_, size) in WORLD.items():
        dated = f"/x/{name}-261120.osm.pbf"
        server.files |= {
            f"/x/{name}-latest.osm.pbf": Reply(status=307, headers={"Location": dated}),
            f"/x/{name}-latest.osm.pbf.md5": md5(b"the next day's"),
            dated: Reply(MAP, stated=size),
            f"{dated}.md5": md5(MAP),
        }
    return server


def test_the_command(site, capsys):
    for name, lat in (("a", 41.15123), ("b", 41.16123)):
        Path(f"{name}.csv").write_text(f"trip_id,e,n\n{name},-8.61234,{lat}\n{name},0,0\n")
    line = f"download map --for a.csv b.csv --column lon=e --column lat=n --mirror {site.url}"
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    printed = capsys.readouterr()
    assert printed.out == "portugal.osm.pbf\n"
    assert f"Fetching portugal: {len(MAP) / 1e6:.1f} MB. It covers all 2 fixes." in printed.err
    assert "OpenStreetMap contributors" in printed.err
    assert "ODbL" in printed.err
    assert Path("portugal.osm.pbf").read_bytes() == MAP
    asked = {path for _, path, _ in site.seen if "europe" not in path}
    assert asked == {"/index-v1.json", LATEST, DATED, f"{DATED}.md5"}
    sent = {name.lower() for _, _, headers in site.seen for name in headers}
    assert sent == {"host", "accept", "accept-encoding", "connection", "user-agent"}


@pytest.mark.parametrize(
    ("places", "name", "said"),
    [
        ({BERLIN: 100}, "berlin", "all 100 fixes"),
        ({BERLIN: 99, POTSDAM: 1}, "brandenburg", "all 100 fixes"),
        ({BERLIN: 50, POTSDAM: 50}, "brandenburg", "all 100 fixes"),
        (
            {BERLIN: 99, (11.6, 48.1): 1},
            "berlin",
            "`region='germany'` has all 100 fixes, in 5.0 GB",
        ),
        ({PORTO: 97, VIGO: 3}, "portugal", "97.0% of the fixes (3 lie outside)"),
        ({PORTO: 9998, SHENZHEN: 1, SEA: 1}, "portugal", "99.9% of the fixes (2 lie outside)"),
        ({(179.9, -16.8): 5, (-179.9, -16.8): 5, (180, -16.8): 1}, "fiji", "all 11 fixes"),
        ({(30.3, 59.9): 1, (37.6, 55.8): 1}, "russia", "all 2 fixes"),
        ({(-122.4, 37.8): 2}, "us-california", "us/california"),
    ],
)
def test_the_choice(site, caplog, places, name, said):
    assert wl.download_map(trips_at(places)) == Path(f"{name}.osm.pbf")
    assert said in caplog.text


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (
            {PORTO: 80, VIGO: 20},
            r"(?s)over 6\.0 GB.*'europe'` has all.*32\.0 GB.*'portugal'` has 80\.0%",
        ),
        (
            {PORTO: 60, SHENZHEN: 40},
            r"(?s)No one extract.*'portugal'` has 60\.0%.*'asia'` has 40\.0%",
        ),
        ({SEA: 3}, "No extract covers"),
    ],
)
def test_a_continent_is_not_fetched_unasked(site, places, message):
    with pytest.raises(wl.InputError, match=message):
        wl.download_map(trips_at(places))
    assert [path for method, path, _ in site.seen if method == "GET"] == ["/index-v1.json"]


def test_a_named_region(site, caplog):
    assert wl.download_map(trips_at({PORTO: 8, VIGO: 2}), "m.pbf", region="Portugal").exists()
    assert "80.0% of the fixes" in caplog.text
    assert wl.download_map(region="fiji", output="maps") == Path("maps/fiji.osm.pbf")
    with pytest.raises(wl.OutputError, match="there already"):
        wl.download_map(region="fiji", output="maps")
    with pytest.raises(wl.InputError, match="Did you mean us/california"):
        wl.download_map(region="california")
    with pytest.raises(wl.InputError, match="Say which map"):
        wl.download_map()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"/index-v1.json": b"<html>Sign in</html>"}, "not Geofabrik's index"),
        ({"/index-v1.json": b'{"features": [1]}'}, "not Geofabrik's index"),
        ({"/index-v1.json": b"[" * 100_000}, "not Geofabrik's index"),
        ({"/index-v1.json": Reply(b"{}", stated=GB)}, "larger than 50 MB"),
        ({DATED: MAP[:-1] + b"?"}, "does not match its checksum"),
        ({DATED: Reply(MAP, cut=9000)}, "broke before the end"),
        ({DATED: Reply(MAP, cut=9000, framing="close")}, "does not match its checksum"),
        ({DATED: b"<html>Sign in, please</html>"}, "another kind of file"),
        ({DATED: Reply(status=429)}, "429"),
        ({f"{DATED}.md5": b"<html>"}, "not a checksum"),
        ({f"{DATED}.md5": Reply(status=500)}, "500"),
        (
            {DATED: Reply(MAP, cut=9000, framing="close")}
            | {f"{name}.md5": Reply(status=404) for name in (DATED, LATEST)},
            "cannot be shown to be whole",
        ),
    ],
)
def test_a_failure_leaves_the_old_map_alone(site, changes, message):
    site.files |= changes
    (old := Path("old.osm.pbf")).write_text("mine")
    with pytest.raises(wl.UnavailableError, match=message):
        wl.download_map(trips_at({PORTO: 2}), old)
    assert list(Path().iterdir()) == [old]
    assert old.read_text() == "mine"


def test_the_checksum_comes_from_the_server_that_sent_the_file(site):
    with serving({"/p.osm.pbf": MAP, "/p.osm.pbf.md5": md5(MAP)}) as other:
        site.files[LATEST] = Reply(status=307, headers={"Location": f"{other.url}/p.osm.pbf"})
        assert wl.download_map(region="portugal").read_bytes() == MAP
        del other.files["/p.osm.pbf.md5"]
        with pytest.raises(wl.UnavailableError, match="checksum"):
            wl.download_map(region="portugal", output="again")


@pytest.mark.parametrize("folder", ["", "/osm"])
def test_a_plain_mirror_whose_index_chooses_no_path_or_server(server, caplog, tmp_path, folder):
    urls = {"pbf": f"https://site.invalid{folder}/p.osm.pbf"}
    body = index(feature("../..\\p\x1b", [(-10, 36, -6, 42)], urls=urls))
    server.files |= {"/osm/index-v1.json": body, "/osm/p.osm.pbf": MAP}
    path = wl.download_map(trips_at({PORTO: 1}), "a/b", mirror=f"{server.url}/osm")
    assert [one for one in tmp_path.rglob("*") if one.is_file()] == [tmp_path / path]
    assert path == Path("a/b/__-___p_.osm.pbf")
    assert "no checksum" in caplog.text


def test_an_outline_that_crosses_itself():
    bow = {"type": "Polygon", "coordinates": [[[0, 0], [2, 2], [2, 0], [0, 2], [0, 0]]]}
    trips = trips_at({(0.2, 1.0): 1, (1.8, 1.0): 2, (1.0, 0.2): 4})
    assert geofabrik.coverages([geofabrik.Region("bow", "", bow)], trips)[0].fixes == 3


@given(st.lists(st.tuples(st.integers(-180, 179), st.integers(-89, 88)), min_size=1, unique=True))
def test_fixes_are_counted_as_one_by_one(corners):
    places = {(lon + 0.45, lat + 0.45): 1 + lon % 3 for lon, lat in corners}
    trips = trips_at(places)
    known = geofabrik.read_index(index(*(feature(name, one[0]) for name, one in WORLD.items())))
    counts = {
        name: sum(wl.Box(*box).holds(trips.lon, trips.lat).sum() for box in boxes)
        for name, (boxes, _) in WORLD.items()
    }
    found = {cover.region.id: cover.fixes for cover in geofabrik.coverages(known, trips)}
    assert found == {name: count for name, count in counts.items() if count}
