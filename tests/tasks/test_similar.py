from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.drives import drive
from tests.journeys import as_trips
from waylore.tasks import Dataset
from waylore.tasks.similar import TASK, nearest_ends, rankings, sspd


def parallel(count):
    """Trips east, each 100 m north of the one before and an hour later."""
    lines = [drive((0, 100 * n), (1500, 100 * n), start_s=3600 * n) for n in range(count)]
    return as_trips(lines)


def assert_same(one, other):
    assert one.trips.table.equals(other.trips.table)
    for name in ("offsets", "lon", "lat", "time", "departure"):
        np.testing.assert_array_equal(getattr(one.trips, name), getattr(other.trips, name))
    np.testing.assert_array_equal(one.matched.routes.segment, other.matched.routes.segment)
    np.testing.assert_allclose(one.matched.enter, other.matched.enter, atol=1e-3)


def test_dates_ids_and_drivers_do_not_reach_a_question(helsinki, simulation):
    trips = simulation.trips.take(np.arange(40))
    later_s = np.random.default_rng(0).integers(10**7, size=40)
    other = replace(
        trips,
        table=trips.table.reverse(),
        time=trips.time + np.repeat(later_s, trips.fix_counts),
        departure=trips.departure + later_s,
    )
    for ask in (lambda data: TASK.ask(data, TASK.options()), lambda data: TASK.protocol(data, 0)):
        first, second = (ask(Dataset(given, helsinki)).questions for given in (trips, other))
        assert_same(first.queries, second.queries)
        assert_same(first.among, second.among)


def test_each_half_is_matched_without_the_other(helsinki, simulation):
    trips = simulation.trips.take(np.arange(40))
    even = np.concatenate([np.arange(count) % 2 for count in trips.fix_counts])
    other = replace(trips, lat=trips.lat + 0.002 * even)
    first, second = (TASK.protocol(Dataset(given, helsinki), 0) for given in (trips, other))
    assert_same(first.questions.queries, second.questions.queries)


def test_targets_are_shuffled_and_thinned_like_the_other_trips():
    trips = parallel(60)
    protocol = TASK.protocol(Dataset(trips), 0)
    queries, among, target = (
        protocol.questions.queries.trips,
        protocol.questions.among.trips,
        protocol.answers.target,
    )
    assert set(queries.fix_counts) == {6}
    assert set(among.fix_counts) == {5}
    np.testing.assert_array_equal(
        among.at_start(among.lat)[target], trips.at_start(trips.lat)[protocol.rows]
    )
    assert abs(np.corrcoef(np.arange(60), target)[0, 1]) < 0.4


def test_a_large_protocol_has_a_thousand_queries_among_six_thousand():
    questions = TASK.protocol(Dataset(parallel(10).take(np.arange(7000) % 10)), 0).questions
    assert (len(questions), len(questions.among)) == (1000, 6000)


def test_ties_and_omissions_count_against_an_engine():
    protocol = TASK.protocol(Dataset(parallel(20)), 0)
    everything = np.tile(np.arange(20), (20, 1))
    target = protocol.answers.target[:, None]
    for predictions, rank in (
        (rankings(everything, np.ones((20, 20))), 20),
        (rankings((target + 1) % 20, np.ones((20, 1))), 20),
        (rankings(target, np.ones((20, 1))), 1),
        (rankings(np.hstack([target, (target + 1) % 20]), np.ones((20, 2))), 2),
    ):
        assert set(TASK.errors(protocol, predictions)["rank"]) == {rank}


def test_metrics():
    scores = TASK.metrics(pl.DataFrame({"rank": [1, 1, 5, 9]}))
    assert scores == {"acc1_pct": 50, "acc5_pct": 75, "mean_rank": 4}


def test_the_ten_nearest_do_not_count_in_the_second_protocol():
    protocol = TASK.protocol(Dataset(parallel(100)), 0, "ten nearest removed")
    trip_at = protocol.rows[np.argsort(protocol.answers.target)]
    ignored = trip_at[protocol.answers.ignored[protocol.rows == 50][0]]
    assert sorted(ignored) == [45, 46, 47, 48, 49, 51, 52, 53, 54, 55]
    tied = rankings(np.tile(np.arange(100), (100, 1)), np.ones((100, 100)))
    assert set(TASK.errors(protocol, tied)["rank"]) == {90}


@pytest.mark.parametrize(("baseline", "expected_m"), [(sspd, 100), (nearest_ends, 200)])
def test_baselines_measure_metres(baseline, expected_m):
    found = baseline(TASK.ask(Dataset(parallel(3)), TASK.options()).questions)
    assert found["matches"][0].to_list() == [1, 2]
    assert found["scores"][0].to_list() == pytest.approx([-expected_m, -2 * expected_m], rel=0.01)
