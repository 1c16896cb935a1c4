"""Pictures a second at 768 px, beside a warm headless Chromium that draws them with Leaflet.

    python benchmarks/drawing_speed.py TRIPS MAP [--trips 200] [--peer] [--rasterisers]
        [--samples FOLDER]

Each trip gives three scenes: the whole city, the whole trip, and its middle quarter. They take
turns at the road, POI and signal layers. Every timed picture is new, so labels are rendered as they
first come up. Finding what lies near a line is timed apart, and the browser is handed the result.
The browser and the other rasterisers draw the first 30 scenes of each kind.
`--peer` needs `chromium` and benchmarks/requirements.txt.

`--rasterisers` times the rasteriser alone, in CPU time, beside Pillow's ImageDraw and matplotlib's
Agg. All three draw the same lines and polygons (base map, trip and scale bar), already projected
and simplified, with no text and no encoding. The libraries get their polylines ready-made. Pillow
is anti-aliased by 4 x 4 supersampling, and is spared round joins and caps. Agg's renderer is called
directly, with one path for each pen. The difference from Waylore's pixels is a mean, out of 255.
"""

import argparse
import io
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from leaflet_peer import browser
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgb
from matplotlib.path import Path as AggPath
from matplotlib.transforms import Affine2D
from PIL import Image, ImageDraw

from waylore.city import read_city
from waylore.city.routes import route_points
from waylore.drawing import Line, View, draw, end_marks, nearby
from waylore.drawing.canvas import Canvas
from waylore.drawing.picture import GROUND
from waylore.matching import match_trips
from waylore.trips import read_trips

THETA_M = 50
LAYERS = ("pieces", "pois", "signals")
WARM_UP, PEER_PICTURES = 3, 30
SIZE_PX, SUPERSAMPLING = 768, 4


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


def canvas_calls(city, scene):
    """The strokes and fills of a scene, as (method of Canvas, arguments)."""
    calls = []
    recorders = {
        name: lambda _, *arguments, name=name: calls.append((name, arguments))
        for name in ("stroke_together", "fill")
    }
    with mock.patch.multiple(Canvas, **recorders):
        draw(city, scene.view, scene.lines)
    return calls


def polylines(edges):
    """Edges chained wherever one starts at the end of the one before."""
    breaks = np.flatnonzero((edges[1:, :2] != edges[:-1, 2:]).any(axis=1)) + 1
    return [np.vstack([run[:, :2], run[-1, 2:]]) for run in np.split(edges, breaks) if len(run)]


def library_layers(calls):
    """The calls as (polylines, colour, width), where a polygon's width is None."""
    for name, arguments in calls:
        if name == "fill":
            edges, areas, colours = arguments
            for area in np.unique(areas):
                rings = polylines(edges[areas == area])
                # Pillow has no holes, so every ring is joined to the first by a slit.
                outline = np.vstack([part for ring in rings for part in (ring, rings[0][:1])])
                yield [outline], "#" + int(colours[area]).to_bytes(3, "little").hex(), None
            continue
        strokes = [(polylines(edges), *style) for edges, *style in arguments[0] if len(edges)]
        yield from ((lines, pen.casing, width) for lines, width, pen in strokes if pen.casing_px)
        for lines, width, pen in strokes:
            if width > 2 * pen.casing_px:
                yield lines, pen.colour, width - 2 * pen.casing_px


def with_waylore(calls):
    canvas = Canvas(View(0.0, 0.0, 1.0, SIZE_PX), GROUND)
    for name, arguments in calls:
        getattr(canvas, name)(*arguments)
    return canvas


def for_pillow(calls):
    return [
        ([(line * SUPERSAMPLING).ravel().tolist() for line in lines], colour, width)
        for lines, colour, width in library_layers(calls)
    ]


def with_pillow(layers):
    image = Image.new("RGB", (SIZE_PX * SUPERSAMPLING,) * 2, GROUND)
    painter = ImageDraw.Draw(image)
    for lines, colour, width in layers:
        for line in lines:
            if width is None:
                painter.polygon(line, colour)
            else:
                painter.line(line, colour, round(width * SUPERSAMPLING))
    return image.reduce(SUPERSAMPLING)


def for_agg(calls):
    ground = AggPath(AggPath.unit_rectangle().vertices * SIZE_PX)
    return [(ground, to_rgb(GROUND), None)] + [
        (AggPath.make_compound_path(*map(AggPath, lines)), to_rgb(colour), width)
        for lines, colour, width in library_layers(calls)
    ]


def with_agg(layers):
    renderer = RendererAgg(SIZE_PX, SIZE_PX, dpi=72)  # so that a point is a pixel
    y_down = Affine2D().scale(1, -1).translate(0, SIZE_PX)
    context = renderer.new_gc()
    context.set_snap(False)
    context.set_capstyle("round")
    for path, colour, width in layers:
        context.set_foreground(colour)
        context.set_linewidth(width or 0)
        renderer.draw_path(context, path, y_down, None if width else colour)
    return renderer.buffer_rgba()


def compare_rasterisers(city, chosen):
    calls = [canvas_calls(city, scene) for scene in chosen[: WARM_UP + PEER_PICTURES]]
    own_ms = 1000 / rates(with_waylore, calls)[1]
    own = np.array(Image.open(io.BytesIO(with_waylore(calls[0]).encode("png"))), float)
    report = f"  rasteriser alone, CPU ms a picture: waylore {own_ms:.1f}"
    for name, prepare, work in (("Pillow", for_pillow, with_pillow), ("Agg", for_agg, with_agg)):
        layers = [prepare(each) for each in calls]
        cpu_ms = 1000 / rates(work, layers)[1]
        difference = np.abs(np.asarray(work(layers[0]))[..., :3] - own).mean()
        report += f", {name} {cpu_ms:.1f} ({cpu_ms / own_ms:.1f}x, difference {difference:.1f})"
    print(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="TRIPS")
    parser.add_argument("map", metavar="MAP")
    parser.add_argument("--trips", type=int, default=200)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--rasterisers", action="store_true")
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
            if options.rasterisers:
                compare_rasterisers(city, chosen)
            if options.samples:
                (options.samples / f"{scale}.jpg").write_bytes(ours(chosen[1]))
                if peer:
                    (options.samples / f"{scale}-leaflet.jpg").write_bytes(peer.picture(calls[1]))


if __name__ == "__main__":
    main()
