"""Road class from frozen embeddings and a small MLP: within a city, across cities, and by K."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.roads.graph import road_graph
from waylore.roads.labels import NO_CLASS, scored_pieces, tagged_classes
from waylore.roads.semantic.encoder import Encoder
from waylore.roads.semantic.gate import Gate, class_labels
from waylore.roads.semantic.probe import Examples, Probe, fit_probe
from waylore.roads.semantic.settings import Settings
from waylore.roads.semantic.training import seeded
from waylore.roads.splits import SPLIT_KINDS, Split, SplitKind, macro_f1, split

Row: TypeAlias = dict[str, Any]


def evaluate(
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
            away = (others or {}) if main and kind == "blocks" else {}
            rows += [
                {"model": model, "samples": chosen.samples, "split": kind, **row}
                for model, embed in models.items()
                for row in frozen_scores(embed, city, parts, away, seed)
            ]
    return rows


def class_split(city: City, kind: SplitKind, seed: int) -> Split:
    """The roads that are scored, 7:2:1."""
    parts = split(road_graph(city), scored_pieces(city), kind, seed)
    if not all(map(len, parts)):
        raise InputError(
            f"The map has too few classed roads, or too small an area, for a {kind} split 7:2:1. "
            "Give a larger extract."
        )
    return parts


def class_gate(encoder: Encoder, city: City, parts: Split, seed: int) -> Gate:
    """A gate that has seen the classes of the training roads only."""
    labels = np.full(len(city.pieces), NO_CLASS)
    labels[parts.train] = tagged_classes(city)[parts.train]
    return Gate.fit(encoder, [city], [class_labels(labels)], seed)


def class_probe(embeddings: Floats, city: City, parts: Split, seed: int) -> Probe:
    """An MLP trained on the training roads and stopped by the validation roads."""
    classes = tagged_classes(city)
    known, validation = (Examples(rows, classes[rows]) for rows in parts[:2])
    with seeded(seed):
        return fit_probe(torch.from_numpy(embeddings), known, validation)


def frozen_scores(
    embed: Callable[[City], Floats], city: City, parts: Split, others: Mapping[str, City], seed: int
) -> Iterator[Row]:
    """The scores of one MLP on the test roads, and then in each other city."""
    embeddings = embed(city)
    probe = class_probe(embeddings, city, parts, seed)
    yield {"city": None, **class_scores(probe, embeddings, city, parts.test)}
    for name, other in others.items():
        if not len(pieces := scored_pieces(other)):
            raise InputError(f"{name} has no roads with a class, so there is nothing to score.")
        scores = class_scores(probe, embed(other), other, pieces)
        yield {"split": "transfer", "city": name, **scores}


def class_scores(probe: Probe, embeddings: Floats, city: City, pieces: Ints) -> Row:
    """`pieces`, `macro_f1` and `accuracy`."""
    actual = tagged_classes(city)[pieces]
    predicted = probe.predict(torch.from_numpy(embeddings[pieces]))
    return {
        "pieces": len(pieces),
        "macro_f1": macro_f1(actual, predicted),
        "accuracy": float((actual == predicted).mean()),
    }
