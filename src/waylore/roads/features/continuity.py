"""Where a street goes on: through junctions, under its name, and on its other carriageway."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city.routes import locate
from waylore.roads.features.streets import Streets, angles_rad, shared
from waylore.roads.graph import pairs_at
from waylore.roads.labels import chains

_STROKE_RAD = 0.7
"""A stroke goes on through a turn of up to 40 degrees, and more where the name or ref does."""
_NAME_GAP_M = 150
"""A name carries on across a square or a staggered junction."""
_MEDIAN_M = 42
_SAMPLE_M = 25


class Continuity(NamedTuple):
    """Per piece. The groups are numbered from 0 with no gaps."""

    link: Ints
    """The run of pieces between two junctions."""
    stroke: Ints
    """The line that a driver follows by going straight on."""
    street: Ints
    """The connected pieces of one name; without a name, the way and what carries it on."""
    twin: Ints
    """The piece that takes the opposite traffic of a dual carriageway, or -1."""
    step: csr_array
    """Times a value per piece, its mean over the piece and its likely continuations."""

    def spread(self, values: Floats, steps: int) -> Floats:
        """Values, [pieces, columns], averaged along the streets."""
        for _ in range(steps):
            values = self.step @ values
        return values


def find_continuity(streets: Streets) -> Continuity:
    """Group a network's pieces in each of the ways that `Continuity` lists."""
    (first, second), plain = streets.moves.pieces, ~streets.moves.at_junction
    twin = _twins(streets)
    link = chains(streets.graph.size, first[plain], second[plain])
    return Continuity(link, _strokes(streets), _named(streets, twin), twin, _step(streets))


def _strokes(streets: Streets) -> Ints:
    """Join the pieces that are each other's best way on. A roundabout counts as one junction."""
    tags, size, starts = streets.tags, streets.graph.size, streets.city.network.source
    ring = tags.roundabout & streets.kept
    junction = chains(len(streets.degree), *streets.graph.ends[ring].T)[starts]
    source, target = pairs_at(junction, np.flatnonzero(np.repeat(streets.kept & ~ring, 2)))
    cost = angles_rad(streets.heading_rad, source, target) - (np.bincount(source)[source] == 1)
    for code in (tags.name, tags.ref):
        cost -= 0.8 * shared(code, source >> 1, target >> 1)
    allowed = tags.allowed
    drivable = (allowed[source] & allowed[target]) | (allowed[source ^ 1] & allowed[target ^ 1])
    order = np.flatnonzero(drivable & (cost < _STROKE_RAD))
    order = order[np.lexsort((cost[order], source[order]))]
    best = order[np.diff(source[order], prepend=-1) > 0]
    onward = np.full(2 * size, -1)
    onward[source[best]] = target[best]
    best = best[onward[target[best] ^ 1] == source[best] ^ 1]
    around = pairs_at(starts, np.flatnonzero(np.repeat(ring, 2)))
    return chains(size, *np.hstack([(source[best], target[best]), around]) >> 1)


def _named(streets: Streets, twin: Ints) -> Ints:
    graph, tags, (first, second) = streets.graph, streets.tags, streets.moves.pieces
    nameless = (tags.name == 0) & (tags.ref == 0)
    plain = ~streets.moves.at_junction | (tags.roundabout[first] & tags.roundabout[second])
    joined = shared(tags.name, first, second) | (tags.way[first] == tags.way[second])
    joined |= nameless[first] & nameless[second] & plain
    dual = np.flatnonzero(twin >= 0)
    dual = dual[shared(tags.name, dual, twin[dual])]
    named = np.flatnonzero((tags.name > 0) & streets.kept)
    places = np.column_stack([graph.east_m, graph.north_m, tags.name * 2.0 * _NAME_GAP_M])[named]
    close = named[KDTree(places).query_pairs(_NAME_GAP_M, output_type="ndarray")].T
    return chains(
        graph.size, *np.hstack([(first[joined], second[joined]), (dual, twin[dual]), close])
    )


def _twins(streets: Streets) -> Ints:
    """Pair each one-way piece with the nearest that runs beside it in the opposite direction."""
    graph, tags = streets.graph, streets.tags
    pieces = np.flatnonzero((tags.direction != 0) & streets.kept & ~tags.roundabout)
    counts = np.ceil(graph.length_m[pieces] / _SAMPLE_M).astype(np.int64)
    offsets = ragged.offsets_from(counts)
    row = ragged.owners(offsets)
    piece = pieces[row]
    offset_m = (np.arange(len(row)) - offsets[row] + 0.5) / counts[row] * graph.length_m[piece]
    segment = 2 * piece + (tags.direction[piece] < 0)
    behind, ahead = (
        np.column_stack(graph.frame.to_metres(*locate(streets.city, segment, offset_m + shift_m)))
        for shift_m in (-0.4, 0.4)
    )
    # As two more coordinates, a heading 30 degrees from the opposite uses up the whole distance.
    heading = 2 * _MEDIAN_M * (ahead - behind) / (np.hypot(*(ahead - behind).T)[:, None] + 1e-9)
    middles = np.hstack([behind, -heading])[offsets[:-1] + counts // 2]
    gap, found = KDTree(np.hstack([behind, heading])).query(middles, distance_upper_bound=_MEDIAN_M)
    twin = np.full(graph.size, -1)
    twin[pieces[np.isfinite(gap)]] = piece[found[np.isfinite(gap)]]
    return twin


def _step(streets: Streets) -> csr_array:
    moves, ring, (first, second) = streets.moves, streets.tags.roundabout, streets.moves.pieces
    straight = np.where(moves.at_junction, np.exp(-((moves.angle_rad / 0.5) ** 2)) + 0.02, 1)
    weight = np.where(moves.same_street, 3 * straight + 0.3, straight)
    weight += 0.3 * (ring[first] | ring[second])
    weights = csr_array((weight, (first, second)), shape=(streets.graph.size,) * 2)
    weights += diags_array(0.3 + streets.graph.length_m / 100)
    return (diags_array(1 / weights.sum(axis=1)) @ weights).astype(np.float32).tocsr()
