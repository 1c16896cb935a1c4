from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.journeys import HABITS, as_trips, labelled_trips, speeds, track, with_corners
from tests.maps import Map
from waylore._core import ragged
from waylore.city import read_city
from waylore.engines import Config
from waylore.engines.classic.mode import ClassicMode, batches
from waylore.engines.classic.mode.features import quantiles
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.mode import TASK

RAIL_M, BUS_M = 1000, 2000


def fit(trips, city=None):
    return ClassicMode.fit(split_trips(TASK, Dataset(trips, city), 0, 0).training, Config())


def predict(model, trips, city=None):
    return model.predict(TASK.ask(Dataset(trips, city), TASK.options()).questions)


def accuracy(model, trips, city=None):
    return score(TASK, TASK.protocol(Dataset(trips, city), 0), model.predict)["accuracy_pct"]


@pytest.fixture(scope="module")
def model():
    return fit(labelled_trips(100))


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    """Roads east at 0 and 2,000 m north, the second with a bus stop every 600 m; rail between."""
    town = Map()
    for north_m in (0, BUS_M):
        town.road([(0, north_m), (40_000, north_m)])
    town.way([(0, RAIL_M), (40_000, RAIL_M)], railway="rail")
    for east_m in range(0, 40_000, 600):
        town.node((east_m, BUS_M + 8), highway="bus_stop")
    return read_city(town.write(tmp_path_factory.mktemp("map") / "town.osm.pbf"))


def look_alikes(count, seed):
    """Cars, trains and buses that move alike, halting every 600 m: only a map can tell."""
    random = np.random.default_rng(seed)
    hop = np.concatenate([np.full(50, 12.0), np.zeros(25)])
    places = [("car", 0), ("train", RAIL_M), ("bus", BUS_M)] * (count // 3)
    tracks = [track(np.tile(hop, random.integers(5, 12)), random, 5, at) for _, at in places]
    drivers = [number // 3 for number in range(count)]
    return as_trips(tracks, mode=[mode for mode, _ in places], driver=drivers)


@pytest.mark.parametrize("every_s", [1, 5, 15, 60])
def test_a_model_answers_for_devices_of_other_rates(model, every_s):
    assert accuracy(model, labelled_trips(50, seed=1, every_s=every_s)) >= 90


def test_a_few_trips_under_the_users_own_labels_are_enough():
    names = (10, 7, 3, 2, 1)
    trips = labelled_trips(25, seed=1, names=names)
    found = predict(fit(labelled_trips(15, users=1, names=names)), trips)
    assert found["mode"].dtype == trips.table["mode"].dtype
    assert (found["mode"] == trips.table["mode"]).mean() >= 0.9


@pytest.mark.parametrize("every_s", [1, 15])
def test_priors_know_the_five_modes(every_s):
    assert accuracy(ClassicMode.unfitted(), labelled_trips(50, every_s=every_s)) >= 90


def test_priors_do_not_take_sparsely_logged_traffic_for_cycling():
    random = np.random.default_rng(0)
    from_light_to_light = np.tile(np.concatenate([np.full(20, 12.0), np.zeros(20)]), 30)
    trips = as_trips([track(from_light_to_light, random, every_s=60)])
    assert predict(ClassicMode.unfitted(), trips)["mode"].item() in ("bus", "car")


def test_priors_use_rails_and_bus_stops(city):
    trips = look_alikes(9, 0)
    assert predict(ClassicMode.unfitted(), trips)["mode"].n_unique() == 1
    found = predict(ClassicMode.unfitted(), trips, city)["mode"]
    assert found.to_list() == [found[0], "train", "bus"] * 3
    assert found[0] != "train"


def test_a_model_fitted_with_a_map_uses_it_and_also_works_without(city, tmp_path):
    trips, asked = look_alikes(90, 0), look_alikes(30, 1)
    mapped, plain = fit(trips, city), fit(trips)
    assert accuracy(mapped, asked, city) == 100
    assert accuracy(plain, asked) < 70
    assert predict(mapped, asked)["mode"].equals(predict(plain, asked)["mode"])
    assert accuracy(plain, asked, city) >= 80
    elsewhere = replace(asked, lat=asked.lat + 1)
    assert predict(mapped, elsewhere, city).equals(predict(mapped, elsewhere))
    no_stops = replace(city, stops=city.stops.clear())
    assert predict(mapped, asked, no_stops)["mode"].equals(predict(plain, asked, no_stops)["mode"])
    mapped.save(tmp_path)
    assert predict(ClassicMode.load(tmp_path), asked, city).equals(predict(mapped, asked, city))


def test_saving_and_fitting_again_give_the_same_predictions(model, tmp_path):
    trips = labelled_trips(20, seed=2)
    model.save(tmp_path)
    for same in (ClassicMode.load(tmp_path), fit(labelled_trips(100))):
        assert predict(same, trips).equals(predict(model, trips))


def test_no_row_depends_on_its_batch(model, city, monkeypatch):
    random = np.random.default_rng(3)
    tracks = [
        track(speeds(mode, seconds, random), random, every_s, north_m)
        for mode in HABITS
        for seconds, every_s, north_m in ((2, 1, 0), (500, 1, RAIL_M), (900, 60, 9000))
    ]
    trips = as_trips(tracks)
    for each in (model, ClassicMode.unfitted()):
        together = predict(each, trips, city)
        assert together["probability"].is_between(0.2, 1).all()
        assert (together["mode"][::3] == "unknown").all()
        alone = [predict(each, trips.take(np.array([row])), city).row(0) for row in range(15)]
        assert alone == together.rows()
        with monkeypatch.context() as patch:
            patch.setattr(batches, "_BATCH_FIXES", 600)
            assert predict(each, trips, city).equals(together)


def test_no_questions_give_no_rows(model, city):
    for each in (model, ClassicMode.unfitted()):
        found = predict(each, as_trips([np.zeros((1, 3))]), city)
        assert (found.columns, len(found)) == (["mode", "probability"], 0)


def test_outlying_fixes_do_not_turn_a_walk_into_a_ride(model):
    random = np.random.default_rng(4)
    rows = track(speeds("walk", 900, random), random)
    rows[[40, 110], 1] += 300
    for each in (model, ClassicMode.unfitted()):
        assert predict(each, as_trips([rows]))["mode"].item() == "walk"


def as_a_phone_logs(trips, random):
    """Every third stretch of 40 s is placed at a cell tower, hundreds of metres away."""
    stretch = ((trips.time - trips.time[0]) // 40).astype(int)
    coarse = stretch % 3 == 1
    off = random.normal(0, 0.004, (2, stretch.max() + 1))[:, stretch] * coarse
    accuracy = {"accuracy_m": np.where(coarse, 600.0, 8.0)}
    return replace(trips, lon=trips.lon + off[0], lat=trips.lat + off[1], fix_values=accuracy)


def test_coarse_fixes_are_known_by_their_accuracy(model):
    trips = as_a_phone_logs(labelled_trips(50, seed=5), np.random.default_rng(5))
    assert accuracy(ClassicMode.unfitted(), trips) >= 90
    assert accuracy(ClassicMode.unfitted(), replace(trips, fix_values={})) < 70
    assert (predict(model, trips)["mode"][::5] == "walk").all()


def test_priors_know_a_metro_by_its_tunnels():
    hop = np.concatenate([np.zeros(40), np.full(110, np.nan)])
    trips = as_trips([track(np.tile(hop, 6), np.random.default_rng(0))])
    assert predict(ClassicMode.unfitted(), trips)["mode"].item() == "train"


def test_priors_tell_a_long_drive_from_a_train_by_a_few_corners():
    rows = track(np.full(4000, 28.0), np.random.default_rng(0))
    found = predict(ClassicMode.unfitted(), as_trips([with_corners(rows, 20_000), rows]))
    assert found["mode"].to_list() == ["car", "train"]


def test_thin_evidence_is_unknown(model):
    random = np.random.default_rng(0)
    jump, two_fixes = (np.array([[0, 0, 0], [200, 0, seconds]], float) for seconds in (5, 100))
    parked, flight = (track(np.full(600, speed), random) for speed in (0.0, 230.0))
    found = wl.unfitted("mode").predict(as_trips([jump, two_fixes, parked, flight]))
    rows = found.select("mode", "probability", "status").rows()
    assert rows == [("unknown", None, "too little evidence")] * 4
    assert predict(model, as_trips([jump])).row(0) == ("unknown", None)


def test_a_model_of_brief_legs_answers_for_brief_legs():
    trips = labelled_trips(25, every_s=1, users=1)
    brief = trips.select(np.arange(25), *ragged.spans(trips.offsets[:-1] + 20, np.full(25, 11)))
    assert predict(fit(brief), brief)["probability"].null_count() == 0


_FIX = st.tuples(st.integers(-3000, 3000), st.integers(0, 90), st.sampled_from([np.nan, 5, 2000]))


@given(st.lists(st.lists(_FIX, max_size=7), min_size=1, max_size=3))
def test_any_track_gets_the_answer_that_it_gets_alone(model, city, rows):
    columns = [np.reshape(each, (-1, 3)).T for each in rows]
    trips = as_trips([np.column_stack([east, 0 * east, np.cumsum(s)]) for east, s, _ in columns])
    trips = replace(trips, fix_values={"accuracy_m": np.hstack(columns)[2]})
    for each in (model, ClassicMode.unfitted()):
        together = predict(each, trips, city)
        assert not together["probability"].is_nan().any()
        alone = [predict(each, trips.take([row]), city) for row in range(len(trips))]
        assert pl.concat(alone).equals(together)


@given(st.lists(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 4)), max_size=9), max_size=4))
def test_quantiles_agree_with_numpy(rows):
    values, weights = np.array([item for row in rows for item in row], float).reshape(-1, 2).T
    offsets = np.cumsum([0, *map(len, rows)])
    found = quantiles("x", values.copy(), weights.copy(), offsets, [25, 50, 100])
    for number, row in enumerate(rows):
        items = [value for value, weight in row for _ in range(weight)] or [np.nan]
        expected = np.percentile(items, [25, 50, 100], method="inverted_cdf")
        np.testing.assert_array_equal([column[number] for column in found.values()], expected)


@pytest.mark.parametrize("is_large", [False, True])
def test_an_answer_does_not_depend_on_the_rails_and_stops_near_other_trips(
    city, tmp_path, monkeypatch, is_large
):
    town = Map()
    for north_m in (0, 20_000):
        town.road([(0, north_m), (40_000, north_m)])
    town.way([(0, 20_100), (40_000, 20_100)], railway="rail")
    town.node((600, 20_008), highway="bus_stop")
    town.node((600, 50), amenity="cafe")
    path = town.write(tmp_path / "towns.osm.pbf")
    if is_large:
        monkeypatch.setattr("waylore.city.reading.WHOLE_BELOW_BYTES", 0)
    random = np.random.default_rng(0)
    trips = as_trips([track(np.full(400, 12.0), random, 5, at) for at in (0, 20_000)])
    first = trips.take([0])
    for model in (ClassicMode.unfitted(), fit(look_alikes(45, 0), city)):
        alone, both = (
            predict(model, some, read_city(path, around=some)) for some in (first, trips)
        )
        assert alone.row(0) == both.row(0)
        assert not alone.equals(predict(model, first))


def test_a_remembered_map_serves_a_trip_beyond_the_training_trips(tmp_path):
    town = Map()
    for north_m in (0, BUS_M, 20_000):
        town.road([(0, north_m), (40_000, north_m)])
    for north_m in (RAIL_M, 20_100):
        town.way([(0, north_m), (40_000, north_m)], railway="rail")
    path = town.write(tmp_path / "towns.osm.pbf")
    model = wl.fit("mode", look_alikes(45, 0), path, engine="classic")
    far = as_trips([track(np.full(400, 12.0), np.random.default_rng(0), 5, 20_100)])
    assert model.predict(far).equals(model.predict(far, path))
