"""Features of a piece's tags and shape, and their means over its stroke and street."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import turn_rad
from waylore.roads.features.streets import Continuity, StreetNetwork, group_max, group_sum

Columns: TypeAlias = Iterator[tuple[str, Array]]

_DEFAULT_LIMIT_KMH = 40
_PRUNING_ROUNDS = 30
_RANKED = ("signals", "stated_lanes", "stated_limit", "ref", "dual", "lanes", "limit")
"""How often these are tagged depends on the mappers, so they are also given as ranks."""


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


def measure_form(streets: StreetNetwork, continuity: Continuity) -> RoadForm:
    """Measure the tags and shape of every piece."""
    graph, tags, moves = streets.graph, streets.tags, streets.moves
    oneway, hundreds = tags.direction != 0, graph.length_m / 100

    def ends_with(chosen: Bools) -> Floats:
        counts = np.bincount(moves.source[chosen & moves.at_junction], minlength=2 * graph.size)
        return np.asarray((counts > 0).reshape(-1, 2).mean(axis=1) / hundreds)

    signals = streets.city.network.signals.reshape(-1, 2).sum(axis=1)
    return RoadForm(
        oneway=oneway,
        dual=continuity.twin >= 0,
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


def own_columns(streets: StreetNetwork, continuity: Continuity, form: RoadForm) -> Columns:
    """Features of the piece itself, up to the next junction in each direction."""
    length_m, degree = streets.graph.length_m, streets.degree[streets.graph.ends]
    for name in ("oneway", "dual", "off_ground", "named", "ref", "limit", "lanes", "dead_end"):
        yield name, getattr(form, name)
    yield "roundabout", streets.tags.roundabout
    yield "limit_rank", streets.rank(form.limit)
    yield "stated_lanes_rank", streets.rank(form.stated_lanes)
    yield "bend", np.log1p(streets.mean(form.bend, continuity.link))
    yield "least_degree", degree.min(axis=1)
    yield "most_degree", degree.max(axis=1)
    yield "link_length", np.log(group_sum(length_m, continuity.link))
    yield "way_length", np.log(group_sum(length_m, streets.tags.way))
    yield "ref_length_rank", streets.rank(group_sum(length_m, streets.tags.ref) * form.ref)


def group_columns(streets: StreetNetwork, form: RoadForm, group: Ints) -> Columns:
    """Features of the whole stroke or street to which each piece belongs."""
    length_m = group_sum(streets.graph.length_m, group)
    yield "length", np.log(length_m)
    yield "length_rank", streets.rank(length_m)
    yield "extent_rank", extent_rank(streets, group)
    yield "junction_count_rank", streets.rank(streets.mean(form.junctions, group) * length_m)
    for name, values in form._asdict().items():
        mean = streets.mean(values, group)
        if name in _RANKED:
            yield f"{name}_rank", streets.rank(mean.round(4))
        if name not in _RANKED[:3]:
            yield name, mean if values.dtype == bool else np.log1p(mean)


def extent_rank(streets: StreetNetwork, group: Ints) -> Floats:
    """The rank of the diagonal of each group's bounding box."""
    axes = streets.graph.east_m, streets.graph.north_m
    return streets.rank(
        np.hypot(*(group_max(axis, group) + group_max(-axis, group) for axis in axes))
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
