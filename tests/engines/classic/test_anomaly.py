import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.drives import drive, read_town
from tests.journeys import START, as_trips
from tests.maps import ORIGIN, Map, degrees
from waylore.city import read_city
from waylore.engines.classic import ClassicConfig
from waylore.engines.classic.anomaly import ClassicAnomaly
from waylore.engines.classic.anomaly.calibration import calibrate
from waylore.engines.classic.anomaly.faults import FixDensity
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.anomaly import TASK
from waylore.workflows.demo.simulator import HELSINKI

EAST = drive((0, 400), (4000, 400))
DETOUR = drive((0, 400), (1400, 400), (1400, 1400), (2400, 1400), (2400, 400), (4000, 400))
MIDWAY = 19
"""A fix of DETOUR that is far from the direct way."""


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


def halting(track, fix, seconds):
    """The same track, standing at one of its fixes for a multiple of 15 s."""
    standing = track[fix] + np.outer(np.arange(0, seconds, 15), [0, 0, 1])
    return np.concatenate([track[:fix], standing, track[fix:] + np.array([0, 0, seconds])])


def test_a_detour_is_found_and_measured(town):
    found = predict_one(DETOUR, town)
    assert found["reason"] == "detour"
    assert found["size_m"] == pytest.approx(2000, abs=50)
    # It turns off after 140 s and is back after 440 s.
    assert 100 <= found["first_time"].timestamp() - START <= 150
    assert 430 <= found["last_time"].timestamp() - START <= 480
    assert (found["first_lon"], found["first_lat"]) == degrees(*DETOUR[found["first_fix"], :2])


def test_a_detour_comes_with_the_expected_route_and_its_time(town):
    found = predict_one(DETOUR, town)
    assert (found["extra_m"], found["extra_s"]) == pytest.approx((2000, 200), rel=0.03)
    assert (found["halted_s"], found["halts"], found["fault_reason"]) == (0, None, None)
    east, north = ORIGIN.to_metres(
        *shapely.get_coordinates(shapely.from_wkt(found["expected_route"])).T
    )
    assert north == pytest.approx(400, abs=1)
    assert east[[0, -1]] == pytest.approx(DETOUR[[found["first_fix"], found["last_fix"]], 0], abs=1)
    assert found["expected_route_s"] == pytest.approx(np.ptp(east) / 10, rel=0.03)


def test_a_halt_on_the_far_side_makes_an_errand(town):
    errand, delayed = predict([halting(DETOUR, at, 180) for at in (MIDWAY, 2)], town).to_dicts()
    assert (errand["reason"], errand["detour_reason"]) == ("ordinary", "errand")
    assert (errand["extra_m"], errand["extra_s"]) == pytest.approx((2000, 380), rel=0.03)
    assert (errand["halted_s"], json.loads(errand["halts"])) == (180, [[MIDWAY, MIDWAY + 12]])
    assert (delayed["reason"], delayed["halted_s"]) == ("detour", 180)


def test_a_longer_detour_scores_higher(town):
    tracks = [
        drive((0, 0), (1000, 0), (1000, north), (3000, north), (3000, 0), (4000, 0))
        for north in (400, 800, 1200, 1600, 2000)
    ]
    assert (np.diff(predict(tracks, town)["score"]) > 0.05).all()


def test_a_detour_and_a_fault_each_keep_their_reason_and_size(town):
    found = predict_one(moved(DETOUR, MIDWAY, 5000), town)
    assert (found["detour_reason"], found["fault_reason"]) == ("detour", "GPS fault: wild fix")
    assert (found["extra_m"], found["fault_size_m"]) == pytest.approx((2000, 5000), rel=0.03)
    assert found["score"] == max(found["detour_score"], found["fault_score"])


@pytest.mark.parametrize("every_s", [15, 60])
def test_a_detour_counts_the_same_in_20_km_as_in_400(tmp_path, every_s):
    """A winding road, and another 2 km to its north that is joined to it every 2 km."""
    random, ladder = np.random.default_rng(0), Map()
    road = np.column_stack([2000 * np.arange(191), random.integers(0, 1500, 191)])
    loops = [road + np.array([0, 2000]), *([at, at + np.array([0, 2000])] for at in road)]
    for line in (road, *loops):
        ladder.road([tuple(point) for point in np.array(line).tolist()])
    tracks = []
    for at in random.integers(5, 185, 10):
        for first, last in ((at - 4, at + 5), (0, 190)):
            corners = (*road[first : at + 1], *loops[0][at : at + 2], *road[at + 1 : last + 1])
            track = drive(*corners, speed_mps=12, every_s=every_s)
            tracks.append(track + random.normal(0, (8, 8, 0), track.shape))
    found = predict(tracks, read_town(tmp_path, ladder))
    assert (found["reason"] == "detour").all()
    assert found["extra_m"].to_numpy() == pytest.approx(4000, rel=0.15)
    assert found["score"][::2].to_numpy() == pytest.approx(found["score"][1::2], abs=0.1)


def fit_on(tracks, city, **columns):
    return wl.fit("anomaly", as_trips(tracks, **columns), city, engine="classic", flagged_share=0.3)


def test_the_way_that_the_fleet_drives_is_no_detour_but_one_drivers_habit_is(town):
    others = [drive((0, 0), (1000 + 10 * step, 0)) for step in range(60)]
    for drivers, reason in (("abcde", "ordinary"), ("aaaaa", "detour")):
        names = [*drivers, *"abcde" * 12]
        model = fit_on([DETOUR] * 5 + others, town, driver=names)
        assert model.predict(as_trips([DETOUR]))["reason"][0] == reason


def test_the_expected_route_is_the_fleets(town):
    for corner in ((0, 1000), (2000, 0)):
        model = fit_on([drive((0, 0), corner, (2000, 1000))] * 40, town)
        round_about = drive((0, 0), (0, 2000), (3000, 2000), (3000, 1000), (2000, 1000))
        route = model.predict(as_trips([round_about]))["expected_route"][0]
        assert shapely.from_wkt(route).distance(shapely.Point(degrees(*corner))) < 2e-3


def test_calibration_flags_the_stated_share_of_new_trips_whatever_the_units():
    random, weights = np.random.default_rng(0), np.array([0.25, 0.25, 0.5])

    def draw(count):
        rare = random.pareto(1, count) * (random.random(count) < 0.1)
        return np.column_stack([random.exponential(5, count), rare, random.lognormal(6, 1, count)])

    scales, new = calibrate(draw(50_000), weights, np.full(3, 0.01), 0.02), draw(50_000)
    flagged = [np.mean(scale(own) >= 1) for scale, own in zip(scales, new.T, strict=True)]
    assert flagged == pytest.approx(0.02 * weights, rel=0.2)
    for scale in scales:
        assert (np.diff(scale(np.geomspace(1e-3, 1e9, 200))) > 0).all()


@pytest.mark.parametrize("count", [1, 30, 5000])
def test_nothing_under_a_floor_is_flagged(count):
    strengths = np.column_stack([np.zeros(count), np.linspace(0, 90, count)])
    for scale in calibrate(strengths, np.full(2, 0.5), np.full(2, 100.0), 0.01):
        assert scale(np.array([99.0, 1e4])).clip(max=1).astype(int).tolist() == [0, 1]


def test_a_small_fleet_with_many_like_faults_has_its_strongest_flagged():
    strengths = np.append(np.linspace(0, 3, 280), np.linspace(20, 21, 20))[:, None]
    [scale] = calibrate(strengths, np.array([1 / 6]), np.array([5.0]), 0.01)
    assert np.count_nonzero(scale(strengths[:, 0]) >= 1) == 3


def test_the_share_to_flag_is_an_option(town):
    tracks = [
        moved(EAST, 10, 3000 + 50 * step) for step in np.random.default_rng(0).permutation(99)
    ]
    model = wl.fit("anomaly", as_trips(tracks), town, engine="classic", flagged_share=0.2)
    assert (model.predict(as_trips(tracks))["score"] >= 1).mean() == pytest.approx(0.2, abs=0.05)
    with pytest.raises(wl.InputError, match=r"such as 0\.01 for 1%"):
        wl.fit("anomaly", as_trips(tracks), town, engine="classic", flagged_share=5)


def test_rates_by_driver(town, caplog):
    trips = as_trips([DETOUR] * 6 + [EAST] * 18, driver=[*"aaaaaa", *"bc" * 9])
    rates = wl.detour_rates(trips, town)
    assert rates.select("driver", "trips", "detours", "above_fleet").rows() == [
        ("a", 6, 6, True),
        ("b", 9, 0, False),
        ("c", 9, 0, False),
    ]
    assert "general rules" in caplog.text
    with pytest.raises(wl.InputError, match="no drivers"):
        wl.detour_rates(replace(trips, table=trips.table.select(pl.nth(0))), town)
    with pytest.raises(wl.ModelError, match="not for similar"):
        wl.detour_rates(trips, town, model=wl.unfitted("similar"))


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


def test_an_expected_route_is_found_beyond_the_part_of_the_map_that_was_read(tmp_path):
    roads, corners = Map(), [(0, 0), (0, 12_000), (16_000, 12_000), (16_000, 0)]
    roads.road(corners)
    for east in range(-1_000, 17_000, 1_000):
        roads.road([(east, 0), (east + 1_000, 0)])
    path, track = roads.write(tmp_path / "loop.osm.pbf"), drive((-500, 0), *corners, (16_500, 0))
    part, whole = read_city(path, around=as_trips([track])), read_city(path)
    assert len(part) < len(whole)
    found = predict_one(track, part)
    assert found == predict_one(track, whole)
    assert found["extra_m"] == pytest.approx(24_000, rel=0.05)
