"""Every form of travel-time question on held-out trips, beside LightGBM on coordinates.

python benchmarks/travel_time.py TRIPS MAP [--save MODEL]
"""

import argparse
import time
from dataclasses import replace

import lightgbm as lgb
import numpy as np

import waylore as wl
from waylore._core.geometry import bearing_rad, distance_m
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TASK, Form, protocols
from waylore.tasks.travel_time.questions import RoadPoints, Stops
from waylore.trips.clock import LocalTime, local_time


def coordinates_only(training, test):
    """The peer: the two places and the clock, with no map."""

    def rows(data):
        trips = data.trips
        ends = [
            at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)
        ]
        moves = ends[2] - ends[0], ends[3] - ends[1], distance_m(*ends), bearing_rad(*ends)
        features = np.column_stack([*ends, *moves, *local_time(trips.departure, trips.timezone)])
        return features, data.matched.duration_s

    settings = {"objective": "l1", "learning_rate": 0.08, "num_leaves": 127, "verbose": -1}
    trees = lgb.train(
        settings,
        lgb.Dataset(*rows(training.train)),
        1500,
        valid_sets=[lgb.Dataset(*rows(training.validation))],
        callbacks=[lgb.early_stopping(30, verbose=False)],
    )
    return trees.predict(rows(test)[0])


def without_driver(questions):
    return replace(questions, driver=questions.driver.clear(len(questions)))


def report(name, seconds, actual_s):
    error = np.nan_to_num(seconds) - actual_s
    print(f"{name:46} MAE {np.abs(error).mean():6.1f} s, median error {np.median(error):5.1f} s")


def by_matrix(estimator, pairs):
    """Each pair as a cell of the matrix of all pairs that leave in its half hour."""
    points = RoadPoints(pairs.stops.lon, pairs.stops.lat, pairs.snapped)
    seconds, slot = np.empty(len(pairs)), pairs.departure // 1800
    for one in np.unique(slot):
        rows = np.flatnonzero(slot == one)
        clock = LocalTime(pairs.clock.hour[rows].mean(keepdims=True), pairs.clock.weekday[rows[:1]])
        ends = points.take(2 * rows), points.take(2 * rows + 1)
        seconds[rows] = estimator.matrix(pairs.city, *ends, clock)[0].diagonal()
    return np.where(np.isfinite(seconds), seconds, np.nan)


def legs_apart(predict, rounds):
    """The sum of each round's legs, each asked alone at the round's departure."""
    stops, starts = rounds.stops, rounds.stops.leg_starts
    owner = np.repeat(np.arange(len(rounds)), stops.leg_counts)
    ends = ((stops.lon[at], stops.lat[at]) for at in (starts, starts + 1))
    each = rounds.take(owner)
    waited_s = np.cumsum(stops.wait_s)
    departure = each.departure + waited_s[starts] - waited_s[stops.offsets[owner]]
    form = np.full(len(each), Form.PAIR)
    legs = replace(each, form=form, departure=departure, stops=Stops.pairs(*ends), places=None)
    return np.bincount(owner, predict(legs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--save")
    options = parser.parse_args()
    matched = wl.match(options.trips, wl.read_city(options.map))
    evaluation = wl.evaluate("travel-time", matched, engine="classic")
    print(evaluation, end="\n\n")
    model, (training, test, _, _) = evaluation.best, split_trips(TASK, Dataset(matched), 0.1, 0)
    estimator = model.pipeline.estimator
    if options.save:
        model.save(options.save)

    def predict(questions):
        return estimator.predict(questions)["seconds"].to_numpy()

    driven, actual_s, _ = protocols.driven(test, 0)
    pairs = without_driver(protocols.pairs(test, 0)[0])
    report("driven route, no driver", predict(without_driver(driven)), actual_s)
    report("origin and destination, no driver", predict(pairs), actual_s)
    report("the same as cells of matrices", by_matrix(estimator, pairs), actual_s)
    report("LightGBM on coordinates", coordinates_only(training, test), actual_s)

    under_way, left_s, _ = protocols.under_way(test, 0)
    report("time left", predict(under_way), left_s)
    afresh = replace(under_way, form=np.full(len(under_way), Form.PAIR))
    report("the same asked afresh from the last fix", predict(afresh), left_s)

    rounds = protocols.rounds(test, 0)[0]
    ratio = predict(rounds) / legs_apart(predict, rounds)
    print(f"Rounds within 12% of their legs' sum: {np.mean(np.abs(ratio - 1) < 0.12):.1%}")

    trips = test.trips
    places = np.column_stack([trips.at_start(trips.lon), trips.at_start(trips.lat)])
    for count in (200, 1000):
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            wl.matrix(places[:count], model=model, departure="2008-06-03T08:30", jobs=1)
            seconds.append(time.perf_counter() - start)
        print(f"wl.matrix of {count} points, one thread: {np.median(seconds):.3f} s")


if __name__ == "__main__":
    main()
