"""The turns between segments, and what it costs to take them."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import mercator, turn_rad
from waylore.city.model import City

LINK = np.dtype([("segment", "i4"), ("cost", "f4"), ("x", "f4"), ("y", "f4")])
"""A move onto a segment: the cost of the turn and of the whole segment, and where that ends."""


class Turns(NamedTuple):
    """Every way to leave each segment at its end, U-turns and banned turns included."""

    offsets: Ints  # per segment
    source: Ints
    target: Ints
    angle_rad: Floats
    banned: Bools
    choices: Ints
    """How many ways lead on from the junction, without turning back: 0 at a dead end."""

    @property
    def reverses(self) -> Bools:
        return np.asarray(self.target == self.source ^ 1)


class Graph(NamedTuple):
    """A network priced for searching, in the caller's unit of cost."""

    first_link: Ints  # per segment, and one more
    links: Array
    segments: Array  # a LINK for each segment, with no turn in its cost
    length_m: Floats


def list_turns(city: City) -> Turns:
    """The turns of a city; call it through `city.derived`."""
    network = city.network
    leaving = np.argsort(network.source, kind="stable")
    offsets, positions = ragged.take(
        ragged.offsets_from(np.bincount(network.source)), network.target
    )
    source, target = ragged.owners(offsets), leaving[positions]
    start, end = city.bearings_rad
    banned = network.banned_turns.astype(np.int64)
    return Turns(
        offsets,
        source,
        target,
        turn_rad(end[source], start[target]),
        np.isin(source * len(city) + target, banned[:, 0] * len(city) + banned[:, 1]),
        np.diff(offsets)[source] - 1,
    )


def build_graph(city: City, segment_cost: Floats, turn_cost: Floats) -> Graph:
    """Price each segment and each of `list_turns`. An infinite cost removes the turn."""
    turns = city.derived(list_turns)
    end = city.end_vertices[1]
    segments = np.empty(len(city), LINK)
    segments["segment"], segments["cost"] = np.arange(len(city)), segment_cost
    segments["x"], segments["y"] = mercator(city.network.lon[end], city.network.lat[end])
    usable = np.isfinite(turn_cost + segment_cost[turns.target])
    links = segments[turns.target[usable]]
    links["cost"] += turn_cost[usable]
    first_link = ragged.offsets_from(np.bincount(turns.source[usable], minlength=len(city)))
    length_m = city.network.length_m.astype(np.float32)
    return Graph(first_link.astype(np.int32), links, segments, length_m)
