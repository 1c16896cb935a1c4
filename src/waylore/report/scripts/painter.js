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
const LINES_A_STROKE = 100; // browsers are far slower at one huge path than at many small ones
const RING = [
  { colour: "#1b2733", width: 14 },
  { colour: "#ffffff", width: 11 },
];
const LANES_FROM_ZOOM = 15.5,
  LANE_PX = 3.5,
  ARROW_PX = 4.5,
  ARROWED_FROM_PX = 30;
const NAMES_FROM_ZOOM = 14,
  NAME_SPACING_PX = 320,
  NAME_CELL_PX = 14;

class Painter {
  constructor(base) {
    this.base = base;
    this.canvas = el("canvas", {});
    this.pen = this.canvas.getContext("2d");
    this.roads = new Lines(base.roads);
    this.land = [
      [GREEN, base.green],
      [WATER, base.water],
    ].map(([colour, rings]) => ({ colour, rings: new Lines(rings), area: rings.area }));
    this.classes = Object.entries(ROAD_STYLES).map(([name, style]) => {
      const code = base.class.texts.indexOf(name);
      return {
        ...style,
        pieces: range(this.roads.length).filter((piece) => base.class.codes[piece] === code),
      };
    });
  }

  /**
   * Draw these pixel bounds at a zoom. `strokes` ({colour, width, pieces}) go over the roads, or
   * from close by `lanes` ({colour, segments, twoWay}) if there are any; `chosen` pieces are ringed.
   */
  paint(bounds, zoom, { strokes, lanes, chosen }) {
    const { x: width, y: height } = bounds.getSize(),
      sharpness = Math.min(devicePixelRatio, 2);
    Object.assign(this.canvas, { width: width * sharpness, height: height * sharpness });
    this.pen.scale(sharpness, sharpness);
    this.scale = 2 ** (zoom - this.base.zoom);
    this.corner = bounds.min;
    this.window = [bounds.min.x, bounds.min.y, bounds.max.x, bounds.max.y].map(
      (px) => px / this.scale,
    );
    this.pen.lineJoin = "round";
    const growth = Math.min(Math.max(2 ** ((zoom - 14) / 2), 0.5), 2);
    const classes = this.classes.filter((style) => zoom >= style.fromZoom);
    this.land.forEach((land) => this.fill(land));
    const close = lanes.length > 0 && zoom >= LANES_FROM_ZOOM;
    classes.forEach((stroke) => this.stroke(stroke, growth));
    if (!close) strokes.forEach((stroke) => this.stroke(stroke, growth));
    RING.forEach((ring) => this.stroke({ ...ring, pieces: chosen }, close ? 1.6 : growth / 2 + 0.3));
    if (close) lanes.forEach((lane) => this.lane(lane));
    else
      for (const { pieces, ...style } of strokes)
        this.stroke({ ...style, pieces: chosen.filter((piece) => pieces.includes(piece)) }, growth);
    if (zoom >= NAMES_FROM_ZOOM) this.name(classes.reverse().flatMap((style) => style.pieces));
  }

  trace({ xy, starts }, line) {
    const { pen, scale, corner } = this,
      last = starts[line + 1] - 1;
    let drawnX, drawnY;
    for (let at = starts[line]; at <= last; at++) {
      const x = xy[2 * at] * scale - corner.x,
        y = xy[2 * at + 1] * scale - corner.y;
      if (at === starts[line]) pen.moveTo(x, y);
      else if (at === last || Math.abs(x - drawnX) + Math.abs(y - drawnY) > 1.5) pen.lineTo(x, y);
      else continue;
      drawnX = x;
      drawnY = y;
    }
  }

  fill({ colour, rings, area }) {
    this.pen.fillStyle = this.pen.strokeStyle = colour;
    this.pen.lineWidth = 1;
    for (let ring = 0; ring < rings.length;) {
      this.pen.beginPath();
      for (const own = area[ring]; area[ring] === own; ring++) {
        if (rings.touches(ring, ...this.window)) this.trace(rings, ring);
      }
      this.pen.fill("evenodd");
      if (colour === WATER) this.pen.stroke(); // the sea comes in tiles, whose seams would show
    }
  }

  stroke({ colour, width, pieces }, growth) {
    const shown = pieces.filter((piece) => this.roads.touches(piece, ...this.window));
    Object.assign(this.pen, {
      strokeStyle: colour,
      lineWidth: width * growth,
      lineCap: width * growth > 3 ? "round" : "butt",
    });
    for (let first = 0; first < shown.length; first += LINES_A_STROKE) {
      this.pen.beginPath();
      for (const piece of shown.slice(first, first + LINES_A_STROKE)) this.trace(this.roads, piece);
      this.pen.stroke();
    }
  }

  /** Each segment as a line with an arrow; on a two-way road, a little to its right. */
  lane({ colour, segments, twoWay }) {
    const pen = this.pen;
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: LANE_PX, lineCap: "butt" });
    for (const segment of segments) {
      if (!this.roads.touches(segment >> 1, ...this.window)) continue;
      const points = this.roads.points(segment >> 1).map((at) => this.onCanvas(at));
      if (segment & 1) points.reverse();
      const line = beside(points, twoWay(segment) ? 0.5 * LANE_PX + 0.75 : 0);
      pen.beginPath();
      line.forEach(({ x, y }) => pen.lineTo(x, y));
      pen.stroke();
      // Off the middle, so that the arrows of two directions do not meet.
      const { at, along, length } = wayAlong(line, 0.68);
      if (length < ARROWED_FROM_PX) continue;
      const [ahead, aside] = [along, L.point(-along.y, along.x)].map((unit) =>
        unit.multiplyBy(ARROW_PX),
      );
      const base = at.subtract(ahead);
      pen.beginPath();
      for (const { x, y } of [at.add(ahead).add(ahead), base.add(aside), base.subtract(aside)])
        pen.lineTo(x, y);
      pen.fill();
    }
  }

  onCanvas(place) {
    return L.point(place).multiplyBy(this.scale).subtract(this.corner);
  }

  /** Names along straight pieces, in this order, wherever no other name is in the way. */
  name(pieces) {
    const pen = this.pen,
      taken = new Set(),
      placed = new Map();
    Object.assign(pen, {
      font: "11px system-ui, sans-serif",
      textAlign: "center",
      textBaseline: "middle",
    });
    Object.assign(pen, { fillStyle: "#39434d", strokeStyle: "#fff", lineWidth: 4 });
    for (const piece of pieces) {
      const name = decoded(this.base.name, piece);
      if (!name || !this.roads.touches(piece, ...this.window)) continue;
      const points = this.roads.points(piece);
      const [from, to] = [points[0], points.at(-1)].map((at) => this.onCanvas(at));
      const middle = from.add(to).divideBy(2),
        length = from.distanceTo(to),
        others = placed.get(name) ?? [];
      if (
        length < 2.2 * name.length ||
        others.some((other) => other.distanceTo(middle) < NAME_SPACING_PX)
      )
        continue;
      const along = to.subtract(from).divideBy(length),
        bend = this.onCanvas(points[points.length >> 1]);
      if (L.LineUtil.pointToSegmentDistance(bend, from, to) > 4) continue;
      const half = Math.ceil(pen.measureText(name).width / NAME_CELL_PX) + 1;
      const cells = range(2 * half + 1).map((step) =>
        middle
          .add(along.multiplyBy(((step - half) * NAME_CELL_PX) / 2))
          .divideBy(NAME_CELL_PX)
          .floor(),
      );
      if (cells.some((cell) => taken.has(`${cell}`))) continue;
      for (const cell of cells)
        for (const step of [
          [0, 0],
          [0, 1],
          [1, 0],
          [0, -1],
          [-1, 0],
        ])
          taken.add(`${cell.add(step)}`);
      placed.set(name, [...others, middle]);
      pen.save();
      pen.translate(middle.x, middle.y);
      pen.rotate(Math.atan(along.y / along.x));
      pen.strokeText(name, 0, 0);
      pen.fillText(name, 0, 0);
      pen.restore();
    }
  }
}

/** A line of L.Points, moved to its right. */
function beside(points, apart) {
  return points.map((point, at) => {
    const { x, y } = (points[at + 1] ?? point).subtract(points[at - 1] ?? point);
    return point.add(L.point(-y, x).multiplyBy(apart / (Math.hypot(x, y) || 1)));
  });
}

/** The point `at` a share of a line's `length`, and the unit vector `along` it there. */
function wayAlong(points, share) {
  const steps = points.slice(1).map((point, at) => point.distanceTo(points[at]));
  const length = steps.reduce((sum, step) => sum + step, 0);
  let left = share * length,
    step = 0;
  while (step < steps.length - 1 && left >= steps[step]) left -= steps[step++];
  const along = (points[step + 1] ?? points[step]).subtract(points[step]).divideBy(steps[step] || 1);
  return { at: points[step].add(along.multiplyBy(left)), along, length };
}
