"""What both engines owe to travel time. The language model is the real GPT-2."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import waylore as wl
from tests.maps import grid, trips_through
from waylore.analysis.scoring import prepare, score
from waylore.demo.simulator import HELSINKI
from waylore.engines.trajcogn import training
from waylore.engines.trajcogn.backbone import load_backbone
from waylore.engines.trajcogn.network import Batch, Config, TrajCogn
from waylore.engines.trajcogn.prompt import TRAVEL_TIME_SUFFIX
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK

TIMES = ["seconds_p10", "seconds", "seconds_p90"]


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="module")
def models(matched):
    earlier = matched.take(np.arange(900))
    return {e: wl.fit("travel-time", earlier, engine=e, steps=25) for e in ("classic", "trajcogn")}


@pytest.fixture(params=["classic", "trajcogn"])
def model(models, request):
    return models[request.param]


@pytest.fixture(scope="module")
def later(matched):
    return matched.take(np.arange(900, len(matched)))


def test_it_beats_mean_speed_with_an_honest_interval(model, later):
    history = prepare(TASK, Dataset(later), 0, 0).history
    found = score(TASK, history.train_exam, model.answer)
    mean_speed = score(TASK, history.train_exam, TASK.baselines(history)["mean speed"])
    assert found["mae_s"] < 0.95 * mean_speed["mae_s"]
    assert 65 < found["inside_p10_p90_pct"] < 93
    assert np.all(np.diff(model.predict(later).select(TIMES).drop_nulls().to_numpy()) >= 0)


def test_a_prediction_does_not_depend_on_its_batch(model, later):
    rows = np.array([17, 3])
    assert_frame_equal(model.predict(later.take(rows)), model.predict(later)[rows], rel_tol=1e-5)


def test_a_saved_model_gives_the_same_predictions_in_a_new_process(model, later, tmp_path):
    later.fix_table().select("trip_id", "time", "lon", "lat").write_parquet(tmp_path / "t.parquet")
    model.save(tmp_path / "eta")
    command = [
        "-m",
        "waylore",
        "predict",
        "travel-time",
        "t.parquet",
        "--model",
        "eta",
        "-o",
        "p.parquet",
        "--map",
    ]
    subprocess.run([sys.executable, *command, HELSINKI], cwd=tmp_path, check=True)
    assert_frame_equal(
        pl.read_parquet(tmp_path / "p.parquet"), model.predict(tmp_path / "t.parquet")
    )
    assert {path.suffix for path in (tmp_path / "eta").rglob("*.*")} <= {
        ".json",
        ".safetensors",
        ".txt",
    }


def test_no_answerable_trip_is_not_an_error(model, later):
    single = later.trips.select(np.array([0]), np.array([0, 1]), np.array([0]))
    assert model.predict(single).select("seconds", "status").rows() == [
        (None, "fewer than two fixes")
    ]


def test_two_ends_are_routed_by_learnt_times(tmp_path):
    city = wl.read_city(grid(2, 2, 1000).write(tmp_path / "map.osm.pbf"))
    ways = [[(0, 0), (1000, 0), (1000, 1000)], [(0, 0), (0, 1000), (1000, 1000)]]
    for jammed in (0, 1):
        trips = trips_through(*ways * 60)
        step_s = np.where(np.arange(120) % 2 == jammed, 300, 100)
        start = np.arange(120) * 5000.0
        history = replace(
            trips, time=(start[:, None] + step_s[:, None] * np.arange(3)).ravel(), departure=start
        )
        model = wl.fit("travel-time", history, city, engine="classic")
        seconds = model.predict(trips_through([(0, 0), (1000, 1000)], step_s=None))["seconds"]
        assert seconds[0] == pytest.approx(200, rel=0.15)


def test_segments_that_training_never_saw_get_a_sensible_time(tmp_path):
    city = wl.read_city(grid(8, 8, 200).write(tmp_path / "map.osm.pbf"))
    history = trips_through(*[[(0, 0), (700, 0), (1400, 0)]] * 60, step_s=140)
    model = wl.fit("travel-time", history, city, engine="classic")
    unseen = trips_through([(0, 1400), (700, 1400), (1400, 1400)], step_s=None)
    assert model.predict(unseen)["seconds"][0] == pytest.approx(280, rel=0.1)


def test_lora_and_the_task_token_learn_while_the_language_model_stays_frozen(models):
    trained = models["trajcogn"].members[0].answerer
    pretrained, words = load_backbone(Config(), TRAVEL_TIME_SUFFIX)
    original = {name: weight.clone() for name, weight in pretrained.state_dict().items()}
    for name, weight in trained.network.backbone.state_dict().items():
        if "lora_B" in name:
            assert weight.abs().max() > 0
        elif "lora_A" not in name:
            assert torch.equal(weight, original[name.replace(".base_layer", "")])
    torch.manual_seed(0)
    fresh = TrajCogn(
        Config(), pretrained, words, len(trained.times.known) + 1, trained.scale.shape[1], 2
    )
    assert 0 < (fresh.task_token - trained.network.task_token).abs().max() < 0.05


def test_the_shortcuts_give_what_the_whole_prompt_gives():
    plain, words = load_backbone(Config(), TRAVEL_TIME_SUFFIX)
    network = TrajCogn(Config(), *load_backbone(Config(), TRAVEL_TIME_SUFFIX), 5, 3, 1)
    network.head = network.output = torch.nn.Identity()
    plain.ln_f = network.backbone.ln_f
    batch = Batch(
        torch.tensor([9, 130]),
        torch.randn(2, 4, 3),
        torch.arange(5),
        torch.ones(5),
        torch.arange(8).clamp(max=4),
    )
    with torch.no_grad():
        head = plain.wte(torch.tensor(words.heads)[batch.week_hour])
        ending = torch.stack([network.suffix, network.task_token]).expand(2, -1, -1)
        prompt = torch.cat([head, network.embedder(batch), ending], 1)
        expected = plain(inputs_embeds=prompt).last_hidden_state[:, -1]
        torch.testing.assert_close(network(batch), expected, atol=1e-3, rtol=1e-3)


def test_the_recorded_steps_repeat_a_run_that_the_clock_stopped(monkeypatch):
    def run(deadline, steps):
        weight, target = torch.nn.Parameter(torch.zeros(1)), torch.arange(500.0)
        job = training.Job(
            [weight],
            500,
            lambda rows: (weight - target[rows]).square().mean(),
            lambda: -weight.item(),
        )
        return training.train(job, deadline, steps, 3, lambda: None), weight.item()

    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    steps, weight = run(50, None)
    assert 20 < steps < 50
    assert run(0, steps) == (steps, weight)
