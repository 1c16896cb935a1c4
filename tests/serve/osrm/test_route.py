import numpy as np
import pytest
from pypolyline.cutil import decode_polyline

from tests.maps import Map
from tests.serve.osrm.asking import Town, line_of, metres

WEST, EAST = (100, 400), (700, 400)


def maneuvers(route):
    steps = route["legs"][0]["steps"]
    return [
        (one["maneuver"]["type"], one["maneuver"].get("modifier"), one["name"]) for one in steps
    ]


def test_a_route_has_its_line_nodes_and_waypoints(town):
    reply = town.ask(
        "route", (100, 410), (500, 400), overview="full", geometries="geojson", annotations="true"
    )
    [route] = reply["routes"]
    assert line_of(route) == [[100, 400], [200, 400], [400, 400], [500, 400]]
    notes = route["legs"][0]["annotation"]
    assert notes["nodes"] == [town.map.node((x, 400)) for x in (0, 200, 400, 600)]
    assert notes["distance"] == pytest.approx([100, 200, 100], abs=0.5)
    assert notes["speed"] == pytest.approx(np.divide(notes["distance"], notes["duration"]), abs=0.2)
    first = reply["waypoints"][0]
    assert (first["name"], metres(first["location"])) == ("Street 2", [100, 400])
    assert first["distance"] == pytest.approx(10, abs=0.1)


def test_legs_steps_and_annotations_each_add_up_to_the_route(town):
    route = town.route(WEST, (1000, 1100), (300, 1400), steps="true", annotations="true")
    legs = route["legs"]
    for name in ("distance", "duration", "weight"):
        assert sum(leg[name] for leg in legs) == pytest.approx(route[name])
        for leg in legs:
            assert sum(step[name] for step in leg["steps"]) == pytest.approx(leg[name])
            assert sum(leg["annotation"][name]) == pytest.approx(leg[name])
    assert all(
        one["duration_low"] < one["duration"] < one["duration_high"] for one in (route, *legs)
    )


def test_every_form_of_geometry_is_the_same_line(town):
    ends = WEST, (800, 1100)
    full = line_of(town.route(*ends))
    for form, decimals in (("polyline", 5), ("polyline6", 6)):
        text = town.route(*ends, geometries=form)["geometry"]
        assert np.allclose(metres(decode_polyline(text.encode(), decimals)), full, atol=1)
    assert line_of(town.route(*ends, overview="simplified")) == [
        [100, 400],
        [800, 400],
        [800, 1100],
    ]
    assert line_of(town.route(*ends, overview="by_legs")["legs"][0]) == full


def test_the_departure_changes_the_time(town):
    night, rush = (
        town.route(WEST, EAST, departure=f"2026-03-02T{at}") for at in ("03:00", "08:30")
    )
    assert rush["duration"] > 1.1 * night["duration"]
    assert rush["departure"] == 1772436600
    for same in ("1772436600", "2026-03-02T07:30Z", "2026-03-02T09:30 02:00"):
        assert town.route(WEST, EAST, departure=same) == rush


def test_a_bearing_sets_the_direction_of_leaving(town):
    assert line_of(town.route(WEST, EAST, bearings="90,10;"))[1] == [200, 400]
    assert line_of(town.route(WEST, EAST, bearings="270,10;"))[1] == [0, 400]
    assert town.ask("route", WEST, EAST, bearings="45,10;")["code"] == "NoSegment"


def test_an_approach_sets_the_side_of_arrival(town):
    north_side = (700, 410)
    assert line_of(town.route(WEST, north_side, approaches=";opposite"))[-2] == [600, 400]
    assert line_of(town.route(WEST, north_side, approaches=";curb"))[-2] == [800, 400]


def test_a_vehicle_may_turn_round_at_a_stop_but_not_at_a_via(town):
    there_and_back = WEST, EAST, WEST
    assert town.route(*there_and_back)["distance"] == pytest.approx(1200, abs=3)
    for options, legs in (({"continue_straight": "true"}, 2), ({"waypoints": "0;2"}, 1)):
        route = town.route(*there_and_back, **options)
        assert len(route["legs"]) == legs
        assert route["distance"] > 1350
    turning = town.route(*there_and_back, waypoints="0;2", continue_straight="false", steps="true")
    assert maneuvers(turning)[1] == ("continue", "uturn", "Street 2")


def test_a_place_off_the_map_or_out_of_reach_gets_its_code_and_status(town):
    far, cut_off = (town.ask("route", WEST, end) for end in ((5000, 0), (800, 2500)))
    assert (far["code"], far["status"]) == ("NoSegment", "a stop is off the map")
    assert (cut_off["code"], cut_off["status"]) == ("NoRoute", "no route")
    assert town.ask("route", (100, 420), EAST, radiuses="10;")["code"] == "NoSegment"


def test_an_alternative_is_another_way_that_is_not_much_slower(town):
    ends = (100, 0), (1500, 1600)
    first, *others = town.ask(
        "route", *ends, alternatives=2, geometries="geojson", overview="full"
    )["routes"]
    assert first == town.route(*ends)
    assert others
    for other in others:
        line = line_of(other)
        assert (tuple(line[0]), tuple(line[-1])) == ends
        assert np.mean([point in line_of(first) for point in line]) < 0.8
        assert other["duration"] <= 1.25 * first["duration"]


def test_steps_name_turns_and_pass_other_junctions(town):
    route = town.route(WEST, (790, 1100), steps="true")
    assert maneuvers(route) == [
        ("depart", None, "Street 2"),
        ("turn", "left", "Avenue 4"),
        ("arrive", "left", "Avenue 4"),
    ]
    [leg] = route["legs"]
    assert leg["summary"] == "Street 2, Avenue 4"
    assert [len(step["intersections"]) for step in leg["steps"]] == [4, 4, 1]
    junction = leg["steps"][1]["intersections"][0]
    assert (junction["bearings"], junction["in"], junction["out"]) == ([0, 90, 180, 270], 3, 0)
    assert junction["entry"] == [True, True, True, False]


def test_steps_count_a_roundabouts_exits(tmp_path):
    streets = Map()
    ring = [(0, -40), (40, 0), (0, 40), (-40, 0)]
    streets.road([*ring, ring[0]], junction="roundabout")
    for (x, y), name in zip(ring, ("South", "East", "North", "West"), strict=True):
        streets.road([(x, y), (10 * x, 10 * y)], name=name)
    town = Town(streets, tmp_path)
    for number, (end, name) in enumerate((((300, 0), "East"), ((0, 300), "North")), 1):
        step = town.route((0, -300), end, steps="true")["legs"][0]["steps"][1]
        maneuver = step["maneuver"]
        assert (maneuver["type"], maneuver["exit"], step["name"]) == ("roundabout", number, name)


def test_steps_take_ramps_on_and_off_a_motorway(tmp_path):
    streets, link = Map(), {"highway": "motorway_link", "oneway": "yes"}
    streets.road([(0, 100), (900, 100), (2000, 100), (3000, 100)], highway="motorway", ref="A1")
    streets.road([(0, 0), (500, 0), (900, -50)], name="Before")
    streets.road([(500, 0), (900, 100)], link)
    streets.road([(2000, 100), (2400, 0)], link)
    streets.road([(2400, 400), (2400, 0), (2400, -2000)], name="After")
    route = Town(streets, tmp_path).route((100, 0), (2400, -300), steps="true")
    assert [one[:2] for one in maneuvers(route)[1:-1]] == [
        ("on ramp", "slight left"),
        ("merge", "slight left"),
        ("off ramp", "slight right"),
        ("turn", "right"),
    ]
    assert route["legs"][0]["steps"][2]["ref"] == "A1"


def test_steps_announce_a_turn_that_one_way_streets_force(tmp_path):
    streets = Map()
    streets.road([(0, 0), (0, 200), (0, 400)], name="Stem")
    streets.road([(0, 200), (200, 200)], name="Side")
    streets.road([(-300, 400), (0, 400), (300, 400), (300, 0), (0, 0)], name="Top", oneway="yes")
    route = Town(streets, tmp_path).route((0, 100), (200, 400), steps="true")
    assert maneuvers(route)[1:-1] == [("end of road", "right", "Top")]
