import numpy as np
import polars as pl
import pytest

from tests import maps
from waylore._core import ragged
from waylore._core.geometry import LocalProjection, distance_m
from waylore.city import Access, read_city
from waylore.city.routes import locate
from waylore.errors import InputError
from waylore.trips.clock import local_time
from waylore.workflows.demo.simulator import HELSINKI, simulate


@pytest.fixture(scope="module")
def city():
    return read_city(HELSINKI)


@pytest.fixture(scope="module")
def simulation(city):
    return simulate(city, 1200, seed=1)


def test_trips_are_labelled_simulated_and_placed_in_time(simulation):
    trips = simulation.trips
    assert (len(trips), trips.simulated, trips.timezone) == (1200, True, "Europe/Helsinki")
    assert trips.ids.is_sorted()
    assert trips.ids.n_unique() == 1200
    assert sorted(trips.table["driver"].unique()) == [f"sim-0{n}" for n in range(1, 9)]
    assert (np.diff(trips.departure) >= 0).all()
    assert 27 < np.ptp(trips.departure) / 86_400 < 29
    assert trips.reading.rows_read == len(trips.lon)


def test_fixes_come_at_the_interval_and_on_arrival(simulation):
    trips = simulation.trips
    gap_s = np.delete(np.diff(trips.time), trips.offsets[1:-1] - 1)
    assert 0 < gap_s.min() <= gap_s.max() == 15
    assert (gap_s < 15).sum() <= len(trips)


def test_routes_are_connected_and_obey_access_and_turn_restrictions(city, simulation):
    routes, network = simulation.routes, city.network
    assert routes.length_m.min() > 300
    assert (network.access[routes.segment] == Access.OPEN).all()
    goes_on = np.diff(ragged.owners(routes.offsets)) == 0
    before, after = routes.segment[:-1][goes_on], routes.segment[1:][goes_on]
    assert (network.target[before] == network.source[after]).all()
    assert not set(zip(before, after, strict=True)) & set(map(tuple, network.banned_turns))


def test_exact_fixes_trace_the_true_route(city):
    exact = simulate(city, 40, interval_s=0.25, noise_m=0)
    trips, routes = exact.trips, exact.routes
    assert ragged.sums(trips.step_m(), trips.offsets) == pytest.approx(routes.length_m, rel=0.01)
    last = routes.offsets[1:] - 1
    end = locate(city, routes.segment[last], routes.to_m[last])
    assert distance_m(*end, trips.at_end(trips.lon), trips.at_end(trips.lat)).max() < 0.01


def test_the_seed_decides_everything(city):
    first, again, other = (simulate(city, 30, seed=seed).trips for seed in (5, 5, 6))
    assert np.array_equal(first.lon, again.lon)
    assert np.array_equal(first.time, again.time)
    assert not np.array_equal(first.departure, other.departure)


def test_noise_has_the_stated_size_and_is_autocorrelated(city):
    exact, noisy = (simulate(city, 150, interval_s=2, noise_m=noise_m) for noise_m in (0, 10))
    assert np.array_equal(exact.routes.segment, noisy.routes.segment)
    frame = LocalProjection.around(exact.trips.lon, exact.trips.lat)
    error_m = np.subtract(*(frame.to_metres(s.trips.lon, s.trips.lat) for s in (noisy, exact)))
    assert error_m.std(axis=1) == pytest.approx([10, 10], rel=0.1)
    assert np.corrcoef(error_m[0, 1:], error_m[0, :-1])[0, 1] > 0.8


def test_rush_hours_are_busier_and_slower(simulation):
    trips = simulation.trips
    hour, weekday = local_time(trips.departure, trips.timezone)
    peak, evening = ((weekday < 5) & (np.abs(hour - middle) < 1) for middle in (17, 21))
    speed_mps = simulation.routes.length_m / trips.duration_s
    assert peak.sum() > 1.5 * evening.sum()
    assert speed_mps[peak].mean() < 0.85 * speed_mps[evening].mean()


def test_drivers_have_favourite_places_and_one_trip_at_a_time(simulation):
    trips, routes = simulation.trips, simulation.routes
    table = trips.table.with_columns(
        start=trips.departure,
        end=trips.departure + trips.duration_s,
        goal=routes.segment[routes.offsets[1:] - 1] >> 1,
    )
    drivers = table.group_by("driver").agg(
        rest_s=(pl.col("start") - pl.col("end").shift()).min(),
        favourite=pl.col("goal").mode().min(),
        share=pl.col("goal").unique_counts().max() / pl.len(),
    )
    assert drivers["rest_s"].min() > 0
    assert drivers["share"].min() > 0.1
    assert drivers["favourite"].n_unique() > 4


def test_a_plain_grid_and_a_single_trip_are_enough(tmp_path):
    city = read_city(maps.write_grid(tmp_path / "grid.osm.pbf", one_way=True))
    assert simulate(city, 1).routes.length_m[0] > 100


def test_a_map_with_no_way_back_is_refused(tmp_path):
    town = maps.Map()
    town.road([(0, 0), (500, 0)], oneway="yes")
    with pytest.raises(InputError, match="no road leads out and back"):
        simulate(read_city(town.write(tmp_path / "dead-end.osm.pbf")), 5)
