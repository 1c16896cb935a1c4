from dataclasses import replace

import geopandas
import numpy as np
import polars as pl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.maps import grid, trips_through
from waylore._core import ragged
from waylore._core.geometry import distance_m
from waylore.matching import MATCHED, matcher
from waylore.workflows.demo.simulator import HELSINKI

hop = st.tuples(st.floats(-1, 1), st.floats(-1, 1), st.sampled_from([0, 10, 60, 300, 3000]))
random_walk = st.lists(hop, min_size=1, max_size=40).map(
    lambda hops: 300 + np.cumsum([(x * size, y * size) for x, y, size in hops], axis=0)
)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    roads = grid(6, 6, 150, one_way=True)
    roads.road([(750, 0), (900, 40), (950, 200), (820, 260), (900, 40)])
    roads.road([(-200, 0), (-200, 700)])
    return wl.read_city(roads.write(tmp_path_factory.mktemp("town") / "map.osm.pbf"))


def check_invariants(matched):
    routes, network, trips = matched.routes, matched.city.network, matched.trips
    assert np.all((routes.from_m >= 0) & (routes.metres >= 0))
    assert np.all(routes.to_m <= network.length_m[routes.segment] + 0.01)

    later = np.flatnonzero(~routes.part_starts)
    before, after = routes.segment[later - 1], routes.segment[later]
    rest_m = network.length_m[before] - routes.to_m[later - 1]
    joined = (network.target[before] == network.source[after]) & (rest_m < 0.05)
    turned = (before == after ^ 1) & (np.abs(rest_m - routes.from_m[later]) < 0.05)
    assert np.all((joined & (routes.from_m[later] < 0.05)) | turned)

    placed = matched.fixes.status == MATCHED
    assert np.array_equal(placed, matched.fix_rows >= 0)
    fixes = matched.fix_table().filter(placed)
    gaps = distance_m(*(fixes[n].to_numpy() for n in ("lon", "lat", "matched_lon", "matched_lat")))
    assert gaps == pytest.approx(matched.fixes.distance_m[placed], abs=0.1)
    assert np.all((matched.quality >= 0) & (matched.quality <= 1))
    assert np.all((matched.traversal_confidence > 0) & (matched.traversal_confidence < 1))
    assert np.all(matched.distance_m >= routes.length_m)
    if not trips.timed.all():
        return
    assert np.array_equal(matched.exit[later - 1], matched.enter[later])
    assert np.all(matched.exit >= matched.enter)
    part = np.cumsum(routes.part_starts) - 1
    spans = pl.DataFrame({"part": part[matched.fix_rows[placed]], "time": trips.time[placed]})
    spans = spans.group_by("part").agg(pl.col("time").max() - pl.col("time").min()).sort("part")
    assert np.bincount(part, matched.exit - matched.enter) == pytest.approx(spans["time"], abs=1e-3)


@given(st.lists(random_walk, min_size=1, max_size=4), st.sampled_from([1, 15, 120, None]))
def test_routes_are_connected_or_broken_and_times_add_up(town, tracks, step_s):
    trips = trips_through(*tracks, step_s=step_s)
    matched = matcher.match_trips(trips, town)
    check_invariants(matched)
    assert len(matched.fix_table()) == len(trips.lon)
    assert matched.route_table()["trip_id"].equals(trips.ids)


def test_simulated_trips_get_their_true_routes(simulation, helsinki):
    matched = wl.match(simulation.trips, helsinki)
    check_invariants(matched)

    def metres(routes):
        keys = ragged.owners(routes.offsets) * len(helsinki) + routes.segment
        return np.bincount(keys, routes.metres, len(routes) * len(helsinki))

    true = metres(simulation.routes)
    assert np.abs(metres(matched.routes) - true).sum() / true.sum() < 0.06
    assert matched.whole.mean() > 0.98


def test_threads_and_batches_change_nothing(simulation, helsinki, monkeypatch):
    whole = wl.match(simulation.trips, helsinki, jobs=1)
    monkeypatch.setattr(matcher, "_BATCH_FIXES", 300)
    batched = wl.match(simulation.trips, helsinki, jobs=3)
    for table in ("fix_table", "traversal_table", "route_table"):
        assert getattr(batched, table)().equals(getattr(whole, table)())


def test_row_order_and_crop_change_nothing(simulation, helsinki):
    trips = simulation.trips.take(np.arange(50))
    rows = wl.match(trips, helsinki).fix_table().select("trip_id", "time", "lon", "lat")
    shuffled = wl.match(rows.sample(fraction=1, shuffle=True, seed=0), HELSINKI)
    assert shuffled.traversal_table().equals(wl.match(rows, helsinki).traversal_table())


def test_a_route_far_longer_than_its_fixes_gets_larger_buffers(tmp_path):
    city = wl.read_city(grid(900, 2, 10).write(tmp_path / "ladder.osm.pbf"))
    matched = wl.match(trips_through([(5, -3), (8985, -3)], step_s=600), city)
    assert len(matched.routes.segment) == 899


def test_routes_open_as_geoparquet_in_driving_order(simulation, helsinki, tmp_path):
    matched = wl.match(simulation.trips.take(np.arange(40)), helsinki)
    wl.write_table(matched.route_table(), tmp_path / "routes.parquet")
    routes = geopandas.read_parquet(tmp_path / "routes.parquet")
    assert routes.to_crs(3067).length.to_numpy() == pytest.approx(routes["length_m"], rel=0.01)
    first = shapely.get_coordinates(shapely.get_point(shapely.get_geometry(routes.geometry, 0), 0))
    start = matched.trips.offsets[:-1]
    assert np.median(distance_m(*first.T, matched.trips.lon[start], matched.trips.lat[start])) < 10


def test_speeds_are_by_segment_and_local_hour(town):
    trips = trips_through([(0, 0), (150, 0)], [(0, 0), (75, 0), (150, 0)], step_s=15)
    speeds = wl.match(trips, town).speed_table()
    assert speeds.select("hour", "traversals").rows() == [(0, 2)]
    assert speeds["speed_kmh"][0] == pytest.approx(3.6 * 300 / 45, rel=1e-3)


@given(random_walk, st.sampled_from([1, 15, 120]), st.integers(0, 2**32))
def test_any_sensor_values_give_a_valid_match(town, track, step_s, seed):
    trips, random = trips_through(track, step_s=step_s), np.random.default_rng(seed)
    values = {
        name: random.choice([np.nan, 0, 1, 20, 100, 359], len(track))
        for name in ("heading_deg", "speed_mps", "accuracy_m")
    }
    check_invariants(matcher.match_trips(replace(trips, fix_values=values), town))
