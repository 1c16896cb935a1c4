"""What the main job's report shows: the listed trips, what models say of them, and the scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import counted, log
from waylore.engines.base import Engine
from waylore.engines.chat import ChatConfig
from waylore.engines.registry import AUTO, find_engine
from waylore.evaluation.results import Evaluation, score_tables
from waylore.evaluation.run import in_order
from waylore.evaluation.scoring import score_all
from waylore.model.files import unfitted_pipeline
from waylore.model.fitting import Fitted, fit_chat
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.report.cases import Listing, Remark, Showcase, listed_rows
from waylore.report.charts import Chart
from waylore.report.error_plots import error_charts
from waylore.report.page import render_report
from waylore.report.scores import Entrant, Section
from waylore.tasks import OK, Dataset, Task, TrainingData, all_tasks, find_task
from waylore.tasks.base import ReportModel, TripDetails
from waylore.trips.clock import local_time

_LISTED = 30
_PLOTTED_TRIPS = 2_000


@dataclass(frozen=True, eq=False)
class Results:
    """What the main job has found."""

    data: Dataset
    table: pl.DataFrame
    evaluations: dict[str, Evaluation]
    learnt: dict[str, Ints]
    """By task, the trips that its models were fitted or tuned on."""
    seed: int

    def some(self, rows: Ints, most: int) -> Ints:
        """A random few, in random order. A smaller sample is the start of a larger one."""
        return np.random.default_rng(self.seed).permutation(np.sort(rows))[:most]


def listings(results: Results) -> list[Listing]:
    """The oddest trips, the worst matches, the latest arrivals, and some at random."""
    table = results.table.with_row_index("row").filter(pl.col("fixes") > 0)
    score = pl.col("anomaly_score")
    # Each kind of oddity has a ceiling of its own, so the top scores would all be of one kind.
    odd = table.filter(pl.col("anomaly_reason") != "ordinary").sort(
        score.rank("ordinal", descending=True).over("anomaly_reason"), -score, "row"
    )
    # Trips off the map all have a quality of 0, and would hide every route that went wrong.
    worst = table.filter(pl.col("fixes") > 1).sort("quality", -pl.col("fixes").cast(int), "row")
    worst = worst.sort(pl.int_range(pl.len()).over("status"), maintain_order=True)
    late = table.filter(pl.col("duration_s") > pl.col("expected_s_p90")).sort(
        pl.col("expected_s") - pl.col("duration_s"), "row"
    )
    held_out = table.filter("expected_held_out")
    pool = (held_out if len(held_out) else table)["row"].to_numpy()
    sample = pl.DataFrame({"row": results.some(pool, len(pool))})

    def listing(kind: str, title: str, rows: pl.DataFrame, note: str, none: str) -> Listing:
        count = f"{min(len(rows), _LISTED):,} of {len(rows):,}"
        first = rows["row"].head(_LISTED).to_numpy().astype(np.int64)
        return Listing(kind, title, note.format(count) if len(rows) else none, first)

    whose = "trips that the travel-time model never saw" if len(held_out) else "trips"
    return [
        listing(
            "odd",
            "Oddest trips",
            odd,
            "{} odd trips: the highest scores for each reason. A score of 1 or more is odd.",
            "No trip looks odd.",
        ),
        listing(
            "worst",
            "Worst matches",
            worst,
            "{} trips: the lowest quality among those not, partly and wholly matched.",
            "No trip has two fixes.",
        ),
        listing(
            "late",
            "Longest delays",
            late,
            "{} trips that took longer than their expected range.",
            "No timed trip took longer than its expected range.",
        ),
        listing(
            "sample",
            "Sample trips",
            sample,
            f"{{}} {whose}, drawn at random.",
            "No trip has a fix.",
        ),
    ]


def report_page(
    results: Results,
    speed_sums: pl.DataFrame,
    skipped: dict[str, str],
    samples: dict[str, Evaluation],
    review: "SampleReview | None",
) -> str:
    """The report as HTML. `samples` are the scores on the trips that `review` asked about."""
    sections = []
    for found in results.evaluations.values():
        chosen = next(name for name, model in found.models.items() if model is found.best)
        sections.append(_section(found, chosen)._replace(charts=_charts(results, found, chosen)))
        sections += [
            _section(sample, review.engine.name)._replace(sampled=True)
            for sample in samples.values()
            if review is not None and sample.task is found.task
        ]
    lists = listings(results)
    details = TripDetails(results.data, listed_rows(lists), results.seed)
    for task in all_tasks():
        if type(task).add_details is not Task.add_details:
            task.add_details(details, _report_models(results, task, details.rows))
    remarks = {} if review is None else review.remarks(results, lists, details.notes)
    shown = Showcase(lists, details, *_anchor_words(results, details.rows), remarks)
    reasons = {find_task(name): why for name, why in skipped.items()}
    return render_report(results.data.matched, results.table, speed_sums, shown, sections, reasons)


def best_or_priors(task: Task[Any, Any], evaluations: dict[str, Evaluation]) -> Pipeline | None:
    """The best fitted model for a task, or else one from physical priors if there can be one."""
    if task.name in evaluations:
        return evaluations[task.name].best.pipeline
    engine = find_engine(AUTO)
    has_priors = engine.answers(task) and engine.estimator(task).unfitted() is not None
    return unfitted_pipeline(task, engine) if has_priors else None


def _section(found: Evaluation, chosen: str) -> Section:
    task, metric = found.task, found.task.headline
    entrants = [
        Entrant(one.engine, one.engine in found.models, one.metrics[metric], *one.intervals[metric])
        for one in found.scores
        if one.exam == task.protocol_names[0] and np.isfinite(one.metrics[metric])
    ]
    return Section(
        task, entrants, chosen, found.scores[0].trips, score_tables(found), found.notes()
    )


def _charts(results: Results, found: Evaluation, chosen: str) -> list[Chart]:
    """Of the main protocol's errors, where a question is a whole trip."""
    main = {one.engine: one for one in found.scores if one.exam == found.task.protocol_names[0]}
    chosen = chosen if chosen in main else found.best.engine
    if len(main[chosen].predictions) != len(found.test_rows):
        return []
    some = results.some(np.arange(len(found.test_rows)), _PLOTTED_TRIPS)
    engines = (name for name in found.models if name != AUTO or name == chosen)
    trips = results.data.trips
    hour = local_time(trips.departure[found.test_rows[some]], trips.timezone).hour
    return error_charts({name: main[name].predictions[some] for name in engines}, chosen, hour)


def _report_models(results: Results, task: Task[Any, Any], rows: Ints) -> list[ReportModel]:
    """A task's models, the best first."""
    best, found = best_or_priors(task, results.evaluations), results.evaluations.get(task.name)
    if best is None:
        return []
    others = [] if found is None else [model.pipeline for model in found.models.values()]
    return [
        ReportModel(
            one.name,
            one.tabulate,
            not one.has(lambda engine: engine.is_neural),
            None if found is None else _bases(results, found, one.name, rows),
        )
        for one in (best, *others)
    ]


def _bases(results: Results, found: Evaluation, engine: str, rows: Ints) -> dict[int, str]:
    """For each trip, whether a model was fitted on it, in a sentence."""
    model, bases = f"The model ({engine})", {}
    learnt, tested = np.isin(rows, results.learnt[found.task.name]), np.isin(rows, found.test_rows)
    for row, was_learnt, was_tested in zip(rows.tolist(), learnt, tested, strict=True):
        if was_learnt:
            bases[row] = f"{model} had seen this trip while learning, which flatters it."
        elif was_tested:
            bases[row] = f"{model} had not seen this trip."
        else:
            bases[row] = (
                f"{model} was neither fitted nor scored on trips like this one. "
                f"Left out: {', '.join(found.left_out)}."
            )
    return bases


def _anchor_words(results: Results, rows: Ints) -> tuple[dict[int, pl.DataFrame], str]:
    """What a neural model attends to along each trip, even if it was not the best; and a note."""
    neural = [
        model.pipeline
        for found in reversed(results.evaluations.values())
        for name, model in found.models.items()
        if name != AUTO and model.pipeline.has(lambda engine: engine.is_neural)
    ]
    if not neural:
        return {}, ""
    model, words = max(neural, key=lambda one: one.task.reads_fixes), {}
    for row in rows.tolist():
        one = results.data.take(np.array([row]))
        questions = model.task.ask(one, model.task.standalone_options(one)).questions
        found = model.estimator.explain(questions).words if len(questions) == 1 else None
        if found is not None and len(found):
            words[row] = found
    reads = (
        "the trip's fixes" if model.task.reads_fixes else "the route alone, not how it was driven"
    )
    return words, (
        f"What {model.name}'s {model.task.name} model attends to most, from start to end. It reads "
        f"{reads}. The words show how it encodes a trip, not why it answers as it does."
    )


@dataclass(frozen=True, eq=False)
class SampleReview:
    """A chat engine that is asked about a few trips for each task, under one limit on cost."""

    engine: Engine
    config: ChatConfig
    sample: int

    def evaluations(self, results: Results) -> dict[str, Evaluation]:
        """For each task that it answers, every engine on the same few test trips."""
        log.info(
            "Asking %s about up to %s for each task.",
            self.engine.name,
            counted(self.sample, "trip"),
        )
        return {
            f"{name} (sample)": self._evaluation(results, found)
            for name, found in results.evaluations.items()
            if self.engine.answers(found.task)
        }

    def remarks(
        self, results: Results, lists: Sequence[Listing], notes: list[str]
    ) -> dict[int, list[Remark]]:
        """What it says of the first of the listed trips. Adds notes on which those are."""
        remarks: dict[int, list[Remark]] = {}
        tasks = {
            task.report_text.listing: task for task in all_tasks() if self.engine.answers(task)
        }
        for listing in lists:
            rows, task = listing.rows[: self.sample], tasks.get(listing.kind)
            if task is None or not len(rows):
                continue
            answers = self._model(task, results).tabulate(results.data.take(rows), task.options())
            for row, answer in zip(rows.tolist(), answers.iter_rows(named=True), strict=True):
                remark = Remark(f"No answer on {task.name}: {answer['status']}.", "")
                if answer["status"] == OK:
                    remark = Remark(task.answer_text(answer), answer["reasoning"])
                remarks.setdefault(row, []).append(remark)
            notes.append(
                f"{self.engine.name} ({self.config.backend.settings.llm}) was asked about "
                f"{task.name} for the first {len(rows):,} under {listing.title}."
            )
        return remarks

    def _model(self, task: Task[Any, Any], results: Results) -> Pipeline:
        """With the shipped prompt, which takes no more from training trips than names of labels."""
        known = results.data.take(results.learnt.get(task.name, np.arange(0)))
        return fit_chat(
            TrainingData(task, known, known, results.seed), self.engine, self.config, {}
        )

    def _evaluation(self, results: Results, whole: Evaluation) -> Evaluation:
        task, rows = whole.task, results.some(whole.test_rows, self.sample)
        fit_s = {score.engine: score.fit_s for score in whole.scores}
        models = {name: model for name, model in whole.models.items() if name in fit_s}
        models[self.engine.name] = Model(self._model(task, results))
        fitted = {name: Fitted(one.pipeline, fit_s.get(name, 0)) for name, one in models.items()}
        test, main = results.data.take(rows), task.protocol_names[0]
        return replace(
            whole,
            scores=score_all(task, test, main, {}, in_order(fitted), results.seed),
            models=models,
            trips=whole.trips | {"test": len(rows)},
            test_rows=rows,
        )
