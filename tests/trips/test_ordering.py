import numpy as np
import polars as pl
import pytest

from tests.trips.samples import START, drive
from waylore.trips import read_trips


@pytest.mark.parametrize("placeholder", [0, -2147483648, START])
def test_a_clock_that_stands_still_gives_an_untimed_track(placeholder):
    trips = read_trips(drive().reverse().with_columns(time=placeholder))
    assert trips.lat.tolist() == [41.104, 41.103, 41.102, 41.101, 41.1]
    assert np.isnan(trips.time).all()


def test_a_few_missing_times_cost_their_fixes_and_many_cost_the_times():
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
