import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.trips.samples import assert_same, drive
from waylore.batch.journal import trips_digest
from waylore.errors import InputError
from waylore.tasks.tracks import anonymous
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


MEASURED = replace(TRIPS, fix_values={"speed_mps": np.arange(9.0)})


def test_fix_values_follow_their_fixes():
    joined = pickle.loads(pickle.dumps(Trips.join([MEASURED.take([2, 0]), TRIPS.take([0])])))
    expected = [5, 6, 7, 8, 0, 1, np.nan, np.nan]
    np.testing.assert_array_equal(joined.fix_values["speed_mps"], expected)


def test_fix_values_of_another_length_are_refused():
    with pytest.raises(InputError, match="9 values for 8 fixes"):
        replace(MEASURED, lon=MEASURED.lon[1:])


def test_fix_values_enter_the_digest_and_leave_anonymous_trips():
    renamed = replace(TRIPS, fix_values={"accuracy_m": np.arange(9.0)})
    changed = replace(TRIPS, fix_values={"speed_mps": np.ones(9)})
    assert len({trips_digest(trips) for trips in (TRIPS, MEASURED, renamed, changed)}) == 4
    assert anonymous(MEASURED).fix_values == {}
