import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import maps
from waylore._core.geometry import Box
from waylore.city.area import Area, cells_at


def holds(trips, *points):
    return Area.of_trips(trips).holds(cells_at(*maps.degrees(*np.transpose(points)))).tolist()


def cell_count(area):
    return (area.edges[1::2] - area.edges[::2]).sum()


points = st.tuples(st.floats(-20_000, 20_000), st.floats(-20_000, 20_000))


@given(points, points, st.floats(0, 1), st.floats(0, 2 * np.pi))
def test_two_kilometres_around_a_trip_are_kept(start, end, share, angle):
    point = np.add(start, share * np.subtract(end, start))
    near = point + 1_900 * np.array([np.sin(angle), np.cos(angle)])
    assert holds(maps.trips_through([start, end], step_s=3_000), near) == [True]


def test_an_outlier_adds_only_its_own_surroundings():
    track = [(0, 0), (200, 0), (40_000, 0), (400, 0)]
    assert holds(maps.trips_through(track), (0, 0), (20_000, 0), (40_000, 0)) == [True, False, True]
    track[2] = (400_000, 0)
    assert holds(maps.trips_through(track, step_s=86_400), (200_000, 0)) == [False]


def test_separate_trips_are_not_joined():
    trips = maps.trips_through([(0, 0), (99, 0)], [(30_000, 0), (30_099, 0)], step_s=3_600)
    assert holds(trips, (15_000, 0)) == [False]


def test_a_planned_route_has_room_for_a_detour():
    planned = maps.trips_through([(0, 0), (60_000, 0)], step_s=None)
    assert holds(planned, (30_000, 23_000), (30_000, 60_000)) == [True, False]


def test_a_plan_with_a_point_on_another_continent_gets_no_corridor():
    planned = maps.trips_through([(0, 0), (0, -5_000_000)], step_s=None)
    assert holds(planned, (0, 0), (0, -50_000)) == [True, False]


def test_tiling_only_adds_cells():
    area = Area.of_trips(maps.trips_through([(0, 0), (9_000, 9_000)], step_s=900))
    assert area.tiled(4).covers(area)
    assert not area.covers(area.tiled(4))
    assert cell_count(area.tiled(4)) % 16 == 0


def test_a_box_of_the_whole_world_is_small_and_holds_its_corners():
    world = Area.of_box(Box(-180, -90, 180, 90))
    assert len(world.edges) < 25_000
    assert world.holds(cells_at(np.array([-180.0, 180]), np.array([-90.0, 90]))).all()
    assert Area.everywhere().covers(world)
