"""The router's speed beside OSRM's, and its routes against plain Dijkstra.

    python benchmarks/routing_speed.py speed MAP TRIPS [--osrm PACKAGE --osrm-data FOLDER]
    python benchmarks/routing_speed.py check MAP
    python benchmarks/routing_speed.py generate MAP --towns 8 --streets 63 --apart-km 90

Times are CPU seconds on one thread, with kernels already compiled. PACKAGE is the `osrm` folder of
the wheel `osrm-bindings`. FOLDER keeps OSRM's prepared map and the time that it took; empty it to
time that again. OSRM is asked over HTTP on 127.0.0.1, and only its server's CPU time counts.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

os.environ |= {"POLARS_MAX_THREADS": "1", "OSMIUM_POOL_THREADS": "1", "OMP_NUM_THREADS": "1"}

import numpy as np
import osmium
import osrm_peer

from waylore._core.geometry import LocalProjection
from waylore.city import Access, read_city
from waylore.city.routes import locate
from waylore.routing.isochrones import isochrones
from waylore.routing.matrix import travel_matrix
from waylore.routing.router import TurnTimes, build_router, fastest_routes
from waylore.routing.snapping import snap
from waylore.trips import read_trips

sys.path.append(str(Path(__file__).parents[1]))
from tests.routing.reference import Reference, penalty_s

SIZES = (200, 1_000)
PAIRS = 20_000


def timed(work, repeats=1, clock=time.process_time):
    """The result of some work, and the median of its seconds."""
    seconds = []
    for _ in range(repeats):
        start, result = clock(), work()
        seconds.append(clock() - start)
    return result, float(np.median(seconds))


def prepare(path):
    """A router from the file, with an empty cache. Prints the time and memory of each step."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WAYLORE_CACHE"] = folder
        write_towns(Path(folder, "small.osm.pbf"), 1, 4, 0)
        small = read_city(Path(folder, "small.osm.pbf"))
        snap(build_router(small).city, random_points(small, 1))  # loads the kernels
        for label in ("prepare from the file", "prepare from the cache"):
            city, read_s = timed(partial(read_city, path))
            read_mb = peak_mb()
            router, build_s = timed(partial(build_router, city))
            _, index_s = timed(partial(snap, city, random_points(city, 1)))
            steps = f"read {read_s:.2f}, hierarchy {build_s:.2f}, snapping index {index_s:.2f}"
            print(f"{label}: {read_s + build_s + index_s:.2f} s ({steps})")
            if label.endswith("file"):
                print(f"  peak memory: {read_mb:.0f} MB after reading, {peak_mb():.0f} MB in all")
    graph = router.graph
    own_mb = sum(array.nbytes for array in (*graph.metric, graph.costs.segment, graph.costs.turn))
    print(f"{len(city):,} segments, {len(graph.hierarchy.upper):,} arcs")
    print(f"customise: {timed(lambda: build_router(city), 3)[1]:.3f} s, {own_mb / 1e6:.0f} MB")
    return router


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def random_points(city, count, seed=0):
    random = np.random.default_rng(seed)
    segment = random.choice(np.flatnonzero(city.network.access == Access.OPEN), count)
    return np.array(locate(city, segment, city.network.length_m[segment] * random.random(count)))


def speed(options):
    router, trips = prepare(options.map), read_trips(options.trips)
    chosen = np.random.default_rng(0).choice(np.flatnonzero(trips.fix_counts > 1), PAIRS)
    origins, destinations = (
        np.array([trips.lon[fix], trips.lat[fix]])
        for fix in (trips.offsets[chosen], trips.offsets[chosen + 1] - 1)
    )
    routes, seconds = timed(lambda: fastest_routes(router, origins, destinations, jobs=1), 3)
    print(f"a route: {seconds / PAIRS * 1e6:.0f} us ({np.mean(routes.counts > 0):.2%} found)")
    for size in SIZES:
        ends = origins[:, :size], destinations[:, :size]
        seconds = timed(partial(travel_matrix, router, *ends, jobs=1), 5)[1]
        print(f"matrix of {size:,}: {seconds:.3f} s")
    seconds = timed(lambda: isochrones(router, origins[:, 0], [300, 600, 900]), 3)[1]
    print(f"isochrones of 5, 10 and 15 minutes: {seconds:.2f} s")
    if options.osrm:
        with osrm_server(options) as ask:
            for size in SIZES:
                points = np.hstack([origins[:, :size], destinations[:, :size]])
                for annotations in ("duration", "duration,distance"):
                    print(
                        f"OSRM matrix of {size:,}, {annotations}: {ask(points, annotations):.3f} s"
                    )


@contextmanager
def osrm_server(options):
    """Prepare and start OSRM. Yields a function that times a table from half of some points."""
    base = osrm_peer.prepared(options.osrm, options.map, options.osrm_data)

    def get(url):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", url)
        reply = connection.getresponse()
        body = reply.read()
        if reply.status != 200:
            sys.exit(f"OSRM answered {reply.status}: {body[:200]}")

    def ask(points, annotations):
        places = ";".join(f"{lon:.6f},{lat:.6f}" for lon, lat in points.T)
        halves = np.split(np.arange(points.shape[1]).astype(str), 2)
        query = "sources={}&destinations={}".format(*map(";".join, halves))
        url = f"/table/v1/car/{places}?{query}&annotations={annotations}&skip_waypoints=true"
        return timed(partial(get, url), 5, lambda: sum(server.cpu_times()[:2]))[1]

    with osrm_peer.routed(options.osrm, base) as (server, port):
        yield ask


def check(options):
    """Route between random places by random times, and compare each cost with Dijkstra's."""
    city = prepare(options.map).city
    network, random = city.network, np.random.default_rng(0)
    seconds = network.length_m / network.speed_mps * random.uniform(1, 2, len(city))
    router = build_router(city, seconds)
    reference = Reference(city, seconds, TurnTimes().by_turn(city))
    origins, ends = (snap(city, random_points(city, n, n)) for n in (options.origins, 100))
    errors_s, lengths_m, route_s, wrong = [], [], 0, 0
    matrix_s, matrix_m = travel_matrix(router, origins, ends)
    for row, origin in enumerate(origins.places):
        starts = origins.take(np.full(len(ends), row))
        routes, taken_s = timed(partial(fastest_routes, router, starts, ends, jobs=1))
        route_s += taken_s
        for pair, least in enumerate(reference.least_costs(origin, ends.places)):
            route = routes.take(np.array([pair]))
            wrong += matrix_s[row, pair] != np.float32(routes.seconds[pair])
            if np.isinf(least) or not len(route.segment):
                wrong += np.isinf(least) != np.isinf(routes.seconds[pair])
                continue
            penalties_s = sum(map(penalty_s, (origin, ends.places[pair]), route.segment[[0, -1]]))
            errors_s.append(abs(reference.route_s(route) + penalties_s - least))
            lengths_m.append(route.length_m[0])
            wrong += not reference.is_legal(route.segment.tolist())
            wrong += not np.isclose(matrix_m[row, pair], route.length_m[0], atol=0.01)
    print(f"{matrix_s.size:,} pairs, {len(errors_s):,} with a route, {wrong} wrong")
    print(f"greatest difference from Dijkstra's cost: {max(errors_s):.1e} s")
    print(f"longest {max(lengths_m) / 1e3:.0f} km; {sum(m > 6e5 for m in lengths_m)} over 600 km")
    print(f"a route: {route_s / matrix_s.size * 1e6:.0f} us")
    return int(wrong > 0 or max(errors_s) > 0.01)


def write_towns(path, towns, streets, apart_m):
    """A square of towns, each a grid with gaps and one-way streets, joined by main roads."""
    random, mutable = np.random.default_rng(0), osmium.osm.mutable
    column, row, x, y = np.indices((towns, towns, streets, streets))
    ids = np.arange(x.size).reshape(x.shape) + 1
    east_m, north_m = (
        town * apart_m + street * 120 + random.uniform(-30, 30, x.shape)
        for town, street in ((column, x), (row, y))
    )
    lon, lat = LocalProjection(10, 45).to_degrees(east_m.ravel(), north_m.ravel())
    ways = []
    for turned in (ids, ids.transpose(1, 0, 3, 2)):
        for town in turned.reshape(-1, streets, streets):
            for number, street in enumerate(town.tolist()):
                tags = {"highway": "residential" if number % 8 else "secondary"}
                tags["oneway"] = ("no", "yes", "no", "-1")[number % 4]
                kept = (
                    pair for pair in pairwise(street) if number % 8 == 0 or random.random() > 0.1
                )
                ways += [(pair, tags) for pair in kept]
        for street in (0, streets // 16 * 8):
            ends = turned[:-1, :, -1, street].ravel(), turned[1:, :, 0, street].ravel()
            ways += [(pair, {"highway": "primary"}) for pair in np.transpose(ends).tolist()]
    with osmium.SimpleWriter(str(path), overwrite=True) as writer:
        for node, location in enumerate(zip(lon.tolist(), lat.tolist(), strict=True), 1):
            writer.add(mutable.Node(id=node, location=location))
        for way, (nodes, tags) in enumerate(ways, 1):
            writer.add(mutable.Way(id=way, nodes=nodes, tags=tags))


def generate(options):
    write_towns(options.map, options.towns, options.streets, options.apart_km * 1_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands, parsers = parser.add_subparsers(required=True), {}
    for run in (speed, check, generate):
        parsers[run] = commands.add_parser(run.__name__)
        parsers[run].add_argument("map", type=Path)
        parsers[run].set_defaults(run=run)
    parsers[speed].add_argument("trips")
    parsers[speed].add_argument("--osrm", type=Path)
    parsers[speed].add_argument("--osrm-data", type=Path, default=Path("osrm-data"))
    parsers[check].add_argument("--origins", type=int, default=20)
    parsers[generate].add_argument("--towns", type=int, default=8, help="along each side")
    parsers[generate].add_argument("--streets", type=int, default=63, help="along each side")
    parsers[generate].add_argument("--apart-km", type=float, default=90)
    options = parser.parse_args()
    sys.exit(options.run(options))


if __name__ == "__main__":
    main()
