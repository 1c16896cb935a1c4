from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score

from tests.altered import assert_same_matches, first_fixes, untimed
from waylore.errors import InputError
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.driver import TASK, as_predictions
from waylore.tasks.top_k import TopK
from waylore.trips import Reading


@pytest.fixture(scope="module")
def data(simulation, helsinki):
    return Dataset(simulation.trips.take(np.arange(400)), helsinki)


def labelled(data, **columns):
    return data.with_trips(replace(data.trips, table=data.trips.table.with_columns(**columns)))


def naming(names, votes):
    return as_predictions(pl.Series(names), TopK.of_votes(np.array(votes), 0.25))


def test_changing_drivers_and_ids_changes_no_question(data):
    other = labelled(data, driver=pl.col("driver").reverse(), trip_id="driver", mode="driver")
    other = other.with_trips(replace(other.trips, reading=Reading(9, {}, {"driver": "cab 7"})))
    assert_same_matches(TASK.protocol(data, 0).questions, TASK.protocol(other, 0).questions)
    assert_same_matches(TASK.protocol(data, 0).questions, TASK.ask(other, TASK.options()).questions)
    assert not TASK.protocol(data, 0).answers.equals(TASK.protocol(other, 0).answers)


def test_asking_needs_no_driver_and_keeps_the_ids(data):
    trips = first_fixes(data.trips.take(np.arange(3)), np.array([0, 1, 9]))
    asked = TASK.ask(
        data.with_trips(replace(trips, table=trips.table[["trip_id"]])), TASK.options()
    )
    assert asked.table["status"].to_list() == ["no fixes", "ok", "ok"]
    assert asked.table["trip_id"].equals(trips.ids)
    assert len(asked.questions) == 2


def test_fitting_says_why_it_cannot(data):
    bare = data.with_trips(replace(data.trips, table=data.trips.table.drop("driver")))
    with pytest.raises(InputError, match="400 no driver column"):
        split_trips(TASK, bare, 0.1, 0)
    with pytest.raises(InputError, match="400 all by one driver"):
        split_trips(TASK, labelled(data, driver=pl.lit("me")), 0.1, 0)
    some = labelled(data, driver=pl.when(pl.int_range(pl.len()) >= 7).then("driver"))
    assert split_trips(TASK, some, 0.1, 0).left_out == {"no driver": 7}


def test_an_unseen_driver_is_a_miss_and_macro_f1_is_the_usual_one(data):
    actual = ["a", "a", "b", "b", "new"]
    protocol = TASK.protocol(labelled(data.take(np.arange(5)), driver=pl.Series(actual)), 0)
    answers = naming(["a", "b", "c", "d"], [[0, 1], [2, 0], [1, 3], [1, 3], [0, 1]])
    f1 = f1_score(actual, answers["driver"].to_list(), average="macro")
    expected = {"acc1_pct": 60, "acc5_pct": 80, "macro_f1": f1}
    assert score(TASK, protocol, lambda _: answers) == pytest.approx(expected)


def test_a_number_is_the_same_driver_as_its_text_but_zeros_count(data):
    protocol = TASK.protocol(labelled(data.take(np.arange(2)), driver=pl.Series(["7", "007"])), 0)
    assert score(TASK, protocol, lambda _: naming([7], [[0], [0]]))["acc1_pct"] == 50


def test_nearest_trips_beat_the_commonest_driver(data):
    prepared = split_trips(TASK, data, 0.2, 0)
    protocol, baselines = TASK.protocol(prepared.test, 0), TASK.baselines(prepared.training)
    common, near = (score(TASK, protocol, answer)["acc1_pct"] for answer in baselines.values())
    assert near > common + 15
    for count in (0, 2):
        trips = untimed(data.trips.take(np.arange(count)))
        questions = TASK.ask(data.with_trips(trips), TASK.options()).questions
        assert [len(answer(questions)) for answer in baselines.values()] == [count, count]


def test_a_blend_joins_two_sets_of_drivers():
    mixed = TASK.blend(naming([30, 4], [[0, 0, 1]]), naming([4, 5], [[0, 0, 0, 1]]), 0.5)
    assert mixed.row(0) == (4, 0.5, 30, 0.25, 5, 0.125, None, None, None, None)


def test_a_new_driver_is_learnt_by_a_fit_but_stays_unseen_in_an_evaluation(data):
    newest = pl.Series(data.trips.departure).rank("ordinal") > len(data) - 10
    joined = labelled(data, driver=pl.when(newest).then(pl.lit("new")).otherwise(pl.lit("old")))
    fitting, evaluating = (split_trips(TASK, joined, share, 0).training for share in (0.0, 0.1))
    assert fitting.train.trips.table["driver"].to_list().count("new") == 5
    assert len(fitting.validation) == 35
    assert not set(fitting.train.trips.ids) & set(fitting.validation.trips.ids)
    assert "new" not in evaluating.train.trips.table["driver"]
