"""Travel time: checks that the classic and the neural engine must both pass."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import shapely
from polars.testing import assert_frame_equal

import waylore as wl
from tests.maps import degrees, grid, trips_through
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK
from waylore.workflows.demo.simulator import HELSINKI

TIMES = ["seconds_p10", "seconds", "seconds_p90"]


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(simulation.trips, helsinki)


@pytest.fixture(scope="module")
def models(matched):
    earlier = matched.take(np.arange(900))
    options = {"classic": {}, "trajcogn": {"steps": 25}}
    return {e: wl.fit("travel-time", earlier, engine=e, **own) for e, own in options.items()}


@pytest.fixture(params=["classic", "trajcogn"])
def model(models, request):
    return models[request.param]


@pytest.fixture(scope="module")
def later(matched):
    return matched.take(np.arange(900, len(matched)))


def test_it_beats_mean_speed_with_a_calibrated_interval(model, later):
    history = split_trips(TASK, Dataset(later), 0, 0).training
    found = score(TASK, history.train_set, model.pipeline.estimator.predict)
    mean_speed = score(TASK, history.train_set, TASK.baselines(history)["mean speed"])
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
        answer = model.predict(trips_through([(0, 0), (1000, 1000)], step_s=None))
        corner = shapely.get_coordinates(shapely.from_wkb(answer["geometry"][0]))[1]
        assert corner == pytest.approx(degrees(*ways[1 - jammed][1]), abs=1e-6)
        # Half of the drivers take the jam, and the answer is for whichever way they go.
        assert 190 < answer["seconds"][0] < 610


def test_segments_that_training_never_saw_get_a_sensible_time(tmp_path):
    city = wl.read_city(grid(8, 8, 200).write(tmp_path / "map.osm.pbf"))
    history = trips_through(*[[(0, 0), (700, 0), (1400, 0)]] * 60, step_s=140)
    model = wl.fit("travel-time", history, city, engine="classic")
    unseen = trips_through([(0, 1400), (700, 1400), (1400, 1400)], step_s=None)
    assert model.predict(unseen, points="line")["seconds"][0] == pytest.approx(280, rel=0.1)
