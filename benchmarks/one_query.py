"""The processor time of one query, through a `Planner` and through `predict`, on one thread.

    python benchmarks/one_query.py TRIPS MAP TRAVEL_TIME_MODEL [OTHER_MODEL ...]

The queries are about trips of the last tenth. Those to `predict` are frames.
"""

import logging
import sys
import time
from functools import partial

import numpy as np
import polars as pl

import waylore as wl
from waylore._core.threads import limit_jobs

QUERIES, RECENT_TRIPS = 300, 2_000


def report(name, calls):
    taken_ms = []
    for call in calls:
        start = time.process_time()
        call()
        taken_ms.append(1000 * (time.process_time() - start))
    median, slow = np.percentile(taken_ms, [50, 99])
    print(f"{name:44}{median:10.2f}{slow:10.2f}", flush=True)


def as_fixes(trip):
    return pl.DataFrame({"trip_id": 1, "lon": trip.lon, "lat": trip.lat, "time": trip.time})


def as_plan(trip):
    ends = {"lon": trip.lon[[0, -1]], "lat": trip.lat[[0, -1]]}
    return pl.DataFrame(ends | {"departure": trip.time[0]})


def main(trips, city, *folders):
    logging.disable(logging.WARNING)
    start = time.process_time()
    model, *others = map(wl.load, folders)
    planner = wl.Planner(city, model).warm_up(*others)
    print(f"loading and warm_up: {time.process_time() - start:.1f} s")
    trips = wl.read_trips(trips)
    latest = trips.take(np.arange(len(trips) * 9 // 10, len(trips)))
    some = [latest.take([row]) for row in np.linspace(0, len(latest) - 1, QUERIES, dtype=int)]
    lines = [(np.column_stack([trip.lon, trip.lat]), trip.time) for trip in some]
    starts = np.column_stack([latest.at_start(latest.lon), latest.at_start(latest.lat)])
    departure = latest.departure[0]
    print(f"{'':44}{'median ms':>10}{'99th':>10}")
    report("nearest", [partial(planner.nearest, line[0]) for line, _ in lines])
    report("route", [partial(planner.route, line[[0, -1]], at[0]) for line, at in lines])
    busy = planner.with_recent(latest.take(np.arange(RECENT_TRIPS)))
    later = latest.departure[RECENT_TRIPS] + 7_200
    report(
        "route, with recent trips", [partial(busy.route, one[[0, -1]], later) for one, _ in lines]
    )
    report("match", [partial(planner.match, *one) for one in lines])
    for size in (200, 1_000):
        report(f"table of {size:,}", [partial(planner.table, starts[:size], None, departure)] * 3)
    report(
        "isochrones", [partial(planner.isochrones, one, departure=departure) for one in starts[:5]]
    )
    plans = map(as_plan, some)
    report("predict travel-time, two places", [partial(planner.predict, model, p) for p in plans])
    for one in (model, *others):
        options = {"among": wl.match(latest, planner.city)} if one.task.name == "similar" else {}
        calls = [partial(planner.predict, one, as_fixes(trip), **options) for trip in some]
        calls[0]()
        report(f"predict {one.task.name}, a trip's fixes", calls)


if __name__ == "__main__":
    with limit_jobs(1):
        main(*sys.argv[1:])
