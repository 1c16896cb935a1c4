"""Tables that would give wrong trips, with no error, if they were taken at face value."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely

from tests.trips.samples import START, assert_accounted, assert_same, drive
from waylore import InputError, read_city, read_trips
from waylore.trips.readers import frames

DAY_S = 86_400
DENVER = drive().with_columns(lon=-105.0)


def written(form, hours=0):
    return pl.from_epoch(pl.col("time") + int(hours * 3600)).dt.strftime(form)


@pytest.mark.parametrize(
    ("name", "cell", "hours"),
    [
        ("UTCOfst", "+00:00", 0),
        ("UTCOfst", "-05:00", -5),
        ("utc_offset", 0, 0),
        ("GMT offset (h)", "5,5", 5.5),
        ("tz_offset", -18_000, -5),
        ("timezone", "-0300", -3),
        ("timezone", "UTC+2", 2),
        ("utc_offset_min", 120, 2),
        ("timezoneOffset", 360, -6),
        ("utc_offset", -600, -6),
        ("offset", "+01:00", 1),
    ],
)
def test_an_offset_in_its_own_column_is_applied(name, cell, hours):
    frame = DENVER.select(
        pl.lit(cell).alias(name), "lon", "lat", Day=written("%F", hours), At=written("%T", hours)
    )
    assert_same(read_trips(frame), read_trips(DENVER))


def test_an_offset_may_change_and_does_not_move_instants():
    hours = pl.Series([-6, -6, -7, -7, -7])
    local = pl.from_epoch(DENVER["time"] + hours * 3600)
    for time in ({"time": local}, {"time": written("%FT%TZ")}, {"time_utc": written("%F %T")}):
        frame = DENVER.select("lon", "lat", **time, utc_offset=hours)
        assert_same(read_trips(frame), read_trips(DENVER))
    sideways = DENVER.with_columns(time=written("%F %T", -7), offset=3)
    assert_same(read_trips(sideways), read_trips(DENVER))


@pytest.mark.parametrize("day", ["2024-01-14", "14JAN2024:00:00:00"])
@pytest.mark.parametrize("clocks", [[86_390, 86_400, 86_470], ["23:59:50", "24:00:00", "24:01:10"]])
def test_a_service_day_runs_past_midnight(day, clocks):
    frame = drive(3).drop("time").with_columns(OPD_DATE=pl.lit(day), ACT_TIME=pl.Series(clocks))
    assert (read_trips(frame).time - START + 8 * 3600).tolist() == [-10, 0, 70]


def test_a_run_wholly_after_midnight():
    times = pl.Series(["25:10:00", "25:10:30"])
    frame = drive(2).with_columns(date=pl.lit("2024-01-14"), time=times)
    assert (read_trips(frame).time - START + 7 * 3600).tolist() == [600, 630]


def test_points_with_the_latitude_first():
    rome = drive().with_columns(lon=12.5)
    point = pl.format("POINT({} {})", "lat", "lon")
    frame = rome.select(time=written("%F %T+01", 1), wkt=point)
    with pytest.raises(InputError, match=r"latitude first.*lat_lon"):
        read_trips(frame)
    assert_same(read_trips(frame, columns={"lat_lon": "wkt"}), read_trips(rome))
    assert_same(read_trips(frame.rename({"wkt": "geometry (lat, lon)"})), read_trips(rome))
    assert read_trips(frame, columns={"lon_lat": "wkt"}).lat[0] == 12.5


def runs(days, start_s=0):
    return pl.concat(
        drive(start_s=start_s + day * DAY_S + 60 * run, north=5 * run, trip_id=f"T{run}", n=day)
        for day in range(days)
        for run in range(2)
    )


def test_a_bus_run_is_an_id_and_a_service_date():
    frame = runs(2).with_columns(start_date=20240115 + pl.col("n"), vehicle_id=7)
    trips = read_trips(frame)
    assert trips.ids.to_list() == ["20240115/T0", "20240115/T1", "20240116/T0", "20240116/T1"]
    assert trips.table["given_id"].to_list() == ["T0", "T1"] * 2
    by_frequency = runs(1).with_columns(
        start_date=20240115, start_time="08:0" + pl.col("trip_id").str.tail(1), trip_id=1
    )
    assert len(read_trips(by_frequency)) == 2
    performed = runs(1).rename({"trip_id": "trip_id_performed"}).with_columns(trip_id_scheduled=1)
    assert read_trips(performed).ids.to_list() == ["T0", "T1"]


def test_daily_ids_are_split_by_date_but_not_at_midnight():
    frame = runs(3, 16 * 3600 - 20).with_columns(date=written("%F"), time=written("%T"))
    assert read_trips(frame).fix_counts.tolist() == [5] * 6


@pytest.mark.parametrize("labels", [{"trip_id": 1}, {}])
@pytest.mark.parametrize("wrong", [[0, 1], [4], [9], range(7)])
def test_fixes_from_another_gps_era_are_mended(labels, wrong):
    frame = drive(10, **labels)
    early = np.isin(np.arange(10), wrong) * 1024 * 7 * DAY_S
    assert_same(read_trips(frame.with_columns(pl.col("time") - early)), read_trips(frame))


@pytest.mark.parametrize("labels", [{"trip_id": 1}, {}])
@pytest.mark.parametrize("years", [-20, -1, 56])
def test_a_few_fixes_of_another_year_are_dropped(labels, years):
    shift_s = np.isin(np.arange(20), [5, 6, 7]) * years * 365 * DAY_S
    trips = read_trips(drive(20, **labels).with_columns(pl.col("time") + shift_s))
    assert (trips.duration_s.tolist(), trips.reading.dropped) == (
        [190],
        {"dated in another year": 3},
    )
    assert_accounted(trips)


def test_a_log_may_resume_a_year_later():
    log = pl.concat([drive(50), drive(5, 400 * DAY_S, north=90)])
    assert read_trips(log).fix_counts.tolist() == [50, 5]


@pytest.mark.parametrize("name", ["seq", "stop"])
def test_route_points_are_sorted_across_batches(monkeypatch, name):
    routes = pl.concat(drive(9, trip_id=n).drop("time").with_row_index(name) for n in (1, 2))
    monkeypatch.setattr(frames, "BATCH_ROWS", 4)
    trips = read_trips(routes.sample(fraction=1, shuffle=True, seed=0))
    assert trips.lat.tolist() == routes["lat"].to_list()
    assert not trips.fix_values


def test_trip_zero_is_kept_beside_the_placeholder_minus_one():
    ids = [-1, 0, -1, 1, -1, 2, -1]
    frame = pl.concat(drive(start_s=50 * n, north=5 * n, trip_id=i) for n, i in enumerate(ids))
    assert read_trips(frame).ids.to_list() == [0, 1, 2]


def test_gaps_in_vacant_time_are_not_cuts():
    parts = [(0, 1), (100, 0), (5000, 0), (9000, 1), (15_000, 1)]
    log = pl.concat(drive(5, s, north=s / 100, occupied=o, taxi=1) for s, o in parts)
    assert "cuts at gaps: 1" in read_trips(log).reading.inferred["trips"]


def write_native(path, encoding, shapes):
    column = {"encoding": encoding, "geometry_types": []}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    table = pl.DataFrame({"geometry": shapes}).to_arrow()
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), path)
    return path


def test_native_multi_lines_and_polygons(tmp_path):
    points = drive(6).select(x="lon", y="lat").to_dicts()
    shapes = [[points[:4], points[4:]], None]
    path = write_native(tmp_path / "a.parquet", "multilinestring", shapes)
    for source in (path, pl.DataFrame({"geometry": shapes})):
        trips = read_trips(source)
        assert (trips.fix_counts.tolist(), trips.lat[-1]) == ([6, 0], 41.105)
    assert len(read_city(path).network.speed_mps)
    with pytest.raises(InputError, match="areas"):
        read_trips(write_native(path, "polygon", [[[*points, points[0]]]]))


def test_the_crs_of_parquets_own_geometry_type(tmp_path):
    class Wkb(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.binary(), "geoarrow.wkb")

        def __arrow_ext_serialize__(self):
            return b'{"crs": "EPSG:4301"}'

        @classmethod
        def __arrow_ext_deserialize__(cls, *_):
            return cls()

    cells = Wkb().wrap_array(pa.array([shapely.Point(139.7, 35.7).wkb]))
    pq.write_table(pa.table({"place": cells}), tmp_path / "a.parquet", store_schema=False)
    expected = read_trips(pl.DataFrame({"lon": [139.7], "lat": [35.7]}), crs="EPSG:4301")
    assert_same(read_trips(tmp_path / "a.parquet"), expected)
    assert expected.lat[0] > 35.702


def test_an_arc_in_a_geopackage_becomes_a_line(tmp_path):
    line = shapely.LineString([(10, 50), (10.001, 50.001), (10.002, 50)]).wkb
    table = pl.DataFrame({"geometry": [line, line[:1] + b"\x08" + line[2:]]}).to_arrow()
    path = tmp_path / "a.gpkg"
    options = {"geometry_name": "geometry", "geometry_type": "Unknown", "crs": "EPSG:4326"}
    pyogrio.write_arrow(table, path, **options)
    counts = read_trips(path).fix_counts
    assert counts[0] == 3 < counts[1]
    assert len(read_city(path).network.speed_mps)
