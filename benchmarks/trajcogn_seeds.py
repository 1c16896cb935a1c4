"""Whether road embeddings help trajcogn: with few trips, and in a city that it never saw.

Usage: python benchmarks/trajcogn_seeds.py TRIPS MAP OTHER_TRIPS OTHER_MAP ROAD_MODEL

A model refuses trips from another place. For the second part it is therefore told no place, and
its segment table is frozen, so that the other city's seeds can take the table's place.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import waylore as wl
from waylore.analysis.scoring import prepare, score
from waylore.engines import find_predictor
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.examples import Ground
from waylore.engines.trajcogn.network import TrajCogn
from waylore.engines.trajcogn.seeds import TABLE, segment_seeds
from waylore.tasks import Dataset, find_task, sift

FEW, MANY, TESTED = 2_000, 20_000, 6_000
SEEDS = (0, 1, 2)


def read(source, source_map):
    trips = wl.read_trips(source)
    return Dataset(wl.match(trips, wl.read_city(source_map, around=trips)))


def sample(data, size, seed):
    return data.take(np.sort(np.random.default_rng(seed).permutation(len(data))[:size]))


def fit(history, trips, steps, seed, road_model):
    train, validation = sample(history.train, trips, seed), sample(history.validation, 500, seed)
    few = replace(history, train=train, validation=validation, seed=seed, common=None)
    effort = TrajCognConfig(steps=steps, pretraining_steps=0, road_model=road_model)
    return find_predictor("trajcogn", history.task.name).fit(few, effort)


def compare(title, task, exam, model_for, road_model):
    for name, roads in (("unseeded", None), ("seeded", road_model)):
        found = [score(task, exam, model_for(seed, roads).predict)[task.headline] for seed in SEEDS]
        print(f"{title}, {name}: {np.mean(found):.1f} {np.round(found, 1)}", flush=True)


def moved(history, other, seed, road_model):
    usual, trained = Ground.of, TrajCogn.trained

    def all_but_the_table(network):
        network.embedder.segment.requires_grad_(False)
        return trained(network)

    with (
        patch.object(Ground, "of", lambda *given: replace(usual(*given), frame=None)),
        patch.object(TrajCogn, "trained", all_but_the_table),
    ):
        model = fit(history, MANY, 150, seed, road_model)
    if road_model:
        model.ground = replace(Ground.of(other, True, True), frame=None)
        roads, width = wl.roads.load(road_model), model.config.segment_width
        table = segment_seeds(roads, other.city, model.ground.known, width)
        sizes = model.network.sizes._replace(segments=len(table))
        model.settle(sizes, model.weights | {TABLE: table})
    return model


def main(source, source_map, other_source, other_map, road_model):
    data, other = read(source, source_map), read(other_source, other_map)
    for task in map(find_task, ("destination", "travel-time")):
        history, test, _, _ = prepare(task, data, 0.1, 0)
        exam = task.protocol(sample(test, TESTED, 0), 0)

        def on_few(seed, roads, history=history):
            return fit(history, FEW, 80, seed, roads)

        compare(f"{task.name} from {FEW:,} trips", task, exam, on_few, road_model)
    exam = task.protocol(other.take(sift(other, task.faults(other))[1]), 0)
    title = f"{task.name} in the other city"
    compare(title, task, exam, lambda *given: moved(history, other, *given), road_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
