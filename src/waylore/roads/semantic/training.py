"""The training loop that the encoder and the gate share, and the encoder's loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore._core.display import progress
from waylore.roads.semantic.network import HetSemNet

B = TypeVar("B")

_NEGATIVES = 32
_PAIR_WIDTH = 64
_RECALL_WEIGHT = 3.0


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(
    module: nn.Module,
    loss: Callable[[B], Tensor],
    batches: Iterator[B],
    steps: int,
    rate: float,
    label: str,
) -> Iterator[int]:
    """Take AdamW steps on one cycle of the learning rate, yielding the count after each."""
    optimiser = torch.optim.AdamW(module.parameters(), rate, weight_decay=0.1, fused=True)
    warm = max(steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, 1 - step / steps)
    )
    with progress(label, steps) as advance:
        for step in range(1, steps + 1):
            optimiser.zero_grad()
            loss(next(batches)).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
            advance(1)
            yield step


class PairLoss(nn.Module):
    """Tell connected roads from unconnected ones, and recall each road's own attributes."""

    def __init__(self, attributes: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, _PAIR_WIDTH)
        self.bias = nn.Parameter(torch.zeros(1))
        self.recall = nn.Linear(width, attributes)

    def forward(self, embeddings: Tensor, net: HetSemNet) -> Tensor:
        points = self.project(embeddings) / _PAIR_WIDTH**0.25  # [R, P]
        roads, partners = connected_pairs(net)
        near = (points.index_select(0, roads) * points.index_select(0, partners)).sum(1)
        others, unconnected = unconnected_pairs(net)
        far = points @ points[others].T  # [R, negatives]
        positive = functional.softplus(-near - self.bias).sum() / max(len(near), 1)
        negative = (functional.softplus(far + self.bias) * unconnected).mean()
        recalled = functional.mse_loss(self.recall(embeddings), net.attributes)
        loss: Tensor = positive + negative + _RECALL_WEIGHT * recalled
        return loss


def connected_pairs(net: HetSemNet) -> tuple[Tensor, Tensor]:
    """Each road that has neighbours, and one of them at random."""
    degree = net.road_offsets.diff()
    roads = degree.nonzero()[:, 0]
    choice = torch.randint(2**31, [len(roads)]) % degree[roads]
    return roads, net.neighbours[net.road_offsets[roads] + choice]


def unconnected_pairs(net: HetSemNet) -> tuple[Tensor, Tensor]:
    """A few roads at random, and [R, few] whether each road is apart from each of them."""
    others = torch.randperm(len(net.attributes))[:_NEGATIVES]
    apart = torch.ones(len(net.attributes), len(others))
    apart[others, torch.arange(len(others))] = 0
    counts = net.road_offsets.diff()[others]
    column = torch.repeat_interleave(counts)
    items = (net.road_offsets[others] - counts.cumsum(0) + counts)[column]
    apart[net.neighbours[items + torch.arange(len(column))], column] = 0
    return others, apart
