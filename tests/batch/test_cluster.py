"""A real Dask scheduler and two workers, each a process of its own, on loopback."""

import json
import logging
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from distributed import Client
from polars.testing import assert_frame_equal

import waylore as wl
from tests.backbones import narrow_backbone
from waylore.batch import cluster, journal, partitions
from waylore.cli import main
from waylore.workflows.demo.simulator import HELSINKI

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.workers = folder, stack, []
        found = folder / "scheduler.json"
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", found)
        for _ in range(600):
            if found.exists() and found.read_text().endswith("}"):
                break
            time.sleep(0.1)
        self.address = json.loads(found.read_text())["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False))

    def start(self, *arguments):
        line = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        process = self.stack.enter_context(subprocess.Popen(line, cwd=self.folder))
        self.stack.callback(process.kill)
        return process

    def fill(self):
        while len(self.workers) < 2:
            options = ["--no-nanny", "--nthreads", "1", "--local-directory", self.folder]
            self.workers.append(self.start("worker", self.address, *options))
        self.client.wait_for_workers(2, timeout=120)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("dask"), stack)


@pytest.fixture
def dask(running, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_FIXES", 500)
    running.fill()
    return running


@pytest.fixture(scope="module")
def trips(simulation):
    return simulation.trips.take(np.arange(400))


@pytest.fixture(scope="module")
def searcher(trips, helsinki, tmp_path_factory):
    narrow = narrow_backbone(tmp_path_factory.mktemp("backbone"))
    options = {"engine": "trajcogn", "backbone": narrow, "steps": 2, "pretraining_steps": 0}
    return wl.fit("similar", trips.take(np.arange(100)), helsinki, **options)


@pytest.mark.parametrize("command", ["match", "predict"])
def test_a_killed_worker_changes_nothing(command, dask, trips, helsinki, tmp_path, monkeypatch):
    matched = wl.match(trips, helsinki)
    matched.fix_table().select("trip_id", "time", "lon", "lat").write_csv(tmp_path / "trips.csv")
    line, suffix = [command], ""
    if command == "predict":
        wl.fit("travel-time", matched, engine="classic").save(tmp_path / "eta")
        line, suffix = [command, "travel-time", "--model", str(tmp_path / "eta")], ".parquet"
    line += [str(tmp_path / "trips.csv"), "--map", str(HELSINKI), "-o"]
    local, remote = (tmp_path / f"{name}{suffix}" for name in ("local", "remote"))
    with pytest.raises(SystemExit, match="0"):
        main([*line, str(local)])

    def add(self, key, tables, add=journal.Journal.add):
        add(self, key, tables)
        if self.keys.index(key) == 1:
            assert len(self.keys) > 12
            held = dask.client.run(lambda dask_worker: len(dask_worker.state.tasks))
            assert min(held.values()) > 0  # so the dead one takes work with it
            (victim := dask.workers.pop(0)).kill()
            victim.wait()

    monkeypatch.setattr(journal.Journal, "add", add)
    with pytest.raises(SystemExit, match="0"):
        main([*line, str(remote), "--cluster", dask.address])
    assert len(dask.workers) == len(dask.client.nthreads()) == 1
    for name in [""] if suffix else ["fixes.parquet", "traversals.parquet", "routes.parquet"]:
        assert (remote / name).read_bytes() == (local / name).read_bytes()


def test_workers_give_the_same_speeds(dask, trips, helsinki, tmp_path):
    options = {"before": "0-12", "after": "12-24", "min_traversals": 2}
    wl.speeds(trips, helsinki, output=tmp_path / "local.csv", **options)
    table = wl.speeds(trips, helsinki, output=tmp_path / "far.csv", cluster=dask.address, **options)
    assert len(table) > 100
    assert table["traversals_after"].equals(pl.read_csv(tmp_path / "local.csv")["traversals_after"])


def test_trips_search_each_other_across_workers(dask, trips, helsinki, tmp_path):
    model = wl.unfitted("similar")
    model.predict_to_file(trips, helsinki, output=tmp_path / "local.csv")
    model.predict_to_file(trips, helsinki, output=tmp_path / "remote.csv", cluster=dask.address)
    assert (tmp_path / "remote.csv").read_text() == (tmp_path / "local.csv").read_text()


@pytest.mark.parametrize("call", ["predict", "embed"])
def test_a_trajcogn_model_travels_to_the_workers(call, dask, searcher, trips, helsinki, tmp_path):
    some, output = trips.take(np.arange(60)), tmp_path / "out.parquet"
    getattr(searcher, f"{call}_to_file")(some, helsinki, output=output, cluster=dask.address)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitions, "PARTITION_FIXES", 10**9)
        whole = getattr(searcher, call)(some, helsinki)
    assert_frame_equal(pl.read_parquet(output), whole, rel_tol=1e-3, abs_tol=1e-3)


def test_workers_with_other_code_are_refused(dask, trips, helsinki, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "code_digest", lambda: "another")
    with pytest.raises(wl.UnavailableError, match="another Waylore"):
        wl.match_to_folder(trips, helsinki, output=tmp_path / "out", cluster=dask.address)
    assert not list(tmp_path.iterdir())


def test_a_scheduler_that_is_not_there_is_named(trips, helsinki, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_S", 0.3)
    with socket.socket() as ours:  # bound, so that nothing else is there, but not listening
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(wl.UnavailableError, match=f"No Dask scheduler answers at {address}"):
            wl.match_to_folder(trips, helsinki, output=tmp_path / "out", cluster=address)


def test_a_client_that_has_given_up_is_one_message(dask, trips, helsinki, tmp_path, monkeypatch):
    client = cluster._connect(dask.address)
    monkeypatch.setattr(cluster, "_connect", lambda _: client)
    monkeypatch.setattr(journal.Journal, "add", lambda *_: client.close())
    with pytest.raises(wl.UnavailableError, match="no longer answers"):
        wl.match_to_folder(trips, helsinki, output=tmp_path / "out", cluster=dask.address)


def test_a_run_says_that_it_waits_and_ends_with_its_scheduler(
    dask, trips, helsinki, tmp_path, monkeypatch, caplog
):
    """Last, since no cluster is left."""

    def add(self, key, tables, add=journal.Journal.add):
        add(self, key, tables)
        while dask.workers:
            dask.workers.pop().kill()

    def warn(message, _):
        said.append(message)
        dask.client.close()
        dask.scheduler.kill()

    said = []
    (alarm := threading.Timer(60, dask.scheduler.kill)).start()  # or a failure would wait for ever
    dask.stack.callback(alarm.cancel)
    monkeypatch.setattr(journal.Journal, "add", add)
    monkeypatch.setattr(cluster, "log", SimpleNamespace(warning=warn))
    monkeypatch.setattr(cluster, "_LOOK_S", 0.2)
    monkeypatch.setattr(cluster, "_CONNECT_S", 2)
    monkeypatch.setattr(logging.getLogger("distributed.client"), "handlers", [caplog.handler])
    with pytest.raises(wl.UnavailableError, match="carries on from here"):
        wl.match_to_folder(trips, helsinki, output=tmp_path / "out", cluster=dask.address)
    assert "Waiting for a worker" in said[0]
    assert "Traceback" not in caplog.text
    assert list(tmp_path.glob(".out.unfinished/*.zip"))
