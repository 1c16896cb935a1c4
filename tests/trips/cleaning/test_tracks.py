import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.trips.samples import START, assert_accounted, assert_same, drive
from waylore.errors import InputError
from waylore.trips import read_trips, rows
from waylore.trips.cleaning import assembly
from waylore.trips.readers import frames

ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "trip_id": st.sampled_from([1, 2, 3, None]),
            "driver": st.sampled_from(["a", "b"]),
            "time": st.sampled_from([0, 10, 20, 700, 5000]).map(lambda s: START + s),
            "lon": st.sampled_from([-8.61, -8.6101, -8.612, None]),
            "lat": st.sampled_from([41.1, 41.101]),
        }
    ),
    max_size=25,
)


@given(ROWS, st.booleans(), st.integers(0, 99))
def test_row_order_does_not_matter_and_every_row_is_accounted_for(found, with_ids, seed):
    # Each track gets two times, as one whose clock stands still is untimed and keeps file order.
    anchors = [drive(2, -99, trip_id=n, driver=d) for n in (1, 2, 3) for d in "ab"]
    frame = pl.concat([*anchors, pl.DataFrame(found)], how="diagonal_relaxed")
    frame = frame if with_ids else frame.drop("trip_id")
    trips = read_trips(frame)
    assert trips.reading.rows_read == len(frame)
    assert_same(read_trips(frame.sample(fraction=1, shuffle=True, seed=seed)), trips)
    assert (np.diff(trips.departure) >= 0).all()


def test_batch_size_does_not_matter(monkeypatch):
    frame = pl.concat(drive(7, n % 5 * 60, trip_id=n, mode="car") for n in range(30))
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    whole = read_trips(frame)
    for module in (rows, frames, assembly):
        monkeypatch.setattr(module, "BATCH_ROWS", 8)
    assert_same(read_trips(frame), whole)
    assert whole.ids.dtype == pl.Int32
    assert whole.ids[:3].to_list() == [0, 5, 10]


def test_a_trip_with_an_id_is_never_cut_and_never_lost():
    lost = drive(2, trip_id="b").with_columns(lon=None)
    parts = [drive(trip_id="a"), drive(start_s=9000, trip_id="a"), lost]
    trips = read_trips(pl.concat(parts, how="vertical_relaxed"))
    assert (trips.ids.to_list(), trips.fix_counts.tolist()) == (["a", "b"], [10, 0])


def test_ids_that_repeat_across_vehicles_are_told_apart():
    trips = read_trips(pl.concat([drive(trip=1, van="a"), drive(trip=1, van="b")]))
    assert trips.table.rows() == [("a/1", "a", 1), ("b/1", "b", 1)]


def test_a_handover_or_a_missing_driver_does_not_split_a_trip():
    handover = [drive(5, trip_id=1, driver="a"), drive(2, 50, north=5, trip_id=1, driver="b")]
    assert read_trips(pl.concat(handover)).table.rows() == [(1, "a")]
    once = drive(3, trip_id=1).with_columns(driver=pl.Series(["a", None, None]))
    assert read_trips(once).table.rows() == [(1, "a")]


def test_files_may_share_a_trip_or_each_count_their_own(save):
    folder = save(drive(trip_id=1).write_csv(), "a.csv").parent
    save(drive(start_s=50, north=5, trip_id=1).write_csv(), "b.csv")
    assert read_trips(folder).ids.to_list() == ["1"]
    save(drive(start_s=86400, trip_id=1).write_csv(), "b.csv")
    assert read_trips(folder).ids.to_list() == ["a/1", "b/1"]


def test_a_plain_id_may_be_a_row_number_a_trip_or_a_vehicle():
    assert read_trips(drive().with_row_index("id")).fix_counts.tolist() == [5]
    assert read_trips(pl.concat([drive(id=7), drive(id=8)])).ids.to_list() == [7, 8]
    days = read_trips(pl.concat([drive(id=7), drive(start_s=86400, id=7)]))
    assert days.table.rows() == [("7-1", 7), ("7-2", 7)]


def test_ids_on_first_rows_only_are_refused():
    with pytest.raises(InputError, match="every row"):
        read_trips(drive(6).with_columns(trip_id=pl.Series([1, None, 2, None, 3, None])))


def test_vehicles_in_an_unknown_column_are_not_mixed():
    frame = pl.concat([drive(20, wagon="a"), drive(20, 3, north=90, wagon="b")])
    with pytest.raises(InputError, match='"driver": "wagon"'):
        read_trips(frame)
    with pytest.raises(InputError, match=r'`columns={"driver": NAME}`'):
        read_trips(frame.drop("wagon"))
    assert len(read_trips(frame, columns={"driver": "wagon"})) == 2


def test_a_planned_route_has_a_departure_and_keeps_file_order():
    route = drive(3, trip_id=1, departure="2024-01-15 08:00").drop("time").reverse()
    trips = read_trips(route)
    assert trips.departure.tolist() == [START]
    assert trips.lat.tolist() == [41.102, 41.101, 41.1]
    assert not trips.timed.any()


def test_no_mode_label_is_lost():
    parts = [(0, 1, "walk"), (20, 1, "bus"), (99, 2, "bus")]
    trips = read_trips(pl.concat(drive(2, s, trip_id=n, mode=mode) for s, n, mode in parts))
    assert trips.table["mode"].to_list() == [None, "bus"]
    assert trips.take(np.array([0])).fix_mode.to_list() == ["walk", "walk", "bus", "bus"]
    assert_accounted(trips)


def test_a_route_names_a_trip_only_without_times():
    line = pl.concat([drive(route_id=5), drive(start_s=7200, route_id=5)])
    assert len(read_trips(line)) == 2
    assert read_trips(line.drop("time")).ids.to_list() == [5]


def in_turn(*ids):
    return pl.concat(drive(10, 100 * n, north=10 * n, trip_id=i) for n, i in enumerate(ids))


@pytest.mark.parametrize("ids", [(0, 1, 0, 2, 0), (1, -1, 2, -1, 3), ("1", "0", "2", "0")])
def test_an_id_that_fills_the_time_between_trips_means_no_trip(ids):
    table = in_turn(*ids).sample(fraction=1, shuffle=True, seed=0)
    trips = read_trips(table)
    assert trips.ids.to_list() == [i for i in ids if int(i) > 0]
    assert trips.reading.dropped == {"no trip id": 10 * sum(int(i) <= 0 for i in ids)}
    assert_accounted(trips)
    assert len(read_trips(table, columns={"trip_id": "trip_id"})) == len(set(ids))


def test_a_trip_that_is_numbered_zero_stays():
    side_by_side = pl.concat([drive(60, trip_id=0), drive(10, 105, north=90, trip_id=1)])
    each_from_zero = pl.concat(in_turn(0, 1, 2).with_columns(van=pl.lit(v)) for v in "ab")
    for table in (in_turn(0, 1, 2), in_turn(1, 0, 2), side_by_side, each_from_zero):
        assert not read_trips(table).reading.dropped


def test_a_fleets_one_session_is_no_trip():
    log = pl.concat([drive(30, van="a"), drive(30, 7200, north=90, van="a")])
    assert_same(read_trips(log.with_columns(session_id=7)), read_trips(log))
    assert read_trips(drive(session_id=7)).ids.to_list() == [7]


def test_a_number_is_one_id_with_or_without_its_decimal(save):
    path = save(in_turn("100", "100.0", "7.0").write_csv())
    assert read_trips(path).ids.to_list() == ["100", "7.0"]
