from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from waylore._core.geometry import distance_m
from waylore.batch import partitions
from waylore.cli import main
from waylore.engines.classic.recovery import ClassicRecovery
from waylore.engines.common.preferences import Usage
from waylore.routing.graph import list_turns
from waylore.tasks import Dataset
from waylore.tasks.recovery import TASK, one_fix_in, thinned
from waylore.workflows import matches
from waylore.workflows.demo.simulator import HELSINKI


def sparse(trips, interval_s=120):
    return thinned(trips, one_fix_in(trips, interval_s))


@pytest.fixture(scope="module")
def train(simulation):
    return simulation.trips.take(np.arange(1000))


@pytest.fixture(scope="module")
def held_out(simulation, helsinki):
    return Dataset(simulation.trips.take(np.arange(1000, 1200)), helsinki)


@pytest.fixture(scope="module")
def model(train, helsinki):
    return wl.fit("recovery", train, helsinki)


def command(words):
    with pytest.raises(SystemExit, match="0"):
        main(words)


def error_m(predict, data):
    protocol = TASK.protocol(data, 0)
    return TASK.metrics(TASK.errors(protocol, predict(protocol.questions)))["mean_error_m"]


def test_a_model_beats_both_baselines(model, held_out):
    lines, plain = (error_m(one, held_out) for one in TASK.baselines(None).values())
    assert error_m(model.pipeline.estimator.predict, held_out) < 0.95 * plain < lines


def test_sparse_trips_are_enough_to_learn_from(train, helsinki, held_out):
    model = wl.fit("recovery", sparse(train, 60), helsinki)
    plain = error_m(TASK.baselines(None)["plain match"], held_out)
    assert error_m(model.pipeline.estimator.predict, held_out) < plain


def test_matching_with_a_model_is_nearer_to_the_dense_match(model, held_out, helsinki):
    def segments(matched):
        return set(matched.traversal_table().select("trip_id", "segment_id").rows())

    true, trips = segments(held_out.matched), sparse(held_out.trips)
    plain, learnt = (segments(wl.match(trips, helsinki, model=one)) for one in (None, model))
    assert len(learnt ^ true) < len(plain ^ true)


def test_turns_are_counted_in_the_order_of_the_list(held_out, helsinki):
    routes, turns = held_out.matched.routes, helsinki.derived(list_turns)
    expected = np.zeros(len(turns.source))
    for row in np.flatnonzero(~routes.part_starts & (routes.from_m == 0)):
        expected += (turns.source == routes.segment[row - 1]) & (
            turns.target == routes.segment[row]
        )
    assert expected.sum() > 1000
    assert np.array_equal(Usage.of(held_out.matched).turns, expected)


def test_positions_follow_the_route_whichever_times_are_asked(model, held_out, helsinki):
    trips = sparse(held_out.trips.take(np.arange(30)))
    fine, coarse = (model.predict(trips, every_s=every_s) for every_s in (1, 30))
    assert_frame_equal(
        fine.join(coarse, on=["trip_id", "time"], how="semi", maintain_order="left"), coarse
    )
    driven = wl.match(trips, helsinki, model=model).traversal_table()
    for (trip,), rows in fine.filter(status="ok").group_by("trip_id"):
        route = iter(driven.filter(trip_id=trip)["segment_id"])
        visited = rows["segment_id"].rle().struct.field("value")
        assert all(segment in route for segment in visited)  # in the route's order
    lon, lat, ids = (fine[name].to_numpy() for name in ("lon", "lat", "trip_id"))
    assert (
        np.quantile(distance_m(lon[1:], lat[1:], lon[:-1], lat[:-1])[ids[1:] == ids[:-1]], 0.99)
        < 30
    )


def test_an_answer_depends_on_neither_other_trips_nor_the_crop(model, held_out):
    trips = sparse(held_out.trips)
    together = model.predict(trips)
    for row in (7, 150):
        alone = model.predict(trips.take([row]), HELSINKI)
        assert_frame_equal(alone, together.filter(trip_id=trips.ids[row]), check_exact=True)


def test_a_saved_model_keeps_its_trees(model, held_out, helsinki, tmp_path):
    assert model.pipeline.estimator.trees is not None
    model.save(tmp_path / "model")
    trips = sparse(held_out.trips.take(np.arange(20)), 45)
    assert_frame_equal(wl.load(tmp_path / "model").predict(trips, helsinki), model.predict(trips))


def test_another_tasks_model_is_refused(held_out, helsinki):
    for other in (wl.unfitted("travel-time"), wl.unfitted("recovery")):
        with pytest.raises(wl.ModelError, match="has learnt no routes"):
            wl.match(held_out.trips, helsinki, model=other)


def test_a_run_resumes_only_with_the_same_model(model, held_out, helsinki, tmp_path, monkeypatch):
    trips, calls, match = sparse(held_out.trips), [], ClassicRecovery.match
    other = wl.fit("recovery", held_out.matched)
    monkeypatch.setattr(partitions, "PARTITION_FIXES", 500)
    spans = len(partitions.partition_spans(Dataset(trips)))

    def counted(self, data):
        calls.append(len(data))
        return match(self, data)

    def stop(*_):
        raise KeyboardInterrupt

    def run(model):
        calls.clear()
        wl.match_to_folder(trips, helsinki, output=tmp_path / "out", model=model)

    monkeypatch.setattr(ClassicRecovery, "match", counted)
    model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(matches, "_write", stop)
        for one in (other, model):
            with pytest.raises(KeyboardInterrupt):
                run(one)
            assert len(calls) == spans > 2
    run(tmp_path / "model")
    assert not calls
    expected = wl.match(trips, helsinki, model=model).traversal_table()
    assert_frame_equal(pl.read_parquet(tmp_path / "out" / "traversals.parquet"), expected)


def test_a_model_travels_to_a_cluster(model, held_out, helsinki, tmp_path):
    distributed = pytest.importorskip("distributed")
    trips = sparse(held_out.trips)
    with distributed.LocalCluster(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as cluster:
        address = cluster.scheduler_address
        wl.match_to_folder(trips, helsinki, output=tmp_path / "out", model=model, cluster=address)
    expected = wl.match(trips, helsinki, model=model).traversal_table()
    assert_frame_equal(pl.read_parquet(tmp_path / "out" / "traversals.parquet"), expected)


def test_the_commands(model, held_out, helsinki, tmp_path):
    fixes = wl.match(sparse(held_out.trips.take(np.arange(20))), helsinki).fix_table()
    fixes.select("trip_id", "time", "lon", "lat").write_parquet(
        source := tmp_path / "trips.parquet"
    )
    model.save(tmp_path / "model")
    given = [str(source), "--map", str(HELSINKI), "--model", str(tmp_path / "model"), "-o"]
    command(["match", *given, str(tmp_path / "out")])
    expected = wl.match(source, helsinki, model=model).traversal_table()
    assert_frame_equal(pl.read_parquet(tmp_path / "out" / "traversals.parquet"), expected)
    command(["predict", "recovery", "--every-s", "40", *given, str(tmp_path / "at.parquet")])
    assert_frame_equal(pl.read_parquet(tmp_path / "at.parquet"), model.predict(source, every_s=40))


def test_trips_of_mixed_rates_are_each_matched_as_if_alone(model, held_out, helsinki):
    some = held_out.trips.take(np.arange(9))
    trips = thinned(some, one_fix_in(some, np.tile([150, 1, 70], 3)))
    together = wl.match(trips, helsinki, model=model)
    for table in ("fix_table", "traversal_table", "route_table"):
        alone = (wl.match(trips.take([row]), helsinki, model=model) for row in range(9))
        expected = pl.concat(getattr(one, table)() for one in alone)
        assert_frame_equal(getattr(together, table)(), expected)


def test_close_fixes_keep_their_plain_route(model, held_out, helsinki):
    routes = wl.match(held_out.trips, helsinki, model=model).routes
    assert np.array_equal(routes.segment, held_out.matched.routes.segment)


def test_trips_that_never_match_whole_can_be_fitted(train, helsinki):
    trips = train.take(np.arange(40))
    lat = trips.lat.copy()
    lat[trips.offsets[1:] - 1] += 0.03
    model = wl.fit("recovery", replace(trips, lat=lat), helsinki)
    assert np.isfinite(model.record["scores"]["mean_error_m"])
