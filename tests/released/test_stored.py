"""What users stored with 0.1.0 still opens, and gives the same answers."""

import logging
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

import waylore as wl
from tests.chat_server import error
from tests.released import cases

pytestmark = pytest.mark.usefixtures("stored")

MODELS = [f"{engine}-{task}" for engine in ("classic", "trajcogn") for task in cases.TASKS]
METRES_PER_DEGREE = {"lon": 55_300, "lat": 111_400}  # in Helsinki


def assert_same(table, answer):
    """Columns may have been added. The tolerances allow for float32 on another CPU."""
    expected = pl.read_parquet(f"answers/{answer}.parquet")
    assert set(expected.columns) <= set(table.columns)
    for column in expected:
        found, scale = table[column.name], METRES_PER_DEGREE.get(column.name.split("_")[-1])
        if not column.dtype.is_float():
            assert_series_equal(found, column, check_dtypes=False, check_exact=True)
            continue
        tolerance = {"rtol": 0, "atol": 0.5 / scale} if scale else {"rtol": 2e-4, "atol": 1e-4}
        np.testing.assert_allclose(found, column, **tolerance, err_msg=f"{answer}: {column.name}")


def assert_all_same(tables, model):
    assert set(tables) == {path.stem for path in Path("answers/models", model).iterdir()}
    for form, table in tables.items():
        assert_same(table, f"models/{model}/{form}")


def skip_if_drawn_differently(name):
    """A request's key holds a hash of its pictures, whose bytes depend on Pillow's version."""
    used = Path("pillow.txt").read_text()
    if name.endswith("pictures") and version("pillow") != used:
        pytest.skip(f"The stored requests were drawn by Pillow {used}.")


@pytest.fixture
def server():
    """It refuses every request, so that a miss cannot enter the cache."""
    with cases.serving(lambda call: error(400, "This request is not in the cache.")) as server:
        yield server
    paid = [call.text for call in (*server.calls, *server.probes)]
    assert not paid, f"A reply that 0.1.0 cached was asked for again:\n{paid[0]}"


def test_an_anomaly_model_keeps_its_findings_on_the_scale_without_caps(city, tmp_path):
    model = wl.load("models/classic-anomaly")
    model.save(tmp_path / "again")
    before = pl.read_parquet("answers/models/classic-anomaly/predict.parquet")
    scores = ["score", "detour_score", "fault_score"]
    for each in (model, wl.load(tmp_path / "again")):
        table = cases.model_answers(each, city)["predict"].select(before.columns)
        assert_frame_equal(table.drop(scores), before.drop(scores), check_dtypes=False)
        assert_series_equal(table["fault_score"].clip(0, 1), before["fault_score"].clip(0, 1))
        assert (table["detour_score"] < 1).all()
        assert each.record == model.record


@pytest.mark.parametrize("name", [*sorted(set(MODELS) - {"classic-anomaly"}), "blend"])
def test_a_model_answers_as_before_and_after_saving_again(name, city, tmp_path):
    with cases.float32():
        model = wl.load(f"models/{name}")
        engine, _, task = name.partition("-")
        expected = ("classic+trajcogn", "travel-time") if name == "blend" else (engine, task)
        assert (model.engine, model.task.name) == expected
        assert_all_same(cases.model_answers(model, city), name)

        model.save(tmp_path / "again")
        again = wl.load(tmp_path / "again")
        assert_all_same(cases.model_answers(again, city), name)
    assert again.record == model.record


@pytest.mark.parametrize("name", cases.PROMPTS)
def test_a_trajmllm_model_asks_as_before_and_after_saving_again(
    name, city, server, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "waylore")
    model = wl.load(f"models/trajmllm-{name}", **cases.SERVER)
    model.save(tmp_path / "again")
    again = wl.load(tmp_path / "again", **cases.SERVER)
    assert "edited" not in caplog.text
    skip_if_drawn_differently(name)
    for each in (model, again):
        assert_all_same(cases.model_answers(each, city), f"trajmllm-{name}")


def test_an_edited_prompt_is_used_and_noted(city, tmp_path, caplog):
    caplog.set_level(logging.INFO, "waylore")
    folder = shutil.copytree("models/trajmllm-plain", tmp_path / "model")
    (folder / "trajmllm" / "knowledge.txt").write_text("The bridge is closed.\n")
    wl.load(folder).export_requests(cases.read("clean", 1), city, output=tmp_path / "asked.jsonl")
    assert "edited" in caplog.text
    assert "The bridge is closed." in (tmp_path / "asked.jsonl").read_text()


@pytest.mark.parametrize("name", ["roads-classes", "roads-embeddings"])
def test_a_road_model_answers_as_before_and_after_saving_again(name, city, tmp_path):
    model = wl.roads.load(f"models/{name}")
    model.save(tmp_path / "again")
    for each in (model, wl.roads.RoadModel.load(tmp_path / "again")):
        assert_all_same(cases.road_answers(each, city, name == "roads-embeddings"), name)


@pytest.mark.parametrize("name", cases.CACHED)
def test_cached_replies_are_not_paid_for_again(name, city, server):
    skip_if_drawn_differently(name)
    assert_same(cases.CACHED[name](city), f"cached/{name}")


@pytest.mark.parametrize("name", cases.BATCHES)
def test_batch_replies_still_import(name, city):
    skip_if_drawn_differently(name)
    assert_same(cases.import_batch(name, city), f"batches/{name}")


def test_batch_replies_for_an_evaluation_still_import(city):
    assert_same(cases.import_evaluation(city), "batches/evaluate")


def test_segment_ids_are_the_same(city):
    with cases.serving(lambda call: "Access"):
        assert_same(cases.segment_ids(city), "map/segments")
