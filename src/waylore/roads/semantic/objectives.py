"""The two losses by which an encoder learns without labels.

Each takes a batch in main memory, and draws its random numbers there, whatever the device.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore._core import ragged
from waylore.roads.semantic.network import HetSemNet

_NEGATIVES = 32
_PAIR_WIDTH = 64
_RECONSTRUCTION_WEIGHT = 3.0

_HIDDEN_SHARE = 0.15


class ContextLoss(nn.Module):
    """Hide the attributes of some streets and the surroundings of others, and reconstruct all.

    Whole streets are hidden, since the next piece of a street would give a road's attributes away.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.reconstruct = nn.Linear(width, inputs)

    def forward(self, network: nn.Module, batch: HetSemNet) -> Tensor:
        device = self.reconstruct.weight.device
        net = batch.to(device)
        shown = {
            part: getattr(net, part) * ~_hidden_roads(batch).to(device)[:, None]
            for part in ("attributes", "surroundings")
        }
        embeddings = network(net._replace(**shown))
        return functional.mse_loss(self.reconstruct(embeddings), net.inputs)


class PairLoss(nn.Module):
    """The paper's link prediction between roads, plus reconstruction of each road's inputs."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, _PAIR_WIDTH)
        self.bias = nn.Parameter(torch.zeros(1))
        self.reconstruct = nn.Linear(width, inputs)

    def forward(self, network: nn.Module, batch: HetSemNet) -> Tensor:
        device = self.reconstruct.weight.device
        pairs, net = (*connected_pairs(batch), *unconnected_pairs(batch)), batch.to(device)
        roads, partners, others, unconnected = (one.to(device) for one in pairs)
        embeddings = network(net)
        points = self.project(embeddings) / _PAIR_WIDTH**0.25  # [R, P]
        near = (points.index_select(0, roads) * points.index_select(0, partners)).sum(1)
        far = points @ points[others].T  # [R, negatives]
        positive = functional.softplus(-near - self.bias).sum() / max(len(near), 1)
        negative = (functional.softplus(far + self.bias) * unconnected).mean()
        reconstruction = functional.mse_loss(self.reconstruct(embeddings), net.inputs)
        return positive + negative + _RECONSTRUCTION_WEIGHT * reconstruction


LOSSES = {"context": ContextLoss, "paper": PairLoss}


def _hidden_roads(net: HetSemNet) -> Tensor:
    """A mask [R] of the roads of some streets, drawn at random."""
    streets, street = torch.unique(net.street, return_inverse=True)
    hidden: Tensor = (torch.rand(len(streets)) < _HIDDEN_SHARE)[street]
    return hidden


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
