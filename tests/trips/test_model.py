import numpy as np
import polars as pl
import pytest

from tests.trips.samples import assert_same, drive
from waylore.errors import InputError
from waylore.trips import Trips, read_trips

TRIPS = read_trips(pl.concat(drive(n + 2, 100 * n, trip_id=n) for n in range(3)))


@pytest.mark.parametrize(
    "rows", [[2, 0], (2, 0), range(2, -1, -2), np.uint8([2, 0]), pl.Series([2, 0]), [-1, -3]]
)
def test_take_accepts_any_sequence_of_integers(rows):
    taken = TRIPS.take(rows)
    assert (taken.ids.to_list(), taken.fix_counts.tolist()) == ([2, 0], [4, 2])


def test_take_may_take_nothing():
    assert len(TRIPS.take([])) == 0


@pytest.mark.parametrize("rows", [[True, False, True], [0.5], ["1"], 1])
def test_take_refuses_masks_and_ids(rows):
    with pytest.raises(InputError, match="sequence of integers"):
        TRIPS.take(rows)


@pytest.mark.parametrize("row", [3, -4])
def test_take_refuses_a_position_out_of_range(row):
    with pytest.raises(IndexError, match="3 trips"):
        TRIPS.take([row])


def test_join_restores_trips_that_were_taken_apart():
    joined = Trips.join([TRIPS.take([0]), TRIPS.take([1, 2])])
    assert_same(joined.take(range(3)), TRIPS)
