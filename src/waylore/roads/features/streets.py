"""The street network that attributes are measured on, with no class left in it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import bearing_rad, turn_rad
from waylore.city import City
from waylore.roads.graph import RoadGraph, pairs_at, places_along, road_graph

_HEADING_M = 20
"""A street's heading at a junction is taken this far in, past the kink where carriageways join."""
_RANK_WEIGHT_M = 150
"""In a rank a piece weighs its length up to this, so that country lanes do not swamp a town."""


class Tags(NamedTuple):
    """All that attributes may know of a piece's tags. A text is a number, or 0 if there is none."""

    way: Ints
    name: Ints
    first_word: Ints
    last_word: Ints
    ref: Ints
    ref_form: Ints
    """A ref without the value of its digits: A 1 and A 4 have one form, and EN 108 another."""
    direction: Ints
    """1 for one-way along the way, -1 against it, 0 for both."""
    roundabout: Bools
    off_ground: Bools
    maxspeed_kmh: Floats  # NaN if untagged
    lanes: Floats  # NaN if untagged

    @property
    def allowed(self) -> Bools:
        """Per segment."""
        return np.asarray(np.outer(self.direction, [1, -1]).ravel() >= 0)


class Moves(NamedTuple):
    """Every pair of street segments that follow one another, one-way rules aside."""

    source: Ints  # ascending
    target: Ints
    angle_rad: Floats  # 0 straight on, to pi
    at_junction: Bools  # whether a third street meets them
    same_street: Bools  # by name, ref or way

    @property
    def pieces(self) -> tuple[Ints, Ints]:
        return self.source >> 1, self.target >> 1


class Streets(NamedTuple):
    """A city's pieces, of which those that are `kept` form the network."""

    city: City
    graph: RoadGraph
    kept: Bools
    tags: Tags
    heading_rad: Floats
    """Per segment, as it leaves its junction."""
    degree: Ints
    """Per junction: the streets that meet there."""
    moves: Moves
    weight: Floats
    """Per piece, in a `rank`."""

    def rank(self, values: Array) -> Floats:
        """The share of the network that has lower values; ties share the middle.

        Ranks carry across cities where amounts do not: a limit that one town tags on its main
        roads alone, another tags on every street.
        """
        distinct, place = np.unique(values.astype(np.float32), return_inverse=True)
        weights = np.bincount(place, self.weight, len(distinct))
        shares = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1e-9)
        return np.asarray(shares, np.float32)[place]

    def mean(self, values: Array, group: Ints) -> Floats:
        """For each piece, the mean by length over its group."""
        length_m = self.graph.length_m
        means = np.bincount(group, values * length_m) / np.bincount(group, length_m)
        return np.asarray(means, np.float32)[group]


def total(values: Array, group: Ints) -> Floats:
    """For each piece, the sum over its group."""
    return np.asarray(np.bincount(group, values)[group])


def highest(values: Array, group: Ints) -> Floats:
    """For each piece, the greatest value in its group."""
    tops = np.full(group.max() + 1, -np.inf)
    np.maximum.at(tops, group, values.astype(float))
    return tops[group]


def shared(code: Ints, first: Ints, second: Ints) -> Bools:
    """Whether each pair of pieces has the same text, and has one at all."""
    return np.asarray((code[first] == code[second]) & (code[first] > 0))


def find_streets(city: City, kept: Bools, hidden: tuple[str, ...] = ()) -> Streets:
    """The network of the `kept` pieces, as if the `hidden` columns of `pieces` were not mapped."""
    graph, network, tags = road_graph(city), city.network, _tags(city.pieces, hidden)
    heading = city.derived(_headings_rad)
    segments = np.flatnonzero(np.repeat(kept, 2))
    degree = np.bincount(network.source[segments], minlength=network.source.max() + 1)
    source, target = pairs_at(network.source, segments)
    same = [shared(code, source >> 1, target >> 1) for code in (tags.name, tags.ref, tags.way + 1)]
    moves = Moves(
        source,
        target,
        angles_rad(heading, source, target),
        degree[network.source[target]] > 2,
        np.logical_or.reduce(same),
    )
    weight = np.minimum(graph.length_m, _RANK_WEIGHT_M) * kept
    return Streets(city, graph, kept, tags, heading, degree, moves, weight)


def angles_rad(heading_rad: Floats, source: Ints, target: Ints) -> Floats:
    """The size of the turn from each segment onto another."""
    return np.abs(turn_rad(heading_rad[source ^ 1] + np.pi, heading_rad[target]))


def text_codes(text: pl.Expr) -> pl.Expr:
    """A number from 1 for each distinct value, and 0 for none."""
    return text.rank("dense").fill_null(0).cast(pl.Int64)


def _tags(pieces: pl.DataFrame, hidden: tuple[str, ...]) -> Tags:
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
    return Tags(**{column.name: column.to_numpy() for column in table})


def _headings_rad(city: City) -> Floats:
    length_m, start = city.network.length_m[::2], city.end_vertices[0]
    step_m = np.minimum(length_m, _HEADING_M)
    inside = np.stack([places_along(city, step_m), places_along(city, length_m - step_m)], axis=2)
    return bearing_rad(city.network.lon[start], city.network.lat[start], *inside.reshape(2, -1))
