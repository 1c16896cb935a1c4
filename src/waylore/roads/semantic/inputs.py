"""A city as a HetSemNet, on the scales of the cities that an encoder was trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import ModelError
from waylore.language.embedding import embed_texts
from waylore.roads.graph import road_graph
from waylore.roads.semantic.attributes import road_attributes
from waylore.roads.semantic.context import Links, context_nodes, link_context
from waylore.roads.semantic.network import HetSemNet
from waylore.roads.semantic.settings import Settings

_BLOCK_M = 500
_MOST_DEVIATIONS = 4
_TEXT_GAIN = 30
"""Brings a context mean to about the size of the standardised attributes."""
_WITNESS = "school"


class Scales(NamedTuple):
    """Fixed by the training cities: a city's own scales would depend on how it was cropped."""

    columns: list[str]
    mean: Floats
    scale: Floats
    """0 for an attribute that never varied in training, whose weights have learned nothing."""
    text_mean: Floats
    witness: Floats
    """The vector of one word, by which to tell a changed text model. Empty without context."""


def fit_scales(cities: Sequence[City], settings: Settings) -> Scales:
    """The scales of these cities together."""
    table = pl.concat(road_attributes(city) for city in cities)
    mean, deviation = (np.array(row.row(0), np.float32) for row in (table.mean(), table.std(0)))
    texts = sorted({text for city in cities for text in _linked_texts(city, settings)[0]})
    text_mean, witness = np.zeros(1, np.float32), np.zeros(0, np.float32)
    if texts:
        vectors = embed_texts([_WITNESS, *texts], settings.text_model)
        text_mean, witness = vectors.mean(axis=0), vectors[0]
    return Scales(
        table.columns,
        mean,
        np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-4),
        text_mean,
        witness,
    )


def build_net(city: City, settings: Settings, scales: Scales) -> HetSemNet:
    """The whole city, a road node for each piece."""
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
    )
    return HetSemNet(*map(torch.from_numpy, arrays))


def context(city: City, settings: Settings) -> tuple[pl.DataFrame, Links]:
    """A city's context nodes, and the links in the order that `build_net` has them."""
    return city.derived(
        _context, settings.names, settings.radius_m, settings.decay_m, settings.samples
    )


def blocks(city: City) -> Ints:
    """The square in which each piece lies; roads are dealt into batches by these."""
    graph = road_graph(city)
    squares = graph.east_m // _BLOCK_M + 1j * (graph.north_m // _BLOCK_M)
    return np.unique(squares, return_inverse=True)[1]


def _context(
    city: City, names: bool, radius_m: float, decay_m: float, samples: int
) -> tuple[pl.DataFrame, Links]:
    nodes = context_nodes(city, names)
    return nodes, link_context(city, nodes, radius_m, decay_m, samples)


def _linked_texts(city: City, settings: Settings) -> tuple[list[str], Ints]:
    """The distinct texts that some road is linked to, and each link's place among them."""
    nodes, links = context(city, settings)
    linked = np.bincount(links.node, minlength=len(nodes)) > 0
    texts = nodes["text"].filter(linked)
    place = np.zeros(len(nodes), np.int64)
    place[linked] = texts.rank("dense").to_numpy() - 1
    return texts.unique().sort().to_list(), place[links.node]


def _scaled_attributes(city: City, scales: Scales) -> Floats:
    table = road_attributes(city)
    if lost := sorted(set(scales.columns) - set(table.columns)):
        raise ModelError(f"This Waylore no longer has the road attribute {lost[0]}. Fit again.")
    scaled = (table.select(scales.columns).to_numpy(order="c") - scales.mean) * scales.scale
    return np.asarray(scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=scaled))


def _text_vectors(texts: list[str], settings: Settings, scales: Scales) -> Floats:
    if not texts:
        return np.zeros((0, len(scales.text_mean)), np.float32)
    vectors = embed_texts([_WITNESS, *texts], settings.text_model)
    if vectors[0].shape != scales.witness.shape or vectors[0] @ scales.witness < 0.999:
        raise ModelError(
            f"{settings.text_model} has changed since this road model was fitted. "
            "Restore it, or fit again."
        )
    return np.asarray((vectors[1:] - scales.text_mean) * np.float32(_TEXT_GAIN))
