"""Tables as databases, telematics portals and people write them."""

import json
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from tests.trips.samples import START, assert_same, drive
from waylore._core import ragged
from waylore.errors import InputError
from waylore.trips import read_trips
from waylore.trips.readers import frames

TWO = pl.concat([drive(30, trip_id=1, van="a"), drive(30, 9 * 3600, trip_id=2, van="a")])
WHEN = pl.from_epoch("time")
SINCE_MIDNIGHT = WHEN - WHEN.dt.truncate("1d")
FIRST = WHEN.min().over("trip_id")


def written(form, hours=0):
    return (WHEN + pl.duration(hours=hours)).dt.strftime(form)


TIMES = {
    "oracle": {"time": written("%d-%b-%y %I.%M.%S.000000 %p")},
    "db2": {"time": written("%Y-%m-%d-%H.%M.%S.000000")},
    "sql server": {"time": written("%b %d %Y %I:%M:%S:000%p")},
    "korean": {"time": written("%F %p %I:%M:%S").str.replace_many({"AM": "오전", "PM": "오후"})},
    "german": {"time": written("%d.%m.%Y %T Uhr")},
    "half apart": {"time": written("%F %I:%M:%S"), "AM/PM": written("%p")},
    "zone in brackets": {"time": written("%F %T (UTC+2)", 2)},
    "zone by name": {"time": written("%F %T Europe/Zurich", 1)},
    "zone column": {"time": written("%F %T", 9), "timezone": pl.lit("Asia/Tokyo")},
    "zone in header": {"Time (GMT+8)": written("%F %T", 8)},
    "day zero": {"date": written("%F"), "time": written("1899-12-30 %T")},
    "day fraction": {"date": written("%F"), "time": SINCE_MIDNIGHT.dt.total_seconds() / 86400},
    "duration": {"date": WHEN.dt.date(), "time": SINCE_MIDNIGHT},
    "in parts": {
        n: getattr(WHEN.dt, n)() for n in ["year", "month", "day", "hour", "minute", "second"]
    },
    "server's too": {"timestamp": WHEN.dt.round("1h"), "gps_time": WHEN},
    "start beside": {"start_time": FIRST, "logged": WHEN},
    "start of each": {"start_time": WHEN},
    "since the start": {"start_time": FIRST, "time": (WHEN - FIRST).dt.total_seconds()},
    "run together": {"LOGTIME": pl.col("time")},
}


@pytest.mark.parametrize("form", TIMES)
def test_times_in_other_columns_and_spellings(form):
    assert_same(read_trips(TWO.select(pl.exclude("time"), **TIMES[form])), read_trips(TWO))


def test_a_local_time_goes_with_the_local_date():
    columns = {"utc_date": written("%F", -24), "local_date": written("%F")}
    frame = TWO.select(pl.exclude("time"), **columns, local_time=written("%T"))
    assert_same(read_trips(frame), read_trips(TWO))


@pytest.mark.parametrize("zone", ["CST", "-300"])
def test_a_zone_that_is_not_local_needs_naming(zone):
    frame = TWO.with_columns(time=written("%F %T", -6), tz=pl.lit(zone))
    with pytest.raises(InputError, match=f"marked {zone}.*`timezone=`"):
        read_trips(frame)
    assert_same(read_trips(frame, timezone=ZoneInfo("America/Chicago")), read_trips(TWO))


@pytest.mark.parametrize(
    "extra",
    [
        {"pickup_lon": -8.5, "pickup_lat": 41.0},
        {"heading": pl.lit("S"), "wind": pl.lit("E")},
        {"uid": pl.int_range(60)},
        {"mode": pl.lit("3D")},
        {"Trip (km)": pl.int_range(60) // 3},
        {"trip_id": pl.lit("NULL")},
    ],
)
def test_columns_that_only_look_like_roles(extra):
    log = TWO.drop("trip_id").rename({"lon": "x", "lat": "y"})
    trips = read_trips(log.with_columns(**extra))
    assert_same(trips, read_trips(log))
    assert trips.table.columns == ["trip_id", "driver"]


@pytest.mark.parametrize("word", ["NA", "NULL", "\\N", "nan"])
def test_a_word_for_missing_is_no_trip(save, word):
    frame = pl.concat([TWO, drive(2, 999, van="a")], how="diagonal")
    trips = read_trips(save(frame.write_csv(null_value=word)))
    assert (trips.ids.to_list(), trips.reading.dropped) == (["1", "2"], {"no trip id": 2})


def test_initials_are_not_missing():
    frame = pl.concat([drive(trip_id="NA", driver="NA"), drive(trip_id="JB", driver="JB")])
    assert read_trips(frame).table.rows() == [("JB", "JB"), ("NA", "NA")]


@pytest.mark.parametrize(
    ("other", "without"), [("ANN  lee", "van"), (None, "trip_id"), ("NA", "van")]
)
def test_a_driver_now_and_then_misspelt_or_missing_splits_no_trip(other, without):
    frame = TWO.with_columns(driver=pl.Series([other, "Ann Lee", "Ann Lee"] * 20))
    trips = read_trips(frame.drop(without))
    assert (trips.fix_counts.tolist(), set(trips.table["driver"])) == ([30, 30], {"Ann Lee"})


def test_names_alike_but_for_case_are_two_if_in_two_places():
    trips = read_trips(pl.concat([drive(van="aB"), drive(north=90, van="Ab")]))
    assert sorted(trips.table["driver"]) == ["Ab", "aB"]


def test_trip_numbers_that_restart_each_day_are_not_merged():
    days = pl.concat(drive(5, d * 86400 + n * 3600, trip=n) for d in (0, 1) for n in (1, 2, 3))
    with pytest.raises(InputError, match=r'`columns={"trip_id": ""}`'):
        read_trips(days)
    assert len(read_trips(days, columns={"trip_id": ""})) == 6
    assert len(read_trips(days, columns={"trip_id": "trip"})) == 3


def test_sparse_vehicles_in_an_unknown_column_are_not_mixed():
    frame = pl.concat([drive(20, 0, 60, wagon="a"), drive(20, 30, 60, north=15, wagon="b")])
    with pytest.raises(InputError, match="several vehicles"):
        read_trips(frame)


def test_a_typed_plan_follows_its_stop_numbers(save):
    text = "route,stop,date,departure,lat,lon\nA,2,,,41.2,-8.6\nA,1,2024-01-15,8am,41.1,-8.6\n"
    trips = read_trips(save(text))
    assert (trips.lat.tolist(), trips.departure.tolist()) == ([41.1, 41.2], [START])


@pytest.mark.parametrize(
    ("ids", "hours", "counts"),
    [
        ({"route": 1}, [8, 8, 9, 9], [2, 2]),
        ({}, [8, None, 9, None], [2, 2]),
        ({"route": 1}, [8, 8, 9, 10], [4]),
        ({"route": 1}, [8, None, 9, None], [4]),
    ],
)
def test_departures_tell_plans_apart_unless_given_by_stop(monkeypatch, ids, hours, counts):
    monkeypatch.setattr(frames, "BATCH_ROWS", 3)
    departures = pl.Series([hour and f"2024-01-15 {hour}:00" for hour in hours])
    trips = read_trips(drive(4, **ids).drop("time").with_columns(departure=departures))
    assert (trips.fix_counts.tolist(), trips.departure[0]) == (counts, START)


def test_a_ruled_line_is_no_trip(save):
    text = TWO.select("trip_id", "time", "lon", "lat").write_csv(separator="|")
    assert_same(read_trips(save(text.replace("\n", "\n---+---+---\n", 1))), read_trips(TWO))


def test_columns_may_be_given_as_numbers(save):
    path = save(drive().write_csv(include_header=False))
    assert_same(read_trips(path, columns={"time": 1, "lon": 2, "lat": 3}), read_trips(drive()))


def test_no_geojson_feature_is_passed_over(save):
    features = [
        {"type": kind, "geometry": {"type": "Point", "coordinates": [1, 1]}, "properties": {}}
        for kind in ("Feature", "Featur", "Feature")
    ]
    path = save(json.dumps({"type": "FeatureCollection", "features": features}), "a.geojson")
    with pytest.raises(InputError, match="Only 2 of the 3"):
        read_trips(path)


def test_a_malformed_geojson_crs_is_refused(save):
    path = save('{"type": "FeatureCollection", "crs": {name}, "features": []}', "a.geojson")
    with pytest.raises(InputError, match=r'"crs" is not valid JSON'):
        read_trips(path)


def test_a_workbook_in_the_folder_is_not_skipped_silently(save):
    save("", "march.ods")
    trips = read_trips(save(TWO.write_csv()).parent)
    assert ".ods files were not read" in trips.reading.inferred["files"]
    assert np.array_equal(trips.fix_counts, [30, 30])


@pytest.mark.parametrize(("role", "hours"), [("time", [8, 8.5]), ("departure", [6, 12])])
def test_day_numbers_far_apart_are_not_seconds(role, hours):
    days = [f"{45306 + hour / 24:.10f}" for hour in hours]
    frame = drive(2).select("lon", "lat", pl.Series(role, days), trip_id=pl.int_range(2))
    assert read_trips(frame).departure.tolist() == [START + (hour - 8) * 3600 for hour in hours]


def test_invisible_characters_do_not_split_a_trip():
    ids = pl.Series(["run 1", "run\u00a01", "run 1\0"])
    assert read_trips(drive(3).with_columns(trip_id=ids)).ids.to_list() == ["run 1"]


def test_an_empty_route_column_loses_no_points():
    assert read_trips(drive(route=None).drop("time")).fix_counts.tolist() == [5]


def test_a_line_is_preferred_to_the_point_beside_it():
    frame = drive(1, wkt="LINESTRING (-8.61 41.1, -8.61 41.2)")
    assert read_trips(frame).lat.tolist() == [41.1, 41.2]


def test_seconds_since_midnight_beside_a_date(save):
    table = TWO.with_columns(date=written("%F"), time=SINCE_MIDNIGHT.dt.total_seconds())
    assert_same(read_trips(save(table.write_csv())), read_trips(TWO))


@pytest.mark.parametrize(("shift_s", "per_s"), [(-978_307_200, 1), (62_135_596_800, 10**7)])
def test_counts_from_apples_epoch_or_dot_nets_are_refused(shift_s, per_s):
    with pytest.raises(InputError, match="not in this century"):
        read_trips(TWO.with_columns((pl.col("time") + shift_s) * per_s))


@pytest.fixture(scope="module")
def log(simulation):
    """A small fleet, few of whose trips are under way at once."""
    trips = simulation.trips
    rows = trips.table[ragged.owners(trips.offsets)].select(Badge="driver")
    speed = np.random.default_rng(0).integers(50, size=len(rows))
    return rows.with_columns(speed=speed, time=trips.time, lon=trips.lon, lat=trips.lat).sort(
        "time"
    )


@pytest.mark.parametrize("order", ["time", "Badge"])
def test_a_fleet_under_an_unknown_header_is_not_read_as_one_vehicle(log, order):
    with pytest.raises(InputError, match=r'`columns={"driver": "Badge"}`'):
        read_trips(log.sort(order, "time"))
    apart = read_trips(log, columns={"driver": "Badge"})
    assert len(apart) > 1.5 * len(read_trips(log, columns={"vehicle": ""}))


@pytest.mark.parametrize("wild", ["scattered", "at a mast"])
def test_one_vehicle_with_flagged_outliers_is_read(log, wild):
    one, random = log.filter(Badge=log["Badge"][0]).drop("Badge"), np.random.default_rng(1)
    bad = random.random(len(one)) < 0.08
    lon = 25.0 + (wild == "scattered") * random.normal(0, 0.1, len(one))
    one = one.with_columns(
        lon=np.where(bad, lon, one["lon"]),
        lat=np.where(bad, 60.2, one["lat"]),
        source=pl.Series(np.where(bad, "network", "gps")),
    )
    assert len(read_trips(one)) > 20


def test_days_in_a_column_of_their_own_are_not_vehicles(log):
    one = log.filter(Badge=log["Badge"][0]).drop("Badge")
    when = pl.from_epoch(pl.col("time").cast(int)).dt
    days = one.with_columns(date=when.strftime("%F"), time=when.strftime("%T"), shift=when.day())
    assert len(read_trips(days)) == len(read_trips(one))
