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
const LISTED_ROADS = 20;
const PASS_STEPS = [1, 3, 5, 10, 30, 100, 300, 1000, 3000];
const BUSY_STREETS = 50; // "busy" is the highest of those steps that so many streets reach
const ORDERS = [
  ["", "slowest"],
  ["lost", "most time lost"],
];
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
  }

  /** Distance over time, in one hour or (with null) all: by segment, or by piece for both ways. */
  speeds(hour, bothWays) {
    const count = this.passes.length >> bothWays;
    const [passes, seconds, covered] = range(3).map(() => new Float64Array(count));
    this.keys.forEach((key, cell) => {
      if (hour !== null && key % 24 !== hour) return;
      const at = Math.floor(key / 24) >> bothWays;
      passes[at] += this.cellPasses[cell];
      const share = this.cellCoveredPct[cell] / 100;
      const metres = this.cellPasses[cell] * share * this.lengthM[Math.floor(key / 48)];
      seconds[at] += (36 * metres) / this.cellTenthsKmh[cell];
      covered[at] += 3.6 * metres;
    });
    const kmh = passes.map((n, at) => (n >= this.minPasses ? covered[at] / seconds[at] : NaN));
    return { passes, kmh, seconds };
  }

  /** A view of roads, which `colour` has coloured. */
  view(name, title, colour, rest) {
    const overview = () => {
      this.map.setOverlays([]);
      colour();
    };
    const card = (state) => {
      const piece = this.explorer.roadOf(state);
      if (piece === undefined) return undefined;
      colour();
      return this.explorer.roadCard([piece], this.card(piece, hourOf(state)));
    };
    const pick = (place, reach) => this.explorer.pickRoad(place, reach);
    return { name, title, overview, card, pick, ...rest };
  }

  speedView() {
    const { explorer } = this;
    let breaks;
    const slider = el("input", { type: "range", id: "hour", min: 0, max: 23, value: 8 });
    const setHour = (hour) => explorer.go({ hour }, { replace: true, keepFocus: true });
    const allDay = checkbox("All day", true, (on) => setHour(on ? undefined : slider.value));
    slider.addEventListener("input", () => setHour(slider.value));
    const hourText = el("strong", {});
    const colour = () => {
      const hour = hourOf(explorer.state);
      breaks ??= quantileBreaks(this.speeds(null, false).kmh, [0.1, 0.3, 0.5, 0.7, 0.9]);
      const [strokes, lanes] = [true, false].map((bothWays) =>
        binned(this.speeds(hour, bothWays).kmh, breaks, SPEED_STYLES),
      );
      this.colour(this.widthByVolume([...strokes].reverse()), lanes);
      explorer.legend(`km/h, ${hourSpan(hour)}`, strokes);
    };
    const list = (state) => {
      const hour = hourOf(state);
      allDay.control.checked = hour === null;
      slider.value = hour ?? slider.value;
      hourText.textContent = hour === null ? "any" : hourSpan(hour);
      const grey = this.minPasses > 1 ? ` Grey roads had fewer than ${this.minPasses} passes.` : "";
      const meaning = `Distance over time, with waits but no parking.${grey} ${ZOOM_HINT}`;
      return [this.slowest(hour, state), note(meaning)];
    };
    const controls = [allDay, el("label", { for: "hour" }, "Hour: ", hourText), slider];
    return this.view("speeds", "Road speeds", colour, { controls, list });
  }

  /** Each street's slowest stretch, among all that were driven often enough; with its menus. */
  slowest(hour, state) {
    const { explorer } = this;
    const { passes, kmh, seconds } = this.speeds(hour, false);
    const known = range(kmh.length).filter(
      (segment) => !Number.isNaN(kmh[segment]) && this.lengthM[segment >> 1] >= LISTED_FROM_M,
    );
    const driven = (least) => known.filter((segment) => passes[segment] >= least);
    const streets = (least) => new Set(driven(least).map((it) => this.map.roadName(it >> 1))).size;
    const steps = PASS_STEPS.filter((step) => step >= this.minPasses);
    const busy = steps.findLast((step) => streets(step) >= BUSY_STREETS) ?? steps[0];
    const least = steps.find((step) => `${step}` === state.passes) ?? busy;
    const lostS = (at) => seconds[at] * Math.max(1 - kmh[at] / this.freeFlowKmh[at], 0);
    const byLoss = state.order === "lost";
    const ranked = driven(least).sort((a, b) => (byLoss ? lostS(b) - lostS(a) : kmh[a] - kmh[b]));
    const describe = (rank, at = ranked[rank]) => ({
      line: `${this.compass(at)} · ${kmh[at].toFixed(1)} km/h · ${passCount(passes[at])}`,
      detail: present([
        `${number(this.lengthM[at >> 1])} m`,
        `free flow ${this.freeFlowKmh[at]} km/h`,
        lostS(at) >= 60 && `${duration(lostS(at))} lost over all passes`,
      ]).join(" · "),
    });
    const menus = [
      explorer.menu("order", "Order", ORDERS),
      explorer.menu(
        "passes",
        "Passes",
        steps.map((it) => [it, `${number(it)} or more`]),
        least,
      ),
    ];
    const pieces = ranked.map((segment) => segment >> 1);
    return [
      heading("Each street's worst stretch"),
      el("div", { class: "menus" }, menus),
      pieces.length
        ? explorer.streetChoices(pieces, LISTED_ROADS, describe)
        : note(`No stretch of ${LISTED_FROM_M} m or more was driven that often.`),
    ];
  }

  volumeView() {
    const colour = () => {
      const round = (count) => Number(count.toPrecision(1));
      const breaks = quantileBreaks(this.volume, [0.35, 0.6, 0.8, 0.92, 0.98], round);
      const strokes = binned(this.volume, breaks, VOLUME_STYLES);
      const eachWay = this.passes.map((count) => count || NaN);
      this.colour(strokes, binned(eachWay, breaks, VOLUME_STYLES));
      this.explorer.legend("Passes", strokes);
    };
    const list = () => {
      const busiest = range(this.volume.length)
        .filter((piece) => this.volume[piece])
        .sort((a, b) => this.volume[b] - this.volume[a]);
      const describe = (rank) => ({ line: passCount(this.volume[busiest[rank]]) });
      return [
        note(`How often these trips drove each road: no count of other traffic. ${ZOOM_HINT}`),
        heading("Busiest stretches, both ways together"),
        this.explorer.streetChoices(busiest, LISTED_ROADS, describe),
      ];
    };
    return this.view("volume", "Traffic volume", colour, { list });
  }

  /** Colour the map by piece and, when zoomed in, by segment. */
  colour(byPiece, bySegment) {
    const twoWay = (segment) => this.passes[segment ^ 1] > 0;
    const lanes = bySegment.map(({ colour, pieces: segments }) => ({ colour, segments, twoWay }));
    this.map.colourRoads(byPiece, lanes);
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

  card(piece, chosenHour) {
    const driven = [2 * piece, 2 * piece + 1].filter((segment) => this.passes[segment]);
    if (!driven.length) return note("No trip drove here.");
    const hours = [...new Set([chosenHour, null])];
    const speeds = hours.map((hour) => this.speeds(hour, false).kmh);
    const rows = driven.map((segment) => {
      const known = hours.map(
        (hour, at) =>
          speeds[at][segment] >= 0 && `${speeds[at][segment].toFixed(1)} km/h ${hourSpan(hour)}`,
      );
      const freeFlow =
        this.freeFlowKmh[segment] > 0 && `${this.freeFlowKmh[segment]} km/h in free flow`;
      const lines = [known, freeFlow, `${passCount(this.passes[segment])} in all`];
      return [this.compass(segment), present(lines).join("\n")];
    });
    const series = driven.map((segment) => this.hourly(segment)).filter((one) => one.cells.size);
    const charted = series.filter(({ hours }) => hours.length);
    return [
      facts([["Length", `${number(this.lengthM[piece])} m`], ...rows]),
      series.length > 0 && heading("km/h by local hour"),
      charted.length > 0 && hourChart(charted),
      series.length > 0 && this.hourTable(series, chosenHour),
    ];
  }

  /** A direction's `cells` by hour, and as `hours` the pairs of hour and km/h to chart. */
  hourly(segment) {
    const cells = new Map();
    this.keys.forEach((key, cell) => {
      if (Math.floor(key / 24) === segment)
        cells.set(key % 24, { kmh: this.cellTenthsKmh[cell] / 10, passes: this.cellPasses[cell] });
    });
    const hours = [...cells]
      .filter(([, { passes }]) => passes >= this.minPasses)
      .map(([hour, { kmh }]) => [hour, kmh]);
    return { ...DIRECTION_STYLES[segment & 1], label: this.compass(segment), cells, hours };
  }

  hourTable(series, chosenHour) {
    const pair = ({ kmh, passes = 0 } = {}) => [
      el("td", {}, passes >= this.minPasses ? kmh.toFixed(1) : "–"),
      el("td", { class: "note" }, number(passes)),
    ];
    const row = (hour) =>
      el(
        "tr",
        { class: hour === chosenHour && "chosen" },
        el("th", { scope: "row" }, clockTime(hour)),
        series.map(({ cells }) => pair(cells.get(hour))),
      );
    const header = (text, colspan = 1) => el("th", { scope: "col", colspan }, text);
    const table = el(
      "table",
      { class: "hours" },
      el(
        "tr",
        {},
        header(""),
        series.map(({ label }) => header(label, 2)),
      ),
      el(
        "tr",
        {},
        header("Hour"),
        series.map(() => [header("km/h"), header("Passes")]),
      ),
      range(24)
        .filter((hour) => series.some(({ cells }) => cells.has(hour)))
        .map(row),
    );
    const few = this.minPasses > 1 ? `A speed needs ${this.minPasses} passes. ` : "";
    return [
      table,
      note(`${few}Passes whose time is unsure, or that parked, are not counted here.`),
    ];
  }
}

const passCount = (count) => counted(count, "pass", "passes");
const clockTime = (hour) => `${String(hour).padStart(2, "0")}:00`;
const hourSpan = (hour) =>
  hour === null ? "all day" : `${clockTime(hour)} to ${clockTime(hour + 1)}`;
const hourOf = (state) => range(24).find((hour) => `${hour}` === state.hour) ?? null;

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
