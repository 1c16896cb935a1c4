from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.altered import at_sea, first_fixes, untimed
from waylore._core import ragged
from waylore.engines import Config
from waylore.engines.classic.driver import ClassicDriver
from waylore.engines.classic.driver.features import (
    SHIFTS,
    DriverTokens,
)
from waylore.engines.classic.driver.naive_bayes import NaiveBayes
from waylore.engines.common.trip_statistics import QuantileBins
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.driver import TASK

POOR = [lambda trips: first_fixes(trips, 1), untimed, at_sea]


@pytest.fixture(scope="module")
def prepared(simulation, helsinki):
    return split_trips(TASK, Dataset(simulation.trips, helsinki), 0.25, 0)


@pytest.fixture(scope="module")
def model(prepared):
    return ClassicDriver.fit(prepared.training, Config())


@pytest.fixture(scope="module")
def protocol(prepared):
    return TASK.protocol(prepared.test, 0)


def driven_by(trips, drivers):
    return replace(trips, table=trips.table.with_columns(driver=drivers))


def fit_and_score(trips, city):
    prepared = split_trips(TASK, Dataset(trips, city), 0.25, 0)
    return score(
        TASK,
        TASK.protocol(prepared.test, 0),
        ClassicDriver.fit(prepared.training, Config()).predict,
    )


def test_it_beats_both_baselines(model, prepared, protocol):
    ours = score(TASK, protocol, model.predict)
    for baseline in TASK.baselines(prepared.training).values():
        assert ours["acc1_pct"] > score(TASK, protocol, baseline)["acc1_pct"] + 10


def test_its_confidence_is_about_right(model, protocol):
    answers = model.predict(protocol.questions)
    right = TASK.errors(protocol, answers)["top1"].mean()
    assert answers["probability"].mean() == pytest.approx(right, abs=0.1)


def test_drivers_assigned_at_random_cannot_be_told_apart(simulation, helsinki):
    drivers = np.random.default_rng(0).integers(4, size=len(simulation.trips))
    assert fit_and_score(driven_by(simulation.trips, drivers), helsinki)["acc1_pct"] < 35


def test_a_receiver_with_a_slow_clock_identifies_its_driver(simulation, helsinki):
    trips = simulation.trips
    drivers = np.random.default_rng(0).integers(2, size=len(trips))
    owner = ragged.owners(trips.offsets)
    time = trips.time + (trips.time - trips.departure[owner]) * drivers[owner] / 15
    assert fit_and_score(driven_by(replace(trips, time=time), drivers), helsinki)["acc1_pct"] > 97


def test_no_row_depends_on_its_batch(model, protocol, monkeypatch):
    together = model.predict(protocol.questions)
    for rows in ([], [0], [123], [200, 3, 3, 77]):
        alone = model.predict(protocol.questions.take(np.array(rows, int)))
        assert alone.schema == together.schema
        assert alone.rows() == [together.row(row) for row in rows]
    monkeypatch.setattr("waylore.engines.classic.driver._BATCH_PAIRS", 500)
    assert model.predict(protocol.questions).equals(together)


def test_the_date_does_not_count(model, protocol, helsinki):
    trips, weeks_s = protocol.questions.trips, 8 * 7 * 86_400
    later = replace(trips, time=trips.time + weeks_s, departure=trips.departure + weeks_s)
    answers = model.predict(Dataset(later, helsinki).matched)
    assert answers["driver"].equals(model.predict(protocol.questions)["driver"])


def test_a_saved_model_answers_alike(model, protocol, tmp_path):
    model.save(tmp_path)
    assert (
        ClassicDriver.load(tmp_path)
        .predict(protocol.questions)
        .equals(model.predict(protocol.questions))
    )


@pytest.mark.parametrize(
    "names", [pl.Series(["007", "7", "Zoë"]), pl.Series([30, -1, 2**40]), pl.Series([1.5, 2.0, 3])]
)
def test_drivers_come_back_as_given(simulation, helsinki, names, tmp_path):
    trips = driven_by(simulation.trips.take(np.arange(60)), names.gather(np.arange(60) % 3))
    prepared = split_trips(TASK, Dataset(trips, helsinki), 0.1, 0)
    ClassicDriver.fit(prepared.training, Config()).save(tmp_path)
    answers = ClassicDriver.load(tmp_path).predict(
        TASK.ask(prepared.test, TASK.options()).questions
    )
    assert answers["driver"].dtype == names.dtype
    assert set(answers.row(0)[:10:2]) == {*names, None}
    assert sum(answers.row(0)[1:6:2]) + answers["probability_unknown"][0] == pytest.approx(1)


@pytest.mark.parametrize("alter", POOR)
def test_a_poor_trip_is_still_answered_better_than_by_chance(model, prepared, alter):
    protocol = TASK.protocol(prepared.test.with_trips(alter(prepared.test.trips)), 0)
    assert model.predict(protocol.questions)["probability"].is_between(0, 1).all()
    assert score(TASK, protocol, model.predict)["acc1_pct"] > 1.5 * 100 / len(model.drivers)


@pytest.mark.parametrize("alter", [lambda trips: trips, *POOR])
def test_the_fewest_trips_can_be_learnt_from(prepared, protocol, alter, tmp_path):
    trips = alter(prepared.test.trips.take(np.arange(TASK.fewest_trips)))
    small = split_trips(TASK, prepared.test.with_trips(trips), 0.1, 0)
    ClassicDriver.fit(small.training, Config()).save(tmp_path)
    answers = ClassicDriver.load(tmp_path).predict(protocol.questions)
    assert (answers["probability"] + answers["probability_unknown"]).is_between(0.1, 1.001).all()


def test_unseen_drivers_score_zero(simulation, helsinki):
    drivers = np.arange(100) // 5  # no one in validation or test was seen in training
    trips = driven_by(simulation.trips.take(np.arange(100)), drivers)
    assert fit_and_score(trips, helsinki) == {"acc1_pct": 0, "acc5_pct": 0, "macro_f1": 0}


@given(st.lists(st.integers(-3, 6), max_size=9), st.integers(0, 2**32))
def test_log_odds_add_up_the_known_tokens(tokens, seed):
    random, known = np.random.default_rng(seed), [-1, 2, 3]
    lift, normaliser = random.random((3, 4), np.float32), random.random((1, 4), np.float32)
    drivers = np.tile(np.arange(4, dtype=np.int32), 3)
    bayes = NaiveBayes(
        np.array(known) * (SHIFTS + 1), np.arange(0, 13, 4), drivers, lift.ravel(), normaliser
    )
    expected = np.zeros((2, 4), np.float32)
    for token in filter(known.__contains__, tokens):
        expected[1] += (lift[known.index(token)] - normaliser[0]) / np.sqrt(len(tokens))
    found = bayes.log_odds(
        DriverTokens(np.ones(len(tokens), int), np.array(tokens, int)), np.array([0, 5])
    )
    np.testing.assert_allclose(found, expected / np.sqrt(1 + 0.6 * np.abs(expected)), atol=1e-5)


def test_a_steady_interval_gets_a_bin_to_itself():
    bins = QuantileBins.of(np.array([15.0] * 999 + [30]), 10)
    assert len(set(np.digitize([14, 15, 16], bins.edges))) == 3


def test_a_stranger_with_other_habits_is_unknown(simulation, helsinki):
    trips = simulation.trips
    start = trips.at_start(trips.lon)
    drivers = np.digitize(start, np.quantile(start, np.arange(1, 6) / 6))
    data = Dataset(driven_by(trips, drivers), helsinki)
    prepared = split_trips(TASK, data.take(np.flatnonzero(drivers != 2)), 0.25, 0)
    model = ClassicDriver.fit(prepared.training, Config())

    def unknown(part):
        answers = model.predict(TASK.protocol(part, 0).questions).with_columns(status=pl.lit("ok"))
        return (TASK.present(answers, TASK.options(), part)["status"] == "unknown driver").mean()

    assert unknown(data.take(np.flatnonzero(drivers == 2))) > 0.15 > 3 * unknown(prepared.test)
