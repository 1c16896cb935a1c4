"""Whether road embeddings help trajcogn: with few trips, and in a city that it never saw.

Usage: python benchmarks/trajcogn_seeds.py TRIPS MAP OTHER_TRIPS OTHER_MAP ROAD_MODEL

A model refuses trips from another place. For the second part it is therefore given no
coordinates, and its segment table is frozen, so that the other city's embeddings can replace it.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import waylore as wl
from waylore.engines.registry import ENGINES
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.examples import SpatialContext
from waylore.engines.trajcogn.network import TrajCogn
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task, statuses

FEW, MANY, TESTED = 2_000, 20_000, 6_000
SEEDS = (0, 1, 2)


def read(source, source_map):
    trips = wl.read_trips(source)
    return Dataset(wl.match(trips, wl.read_city(source_map, around=trips)))


def sample(data, size, seed):
    return data.take(np.sort(np.random.default_rng(seed).permutation(len(data))[:size]))


def fit(training, trips, steps, seed, road_model):
    train, validation = sample(training.train, trips, seed), sample(training.validation, 500, seed)
    few = replace(training, train=train, validation=validation, seed=seed, common=None)
    config = TrajCognConfig(steps=steps, pretraining_steps=0, preset="fast", road_model=road_model)
    return ENGINES["trajcogn"].estimator(training.task).fit(few, config)


def compare(title, task, protocol, model_for, road_model):
    for name, roads in (("unseeded", None), ("seeded", road_model)):
        found = [
            score(task, protocol, model_for(seed, roads).predict)[task.headline] for seed in SEEDS
        ]
        print(f"{title}, {name}: {np.mean(found):.1f} {np.round(found, 1)}", flush=True)


def moved(training, other, seed, road_model):
    usual, trainable = SpatialContext.of, TrajCogn.trainable

    def all_but_the_table(network):
        network.embedder.segment.requires_grad_(False)
        return trainable(network)

    with (
        patch.object(SpatialContext, "of", lambda *given: replace(usual(*given), frame=None)),
        patch.object(TrajCogn, "trainable", all_but_the_table),
    ):
        model = fit(training, MANY, 150, seed, road_model)
    if road_model:
        model.space = replace(SpatialContext.of(other, True, True), frame=None)
        sizes = model.network.sizes._replace(segments=len(model.space.known) + 1)
        model.set_weights(sizes, model.weights | model.road_embeddings(road_model, other))
    return model


def main(source, source_map, other_source, other_map, road_model):
    data, other = read(source, source_map), read(other_source, other_map)
    for task in map(find_task, ("destination", "travel-time")):
        training, test, _, _ = split_trips(task, data, 0.1, 0)
        protocol = task.protocol(sample(test, TESTED, 0), 0)

        def on_few(seed, roads, training=training):
            return fit(training, FEW, 80, seed, roads)

        compare(f"{task.name} from {FEW:,} trips", task, protocol, on_few, road_model)
    protocol = task.protocol(other.take(statuses(other, task.exclusions(other))[1]), 0)
    title = f"{task.name} in the other city"
    compare(title, task, protocol, lambda *given: moved(training, other, *given), road_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
