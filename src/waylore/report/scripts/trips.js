// The trips that a page knows, and the card of one. A trip is its position in the index.

const INK = "#1b2733";
const ROUTE_ARROWS = 7;
const LAYER_STYLES = {
  expected: { colour: "#3fbf8f", width: 11, under: true },
  fault: { colour: "#cc79a7", width: 12, under: true },
  fixes: { colour: INK, width: 1.5, dashed: true, label: "GPS positions" },
  route: { colour: "#0072b2", width: 4.5, label: "Driven route" },
  stretch: { colour: "#e66100", width: 4.5 },
  halts: { colour: "#b3261e", width: 8 },
  guesses: { colour: "#a2457f", width: 8, optional: true },
  others: { colour: "#7b5bd6", width: 2.5, optional: true },
};
const DEPARTURE = new Intl.DateTimeFormat("en-GB", {
  ...{ weekday: "short", day: "numeric", month: "short", year: "numeric" },
  ...{ hour: "2-digit", minute: "2-digit", timeZone: "UTC" }, // the index holds local times
});

/** The running totals of steps; null stays null. */
function totals(steps) {
  let total = 0;
  return steps.map((step) => (step === null ? null : (total += step)));
}

/** A word that a POSIX shell passes on unchanged. */
const shellWord = (text) =>
  /^[\w.:@+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

class Trips {
  constructor(explorer, data) {
    Object.assign(this, { explorer, map: explorer.map, data, index: data.index });
    this.ids = data.index.ids ?? totals(data.index.idSteps).map(String);
    this.minute = totals(data.index.minuteSteps);
    this.cardNumbers = new Map(data.drawn.map((trip, at) => [trip, at]));
    this.unmatched = new Set(data.unmatched);
    for (const name of ["fixes", "routes", "lines"]) this[name] = new Polylines(data[name]);
    const styles = Object.entries(LAYER_STYLES);
    this.visible = Object.fromEntries(styles.map(([name, style]) => [name, !style.optional]));
  }

  driver(trip) {
    return decoded(this.index.driver, trip);
  }

  departure(trip) {
    return this.minute[trip] !== null && DEPARTURE.format(60_000 * this.minute[trip]);
  }

  /** Such as "3.2 km in 9 min". */
  extent(trip) {
    const [hectometres, minutes] = [this.index.hectometres[trip], this.index.minutes[trip]];
    const distance = hectometres ? `${(hectometres / 10).toFixed(1)} km` : "under 0.1 km";
    return minutes === null ? distance : `${distance} in ${duration(60 * minutes)}`;
  }

  /** Undefined for a trip that is not drawn. */
  track(trip) {
    return this.cardNumbers.has(trip) ? this.fixes.points(this.cardNumbers.get(trip)) : undefined;
  }

  route(trip) {
    const [first, end] = this.data.routeOffsets.slice(this.cardNumbers.get(trip));
    return range(end - first).map((part) => this.routes.points(first + part));
  }

  /** What the tasks draw with a trip, each {style, label, lines, pins}. */
  layers(trip) {
    const { parts } = this.data.cards[this.cardNumbers.get(trip)];
    const withPoints = (layer) => ({
      ...LAYER_STYLES[layer.style],
      ...layer,
      lines: layer.lines.map((n) => this.lines.points(n)),
    });
    return parts.flatMap((part) => part.layers ?? []).map(withPoints);
  }

  draw(trip) {
    const { map, visible } = this;
    const [fixes, route] = [this.track(trip), this.route(trip)];
    const own = [
      { style: "route", lines: route, pins: [] },
      { style: "fixes", lines: [fixes], pins: [] },
    ];
    const order = Object.keys(LAYER_STYLES);
    const layers = [...own, ...this.layers(trip)]
      .filter(({ style, lines, pins }) => visible[style] && lines.length + pins.length)
      .sort((a, b) => order.indexOf(a.style) - order.indexOf(b.style))
      .map((layer) => ({ ...LAYER_STYLES[layer.style], ...layer }));
    const first = this.fixes.starts[this.cardNumbers.get(trip)];
    const radius = fixes.length > 100 ? 2.5 : 3.5;
    const dot = (fix, at) =>
      this.unmatched.has(first + at)
        ? map.dot(fix, INK, "#fff", 4)
        : map.dot(fix, INK, INK, radius);
    const arrows = (part) => map.arrows(part, Math.ceil(ROUTE_ARROWS / route.length), INK);
    const drawn = (layer) => [
      map.line(layer.lines, layer),
      layer.style === "route" && route.map(arrows),
      layer.style === "fixes" && fixes.map(dot),
      layer.pins.map(([at, text], rank) =>
        map.pin(at, text, layer.colour).setZIndexOffset(-30 * rank),
      ),
    ];
    // Each label points away from the other, since a trip may end near its start.
    const [start, end] = [fixes[0], fixes.at(-1)];
    const sides = start[1] <= end[1] ? ["above", "below"] : ["below", "above"];
    map.colourRoads([]);
    map.setOverlays([
      layers.map(drawn),
      map.pin(start, "Start", INK, sides[0]),
      map.pin(end, "End", INK, sides[1]),
    ]);
    this.explorer.legend("", layers);
    const places = layers.flatMap(({ lines, pins }) => [
      ...lines.flat(),
      ...pins.map(([at]) => at),
    ]);
    map.fit([...fixes, ...places]);
  }

  /** The content of the card of the trip with this id, which is drawn if it can be. */
  card(id) {
    const { explorer, data } = this;
    const trip = this.ids.indexOf(id);
    if (!this.cardNumbers.has(trip)) {
      explorer.clearMap();
      return trip < 0 ? this.unknown(id) : [this.facts(trip), this.howToOpen(id)];
    }
    const card = data.cards[this.cardNumbers.get(trip)];
    const show = (style, on) => {
      this.visible[style] = on;
      this.draw(trip);
    };
    const toggle = (style, label) => checkbox(label, this.visible[style], (on) => show(style, on));
    const item = ([name, line, isTrip]) =>
      el("li", {}, isTrip ? explorer.link({ trip: name }, name) : bdi(name), note(line));
    const optional = (part) =>
      part.layers?.filter(({ style }) => LAYER_STYLES[style].optional) ?? [];
    const content = (part) => [
      part.alert && el("p", { class: "banner" }, part.alert),
      part.text && el("p", {}, part.text),
      part.quote && el("blockquote", { class: "verbatim" }, part.quote),
      part.comparisons?.map(comparison),
      part.facts && facts(part.facts),
      part.items && el("ol", {}, part.items.map(item)),
      note(part.note),
    ];
    // A part whose layer is drawn on request is folded until then.
    const folded = (part, [{ style }]) => {
      const ontoggle = ({ target }) =>
        target.open !== this.visible[style] && show(style, target.open);
      return el(
        "details",
        { open: this.visible[style], ontoggle },
        el("summary", {}, part.title),
        content(part),
      );
    };
    const section = (part) =>
      optional(part).length
        ? folded(part, optional(part))
        : [part.title && heading(part.title), content(part)];
    this.draw(trip);
    const [first, ...alerts] = card.parts.filter((part) => part.alert);
    return [
      first && content({ alert: first.alert }),
      this.facts(trip, card.ends),
      first && section({ ...first, alert: "" }),
      alerts.map(section),
      card.parts.filter((part) => !part.alert && !optional(part).length).map(section),
      heading("The track"),
      facts(card.facts),
      toggle("fixes", "Show the GPS positions"),
      toggle("route", "Show the driven route"),
      card.parts.filter((part) => !part.alert && optional(part).length).map(section),
    ];
  }

  facts(trip, ends = []) {
    const driver = this.driver(trip);
    const link = driver !== undefined && this.explorer.link({ view: "drivers", driver }, driver);
    const pairs = [
      ["Driver", link],
      ["Left", this.departure(trip)],
      ...ends,
      ["Covered", this.extent(trip)],
    ];
    return facts(pairs.filter(([, value]) => value));
  }

  /** What to say of an id that is not in the index. */
  unknown(id) {
    if (!this.data.unindexed) return el("p", {}, "No trip has this id.");
    const limit = `This page knows only ${number(this.ids.length)} of the trips by id.`;
    return [el("p", {}, limit), this.howToOpen(id)];
  }

  howToOpen(id) {
    const command = this.data.command + shellWord(id);
    const words = command.split(/( )/).map((it) => (it === " " ? it : el("span", {}, it)));
    return [
      el(
        "p",
        {},
        "This trip's track is not in this page. To see it, run this in the folder of results:",
      ),
      el("p", {}, el("code", { class: "command" }, words)),
      note("Put in the path to your map, and then open trip.html."),
    ];
  }
}

/** Two bars on one scale: what happened, and what was expected with any range around it. */
function comparison([label, actual, other, expected, usual]) {
  const top = Math.max(actual[0], expected[0], usual?.[1] ?? 0, 1);
  const share = (value) => `${(100 * value) / top}%`;
  const bar = (name, [value, text], kind, around) => [
    el("span", { class: "note" }, name),
    el(
      "span",
      { class: "track", "aria-hidden": true },
      el("span", { class: `fill ${kind}`, style: `width: ${share(value)}` }),
      around &&
        el("span", {
          class: "whisker",
          style: `left: ${share(around[0])}; width: ${share(around[1] - around[0])}`,
        }),
    ),
    el("span", {}, text),
  ];
  const bars = [bar(label, actual, "actual"), bar(other, expected, "expected", usual)];
  return el("div", { class: "versus" }, bars);
}
