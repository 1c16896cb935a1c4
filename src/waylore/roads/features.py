"""Features of each piece, from its tags, shape and centrality in the network.

The `highway` tag only decides which ways are streets (`labels.is_street`), and POIs are not used. A
piece that is not a street is measured as if it were isolated. Saved models store the features'
names, so these cannot change.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.city import City
from waylore.roads.graph import cached_on_city
from waylore.roads.streets import StreetNetwork, group_sum, street_network

_Columns: TypeAlias = Iterator[tuple[str, Array]]
_Rank: TypeAlias = Callable[[Array], Floats]

RANK_WEIGHT_M = 150
"""A piece's weight in a rank is its length up to this cap, so that rural roads do not dominate."""
_RANKED = ("signals", "stated_lanes", "stated_limit", "ref", "dual", "lanes", "limit")
"""How often these are tagged depends on the mappers, so they are also given as ranks."""

_UNIT_M = 4
_BUCKETS = 1024
"""Edge costs are integers below this, so that the queue can be a ring of buckets (Dial)."""
_TURN_M = 60
"""The cost of a right-angled turn. Drivers prefer to go straight, and main roads let them."""

_CELLS_M = (130, 520)
_ALONG_STEPS = {"near": 4, "far": 36}


@cached_on_city
def road_features(city: City) -> pl.DataFrame:
    """The `feature_table` of all a city's streets."""
    return feature_table(street_network(city))


def feature_table(streets: StreetNetwork) -> pl.DataFrame:
    """A row per piece and a Float32 column per feature, with no missing values."""
    return pl.DataFrame(
        {name: np.ascontiguousarray(values, np.float32) for name, values in _columns(streets)}
    )


def _columns(streets: StreetNetwork) -> _Columns:
    weight = np.minimum(streets.graph.length_m, RANK_WEIGHT_M) * streets.kept
    flows = _measure_flows(streets, partial(weighted_rank, weight))
    # Quiet streets weigh little in the ranks. Otherwise a suburb's cul-de-sacs would raise every
    # other road of its city by a class.
    shares = [flows[name] / (flows[name].mean() + 1e-9) for name in ("flow_5k", "flow_30k")]
    rank = partial(weighted_rank, weight * (np.sqrt(shares[0] + shares[1]) + 1e-3))
    yield from _own_columns(streets, rank)
    for label, group in (("stroke", streets.stroke), ("street", streets.street)):
        for name, values in _group_columns(streets, rank, group):
            yield f"{label}_{name}", values
    yield from _centrality_columns(streets, rank, flows)


def weighted_rank(weight: Floats, values: Array) -> Floats:
    """The weighted percentile rank of each value, from 0 to 1; ties get their mid-rank.

    Ranks transfer between cities better than amounts: one town tags speed limits on its main roads
    only, another on every street.
    """
    distinct, place = np.unique(values.astype(np.float32), return_inverse=True)
    weights = np.bincount(place, weight, len(distinct))
    shares = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1e-9)
    return np.asarray(shares, np.float32)[place]


def _own_columns(streets: StreetNetwork, rank: _Rank) -> _Columns:
    """Features of the piece itself, up to the next junction in each direction."""
    form, length_m, degree = (
        streets.form,
        streets.graph.length_m,
        streets.degree[streets.graph.ends],
    )
    for name in ("oneway", "dual", "off_ground", "named", "ref", "limit", "lanes", "dead_end"):
        yield name, getattr(form, name)
    yield "roundabout", streets.tags.roundabout
    yield "limit_rank", rank(form.limit)
    yield "stated_lanes_rank", rank(form.stated_lanes)
    yield "bend", np.log1p(streets.mean(form.bend, streets.link))
    yield "least_degree", degree.min(axis=1)
    yield "most_degree", degree.max(axis=1)
    yield "link_length", np.log(group_sum(length_m, streets.link))
    yield "way_length", np.log(group_sum(length_m, streets.tags.way))
    yield "ref_length_rank", rank(group_sum(length_m, streets.tags.ref) * form.ref)


def _group_columns(streets: StreetNetwork, rank: _Rank, group: Ints) -> _Columns:
    """Features of the whole stroke or street to which each piece belongs."""
    length_m = group_sum(streets.graph.length_m, group)
    yield "length", np.log(length_m)
    yield "length_rank", rank(length_m)
    yield "extent_rank", rank(_extent_m(streets, group))
    yield "junction_count_rank", rank(streets.mean(streets.form.junctions, group) * length_m)
    for name, values in streets.form._asdict().items():
        mean = streets.mean(values, group)
        if name in _RANKED:
            yield f"{name}_rank", rank(mean.round(4))
        if name not in _RANKED[:3]:
            yield name, mean if values.dtype == bool else np.log1p(mean)


def _extent_m(streets: StreetNetwork, group: Ints) -> Floats:
    """The diagonal of each group's bounding box."""
    axes = streets.graph.east_m, streets.graph.north_m
    return np.asarray(
        np.hypot(*(_group_max(axis, group) + _group_max(-axis, group) for axis in axes))
    )


def _group_max(values: Array, group: Ints) -> Floats:
    tops = np.full(group.max() + 1, -np.inf)
    np.maximum.at(tops, group, values.astype(float))
    return tops[group]


class _TurnGraph(NamedTuple):
    first: Ints  # per segment, and one more
    target: Ints
    cost: Ints  # of the turn and the segment that it leads to


class _BucketSearch(NamedTuple):
    cost: Ints  # per segment; -1 if not reached
    parent: Ints
    order: Ints  # the segments reached, nearest first
    head: Ints  # per bucket, into `entries`
    entries: Ints  # [turns + 2, 3]: segment, parent, the next entry of the bucket


def betweenness(streets: StreetNetwork, pace: Floats, reach: int, cover: int) -> Floats:
    """Sampled local betweenness of each piece, over routes to the `reach` nearest segments.

    A radius counted in segments, not metres, widens in the countryside, where trips are longer.
    About `cover` searches pass each place, so time is linear in the map's size. `pace` is the cost
    of a metre.
    """
    moves, length_m, allowed = streets.moves, streets.graph.length_m, streets.tags.allowed
    turn_m = _TURN_M * (moves.angle_rad / (np.pi / 2)) ** 2
    turn_m *= moves.at_junction * np.where(moves.same_street, 0.3, 1)
    legal = allowed[moves.source] & allowed[moves.target]
    source, target = moves.source[legal], moves.target[legal]
    weight = np.repeat(np.sqrt(np.minimum(length_m, 200)), 2).astype(np.float32)

    pieces = np.flatnonzero(streets.kept)
    count = max(cover * 2 * len(pieces) // reach, cover)
    # Pieces lie in the order of a space-filling curve, so even steps spread over the map.
    spaced = (2 * np.arange(count) + 1) * len(pieces) // (2 * count)
    starts = pieces[spaced] if len(pieces) else pieces
    flow = np.zeros(len(weight))
    # Half the searches run backwards, which on a one-way street finds the other half of its flow.
    for side, (tail, head) in enumerate([(source, target), (target ^ 1, source ^ 1)]):
        cost = (turn_m[legal] + (length_m * pace)[head >> 1]) / _UNIT_M
        order = np.argsort(tail, kind="stable")
        turns = _TurnGraph(
            ragged.offsets_from(np.bincount(tail, minlength=len(weight))).astype(np.int32),
            head[order].astype(np.int32),
            np.clip(np.rint(cost[order]), 1, _BUCKETS - 1).astype(np.int32),
        )
        _accumulate(turns, starts[side::2].copy(), weight, reach, flow)
    routes = count * min(reach, 2 * len(pieces)) ** 2 / max(2 * len(pieces), 1)
    return np.asarray((flow[::2] + flow[1::2]) / max(routes, 1))


@kernel
def _accumulate(turns: _TurnGraph, starts: Ints, weight: Floats, reach: int, flow: Floats) -> None:
    size = len(weight)
    tree = _BucketSearch(
        np.full(size, -1, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(_BUCKETS, np.int32),
        np.empty((len(turns.target) + 2, 3), np.int32),
    )
    beyond = np.zeros(size, np.float32)
    for piece in starts:
        reached = _dijkstra(turns, tree, piece, reach)
        # Linear scaling: a route adds more to the segments that lie further along it. Otherwise
        # the streets beside the sampled starts would be overestimated.
        for index in range(reached - 1, -1, -1):
            segment = tree.order[index]
            cost = tree.cost[segment]
            if cost > 0:
                flow[segment] += beyond[segment] * cost
                beyond[tree.parent[segment]] += beyond[segment] + weight[segment] / cost
            beyond[segment], tree.cost[segment] = 0, -1


@lean_kernel
def _dijkstra(turns: _TurnGraph, tree: _BucketSearch, piece: int, reach: int) -> int:
    """Dijkstra's search from both directions of a piece; returns the segments reached."""
    head, entries = tree.head, tree.entries
    head[:] = -1
    for side in range(2):
        entries[side, 0], entries[side, 1], entries[side, 2] = 2 * piece + side, -1, side - 1
    head[0], made, taken, reached, cost = 1, 2, 0, 0, 0
    while taken < made and reached < reach:
        entry = head[cost % _BUCKETS]
        if entry < 0:
            cost += 1
            continue
        segment, head[cost % _BUCKETS], taken = entries[entry, 0], entries[entry, 2], taken + 1
        if tree.cost[segment] >= 0:
            continue
        tree.cost[segment], tree.parent[segment] = cost, entries[entry, 1]
        tree.order[reached], reached = segment, reached + 1
        for turn in range(turns.first[segment], turns.first[segment + 1]):
            if tree.cost[turns.target[turn]] < 0:
                bucket = (cost + turns.cost[turn]) % _BUCKETS
                entries[made, 0], entries[made, 1] = turns.target[turn], segment
                entries[made, 2], head[bucket], made = head[bucket], made, made + 1
    return reached


def _measure_flows(streets: StreetNetwork, rank: _Rank) -> dict[str, Floats]:
    """Betweenness at several radii: by distance, by estimated time, and with busy streets faster.

    The last concentrates the flow of parallel streets on one, as a road hierarchy does.
    """

    def both_ways(pace: Floats, reach: int, cover: int) -> Floats:
        flow = betweenness(streets, pace, reach, cover)
        return flow + np.where(
            streets.form.dual, flow[streets.twin], streets.form.oneway * flow / 2
        )

    even, pace = np.ones(streets.graph.size), _pace(streets)
    flows = {
        "plain_flow_300": both_ways(even, 300, 30),
        "plain_flow_3k": both_ways(even, 3_000, 30),
        "flow_1k": both_ways(pace, 1_000, 30),
        "flow_5k": both_ways(pace, 5_000, 40),
        "flow_30k": both_ways(pace, 30_000, 50),
    }
    busy = rank(rank(flows["flow_5k"]) + rank(flows["flow_30k"]))
    busy = (streets.mean(busy, streets.stroke) + streets.mean(busy, streets.street)) / 2
    return flows | {
        "trunk_flow_4k": both_ways(pace * (1.5 - busy**2), 4_000, 40),
        "trunk_flow_30k": both_ways(pace * (1.5 - busy**2), 30_000, 50),
    }


def _pace(streets: StreetNetwork) -> Floats:
    """The cost of a metre, from a road's form. Its class's default speed would leak the label."""
    form, length_m = streets.form, streets.graph.length_m
    street_m = group_sum(length_m * np.where(form.dual, 0.5, 1), streets.street)
    run_m = np.maximum(group_sum(length_m, streets.stroke), street_m).clip(200, 5000)
    speed = np.sqrt(form.limit.clip(20, 100) / 40) * form.lanes**0.25 * (run_m / 1000) ** 0.2
    speed *= (1 + 0.3 * form.ref) * (1 + 0.2 * form.dual)
    return np.asarray((1 + np.minimum(0.3 * streets.mean(form.bend, streets.link), 0.6)) / speed)


def _centrality_columns(
    streets: StreetNetwork, rank: _Rank, amounts: dict[str, Floats]
) -> _Columns:
    """Betweenness, an `importance` that also counts a street's extent, and both in context."""
    for name, amount in amounts.items():
        level = np.log(amount + 0.01)
        yield f"log_{name}", level
        group_means = streets.mean(level, streets.stroke) + streets.mean(level, streets.street)
        yield f"street_log_{name}", group_means / 2
    flows = {name: rank(amount) for name, amount in amounts.items()}
    flow = rank(np.sum([flows[name] for name in flows if "plain" not in name], axis=0))
    yield from flows.items()
    yield "flow", flow
    yield "way_flow", streets.mean(flow, streets.tags.way)
    groups = {"stroke": streets.stroke, "street": streets.street}
    summed = flow.copy()
    for name, group in groups.items():
        summed += streets.mean(flow, group) + rank(_extent_m(streets, group)) / 2
        yield f"{name}_flow", streets.mean(flow, group)
        yield f"{name}_top_flow", _group_max(flow, group)
        yield f"{name}_local_flow", streets.mean(flows["flow_1k"], group)
        yield f"{name}_through_flow", streets.mean(flows["trunk_flow_30k"], group)
    importance = rank(summed)
    yield "importance", importance
    yield from _name_columns(streets, rank, streets.mean(flow, streets.street))
    for name, group in groups.items():
        for key, values in _crossing_columns(streets, group, importance):
            yield f"{name}_{key}", values
    yield from _smoothed_columns(streets, rank, importance, flows["trunk_flow_30k"])
    yield from _district_columns(streets, rank, importance)


def _name_columns(streets: StreetNetwork, rank: _Rank, street_flow: Floats) -> _Columns:
    """The mean betweenness of the city's other streets named "Avenida", "Lane" or "EN 000"."""
    tags, length_m = streets.tags, streets.graph.length_m
    share = streets.kept * length_m / group_sum(length_m, streets.street)

    def lift(word: Ints) -> Floats:
        above = street_flow - 0.4
        others = (group_sum(share * above, word) - above) / (group_sum(share, word) + 2)
        return np.asarray(others * (word > 0)).round(4)

    yield "name_kind_rank", rank(lift(tags.first_word) + lift(tags.last_word))
    refs = group_sum(share, tags.ref_form)
    busy = (group_sum(share * street_flow, tags.ref_form) + 1.2) / (refs + 3)
    yield "ref_kind_rank", rank(busy * (tags.ref > 0))


def _crossing_columns(streets: StreetNetwork, group: Ints, importance: Floats) -> _Columns:
    """The importance of the streets that a group meets, since main roads end at main roads."""
    first, second = streets.moves.pieces
    leaves = group[first] != group[second]
    own, other, at = importance[first[leaves]], importance[second[leaves]], group[first[leaves]]
    best = np.zeros(group.max() + 1, np.float32)
    np.maximum.at(best, at, other)
    mains, lesser, met = (
        np.bincount(at, chosen, len(best))[group] for chosen in (other > 0.8, own > other, None)
    )
    yield "best_met", best[group]
    yield "main_roads_met", np.log1p(mains)
    yield "lesser_met", (lesser + 0.5) / (met + 1)


def _smoothed_columns(
    streets: StreetNetwork, rank: _Rank, importance: Floats, through: Floats
) -> _Columns:
    """Features smoothed along the street at two ranges, and those of the roads at its ends."""
    form, hundreds = streets.form, streets.graph.length_m / 100
    shares = ("oneway", "dual", "off_ground", "named", "ref", "limit", "lanes", "stated_lanes")
    counts = ("signals", "square_junctions", "two_way_junctions")
    columns = {"importance": importance, "through_flow": through}
    columns |= {name: getattr(form, name) for name in shares}
    columns |= {name: getattr(form, name) * hundreds for name in counts}
    columns["link_length"] = np.log(group_sum(hundreds, streets.link))
    values = np.column_stack([column.astype(np.float32) for column in columns.values()])
    for label, steps in _ALONG_STEPS.items():
        values = streets.spread(values, steps)
        for name, mean in zip(columns, values.T, strict=True):
            ranked = name in ("signals", "stated_lanes")
            yield f"{label}_{name}", rank(mean.round(3)) if ranked else mean

    for name in ("importance", "ref", "limit"):
        best = np.zeros(2 * streets.graph.size, np.float32)
        onward = streets.mean(columns[name], streets.stroke)[streets.moves.target >> 1]
        np.maximum.at(best, streets.moves.source, onward)
        yield f"lesser_end_{name}", np.minimum(best[::2], best[1::2])
        yield f"greater_end_{name}", np.maximum(best[::2], best[1::2])


def _district_columns(streets: StreetNetwork, rank: _Rank, importance: Floats) -> _Columns:
    """Importance relative to the district: a quiet district's main street is still tertiary."""
    length_m = streets.graph.length_m * streets.kept
    for cell_m in _CELLS_M:
        values = np.column_stack([length_m, length_m * importance, length_m * importance**6])
        road_m, mean, top = _blurred(streets, values, cell_m).T
        road_m = np.maximum(road_m, 1e-9)
        yield f"density_rank_{cell_m}m", rank(road_m)
        yield f"above_usual_{cell_m}m", importance - mean / road_m
        yield f"above_top_{cell_m}m", np.log1p(importance**6 / (top / road_m + 1e-3))


def _blurred(streets: StreetNetwork, values: Floats, cell_m: float) -> Floats:
    """Gaussian-weighted sums over the 5 by 5 grid cells around each piece, on a sparse grid."""
    axes = streets.graph.east_m, streets.graph.north_m
    column, row = ((axis // cell_m).astype(np.int64) for axis in axes)
    cells, cell = np.unique((column << 32) + row, return_inverse=True)
    held = np.column_stack([np.bincount(cell, value) for value in values.T])
    sums = np.zeros_like(held)
    for east, north in np.ndindex(5, 5):
        wanted = cells + ((east - 2) << 32) + north - 2
        found = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
        weight = np.exp(-((east - 2) ** 2 + (north - 2) ** 2) / 3)
        sums += held[found] * (weight * (cells[found] == wanted))[:, None]
    return np.asarray(sums[cell], float)
