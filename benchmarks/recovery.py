"""Route error and recovery error on thinned trips of held-out drivers.

    python benchmarks/recovery.py TRIPS MAP [--other COMMAND] [--plot PICTURE]

TRIPS are dense and have a driver; every fourth driver by sorted id is held out. One model is fitted
on the others' trips, and one on those trips thinned to 120 s. COMMAND is the `waylore` of another
version, whose matcher is scored too.

Route error is (length wrongly added + length missed) / true length, direction counted, capped at 1,
mean over trips. The truth is each version's plain match of the dense trip, where all are whole.
"""

import argparse
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import waylore as wl
from waylore._core import ragged
from waylore.tasks import Dataset
from waylore.tasks.recovery import TASK, one_fix_in, thinned
from waylore.trips.clock import as_datetimes

INTERVALS_S = (60, 120, 300)


def sparse(trips, interval_s):
    return thinned(trips, one_fix_in(trips, interval_s))


def match_here(trips, city, model=None):
    matched = wl.match(trips, city, model=model, jobs=1)
    return matched.route_table(), matched.traversal_table()


def match_by(command, trips, map_file):
    ids = trips.ids.gather(ragged.owners(trips.offsets))
    fixes = {"trip_id": ids, "time": as_datetimes(trips.time), "lon": trips.lon, "lat": trips.lat}
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "trips.parquet"), Path(folder, "matches")
        pl.DataFrame(fixes).write_parquet(source)
        words = ["match", source, "--map", map_file, "--jobs", "1", "-o", output]
        subprocess.run([*shlex.split(command), *words], check=True, capture_output=True)
        return [pl.read_parquet(output / f"{name}.parquet") for name in ("routes", "traversals")]


def route_errors(found, true, ids):
    """For each trip: the metres wrong, and the true metres."""
    true, found = (
        table.select("trip_id", "segment_id", pl.col("length_m").cast(float), sign=sign)
        for table, sign in ((true, 1), (found, -1))
    )
    metres = pl.col("length_m")
    return (
        pl.concat([true, found])
        .filter(pl.col("trip_id").is_in(ids))
        .group_by("trip_id", "segment_id")
        .agg(wrong=(metres * pl.col("sign")).sum().abs(), true=metres.filter(sign=1).sum())
        .group_by("trip_id")
        .agg(pl.col("wrong", "true").sum())
    )


def route_table(test, city, models, options):
    plain = match_here(test, city)
    matchers = {"plain match": (plain, lambda trips: match_here(trips, city))}
    for name, model in models.items():
        matchers[name] = plain, lambda trips, model=model: match_here(trips, city, model)
    if options.other:
        dense = match_by(options.other, test, options.map)
        matchers["other version"] = dense, lambda trips: match_by(options.other, trips, options.map)
    whole = (
        set(routes.filter(pl.col("length_m") > 0, status="matched")["trip_id"])
        for (routes, _), _ in matchers.values()
    )
    ids, rows = sorted(set.intersection(*whole)), []
    print(f"Route error in percent, on {len(ids):,} of {len(test):,} held-out trips")
    for name, ((_, true), match) in matchers.items():
        row = {"matcher": name}
        for interval_s in INTERVALS_S:
            errors = route_errors(match(sparse(test, interval_s))[1], true, ids)
            row[f"{interval_s} s"] = 100 * (errors["wrong"] / errors["true"]).clip(0, 1).mean()
        rows.append(row)
    return pl.DataFrame(rows)


def recovery_table(test, city, models):
    data, rows = Dataset(test, city, jobs=1), []
    data = data.take(np.flatnonzero(~np.any(list(TASK.exclusions(data).values()), axis=0)))
    ways = TASK.baselines(None) | {name: m.pipeline.estimator.predict for name, m in models.items()}
    for name in TASK.protocol_names:
        protocol = TASK.protocol(data, 0, name)
        for way, predict in ways.items():
            errors = TASK.errors(protocol, predict(protocol.questions))
            whole = errors.filter(data.matched.whole[protocol.rows])
            on_map = {"wholly matched trips": TASK.metrics(whole)["mean_error_m"]}
            rows.append({"protocol": name, "way": way, **TASK.metrics(errors), **on_map})
    return pl.DataFrame(rows).drop("mean_gap_s")


def plot(test, city, model, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(3, 3, figsize=(18, 18), layout="tight")
    for row, ax in zip(np.random.default_rng(0).permutation(len(test)), axes.flat, strict=False):
        trip = test.take([row])
        wl.match(trip, city).plot(ax)
        found = model.predict(sparse(trip, 120), city, every_s=10)
        colours = np.where(found["status"] == "ok", "red", "orange")
        sizes = np.where(found["observed"], 160, 25)
        ax.scatter(found["lon"], found["lat"], sizes, "none", edgecolors=colours, zorder=6)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips", type=Path)
    parser.add_argument("map", type=Path)
    parser.add_argument("--other", metavar="COMMAND")
    parser.add_argument("--plot", metavar="PICTURE", type=Path)
    options = parser.parse_args()
    trips = wl.read_trips(options.trips)
    city = wl.read_city(options.map, around=trips)
    held_out = np.unique(trips.table["driver"].to_numpy(), return_inverse=True)[1] % 4 == 3
    train, test = (trips.take(np.flatnonzero(rows)) for rows in (~held_out, held_out))
    models = {}
    for name, given in {"model": train, "model from thinned trips": sparse(train, 120)}.items():
        start = time.process_time()
        models[name] = wl.fit("recovery", given, city, engine="classic", jobs=1)
        print(f"{name}: {len(given):,} trips, {time.process_time() - start:.1f} s of CPU")
    with pl.Config(float_precision=2, tbl_rows=-1):
        print(route_table(test, city, models, options))
        print(recovery_table(test, city, models))
    if options.plot:
        plot(test, city, models["model"], options.plot)


if __name__ == "__main__":
    main()
