// The buttons above the map, its legend, and the panel beside it.
//
// A view is {title, enter(), pick(place, reach)}: `enter` paints the map and returns the panel's
// content. A card is opened over that content, and Escape goes back to where the reader was.

class Explorer {
  constructor(base) {
    this.atlas = new Atlas(base);
    this.listing = el("div", {});
    this.card = el("div", { id: "card", hidden: true });
    this.panel = document.getElementById("panel");
    this.panel.append(this.listing, this.card);
    document.getElementById("explore").addEventListener(
      "keydown",
      (event) => {
        if (event.key === "Escape" && !this.card.hidden) this.close();
      },
      true,
    );
  }

  start(views) {
    this.buttons = views.map((view) =>
      el("button", { onclick: () => this.show(view) }, view.title),
    );
    this.views = views;
    document.getElementById("views").append(...this.buttons);
    this.atlas.onPick = (place, reach) => this.view.pick(place, reach);
    this.show(views[0]);
    this.atlas.home();
  }

  show(view) {
    this.view = view;
    this.buttons.forEach((button, at) =>
      button.setAttribute("aria-pressed", this.views[at] === view),
    );
    this.atlas.draw([]);
    this.listing.replaceChildren(...present(view.enter()));
    this.turnTo(this.listing);
  }

  /** Items are {label, colour, width, dashed}. */
  legend(title, items) {
    const rows = items.map((item) => el("span", {}, swatch(item), el("bdi", {}, item.label)));
    document.getElementById("legend").replaceChildren(el("strong", {}, title), ...rows);
  }

  /** Open a card. `opener` gets the focus back, and `closed` puts the map as it was. */
  open({ title, content, opener, steps = [], closed = () => this.atlas.draw([]) }) {
    Object.assign(this, { opener: opener ?? this.atlas.map.getContainer(), closed });
    const name = el("h3", { tabindex: -1 }, el("bdi", {}, title));
    const back = el("button", { onclick: () => this.close() }, "← Back");
    this.card.replaceChildren(
      el("div", { class: "steps" }, back, steps),
      name,
      ...present(content),
    );
    this.turnTo(this.card);
    name.focus({ preventScroll: true });
    // In a narrow window the map lies above the list, perhaps out of sight.
    document.querySelector(".stage").scrollIntoView({ block: "nearest" });
  }

  close() {
    this.turnTo(this.listing);
    this.closed();
    this.opener.focus();
  }

  turnTo(part) {
    for (const other of [this.listing, this.card]) other.hidden = other !== part;
    this.panel.scrollTop = 0;
  }

  /** The card of a road. One that was chosen from a list is brought into view. */
  openRoad(pieces, content, { opener, closed, maxZoom }) {
    const { atlas } = this,
      [piece] = pieces;
    const own = [
      ["Way", decoded(atlas.base.way, piece)],
      ["Map's class", decoded(atlas.base.class, piece)],
    ];
    if (opener)
      atlas.fit(
        pieces.flatMap((one) => atlas.roads.points(one)),
        maxZoom,
      );
    atlas.draw([], pieces);
    this.open({ title: atlas.roadName(piece), content: [facts(own), content], opener, closed });
  }

  /** A view's `pick`, for one in which roads are chosen. */
  roadPicker(choose) {
    return (place, reach) => {
      const { line } = this.atlas.roads.nearest(place, reach);
      if (line >= 0) choose(line);
    };
  }
}

/** Strokes for the pieces whose value is not NaN: one of `styles` between each two of `breaks`. */
function graded(values, breaks, styles, label = number) {
  const strokes = range(breaks.length + 1).map((grade) => ({
    ...styles[
      breaks.length ? Math.round((grade * (styles.length - 1)) / breaks.length) : styles.length - 1
    ],
    label: !breaks.length
      ? "all"
      : grade === 0
        ? `under ${label(breaks[0])}`
        : grade === breaks.length
          ? `${label(breaks.at(-1))} or more`
          : `${label(breaks[grade - 1])} to ${label(breaks[grade])}`,
    pieces: [],
  }));
  values.forEach((value, piece) => {
    if (!Number.isNaN(value))
      strokes[breaks.filter((least) => value >= least).length].pieces.push(piece);
  });
  return strokes;
}
