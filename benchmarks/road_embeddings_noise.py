"""What the gated and ungated models lose when half of Porto's POIs are replaced.

    python benchmarks/road_embeddings_noise.py DATA [--seeds 3]

Cells are test macro-F1 on the clean map, or the loss from it; the seed changes the encoder, the
split, the gate and the noise. Models fitted on the clean map meet each kind of noise unprepared.
Under "refitted" the encoder, the gate and the MLP are all trained on the noisy map.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from road_embeddings import f1, show

from waylore.city import read_city
from waylore.roads.graph import road_graph
from waylore.roads.labels import SPLIT_KINDS, class_split
from waylore.roads.semantic import Encoder
from waylore.roads.semantic.evaluation import class_gate, class_probe

IRRELEVANT = [
    *("geocache", "wifi network", "selfie", "lost cat", "pigeon nest", "puddle", "graffiti tag"),
    *("cobweb", "weather sensor", "anthill", "doorbell", "chimney", "satellite dish", "flower pot"),
    *("drainpipe", "birthday", "rumour", "haiku", "theorem", "horoscope", "recipe", "podcast"),
    *("daydream", "crossword", "molecule", "dinosaur", "galaxy", "adjective", "handshake"),
]
SCATTER_M = 35
NOISES = {
    "irrelevant, scattered": {"renamed": True, "moved": True},
    "irrelevant, in place": {"renamed": True},
    "real kinds, scattered": {"moved": True},
    "only removed": {"removed": True},
}
REFITTED = "irrelevant, scattered"


def with_noise(city, seed, renamed=False, moved=False, removed=False):
    random, pois, graph = np.random.default_rng(seed), city.pois, road_graph(city)
    hit = random.permutation(len(pois)) < len(pois) // 2
    road = random.integers(graph.size, size=len(pois))
    lon, lat = graph.frame.to_degrees(
        *(random.normal(axis[road], SCATTER_M) for axis in (graph.east_m, graph.north_m))
    )
    new = {"lon": lon, "lat": lat} if moved else {}
    if renamed:
        new["category"] = random.choice(IRRELEVANT, len(pois))
    pois = pois.with_columns(
        pl.when(pl.Series(hit)).then(pl.Series(values)).otherwise(name).alias(name)
        for name, values in new.items()
    )
    return replace(city, pois=pois.filter(~hit) if removed else pois)


def scores(fitted_on, used_on, seed):
    """[cities of `used_on`, (random, blocks) x (ungated, gated)]."""
    encoder, columns = Encoder.fit([fitted_on], seed=seed), []
    for kind in SPLIT_KINDS:
        parts = class_split(fitted_on, kind, seed)
        for model in (encoder, class_gate(encoder, fitted_on, parts, seed)):
            probe = class_probe(model.embed(fitted_on), fitted_on, parts, seed)
            columns.append([f1(probe, model.embed(city), city, parts.test) for city in used_on])
    return np.transpose(columns)


def main(data, seeds):
    porto, tables = read_city(data / "porto/map.osm.pbf"), []
    for seed in range(seeds):
        noisy = {name: with_noise(porto, seed, **how) for name, how in NOISES.items()}
        clean, *unprepared = scores(porto, [porto, *noisy.values()], seed)
        refitted = scores(noisy[REFITTED], [noisy[REFITTED]], seed)
        tables.append([clean, *(clean - [*unprepared, *refitted])])
    print(f"{'':44} random: ungated, gated; blocks: ungated, gated")
    labels = ["clean", *(f"loss: {name}" for name in [*NOISES, f"{REFITTED}, refitted"])]
    for label, rows in zip(labels, np.swapaxes(tables, 0, 1), strict=True):
        show(label, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
