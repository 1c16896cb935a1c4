// Drawing land, roads and street names on one canvas.

const GREEN = "#dde8d3",
  WATER = "#cfdfe8";
const ROAD_STYLES = {
  path: { colour: "#dedad2", width: 0.6, fromZoom: 15 },
  service: { colour: "#dcd8d0", width: 0.8, fromZoom: 14 },
  unknown: { colour: "#d3cfc7", width: 1, fromZoom: 0 },
  local: { colour: "#d6d2ca", width: 1, fromZoom: 0 },
  tertiary: { colour: "#c9c4bb", width: 1.5, fromZoom: 0 },
  secondary: { colour: "#c2bdb3", width: 1.9, fromZoom: 0 },
  primary: { colour: "#b9b3a8", width: 2.3, fromZoom: 0 },
  motorway: { colour: "#aca599", width: 2.8, fromZoom: 0 },
};
const LINES_PER_PATH = 100; // browsers are far slower at one huge path than at many small ones
const LANES = { fromZoom: 15.5, widthPx: 3.5, arrowPx: 4.5, arrowFromPx: 30 };
const LABELS = { fromZoom: 14, spacingPx: 320, cellPx: 14 };

class Renderer {
  constructor(base, roads) {
    Object.assign(this, { base, roads, canvas: el("canvas", {}) });
    this.context = this.canvas.getContext("2d");
    this.green = new Polylines(base.green);
    this.water = new Polylines(base.water);
    this.classes = Object.entries(ROAD_STYLES).map(([name, style]) => {
      const pieces = range(roads.length).filter((piece) => decoded(base.class, piece) === name);
      return { ...style, pieces };
    });
  }

  /**
   * Draw these pixel bounds at a zoom. `strokes` ({colour, width, pieces}) go over the roads, or
   * when zoomed in `lanes` ({colour, segments, twoWay}) if there are any; `selected` get a halo.
   */
  render(bounds, zoom, { strokes, lanes, selected }) {
    const { min, max } = bounds;
    const size = bounds.getSize();
    const pixelRatio = Math.min(devicePixelRatio, 2);
    Object.assign(this.canvas, { width: size.x * pixelRatio, height: size.y * pixelRatio });
    this.context.scale(pixelRatio, pixelRatio);
    this.scale = 2 ** (zoom - this.base.zoom);
    this.corner = min;
    this.window = [min.x, min.y, max.x, max.y].map((px) => px / this.scale);
    this.context.lineJoin = "round";
    const widthFactor = Math.min(Math.max(2 ** ((zoom - 14) / 2), 0.5), 2);
    const classes = this.classes.filter((style) => zoom >= style.fromZoom);
    this.fill(this.green, this.base.green.area, GREEN);
    this.fill(this.water, this.base.water.area, WATER);
    classes.forEach((stroke) => this.stroke(stroke, widthFactor));
    if (lanes.length > 0 && zoom >= LANES.fromZoom) {
      this.halo(selected, 1.6);
      lanes.forEach((lane) => this.lane(lane));
    } else {
      strokes.forEach((stroke) => this.stroke(stroke, widthFactor));
      this.halo(selected, widthFactor / 2 + 0.3);
      for (const stroke of strokes) {
        const pieces = selected.filter((piece) => stroke.pieces.includes(piece));
        this.stroke({ ...stroke, pieces }, widthFactor);
      }
    }
    if (zoom >= LABELS.fromZoom) this.label(classes.reverse().flatMap((style) => style.pieces));
  }

  /** Add a line to the current path, without the points that are too close to see. */
  trace({ xy, starts }, line) {
    const { context, scale, corner } = this;
    const last = starts[line + 1] - 1;
    let lastX, lastY;
    for (let at = starts[line]; at <= last; at++) {
      const x = xy[2 * at] * scale - corner.x;
      const y = xy[2 * at + 1] * scale - corner.y;
      if (at === starts[line]) context.moveTo(x, y);
      else if (at === last || Math.abs(x - lastX) + Math.abs(y - lastY) > 1.5) context.lineTo(x, y);
      else continue;
      lastX = x;
      lastY = y;
    }
  }

  fill(rings, area, colour) {
    Object.assign(this.context, { fillStyle: colour, strokeStyle: colour, lineWidth: 1 });
    for (let ring = 0; ring < rings.length;) {
      this.context.beginPath();
      for (const own = area[ring]; area[ring] === own; ring++) {
        if (rings.touches(ring, ...this.window)) this.trace(rings, ring);
      }
      this.context.fill("evenodd");
      if (colour === WATER) this.context.stroke(); // the sea comes in tiles, whose seams would show
    }
  }

  stroke({ colour, width, pieces }, widthFactor) {
    const shown = pieces.filter((piece) => this.roads.touches(piece, ...this.window));
    this.context.strokeStyle = colour;
    this.context.lineWidth = width * widthFactor;
    this.context.lineCap = width * widthFactor > 3 ? "round" : "butt";
    for (let first = 0; first < shown.length; first += LINES_PER_PATH) {
      this.context.beginPath();
      for (const piece of shown.slice(first, first + LINES_PER_PATH)) this.trace(this.roads, piece);
      this.context.stroke();
    }
  }

  halo(pieces, widthFactor) {
    this.stroke({ colour: "#1b2733", width: 14, pieces }, widthFactor);
    this.stroke({ colour: "#ffffff", width: 11, pieces }, widthFactor);
  }

  /** Each segment as a line with an arrow; on a two-way road, a little to its right. */
  lane({ colour, segments, twoWay }) {
    const { context } = this;
    context.strokeStyle = context.fillStyle = colour;
    Object.assign(context, { lineWidth: LANES.widthPx, lineCap: "butt" });
    for (const segment of segments) {
      if (!this.roads.touches(segment >> 1, ...this.window)) continue;
      const points = this.canvasPoints(segment >> 1);
      if (segment & 1) points.reverse();
      const line = offsetRight(points, twoWay(segment) ? 0.5 * LANES.widthPx + 0.75 : 0);
      this.path(line).stroke();
      // Off the middle, so that the arrows of two directions do not meet.
      const { at, along, length } = interpolate(line, 0.68);
      if (length < LANES.arrowFromPx) continue;
      const ahead = along.multiplyBy(LANES.arrowPx);
      const aside = L.point(-ahead.y, ahead.x);
      const tail = at.subtract(ahead);
      this.path([at.add(ahead).add(ahead), tail.add(aside), tail.subtract(aside)]).fill();
    }
  }

  path(points) {
    this.context.beginPath();
    points.forEach(({ x, y }) => this.context.lineTo(x, y));
    return this.context;
  }

  canvasPoints(piece) {
    const onCanvas = (place) => L.point(place).multiplyBy(this.scale).subtract(this.corner);
    return this.roads.points(piece).map(onCanvas);
  }

  /** Street names along straight pieces, in this order, skipping those that collide on a grid. */
  label(pieces) {
    const { context } = this;
    const occupied = new Set();
    const placed = new Map();
    context.font = "11px system-ui, sans-serif";
    Object.assign(context, { textAlign: "center", textBaseline: "middle" });
    Object.assign(context, { fillStyle: "#39434d", strokeStyle: "#fff", lineWidth: 4 });
    for (const piece of pieces) {
      const name = decoded(this.base.name, piece);
      if (!name || !this.roads.touches(piece, ...this.window)) continue;
      const points = this.canvasPoints(piece);
      const [from, bend, to] = [0, points.length >> 1, -1].map((at) => points.at(at));
      const middle = from.add(to).divideBy(2);
      const length = from.distanceTo(to);
      const others = placed.get(name) ?? [];
      if (length < 2.2 * name.length || L.LineUtil.pointToSegmentDistance(bend, from, to) > 4)
        continue;
      if (others.some((other) => other.distanceTo(middle) < LABELS.spacingPx)) continue;
      const along = to.subtract(from).divideBy(length);
      const half = Math.ceil(context.measureText(name).width / LABELS.cellPx) + 1;
      const cells = range(2 * half + 1).map((step) => {
        const point = middle.add(along.multiplyBy(((step - half) * LABELS.cellPx) / 2));
        return point.divideBy(LABELS.cellPx).floor();
      });
      if (cells.some((cell) => occupied.has(`${cell}`))) continue;
      for (const cell of cells)
        for (const step of [-1, 0, 1])
          occupied.add(`${cell.add([step, 0])}`).add(`${cell.add([0, step])}`);
      placed.set(name, [...others, middle]);
      context.save();
      context.translate(middle.x, middle.y);
      context.rotate(Math.atan(along.y / along.x));
      context.strokeText(name, 0, 0);
      context.fillText(name, 0, 0);
      context.restore();
    }
  }
}

/** A line of L.Points, moved to its right. */
function offsetRight(points, distance) {
  return points.map((point, at) => {
    const { x, y } = (points[at + 1] ?? point).subtract(points[at - 1] ?? point);
    return point.add(L.point(-y, x).multiplyBy(distance / (Math.hypot(x, y) || 1)));
  });
}

/** The point `at` a share of a line's `length`, and the unit vector `along` it there. */
function interpolate(points, share) {
  const steps = points.slice(1).map((point, at) => point.distanceTo(points[at]));
  const length = steps.reduce((sum, step) => sum + step, 0);
  let left = share * length;
  let step = 0;
  while (step < steps.length - 1 && left >= steps[step]) left -= steps[step++];
  const end = points[step + 1] ?? points[step];
  const along = end.subtract(points[step]).divideBy(steps[step] || 1);
  return { at: points[step].add(along.multiplyBy(left)), along, length };
}
