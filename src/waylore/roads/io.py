"""What the public calls take and return: a city or a map file, and a table of segments."""

from typing import TypeAlias

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._io.files import PathLike
from waylore.city import City, read_city, roads_only

Map: TypeAlias = City | PathLike


def as_city(given: Map) -> City:
    """The roads of a city, or of a whole map file read with the car profile."""
    return roads_only(given if isinstance(given, City) else read_city(given))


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
    import shapely

    network = city.network
    offsets, vertex = ragged.take(network.vertex_offsets, segments >> 1)
    row = ragged.owners(offsets)
    mirrored = (vertex[offsets[:-1]] + vertex[offsets[1:] - 1])[row] - vertex
    vertex = np.where(segments[row] & 1, mirrored, vertex)
    lines = shapely.linestrings(network.lon[vertex], network.lat[vertex], indices=row)
    return pl.Series(shapely.to_wkb(lines).tolist(), dtype=pl.Binary)
