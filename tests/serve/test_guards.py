"""The safe defaults and the limits. The rules for other addresses are tested without a socket."""

import asyncio
import json
import socket
import threading
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest

import waylore as wl
from tests.released.conftest import stored  # noqa: F401
from tests.serve.bodies import PLAN, ROUTE, TIME
from waylore.cli import main
from waylore.serve import queues
from waylore.serve.catalog import Catalog
from waylore.serve.guards import Guard
from waylore.serve.logs import LogFormatter, reason_for, server_log
from waylore.serve.queues import WorkQueue, run_inline
from waylore.serve.replies import JsonReply, RefusalError
from waylore.serve.settings import ServerSettings

TOKEN = "0123456789abcdef"


def settings(**options):
    return ServerSettings(Path("map.osm.pbf"), **options)


def test_it_listens_on_loopback_alone(server):
    processes = [psutil.Process(server.process.pid), *server.workers]
    sockets = [one for process in processes for one in process.net_connections()]
    listening = {tuple(one.laddr) for one in sockets if one.status == psutil.CONN_LISTEN}
    assert listening == {("127.0.0.1", server.port)}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "eta.example.org"])
def test_another_address_needs_a_token_or_a_flag(host):
    with pytest.raises(wl.InputError, match=r"WAYLORE_TOKEN.*`open=True`"):
        settings(host=host)
    assert not Guard(settings(host=host, token=TOKEN)).has_token({}, None)
    assert Guard(settings(host=host, no_token=True)).has_token({}, None)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"token": ""}, "16 or more"),
        ({"token": "short"}, "16 or more"),
        ({"token": TOKEN, "no_token": True}, "is set"),
        ({"allowed_hosts": ("https://eta.example.org",)}, "a name alone"),
        ({"allowed_origins": ("example.org",)}, "an origin"),
        ({"recent": Path("no such folder")}, "a folder"),
    ],
)
def test_wrong_settings_are_refused(options, said):
    with pytest.raises(wl.InputError, match=said):
        settings(**options)


@pytest.mark.parametrize(
    ("reading", "said"), [({"token": TOKEN}, "no option `token=`"), ({"datum": "wgs48"}, "wgs48")]
)
def test_wrong_keywords_are_refused_before_any_file_is_read(reading, said, tmp_path):
    with pytest.raises(wl.InputError, match=said):
        Catalog(settings(reading=reading), tmp_path)


def test_an_open_server_still_checks_names():
    guard = Guard(settings(host="0.0.0.0", no_token=True, allowed_hosts=("eta.example.org",)))
    for host in (b"192.0.2.1:5000", b"[2001:db8::1]:5000", b"ETA.example.org"):
        guard.check_caller({b"host": host})
    with pytest.raises(RefusalError, match="Host"):
        guard.check_caller({b"host": b"other.example.org"})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:5000"}, 200),
        ({"host": "[::1]"}, 200),
        ({"host": "other.example.org"}, 403),
        ({"host": "127.0.0.1.example.org"}, 403),
        ({"origin": "https://example.org"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),
        ({"sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_other_names_and_sites_are_refused(server, headers, status):
    reply = server.get(ROUTE, headers=headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


def test_a_large_body_is_refused_before_it_is_sent(server):
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", TIME, headers={"content-length": "2000001"})
    assert connection.getresponse().status == 413
    connection.close()
    chunked = server.post(TIME, data=iter([b" " * 1_000_000] * 3))
    assert (chunked.status_code, chunked.json()["code"]) == (413, "TooBig")


def test_an_offer_of_http2_is_ignored(server):
    """Java's client makes it with each request."""
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAEAAEAA",
    }
    body, connection = json.dumps(PLAN).encode(), HTTPConnection("127.0.0.1", server.port)
    for method, path, sent in (
        ("POST", TIME, body),
        ("GET", ROUTE, None),
        ("POST", TIME, [body[:9], body[9:]]),
    ):
        connection.request(method, path, sent, offer)
        plain = server.request(method, path, data=sent and body)
        assert (connection.getresponse().read(), plain.status_code) == (plain.content, 200)
    connection.request("CONNECT", f"127.0.0.1:{server.port}", headers=offer)
    assert connection.getresponse().status == 400
    connection.close()


def test_a_url_may_be_long_up_to_a_limit(server):
    def table(points):
        return server.get(f"/table/v1/driving/{';'.join(['24.9384,60.1699'] * points)}?sources=0")

    assert len(table(5_000).json()["durations"][0]) == 5_000
    assert (table(20_000).status_code, table(20_000).json()["code"]) == (414, "TooBig")


def test_overload_gets_a_503_while_routes_and_health_are_answered(server):
    """Each of these takes a place among the large requests, and waits for its body."""
    held = [HTTPConnection("127.0.0.1", server.port) for _ in range(8)]
    for connection in held:
        connection.request(
            "POST", TIME, headers={"content-length": "5000", "expect": "100-continue"}
        )
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
    body = json.dumps(PLAN).encode().ljust(5000)
    refused = server.post(TIME, data=body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert server.get(ROUTE).ok
    assert server.get("/health").ok
    assert server.post(TIME, json=PLAN).ok
    assert server.post(TIME, data=iter([json.dumps(PLAN).encode()])).ok  # chunked, and small
    for connection in held:
        connection.send(body)
        assert connection.getresponse().status == 200
        connection.close()
    assert server.post(TIME, data=body).ok
    assert server.metric('waylore_requests_total{service="predict/travel-time",status="503"}') == 1


def test_a_request_that_waited_too_long_is_not_worked_on(monkeypatch):
    now, done, queued = [0.0], [], threading.Event()
    monkeypatch.setattr(queues, "monotonic", lambda: now[0])

    def slow():
        queued.wait()
        now[0] += 3
        done.append(now[0])

    async def two(run):
        tasks = [asyncio.create_task(run(slow)) for _ in range(2)]
        asyncio.get_running_loop().call_soon(queued.set)
        return await asyncio.gather(*tasks, return_exceptions=True)

    queue = WorkQueue(threads=1, places=2, most_wait_s=2, jobs=1)
    for run in (queue.run, run_inline):
        first, second = asyncio.run(two(run))
        assert (first, second.status) == (None, 503)
    assert done == [3, 6]


@pytest.mark.parametrize("shape", [(2, 2), (300, 70), (1, 20_000), (20_000, 1)])
@pytest.mark.parametrize("rest", [{}, {"code": "Ok"}])
def test_a_table_written_in_parts_is_whole(shape, rest):
    matrix, sent = np.random.default_rng(0).random(shape), []

    async def send(message):
        sent.append(message)

    asyncio.run(JsonReply({"a": matrix, "b": matrix, **rest})({}, None, send))
    body = b"".join(message["body"] for message in sent[1:])
    assert json.loads(body) == {"a": matrix.tolist(), "b": matrix.tolist(), **rest}
    assert int(dict(sent[0]["headers"])[b"content-length"]) == len(body)


def test_coordinates_stay_out_of_the_log_and_the_metrics(server):
    far = {"trips": [{"points": [{"lon": 11.1234, "lat": 44.5678}] * 2}]}
    assert "11.12" in server.post(TIME, json=far).json()["message"]
    for path in (ROUTE, "/route/v1/driving/11.1234,44.5678", "/11.1234,44.5678"):
        server.get(path)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /11.1234, 44.5678 HTTP/1.1\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    for text in (server.log, server.get("/metrics").text):
        assert [part for part in ("11.12", "44.56", "24.938", "60.169") if part in text] == []


def test_a_failure_is_logged_without_its_message(caplog):
    try:
        raise ValueError(f"no road at {24 + 0.9384}")
    except ValueError:
        server_log.exception("It failed.")
    text = LogFormatter().format(caplog.records[0])
    assert "ValueError" in text
    assert __file__ in text
    assert "24.93" not in text
    assert reason_for(wl.InputError("Row 2 has -8.6151 and 41,14.")) == "Row 2 has # and #."


def test_a_port_in_use_is_one_message(server, capsys, monkeypatch):
    monkeypatch.delenv("WAYLORE_TOKEN", raising=False)
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "--map", "map.osm.pbf", "--port", str(server.port)])
    assert stopped.value.code == 2
    assert "Choose another --port" in capsys.readouterr().err


def test_a_model_that_asks_a_chat_model_is_not_served(stored, capsys, monkeypatch):  # noqa: F811
    monkeypatch.delenv("WAYLORE_TOKEN", raising=False)
    model = next(stored.rglob("trajmllm")).parent
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "--map", "map.osm.pbf", "--model", str(model), "--port", "0"])
    assert stopped.value.code == 2
    assert "asks a chat model" in capsys.readouterr().err
