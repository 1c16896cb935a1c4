"""What the report of `analyze` shows: the listed trips, what models say of them, and scores."""

import shlex
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Ints
from waylore._core.display import counted, percent
from waylore.city.spatial_index import nearest_roads
from waylore.engines.base import Estimator
from waylore.engines.registry import AUTO, find_engine
from waylore.evaluation.results import Evaluation, featured_scores, score_tables
from waylore.matching import FIX_STATUSES, MatchedTrips
from waylore.mobility.speeds import segment_speeds
from waylore.model.files import unfitted_pipeline
from waylore.model.model import Model
from waylore.model.pipeline import Pipeline
from waylore.report.charts import Chart
from waylore.report.scores import HeadlineScore, ScoreSection, compare, error_charts
from waylore.report.trip_cards import FEATURED, ListedTrips, drawn_trips
from waylore.report.trips_page import render_report
from waylore.tasks import Task, all_tasks, find_task
from waylore.tasks.cards import CardPart, Finding, ReportModel, TripDetails, TripList
from waylore.workflows.results import Results
from waylore.workflows.review import SampleReview

_WORST_LISTED = 200
_PLOTTED_TRIPS = 2_000
_OFF_MAP_M = 300.0
"""A trip has left the map if it is this far from any road, which a car park or a yard is not."""


def report_page(
    results: Results,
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
            _section(sample, review.engine.name)._replace(sampled=True, summary=None)
            for sample in samples.values()
            if review is not None and sample.task is found.task
        ]
    matched = results.data.matched
    speeds = segment_speeds(matched, by="hour", min_traversals=1)
    reasons = {find_task(name): why for name, why in skipped.items()}
    return render_report(matched, speeds, _listed_trips(results, review), sections, reasons)


def _listed_trips(results: Results, review: SampleReview | None) -> ListedTrips:
    """Each task's lists and its part of the cards, with the lists that belong to no task."""
    matched = results.data.matched
    table = results.table.drop("kind", strict=False).with_columns(
        row=np.arange(len(matched)), distance_m=matched.distance_m, left_map=_left_map(matched)
    )
    tasks = [task for task in all_tasks() if set(task.trip_columns.values()) <= set(table.columns)]
    lists = [one for task in tasks for one in task.trip_lists(table)]
    lists.sort(key=lambda one: not one.is_flagged)
    lists += [_worst_matches(table), _sample(results, table)]
    details = TripDetails(results.data, table, *drawn_trips(matched, lists), results.seed)
    for task in tasks:
        if type(task).add_details is not Task.add_details:
            task.add_details(details, _report_models(results, task, details.rows))
    if review is not None:
        for row, answers in review.answers(results, lists, details.notes).items():
            details.parts[row] += [
                CardPart("The chat model's answer", text=text, quote=why) for text, why in answers
            ]
    rates = next(filter(None, (task.driver_rates(table) for task in tasks)), None)
    return ListedTrips(lists, details, rates, _explain_command(results))


def _left_map(matched: MatchedTrips) -> Bools:
    trips = matched.trips
    off_road = np.flatnonzero(matched.fixes.status == FIX_STATUSES.index("off-road"))
    left = np.zeros(len(trips), bool)
    if len(off_road):
        roads = nearest_roads(matched.city, trips.lon[off_road], trips.lat[off_road], _OFF_MAP_M)
        left[np.searchsorted(trips.offsets, off_road[roads.piece < 0], "right") - 1] = True
    return np.asarray(left & ~matched.whole)


def _worst_matches(table: pl.DataFrame) -> TripList:
    """The kinds take turns: trips off the map would hide every route that went wrong."""
    kind = pl.when("left_map").then(pl.lit("left the map")).otherwise("status")
    worst = table.filter(pl.col("fixes") > 1).with_columns(kind=kind)
    worst = worst.sort("confidence", -pl.col("fixes").cast(int), "row")
    worst = worst.sort(pl.int_range(pl.len()).over("kind"), maintain_order=True)
    note = "The least certain routes, of each kind in turn." if len(worst) else "No trip moved."

    def line(trip: dict[str, Any]) -> str:
        right = f"{percent(trip['confidence'])} likely right" if trip["parts"] else "no route"
        return f"{trip['kind']} · {right}"

    return TripList.of(("matches", "Worst matches", note), worst, _WORST_LISTED, line)


def _sample(results: Results, table: pl.DataFrame) -> TripList:
    """Random trips: those that a task was tested on, if its cards say so."""
    pool = table.filter(pl.col("fixes") > 0)
    note = "Drawn at random." if len(pool) else "No trip has a position."
    rows = pool["row"].to_numpy()
    for found in results.evaluations.values():
        if found.task.report_text.listing == "sample":
            rows, note = found.test_rows, "Drawn at random from those that models were tested on."
    rows = results.sample_rows(rows, FEATURED)
    return TripList("sample", "Sample", note, rows, [""] * len(rows))


def _explain_command(results: Results) -> str:
    """The command that draws any trip from the folder of results, up to the trip's id."""
    task, city = next(one for one in all_tasks() if one.cascade_column), results.data.city
    path = "MAP" if city.source is None else shlex.quote(city.source.path.name)
    model = f"--engine {find_engine(AUTO).name} --profile {city.profile}"
    if task.name in results.evaluations and can_save(results.evaluations[task.name].best):
        model = f"--model models/{task.name}"
    return f"waylore explain {task.name} fixes.parquet --map {path} {model} -o trip.html --trip="


def can_save(model: Model) -> bool:
    """Whether `analyze` writes this model to its folder."""
    return type(model.pipeline.members[0].estimator).save is not Estimator.save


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
    section = ScoreSection(task, scores, chosen, finding, score_tables(found), found.notes())
    if finding is None:
        return section
    own = next(one for one in featured if one.engine == chosen)
    checks = task.score_text(own.metrics)
    section = section._replace(finding=finding._replace(detail=f"{finding.detail} {checks}"))
    if not task.report_text.on_first_screen:
        return section
    usable, left_out = sum(found.trips.values()), sum(found.left_out.values())
    detail = f"Checked on {counted(own.trips, 'trip')} that the model had not seen. {checks}"
    if left_out:
        why = max(found.left_out, key=found.left_out.__getitem__)
        share = percent(usable, usable + left_out)
        detail += f" It covers {share} of the trips; others are left out, most often as “{why}”."
    return section._replace(summary=Finding(finding.claim, detail))


def _charts(results: Results, found: Evaluation, chosen: str) -> list[Chart]:
    """Charts of the main protocol's errors, if it asks one question of each trip."""
    main = {one.engine: one for one in featured_scores(found)}
    chosen = chosen if chosen in main else found.best.engine
    if len(main[chosen].predictions) != len(found.test_rows):
        return []
    some = results.sample_rows(np.arange(len(found.test_rows)), _PLOTTED_TRIPS)
    engines = (name for name in found.models if name != AUTO or name == chosen)
    trips = results.data.trips
    hour = trips.local_time(trips.departure).hour[found.test_rows[some]]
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
    seen = f"The model ({engine}) had seen this trip while learning, which flatters it."
    unseen = "The model had not seen this trip."
    if found.task.held_out_column is not None:  # its columns are cross-fitted
        seen = unseen
    left_out = (
        "The model was neither fitted nor scored on trips like this one. "
        f"It leaves out a trip for any one of these reasons: {'; '.join(found.left_out)}."
    )
    cases = [np.isin(rows, results.learnt[found.task.name]), np.isin(rows, found.test_rows)]
    return dict(
        zip(rows.tolist(), np.select(cases, [seen, unseen], left_out).tolist(), strict=True)
    )
