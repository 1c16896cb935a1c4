"""Waylore's pictures as Leaflet draws them in a headless Chromium, from local files.

The browser has every advantage: one page that already holds the city, Leaflet's canvas renderer,
only the roads in view, no waits, no tiles, no arrows, and labels that may collide.
"""

import base64
import itertools
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import shapely

from waylore._core import ragged
from waylore._core.geometry import EARTH_RADIUS_M, METRES_PER_DEGREE
from waylore._io.tables import ATTRIBUTION
from waylore.city import ROAD_CLASSES
from waylore.drawing.picture import GROUND, LAND, ROADS

LABELS = 13
PAGE = """<!doctype html><meta charset="utf-8">
<link rel="stylesheet" href="LEAFLET/leaflet.css"><script src="LEAFLET/leaflet.js"></script>
<style>.name {font: 14px sans-serif; white-space: nowrap; text-shadow: 0 0 2px white}</style>
<body style="margin: 0"><div id="map" style="width: 768px; height: 768px"></div><script>
const map = L.map("map", {renderer: L.canvas({padding: 0}), zoomSnap: 0, zoomControl: false,
  zoomAnimation: false, fadeAnimation: false});
let roads, over = L.layerGroup();
function load(city) {
  document.getElementById("map").style.background = city.ground;
  map.setView([0, 0], 10).attributionControl.setPrefix(city.credit);
  L.control.scale({imperial: false}).addTo(map);
  for (const [fillColor, rings] of city.land)
    L.polygon(rings, {fillColor, fillOpacity: 1, stroke: false}).addTo(map);
  roads = city.roads.map(lines => lines.map(line => [L.latLngBounds(line), line]));
  L.polyline(city.rail, {color: "#6c6c76", weight: 1.6}).addTo(map);
  over.addTo(map);
}
function show(scene) {
  over.clearLayers();
  const view = map.setView(scene.centre, scene.zoom, {animate: false}).getBounds();
  const seen = roads.map(lines => lines.filter(([box]) => view.intersects(box)).map(l => l[1]));
  for (const coats of scene.roads)
    coats.forEach((style, kind) => style && L.polyline(seen[kind], style).addTo(over));
  for (const [lines, color, weight] of scene.lines) L.polyline(lines, {color, weight}).addTo(over);
  for (const [place, fillColor, radius] of scene.dots)
    L.circleMarker(place, {fillColor, radius, fillOpacity: 1, color: "white", weight: 1})
      .addTo(over);
  for (const [place, text] of scene.labels) {
    const html = Object.assign(document.createElement("span"), {textContent: text});
    L.marker(place, {icon: L.divIcon({html, className: "name"})}).addTo(over);
  }
}
</script>"""


def _places(lon, lat):
    return np.column_stack([lat, lon]).round(6).tolist()


def _vertices(shapes):
    return [shapely.get_coordinates(shape)[:, ::-1].tolist() for shape in shapes]


class Leaflet:
    """One page, driven through Chromium's debugging pipe."""

    def __init__(self, city, process, page):
        self.city, self.process, self.numbers = city, process, itertools.count()
        self.session, self.unread = {}, b""
        target = self.ask("Target.createTarget", url="about:blank")
        self.session = self.ask("Target.attachToTarget", flatten=True, **target)
        metrics = {"width": 768, "height": 768, "deviceScaleFactor": 1, "mobile": False}
        self.ask("Emulation.setDeviceMetricsOverride", **metrics)
        self.ask("Page.navigate", url=page.as_uri())
        self.run(
            'new Promise(go => document.readyState == "complete" ? go() : onload = () => go())'
        )
        land = [
            (colour, _vertices(shapely.get_rings(polygon)))
            for colour, kinds in LAND.items()
            for wkb in city.land.filter(city.land["kind"].is_in(kinds))["geometry"]
            for polygon in shapely.get_parts(shapely.from_wkb(wkb))
        ]
        classes = city.network.road_class[::2]
        roads = [self.pieces(np.flatnonzero(classes == ROAD_CLASSES.index(name))) for name in ROADS]
        rail = _vertices(shapely.from_wkb(city.rail["geometry"]))
        data = {"land": land, "roads": roads, "rail": rail, "ground": GROUND, "credit": ATTRIBUTION}
        self.run(f"load({json.dumps(data)})")

    def ask(self, method, **params):
        request = {"id": next(self.numbers), "method": method, "params": params}
        session = {} if method.startswith(("SystemInfo", "Browser")) else self.session
        self.process.stdin.write(json.dumps(request | session).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.unread:
                if not (more := self.process.stdout.read1(1 << 20)):
                    raise RuntimeError("Chromium has stopped.")
                self.unread += more
            message, _, self.unread = self.unread.partition(b"\0")
            reply = json.loads(message)
            if reply.get("id") == request["id"]:
                if "error" in reply or "exceptionDetails" in reply["result"]:
                    raise RuntimeError(reply)
                return reply["result"]

    def run(self, expression):
        self.ask("Runtime.evaluate", expression=expression, awaitPromise=True)

    def pieces(self, rows):
        network = self.city.network
        offsets, vertices = ragged.take(network.vertex_offsets, rows)
        places = _places(network.lon[vertices], network.lat[vertices])
        return [places[start:end] for start, end in itertools.pairwise(offsets)]

    def call(self, scene):
        """The script that shows a scene, made outside the timed loop."""
        view, ((layer, rows),) = scene.view, scene.layer.items()
        x, y = view.west + 384 * view.pixel, view.north - 384 * view.pixel
        lines, dots = [], [([mark.lat, mark.lon], "green", 11) for mark in scene.marks]
        labels = [([mark.lat, mark.lon], mark.kind.upper()) for mark in scene.marks]
        if layer == "pieces":
            pieces = self.pieces(rows)
            lines += [(pieces, "#14803f", 7), (pieces, "#5fd38a", 5)]
            names = zip(pieces, self.city.pieces["name"][rows], strict=True)
            named = {name: piece[0] for piece, name in names if name}
        else:
            table = getattr(self.city, layer)[rows]
            places = _places(table["lon"], table["lat"])
            dots += [(place, "purple", 4) for place in places]
            named = dict(zip(table.get_column("name", default=()), places, strict=False))
        labels += [(place, name) for name, place in named.items() if name][:LABELS]
        for line in scene.lines:
            places = _places(line.lon, line.lat)
            lines += [(places, "white", 8.5), (places, "#1447d6", 5.5)]
        roads = [[], []]
        for style in ROADS.values():
            (width, pen), shown = style.at(view.pixel_m), view.pixel_m < style.hidden_from_m
            roads[0].append(shown and {"color": pen.casing, "weight": width})
            roads[1].append(shown and width > 2 and {"color": pen.colour, "weight": width - 2})
        centre = [np.degrees(np.arctan(np.sinh(y / EARTH_RADIUS_M))), x / METRES_PER_DEGREE]
        zoom = np.log2(360 * METRES_PER_DEGREE / 256 / view.pixel)
        data = {"lines": lines, "dots": dots, "labels": labels, "roads": roads}
        return f"show({json.dumps(data | {'centre': centre, 'zoom': zoom})})"

    def picture(self, call):
        self.run(call)
        shot = self.ask("Page.captureScreenshot", format="jpeg", quality=80, optimizeForSpeed=True)
        return base64.b64decode(shot["data"])

    def cpu_s(self):
        return sum(part["cpuTime"] for part in self.ask("SystemInfo.getProcessInfo")["processInfo"])


@contextmanager
def browser(city):
    from xstatic.pkg import leaflet

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        page = Path(folder, "map.html")
        page.write_text(PAGE.replace("LEAFLET", Path(leaflet.BASE_DIR).as_uri()), encoding="utf-8")
        flags = [
            *("--headless", "--remote-debugging-pipe", f"--user-data-dir={folder}"),
            *("--disable-gpu", "--disable-background-networking"),
            *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it will not start as root otherwise
        ]
        # Chromium takes its orders on descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Leaflet(city, process, page)
            finally:
                process.terminate()
