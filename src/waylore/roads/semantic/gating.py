"""The gate's network, and the loss that fits it to a task through a frozen encoder."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from waylore.roads.semantic.network import HetSemNet, SaRNSAGE

_KEY_WIDTH = 4
"""A wider gate learns to know single streets by their shops, and that holds nowhere else."""
_SHUT_BELOW = 0.1
_STRANGE, _FAMILIAR = 0.5, 0.8
"""Cosines to the nearest known text between which a gate goes from shut to free."""
_TEXTS_AT_ONCE = 8192
_HIDDEN = 64
_TOLL = 0.4


class GateNetwork(nn.Module):
    """How far to admit each link, from the road's attributes, the text and the distance."""

    known: Tensor

    def __init__(self, attributes: int, known: Tensor) -> None:
        """`known` [texts, D] is the context on which the task is learned."""
        super().__init__()
        self.register_buffer("known", functional.normalize(known))
        self.query = nn.Linear(attributes, _KEY_WIDTH)
        self.key = nn.Linear(known.shape[1], _KEY_WIDTH + 1)
        self.nearness = nn.Parameter(torch.zeros(1))
        for weight in self.key.parameters():
            nn.init.zeros_(weight)

    def leaning(self, net: HetSemNet) -> Tensor:
        """[L], from 0 to 1. The divisors slow the gate's learning to let the heads keep ahead."""
        key = self.key(net.texts / 10).index_select(0, net.link_text)  # [L, 1 + key width]
        query = self.query(net.attributes / 6).index_select(0, net.link_road)  # [L, key width]
        suits_road = (query * key[:, 1:]).sum(1)
        return torch.sigmoid(key[:, 0] + suits_road + self.nearness * net.link_decay)

    def forward(self, net: HetSemNet) -> Tensor:
        """[L], from 0 to 1. The task says nothing of a text unlike all it met, so that is shut."""
        if not len(self.known):
            return torch.zeros(len(net.link_text))
        parts = torch.split(functional.normalize(net.texts), _TEXTS_AT_ONCE)
        likeness = torch.cat([(part @ self.known.T).amax(1) for part in parts])  # [T]
        familiar = ((likeness - _STRANGE) / (_FAMILIAR - _STRANGE)).clamp(0, 1)
        return _opening(self.leaning(net)) * familiar[net.link_text]


class TaskLoss(nn.Module):
    """A gate, and a throwaway head for each half of the map.

    Each head learns from its own half, and the gate from how each does on the other. So only
    context that carries over to other streets is worth its toll.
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

    def forward(self, encoder: SaRNSAGE, net: HetSemNet, targets: Tensor, half: Tensor) -> Tensor:
        """`targets` [R] are class numbers or standardised quantities, NaN where unknown."""
        leaning, labelled = self.gate.leaning(net), targets.isfinite()
        embeddings = encoder(net, _opening(leaning))
        # Each text pays alike. By the link, the common ones would be shut and the rare left open.
        links = torch.bincount(net.link_text)[net.link_text]
        loss = _TOLL * (leaning / links).sum() / max(len(net.texts), 1)
        for side in sorted(set(half[labelled].tolist())):
            rows = labelled & (half == side)
            own, other = self.heads[side], self.heads[1 - side]
            fixed = {name: weight.detach() for name, weight in other.named_parameters()}
            mine = embeddings[rows]
            answers = torch.cat([own(mine.detach()), functional_call(other, fixed, mine)])
            loss += 2 * self._error(answers, targets[rows].repeat(2)) * len(mine) / labelled.sum()
        return loss

    def _error(self, answers: Tensor, targets: Tensor) -> Tensor:
        if self.class_weights is None:
            return functional.smooth_l1_loss(answers[:, 0], targets)
        return functional.cross_entropy(answers, targets.long(), self.class_weights)


def _opening(leaning: Tensor) -> Tensor:
    """Exactly 0 for a slight leaning: a later model could magnify a trickle of context."""
    return ((leaning - _SHUT_BELOW) / (1 - _SHUT_BELOW)).clamp(min=0)
