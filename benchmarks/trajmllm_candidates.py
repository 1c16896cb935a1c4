"""The best that any model could do with the candidates that trajmllm offers for a destination.

python benchmarks/trajmllm_candidates.py TRIPS MAP [--sample 500]
"""

import argparse

import numpy as np

import waylore as wl
from waylore._core.geometry import LocalProjection
from waylore.city.area import Area
from waylore.engines.trajmllm.candidates import as_complex, find_candidates
from waylore.engines.trajmllm.fast.roads_ahead import likeliest, reach_m, roads_ahead
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task


def candidates(city, one, history):
    """By preset: the places in metres, the segments at them, and all those that they stand for."""
    prefix, area = Trajectory.of_match(one, 0, on_route=True), Area.of_trips(one.trips)
    lon, lat, segments = find_candidates(city, prefix, "near", area)
    frame, segments = LocalProjection(prefix.lon[-1], prefix.lat[-1]), segments[segments >= 0]
    found = {"paper": (as_complex(frame, lon, lat), segments, segments)}
    for name, past in (("fast", None), ("fast, with history", history)):
        ahead = roads_ahead(city, prefix, "near", area, past)
        chosen = likeliest(city, ahead, reach_m(prefix, "near"), None) if ahead else []
        found[name] = found["paper"]  # as the template falls back, off the map
        if len(chosen) >= 4:
            places, groups = [each.place for each in chosen], [each.segments for each in chosen]
            found[name] = np.array(places), np.array([g[0] for g in groups]), np.concatenate(groups)
    return frame, reach_m(prefix, "near"), found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--sample", type=int, default=500)
    options = parser.parse_args()
    task, city = find_task("destination"), wl.read_city(options.map)
    training, test, _, _ = split_trips(task, Dataset(wl.read_trips(options.trips), city), 0.1, 0)
    some = np.random.default_rng(0).permutation(len(test))[: options.sample]
    protocol, history = task.protocol(test.take(some), 0), History.of(training.train, 0)
    ids, rows = city.network.segment_id, {}
    for index, (lon, lat, truth) in enumerate(zip(*protocol.answers, strict=True)):
        one = protocol.questions.prefixes.take(np.array([index]))
        frame, reach, found = candidates(city, one, history.before(one.trips.departure[0]))
        for name, (places, tagged, held) in found.items():
            nearest_m = np.abs(places - as_complex(frame, lon, lat)).min()
            row = (
                truth in ids[tagged],
                truth in ids[held],
                len(held),
                nearest_m,
                nearest_m < 0.15 * reach,
            )
            rows.setdefault(name, []).append(row)
    print(f"{len(some)} test trips; {np.mean(protocol.answers.segment_id < 0):.0%} end on no road.")
    for name, found in rows.items():
        tagged, held, count, nearest_m, close = np.mean(found, axis=0)
        print(
            f"{name}: the last segment is at a tag for {tagged:.1%}, and among the {count:.0f} "
            f"that tags stand for, {held:.1%}. The nearest tag is {nearest_m:.0f} m from the end, "
            f"and within 15% of the reach for {close:.1%}."
        )


if __name__ == "__main__":
    main()
