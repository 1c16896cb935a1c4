"""A HetSemNet cut into batches of whole blocks, so that a step's cost is the same in any city."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore.roads.semantic.network import HetSemNet

BATCH_ROADS = 2048


class Batch(NamedTuple):
    """Some roads of one of the cities, and the part of its net among them."""

    city: int
    roads: Ints
    net: HetSemNet


def batches(nets: Sequence[HetSemNet], blocks: Sequence[Ints], seed: int) -> Iterator[Batch]:
    """Epochs without end. Blocks are dealt at random, so a batch holds both near and far roads."""
    random = np.random.default_rng(seed)
    while True:
        epoch = [
            (city, roads) for city, block in enumerate(blocks) for roads in deal(block, random)
        ]
        for turn in random.permutation(len(epoch)):
            city, roads = epoch[turn]
            yield Batch(city, roads, among(nets[city], roads))


def deal(block: Ints, random: np.random.Generator) -> list[Ints]:
    """The roads of each batch of one epoch."""
    order = np.argsort(random.permutation(block.max() + 1)[block], kind="stable")
    return [np.sort(roads) for roads in np.array_split(order, -(-len(order) // BATCH_ROADS))]


def among(net: HetSemNet, roads: Ints) -> HetSemNet:
    """These roads (ascending), with all their context and the connections between them."""
    offsets, items = ragged.take(net.road_offsets.numpy(), roads)
    neighbours = net.neighbours.numpy()[items]
    place = np.searchsorted(roads, neighbours).clip(max=len(roads) - 1)
    kept = roads[place] == neighbours
    link_offsets, links = ragged.take(net.link_offsets.numpy(), roads)
    texts, link_text = np.unique(net.link_text.numpy()[links], return_inverse=True)
    return HetSemNet(
        net.attributes[roads],
        torch.from_numpy(ragged.offsets_from(kept)[offsets]),
        torch.from_numpy(place[kept]),
        net.texts[texts],
        torch.from_numpy(link_offsets),
        torch.from_numpy(link_text),
        net.link_decay[links],
    )
