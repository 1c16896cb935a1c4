from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from tests.trips.samples import START, drive
from waylore.errors import InputError
from waylore.trips import read_trips

SPRING = datetime(2024, 3, 31, 1, tzinfo=UTC).timestamp() - START
AUTUMN = datetime(2024, 10, 27, 1, tzinfo=UTC).timestamp() - START


def on_wall(frame, zone="Europe/Lisbon"):
    instant = pl.from_epoch("time").dt.replace_time_zone("UTC")
    return frame.with_columns(instant.dt.convert_time_zone(zone).dt.replace_time_zone(None))


def test_naive_times_are_local_unless_told():
    summer = drive(start_s=180 * 86400)
    assert read_trips(on_wall(summer)).time.tolist() == summer["time"].to_list()
    for name in ("Asia/Tokyo", "asia/tokyo", "+09:00"):
        trips = read_trips(on_wall(summer, "Asia/Tokyo"), timezone=name)
        assert trips.time.tolist() == summer["time"].to_list()
        assert trips.timezone == "Europe/Lisbon"
    named = on_wall(summer, "UTC").rename({"time": "time_utc"})
    assert read_trips(named).time.tolist() == summer["time"].to_list()
    with pytest.raises(InputError, match="`timezone=`"):
        read_trips(summer, timezone="Lisbon time")


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
@pytest.mark.parametrize(("before", "after"), [(5, 5), (90, 90), (70, 20), (20, 70), (45, 45)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_trip_across_a_clock_change_keeps_its_times(change, before, after, shuffled):
    true = drive(before + after, change - 60 * before, 60, trip_id=1)
    rows = on_wall(true).sample(fraction=1, shuffle=True, seed=1) if shuffled else on_wall(true)
    trips = read_trips(rows)
    assert trips.time.tolist() == true["time"].to_list()
    assert trips.lat.tolist() == true["lat"].to_list()


def test_a_trip_that_leaves_the_repeated_hour_was_in_its_second_pass():
    true = drive(20, AUTUMN + 3000, 60, trip_id=1)
    assert read_trips(on_wall(true)).time.tolist() == true["time"].to_list()


def test_a_clock_that_was_not_put_forward_keeps_its_intervals():
    trips = read_trips(on_wall(drive(100, SPRING - 600, 60, trip_id=1), "UTC"))
    assert set(np.diff(trips.time)) == {60}
    assert "`timezone=`" in trips.reading.inferred["clock changes"]


@pytest.mark.parametrize("placeholder", [0, -2147483648, START])
def test_a_constant_time_gives_an_untimed_track(placeholder):
    trips = read_trips(drive().reverse().with_columns(time=placeholder))
    assert trips.lat.tolist() == [41.104, 41.103, 41.102, 41.101, 41.1]
    assert np.isnan(trips.time).all()


def test_a_few_missing_times_drop_their_fixes_and_many_make_a_track_untimed():
    few = read_trips(drive().with_columns(time=pl.Series([START, None, 0, START + 30, START + 40])))
    assert few.reading.dropped == {"no readable time": 2}
    many = read_trips(drive().with_columns(time=pl.Series([START, None, None, None, START + 40])))
    assert (many.fix_counts.tolist(), many.timed.tolist()) == ([5], [False])


def test_positions_in_one_second_are_kept_in_the_direction_of_travel():
    frame = drive(6, speed=-0.0001).with_columns(time=START + pl.Series([0, 1, 1, 2, 3, 4]))
    trips = read_trips(frame[[0, 2, 1, 2, 3, 4, 5]])
    assert trips.lat.tolist() == frame["lat"].to_list()
    assert trips.reading.dropped == {"repeated fix": 1}


@pytest.mark.parametrize("newest_first", [False, True])
def test_seconds_cut_off_by_a_spreadsheet_are_estimated(newest_first):
    true = drive(12, 30, 15).with_columns(lat=41.1 + pl.Series(np.sin(np.arange(12))) / 1000)
    rounded = true.with_columns(pl.col("time") // 60 * 60)
    trips = read_trips(rounded.reverse() if newest_first else rounded)
    assert trips.time.tolist() == true["time"].to_list()
    assert trips.lat.tolist() == true["lat"].to_list()
