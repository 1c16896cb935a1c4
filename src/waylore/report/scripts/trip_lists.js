// The views that list trips: a task's list, the drivers, and the search by id.

const PAGE = 30;
const FEW_TRIPS = 10;
const MAX_OVERVIEW = 120;
const PX_PER_PIN = 36; // of the map's width, so that numbers do not hide a narrow one
const LIST_TRACK = { label: "GPS track", colour: "#0072b2", width: 3 };
const ALL = "";

/**
 * A view whose `select(state)` gives {top, items, more}: what to show above a list, the list as
 * [{trip, line}], and a note for below it. The map shows the tracks of the listed trips.
 */
class TripListView {
  constructor(trips, name, title) {
    Object.assign(this, { trips, name, title, explorer: trips.explorer, map: trips.map });
  }

  list(state) {
    const { top, items, more } = this.select(state);
    const { trips, explorer } = this;
    this.items = items;
    const choice = ({ trip, line }, at) => ({
      name: trips.ids[trip],
      line: `${at + 1}. ${line || trips.extent(trip)}`,
      detail: present([
        trips.departure(trip),
        !state.driver && trips.driver(trip),
        !trips.cardNumbers.has(trip) && "not drawn",
      ]).join(" · "),
      choose: () => explorer.go({ trip: trips.ids[trip] }),
      hover: () => explorer.card.hidden && this.draw(trip),
    });
    this.pages = new Pages(items, choice, () => this.draw());
    return [top, this.pages.node, note(more)];
  }

  /** The listed trips that can be drawn, with their numbers in the list. */
  drawn() {
    return this.items
      .slice(0, Math.min(this.pages.shown, MAX_OVERVIEW))
      .map(({ trip }, at) => ({ trip, number: at + 1, track: this.trips.track(trip) }))
      .filter(({ track }) => track);
  }

  /** The listed tracks, faintly, and one of them with what was found in it. */
  draw(hovered = this.items[0]?.trip) {
    const { map, trips } = this;
    const drawn = this.drawn();
    const own = drawn.find(({ trip }) => trip === hovered);
    const found = own
      ? trips.layers(own.trip).filter((layer) => layer.lines.length && !layer.optional)
      : [];
    const [under, over] = [true, undefined].map((it) =>
      found.filter((layer) => layer.under === it),
    );
    const isPinned = (one, at) => one === own || at < map.container.clientWidth / PX_PER_PIN;
    map.setOverlays([
      drawn.map(({ track }) => map.line([track], { ...LIST_TRACK, width: 1.5, opacity: 0.3 })),
      under.map((layer) => map.line(layer.lines, layer)),
      own && map.line([own.track], LIST_TRACK),
      over.map((layer) => map.line(layer.lines, layer)),
      drawn
        .filter(isPinned)
        .map((one) => map.pin(one.track[0], one.number, one === own ? "#b3261e" : INK)),
    ]);
    this.explorer.legend(
      drawn.length ? "Numbered at the start" : "",
      drawn.length ? [LIST_TRACK, ...found] : [],
    );
  }

  overview() {
    this.map.colourRoads([]);
    this.draw();
    const tracks = this.drawn().flatMap(({ track }) => track);
    if (tracks.length && this.items.length < FEW_TRIPS) this.map.fit(tracks);
    else this.map.home();
  }

  card({ trip: id }) {
    if (id === undefined) return undefined;
    const at = this.items.findIndex(({ trip }) => this.trips.ids[trip] === id);
    const step = (text, to) => {
      const onclick = () => this.explorer.go({ trip: this.trips.ids[this.items[to].trip] });
      return el("button", { disabled: !this.items[to], onclick }, text);
    };
    const steps = at >= 0 && [step("Previous", at - 1), step("Next", at + 1)];
    const opener = () => at >= 0 && this.pages.button(at);
    return { title: id, content: this.trips.card(id), steps, opener };
  }

  pick(place, reach) {
    if (!this.explorer.card.hidden) return;
    const drawn = this.drawn();
    let distances = drawn.map(({ track }) => L.point(place).distanceTo(track[0]));
    if (Math.min(...distances) >= reach)
      distances = drawn.map(({ track }) => distanceToLine(place, track));
    const least = Math.min(...distances);
    if (least < reach)
      this.explorer.go({ trip: this.trips.ids[drawn[distances.indexOf(least)].trip] });
  }

  /** A menu of the values of `key` among items, and the items that have the chosen one. */
  filter(items, state, key, label) {
    const counts = new Map(state[key] === undefined ? [] : [[state[key], 0]]);
    for (const { [key]: value } of items)
      if (value !== undefined) counts.set(value, (counts.get(value) ?? 0) + 1);
    const options = [...counts]
      .sort((a, b) => b[1] - a[1])
      .map(([value, count]) => [value, `${value} (${number(count)})`]);
    const isNeeded =
      state[key] !== undefined || options.some(([it]) => counts.get(it) < items.length);
    const all = [ALL, `all (${number(items.length)})`];
    return [
      isNeeded && this.explorer.menu(key, label, [all, ...options]),
      state[key] === undefined ? items : items.filter((item) => item[key] === state[key]),
    ];
  }
}

/** One of the lists in the page's data. */
class RankedView extends TripListView {
  constructor(trips, list) {
    super(trips, list.name, list.title);
    this.source = list;
    this.all = list.trips.map((trip, at) => {
      return { trip, line: list.lines[at], kind: list.kinds[at], driver: trips.driver(trip) };
    });
  }

  select(state) {
    const { total, note: text } = this.source;
    const [kinds, ofKind] = this.filter(this.all, state, "kind", "Kind");
    const [drivers, items] = this.filter(ofKind, state, "driver", "Driver");
    const more =
      total > this.all.length &&
      `These are from the first ${number(this.all.length)} of ${number(total)} trips; ` +
        "trips.parquet has all.";
    return { top: [note(text), el("div", { class: "menus" }, kinds, drivers)], items, more };
  }
}

/** All drivers in order, or one driver's trips. */
class DriversView extends TripListView {
  constructor(trips, lists, { rows, noun, fleetRate }) {
    super(trips, "drivers", "Drivers");
    Object.assign(this, { lists, rows, noun, fleetRate });
  }

  /** Such as "3 detours in 200 trips: 1.5% (0.5% to 4.3%)". */
  line({ all, metres, trips, count, low, high, above }) {
    if (!trips) return `${counted(all, "trip")} · ${number(metres / 1000)} km`;
    const rate = `${percent(count / trips)} (${percent(low)} to ${percent(high)})`;
    return `${counted(count, this.noun)} in ${counted(trips, "trip")}: ${rate}${above ? ", clearly above the fleet" : ""}`;
  }

  choice(row) {
    const choose = () => this.explorer.go({ view: this.name, driver: row.driver });
    return { name: row.driver, line: this.line(row), choose };
  }

  leadsWithList(state) {
    return state.driver === undefined;
  }

  /** Beside the list of all drivers, the map shows the flagged trips of one. */
  overview() {
    if (!this.leadsWithList(this.explorer.state)) return super.overview();
    this.preview(this.rows[0]);
    this.map.colourRoads([]);
    this.map.home();
  }

  preview({ driver }) {
    const flagged = this.flagged(driver);
    const tracks = flagged.map(({ trip }) => this.trips.track(trip)).filter(Boolean);
    this.map.setOverlays([this.map.line(tracks, { ...LIST_TRACK, opacity: 0.7 })]);
    this.explorer.legend(`Driver ${driver}`, [
      { ...LIST_TRACK, label: `${counted(flagged.length, "unusual trip")}, of any kind` },
    ]);
  }

  select(state) {
    const fleet = this.noun && `The whole fleet's rate is ${percent(this.fleetRate)}.`;
    const interval =
      "Brackets hold 95% intervals. Chance may explain any rate not marked as clear.";
    if (state.driver === undefined) {
      const order = this.noun
        ? `The surest high rates come first. ${fleet} ${interval}`
        : "Drivers by the distance that they covered.";
      const choice = (row) => ({ ...this.choice(row), hover: () => this.preview(row) });
      return { top: [note(order), new Pages(this.rows, choice).node], items: [] };
    }
    const row = this.rows.find(({ driver }) => driver === state.driver);
    const back = this.explorer.link({ view: this.name }, "← All drivers");
    const title = el("h3", { tabindex: -1 }, "Driver ", bdi(state.driver));
    if (!row) return { top: [back, title, el("p", {}, "No driver has this id.")], items: [] };
    const own = this.tripsOf(state.driver);
    const [kinds, items] = this.filter(own, state, "kind", "Kind");
    const top = [
      [back, title],
      el("p", {}, `${counted(row.all, "trip")}, ${number(row.metres / 1000)} km`),
      row.trips > 0 && [
        el("p", {}, el("strong", {}, this.line(row))),
        note(`${fleet} ${interval}`),
      ],
      el("div", { class: "menus" }, kinds),
    ];
    const more =
      own.length < row.all && "This page holds only the listed trips; trips.parquet has all.";
    return { top, items, more };
  }

  /** A driver's trips in the lists of the main findings. */
  flagged(driver) {
    const items = this.lists.flatMap(({ all, source }) => (source.isFlagged ? all : []));
    return items.filter((item) => item.driver === driver);
  }

  /** A driver's flagged trips, and then the rest by departure. */
  tripsOf(driver) {
    const { trips } = this;
    const items = new Map();
    for (const item of this.flagged(driver)) if (!items.has(item.trip)) items.set(item.trip, item);
    const { texts, codes } = trips.index.driver;
    const code = texts.indexOf(driver);
    const rest = range(codes.length).filter((trip) => codes[trip] === code && !items.has(trip));
    rest.sort((a, b) => trips.minute[a] - trips.minute[b]);
    return [...items.values(), ...rest.map((trip) => ({ trip }))];
  }
}

/** The drivers and trips whose ids hold some text, exact matches first. */
class SearchView extends TripListView {
  constructor(trips, drivers) {
    super(trips, "find", "");
    this.drivers = drivers;
    this.box = el("input", {
      ...{ type: "search", id: "find", placeholder: "Find a trip or driver by id" },
      ...{ "aria-label": "Find a trip or driver by id", autocomplete: "off", spellcheck: "false" },
      oninput: () => this.search(),
      onkeydown: (event) => event.key === "Enter" && this.openFirst(),
    });
  }

  leadsWithList() {
    return true;
  }

  /** One entry in the browser's history stands for all the typing. */
  search() {
    const { state } = this.explorer;
    const replace = state.view === this.name && state.trip === undefined;
    this.explorer.go({ view: this.name, text: this.box.value }, { replace, keepFocus: true });
  }

  openFirst() {
    this.search();
    const isExact = (id) => id?.toLowerCase() === this.wanted;
    const first = this.trips.ids[this.items[0]?.trip];
    const driver = this.found[0]?.driver;
    const isOnly = this.items.length + this.found.length === 1;
    if (isExact(first) && isExact(driver)) return; // the list offers both
    if (driver !== undefined && (isExact(driver) || isOnly))
      this.explorer.go({ view: this.drivers.name, driver });
    else if (isExact(first) || isOnly) this.explorer.go({ trip: first });
  }

  select({ text = "" }) {
    const { trips } = this;
    if (this.box.value !== text) this.box.value = text;
    const wanted = (this.wanted = text.trim().toLowerCase());
    const matching = (ids) => {
      const found = range(ids.length).filter((at) => ids[at].includes(wanted));
      const exact = found.filter((at) => ids[at] === wanted);
      return [...exact, ...found.filter((at) => ids[at] !== wanted)];
    };
    this.lowerIds ??= trips.ids.map((id) => id.toLowerCase());
    const items = matching(this.lowerIds).map((trip) => ({ trip }));
    const { rows } = this.drivers;
    const names = wanted ? rows.map(({ driver }) => driver.toLowerCase()) : [];
    this.found = matching(names).map((at) => rows[at]);
    const top = [
      this.found.length > 0 && [
        heading(counted(this.found.length, "driver")),
        new Pages(this.found, (row) => this.drivers.choice(row), undefined, 5).node,
      ],
      items.length > 0 && heading(counted(items.length, "trip")),
      !items.length && !this.found.length && el("p", {}, "No id in this page holds that text."),
      wanted &&
        trips.data.unindexed > 0 &&
        this.lowerIds[items[0]?.trip] !== wanted &&
        trips.unknown(text.trim()),
    ];
    return { top, items };
  }
}

/** A list of `choices` that grows by a page at a time. */
class Pages {
  constructor(items, choice, grown, size = PAGE) {
    Object.assign(this, { items, choice, size, shown: 0, list: choices([]) });
    const onclick = () => {
      this.button(this.shown).focus();
      grown?.();
    };
    this.more = el("button", { class: "more", onclick });
    this.node = el("div", {}, this.list, this.more);
    this.button(0);
  }

  /** The button of an item, after showing the next page if that has it. */
  button(at) {
    const { items, shown } = this;
    if (at >= shown && at < shown + this.size) {
      this.shown = Math.min(shown + this.size, items.length);
      const added = items.slice(shown, this.shown).map((item, n) => this.choice(item, shown + n));
      this.list.append(...choices(added).children);
      this.more.hidden = this.shown === items.length;
      this.more.textContent = `Show more (${number(items.length - this.shown)} left)`;
    }
    return this.list.children[at]?.firstChild;
  }
}
