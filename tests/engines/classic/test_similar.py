import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waylore as wl
from tests.drives import drive, read_town
from tests.journeys import as_trips
from waylore.engines import Config
from waylore.engines.classic import similar
from waylore.engines.classic.similar import ClassicSimilar
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.similar import TASK

EAST = drive((0, 400), (3000, 400))
NOTHING = np.empty((0, 3))


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return read_town(tmp_path_factory.mktemp("town"))


@pytest.fixture(scope="module")
def prepared(helsinki, simulation):
    return split_trips(TASK, Dataset(simulation.trips, helsinki), 0.2, 0)


@pytest.fixture(scope="module")
def fitted(prepared):
    return ClassicSimilar.fit(prepared.training, Config())


def search(tracks, city=None, among=None, top=10):
    request = TASK.options(among=among and Dataset(as_trips(among), city), top=top)
    return wl.unfitted(TASK.name).pipeline.tabulate(Dataset(as_trips(tracks), city), request)


def similarity(one, other, city=None):
    return search([one], city, [other])["score"].item()


def test_scores_follow_what_an_analyst_would_call_alike(town):
    sparser = similarity(EAST, drive((0, 400), (3000, 400), every_s=60), town)
    slower = similarity(EAST, drive((0, 400), (3000, 400), speed_mps=7), town)
    next_street = similarity(EAST, drive((0, 600), (3000, 600)), town)
    backwards = similarity(EAST, drive((3000, 400), (0, 400)), town)
    elsewhere = similarity(EAST, drive((4000, 0), (4000, 2000)), town)
    assert sparser > 0.99
    assert sparser > slower > next_street > elsewhere
    assert backwards < 0.5 < slower


def test_direction_counts_without_times():
    there, back = (track * [1, 1, np.nan] for track in (EAST, EAST[::-1]))
    assert similarity(there, there) == pytest.approx(1)
    assert similarity(there, back) < 0.75


def test_a_wild_fix_changes_little(town):
    wild = EAST.copy()
    wild[7, 1] += 20_000
    assert similarity(EAST, wild, town) > 0.99


tracks = st.lists(st.tuples(*[st.integers(0, 50)] * 2), min_size=1, max_size=40).map(
    lambda places: np.column_stack([np.array(places) * 100.0, np.arange(len(places)) * 30.0])
)


@given(tracks, tracks)
def test_a_score_is_symmetric_and_highest_for_a_copy(one, other):
    assert similarity(one, one) == pytest.approx(1, abs=1e-3)
    assert 0 < similarity(one, other) <= 1
    assert similarity(one, other) == pytest.approx(similarity(other, one), abs=1e-5)


def test_every_trip_gets_a_row_and_none_finds_itself(town):
    far = EAST + np.array([0, 50_000, 0])
    found = search([EAST, NOTHING, EAST, EAST[:1], far], town, top=2)
    assert found.columns == ["trip_id", "rank", "match_id", "score", "status"]
    assert found.row(0) == ("t0", 1, "t2", pytest.approx(1), "ok")
    assert found.row(2) == ("t1", None, None, None, "no fixes")
    assert found["rank"].to_list() == [1, 2, None, 1, 2, 1, 2, 1, 2]
    assert not (found["trip_id"] == found["match_id"]).any()


@pytest.mark.parametrize(
    ("asked", "among", "statuses"),
    [
        ([], None, []),
        ([], [EAST], []),
        ([EAST], None, ["no other trip to search"]),
        ([EAST, NOTHING], [NOTHING], ["no other trip to search", "no fixes"]),
    ],
)
def test_nothing_to_ask_or_to_search(town, asked, among, statuses):
    assert search(asked, town, among)["status"].to_list() == statuses


def test_queries_share_an_index_and_do_not_depend_on_their_batch(prepared, fitted, monkeypatch):
    request = TASK.options(among=prepared.training.train)
    together = fitted.predict(TASK.ask(prepared.test, request).questions)
    monkeypatch.setattr(
        similar, "KDTree", lambda *_, **__: pytest.fail("the index was built again")
    )
    for row in (0, 17):
        alone = fitted.predict(TASK.ask(prepared.test.take(np.array([row])), request).questions)
        assert alone.row(0) == together.row(row)


def test_the_shortlist_holds_the_best_match(prepared, fitted, monkeypatch):
    questions = TASK.ask(
        prepared.test, TASK.options(among=prepared.training.train, top=1)
    ).questions
    quick = fitted.predict(questions)
    monkeypatch.setattr(similar, "_SHORTLIST", len(questions.among))
    assert (quick["matches"] == fitted.predict(questions)["matches"]).mean() > 0.98


def test_it_beats_the_baselines(prepared, fitted):
    protocol = TASK.protocol(prepared.test, 0)
    ours = score(TASK, protocol, fitted.predict)["acc1_pct"]
    assert ours > 85
    for baseline in TASK.baselines(prepared.training).values():
        assert ours > score(TASK, protocol, baseline)["acc1_pct"]


def test_a_saved_model_answers_alike(helsinki, simulation, tmp_path):
    trips = simulation.trips.take(np.arange(100))
    made = wl.fit("similar", wl.match(trips, helsinki), engine="classic")
    made.save(tmp_path / "model")
    assert (
        wl.load(tmp_path / "model").predict(trips, helsinki).equals(made.predict(trips, helsinki))
    )


def test_a_trip_gains_nothing_by_having_no_times(town):
    beside = drive((0, 600), (3000, 600))
    untimed, copy = (track * [1, 1, np.nan] for track in (beside, EAST))
    assert similarity(EAST, untimed, town) < similarity(EAST, beside, town)
    assert similarity(EAST, untimed, town) == pytest.approx(similarity(untimed, EAST, town))
    assert similarity(EAST, copy, town) == pytest.approx(1, abs=0.05)
