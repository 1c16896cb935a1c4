from dataclasses import fields, replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.maps import grid, trips_through
from waylore.city.routes import Routes
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return wl.read_city(grid(8, 8, 200).write(tmp_path_factory.mktemp("town") / "map.osm.pbf"))


def everything_in(questions):
    found = {field.name: getattr(questions, field.name) for field in fields(questions)}
    routes = found.pop("known")
    found |= {
        "driver": found["driver"].to_list(),
        "wants_geometry": None,
        "stops": list(found["stops"]),
    }
    return found | {field.name: getattr(routes, field.name) for field in fields(Routes)}


def trip(every_m, seconds):
    points = [(x, 200) for x in range(100, 1200, every_m)]
    points += [(1200, y) for y in range(200, 1100, every_m)] + [(1200, 1100)]
    trips = trips_through(points)
    return replace(trips, time=seconds * np.linspace(0, 1, len(points)) ** 1.1)


@pytest.mark.parametrize(("every_m", "seconds"), [(100, 1500), (10, 300), (370, 300), (55, 190)])
def test_timing_and_fix_count_leave_the_question_identical(town, every_m, seconds):
    usual, changed = Dataset(trip(100, 300), town), Dataset(trip(every_m, seconds), town)
    assert TASK.protocol(changed, 0).answers.tolist() == [seconds]
    expected = everything_in(TASK.protocol(usual, 0).questions)
    np.testing.assert_equal(everything_in(TASK.protocol(changed, 0).questions), expected)
    np.testing.assert_equal(everything_in(TASK.ask(changed, TASK.options()).questions), expected)


def test_the_split_is_eight_one_one_by_departure(simulation, helsinki):
    shuffled = simulation.trips.take(np.random.default_rng(0).permutation(len(simulation.trips)))
    training, test, _, left_out = split_trips(TASK, Dataset(shuffled, helsinki), 0.1, 0)
    train, validation, test = (
        d.trips.departure for d in (training.train, training.validation, test)
    )
    assert train.max() <= validation.min()
    assert validation.max() <= test.min()
    usable = len(shuffled) - sum(left_out.values())
    assert np.array([len(train), len(validation), len(test)]) / usable == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.002
    )


def test_metrics_on_round_numbers():
    errors = pl.DataFrame(
        {
            "seconds": [110, 170],
            "seconds_p10": [90, 100],
            "seconds_p90": [120, 190],
            "actual_s": [100, 200],
        }
    )
    assert TASK.metrics(errors) == pytest.approx(
        {
            "mae_s": 20,
            "rmse_s": 500**0.5,
            "mape_pct": 12.5,
            "median_error_s": -10,
            "inside_p10_p90_pct": 50,
        }
    )


def test_a_fleet_of_long_trips_is_not_left_out(town):
    trips = wl.Trips.join([trip(100, seconds) for seconds in (5000, 6000, 7000, 90_000, 5500)])
    assert TASK.exclusions(Dataset(trips, town))["over 420 minutes"].tolist() == [0, 0, 0, 1, 0]


def test_trips_without_a_departure_are_shuffled_and_never_displace_the_latest(town):
    trips = trips_through(*[[(0, 0), (200, 0)]] * 100)
    trips.departure[30:] = np.nan
    train, _, test = TASK.split(Dataset(trips, town), 0.1, 0)
    assert test.tolist() == list(range(20, 30))
    assert sorted(train[:70]) == list(range(30, 100)) != train[:70].tolist()
