"""Transport modes on GeoLife: five folds by user, or how well whole days are cut into legs.

python benchmarks/geolife_modes.py GEOLIFE_FOLDER [--map BEIJING] [--cutting]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
from sklearn.model_selection import GroupKFold

from waylore._core import ragged
from waylore._core.geometry import bearing_rad, turn_rad
from waylore.city import City, read_city
from waylore.engines import Config
from waylore.engines.classic.mode import ClassicMode
from waylore.evaluation.scoring import intervals
from waylore.tasks import Dataset, TrainingData, statuses
from waylore.tasks.legs import find_legs
from waylore.tasks.mode import TASK, UNKNOWN, labelled_legs, mode_errors
from waylore.trips import Trips, read_trips
from waylore.trips.cleaning.cutting import GAP_S

NEAR_S = 120


def plain_kinematics(legs: Trips) -> np.ndarray:
    """The usual statistics of speed, acceleration, jerk and turning, from fix to fix."""
    bearing = bearing_rad(np.roll(legs.lon, 1), np.roll(legs.lat, 1), legs.lon, legs.lat)
    fixes = pl.DataFrame(
        {
            "leg": ragged.owners(legs.offsets),
            "time": legs.time,
            "metres": legs.step_m(),
            "turn": np.abs(turn_rad(np.roll(bearing, 1), bearing)),
        }
    )
    seconds, speed, metres = pl.col("seconds"), pl.col("speed"), pl.col("metres")
    steps = (
        fixes.with_columns(seconds=pl.col("time").diff().over("leg"))
        .filter(seconds > 0)
        .with_columns(speed=metres / seconds, turning=pl.col("turn") / seconds)
        .with_columns(acceleration=speed.diff().over("leg") / seconds)
        .with_columns(jerk=pl.col("acceleration").diff().over("leg") / seconds)
    )
    series = pl.col("speed", "acceleration", "jerk", "turning").abs()
    statistics = [series.mean(), series.std(), *map(series.quantile, (0.25, 0.5, 0.75, 0.95))]
    table = steps.group_by("leg", maintain_order=True).agg(
        *(each.name.suffix(f"_{number}") for number, each in enumerate(statistics)),
        metres.sum(),
        seconds.sum(),
        mean_speed=metres.sum() / seconds.sum(),
        stop_rate=(speed < 0.6).sum() / metres.sum(),
        heading_rate=(pl.col("turn") > 0.33).sum() / metres.sum(),
    )
    return table.drop("leg").to_numpy()


def five_folds(trips: Trips, city: City | None) -> pl.DataFrame:
    """Each usable leg's user, fold and mode, and each method's prediction."""
    data = Dataset(trips, city)
    table, rows = statuses(data, TASK.exclusions(data))
    print("Trips:", dict(table["status"].value_counts(sort=True).iter_rows()))
    data = data.take(rows)
    table, kinematics = data.trips.table, plain_kinematics(data.trips)
    modes, found = table["mode"].to_numpy(), []
    folds = GroupKFold(5).split(rows, groups=table["driver"].to_numpy())
    for fold, (rest, test) in enumerate(folds):
        known, asked = data.take(rest), TASK.protocol(data.take(test), 0).questions
        split = TASK.split(known, 0, 0)
        training = TrainingData(TASK, known.take(split.train), known.take(split.validation), 0)
        started = time.process_time()
        model = ClassicMode.fit(training, Config())
        print(f"Fold {fold + 1}: fitted in {time.process_time() - started:.0f} s of CPU")
        plain = lgb.LGBMClassifier(verbose=-1).fit(kinematics[rest], modes[rest])
        answers = {
            "commonest mode": TASK.baselines(training)["commonest mode"](asked)["mode"],
            "plain kinematics": pl.Series(plain.predict(kinematics[test]).tolist()),
            "classic": model.predict(replace(asked, map=None))["mode"],
        }
        if city is not None:
            answers["classic with map"] = model.predict(asked)["mode"]
        found.append(table[test].with_columns(fold=fold, **answers))
    return pl.concat(found)


def print_scores(found: pl.DataFrame) -> None:
    print(f"{len(found):,} legs from {found['driver'].n_unique()} users")
    users = found["driver"].rank("dense")
    for method in found.columns[found.columns.index("fold") + 1 :]:
        errors = mode_errors(found["mode"], found[method].replace(UNKNOWN, None))
        low, high = intervals(TASK, errors.with_columns(_group=users), 0)["accuracy_pct"]
        scores = ", ".join(f"{name} {value:.3f}" for name, value in TASK.metrics(errors).items())
        by_fold = found.group_by("fold", maintain_order=True).agg(
            (pl.col("mode") == pl.col(method)).mean() * 100
        )
        folds = by_fold["mode"].round(1).to_list()
        print(f"{method:18} {scores}; accuracy {low:.1f} to {high:.1f}; folds {folds}")


def print_cutting(trips: Trips) -> None:
    """Compare legs with labels, on the files that have labels for 90% of their distance."""
    step_m = trips.step_m()
    labelled_m = ragged.sums(step_m * trips.fix_mode.is_not_null().to_numpy(), trips.offsets)
    chosen = (labelled_m > 0.9 * ragged.sums(step_m, trips.offsets)) & trips.timed
    trips = trips.take(np.flatnonzero(chosen))
    legs, truth = find_legs(trips), labelled_legs(trips)
    print(f"{len(trips):,} files: {len(truth.trip):,} labelled legs, {len(legs.trip):,} found")
    print("Ended by:", dict(legs.ended_by.value_counts(sort=True).iter_rows()))

    leg = np.full(len(trips.time), -1)
    offsets, inside = ragged.spans(legs.start + 1, legs.fixes - 1)
    leg[inside] = ragged.owners(offsets)
    file = ragged.owners(trips.offsets)
    # The path across a long gap was not observed, so it is not counted.
    seen_m = trips.step_m() * (np.diff(trips.time, prepend=np.nan) <= GAP_S)
    fixes = pl.DataFrame({"file": file, "leg": leg, "mode": trips.fix_mode, "metres": seen_m})
    fixes = fixes.drop_nulls("mode")
    in_legs = fixes.filter(pl.col("leg") >= 0)
    print(f"Labelled distance within legs: {in_legs['metres'].sum() / fixes['metres'].sum():.1%}")
    for part in ("file", "leg"):
        main = in_legs.group_by(part, "mode").len().group_by(part).agg(pl.col("len").max())
        print(f"Fixes in their {part}'s main mode: {main['len'].sum() / len(in_legs):.1%}")

    clock = trips.time - trips.departure[file] + file * 1e8  # so that files never meet
    follows = (truth.trip[1:] == truth.trip[:-1]) & (truth.mode[1:] != truth.mode[:-1]).to_numpy()
    changes = np.column_stack([truth.start[:-1] + truth.fixes[:-1] - 1, truth.start[1:]])[follows]
    edges = np.union1d(legs.start, legs.start + legs.fixes - 1)
    cuts = (legs.start + legs.fixes - 1)[(legs.ended_by == "change").to_numpy()]
    found = _near(clock[changes], clock[edges]).any(axis=1)
    real = _near(clock[cuts], np.sort(clock[changes.ravel()]))
    print(f"Labelled changes of mode with a cut within {NEAR_S} s: {found.mean():.1%}")
    print(f"Cuts at a change with a labelled one within {NEAR_S} s: {real.mean():.1%}")


def _near(instants: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.searchsorted(others, instants + NEAR_S) > np.searchsorted(others, instants - NEAR_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--map", type=Path)
    parser.add_argument("--cutting", action="store_true")
    arguments = parser.parse_args()
    users = [labels.parent for labels in arguments.folder.rglob("labels.txt")]
    if arguments.cutting:
        print_cutting(read_trips(users, cut=False))
    else:
        print_scores(five_folds(read_trips(users), arguments.map and read_city(arguments.map)))


if __name__ == "__main__":
    main()
