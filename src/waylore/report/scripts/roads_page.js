// The pages on road classes, alignment, embeddings and scores.

const SIMILARITY_COLOURS = ["#c6dbef", "#6baed6", "#2171b5", "#33063f"];
const SIMILARITY_BREAKS = [0.5, 0.75, 0.9];
const SIMILARITY_ZOOM = 14; // wide enough to see where the similar roads lie
const LISTED_SIMILAR = 10;

function roadView(explorer, { facts: columns, vectors }, view) {
  const { map } = explorer;
  const { title, styles, bins, items } = view;
  const strokes = styles
    .map((style, bin) => ({
      ...style,
      pieces: range(bins.length).filter((at) => bins[at] === bin),
    }))
    .filter(({ pieces }) => pieces.length);
  const dot = ({ pieces: [piece] }) =>
    map.dot(map.roads.points(piece)[0], "#fff", styles[bins[piece]].colour, 6);
  const draw = () => {
    map.setOverlays(view.dotted ? items.map(dot) : []);
    map.colourRoads([...strokes].sort((a, b) => a.width - b.width));
    explorer.legend(title, strokes);
  };
  const open = (pieces, opener) => {
    const known = columns
      .map(([name, column]) => [name, decoded(column, pieces[0])])
      .filter(([, text]) => text !== undefined);
    const openOther = (piece) => open([piece], opener ?? map.container);
    const similar = vectors && known.length > 0 && search(explorer, vectors, pieces[0], openOther);
    const maxZoom = similar ? SIMILARITY_ZOOM : undefined;
    explorer.openRoad(pieces, [facts(known), similar], { opener, closed: draw, maxZoom });
  };
  const choice = ({ pieces, line }) => {
    return { name: map.roadName(pieces[0]), line, choose: (button) => open(pieces, button) };
  };
  const enter = () => {
    draw();
    const purpose = vectors ? "to see those most like it" : "on the map for its details";
    return [note(view.note), note(`Choose any road ${purpose}.`), choices(items.map(choice))];
  };
  return { title, enter, pick: explorer.roadPicker((piece) => open([piece])) };
}

/** Colour every road by its cosine similarity to the `query` piece, and list the most similar. */
function search(explorer, vectors, query, open) {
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
  const describe = (rank) =>
    `${decoded(map.base.class, ranked[rank])} · similarity ${cosine[ranked[rank]].toFixed(2)}`;
  const streets = explorer.streetChoices(ranked, LISTED_SIMILAR, describe, open);
  return [heading("The most similar other streets"), streets];
}

readData().then((data) => {
  const explorer = new Explorer(data.map);
  explorer.start(data.views.map((view) => roadView(explorer, data, view)));
});
