"""A gate that decides, for one task and road by road, which context a frozen encoder may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.roads.graph import road_graph
from waylore.roads.labels import NO_CLASS, tagged_classes
from waylore.roads.semantic import files
from waylore.roads.semantic.batches import Batch, batches
from waylore.roads.semantic.encoder import Encoder
from waylore.roads.semantic.gating import GateNetwork, TaskLoss
from waylore.roads.semantic.inputs import blocks, context
from waylore.roads.semantic.network import HetSemNet, link_shares
from waylore.roads.semantic.probe import label_weights
from waylore.roads.semantic.training import seeded, train

_RATE = 5e-3
_MOST_CLASSES = 1000
_MOST_KNOWN = 2048


@dataclass(frozen=True, eq=False)
class Gate:
    """Like its encoder, it holds nothing that is tied to a road or a place."""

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
            labels = [class_labels(tagged_classes(city)) for city in cities]
        targets, class_weights = _targets(cities, labels)
        nets = [encoder.net(city) for city in cities]
        halves = [_halves(city, target) for city, target in zip(cities, targets, strict=True)]
        with seeded(seed):
            network = GateNetwork(len(encoder.scales.columns), _known_texts(nets, targets))
            task = TaskLoss(network, encoder.settings.width, class_weights)

            def loss(batch: Batch) -> Tensor:
                target, half = (column[batch.city][batch.roads] for column in (targets, halves))
                value: Tensor = task(encoder.network, batch.net, target, half)
                return value

            dealt = (
                batch
                for batch in batches(nets, [blocks(city) for city in cities], seed)
                if targets[batch.city][batch.roads].isfinite().any()
            )
            for _ in train(task, loss, dealt, encoder.settings.steps, _RATE, "Training the gate"):
                pass
        return cls(encoder, network.requires_grad_(False))

    def embed(self, city: City) -> Floats:
        """The encoder's embeddings, from the admitted context only."""
        net = self.encoder.net(city)
        return np.asarray(self.encoder.network(net, self.network(net)).numpy())

    def weights(self, city: City) -> pl.DataFrame:
        """A row for each road and each of its context nodes, the weightiest of a road first.

        `piece` and `way_id` give the road; `source` (poi or land), `name`, `category`, `lon`, `lat`
        and `distance_m` the node. `gate` is how far it is admitted, from 0 to 1, and `weight` its
        share of the road's context mean, in which distance counts too.
        """
        net = self.encoder.net(city)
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
        files.write(folder, self.network.state_dict(), {})

    @classmethod
    def load(cls, folder: Path, encoder: Encoder) -> "Gate":
        with files.reading(folder) as (weights, _), seeded(0):
            network = GateNetwork(len(encoder.scales.columns), weights["known"])
            network.load_state_dict(weights)
        return cls(encoder, network.requires_grad_(False))


def class_labels(classes: Ints) -> pl.Series:
    """Class numbers as a gate's labels."""
    return pl.Series(classes).replace(NO_CLASS, None)


def _halves(city: City, target: Tensor) -> Tensor:
    """0 in the west and 1 in the east, with as many labelled roads in each."""
    east_m = torch.from_numpy(road_graph(city).east_m)
    return (east_m > east_m[target.isfinite()].median()).long()


def _known_texts(nets: Sequence[HetSemNet], targets: Sequence[Tensor]) -> Tensor:
    """The vectors of the texts most often found beside a labelled road."""
    counts = torch.cat(
        [
            torch.bincount(
                net.link_text[target.isfinite()[net.link_road]], minlength=len(net.texts)
            )
            for net, target in zip(nets, targets, strict=True)
        ]
    )
    commonest = counts.argsort(descending=True, stable=True)[:_MOST_KNOWN]
    return torch.cat([net.texts for net in nets])[commonest[counts[commonest] > 0]]


def _targets(
    cities: Sequence[City], labels: Sequence[pl.Series]
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Each city's targets for `TaskLoss`, and the weights of the classes if they are classes."""
    pieces = [len(city.pieces) for city in cities]
    if not cities or [len(column) for column in labels] != pieces:
        raise InputError(
            f"A gate needs a label or null for each piece of each city: {pieces} of them."
        )
    every = pl.concat(
        [pl.Series("label", column).to_frame() for column in labels], how="vertical_relaxed"
    ).to_series()
    if quantity := every.dtype.is_float():
        every = every.set(~every.is_finite(), None)
    if (kinds := every.drop_nulls().n_unique()) < 2:
        raise InputError("A gate needs roads with at least two different labels to learn from.")
    if quantity:
        numbers, class_weights = (every - every.mean()) / every.std(), None
    elif kinds > _MOST_CLASSES:
        raise InputError(
            f"The labels name {kinds:,} classes, and a gate takes up to {_MOST_CLASSES:,}. "
            "If they are a quantity, give them as floats."
        )
    else:
        numbers = every.rank("dense") - 1
        class_weights = label_weights(numbers.drop_nulls().to_numpy())
    return torch.tensor(numbers.cast(pl.Float32).to_numpy()).split_with_sizes(pieces), class_weights
