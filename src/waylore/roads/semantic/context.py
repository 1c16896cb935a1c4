"""HetSemNet's context nodes, POIs and land use, and the K of them that each road is linked to."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import polars as pl
import shapely

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.city.spatial_index import (
    RoadGrid,
    bucket_of,
    build_grid,
    mercator_points,
    point_at,
    project_on_edge,
)

_OUTLINE_STEP_M = 25
"""The distance to an area is taken to points at most this far apart on its outline."""


class Links(NamedTuple):
    """Road-to-context edges, as a ragged row for each piece."""

    offsets: Ints
    node: Ints  # int32, a row of `context_nodes`
    distance_m: Floats  # float32; 0 inside an area


class _Shapes(NamedTuple):
    """Where each context node is: its points, and the pieces that lie inside it."""

    point_offsets: Ints
    points: Floats
    inside_offsets: Ints
    inside: Ints
    luck: Floats


class _Reach(NamedTuple):
    """Scratch: the pieces that one context node reaches."""

    pieces: Ints
    distance_m: Floats  # per piece of the city; infinite if not reached


def context_nodes(city: City, names: bool) -> pl.DataFrame:
    """POIs and then land: `source`, `name`, `category`, `lon`, `lat`, and the `text` to encode.

    The text is the category in plain words. A name stands in for a missing one, or, with `names`,
    follows it.
    """
    inside = shapely.get_coordinates(shapely.point_on_surface(_areas(city)))
    pois = city.pois.select(pl.lit("poi").alias("source"), "name", "category", "lon", "lat")
    land = city.land.with_columns(source=pl.lit("land"), lon=inside[:, 0], lat=inside[:, 1])
    words = pl.col("category").str.replace_all("_", " ")
    words = pl.when(source="land").then(words + " area").otherwise(words)
    text = pl.coalesce(words + ": " + pl.col("name") if names else words, words, "name")
    nodes = pl.concat([pois, land.rename({"kind": "category"}).select(pois.columns)])
    return nodes.with_columns(text=text.fill_null("place"))


def link_context(
    city: City, nodes: pl.DataFrame, radius_m: float, decay_m: float, samples: int
) -> Links:
    """Link each piece to at most `samples` of the nodes within `radius_m` of its line.

    They are drawn without replacement, with chances that fall as exp(-distance / `decay_m`). A
    node's luck in the draw comes from its position and text, so no run or crop changes a sample.
    """
    count = len(city.pieces)
    grid, shapes = build_grid(city, radius_m), _shapes(city, nodes)
    reach = _Reach(np.empty(count, np.int32), np.full(count, np.inf, np.float32))
    found = np.zeros(count, np.int64)
    _count(grid, shapes, reach, found)
    offsets = ragged.offsets_from(np.minimum(found, min(samples, len(nodes))))
    links = Links(offsets, np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32))
    _draw(grid, shapes, reach, float(decay_m), np.zeros_like(found), links)
    return links


def _areas(city: City) -> Array:
    return np.asarray(shapely.from_wkb(city.land["geometry"].to_numpy()))


def _shapes(city: City, nodes: pl.DataFrame) -> _Shapes:
    areas, network, pois = _areas(city), city.network, len(city.pois)
    dense = shapely.segmentize(areas, _OUTLINE_STEP_M / METRES_PER_DEGREE)
    outline, area = shapely.get_coordinates(dense, return_index=True)
    lon, lat = np.concatenate([city.pois.select("lon", "lat").to_numpy(), outline]).T
    middle = (network.vertex_offsets[:-1] + network.vertex_offsets[1:] - 2) // 2
    middles = shapely.points(
        *((axis[middle] + axis[middle + 1]) / 2 for axis in (network.lon, network.lat))
    )
    holder, inside = shapely.STRtree(middles).query(areas, predicate="contains")
    every = np.arange(len(nodes) + 1)
    return _Shapes(
        np.searchsorted(np.concatenate([every[:pois], area + pois]), every),
        mercator_points(lon, lat),
        np.searchsorted(holder + pois, every),
        np.ascontiguousarray(inside),
        _luck(nodes),
    )


def _luck(nodes: pl.DataFrame) -> Floats:
    """Gumbel noise: the K greatest sums of it and a log weight are a weighted sample."""
    rows = nodes.select("lon", "lat", "text").iter_rows()
    digests = b"".join(hashlib.sha256(repr(row).encode()).digest()[:4] for row in rows)
    return np.asarray(-np.log(-np.log((np.frombuffer(digests, "<u4") + 0.5) / 2**32)))


@lean_kernel
def _touch(reach: _Reach, count: int, piece: int, distance_m: float) -> int:
    if reach.distance_m[piece] == math.inf:
        reach.pieces[count] = piece
        count += 1
    reach.distance_m[piece] = min(reach.distance_m[piece], distance_m)
    return count


@lean_kernel
def _spread(grid: RoadGrid, shapes: _Shapes, node: int, reach: _Reach) -> int:
    """Fill `reach` for one node, and say how many pieces it reaches."""
    count = 0
    for index in range(shapes.point_offsets[node], shapes.point_offsets[node + 1]):
        point = point_at(shapes.points, index)
        # `find_near` would sort the pieces, of which a town centre has a thousand in range.
        bucket = bucket_of(grid, math.floor(point.x / grid.cell), math.floor(point.y / grid.cell))
        for edge in grid.members[grid.buckets[bucket] : grid.buckets[bucket + 1]]:
            distance_m = (
                math.sqrt(project_on_edge(grid.edges, edge, point, 0.0, 1.0)[0]) * point.scale
            )
            if distance_m < grid.radius_m:
                count = _touch(reach, count, grid.edges[edge].piece, distance_m)
    for piece in shapes.inside[shapes.inside_offsets[node] : shapes.inside_offsets[node + 1]]:
        count = _touch(reach, count, piece, 0.0)
    return count


@lean_kernel
def _count(grid: RoadGrid, shapes: _Shapes, reach: _Reach, found: Ints) -> None:
    for node in range(len(shapes.luck)):
        for piece in reach.pieces[: _spread(grid, shapes, node, reach)]:
            found[piece] += 1
            reach.distance_m[piece] = math.inf


@lean_kernel
def _draw(
    grid: RoadGrid, shapes: _Shapes, reach: _Reach, decay_m: float, held: Ints, links: Links
) -> None:
    for node in range(len(shapes.luck)):
        for piece in reach.pieces[: _spread(grid, shapes, node, reach)]:
            distance_m, reach.distance_m[piece] = reach.distance_m[piece], math.inf
            first, end = links.offsets[piece], links.offsets[piece + 1]
            slot = first + held[piece]
            if slot < end:
                held[piece] += 1
            else:
                slot, least = -1, shapes.luck[node] - distance_m / decay_m
                for rival in range(first, end):
                    key = shapes.luck[links.node[rival]] - links.distance_m[rival] / decay_m
                    if key < least:
                        slot, least = rival, key
            if slot >= 0:
                links.node[slot], links.distance_m[slot] = node, distance_m
