"""One test for each thing that goes wrong in real tracks, on maps that can be checked by eye."""

from dataclasses import replace

import numpy as np
import pytest

import waylore as wl
from tests.maps import ORIGIN, Map, grid, trips_through
from waylore.city import Access
from waylore.matching import MATCHED, OFF_ROAD, OUTLIER
from waylore.trips.readers.coordinates import from_wgs84


def read(town, folder, profile="car"):
    return wl.read_city(town.write(folder / "map.osm.pbf"), profile=profile)


def along(corners, every_m):
    corners = np.array(corners, float)
    at = np.append(0, np.cumsum(np.hypot(*np.diff(corners, axis=0).T)))
    steps = np.append(np.arange(0, at[-1], every_m), at[-1])
    return np.column_stack([np.interp(steps, at, axis) for axis in corners.T])


def drive(city, points, step_s):
    return wl.match(trips_through(points, step_s=step_s), city)


def streets(matched):
    names = matched.city.pieces["name"].gather(matched.routes.segment >> 1)
    return names.rle().struct.field("value").to_list()


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read(grid(8, 8, 200), tmp_path_factory.mktemp("town"))


@pytest.mark.parametrize("step_s", [1, 5, 15, 60, 120])
def test_one_set_of_defaults_serves_every_interval(town, step_s):
    points = along([(100, 200), (1200, 200), (1200, 1300)], 8 * step_s)
    matched = drive(town, points + np.random.default_rng(0).normal(0, 4, points.shape), step_s)
    assert streets(matched) == ["Street 1", "Avenue 6"]
    assert matched.routes.length_m[0] == pytest.approx(2200, abs=20)
    assert matched.quality[0] > 0.9


def test_times_are_interpolated_along_the_route(town):
    matched = drive(town, [(100, 0), (700, 0)], 60)
    assert matched.routes.metres == pytest.approx([100, 200, 200, 100], abs=0.1)
    assert matched.exit - matched.enter == pytest.approx([10, 20, 20, 10], abs=0.01)


@pytest.mark.parametrize("leap_m", [400, 900, 50_000])
def test_a_spike_is_skipped(town, leap_m):
    points = along([(50, 200), (1350, 200)], 100)
    points[6, 1] += leap_m
    matched = drive(town, points, 10)
    assert np.flatnonzero(matched.fixes.status).tolist() == [6]
    assert matched.fixes.status[6] == OUTLIER
    assert matched.whole[0]
    assert matched.routes.length_m[0] == pytest.approx(1300, abs=1)


@pytest.mark.parametrize("bad", [0, -1])
def test_an_outlier_at_either_end_leaves_the_other_fixes_matched(town, bad):
    points = along([(50, 200), (850, 200)], 100)
    points[bad] = (1400, 1400)
    matched = drive(town, points, 10)
    assert (matched.fixes.status == MATCHED).sum() == len(points) - 1
    assert matched.routes.length_m[0] == pytest.approx(700, abs=1)
    assert matched.whole[0]


@pytest.mark.parametrize("spot", [(500, 200), (600, 200), (590, 200)])
@pytest.mark.parametrize("step_s", [1, 30])
def test_a_parked_vehicle_gains_no_distance(town, spot, step_s):
    parked = spot + np.random.default_rng(1).normal(0, 12, (600, 2))
    before, after = along([(50, 200), spot], 10 * step_s), along([spot, (1100, 200)], 10 * step_s)
    matched = drive(town, np.vstack([before, parked, after]), step_s)
    assert streets(matched) == ["Street 1"]
    assert matched.routes.length_m[0] == pytest.approx(1050, abs=1)
    assert drive(town, parked, step_s).routes.length_m[0] < 60


def test_a_u_turn_between_junctions_is_not_a_detour(tmp_path):
    road = Map()
    road.road([(0, 0), (5000, 0)])
    matched = drive(read(road, tmp_path), along([(100, 0), (900, 0), (200, 0)], 50), 5)
    assert matched.routes.segment.tolist() == [0, 1]
    assert matched.routes.metres == pytest.approx([800, 700], abs=1)


def test_a_hole_in_the_map_is_a_break_not_a_detour(tmp_path):
    roads = Map()
    roads.road([(0, 0), (1000, 0), (1000, 1500), (1600, 1500), (1600, 0), (2600, 0)])
    matched = drive(read(roads, tmp_path), along([(0, 0), (2600, 0)], 50), 5)
    assert matched.routes.parts[0] == 2
    assert matched.routes.length_m[0] == pytest.approx(2000, abs=1)
    assert (matched.fixes.status == OFF_ROAD).sum() >= 9
    assert matched.matched_share[0] == pytest.approx(0.8, abs=0.05)


def test_a_trip_may_leave_a_clipped_map(town):
    matched = drive(town, along([(700, 200), (2800, 200)], 100), 10)
    assert matched.route_table()["status"].to_list() == ["partly matched"]
    assert matched.routes.length_m[0] == pytest.approx(700, abs=1)
    assert set(matched.fixes.status[8:]) == {OFF_ROAD}


def test_sparse_fixes_on_a_motorway_stay_connected(tmp_path):
    roads = Map()
    for start in range(0, 30_000, 500):
        roads.road([(start, 0), (start + 250, 200), (start + 500, 0)], highway="motorway")
    matched = drive(read(roads, tmp_path), [(x, 0) for x in range(0, 30_000, 3500)], 120)
    assert matched.whole[0]
    assert matched.routes.length_m[0] == pytest.approx(112 * np.hypot(250, 200), rel=1e-3)


def test_quality_falls_with_residuals_and_with_impossible_speed(town):
    points = along([(0, 200), (1400, 200)], 350)
    assert drive(town, points, 30).quality[0] > 0.99
    assert drive(town, points + np.array([0, 30]), 30).quality[0] < 0.7
    assert drive(town, points, 4).quality[0] < 0.1  # 315 km/h


def test_a_banned_turn_is_avoided_unless_the_fixes_show_it(tmp_path):
    town = grid(4, 4, 100)
    town.ways[2] = (town.ways[2][0][:3], town.ways[2][1])  # a restriction's ways end at its node
    town.ways[7] = (town.ways[7][0][1:], town.ways[7][1])
    town.restriction(2, (200, 100), 7, restriction="no_left_turn")
    city, banned = read(town, tmp_path), ["Street 1", "Avenue 2"]
    assert streets(drive(read(grid(4, 4, 100), tmp_path), [(50, 100), (200, 250)], 60)) == banned
    assert streets(drive(city, [(50, 100), (200, 250)], 60)) != banned
    assert streets(drive(city, along([(50, 100), (200, 100), (200, 250)], 10), 1)) == banned


def test_a_one_way_street_is_obeyed_unless_the_fixes_show_otherwise(tmp_path):
    city = read(grid(8, 3, 100, one_way=True), tmp_path)
    sparse, dense = [(0, 50), (700, 150)], along([(0, 50), (0, 100), (700, 100), (700, 150)], 10)
    assert Access.WRONG_WAY not in city.network.access[drive(city, sparse, 90).routes.segment]
    assert streets(drive(city, dense, 1)) == ["Avenue 0", "Street 1", "Avenue 7"]


@pytest.mark.parametrize(("profile", "highway"), [("bike", "cycleway"), ("foot", "footway")])
def test_profiles_use_their_own_paths(tmp_path, profile, highway):
    town = grid(2, 2, 600)
    town.road([(0, 0), (600, 600)], highway=highway, name="Shortcut")
    points = along([(0, 0), (600, 600)], 20)
    assert streets(drive(read(town, tmp_path, profile), points, 10)) == ["Shortcut"]
    assert not drive(read(town, tmp_path), points, 10).whole[0]


def test_a_track_without_times_is_matched(town):
    matched = drive(town, along([(100, 200), (1200, 200), (1200, 1300)], 150), None)
    assert streets(matched) == ["Street 1", "Avenue 6"]
    assert matched.traversal_table()["enter"].null_count() == len(matched.routes.segment)


def test_empty_and_single_fix_trips_keep_their_rows(town):
    trips = trips_through(np.empty((0, 2)), [(100, 0)], [(9000, 0)], [(100, 0), (300, 0)])
    table = wl.match(trips, town).route_table()
    assert table["status"].to_list() == ["no fixes", "matched", "not matched", "matched"]
    assert table["geometry"].is_null().to_list() == [True, False, True, False]


@pytest.mark.parametrize("datum", ["gcj02", "bd09"])
def test_a_chinese_datum_is_noticed(tmp_path, monkeypatch, datum):
    monkeypatch.setattr("tests.maps.ORIGIN", ORIGIN._replace(lon=116.4, lat=39.9))
    city = read(grid(12, 12, 230), tmp_path)
    trips = trips_through(along([(0, 230), (1150, 230), (1150, 1380)], 50), step_s=5)
    assert wl.match(trips, city).whole[0]
    lon, lat = from_wgs84(trips.lon, trips.lat, datum)
    with pytest.raises(wl.InputError, match=f'`datum="{datum}"`'):
        wl.match(replace(trips, lon=lon, lat=lat), city)


def test_waypoints_drawn_beside_a_road_do_not_lead_down_side_streets(town):
    points = [(0, 200), (405, 235), (795, 165), (1400, 200)]
    assert streets(drive(town, points, None)) == ["Street 1"]


def test_sparse_fixes_go_the_legal_way_round_a_ring(tmp_path):
    roads, turn = Map(), np.linspace(0, 2 * np.pi, 25)
    ring = np.round(120 * np.column_stack([np.cos(turn), np.sin(turn)])).tolist()
    for start in range(0, 24, 2):
        roads.road(ring[start : start + 3], junction="roundabout")
    roads.road([(600, 0), ring[0]])
    roads.road([ring[20], (60, -700)])
    matched = drive(city := read(roads, tmp_path), [(500, 0), (60, -400)], 90)
    assert Access.WRONG_WAY not in city.network.access[matched.routes.segment]
    assert matched.whole[0]
