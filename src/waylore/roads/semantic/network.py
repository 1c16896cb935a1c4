"""SaRNSAGE: a road's embedding from its attributes, its neighbours and its context.

Shapes: R roads, T distinct texts, L road-to-context links, A attributes, S surroundings,
D text width, W width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class HetSemNet(NamedTuple):
    """Roads and context nodes. Nodes with the same text share a vector, so links point to texts."""

    attributes: Tensor  # [R, A]
    road_offsets: Tensor  # [R + 1] into neighbours
    neighbours: Tensor  # roads; symmetric
    texts: Tensor  # [T, D]
    link_offsets: Tensor  # [R + 1] into the links
    link_text: Tensor  # [L]
    link_decay: Tensor  # [L], 1 at the roadside and falling with distance
    street: Tensor  # [R], the number of each road's street
    surroundings: Tensor  # [R, S]; S is 0 with the paper's objective

    @property
    def link_road(self) -> Tensor:
        return torch.repeat_interleave(self.link_offsets.diff(), output_size=len(self.link_text))

    @property
    def inputs(self) -> Tensor:
        """[R, A + S]."""
        return torch.cat([self.attributes, self.surroundings], 1)

    def to(self, device: torch.device) -> "HetSemNet":
        return HetSemNet(*(tensor.to(device) for tensor in self))


def row_sums(table: Tensor, items: Tensor, offsets: Tensor, weight: Tensor | None = None) -> Tensor:
    """The weighted sum of `table[items]` over each ragged row, without gathering the items."""
    return functional.embedding_bag(
        items, table, offsets, mode="sum", per_sample_weights=weight, include_last_offset=True
    )


class _NeighbourSum(torch.autograd.Function):
    """The adjacency is symmetric, so the gradient is the same sum again and needs no scatter."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, neighbours: Tensor, offsets: Tensor) -> Tensor:
        ctx.adjacency = neighbours, offsets
        return row_sums(state.detach(), neighbours, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return row_sums(gradient.contiguous(), *ctx.adjacency), None, None


def _neighbour_mean(state: Tensor, net: HetSemNet) -> Tensor:
    """The mean of `state` [R, any] over each road's neighbours; zero where it has none."""
    total: Tensor = _NeighbourSum.apply(state, net.neighbours, net.road_offsets)  # type: ignore[no-untyped-call]
    return total / net.road_offsets.diff().clamp(min=1)[:, None]


def link_shares(net: HetSemNet, admitted: Tensor | None = None) -> Tensor:
    """Each link's share [L] of its road's context mean, given how far each is `admitted` (0 to 1).

    Every mean includes an empty context of weight 1. Without it a lone POI would count in full at
    any distance, and a gate could not exclude all of a road's context.
    """
    weight = net.link_decay if admitted is None else net.link_decay * admitted
    road = net.link_road
    total = weight.new_ones(len(net.attributes)).index_add(0, road, weight)
    return weight / total.index_select(0, road)


class _SageLayer(nn.Module):
    """One update from [the road, its neighbours' mean, the context mean, the raw context mean].

    A linear map of a concatenation is a sum of maps of its parts, and commutes with a mean. So the
    two context parts are mapped once for each distinct text, and averaged together afterwards.
    """

    def __init__(self, inputs: int, text_width: int, width: int) -> None:
        super().__init__()
        self.message = nn.Linear(text_width, width)
        self.from_self = nn.Linear(inputs, width)
        self.from_roads = nn.Linear(inputs, width, bias=False)
        self.from_context = nn.Linear(width, width, bias=False)
        self.from_raw = nn.Linear(text_width, width, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, state: Tensor, net: HetSemNet, shares: Tensor) -> Tensor:
        by_text = self.from_context(self.message(net.texts).relu()) + self.from_raw(net.texts)
        context = row_sums(by_text, net.link_text, net.link_offsets, shares)  # [R, W]
        roads = self.from_roads(_neighbour_mean(state, net))  # [R, W]
        return torch.relu(self.norm(self.from_self(state) + roads + context))


class SaRNSAGE(nn.Module):
    """Layers with residual connections, so that a road's own attributes are not averaged away."""

    def __init__(self, inputs: int, text_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _SageLayer(width if depth else inputs, text_width, width) for depth in range(layers)
        )

    def forward(self, net: HetSemNet, admitted: Tensor | None = None) -> Tensor:
        """Embeddings [R, W]."""
        shares = link_shares(net, admitted)
        first, *rest = self.layers
        state: Tensor = first(net.inputs, net, shares)
        for layer in rest:
            state = state + layer(state, net, shares)
        return state


class ShortcutSaRNSAGE(SaRNSAGE):
    """A linear map of the inputs, to which SaRNSAGE adds a correction that starts at zero.

    SaRNSAGE's norms and ReLUs lose detail of the inputs that a later task may need.
    """

    def __init__(self, inputs: int, text_width: int, width: int, layers: int) -> None:
        super().__init__(inputs, text_width, width, layers)
        self.shortcut = nn.Linear(inputs, width, bias=False)
        self.correction = nn.Linear(width, width)
        nn.init.orthogonal_(self.shortcut.weight)
        nn.init.zeros_(self.correction.weight)

    def forward(self, net: HetSemNet, admitted: Tensor | None = None) -> Tensor:
        state: Tensor = self.correction(super().forward(net, admitted)) + self.shortcut(net.inputs)
        return state
