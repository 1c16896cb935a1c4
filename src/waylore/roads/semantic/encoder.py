"""A SaRNSAGE trained without labels, which embeds the roads of any city."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from waylore._core.arrays import Floats
from waylore.city import City
from waylore.errors import InputError
from waylore.language.pretrained import full_name
from waylore.roads.semantic import files
from waylore.roads.semantic.batches import Batch, batches
from waylore.roads.semantic.inputs import Scales, blocks, build_net, fit_scales
from waylore.roads.semantic.network import HetSemNet, SaRNSAGE
from waylore.roads.semantic.settings import Settings
from waylore.roads.semantic.training import PairLoss, seeded, train

_RATE = 1e-2


@dataclass(frozen=True, eq=False)
class Encoder:
    """Holds nothing that is tied to a road or a place."""

    settings: Settings
    scales: Scales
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
        if not len(scales.witness):  # weights that never met any context must not be given some
            settings = replace(settings, samples=0)
        nets = [build_net(city, settings, scales) for city in cities]
        with seeded(seed):
            network = _network(settings, scales)
            dealt = batches(nets, [blocks(city) for city in cities], seed)
            pretrain(network, dealt, len(scales.columns), settings)
        return cls(settings, scales, network.requires_grad_(False))

    def net(self, city: City) -> HetSemNet:
        """A city as this encoder sees it."""
        return build_net(city, self.settings, self.scales)

    def embed(self, city: City) -> Floats:
        """A float32 row for each piece. Segment s is piece s >> 1."""
        return np.asarray(self.network(self.net(city)).numpy())

    def save(self, folder: Path) -> None:
        columns, *arrays = self.scales
        scales = dict(zip(Scales._fields[1:], map(torch.tensor, arrays), strict=True))
        facts = {"settings": asdict(self.settings), "attributes": columns}
        files.write(folder, self.network.state_dict() | scales, facts)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        with files.reading(folder) as (weights, facts), seeded(0):
            settings = Settings(**facts["settings"])
            arrays = (weights.pop(name).numpy() for name in Scales._fields[1:])
            scales = Scales(facts["attributes"], *arrays)
            network = _network(settings, scales)
            network.load_state_dict(weights)
        return cls(settings, scales, network.requires_grad_(False))


def pretrain(network: nn.Module, dealt: Iterator[Batch], inputs: int, settings: Settings) -> None:
    """Train, without labels, any network that takes a HetSemNet to embeddings."""
    pairs = PairLoss(inputs, settings.width)

    def loss(batch: Batch) -> Tensor:
        value: Tensor = pairs(network(batch.net), batch.net)
        return value

    both = nn.ModuleList([network, pairs])
    for _ in train(both, loss, dealt, settings.steps, _RATE, "Training road embeddings"):
        pass


def _network(settings: Settings, scales: Scales) -> SaRNSAGE:
    return SaRNSAGE(len(scales.columns), len(scales.text_mean), settings.width, settings.layers)
