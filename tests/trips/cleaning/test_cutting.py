import numpy as np
import polars as pl
import pytest

from tests.trips.samples import START, assert_accounted, drive
from waylore.errors import InputError
from waylore.trips import read_trips


def with_wait(wait_s, noise_m=0, step_s=10, seed=0):
    """A van that drives 10 fixes, waits where it got to, and drives 10 more."""
    wait = drive(wait_s // step_s, 100, step_s, north=10, speed=0)
    noise = np.random.default_rng(seed).normal(0, noise_m / 111_000, (2, len(wait)))
    wait = wait.with_columns(pl.col("lon") + noise[0] * 1.33, pl.col("lat") + noise[1])
    return pl.concat([drive(10), wait, drive(10, 100 + wait_s, north=10)]).with_columns(van=1)


def test_a_queue_is_not_a_stop():
    assert read_trips(with_wait(480, 5)).fix_counts.tolist() == [68]


def test_a_stop_ends_one_trip_on_arrival_and_starts_the_next_on_leaving():
    trips = read_trips(with_wait(900))
    assert trips.ids.to_list() == ["1-1", "1-2"]
    assert (trips.departure - START).tolist() == [0, 1000]
    assert trips.duration_s.tolist() == [100, 90]
    assert trips.reading.dropped == {"parked between trips": 89}


@pytest.mark.parametrize(("noise_m", "step_s"), [(10, 1), (20, 10), (20, 60), (25, 30)])
def test_a_noisy_night_in_the_depot_makes_no_trips(noise_m, step_s):
    log = with_wait(8 * 3600, noise_m, step_s)
    log[200, "lat"] += 0.01
    trips = read_trips(log)
    assert len(trips) == 2
    assert trips.duration_s.max() < 600


def test_time_without_fixes_is_a_tunnel_a_stop_or_a_gap():
    def count(silence_s, north):
        return len(
            read_trips(pl.concat([drive(van=1), drive(5, 40 + silence_s, north=north, van=1)]))
        )

    assert [count(900, 90), count(900, 4), count(1500, 90)] == [1, 2, 2]


def test_limits_can_be_set_and_cutting_turned_off():
    assert len(read_trips(with_wait(900), cut=False).lon) == 110
    assert len(read_trips(with_wait(900), stop_s=1000)) == 1
    assert len(read_trips(with_wait(900).drop("van"))) == 1
    assert len(read_trips(with_wait(300), stop_s=200)) == 2
    assert len(read_trips(pl.concat([drive(), drive(5, 200, north=20)]), gap_s=100)) == 2
    with pytest.raises(InputError, match="`gap_s=`"):
        read_trips(drive(), gap_s=0)


def test_a_sparse_or_motionless_log_stays_whole():
    assert read_trips(drive(step_s=1800, speed=0.1)).fix_counts.tolist() == [5]
    assert read_trips(drive(300, speed=0)).fix_counts.tolist() == [300]


def test_an_occupancy_column_marks_the_trips():
    log = drive(9, cab="a").with_columns(occupancy=pl.Series([0, 1, 1, 1, 0, 0, 1, 1, 0]))
    trips = read_trips(log)
    assert trips.fix_counts.tolist() == [3, 2]
    assert trips.reading.dropped == {"vacant between trips": 4}
    assert_accounted(trips)
    assert read_trips(log, columns={"occupied": ""}).fix_counts.tolist() == [9]
    assert len(read_trips(with_wait(900).with_columns(hired=True))) == 1
