"""Whether `similar`, `destination` and `driver` mean what they say on held-out trips.

python benchmarks/honest_answers.py similar|destination|driver TRIPS MAP [--every 6]
"""

import argparse
from dataclasses import replace

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import waylore as wl
from waylore._core import ragged
from waylore.engines import Config
from waylore.engines.classic.destination import ClassicDestination
from waylore.engines.classic.driver import ClassicDriver
from waylore.engines.classic.similar import ClassicSimilar
from waylore.model.splits import split_trips
from waylore.tasks import Dataset, find_task
from waylore.tasks.destination import any_stage_protocol


def similar(data: Dataset) -> None:
    """Half of the last 3,000 trips lose their times. A fair search lists them half of the time."""
    task, data = find_task("similar"), data.take(np.arange(len(data))[-3000:])
    trips, untimed = data.trips, np.random.default_rng(0).random(len(data)) < 0.5
    time = np.where(untimed[ragged.owners(trips.offsets)], np.nan, trips.time)
    asked = task.ask(data.with_trips(replace(trips, time=time)), task.options()).questions
    for name, model in {
        "nothing imputed": replace(ClassicSimilar.unfitted(), unknown_timing=0),
        "imputed": ClassicSimilar.unfitted(),
    }.items():
        found = np.array(model.predict(asked).to_series().to_list())
        first, ten = (untimed[found[~untimed, :top]].mean() for top in (1, 10))
        print(f"{name}: untimed are {first:.0%} of timed trips' best matches, {ten:.0%} of ten")


def destination(data: Dataset) -> None:
    task = find_task("destination")
    prepared = split_trips(task, data, 0.1, 0)
    model = ClassicDestination.fit(prepared.training, Config())
    protocols = [task.protocol(prepared.test, 0, name) for name in task.protocol_names[1:]]
    for protocol in (*protocols, any_stage_protocol(prepared.test, 1)):
        answers = model.predict(protocol.questions)
        said = answers.select(pl.sum_horizontal("^probability_.*$")).to_series().mean()
        hits = task.errors(protocol, answers)["top5"].mean()
        print(f"{protocol.name}: the five are given {said:.1%}, and hold {hits:.1%}")


def driver(data: Dataset) -> None:
    """Fleets of several sizes are asked about their own later trips, and about strangers'."""
    task, drivers = find_task("driver"), data.trips.table["driver"]
    busiest = drivers.value_counts().sort("count", "driver", descending=True)["driver"]
    busiest = busiest[:200].shuffle(0)
    half = len(busiest) // 2
    for size in (3, 10, half):
        ours, theirs = (
            data.take(np.flatnonzero(drivers.is_in(some.implode())))
            for some in (busiest[:size], busiest[half:])
        )
        prepared = split_trips(task, ours, 0.2, 0)
        model = ClassicDriver.fit(prepared.training, Config())
        later = np.flatnonzero(theirs.trips.departure >= prepared.test.trips.departure.min())
        tables = []
        for part in (prepared.test, theirs.take(later)):
            answers = model.predict(task.protocol(part, 0).questions)
            answers = answers.with_columns(status=pl.lit("ok"), actual=part.trips.table["driver"])
            tables.append(task.present(answers, task.options(), part))
        own, other = (table["status"] != "ok" for table in tables)
        right = tables[0]["driver"] == tables[0]["actual"]
        chance = pl.concat([table["probability_unknown"] for table in tables])
        auc = roc_auc_score(np.arange(len(chance)) >= len(own), chance)
        print(
            f"{size} drivers: unknown for {other.mean():.0%} of strangers' trips and "
            f"{own.mean():.0%} of their own (AUC {auc:.2f}); {right.mean():.0%} of their own are "
            f"right, and {right.filter(~own).mean() or 0:.0%} of those marked ok"
        )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (similar, destination, driver)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=checks)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--every", type=int, default=1, help="take one trip in so many")
    arguments = parser.parse_args()
    trips = wl.read_trips(arguments.trips)
    trips = trips.take(np.arange(0, len(trips), arguments.every))
    checks[arguments.task](Dataset(wl.match(trips, arguments.map)))
