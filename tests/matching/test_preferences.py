"""A fleet's preferences change the route between sparse fixes."""

import numpy as np
import pytest

import waylore as wl
from tests.maps import grid, trips_through
from tests.matching.test_viterbi import along, read, streets
from waylore.matching import RoutePreferences, match_trips
from waylore.routing.graph import list_turns

CORNERS = [(-100, 0), (700, 600)]


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    roads = grid(2, 2, 600)
    roads.road([(-200, 0), (0, 0)], name="In")
    roads.road([(600, 600), (800, 600)], name="Out")
    return read(roads, tmp_path_factory.mktemp("block"))


def neutral(city):
    return RoutePreferences(np.ones(len(city)), np.zeros(len(list_turns(city).source)))


def named(city, name):
    return np.repeat((city.pieces["name"] == name).to_numpy(), 2)


def test_neutral_preferences_change_nothing(simulation, helsinki):
    plain = match_trips(simulation.trips, helsinki)
    preferred = match_trips(simulation.trips, helsinki, preferences=neutral(helsinki))
    assert preferred.traversal_table().equals(plain.traversal_table())


@pytest.mark.parametrize(("shunned", "taken"), [("Avenue 0", "Avenue 1"), ("Avenue 1", "Avenue 0")])
def test_a_dear_segment_or_turn_is_avoided_unless_the_fixes_show_it(block, shunned, taken):
    sparse, dear = trips_through(CORNERS, step_s=120), named(block, shunned)
    by_segment = neutral(block)._replace(segment_factor=1 + 0.3 * dear)
    by_turn = neutral(block)._replace(turn_cost_m=100.0 * dear[list_turns(block).target])
    east = 600 * int(shunned[-1])
    dense = trips_through(along([CORNERS[0], (east, 0), (east, 600), CORNERS[1]], 50), step_s=5)
    for preferences in (by_segment, by_turn):
        assert taken in streets(match_trips(sparse, block, preferences=preferences))
        assert shunned in streets(match_trips(dense, block, preferences=preferences))


def test_usual_speeds_divide_the_time_between_fixes(block):
    preferences = neutral(block)._replace(speed_mps=np.where(named(block, "In"), 2.0, 10.0))
    trips = trips_through([(-100, 0), (100, 0)], step_s=60)
    matched = match_trips(trips, block, preferences=preferences)
    assert matched.exit - matched.enter == pytest.approx([50, 10], abs=0.1)


def test_unfit_preferences_are_refused(block):
    trips, fit = trips_through(CORNERS), neutral(block)
    with pytest.raises(wl.InputError, match="this city needs"):
        match_trips(trips, block, preferences=fit._replace(segment_factor=np.ones(3)))
    with pytest.raises(wl.InputError, match="not negative"):
        match_trips(trips, block, preferences=fit._replace(turn_cost_m=fit.turn_cost_m - 1))
