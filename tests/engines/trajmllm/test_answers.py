from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.asking import TASKS, at, first, length_m, sensible
from tests.chat_server import ChatServer, error
from tests.drives import drive, read_town
from tests.journeys import as_trips, labelled_trips
from tests.real_server import SMOLVLM
from waylore._core.geometry import distance_m
from waylore.model.coverage import Coverage
from waylore.tasks import Dataset, Protocol, find_task

WORDS = {"max_pictures": 0}


@pytest.fixture(autouse=True)
def _own_replies(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(first(simulation.trips, 120), helsinki)


def ask(task, trips, script, city=None, **options):
    with ChatServer(script) as server:
        model = wl.unfitted(task, "trajmllm", **at(server), **WORDS | options)
        return model.predict(trips, city), server.calls


@pytest.mark.parametrize("task", TASKS)
def test_every_trip_gets_a_row_with_its_reasoning(task, matched):
    trips = wl.Trips.join(
        [first(matched.trips, 3), matched.trips.select([5], np.zeros(2, int), [])]
    )
    table, calls = ask(task, trips, sensible, matched.city, max_pictures=1)
    assert table["trip_id"].equals(trips.ids)
    assert table["reasoning"].to_list() == ["Because."] * 3 + [None]
    assert (table["status"] == "ok").to_list() == [True] * 3 + [False]
    assert [len(call.pictures) for call in calls] == [1] * 3


@pytest.mark.parametrize(
    ("task", "wrong"),
    [
        ("travel-time", {"seconds": -5}),
        ("travel-time", {"seconds_p10": 9e4}),
        ("travel-time", {"reasoning": " "}),
        ("destination", {"ranking": [{"candidate": 21, "probability": 1}]}),
        ("destination", {"ranking": [{"candidate": 2, "probability": 0.1}] * 2}),
        ("anomaly", {"score": 80}),
        ("anomaly", {"first_fix": 0, "last_fix": 9999}),
        ("anomaly", {"first_fix": 2}),
        ("mode", {"mode": "hovercraft"}),
        ("purpose", {"probability": 2}),
    ],
)
def test_an_invalid_reply_is_repaired_once_and_never_guessed(task, wrong, matched):
    table, calls = ask(task, first(matched, 1), lambda call: sensible(call) | wrong)
    assert (table["status"].item(), len(calls)) == ("invalid reply", 2)
    assert table[table.columns[1]].item() is None
    assert table["reasoning"].item() is None


def test_a_destination_is_the_median_of_the_candidates_chosen(tmp_path):
    town, trips = read_town(tmp_path), as_trips([drive((0, 1000), (2000, 1000))])
    picks = [{"candidate": 15, "probability": 0.5}, {"candidate": 1, "probability": 1.0}]
    reply = {"reasoning": "So.", "ranking": picks}
    table, [call] = ask("destination", trips, [reply], town, preset="paper")
    row = table.row(0, named=True)
    assert (row["probability_1"], row["probability_2"]) == pytest.approx((2 / 3, 1 / 3))
    assert row["segment_id_1"] == wl.match(trips, town).fix_table()["segment_id"][-1]
    assert row["segment_id_2"] in town.network.segment_id
    assert row["segment_id_3"] is None
    assert distance_m(row["lon"], row["lat"], trips.lon[-1], trips.lat[-1]) < 1
    assert "Candidates from NOW: 1 here; 2 " in call.text


def test_off_the_map_the_candidates_are_places(tmp_path):
    trips = as_trips([drive((3000, 1000), (9000, 1000))])
    reply = {"reasoning": "So.", "ranking": [{"candidate": 15, "probability": 1}]}
    table, _ = ask("destination", trips, [reply], read_town(tmp_path))
    assert table["segment_id_1"].item() is None
    assert table["lon"].item() > trips.lon[-1]


@pytest.mark.parametrize("task", ["travel-time", "destination", "mode"])
def test_failures_count_against_the_score(task, matched):
    trips = labelled_trips(50) if task == "mode" else matched
    with ChatServer(
        lambda call: sensible(call) if call.body["model"] == "able" else error(400)
    ) as server:
        options = at(server, ["able", "broken"]) | WORDS
        found = wl.evaluate(task, trips, engine="trajmllm", sample=6, **options)
    able, broken = (found.metrics[f"trajmllm {name}"] for name in ("able", "broken"))
    assert (able["failed_pct"], broken["failed_pct"]) == (0, 100)
    headline, sign = found.task.headline, 1 if found.task.higher_is_better else -1
    assert sign * able[headline] > sign * broken[headline]
    assert "scored as answered wrongly" in repr(found)


def test_a_missing_anomaly_score_is_a_miss_or_a_false_alarm():
    task = find_task("anomaly")
    protocol = Protocol("", None, np.array([True, True, False, False]), None)
    right, missed, alarm = (
        task.metrics(task.errors(protocol, pl.DataFrame({"score": scores})))["average_precision"]
        for scores in ([1, 1, 0, 0], [1, None, 0, 0], [1, 1, 0, None])
    )
    assert right == 1
    assert max(missed, alarm) < 0.6


def test_a_failed_time_is_as_wrong_as_the_trip_was_long(matched):
    with ChatServer(
        lambda call: "Ten minutes." if length_m(call) % 20 else sensible(call)
    ) as server:
        found = wl.evaluate("travel-time", matched, engine="trajmllm", **at(server), **WORDS)
        test = matched.take(found.test_rows)
        seconds = found.models["trajmllm"].predict(test)["seconds"]
    assert 0 < seconds.null_count() < len(test)
    expected = np.abs(seconds.fill_null(0).to_numpy() - test.duration_s).mean()
    assert found.metrics["trajmllm"]["mae_s"] == pytest.approx(expected)


def test_auto_never_asks(matched):
    with ChatServer(sensible) as server:
        with pytest.raises(wl.InputError, match="trajmllm engine only"):
            wl.fit("travel-time", matched, **at(server))
        with pytest.raises(wl.InputError, match='engine="trajmllm"'):
            wl.fit("purpose", matched)
    assert not server.calls
    assert "trajmllm" not in wl.evaluate("travel-time", matched, budget=0).metrics


def test_grounding_gives_the_expected_time(matched):
    classic, trip = wl.fit("travel-time", matched, engine="classic"), first(matched, 1)
    _, [call] = ask("travel-time", trip, sensible, ground=classic)
    assert f"expects {classic.predict(trip)['seconds'].item():.0f} s" in call.text
    with pytest.raises(wl.InputError, match="may have seen the test trips"):
        wl.evaluate("travel-time", matched, engine="trajmllm", llm="a/b", ground=classic)


def test_the_cascade_asks_only_about_odd_trips(tmp_path):
    town, plain = read_town(tmp_path), drive((0, 1000), (4000, 1000))
    shifted = plain.copy()
    shifted[10:14, 1] += 500
    trips = as_trips([plain, shifted, plain[:9]])
    table, [call] = ask("anomaly", trips, sensible, town, cascade=1, max_pictures=1)
    classic = wl.unfitted("anomaly").predict(trips, town)
    assert "suspects fixes 10-13" in call.text
    assert table["answered_by"].to_list() == ["classic", "trajmllm", "classic"]
    assert table["score"].to_list() == [classic["score"][0], 1.25, classic["score"][2]]
    assert (table["status"] == "ok").all()

    table, calls = ask("anomaly", as_trips([plain]), sensible, town, cascade=1)
    assert (table["reason"].item(), calls) == ("ordinary", [])


def test_a_trip_outside_the_grounds_area_is_not_paid_for(matched):
    trips = first(matched.trips, 2)
    trips = replace(trips, lon=trips.lon + np.repeat([0, 1], trips.fix_counts))
    ground = wl.Model(
        replace(wl.unfitted("anomaly").pipeline, coverage=Coverage.of(Dataset(matched)))
    )
    table, calls = ask("anomaly", trips, sensible, matched.city, ground=ground)
    assert (table["status"].to_list(), len(calls)) == (["ok", "outside the model's area"], 1)


def test_legs_are_asked_about_one_by_one():
    rides = [drive((0, 0), (900, 0), speed_mps=1.4), drive((900, 0), (9000, 0), start_s=650)]
    with ChatServer(sensible) as server:
        model = wl.unfitted("mode", "trajmllm", **at(server), **WORDS)
        table = model.predict(as_trips([np.vstack(rides)]), legs=True)
    assert table.select("leg", "mode").rows() == [(1, "car"), (2, "car")]


def test_a_real_vision_model_answers_in_process(matched):
    pytest.importorskip("torch")
    model = wl.unfitted("mode", "trajmllm", llm=SMOLVLM, max_pictures=1, max_tokens=48)
    table = model.predict(first(matched, 1))
    assert table.select(pl.col("mode").is_in(["walk", "bike", "bus", "car", "train"])).item()
    assert table["reasoning"].item()
