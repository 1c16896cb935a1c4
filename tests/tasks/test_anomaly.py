from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score

import waylore as wl
from tests.drives import drive, read_town
from tests.journeys import as_trips
from tests.maps import ORIGIN
from waylore.city.spatial_index import nearest_roads
from waylore.tasks import Dataset
from waylore.tasks.anomaly import TASK
from waylore.tasks.anomaly.baselines import IBAT, LengthRatio, distance_to_road, straight_line_ratio
from waylore.tasks.anomaly.injection import (
    inject_detour,
    inject_shift,
    inject_splice,
    inject_switch,
)
from waylore.tasks.anomaly.rates import detour_rates
from waylore.tasks.tracks import track_length_m

EAST = drive((0, 1000), (4000, 1000), every_s=10)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read_town(tmp_path_factory.mktemp("town"))


def metres(trips):
    return np.column_stack(ORIGIN.to_metres(trips.lon, trips.lat))


def test_a_shift_moves_a_tenth_of_the_fixes_sideways():
    trips = as_trips([EAST] * 20)
    altered, _ = inject_shift(Dataset(trips), np.random.default_rng(0), 0.1, 300)
    moved = (metres(altered) - metres(trips)).round().reshape(20, -1, 2)
    assert not moved[..., 0].any()
    assert set(moved[..., 1].ravel()) == {-300, 0, 300}
    for north in moved[..., 1]:
        fixes = np.flatnonzero(north)
        assert 0 < fixes[0] == fixes[-1] - 3 < len(north) - 4


def test_a_switch_takes_the_nearest_trip_that_is_another_route():
    lines = [
        drive((0, north), (4000, north), every_s=10, start_s=north) for north in (0, 200, 800, 2000)
    ]
    altered, rows = inject_switch(Dataset(as_trips(lines)), np.random.default_rng(0), 0.3)
    first = altered.take(np.flatnonzero(rows == 0))
    assert metres(first)[:, 1].round().tolist() == [0] * 12 + [800] * 29
    assert set(np.diff(first.time)) == {10}


def test_a_driven_detour_keeps_to_roads_and_to_the_trips_pace(town):
    data = Dataset(as_trips([EAST] * 20), town)
    altered, rows = inject_detour(data, np.random.default_rng(0))
    matched = data.with_trips(altered).matched
    assert len(rows) >= 15
    assert matched.whole.all()
    assert nearest_roads(town, altered.lon, altered.lat, 70).distance_m.max() < 1
    assert (track_length_m(altered) > 4500).all()
    assert np.median(matched.routes.length_m / altered.duration_s) == pytest.approx(10, rel=0.1)
    assert set(np.diff(altered.take(np.array([0])).time)) == {10}
    np.testing.assert_array_equal(altered.at_end(altered.lon), data.trips.lon[-1])


def test_a_splice_joins_trips_that_meet_and_turn_back():
    out = drive((0, 0), (3000, 0), every_s=10)
    back, on = (
        drive((3000, 0), end, every_s=10, start_s=9000) for end in ((1800, 1600), (4000, 0))
    )
    altered, rows = inject_splice(Dataset(as_trips([out, on, back])), np.random.default_rng(0))
    assert rows.tolist() == [0]
    np.testing.assert_allclose(metres(altered), np.vstack([out, back[1:]])[:, :2], atol=0.1)
    assert set(np.diff(altered.time)) == {10}


def test_the_headline_is_the_mean_over_the_protocols(helsinki, simulation):
    found = wl.evaluate("anomaly", simulation.trips.take(np.arange(80)), helsinki, engine="classic")
    for scores in found.metrics.values():
        each = [value for name, value in scores.items() if name.endswith("/average_precision")]
        assert len(each) == 7
        assert scores["average_precision"] == pytest.approx(np.nanmean(each))
        assert scores["driven_detour_precision"] == scores["driven detour/average_precision"]
    assert found.metrics["classic"]["driven detour/detour_score_precision"] > 0.3


def rates_of(driver, is_detour):
    reason = [("errand", "detour")[int(one)] for one in is_detour]
    table = pl.DataFrame({"driver": driver, "detour_reason": reason})
    return detour_rates(table.with_columns(detour_score=1.0, extra_m=500.0))


def test_a_rate_has_wilsons_interval():
    row = rates_of(["a"] * 40, np.arange(40) < 3).row(0, named=True)
    expected = binomtest(3, 40).proportion_ci(method="wilson")
    assert (row["rate_low"], row["rate_high"]) == pytest.approx(tuple(expected), abs=1e-4)
    assert (row["rate"], row["extra_m"], row["above_fleet"]) == (0.075, 1500, False)


def test_only_a_driver_who_differs_is_above_the_fleet():
    driver, random = np.arange(60_000) % 300, np.random.default_rng(0)
    rates = rates_of(driver, random.random(len(driver)) < np.where(driver == 7, 0.08, 0.01))
    assert rates.filter("above_fleet")["driver"].to_list() == [7] == [rates["driver"][0]]


@pytest.mark.parametrize("name", TASK.protocol_names)
def test_protocols_repeat_and_hide_labels(helsinki, simulation, name):
    trips = simulation.trips.take(np.flatnonzero(simulation.trips.fix_counts >= 5)[:40])
    other = replace(trips, table=trips.table.reverse())
    first, second = (TASK.protocol(Dataset(given, helsinki), 3, name) for given in (trips, other))
    assert first.questions.trips.table.equals(pl.DataFrame({"trip_id": range(len(first.answers))}))
    np.testing.assert_array_equal(first.questions.trips.lon, second.questions.trips.lon)
    assert sorted(first.rows[~first.answers]) == list(range(40))
    assert first.answers[:30].any()
    ordinary = first.questions.trips.take(np.flatnonzero(~first.answers))
    np.testing.assert_array_equal(ordinary.lon, trips.take(first.rows[~first.answers]).lon)


@pytest.mark.parametrize("name", TASK.protocol_names)
def test_protocols_and_baselines_take_untimed_trips_off_the_map(town, name):
    trips = as_trips([EAST * [1, 50, np.nan]] * 3)
    protocol = TASK.protocol(Dataset(trips, town), 0, name)
    for baseline in (distance_to_road, straight_line_ratio, LengthRatio(), IBAT(trips)):
        assert baseline(protocol.questions)["score"].is_finite().sum() == len(protocol.answers)


def test_a_question_has_no_id_or_driver(town):
    asked = TASK.ask(Dataset(as_trips([EAST, EAST[:1]], driver=["a", "b"]), town), TASK.options())
    assert asked.table["status"].to_list() == ["ok", "fewer than two fixes"]
    assert asked.questions.trips.table.to_dicts() == [{"trip_id": 0}]


def test_average_precision_is_that_of_one_odd_trip_in_twenty():
    random = np.random.default_rng(0)
    altered = np.arange(200) < 100
    score = (random.normal(size=200) + 2 * altered).round(1)
    repeated = np.where(altered, 1, 19)
    expected = average_precision_score(np.repeat(altered, repeated), np.repeat(score, repeated))
    for scores, precision in ((score, expected), (np.zeros(200), 0.05)):
        errors = pl.DataFrame({"score": scores, "altered": altered})
        assert TASK.metrics(errors)["average_precision"] == pytest.approx(precision)


def test_baselines(town):
    round_about = drive(
        (0, 1000), (1000, 1000), (1000, 2000), (3000, 2000), (3000, 1000), (4000, 1000)
    )
    stray = EAST.copy()
    stray[11, 1] += 80
    data = Dataset(as_trips([EAST, round_about, stray]), town)
    assert distance_to_road(data)["score"].to_list() == pytest.approx([0, 0, 80], abs=1)
    assert LengthRatio()(data)["score"][:2].to_list() == pytest.approx([1, 1.5], abs=0.01)
    assert straight_line_ratio(data)["score"][1] == pytest.approx(1.5, abs=0.05)
    usual, odd, _ = IBAT(as_trips([EAST] * 70))(data)["score"]
    assert odd > 1.5 * usual


def test_remembered_routes_do_not_change_the_length_ratio(town):
    short, ratio = drive((0, 1000), (1000, 1000), (1000, 2000)), LengthRatio()
    for lines in ([EAST], [short, EAST, short], [short]):
        data = Dataset(as_trips(lines), town)
        assert ratio(data).equals(LengthRatio()(data))
