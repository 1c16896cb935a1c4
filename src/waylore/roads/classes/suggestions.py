"""Turns a suggested class into a `highway` value that suits the map and the ways around it."""

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore.roads.labels import CLASSES, NO_CLASS
from waylore.roads.streets import StreetNetwork, group_sum

_VALUES = {"motorway": ("trunk", "motorway"), "local": ("residential", "unclassified")}
"""The first is the default. Not every country has motorways, and `living_street` needs a sign."""


def suggested_highways(streets: StreetNetwork, suggested: Ints) -> pl.Series:
    """Per piece, a value of the `suggested` class; null where that is NO_CLASS.

    The ways that get no suggestion vote, so `motorway` is only offered on a map that has one.
    """
    tags, link = streets.tags, streets.city.pieces["link"].to_numpy()
    highway = streets.city.pieces["highway"].fill_null("").str.to_lowercase()
    road, trusted = highway.str.strip_suffix("_link"), suggested == NO_CLASS
    result = np.full(streets.graph.size, None, object)
    for number, name in enumerate(CLASSES):
        chosen, values = suggested == number, _VALUES.get(name, (name,))
        voters = [(road == value).to_numpy() & trusted for value in values]
        votes = [_votes(streets, each) + 1e-6 * each.mean() for each in voters]
        value = np.array(values, object)[np.argmax(votes, axis=0)][chosen]
        if name != "local":
            ramp = 2 * _votes(streets, np.any(voters, axis=0) & link) > np.sum(votes, axis=0)
            if name == "motorway":  # its carriageways have a name or a ref; its ramps seldom do
                ramp |= (tags.ref == 0) & ~tags.roundabout
            value[(link | (ramp & streets.form.oneway & (tags.name == 0)))[chosen]] += "_link"
        result[chosen] = value
    return pl.Series(result.tolist(), dtype=pl.String)


def _votes(streets: StreetNetwork, voters: Bools) -> Floats:
    """Per way: the `voters` that it meets, those ahead counting most, and those of its street."""
    (first, second), straight = streets.moves.pieces, np.exp(-(streets.moves.angle_rad**2))
    met = np.bincount(first, voters[second] * straight, streets.graph.size)
    return group_sum(met, streets.tags.way) + streets.mean(voters, streets.street)
