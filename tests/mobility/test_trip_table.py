from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from waylore.engines.registry import find_engine
from waylore.evaluation.run import Experiment, run_evaluation
from waylore.matching import match_trips
from waylore.model.fitting import Plan
from waylore.model.splits import usable_trips
from waylore.tasks import Dataset, find_task
from waylore.workflows import trip_table

TASK, CLASSIC = find_task("travel-time"), find_engine("classic")


def table_of(matched):
    data, plan = Dataset(matched), Plan([CLASSIC], False, {"classic": CLASSIC.config()})
    found = run_evaluation(Experiment(TASK, plan, 0, protocol="driven route"), data)
    learnt = np.setdiff1d(usable_trips(TASK, data).rows, found.test_rows)
    return trip_table.trip_table(data, {TASK.name: found}, {TASK.name: learnt}, 0), learnt


@pytest.fixture
def matched(simulation, helsinki, monkeypatch):
    monkeypatch.setattr(trip_table, "all_tasks", lambda: [TASK])
    return match_trips(simulation.trips.take(np.arange(300)), helsinki)


def test_a_trips_own_time_does_not_reach_its_expected_time(matched):
    table, learnt = table_of(matched)
    trip = int(learnt[len(learnt) // 2])
    rows, exit_ = slice(*matched.routes.offsets[trip : trip + 2]), matched.exit.copy()
    exit_[rows] += (exit_ - matched.enter)[rows]
    changed, _ = table_of(replace(matched, exit=exit_))
    expected = pl.selectors.starts_with("expected_s")
    assert changed.select(expected).row(trip) == table.select(expected).row(trip)
    assert (changed["expected_s"] != table["expected_s"]).sum() > 100
    assert table[learnt].select(pl.corr("expected_s", "duration_s")).item() > 0.5


def test_the_fewest_trips_have_their_ends_and_times(matched):
    some = matched.take(usable_trips(TASK, Dataset(matched)).rows[: TASK.fewest_trips])
    table, _ = table_of(some)
    assert table["expected_s"].is_between(table["expected_s_p10"], table["expected_s_p90"]).all()
    assert table["expected_s"].null_count() == 0
    assert (table["start_lon"] == some.trips.at_start(some.trips.lon)).mean() > 0.9
    assert (table["end_lat"] == some.trips.at_end(some.trips.lat)).mean() > 0.9
    assert table["end_street"].n_unique() > 5
