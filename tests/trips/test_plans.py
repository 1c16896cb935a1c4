import time

import numpy as np
import polars as pl
import pyproj
import pytest

from tests.trips.samples import START, assert_accounted, assert_same, drive
from waylore.errors import InputError
from waylore.trips import read_trips
from waylore.trips.readers import frames
from waylore.trips.user_columns import MOST_COLUMNS

ENDS, PORTO = "from_lon,from_lat,to_lon,to_lat", "-8.61,41.1,-8.6,41.11"
EIGHT = "2024-01-15 08:00"


def plan(count=3, trip_id="a", departure=EIGHT, **cells):
    frame = drive(count, trip_id=trip_id, departure=departure).drop("time")
    return frame.with_columns(pl.Series(name, column) for name, column in cells.items())


def test_each_row_is_a_route_with_its_own_cells_in_file_order(save):
    rows = [
        f"B,ann,{EIGHT},007",
        f"B,ann,{EIGHT}, 1.50",
        "B,,2024-01-15 07:00,",
        f",bo,{EIGHT},NULL",
    ]
    text = f"{ENDS},trip_id,driver,departure,ref\n" + "\n".join(f"{PORTO},{row}" for row in rows)
    trips = read_trips(save(text))
    assert trips.table.to_dict(as_series=False) == {
        "trip_id": ["B", "B", "B", "row 4"],
        "driver": ["ann", "ann", None, "bo"],
        "ref": ["007", " 1.50", None, "NULL"],
    }
    assert trips.fix_counts.tolist() == [2] * 4
    assert (trips.departure - START).tolist() == [0, 0, -3600, 0]


def test_ids_keep_their_type_and_rows_without_any_are_numbered():
    ends = dict(zip(ENDS.split(","), (-8.61, 41.1, -8.6, 41.11), strict=True))
    frame = pl.DataFrame({"id": [7, 0, 7], "fare": [1.5, None, 2]}).with_columns(**ends)
    assert read_trips(frame).table.equals(frame.select(trip_id="id", fare="fare"))
    assert read_trips(frame.drop("id")).ids.to_list() == [1, 2, 3]


def test_plans_follow_recorded_trips_which_keep_no_other_columns(save):
    folder = save(
        f"{ENDS},id,departure,ref\n{PORTO},p,{EIGHT},x\n{PORTO},p,{EIGHT},y", "a.csv"
    ).parent
    late, early = drive(2, 900, trip_id="late", ref="z"), drive(2, 500, trip_id="early", ref="z")
    pl.concat([late, early]).write_csv(folder / "b.csv")
    expected = [("early", None), ("late", None), ("p", "x"), ("p", "y")]
    assert read_trips(folder).table.rows() == expected


@pytest.mark.parametrize("batch_rows", [2, 100])
def test_points_keep_the_columns_that_are_constant_in_every_route(monkeypatch, batch_rows):
    monkeypatch.setattr(frames, "BATCH_ROWS", batch_rows)
    first = plan(2, "z", ref=["007", None], note=["x", "x"], driver=["ann", None])
    second = plan(3, "a", "2024-01-15 07:00", ref=["08"] * 3, note=list("yyz"), driver=["bo"] * 3)
    trips = read_trips(pl.concat([first, second]))
    assert trips.table.rows() == [("z", "ann", "007"), ("a", "bo", "08")]


def test_other_columns_are_bounded_and_take_no_role():
    many = {f"c{n}": [n] * 3 for n in range(MOST_COLUMNS)}
    trips = read_trips(plan(driver=["x"] * 3, **many), columns={"driver": ""})
    assert trips.table.columns == ["trip_id", "given_driver", *list(many)[:-1]]
    assert "first 50" in trips.reading.inferred["other columns"]


@pytest.mark.parametrize(
    ("name", "unit_s"),
    [("wait_s", 1), ("stop_minutes", 60), ("Service time (min)", 60), ("dwellSecs", 1)],
)
def test_waits_follow_their_stops(name, unit_s):
    trips = read_trips(plan(seq=[3, 1, 2], stops=[3] * 3, **{name: ["1,5", None, "2"]}))
    np.testing.assert_array_equal(trips.fix_values["wait_s"] / unit_s, [np.nan, 2, 1.5])
    assert trips.table.columns == ["trip_id", "stops"]


def test_a_wait_needs_a_unit_and_a_number():
    bare = plan(wait=[0, 5, 0])
    with pytest.raises(InputError, match="wait_s for seconds or wait_min"):
        read_trips(bare)
    assert read_trips(bare, columns={"wait_s": "wait"}).fix_values["wait_s"].tolist() == [0, 5, 0]
    assert read_trips(bare, columns={"wait_s": ""}).fix_values == {}
    assert read_trips(drive(wait=5)).fix_values == {}
    for cell in ("-1", "soon", "inf"):
        with pytest.raises(InputError, match=f"holds '{cell}'"):
            read_trips(plan(wait_s=["0", cell, None]))


@pytest.mark.parametrize("name", ["departure", "start_time", "time"])
@pytest.mark.parametrize("other", [EIGHT, int(START), "now"])
def test_now_is_one_instant(save, name, other):
    before = time.time()
    trips = read_trips(save(f"{ENDS},{name}\n{PORTO},now\n{PORTO},{other}\n{PORTO}, NOW\n"))
    first, second, third = trips.departure
    assert before - 0.001 <= first == third <= time.time() + 0.001
    assert second == (first if other == "now" else START)


def test_now_for_a_round_of_stops():
    trips = read_trips(pl.concat([plan(departure="Now"), plan(trip_id="b")]))
    assert (trips.fix_counts.tolist(), trips.timed.any()) == ([3, 3], False)
    assert trips.departure[0] > trips.departure[1] == START


@pytest.mark.parametrize("prefix", ["destination", "dest", "to", "dropoff"])
def test_a_trip_under_way_has_its_last_stated_destination(prefix):
    frame = pl.concat([drive(4, trip_id="a"), drive(1, 50, trip_id="b"), drive(2, 90, trip_id="c")])
    headed = frame.with_columns(
        pl.Series(f"{prefix}_lon", [-8.5, -8.4, None, 999, -8.3, None, 0]),
        pl.Series(f"{prefix}_lat", [41.5, 41.4, 41.0, 41.0, 41.3, None, 0]),
    )
    trips = read_trips(headed.reverse())
    assert trips.table.columns == ["trip_id", "destination_lon", "destination_lat"]
    assert trips.table.rows() == [("a", -8.4, 41.4), ("b", -8.3, 41.3), ("c", None, None)]
    assert (trips.timed.all(), trips.fix_values) == (True, {})
    assert_same(trips, read_trips(frame))


@pytest.mark.parametrize("name", ["trip_id", "id", "vehicle"])
def test_single_fixes_under_way_are_converted_like_positions(name):
    x, y = pyproj.Transformer.from_crs(4326, 32629, always_xy=True).transform(
        [-8.61, -8.62, -8.63], [41.1] * 3
    )
    frame = pl.DataFrame({name: list("abc"), "x": x, "y": y, "dest_x": x[::-1], "dest_y": y[::-1]})
    trips = read_trips(frame.with_columns(time=pl.lit(EIGHT)), crs="EPSG:32629")
    np.testing.assert_allclose(trips.table["destination_lon"], trips.lon[::-1])
    assert (trips.time.tolist(), "ids" in trips.reading.inferred) == ([START] * 3, False)
    assert_accounted(trips)


def test_differences_are_not_destinations():
    assert read_trips(drive(dx=1.0, dy=1.0, end_lon=1.0, end_lat=1.0)).table.columns == ["trip_id"]
