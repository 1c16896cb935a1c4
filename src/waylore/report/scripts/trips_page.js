// The report on trips: their lists, and the card of one.

const INK = "#1b2733";
const ROUTE_ARROWS = 7;
const TRIP_STYLES = {
  route: { label: "Matched route", colour: "#0072b2", width: 4.5 },
  fixes: { label: "Raw fixes (hollow: not matched)", colour: INK, width: 2, dashed: true },
  anomaly: { label: "Odd stretch", colour: "#e69f00", width: 11 },
  destinations: { label: "Likely destinations", colour: "#a2457f", width: 8 },
  similar: { label: "Similar trips", colour: "#009e73", width: 2.5 },
};
const LIST_TRACK = { label: "Raw track", colour: "#0072b2", width: 2.5 };
const LIST_ANOMALY = { ...TRIP_STYLES.anomaly, width: 8 };

const anomalousPart = (trip) => (trip.anomaly ? unpack(trip.anomaly.fixes) : []);

class TripViews {
  constructor(explorer, { trips, attentionNote }) {
    Object.assign(this, { explorer, map: explorer.map, trips, attentionNote });
    this.visible = { route: true, fixes: true, anomaly: true, destinations: true, similar: false };
  }

  view(list) {
    const { map, explorer } = this;
    const trips = list.items.map((item) => this.trips[item.trip]);
    const tracks = trips.map((trip) => new Polylines(trip.fixes));
    const starts = tracks.map((track) => track.points(0)[0]);
    let buttons;
    const lines = (some, opacity) => {
      const fixes = some.flatMap((trip) => unpack(trip.fixes));
      const anomalies = map.line(some.flatMap(anomalousPart), { ...LIST_ANOMALY, opacity });
      return [anomalies, map.line(fixes, { ...LIST_TRACK, opacity })];
    };
    const drawAll = (hovered) =>
      map.setOverlays([
        hovered ? [lines(trips, 0.13), lines([hovered], 1)] : lines(trips, 0.4),
        trips.map((trip, at) => map.pin(starts[at], at + 1, trip === hovered ? "#d55e00" : INK)),
      ]);
    const overview = () => {
      drawAll();
      const anomalies = trips.some((trip) => trip.anomaly) ? [LIST_ANOMALY] : [];
      explorer.legend("Numbered at the start", [LIST_TRACK, ...anomalies]);
      map.home();
    };
    const open = (at) => {
      const step = (text, to) =>
        el("button", { disabled: !trips[to], onclick: () => open(to) }, text);
      const steps = [step("Previous", at - 1), step("Next", at + 1)];
      const trip = trips[at];
      explorer.open(trip.id, this.card(trip), { opener: buttons[at], steps, closed: overview });
      this.draw(trip);
    };
    const choice = ({ line }, at) => ({
      name: trips[at].id,
      line: `${at + 1}. ${line}`,
      choose: () => open(at),
      hover: () => drawAll(trips[at]),
    });
    const enter = () => {
      const items = choices(list.items.map(choice));
      buttons = items.querySelectorAll("button");
      map.colourRoads([]);
      overview();
      return [note(list.note), items];
    };
    const pick = (place, reach) => {
      let distances = starts.map((start) => L.point(place).distanceTo(start));
      if (Math.min(...distances) >= reach)
        distances = tracks.map((track) => track.nearest(place, reach).distance);
      const least = Math.min(...distances);
      if (least < reach && explorer.card.hidden) open(distances.indexOf(least));
    };
    return { title: list.title, enter, pick };
  }

  draw(trip, extra = []) {
    const { map, visible } = this;
    const { guess, askedAt, places } = trip.destination;
    const [fixes] = unpack(trip.fixes);
    const route = unpack(trip.route);
    const unmatched = new Set(trip.unmatched);
    const similar = trip.similar.flatMap((other) => unpack(other.route));
    const anomaly = anomalousPart(trip);
    const plum = TRIP_STYLES.destinations.colour;
    const arrowCount = Math.ceil(ROUTE_ARROWS / route.length);
    const radius = fixes.length > 300 ? 2.5 : 4;
    const dot = (fix, at) =>
      unmatched.has(at) ? map.dot(fix, INK, "#fff", 4.5) : map.dot(fix, "#fff", INK, radius);
    const layers = {
      anomaly: anomaly.flat().length > 0 && map.line(anomaly, TRIP_STYLES.anomaly),
      route: route.length > 0 && [
        map.line(route, { colour: "#fff", width: 7 }),
        map.line(route, TRIP_STYLES.route),
        route.map((part) => map.arrows(part, arrowCount, TRIP_STYLES.route.colour)),
      ],
      similar: similar.length > 0 && map.line(similar, TRIP_STYLES.similar),
      fixes: [map.line([fixes], TRIP_STYLES.fixes), fixes.map(dot)],
      destinations: guess && [
        places.map((place, rank) => map.pin(place.at, rank + 1, plum)),
        [askedAt, guess].map((place) => map.dot(place, "#fff", plum, 6)),
        map.pin(askedAt, "Asked here", plum, "left"),
        map.pin(guess, "Best guess", plum, "right"),
      ],
    };
    const kinds = Object.keys(layers).filter((kind) => layers[kind] && visible[kind]);
    map.setOverlays([
      kinds.map((kind) => layers[kind]),
      map.pin(fixes[0], "Start", INK, "above"),
      map.pin(fixes.at(-1), "End", INK, "below"),
      extra,
    ]);
    const styles = kinds.map((kind) => TRIP_STYLES[kind]);
    this.explorer.legend("This trip", styles);
    const guesses = kinds.includes("destinations") ? [guess, ...places.map(({ at }) => at)] : [];
    map.fit([...fixes, ...route.flat(), ...guesses, ...(visible.similar ? similar.flat() : [])]);
  }

  card(trip) {
    const { destination, similar, time, attention, chatAnswers } = trip;
    const toggle = (kind, label) =>
      checkbox(label, this.visible[kind], (on) => {
        this.visible[kind] = on;
        this.draw(trip);
      });
    const numbered = (items) => el("ol", {}, ...items.map((item) => el("li", {}, labelled(item))));
    const chatAnswer = ([answer, reasoning]) => [
      el("p", {}, answer),
      reasoning && el("blockquote", { class: "verbatim" }, reasoning),
    ];
    const points = attention.map(({ at, text }, index) => ({
      name: text,
      line: `Show point ${index + 1} of ${attention.length}`,
      choose: () => this.draw(trip, [this.map.pin(at, text, "#006b4e")]),
    }));
    return [
      trip.anomaly && el("p", { class: "banner" }, trip.anomaly.text),
      facts(trip.facts),
      toggle("fixes", "Show the raw track"),
      toggle("route", "Show the matched route"),
      heading("Expected against actual time"),
      time.bar && timeBar(time.bar),
      facts(time.facts),
      note(time.basis),
      chatAnswers.length > 0 && heading("The vision model's reasoning"),
      chatAnswers.map(chatAnswer),
      heading("Likely destinations"),
      note(destination.text),
      destination.guess && numbered(destination.places),
      destination.guess && toggle("destinations", "Show the destinations"),
      heading("Similar trips"),
      similar.length
        ? [numbered(similar), toggle("similar", "Show the similar trips")]
        : note("There is no other trip to compare."),
      points.length > 0 && [heading("Movement words"), note(this.attentionNote), choices(points)],
    ];
  }
}

function timeBar({ actual, expected, low, high }) {
  const share = (seconds) => `${(100 * seconds) / (1.05 * Math.max(actual, high, 1))}%`;
  const marks = [{ label: "Expected", seconds: expected, colour: "#0072b2" }];
  if (actual !== null) marks.push({ label: "Actual", seconds: actual, colour: "#d55e00" });
  const tick = ({ seconds, colour }) =>
    el("span", { class: "tick", style: `left: ${share(seconds)}; background: ${colour}` });
  const interval = { class: "fill", style: `left: ${share(low)}; width: ${share(high - low)}` };
  const bar = el("span", { class: "track timing" }, el("span", interval), marks.map(tick));
  return el("div", { "aria-hidden": true }, bar, el("p", { class: "key" }, marks.map(legendEntry)));
}

readData().then((data) => {
  const explorer = new Explorer(data.map);
  const traffic = new Traffic(explorer, data.traffic);
  const trips = new TripViews(explorer, data);
  const lists = data.lists.map((list) => trips.view(list));
  const speeds = traffic.keys.length > 0 && traffic.speedView();
  explorer.start(present([speeds, traffic.volumeView(), lists]));
});
