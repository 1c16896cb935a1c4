"""The small MLP that reads labels from frozen embeddings."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore._core.arrays import Ints
from waylore.roads.semantic.training import train
from waylore.roads.splits import macro_f1

_HIDDEN = 256
_BATCH = 256
_STEPS = 1000
_CHECKS = 20


class Examples(NamedTuple):
    """Rows of embeddings, and their labels as numbers from 0."""

    rows: Ints
    labels: Ints


class Probe(nn.Module):
    """Standardisation, one hidden layer, and a logit for each label."""

    mean: Tensor
    scale: Tensor

    def __init__(self, seen: Tensor, labels: int) -> None:
        super().__init__()
        self.register_buffer("mean", seen.mean(0))
        self.register_buffer("scale", 1 / (seen.std(0, correction=0) + 1e-2))
        self.hidden = nn.Linear(seen.shape[1], _HIDDEN)
        self.out = nn.Linear(_HIDDEN, labels)

    def forward(self, embeddings: Tensor) -> Tensor:
        hidden = self.hidden((embeddings - self.mean) * self.scale).relu()
        logits: Tensor = self.out(hidden)
        return logits

    @torch.no_grad()
    def predict(self, embeddings: Tensor) -> Ints:
        return np.asarray(self(embeddings).argmax(1).numpy())


def label_weights(labels: Ints) -> Tensor:
    """Half way to equal classes: macro-F1 counts rare ones in full, but also their false alarms."""
    return torch.from_numpy(np.bincount(labels).clip(min=1) ** -0.5).float()


def fit_probe(embeddings: Tensor, known: Examples, validation: Examples) -> Probe:
    """Train on torch's global random state, and keep the weights with the best validation F1."""
    seen, labels = embeddings[known.rows], torch.from_numpy(known.labels)
    weights = label_weights(known.labels)
    probe = Probe(seen, len(weights))

    def loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(probe(seen[rows]), labels[rows], weights)

    draws = iter(torch.randint(len(seen), [_STEPS, _BATCH]))
    best, best_score = probe, -1.0
    for step in train(probe, loss, draws, _STEPS, 1e-2, "Training the MLP"):
        if step % (_STEPS // _CHECKS) == 0:
            predicted = probe.predict(embeddings[validation.rows])
            if (score := macro_f1(validation.labels, predicted)) >= best_score:
                best, best_score = copy.deepcopy(probe), score
    return best
