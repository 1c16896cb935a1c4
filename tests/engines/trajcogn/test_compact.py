"""The default preset. The contract that all engines share is tested in test_contract.py."""

import logging
from copy import copy
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import waylore as wl
from tests.journeys import labelled_trips
from waylore._core import ragged
from waylore.engines.trajcogn import ENGINE
from waylore.engines.trajcogn.compact.fixes import WINDOW, FixSequences
from waylore.engines.trajcogn.compact.inputs import as_features
from waylore.engines.trajcogn.compact.neighbours import PrefixIndex, StoredPrefixes, prefix_vectors
from waylore.engines.trajcogn.compact.pretraining import driven
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.tasks import Dataset
from waylore.tasks.recovery import TASK as RECOVERY
from waylore.tasks.recovery import one_fix_in, thinned
from waylore.workflows.demo.simulator import HELSINKI

MAPPED = [task for task in ENGINE.estimators if task != "mode"]


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(400)), helsinki)


@pytest.fixture(scope="module")
def few(matched):
    return matched.take(np.arange(60))


def fit(task, trips, steps=10, pretraining_steps=45, **options):
    lengths = {"steps": steps, "pretraining_steps": pretraining_steps}
    return wl.fit(task, trips, engine="trajcogn", **lengths, **options)


@pytest.fixture(scope="module")
def models(matched):
    return {task: fit(task, matched) for task in MAPPED}


def test_pretraining_teaches_the_destination(models, matched):
    task, error_m = models["destination"].task, []
    asked = task.protocol(Dataset(matched.take(np.arange(360, 400))), 0)
    for model in (models["destination"], fit("destination", matched, 1, 0)):
        estimator = copy(model.pipeline.estimator)
        estimator.facts = estimator.facts | {"near": (0, 0)}  # the encoder's own place
        error_m.append(task.errors(asked, estimator.predict(asked.questions))["error_m"].mean())
    assert error_m[0] < 0.9 * error_m[1]


def test_neighbours_move_a_guess_to_where_trips_stop_only_if_that_helps():
    random = np.random.default_rng(0)
    end = random.choice([0, 3_000, 3_000j], 900).astype(np.complex64)
    guess = end + random.normal(0, 200, (900, 2)) @ [1, 1j]
    zero = np.zeros(900)
    vectors = prefix_vectors(guess, guess, guess, 0j + zero, zero + np.nan, zero + 1_000)
    index = PrefixIndex(StoredPrefixes(vectors[:800], as_features(end[:800]), np.zeros(800, int)))
    near = index.neighbours(vectors[800:])
    error_m = np.abs(near.place(*near.best_settings(end[800:])) - end[800:]).mean()
    assert error_m < 0.7 * np.abs(guess - end)[800:].mean()
    assert near.best_settings(guess[800:]) == (0, 0)


@torch.no_grad()
def test_a_state_depends_on_no_later_fix(models, few):
    encoder = models["destination"].pipeline.estimator.fixes
    trips = few.trips.take(
        np.flatnonzero((few.trips.fix_counts > 9) & (few.trips.fix_counts < WINDOW))
    )
    every = np.arange(len(trips))
    offsets, shown = ragged.spans(trips.offsets[:-1], np.full(len(trips), 6))
    whole, prefixes = (
        encoder.network.encoder(
            FixSequences.whole(encoder.tokens(Dataset(some, few.city))).batch(every)
        )
        for some in (trips, trips.select(every, offsets, shown))
    )
    np.testing.assert_allclose(prefixes, whole[shown], atol=1e-4)


@torch.no_grad()
def test_an_exit_is_chosen_among_those_that_exist_without_seeing_the_route_ahead(models, few):
    encoder = models["anomaly"].pipeline.estimator.routes
    examples = driven(Dataset(few.take(np.flatnonzero(few.whole)[:1])), encoder.space, False)
    segment = examples.routes.segment.copy()
    segment[6:] = segment[6:][::-1]
    other = replace(examples, routes=replace(examples.routes, segment=segment))
    nats = []
    for route in (examples, other):
        batch = route.route_batch(np.arange(1))
        nats.append(
            encoder.network.surprisal(
                route, batch, encoder.network.encoder(batch.tokens), batch.has_next
            )
        )
    np.testing.assert_allclose(nats[0][:5], nats[1][:5], atol=1e-5)
    assert 0 < nats[0].mean() < np.log(3)


@pytest.mark.parametrize("task", MAPPED)
def test_odd_trips_are_answered_and_embedded(task, models, few, helsinki):
    trips = few.trips.take(np.flatnonzero(few.whole)[:1])
    dense = np.linspace(trips.time[0], trips.time[-1], 500)
    lon, lat = (np.interp(dense, trips.time, axis) for axis in (trips.lon, trips.lat))
    frame = pl.DataFrame({"trip_id": "long", "time": dense, "lon": lon, "lat": lat})
    frame = pl.concat([frame, frame[[0, 150]].with_columns(trip_id=pl.lit("short"))])
    options = {"destination": {"horizon": "any"}, "similar": {"among": few}}.get(task, {})
    assert models[task].predict(frame, helsinki, **options)["status"][0] == "ok"
    vectors = models[task].embed(frame, helsinki).drop("trip_id", "status").to_numpy()
    assert np.isfinite(vectors).all()
    assert not np.allclose(*vectors)
    untimed = replace(trips, time=trips.time * np.nan, departure=trips.departure * np.nan)
    one_fix = trips.select(np.arange(1), np.arange(2), np.arange(1))
    off_road = replace(trips, lon=trips.lon + 0.04)
    for odd in (untimed, one_fix, off_road):
        answer = models[task].predict(wl.Trips.join([trips, odd]), helsinki, **options)
        numbers = answer.filter(status="ok").select(pl.selectors.float())
        assert not any(column.is_nan().any() for column in numbers)


def test_an_answer_does_not_depend_on_the_crop(models, few):
    trip = few.trips.take(np.flatnonzero(few.whole)[:1])
    crop = wl.read_city(HELSINKI, around=trip)
    for task, column in {"travel-time": "seconds", "destination": "lon"}.items():
        whole, cropped = (models[task].predict(trip, city)[column][0] for city in (few.city, crop))
        assert cropped == pytest.approx(whole, rel=1e-6)


def test_a_copy_is_the_most_similar_trip_and_the_distance_is_symmetric(models, few):
    found = models["similar"].predict(few.take(np.arange(10)), among=few, top=1)
    assert found["match_id"].equals(found["trip_id"], check_names=False)
    assert found["score"].min() > 0.97
    one, other = (few.take(np.array([row])) for row in (1, 2))
    scores = [
        models["similar"].predict(a, among=b)["score"][0] for a, b in ((one, other), (other, one))
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_a_displaced_stretch_is_flagged_and_located(models, few, helsinki):
    trips = few.trips.take(np.flatnonzero(few.trips.fix_counts > 15)[:1])
    lon = trips.lon.copy()
    lon[8:11] += 0.02
    plain, odd = (
        models["anomaly"].predict(some, helsinki).row(0, named=True)
        for some in (trips, replace(trips, lon=lon))
    )
    assert odd["score"] > max(plain["score"], 1)
    assert odd["reason"].startswith("GPS fault")
    assert 5 <= odd["first_fix"] <= 9 <= odd["last_fix"] <= 13


def test_recovery_learns_where_in_a_gap_vehicles_wait(matched, simulation):
    estimator = fit("recovery", matched, 150).pipeline.estimator
    asked = RECOVERY.protocol(Dataset(simulation.trips.take(np.arange(400, 800)), matched.city), 0)
    learnt = estimator.predict(asked.questions)
    estimator.head = estimator.new_head().eval()  # which leaves the fleet's paces as they are
    error_m = [
        RECOVERY.metrics(RECOVERY.errors(asked, found))["mean_error_m"]
        for found in (learnt, estimator.predict(asked.questions))
    ]
    assert error_m[0] < error_m[1]


def test_recovered_positions_follow_the_route_whichever_times_are_asked(models, few):
    model, trips = models["recovery"], thinned(few.trips, one_fix_in(few.trips, 120))
    fine, coarse = (model.predict(trips, every_s=every_s) for every_s in (2, 30))
    shared = fine.join(coarse, on=["trip_id", "time"], how="semi", maintain_order="left")
    assert_frame_equal(shared, coarse)
    rows = wl.match(trips, few.city, model=model).traversal_table()
    for (trip,), positions in fine.filter(status="ok").group_by("trip_id"):
        route = iter(rows.filter(trip_id=trip)["segment_id"])
        assert all(one in route for one in positions["segment_id"].rle().struct.field("value"))


def test_recovery_is_answered_under_any_preset_and_with_no_whole_route(few, tmp_path, caplog):
    trips = few.trips
    left = np.repeat(trips.offsets[1:], trips.fix_counts) - np.arange(len(trips.lat))
    broken = wl.match(replace(trips, lat=trips.lat + 0.004 * (8 - left).clip(0)), few.city)
    fit("recovery", broken, preset="paper").save(tmp_path / "model")
    assert "Only the compact preset answers recovery" in caplog.text
    model = wl.load(tmp_path / "model")
    assert "ok" in model.predict(few)["status"]
    with pytest.raises(wl.ModelError, match="no encoder"):
        model.embed(few)


def test_mode_is_learnt_with_no_map_and_holds_anywhere():
    model, others = fit("mode", labelled_trips(60), 70, 0), labelled_trips(20, seed=1, every_s=1)
    found = model.predict(replace(others, lon=others.lon + 100))
    assert (found["mode"] == others.table["mode"]).mean() >= 0.9


def test_tasks_share_one_pretraining(few, caplog):
    with caplog.at_level(logging.INFO, "waylore"):
        for task in ("destination", "driver", "anomaly"):
            fit(task, few, 1, 1)
    assert caplog.text.count("Starting from an earlier pretraining") == 2


def test_init_keeps_places_only_in_the_same_city(few, tmp_path):
    def weights(trips, **options):
        model = fit("mode" if trips is legs else "destination", trips, 1, 0, **options)
        return model.pipeline.estimator.fixes

    source, legs = fit("destination", few, 1, 30), labelled_trips(30)
    source.save(tmp_path / "model")
    models = [weights(trips, init=tmp_path / "model") for trips in (few, legs)]
    keys = source.pipeline.estimator.fixes.vocabulary.keys
    given = source.pipeline.estimator.fixes.network.encoder
    same, anywhere = (model.network.encoder for model in models)
    for found in (same, anywhere):
        np.testing.assert_allclose(
            *(one.token.weight.detach() for one in (found, given)), atol=1e-3
        )
    kept = same.table.detach().numpy()[models[0].vocabulary.rows(keys)]
    np.testing.assert_allclose(kept, given.table.detach()[1:], atol=1e-3)
    assert given.place.weight.abs().max() > 1e-3 > anywhere.place.weight.abs().max()


def test_trips_that_a_starting_model_has_seen_are_not_scored(few, tmp_path):
    fit("driver", few, 1, 1).save(tmp_path / "first")
    options = {"engine": "trajcogn", "steps": 1, "pretraining_steps": 0}
    with pytest.raises(wl.InputError, match="that the starting model was fitted on"):
        wl.evaluate("driver", few, init=tmp_path / "first", **options)
    half = few.take(np.arange(len(few) // 2))
    second = wl.fit("driver", half, init=tmp_path / "first", **options)
    with pytest.raises(wl.InputError, match="that a model was fitted on"):
        wl.evaluate("driver", few, engine=second)


def test_options_choose_the_preset_or_are_refused(few, tmp_path):
    assert TrajCognConfig(without=("pretraining",)).chosen_preset == "compact"
    assert TrajCognConfig(without=("pois",)).chosen_preset == "fast"
    wl.fit("driver", few, engine="classic").save(tmp_path / "trees")
    with pytest.raises(wl.ModelError, match="`init=` takes a model"):
        fit("driver", few, init=tmp_path / "trees")
    with pytest.raises(wl.InputError, match="`backbone=` is for"):
        fit("driver", few, preset="compact", backbone="gpt2")
    with pytest.raises(wl.InputError, match="`init=` is for"):
        fit("driver", few, preset="paper", init=tmp_path)


def test_auto_does_not_train_on_few_trips_unless_asked_and_marks_a_short_run(few, caplog):
    with caplog.at_level(logging.INFO, "waylore"):
        assert "trajcogn" not in wl.evaluate("driver", few).models
    assert "seldom gains on under 5,000" in caplog.text
    found = wl.evaluate("driver", few, steps=1)
    assert found.as_dict()["caveats"] == {"trajcogn": "hardly trained (4 steps)"}
    assert "trajcogn, hardly trained (4 steps)" in repr(found)
    for use in (found.models["trajcogn"].predict, found.models["trajcogn"].embed):
        caplog.clear()
        use(few)
        assert "This trajcogn model is hardly trained (4 steps)." in caplog.text
