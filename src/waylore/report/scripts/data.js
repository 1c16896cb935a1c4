// The page's data: JSON, gzipped, in base 64.

async function readData() {
  const text = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

/** A row of a column that base_map.coded made; undefined for null. */
const decoded = (column, row) => column.texts[column.codes[row]];
const range = (count) => Array.from({ length: count }, (_, at) => at);

/** Lines that shapes.pack made. Line n has the points from starts[n] up to starts[n + 1]. */
class Lines {
  constructor({ counts, steps }) {
    this.length = counts.length;
    this.starts = new Int32Array(counts.length + 1);
    this.xy = Int32Array.from(steps);
    this.boxes = new Int32Array(4 * counts.length);
    const xy = this.xy;
    for (let at = 2; at < xy.length; at++) xy[at] += xy[at - 2];
    counts.forEach((count, line) => {
      this.starts[line + 1] = this.starts[line] + count;
      for (let axis = 0; axis < 2; axis++) {
        let least = Infinity,
          most = -Infinity;
        for (let at = this.starts[line]; at < this.starts[line + 1]; at++) {
          least = Math.min(least, xy[2 * at + axis]);
          most = Math.max(most, xy[2 * at + axis]);
        }
        this.boxes[4 * line + axis] = least;
        this.boxes[4 * line + 2 + axis] = most;
      }
    });
  }

  points(line) {
    const first = this.starts[line];
    return range(this.starts[line + 1] - first).map((at) => [
      this.xy[2 * (first + at)],
      this.xy[2 * (first + at) + 1],
    ]);
  }

  all() {
    return range(this.length).map((line) => this.points(line));
  }

  touches(line, left, top, right, bottom) {
    const boxes = this.boxes,
      at = 4 * line;
    return (
      boxes[at] <= right && boxes[at + 1] <= bottom && boxes[at + 2] >= left && boxes[at + 3] >= top
    );
  }

  /** The nearest line within `reach` of a place, and how far it is; line -1 if there is none. */
  nearest([x, y], reach) {
    const found = { line: -1, apart: reach };
    for (let line = 0; line < this.length; line++) {
      if (!this.touches(line, x - reach, y - reach, x + reach, y + reach)) continue;
      const points = this.points(line).map((point) => L.point(point));
      points.forEach((point, at) => {
        const apart = L.LineUtil.pointToSegmentDistance(
          L.point(x, y),
          points[at - 1] ?? point,
          point,
        );
        if (apart < found.apart) Object.assign(found, { line, apart });
      });
    }
    return found;
  }
}
