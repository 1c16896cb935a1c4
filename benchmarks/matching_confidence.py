"""Fit the matcher's confidence model, or score the one that is shipped.

    python benchmarks/matching_confidence.py fit DRIVES PORTO_TRIPS PORTO_MAP
    python benchmarks/matching_confidence.py drives DRIVES
    python benchmarks/matching_confidence.py fleet TRIPS MAP [--seen]

`fit` prints `COEFFICIENTS` for `waylore.matching.confidence`. It learns from every other drive with
a known route (see matching_error.py), from thinned Porto trips against their dense match, and from
the simulator. `drives` scores the other drives. `fleet` thins the trips of every fourth driver, or
with `--seen` of the rest, and scores them against their dense match.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from matching_error import edges_of, length_m, load, route_error, thinned
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from waylore._core import ragged
from waylore.city import read_city
from waylore.matching.confidence import features, traversal_confidence
from waylore.matching.evidence import Evidence
from waylore.matching.matcher import match_and_rate, match_trips
from waylore.trips import read_trips
from waylore.workflows.demo.simulator import HELSINKI, simulate


class Sample(NamedTuple):
    """Matched traversals with the share of each that is right, and routes with their errors."""

    evidence: Evidence
    right: np.ndarray
    route_confidence: np.ndarray
    route_quality: np.ndarray
    route_error: np.ndarray


def joined(samples):
    evidence, *rest = zip(*samples, strict=True)
    return Sample(Evidence(*np.hstack(evidence)), *map(np.concatenate, rest))


def match_with_evidence(trips, city):
    batches = []

    def rate(evidence):
        batches.append(np.array(evidence))
        return traversal_confidence(evidence)

    return match_and_rate(trips, city, rate, jobs=1), Evidence(*np.hstack(batches))


def every(trips, interval_s):
    """Keep the first fix of each interval, and the last of each trip."""
    owner = ragged.owners(trips.offsets)
    slot = (trips.time - trips.departure[owner]) // interval_s
    kept = (np.diff(slot, prepend=-1) != 0) | (np.diff(owner, prepend=-1) != 0)
    kept[trips.offsets[1:] - 1] = True
    offsets = ragged.offsets_from(np.bincount(owner[kept], minlength=len(trips)))
    return trips.select(np.arange(len(trips)), offsets, np.flatnonzero(kept))


def against_routes(trips, city, true):
    """Match trips, and compare the metres on each segment with those of their true routes."""
    matched, evidence = match_with_evidence(trips, city)
    both = matched.routes, true
    keys = [ragged.owners(routes.offsets) * len(city) + routes.segment for routes in both]
    known, which = np.unique(np.concatenate(keys), return_inverse=True)
    found, wanted = np.split(which, [len(keys[0])])
    found_m = np.bincount(found, matched.routes.metres, len(known))
    true_m = np.bincount(wanted, true.metres, len(known))
    right = np.minimum((true_m + 1e-3) / (found_m + 1e-3), 1)[found]
    wrong_m = np.bincount(known // len(city), np.abs(found_m - true_m), len(trips))
    error = np.minimum(wrong_m / true.length_m, 1)
    return Sample(evidence, right, matched.confidence, matched.quality, error)


def fleet_samples(trips, city, intervals_s):
    dense = match_trips(trips, city)
    dense = dense.take(np.flatnonzero(dense.whole & (dense.routes.length_m > 500)))
    return {s: against_routes(every(dense.trips, s), city, dense.routes) for s in intervals_s}


def drive_samples(drives):
    samples = {interval_s: [] for interval_s in (1, 5, 15, 30, 60, 120)}
    for drive in drives:
        trips, city, true = load(drive)
        edges = {}
        for interval_s, found in samples.items():
            matched, evidence = match_with_evidence(thinned(trips, interval_s), city)
            segments = matched.routes.segment.tolist()
            edges |= {each: edges_of(city, [each]) for each in segments if each not in edges}
            right = [length_m(edges[each] & true) / length_m(edges[each]) for each in segments]
            error = route_error(edges_of(city, segments), true)
            found.append(Sample(evidence, right, matched.confidence, matched.quality, [error]))
    return {interval_s: joined(found) for interval_s, found in samples.items()}


def simulated_samples():
    city = read_city(HELSINKI)
    runs = [simulate(city, 300, interval_s=s, noise_m=m) for s in (5, 30, 90) for m in (5, 15)]
    return [against_routes(run.trips, city, run.routes) for run in runs]


def fit(options):
    porto = read_trips(options.trips), read_city(options.map)
    sources = [
        (0.3, joined(drive_samples(sorted(options.drives.iterdir())[::2]).values())),
        (0.6, joined(fleet_samples(*porto, (30, 60, 120, 180, 300)).values())),
        (0.1, joined(simulated_samples())),
    ]
    # The root of the length makes a compromise between counting traversals and counting metres.
    roots = [(share, np.sqrt(sample.evidence.length_m)) for share, sample in sources]
    weight = np.concatenate([1e5 * share * root / root.sum() for share, root in roots])
    sample = joined([sample for _, sample in sources])
    inputs = features(sample.evidence)
    matrix = np.column_stack(list(inputs.values()))
    model = LogisticRegression(solver="newton-cholesky", fit_intercept=False).fit(
        np.vstack([matrix, matrix]),
        np.repeat([1, 0], len(matrix)),
        np.concatenate([weight * sample.right, weight * (1 - sample.right)]),
    )
    fitted = zip(inputs, model.coef_[0], strict=True)
    print("COEFFICIENTS =", {name: round(float(value), 3) for name, value in fitted})


def scores(interval_s, sample):
    chance, metres = traversal_confidence(sample.evidence), sample.evidence.length_m
    sure, tenth = chance > 0.9, (chance * 10).astype(int)
    return {
        "interval_s": interval_s,
        "routes": len(sample.route_error),
        "route error": sample.route_error.mean(),
        "rank corr.": spearmanr(sample.route_confidence, sample.route_error)[0],
        "same, quality": spearmanr(sample.route_quality, sample.route_error)[0],
        "confidence": np.average(chance, weights=metres),
        "right": np.average(sample.right, weights=metres),
        "over 0.9": np.average(sure, weights=metres),
        "right there": np.average(sample.right, weights=metres * sure),
        "calib. error": np.abs(np.bincount(tenth, metres * (chance - sample.right))).sum()
        / metres.sum(),
    }


def show(samples):
    with pl.Config(float_precision=3, tbl_cols=-1, tbl_width_chars=160):
        print(pl.DataFrame([scores(*each) for each in samples.items()]))


def score_drives(options):
    show(drive_samples(sorted(options.drives.iterdir())[1::2]))


def score_fleet(options):
    trips = read_trips(options.trips)
    held_out = trips.table["driver"].is_in(trips.table["driver"].unique().sort()[::4].implode())
    chosen = trips.take(np.flatnonzero(held_out.to_numpy() != options.seen))
    show(fleet_samples(chosen, read_city(options.map), (30, 60, 120, 300)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, run, paths in (
        ("fit", fit, ("drives", "trips", "map")),
        ("drives", score_drives, ("drives",)),
        ("fleet", score_fleet, ("trips", "map")),
    ):
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        for path in paths:
            command.add_argument(path, type=Path)
    command.add_argument("--seen", action="store_true")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
