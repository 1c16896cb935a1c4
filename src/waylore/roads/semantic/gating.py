"""The gate's network, and the loss that fits it to a task through a frozen encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore.roads.semantic.network import HetSemNet, SaRNSAGE, neighbour_mean

_KEY_WIDTH = 16
_HIDDEN = 64
_TOLL = 0.05


class GateNetwork(nn.Module):
    """How far to admit each link, from the road's attributes, the text and the distance."""

    def __init__(self, attributes: int, text_width: int) -> None:
        super().__init__()
        self.query = _mlp(2 * attributes, _KEY_WIDTH)
        self.key = _mlp(text_width, _KEY_WIDTH + 2)

    def forward(self, net: HetSemNet) -> Tensor:
        """[L], from 0 to 1."""
        road = torch.cat([net.attributes, neighbour_mean(net.attributes, net)], 1)
        query = self.query(road).index_select(0, net.link_road)  # [L, key width]
        key = self.key(net.texts).index_select(0, net.link_text)  # [L, key width + 2]
        suits_road = (query * key[:, 2:]).sum(1) / _KEY_WIDTH**0.5
        return torch.sigmoid(key[:, 0] + key[:, 1] * net.link_decay + suits_road)


class TaskLoss(nn.Module):
    """A gate and a throwaway head. Admission pays a toll, so context must earn its place."""

    def __init__(self, gate: GateNetwork, width: int, class_weights: Tensor | None) -> None:
        super().__init__()
        self.gate, self.class_weights = gate, class_weights
        outputs = 1 if class_weights is None else len(class_weights)
        self.head = nn.Sequential(nn.LayerNorm(width), _mlp(width, outputs))

    def forward(self, encoder: SaRNSAGE, net: HetSemNet, targets: Tensor) -> Tensor:
        """`targets` [R] are class numbers or standardised quantities; NaN where unknown."""
        admitted = self.gate(net)
        known = targets.isfinite()
        answers = self.head(encoder(net, admitted)[known])
        if self.class_weights is None:
            error = functional.smooth_l1_loss(answers[:, 0], targets[known])
        else:
            error = functional.cross_entropy(answers, targets[known].long(), self.class_weights)
        loss: Tensor = error + _TOLL * admitted.sum() / max(len(admitted), 1)
        return loss


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, outputs))
