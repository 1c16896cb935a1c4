"""`evaluate` with a user's estimator, a saved model, or their own test trips."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.journeys import labelled_trips
from waylore.cli import main
from waylore.tasks import TASKS
from waylore.workflows.demo.simulator import HELSINKI


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(300)), helsinki)


@pytest.fixture(scope="module")
def early(matched):
    return matched.take(np.arange(200))


@pytest.fixture(scope="module")
def late(matched):
    return matched.take(np.arange(200, 300))


@pytest.fixture(scope="module")
def model(early):
    return wl.fit("travel-time", early, engine="classic")


class Constant(wl.Estimator):
    def __init__(self, **columns):
        self.columns = columns

    def fit(self, training, config):
        self.fitted = True
        return self

    def predict(self, questions):
        return pl.DataFrame({name: [one] * len(questions) for name, one in self.columns.items()})


def mae_s(model, trips, ids):
    table = (
        model.predict(trips)
        .with_columns(actual=trips.duration_s)
        .filter(pl.col("trip_id").is_in(ids.implode()))
    )
    return (table["seconds"] - table["actual"]).abs().mean()


def test_objects_are_copied_and_named_by_their_keys(matched):
    short = Constant(seconds=10.0)
    found = wl.evaluate(
        "travel-time", matched, engine={"short": short, "long": Constant(seconds=9e3)}
    )
    assert not hasattr(short, "fitted")
    actual = found.predictions.filter(engine="short", exam=found.scores[0].exam)["actual_s"]
    assert found.metrics["short"]["mae_s"] == pytest.approx(actual.mean() - 10)
    assert found.metrics["long"]["mae_s"] == pytest.approx(9e3 - actual.mean())
    assert found.best.engine == "short"


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("destination", {"lon": 24.94, "lat": 60.17}),
        ("driver", {"driver": "nobody"}),
        ("anomaly", {"score": 1.0}),
    ],
)
def test_only_the_required_columns_are_needed(task, columns, matched):
    found = wl.evaluate(task, matched, engine=Constant(**columns), sample=10)
    assert np.isfinite(found.metrics["Constant"][found.task.headline])


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda *_: {"seconds": [1]}, "polars frame"),
        (lambda *_: pl.DataFrame({"seconds": [1]}), "1 rows for"),
        (
            lambda _, asked: pl.DataFrame({"minutes": np.ones(len(asked))}),
            "need the columns seconds",
        ),
    ],
)
def test_wrong_predictions_are_explained(predict, message, matched):
    broken = type("Broken", (Constant,), {"predict": predict})
    with pytest.raises(wl.ModelError, match=message):
        wl.evaluate("travel-time", matched, engine=broken())


@pytest.mark.parametrize("seconds", [float("nan"), -1.0])
def test_an_impossible_prediction_is_not_ok(seconds, late):
    fitted = wl.fit("travel-time", late, engine=Constant(seconds=seconds))
    assert fitted.predict(late.take([0, 1]))["status"].to_list() == ["no answer"] * 2


def test_a_fit_that_is_not_one_says_how_to_mend_it(late):
    with pytest.raises(wl.InputError, match=r"pass an object: Constant\(\)"):
        wl.fit("travel-time", late, engine=Constant)
    with pytest.raises(wl.ModelError, match="must return"):
        wl.fit("travel-time", late, engine=type("Mute", (Constant,), {"fit": lambda *_: None})())


def test_an_unregistered_estimator_predicts_but_is_not_saved(matched, tmp_path):
    fitted = wl.fit("travel-time", matched, engine=Constant(seconds=60.0))
    assert set(fitted.predict(matched).filter(status="ok")["seconds"]) == {60}
    with pytest.raises(wl.ModelError, match="register"):
        fitted.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_model_is_scored_as_it_predicts_and_never_on_its_own_trips(model, matched, late):
    found = wl.evaluate(
        "travel-time", matched, engine=model, exam=model.task.protocol_names[0] or None
    )
    assert found.test_rows.min() >= 200
    assert found.left_out["test trips that a model was fitted on"] == sum(
        model.record["trips"].values()
    )
    ids = matched.trips.ids.gather(found.test_rows)
    assert found.metrics == {"classic": found.metrics["classic"]}
    assert found.metrics["classic"]["mae_s"] == pytest.approx(mae_s(model, late, ids))


def test_a_model_with_no_new_trip_to_score_says_so(model, early):
    with pytest.raises(wl.InputError, match="No trip is left to test"):
        wl.evaluate("travel-time", early, engine=model)


def test_a_model_of_another_task_is_refused(model, late):
    with pytest.raises(wl.ModelError, match="not for destination"):
        wl.evaluate("destination", late, engine=model)


def test_own_test_trips_give_the_model_that_fit_gives(model, early, late, matched):
    found = wl.evaluate("travel-time", early, engine=["classic", model], test=matched)
    assert found.trips["train"] == model.record["trips"]["train"]
    assert found.left_out["test trips also among the training trips"] > 150
    assert found.metrics["classic"] == found.metrics["classic (loaded)"]
    assert found.best is found.models["classic"]


@pytest.mark.parametrize("task", TASKS)
def test_predictions_pair_up_and_can_be_written(task, matched, tmp_path):
    trips = labelled_trips(60) if task == "mode" else matched
    found = wl.evaluate(task, trips, engine="classic", sample=12)
    table = found.predictions
    assert set(table["engine"]) == set(found.metrics)
    questions = table.group_by("exam", "question").agg(pl.len(), pl.col("trip_id").n_unique())
    assert set(questions["trip_id"]) == {1}
    assert questions["len"].min() >= 2
    wl.write_table(table, tmp_path / "predictions.csv")


def test_the_command_takes_models_and_test_trips(model, early, late, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("eta")
    for name, trips in (("early", early), ("late", late)):
        trips.fix_table().select("trip_id", "time", "lon", "lat").write_csv(f"{name}.csv")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["evaluate", "travel-time", *line.split(), "--map", str(HELSINKI), "--json"])
        assert stop.value.code == 0
        return json.loads(capsys.readouterr().out)

    alone = run("early.csv late.csv --model eta --predictions rows.csv")
    beside = run("early.csv --test late.csv --model eta")
    assert alone["trips"] == {"test": beside["trips"]["test"]}
    assert list(beside["metrics"])[-1] == "classic"
    assert len(beside["metrics"]) > len(alone["metrics"]) == 1
    rows = pl.read_csv("rows.csv").head(alone["trips"]["test"])
    assert rows["error_s"].mean() == pytest.approx(beside["metrics"]["classic"]["mae_s"])


@pytest.mark.parametrize("task", ["driver", "mode"])
def test_the_input_hash_covers_the_labels(task, matched):
    trips = labelled_trips(40) if task == "mode" else matched.trips
    renamed = replace(trips, table=trips.table.with_columns(pl.col(task).cast(pl.String) + "2"))
    city = None if task == "mode" else matched.city
    first, again, other = (
        wl.fit(task, one, city, engine="classic").record["inputs"]
        for one in (trips, trips, renamed)
    )
    assert first == again
    assert first["train"] != other["train"]


def test_a_score_on_one_trip_shows_no_interval(model, late):
    found = wl.evaluate("travel-time", late, engine=model, exam="driven route")
    alone = replace(found, scores=[one._replace(trips=1) for one in found.scores])
    assert "]" in str(found)
    assert "]" not in str(alone)
