"""A city as pieces of road: their graph, and tables of answers with a row for each segment.

Piece p is row p of `city.pieces`, and its two directions are segments 2p and 2p + 1.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import polars as pl
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._io.files import PathLike
from waylore.city import City, read_city, roads_only
from waylore.city.routes import locate

F = TypeVar("F", bound=Callable[..., object])
Map: TypeAlias = City | PathLike


def as_city(given: Map) -> City:
    """The roads of a city, or of a whole map file read with the car profile."""
    return roads_only(given if isinstance(given, City) else read_city(given))


def cached_on_city(build: F) -> F:
    """Compute `build(city, *arguments)` once for each city and set of positional arguments."""
    return cast(F, wraps(build)(lambda city, *arguments: city.derived(build, *arguments)))


class RoadGraph(NamedTuple):
    """An undirected graph in which two pieces are neighbours if they share a junction."""

    ends: Ints
    """[pieces, 2]: the junctions at the start and the end of each piece."""
    offsets: Ints
    """[pieces + 1]: where each piece's row of `neighbours` starts."""
    neighbours: Ints
    """Symmetric, ascending within a piece, with no repeats and never the piece itself."""
    length_m: Floats
    frame: LocalProjection
    east_m: Floats
    """Of each piece's midpoint, as is `north_m`."""
    north_m: Floats

    @property
    def size(self) -> int:
        return len(self.length_m)

    @property
    def edges(self) -> Ints:
        """[2, edges]: each pair of neighbours, in both orders."""
        return np.stack([ragged.owners(self.offsets), self.neighbours])

    def blocks(self, size_m: float) -> Ints:
        """The number of the grid square, `size_m` wide, in which each piece lies."""
        squares = self.east_m // size_m + 1j * (self.north_m // size_m)
        return np.unique(squares, return_inverse=True)[1]


@cached_on_city
def road_graph(city: City) -> RoadGraph:
    """The graph of all a city's pieces."""
    network = city.network
    size = len(city) // 2
    source, target = consecutive_segments(network.source, np.arange(len(city)))
    pairs = np.sort((source >> 1) * size + (target >> 1))
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    lon, lat = locate(city, np.arange(0, len(city), 2), network.length_m[::2] / 2)
    frame = LocalProjection.around(lon, lat)
    return RoadGraph(
        network.source.reshape(-1, 2),
        ragged.offsets_from(np.bincount(pairs // size, minlength=size)),
        pairs % size,
        network.length_m[::2].copy(),
        frame,
        *frame.to_metres(lon, lat),
    )


def consecutive_segments(junction: Ints, segments: Ints) -> tuple[Ints, Ints]:
    """Every pair of `segments`, of different pieces, in which the second starts at the first's end.

    `junction` is the start junction of every segment of the city.
    """
    leaving = segments[np.argsort(junction[segments], kind="stable")]
    counts = np.bincount(junction[segments], minlength=junction.max() + 1)
    offsets, positions = ragged.take(ragged.offsets_from(counts), junction[segments ^ 1])
    source, target = segments[ragged.owners(offsets)], leaving[positions]
    onward = source >> 1 != target >> 1
    return source[onward], target[onward]


def components(size: int, first: Ints, second: Ints) -> Ints:
    """The connected component of each of `size` nodes, given the edges `first` to `second`."""
    edges = coo_array((np.ones(len(first), bool), (first, second)), shape=(size, size))
    return np.asarray(connected_components(edges, directed=False)[1])


def segment_table(
    city: City, pieces: Ints, answers: pl.DataFrame, geometry: bool = True
) -> pl.DataFrame:
    """Both directions of each of `pieces`, each with that piece's row of `answers`.

    `segment_id` and `way_id` come first, and `geometry`, a line in the segment's direction, last.
    """
    segments = np.add.outer(2 * pieces, [0, 1]).ravel()
    ids = {"segment_id": city.network.segment_id[segments], "way_id": city.way_ids[segments]}
    rows = answers[np.arange(len(segments)) >> 1]
    table = pl.DataFrame(ids).hstack(rows)
    return table.with_columns(geometry=_lines(city, segments)) if geometry else table


def _lines(city: City, segments: Ints) -> pl.Series:
    network = city.network
    offsets, vertex = ragged.take(network.vertex_offsets, segments >> 1)
    row = ragged.owners(offsets)
    mirrored = (vertex[offsets[:-1]] + vertex[offsets[1:] - 1])[row] - vertex
    vertex = np.where(segments[row] & 1, mirrored, vertex)
    lines = shapely.linestrings(network.lon[vertex], network.lat[vertex], indices=row)
    return pl.Series(shapely.to_wkb(lines).tolist(), dtype=pl.Binary)
