"""The street network on which features are measured: its tags, form, strokes and streets."""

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
from waylore.roads.graph import cached_on_city, components, consecutive_segments, road_graph
from waylore.roads.labels import is_street

_HEADING_M = 20
"""A heading is measured this far from the junction, past the kink where carriageways join."""
_STROKE_RAD = 0.7
"""A stroke continues through turns of up to 40 degrees, or more if the name or ref continues."""
_NAME_GAP_M = 150
"""Pieces of one name this close form one street, as across a square or a staggered junction."""
_MEDIAN_M = 42
"""The greatest distance between the two halves of a dual carriageway."""
_SAMPLE_M = 25
_DEFAULT_LIMIT_KMH = 40
_PRUNING_ROUNDS = 30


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


class RoadForm(NamedTuple):
    """Per piece, amounts that can be averaged by length. Counts are per 100 m.

    Field names become feature names, which saved models store.
    """

    oneway: Bools
    dual: Bools
    off_ground: Bools
    named: Bools
    ref: Bools
    limit: Floats
    """In km/h; 40 where the map does not say."""
    lanes: Floats
    """In each direction; 1 where the map does not say."""
    dead_end: Bools
    bend: Floats
    junctions: Floats
    square_junctions: Floats
    """Ends with a right-angled turn, which a motorway does not have."""
    two_way_junctions: Floats
    signals: Floats
    stated_lanes: Floats
    stated_limit: Bools


class StreetNetwork:
    """The network of a city's `kept` pieces, with no trace of their classes or `hidden` tags.

    `link`, `stroke` and `street` give each piece's group, numbered from 0 with no gaps.
    """

    def __init__(self, city: City, kept: Bools, hidden: tuple[str, ...] = ()) -> None:
        self.city, self.kept, self.graph = city, kept, road_graph(city)
        self.tags = _tags(city.pieces, hidden)
        self.degree = np.bincount(self.graph.ends[kept].ravel(), None, self.graph.ends.max() + 1)
        """Per junction: the streets that meet there."""
        self.moves = _moves(self)
        self.twin = _opposite_carriageways(self)
        """The piece that takes the opposite traffic of a dual carriageway, or -1."""
        (first, second), plain = self.moves.pieces, ~self.moves.at_junction
        self.link = components(self.graph.size, first[plain], second[plain])
        """The run of pieces between two junctions."""
        self.stroke = _strokes(self)
        """The line that a driver follows by going straight on."""
        self.street = _named_streets(self)
        """The connected pieces of one name; without a name, the way and its continuations."""
        self.step = _smoothing_matrix(self)
        """A smoothing matrix: each row averages over a piece and its likely continuations."""
        self.form = _measure_form(self)

    def mean(self, values: Array, group: Ints) -> Floats:
        """For each piece, the length-weighted mean over its group, of one or several columns."""
        if values.ndim > 1:
            return np.column_stack([self.mean(column, group) for column in values.T])
        length_m = self.graph.length_m
        means = np.bincount(group, values * length_m) / np.bincount(group, length_m)
        return np.asarray(means, np.float32)[group]

    def spread(self, values: Floats, steps: int) -> Floats:
        """Smooth values, [pieces, columns], along the streets."""
        for _ in range(steps):
            values = self.step @ values
        return values


@cached_on_city
def street_network(city: City) -> StreetNetwork:
    """The network of all a city's streets, with all their tags."""
    return StreetNetwork(city, is_street(city))


def group_sum(values: Array, group: Ints) -> Floats:
    """For each piece, the sum over its group."""
    return np.asarray(np.bincount(group, values)[group])


def _same_code(code: Ints, first: Ints, second: Ints) -> Bools:
    """Whether both pieces of each pair have the same text code, other than 0."""
    return np.asarray((code[first] == code[second]) & (code[first] > 0))


def _moves(streets: StreetNetwork) -> StreetMoves:
    tags, starts = streets.tags, streets.city.network.source
    source, target = consecutive_segments(starts, np.flatnonzero(np.repeat(streets.kept, 2)))
    codes = tags.name, tags.ref, tags.way + 1
    return StreetMoves(
        source,
        target,
        _turn_angles_rad(streets.city, source, target),
        streets.degree[starts[target]] > 2,
        np.logical_or.reduce([_same_code(code, source >> 1, target >> 1) for code in codes]),
    )


def _turn_angles_rad(city: City, source: Ints, target: Ints) -> Floats:
    heading_rad = _headings_rad(city)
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
    """Per segment, as it leaves its junction."""
    length_m, start = city.network.length_m[::2], city.end_vertices[0]
    forward, step_m = np.arange(0, len(city), 2), np.minimum(length_m, _HEADING_M)
    inside = np.stack([locate(city, forward, at_m) for at_m in (step_m, length_m - step_m)], axis=2)
    return bearing_rad(city.network.lon[start], city.network.lat[start], *inside.reshape(2, -1))


def _strokes(streets: StreetNetwork) -> Ints:
    """Join pieces that are each other's best continuation. A roundabout counts as one junction."""
    tags, size, starts = streets.tags, streets.graph.size, streets.city.network.source
    ring = tags.roundabout & streets.kept
    junction = components(len(streets.degree), *streets.graph.ends[ring].T)[starts]
    source, target = consecutive_segments(
        junction, np.flatnonzero(np.repeat(streets.kept & ~ring, 2))
    )
    cost = _turn_angles_rad(streets.city, source, target) - (np.bincount(source)[source] == 1)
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


def _named_streets(streets: StreetNetwork) -> Ints:
    graph, tags, (first, second) = streets.graph, streets.tags, streets.moves.pieces
    nameless = (tags.name == 0) & (tags.ref == 0)
    plain = ~streets.moves.at_junction | (tags.roundabout[first] & tags.roundabout[second])
    joined = _same_code(tags.name, first, second) | (tags.way[first] == tags.way[second])
    joined |= nameless[first] & nameless[second] & plain
    dual = np.flatnonzero(streets.twin >= 0)
    dual = dual[_same_code(tags.name, dual, streets.twin[dual])]
    named = np.flatnonzero((tags.name > 0) & streets.kept)
    places = np.column_stack([graph.east_m, graph.north_m, tags.name * 2.0 * _NAME_GAP_M])[named]
    close = named[KDTree(places).query_pairs(_NAME_GAP_M, output_type="ndarray")].T
    return components(
        graph.size, *np.hstack([(first[joined], second[joined]), (dual, streets.twin[dual]), close])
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


def _measure_form(streets: StreetNetwork) -> RoadForm:
    graph, tags, moves = streets.graph, streets.tags, streets.moves
    oneway, hundreds = tags.direction != 0, graph.length_m / 100

    def ends_with(chosen: Bools) -> Floats:
        counts = np.bincount(moves.source[chosen & moves.at_junction], minlength=2 * graph.size)
        return np.asarray((counts > 0).reshape(-1, 2).mean(axis=1) / hundreds)

    signals = streets.city.network.signals.reshape(-1, 2).sum(axis=1)
    return RoadForm(
        oneway=oneway,
        dual=streets.twin >= 0,
        off_ground=tags.off_ground,
        named=tags.name > 0,
        ref=tags.ref > 0,
        limit=np.nan_to_num(tags.maxspeed_kmh, nan=_DEFAULT_LIMIT_KMH).clip(10, 130),
        lanes=np.nan_to_num(tags.lanes / np.where(oneway, 1, 2), nan=1).clip(0.5, 4),
        dead_end=_dead_ends(streets),
        bend=_bend_rad(streets) / hundreds,
        junctions=np.maximum(streets.degree[graph.ends] - 2, 0).mean(axis=1) / hundreds,
        square_junctions=ends_with(np.abs(moves.angle_rad - np.pi / 2) < 0.55),
        two_way_junctions=ends_with(~oneway[moves.target >> 1]),
        signals=np.minimum(signals, 2) / hundreds,
        stated_lanes=np.nan_to_num(tags.lanes),
        stated_limit=~np.isnan(tags.maxspeed_kmh),
    )


def _dead_ends(streets: StreetNetwork) -> Bools:
    """The pieces outside the network's 2-core, found by repeatedly removing its leaves."""
    ends, left = streets.graph.ends, streets.kept.copy()
    for _ in range(_PRUNING_ROUNDS):
        degree = np.bincount(ends[left].ravel(), minlength=len(streets.degree))
        left &= (degree[ends[:, 0]] > 1) & (degree[ends[:, 1]] > 1)
    return ~left


def _bend_rad(streets: StreetNetwork) -> Floats:
    network = streets.city.network
    east_m, north_m = streets.graph.frame.to_metres(network.lon, network.lat)
    piece, bearing = ragged.owners(network.vertex_offsets), np.arctan2(*np.diff([east_m, north_m]))
    turns = np.abs(turn_rad(bearing[:-1], bearing[1:])) * (piece[2:] == piece[:-2])
    return np.asarray(np.bincount(piece[1:-1], turns, streets.graph.size), float)
