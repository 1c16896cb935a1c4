"""The groups of pieces to which an agency is likely to give one class."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from waylore._core.arrays import Bools, Ints
from waylore.city import City
from waylore.roads.features import survey
from waylore.roads.features.streets import text_codes
from waylore.roads.graph import road_graph
from waylore.roads.labels import chains


class Groups(NamedTuple):
    """A number from 0 for each piece, or -1 if it is in no such group."""

    tag: Ints
    """The map's class, with links apart."""
    link: Ints
    network: Ints
    """The letters of the route number: I, US, A, EN."""
    street: Ints
    street_tag: Ints
    """The parts of a street that have one class on the map."""
    stroke: Ints
    run: Ints
    """Pieces that follow one another with no change of name or class."""
    way: Ints


class Kinship(NamedTuple):
    """Groups, and matrices of the metres between the middles of touching pieces."""

    groups: Groups
    paths: tuple[csr_array, ...]
    """Along a street; along it while its class on the map stays; along any roads of that class."""


def find_kinship(city: City) -> Kinship:
    """Call through `City.derived`."""
    graph, view, pieces = road_graph(city), survey(city), city.pieces
    continuity, way, ref = view.continuity, view.streets.tags.way, view.streets.tags.ref - 1
    tag, network = (
        pieces.select(text_codes(text) - 1).to_series().to_numpy()
        for text in (pl.col("highway"), pl.col("ref").str.extract(r"^(\pL+)"))
    )
    first, second = graph.edges
    link = pieces["link"].to_numpy()

    def share(group: Ints) -> Bools:
        return np.asarray((group[first] == group[second]) & (group[first] >= 0))

    on_street = share(continuity.street) | share(way) | (share(ref) & share(tag))
    on_street |= link[first] & link[second]
    on_run = on_street & share(tag)
    apart_m = (graph.length_m[first] + graph.length_m[second]) / 2
    groups = Groups(
        tag,
        np.where(link, 0, -1),
        network,
        continuity.street,
        np.unique(continuity.street * (tag.max() + 2) + tag + 1, return_inverse=True)[1],
        continuity.stroke,
        chains(graph.size, first[on_run], second[on_run]),
        way,
    )
    paths = (
        csr_array((apart_m[kept], (first[kept], second[kept])), shape=(graph.size,) * 2)
        for kept in (on_street, on_run, share(tag))
    )
    return Kinship(groups, tuple(paths))
