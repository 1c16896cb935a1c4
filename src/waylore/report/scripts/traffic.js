// Road speeds by hour, and traffic volume. Segment 2p runs along piece p, and 2p + 1 against it.

const SPEED_COLOURS = ["#a50026", "#e8602c", "#eab33a", "#74add1", "#3f72b5", "#2a2a7c"];
const SPEED_STYLES = SPEED_COLOURS.map((colour) => ({ colour, width: 5 }));
const SPEED_WIDTHS = [1, 2.2, 3.6].map((width) => ({ width }));
const VOLUME_COLOURS = ["#a6bddb", "#74a9cf", "#3690c0", "#5a5ab0", "#6a1f8a", "#33063f"];
const VOLUME_STYLES = VOLUME_COLOURS.map((colour, bin) => ({ colour, width: 1.2 + 0.85 * bin }));
const DIRECTION_STYLES = [{ colour: "#0072b2" }, { colour: "#d55e00", dashed: true }];
const COMPASS = [
  "North",
  "North-east",
  "East",
  "South-east",
  "South",
  "South-west",
  "West",
  "North-west",
];
const LISTED_ROADS = 12;
const LISTED_FROM_M = 50; // traffic is always slow on the last few metres before a stop line
const ZOOM_HINT =
  "From afar, both directions are joined and busy roads are wider. Zoom in to see each direction.";

class Traffic {
  constructor(explorer, data) {
    Object.assign(this, data, { explorer, map: explorer.map });
    let key = 0;
    this.keys = Int32Array.from(data.cellSteps, (step) => (key += step)); // 24 × segment + hour
    this.volume = range(this.map.roads.length).map(
      (piece) => this.passes[2 * piece] + this.passes[2 * piece + 1] || NaN,
    );
    this.pick = explorer.roadPicker((piece) => this.open(piece));
  }

  /** Distance over time, in one hour or (with null) all: by segment, or by piece for both ways. */
  speeds(hour, bothWays) {
    const count = this.passes.length >> bothWays;
    const [passes, seconds, covered] = range(3).map(() => new Float64Array(count));
    this.keys.forEach((key, cell) => {
      if (hour !== null && key % 24 !== hour) return;
      const at = Math.floor(key / 24) >> bothWays;
      passes[at] += this.cellPasses[cell];
      seconds[at] += this.cellSeconds[cell];
      covered[at] += (this.cellSeconds[cell] * this.cellTenthsKmh[cell]) / 10;
    });
    const kmh = passes.map((n, at) => (n >= this.minPasses ? covered[at] / seconds[at] : NaN));
    return { passes, kmh };
  }

  speedView() {
    const breaks = quantileBreaks(this.speeds(null, false).kmh, [0.1, 0.3, 0.5, 0.7, 0.9]);
    const slider = el("input", { type: "range", id: "hour", min: 0, max: 23, value: 8 });
    const hourText = el("strong", {});
    const roads = el("div", {});
    const allDay = checkbox("All day", true, () => update());
    const long = this.volume.map((count, piece) => count && this.spanM(piece) >= LISTED_FROM_M);
    const update = () => {
      const hour = allDay.control.checked ? null : Number(slider.value);
      const { passes, kmh } = this.speeds(hour, false);
      const when = hour === null ? "all day" : `${clockTime(hour)} to ${clockTime(hour + 1)}`;
      const strokes = binned(this.speeds(hour, true).kmh, breaks, SPEED_STYLES);
      hourText.textContent = hour === null ? "any" : when;
      this.colour(this.widthByVolume([...strokes].reverse()), binned(kmh, breaks, SPEED_STYLES));
      this.explorer.legend(`km/h, ${when}`, strokes);
      const known = range(kmh.length)
        .filter((segment) => !Number.isNaN(kmh[segment]) && long[segment >> 1])
        .sort((a, b) => passes[b] - passes[a]);
      const slowest = known
        .slice(0, Math.max(known.length / 5, LISTED_ROADS))
        .sort((a, b) => kmh[a] - kmh[b]);
      const describe = (rank, at = slowest[rank]) =>
        `${this.compass(at)} · ${kmh[at].toFixed(1)} km/h · ${passCount(passes[at])}`;
      const pieces = slowest.map((segment) => segment >> 1);
      const none = note(`No stretch of ${LISTED_FROM_M} m or more was driven often enough.`);
      roads.replaceChildren(pieces.length ? this.roadList(pieces, describe) : none);
    };
    slider.addEventListener("input", () => {
      allDay.control.checked = false;
      update();
    });
    const enter = () => {
      update();
      const grey = this.minPasses > 1 ? ` Grey roads had fewer than ${this.minPasses} passes.` : "";
      return [
        note(`Distance over time, waits included.${grey} ${ZOOM_HINT}`),
        allDay,
        el("label", { for: "hour" }, "Hour: ", hourText),
        slider,
        heading("Slowest stretches of busy roads"),
        roads,
      ];
    };
    return { title: "Road speeds", enter, pick: this.pick };
  }

  volumeView() {
    const enter = () => {
      const round = (count) => Number(count.toPrecision(1));
      const breaks = quantileBreaks(this.volume, [0.35, 0.6, 0.8, 0.92, 0.98], round);
      const strokes = binned(this.volume, breaks, VOLUME_STYLES);
      const eachWay = this.passes.map((count) => count || NaN);
      this.colour(strokes, binned(eachWay, breaks, VOLUME_STYLES));
      this.explorer.legend("Passes", strokes);
      const busiest = range(this.volume.length)
        .filter((piece) => this.volume[piece])
        .sort((a, b) => this.volume[b] - this.volume[a]);
      return [
        note(`How often these trips drove each road: no count of other traffic. ${ZOOM_HINT}`),
        heading("Busiest stretches, both ways together"),
        this.roadList(busiest, (rank) => passCount(this.volume[busiest[rank]])),
      ];
    };
    return { title: "Traffic volume", enter, pick: this.pick };
  }

  /** Colour the map by piece and, when zoomed in, by segment. */
  colour(byPiece, bySegment) {
    const twoWay = (segment) => this.passes[segment ^ 1] > 0;
    const lanes = bySegment.map(({ colour, pieces: segments }) => ({ colour, segments, twoWay }));
    this.map.colourRoads(byPiece, lanes);
  }

  /** The straight distance between a piece's ends. */
  spanM(piece) {
    const points = this.map.roads.points(piece);
    return this.map.latLng(points[0]).distanceTo(this.map.latLng(points.at(-1)));
  }

  compass(segment) {
    const points = this.map.roads.points(segment >> 1);
    const { x, y } = L.point(points[0]).subtract(points.at(-1));
    const eighths = Math.round(Math.atan2(-x, y) / (Math.PI / 4)) + 8;
    return `${COMPASS[(eighths + 4 * (segment & 1)) % 8]}bound`;
  }

  /** Split each stroke by volume, so that a speed from few passes gets a thin line. */
  widthByVolume(strokes) {
    const tiers = binned(this.volume, quantileBreaks(this.volume, [0.55, 0.85]), SPEED_WIDTHS);
    return tiers.flatMap(({ width, pieces }) => {
      const members = new Set(pieces);
      const inTier = (piece) => members.has(piece);
      return strokes.map((stroke) => ({ ...stroke, width, pieces: stroke.pieces.filter(inTier) }));
    });
  }

  roadList(pieces, describe) {
    return this.explorer.streetChoices(pieces, LISTED_ROADS, describe, this.open.bind(this));
  }

  open(piece, opener) {
    const { kmh } = this.speeds(null, false);
    const driven = [2 * piece, 2 * piece + 1].filter((segment) => this.passes[segment]);
    const rows = driven.map((segment) => {
      const speed = Number.isNaN(kmh[segment]) ? "" : ` · ${kmh[segment].toFixed(1)} km/h all day`;
      return [this.compass(segment), passCount(this.passes[segment]) + speed];
    });
    const series = driven.map((segment) => this.hourly(segment)).filter((one) => one.hours.length);
    const chart = series.length > 0 && [heading("km/h by local hour"), hourChart(series)];
    const content = [rows.length ? facts(rows) : note("No trip drove here."), chart];
    this.explorer.openRoad([piece], content, { opener });
  }

  /** A series for `hourChart`, whose `hours` are pairs of hour and km/h. */
  hourly(segment) {
    const hours = [];
    this.keys.forEach((key, cell) => {
      const own = Math.floor(key / 24) === segment && this.cellPasses[cell] >= this.minPasses;
      if (own) hours.push([key % 24, this.cellTenthsKmh[cell] / 10]);
    });
    return { ...DIRECTION_STYLES[segment & 1], label: this.compass(segment), hours };
  }
}

const passCount = (count) => `${number(count)} ${count === 1 ? "pass" : "passes"}`;
const clockTime = (hour) => `${String(hour).padStart(2, "0")}:00`;

/** The distinct rounded quantiles of the values that are not NaN, above their minimum. */
function quantileBreaks(values, shares, round = Math.round) {
  const sorted = Float64Array.from(values.filter((value) => !Number.isNaN(value))).sort();
  if (!sorted.length) return [];
  const breaks = shares.map((share) => round(sorted[Math.floor(share * sorted.length)]));
  return [...new Set(breaks)].filter((value) => value > sorted[0]);
}

function hourChart(series) {
  const speeds = series.flatMap(({ hours }) => hours.map(([, kmh]) => kmh));
  const top = 10 * Math.ceil(Math.max(...speeds, 1) / 10);
  const x = (hour) => 28 + 12 * hour;
  const y = (kmh) => 140 - (132 * kmh) / top;
  const yTick = (kmh) => [
    svg("path", { class: "rule", d: `M${x(0)} ${y(kmh)}H${x(24)}` }),
    svg("text", { x: 23, y: y(kmh) + 4, "text-anchor": "end" }, kmh),
  ];
  const xTick = (hour) => svg("text", { x: x(hour), y: 156, "text-anchor": "middle" }, hour);
  const curve = ({ hours, colour, dashed = false }) => {
    const command = (at) => (hours[at - 1]?.[0] === hours[at][0] - 1 ? "L" : "M"); // gaps stay
    const d = hours.map(([hour, kmh], at) => `${command(at)}${x(hour + 0.5)} ${y(kmh)}h0`).join("");
    const dot = ([at, kmh]) => svg("circle", { cx: x(at + 0.5), cy: y(kmh), r: 3, fill: colour });
    const line = { class: "line", stroke: colour, "stroke-dasharray": dashed && "1 5", d };
    return [svg("path", line), hours.map(dot)];
  };
  const inWords = ({ label, hours }) =>
    `${label}: ${hours.map(([hour, kmh]) => `${number(kmh)} at ${hour}`).join(", ")}`;
  const plot = svg(
    "svg",
    { viewBox: "0 0 324 160", role: "img", "aria-label": series.map(inWords).join(". ") },
    [0, top / 2, top].map(yTick),
    [0, 6, 12, 18, 24].map(xTick),
    series.map(curve),
  );
  return el("figure", { class: "chart" }, plot, el("p", { class: "key" }, series.map(legendEntry)));
}
