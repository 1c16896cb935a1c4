"""The turns between a city's segments, which are the links of the edge-based road graph."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import turn_rad
from waylore.city.model import City


class Turns(NamedTuple):
    """Every turn from the end of each segment, including U-turns and banned turns."""

    offsets: Ints  # per segment
    source: Ints
    target: Ints
    angle_rad: Floats
    banned: Bools
    choices: Ints
    """The number of exits from the junction other than a U-turn: 0 at a dead end."""

    @property
    def reverses(self) -> Bools:
        return np.asarray(self.target == self.source ^ 1)


def list_turns(city: City) -> Turns:
    """List a city's turns. Call it through `city.derived`."""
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
