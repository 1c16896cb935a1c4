"""What embeddings add to the handcrafted attributes, for road class, speed limit and lanes.

    python benchmarks/road_embeddings_context.py DATA [--tags ...] [--models ...] [--scored ...]

DATA holds porto/ and cities/. For each tag, one encoder is trained on all the maps, from which that
tag has been removed; road class is never an input. An MLP then learns the tag within each scored
city, in five folds of whole streets or of 1 km blocks. Cells are macro-F1 over the five folds.

The models are the encoder's `attributes`, its `inputs` (those and the surroundings), the embeddings
of each objective, the `features` of `roads classify`, and `both` those and the context embeddings.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from waylore.roads.features import road_features
from waylore.roads.graph import as_city, road_graph
from waylore.roads.labels import BLOCK_M, macro_f1, scored_pieces, tagged_classes
from waylore.roads.semantic import Encoder, Settings
from waylore.roads.semantic.encoder import seeded, train
from waylore.roads.semantic.gate import label_weights
from waylore.roads.streets import street_network

CHOSEN_ON = ("porto", "malta", "copenhagen", "honolulu")
TESTED_ON = ("las-palmas", "vancouver", "helsinki", "chengdu")
COLUMNS = {"class": None, "limit": "maxspeed_kmh", "lanes": "lanes"}
OBJECTIVES = ("context", "paper")
FOR_CLASS = ("features", "both")
FOLDS, LEAST_STREETS = 5, 10
HIDDEN, BATCH, STEPS, RATE = 64, 128, 400, 1e-2


def without(city, tag):
    column = COLUMNS[tag]
    blank = [city.pieces[column].clear(len(city.pieces))] if column else []
    return replace(city, pieces=city.pieces.with_columns(blank))


def labelled(city, tag):
    """The scored pieces whose value is on `LEAST_STREETS` streets, and their labels from 0."""
    pieces, column = scored_pieces(city), COLUMNS[tag]
    values = city.pieces[column].fill_null(0).to_numpy() if column else tagged_classes(city) + 1
    values, street = values[pieces].round(), street_network(city).street[pieces]
    kinds, streets = np.unique(np.unique(np.c_[values, street], axis=0)[:, 0], return_counts=True)
    kept = np.isin(values, kinds[(streets >= LEAST_STREETS) & (kinds > 0)])
    return pieces[kept], np.unique(values[kept], return_inverse=True)[1]


def fold_of(group, seed):
    """Folds of whole groups, about equal in size."""
    group = np.unique(group, return_inverse=True)[1]
    sizes = np.bincount(group)
    order, middle = np.random.default_rng(seed).permutation(len(sizes)), np.empty(len(sizes))
    middle[order] = np.cumsum(sizes[order]) - sizes[order] / 2
    return (middle * FOLDS // len(group)).astype(int)[group]


def cross_validate(rows, labels, fold, seed):
    """The folds' MLPs are trained side by side, which is several times quicker than in turn."""
    rows, actual = torch.from_numpy(rows), torch.from_numpy(labels)
    rows = ((rows - rows.mean(0)) / (rows.std(0) + 1e-2)).clamp(-5, 5)
    weights = label_weights(labels)
    with seeded(seed):
        seen = (torch.from_numpy(np.flatnonzero(fold != n)) for n in range(FOLDS))
        draws = torch.stack([one[torch.randint(len(one), [STEPS, BATCH])] for one in seen], 1)
        shapes = (rows.shape[1], HIDDEN), (1, HIDDEN), (HIDDEN, len(weights)), (1, len(weights))
        mlps = torch.nn.ParameterList(
            (2 * torch.rand(FOLDS, *shape) - 1) * (shape[0] > 1) / shape[0] ** 0.5
            for shape in shapes
        )

    def logits(inputs, which=slice(None)):
        hidden, hidden_bias, output, output_bias = (one[which] for one in mlps)
        return (inputs @ hidden + hidden_bias).relu() @ output + output_bias

    losses = (
        functional.cross_entropy(logits(rows[draw]).flatten(0, 1), actual[draw].ravel(), weights)
        for draw in draws
    )
    train(mlps, losses, STEPS, RATE, "Training the MLPs")
    predicted = np.empty(len(labels), int)
    for n in range(FOLDS):
        predicted[fold == n] = logits(rows[fold == n], n).argmax(1)
    return macro_f1(labels, predicted)


def representations(cities, scored, models, seed):
    """From each model's name to its rows for each scored city."""
    found = {model: [] for model in models}
    for objective in OBJECTIVES:
        if objective not in models:
            continue
        encoder = Encoder.fit(list(cities.values()), Settings(objective=objective), seed)
        for name in scored:
            net = encoder.net(cities[name])
            rows = {objective: encoder.network(net)}
            if objective == "context":
                rows |= {"attributes": net.attributes, "inputs": net.inputs}
            if objective == "context" and "features" in models:
                features = torch.tensor(road_features(cities[name]).to_numpy())
                rows |= {"features": features, "both": torch.cat([features, rows[objective]], 1)}
            for model in rows.keys() & found.keys():
                found[model].append(rows[model].numpy())
    return found


def main(data, tags, models, scored, splits, seed):
    paths = {path.name.split(".")[0]: path for path in sorted(data.glob("cities/*.osm.pbf"))}
    paths["porto"] = data / "porto/map.osm.pbf"
    cities = {name: as_city(path) for name, path in paths.items()}
    print(f"{'':26}", *(f"{name[:6]:6}" for name in scored), "mean")
    for tag in tags:
        blind = {name: without(city, tag) for name, city in cities.items()}
        used = [model for model in models if tag == "class" or model not in FOR_CLASS]
        found = representations(blind, scored, used, seed)
        for split, model in ((split, model) for split in splits for model in used):
            scores = []
            for name, rows in zip(scored, found[model], strict=True):
                city = cities[name]
                pieces, labels = labelled(city, tag)
                group = street_network(city).street
                if split == "blocks":
                    group = road_graph(city).blocks(BLOCK_M)
                fold = fold_of(group[pieces], seed)
                scores.append(cross_validate(rows[pieces], labels, fold, seed))
            cells = (f"{score:.3f} " for score in [*scores, np.mean(scores)])
            print(f"{tag:6} {split:8} {model:10}", *cells, flush=True)
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tags", nargs="+", default=list(COLUMNS))
    models = ["attributes", "inputs", *OBJECTIVES, *FOR_CLASS]
    parser.add_argument("--models", nargs="+", default=models)
    parser.add_argument("--scored", nargs="+", default=CHOSEN_ON + TESTED_ON)
    parser.add_argument("--splits", nargs="+", default=["streets", "blocks"])
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
