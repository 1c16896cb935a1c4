"""From the main job's results to its report."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from waylore.analysis.evaluation import Evaluation
from waylore.analysis.showcase import Results, listings, showcase
from waylore.engines import ASKING_ENGINE
from waylore.report.charts import Chart
from waylore.report.error_plots import error_charts
from waylore.report.page import render_report
from waylore.report.scores import Entrant, Section
from waylore.trips.clock import local_time

if TYPE_CHECKING:
    from waylore.analysis.second_opinion import SecondOpinion

_PLOTTED_TASKS = ("travel-time", "destination")
_PLOTTED_TRIPS = 2_000


def report_page(
    results: Results,
    speed_sums: pl.DataFrame,
    skipped: dict[str, str],
    samples: dict[str, Evaluation],
    opinion: "SecondOpinion | None",
) -> str:
    """The report as HTML. `samples` are the scores on the trips that trajmllm was asked about."""
    sections = []
    for found in results.evaluations.values():
        chosen = next(name for name, model in found.models.items() if model is found.best)
        sections.append(_section(found, chosen)._replace(charts=_charts(results, found, chosen)))
        sections += [
            _section(sample, ASKING_ENGINE)._replace(sampled=True)
            for sample in samples.values()
            if sample.task is found.task
        ]
    lists = listings(results)
    shown = showcase(results, lists, *(({}, []) if opinion is None else opinion.on(results, lists)))
    return render_report(results.data.matched, results.table, speed_sums, shown, sections, skipped)


def _section(found: Evaluation, chosen: str) -> Section:
    task, metric = found.task, found.task.headline
    entrants = [
        Entrant(one.engine, one.engine in found.models, one.metrics[metric], *one.intervals[metric])
        for one in found.scores
        if one.exam == task.protocol_names[0] and np.isfinite(one.metrics[metric])
    ]
    tested, sheets = found.scores[0].trips, found.sheets()
    return Section(
        task.name, task.higher_is_better, entrants, chosen, tested, sheets, found.notes()
    )


def _charts(results: Results, found: Evaluation, chosen: str) -> list[Chart]:
    task = found.task
    if task.name not in _PLOTTED_TASKS:
        return []
    test = results.data.take(results.some(found.test_rows, _PLOTTED_TRIPS))
    exam = task.protocol(test, results.seed)
    marks = {
        name: task.errors(exam, model.answer(exam.questions))
        for name, model in found.models.items()
        if name != "auto" or name == chosen
    }
    hour = local_time(test.trips.departure, test.trips.timezone).hour
    return error_charts(task.name, marks, chosen, hour)
