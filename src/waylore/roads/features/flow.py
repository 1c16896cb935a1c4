"""Sampled betweenness: how many easy routes between nearby places pass along each piece."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.jit import kernel, lean_kernel
from waylore.roads.features.streets import Streets

_UNIT_M = 4
_BUCKETS = 1024
"""Costs are whole units, each step below this, so that the queue is a ring of buckets."""
_TURN_M = 60
"""What a right angle costs. Drivers keep straight on, and roads are ranked to let them."""


class _Links(NamedTuple):
    first: Ints  # per segment, and one more
    target: Ints
    cost: Ints  # of the turn and the segment that it leads to


class _Tree(NamedTuple):
    cost: Ints  # per segment; -1 if not reached
    parent: Ints
    order: Ints  # the segments reached, nearest first
    head: Ints  # per bucket, into `entries`
    entries: Ints  # [links + 2, 3]: segment, parent, the next entry of the bucket


def betweenness(streets: Streets, pace: Floats, reach: int, cover: int) -> Floats:
    """The flow on each piece, of routes that end among the `reach` segments nearest their start.

    A radius in segments, not metres, widens in the country as roads' duties do. About `cover`
    searches pass each place, so time is linear in the map's size. `pace` is the cost of a metre.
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
    starts = (
        pieces[(2 * np.arange(count) + 1) * len(pieces) // (2 * count)] if len(pieces) else pieces
    )
    flow = np.zeros(len(weight))
    # Half the searches run backwards, which on a one-way street finds the other half of its flow.
    for side, (tail, head) in enumerate([(source, target), (target ^ 1, source ^ 1)]):
        cost = (turn_m[legal] + (length_m * pace)[head >> 1]) / _UNIT_M
        order = np.argsort(tail, kind="stable")
        links = _Links(
            ragged.offsets_from(np.bincount(tail, minlength=len(weight))).astype(np.int32),
            head[order].astype(np.int32),
            np.clip(np.rint(cost[order]), 1, _BUCKETS - 1).astype(np.int32),
        )
        _add_flows(links, starts[side::2].copy(), weight, reach, flow)
    routes = count * min(reach, 2 * len(pieces)) ** 2 / max(2 * len(pieces), 1)
    return np.asarray((flow[::2] + flow[1::2]) / max(routes, 1))


@kernel
def _add_flows(links: _Links, starts: Ints, weight: Floats, reach: int, flow: Floats) -> None:
    size = len(weight)
    tree = _Tree(
        np.full(size, -1, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(_BUCKETS, np.int32),
        np.empty((len(links.target) + 2, 3), np.int32),
    )
    beyond = np.zeros(size, np.float32)
    for piece in starts:
        reached = _grow(links, tree, piece, reach)
        # A route counts for more the further along it a segment lies, or else the streets beside
        # the sampled starts would stand out.
        for index in range(reached - 1, -1, -1):
            segment = tree.order[index]
            cost = tree.cost[segment]
            if cost > 0:
                flow[segment] += beyond[segment] * cost
                beyond[tree.parent[segment]] += beyond[segment] + weight[segment] / cost
            beyond[segment], tree.cost[segment] = 0, -1


@lean_kernel
def _grow(links: _Links, tree: _Tree, piece: int, reach: int) -> int:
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
        for link in range(links.first[segment], links.first[segment + 1]):
            if tree.cost[links.target[link]] < 0:
                bucket = (cost + links.cost[link]) % _BUCKETS
                entries[made, 0], entries[made, 1] = links.target[link], segment
                entries[made, 2], head[bucket], made = head[bucket], made, made + 1
    return reached
