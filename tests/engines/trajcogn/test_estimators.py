"""Fitting, resuming, saving and predicting with trajcogn, for every task."""

import logging
import shutil
import time
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file

import waylore as wl
from tests.backbones import narrow_backbone
from tests.journeys import labelled_trips
from waylore._core.geometry import distance_m
from waylore._io.cache import cache_folder
from waylore.cli import main
from waylore.engines.trajcogn import ENGINE
from waylore.engines.trajcogn.config import PARTS, Hyperparameters
from waylore.engines.trajcogn.presets import COMPACT_ONLY
from waylore.engines.trajcogn.training import StoppingRule, Trainer, TrainingObjective
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task
from waylore.workflows.demo.simulator import HELSINKI

MAPPED = [task for task in ENGINE.estimators if task not in ("mode", *COMPACT_ONLY)]
ROUNDING_M = 5


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return narrow_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(400)), helsinki)


@pytest.fixture(scope="module")
def few(matched):
    return matched.take(np.arange(80))


@pytest.fixture(scope="module")
def fit(small):
    def fit(task, trips, **options):
        return wl.fit(task, trips, **{"engine": "trajcogn", "backbone": small} | options)

    return fit


@pytest.fixture(scope="module")
def models(matched, fit):
    return {task: fit(task, matched, steps=25, pretraining_steps=3) for task in MAPPED}


def metres_apart(first, second):
    return distance_m(
        *(each[axis].to_numpy() for each in (first, second) for axis in ("lon", "lat"))
    )


def assert_close(first, second):
    """Equal but for rounding, which in bfloat16 depends on the batch."""
    if "lon" in first.columns:
        assert metres_apart(first, second).max() < ROUNDING_M
    for one, other in zip(first, second, strict=True):
        if one.dtype.is_float() and one.name not in ("lon", "lat"):
            np.testing.assert_allclose(one.to_numpy(), other.to_numpy(), rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("task", MAPPED)
def test_a_saved_model_answers_as_before_and_as_for_a_trip_alone(task, models, few, tmp_path):
    options = {"among": few} if task == "similar" else {}
    answers = models[task].predict(few, **options)
    assert (answers["status"] == "ok").mean() > 0.8
    models[task].save(tmp_path / "model")
    loaded = wl.load(tmp_path / "model")
    assert loaded.predict(few, **options).equals(answers)
    alone = loaded.predict(few.take(np.array([7])), **options)
    assert_close(alone, answers.filter(pl.col("trip_id") == few.trips.ids[7]))
    assert loaded.predict(few.take(np.arange(0)), **options).is_empty()


def test_a_wrong_destination_model_exceeds_the_rounding_bound(models, few, fit, matched):
    wrong = fit("destination", matched, steps=25, pretraining_steps=3, seed=1)
    apart_m = metres_apart(models["destination"].predict(few), wrong.predict(few))
    assert np.nanmedian(apart_m) > 2 * ROUNDING_M


@pytest.mark.parametrize("task", MAPPED)
def test_very_long_and_very_short_trips_are_answered_and_embedded(task, models, few, helsinki):
    trips = few.trips.take(np.flatnonzero(few.whole)[:1])
    dense = np.linspace(trips.time[0], trips.time[-1], 3000)
    lon, lat = (np.interp(dense, trips.time, axis) for axis in (trips.lon, trips.lat))
    frame = pl.DataFrame({"trip_id": "long", "time": dense, "lon": lon, "lat": lat})
    frame = pl.concat([frame, frame[[0, 900]].with_columns(trip_id=pl.lit("short"))])
    statuses = models[task].predict(frame, helsinki)["status"].to_list()
    assert statuses.count("ok") == 2 - statuses.count("not at the model's sampling rate")
    vectors = models[task].embed(frame, helsinki).drop("trip_id", "status").to_numpy()
    assert np.isfinite(vectors).all()
    assert not np.allclose(*vectors)


def test_training_improves_on_the_initial_weights(models, matched, fit):
    for task in ("destination", "driver"):
        sign, metric = (1 if task == "driver" else -1), find_task(task).headline
        untrained = fit(task, matched, steps=1, pretraining_steps=3).record["scores"][metric]
        assert sign * models[task].record["scores"][metric] > sign * untrained


def test_a_displaced_stretch_is_flagged_and_located(models, few, helsinki):
    trips = few.trips.take(np.flatnonzero(few.trips.fix_counts > 15)[:1])
    lon = trips.lon.copy()
    lon[8:11] += 0.02
    plain, odd = (
        models["anomaly"].predict(some, helsinki).row(0, named=True)
        for some in (trips, replace(trips, lon=lon))
    )
    assert odd["score"] > max(plain["score"], 1)
    assert odd["reason"] != "ordinary"
    assert 6 <= odd["first_fix"] <= 9 < odd["last_fix"] <= 13


@torch.no_grad()
def test_anomaly_cannot_see_the_point_that_it_predicts(models, few):
    model = models["anomaly"].pipeline.estimator
    examples = model.examples(Dataset(few), np.array([3]))
    channels = examples.points.channels.copy()
    channels[-2, 2:] += 1
    changed = examples._replace(points=examples.points._replace(channels=channels))
    before, after = (
        model.network(model.prompts(some).batch(np.arange(1), [model.prompt_format])).hidden
        for some in (examples, changed)
    )
    assert before[:-1].equal(after[:-1])
    assert not before[-1].equal(after[-1])


def test_a_run_that_diverges_is_an_error():
    weight = torch.nn.Parameter(torch.ones(1))
    objective = TrainingObjective(
        [weight], 10, lambda _: weight.sum() * torch.nan, 1, lambda _: torch.zeros(())
    )
    with pytest.raises(wl.WayloreError, match="diverged"):
        list(Trainer(objective, Hyperparameters(), 0).train(StoppingRule(0, 0, steps=5)))


def test_embeddings_are_what_similar_ranks_by(models, few, tmp_path):
    models["similar"].save(tmp_path / "model")
    few.fix_table().select("trip_id", "time", "lon", "lat").write_parquet(tmp_path / "t.parquet")
    words = ["embed", tmp_path / "t.parquet", "--map", HELSINKI, "--model", tmp_path / "model"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "-o", str(tmp_path / "vectors.csv")])
    table = pl.read_csv(tmp_path / "vectors.csv")
    vectors = table.select(pl.col(r"^e\d+$")).to_numpy()
    similarity = 1 / (1 + np.linalg.norm(vectors[:, None] - vectors, axis=2)) - np.eye(len(vectors))
    best = models["similar"].predict(few, top=1)
    assert best["trip_id"].to_list() == table["trip_id"].to_list()
    np.testing.assert_allclose(best["score"], similarity.max(axis=1), atol=1e-3)
    with pytest.raises(wl.InputError, match="The classic engine gives no embeddings"):
        wl.unfitted("similar").embed(few)


def test_similar_can_do_without_its_map_but_not_in_another_place(models, few):
    unmapped = replace(models["similar"], city=None)
    assert set(unmapped.predict(few.trips)["status"]) == {"ok"}
    with pytest.raises(wl.ModelError, match="another place"):
        unmapped.predict(replace(few.trips, lon=few.trips.lon - 20))


def test_mode_is_learnt_with_no_map_and_holds_anywhere(fit):
    model = fit("mode", labelled_trips(100), steps=40)
    others = labelled_trips(20, seed=1, every_s=1)
    found = model.predict(replace(others, lon=others.lon + 100))
    assert (found["mode"] == others.table["mode"]).mean() >= 0.9


def test_the_paper_preset_searches_by_the_pretrained_embedding(few, fit):
    model = fit("similar", few, preset="paper", steps=2)
    assert model.pipeline.estimator.steps == {"pretraining_steps": 2, "steps": 0}
    assert model.embed(few).drop("trip_id", "status", "simulated").width == 32


def test_every_part_that_is_left_out_changes_the_answers(few, fit):
    def answers(*parts):
        model = fit("destination", few, steps=3, pretraining_steps=2, without=parts)
        return tuple(model.embed(few)["e0"])

    parts = [part for part in PARTS if part != "contrast"]
    assert len({answers(), *map(answers, parts)}) == len(parts) + 1
    with pytest.raises(wl.InputError, match="'wings'"):
        answers("wings")


def test_tasks_share_one_pretraining_that_saw_no_held_out_trip(matched, fit, caplog):
    data, common = Dataset(matched), []
    for task in MAPPED:
        training, test, _, _ = split_trips(find_task(task), data, 0.1, 0)
        common.append(set(training.common().trips.ids))
        assert common[-1].isdisjoint([*training.validation.trips.ids, *test.trips.ids])
    assert all(ids == common[0] for ids in common)
    with caplog.at_level(logging.INFO, "waylore"):
        for task, trips in (("driver", matched), ("anomaly", matched.take(np.arange(300)))) * 2:
            fit(task, trips, steps=1, pretraining_steps=1)
        fit("destination", matched, steps=1, pretraining_steps=1)
    assert caplog.text.count("Starting from an earlier pretraining") == 3


def test_the_recorded_steps_repeat_a_run_that_the_clock_stopped(monkeypatch):
    def run(rule):
        weight, target = torch.nn.Parameter(torch.zeros(1)), torch.arange(5000.0)
        objective = TrainingObjective(
            [weight],
            5000,
            lambda rows: (weight - target[rows]).square().mean(),
            1,
            lambda _: -weight.sum(),
        )
        trainer = Trainer(objective, Hyperparameters(), 3)
        list(trainer.train(rule))
        return trainer.step, weight.item()

    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    steps, weight = run(StoppingRule(0, 100))
    assert 40 < steps < 50
    assert run(StoppingRule(0, 0, steps)) == (steps, weight)


def test_an_interrupted_fit_resumes_and_ends_as_if_it_had_not_been(few, fit, monkeypatch):
    def learn(trainer, rows):
        seen.append(trainer.step)
        if seen == list(range(23)):
            raise KeyboardInterrupt
        real(trainer, rows)

    whole, real, seen = fit("travel-time", few, steps=24), Trainer._train_step, []
    monkeypatch.setattr(Trainer, "_train_step", learn)
    monkeypatch.setattr("waylore.engines.trajcogn.training.CHECKPOINT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        fit("travel-time", few, steps=24)
    assert fit("travel-time", few, steps=24).predict(few).equals(whole.predict(few))
    assert seen[23:] == [22, 23]
    assert not list((cache_folder() / "training").iterdir())


def test_a_backbone_in_a_folder_is_found_again_and_must_not_change(
    few, fit, small, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small, "own")
    model = fit("travel-time", few, steps=2, backbone="own")
    model.save("eta")
    monkeypatch.chdir(tmp_path.parent)
    assert wl.load(tmp_path / "eta").predict(few).equals(model.predict(few))

    weights = load_file(tmp_path / "own" / "model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "own" / "model.safetensors")
    with pytest.raises(wl.ModelError, match="other weights"):
        wl.load(tmp_path / "eta")
    shutil.rmtree(tmp_path / "own")
    with pytest.raises(wl.InputError, match="No language model in"):
        wl.load(tmp_path / "eta")
