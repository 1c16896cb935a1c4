"""`waylore serve` beside `osrm-routed`, each on one thread: times, errors and agreement.

    python benchmarks/serve_osrm.py TRIPS MAP --osrm PACKAGE [--osrm-data FOLDER] [--model MODEL]

PACKAGE is the `osrm` folder of the wheel `osrm-bindings`, and FOLDER keeps OSRM's prepared map.
MODEL must have been fitted on the first nine tenths of the trips; without it, one is fitted so.
The requests are about trips of the last tenth. Both servers get the same URLs, one at a time on a
connection that stays open, but for Waylore's `departure`. A time runs until the reply is read.
Linux only, since it also reads each server's CPU clock.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import osrm_peer
import shapely

import waylore as wl
from waylore._core.geometry import LocalProjection

sys.path.append(str(Path(__file__).parents[1]))
from tests.serve.running import RunningServer

TRIPS = 1_000
TABLES = {200: 40, 1_000: 10}
"""How many tables of each size."""
TURNS = 5
"""The servers take turns, so that a busy spell of the machine falls on both."""


class Request(NamedTuple):
    """A departure of 0 is not sent."""

    url: str
    departure: float


class Server:
    """A connection to a server, and the CPU clock of its process."""

    def __init__(self, name, pid, port):
        self.name, self._connection = name, HTTPConnection("127.0.0.1", port)
        self._clock = ~pid << 3 | 2  # what clock_getcpuclockid gives

    def ask(self, requests):
        """The replies' bodies, and for each the milliseconds by the wall and the CPU clock."""
        bodies, ms = [], []
        for url, departure in requests:
            if len(bodies) % 500 == 0:  # OSRM drops a connection after 512 requests or 5 idle s
                self._connection.close()
            if self.name == "Waylore" and departure:
                url += f"&departure={departure:.0f}"
            began = self._now()
            self._connection.request("GET", url)
            bodies.append(self._connection.getresponse().read())
            ms.append(1_000 * (self._now() - began))
        return bodies, ms

    def _now(self):
        return np.array([time.perf_counter(), time.clock_gettime(self._clock)])


def places(lon, lat):
    return ";".join(map("{:.6f},{:.6f}".format, lon, lat))


def between_ends(trip, service, query):
    ends = places(trip.lon[[0, -1]], trip.lat[[0, -1]])
    return Request(f"/{service}/v1/driving/{ends}?{query}", trip.time[0])


def trace(trip, radius_m, query="", kept=slice(None)):
    """OSRM needs a radius that suits the fixes; with its default it loses many of them."""
    lon, lat, times = trip.lon[kept], trip.lat[kept], trip.time[kept]
    query += "gaps=ignore&timestamps=" + ";".join(map("{:.0f}".format, times))
    query += f"&radiuses={';'.join([str(radius_m)] * len(lon))}" if radius_m else ""
    return Request(f"/match/v1/driving/{places(lon, lat)}?{query}", 0)


def tables(trips, size, count):
    random = np.random.default_rng(size)
    for _ in range(count):
        fixes = trips.offsets[random.choice(len(trips), size, replace=False)]
        url = f"/table/v1/driving/{places(trips.lon[fixes], trips.lat[fixes])}"
        yield Request(f"{url}?annotations=duration", trips.time[fixes[0]])


def race(label, servers, requests):
    """Print each server's times. Returns each one's bodies."""
    bodies, ms = [[] for _ in servers], [[] for _ in servers]
    for server in servers:
        server.ask(requests[:1])
    step = -(-len(requests) // TURNS)
    for start in range(0, len(requests), step):
        for server, own_bodies, own_ms in zip(servers, bodies, ms, strict=True):
            found = server.ask(requests[start : start + step])
            own_bodies += found[0]
            own_ms += found[1]
    ours, theirs = (np.percentile(one, [50, 99], axis=0).T for one in ms)
    for clock, name in enumerate(("wall", "CPU")):
        figures = "".join(f"{value:10.2f}" for value in (*ours[clock], *theirs[clock]))
        ratio = theirs[clock, 0] / ours[clock, 0]
        print(f"{label:24}{name:5}{figures}{ratio:10.2f}", flush=True)
    return bodies


def durations(bodies, key):
    """NaN for a refusal, and for a trace in several matchings."""
    found = [json.loads(body).get(key, []) for body in bodies]
    if key == "durations":
        return np.array([one[0][1] if one else None for one in found], float)
    return np.array([one[0]["duration"] if len(one) == 1 else np.nan for one in found])


def report_error(label, seconds, actual_s):
    """On the trips that both answer. OSRM's best factor is chosen on these very trips."""
    both = np.isfinite(seconds).all(axis=0)
    ours, theirs, actual_s = seconds[0][both], seconds[1][both], actual_s[both]
    scaled = np.abs(np.arange(1, 4, 0.01)[:, None] * theirs - actual_s).mean(axis=1).min()
    answered = " and ".join(f"{np.isfinite(one).mean():.1%}" for one in seconds)
    print(
        f"{label}: MAE {np.abs(ours - actual_s).mean():.0f} s; OSRM "
        f"{np.abs(theirs - actual_s).mean():.0f} s, or {scaled:.0f} s by its best factor. "
        f"Answered: {answered}"
    )


def report_range(bodies, actual_s):
    routes = [json.loads(body).get("routes", [None])[0] for body in bodies]
    pairs = zip(routes, actual_s, strict=True)
    held = [one["duration_low"] <= s <= one["duration_high"] for one, s in pairs if one]
    print(f"the range holds {np.mean(held):.1%} of the trips")


def report_hidden_fixes(servers, trips, radius_m):
    """The trips have no true routes. So hide the middle fix, and see if the line passes it."""
    query, plane = (
        "geometries=geojson&overview=full&",
        LocalProjection.around(trips[0].lon, trips[0].lat),
    )
    middles = [len(trip.lon) // 2 for trip in trips]
    requests = [
        trace(trip, radius_m, query, np.arange(len(trip.lon)) != middle)
        for trip, middle in zip(trips, middles, strict=True)
    ]
    for server in servers:
        near = []
        for trip, middle, body in zip(trips, middles, server.ask(requests)[0], strict=True):
            fix = shapely.Point(*plane.to_metres(trip.lon[middle], trip.lat[middle]))
            lines = (
                shapely.linestrings(*plane.to_metres(*np.array(one["geometry"]["coordinates"]).T))
                for one in json.loads(body).get("matchings", [])
            )
            near.append(any(line.distance(fix) <= 50 for line in lines))
        print(f"{server.name}, radius {radius_m}: within 50 m of {np.mean(near):.1%} hidden fixes")


def compare(servers, held_out, options):
    usual = np.flatnonzero(abs(held_out.duration_s - 1_860) <= 1_740)
    chosen = np.random.default_rng(0).permutation(usual)[: options.count]
    trips, actual_s = [held_out.take([row]) for row in chosen], held_out.duration_s[chosen]
    print(f"{'ms':29}{'Waylore':>10}{'99th':>10}{'OSRM':>10}{'99th':>10}{'OSRM/ours':>10}")
    routes = race("route", servers, [between_ends(one, "route", "steps=false") for one in trips])
    race("route with steps", servers, [between_ends(one, "route", "steps=true") for one in trips])
    pairs = race("table of 2", servers, [between_ends(one, "table", "sources=0") for one in trips])
    starts = (f"/nearest/v1/driving/{places(one.lon[:1], one.lat[:1])}" for one in trips)
    race("nearest", servers, [Request(url, 0) for url in starts])
    matches = {
        radius_m: race(f"match, radius {radius_m}", servers, [trace(t, radius_m) for t in trips])
        for radius_m in (None, options.radius_m)
    }
    for size, count in TABLES.items():
        count = max(count * options.count // TRIPS, 1)
        bodies = race(f"table of {size:,}", servers, list(tables(held_out, size, count)))
        if not all(b'"durations"' in body for own in bodies for body in own):
            sys.exit("A table was refused.")
    report_error("route", [durations(one, "routes") for one in routes], actual_s)
    report_range(routes[0], actual_s)
    report_error("table", [durations(one, "durations") for one in pairs], actual_s)
    for radius_m, bodies in matches.items():
        seconds = [durations(one, "matchings") for one in bodies]
        report_error(f"match, radius {radius_m}", seconds, actual_s)
        report_hidden_fixes(servers, trips, radius_m)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trips", type=Path)
    parser.add_argument("map", type=Path)
    parser.add_argument("--osrm", type=Path, required=True)
    parser.add_argument("--osrm-data", type=Path, default=Path("osrm-data"))
    parser.add_argument("--model", type=Path)
    parser.add_argument("--radius-m", type=int, default=20)
    parser.add_argument("--count", type=int, default=TRIPS, help="of trips")
    options = parser.parse_args()
    trips = wl.read_trips(options.trips)
    earlier, later = np.split(np.argsort(trips.departure, kind="stable"), [len(trips) * 9 // 10])
    base = osrm_peer.prepared(options.osrm, options.map, options.osrm_data)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if (model := options.model) is None:
            fitted = wl.fit("travel-time", trips.take(earlier), options.map, engine="classic")
            fitted.save(model := folder / "model")
        ours = RunningServer(folder / "log", "--map", options.map, "--model", model, "--jobs", 1)
        stack.callback(ours.stop)
        theirs, port = stack.enter_context(osrm_peer.routed(options.osrm, base))
        servers = (
            Server("Waylore", ours.workers[0].pid, ours.port),
            Server("OSRM", theirs.pid, port),
        )
        compare(servers, trips.take(later), options)


if __name__ == "__main__":
    main()
