from dataclasses import replace
from itertools import product

import geopandas
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import waylore as wl
from tests.journeys import START, as_trips, labelled_trips, speeds, track
from waylore.errors import InputError
from waylore.evaluation.scoring import intervals
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task, legs, statuses
from waylore.tasks.legs import find_steps
from waylore.tasks.mode import mode_errors
from waylore.trips import read_trips

TASK = find_task("mode")


def with_columns(trips, **columns):
    return replace(trips, table=trips.table.with_columns(**columns))


def users_of(data):
    return set(data.trips.table["driver"])


def test_the_question_does_not_change_with_the_label_user_or_id():
    trips = labelled_trips(10)
    other = with_columns(
        trips, mode=pl.col("mode").reverse(), driver=pl.lit("x"), trip_id=pl.col("mode") + "!"
    )
    first, second = (TASK.protocol(Dataset(each), 0) for each in (trips, other))
    assert not first.answers.equals(second.answers)
    asked = TASK.ask(Dataset(other), TASK.options()).questions
    for seen in (second.questions.legs, asked.legs):
        assert seen.table.equals(pl.DataFrame({"trip_id": range(10)}))
        assert seen.fix_mode is None
        for name in ("offsets", "lon", "lat", "time", "departure"):
            assert np.array_equal(getattr(seen, name), getattr(first.questions.legs, name))


@pytest.mark.parametrize("seed", range(4))
def test_no_user_is_on_two_sides(seed):
    training, test, _, left_out = split_trips(TASK, Dataset(labelled_trips(100)), 0.2, seed)
    sides = [users_of(side) for side in (training.train, training.validation, test)]
    assert [len(side) for side in sides] == [7, 1, 2]
    assert len(set.union(*sides)) == 10
    assert not left_out


def test_a_mode_that_one_user_has_stays_in_training():
    trips = labelled_trips(100)
    tram = pl.when(driver="u3").then(pl.lit("tram")).otherwise("mode")
    for seed in range(12):
        training = split_trips(TASK, Dataset(with_columns(trips, mode=tram)), 0.3, seed).training
        assert "u3" in users_of(training.train)


@pytest.mark.parametrize(("users", "note"), [(0, "No users"), (2, "Too few users")])
def test_without_enough_users_the_split_is_by_trip_and_says_so(users, note, caplog):
    trips = labelled_trips(50, users=max(users, 1))
    trips = trips if users else replace(trips, table=trips.table.drop("driver"))
    split = TASK.split(Dataset(trips), 0.2, 0)
    assert [len(side) for side in split] == [35, 5, 10]
    assert sorted(np.concatenate(split)) == list(range(50))
    assert note in caplog.text


@pytest.mark.parametrize(
    ("mode", "message"), [(pl.lit("car"), "all are 'car'"), ("trip_id", "40 different")]
)
def test_labels_that_cannot_be_learnt_are_refused(mode, message):
    with pytest.raises(InputError, match=message):
        split_trips(TASK, Dataset(with_columns(labelled_trips(40), mode=mode)), 0.1, 0)


def test_unlabelled_trips_are_refused_with_the_reason():
    trips = labelled_trips(20)
    with pytest.raises(InputError, match="20 no mode label"):
        split_trips(TASK, Dataset(replace(trips, table=trips.table.drop("mode"))), 0.1, 0)


def test_a_users_own_labels_and_short_legs_are_kept():
    names = ("walk", "tram", "taxi", "subway", "boat")
    trips = labelled_trips(50, every_s=60, names=names)
    training, _, _, left_out = split_trips(TASK, Dataset(trips), 0.1, 0)
    assert not left_out
    assert set(training.train_set.answers) == set(names)


def test_geolife_follows_its_usual_protocol(tmp_path):
    lengths = {"walk": 20, "taxi": 20, "subway": 20, "boat": 20, "bus": 19}
    fixes, labels = ["header"] * 6, ["Start Time\tEnd Time\tTransportation Mode"]
    for hour, (mode, count) in enumerate(lengths.items(), 10):
        fixes += [f"39.9{n:02},116.3,0,0,0,2009-01-15,{hour}:{n:02}:00" for n in range(count)]
        labels += [f"2009/01/15 {hour}:00:00\t2009/01/15 {hour}:30:00\t{mode}"]
    for user in ("001", "002", "003"):
        (tmp_path / user / "Trajectory").mkdir(parents=True)
        (tmp_path / user / "Trajectory/day.plt").write_text("\n".join(fixes))
        if user != "001":
            (tmp_path / user / "labels.txt").write_text("\n".join(labels))
    trips = read_trips(tmp_path)
    assert trips.reading.dropped == {"file repeated from another user": 2 * 99}
    assert trips.table["driver"].unique().to_list() == ["002"]
    assert trips.table["mode"].to_list() == ["walk", "car", "train", "boat", "bus"]
    table, _ = statuses(Dataset(trips), TASK.exclusions(Dataset(trips)))
    assert table["status"].to_list() == ["ok", "ok", "ok", "in a rare mode", "under 20 fixes"]


def test_labels_given_fix_by_fix_make_a_question_of_each_run():
    random = np.random.default_rng(0)
    trips = as_trips([track(np.ones(50), random), track(np.ones(20), random)])
    labels = ["walk"] * 3 + [None] * 2 + ["bus"] * 4 + ["walk"] + ["walk"] * 4
    protocol = TASK.protocol(
        Dataset(replace(trips, fix_mode=pl.Series(labels, dtype=pl.Categorical))), 0
    )
    assert protocol.answers.to_list() == ["walk", "bus", "walk"]
    assert protocol.rows.tolist() == [0, 0, 1]
    assert protocol.questions.legs.fix_counts.tolist() == [3, 4, 4]
    assert (protocol.questions.legs.departure - START).tolist() == [0, 25, 0]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce")), min_size=1))
def test_metrics_agree_with_scikit_learn(pairs):
    actual, predicted = map(list, zip(*pairs, strict=True))
    scores = TASK.metrics(mode_errors(pl.Series(actual), pl.Series(predicted)))
    assert scores["accuracy_pct"] == pytest.approx(100 * np.mean(np.equal(actual, predicted)))
    for kind in ("macro", "weighted"):
        assert scores[f"{kind}_f1"] == pytest.approx(f1_score(actual, predicted, average=kind))


def test_unknown_is_wrong_and_no_class_of_its_own():
    protocol = TASK.protocol(Dataset(labelled_trips(4, names=("walk", "unknown") * 3)), 0)
    predictions = protocol.answers.to_frame().with_columns(probability=pl.Series([1, 1, 1, None]))
    scores = TASK.metrics(TASK.errors(protocol, predictions))
    assert scores["accuracy_pct"] == 75
    assert scores["macro_f1"] == pytest.approx((1 + 2 / 3) / 2)


def test_intervals_resample_users():
    trips = labelled_trips(200, every_s=60, users=4)
    protocol = TASK.protocol(Dataset(trips), 0)
    predictions = trips.table.select(mode=pl.when(pl.col("driver") < "u2").then("mode"))
    by_user, by_leg = (
        np.ptp(intervals(TASK, TASK.errors(each, predictions), 0)["accuracy_pct"])
        for each in (protocol, replace(protocol, groups=None))
    )
    assert by_leg < 20 < 70 < by_user


@pytest.mark.parametrize("wrong_fix", [0, 60, -1])
def test_a_jump_of_the_receiver_is_no_leg(wrong_fix):
    random = np.random.default_rng(0)
    rows = track(
        np.concatenate([np.zeros(900), speeds("walk", 600, random), np.zeros(900)]), random
    )
    rows[wrong_fix, 1] += 400
    assert len(TASK.ask(Dataset(as_trips([rows])), TASK.options(legs=True)).questions) == 1
    diary = wl.stays(as_trips([rows]), diary=True)
    assert diary.filter(kind="leg")["mode"].to_list() == ["walk"]


def test_the_baseline_is_the_commonest_mode():
    trips = labelled_trips(50, names=("walk", "car", "car", "car", "bus"))
    training = split_trips(TASK, Dataset(trips), 0.1, 0).training
    found = TASK.baselines(training)["commonest mode"](training.validation_set.questions)
    assert found.rows() == [("car", 0.6)] * 5


@pytest.mark.parametrize("cut", [False, True])
def test_every_trip_gets_a_row(cut):
    random = np.random.default_rng(0)
    moving, parked = track(np.full(300, 10.0), random), track(np.zeros(900), random)
    tracks = [moving[:0], moving[:1], moving * [1, 1, np.nan], moving * [1, 1, 0], parked, moving]
    asked = TASK.ask(Dataset(as_trips(tracks)), TASK.options(legs=cut))
    assert asked.table["trip_id"].to_list() == [f"t{number}" for number in range(6)]
    assert asked.table["status"].to_list() == [
        *["fewer than two fixes"] * 2,
        *["no times"] * 2,
        "only stays and gaps" if cut else "ok",
        "ok",
    ]
    assert len(asked.questions) == (1 if cut else 2)
    for nothing in ([], tracks[:3]):
        assert len(TASK.ask(Dataset(as_trips(nothing)), TASK.options(legs=cut)).questions) == 0


@pytest.mark.parametrize("every_s", [1, 15, 60])
def test_a_day_is_cut_at_changes_stays_and_gaps_but_not_halts_or_tunnels(every_s):
    random = np.random.default_rng(1)
    day = [
        speeds("walk", 600, random),
        speeds("bus", 1200, random),
        speeds("walk", 600, random),
        np.zeros(3600),
        *(np.full(300, 15.0), np.full(300, np.nan), np.full(300, 15.0)),
        np.full(1800, np.nan),
        speeds("bike", 900, random),
    ]
    trips = as_trips([track(np.concatenate(day), random, every_s)] * 2)
    asked = TASK.ask(Dataset(trips), TASK.options(legs=True))
    assert asked.table["leg"].to_list() == [1, 2, 3, 4, 5] * 2
    assert asked.table["fixes"].to_list() == asked.questions.legs.fix_counts.tolist()
    table = asked.table.filter(trip_id="t1")
    assert table["ended_by"].to_list() == ["change", "change", "stay", "gap", "end"]
    start, end = (table[edge].dt.epoch("s").to_numpy() - START for edge in ("start", "end"))
    assert start == pytest.approx([0, 600, 1800, 6000, 8700], abs=65)
    assert end == pytest.approx([600, 1800, 2400, 6900, 9600], abs=65)


@given(st.lists(st.integers(-200, 200), min_size=1, max_size=8))
def test_viterbi_equals_brute_force(evidence):
    def worth(riding):
        return np.dot(riding, evidence) - legs._CHANGE_COST * np.count_nonzero(np.diff(riding))

    riding = np.zeros(len(evidence), bool)
    legs._viterbi(np.array([0, len(evidence)]), np.array(evidence, float), riding)
    assert worth(riding) == max(map(worth, product([0, 1], repeat=len(evidence))))


@given(st.lists(st.lists(st.integers(0, 20), max_size=12), max_size=4), st.integers(1, 30))
def test_steps_last_long_enough_and_cover_each_trip(waits, least_s):
    trips = as_trips([np.outer(np.cumsum(each), [2.0, 0, 1]) for each in waits])
    steps = find_steps(trips, least_s)
    assert steps.total(steps.seconds).tolist() == np.nan_to_num(trips.duration_s).tolist()
    assert (steps.seconds[~np.roll(steps.first, -1)] >= least_s).all()
    assert steps.speed_mps == pytest.approx(2, rel=1e-3)


def test_legs_can_be_a_layer(tmp_path):
    random = np.random.default_rng(0)
    day = np.concatenate([speeds("walk", 600, random), speeds("car", 600, random)])
    trips, model = as_trips([track(day, random, 5)]), wl.unfitted("mode")
    model.predict_to_file(trips, output=tmp_path / "legs.gpkg", legs=True)
    found, table = geopandas.read_file(tmp_path / "legs.gpkg"), model.predict(trips, legs=True)
    assert found.count_coordinates().to_list() == table["fixes"].to_list()
    assert found.geometry[1].coords[0] == table.select("start_lon", "start_lat").row(1)
