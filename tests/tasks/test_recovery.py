from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import waylore as wl
from tests.maps import Map, trips_through
from tests.matching.test_viterbi import read
from waylore._core import ragged
from waylore._core.geometry import distance_m
from waylore.tasks import Dataset
from waylore.tasks.gaps import interpolate
from waylore.tasks.recovery import OFF_MAP, TASK, TOO_FAST, every_other_fix, one_fix_in, thinned


@pytest.fixture(scope="module")
def data(simulation, helsinki):
    return Dataset(simulation.trips.take(np.arange(40)), helsinki)


@pytest.fixture(scope="module")
def plain():
    return wl.unfitted("recovery")


def sparse(trips, interval_s=60):
    return thinned(trips, one_fix_in(trips, interval_s))


@pytest.mark.parametrize("name", TASK.protocol_names)
def test_the_question_holds_only_the_times_of_the_hidden_fixes(data, name):
    trips, before = data.trips, TASK.protocol(data, 0, name)
    hidden = ~one_fix_in(trips, int(name.split()[-2]))
    moved = replace(trips, lon=trips.lon + 0.002 * hidden, lat=trips.lat - 0.001 * hidden)
    after = TASK.protocol(data.with_trips(moved), 0, name)
    assert np.array_equal(before.questions.instants.time, trips.time[hidden])
    assert np.array_equal(before.answers.lon, trips.lon[hidden])
    assert np.array_equal(after.questions.instants.time, trips.time[hidden])
    first, second = before.questions.shown.matched, after.questions.shown.matched
    assert_frame_equal(first.fix_table(), second.fix_table())
    assert_frame_equal(first.traversal_table(), second.traversal_table())


def test_sparse_trips_have_every_other_fix_hidden(data):
    trips = sparse(data.trips, 100)
    trips = replace(trips, time=3 * trips.time - 2 * np.repeat(trips.departure, trips.fix_counts))
    protocol = TASK.protocol(data.with_trips(trips), 0)
    assert np.array_equal(protocol.answers.lon, trips.lon[~every_other_fix(trips)])
    assert np.array_equal(np.diff(protocol.questions.instants.offsets), (trips.fix_counts - 1) // 2)


def test_scores_of_the_truth_and_of_no_answer(data):
    protocol = TASK.protocol(data, 0)
    edges = protocol.questions.instants.offsets[1:-1]
    truth = pl.DataFrame(
        {
            name: [part.tolist() for part in np.split(values, edges)]
            for name, values in protocol.answers._asdict().items()
        }
    )

    def scores(frame):
        return TASK.metrics(TASK.errors(protocol, frame))

    assert scores(truth)["mean_error_m"] == 0
    assert scores(truth)["right_segment_pct"] == 100
    lines = scores(TASK.baselines(None)["straight lines"](protocol.questions))
    nothing = scores(truth.clear(len(truth)))
    assert nothing["mean_error_m"] > lines["mean_error_m"] > 0
    assert nothing["right_segment_pct"] == 0
    with pytest.raises(wl.InputError, match="an item for each time"):
        scores(truth.with_columns(pl.col("lon").list.slice(1)))


def test_rows_are_the_fixes_and_a_regular_grid(data, plain):
    trips = sparse(data.trips.take([0]))
    table = plain.predict(trips, data.city, every_s=7)
    assert table.columns[:7] == [
        "trip_id",
        "time",
        "lon",
        "lat",
        "segment_id",
        "observed",
        "status",
    ]
    seconds = (table["time"] - table["time"][0]).dt.total_milliseconds().to_numpy() / 1000
    fixes = np.round(trips.time - trips.time[0], 3)
    assert seconds == pytest.approx(np.union1d(fixes, np.arange(0, fixes[-1], 7)), abs=2e-3)
    matched = wl.match(trips, data.city)
    seen, placed = table.filter("observed"), matched.fix_table()
    assert seen["segment_id"].to_list() == placed["segment_id"].to_list()
    assert seen["lon"].to_numpy() == pytest.approx(placed["matched_lon"].to_numpy(), abs=1e-6)
    assert set(table["segment_id"]) <= set(matched.traversal_table()["segment_id"])


def test_a_gap_off_the_map_is_a_straight_line_with_no_segment(data, plain):
    trips = sparse(data.trips.take([np.argmax(data.trips.duration_s)]))
    lat, time = trips.lat.copy(), trips.time.copy()
    lat[-1], time[-1] = data.city.box.north + 0.01, time[-2] + 200
    table = plain.predict(replace(trips, lat=lat, time=time), data.city, every_s=10)
    last_on_road = table["observed"].arg_true()[-2]
    assert set(table["status"][: last_on_road + 1]) == {"ok"}
    away = table[last_on_road + 1 :]
    assert set(away["status"]) == {OFF_MAP}
    assert away["segment_id"].null_count() == len(away) >= 20
    ends = [(trips.lon[fix], lat[fix]) for fix in (-2, -1)]
    by_way_of = sum(
        distance_m(*end, away["lon"].to_numpy(), away["lat"].to_numpy()) for end in ends
    )
    assert np.abs(by_way_of - distance_m(*ends[0], *ends[1])).max() < 1


@pytest.fixture(scope="module")
def highway(tmp_path_factory):
    road = Map()
    road.road([(-100, 0), (20_000, 0)], highway="trunk")
    return read(road, tmp_path_factory.mktemp("highway"))


@pytest.mark.parametrize(
    "wrong",
    [{3: (3600, 9000)}, {3: (2400, 0), 4: (2400, 0), 5: (2400, 0)}],
    ids=["spike", "frozen"],
)
def test_outliers_are_passed_over(highway, plain, wrong):
    true = [(1200 * fix, 0) for fix in range(9)]
    given = [wrong.get(fix, point) for fix, point in enumerate(true)]
    found, wanted = (plain.predict(trips_through(one, step_s=90), highway) for one in (given, true))
    assert_frame_equal(found.drop("confidence"), wanted.drop("confidence"), rel_tol=1e-7)


def test_a_fix_off_the_map_that_there_was_time_to_reach_is_visited(highway, plain):
    trips = trips_through([(1200 * fix, 200 * (fix == 3)) for fix in range(7)], step_s=90)
    assert wl.match(trips, highway).fix_table()["status"][3] == "outlier"
    seen = plain.predict(trips, highway).filter("observed")
    assert (seen["status"][3], seen["lat"][3]) == (OFF_MAP, trips.lat[3])


@pytest.mark.parametrize("order", [1, -1])
def test_an_outlier_at_an_end_takes_the_nearest_position(highway, plain, order):
    points = [(0, 9000), *((150 * fix, 0) for fix in range(9))][::order]
    table = plain.predict(trips_through(points, step_s=15), highway)[::order]
    assert set(table["status"]) == {"ok"}
    assert table.select("lon", "lat").row(0) == table.select("lon", "lat").row(1)


def test_a_gap_at_an_impossible_speed_is_not_ok(highway, plain):
    trips = trips_through([(x, 0) for x in (0, 2000, 4000, 7800, 9800, 11_800)], step_s=60)
    table = plain.predict(trips, highway, every_s=20)
    assert table["status"].to_list() == ["ok"] * 7 + [TOO_FAST] * 3 + ["ok"] * 6


def test_a_row_has_the_confidence_of_its_traversal(data, plain):
    trips = sparse(data.trips.take([0, 1, 2]))
    columns = ("trip_id", "segment_id", "confidence")
    found = set(plain.predict(trips, data.city).select(columns).rows())
    assert len({row[2] for row in found}) > 3
    assert found <= set(wl.match(trips, data.city).traversal_table().select(columns).rows())


def test_trips_without_times_or_fixes_keep_a_row(data, plain):
    trips = data.trips.take([0, 1, 2, 3])
    counts = np.array([0, 1, 5, 5])
    trips = trips.select(np.arange(4), *ragged.spans(trips.offsets[:-1], counts))
    trips = replace(trips, time=np.where(ragged.owners(trips.offsets) == 2, np.nan, trips.time))
    table = plain.predict(trips, data.city)
    assert table["status"].to_list()[:4] == ["no fixes", "ok", "no times", "ok"]
    assert table["lon"].is_null().to_list()[:4] == [True, False, True, False]


def test_too_many_rows_are_refused(data, plain):
    trips = data.trips.take([0])
    time = trips.time.copy()
    time[-1] += 1e8
    with pytest.raises(wl.InputError, match="limit is 50,000,000"):
        plain.predict(replace(trips, time=time), data.city, every_s=1)
    for every_s in (0, 2.5, None):
        with pytest.raises(wl.InputError, match="`every_s=` must be 1 or more"):
            plain.predict(trips, data.city, every_s=every_s)


@given(
    st.lists(st.tuples(st.integers(1, 10**5), st.integers(0, 10**5)), min_size=1, max_size=8),
    st.integers(0, 10**12),
)
def test_interpolation_is_numpys_wherever_the_sums_start(steps, start):
    known, values = (ragged.offsets_from(np.array(one)) for one in zip(*steps, strict=True))
    at = np.linspace(0, known[-1], 17).astype(int)
    found = interpolate(at, known, values)
    assert found == pytest.approx(np.interp(at, known, values), abs=0.51)
    assert np.array_equal(interpolate(at + start, known + start, values + start), found + start)
