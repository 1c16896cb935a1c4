"""A server with two workers, whose files and processes change. The last test ends it."""

import json
import os
import shutil
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.serve.bodies import DEPARTURE, PLACES, PLAN, ROUTE, TIME, fixes_of
from tests.serve.running import wait_for
from waylore.serve import watching
from waylore.serve.catalog import read_served_model

TOKEN, SITE = "0123456789abcdef", "https://dispatch.example.org"
PLAN_TABLE = pl.DataFrame(PLACES).with_columns(departure=pl.lit(DEPARTURE))


@pytest.fixture(scope="module")
def home(served_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    shutil.copytree(served_models / "travel-time", folder / "eta")
    (folder / "recent").mkdir()
    return folder


@pytest.fixture(scope="module")
def fleet(start_server, home):
    flags = "--workers", 2, "--allow-origin", SITE, "--allow-host", "eta.example.org"
    return start_server("--model", home / "eta", "--recent", home / "recent", *flags, token=TOKEN)


def answer(server):
    reply = server.post(TIME, json=PLAN).json()
    return reply["model"], np.float32(reply["answers"][0]["seconds"])


def expected(folder, city, **options):
    served = read_served_model(folder)
    return served.version, np.float32(
        served.model.predict(PLAN_TABLE, city, **options)["seconds"][0]
    )


@contextmanager
def asking(server):
    """The answers to requests that are sent all the while, or their errors."""
    seen, done = set(), threading.Event()

    def ask():
        while not done.wait(0.02):
            try:
                seen.add(answer(server))
            except Exception as error:
                seen.add(error)

    (thread := threading.Thread(target=ask)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def workers_with(server, version):
    return server.metric(f'waylore_model_workers{{task="travel-time",version="{version}"}}')


def test_the_token_is_needed_in_one_of_three_places(fleet):
    none = {"authorization": None}
    for path in (ROUTE, "/metrics", "/openapi.json", "/", f"/token/{TOKEN[:-1]}{ROUTE}"):
        assert fleet.get(path, headers=none).status_code == 401
    assert fleet.get(ROUTE, headers={"authorization": f"Bearer {TOKEN}0"}).status_code == 401
    assert fleet.get(ROUTE).ok
    assert fleet.get(ROUTE, headers=none, auth=("", TOKEN)).ok
    assert fleet.get(f"/token/{TOKEN}{ROUTE}", headers=none).ok
    assert fleet.get(f"/token/{TOKEN}/{ROUTE}", headers=none).ok
    assert fleet.get(f"/token/{TOKEN}", headers=none).url == f"{fleet.url}/token/{TOKEN}/"
    assert fleet.get("/health", headers=none).json() == {"status": "ok"}
    assert TOKEN not in fleet.log


def test_named_hosts_and_sites_are_let_in(fleet):
    assert fleet.get(ROUTE, headers={"host": "eta.example.org"}).ok
    assert fleet.get(ROUTE, headers={"host": "other.example.org"}).status_code == 403
    asks = {"origin": SITE, "access-control-request-method": "POST", "authorization": None}
    for reply in (
        fleet.request("OPTIONS", TIME, headers=asks),
        fleet.post(TIME, json=PLAN, headers={"origin": SITE, "sec-fetch-site": "cross-site"}),
    ):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, SITE)
    assert fleet.get(ROUTE, headers={"origin": "https://example.org"}).status_code == 403


def test_recent_files_adjust_the_answers_and_a_bad_one_is_left_out(
    fleet, home, served_trips, helsinki
):
    before, departure = answer(fleet), pl.lit(f"{DEPARTURE}+0200").str.to_datetime("%FT%R%z")
    left = (pl.col("time").max() - pl.col("time")).over("trip_id")
    jam = fixes_of(served_trips.take(np.arange(40))).with_columns(
        time=departure - pl.duration(minutes=1) - 2 * left
    )
    (home / "recent" / "bad.csv").write_text("trip_id,time,x\n1,2026-03-02T08:00,24.9384\n")
    jam.rename({"lon": "lat", "lat": "lon"}).write_csv(home / "recent" / "swapped.csv")
    jam.write_csv(home / "jam.csv")
    slower = expected(home / "eta", helsinki, recent=home / "jam.csv")
    assert slower[1] > 1.1 * before[1]
    (home / "jam.csv").rename(home / "recent" / "jam.csv")
    wait_for(lambda: fleet.metric("waylore_recent_trips") > 30)
    assert answer(fleet) == slower
    assert fleet.get(ROUTE).json()["routes"][0]["duration"] == pytest.approx(slower[1], abs=0.051)
    assert fleet.metric('waylore_refused_inputs{kind="recent"}') == 2
    assert (
        fleet.metric("waylore_recent_last_fix_timestamp_seconds") == jam["time"].max().timestamp()
    )
    assert "bad.csv" in fleet.log
    assert "swapped.csv. Its longitude and latitude look swapped" in fleet.log
    assert "24.93" not in fleet.log
    (home / "recent" / "jam.csv").unlink()
    wait_for(lambda: fleet.log.count("Took up 0 recent") == 2)
    assert answer(fleet) == before


def test_recent_files_are_the_newest_that_fit(served_trips, tmp_path, monkeypatch):
    for number, days in enumerate((20, 2, 1, 0)):
        fixes_of(served_trips.take(np.array([number]))).write_csv(path := tmp_path / f"{days}.csv")
        os.utime(path, (0, time.time() - days * 86_400))
    ids, box = served_trips.trips.ids.to_list(), served_trips.city.box
    assert watching.RecentFolder(tmp_path, {}, box).read().ids.to_list() == ids[1:4]
    room = sum((tmp_path / name).stat().st_size for name in ("0.csv", "1.csv"))
    fixes = served_trips.trips.fix_counts[2:4].sum()
    for limit, value in (("_MOST_BYTES", room), ("_MOST_FILES", 2), ("_MOST_FIXES", fixes)):
        with monkeypatch.context() as patch:
            patch.setattr(watching, limit, value)
            folder = watching.RecentFolder(tmp_path, {}, box)
            assert (folder.read().ids.to_list(), folder.refused) == (ids[2:4], {})


def test_a_replaced_model_is_taken_up_with_no_failed_request(fleet, home, served_trips, helsinki):
    old = expected(home / "eta", helsinki)
    model = wl.fit("travel-time", served_trips.take(np.arange(150)), engine="classic")
    with asking(fleet) as seen:
        wait_for(lambda: seen)
        model.save(home / "eta")
        new = expected(home / "eta", helsinki)
        wait_for(lambda: workers_with(fleet, new[0]) == 2 and len(seen) > 1)
    assert seen == {old, new}
    assert old[1] != new[1]
    assert workers_with(fleet, old[0]) == 0


def test_a_damaged_or_wrong_model_is_refused_even_by_a_new_worker(fleet, home, served_models):
    good = answer(fleet)
    with asking(fleet) as seen:
        (home / "eta" / "segments.safetensors").write_bytes(b"cut")
        wait_for(lambda: fleet.log.count("segments.safetensors is missing or damaged") >= 2)
        shutil.rmtree(home / "eta")
        shutil.copytree(served_models / "similar", home / "eta")
        wait_for(lambda: fleet.log.count("not for travel-time") >= 2)
    assert seen == {good}
    assert fleet.metric('waylore_refused_inputs{kind="model"}') == 1

    killed, other = fleet.workers
    killed.kill()
    wait_for(lambda: "Starting another" in fleet.log)
    with asking(fleet) as seen:
        wait_for(lambda: killed not in fleet.workers and fleet.metric("waylore_workers") == 2)
    assert seen == {good}
    assert workers_with(fleet, good[0]) == 2
    assert other in fleet.workers


def test_sigterm_lets_a_request_finish(fleet):
    body, workers, (_, seconds) = json.dumps(PLAN).encode(), fleet.workers, answer(fleet)
    connection = HTTPConnection("127.0.0.1", fleet.port)
    headers = {"content-length": len(body), "expect": "100-continue"}
    connection.request("POST", f"/token/{TOKEN}{TIME}", headers=headers)
    assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
    fleet.process.terminate()
    wait_for(lambda: len(fleet.workers) == 1)  # the idle one has ended
    connection.send(body)
    assert np.float32(json.load(connection.getresponse())["answers"][0]["seconds"]) == seconds
    connection.close()
    assert fleet.process.wait() == 0
    assert not any(worker.is_running() for worker in workers)
    assert "Warning" not in fleet.log
