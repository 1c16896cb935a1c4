import numpy as np
import pytest

from tests import maps
from waylore.city import Access, SegmentFlag


def banned_ways(city):
    """Every banned turn and path, as the ways of its segments."""
    network = city.network
    paths = np.split(network.banned_path_segments, network.banned_path_offsets[1:])[:-1]
    assert all(len(path) >= 3 for path in paths)
    paths += list(network.banned_turns)
    for path in paths:
        assert (network.target[path[:-1]] == network.source[path[1:]]).all()
    return sorted(tuple(city.way_ids[path].tolist()) for path in paths)


def staircase():
    """Way 1 leads east to 2, 3 and then 4. Ways 5, 6 and 7 leave where 2, 3 and 4 begin."""
    town = maps.Map()
    for east in range(0, 400, 100):
        town.road([(east, 0), (east + 100, 0)], oneway="yes" if east == 0 else "no")
    for east in range(100, 400, 100):
        town.road([(east, 0), (east, 100)])
    return town


@pytest.mark.parametrize("via", [[2, 3], [3, 2]])
def test_a_restriction_through_ways_bans_the_whole_path(read, via):
    town = staircase()
    town.path_restriction(1, via, 7, restriction="no_left_turn")
    assert banned_ways(read(town)) == [(1, 2, 3, 7)]
    assert banned_ways(read(town, profile="foot")) == []


def test_a_via_way_may_have_several_pieces_and_run_backwards(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0)])
    town.road([(300, 0), (200, 0), (100, 0)])
    town.road([(300, 0), (300, 100)])
    town.road([(200, 0), (200, 100)])
    town.path_restriction(1, [2], 3, restriction="no_left_turn")
    assert banned_ways(read(town)) == [(1, 2, 2, 3)]


def test_an_only_restriction_bans_every_way_off_its_path(read):
    town = staircase()
    town.path_restriction(1, [2], 3, restriction="only_straight_on")
    assert banned_ways(read(town)) == [(1, 1), (1, 2, 2), (1, 2, 6), (1, 5)]


@pytest.mark.parametrize("via", [[3], [2, 99], [2, 5]])
def test_a_restriction_whose_ways_do_not_connect_is_ignored(read, via):
    town = staircase()
    town.path_restriction(1, via, 7, restriction="only_left_turn")
    assert banned_ways(read(town)) == []


@pytest.mark.parametrize("exempt", ["psv", "bicycle;bus"])
def test_buses_may_be_exempt(read, exempt):
    town = staircase()
    town.path_restriction(1, [2], 6, {"except": exempt}, restriction="no_left_turn")
    town.restriction(1, (100, 0), 5, {"except": exempt}, restriction="no_left_turn")
    town.restriction(3, (300, 0), 7, {"restriction:bus": "no_left_turn"})
    assert banned_ways(read(town)) == [(1, 2, 6), (1, 5)]
    assert banned_ways(read(town, profile="bus")) == [(3, 7)]


def test_an_order_to_turn_into_a_building_site_is_ignored(read):
    town = staircase()
    town.ways[5][1]["highway"] = "construction"
    town.restriction(1, (100, 0), 5, restriction="only_left_turn")
    assert banned_ways(read(town)) == []


def test_a_crop_keeps_the_paths_that_it_holds_whole(read):
    town = staircase()
    town.path_restriction(1, [2], 6, restriction="no_left_turn")
    far = [town.road([(east, 0), (east + 100, 0)]) for east in (-9000, -8900, -8800)]
    town.path_restriction(far[0], [far[1]], far[2], restriction="no_straight_on")
    assert len(banned_ways(read(town))) == 2
    assert banned_ways(read(town, around=maps.trips_through([(0, 0), (99, 0)]))) == [(1, 2, 6)]


@pytest.mark.parametrize("profile", ["car", "bus", "bike", "foot"])
def test_barriers_close_a_piece_without_changing_its_id(read, profile):
    stopped = {
        "barrier=bollard": "car bus",
        "barrier=bollard bollard=rising": "",
        "barrier=bollard psv=yes": "car",
        "barrier=bus_trap": "car",
        "barrier=gate": "",
        "barrier=toll_booth": "",
        "barrier=gate access=private foot=yes bicycle=dismount": "car bus",
        "barrier=lift_gate motorcar=no": "car",
        "barrier=kerb kerb=lowered": "",
        "barrier=wall": "car bus bike foot",
        "highway=crossing bicycle=no": "",
    }
    town = maps.Map()
    for row in range(len(stopped)):
        town.road([(0, 10 * row), (50, 10 * row), (100, 10 * row)])
    plain = read(town, profile=profile)
    for row, text in enumerate(stopped):
        town.node((50, 10 * row), dict(tag.split("=") for tag in text.split()))
    city = read(town, profile=profile)
    np.testing.assert_array_equal(city.network.segment_id, plain.network.segment_id)
    expected = np.array([profile in names.split() for names in stopped.values()])[city.way_ids - 1]
    np.testing.assert_array_equal(city.network.access == Access.RESTRICTED, expected)
    np.testing.assert_array_equal(city.flagged(SegmentFlag.BARRIER), expected)


def test_a_barrier_at_a_junction_bans_passing_it(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0)])
    town.road([(100, 0), (200, 0)])
    town.node((100, 0), barrier="bollard")
    city = read(town)
    assert banned_ways(city) == [(1, 2), (2, 1)]
    assert (city.network.access == Access.OPEN).all()


def test_connectors_obey_their_road_and_cannot_stand_in_for_it(read):
    town = maps.Map()
    town.road([(0, 0), (100, 0), (200, 0), (300, 0)])
    town.road([(300, 0), (300, 100)])
    town.restriction(1, (300, 0), 2, restriction="no_left_turn")
    town.way([(100, 0), (100, -500)], route="ferry")
    assert banned_ways(read(town)) == [(1, 1), (1, 1), (1, 2), (1, 2)]
    town.way([(200, 0), (200, -500)], route="ferry")
    assert banned_ways(read(town)) == [(1, 1, 1), (1, 1, 1), (1, 2), (1, 2)]
