"""How the maneuvers of `steps=true` agree with OSRM's, on routes that both take.

    python benchmarks/osrm_steps.py MAP --osrm PACKAGE [--osrm-data FOLDER]

PACKAGE is the `osrm` folder of the wheel `osrm-bindings`. OSRM is asked on 127.0.0.1.
"""

import argparse
import json
from collections import Counter
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import osrm_peer

import waylore as wl
from waylore.city.routes import locate
from waylore.serve.osrm import Services

PAIRS = 1_000
QUERY = "steps=true&annotations=nodes&overview=false"
APART_DEG = 0.005


def paths(city):
    """From random places on the roads to places nearby, so that both often take one route."""
    random = np.random.default_rng(0)
    segment = random.integers(len(city), size=PAIRS)
    starts = np.column_stack(locate(city, segment, city.network.length_m[segment] / 2))
    for row in np.hstack([starts, starts + random.normal(0, APART_DEG, starts.shape)]):
        yield "/route/v1/driving/{:.6f},{:.6f};{:.6f},{:.6f}".format(*row)


def maneuvers(leg):
    inner = (step["maneuver"] for step in leg["steps"][1:-1])
    return {
        tuple(np.round(one["location"], 5).tolist()): (one["type"], one.get("modifier", ""))
        for one in inner
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("map", type=Path)
    parser.add_argument("--osrm", type=Path, required=True)
    parser.add_argument("--osrm-data", type=Path, default=Path("osrm-data"))
    options = parser.parse_args()
    planner, base = (
        wl.Planner(options.map),
        osrm_peer.prepared(options.osrm, options.map, options.osrm_data),
    )
    services, pairs, routes = Services(planner), Counter(), 0
    with osrm_peer.routed(options.osrm, base) as (_, port):
        for path in paths(planner.city):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET", f"{path}?{QUERY}")
            replies = services.answer(path, QUERY)[1], json.load(connection.getresponse())
            legs = [reply["routes"][0]["legs"][0] for reply in replies if "routes" in reply]
            if len(legs) == 2 and np.array_equal(*(leg["annotation"]["nodes"] for leg in legs)):
                ours, theirs = map(maneuvers, legs)
                pairs.update((ours.get(at), theirs.get(at)) for at in ours | theirs)
                routes += 1
    theirs = [pair for pair in pairs.elements() if pair[1]]
    print(f"{routes} routes, with {len(theirs)} maneuvers of OSRM's")
    print(f"ours alone: {pairs.total() - len(theirs)}")
    print(f"of OSRM's, at the same junction: {np.mean([bool(our) for our, _ in theirs]):.0%}")
    print(
        f"with the same type and modifier: {np.mean([our == their for our, their in theirs]):.0%}"
    )
    for (our, their), count in pairs.most_common(25):
        if our != their:
            print(f"{count:6}  ours {our}, OSRM's {their}")


if __name__ == "__main__":
    main()
