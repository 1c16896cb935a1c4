"""Every engine, for every task that it answers, through the same checks."""

import json

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from tests import toy_engine
from tests.asking import at, sensible
from tests.backbones import narrow_backbone
from tests.chat_server import ChatServer
from tests.journeys import labelled_trips
from waylore._core.options import option_fields
from waylore.engines.registry import ENGINES
from waylore.tasks import TASKS

EVERY = [*ENGINES.values(), toy_engine.ENGINE]
PAIRS = [(engine, task) for engine in EVERY for task in TASKS if task in engine.estimators]


@pytest.fixture(scope="module")
def server():
    with ChatServer(sensible) as running:
        yield running


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips.take(np.arange(90)), helsinki)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return narrow_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.mark.parametrize(("engine", "task"), PAIRS, ids=lambda one: getattr(one, "name", one))
def test_the_contract(engine, task, matched, server, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, engine.name, engine)
    takes = option_fields(engine.config)
    to_predict = {
        name: one for name, one in (at(server) | {"max_pictures": 0}).items() if name in takes
    }
    quick = {"steps": 2, "pretraining_steps": 0, "rounds": 0, "examples": 4}
    to_fit = to_predict | {name: one for name, one in quick.items() if name in takes}
    trips = labelled_trips(40) if task == "mode" else matched
    city, asked = getattr(trips, "city", None), {"among": trips} if task == "similar" else {}

    def answers(model, rows):
        table = model.predict(trips.take(np.array(rows, int)), city, **asked)
        return table.drop("latency_s", strict=False)

    def assert_same(first, second):
        assert_frame_equal(first, second, rel_tol=1e-4, abs_tol=1e-4)

    model = wl.fit(task, trips, engine=engine.name, **to_fit)
    assert isinstance(model.pipeline.estimator, wl.Estimator)
    assert np.isfinite(model.record["scores"][model.task.headline])
    whole = answers(model, range(6))
    assert whole["trip_id"].unique(maintain_order=True).len() == 6
    assert "ok" in whole["status"]
    # An answer depends on its own row alone, and no rows give the same columns.
    assert_same(
        answers(model, [3]), whole.filter(trip_id=whole["trip_id"].unique(maintain_order=True)[3])
    )
    assert answers(model, []).columns == whole.columns
    # The same seed gives the same model, and a saved model the same answers, with no pickle.
    assert_same(answers(wl.fit(task, trips, engine=engine.name, **to_fit), range(6)), whole)
    model.save(tmp_path / "model")
    assert_same(answers(wl.load(tmp_path / "model", **to_predict), range(6)), whole)
    files = json.loads((tmp_path / "model" / "manifest.json").read_text())["files"]
    assert not [name for name in files if name.endswith((".pkl", ".pt", ".bin", ".npy"))]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_refuses_the_options_of_others(engine, matched):
    own = option_fields(ENGINES[engine].config)
    for name, value in {"preset": "paper", "steps": 5, "theta": 50}.items():
        if name not in own:
            with pytest.raises(wl.InputError, match=f"`{name}=` is for the"):
                wl.fit("travel-time", matched, engine=engine, **{name: value})
    with pytest.raises(TypeError, match="no option 'colour'"):
        wl.fit("travel-time", matched, engine=engine, colour="red")


def test_each_engine_takes_its_own_parts_to_leave_out(matched, server, backbone):
    options = {"backbone": backbone, "steps": 1, "sample": 1, **at(server)}
    engines = ["trajcogn", "trajmllm"]
    found = wl.evaluate(
        "travel-time", matched, engine=engines, without=["image", "pois"], **options
    )
    assert found.models["trajcogn"].pipeline.estimator.settings()["without"] == ("pois",)
    assert found.models["trajmllm"].pipeline.chat.builder.settings.without == ("image",)
    with pytest.raises(wl.InputError, match="not 'wheels'"):
        wl.evaluate("travel-time", matched, engine=engines, without="wheels", **options)
