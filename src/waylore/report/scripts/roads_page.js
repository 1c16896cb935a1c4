// The pages of the `roads` commands.

const SIMILARITY_STYLES = ["#c6dbef", "#6baed6", "#2171b5", "#33063f"].map((colour, grade) => ({
  colour,
  width: 1.4 + 0.9 * grade,
}));
const SIMILARITY_BREAKS = [0.5, 0.75, 0.9],
  LISTED_SIMILAR = 10;
const SIMILARITY_ZOOM = 14; // wide enough to see where the similar roads lie

class RoadViews {
  constructor(explorer, data) {
    Object.assign(this, data, { explorer, atlas: explorer.atlas });
  }

  view({ title, note: text, styles, grades, items, dotted }) {
    const strokes = styles.map((style, grade) => ({
      ...style,
      pieces: range(grades.length).filter((piece) => grades[piece] === grade),
    }));
    const paint = () => {
      const dot = ({ pieces: [piece] }) =>
        this.atlas.dot(this.atlas.roads.points(piece)[0], "#fff", styles[grades[piece]].colour, 6);
      this.atlas.draw(dotted ? items.map(dot) : []);
      this.atlas.paint([...strokes].sort((a, b) => a.width - b.width));
      this.explorer.legend(
        title,
        strokes.filter(({ pieces }) => pieces.length),
      );
    };
    const open = (pieces, opener) => {
      const known = this.facts
        .map(([name, column]) => [name, decoded(column, pieces[0])])
        .filter(([, text]) => text !== undefined);
      const similar =
        this.vectors &&
        known.length > 0 &&
        this.similar(pieces[0], (piece) => open([piece], opener ?? this.atlas.map.getContainer()));
      const maxZoom = similar ? SIMILARITY_ZOOM : undefined;
      this.explorer.openRoad(pieces, [facts(known), similar], { opener, closed: paint, maxZoom });
    };
    const enter = () => {
      paint();
      return [
        note(text),
        note(
          this.vectors
            ? "Choose any road to see those most like it."
            : "Choose any road on the map for its details.",
        ),
        choices(
          items.map(({ pieces, line }) => ({
            name: this.atlas.roadName(pieces[0]),
            line,
            choose: (button) => open(pieces, button),
          })),
        ),
      ];
    };
    return { title, enter, pick: this.explorer.roadPicker((piece) => open([piece])) };
  }

  /** Colour every road by the cosine between its vector and this one's, and list the nearest. */
  similar(own, choose) {
    const { vectors, atlas } = this,
      width = vectors.length / atlas.roads.length;
    const dot = (a, b) => {
      let sum = 0;
      for (let at = 0; at < width; at++) sum += vectors[a * width + at] * vectors[b * width + at];
      return sum;
    };
    const similarity = range(atlas.roads.length).map(
      (piece) => dot(own, piece) / Math.sqrt(dot(own, own) * dot(piece, piece)),
    );
    const strokes = graded(similarity, SIMILARITY_BREAKS, SIMILARITY_STYLES, String);
    atlas.paint(strokes);
    this.explorer.legend("Similarity", strokes);
    const items = new Map([[atlas.roadName(own), null]]);
    for (const piece of range(similarity.length)
      .filter((one) => similarity[one] > 0)
      .sort((a, b) => similarity[b] - similarity[a])) {
      const name = atlas.roadName(piece),
        line = `${decoded(atlas.base.class, piece)} · similarity ${similarity[piece].toFixed(2)}`;
      if (!items.has(name)) items.set(name, { name, line, choose: () => choose(piece) });
      if (items.size > LISTED_SIMILAR) break;
    }
    return [heading("The most similar other streets"), choices(present([...items.values()]))];
  }
}

readData().then((data) => {
  const explorer = new Explorer(data.map),
    roads = new RoadViews(explorer, data);
  explorer.start(data.views.map((view) => roads.view(view)));
});
