"""The context gate, which selects for one task the context that each road's embedding may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.roads.graph import road_graph
from waylore.roads.labels import NO_CLASS, tagged_classes
from waylore.roads.semantic.encoder import (
    Encoder,
    batches,
    reading_network,
    seeded,
    train,
    write_network,
)
from waylore.roads.semantic.inputs import build_net, context
from waylore.roads.semantic.network import HetSemNet, link_shares

_KEY_WIDTH = 4
"""A wider gate overfits: it recognises single streets by their shops."""
_CLOSED_BELOW = 0.1
_CLOSED_COSINE, _OPEN_COSINE = 0.5, 0.8
"""The gate opens as a text's cosine to the nearest training text rises over this range."""
_TEXT_BATCH = 8192
_HIDDEN = 64
_SPARSITY_PENALTY = 0.4
_NOISE = 0.5
"""Without it a head amplifies what an all but closed gate lets through the linear shortcut."""

_RATE = 5e-3
_MAX_CLASSES = 1000
_MAX_KNOWN_TEXTS = 2048


class GateNetwork(nn.Module):
    """How far to admit each link, from the road's attributes, the text and the distance."""

    known: Tensor

    def __init__(self, attributes: int, known: Tensor) -> None:
        """`known` [texts, D] holds the vectors of the texts seen in training."""
        super().__init__()
        self.register_buffer("known", functional.normalize(known))
        self.query = nn.Linear(attributes, _KEY_WIDTH)
        self.key = nn.Linear(known.shape[1], _KEY_WIDTH + 1)
        self.nearness = nn.Parameter(torch.zeros(1))
        for weight in self.key.parameters():
            nn.init.zeros_(weight)

    def raw_gate(self, net: HetSemNet) -> Tensor:
        """[L], from 0 to 1. The divisors make the gate learn more slowly than the heads."""
        key = self.key(net.texts / 10).index_select(0, net.link_text)  # [L, 1 + key width]
        query = self.query(net.attributes / 6).index_select(0, net.link_road)  # [L, key width]
        affinity = (query * key[:, 1:]).sum(1)
        return torch.sigmoid(key[:, 0] + affinity + self.nearness * net.link_decay)

    def forward(self, net: HetSemNet) -> Tensor:
        """[L], from 0 to 1. Texts unlike all of those seen in training get 0."""
        if not len(self.known):
            return torch.zeros(len(net.link_text))
        parts = torch.split(functional.normalize(net.texts), _TEXT_BATCH)
        cosine = torch.cat([(part @ self.known.T).amax(1) for part in parts])  # [T]
        openness = ((cosine - _CLOSED_COSINE) / (_OPEN_COSINE - _CLOSED_COSINE)).clamp(0, 1)
        return _thresholded(self.raw_gate(net)) * openness[net.link_text]


class _GateLoss(nn.Module):
    """The task's loss, with a temporary head for each half of the map, and a sparsity penalty.

    Each head learns from its own half, and the gate from each head's loss on the other half. So
    only context that generalises to other streets outweighs the penalty.
    """

    def __init__(self, gate: GateNetwork, width: int, class_weights: Tensor | None) -> None:
        super().__init__()
        self.gate, self.class_weights = gate, class_weights
        outputs = 1 if class_weights is None else len(class_weights)
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, outputs),
            )
            for _ in range(2)
        )

    def forward(self, encoder: Encoder, net: HetSemNet, targets: Tensor, half: Tensor) -> Tensor:
        """`targets` [R] are class numbers or standardised quantities, NaN where unknown."""
        raw_gate, labelled = self.gate.raw_gate(net), targets.isfinite()
        admitted = _thresholded(raw_gate)
        if encoder.surroundings is None:
            embeddings = encoder.network(net, admitted)
        else:
            net = encoder.surroundings.with_own_context(net, admitted)
            embeddings = encoder.network(net, admitted)
            embeddings = embeddings + _NOISE * torch.randn_like(embeddings)
        # The penalty is per text. Per link, it would close common texts and leave rare ones open.
        links = torch.bincount(net.link_text)[net.link_text]
        loss = _SPARSITY_PENALTY * (raw_gate / links).sum() / max(len(net.texts), 1)
        for side in sorted(set(half[labelled].tolist())):
            rows = labelled & (half == side)
            own, other = self.heads[side], self.heads[1 - side]
            fixed = {name: weight.detach() for name, weight in other.named_parameters()}
            side_embeddings = embeddings[rows]
            outputs = torch.cat(
                [own(side_embeddings.detach()), functional_call(other, fixed, side_embeddings)]
            )
            error = self._error(outputs, targets[rows].repeat(2))
            loss += 2 * error * len(side_embeddings) / labelled.sum()
        return loss

    def _error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.class_weights is None:
            return functional.smooth_l1_loss(outputs[:, 0], targets)
        return functional.cross_entropy(outputs, targets.long(), self.class_weights)


def _thresholded(raw_gate: Tensor) -> Tensor:
    """Exactly 0 below a threshold, since a downstream model could amplify a small leak."""
    return ((raw_gate - _CLOSED_BELOW) / (1 - _CLOSED_BELOW)).clamp(min=0)


@dataclass(frozen=True, eq=False)
class Gate:
    """A gate and its frozen encoder. No weight belongs to a road, so it applies to any city."""

    encoder: Encoder
    network: GateNetwork

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        cities: Sequence[City],
        labels: Sequence[pl.Series] | None = None,
        seed: int = 0,
    ) -> "Gate":
        """Train for a task: road class, or `labels`, a value or null for each piece of each city.

        Floats are a quantity, such as a traffic count. Anything else names classes.
        """
        if labels is None:
            labels = [pl.Series(tagged_classes(city)).replace(NO_CLASS, None) for city in cities]
        targets, class_weights = _targets(cities, labels)
        nets, steps = [_training_net(encoder, city) for city in cities], encoder.settings.steps
        halves = [_halves(city, target) for city, target in zip(cities, targets, strict=True)]
        with seeded(seed):
            network = GateNetwork(len(encoder.scales.columns), _known_texts(nets, targets))
            task = _GateLoss(network, encoder.settings.width, class_weights)
            losses = (
                task(encoder, net, targets[city][roads], halves[city][roads])
                for city, roads, net in batches(nets, cities, seed)
                if targets[city][roads].isfinite().any()
            )
            train(task, islice(losses, steps), steps, _RATE, "Training the gate")
        return cls(encoder, network.requires_grad_(False))

    def embed(self, city: City) -> Floats:
        """The encoder's embeddings, from the admitted context only."""
        net = build_net(city, self.encoder.settings, self.encoder.scales)
        admitted = self.network(net)
        net = self.encoder.surrounded(city, net, admitted)
        return np.asarray(self.encoder.network(net, admitted).numpy())

    def weights(self, city: City) -> pl.DataFrame:
        """A row for each road and each of its context nodes, by road and descending weight.

        `piece` and `way_id` give the road; `source` (poi or land), `name`, `category`, `lon`, `lat`
        and `distance_m` the node. `gate` is how far it is admitted, from 0 to 1, and `weight` its
        share of the road's context mean, in which distance counts too.
        """
        net = build_net(city, self.encoder.settings, self.encoder.scales)
        nodes, links = context(city, self.encoder.settings)
        admitted, piece = self.network(net), ragged.owners(links.offsets)
        weight = link_shares(net, admitted).numpy()
        order = np.lexsort((-weight, piece))
        roads = pl.DataFrame({"piece": piece, "way_id": city.way_ids[2 * piece]})
        return roads.hstack(nodes.drop("text")[links.node[order]]).with_columns(
            distance_m=links.distance_m[order], gate=admitted.numpy()[order], weight=weight[order]
        )

    def save(self, folder: Path) -> None:
        """Write the gate without its encoder."""
        write_network(folder, self.network.state_dict(), {})

    @classmethod
    def load(cls, folder: Path, encoder: Encoder) -> "Gate":
        with reading_network(folder) as (weights, _), seeded(0):
            network = GateNetwork(len(encoder.scales.columns), weights["known"])
            network.load_state_dict(weights)
        return cls(encoder, network.requires_grad_(False))


def label_weights(labels: Ints) -> Tensor:
    """Inverse square-root frequency: macro-F1 counts rare classes, but also their false alarms."""
    return torch.from_numpy(np.bincount(labels).clip(min=1) ** -0.5).float()


def _training_net(encoder: Encoder, city: City) -> HetSemNet:
    """With no context in the surroundings, where it would pass the gate while that learns."""
    net = build_net(city, encoder.settings, encoder.scales)
    return encoder.surrounded(city, net, torch.zeros_like(net.link_decay))


def _halves(city: City, target: Tensor) -> Tensor:
    """0 in the west and 1 in the east, with as many labelled roads in each."""
    east_m = torch.from_numpy(road_graph(city).east_m)
    return (east_m > east_m[target.isfinite()].median()).long()


def _known_texts(nets: Sequence[HetSemNet], targets: Sequence[Tensor]) -> Tensor:
    """The vectors of the texts most often found beside a labelled road."""
    counts = []
    for net, target in zip(nets, targets, strict=True):
        beside = net.link_text[target.isfinite()[net.link_road]]
        counts.append(torch.bincount(beside, minlength=len(net.texts)))
    ranked, order = torch.cat(counts).sort(descending=True, stable=True)
    return torch.cat([net.texts for net in nets])[order[ranked > 0][:_MAX_KNOWN_TEXTS]]


def _targets(
    cities: Sequence[City], labels: Sequence[pl.Series]
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Each city's targets for `_GateLoss`, and the weights of the classes if they are classes."""
    pieces = [len(city.pieces) for city in cities]
    if not cities or [len(column) for column in labels] != pieces:
        raise InputError(
            f"A gate needs a label or null for each piece of each city: {pieces} of them."
        )
    frames = [pl.Series("label", column).to_frame() for column in labels]
    every = pl.concat(frames, how="vertical_relaxed").to_series()
    if quantity := every.dtype.is_float():
        every = every.set(~every.is_finite(), None)
    if (kinds := every.drop_nulls().n_unique()) < 2:
        raise InputError("A gate needs roads with at least two different labels to learn from.")
    if quantity:
        numbers, class_weights = (every - every.mean()) / every.std(), None
    elif kinds > _MAX_CLASSES:
        raise InputError(
            f"The labels name {kinds:,} classes, and a gate takes up to {_MAX_CLASSES:,}. "
            "If they are a quantity, give them as floats."
        )
    else:
        numbers = every.rank("dense") - 1
        class_weights = label_weights(numbers.drop_nulls().to_numpy())
    return torch.tensor(numbers.cast(pl.Float32).to_numpy()).split_with_sizes(pieces), class_weights
