"""The main job: match, try every task that the data supports, and write it all down."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from waylore.analysis.evaluation import Evaluation, evaluate_task
from waylore.analysis.fitting import check_engines
from waylore.analysis.match_files import write_matches
from waylore.analysis.model import Model
from waylore.analysis.model_files import write_model
from waylore.analysis.outcome import Analysis
from waylore.engines import ASKING_ENGINE, ENGINE_TASKS, Effort
from waylore.errors import InputError
from waylore.matching import frames, partitions
from waylore.report import Section, render_report
from waylore.storage import PathLike, whole_folder
from waylore.tables import write_table
from waylore.tasks import TASK_NAMES, Dataset, Request, Task, UnsuitedError, find_task, sift
from waylore.trips.clock import as_datetimes

_WORTHWHILE_S = 150.0
"""`auto` gives a short budget to the first tasks, rather than too little to each."""
_COLUMNS = {
    "travel-time": {
        "seconds": "expected_s",
        "seconds_p10": "expected_s_p10",
        "seconds_p90": "expected_s_p90",
    },
    "anomaly": {"score": "anomaly_score", "reason": "anomaly_reason"},
}
"""The predictions that go in the table of trips, and their names there."""


def run_analysis(
    data: Dataset, output: PathLike, engines: Sequence[str], effort: Effort, seed: int
) -> Analysis:
    """Write the folder of results, whole or not at all."""
    if ASKING_ENGINE in engines:
        raise InputError(
            "analyze does not run trajmllm: use evaluate or predict, a task at a time."
        )
    check_engines(engines, "travel-time")  # the one task that every engine answers
    with whole_folder(output, "an analysis") as folder:
        write_matches(partitions(data.matched), folder)
        write_table(data.matched.speed_table(), folder / "speeds.parquet")
        evaluations, skipped = _evaluate_all(data, engines, effort, seed)
        for name, evaluation in evaluations.items():
            write_model(evaluation.best, folder / "models" / name)
        analysis = Analysis(Path(output), _trip_table(data, evaluations), evaluations, skipped)
        write_table(analysis.trips, folder / "trips.parquet")
        (folder / "metrics.json").write_text(as_json(analysis.metrics), encoding="utf-8")
        sections = [
            Section(name, found.sheets(), found.notes()) for name, found in evaluations.items()
        ]
        page = render_report(data.matched, analysis.trips, sections, skipped)
        (folder / "report.html").write_text(page, encoding="utf-8")
    return analysis


def as_json(value: object) -> str:
    """Strict JSON, in which a figure that could not be worked out is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)


def _evaluate_all(
    data: Dataset, engines: Sequence[str], effort: Effort, seed: int
) -> tuple[dict[str, Evaluation], dict[str, str]]:
    evaluations, skipped = {}, {}
    left_s, least_s = effort.budget_s, 0 if "trajcogn" in engines else _WORTHWHILE_S
    suited = [_is_suited(find_task(name), data) for name in TASK_NAMES]
    for done, name in enumerate(TASK_NAMES):
        share_s = min(max(left_s / max(sum(suited[done:]), 1), least_s), left_s)
        shared = replace(effort, budget_s=max(share_s, 0))
        able = [engine for engine in engines if engine == "auto" or name in ENGINE_TASKS[engine]]
        try:
            if not able:
                raise UnsuitedError(f"{name} needs an engine other than {' or '.join(engines)}.")
            evaluations[name] = evaluate_task(find_task(name), data, able, shared, seed)
            scores = evaluations[name].scores
            left_s -= next((one.fit_s or 0 for one in scores if one.engine == "trajcogn"), 0)
        except UnsuitedError as error:
            skipped[name] = str(error)
    return evaluations, skipped


def _is_suited(task: Task[Any, Any], data: Dataset) -> bool:
    return len(sift(data, task.faults(data))[1]) >= task.fewest_trips


def _trip_table(data: Dataset, evaluations: dict[str, Evaluation]) -> pl.DataFrame:
    trips = data.trips
    table = trips.table.with_columns(
        *frames.summary_frame(data.matched).drop("trip_id"),
        departure=as_datetimes(trips.departure),
        duration_s=pl.Series(trips.duration_s, nan_to_null=True),
        fixes=trips.fix_counts,
    )
    for name, columns in _COLUMNS.items():
        model = evaluations[name].best if name in evaluations else Model.unfitted(find_task(name))
        answers = model.respond(data, Request())
        table = table.with_columns(answers[old].alias(new) for old, new in columns.items())
    held_out = np.zeros(len(trips), bool)
    if "travel-time" in evaluations:
        held_out[evaluations["travel-time"].test_rows] = True
    return table.with_columns(expected_held_out=held_out)
