"""The road network as a graph whose nodes are pieces: node p is row p of `city.pieces`."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City


class RoadGraph(NamedTuple):
    """Undirected pieces, and for each the others with which it shares a junction."""

    ends: Ints
    """[pieces, 2]: the junctions at the start and the end of each piece."""
    offsets: Ints
    """Per piece, and one more, into `neighbours`."""
    neighbours: Ints
    """Symmetric, ascending within a piece, with no repeats and never the piece itself."""
    length_m: Floats
    lon: Floats
    """Half way along each piece, as are `lat`, `east_m` and `north_m`."""
    lat: Floats
    frame: LocalProjection
    east_m: Floats
    north_m: Floats

    @property
    def size(self) -> int:
        """The number of pieces."""
        return len(self.length_m)

    @property
    def edges(self) -> Ints:
        """[2, edges]: each pair of neighbours, in both orders."""
        return np.stack([ragged.owners(self.offsets), self.neighbours])


def road_graph(city: City) -> RoadGraph:
    """The graph of all a city's pieces, worked out once for each city."""
    return city.derived(_build)


def _build(city: City) -> RoadGraph:
    network = city.network
    size = len(city) // 2
    source, target = pairs_at(network.source, np.arange(len(city)))
    pairs = np.sort((source >> 1) * size + (target >> 1))
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    lon, lat = places_along(city, network.length_m[::2] / 2)
    frame = LocalProjection.around(lon, lat)
    return RoadGraph(
        network.source.reshape(-1, 2),
        ragged.offsets_from(np.bincount(pairs // size, minlength=size)),
        pairs % size,
        network.length_m[::2].copy(),
        lon,
        lat,
        frame,
        *frame.to_metres(lon, lat),
    )


def places_along(city: City, offset_m: Floats) -> tuple[Floats, Floats]:
    """The longitude and latitude at a distance from the start of every piece."""
    from waylore.city.routes import locate

    return locate(city, np.arange(0, len(city), 2), offset_m)


def pairs_at(junction: Ints, segments: Ints) -> tuple[Ints, Ints]:
    """Each of `segments` with each, of another piece, that leaves where it arrives.

    `junction` says where every segment of the city starts.
    """
    leaving = segments[np.argsort(junction[segments], kind="stable")]
    counts = np.bincount(junction[segments], minlength=junction.max() + 1)
    offsets, positions = ragged.take(ragged.offsets_from(counts), junction[segments ^ 1])
    source, target = segments[ragged.owners(offsets)], leaving[positions]
    onward = source >> 1 != target >> 1
    return source[onward], target[onward]
