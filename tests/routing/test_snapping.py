import numpy as np
import pytest

from tests.maps import Map, degrees, grid
from waylore.city import read_city
from waylore.errors import InputError
from waylore.routing.snapping import snap


def ways_of(city, points, index=0):
    segments = points.places["segment"][index]
    return city.way_ids[segments[segments >= 0]].tolist()


def test_a_point_gets_the_open_directions_of_its_road_and_of_near_rivals(tmp_path):
    town = grid(3, 3, 1000)
    rival = town.road([(0, 0), (100, 30), (900, 30), (1000, 0)], oneway="yes")
    town.road([(0, 0), (100, 10), (900, 10), (1000, 0)], access="private")
    city = read_city(town.write(tmp_path / "m.pbf"))
    points = snap(city, degrees([400, 400, 400], [10, -20, -350]))
    assert ways_of(city, points) == [1, 1, rival]
    assert points.places["offset_m"][0, :2] == pytest.approx([400, 600], abs=0.1)
    assert points.places["penalty_s"][0, :3] == pytest.approx([0, 0, 30], abs=0.1)
    assert points.distance_m == pytest.approx([10, 20, np.inf], abs=0.1)
    assert points.on_map.tolist() == [True, True, False]
    assert snap(city, degrees([400], [-350]), 500).distance_m == pytest.approx([350], abs=0.1)
    with pytest.raises(InputError, match="`radius_m=`"):
        snap(city, degrees([400], [0]), 0)


@pytest.mark.parametrize("block_m", [400, 2000])
@pytest.mark.parametrize("link", [{"oneway": "yes"}, {"oneway": "-1"}, {"access": "private"}])
def test_a_stub_is_used_only_when_no_usable_road_is_near(tmp_path, block_m, link):
    town = grid(3, 3, block_m)
    town.road([(0, 0), (100, 100)], link)
    for step in range(20):  # more pieces than the first search for hits holds
        town.road([(100 + 4 * step, 100), (104 + 4 * step, 100)])
    city = read_city(town.write(tmp_path / "m.pbf"))
    point = degrees([170], [100])
    assert ways_of(city, snap(city, point)) == [1, 1]
    assert snap(city, point, 50).distance_m == pytest.approx([0], abs=0.1)


def test_a_large_island_is_usable_beside_a_larger_one(tmp_path):
    town = Map()
    for east_m in range(0, 20_000, 500):
        town.road([(east_m, 0), (east_m + 500, 0)])
    island = [town.road([(east_m, 200), (east_m + 500, 200)]) for east_m in range(0, 2_000, 500)]
    city = read_city(town.write(tmp_path / "m.pbf"))
    assert ways_of(city, snap(city, degrees([250], [190]))) == [island[0]] * 2
