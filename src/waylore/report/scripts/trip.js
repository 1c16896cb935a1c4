// Lists of trips, and the card of one.

const INK = "#1b2733";
const ROUTE_ARROWS = 7;
const TRIP_STYLES = {
  route: { label: "Matched route", colour: "#0072b2", width: 4.5 },
  fixes: { label: "Raw fixes (hollow: not matched)", colour: INK, width: 2, dashed: true },
  odd: { label: "Odd stretch", colour: "#e69f00", width: 11 },
  destinations: { label: "Likely destinations", colour: "#a2457f", width: 8 },
  similar: { label: "Similar trips", colour: "#009e73", width: 2.5 },
};

class TripViews {
  constructor(explorer, { trips, wordsNote }) {
    Object.assign(this, { explorer, atlas: explorer.atlas, trips, wordsNote });
    this.shown = { route: true, fixes: true, odd: true, destinations: true, similar: false };
  }

  view(list) {
    const trips = list.items.map((item) => this.trips[item.trip]);
    const tracks = trips.map((trip) => new Lines(trip.fixes));
    let buttons;
    const track = { label: "Raw track", colour: "#0072b2", width: 2.5 },
      odd = { ...TRIP_STYLES.odd, width: 8 };
    const lines = (some, opacity) => [
      this.atlas.line(
        some.flatMap((at) => (trips[at].odd ? new Lines(trips[at].odd.stretch).all() : [])),
        { ...odd, opacity },
      ),
      this.atlas.line(
        some.flatMap((at) => tracks[at].all()),
        { ...track, opacity },
      ),
    ];
    const sketch = (pointed) =>
      this.atlas.draw([
        lines(range(trips.length), pointed === undefined ? 0.4 : 0.13),
        pointed !== undefined && lines([pointed], 1),
        tracks.map((one, at) =>
          this.atlas.pin(one.points(0)[0], at + 1, at === pointed ? "#d55e00" : INK),
        ),
      ]);
    const overview = () => {
      sketch();
      this.explorer.legend(
        "Numbered at the start",
        trips.some((trip) => trip.odd) ? [track, odd] : [track],
      );
      this.atlas.home();
    };
    const choose = (at) => {
      const step = (text, to) =>
        el("button", { disabled: !trips[to], onclick: () => choose(to) }, text);
      const steps = [step("Previous", at - 1), step("Next", at + 1)];
      this.explorer.open({
        title: trips[at].id,
        content: this.card(trips[at]),
        opener: buttons[at],
        steps,
        closed: overview,
      });
      this.draw(trips[at]);
    };
    const enter = () => {
      const items = choices(
        list.items.map(({ line }, at) => ({
          name: trips[at].id,
          line: `${at + 1}. ${line}`,
          choose: () => choose(at),
          point: () => sketch(at),
        })),
      );
      buttons = items.querySelectorAll("button");
      this.atlas.paint([]);
      overview();
      return [note(list.note), items];
    };
    const pick = (place, reach) => {
      const toPins = tracks.map((lines) => L.point(place).distanceTo(lines.points(0)[0]));
      const apart =
        Math.min(...toPins) < reach
          ? toPins
          : tracks.map((lines) => lines.nearest(place, reach).apart);
      const least = Math.min(...apart);
      if (least < reach && this.explorer.card.hidden) choose(apart.indexOf(least));
    };
    return { title: list.title, enter, pick };
  }

  draw(trip, extra = []) {
    const { atlas, shown } = this,
      { destination } = trip;
    const [fixes] = new Lines(trip.fixes).all(),
      route = new Lines(trip.route).all(),
      strays = new Set(trip.strays);
    const similar = trip.similar.flatMap((other) => new Lines(other.route).all());
    const stretch = trip.odd ? new Lines(trip.odd.stretch).all() : [],
      plum = TRIP_STYLES.destinations.colour;
    const layers = {
      odd: stretch.flat().length > 0 && [atlas.line(stretch, TRIP_STYLES.odd)],
      route: route.length > 0 && [
        atlas.line(route, { colour: "#fff", width: 7 }),
        atlas.line(route, TRIP_STYLES.route),
        route.map((part) =>
          atlas.arrows(part, Math.ceil(ROUTE_ARROWS / route.length), TRIP_STYLES.route.colour),
        ),
      ],
      similar: similar.length > 0 && [atlas.line(similar, TRIP_STYLES.similar)],
      fixes: [
        atlas.line([fixes], TRIP_STYLES.fixes),
        fixes.map((fix, at) =>
          strays.has(at)
            ? atlas.dot(fix, INK, "#fff", 4.5)
            : atlas.dot(fix, "#fff", INK, fixes.length > 300 ? 2.5 : 4),
        ),
      ],
      destinations: destination.guess && [
        destination.places.map((place, rank) => atlas.pin(place.at, rank + 1, plum)),
        [destination.askedAt, destination.guess].map((place) => atlas.dot(place, "#fff", plum, 6)),
        atlas.pin(destination.askedAt, "Asked here", plum, "left"),
        atlas.pin(destination.guess, "Best guess", plum, "right"),
      ],
    };
    const kinds = Object.keys(layers).filter((kind) => layers[kind] && shown[kind]);
    atlas.draw([
      kinds.map((kind) => layers[kind]),
      atlas.pin(fixes[0], "Start", INK, "above"),
      atlas.pin(fixes.at(-1), "End", INK, "below"),
      extra,
    ]);
    this.explorer.legend(
      "This trip",
      kinds.map((kind) => TRIP_STYLES[kind]),
    );
    const guesses = kinds.includes("destinations")
      ? [destination.guess, ...destination.places.map((place) => place.at)]
      : [];
    atlas.fit([...fixes, ...route.flat(), ...guesses, ...(shown.similar ? similar.flat() : [])]);
  }

  card(trip) {
    const toggle = (kind, label) =>
      checkbox(label, this.shown[kind], (on) => {
        this.shown[kind] = on;
        this.draw(trip);
      });
    const listed = (items) =>
      el(
        "ol",
        {},
        items.map((item) => el("li", {}, labelled(item))),
      );
    const { destination, similar, time, words, remarks } = trip;
    return [
      trip.odd && el("p", { class: "banner" }, trip.odd.text),
      facts(trip.facts),
      toggle("fixes", "Show the raw track"),
      toggle("route", "Show the matched route"),
      heading("Expected against actual time"),
      time.bar && timeBar(time.bar),
      facts(time.facts),
      note(time.basis),
      remarks.length > 0 && [
        heading("The vision model's reasoning"),
        remarks.map(({ answer, reasoning }) => [
          el("p", {}, answer),
          reasoning && el("blockquote", { class: "said" }, reasoning),
        ]),
      ],
      heading("Likely destinations"),
      note(destination.text),
      destination.guess && [
        listed(destination.places),
        toggle("destinations", "Show the destinations"),
      ],
      heading("Similar trips"),
      similar.length
        ? [
            listed(similar.map(({ id, line }) => ({ name: id, line }))),
            toggle("similar", "Show the similar trips"),
          ]
        : note("There is no other trip to compare."),
      words.length > 0 && [
        heading("Movement words"),
        note(this.wordsNote),
        choices(
          words.map(({ at, text }, point) => ({
            name: text,
            line: `Show point ${point + 1} of ${words.length}`,
            choose: () => this.draw(trip, [this.atlas.pin(at, text, "#006b4e")]),
          })),
        ),
      ],
    ];
  }
}

function timeBar({ actual, expected, low, high }) {
  const share = (seconds) => `${(100 * seconds) / (1.05 * Math.max(actual, high, 1))}%`;
  const marks = [
    ["Expected", expected, "#0072b2"],
    ["Actual", actual, "#d55e00"],
  ].filter(([, seconds]) => seconds !== null);
  return el(
    "div",
    { "aria-hidden": true },
    el(
      "span",
      { class: "track timing" },
      el("span", { class: "fill", style: `left: ${share(low)}; width: ${share(high - low)}` }),
      marks.map(([, seconds, colour]) =>
        el("span", { class: "tick", style: `left: ${share(seconds)}; background: ${colour}` }),
      ),
    ),
    el(
      "p",
      { class: "key" },
      marks.map(([label, , colour]) => el("span", {}, swatch({ colour }), label)),
    ),
  );
}
