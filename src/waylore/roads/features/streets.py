"""The street network on which features are measured, and its links, strokes and streets."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, diags_array
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import bearing_rad, turn_rad
from waylore.city import City
from waylore.city.routes import locate
from waylore.roads.graph import (
    RoadGraph,
    cached_on_city,
    components,
    consecutive_segments,
    points_along,
    road_graph,
)

_HEADING_M = 20
"""A heading is measured this far from the junction, past the kink where carriageways join."""
_RANK_WEIGHT_M = 150
"""A piece's weight in a rank is its length up to this cap, so that rural roads do not dominate."""

_STROKE_RAD = 0.7
"""A stroke continues through turns of up to 40 degrees, or more if the name or ref continues."""
_NAME_GAP_M = 150
"""Pieces of one name this close form one street, as across a square or a staggered junction."""
_MEDIAN_M = 42
"""The greatest distance between the two halves of a dual carriageway."""
_SAMPLE_M = 25


class StreetTags(NamedTuple):
    """The tags that features may use, per piece. Texts are coded as numbers, with 0 for none."""

    way: Ints
    name: Ints
    first_word: Ints
    last_word: Ints
    ref: Ints
    ref_form: Ints
    """The ref with its digits masked: A 1 and A 4 share a pattern, and EN 108 has another."""
    direction: Ints
    """1 for one-way along the way, -1 against it, 0 for both."""
    roundabout: Bools
    off_ground: Bools
    maxspeed_kmh: Floats  # NaN if untagged
    lanes: Floats  # NaN if untagged

    @property
    def allowed(self) -> Bools:
        """Per segment: whether the one-way tag allows its direction."""
        return np.asarray(np.outer(self.direction, [1, -1]).ravel() >= 0)


class StreetMoves(NamedTuple):
    """Every pair of consecutive street segments, ignoring one-way rules."""

    source: Ints  # ascending
    target: Ints
    angle_rad: Floats  # 0 straight on, to pi
    at_junction: Bools  # whether a third street meets them
    same_street: Bools  # by name, ref or way

    @property
    def pieces(self) -> tuple[Ints, Ints]:
        return self.source >> 1, self.target >> 1


class StreetNetwork(NamedTuple):
    """The network of a city's `kept` pieces, with no trace of their road classes."""

    city: City
    graph: RoadGraph
    kept: Bools
    tags: StreetTags
    heading_rad: Floats
    """Per segment, as it leaves its junction."""
    degree: Ints
    """Per junction: the streets that meet there."""
    moves: StreetMoves
    weight: Floats
    """Each piece's weight in `rank`."""

    def rank(self, values: Array) -> Floats:
        """The weighted percentile rank of each value, from 0 to 1; ties get their mid-rank.

        Ranks transfer between cities better than amounts: one town tags speed limits on its main
        roads only, another on every street.
        """
        distinct, place = np.unique(values.astype(np.float32), return_inverse=True)
        weights = np.bincount(place, self.weight, len(distinct))
        shares = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1e-9)
        return np.asarray(shares, np.float32)[place]

    def mean(self, values: Array, group: Ints) -> Floats:
        """For each piece, the length-weighted mean over its group."""
        length_m = self.graph.length_m
        means = np.bincount(group, values * length_m) / np.bincount(group, length_m)
        return np.asarray(means, np.float32)[group]


def group_sum(values: Array, group: Ints) -> Floats:
    """For each piece, the sum over its group."""
    return np.asarray(np.bincount(group, values)[group])


def group_max(values: Array, group: Ints) -> Floats:
    """For each piece, the greatest value in its group."""
    tops = np.full(group.max() + 1, -np.inf)
    np.maximum.at(tops, group, values.astype(float))
    return tops[group]


def _same_code(code: Ints, first: Ints, second: Ints) -> Bools:
    """Whether both pieces of each pair have the same text code, other than 0."""
    return np.asarray((code[first] == code[second]) & (code[first] > 0))


def find_streets(city: City, kept: Bools, hidden: tuple[str, ...] = ()) -> StreetNetwork:
    """The network of the `kept` pieces, with the `hidden` columns of `city.pieces` blanked."""
    graph, network, tags = road_graph(city), city.network, _tags(city.pieces, hidden)
    heading = _headings_rad(city)
    segments = np.flatnonzero(np.repeat(kept, 2))
    degree = np.bincount(network.source[segments], minlength=network.source.max() + 1)
    source, target = consecutive_segments(network.source, segments)
    same = [
        _same_code(code, source >> 1, target >> 1) for code in (tags.name, tags.ref, tags.way + 1)
    ]
    moves = StreetMoves(
        source,
        target,
        _turn_angles_rad(heading, source, target),
        degree[network.source[target]] > 2,
        np.logical_or.reduce(same),
    )
    weight = np.minimum(graph.length_m, _RANK_WEIGHT_M) * kept
    return StreetNetwork(city, graph, kept, tags, heading, degree, moves, weight)


def _turn_angles_rad(heading_rad: Floats, source: Ints, target: Ints) -> Floats:
    """The absolute turning angle from each source segment to its target."""
    return np.abs(turn_rad(heading_rad[source ^ 1] + np.pi, heading_rad[target]))


def text_codes(text: pl.Expr) -> pl.Expr:
    """A number from 1 for each distinct value, and 0 for none."""
    return text.rank("dense").fill_null(0).cast(pl.Int64)


def _tags(pieces: pl.DataFrame, hidden: tuple[str, ...]) -> StreetTags:
    name = pl.col("name").str.to_lowercase()
    table = pieces.with_columns(pieces[column].clear(len(pieces)) for column in hidden).select(
        way=text_codes(pl.col("way_id")) - 1,
        name=text_codes(name),
        first_word=text_codes(name.str.extract(r"^(\w+)")),
        last_word=text_codes(name.str.extract(r"(\w+)$")),
        ref=text_codes(pl.col("ref")),
        ref_form=text_codes(pl.col("ref").str.replace_all(r"\d", "0")),
        direction=pl.col("tagged_oneway").fill_null(0),
        roundabout=pl.col("roundabout").fill_null(False),
        off_ground=(pl.col("bridge") | pl.col("tunnel")).fill_null(False),
        maxspeed_kmh=pl.col("maxspeed_kmh").cast(pl.Float32),
        lanes=pl.col("lanes").cast(pl.Float32),
    )
    return StreetTags(**{column.name: column.to_numpy() for column in table})


@cached_on_city
def _headings_rad(city: City) -> Floats:
    length_m, start = city.network.length_m[::2], city.end_vertices[0]
    step_m = np.minimum(length_m, _HEADING_M)
    inside = np.stack([points_along(city, step_m), points_along(city, length_m - step_m)], axis=2)
    return bearing_rad(city.network.lon[start], city.network.lat[start], *inside.reshape(2, -1))


class Continuity(NamedTuple):
    """How pieces continue one another. Each piece's groups are numbered from 0 with no gaps."""

    link: Ints
    """The run of pieces between two junctions."""
    stroke: Ints
    """The line that a driver follows by going straight on."""
    street: Ints
    """The connected pieces of one name; without a name, the way and its continuations."""
    twin: Ints
    """The piece that takes the opposite traffic of a dual carriageway, or -1."""
    step: csr_array
    """A smoothing matrix: each row averages over a piece and its likely continuations."""

    def spread(self, values: Floats, steps: int) -> Floats:
        """Smooth values, [pieces, columns], along the streets."""
        for _ in range(steps):
            values = self.step @ values
        return values


def find_continuity(streets: StreetNetwork) -> Continuity:
    """Find each piece's link, stroke, street and opposite carriageway."""
    (first, second), plain = streets.moves.pieces, ~streets.moves.at_junction
    twin = _opposite_carriageways(streets)
    link = components(streets.graph.size, first[plain], second[plain])
    return Continuity(
        link, _strokes(streets), _named_streets(streets, twin), twin, _smoothing_matrix(streets)
    )


def _strokes(streets: StreetNetwork) -> Ints:
    """Join pieces that are each other's best continuation. A roundabout counts as one junction."""
    tags, size, starts = streets.tags, streets.graph.size, streets.city.network.source
    ring = tags.roundabout & streets.kept
    junction = components(len(streets.degree), *streets.graph.ends[ring].T)[starts]
    source, target = consecutive_segments(
        junction, np.flatnonzero(np.repeat(streets.kept & ~ring, 2))
    )
    cost = _turn_angles_rad(streets.heading_rad, source, target) - (
        np.bincount(source)[source] == 1
    )
    for code in (tags.name, tags.ref):
        cost -= 0.8 * _same_code(code, source >> 1, target >> 1)
    allowed = tags.allowed
    drivable = (allowed[source] & allowed[target]) | (allowed[source ^ 1] & allowed[target ^ 1])
    order = np.flatnonzero(drivable & (cost < _STROKE_RAD))
    order = order[np.lexsort((cost[order], source[order]))]
    best = order[np.diff(source[order], prepend=-1) > 0]
    onward = np.full(2 * size, -1)
    onward[source[best]] = target[best]
    best = best[onward[target[best] ^ 1] == source[best] ^ 1]
    around = consecutive_segments(starts, np.flatnonzero(np.repeat(ring, 2)))
    return components(size, *np.hstack([(source[best], target[best]), around]) >> 1)


def _named_streets(streets: StreetNetwork, twin: Ints) -> Ints:
    graph, tags, (first, second) = streets.graph, streets.tags, streets.moves.pieces
    nameless = (tags.name == 0) & (tags.ref == 0)
    plain = ~streets.moves.at_junction | (tags.roundabout[first] & tags.roundabout[second])
    joined = _same_code(tags.name, first, second) | (tags.way[first] == tags.way[second])
    joined |= nameless[first] & nameless[second] & plain
    dual = np.flatnonzero(twin >= 0)
    dual = dual[_same_code(tags.name, dual, twin[dual])]
    named = np.flatnonzero((tags.name > 0) & streets.kept)
    places = np.column_stack([graph.east_m, graph.north_m, tags.name * 2.0 * _NAME_GAP_M])[named]
    close = named[KDTree(places).query_pairs(_NAME_GAP_M, output_type="ndarray")].T
    return components(
        graph.size, *np.hstack([(first[joined], second[joined]), (dual, twin[dual]), close])
    )


def _opposite_carriageways(streets: StreetNetwork) -> Ints:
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
    # The heading is two more coordinates, scaled so that 30 degrees equal the whole search radius.
    heading = 2 * _MEDIAN_M * (ahead - behind) / (np.hypot(*(ahead - behind).T)[:, None] + 1e-9)
    middles = np.hstack([behind, -heading])[offsets[:-1] + counts // 2]
    gap, found = KDTree(np.hstack([behind, heading])).query(middles, distance_upper_bound=_MEDIAN_M)
    twin = np.full(graph.size, -1)
    twin[pieces[np.isfinite(gap)]] = piece[found[np.isfinite(gap)]]
    return twin


def _smoothing_matrix(streets: StreetNetwork) -> csr_array:
    moves, ring, (first, second) = streets.moves, streets.tags.roundabout, streets.moves.pieces
    straight = np.where(moves.at_junction, np.exp(-((moves.angle_rad / 0.5) ** 2)) + 0.02, 1)
    weight = np.where(moves.same_street, 3 * straight + 0.3, straight)
    weight += 0.3 * (ring[first] | ring[second])
    weights = csr_array((weight, (first, second)), shape=(streets.graph.size,) * 2)
    weights += diags_array(0.3 + streets.graph.length_m / 100)
    return (diags_array(1 / weights.sum(axis=1)) @ weights).astype(np.float32).tocsr()
