"""What the report of `analyze` shows: the listed trips, what models say of them, and scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.engines.registry import AUTO, find_engine
from waylore.evaluation.results import Evaluation, featured_scores, score_tables
from waylore.model.files import unfitted_pipeline
from waylore.model.pipeline import Pipeline
from waylore.report.charts import Chart
from waylore.report.scores import HeadlineScore, ScoreSection, compare, error_charts
from waylore.report.trip_cards import ListedTrips, TripList
from waylore.report.trips_page import render_report
from waylore.tasks import Task, all_tasks, find_task
from waylore.tasks.base import ReportModel, TripDetails
from waylore.trips.clock import local_time
from waylore.workflows.results import Results
from waylore.workflows.review import SampleReview

_LISTED = 30
_PLOTTED_TRIPS = 2_000


def _trip_lists(results: Results) -> Iterator[TripList]:
    """The most anomalous trips, the worst matches, the longest delays, and a random sample."""
    table = results.table.with_row_index("row").filter(pl.col("fixes") > 0)

    # Each kind of anomaly has its own highest score, so the top scores would all be of one kind.
    score, reason = pl.col("anomaly_score"), pl.col("anomaly_reason")
    rank = score.rank("ordinal", descending=True).over(reason)
    odd = table.filter(reason != "ordinary").sort(rank, -score, "row")
    note = "odd trips: the highest scores for each reason. A score of 1 or more is odd."
    yield _trip_list("odd", "Oddest trips", odd, note, "No trip looks odd.")

    # Trips off the map all have a confidence of 0, and would hide every route that went wrong.
    worst = table.filter(pl.col("fixes") > 1).sort("confidence", -pl.col("fixes").cast(int), "row")
    worst = worst.sort(pl.int_range(pl.len()).over("status"), maintain_order=True)
    note = "trips: the lowest confidence among those not, partly and wholly matched."
    yield _trip_list("worst", "Worst matches", worst, note, "No trip has two fixes.")

    late = table.filter(pl.col("duration_s") > pl.col("expected_s_p90"))
    late = late.sort(pl.col("expected_s") - pl.col("duration_s"), "row")
    note = "trips that took longer than their expected range."
    if_empty = "No timed trip took longer than its expected range."
    yield _trip_list("late", "Longest delays", late, note, if_empty)

    held_out = table.filter("expected_held_out")
    pool = (held_out if len(held_out) else table)["row"].to_numpy()
    sample = pl.DataFrame({"row": results.sample_rows(pool, len(pool))})
    note = "trips that the travel-time model never saw" if len(held_out) else "trips"
    note += ", drawn at random."
    yield _trip_list("sample", "Sample trips", sample, note, "No trip has a fix.")


def _trip_list(kind: str, title: str, ranked: pl.DataFrame, note: str, if_empty: str) -> TripList:
    rows = ranked["row"].head(_LISTED).to_numpy().astype(np.int64)
    note = f"{len(rows):,} of {len(ranked):,} {note}" if len(rows) else if_empty
    return TripList(kind, title, note, rows)


def report_page(
    results: Results,
    speed_sums: pl.DataFrame,
    skipped: dict[str, str],
    samples: dict[str, Evaluation],
    review: SampleReview | None,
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
    lists = list(_trip_lists(results))
    rows = np.unique(np.concatenate([one.rows for one in lists]))
    details = TripDetails(results.data, rows, results.seed)
    for task in all_tasks():
        if type(task).add_details is not Task.add_details:
            task.add_details(details, _report_models(results, task, rows))
    answers = {} if review is None else review.answers(results, lists, details.notes)
    listed = ListedTrips(lists, details, *_attention(results, rows), answers)
    reasons = {find_task(name): why for name, why in skipped.items()}
    return render_report(results.data.matched, results.table, speed_sums, listed, sections, reasons)


def best_or_priors(task: Task[Any, Any], evaluations: dict[str, Evaluation]) -> Pipeline | None:
    """The best fitted model for a task, or else one from physical priors if there can be one."""
    if task.name in evaluations:
        return evaluations[task.name].best.pipeline
    engine = find_engine(AUTO)
    has_priors = engine.answers(task) and engine.estimator(task).unfitted() is not None
    return unfitted_pipeline(task, engine) if has_priors else None


def _section(found: Evaluation, chosen: str) -> ScoreSection:
    task, metric, featured = found.task, found.task.headline, featured_scores(found)
    scores = [
        HeadlineScore(one.engine, one.engine in found.models, value, *one.intervals[metric])
        for one in featured
        if np.isfinite(value := one.metrics[metric])
    ]
    finding = compare(task, scores, chosen, featured[0].trips, featured[0].exam)
    return ScoreSection(task, scores, chosen, finding, score_tables(found), found.notes())


def _charts(results: Results, found: Evaluation, chosen: str) -> list[Chart]:
    """Charts of the main protocol's errors, if it asks one question of each trip."""
    main = {one.engine: one for one in featured_scores(found)}
    chosen = chosen if chosen in main else found.best.engine
    if len(main[chosen].predictions) != len(found.test_rows):
        return []
    some = results.sample_rows(np.arange(len(found.test_rows)), _PLOTTED_TRIPS)
    engines = (name for name in found.models if name != AUTO or name == chosen)
    trips = results.data.trips
    hour = local_time(trips.departure[found.test_rows[some]], trips.timezone).hour
    predictions = {name: main[name].predictions[some] for name in engines}
    return list(error_charts(predictions, chosen, hour))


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
            None if found is None else _training_notes(results, found, one.name, rows),
        )
        for one in (best, *others)
    ]


def _training_notes(results: Results, found: Evaluation, engine: str, rows: Ints) -> dict[int, str]:
    """For each trip, whether a model was fitted on it, in a sentence."""
    seen = "had seen this trip while learning, which flatters it."
    left_out = (
        "was neither fitted nor scored on trips like this one. "
        f"Left out: {', '.join(found.left_out)}."
    )
    cases = [np.isin(rows, results.learnt[found.task.name]), np.isin(rows, found.test_rows)]
    notes = np.select(cases, [seen, "had not seen this trip."], left_out)
    return {int(row): f"The model ({engine}) {note}" for row, note in zip(rows, notes, strict=True)}


def _attention(results: Results, rows: Ints) -> tuple[dict[int, pl.DataFrame], str]:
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
    route = "the route alone, not how it was driven"
    reads = "the trip's fixes" if model.task.reads_fixes else route
    return words, (
        f"What {model.name}'s {model.task.name} model attends to most, from start to end. It reads "
        f"{reads}. The words show how it encodes a trip, not why it answers as it does."
    )
