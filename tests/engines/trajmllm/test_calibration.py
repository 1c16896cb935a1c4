import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from tests.asking import at, first, length_m, sensible
from tests.chat_server import ChatServer, batch_output, error
from waylore.engines.trajmllm.calibration import (
    ChoiceCalibration,
    ScoreCalibration,
    TimeCalibration,
)
from waylore.tasks import Protocol

BLENDED = {"ground": "classic", "max_pictures": 0}


@pytest.fixture(autouse=True)
def _own_replies(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(first(simulation.trips, 330), helsinki)


def fitted(kind, truth, ground=None, **answers):
    """Fit on the first half, and give the calibration and its answers for the second."""
    half, frame = len(truth) // 2, pl.DataFrame(answers).with_columns(failure=None)
    ground = ground and pl.DataFrame(ground)
    parts = (None, None) if ground is None else (ground[:half], ground[half:])
    found = kind.fit(Protocol("", None, truth[:half], None), frame[:half], parts[0])
    return found, found.apply(frame[half:], parts[1]), truth[half:]


def test_a_biased_and_overconfident_time_is_mended_and_blended():
    random = np.random.default_rng(0)
    truth = random.uniform(200, 2000, 2000)
    own, theirs = truth * random.lognormal([[0.4], [0]], [[0.2], [0.4]], (2, 2000))
    answers = {"seconds": own, "seconds_p10": own * 0.95, "seconds_p90": own * 1.05}
    found, times, truth = fitted(TimeCalibration, truth, {"seconds": theirs}, **answers)
    middle, low, high = times.to_numpy().T
    assert found.weight == pytest.approx(0.8, abs=0.08)  # by the inverse of each variance
    assert np.median(middle / truth) == pytest.approx(1, abs=0.03)
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.8, abs=0.04)


def test_a_model_that_adds_nothing_gets_no_weight():
    random = np.random.default_rng(0)
    truth = random.uniform(200, 2000, 40)
    own = random.uniform(60, 6000, 40)
    answers = {"seconds": own, "seconds_p10": own / 2, "seconds_p90": own * 2}
    _, times, truth = fitted(TimeCalibration, truth, {"seconds": truth}, **answers)
    assert times["seconds"].to_numpy() == pytest.approx(truth)


def test_a_score_becomes_the_chance_of_an_anomaly_in_one_trip_of_twenty():
    random = np.random.default_rng(0)
    altered = random.random(4000) < 0.5
    own = 1 / (1 + np.exp(-random.normal(2.0 * altered, 1)))
    found, new, altered = fitted(
        ScoreCalibration, altered, {"score": random.random(4000)}, score=own
    )
    score = new["score"].to_numpy()
    assert 0.05 * score[altered].mean() + 0.95 * score[~altered].mean() == pytest.approx(
        0.05, abs=0.01
    )
    assert found.ground_slope < 0.2 < 1.5 < found.slope


def test_a_modes_probability_becomes_its_chance_of_being_right():
    truth = pl.Series(np.random.default_rng(0).choice(["car", "bus"], 600, p=[0.6, 0.4]))
    _, new, _ = fitted(ChoiceCalibration, truth, mode=["car"] * 600, probability=[0.99] * 600)
    assert new["probability"].mean() == pytest.approx(0.6, abs=0.06)


@pytest.mark.parametrize("task", ["travel-time", "destination"])
def test_a_batch_blends_as_a_server_does(task, matched, tmp_path):
    [asked] = wl.export_exam(task, matched, output=tmp_path / "in.jsonl", **BLENDED)
    (tmp_path / "out.jsonl").write_text("".join(batch_output(asked, sensible)))
    options = {"engine": "trajmllm", **BLENDED}
    batch = wl.evaluate(task, matched, import_replies=tmp_path / "out.jsonl", **options)
    assert len(asked.read_text().splitlines()) == batch.trips["validation"] + batch.trips["test"]
    with ChatServer(sensible) as server:
        live = wl.evaluate(task, matched, **at(server), **options)
        raw = wl.evaluate(task, matched, calibrate=0, **at(server), **options)
    assert len(server.calls) == batch.trips["validation"] + batch.trips["test"]
    assert batch.metrics["trajmllm"] == live.metrics["trajmllm"]
    headline = batch.task.headline
    assert live.metrics["trajmllm"][headline] < 0.9 * raw.metrics["trajmllm"][headline]


def test_a_blend_is_saved_and_a_failure_stays_one(matched, tmp_path, caplog):
    caplog.set_level("INFO", "waylore")

    def script(call):
        return sensible(call) if length_m(call) % 70 else error(400)

    with ChatServer(script) as server:
        options = {"rounds": 0, "examples": 4, **at(server), **BLENDED}
        model = wl.fit("travel-time", matched, engine="trajmllm", **options)
        model.save(tmp_path / "eta")
        loaded, late = wl.load(tmp_path / "eta", **at(server)), matched.take(np.arange(290, 330))
        table = model.predict(late)
        assert_frame_equal(table.drop("latency_s"), loaded.predict(late).drop("latency_s"))
        ends = {"origin_lon": 0, "origin_lat": 0, "destination_lon": -1, "destination_lat": -1}
        one = first(late.trips, 1)
        pair = {name: getattr(one, name[-3:])[[fix]] for name, fix in ends.items()}
        pair = pl.DataFrame(pair).with_columns(departure=pl.lit("2030-01-01T08:00:00Z"))
        assert model.predict(pair)["seconds_p10"].item() is None  # as the chat model left it
        with pytest.raises(wl.InputError, match="calibrated for scripted, not other"):
            wl.load(tmp_path / "eta", **at(server, "other"))
        with pytest.raises(wl.InputError, match="test trips that a model was fitted on"):
            wl.evaluate("travel-time", first(matched, 40), engine=loaded)
    assert "A past trip about" in server.calls[-2].text
    assert 0 < table["failure"].count() == table["seconds"].null_count()
    stored = json.loads((tmp_path / "eta" / "trajmllm" / "calibration.json").read_text())
    assert stored["weight"] == 0  # a constant speed adds nothing to the ground
    assert f"The blend is {stored['weight']:.0%} the chat model" in caplog.text
    ground = json.loads((tmp_path / "eta" / "ground" / "manifest.json").read_text())
    assert f"from {ground['trips']['train']} " in repr(loaded)


def test_without_a_ground_no_other_trip_is_sent_or_saved(matched, tmp_path):
    with ChatServer(sensible) as server:
        options = {"rounds": 0, "calibrate": 20, "max_pictures": 0, **at(server)}
        wl.fit("travel-time", matched, engine="trajmllm", **options).save(tmp_path / "eta")
        with pytest.raises(wl.InputError, match="needs 20 validation trips, and has 15"):
            wl.fit(
                "travel-time", first(matched, 200), engine="trajmllm", **options | {"calibrate": 15}
            )
    assert len(server.calls) == 30
    assert not any("A past trip" in call.text for call in server.calls)
    assert not list((tmp_path / "eta" / "trajmllm").glob("*.safetensors"))
