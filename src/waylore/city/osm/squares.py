"""Straight ways across pedestrian squares, which OpenStreetMap draws only as outlines."""

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore.city.osm.extract import OsmExtract
from waylore.city.preparation import flatten_lists

_MAX_STRIDES = 4
"""Each entrance has at most twice this many crossings, so that their number stays linear."""


def with_crossings(ways: pl.DataFrame, outside_nodes: Ints, extract: OsmExtract) -> pl.DataFrame:
    """Add a two-node way between the entrances of each square that are in sight of each other.

    An entrance is a node that the outline shares with another way. A crossing has the square's id
    and attributes.
    """
    nodes = pl.col("nodes")
    squares = ways.filter("_square", nodes.list.len() > 4, nodes.list.first() == nodes.list.last())
    if squares.is_empty():
        return ways
    offsets, node = flatten_lists(squares["nodes"])
    square, (lon, lat) = ragged.owners(offsets), extract.locate(node)
    is_whole = ragged.sums(np.isnan(lon), offsets) == 0
    outlines = np.full(len(squares), None)
    outlines[is_whole] = shapely.polygons(
        shapely.linearrings(
            *(axis[is_whole[square]] for axis in (lon, lat)),
            indices=(np.cumsum(is_whole) - 1)[square[is_whole[square]]],
        )
        if is_whole.any()
        else np.empty(0, object)
    )
    is_entrance = np.isin(node, _shared_nodes(ways, node, outside_nodes))
    is_entrance[offsets[1:] - 1] = False  # the first node again
    entrances = np.flatnonzero(is_entrance & shapely.is_valid(outlines)[square])
    first, second = entrances[_pairs(np.bincount(square[entrances], minlength=len(squares)))]

    lines = shapely.linestrings(np.column_stack([lon, lat])[np.column_stack([first, second])])
    shapely.prepare(outlines)
    inside = shapely.contains(outlines[square[first]], lines)
    first, second = first[inside], second[inside]
    ends = pl.DataFrame({"first": node[first], "second": node[second]})
    crossings = squares[square[first]].with_columns(ends.select(nodes=pl.concat_list(pl.all())))
    return pl.concat([ways, crossings])


def _shared_nodes(ways: pl.DataFrame, candidates: Ints, outside_nodes: Ints) -> Ints:
    """Those of the candidates that lie on more than one way."""
    offsets, node = flatten_lists(ways["nodes"])
    uses = pl.DataFrame({"way": ragged.owners(offsets), "node": node})
    uses = uses.filter(pl.col("node").is_in(pl.Series(candidates).implode())).unique()
    return np.append(uses.filter(pl.col("node").is_duplicated())["node"].to_numpy(), outside_nodes)


def _pairs(counts: Ints) -> Ints:
    """[2, pairs]: indexes into rings of these sizes, laid end to end.

    A small ring gives all its pairs; a large one, those at a few evenly spaced distances round it.
    """
    offsets = ragged.offsets_from(counts)
    ring = ragged.owners(offsets)
    index, start, count = np.arange(len(ring)), offsets[ring], counts[ring]
    pairs = []
    for step in range(1, _MAX_STRIDES + 1):
        stride = np.maximum(count // 2 * step // _MAX_STRIDES, step)
        other = start + (index - start + stride) % count
        pairs.append(np.column_stack([index, other])[stride <= count // 2])
    return np.asarray(np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0).T)
