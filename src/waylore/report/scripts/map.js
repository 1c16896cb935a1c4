// The page's data, and the Leaflet map. A place is [x, y], in pixels at the data's own zoom.

const MARGIN = 0.15; // of the view, drawn beyond each edge for the start of a drag
const REACH_PX = 14,
  MAX_FIT_ZOOM = 17;

/** The data is JSON, gzipped, in base 64. */
async function readData() {
  const text = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(json).json();
}

/** A row of a column from base_map.dictionary_encoded; undefined for null. */
const decoded = (column, row) => column.texts[column.codes[row]];

/** Lines from base_map.pack. Line n has the points from starts[n] up to starts[n + 1]. */
class Polylines {
  constructor({ counts, steps }) {
    this.length = counts.length;
    const starts = (this.starts = new Int32Array(counts.length + 1));
    const xy = (this.xy = Int32Array.from(steps));
    const low = (this.low = new Int32Array(2 * counts.length).fill(2 ** 31 - 1));
    const high = (this.high = new Int32Array(2 * counts.length).fill(-(2 ** 31)));
    for (let at = 2; at < xy.length; at++) xy[at] += xy[at - 2];
    counts.forEach((count, line) => {
      starts[line + 1] = starts[line] + count;
      for (let at = 2 * starts[line]; at < 2 * starts[line + 1]; at++) {
        const side = 2 * line + (at & 1); // of the line's bounding box, in x or y
        low[side] = Math.min(low[side], xy[at]);
        high[side] = Math.max(high[side], xy[at]);
      }
    });
  }

  points(line) {
    const xy = this.xy.subarray(2 * this.starts[line], 2 * this.starts[line + 1]);
    return range(xy.length / 2).map((at) => [xy[2 * at], xy[2 * at + 1]]);
  }

  touches(line, left, top, right, bottom) {
    const { low, high } = this;
    const x = 2 * line;
    return low[x] <= right && low[x + 1] <= bottom && high[x] >= left && high[x + 1] >= top;
  }

  /** The nearest line within `reach` of a place, and its distance; line -1 if there is none. */
  nearest([x, y], reach) {
    const found = { line: -1, distance: reach };
    for (let line = 0; line < this.length; line++) {
      if (!this.touches(line, x - reach, y - reach, x + reach, y + reach)) continue;
      const distance = distanceToLine([x, y], this.points(line));
      if (distance < found.distance) Object.assign(found, { line, distance });
    }
    return found;
  }
}

function distanceToLine(place, line) {
  const [from, points] = [L.point(place), line.map((point) => L.point(point))];
  const toStep = (end, at) => L.LineUtil.pointToSegmentDistance(from, points[at - 1] ?? end, end);
  return Math.min(...points.map(toStep));
}

class RoadMap {
  /**
   * `onPick(place, reach)` is called on a click, and on Enter for the centre; `onMove(position)`
   * when the reader has moved the map.
   */
  constructor(base, onPick, onMove) {
    this.base = base;
    this.roads = new Polylines(base.roads);
    this.renderer = new Renderer(base, this.roads);
    this.layers = { strokes: [], lanes: [], selected: [] };
    const map = (this.leaflet = L.map("map", {
      attributionControl: false,
      preferCanvas: true,
      trackResize: false,
      scrollWheelZoom: false,
      maxZoom: 19,
      zoomSnap: 0.25,
      zoomAnimation: !matchMedia("(prefers-reduced-motion)").matches,
    }));
    this.container = map.getContainer();
    this.home();
    const title = "Show everything";
    const home = el("a", { href: "#map", role: "button", title, "aria-label": title }, "⌂");
    L.DomEvent.on(home, "click", L.DomEvent.stop).on(home, "click", () => {
      this.home();
      onMove(this.position());
    });
    L.DomEvent.disableClickPropagation(map.zoomControl.getContainer().appendChild(home));
    L.control.scale({ imperial: false, position: "bottomleft" }).addTo(map);
    // An overlay takes any element, and stretches it while a zoom is under way.
    this.image = L.svgOverlay(this.renderer.canvas, map.getBounds(), { pane: "tilePane" });
    this.image.addTo(map);
    this.overlays = L.featureGroup().addTo(map);
    const resize = () => this.unasked(() => map.invalidateSize());
    new ResizeObserver(resize).observe(this.container); // the legend may wrap
    map.on("moveend", () => this.isUnasked || onMove(this.position()));
    map.on("moveend resize", () => this.render());
    // The wheel scrolls the page until the map has the focus.
    map.on("focus", () => map.scrollWheelZoom.enable());
    map.on("blur", () => map.scrollWheelZoom.disable());
    const pick = (latLng) => {
      const { x, y } = map.project(latLng, base.zoom);
      onPick([x, y], REACH_PX * 2 ** (base.zoom - map.getZoom()));
    };
    map.on("click", (event) => pick(event.latlng));
    map.on("keypress", ({ originalEvent: key }) => {
      if (key.key === "Enter" && key.target === this.container) pick(map.getCenter());
    });
  }

  /** Colour pieces of road and, if there are `lanes`, each direction when zoomed in. */
  colourRoads(strokes, lanes = []) {
    Object.assign(this.layers, { strokes, lanes });
    this.render();
  }

  render() {
    const map = this.leaflet;
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      const view = map.getPixelBounds();
      const margin = view.getSize().multiplyBy(MARGIN).round();
      const bounds = L.bounds(view.min.subtract(margin), view.max.add(margin));
      this.renderer.render(bounds, map.getZoom(), this.layers);
      this.image.setBounds(L.latLngBounds(map.unproject(bounds.min), map.unproject(bounds.max)));
      document.body.dataset.drawn = "yes";
    });
  }

  /** Replace the lines, dots and pins over the roads, and the pieces that have a halo. */
  setOverlays(overlays, selected = []) {
    if (selected.length || this.layers.selected.length) this.render();
    this.layers.selected = selected;
    this.overlays.clearLayers();
    present(overlays).forEach((overlay) => this.overlays.addLayer(overlay));
  }

  home() {
    this.fit(this.base.view, MAX_FIT_ZOOM, 8);
  }

  fit(places, maxZoom = MAX_FIT_ZOOM, marginY = 45) {
    if (!places.length) return;
    const map = this.leaflet;
    const bounds = L.latLngBounds(places.map((place) => this.latLng(place)));
    this.unasked(() => {
      map.invalidateSize();
      const marginX = Math.min(2 * marginY, map.getSize().x / 8); // labels are wide
      map.fitBounds(bounds, { padding: [marginX, marginY], maxZoom, animate: false });
    });
  }

  /** Run a move that the reader did not make. */
  unasked(move) {
    this.isUnasked = true;
    move();
    this.isUnasked = false;
  }

  /** The zoom, latitude and longitude, as text for a link. */
  position() {
    const { lat, lng } = this.leaflet.getCenter();
    return [this.leaflet.getZoom(), lat.toFixed(5), lng.toFixed(5)].join("_");
  }

  moveTo(position) {
    const [zoom, lat, lon] = position.split("_").map(Number);
    if (position === this.position() || ![zoom, lat, lon].every(Number.isFinite)) return;
    this.unasked(() => this.leaflet.setView([lat, lon], zoom, { animate: false }));
  }

  latLng(place) {
    return this.leaflet.unproject(place, this.base.zoom);
  }

  line(parts, { colour: color, width: weight, dashed, opacity = 1 }) {
    const latLngs = parts.map((part) => part.map((place) => this.latLng(place)));
    const dashArray = dashed && `1 ${2 * weight}`;
    return L.polyline(latLngs, { color, weight, opacity, dashArray, interactive: false });
  }

  dot(place, color, fillColor, radius) {
    const style = { color, weight: 1.5, fillColor, fillOpacity: 1, radius, interactive: false };
    return L.circleMarker(this.latLng(place), style);
  }

  pin(place, text, colour, side = "") {
    const html = el("span", { style: `background: ${colour}` }, text);
    return this.marker(place, html, `pin ${side}`, side ? 1000 : 0);
  }

  /** Arrows that show which way a line was travelled. */
  arrows(line, count, colour) {
    const points = line.map((place) => L.point(place));
    return range(count).map((one) => {
      const { at, along, length } = interpolate(points, (one + 0.5) / count);
      const style = `background: ${colour}; rotate: ${Math.atan2(along.y, along.x)}rad`;
      return length > 0 && this.marker(at, el("span", { style }), "arrow", -1000);
    });
  }

  marker(place, html, className, zIndexOffset) {
    const icon = L.divIcon({ html, className, iconSize: [0, 0] });
    const options = { icon, zIndexOffset, keyboard: false, interactive: false };
    return L.marker(this.latLng(place), options);
  }

  roadName(piece) {
    return decoded(this.base.name, piece) ?? `Unnamed road, way ${decoded(this.base.way, piece)}`;
  }
}
