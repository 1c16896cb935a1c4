"""Probing frozen embeddings for road class with an MLP: within a city, across cities, and by K."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.roads.labels import (
    SPLIT_KINDS,
    PieceSplit,
    check_scorable,
    class_scores,
    class_split,
    tagged_classes,
    transfer_pieces,
)
from waylore.roads.semantic.encoder import Encoder, seeded, train
from waylore.roads.semantic.gate import Gate, label_weights
from waylore.roads.semantic.inputs import Settings

_HIDDEN = 256
_BATCH = 256
_STEPS = 1000
_CHECK_EVERY = 50

Row: TypeAlias = dict[str, Any]


class MLPProbe(nn.Module):
    """Standardisation, one hidden layer, and a logit for each label."""

    def __init__(self, seen: Tensor, labels: int) -> None:
        super().__init__()
        self.mean = seen.mean(0)
        self.scale = 1 / (seen.std(0, correction=0) + 1e-2)
        self.hidden = nn.Linear(seen.shape[1], _HIDDEN)
        self.out = nn.Linear(_HIDDEN, labels)

    def forward(self, embeddings: Tensor) -> Tensor:
        logits: Tensor = self.out(self.hidden((embeddings - self.mean) * self.scale).relu())
        return logits

    @torch.no_grad()
    def score(self, embeddings: Floats, city: City, pieces: Ints) -> Row:
        """The `class_scores` on these pieces."""
        predicted = self(torch.from_numpy(embeddings[pieces])).argmax(1).numpy()
        return class_scores(city, pieces, predicted)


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
            for model, embed in models.items():
                row, embeddings = {"model": model, "samples": chosen.samples}, embed(city)
                probe = class_probe(embeddings, city, parts, seed)
                scores = probe.score(embeddings, city, parts.test)
                rows.append(row | {"split": kind, "city": None} | scores)
                for name, other in transfer_to.items():
                    check_scorable(name, other)
                    scores = probe.score(embed(other), other, transfer_pieces(city, other))
                    rows.append(row | {"split": "transfer", "city": name} | scores)
    return rows


def class_gate(encoder: Encoder, city: City, parts: PieceSplit, seed: int) -> Gate:
    """A gate that has seen the classes of the training roads only."""
    labels = pl.repeat(None, len(city.pieces), dtype=pl.Int64, eager=True)
    labels.scatter(parts.train, tagged_classes(city)[parts.train])
    return Gate.fit(encoder, [city], [labels], seed)


def class_probe(embeddings: Floats, city: City, parts: PieceSplit, seed: int) -> MLPProbe:
    """Train a probe on the training roads, and keep the weights with the best validation F1."""
    classes = tagged_classes(city)[parts.train]
    seen, labels = torch.from_numpy(embeddings[parts.train]), torch.from_numpy(classes)
    weights = label_weights(classes)
    with seeded(seed):
        probe = MLPProbe(seen, len(weights))
        draws = torch.randint(len(seen), [_STEPS, _BATCH])
    snapshots = []

    def losses() -> Iterator[Tensor]:
        for stage in torch.split(draws, _CHECK_EVERY):
            for rows in stage:
                yield functional.cross_entropy(probe(seen[rows]), labels[rows], weights)
            snapshots.append(copy.deepcopy(probe))

    train(probe, losses(), _STEPS, 1e-2, "Training the MLP")
    scores = {one: one.score(embeddings, city, parts.validation)["macro_f1"] for one in snapshots}
    return max(reversed(snapshots), key=scores.__getitem__)
