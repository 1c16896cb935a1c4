"""Pictures a second at 768 px, beside a warm headless Chromium that draws them with Leaflet.

    python benchmarks/drawing_speed.py TRIPS MAP [--trips 200] [--peer] [--samples FOLDER]

Each trip gives three scenes: the whole city, the whole trip, and its middle quarter. They take
turns at the road, POI and signal layers. Every timed picture is new, so labels are set as they
first come up. Finding what lies near a line is timed apart, and the browser is handed the result.
The browser draws the first 30 scenes of each kind.
`--peer` needs `chromium` and benchmarks/requirements.txt.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from leaflet_peer import browser

from waylore.city import read_city
from waylore.city.routes import route_points
from waylore.drawing import Line, View, draw, end_marks, nearby
from waylore.matching import match_trips
from waylore.trips import read_trips

THETA_M = 50
LAYERS = ("pieces", "pois", "signals")
WARM_UP, PEER_PICTURES = 3, 30


class Scene(NamedTuple):
    """The arguments of `draw`."""

    view: View
    lines: list
    marks: list
    layer: dict


def routes(trips, city, count):
    """Matched trips that have one part and a kilometre of road."""
    spread = np.linspace(0, len(trips) - 1, min(2 * count, len(trips))).astype(int)
    matched = match_trips(trips.take(spread), city, jobs=1).routes
    points, offsets = route_points(city, matched)
    first_part = np.cumsum(matched.parts) - matched.parts
    parts = first_part[(matched.parts == 1) & (matched.length_m > 1000)][:count]
    return [Line(*points[offsets[part] : offsets[part + 1], :2].T) for part in parts]


def scenes(city, lines, scale):
    for number, line in enumerate(lines):
        focus, drawn = line, [line]
        if scale == "stretch":
            middle = slice(len(line.lon) * 3 // 8, len(line.lon) * 5 // 8 + 2)
            focus = Line(line.lon[middle], line.lat[middle])
            drawn = [line._replace(role="rest"), focus]
        if scale == "city":  # a different margin each time, so that no frame can be reused
            view = View.around(city.network.lon, city.network.lat, margin=number * 1e-5)
        else:
            view = View.around(focus.lon, focus.lat)
        layer = LAYERS[number % len(LAYERS)]
        rows = getattr(nearby(city, focus, THETA_M), layer)
        yield Scene(view, drawn, end_marks(focus), {layer: rows})


def rates(work, items, cpu_s=time.process_time):
    """Items a second by the clock, and a second of processor time."""
    for item in items[:WARM_UP]:
        work(item)
    wall, cpu = time.perf_counter(), cpu_s()
    for item in items[WARM_UP:]:
        work(item)
    return (len(items) - WARM_UP) / np.array([time.perf_counter() - wall, cpu_s() - cpu])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="TRIPS")
    parser.add_argument("map", metavar="MAP")
    parser.add_argument("--trips", type=int, default=200)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--samples", type=Path, help="a folder for a picture of each kind")
    options = parser.parse_args()
    city = read_city(options.map)
    lines = routes(read_trips(options.file), city, options.trips)

    def ours(scene):
        return draw(city, scene.view, scene.lines, scene.marks, **scene.layer)

    print(f"{city}, {len(lines)} trips. Each figure is a second by the clock (of CPU).")
    print("nearby: {:.0f} ({:.0f})".format(*rates(lambda line: nearby(city, line, THETA_M), lines)))
    with browser(city) if options.peer else nullcontext() as peer:
        for scale in ("stretch", "trip", "city"):
            chosen = list(scenes(city, lines, scale))
            own = rates(ours, chosen)
            report = "{}: waylore {:.0f} ({:.0f})".format(scale, *own)
            if peer:
                calls = [peer.call(scene) for scene in chosen[: WARM_UP + PEER_PICTURES]]
                other = rates(peer.picture, calls, peer.cpu_s)
                report += ", Leaflet {:.1f} ({:.1f})".format(*other)
                report += ", {:.1f}x ({:.1f}x)".format(*own / other)
            print(report)
            if options.samples:
                (options.samples / f"{scale}.jpg").write_bytes(ours(chosen[1]))
                if peer:
                    (options.samples / f"{scale}-leaflet.jpg").write_bytes(peer.picture(calls[1]))


if __name__ == "__main__":
    main()
