import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.maps import grid, trips_through
from waylore.engines import Config
from waylore.engines.trajcogn import backbone


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="module")
def model(matched):
    return wl.fit("travel-time", matched, engine="classic")


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "eta")
    return tmp_path / "eta"


def test_the_manifest_says_how_the_model_was_made(saved, helsinki):
    manifest = json.loads((saved / "manifest.json").read_text())
    expected = {"format_version": 2, "task": "travel-time", "engine": "classic", "seed": 0}
    assert manifest.items() >= (expected | {"map_fingerprint": helsinki.fingerprint}).items()
    assert manifest["trips"]["train"] / manifest["trips"]["validation"] == pytest.approx(9, abs=0.1)
    assert manifest["scores"]["mae_s"] > 0


@pytest.mark.parametrize("name", ["manifest.json", "classic/middle.txt", "segments.safetensors"])
def test_a_damaged_model_is_refused_by_name(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:100])
    with pytest.raises(wl.ModelError, match=name):
        wl.load(saved)


def test_a_model_replaces_only_one_for_its_own_task(model, matched, saved):
    with pytest.raises(wl.OutputError, match="holds a model for travel-time"):
        wl.fit("similar", matched, engine="classic").save(saved)
    assert wl.load(saved).task.name == "travel-time"
    (saved / "manifest.json").write_text("{")
    model.save(saved)
    assert wl.load(saved).task.name == "travel-time"


def test_a_newer_format_asks_for_an_upgrade(saved):
    (saved / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(wl.ModelError, match="Upgrade"):
        wl.load(saved)


def test_a_model_of_another_place_says_so(saved, tmp_path):
    with pytest.raises(wl.ModelError, match="another place"):
        wl.load(saved).predict(trips_through([(0, 0), (300, 0)]), grid().write(tmp_path / "m.pbf"))


def test_a_stray_trip_among_local_ones_gets_no_answer(model, matched):
    local = matched.trips.take(np.arange(2))
    table = model.predict(wl.Trips.join([local, replace(local, lon=local.lon + 1)]))
    assert table["status"].to_list() == ["ok", "ok", *["outside the model's area"] * 2]
    assert table["seconds"].is_null().to_list() == [False, False, True, True]


def test_auto_is_never_worse_than_classic_on_validation_data(matched, tmp_path):
    evaluation = wl.evaluate("travel-time", matched, steps=20)
    scores = {name: model.record["scores"]["mae_s"] for name, model in evaluation.models.items()}
    assert scores["auto"] <= min(scores["classic"], scores["trajcogn"])
    assert list(evaluation.metrics) == ["mean speed", "classic", "trajcogn", "auto"]
    for score in evaluation.scores:
        assert score.intervals["mae_s"][0] < score.metrics["mae_s"] < score.intervals["mae_s"][1]

    members = [
        evaluation.models[name].pipeline.members[0]._replace(weight=0.5)
        for name in ("classic", "trajcogn")
    ]
    wl.Model(replace(evaluation.best.pipeline, members=tuple(members))).save(tmp_path / "blend")
    few = matched.take(np.arange(5))
    apart = [evaluation.models[name].predict(few)["seconds"] for name in ("classic", "trajcogn")]
    blended = wl.load(tmp_path / "blend").predict(few)["seconds"]
    assert blended.to_list() == pytest.approx(((apart[0] + apart[1]) / 2).to_list())


def test_test_trips_have_no_say_in_the_model(matched):
    before = wl.evaluate("travel-time", matched, engine="classic")
    trips, late = matched.trips, np.isin(np.arange(len(matched)), before.test_rows)
    start = np.repeat(trips.departure, trips.fix_counts)
    time = np.where(
        np.repeat(late, trips.fix_counts), start + 1.5 * (trips.time - start), trips.time
    )
    after = wl.evaluate("travel-time", replace(trips, time=time), matched.city, engine="classic")
    assert after.metrics["classic"]["mae_s"] > 2 * before.metrics["classic"]["mae_s"]
    assert after.best.predict(matched).equals(before.best.predict(matched))


def test_auto_goes_on_without_a_language_model(matched, monkeypatch, caplog):
    def offline(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(backbone.AutoConfig, "from_pretrained", offline)
    with caplog.at_level(logging.WARNING):
        assert wl.fit("travel-time", matched, preset="fast").engine == "classic"
    assert "could not be downloaded" in caplog.text
    with pytest.raises(wl.UnavailableError):
        wl.fit("travel-time", matched, engine="trajcogn", preset="fast")


def test_a_missing_extra_is_named(matched, monkeypatch):
    monkeypatch.setattr("waylore.engines.base.find_spec", lambda name: None)
    assert wl.fit("travel-time", matched, steps=1).engine == "classic"
    with pytest.raises(wl.UnavailableError, match="neural"):
        wl.fit("travel-time", matched, engine="trajcogn")


@pytest.mark.parametrize(
    ("budget", "seconds"), [("90s", 90), ("1.5m", 90), ("1h 30min", 5400), (7, 7)]
)
def test_budgets(budget, seconds):
    assert Config(budget).budget_s == seconds


def test_the_known_share_is_told_unless_it_is_all(matched, caplog):
    early = matched.take(np.argsort(matched.trips.departure)[:80])
    small = wl.fit("destination", early, engine="classic")
    with caplog.at_level(logging.INFO, "waylore"):
        small.predict(early.take(np.arange(20)))
        assert "knows" not in caplog.text
        small.predict(matched)
        assert "knows" in caplog.text


def test_hours_are_counted_in_each_trips_zone(saved, matched):
    model, local = wl.load(saved), matched.trips.take(np.arange(20))
    among_strangers = replace(local, timezone="Asia/Tokyo", zones=pl.Series([local.timezone] * 20))
    assert model.predict(among_strangers, matched.city).equals(model.predict(local, matched.city))


def test_a_model_of_no_place_answers_beyond_its_map(matched):
    local = matched.trips.take(np.arange(3))
    search = wl.fit("similar", matched.take(np.arange(40)), engine="classic")
    assert set(search.predict(replace(local, lon=local.lon + 1))["status"]) == {"ok"}


def test_queries_are_matched_like_the_trips_they_search(matched):
    search, among = wl.unfitted("similar"), matched.take(np.arange(40))
    queries = among.trips.take(np.arange(3))
    expected = search.predict(queries, matched.city, among=among)
    assert search.predict(queries, among=among).equals(expected)


def test_analyze_hides_no_failure_behind_a_skip(matched, monkeypatch, tmp_path):
    def fail(*_):
        raise wl.InputError("a real failure")

    monkeypatch.setattr("waylore.evaluation.run.fit_engines", fail)
    with pytest.raises(wl.InputError, match="a real failure"):
        wl.analyze(matched.take(np.arange(80)), output=tmp_path / "out", engine="classic")
    assert not list(tmp_path.iterdir())


def test_jobs_caps_the_threads_of_fitting_and_predicting(matched, monkeypatch):
    sizes = []

    def pool(threads, **options):
        sizes.append(threads)
        return ThreadPoolExecutor(threads, **options)

    monkeypatch.setattr("waylore._core.threads.ThreadPoolExecutor", pool)
    monkeypatch.setattr("waylore.engines.classic.driver._BATCH_PAIRS", 500)
    wl.fit("driver", matched, engine="classic", jobs=1).predict(matched, jobs=1)
    wl.evaluate("driver", matched, engine="classic", jobs=1)
    assert not sizes
    wl.fit("driver", matched, engine="classic", jobs=3).predict(matched, jobs=3)
    assert max(sizes) == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda matched: wl.match(matched.trips, 42),
        lambda matched: wl.match(matched.trips, matched.city, jobs="2"),
        lambda matched: wl.read_city("map.osm.pbf", around="Porto"),
        lambda matched: wl.fit("driver", matched, budget=None),
        lambda matched: wl.fit("driver", matched, steps="5"),
        lambda matched: wl.analyze(matched, output=None),
        lambda matched: wl.write_table(matched.route_table(), 42),
        lambda _: wl.load(42),
    ],
)
def test_an_argument_of_the_wrong_kind_is_an_input_error(matched, call):
    with pytest.raises(wl.InputError):
        call(matched)


def test_a_few_trips_are_fitted_on_one_thread(model):
    assert "[num_threads: 1]" in model.pipeline.estimator.legs.trees[0].median.text
