"""The classic engine's time to fit each task, its trips a second, and its time for one trip.

    python benchmarks/task_speed.py TRIPS MAP

Trips are matched beforehand. Each model is saved and loaded before it predicts.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import waylore as wl

ASKED = 50_000


def timed(call, *arguments, **options):
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def main(trips, city):
    matched = wl.match(trips, city)
    latest = np.arange(len(matched))[-ASKED:]
    print("task         fit_s  trips/s  one_trip_ms  model_MB")
    for task in ("travel-time", "destination", "driver", "anomaly", "similar"):
        wl.fit(task, matched.take(latest[:500]), engine="classic")  # compile and import
        model, fit_s = timed(wl.fit, task, matched, engine="classic")
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model")
            size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
            model = wl.load(f"{folder}/model")
        options = {"among": matched} if task == "similar" else {}
        singles = [matched.take(latest[row : row + 1]) for row in range(100)]
        one_s = np.median([timed(model.predict, trip, **options)[1] for trip in singles])
        many = matched.take(latest[:10_000] if options else latest)
        rate = len(many) / timed(model.predict, many, **options)[1]
        print(
            f"{task:12}{fit_s:6.1f}{rate:9,.0f}{1000 * one_s:13.1f}{size / 1e6:10.1f}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
