import numpy as np
import pytest

from tests.serve.osrm.asking import metres

POINTS = (100, 400), (700, 400), (800, 1100)
FAR, CUT_OFF = (5100, 400), (800, 2500)


def test_a_table_agrees_with_routes_and_with_its_parts(town):
    table = town.ask("table", *POINTS, annotations="duration,distance")
    for name in ("duration", "distance"):
        routes = [[town.route(start, end)[name] for end in POINTS] for start in POINTS]
        assert np.allclose(table[f"{name}s"], routes, rtol=0.02)
    part = town.ask("table", *POINTS, sources="2;0", destinations=1, scale_factor=2)
    assert np.allclose(part["durations"], 2 * np.array(table["durations"])[[2, 0], 1:2], atol=0.2)
    assert [metres(one["location"]) for one in part["sources"]] == [[800, 1100], [100, 400]]


def test_a_cell_with_no_answer_is_null_and_counted(town):
    table = town.ask("table", *POINTS[:2], FAR, CUT_OFF, sources=0)
    assert [cell is None for cell in table["durations"][0]] == [False, False, True, True]
    assert table["unanswered_cells"] == {"a stop is off the map": 1, "no route": 1}
    assert table["status"] != "ok"
    assert town.ask("table", FAR, *POINTS, sources=0)["code"] == "NoSegment"


def test_the_fallback_speed_fills_those_cells_and_lists_them(town):
    table = town.ask("table", *POINTS[:2], FAR, sources=0, fallback_speed=10)
    assert table["fallback_speed_cells"] == [[0, 2]]
    assert table["durations"][0][2] == pytest.approx(500, abs=2)


def test_nearest_lists_roads_by_distance_with_their_nodes(town):
    found = town.ask("nearest", (230, 410), number=2)["waypoints"]
    assert [(one["name"], metres(one["location"])) for one in found] == [
        ("Street 2", [230, 400]),
        ("Avenue 1", [200, 410]),
    ]
    assert found[0]["nodes"] == [town.map.node((x, 400)) for x in (200, 400)]


def test_nearest_keeps_to_a_bearing_and_a_radius(town):
    [south] = town.ask("nearest", (230, 410), bearings="180,20")["waypoints"]
    assert south["nodes"] == [town.map.node((200, y)) for y in (600, 400)]
    assert len(town.ask("nearest", (230, 410), number=5, radiuses=20)["waypoints"]) == 1
    assert town.ask("nearest", FAR)["code"] == "NoSegment"
