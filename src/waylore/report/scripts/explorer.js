"use strict";
// The buttons above the map, its legend, the panel beside it, and the links to what they show.
// Text only ever becomes a text node, so no id or name is read as HTML.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const range = (count) => Array.from({ length: count }, (_, at) => at);
const present = (nodes) => nodes.flat(Infinity).filter((node) => node || node === 0);
const el = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => text && el("p", { class: "note" }, text);
const heading = (text) => el("h4", {}, text);
const bdi = (text) => el("bdi", {}, text);
const number = (value) => Math.round(value).toLocaleString("en");
const fact = ([name, value]) => [el("dt", {}, name), el("dd", {}, bdi(value))];
const facts = (pairs) => el("dl", {}, pairs.map(fact));
const counted = (count, noun, several = `${noun}s`) =>
  `${number(count)} ${count === 1 ? noun : several}`;
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const labelled = ({ name, line, detail }) => [
  bdi(name),
  present([line, detail]).map((text) => el("span", { class: "note" }, text)),
];

function duration(seconds) {
  if (seconds < 60) return "under 1 min";
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** A list of buttons, each {name, line, choose()} and perhaps `hover`, also run on focus. */
function choices(items) {
  const rows = items.map(({ choose, hover, ...text }) => {
    const events = { onclick: choose, onmouseenter: hover, onfocus: hover };
    return el("li", {}, el("button", events, labelled(text)));
  });
  return el("ol", { class: "choices" }, rows);
}

function checkbox(label, checked, change) {
  const box = el("input", { type: "checkbox", checked, onchange: () => change(box.checked) });
  return el("label", {}, box, " ", label);
}

function legendEntry({ label, colour, width = 4, dashed }) {
  const style = `border-top: ${Math.max(width, 2)}px ${dashed ? "dotted" : "solid"} ${colour}`;
  return el("span", {}, el("span", { class: "swatch", style }), bdi(label));
}

const CARD_KEYS = ["trip", "road"];

const without = (state, keys) =>
  Object.fromEntries(Object.entries(state).filter(([key]) => !keys.includes(key)));
function address(state) {
  const given = Object.entries(state).filter(([, value]) => value !== undefined && value !== "");
  return `#${new URLSearchParams(given)}`;
}

/** Put a state in the address: a whole one, since a page in a frame may have another base. */
function record(state, replace) {
  const next = location.href.split("#")[0] + address(state);
  history[replace || next === location.href ? "replaceState" : "pushState"](null, "", next);
}

/**
 * All that is shown follows from a state, which is the part of the address after "#": the `view`,
 * its filters, the `trip` or `road` whose card is open, and where the map is `at`.
 *
 * A view has a `name`, a `title` for its button, `list(state)` for the panel's content,
 * `overview()` to draw that on the map, and `pick(place, reach)` for a click there. Its
 * `card(state)` draws the chosen thing and gives {title, content, steps, opener()}, or nothing if
 * none is chosen. It may have `controls`, which stay in place above its list, and may say
 * that it `leadsWithList(state)`: in a narrow window, the list then goes above the map.
 */
class Explorer {
  constructor(base) {
    const moved = (at) => record((this.state = { ...this.state, at }), true);
    this.map = new RoadMap(base, (place, reach) => this.view.pick(place, reach), moved);
    [this.controls, this.list] = [el("div", {}), el("div", {})];
    this.listing = el("div", { id: "listing" }, this.controls, this.list);
    this.card = el("div", { id: "card", hidden: true });
    this.panel = document.getElementById("panel");
    this.panel.append(this.listing, this.card);
    this.section = document.getElementById("explore");
    const escape = (event) => event.key === "Escape" && !this.card.hidden && this.close();
    this.section.addEventListener("keydown", escape, true);
  }

  start(views, first = views[0]) {
    Object.assign(this, { views, first });
    this.buttons = views
      .filter((view) => view.title)
      .map(({ name, title }) =>
        el("button", { name, onclick: () => this.go({ view: name }) }, title),
      );
    document.getElementById("views").prepend(...this.buttons);
    addEventListener("popstate", () => this.show());
    document.addEventListener("click", (event) => this.follow(event));
    this.map.home();
    this.show();
    if (location.hash.includes("=")) this.section.scrollIntoView();
  }

  /** Follow a link within the page. One to a section scrolls there and leaves the state alone. */
  follow(event) {
    const link = event.target.closest("a[href^='#']:not([role])");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const target = link.getAttribute("href").slice(1);
    if (!target.includes("=")) return document.getElementById(target).scrollIntoView();
    this.go(Object.fromEntries(new URLSearchParams(target)));
    if (!this.section.contains(link) && link.isConnected) this.section.scrollIntoView();
  }

  /** The state after some changes. A change that names a view starts afresh. */
  changed(changes) {
    if ("view" in changes) return changes;
    const isCard = Object.keys(changes).some((key) => CARD_KEYS.includes(key));
    return { ...without(this.state, isCard ? [...CARD_KEYS, "at"] : CARD_KEYS), ...changes };
  }

  go(changes, { replace = false, keepFocus = false } = {}) {
    record(this.changed(changes), replace);
    this.show(keepFocus);
  }

  link(changes, text) {
    return el("a", { href: address(this.changed(changes)) }, bdi(text));
  }

  /** A menu that sets `key` in the state to one of these [value, label]. */
  menu(key, label, options, chosen = this.state[key] ?? "") {
    const option = ([value, text]) =>
      el("option", { value, selected: `${value}` === `${chosen}` }, text);
    const onchange = (event) => {
      this.go({ [key]: event.target.value });
      document.getElementById(`menu-${key}`)?.focus();
    };
    return el(
      "label",
      {},
      `${label} `,
      el("select", { id: `menu-${key}`, onchange }, options.map(option)),
    );
  }

  show(keepFocus = false) {
    const asked = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    const view = this.views.find(({ name }) => name === asked.view) ?? this.first;
    const state = (this.state = view.name === asked.view ? asked : { view: view.name });
    const hadFocus = !keepFocus && this.panel.contains(document.activeElement);
    if (view !== this.view) this.controls.replaceChildren(...present([view.controls]));
    this.view = view;
    this.buttons.forEach((button) =>
      button.setAttribute("aria-pressed", button.name === view.name),
    );
    const listed = address(without(state, [...CARD_KEYS, "at"]));
    const isNewList = listed !== this.listed;
    if (isNewList) this.list.replaceChildren(...present([view.list(state)]));
    this.listed = listed;
    const [card, before] = [view.card(state), this.opened];
    this.opened = card;
    this.listing.hidden = Boolean(card);
    this.card.hidden = !card;
    this.section.classList.toggle("list-first", !card && Boolean(view.leadsWithList?.(state)));
    if (card) this.open(card);
    else view.overview();
    if (card || isNewList) this.panel.scrollTop = 0;
    if (!card && before && !isNewList) (before.opener?.() || this.map.container).focus();
    else if (!card && hadFocus && !this.controls.contains(document.activeElement))
      this.list.querySelector("h3, button")?.focus({ preventScroll: true });
    if (state.at) this.map.moveTo(state.at);
  }

  open({ title, content, steps }) {
    const name = el("h3", { tabindex: -1 }, bdi(title));
    const back = el("button", { onclick: () => this.close() }, "← List");
    this.card.replaceChildren(
      el("div", { class: "steps" }, back, steps),
      name,
      ...present([content]),
    );
    name.focus({ preventScroll: true });
    // In a narrow window the map lies above the list, perhaps out of sight.
    document.querySelector(".stage").scrollIntoView({ block: "nearest" });
  }

  close() {
    this.go({ trip: undefined });
  }

  legend(title, items) {
    const entries = present([title && el("strong", {}, bdi(title)), items.map(legendEntry)]);
    document.getElementById("legend").replaceChildren(...entries);
  }

  clearMap() {
    this.map.colourRoads([]);
    this.map.setOverlays([]);
    this.legend("", []);
  }

  /** The piece of road that a state names, if the map has it. */
  roadOf({ road }) {
    return /^\d+$/.test(road) && road < this.map.roads.length ? Number(road) : undefined;
  }

  /** The card of a road, which is brought into view unless it was picked on the map. */
  roadCard(pieces, content, maxZoom) {
    const { map } = this;
    const tags = [
      ["Way", decoded(map.base.way, pieces[0])],
      ["Map's class", decoded(map.base.class, pieces[0])],
    ];
    if (!this.state.at)
      map.fit(
        pieces.flatMap((piece) => map.roads.points(piece)),
        maxZoom,
      );
    map.setOverlays([], pieces);
    const title = map.roadName(pieces[0]);
    const isOpener = (button) => button.firstChild.textContent === title;
    const opener = () => [...this.list.querySelectorAll("button")].find(isOpener);
    return { title, content: [facts(tags), content], opener };
  }

  /** Open the road that was clicked, or else this piece, and leave the map where it is. */
  pickRoad(place, reach, piece = this.map.roads.nearest(place, reach).line) {
    if (piece >= 0) this.go({ road: piece, at: this.map.position() });
  }

  /** Buttons for the first piece of each street, so that one long street does not fill the list. */
  streetChoices(pieces, limit, describe) {
    const items = new Map();
    for (const [rank, road] of pieces.entries()) {
      const name = this.map.roadName(road);
      if (items.has(name)) continue;
      items.set(name, { name, ...describe(rank), choose: () => this.go({ road }) });
      if (items.size === limit) break;
    }
    return choices([...items.values()]);
  }
}

/** Bin the pieces whose value is not NaN at `breaks`: a stroke for each bin, in one of `styles`. */
function binned(values, breaks, styles, format = number) {
  const bounds = breaks.map(format);
  const strokes = range(breaks.length + 1).map((bin) => {
    const style = breaks.length ? Math.round((bin * (styles.length - 1)) / breaks.length) : -1;
    return { ...styles.at(style), label: binLabel(bounds[bin - 1], bounds[bin]), pieces: [] };
  });
  values.forEach((value, piece) => {
    if (!Number.isNaN(value))
      strokes[breaks.filter((least) => value >= least).length].pieces.push(piece);
  });
  return strokes;
}

function binLabel(low, high) {
  if (low === undefined) return high === undefined ? "all" : `under ${high}`;
  return high === undefined ? `${low} or more` : `${low} to ${high}`;
}
