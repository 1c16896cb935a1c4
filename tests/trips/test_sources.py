import json
import subprocess
import sys

import geopandas
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shapely

from tests.trips.samples import START, assert_accounted, assert_same, drive
from waylore._io.files import whole_folder
from waylore.errors import InputError
from waylore.trips import read_trips

CLEAN = pl.concat([drive(trip_id=7), drive(start_s=600, trip_id=3)])
DATED = CLEAN.with_columns(pl.from_epoch("time").dt.replace_time_zone("UTC"))
GPX = """\ufeff<?xml version="1.0" encoding="UTF-8"?>
<g:gpx xmlns:g="http://www.topografix.com/GPX/1/1">
<g:wpt lat="1" lon="1"><g:name>Home</g:name><g:time>2020-01-01T00:00:00Z</g:time></g:wpt>
<g:rte><g:rtept lat="41.3" lon="-8.6"/><g:rtept lat="41.2" lon="-8.6"/></g:rte>
<g:trk><g:name>Ride &amp; walk</g:name><g:link><g:name>No</g:name></g:link>
<g:trkseg><g:trkpt lat="41.1" lon="-8.6"><g:time>2024-01-15T08:00:00Z</g:time>
<g:extensions><app:time>5</app:time></g:extensions></g:trkpt></g:trkseg>
<g:trkseg><g:trkpt lat="41.1" lon="-8.6"><g:time>2024-01-15T08:30:00.5Z</g:time></g:trkpt>
<g:trkpt lat="41.101" lon="-8.6"><g:time>2024-01-15T08:30:10Z</g:time></g:trkpt></g:trkseg></g:trk>
<g:trk><g:trkseg><g:trkpt lat="41.2" lon="-8.6"/></g:trkseg></g:trk>
</g:gpx>"""


def points():
    frame = DATED.to_pandas()
    shapes = geopandas.points_from_xy(frame.pop("lon"), frame.pop("lat"), crs=4326)
    return geopandas.GeoDataFrame(frame, geometry=shapes).to_crs(32629)


def test_frames_of_every_kind():
    mixed = CLEAN.to_pandas().assign(note=[1, "a", None, 2.5, {}] * 2)
    indexed = DATED.to_pandas().set_index("time").tz_convert("+02:00").rename_axis(None)
    for frame in (DATED, DATED.lazy(), mixed, indexed, points(), points().rename_geometry("at")):
        trips = read_trips(frame)
        assert_same(trips, read_trips(CLEAN))
        assert trips.ids.to_list() == [7, 3]


@pytest.mark.parametrize("name", ["a.parquet", "arrow.parquet", "a.gpkg", "a.geojson"])
def test_spatial_files_honour_their_coordinate_system(tmp_path, name):
    if name.endswith("parquet"):
        encoding = "geoarrow" if name.startswith("arrow") else "WKB"
        points().to_parquet(tmp_path / name, geometry_encoding=encoding)
    else:
        points().to_file(tmp_path / name)
    assert_same(read_trips(tmp_path / name), read_trips(CLEAN))


def test_lines_are_trips_and_layers_can_be_chosen(tmp_path):
    lines = [shapely.LineString([(-8.6, 41.2), (-8.6, 41.1)]), None]
    table = {"name": ["to work", "none"], "departure": pd.to_datetime(["2024-01-15 08:00", None])}
    geopandas.GeoDataFrame(table, geometry=lines, crs=4326).to_file(tmp_path / "a.gpkg")
    trips = read_trips(tmp_path / "a.gpkg")
    assert (trips.ids.to_list(), trips.fix_counts.tolist()) == (["to work", "none"], [2, 0])
    assert (trips.departure[0], trips.reading.rows_read) == (START, 2)
    points().to_file(tmp_path / "a.gpkg", layer="fixes")
    with pytest.raises(InputError, match=r"`layer=`.*a, fixes"):
        read_trips(tmp_path / "a.gpkg")
    assert len(read_trips(tmp_path / "a.gpkg", layer="fixes").lon) == 10


@pytest.mark.parametrize("nested", [False, True])
def test_a_geojson_line_may_have_a_time_for_each_vertex(save, nested):
    times = ["2024-01-15T08:00:00Z", "2024-01-15T08:00:10Z"]
    line = {"type": "LineString", "coordinates": [[-8.6, 41.1, 5], [-8.6, 41.101, 5]]}
    timing = {"coordinateProperties": {"times": times}} if nested else {"coordTimes": times}
    point = {"type": "Point", "coordinates": [1, 1]}
    features = [
        {"type": "Feature", "geometry": shape, "properties": properties}
        for shape, properties in [(line, timing), (point, {})]
    ]
    text = json.dumps({"type": "FeatureCollection", "features": features})
    trips = read_trips(save(text, "a.geojson"))
    assert (len(trips), (trips.time - START).tolist()) == (1, [0, 10])


def test_the_porto_layout(save):
    text = (
        "TRIP_ID,TAXI_ID,TIMESTAMP,MISSING_DATA,POLYLINE\n"
        '1,20,1705305600,False,"[[-8.6,41.1], [-8.6,41.101],[-8.6,41.1"\n'
        "2,21,1705305700,False,[]\n"
        '3,22,1705305800,True,"[[-8.6,41.1],[-8.6,41.2]]"\n'
    )
    trips = read_trips(save(text))
    assert trips.table.rows() == [("1", "20"), ("2", "21"), ("3", "22")]
    assert (trips.departure - START).tolist() == [0, 100, 200]
    np.testing.assert_array_equal(trips.duration_s, [15, np.nan, np.nan])
    assert (trips.reading.rows_read, trips.reading.dropped) == (5, {"no readable position": 1})
    lists = pl.DataFrame({"TIMESTAMP": [START], "POLYLINE": [[[-8.6, 41.1], [-8.6, 41.101]]]})
    assert read_trips(lists).duration_s.tolist() == [15]


def test_gpx_tracks_or_else_routes(save):
    trips = read_trips(save(GPX, "a.gpx"))
    assert (trips.ids.to_list(), trips.fix_counts.tolist()) == (["Ride & walk", "1"], [3, 1])
    assert (trips.time[:3] - START).tolist() == [0, 1800.5, 1810]
    assert trips.reading.rows_read == 4
    route = read_trips(save(GPX[: GPX.index("<g:trk>")] + "</g:gpx>", "a.gpx"))
    assert route.lat.tolist() == [41.3, 41.2]


def test_geolife_labels_make_trips(save, tmp_path):
    rows = [f"39.90{n},116.3,0,0,0,2024-01-15,08:0{n}:00\r\n" for n in range(8)]
    save("header\r\n" * 6 + "".join(rows[:4]), "Data/010/Trajectory/a.plt")
    save("header\r\n" * 6 + "".join(rows[4:]), "Data/010/Trajectory/b.plt")
    save("header\r\n" * 6, "Data/011/Trajectory/empty.plt")
    save("header\r\n" * 6 + rows[7].replace("08:", "09:"), "Data/012/Trajectory/c.plt")
    labels = "2024/01/15 08:01:00\t2024/01/15 08:04:00\ttaxi\r\n"
    labels += "2024/01/15 08:05:00\t2024/01/15 08:06:00\twalk\r\n"
    save("Start Time\tEnd Time\tTransportation Mode\r\n" + labels, "Data/010/labels.txt")
    trips = read_trips(tmp_path)
    assert trips.table["mode"].to_list() == [None, "car", "walk", None, None]
    assert trips.table["driver"].to_list() == ["010"] * 4 + ["012"]
    assert (trips.fix_counts.tolist(), trips.departure[0]) == ([1, 4, 2, 1, 1], START)
    assert_accounted(trips)
    whole = read_trips(tmp_path / "Data/010", cut=False)
    assert whole.ids.to_list() == ["010/a", "010/b"]
    assert whole.fix_mode.to_list() == [None, *["car"] * 4, "walk", "walk", None]


def test_folders_globs_and_lists(save, tmp_path):
    paths = [save(drive(start_s=n).write_csv(), f"logs/{name}.csv") for n, name in enumerate("ab")]
    save("Notes", "logs/readme.txt")
    save("junk", "logs/._a.csv")
    for source in (paths, tmp_path, str(tmp_path / "**/*.csv"), [tmp_path, paths[0]]):
        assert read_trips(source).ids.to_list() == ["a", "b"]


def test_results_in_a_folder_of_trips_are_not_trips(save, tmp_path):
    source = save(CLEAN.write_csv(), "trips.csv")
    with whole_folder(tmp_path / "out", "matches") as folder:
        drive(trip_id=9).write_csv(folder / "fixes.csv")
    for named in (tmp_path, str(tmp_path / "**/*.csv")):
        assert_same(read_trips(named), read_trips(source))
    for named in (tmp_path / "out", str(tmp_path / "*/fixes.csv")):
        assert read_trips(named).ids.cast(int).to_list() == [9]


def test_many_files_are_gathered_in_order(save, tmp_path, monkeypatch):
    for n in range(7):
        save(drive(start_s=600 * n, trip_id=n).write_csv(), f"{n}.csv")
    loose = read_trips(tmp_path)
    monkeypatch.setattr("waylore.trips.rows._PENDING_FRAMES", 3)
    assert len(loose) == 7
    assert_same(read_trips(tmp_path), loose)


def test_partitioned_parquet(tmp_path):
    CLEAN.write_parquet(tmp_path / "parts", partition_by="trip_id")
    assert_same(read_trips(tmp_path / "parts"), read_trips(CLEAN))


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.gpkg", "a.geojson", "a.gpx", "a.csv.gz", "a.xlsx", "a.gpx.gz"]
)
def test_a_damaged_file_is_named(save, name):
    with pytest.raises(InputError, match=name):
        read_trips(save("rubbish", name))


def test_nothing_to_read(tmp_path):
    for source in (tmp_path, tmp_path / "none.csv", "", [], 5, CLEAN.clear()):
        with pytest.raises(InputError):
            read_trips(source)


def test_a_gpx_file_needs_no_heavy_library(save):
    code = "import sys, waylore.trips as t; t.read_trips(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, save(GPX, "a.gpx")], text=True)
    assert not {"numba", "pandas", "pyogrio", "pyproj", "shapely"} & set(loaded.split())
