"""The table of `analyze`: a row for each trip, with its match, its ends and the tasks' answers."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.city.reading import forget_models
from waylore.engines.registry import AUTO, find_engine
from waylore.evaluation.results import Evaluation
from waylore.matching import MatchedTrips
from waylore.matching.matched_trips import summary_frame
from waylore.matching.preprocessing import OUTLIER
from waylore.model.cross_fitting import fold_models
from waylore.model.pipeline import Pipeline
from waylore.tasks import Dataset, Task, all_tasks
from waylore.trips.clock import as_datetimes
from waylore.workflows.trip_report import best_or_priors


def trip_table(
    data: Dataset, evaluations: dict[str, Evaluation], learnt: Mapping[str, Ints], seed: int
) -> pl.DataFrame:
    """`learnt` has, by task, the trips that its best model was fitted or tuned on."""
    trips = data.trips
    table = trips.table.with_columns(
        *summary_frame(data.matched).drop("trip_id"),
        departure=as_datetimes(trips.departure),
        duration_s=pl.Series(trips.duration_s, nan_to_null=True),
        fixes=trips.fix_counts,
    ).with_columns(_ends(data.matched))
    absent, flags = pl.Series([None] * len(trips), dtype=pl.Float64), {}
    for task in all_tasks():
        model = best_or_priors(task, evaluations) if task.trip_columns else None
        if model is not None:
            forget_models(data.city)
            if task.held_out_column is not None and task.name in learnt:
                answers = _unseen_answers(task, model, data, learnt[task.name], seed)
            else:
                answers = model.tabulate(data, task.standalone_options(data))
            table = table.with_columns(
                answers.get_column(old, default=absent).alias(new)
                for old, new in task.trip_columns.items()
            )
        if task.held_out_column is not None:
            tested = evaluations[task.name].test_rows if task.name in evaluations else np.arange(0)
            flags[task.held_out_column] = np.isin(np.arange(len(trips)), tested)
    return table.with_columns(**flags)


def _unseen_answers(
    task: Task[Any, Any], best: Pipeline, data: Dataset, seen: Ints, seed: int
) -> pl.DataFrame:
    """The best model's answers, and for the trips that it saw, the quickest engine's by folds."""
    engine = find_engine(AUTO) if find_engine(AUTO).answers(task) else best.members[0].engine
    unseen, parts = np.setdiff1d(np.arange(len(data)), seen), []
    for rows, model in chain([(unseen, best)], fold_models(task, engine, data, seen, seed)):
        some = data.take(rows)
        answers = model.tabulate(some, task.standalone_options(some))
        wanted = pl.selectors.by_name(*task.trip_columns, require_all=False)
        parts.append(answers.select(wanted, row=rows))
    return pl.concat(parts, how="diagonal_relaxed").sort("row")


def _ends(matched: MatchedTrips) -> Iterator[pl.Series]:
    """The position and street of each trip's first and last fix, outliers aside."""
    trips = matched.trips
    sound = np.flatnonzero(matched.fixes.status != OUTLIER)
    bounds = np.searchsorted(sound, trips.offsets)
    has_fix = bounds[1:] > bounds[:-1]
    source = pl.Series(np.cumsum(has_fix) - 1).set(pl.Series(~has_fix), None)
    for end, place in (("start", bounds[:-1]), ("end", bounds[1:] - 1)):
        fixes = sound[place[has_fix]]
        piece = pl.Series(matched.fix_segments[fixes] >> 1).replace(-1, None)
        street = matched.city.pieces["name"].gather(piece).cast(pl.String)
        for name, values in (
            ("lon", trips.lon[fixes]),
            ("lat", trips.lat[fixes]),
            ("street", street),
        ):
            yield pl.Series(f"{end}_{name}", values).gather(source)
