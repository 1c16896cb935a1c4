"""trajmllm's presets beside `classic`, by replies that were got through the batch export.

    python benchmarks/trajmllm_blind.py export DATA FOLDER --geolife GEOLIFE [--study NAME]...
    python benchmarks/trajmllm_blind.py score  DATA FOLDER --geolife GEOLIFE [--study NAME]...

`export` writes FOLDER/STUDY.REQUESTS.jsonl. Have each answered, save the Batch output beside it as
STUDY.REQUESTS.replies.jsonl, and `score`. That prints a table's rows: the score, then its
difference from `classic` and from `paper`, with paired bootstrap intervals by trip. The other
metrics go to stderr.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

import waylore as wl

TRIPS, RESAMPLES = 100, 2_000
ALONE = {"ground": "classic", "without": ["hint", "history"]}
GROUNDED = {"ground": "classic"}
# By the name of its scores: its file of requests and its options. The last row of a file is what
# is exported, since its requests are those of the others and the validation trips'.
VARIANTS = {
    "paper": ("paper", {"preset": "paper"}),
    "fast": ("fast", {}),
    "fast, calibrated": ("fast", {"calibrate": TRIPS}),
    "fast, blended": ("fast", ALONE),
    "grounded": ("grounded", {**GROUNDED, "calibrate": 0}),
    "grounded, blended": ("grounded", GROUNDED),
}
STUDIES = {
    "porto-travel-time": ("porto", "travel-time", list(VARIANTS)),
    "porto-destination": ("porto", "destination", [*VARIANTS.keys() - {"fast, calibrated"}]),
    "porto-anomaly": ("porto", "anomaly", ["paper", "fast", "fast, blended"]),
    "geolife-mode": ("geolife", "mode", ["paper", "fast", "fast, calibrated"]),
    "san-francisco-travel-time": (
        "san-francisco",
        "travel-time",
        ["grounded", "grounded, blended"],
    ),
}
ERRORS = {"travel-time": "error_s", "destination": "error_m", "mode": "correct"}


@cache
def read(place, data, geolife):
    if place == "geolife":
        users = sorted(path.parent for path in geolife.rglob("labels.txt"))
        return wl.read_trips(users), wl.read_city(data / "beijing/map.osm.pbf")
    city = wl.read_city(data / place / "map.osm.pbf")
    return wl.match(wl.read_trips(next((data / place).glob("trips.*"))), city), city


def headline(task, rows):
    if task.name in ERRORS:
        return rows[ERRORS[task.name]].mean() * (100 if task.name == "mode" else 1)
    return task.metrics(rows)[task.headline]


def resampled(task, predictions):
    """The headline score, then on each resample. One seed gives every engine the same ones."""
    trips = predictions.with_row_index().group_by("trip_id", maintain_order=True).agg("index")
    draws = np.random.default_rng(0).integers(len(trips), size=(RESAMPLES, len(trips)))
    samples = (predictions[trips["index"].gather(draw).explode()] for draw in draws)
    return np.array([headline(task, rows) for rows in (predictions, *samples)])


def with_interval(values, sign=""):
    places = 3 if np.abs(values).max() <= 1 else 1
    figures = values[0], *np.nanquantile(values[1:], [0.025, 0.975])
    return "{} [{}, {}]".format(*(f"{one:{sign}.{places}f}" for one in figures))


def score(study, task, inputs, variants, folder):
    found = {}
    for name, (requests, options) in variants.items():
        replies = sorted(folder.glob(f"{study}.{requests}.*replies.jsonl"))
        if not replies:
            continue
        engines = ["classic", "trajmllm"] if "ground" in options or not found else "trajmllm"
        options = {"engine": engines, "sample": TRIPS, "import_replies": replies, **options}
        try:
            evaluation = wl.evaluate(task, *inputs, **options)
        except wl.InputError as error:  # as when only the test trips were answered
            print(f"{study}, {name}: {error}", file=sys.stderr)
            continue
        for one in evaluation.scores:
            if one.engine in evaluation.models:
                label = name if one.engine == "trajmllm" else one.engine
                found[label] = resampled(evaluation.task, one.predictions), one
    if not found:
        return
    pl.concat(
        [one.predictions.with_columns(variant=pl.lit(name)) for name, (_, one) in found.items()],
        how="diagonal_relaxed",
    ).write_parquet(folder / f"{study}.predictions.parquet")
    for name, (values, one) in found.items():
        gaps = (
            with_interval(values - found[other][0], "+")
            if other in found and name not in (other, "classic")
            else ""
            for other in ("classic", "paper")
        )
        print(f"| {study} | {name} | {with_interval(values)} | {' | '.join(gaps)} |", flush=True)
        others = ", ".join(f"{key} {value:.3g}" for key, value in one.metrics.items())
        print(f"{study}, {name}: {others}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=["export", "score"])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--geolife", type=Path)
    parser.add_argument("--study", action="append", choices=STUDIES)
    given = parser.parse_args()
    for study in given.study or STUDIES:
        place, task, names = STUDIES[study]
        if given.verb == "score" and not any(given.folder.glob(f"{study}.*replies.jsonl")):
            continue
        inputs = read(place, given.data, given.geolife)
        variants = {name: one for name, one in VARIANTS.items() if name in names}
        if given.verb == "score":
            score(study, task, inputs, variants, given.folder)
            continue
        for requests, options in dict(variants.values()).items():
            output = given.folder / f"{study}.{requests}.jsonl"
            print(*wl.export_exam(task, *inputs, output=output, sample=TRIPS, **options))


if __name__ == "__main__":
    main()
