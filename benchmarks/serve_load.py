"""Two copies of `waylore serve` behind nginx, under wrk, with a model swap and a killed worker.

    python benchmarks/serve_load.py MAP TRIPS [--minutes 10] [--workers 2] [--keep FOLDER]

It needs nginx and wrk, and uses the configuration in docs/serve.md on free loopback ports. Every
reply is compared, byte for byte, with that of an idle server that has the old model or the new.
A table of 1,000 by 1,000 is asked for every few seconds. The model is replaced after a third of the
time, and a worker is killed after a half. FOLDER keeps the two models. It exits with 1 if a check
fails.
"""

import argparse
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np
import psutil

import waylore as wl
from waylore._io.files import whole_folder

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from tests.serve.running import RunningServer, wait_for  # noqa: E402

TRAINING_TRIPS, REQUESTS, TABLE_POINTS, CONNECTIONS = 5_000, 1_000, 1_000, 64
TABLE_PAUSE_S, PROBE_PAUSE_S = 3.0, 0.02
MOST_GROWTH, MOST_TAKING_UP_S, MOST_START_S = 1.05, 60, 5

NGINX = """daemon off; pid nginx.pid; events {}
http {
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  add_header X-Number $http_x_number always;  # wrk does not say which request a reply is for
  add_header X-Copy $upstream_addr always;
  %s
}
"""
LUA = """
local threads, cases, next = {}, {}, 0
function setup(thread) threads[#threads + 1] = thread end
function init(arguments)
  counts = {}
  for line in io.lines(arguments[1]) do
    local method, path, body, old, new = line:match("^(.-)\\t(.-)\\t(.-)\\t(.-)\\t(.-)$")
    local headers = {["X-Number"] = #cases + 1}
    cases[#cases + 1] = {wrk.format(method, path, headers, body ~= "" and body or nil), old, new}
  end
end
function request() next = next % #cases + 1; return cases[next][1] end
local function count(name) counts[name] = (counts[name] or 0) + 1 end
function response(status, headers, body)
  local _, old, new = unpack(cases[tonumber(headers["X-Number"])])
  count("copy " .. (headers["X-Copy"] or ""):match("%d*$"))
  if status == 503 then count("busy")
  elseif status >= 500 then count("failed")
  elseif body == old and body == new then count("either")
  elseif body == old then count("old"); counts.last_old = os.time()
  elseif body == new then count("new")
  else count("wrong") end
end
function done(summary, latency)
  local errors, found = summary.errors, threads[1]:get("counts")
  found.lost = errors.connect + errors.read + errors.write + errors.timeout
  found.requests, found.most_ms = summary.requests, latency.max / 1000
  found.median_ms, found.p99_ms = latency:percentile(50) / 1000, latency:percentile(99) / 1000
  for name, value in pairs(found) do print("=" .. name .. "=" .. value) end
end
"""


def fit_models(arguments, trips, folder):
    """On two samples of the trips, so that their answers differ."""
    order = np.random.default_rng(0).permutation(len(trips))
    for name, rows in (("old", order[::2]), ("new", order[1::2])):
        if not (folder / name).exists():
            some = trips.take(np.sort(rows[:TRAINING_TRIPS]))
            wl.fit("travel-time", some, arguments.map, engine="classic").save(folder / name)
    return folder / "old", folder / "new"


def make_requests(trips):
    """Of each 50: 44 routes, 2 nearest, and a match, a table of 10, a prediction, an isochrone."""
    rows = np.random.default_rng(1).integers(len(trips), size=max(REQUESTS, TABLE_POINTS))
    spans = [slice(*trips.offsets[row : row + 2]) for row in rows]
    lines = [np.column_stack([trips.lon[at], trips.lat[at]]).round(6).tolist() for at in spans]
    starts, requests = [line[0] for line in lines], []

    def osrm(service, points, query):
        text = ";".join(f"{lon},{lat}" for lon, lat in points)
        return "GET", f"/{service}/v1/driving/{text}?{query}", ""

    for number, (span, line) in enumerate(zip(spans[:REQUESTS], lines, strict=False)):
        times, ends = trips.time[span].astype(int).tolist(), [line[0], line[-1]]
        leaves, (lon, lat) = f"departure={times[0]}", line[0]
        plan = {"departure": times[0], "points": [{"lon": x, "lat": y} for x, y in ends]}
        others = {
            0: osrm("nearest", ends[:1], "number=1"),
            10: osrm("match", line[:50], f"timestamps={';'.join(map(str, times[:50]))}"),
            20: osrm("table", starts[number - 10 : number], leaves),
            25: osrm("nearest", ends[1:], "number=3"),
            30: ("POST", "/v1/predict/travel-time", json.dumps({"trips": [plan]})),
            40: ("GET", f"/v1/isochrones?lon={lon}&lat={lat}&minutes=2&{leaves}", ""),
        }
        requests.append(others.get(number % 50) or osrm("route", ends, leaves))
    return requests, osrm("table", starts[:TABLE_POINTS], leaves)


def ask(connection, request):
    method, path, body = request
    connection.request(method, path, body.encode() or None)
    reply = connection.getresponse()
    return reply.status, reply.read()


class Client(threading.Thread):
    """Repeats a request. `calls` has the start, the end and the outcome of each."""

    def __init__(self, port, request, right, pause_s):
        super().__init__()
        self.connection = HTTPConnection("127.0.0.1", port, timeout=120)
        self.request, self.right, self.pause_s = request, right, pause_s
        self.calls, self.done = [], threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        self.join()

    def run(self):
        while not self.done.wait(self.pause_s):
            began, outcome = time.monotonic(), "failed"
            try:
                status, body = ask(self.connection, self.request)
                if status == 503:
                    outcome = "busy"
                elif status < 500:
                    outcome = "right" if body in self.right else "wrong"
            except (OSError, HTTPException):
                self.connection.close()
            self.calls.append((began, time.monotonic(), outcome))

    def count(self, outcome):
        return sum(call[2] == outcome for call in self.calls)


def beside_tables(title, probe, tables):
    """Print the times of routes during tables and between them. Returns whether they kept going."""
    routes, large = (np.array([call[:2] for call in one.calls]) for one in (probe, tables))
    during = ((routes[:, :1] >= large[:, 0]) & (routes[:, :1] <= large[:, 1])).any(axis=1)
    route_ms, table_ms = 1000 * np.diff(routes)[:, 0], 1000 * np.median(np.diff(large))
    print(f"{title}: {len(large)} large tables, median {table_ms:.0f} ms")
    for name, chosen in (("between tables", ~during), ("during a table", during)):
        median, p99 = np.percentile(route_ms[chosen], [50, 99])
        print(f"  {chosen.sum():,} routes {name}: median {median:.1f} ms, 99% {p99:.1f} ms")
    return np.percentile(route_ms[during], 99) < table_ms / 2


@contextmanager
def serving(folder, name, *flags):
    began = time.monotonic()
    server = RunningServer(folder / f"{name}.log", *flags)
    server.ready_s = time.monotonic() - began
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def running(*words, **options):
    with subprocess.Popen(list(map(str, words)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def nginx(folder, copies):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ports = {"8080": port, "5001": copies[0].port, "5002": copies[1].port}
    [text] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/serve.md").read_text(), re.S)
    text, count = re.subn(r"(?<=127\.0\.0\.1:)\d+", lambda found: str(ports[found[0]]), text)
    assert count == len(ports)
    (folder / "nginx.conf").write_text(NGINX % text)
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with running(program, "-p", folder, "-c", "nginx.conf", "-e", "stderr") as process:
        wait_for(lambda: psutil.Process(process.pid).net_connections(), 10)
        yield port


def idle_answers(arguments, folder, model, requests, table):
    """The right replies by one model, and two checks that need an idle server."""
    with serving(folder, model.name, "--map", arguments.map, "--model", model) as server:
        connection = HTTPConnection("127.0.0.1", server.port)
        replies = [ask(connection, request) for request in (*requests, table)]
        assert np.mean([status == 200 for status, _ in replies]) > 0.9
        assert replies[1][0] == replies[-1][0] == 200
        bodies = [body for _, body in replies]
        with (
            Client(server.port, requests[1], bodies[1:2], PROBE_PAUSE_S / 4) as probe,
            Client(server.port, table, bodies[-1:], 0.3) as tables,
        ):
            wait_for(lambda: len(tables.calls) >= 5)
    print(f"One worker with the {model.name} model: ready in {server.ready_s:.1f} s")
    return bodies, server.ready_s, beside_tables("  Otherwise idle", probe, tables)


def memory_mb(copies):
    total = 0
    for copy in copies:
        for process in (psutil.Process(copy.process.pid), *copy.workers):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total / 1e6


def under_wrk(folder, port, seconds, copies, new_model):
    """wrk's counts, and the memory in each second."""
    (folder / "check.lua").write_text(LUA)
    flags = f"-t1 -c{CONNECTIONS} -d{seconds}s --timeout 60s -s check.lua".split()
    words = "wrk", *flags, f"http://127.0.0.1:{port}", "--", "cases.tsv"
    memory, began = [], time.monotonic()
    with running(*words, cwd=folder, stdout=subprocess.PIPE, text=True) as wrk:
        for second in range(seconds):
            time.sleep(max(began + second - time.monotonic(), 0))
            memory.append(memory_mb(copies))
            if second == seconds // 3:
                with whole_folder(folder / "eta", "a model") as staged:
                    shutil.copytree(new_model, staged, dirs_exist_ok=True)
                swapped = time.time()
            if second == seconds // 2:
                max(copies[0].workers, key=lambda one: len(one.net_connections())).kill()
        printed = wrk.communicate()[0]
    counts = {name: float(value) for name, value in re.findall(r"(?m)^=(.*)=(.*)$", printed)}
    counts["taking_up_s"] = counts.pop("last_old") + 1 - swapped
    return dict.fromkeys(("wrong", "failed", "busy", "new"), 0) | counts, np.array(memory)


def run(arguments, folder):
    trips, seconds = wl.read_trips(arguments.trips), round(60 * arguments.minutes)
    models = fit_models(arguments, trips, arguments.keep or folder)
    requests, table = make_requests(trips)
    (old, _, _), (new, ready_s, kept_going) = (
        idle_answers(arguments, folder, model, requests, table) for model in models
    )
    cases = zip(requests, old, new, strict=False)
    lines = [b"\t".join([*map(str.encode, request), *right]) for request, *right in cases]
    (folder / "cases.tsv").write_bytes(b"\n".join(lines))
    shutil.copytree(models[0], folder / "eta")
    flags = "--map", arguments.map, "--model", folder / "eta", "--workers", arguments.workers
    with ExitStack() as stack:
        copies = [stack.enter_context(serving(folder, name, *flags)) for name in "ab"]
        port = stack.enter_context(nginx(folder, copies))
        with (
            Client(port, requests[1], (old[1], new[1]), PROBE_PAUSE_S) as probe,
            Client(port, table, (old[-1], new[-1]), TABLE_PAUSE_S) as tables,
        ):
            counts, memory = under_wrk(folder, port, seconds, copies, models[1])
        workers = sum(copy.metric("waylore_workers") for copy in copies)

    wrong, failed, busy = (
        counts[name] + probe.count(name) + tables.count(name)
        for name in ("wrong", "failed", "busy")
    )
    shares = [counts.get(f"copy {copy.port}", 0) / counts["requests"] for copy in copies]
    print(
        f"wrk, {seconds} s: {counts['requests']:,.0f} requests, {counts['requests'] / seconds:,.0f}"
        f" a second; median {counts['median_ms']:.0f} ms, 99% {counts['p99_ms']:.0f} ms, most "
        f"{counts['most_ms']:,.0f} ms\n  {wrong:.0f} wrong, {failed:.0f} failed, {busy:.0f} busy, "
        f"{counts['lost']:.0f} lost; by copy {shares[0]:.0%} and {shares[1]:.0%}\n"
        f"  {counts['old']:,.0f} by the old model and {counts['new']:,.0f} by the new; the last "
        f"by the old came within {counts['taking_up_s']:.0f} s of the swap"
    )
    kept_going &= beside_tables("Under wrk", probe, tables)
    tenths = [np.median(part) for part in np.array_split(memory, 10)]
    print("Resident MB of both copies, by tenth of the run:", *(f"{mb:.0f}" for mb in tenths))
    return {
        "no wrong answer": not wrong,
        "no failed request": not failed + busy + counts["lost"],
        "both copies answered": min(shares) > 0.2,
        "the new model took over": counts["new"] > 0 and counts["taking_up_s"] < MOST_TAKING_UP_S,
        "the worker was replaced": workers == 2 * arguments.workers,
        "memory is flat (the last tenth beside the third)": tenths[9] < MOST_GROWTH * tenths[2],
        "routes do not wait for a table (99% take under half its time)": kept_going,
        f"ready within {MOST_START_S} s": ready_s < MOST_START_S,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path)
    parser.add_argument("trips")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--workers", type=int, default=2, help="in each copy")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    with tempfile.TemporaryDirectory() as folder:
        checks = run(parser.parse_args(), Path(folder))
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
