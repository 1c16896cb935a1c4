"""Probing frozen embeddings for road class with an MLP: within a city, across cities, and by K."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.roads.graph import road_graph
from waylore.roads.labels import (
    NO_CLASS,
    SPLIT_KINDS,
    PieceSplit,
    SplitKind,
    check_scorable,
    label_scores,
    macro_f1,
    scored_pieces,
    split,
    tagged_classes,
)
from waylore.roads.semantic.encoder import Encoder, seeded, train
from waylore.roads.semantic.gate import Gate, class_labels, label_weights
from waylore.roads.semantic.inputs import Settings

_HIDDEN = 256
_BATCH = 256
_STEPS = 1000
_CHECKS = 20

Row: TypeAlias = dict[str, Any]


class MLPProbe(nn.Module):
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


def evaluate_encoder(
    city: City,
    others: Mapping[str, City] | None = None,
    settings: Settings | None = None,
    seed: int = 0,
    samples: Sequence[int] = (),
) -> list[Row]:
    """Train on `city`, and score its test roads and all the roads of `others`.

    Each row has `model` (sarnsage or gated), `samples` (K), `split` (random, blocks or transfer),
    `city` (a key of `others`, else None), `pieces`, `macro_f1` and `accuracy`. Each further K in
    `samples` trains an encoder of its own, which is scored within the city.
    """
    settings = settings or Settings()
    sweep = [replace(settings, samples=k) for k in dict.fromkeys([settings.samples, *samples])]
    splits = {kind: class_split(city, kind, seed) for kind in SPLIT_KINDS}
    rows = []
    for chosen in sweep:
        encoder = Encoder.fit([city], chosen, seed)
        main = chosen is sweep[0]
        for kind, parts in splits.items():
            models = {"sarnsage": encoder.embed}
            if main and encoder.settings.samples:
                models["gated"] = class_gate(encoder, city, parts, seed).embed
            transfer_to = (others or {}) if main and kind == "blocks" else {}
            rows += [
                {"model": model, "samples": chosen.samples, "split": kind, **row}
                for model, embed in models.items()
                for row in _frozen_scores(embed, city, parts, transfer_to, seed)
            ]
    return rows


def class_split(city: City, kind: SplitKind, seed: int) -> PieceSplit:
    """The scored pieces, split 7:2:1."""
    parts = split(road_graph(city), scored_pieces(city), kind, seed)
    if not all(map(len, parts)):
        raise InputError(
            f"The map has too few classed roads, or too small an area, for a {kind} split 7:2:1. "
            "Give a larger extract."
        )
    return parts


def class_gate(encoder: Encoder, city: City, parts: PieceSplit, seed: int) -> Gate:
    """A gate that has seen the classes of the training roads only."""
    labels = np.full(len(city.pieces), NO_CLASS)
    labels[parts.train] = tagged_classes(city)[parts.train]
    return Gate.fit(encoder, [city], [class_labels(labels)], seed)


def class_probe(embeddings: Floats, city: City, parts: PieceSplit, seed: int) -> MLPProbe:
    """Train a probe on the training roads, and keep the weights with the best validation F1."""
    classes, vectors = tagged_classes(city), torch.from_numpy(embeddings)
    seen, labels = vectors[parts.train], torch.from_numpy(classes[parts.train])
    weights = label_weights(classes[parts.train])
    with seeded(seed):
        probe = MLPProbe(seen, len(weights))
        draws = iter(torch.randint(len(seen), [_STEPS, _BATCH]))

    def loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(probe(seen[rows]), labels[rows], weights)

    best, best_score = probe, -1.0

    def validate(step: int) -> None:
        nonlocal best, best_score
        if step % (_STEPS // _CHECKS) == 0:
            predicted = probe.predict(vectors[parts.validation])
            if (score := macro_f1(classes[parts.validation], predicted)) >= best_score:
                best, best_score = copy.deepcopy(probe), score

    train(probe, loss, draws, _STEPS, 1e-2, "Training the MLP", validate)
    return best


def _frozen_scores(
    embed: Callable[[City], Floats],
    city: City,
    parts: PieceSplit,
    others: Mapping[str, City],
    seed: int,
) -> Iterator[Row]:
    """The scores of one MLP on the test roads, and then in each other city."""
    embeddings = embed(city)
    probe = class_probe(embeddings, city, parts, seed)
    yield {"city": None, **class_scores(probe, embeddings, city, parts.test)}
    for name, other in others.items():
        check_scorable(name, other)
        scores = class_scores(probe, embed(other), other, scored_pieces(other))
        yield {"split": "transfer", "city": name, **scores}


def class_scores(probe: MLPProbe, embeddings: Floats, city: City, pieces: Ints) -> Row:
    """The probe's `label_scores` on these pieces."""
    predicted = probe.predict(torch.from_numpy(embeddings[pieces]))
    return label_scores(tagged_classes(city)[pieces], predicted)
