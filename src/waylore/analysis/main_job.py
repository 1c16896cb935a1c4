"""The main job: match, try every task that the data supports, and write it all down."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike, whole_folder
from waylore._io.tables import write_table
from waylore.analysis.evaluation import Evaluation, evaluate_task
from waylore.analysis.fitting import check_engines
from waylore.analysis.match_files import write_matches
from waylore.analysis.model import Model
from waylore.analysis.model_files import write_model
from waylore.analysis.outcome import Analysis
from waylore.analysis.scoring import usable_trips
from waylore.engines import ASKING_ENGINE
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.matching import matched_trips
from waylore.tasks import TASK_NAMES, Dataset, Request, UnsuitedError, find_task
from waylore.trips.clock import as_datetimes

if TYPE_CHECKING:
    from waylore.analysis.second_opinion import SecondOpinion

_WORTHWHILE_S = 150.0
"""`auto` gives a short budget to the first tasks, rather than too little to each."""
_COLUMNS = {
    "travel-time": {
        "seconds": "expected_s",
        "seconds_p10": "expected_s_p10",
        "seconds_p90": "expected_s_p90",
    },
    "anomaly": {
        name: f"anomaly_{name}" for name in ("score", "reason", "size_m", "first_fix", "last_fix")
    },
}
"""The predictions that go in the table of trips, and their names there."""


def run_analysis(
    data: Dataset,
    output: PathLike,
    engines: Sequence[str],
    effort: TrajCognConfig,
    seed: int,
    opinion: "SecondOpinion | None" = None,
) -> Analysis:
    """Write the folder of results, whole or not at all. trajmllm comes in as the `opinion`."""
    from waylore.analysis.reporting import report_page
    from waylore.analysis.showcase import Results

    check_engines(engines, "travel-time")  # the one task that every engine answers
    learners = [engine for engine in engines if engine != ASKING_ENGINE] or ["classic"]
    with whole_folder(output, "an analysis") as folder:
        write_matches(Dataset(data.matched, jobs=data.jobs), folder)
        sums = matched_trips.speed_sums(data.matched)
        speeds = matched_trips.speeds_frame(sums, data.city, data.trips.simulated)
        write_table(speeds, folder / "speeds.parquet", data.city.credit)
        evaluations, learnt, skipped = _evaluate_all(data, learners, effort, seed)
        for name, evaluation in evaluations.items():
            write_model(evaluation.best, folder / "models" / name)
        results = Results(data, _trip_table(data, evaluations), evaluations, learnt, seed)
        write_table(results.table, folder / "trips.parquet")
        with limit_jobs(data.jobs):
            samples = {} if opinion is None else opinion.evaluations(results)
            page = report_page(results, sums, skipped, samples, opinion)
        (folder / "report.html").write_text(page, encoding="utf-8")
        analysis = Analysis(Path(output), results.table, evaluations | samples, skipped)
        (folder / "metrics.json").write_text(as_json(analysis.metrics), encoding="utf-8")
    return analysis


def as_json(value: object) -> str:
    """Strict JSON, in which a figure that could not be worked out is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)


def _evaluate_all(
    data: Dataset, engines: Sequence[str], effort: TrajCognConfig, seed: int
) -> tuple[dict[str, Evaluation], dict[str, Ints], dict[str, str]]:
    """By task: the scores, the trips that its models learnt from, or else why it was skipped."""
    evaluations, usable, learnt, skipped = {}, {}, {}, {}
    for task in map(find_task, TASK_NAMES):
        try:
            usable[task.name] = usable_trips(task, data, task.fewest_trips, seed)
        except UnsuitedError as error:
            skipped[task.name] = str(error)
    left_s, least_s = effort.budget_s, 0 if "trajcogn" in engines else _WORTHWHILE_S
    for done, (name, sifted) in enumerate(usable.items()):
        share_s = min(max(left_s / (len(usable) - done), least_s), left_s)
        shared = replace(effort, budget=max(share_s, 0))
        try:
            found = evaluate_task(find_task(name), data, engines, shared, seed, usable=sifted)
        except UnsuitedError as error:
            skipped[name] = str(error)
            continue
        evaluations[name], learnt[name] = found, np.setdiff1d(sifted.rows, found.test_rows)
        left_s -= next((one.fit_s or 0 for one in found.scores if one.engine == "trajcogn"), 0)
    return evaluations, learnt, skipped


def _trip_table(data: Dataset, evaluations: dict[str, Evaluation]) -> pl.DataFrame:
    trips = data.trips
    table = trips.table.with_columns(
        *matched_trips.summary_frame(data.matched).drop("trip_id"),
        departure=as_datetimes(trips.departure),
        duration_s=pl.Series(trips.duration_s, nan_to_null=True),
        fixes=trips.fix_counts,
    )
    for name, columns in _COLUMNS.items():
        model = evaluations[name].best if name in evaluations else Model.unfitted(find_task(name))
        answers = model.respond(data, Request())
        absent = pl.Series([None] * len(trips), dtype=pl.Float64)  # trajcogn gives no size_m
        table = table.with_columns(
            answers.get_column(old, default=absent).alias(new) for old, new in columns.items()
        )
    held_out = np.zeros(len(trips), bool)
    if "travel-time" in evaluations:
        held_out[evaluations["travel-time"].test_rows] = True
    return table.with_columns(expected_held_out=held_out)
