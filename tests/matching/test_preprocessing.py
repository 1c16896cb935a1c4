"""Outliers, noise during a stop, and coarse timestamps."""

from dataclasses import replace

import numpy as np
import pytest

import waylore as wl
from tests.maps import Map, grid, trips_through
from tests.matching.test_matcher import check_invariants
from tests.matching.test_viterbi import along, drive, read, streets
from waylore.matching import OUTLIER


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read(grid(41, 21, 100), tmp_path_factory.mktemp("town"))


def street(step_s):
    return along([(50, 200), (3950, 200)], 10 * step_s)


def outliers(matched):
    return np.flatnonzero(matched.fixes.status == OUTLIER).tolist()


@pytest.mark.parametrize("where", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("step_s", "fixes", "jump_m"), [(1, 5, 200), (1, 40, 1000), (15, 3, 1000), (15, 2, 50_000)]
)
def test_a_run_of_outliers_is_skipped(town, where, step_s, fixes, jump_m):
    points = street(step_s)
    run = int(where * (len(points) - fixes)) + np.arange(fixes)
    points[run, 1] += jump_m
    matched = drive(town, points, step_s)
    assert outliers(matched) == run.tolist()
    assert streets(matched) == ["Street 2"]
    assert matched.whole[0]


def test_the_fixes_after_a_cold_start_are_not_outliers(town):
    points = street(15)
    points[[0, 15, 16]] = (500, 2000)
    assert outliers(drive(town, points, 15)) == [0, 15, 16]


def test_a_good_first_fix_is_kept_before_a_run_of_outliers(town):
    points = street(15)
    points[1:3, 1] += 1500
    assert outliers(drive(town, points, 15)) == [1, 2]


def test_a_stale_first_position_keeps_its_stretch_of_the_route(town):
    trips = trips_through(street(60), step_s=60)
    trips.time[0] += 50
    assert wl.match(trips, town).routes.length_m[0] == pytest.approx(3900, abs=1)


def test_a_fix_at_the_pole_is_a_spike(town):
    trips = trips_through(street(15), step_s=15)
    trips.lat[9] = 90
    matched = wl.match(trips, town)
    assert outliers(matched) == [9]
    assert matched.whole[0]


def test_a_fast_drive_there_and_back_is_not_a_fault(tmp_path):
    road = Map()
    road.road([(0, 0), (20_000, 0)], highway="trunk")
    east = [0, 300, 600, 2700, 4800, 6900, 6900, 4800, 2700, 600, 300, 0]
    matched = drive(read(road, tmp_path), [(x, 0) for x in east], 60)
    assert outliers(matched) == []
    assert matched.routes.length_m[0] == pytest.approx(13_800, abs=5)


@pytest.mark.parametrize(("sigma_m", "correlation"), [(20, 0), (30, 0), (20, 0.98), (30, 0.98)])
def test_a_long_noisy_stop_adds_no_distance(town, sigma_m, correlation):
    noise = np.random.default_rng(0).normal(0, sigma_m * np.sqrt(1 - correlation**2), (1800, 2))
    for fix in range(1, len(noise)):
        noise[fix] += correlation * noise[fix - 1]
    points = street(1)
    matched = drive(town, np.insert(points, 200, points[200] + noise, axis=0), 1)
    assert streets(matched) == ["Street 2"]
    assert matched.routes.length_m[0] == pytest.approx(3900, abs=1)


def test_driving_to_and_fro_in_a_yard_is_not_a_stop(town):
    corners = [(50, 200), *[(600, 200), (420, 200)] * 3, (1000, 200)]
    matched = drive(town, along(corners, 4), 1)
    assert matched.routes.length_m[0] > 1700


def test_fixes_with_equal_timestamps_get_interpolated_times(town):
    trips = trips_through(street(10), step_s=10)
    matched = wl.match(replace(trips, time=trips.time // 30 * 30), town)
    check_invariants(matched)
    assert matched.whole[0]
    assert matched.quality[0] > 0.99
    assert (matched.exit - matched.enter)[3:-3] == pytest.approx(10, abs=0.01)
