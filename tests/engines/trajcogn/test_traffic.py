"""What the encoder of routes is told of traffic, and how later trips correct it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from waylore._core import ragged
from waylore._core.geometry import LocalProjection
from waylore._io.files import file_digest
from waylore._io.manifest import MANIFEST
from waylore.engines.trajcogn.compact.delays import occasions
from waylore.engines.trajcogn.compact.drift import Drift
from waylore.engines.trajcogn.compact.inputs import Vocabulary
from waylore.engines.trajcogn.compact.route_space import RouteSpace, Traffic, folds_of
from waylore.engines.trajcogn.compact.routes import RouteSequences
from waylore.tasks.travel_time.questions import driven_questions


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    found = wl.match(simulation.trips.take(np.arange(400)), helsinki)
    return found.take(np.flatnonzero(found.whole))


def learn(matched):
    frame = LocalProjection.around(matched.trips.lon, matched.trips.lat)
    return RouteSpace(Vocabulary(frame, np.empty(0, np.int64)), Traffic.of(matched, frame))


def usual_s(matched, space, is_training=False):
    examples = RouteSequences.of(driven_questions(matched), matched.routes, space, is_training)
    batch = examples.route_batch(np.arange(len(examples)))
    return ragged.sums(batch.usual_s, matched.routes.offsets)


def slowed(matched, trips):
    extra = 0.4 * (matched.exit - matched.enter) * np.repeat(trips, matched.routes.counts)
    return replace(matched, exit=matched.exit + extra)


def with_drivers(matched, names):
    table = matched.trips.table.with_columns(driver=pl.Series(names, dtype=pl.String))
    return replace(matched, trips=replace(matched.trips, table=table))


def test_a_training_trips_usual_time_holds_nothing_of_its_own_fold(matched):
    space = learn(matched)
    fold = folds_of(occasions(driven_questions(matched)), space.traffic.fold_h)
    own = fold == fold[0]
    before, after = (usual_s(matched, one, True) for one in (space, learn(slowed(matched, own))))
    np.testing.assert_allclose(after[own], before[own], rtol=1e-5)
    assert after[~own].sum() > 1.02 * before[~own].sum()


def test_a_slow_driver_takes_longer_and_an_unknown_one_as_long_as_none(matched):
    is_slow = np.arange(len(matched)) % 3 == 0
    space = learn(slowed(with_drivers(matched, np.where(is_slow, "slow", "quick")), is_slow))
    slow, quick, new, none = (
        usual_s(with_drivers(matched, [name] * len(matched)), space).sum()
        for name in ("slow", "quick", "new", None)
    )
    assert slow > 1.1 * none > 1.1 * quick
    assert new == none


def test_another_models_hours_stand_in_for_those_that_no_trip_had(matched):
    hour = occasions(driven_questions(matched))[:, 0] % 24
    missing = np.bincount(hour).argmax()
    others, asked = (
        matched.take(np.flatnonzero(one)) for one in (hour != missing, hour == missing)
    )
    plain = learn(others)
    traffic = Traffic.of(others, plain.vocabulary.frame, 0.3 * (np.arange(24) == missing))
    ratio = usual_s(asked, replace(plain, traffic=traffic)) / usual_s(asked, plain)
    np.testing.assert_allclose(ratio, np.exp(0.3), rtol=1e-3)
    assert (traffic.hours - plain.traffic.hours)[missing] == pytest.approx(0.3, abs=1e-3)


def test_drift_follows_a_holiday_and_ignores_an_ordinary_day():
    random = np.random.default_rng(0)
    congestion, noise = random.uniform(0.1, 0.9, 3_000), random.normal(0, 0.15, 3_000)
    one_day = np.zeros(3_000)
    holiday = Drift.fit(noise - 0.3 * congestion, congestion, one_day)
    np.testing.assert_allclose(holiday.factor(np.array([0, 1])), np.exp([0, -0.3]), atol=0.02)
    assert Drift.fit(noise + 0.015, congestion, one_day)[:2] == (0, 0)
    assert Drift.fit(noise + 0.03, congestion, 3_600.0 * np.arange(3_000)).level > 0.02


def test_a_model_names_the_one_that_it_started_from_and_does_not_need_it(matched, tmp_path):
    few, options = matched.take(np.arange(60)), {"steps": 1, "pretraining_steps": 0}
    wl.fit("travel-time", few, engine="trajcogn", **options).save(tmp_path / "first")
    model = wl.fit("travel-time", few, engine="trajcogn", init=tmp_path / "first", **options)
    model.save(tmp_path / "second")
    digest = file_digest(tmp_path / "first" / MANIFEST)
    shutil.rmtree(tmp_path / "first")
    assert wl.load(tmp_path / "second").predict(few).equals(model.predict(few))
    text = (tmp_path / "second" / MANIFEST).read_text()
    source = json.loads(text)["settings"]["trajcogn"]["init"]
    assert (source["model"], source["encoders"]) == ("first", ["routes"])
    assert source["manifest_sha256"] == digest
    assert str(tmp_path) not in text
