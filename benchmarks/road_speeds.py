"""What `speeds` leaves out, how often it finds a change, and what its file does for OSRM.

    python benchmarks/road_speeds.py rows TRIPS MAP
    python benchmarks/road_speeds.py changes TRIPS MAP
    python benchmarks/road_speeds.py streets TRIPS MAP
    python benchmarks/road_speeds.py undriven TRIPS MAP
    python benchmarks/road_speeds.py router TRIPS MAP
    python benchmarks/road_speeds.py limits TRIPS MAP
    python benchmarks/road_speeds.py osrm TRIPS MAP --osrm PACKAGE [--algorithm ch|mld]

PACKAGE is the `osrm` folder of the wheel `osrm-bindings`. OSRM is asked over HTTP on 127.0.0.1.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import osrm_peer
import polars as pl
from scipy import stats

import waylore as wl
from waylore._core import ragged
from waylore.city import ROAD_CLASSES, roads_only
from waylore.engines.common.journeys import prior_router, prior_row_seconds, rush_factor
from waylore.engines.common.trip_statistics import SegmentTimes
from waylore.mobility.corridors import find_corridors, named_segments, street_traversals
from waylore.mobility.osrm import write_speed_file
from waylore.mobility.periods import DAY_MINUTES, Grouping, Period
from waylore.mobility.speed_changes import compare, with_q_values
from waylore.mobility.speeds import free_flow_speeds
from waylore.mobility.traversals import Verdict, by_segment, screen, used_traversals
from waylore.mobility.undriven import DrivenTotals, predicted_speeds_mps
from waylore.roads.streets import street_network
from waylore.routing.router import fastest_routes

RANDOM_SPLITS = 8
STREETS = 40
ROUTES = 2_000
MOST_TRIPS, FEW_TRIPS, FITTED_TRIPS = 50_000, 300, 1_000


def rows(matched, options):
    verdicts, used = screen(matched), used_traversals(matched)
    print({kind.name.lower(): f"{(verdicts == kind).mean():.1%}" for kind in Verdict})
    kept = sum(map(len, by_segment([used], matched.city)))
    print(f"at the kerb: {(len(used) - kept) / len(verdicts):.2%}; kept {kept / len(verdicts):.1%}")
    for least in (1, 3):
        start = time.process_time()
        table = wl.speeds(matched, min_traversals=least)
        seconds, kmh = time.process_time() - start, table["speed_kmh"]
        print(
            f"{least}+: {len(table):,} rows, {kmh.min():.1f} to {kmh.max():.0f} km/h",
            f"{seconds:.1f} s",
        )
    shown = table.select("name", "road_class", "length_m", "hour", "traversals", "^speed_kmh.*$")
    print(shown.top_k(5, by="speed_kmh"), shown.bottom_k(5, by="speed_kmh"))


def changes(matched, options):
    """Odd against even dates among the weekdays, then random halves of them."""
    batches = list(by_segment([used_traversals(matched, drivers=True)], matched.city))
    day = pl.col("minute") // DAY_MINUTES
    days = np.unique(np.concatenate([batch.select(day.unique()).to_series() for batch in batches]))
    days = days[(days + 3) % 7 < 5]
    odd = pl.Series(days).cast(pl.Date).dt.day().to_numpy() % 2 == 1
    print(f"{odd.sum()} odd and {(~odd).sum()} even weekdays")

    def compared(second, slower=1.0):
        periods = [Period([(one, one) for one in days[half]], [], []) for half in (~second, second)]
        factor = pl.when(day.is_in(days[second].tolist())).then(slower).otherwise(1.0)
        altered = (batch.with_columns(pl.col("seconds") * factor) for batch in batches)
        table = pl.concat(compare(batch, Grouping([], {}, None), periods, 3) for batch in altered)
        return with_q_values(table).drop_nulls("p_value")

    def share(table):
        return table["change"].is_in(["slower", "faster"]).mean()

    table, planted = compared(odd), compared(odd, 1.25)
    busy = pl.min_horizontal("traversals_before", "traversals_after") >= 100
    print(
        f"changed: {share(table):.1%} of {len(table):,};", (table["q_value"] < 0.05).sum(), "by q"
    )
    print(f"Welch's test on the passes' speeds: {welch(batches, days, odd):.1%}")
    print(f"found, if 20% slower: {(planted['change'] == 'slower').mean():.0%}")
    if len(table.filter(busy)):
        found = (planted.filter(busy)["change"] == "slower").mean()
        print(f"100+ passes: changed {share(table.filter(busy)):.1%}, found {found:.0%}")
    random = np.random.default_rng(0)
    shares = [share(compared(random.permutation(odd))) for _ in range(RANDOM_SPLITS)]
    print(f"random halves: {np.mean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


def welch(batches, days, odd):
    """The share of segments that change if every pass is taken to be independent."""
    day, kmh = pl.col("minute") // DAY_MINUTES, pl.col("metres") / pl.col("seconds")
    first, second = (
        pl.concat(
            batch.filter(day.is_in(days[half].tolist()))
            .group_by("segment")
            .agg(mean=kmh.mean(), deviation=kmh.std(), count=pl.len())
            for batch in batches
        ).filter(pl.col("count") >= 3)
        for half in (odd, ~odd)
    )
    moments = first.join(second, "segment").drop("segment").to_numpy().T
    return (stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue < 0.05).mean()


def streets(matched, options):
    """Figures from runs along part of a street, over those of runs that drove all of it."""
    city, ratios = matched.city, []
    names = city.pieces["name"].gather(matched.routes.segment >> 1).drop_nulls()
    for name in names.value_counts().top_k(STREETS, by=["count", "name"])["name"]:
        passes = street_traversals(matched, named_segments(city, name), 0)
        runs = find_corridors(pl.concat(by_segment([passes], city)), city, name, (), 3).runs
        for one in runs.with_columns(scaled=pl.col("seconds") / pl.col("share")).partition_by(
            "segment"
        ):
            whole, part = one.filter(pl.col("share") >= 0.9), one.filter(pl.col("share") < 0.9)
            most = part.filter(pl.col("share") >= 0.6)["scaled"]
            if min(len(whole), len(most)) >= 10:
                mean = part["seconds"].sum() / part["share"].sum() / whole["scaled"].mean()
                ratios.append([mean, np.percentile(most, 95) / np.percentile(whole["scaled"], 95)])
    print(f"{len(ratios)} stretches. Quartiles of the ratio of means, and of 95th percentiles:")
    print(np.percentile(ratios, [25, 50, 75], axis=0).T.round(2))


def totals(matched, trips):
    passes = pl.concat(by_segment([used_traversals(matched.take(trips))], matched.city))
    sums = passes.group_by("segment").agg(pl.col("metres", "seconds").cast(float).sum())
    return DrivenTotals(*(column.to_numpy() for column in sums.sort("segment")))


def by_class(city, driven):
    """The map's speed, slowed by the fleet's ratio for the road's class."""
    network, seen = city.network, driven.segment
    mapped, taken = (
        np.bincount(network.road_class[seen], network.length_m[seen] / mps, len(ROAD_CLASSES))
        for mps in (network.speed_mps[seen], driven.metres / driven.seconds)
    )
    ratio = np.where(taken > 0, mapped / np.maximum(taken, 1e-9), mapped.sum() / taken.sum())
    return network.speed_mps * np.minimum(ratio, 1)[network.road_class]


def with_filled_limits(city):
    """With the predicted limits that are more likely than not."""
    sure = wl.roads.classify(roads_only(city), target="maxspeed").filter(
        pl.col("probability") >= 0.5
    )
    kmh = pl.Series(city.network.segment_id).replace_strict(
        sure["segment_id"], sure["maxspeed_kmh"], default=None
    )
    speed_mps = (
        (kmh / 3.6).fill_null(pl.Series(city.network.speed_mps)).to_numpy().astype(np.float32)
    )
    return replace(city, network=city.network._replace(speed_mps=speed_mps))


def held_out_streets(matched):
    """For each exam: the totals to learn from in each fold, its segments, and the true totals.

    Passes of one trip share their errors, so the truth always comes from other trips.
    """
    city = matched.city
    order = np.argsort(matched.trips.at_start(matched.trips.time), kind="stable")
    order = order[:: len(order) // MOST_TRIPS + 1]
    street = np.repeat(street_network(city).street, 2)
    earlier, later = (totals(matched, np.sort(half)) for half in np.array_split(order, 2))
    fold = np.random.default_rng(0).permutation(street.max() + 1)[street] % 5
    kept = (fold[earlier.segment] != number for number in range(5))
    folds = [(DrivenTotals(*(c[one] for c in earlier)), fold == n) for n, one in enumerate(kept)]
    few = totals(matched, np.sort(order[: len(order) // 2][:FEW_TRIPS]))
    unseen = ~np.isin(street, street[few.segment])
    return {"five folds": folds, f"not driven in {FEW_TRIPS} trips": [(few, unseen)]}, later


def speed_errors(city, folds, truth, predict):
    """Over the segments with three passes' worth of metres, in proportion to their length."""
    mps = np.full(len(city), np.nan)
    for driven, held in folds:
        found = predict(city, driven)
        mps[held] = np.where(np.isnan(found), city.network.speed_mps, found)[held]
    length_m, mps = city.network.length_m[truth.segment], mps[truth.segment]
    scored = np.isfinite(mps) & (truth.metres > 2.5 * length_m)
    length_m, mps, actual = length_m[scored], mps[scored], (truth.metres / truth.seconds)[scored]
    error_s, total_s = length_m / mps - length_m / actual, (length_m / actual).sum()
    return (
        f"{3.6 * np.average(abs(mps - actual), weights=length_m):.1f} km/h; time off by "
        f"{abs(error_s).sum() / total_s:.1%}, bias {error_s.sum() / total_s:+.1%}; {len(mps):,}"
    )


def undriven(matched, options):
    """Predict the speeds that later trips find on streets that were held out."""
    city, filled = matched.city, with_filled_limits(matched.city)
    methods = {
        "map": lambda city, _: city.network.speed_mps,
        "by class": by_class,
        "regression": predicted_speeds_mps,
    }
    exams, truth = held_out_streets(matched)
    for (exam, folds), (name, predict) in product(exams.items(), methods.items()):
        print(f"{exam}, {name}:", speed_errors(city, folds, truth, predict))
        if (filled.network.speed_mps != city.network.speed_mps).any():
            print("  with filled limits:", speed_errors(filled, folds, truth, predict))


def router(matched, options):
    """Travel time by `classic` from few trips, with undriven roads predicted or by their class."""
    order = np.argsort(matched.trips.departure, kind="stable")
    earlier, later = np.array_split(order, 2)
    train, test = (
        matched.take(np.sort(rows[:: len(rows) // count + 1]))
        for rows, count in ((earlier, FITTED_TRIPS), (later, ROUTES))
    )
    by_class_only = patch.object(SegmentTimes, "with_undriven", lambda self, *_: self)
    for label, context in (("by class", by_class_only), ("regression", nullcontext())):
        with context:
            model = wl.fit("travel-time", train, engine="classic")
        for exam in ("driven route", "origin and destination"):
            found = wl.evaluate("travel-time", train, engine=model, test=test, exam=exam)
            score = next(one for one in found.scores if one.engine == "classic")
            print(f"{label}, {exam}: MAE {score.metrics['mae_s']:.1f} s on {score.trips:,} trips")


def limits(matched, options):
    """Travel time with no model, and free-flow speeds, with and without filled-in limits."""
    tested = matched.take(np.flatnonzero(is_fair(matched))[-ROUTES:])
    trips, actual_s = tested.trips, tested.trips.duration_s
    ends = [(at(trips.lon), at(trips.lat)) for at in (trips.at_start, trips.at_end)]
    passes = pl.concat(by_segment([used_traversals(matched)], matched.city))
    free = free_flow_speeds(passes, matched.city).filter("free_flow_observed")
    filled = with_filled_limits(matched.city)
    changed = filled.network.speed_mps != matched.city.network.speed_mps
    share = np.average(changed[tested.routes.segment], weights=tested.routes.metres)
    print(f"{len(trips):,} trips; {share:.0%} of their length has a changed speed")
    free = free.filter(changed[free["segment"]])
    for label, city in (("tagged", matched.city), ("filled", filled)):
        seconds = {
            "driven route": ragged.sums(
                prior_row_seconds(city, tested.routes), tested.routes.offsets
            ),
            "two places": fastest_routes(prior_router(city), *ends).seconds,
        }
        for exam, predicted_s in seconds.items():
            predicted_s = predicted_s * rush_factor(
                city, trips.local_time(trips.at_start(trips.time))
            )
            true_s, predicted_s = (one[np.isfinite(predicted_s)] for one in (actual_s, predicted_s))
            scaled_s = predicted_s * np.median(true_s / np.maximum(predicted_s, 1))
            errors = (f"{abs(one - true_s).mean():.0f} s" for one in (predicted_s, scaled_s))
            print(f"{label}, {exam}: MAE, and after one factor:", *errors)
        error = 3.6 * city.network.speed_mps[free["segment"]] - free["free_flow_kmh"].to_numpy()
        print(f"  free flow on {len(free):,} changed segments: MAE {abs(error).mean():.1f} km/h")


def is_fair(matched):
    """Whole trips of 300 m or more, and of 2 to 60 minutes."""
    long_enough = matched.routes.length_m >= 300
    return matched.whole & long_enough & (abs(matched.duration_s - 1860) <= 1740)


def osrm(matched, options):
    """Learn speeds from the first nine tenths of the trips, and time the last from end to end."""
    cut, random = len(matched) * 9 // 10, np.random.default_rng(0)
    table = wl.speeds(matched.take(np.arange(cut)), osrm=True)
    fair = is_fair(matched)
    tested = matched.take(random.permutation(cut + np.flatnonzero(fair[cut:]))[:ROUTES])
    trips = tested.trips
    ends = [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
    print(
        f"{len(table):,} pairs of nodes, {table['observed'].sum():,} observed; {len(trips):,} trips"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base, file = folder / "map.osrm", folder / "speeds.csv"
        copy = shutil.copyfile(options.map, folder / "map.osm.pbf")
        osrm_peer.run(
            options.osrm, "extract", "-p", options.osrm / "share" / "profiles" / "car.lua", copy
        )
        if options.algorithm == "mld":
            osrm_peer.run(options.osrm, "partition", base)
        update = "customize" if options.algorithm == "mld" else "contract"
        # An update stays in the prepared map, so each file holds all of the one before.
        for label, speeds in {
            "no file": None,
            "observed": table.filter("observed"),
            "whole": table,
        }.items():
            if speeds is None:
                osrm_peer.run(options.osrm, update, base)
            else:
                write_speed_file(speeds, file)
                log = osrm_peer.run(options.osrm, update, base, "--segment-speed-file", file)
                used = int(re.search(r"Used (\d+) speeds from \S+speeds.csv", log)[1])
                print(f"{label}: osrm-{update} used {used:,} of {len(speeds):,} lines")
            with server(options, base) as route:
                routes = [route(*points) for points in zip(*ends, strict=True)]
            report(label, routes, tested, speeds)


def report(label, routes, tested, speeds):
    found = np.array([route is not None for route in routes])
    legs = [route["legs"][0] for route in routes if route]
    error_s = np.array([leg["duration"] for leg in legs]) - tested.trips.duration_s[found]
    print(
        f"{label}: MAE {abs(error_s).mean():.0f} s, bias {error_s.mean():+.0f} s;",
        len(legs),
        "routes",
    )
    if speeds is None:
        return
    steps = pl.concat(
        pl.DataFrame(
            {
                "from_node": np.array(notes["nodes"][:-1], np.int64),
                "to_node": np.array(notes["nodes"][1:], np.int64),
                "metres": np.array(notes["distance"], float),
                "seconds": np.array(notes["duration"], float),
            }
        )[1:-1]
        for notes in (leg["annotation"] for leg in legs)
    )
    named = steps.join(speeds, ["from_node", "to_node"])
    agree = (named["seconds"] - 3.6 * named["metres"] / named["speed_kmh"]).abs() <= 0.15
    observed = named.filter("observed")["metres"].sum() / steps["metres"].sum()
    print(f"  steps timed as the file says: {agree.mean():.2%}; on observed roads: {observed:.1%}")


@contextmanager
def server(options, base):
    """Start OSRM. Yields a function from two points to their route, or to None."""

    def route(*points):
        connection = HTTPConnection("127.0.0.1", port)
        places = "{:.6f},{:.6f};{:.6f},{:.6f}".format(*points)
        query = "overview=false&annotations=nodes,distance,duration"
        connection.request("GET", f"/route/v1/car/{places}?{query}")
        return json.load(connection.getresponse()).get("routes", [None])[0]

    with osrm_peer.routed(options.osrm, base, options.algorithm) as (_, port):
        yield route


def main():
    studies = {
        study.__name__: study for study in (rows, changes, streets, undriven, router, limits, osrm)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("trips", type=Path)
    parser.add_argument("map", type=Path)
    parser.add_argument("--osrm", type=Path)
    parser.add_argument("--algorithm", choices=["ch", "mld"], default="mld")
    options = parser.parse_args()
    studies[options.study](wl.match(options.trips, options.map), options)


if __name__ == "__main__":
    main()
