// The pages on road classes, alignment, embeddings and scores.

const SIMILARITY_COLOURS = ["#c6dbef", "#6baed6", "#2171b5", "#33063f"];
const SIMILARITY_BREAKS = [0.5, 0.75, 0.9];
const SIMILARITY_ZOOM = 14; // wide enough to see where the similar roads lie
const LISTED_SIMILAR = 10;

function roadView(explorer, { facts: columns, vectors, wayUrl }, view) {
  const { map } = explorer;
  const { title, styles, bins, items } = view;
  const strokes = styles
    .map((style, bin) => ({
      ...style,
      pieces: range(bins.length).filter((at) => bins[at] === bin),
    }))
    .filter(({ pieces }) => pieces.length);
  // A dot lies halfway along its piece: at an end, it would stand on other roads too.
  const middle = (piece) =>
    interpolate(
      map.roads.points(piece).map((at) => L.point(at)),
      0.5,
    ).at;
  const dots = view.dotted
    ? items.map(({ pieces: [piece] }) => ({ piece, at: middle(piece) }))
    : [];
  const colour = () => {
    map.colourRoads([...strokes].sort((a, b) => a.width - b.width));
    explorer.legend(title, strokes);
  };
  const overview = () => {
    map.setOverlays(
      dots.map(({ piece, at }) => map.dot(at, "#fff", styles[bins[piece]].colour, 6)),
    );
    colour();
  };
  const card = (state) => {
    const piece = explorer.roadOf(state);
    if (piece === undefined) return undefined;
    const pieces = items.find((item) => item.pieces[0] === piece)?.pieces ?? [piece];
    const known = columns
      .map(([name, column]) => [name, decoded(column, piece)])
      .filter(([, text]) => text !== undefined);
    colour();
    const similar = vectors && known.length > 0 && search(explorer, vectors, piece);
    const way = decoded(map.base.way, piece);
    const link = { href: wayUrl + way, target: "_blank", rel: "noreferrer" };
    const source = wayUrl && way > 0 && el("p", {}, el("a", link, "Open on openstreetmap.org"));
    return explorer.roadCard(
      pieces,
      [facts(known), source, similar],
      similar ? SIMILARITY_ZOOM : undefined,
    );
  };
  const choice = ({ pieces: [road], line }) => {
    return { name: map.roadName(road), line, choose: () => explorer.go({ road }) };
  };
  const list = () => {
    const purpose = vectors ? "to see those most like it" : "on the map for its details";
    return [note(view.note), note(`Choose any road ${purpose}.`), choices(items.map(choice))];
  };
  // From afar a dot covers many roads, and a click on it means its own.
  const pick = (place, reach) => {
    const away = ({ at }) => at.distanceTo(place);
    const near = explorer.card.hidden ? dots.filter((dot) => away(dot) < reach) : [];
    explorer.pickRoad(place, reach, near.sort((a, b) => away(a) - away(b))[0]?.piece);
  };
  return { name: title.toLowerCase().replaceAll(" ", "-"), title, list, overview, card, pick };
}

/** Colour every road by its cosine similarity to the `query` piece, and list the most similar. */
function search(explorer, vectors, query) {
  const { map } = explorer;
  const width = vectors.length / map.roads.length;
  const dot = (a, b) => {
    let sum = 0;
    for (let at = 0; at < width; at++) sum += vectors[a * width + at] * vectors[b * width + at];
    return sum;
  };
  const cosine = range(map.roads.length).map(
    (piece) => dot(query, piece) / Math.sqrt(dot(query, query) * dot(piece, piece)),
  );
  const styles = SIMILARITY_COLOURS.map((colour, bin) => ({ colour, width: 1.4 + 0.9 * bin }));
  const strokes = binned(cosine, SIMILARITY_BREAKS, styles, String);
  map.colourRoads(strokes);
  explorer.legend("Similarity", strokes);
  const ranked = range(cosine.length)
    .filter((piece) => cosine[piece] > 0 && map.roadName(piece) !== map.roadName(query))
    .sort((a, b) => cosine[b] - cosine[a]);
  const describe = (rank, piece = ranked[rank]) => ({
    line: `${decoded(map.base.class, piece)} · similarity ${cosine[piece].toFixed(2)}`,
  });
  const streets = explorer.streetChoices(ranked, LISTED_SIMILAR, describe);
  return [heading("The most similar other streets"), streets];
}

readData().then((data) => {
  const explorer = new Explorer(data.map);
  explorer.start(data.views.map((view) => roadView(explorer, data, view)));
});
