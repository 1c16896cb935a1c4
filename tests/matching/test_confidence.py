"""Margins, confidence, and the lengths on and off the map."""

import numpy as np
import pytest

import waylore as wl
from tests.maps import Map, grid, trips_through
from tests.matching.test_viterbi import along, drive, read
from waylore._core import ragged
from waylore.matching.margins import WIDEST_MARGIN_M
from waylore.matching.matcher import match_and_rate
from waylore.workflows.demo.simulator import simulate


def fork(tmp_path, extra_m):
    """Two ways from (0, 0) to (400, 400) with the same turns, one of them longer."""
    roads, out = Map(), 400 + extra_m / 2
    roads.road([(-300, -300), (0, 0)], highway="secondary")
    roads.road([(0, 0), (400, 0), (400, 400)], highway="secondary")
    roads.road([(0, 0), (0, out), (350, out), (350, 400), (400, 400)], highway="secondary")
    roads.road([(400, 400), (700, 700)], highway="secondary")
    return read(roads, tmp_path)


@pytest.mark.parametrize("extra_m", [4, 60, 400])
def test_a_margin_is_the_extra_cost_of_the_way_not_taken(tmp_path, extra_m):
    trips = trips_through([(-200, -200), (600, 600)], step_s=120)
    rated = match_and_rate(trips, fork(tmp_path, extra_m), lambda evidence: evidence.margin_m)
    margins_m = [WIDEST_MARGIN_M, min(extra_m, WIDEST_MARGIN_M), WIDEST_MARGIN_M]
    assert rated.traversal_confidence == pytest.approx(margins_m, abs=0.5)


def test_confidence_is_low_only_where_the_fixes_leave_a_choice(tmp_path):
    city = fork(tmp_path, 4)
    sparse = drive(city, [(-200, -200), (600, 600)], 120)
    first, middle, last = sparse.traversal_table()["confidence"]
    assert middle < 0.7 < 0.9 < min(first, last)
    expected = np.average([first, middle, last], weights=sparse.routes.metres)
    assert sparse.route_table()["confidence"][0] == pytest.approx(expected, abs=1e-4)
    dense = drive(city, along([(-200, -200), (0, 0), (400, 0), (400, 400), (600, 600)], 50), 5)
    assert dense.confidence[0] > 0.97


@pytest.mark.parametrize("interval_s", [15, 90])
def test_confidence_is_calibrated_on_simulated_trips(helsinki, interval_s):
    run = simulate(helsinki, 200, seed=11, interval_s=interval_s, noise_m=8)
    matched = wl.match(run.trips, helsinki)
    found, true = (
        ragged.owners(routes.offsets) * len(helsinki) + routes.segment
        for routes in (matched.routes, run.routes)
    )
    right, chance, metres = (
        np.isin(found, true),
        matched.traversal_confidence,
        matched.routes.metres,
    )
    assert np.average(chance - right, weights=metres) == pytest.approx(0, abs=0.06)
    assert np.average(right, weights=metres * (chance > 0.9)) > 0.9
    assert chance[right].mean() > chance[~right].mean() + 0.15


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read(grid(8, 8, 200), tmp_path_factory.mktemp("town"))


def test_the_whole_distance_includes_what_is_off_the_map_but_no_jump(town):
    leaving, away = along([(700, 200), (2800, 200)], 100), [(9000, 0), (9000, 200)]
    jumping = np.vstack([along([(0, 0), (300, 0)], 10), along([(1000, 1400), (1300, 1400)], 10)])
    table = wl.match(trips_through(leaving, away, jumping, step_s=10), town).route_table()
    assert table["length_m"].to_list() == pytest.approx([700, 0, 600], abs=1)
    assert table["distance_m"].to_list() == pytest.approx([2100, 200, 600], abs=1)
    assert table["confidence"][1] == 0


def test_jitter_off_the_road_adds_no_distance_and_keeps_the_status(town):
    points = along([(50, 1400), (1300, 1400), (1300, 1450)], 50)
    parked = points[-1] + np.random.default_rng(0).normal(0, 1, (600, 2))
    for track in (points, np.vstack([points, parked]), np.vstack([points, parked])[::-1]):
        matched = drive(town, track, 5)
        assert matched.whole[0]
        assert matched.distance_m[0] == pytest.approx(1275, abs=30)
