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

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore.city import City
from waylore.errors import InputError, ModelError
from waylore.language.pretrained import full_name
from waylore.roads.graph import road_graph
from waylore.roads.semantic.inputs import InputScales, Settings, build_net, fit_scales
from waylore.roads.semantic.network import HetSemNet, SaRNSAGE, ShortcutSaRNSAGE
from waylore.roads.semantic.objectives import LOSSES
from waylore.roads.semantic.surroundings import Surroundings

_RATE = 1e-2
_SCALE_KEYS = ("mean", "scale", "text_mean", "witness")
"""The keys under which the arrays of `InputScales` are saved."""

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
    surroundings: Surroundings | None
    """None with the paper's objective."""
    network: SaRNSAGE

    @classmethod
    def fit(
        cls, cities: Sequence[City], settings: Settings | None = None, seed: int = 0
    ) -> "Encoder":
        """Train on the roads of these cities. Without a GPU, a seed gives the same encoder."""
        if not cities:
            raise InputError("Road embeddings need at least one map to train on.")
        settings = settings or Settings()
        settings = replace(settings, text_model=full_name(settings.text_model))
        scales = fit_scales(cities, settings)
        if not len(scales.check_vector):  # no context was seen, so its weights will stay untrained
            settings = replace(settings, samples=0)
        nets, surroundings = [build_net(city, settings, scales) for city in cities], None
        if settings.objective == "context":
            surroundings, nets = Surroundings.fit(cities, nets, scales.columns)
        with seeded(seed):
            network = _network(settings, scales, surroundings)
            pretrain(
                network, batches(nets, cities, seed), _input_width(scales, surroundings), settings
            )
        return cls(settings, scales, surroundings, network.requires_grad_(False))

    def net(self, city: City) -> HetSemNet:
        """A city's input graph, standardised as in training."""
        return self.surrounded(city, build_net(city, self.settings, self.scales))

    def surrounded(self, city: City, net: HetSemNet, admitted: Tensor | None = None) -> HetSemNet:
        """The result of `build_net`, with the surroundings that the network takes."""
        if self.surroundings is None:
            return net
        return self.surroundings.added(city, net, self.scales.columns, admitted)

    def embed(self, city: City) -> Floats:
        """A float32 row for each piece. Segment s is piece s >> 1."""
        return np.asarray(self.network(self.net(city)).numpy())

    def save(self, folder: Path) -> None:
        columns, *arrays = self.scales
        scales = dict(zip(_SCALE_KEYS, map(torch.tensor, arrays), strict=True))
        if self.surroundings is not None:
            scales |= {key: torch.tensor(one) for key, one in self.surroundings._asdict().items()}
        metadata = {"settings": asdict(self.settings), "attributes": columns}
        write_network(folder, self.network.state_dict() | scales, metadata)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        with reading_network(folder) as (weights, metadata), seeded(0):
            settings = Settings(**{"objective": "paper"} | metadata["settings"])  # for format 1
            arrays = (weights.pop(name).numpy() for name in _SCALE_KEYS)
            scales = InputScales(metadata["attributes"], *arrays)
            surroundings = None
            if settings.objective == "context":
                surroundings = Surroundings(*(weights.pop(k).numpy() for k in Surroundings._fields))
            network = _network(settings, scales, surroundings)
            network.load_state_dict(weights)
        return cls(settings, scales, surroundings, network.requires_grad_(False))


def pretrain(
    network: nn.Module, loader: Iterator[RoadBatch], inputs: int, settings: Settings
) -> None:
    """Train, without labels, any network that takes a HetSemNet to embeddings.

    It trains on a CUDA GPU if there is one, a batch at a time, and is left in main memory.
    """
    criterion = LOSSES[settings.objective](inputs, settings.width)
    losses = (criterion(network, net) for _, _, net in islice(loader, settings.steps))
    both = nn.ModuleList([network, criterion]).to("cuda" if torch.cuda.is_available() else "cpu")
    train(both, losses, settings.steps, _RATE, "Training road embeddings")
    both.cpu()


def _input_width(scales: InputScales, surroundings: Surroundings | None) -> int:
    return len(scales.columns) + (len(surroundings.surroundings_mean) if surroundings else 0)


def _network(
    settings: Settings, scales: InputScales, surroundings: Surroundings | None
) -> SaRNSAGE:
    kind = SaRNSAGE if surroundings is None else ShortcutSaRNSAGE
    inputs = _input_width(scales, surroundings)
    return kind(inputs, len(scales.text_mean), settings.width, settings.layers)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # a GPU's generator is never drawn from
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
        net.street[roads],
        net.surroundings[roads],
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
