"""The encoder's settings and input: road attributes, context nodes, and the links between them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import shapely
import torch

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
from waylore.errors import InputError, ModelError
from waylore.language.embedding import TEXT_MODEL, embed_texts
from waylore.roads.graph import cached_on_city, road_graph
from waylore.roads.semantic.network import HetSemNet
from waylore.roads.streets import group_sum, street_network

_LIMITS = {
    "radius_m": (10, 1000),
    "decay_m": (1, math.inf),
    "samples": (0, math.inf),
    "width": (8, 1024),
    "layers": (1, 8),
    "steps": (1, math.inf),
}

MAX_DEVIATIONS = 4
_TEXT_GAIN = 30
"""Scales a context mean to about the size of the standardised attributes."""
_CHECK_WORD = "school"

ALONG = "along"
"""The prefix of each attribute that depends on roads beyond the piece's own two junctions."""

_MAX_LENGTH_M = 2000
"""Street lengths are capped at this, so that a more distant edge of the map changes nothing."""
SMOOTHING_STEPS = (6, 40)
"""Smoothing steps along the street for each attribute: a block or two, and a district."""

_OUTLINE_STEP_M = 25
"""The distance to an area is measured to points at most this far apart on its outline."""


@dataclass(frozen=True)
class Settings:
    """An encoder's hyperparameters. The defaults were chosen on Porto and three more maps."""

    text_model: str = TEXT_MODEL
    names: bool = False
    """Whether a place's name is encoded with its category, at many times the cost."""
    radius_m: float = 300.0
    decay_m: float = 120.0
    """Context at this distance weighs 1/e of that at the roadside."""
    samples: int = 32
    """K, the most context nodes linked to one road. With 0 no text model is needed."""
    width: int = 128
    layers: int = 2
    steps: int = 300
    objective: str = "context"
    """Either context, which predicts hidden streets from their surroundings, or paper."""

    def __post_init__(self) -> None:
        if self.objective not in ("context", "paper"):
            raise InputError(f"`objective=` is context or paper, not {self.objective!r}.")
        for name, (least, most) in _LIMITS.items():
            value, whole = getattr(self, name), not name.endswith("_m")
            if not (isinstance(value, int if whole else int | float) and least <= value <= most):
                kind = "a whole number" if whole else "a number"
                span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
                raise InputError(f"{name} is {value!r}; it must be {kind} {span}.")


class InputScales(NamedTuple):
    """Standardisation fitted on the training cities. A city's own would depend on its crop."""

    columns: list[str]
    mean: Floats
    scale: Floats
    """0 for an attribute that was constant in training, since its weights are untrained."""
    text_mean: Floats
    check_vector: Floats
    """One fixed word's vector, to detect a changed text model. Empty without context."""


class ContextLinks(NamedTuple):
    """Road-to-context edges, as a ragged row for each piece."""

    offsets: Ints
    node: Ints  # int32, a row of `context_nodes`
    distance_m: Floats  # float32; 0 inside an area


def fit_scales(cities: Sequence[City], settings: Settings) -> InputScales:
    """Fit the standardisation on these cities together."""
    table = pl.concat(_road_attributes(city) for city in cities)
    mean, deviation = (np.array(row.row(0), np.float32) for row in (table.mean(), table.std(0)))
    texts = sorted({text for city in cities for text in _linked_texts(city, settings)[0]})
    text_mean, check_vector = np.zeros(1, np.float32), np.zeros(0, np.float32)
    if texts:
        vectors = embed_texts([_CHECK_WORD, *texts], settings.text_model)
        text_mean, check_vector = vectors.mean(axis=0), vectors[0]
    return InputScales(table.columns, mean, reciprocal(deviation), text_mean, check_vector)


def reciprocal(deviation: Floats) -> Floats:
    """The factor that standardises each column; 0 for a constant one."""
    return np.asarray(np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-4))


def build_net(city: City, settings: Settings, scales: InputScales) -> HetSemNet:
    """The HetSemNet of a whole city, with a road node for each piece, and no surroundings."""
    graph = road_graph(city)
    links = context(city, settings)[1]
    texts, link_text = _linked_texts(city, settings)
    arrays = (
        _scaled_attributes(city, scales),
        graph.offsets,
        graph.neighbours,
        _text_vectors(texts, settings, scales),
        links.offsets,
        link_text,
        np.exp(links.distance_m / np.float32(-settings.decay_m)),
        street_network(city).street,
        np.zeros((graph.size, 0), np.float32),
    )
    return HetSemNet(*map(torch.from_numpy, arrays))


@cached_on_city
def context(city: City, settings: Settings) -> tuple[pl.DataFrame, ContextLinks]:
    """A city's context nodes, and its links in the same order as `build_net`."""
    nodes = context_nodes(city, settings.names)
    return nodes, link_context(city, nodes, settings.radius_m, settings.decay_m, settings.samples)


def _linked_texts(city: City, settings: Settings) -> tuple[list[str], Ints]:
    """The distinct texts that some road is linked to, and each link's index among them."""
    nodes, links = context(city, settings)
    linked = np.bincount(links.node, minlength=len(nodes)) > 0
    texts = nodes["text"].filter(linked)
    index = np.zeros(len(nodes), np.int64)
    index[linked] = texts.rank("dense").to_numpy() - 1
    return texts.unique().sort().to_list(), index[links.node]


def _scaled_attributes(city: City, scales: InputScales) -> Floats:
    table = _road_attributes(city)
    if missing := sorted(set(scales.columns) - set(table.columns)):
        raise ModelError(f"This Waylore no longer has the road attribute {missing[0]}. Fit again.")
    scaled = (table.select(scales.columns).to_numpy(order="c") - scales.mean) * scales.scale
    return np.asarray(scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled))


def _text_vectors(texts: list[str], settings: Settings, scales: InputScales) -> Floats:
    if not texts:
        return np.zeros((0, len(scales.text_mean)), np.float32)
    vectors = embed_texts([_CHECK_WORD, *texts], settings.text_model)
    if vectors[0].shape != scales.check_vector.shape or vectors[0] @ scales.check_vector < 0.999:
        raise ModelError(
            f"{settings.text_model} has changed since this road model was fitted. "
            "Restore it, or fit again."
        )
    return np.asarray((vectors[1:] - scales.text_mean) * np.float32(_TEXT_GAIN))


@cached_on_city
def _road_attributes(city: City) -> pl.DataFrame:
    """The road nodes' inputs: a row per piece and a Float32 column per attribute.

    Only local features are used. Ranks and betweenness would make an embedding depend on how the
    map was cropped.
    """
    streets, length_m = street_network(city), road_graph(city).length_m
    degree = streets.degree[streets.graph.ends]
    columns = {
        name: values if values.dtype == bool else np.log1p(values)
        for name, values in streets.form._asdict().items()
    }
    columns |= {
        "length": np.log1p(length_m),
        "roundabout": streets.tags.roundabout,
        "least_degree": degree.min(axis=1),
        "most_degree": degree.max(axis=1),
    }
    for name in ("link", "stroke", "street"):
        whole_m = group_sum(length_m, getattr(streets, name))
        columns[f"{ALONG}_{name}_length"] = np.log1p(np.minimum(whole_m, _MAX_LENGTH_M))
    table = pl.DataFrame(columns).cast(pl.Float32)
    own, names = table.to_numpy(order="c"), table.columns
    for steps in SMOOTHING_STEPS:
        labels = [f"{ALONG}{steps}_{name}" for name in names]
        table = table.hstack(pl.from_numpy(streets.spread(own, steps), labels, orient="row"))
    return table.with_columns(street=pl.Series(streets.kept, dtype=pl.Float32))


class _ContextShapes(NamedTuple):
    """Each context node's points, the pieces inside it, and its noise for sampling."""

    point_offsets: Ints
    points: Floats
    inside_offsets: Ints
    inside: Ints
    noise: Floats


class _PiecesInRange(NamedTuple):
    """A buffer for the pieces within the radius of one context node."""

    pieces: Ints
    distance_m: Floats  # per piece of the city; infinite if not reached


def context_nodes(city: City, names: bool) -> pl.DataFrame:
    """POIs and then land: `source`, `name`, `category`, `lon`, `lat`, and the `text` to encode.

    The text is the category in plain words, or the name if there is no category. With `names`, the
    name follows the category.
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
) -> ContextLinks:
    """Link each piece to at most `samples` of the nodes within `radius_m` of its line.

    They are sampled without replacement, with weights exp(-distance / `decay_m`). A node's noise is
    a hash of its position and text, so the sample is the same in every run and crop.
    """
    count = len(city.pieces)
    grid, shapes = build_grid(city, radius_m), _shapes(city, nodes)
    reach = _PiecesInRange(np.empty(count, np.int32), np.full(count, np.inf, np.float32))

    def sample(slots: Ints) -> tuple[ContextLinks, Ints]:
        offsets, found = ragged.offsets_from(slots), np.zeros(count, np.int64)
        links = ContextLinks(offsets, np.empty(offsets[-1], "i4"), np.empty(offsets[-1], "f4"))
        _sample_links(grid, shapes, reach, float(decay_m), found, links)
        return links, found

    _, found = sample(np.zeros(count, np.int64))  # with no slots, it only counts
    return sample(np.minimum(found, min(samples, len(nodes))))[0]


def _areas(city: City) -> Array:
    return np.asarray(shapely.from_wkb(city.land["geometry"].to_numpy()))


def _shapes(city: City, nodes: pl.DataFrame) -> _ContextShapes:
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
    return _ContextShapes(
        np.searchsorted(np.concatenate([every[:pois], area + pois]), every),
        mercator_points(lon, lat),
        np.searchsorted(holder + pois, every),
        np.ascontiguousarray(inside),
        _gumbel_noise(nodes),
    )


def _gumbel_noise(nodes: pl.DataFrame) -> Floats:
    """Gumbel noise: the K greatest sums of this and a log weight are a weighted sample."""
    rows = nodes.select("lon", "lat", "text").iter_rows()
    digests = b"".join(hashlib.sha256(repr(row).encode()).digest()[:4] for row in rows)
    return np.asarray(-np.log(-np.log((np.frombuffer(digests, "<u4") + 0.5) / 2**32)))


@lean_kernel
def _add_piece(reach: _PiecesInRange, count: int, piece: int, distance_m: float) -> int:
    if reach.distance_m[piece] == math.inf:
        reach.pieces[count] = piece
        count += 1
    reach.distance_m[piece] = min(reach.distance_m[piece], distance_m)
    return count


@lean_kernel
def _find_pieces(grid: RoadGrid, shapes: _ContextShapes, node: int, reach: _PiecesInRange) -> int:
    """Fill `reach` for one node, and return the number of pieces in it."""
    count = 0
    for index in range(shapes.point_offsets[node], shapes.point_offsets[node + 1]):
        point = point_at(shapes.points, index)
        # `find_near_pieces` would sort the pieces, of which a town centre has a thousand in range.
        bucket = bucket_of(grid, math.floor(point.x / grid.cell), math.floor(point.y / grid.cell))
        for edge in grid.members[grid.buckets[bucket] : grid.buckets[bucket + 1]]:
            square, _ = project_on_edge(grid.edges, edge, point, 0.0, 1.0)
            distance_m = math.sqrt(square) * point.scale
            if distance_m < grid.radius_m:
                count = _add_piece(reach, count, grid.edges[edge].piece, distance_m)
    for piece in shapes.inside[shapes.inside_offsets[node] : shapes.inside_offsets[node + 1]]:
        count = _add_piece(reach, count, piece, 0.0)
    return count


@lean_kernel
def _sample_links(
    grid: RoadGrid,
    shapes: _ContextShapes,
    reach: _PiecesInRange,
    decay_m: float,
    found: Ints,
    links: ContextLinks,
) -> None:
    for node in range(len(shapes.noise)):
        for piece in reach.pieces[: _find_pieces(grid, shapes, node, reach)]:
            distance_m, reach.distance_m[piece] = reach.distance_m[piece], math.inf
            first, end = links.offsets[piece], links.offsets[piece + 1]
            slot = first + found[piece]
            found[piece] += 1
            if slot >= end:
                slot, least = -1, shapes.noise[node] - distance_m / decay_m
                for other in range(first, end):
                    key = shapes.noise[links.node[other]] - links.distance_m[other] / decay_m
                    if key < least:
                        slot, least = other, key
            if slot >= 0:
                links.node[slot], links.distance_m[slot] = node, distance_m
