"""The best that any model could do with the candidates that trajmllm offers for a destination.

python benchmarks/trajmllm_candidates.py TRIPS MAP [--sample 500]
"""

import argparse

import numpy as np

import waylore as wl
from waylore._core.geometry import distance_m
from waylore.city.area import Area
from waylore.engines.trajmllm.candidates import find_candidates
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--sample", type=int, default=500)
    options = parser.parse_args()
    task, city = find_task("destination"), wl.read_city(options.map)
    test = split_trips(task, Dataset(wl.read_trips(options.trips), city), 0.1, 0).test
    protocol = task.protocol(
        test.take(np.random.default_rng(0).permutation(len(test))[: options.sample]), 0
    )
    prefixes, held, nearest_m = protocol.questions.prefixes, [], []
    for index, (lon, lat, truth) in enumerate(zip(*protocol.answers, strict=True)):
        area = Area.of_trips(prefixes.trips.take(np.array([index])))
        found = find_candidates(
            city, Trajectory.of_match(prefixes, index, on_route=True), "near", area
        )
        held.append(truth in city.network.segment_id[found.segment[found.segment >= 0]])
        nearest_m.append(distance_m(found.lon, found.lat, lon, lat).min())
    print(
        f"{len(held)} test trips: the last segment is a candidate for {np.mean(held):.1%}, and the "
        f"nearest candidate is {np.mean(nearest_m):.0f} m from the end on average."
    )


if __name__ == "__main__":
    main()
