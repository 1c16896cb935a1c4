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

  /** For each piece, both directions together, in one hour or (with null) all. */
  speeds(hour) {
    const passes = new Float64Array(this.volume.length),
      pace = new Float64Array(this.volume.length);
    this.keys.forEach((key, cell) => {
      if (hour !== null && key % 24 !== hour) return;
      const piece = Math.floor(key / 48);
      passes[piece] += this.cellPasses[cell];
      pace[piece] += (10 * this.cellPasses[cell]) / this.cellTenthsKmh[cell];
    });
    return {
      passes,
      kmh: passes.map((count, piece) => (count >= this.fewestPasses ? count / pace[piece] : NaN)),
    };
  }

  speedView() {
    const breaks = roundBreaks(this.speeds(null).kmh, [0.1, 0.3, 0.5, 0.7, 0.9], Math.round);
    const slider = el("input", { type: "range", id: "hour", min: 0, max: 23, value: 8 });
    const shown = el("strong", {}),
      roads = el("div", {});
    const allDay = checkbox("All day", true, () => update()),
      box = allDay.firstChild;
    const update = () => {
      const hour = box.checked ? null : Number(slider.value),
        { passes, kmh } = this.speeds(hour);
      const when = hour === null ? "all day" : hourSpan(hour),
        strokes = graded(kmh, breaks, SPEED_STYLES);
      shown.textContent = hour === null ? "any" : when;
      this.atlas.paint(this.byVolume([...strokes].reverse()));
      this.explorer.legend(`km/h, ${when}`, strokes);
      const known = range(kmh.length)
        .filter((piece) => !Number.isNaN(kmh[piece]))
        .sort((a, b) => passes[b] - passes[a]);
      const busy = known
        .slice(0, Math.max(known.length / 5, LISTED_ROADS))
        .sort((a, b) => kmh[a] - kmh[b]);
      const line = (piece) => `${kmh[piece].toFixed(1)} km/h · ${passCount(passes[piece])}`;
      roads.replaceChildren(
        busy.length
          ? this.roadList(busy, line)
          : note("No road was driven often enough in this hour."),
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
          `Both directions, waits included. Wider roads are busier.${least} Choose a road for each direction by hour.`,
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
      this.atlas.paint(strokes);
      this.explorer.legend("Passes", strokes);
      const busiest = range(this.volume.length)
        .filter((piece) => this.volume[piece])
        .sort((a, b) => this.volume[b] - this.volume[a]);
      return [
        note(
          "How often these trips drove each road, in both directions. It is no count of other traffic.",
        ),
        heading("Busiest stretches"),
        this.roadList(busiest, (piece) => passCount(this.volume[piece])),
      ];
    };
    return { title: "Traffic volume", enter, pick: this.pick };
  }

  /** The first piece of each street, so that one long street does not fill the list. */
  roadList(pieces, line) {
    const items = new Map();
    for (const piece of pieces) {
      const name = this.atlas.roadName(piece);
      if (!items.has(name))
        items.set(name, { name, line: line(piece), choose: (button) => this.open(piece, button) });
      if (items.size === LISTED_ROADS) break;
    }
    return choices([...items.values()]);
  }

  open(piece, opener) {
    const points = this.atlas.roads.points(piece),
      [x, y] = points[0],
      [endX, endY] = points.at(-1);
    const eighths = Math.round(Math.atan2(endX - x, y - endY) / (Math.PI / 4)) + 8;
    const directions = [0, 1]
      .filter((back) => this.passes[2 * piece + back])
      .map((back) => ({
        label: `${COMPASS[(eighths + 4 * back) % 8]}bound`,
        colour: DIRECTION_COLOURS[back],
        dashed: back === 1,
        passes: this.passes[2 * piece + back],
        hours: this.hourly(2 * piece + back),
      }));
    const timed = directions.filter(({ hours }) => hours.length);
    this.explorer.openRoad(
      [piece],
      [
        directions.length
          ? facts(directions.map(({ label, passes }) => [label, passCount(passes)]))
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
  const top =
    10 *
    Math.ceil(Math.max(...directions.flatMap(({ hours }) => hours.map(([, kmh]) => kmh))) / 10);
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
