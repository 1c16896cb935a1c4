import polars as pl
import pytest

from tests.trips.samples import assert_accounted, assert_same, drive
from waylore.trips import read_trips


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
