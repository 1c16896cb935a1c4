// Road speeds by hour, and traffic volume. Segment 2p runs along piece p, and 2p + 1 against it.

const SPEED_STYLES = ["#a50026", "#e8602c", "#eab33a", "#74add1", "#3f72b5", "#2a2a7c"].map(
  (colour) => ({ colour, width: 5 }),
);
const SPEED_WIDTHS = [1, 2.2, 3.6].map((width) => ({ width }));
const VOLUME_STYLES = ["#a6bddb", "#74a9cf", "#3690c0", "#5a5ab0", "#6a1f8a", "#33063f"].map(
  (colour, grade) => ({ colour, width: 1.2 + 0.85 * grade }),
);
const DIRECTION_COLOURS = ["#0072b2", "#d55e00"];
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
const LISTED_FROM_M = 50; // on a few metres at a stop line, any traffic crawls
const ZOOM_HINT =
  "From afar, both directions are joined and busy roads are wider. Zoom in to see each direction.";

class Traffic {
  constructor(explorer, data) {
    Object.assign(this, data, { explorer, atlas: explorer.atlas });
    let key = 0;
    this.keys = Int32Array.from(data.cellSteps, (step) => (key += step)); // 24 × segment + hour
    this.volume = range(this.atlas.roads.length).map(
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
    return {
      passes,
      kmh: passes.map((n, at) => (n >= this.fewestPasses ? covered[at] / seconds[at] : NaN)),
    };
  }

  speedView() {
    const breaks = roundBreaks(this.speeds(null, false).kmh, [0.1, 0.3, 0.5, 0.7, 0.9], Math.round);
    const slider = el("input", { type: "range", id: "hour", min: 0, max: 23, value: 8 });
    const shown = el("strong", {}),
      roads = el("div", {});
    const allDay = checkbox("All day", true, () => update()),
      box = allDay.firstChild;
    const long = this.volume.map((count, piece) => count && this.spanM(piece) >= LISTED_FROM_M);
    const update = () => {
      const hour = box.checked ? null : Number(slider.value),
        { passes, kmh } = this.speeds(hour, false);
      const when = hour === null ? "all day" : hourSpan(hour),
        strokes = graded(this.speeds(hour, true).kmh, breaks, SPEED_STYLES);
      shown.textContent = hour === null ? "any" : when;
      this.atlas.paint(
        this.byVolume([...strokes].reverse()),
        this.lanes(graded(kmh, breaks, SPEED_STYLES)),
      );
      this.explorer.legend(`km/h, ${when}`, strokes);
      const known = range(kmh.length)
        .filter((segment) => !Number.isNaN(kmh[segment]) && long[segment >> 1])
        .sort((a, b) => passes[b] - passes[a]);
      const busy = known
        .slice(0, Math.max(known.length / 5, LISTED_ROADS))
        .sort((a, b) => kmh[a] - kmh[b]);
      const line = (segment) =>
        `${this.compass(segment)} · ${kmh[segment].toFixed(1)} km/h · ${passCount(passes[segment])}`;
      roads.replaceChildren(
        busy.length
          ? this.roadList(busy.map((segment) => [segment >> 1, () => line(segment)]))
          : note(`No stretch of ${LISTED_FROM_M} m or more was driven often enough.`),
      );
    };
    slider.addEventListener("input", () => {
      box.checked = false;
      update();
    });
    const enter = () => {
      update();
      const least =
        this.fewestPasses > 1 ? ` Grey roads had fewer than ${this.fewestPasses} passes.` : "";
      return [
        note(
          `Distance over time, waits included.${least} ${ZOOM_HINT}`,
        ),
        allDay,
        el("label", { for: "hour" }, "Hour: ", shown),
        slider,
        heading("Slowest stretches of busy roads"),
        roads,
      ];
    };
    return { title: "Road speeds", enter, pick: this.pick };
  }

  /** Strokes of segments for the painter, which sets those of a two-way road side by side. */
  lanes(strokes) {
    const twoWay = (segment) => this.passes[segment ^ 1] > 0;
    return strokes.map(({ colour, pieces: segments }) => ({ colour, segments, twoWay }));
  }

  spanM(piece) {
    const points = this.atlas.roads.points(piece);
    return this.atlas.latLng(points[0]).distanceTo(this.atlas.latLng(points.at(-1)));
  }

  compass(segment) {
    const points = this.atlas.roads.points(segment >> 1),
      [x, y] = points[0],
      [endX, endY] = points.at(-1);
    const eighths = Math.round(Math.atan2(endX - x, y - endY) / (Math.PI / 4)) + 8;
    return `${COMPASS[(eighths + 4 * (segment & 1)) % 8]}bound`;
  }

  /** Each stroke split by how busy its roads are, so that thin evidence is drawn thin. */
  byVolume(strokes) {
    const tiers = graded(
      this.volume,
      roundBreaks(this.volume, [0.55, 0.85], Math.round),
      SPEED_WIDTHS,
    );
    return tiers.flatMap(({ width, pieces }) => {
      const own = new Set(pieces);
      return strokes.map((stroke) => ({
        ...stroke,
        width,
        pieces: stroke.pieces.filter((piece) => own.has(piece)),
      }));
    });
  }

  volumeView() {
    const enter = () => {
      const breaks = roundBreaks(this.volume, [0.35, 0.6, 0.8, 0.92, 0.98], (count) =>
        Number(count.toPrecision(1)),
      );
      const strokes = graded(this.volume, breaks, VOLUME_STYLES);
      const eachWay = this.passes.map((count) => count || NaN);
      this.atlas.paint(strokes, this.lanes(graded(eachWay, breaks, VOLUME_STYLES)));
      this.explorer.legend("Passes", strokes);
      const busiest = range(this.volume.length)
        .filter((piece) => this.volume[piece])
        .sort((a, b) => this.volume[b] - this.volume[a]);
      return [
        note(
          `How often these trips drove each road: no count of other traffic. ${ZOOM_HINT}`,
        ),
        heading("Busiest stretches, both ways together"),
        this.roadList(busiest.map((piece) => [piece, () => passCount(this.volume[piece])])),
      ];
    };
    return { title: "Traffic volume", enter, pick: this.pick };
  }

  /** The first piece of each street, so that one long street does not fill the list. */
  roadList(roads) {
    const items = new Map();
    for (const [piece, line] of roads) {
      const name = this.atlas.roadName(piece);
      if (!items.has(name))
        items.set(name, { name, line: line(), choose: (button) => this.open(piece, button) });
      if (items.size === LISTED_ROADS) break;
    }
    return choices([...items.values()]);
  }

  open(piece, opener) {
    const { kmh } = this.speeds(null, false);
    const directions = [2 * piece, 2 * piece + 1]
      .filter((segment) => this.passes[segment])
      .map((segment) => ({
        label: this.compass(segment),
        colour: DIRECTION_COLOURS[segment & 1],
        dashed: (segment & 1) === 1,
        line: present([
          passCount(this.passes[segment]),
          !Number.isNaN(kmh[segment]) && `${kmh[segment].toFixed(1)} km/h all day`,
        ]).join(" · "),
        hours: this.hourly(segment),
      }));
    const timed = directions.filter(({ hours }) => hours.length);
    this.explorer.openRoad(
      [piece],
      [
        directions.length
          ? facts(directions.map(({ label, line }) => [label, line]))
          : note("No trip drove here."),
        timed.length > 0 && [heading("km/h by local hour"), hourChart(timed)],
      ],
      { opener },
    );
  }

  hourly(segment) {
    const hours = [];
    this.keys.forEach((key, cell) => {
      const own = Math.floor(key / 24) === segment && this.cellPasses[cell] >= this.fewestPasses;
      if (own) hours.push([key % 24, this.cellTenthsKmh[cell] / 10]);
    });
    return hours;
  }
}

const passCount = (count) => `${number(count)} ${count === 1 ? "pass" : "passes"}`;
const hourSpan = (hour) =>
  [hour, hour + 1].map((one) => `${String(one).padStart(2, "0")}:00`).join(" to ");

function roundBreaks(values, shares, round) {
  const sorted = Float64Array.from(values)
    .filter((value) => !Number.isNaN(value))
    .sort();
  const breaks = sorted.length
    ? shares.map((share) => round(sorted[Math.floor(share * sorted.length)]))
    : [];
  return [...new Set(breaks)].filter((value) => value > sorted[0]);
}

function hourChart(directions) {
  const speeds = directions.flatMap(({ hours }) => hours.map(([, kmh]) => kmh));
  const top = 10 * Math.ceil(Math.max(...speeds, 1) / 10);
  const x = (hour) => 28 + 12 * hour,
    y = (kmh) => 140 - (132 * kmh) / top;
  const said = directions.map(
    ({ label, hours }) =>
      `${label}: ${hours.map(([hour, kmh]) => `${number(kmh)} at ${hour}`).join(", ")}`,
  );
  const path = (hours) =>
    hours
      .map(
        ([hour, kmh], at) =>
          `${hours[at - 1]?.[0] === hour - 1 ? "L" : "M"}${x(hour + 0.5)} ${y(kmh)}h0`,
      )
      .join("");
  return el(
    "figure",
    { class: "chart" },
    svg(
      "svg",
      { viewBox: "0 0 324 160", role: "img", "aria-label": said.join(". ") },
      [0, top / 2, top].map((kmh) => [
        svg("path", { class: "rule", d: `M${x(0)} ${y(kmh)}H${x(24)}` }),
        svg("text", { x: 23, y: y(kmh) + 4, "text-anchor": "end" }, kmh),
      ]),
      [0, 6, 12, 18, 24].map((hour) =>
        svg("text", { x: x(hour), y: 156, "text-anchor": "middle" }, hour),
      ),
      directions.map(({ hours, colour, dashed }) => [
        svg("path", {
          class: "line",
          stroke: colour,
          "stroke-dasharray": dashed && "1 5",
          d: path(hours),
        }),
        hours.map(([hour, kmh]) =>
          svg("circle", { cx: x(hour + 0.5), cy: y(kmh), r: 3, fill: colour }),
        ),
      ]),
    ),
    el(
      "p",
      { class: "key" },
      directions.map((direction) => el("span", {}, swatch(direction), direction.label)),
    ),
  );
}
