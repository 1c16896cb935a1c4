import pytest

from tests import maps
from waylore.city import read_city

SOUTH, WEST, NORTH, EAST = 1, 2, 3, 4


def crossroads():
    town = maps.Map()
    for points in ([(0, -99), (0, 0)], [(0, 0), (-99, 0)], [(0, 99), (0, 0)], [(0, 0), (99, 0)]):
        town.road(points)
    return town


def banned_ways(city):
    before, after = city.network.banned_turns.T
    assert (city.network.target[before] == city.network.source[after]).all()
    return sorted(map(tuple, city.way_ids[city.network.banned_turns].tolist()))


@pytest.mark.parametrize(
    ("to_way", "rule", "banned"),
    [
        (WEST, "no_left_turn", [WEST]),
        (SOUTH, "no_u_turn", [SOUTH]),
        (NORTH, "only_straight_on", [SOUTH, WEST, EAST]),
        (99, "only_right_turn", []),
        (WEST, "give_way", []),
    ],
)
def test_kinds_of_restriction(read, to_way, rule, banned):
    town = crossroads()
    town.restriction(SOUTH, (0, 0), to_way, restriction=rule)
    assert banned_ways(read(town)) == [(SOUTH, way) for way in banned]


@pytest.mark.parametrize(
    ("tags", "bound"),
    [
        ({"restriction": "no_left_turn"}, ["car", "bike"]),
        ({"restriction": "no_left_turn", "except": "psv;bicycle"}, ["car"]),
        ({"restriction": "no_left_turn", "except": "motorcar"}, ["bike"]),
        ({"restriction": "no_left_turn", "except": "motor_vehicle"}, ["bike"]),
        ({"restriction:motorcar": "no_left_turn"}, ["car"]),
        ({"restriction:foot": "no_left_turn"}, ["foot"]),
        ({"restriction:hgv": "no_left_turn"}, []),
        ({"restriction": "no_left_turn", "type": "restriction:hgv"}, []),
    ],
)
def test_which_profiles_a_restriction_applies_to(read, tags, bound):
    town = crossroads()
    town.restriction(SOUTH, (0, 0), WEST, tags)
    assert [p for p in ("car", "bike", "foot") if banned_ways(read(town, profile=p))] == bound


def test_a_way_through_the_junction_is_banned_only_if_the_direction_is_certain(read):
    for oneway, banned in (("no", []), ("yes", [(1, 2)])):
        town = maps.Map()
        through = town.road([(0, -99), (0, 0), (0, 99)], oneway=oneway)
        town.restriction(through, (0, 0), town.road([(0, 0), (99, 0)]), restriction="no_right_turn")
        assert banned_ways(read(town)) == banned


def test_a_block_of_an_unknown_type_is_skipped(tmp_path):
    path = maps.write_grid(tmp_path / "map.osm.pbf")
    plain = read_city(path)
    header = b"\x0a\x05Index\x18\x03"  # a type of five letters, and three bytes of data
    path.write_bytes(path.read_bytes() + len(header).to_bytes(4, "big") + header + b"abc")
    maps.assert_same_city(read_city(path), plain)
