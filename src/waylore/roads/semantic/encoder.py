"""The road encoder: its self-supervised training, its batches and its files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore.city import City
from waylore.errors import InputError, ModelError
from waylore.language.pretrained import full_name
from waylore.roads.graph import road_graph
from waylore.roads.semantic.inputs import InputScales, Settings, build_net, fit_scales
from waylore.roads.semantic.network import HetSemNet, SaRNSAGE

_RATE = 1e-2
_SCALE_KEYS = ("mean", "scale", "text_mean", "witness")
"""The keys under which the arrays of `InputScales` are saved."""

_NEGATIVES = 32
_PAIR_WIDTH = 64
_RECONSTRUCTION_WEIGHT = 3.0

BATCH_ROADS = 2048
_BLOCK_M = 500

_WEIGHTS_FILE = "weights.safetensors"
_METADATA_FILE = "facts.json"

RoadBatch: TypeAlias = tuple[int, Ints, HetSemNet]
"""The number of a city, some of its roads, and their subgraph."""


@dataclass(frozen=True, eq=False)
class Encoder:
    """A SaRNSAGE trained without labels. No weight belongs to a road, so it embeds any city."""

    settings: Settings
    scales: InputScales
    network: SaRNSAGE

    @classmethod
    def fit(
        cls, cities: Sequence[City], settings: Settings | None = None, seed: int = 0
    ) -> "Encoder":
        """Train on the roads of these cities. The same seed gives the same encoder."""
        if not cities:
            raise InputError("Road embeddings need at least one map to train on.")
        settings = settings or Settings()
        settings = replace(settings, text_model=full_name(settings.text_model))
        scales = fit_scales(cities, settings)
        if not len(scales.check_vector):  # no context was seen, so its weights will stay untrained
            settings = replace(settings, samples=0)
        nets = [build_net(city, settings, scales) for city in cities]
        with seeded(seed):
            network = _network(settings, scales)
            pretrain(network, batches(nets, cities, seed), len(scales.columns), settings)
        return cls(settings, scales, network.requires_grad_(False))

    def net(self, city: City) -> HetSemNet:
        """A city's input graph, standardised as in training."""
        return build_net(city, self.settings, self.scales)

    def embed(self, city: City) -> Floats:
        """A float32 row for each piece. Segment s is piece s >> 1."""
        return np.asarray(self.network(self.net(city)).numpy())

    def save(self, folder: Path) -> None:
        columns, *arrays = self.scales
        scales = dict(zip(_SCALE_KEYS, map(torch.tensor, arrays), strict=True))
        metadata = {"settings": asdict(self.settings), "attributes": columns}
        write_network(folder, self.network.state_dict() | scales, metadata)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        with reading_network(folder) as (weights, metadata), seeded(0):
            settings = Settings(**metadata["settings"])
            arrays = (weights.pop(name).numpy() for name in _SCALE_KEYS)
            scales = InputScales(metadata["attributes"], *arrays)
            network = _network(settings, scales)
            network.load_state_dict(weights)
        return cls(settings, scales, network.requires_grad_(False))


def pretrain(
    network: nn.Module, loader: Iterator[RoadBatch], inputs: int, settings: Settings
) -> None:
    """Train, without labels, any network that takes a HetSemNet to embeddings."""
    criterion = _PretrainingLoss(inputs, settings.width)
    losses = (criterion(network(net), net) for _, _, net in islice(loader, settings.steps))
    both = nn.ModuleList([network, criterion])
    train(both, losses, settings.steps, _RATE, "Training road embeddings")


def _network(settings: Settings, scales: InputScales) -> SaRNSAGE:
    return SaRNSAGE(len(scales.columns), len(scales.text_mean), settings.width, settings.layers)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(module: nn.Module, losses: Iterator[Tensor], steps: int, rate: float, label: str) -> None:
    """AdamW with linear warm-up and decay. `losses` yields one for each step, lazily."""
    optimiser = torch.optim.AdamW(module.parameters(), rate, weight_decay=0.1, fused=True)
    warm = max(steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, 1 - step / steps)
    )
    with progress(label, steps) as advance:
        for loss in losses:
            optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
            advance(1)


class _PretrainingLoss(nn.Module):
    """Link prediction between roads, plus reconstruction of each road's attributes."""

    def __init__(self, attributes: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, _PAIR_WIDTH)
        self.bias = nn.Parameter(torch.zeros(1))
        self.reconstruct = nn.Linear(width, attributes)

    def forward(self, embeddings: Tensor, net: HetSemNet) -> Tensor:
        points = self.project(embeddings) / _PAIR_WIDTH**0.25  # [R, P]
        roads, partners = connected_pairs(net)
        near = (points.index_select(0, roads) * points.index_select(0, partners)).sum(1)
        others, unconnected = unconnected_pairs(net)
        far = points @ points[others].T  # [R, negatives]
        positive = functional.softplus(-near - self.bias).sum() / max(len(near), 1)
        negative = (functional.softplus(far + self.bias) * unconnected).mean()
        reconstruction = functional.mse_loss(self.reconstruct(embeddings), net.attributes)
        return positive + negative + _RECONSTRUCTION_WEIGHT * reconstruction


def connected_pairs(net: HetSemNet) -> tuple[Tensor, Tensor]:
    """Positive pairs: each road that has neighbours, and one of them at random."""
    degree = net.road_offsets.diff()
    roads = degree.nonzero()[:, 0]
    choice = torch.randint(2**31, [len(roads)]) % degree[roads]
    return roads, net.neighbours[net.road_offsets[roads] + choice]


def unconnected_pairs(net: HetSemNet) -> tuple[Tensor, Tensor]:
    """Negative samples: N random roads, and a mask [R, N] of the pairs that are not connected."""
    others = torch.randperm(len(net.attributes))[:_NEGATIVES]
    apart = torch.ones(len(net.attributes), len(others))
    apart[others, torch.arange(len(others))] = 0
    offsets, items = ragged.take(net.road_offsets.numpy(), others.numpy())
    apart[net.neighbours[items], ragged.owners(offsets)] = 0
    return others, apart


def batches(nets: Sequence[HetSemNet], cities: Sequence[City], seed: int) -> Iterator[RoadBatch]:
    """Endless epochs of batches of random whole blocks, which hold both near and distant roads.

    A batch has a fixed size, so a step costs the same in any city.
    """
    random = np.random.default_rng(seed)
    blocks = [road_graph(city).blocks(_BLOCK_M) for city in cities]
    while True:
        epoch = [
            (city, roads)
            for city, block in enumerate(blocks)
            for roads in epoch_batches(block, random)
        ]
        for number in random.permutation(len(epoch)):
            city, roads = epoch[number]
            yield city, roads, subgraph(nets[city], roads)


def epoch_batches(block: Ints, random: np.random.Generator) -> list[Ints]:
    """The roads of each batch of one epoch."""
    order = np.argsort(random.permutation(block.max() + 1)[block], kind="stable")
    return [np.sort(roads) for roads in np.array_split(order, -(-len(order) // BATCH_ROADS))]


def subgraph(net: HetSemNet, roads: Ints) -> HetSemNet:
    """The subgraph of these roads (ascending), with all their context."""
    offsets, items = ragged.take(net.road_offsets.numpy(), roads)
    neighbours = net.neighbours.numpy()[items]
    index = np.searchsorted(roads, neighbours).clip(max=len(roads) - 1)
    kept = roads[index] == neighbours
    link_offsets, links = ragged.take(net.link_offsets.numpy(), roads)
    texts, link_text = np.unique(net.link_text.numpy()[links], return_inverse=True)
    return HetSemNet(
        net.attributes[roads],
        torch.from_numpy(ragged.offsets_from(kept)[offsets]),
        torch.from_numpy(index[kept]),
        net.texts[texts],
        torch.from_numpy(link_offsets),
        torch.from_numpy(link_text),
        net.link_decay[links],
    )


def write_network(folder: Path, weights: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write weights as safetensors and metadata as JSON, creating the folder if needed."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS_FILE).write_bytes(save(weights))
    (folder / _METADATA_FILE).write_text(json.dumps(metadata, indent=1), encoding="utf-8")


@contextmanager
def reading_network(folder: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yield what `write_network` wrote. An error inside the block is reported as damage."""
    try:
        metadata = json.loads((folder / _METADATA_FILE).read_text(encoding="utf-8"))
        yield load((folder / _WEIGHTS_FILE).read_bytes()), metadata
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ModelError(f"{folder} is missing or damaged. Restore it, or fit again.") from error
