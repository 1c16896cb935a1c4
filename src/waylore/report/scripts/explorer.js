"use strict";
// The buttons above the map, its legend, and the panel beside it.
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
const labelled = ({ name, line }) => [bdi(name), el("span", { class: "note" }, line)];

/** A list of buttons, each {name, line, choose(button)} and perhaps `hover`, also run on focus. */
function choices(items) {
  const rows = items.map(({ choose, hover, ...text }) => {
    const onclick = (event) => choose(event.currentTarget);
    const button = el("button", { onclick, onmouseenter: hover, onfocus: hover }, labelled(text));
    return el("li", {}, button);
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

/**
 * A view is {title, enter(), pick(place, reach)}: `enter` draws on the map and returns the panel's
 * content. A card is opened over that content, and Escape goes back to it.
 */
class Explorer {
  constructor(base) {
    this.map = new RoadMap(base, (place, reach) => this.view.pick(place, reach));
    this.listing = el("div", {});
    this.card = el("div", { id: "card", hidden: true });
    this.panel = document.getElementById("panel");
    this.panel.append(this.listing, this.card);
    const escape = (event) => event.key === "Escape" && !this.card.hidden && this.close();
    document.getElementById("explore").addEventListener("keydown", escape, true);
  }

  start(views) {
    const buttons = views.map((view, at) => el("button", { onclick: () => show(at) }, view.title));
    const show = (chosen) => {
      this.view = views[chosen];
      buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
      this.map.setOverlays([]);
      this.listing.replaceChildren(...present(this.view.enter()));
      this.showInPanel(this.listing);
    };
    document.getElementById("views").append(...buttons);
    show(0);
    this.map.home();
  }

  legend(title, items) {
    const entries = items.map(legendEntry);
    document.getElementById("legend").replaceChildren(el("strong", {}, title), ...entries);
  }

  /** Open a card. On closing, `opener` gets the focus back and `closed` restores the map. */
  open(title, content, { opener, steps = [], closed = () => this.map.setOverlays([]) }) {
    Object.assign(this, { opener: opener ?? this.map.container, closed });
    const name = el("h3", { tabindex: -1 }, bdi(title));
    const back = el("button", { onclick: () => this.close() }, "← Back");
    const toolbar = el("div", { class: "steps" }, back, steps);
    this.card.replaceChildren(toolbar, name, ...present(content));
    this.showInPanel(this.card);
    name.focus({ preventScroll: true });
    // In a narrow window the map lies above the list, perhaps out of sight.
    document.querySelector(".stage").scrollIntoView({ block: "nearest" });
  }

  close() {
    this.showInPanel(this.listing);
    this.closed();
    this.opener.focus();
  }

  showInPanel(part) {
    for (const other of [this.listing, this.card]) other.hidden = other !== part;
    this.panel.scrollTop = 0;
  }

  /** Open the card of a road. One that was chosen from a list is brought into view. */
  openRoad(pieces, content, { opener, closed, maxZoom }) {
    const { map } = this;
    const tags = [
      ["Way", decoded(map.base.way, pieces[0])],
      ["Map's class", decoded(map.base.class, pieces[0])],
    ];
    const places = pieces.flatMap((piece) => map.roads.points(piece));
    if (opener) map.fit(places, maxZoom);
    map.setOverlays([], pieces);
    this.open(map.roadName(pieces[0]), [facts(tags), content], { opener, closed });
  }

  /** The `pick` of a view in which roads are chosen. */
  roadPicker(choose) {
    return (place, reach) => {
      const { line } = this.map.roads.nearest(place, reach);
      if (line >= 0) choose(line);
    };
  }

  /** Buttons for the first piece of each street, so that one long street does not fill the list. */
  streetChoices(pieces, limit, describe, open) {
    const items = new Map();
    for (const [rank, piece] of pieces.entries()) {
      const name = this.map.roadName(piece);
      if (items.has(name)) continue;
      items.set(name, { name, line: describe(rank), choose: (button) => open(piece, button) });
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
