"""A task and an engine are each added by one module and one registration."""

import json

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests import toy_engine, toy_task
from tests.manual.pages import blocks
from waylore.cli import main
from waylore.engines import Engine, register_engine
from waylore.engines.registry import ENGINES
from waylore.tasks import TASKS, register_task


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(200)), helsinki)


@pytest.fixture(autouse=True)
def _registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks, engines = set(TASKS), set(ENGINES)
    register_task(toy_task.Reach())
    register_engine(toy_engine.ENGINE)
    yield
    for registry, before in ((TASKS, tasks), (ENGINES, engines)):
        for name in set(registry) - before:
            del registry[name]


def test_the_commands_take_them_with_their_options(matched, capsys):
    matched.fix_table().select("trip_id", "time", "lon", "lat").write_csv("trips.csv")

    def reach(fit, predict):
        main_ok(f"fit reach trips.csv --engine ratio -o model {fit}")
        main_ok(f"predict reach trips.csv --model model -o out.parquet {predict}")
        return pl.read_parquet("out.parquet")["reach"].to_numpy()

    np.testing.assert_allclose(reach("--stretch 2", "--in-km"), reach("", "") / 500)
    capsys.readouterr()
    main_ok("evaluate reach trips.csv --engine ratio --json")
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert metrics["ratio"]["mae_m"] < metrics["staying put"]["mae_m"]


def main_ok(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 0


def test_analyze_scores_saves_and_reports_them(matched, tmp_path):
    found = wl.analyze(matched, output="out", engine="ratio")
    assert list(found.metrics) == ["travel-time", "reach"]
    assert "none of the engines" in found.skipped["driver"]
    expected = wl.load("out/models/reach").predict(matched)["reach"]
    assert found.trips["expected_reach"].to_list() == expected.to_list()
    assert "reach scores" in (tmp_path / "out" / "report.html").read_text()


def test_an_engine_that_joins_auto_is_tried(matched):
    register_engine(
        Engine(
            "joiner", {"travel-time": toy_engine.TimeRatio}, toy_engine.RatioConfig, joins_auto=True
        )
    )
    found = wl.evaluate("travel-time", matched, budget=0)
    assert list(found.metrics) == ["mean speed", "classic", "joiner", "auto"]
    validation = {name: model.record["scores"]["mae_s"] for name, model in found.models.items()}
    assert validation["auto"] == min(validation.values())


def test_a_model_of_an_unknown_engine_or_task_says_what_to_register(matched):
    wl.fit("reach", matched, engine="ratio").save("model")
    del ENGINES["ratio"]
    with pytest.raises(wl.ModelError, match=r"engine 'ratio'\. Register"):
        wl.load("model")
    del TASKS["reach"]
    with pytest.raises(wl.ModelError, match=r"task 'reach'\. Register"):
        wl.load("model")


@pytest.mark.parametrize("name", ["classic", "auto", "../up"])
def test_a_taken_or_unsafe_name_is_refused(name):
    with pytest.raises(wl.InputError):
        register_engine(Engine(name, {}))


def test_the_page_on_extending_runs(matched, capsys):
    names = {"trips": matched}
    for kind, text in blocks("docs/extending.md"):
        if kind == "python":
            exec(text, names)
    assert "classic is ahead by" in capsys.readouterr().out
    plain, saved = (
        model.predict(matched)["seconds"] for model in (names["model"], wl.load("pace-model"))
    )
    assert saved.to_list() == pytest.approx((1.1 * plain).to_list())
