import logging
from dataclasses import replace

import numpy as np
import pytest

import waylore as wl
from tests.altered import assert_same_matches, at_sea, first_fixes
from waylore._core import ragged
from waylore._core.geometry import METRES_PER_DEGREE
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.destination import TASK, any_stage_protocol, as_predictions
from waylore.tasks.top_k import TopK


@pytest.fixture(scope="module")
def data(simulation, helsinki):
    return Dataset(simulation.trips.take(np.flatnonzero(simulation.trips.fix_counts > 9)), helsinki)


@pytest.mark.parametrize("name", TASK.protocol_names)
def test_moving_the_hidden_fixes_changes_no_question(data, name):
    protocol, trips = TASK.protocol(data, 0, name), data.trips
    shown = protocol.questions.prefixes.trips.fix_counts
    hidden = ragged.spans(trips.offsets[:-1] + shown, trips.fix_counts - shown)[1]
    lon, time = trips.lon.copy(), trips.time.copy()
    lon[hidden] += 0.003
    time[hidden] += 500
    other = TASK.protocol(data.with_trips(replace(trips, lon=lon, time=time)), 0, name)
    assert_same_matches(protocol.questions.prefixes, other.questions.prefixes)
    assert (protocol.answers.segment_id != other.answers.segment_id).mean() > 0.9


def test_what_each_protocol_shows(data):
    two = data.with_trips(first_fixes(data.trips.take(np.arange(2)), np.array([6, 10])))
    protocols = [TASK.protocol(two, 0, name) for name in TASK.protocol_names]
    shown = [protocol.questions.prefixes.trips.fix_counts.tolist() for protocol in protocols]
    assert shown == [[1, 5], [2, 3], [3, 5], [4, 7]]
    assert [protocol.questions.horizon for protocol in protocols] == ["near", "any", "any", "any"]
    assert protocols[0].answers.lon.tolist() == two.trips.lon[[5, 15]].tolist()
    assert TASK.protocol(two, 0).name == protocols[0].name


def test_a_random_stage_shows_a_fix_and_hides_one(data):
    shown = any_stage_protocol(data, 0).questions.prefixes.trips.fix_counts
    assert shown.min() == (data.trips.fix_counts - shown).min() == 1


def test_only_short_trips_are_left_out(data):
    counts = np.resize([0, 5, 6, 50], 100)
    trips = first_fixes(data.trips.take(np.arange(100)), counts)
    assert split_trips(TASK, data.with_trips(trips), 0.1, 0).left_out == {
        "fewer than six fixes": 50
    }


def test_asking_cuts_nothing_and_gives_every_trip_a_status(data):
    trips = first_fixes(data.trips.take(np.arange(3)), np.array([0, 1, 9]))
    asked = TASK.ask(data.with_trips(trips), TASK.options())
    assert asked.table["status"].to_list() == ["no fixes", "ok", "ok"]
    assert asked.questions.prefixes.trips.fix_counts.tolist() == [1, 9]
    lost = TASK.ask(data.with_trips(at_sea(trips)), TASK.options())
    assert lost.table["status"].to_list()[1:] == ["no fix near a road"] * 2
    assert len(lost.questions) == 0


@pytest.mark.parametrize(("horizon", "noted"), [("near", True), ("any", False)])
def test_the_default_horizon_is_stated(data, caplog, horizon, noted):
    model = wl.fit("destination", data.matched.take(np.arange(40)), engine="classic")
    with caplog.at_level(logging.INFO, "waylore"):
        model.predict(data.matched.take(np.arange(2)), horizon=horizon)
    asked = TASK.ask(data.take(np.arange(2)), TASK.options(horizon=horizon))
    assert asked.questions.horizon == horizon
    assert ("five fixes from its end" in caplog.text) == noted


def test_metrics_on_round_numbers(data):
    protocol = TASK.protocol(data.take(np.arange(4)), 0)
    lon, lat, ids = protocol.answers
    votes = np.array([[ids[0]] * 3, [1, 1, ids[1]], [1, 1, 1], [1, 1, 1]])
    north = np.array([0, 100, 200, 900]) / METRES_PER_DEGREE
    answers = as_predictions(lon, lat + north, TopK.of_votes(votes, 1 / 3))
    expected = {"mean_error_m": 300, "median_error_m": 150, "acc1_pct": 25, "acc5_pct": 50}
    scores = score(TASK, protocol, lambda _: answers)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_regions_are_those_of_the_place_and_then_of_the_listed_segments(data):
    protocol = TASK.protocol(data.take(np.arange(20)), 0)
    lon, lat, ids = protocol.answers
    north = np.repeat([0, 600 / METRES_PER_DEGREE], [5, 15])
    answers = as_predictions(lon, lat + north, TopK.of_votes(ids[:, None], 1.0))
    scores = score(TASK, protocol, lambda _: answers)
    assert scores["region_acc1_pct"] == 25
    assert scores["region_acc5_pct"] >= 75  # a segment's middle may lie in the next square


def test_neighbours_beat_staying_put_half_way(data):
    prepared = split_trips(TASK, data, 0.2, 0)
    protocol, baselines = (
        TASK.protocol(prepared.test, 0, "at 50%"),
        TASK.baselines(prepared.training),
    )
    put, near = (
        score(TASK, protocol, baselines[name]) for name in ("staying put", "nearest prefixes")
    )
    assert near["mean_error_m"] < put["mean_error_m"]
    assert near["acc5_pct"] > put["acc5_pct"] + 10
    nothing = TASK.ask(data.take(np.arange(0)), TASK.options()).questions
    assert [len(answer(nothing)) for answer in baselines.values()] == [0, 0]


def test_a_blend_mixes_places_and_probabilities():
    first, second = (
        as_predictions(np.array([lon]), np.array([50.0]), TopK.of_votes(np.array([ids]), 0.25))
        for lon, ids in ((10.0, [7, 7, 8]), (14.0, [8, 8, 8, 9]))
    )
    mixed = TASK.blend(first, second, 0.25).row(0)
    assert mixed == (11, 50, 7, 0.375, 8, 0.375, 9, 0.0625, None, None, None, None)
