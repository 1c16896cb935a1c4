"""Evidence beside the positions: the kind of road, silence, stops, time and sensor columns."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import waylore as wl
from tests.maps import Map, grid, trips_through
from tests.matching.test_matcher import check_invariants
from tests.matching.test_viterbi import along, drive, read, streets
from waylore.matching import OUTLIER


def ways(matched):
    return [way for way, _ in groupby(matched.city.way_ids[matched.routes.segment].tolist())]


def noisy(points, sigma_m=3, seed=0):
    return points + np.random.default_rng(seed).normal(0, sigma_m, np.shape(points))


def timed(points, seconds):
    return replace(trips_through(points), time=np.array(seconds, float))


def with_values(trips, **values):
    columns = {name: np.full(len(trips.lon), each, float) for name, each in values.items()}
    return replace(trips, fix_values=columns)


def bypass(aside_m, main, **tags):
    """Ways 1, 2 and 3 run east; way 4 leaves 2's start and rejoins at its end, 800 m on."""
    roads = Map()
    for ends in ((-600, 0), (0, 800), (800, 1400)):
        roads.road([(x, 0) for x in ends], highway=main)
    roads.way([(0, 0), (40, aside_m), (760, aside_m), (800, 0)], tags)
    return roads


@pytest.mark.parametrize("step_s", [1, 5, 15])
@pytest.mark.parametrize("frozen", [False, True])
def test_silence_suggests_a_tunnel(tmp_path, step_s, frozen):
    city = read(bypass(90, "primary", highway="primary", tunnel="yes"), tmp_path)
    points = noisy(along([(-550, 0), (1350, 0)], 12 * step_s))
    seconds, inside = np.arange(len(points)) * step_s, np.abs(points[:, 0] - 400) < 400
    assert ways(wl.match(timed(points, seconds), city)) == [1, 2, 3]
    points[inside] = points[inside.argmax() - 1]
    kept = ~inside | frozen
    matched = wl.match(timed(points[kept], seconds[kept]), city)
    check_invariants(matched)
    assert ways(matched) == [1, 4, 3]
    assert matched.whole[0]
    assert (matched.fixes.status == OUTLIER).sum() == frozen * inside.sum()


def test_a_wait_with_repeated_positions_is_not_frozen(tmp_path):
    city = read(bypass(90, "primary", highway="primary", tunnel="yes"), tmp_path)
    points = along([(-550, 0), (1350, 0)], 50)
    matched = drive(city, np.insert(points, 10, [points[10]] * 20, axis=0), 5)
    assert ways(matched) == [1, 2, 3]
    assert not matched.fixes.status.any()


@pytest.mark.parametrize("step_s", [1, 10])
def test_fixes_rule_a_tunnel_out_unless_no_other_road_is_near(tmp_path, step_s):
    for aside_m, north_m, way in ((18, 11, 2), (150, 150, 4)):
        city = read(bypass(aside_m, "primary", highway="primary", tunnel="yes"), tmp_path)
        line = [(-550, 0), (0, 0), (40, north_m), (760, north_m), (800, 0), (1350, 0)]
        assert ways(drive(city, noisy(along(line, 12 * step_s), 2), step_s)) == [1, way, 3]


@pytest.mark.parametrize(("crossing_s", "way"), [(900, 4), (150, 2)])
def test_a_ferry_is_taken_if_there_was_time_for_it(tmp_path, crossing_s, way):
    roads = Map()
    roads.road([(-900, 0), (-100, 0), (0, 0)], highway="secondary")
    roads.road([(-100, 0), (-100, 700), (1100, 700), (1100, 0)], highway="secondary")
    roads.road([(1000, 0), (1100, 0), (1900, 0)], highway="secondary")
    roads.way([(0, 0), (1000, 0)], route="ferry", motor_vehicle="yes", duration="00:12")
    points = np.vstack([along([(-850, 0), (-150, 0)], 50), along([(1150, 0), (1850, 0)], 50)])
    seconds = 5 * np.arange(len(points)) + crossing_s * (points[:, 0] > 0)
    assert ways(wl.match(timed(points, seconds), read(roads, tmp_path))) == [1, way, 3]


@pytest.mark.parametrize("step_s", [1, 5, 15])
@pytest.mark.parametrize("tags", [{}, {"access": "private"}])
def test_many_fixes_bear_out_a_service_road(tmp_path, step_s, tags):
    city = read(bypass(-22, "trunk", highway="service", **tags), tmp_path)
    line = [(-550, 0), (0, 0), (40, -22), (760, -22), (800, 0), (1350, 0)]
    assert ways(drive(city, noisy(along(line, 7 * step_s)), step_s)) == [1, 4, 3]
    main = noisy(along([line[0], line[-1]], 7 * step_s), 8)
    assert ways(drive(city, main, step_s)) == [1, 2, 3]


def test_a_road_under_construction_is_used_only_if_the_fixes_show_it(tmp_path):
    city = read(bypass(150, "tertiary", highway="construction", construction="trunk"), tmp_path)
    line = [(-550, 0), (0, 0), (40, 150), (760, 150), (800, 0), (1350, 0)]
    assert ways(drive(city, noisy(along(line, 250)), 15)) == [1, 4, 3]
    assert ways(drive(city, [line[0], line[-1]], 120)) == [1, 2, 3]


@pytest.mark.parametrize(("profile", "seen", "way"), [("bus", 0, 2), ("car", 1, 2), ("car", 0, 4)])
def test_a_contraflow_lane_is_for_buses_and_for_cars_seen_on_it(tmp_path, profile, seen, way):
    roads = bypass(60, "secondary", highway="secondary", oneway="yes")
    roads.ways[2][1].update({"oneway": "-1", "oneway:bus": "no"})
    points = [(-400, 0), *[(400, 0)] * seen, (1200, 0)]
    assert ways(drive(read(roads, tmp_path, profile), points, 90)) == [1, way, 3]


def test_a_walk_crosses_a_square(tmp_path):
    roads = Map()
    roads.road([(-200, 0), (0, 0)], highway="footway")
    edge = [(0, 0), (0, 120), (200, 120), (200, 0), (200, -120), (0, -120), (0, 0)]
    roads.road(edge, highway="pedestrian", area="yes")
    roads.road([(200, 0), (400, 0)], highway="footway")
    matched = drive(read(roads, tmp_path, "foot"), noisy(along([(-150, 0), (350, 0)], 7)), 5)
    assert ways(matched) == [1, 2, 3]
    assert matched.routes.length_m[0] == pytest.approx(500, abs=15)


@pytest.fixture(scope="module")
def close(tmp_path_factory):
    roads = Map()
    roads.road([(-400, 0), (0, 0), (400, 0)], highway="tertiary")
    roads.road([(0, 0), (0, 42)])
    return read(roads, tmp_path_factory.mktemp("close"))


def stop_at(spot, stop_s, step_s, sigma_m, seed):
    legs = along([(-350, 0), (0, 0), spot], 5), [spot] * stop_s, along([spot, (0, 0), (350, 0)], 5)
    return noisy(np.vstack(legs)[::step_s], sigma_m, seed)


@pytest.mark.parametrize("step_s", [1, 3, 10, 20])
def test_a_stop_in_a_short_dead_end_is_visited(close, step_s):
    for seed in range(5):
        assert ways(drive(close, stop_at((0, 42), 60, step_s, 3, seed), step_s)) == [1, 2, 1]


@pytest.mark.parametrize("step_s", [1, 10])
def test_a_noisy_wait_at_the_mouth_of_a_dead_end_is_no_visit(close, step_s):
    for seed in range(5):
        assert ways(drive(close, stop_at((0, 8), 120, step_s, 8, seed), step_s)) == [1]


@pytest.mark.parametrize("east", [[0, 1500, 0], [0, 1400, 2900, 4400, 2950, 1500, 100]])
def test_the_far_end_of_a_fast_sparse_trip_there_and_back_is_kept(tmp_path, east):
    road = Map()
    road.road([(-100, 0), (9000, 0)], highway="trunk")
    matched = drive(read(road, tmp_path), [(x, 0) for x in east], 60)
    assert not matched.fixes.status.any()
    assert matched.routes.length_m[0] == pytest.approx(np.abs(np.diff(east)).sum(), abs=5)


def test_a_path_banned_through_a_way_is_avoided_unless_the_fixes_show_it(tmp_path):
    roads, line = Map(), [(-300, 0), (0, 0), (0, 30), (-300, 30)]
    members = [roads.road(line[at : at + 2], oneway="yes") for at in range(3)]
    roads.road([(0, 0), (40, 0), (40, 30), (0, 30)], oneway="yes")
    sparse, dense = [line[0], (-100, -5), (-100, 35), line[-1]], along(line, 10)
    assert ways(drive(read(roads, tmp_path), sparse, 30)) == [1, 2, 3]
    roles = zip("www", members, ("from", "via", "to"), strict=True)
    roads.relation(list(roles), type="restriction", restriction="no_u_turn")
    city = read(roads, tmp_path)
    assert ways(drive(city, sparse, 30)) == [1, 4, 3]
    assert ways(drive(city, dense, 1)) == [1, 2, 3]


def test_a_detour_needs_the_time_to_drive_it(tmp_path):
    roads = Map()
    roads.road([(-600, 0), (0, 0)])
    roads.road([(0, 0), (0, 150), (300, 150), (300, 8), (900, 8)])
    roads.road([(0, 0), (300, -8), (900, -8)], highway="service", access="private")
    city, points = read(roads, tmp_path), [(-400, 0), (-10, 0), (310, 2)]
    assert ways(wl.match(timed(points, [0, 40, 120]), city)) == [1, 2]
    assert ways(wl.match(timed(points, [0, 40, 62]), city)) == [1, 3]


@pytest.mark.parametrize(("gap_s", "driven"), [(120, False), (300, True)])
def test_a_detour_that_no_car_could_drive_in_time_is_a_break(tmp_path, gap_s, driven):
    roads = Map()
    roads.road([(-4000, 0), (0, 0), (0, 1950), (3000, 1950), (3000, 0), (7000, 0)], highway="trunk")
    east = np.array([-3900, -2000, -100, 3100, 5000, 6900])
    trips = timed([(x, 0) for x in east], 120 * np.arange(6) + (gap_s - 120) * (east > 0))
    matched = wl.match(trips, read(roads, tmp_path))
    assert matched.whole[0] == driven
    assert matched.routes.length_m[0] == pytest.approx(14_700 if driven else 7600, abs=20)


@pytest.mark.parametrize(("round_m", "kept"), [(300, True), (900, False)])
def test_a_fix_that_there_was_time_to_reach_is_kept_or_leaves_doubt(tmp_path, round_m, kept):
    roads = Map()
    roads.road([(x, 0) for x in (-1000, -100, 0, 100, 200, 1200)])
    roads.road([(0, 0), (0, round_m + 300), (100, round_m + 300), (100, 300)])
    roads.road([(100, 0), (100, -50)])
    points = [(-900, 0), (-100, 0), (100, 300), (300, 0), (1100, 0)]
    matched = drive(read(roads, tmp_path), points, 120)
    assert matched.fixes.status.tolist() == [0, 0, 0 if kept else OUTLIER, 0, 0]
    assert kept or matched.traversal_confidence.min() == pytest.approx(0.5)


@pytest.fixture(scope="module")
def strait(tmp_path_factory):
    roads = Map()
    roads.road([(-900, 0), (0, 0)], highway="secondary")
    roads.way([(0, 0), (4000, 0)], route="ferry", motor_vehicle="yes", duration="00:15")
    roads.road([(4000, 0), (4900, 0)], highway="secondary")
    return read(roads, tmp_path_factory.mktemp("strait"))


@pytest.mark.parametrize("step_s", [2, 15, 60])
@pytest.mark.parametrize("aside_m", [60, 150, 400])
def test_a_boat_may_stray_from_the_line_of_its_ferry(strait, step_s, aside_m):
    line = [(-800, 0), (0, 0), (700, aside_m), (3300, aside_m), (4000, 0), (4800, 0)]
    matched = drive(strait, noisy(along(line, 5 * step_s)), step_s)
    assert ways(matched) == [1, 2, 3]
    assert matched.whole[0]
    assert not matched.fixes.status.any()
    assert matched.routes.length_m[0] == pytest.approx(5600, abs=20)


def test_a_track_beside_a_ferry_that_it_never_boarded_is_off_the_map(strait):
    assert drive(strait, along([(500, 200), (3500, 200)], 150), 15).routes.counts[0] == 0


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read(grid(8, 8, 200), tmp_path_factory.mktemp("town"))


def test_a_heading_tells_which_way_a_corner_was_left(town):
    trips = trips_through([(205, 195), (605, 595)], step_s=90)
    for headings, first in (([90, 0], "Street 1"), ([0, 90], "Avenue 1")):
        matched = wl.match(with_values(trips, heading_deg=headings, speed_mps=9), town)
        assert first in streets(matched)[:2]
    parked = with_values(trips, heading_deg=[180, 270], speed_mps=0)
    assert streets(wl.match(parked, town)) == streets(wl.match(trips, town))


@pytest.mark.parametrize("heading_deg", [0, 200, np.nan])
def test_headings_that_contradict_the_track_are_ignored(town, heading_deg):
    trips = trips_through(noisy(along([(100, 200), (1200, 200), (1200, 700)], 50)), step_s=5)
    matched = wl.match(with_values(trips, heading_deg=heading_deg), town)
    assert matched.traversal_table().equals(wl.match(trips, town).traversal_table())


def test_a_reported_speed_tells_a_motorway_from_the_street_beside_it(tmp_path):
    roads = Map()
    roads.road([(0, 0), (3000, 0)], highway="motorway")
    roads.road([(0, 20), (3000, 20)], maxspeed="30")
    city, trips = read(roads, tmp_path), trips_through([(500, 14), (800, 14)], step_s=60)
    assert ways(wl.match(with_values(trips, speed_mps=6), city)) == [2]
    assert ways(wl.match(with_values(trips, speed_mps=30), city)) == [1]


@pytest.mark.parametrize(("north_m", "accuracy_m"), [(260, 60), (400, 300)])
def test_an_inaccurate_fix_does_not_draw_the_route_aside(town, north_m, accuracy_m):
    trips = trips_through([(100, 200), (300, 200), (600, north_m), (900, 200), (1100, 200)])
    assert wl.match(trips, town).routes.length_m[0] > 1100
    matched = wl.match(with_values(trips, accuracy_m=[5, 5, accuracy_m, 5, 5]), town)
    assert streets(matched) == ["Street 1"]


@pytest.mark.parametrize(
    ("gap_m", "aside_m", "gap_s"),
    [(9000, 12_000, 900), (20_000, 24_000, 2400), (60_000, 900, 3600)],
)
def test_a_long_gap_is_matched_alike_on_any_crop(tmp_path, gap_m, aside_m, gap_s):
    roads, corners = Map(), [(-900, 0), (0, 0), (0, aside_m), (gap_m, aside_m), (gap_m, 0)]
    line = np.round(along([*corners, (gap_m + 900, 0)], 100)).tolist()
    for start in range(0, len(line) - 1, 5):
        roads.road(line[start : start + 6], highway="primary")
    path = roads.write(tmp_path / "map.osm.pbf")
    east = np.array([-800, -500, -200, gap_m + 200, gap_m + 500, gap_m + 800])
    trips = timed([(x, 0) for x in east], 20 * np.arange(6) + gap_s * (east > 0))
    cropped, whole = wl.match(trips, path), wl.match(trips, wl.read_city(path))
    assert len(cropped.city) < len(whole.city)
    assert cropped.traversal_table().equals(whole.traversal_table())


def test_frequent_fixes_while_parked_do_not_make_the_drive_silent(tmp_path):
    city = read(bypass(90, "primary", highway="primary", tunnel="yes"), tmp_path)
    points = np.vstack([[(-550, 0), (-50, 0), (850, 0)], noisy([(1350, 0)] * 600, 1)])
    assert ways(wl.match(timed(points, [0, 60, 120, *range(180, 780)]), city)) == [1, 2, 3]
