// The Leaflet map. Every place given to it is [x, y], in pixels at the data's own zoom.

const MARGIN = 0.15; // of the view, drawn beyond each edge for the start of a drag
const REACH_PX = 14,
  CLOSEST_FIT = 17;

class Atlas {
  constructor(base) {
    this.base = base;
    this.painter = new Painter(base);
    this.roads = this.painter.roads;
    this.layers = { strokes: [], lanes: [], chosen: [] };
    this.onPick = () => {};
    const map = (this.map = L.map("map", {
      attributionControl: false,
      preferCanvas: true,
      scrollWheelZoom: false,
      maxZoom: 19,
      zoomSnap: 0.25,
      zoomAnimation: !matchMedia("(prefers-reduced-motion)").matches,
    }));
    this.home();
    const whole = el(
      "a",
      { href: "#map", role: "button", title: "Show everything", "aria-label": "Show everything" },
      "⌂",
    );
    L.DomEvent.on(whole, "click", L.DomEvent.stop).on(whole, "click", () => this.home());
    L.DomEvent.disableClickPropagation(map.zoomControl.getContainer().appendChild(whole));
    L.control.scale({ imperial: false, position: "bottomleft" }).addTo(map);
    // An overlay takes any element, and stretches it while a zoom is under way.
    this.picture = L.svgOverlay(this.painter.canvas, map.getBounds(), { pane: "tilePane" }).addTo(
      map,
    );
    this.drawn = L.featureGroup().addTo(map);
    new ResizeObserver(() => map.invalidateSize()).observe(map.getContainer()); // the legend may wrap
    map.on("moveend resize", () => this.repaint());
    // The wheel scrolls the page until the reader has turned to the map.
    map
      .on("focus", () => map.scrollWheelZoom.enable())
      .on("blur", () => map.scrollWheelZoom.disable());
    map.on("click", (event) => this.pickAt(event.latlng));
    map.on("keypress", ({ originalEvent: key }) => {
      if (key.key === "Enter" && key.target === map.getContainer()) this.pickAt(map.getCenter());
    });
  }

  pickAt(latLng) {
    const { x, y } = this.map.project(latLng, this.base.zoom);
    this.onPick([x, y], REACH_PX * 2 ** (this.base.zoom - this.map.getZoom()));
  }

  /** Colour pieces of road and, if there are `lanes`, each direction from close by. */
  paint(strokes, lanes = []) {
    Object.assign(this.layers, { strokes, lanes });
    this.repaint();
  }

  repaint() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      const view = this.map.getPixelBounds(),
        margin = view.getSize().multiplyBy(MARGIN).round();
      const bounds = L.bounds(view.min.subtract(margin), view.max.add(margin));
      this.painter.paint(bounds, this.map.getZoom(), this.layers);
      this.picture.setBounds(
        L.latLngBounds(this.map.unproject(bounds.min), this.map.unproject(bounds.max)),
      );
      document.body.dataset.drawn = "yes";
    });
  }

  /** Replace the lines, dots and pins over the roads, and the pieces that are ringed. */
  draw(layers, chosen = []) {
    if (chosen.length || this.layers.chosen.length) this.repaint();
    this.layers.chosen = chosen;
    this.drawn.clearLayers();
    present(layers).forEach((layer) => this.drawn.addLayer(layer));
  }

  home() {
    this.fit(this.base.view, CLOSEST_FIT, 8);
  }

  fit(places, maxZoom = CLOSEST_FIT, padding = 45) {
    if (!places.length) return;
    this.map.invalidateSize();
    const bounds = L.latLngBounds(places.map((place) => this.latLng(place)));
    this.map.fitBounds(bounds, {
      padding: [Math.min(2 * padding, this.map.getSize().x / 5), padding], // labels are wide
      maxZoom,
      animate: false,
    });
  }

  latLng(place) {
    return this.map.unproject(place, this.base.zoom);
  }

  line(parts, { colour, width, dashed, opacity = 1 }) {
    const latLngs = parts.map((part) => part.map((place) => this.latLng(place)));
    return L.polyline(latLngs, {
      color: colour,
      weight: width,
      opacity,
      dashArray: dashed && `1 ${2 * width}`,
      interactive: false,
    });
  }

  dot(place, colour, fillColor, radius) {
    return L.circleMarker(this.latLng(place), {
      color: colour,
      weight: 1.5,
      fillColor,
      fillOpacity: 1,
      radius,
      interactive: false,
    });
  }

  pin(place, text, colour, side = "") {
    const html = el("span", { style: `background: ${colour}` }, text);
    return this.marker(place, html, `pin ${side}`, side ? 1000 : 0);
  }

  /** Arrows that show which way a line was travelled. */
  arrows(line, count, colour) {
    const points = line.map((place) => L.point(place));
    return range(count).map((one) => {
      const { at, along, length } = wayAlong(points, (one + 0.5) / count);
      const style = `background: ${colour}; rotate: ${Math.atan2(along.y, along.x)}rad`;
      return length > 0 && this.marker(at, el("span", { style }), "arrow", -1000);
    });
  }

  marker(place, html, className, zIndexOffset) {
    const icon = L.divIcon({ html, className, iconSize: [0, 0] });
    return L.marker(this.latLng(place), { icon, zIndexOffset, keyboard: false, interactive: false });
  }

  roadName(piece) {
    return decoded(this.base.name, piece) ?? `Unnamed road, way ${decoded(this.base.way, piece)}`;
  }
}
