import numpy as np
import polars as pl
import pytest

from tests.trips.samples import START
from waylore.trips import Trips, read_trips

PORTO, MADRID, CHICAGO, SHANGHAI = (-8.61, 41.1), (-3.7, 40.4), (-87.7, 41.9), (121.4, 31.2)


def track(name, *places, step_h=0, mark=""):
    rows = [
        (name, *place, f"2024-01-15 {8 + n * step_h:02}:00:{n:02}{mark}")
        for n, place in enumerate(places)
    ]
    return pl.DataFrame(rows, ["trip_id", "lon", "lat", "time"], orient="row")


def hours(*tracks, **options):
    trips = read_trips(pl.concat(tracks).reverse(), **options)
    return dict(zip(trips.ids, (trips.departure - START) / 3600, strict=True))


def test_each_trip_is_read_in_the_zone_where_it_starts():
    tracks = track("a", PORTO, MADRID, MADRID, step_h=5), track("b", *[MADRID] * 9)
    assert hours(*tracks) == {"a": 0, "b": -1}
    assert hours(*tracks, timezone="UTC") == {"a": 0, "b": 0}
    assert read_trips(pl.concat(tracks)).timezone == "Europe/Madrid"


def test_a_stray_first_fix_does_not_choose_the_zone():
    assert hours(track("a", CHICAGO, PORTO, PORTO)) == {"a": 0}


def test_an_abbreviation_is_that_of_each_trips_own_zone():
    tracks = track("a", CHICAGO, mark=" CST"), track("b", SHANGHAI, mark=" CST")
    assert hours(*tracks) == {"a": 6, "b": -8}


def test_a_plan_departs_by_the_clock_at_its_origin():
    names = ["from_lon", "from_lat", "to_lon", "to_lat"]
    frame = pl.DataFrame([(*PORTO, *MADRID), (*MADRID, *PORTO)], names, orient="row")
    trips = read_trips(frame.with_columns(departure=pl.lit("2024-01-15 08:00")))
    assert (trips.departure - START).tolist() == [0, -3600]


def test_marked_and_unmarked_trips_and_one_without_positions():
    marked = track("a", PORTO, PORTO, mark=" Asia/Tokyo"), track("b", MADRID, mark="Z")
    found = hours(*marked, track("c", MADRID), track("d", (0.0, 0.0)))
    assert pytest.approx({"a": -9, "b": 0, "c": -1, "d": float("nan")}, nan_ok=True) == found


def test_hours_are_counted_by_each_trips_own_clock():
    places = {"a": [CHICAGO, PORTO, PORTO], "b": [MADRID] * 9, "c": [CHICAGO]}
    trips = read_trips(pl.concat(track(name, *at, mark="Z") for name, at in places.items()))
    assert trips.local_time(trips.departure).hour.tolist() == [8, 9, 2]
    assert trips.local_time(trips.departure[:2], np.array([2, 2])).hour.tolist() == [2, 2]
    alone = read_trips(track("d", SHANGHAI, mark="Z"))
    assert alone.zones is None
    joined = Trips.join([alone, trips.take([2])])
    assert [joined.zone_of(n) for n in (0, 1)] == ["Asia/Shanghai", "America/Chicago"]


def test_each_trip_of_a_log_is_read_in_its_own_zone():
    later = track("", MADRID, MADRID).with_columns(pl.col("time").str.replace(" 08", " 18"))
    log = pl.concat([later, track("", PORTO, PORTO)]).drop("trip_id")
    assert (read_trips(log).departure - START).tolist() == [0, 9 * 3600]
