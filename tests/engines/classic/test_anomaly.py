import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.drives import drive, read_town
from tests.journeys import START, as_trips
from tests.maps import Map, degrees
from waylore.city import read_city
from waylore.engines.classic import ClassicConfig
from waylore.engines.classic.anomaly import ClassicAnomaly
from waylore.engines.classic.anomaly.faults import FixDensity
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.anomaly import TASK
from waylore.workflows.demo.simulator import HELSINKI

EAST = drive((0, 400), (4000, 400))
DETOUR = drive((0, 400), (1400, 400), (1400, 1400), (2400, 1400), (2400, 400), (4000, 400))


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read_town(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="module")
def prepared(helsinki, simulation):
    return split_trips(TASK, Dataset(simulation.trips, helsinki), 0.1, 0)


@pytest.fixture(scope="module")
def fitted(prepared):
    return ClassicAnomaly.fit(prepared.training, ClassicConfig())


def predict(tracks, city):
    return wl.unfitted(TASK.name).pipeline.tabulate(Dataset(as_trips(tracks), city), TASK.options())


def predict_one(track, city):
    return predict([track], city).row(0, named=True)


def moved(track, fixes, north_m):
    track = track.copy()
    track[fixes, 1] += north_m
    return track


def test_a_detour_is_found_and_measured(town):
    found = predict_one(DETOUR, town)
    assert found["reason"] == "detour"
    assert found["size_m"] == pytest.approx(2000, abs=50)
    # It turns off after 140 s and is back after 440 s.
    assert 100 <= found["first_time"].timestamp() - START <= 150
    assert 430 <= found["last_time"].timestamp() - START <= 480
    assert (found["first_lon"], found["first_lat"]) == degrees(*DETOUR[found["first_fix"], :2])


def test_a_detour_shows_before_the_trip_ends_and_without_times(town):
    assert predict_one(DETOUR[:33], town)["reason"] == "detour"
    found = predict_one(DETOUR * [1, 1, np.nan], town)
    assert (found["reason"], found["first_time"]) == ("detour", None)


@pytest.mark.parametrize(
    ("track", "reason", "stretch"),
    [
        (moved(EAST, slice(10, 14), 300), "GPS fault: displaced stretch", (10, 13)),
        (moved(EAST, slice(10, 14), 400), "GPS fault: displaced stretch", (10, 13)),
        (
            moved(EAST, slice(10, 14), 300) + np.array([0, 9e4, 0]),
            "GPS fault: displaced stretch",
            (10, 13),
        ),
        (moved(EAST, slice(10, 12), 5000), "GPS fault: wild fix", (10, 11)),
        (moved(EAST, 0, 5000), "GPS fault: wild fix", (0, 0)),
        (moved(EAST, -1, 5000), "GPS fault: wild fix", (27, 27)),
        (moved(EAST, slice(10, None), 1000), "GPS fault: jump", (9, 10)),
    ],
)
def test_faults_of_the_receiver(town, track, reason, stretch):
    found = predict_one(track, town)
    assert (found["reason"], (found["first_fix"], found["last_fix"])) == (reason, stretch)
    assert found["score"] >= 1 > found["detour_score"]


def test_there_and_back_is_a_round_trip(town):
    found = predict_one(drive((0, 400), (2000, 400), (200, 400)), town)
    assert (found["reason"], found["detour_reason"]) == ("ordinary", "round trip")
    assert found["extra_m"] == pytest.approx(3400, abs=400)


@pytest.mark.parametrize(
    "track",
    [
        EAST,
        drive((0, 0), (2000, 0), (2000, 2000)),
        drive((0, 400), (9000, 400)),  # out of the extract
        drive((3000, 400), (5000, 400), (5000, 1600), (3000, 1600)),  # and back in
        np.delete(EAST, slice(8, 20), axis=0),  # a tunnel
        drive((0, 400), (4000, 400), every_s=1)
        + np.random.default_rng(0).normal(0, (5, 5, 0), (401, 3)),
        np.column_stack([np.random.default_rng(0).normal(400, 10, (200, 2)), np.arange(200) * 5]),
        EAST[:2],
    ],
)
def test_ordinary_trips(town, track):
    found = predict_one(track, town)
    assert (found["reason"], found["first_fix"], found["last_time"]) == ("ordinary", None, None)
    assert 0 <= found["score"] < 1


@pytest.mark.parametrize("every_s", [1, 15, 60])
@pytest.mark.parametrize("gap_m", [150, 400, 1200])
def test_a_hole_in_the_map_is_neither_detour_nor_fault(tmp_path, every_s, gap_m):
    town = Map()
    town.road([(0, 0), (1500, 0), (1500, 400), (1500 + gap_m, 400), (1500 + gap_m, 0), (4000, 0)])
    found = predict_one(drive((0, 0), (4000, 0), every_s=every_s), read_town(tmp_path, town))
    assert found["reason"] == "ordinary"


def test_the_fleets_fixes_reveal_an_unmapped_road(town):
    lane = as_trips([drive((0, 2100), (2000, 2100), every_s=1)] * 10)
    matched = Dataset(lane.take(np.array([0])), town).matched
    assert (
        FixDensity.of(lane).off_road_odds(matched).max()
        < 0
        < FixDensity.unknown().off_road_odds(matched).min()
    )
    assert FixDensity.of(matched.trips).off_road_odds(matched).min() > 0


def test_every_trip_gets_a_row(town):
    found = predict([EAST[:0], DETOUR, EAST[:1]], town)
    assert found["status"].to_list() == ["fewer than two fixes", "ok", "fewer than two fixes"]
    assert found["reason"].to_list() == [None, "detour", None]
    assert predict([], town).schema == found.schema | {
        "trip_id": predict([], town)["trip_id"].dtype
    }


@given(
    st.lists(st.tuples(st.integers(-9, 50), st.integers(-9, 30), st.integers(0, 90)), min_size=2)
)
def test_any_track_gets_a_score_and_a_stretch_within_it(town, fixes):
    track = np.array(fixes) * [100.0, 100.0, 1.0]
    track[:, 2] = np.cumsum(track[:, 2])
    found = predict_one(track, town)
    assert 0 <= found["score"] < np.inf
    assert found["score"] < 1 or 0 <= found["first_fix"] <= found["last_fix"] < len(track)


@pytest.mark.parametrize("name", ["shift 300 m", "switch at 0.5"])
def test_it_beats_the_baselines(prepared, fitted, name):
    protocol = TASK.protocol(prepared.test, 0, name)
    ours = score(TASK, protocol, fitted.predict)["average_precision"]
    assert ours > 0.8
    for baseline in TASK.baselines(prepared.training).values():
        assert ours > score(TASK, protocol, baseline)["average_precision"]


def test_a_row_depends_on_neither_its_batch_nor_the_crop(prepared, fitted):
    questions = TASK.protocol(prepared.test, 0, "driven detour").questions
    together = fitted.predict(questions)
    for row in (0, 5, 30):
        one = questions.trips.take(np.array([row]))
        assert fitted.predict(questions.with_trips(one)).row(0) == together.row(row)
    cropped = fitted.predict(Dataset(one, read_city(HELSINKI, around=one)))
    assert cropped["score"][0] == pytest.approx(together["score"][30], abs=1e-3)


def test_a_saved_model_answers_alike(prepared, fitted, tmp_path):
    questions = TASK.protocol(prepared.test, 0).questions
    fitted.save(tmp_path)
    assert ClassicAnomaly.load(tmp_path).predict(questions).equals(fitted.predict(questions))
