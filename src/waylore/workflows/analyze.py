"""The main job: match, evaluate every task that the data supports, and write the results."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from waylore._core import processes
from waylore._core.arrays import Ints
from waylore._core.display import as_figure, html_table, html_text
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike, whole_folder
from waylore._io.tables import write_table
from waylore.city.reading import forget_models
from waylore.engines.chat import ChatConfig
from waylore.engines.registry import AUTO, ENGINES, find_engine
from waylore.evaluation.results import Evaluation, featured_scores, plot_headlines
from waylore.evaluation.run import Experiment, run_evaluation
from waylore.model.files import write_pipeline
from waylore.model.fitting import Plan
from waylore.model.splits import usable_trips
from waylore.tasks import Dataset, UnsuitableDataError, all_tasks
from waylore.workflows.matches import write_matches
from waylore.workflows.results import Results
from waylore.workflows.review import SampleReview
from waylore.workflows.trip_report import can_save, report_page
from waylore.workflows.trip_table import trip_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_SHARE = 0.4
"""Of the budget that is left. The first tasks need most, as they pretrain for the later ones."""


@dataclass(frozen=True, repr=False, eq=False)
class Analysis:
    """What `analyze` found, and where it wrote it."""

    folder: Path
    trips: pl.DataFrame
    evaluations: dict[str, Evaluation]
    skipped: dict[str, str]
    """Why, by task."""

    @property
    def metrics(self) -> dict[str, dict[str, dict[str, float]]]:
        """By task, engine and metric."""
        return {task: evaluation.metrics for task, evaluation in self.evaluations.items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each task's main score, by engine and baseline, and return the axes."""
        return plot_headlines(self.evaluations, ax)

    def _headlines(self) -> list[tuple[str, str, str]]:
        """The task, its main metric, and the scores."""
        rows = []
        for name, evaluation in self.evaluations.items():
            metric, featured = evaluation.task.headline, featured_scores(evaluation)
            scores = (f"{one.engine} {as_figure(one.metrics[metric])}" for one in featured)
            is_main = featured[0].exam == evaluation.task.protocol_names[0]
            rows.append(
                (name, metric if is_main else f"{featured[0].exam}/{metric}", ", ".join(scores))
            )
        return rows

    def _notes(self) -> list[str]:
        kind = "simulated trips" if "simulated" in self.trips.columns else "trips"
        return [
            *(f"{name} was skipped: {why}" for name, why in self.skipped.items()),
            f"Report on {len(self.trips):,} {kind}: {self.folder / 'report.html'}",
        ]

    def __repr__(self) -> str:
        lines = (f"{name}, {metric}: {scores}" for name, metric, scores in self._headlines())
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        table = html_table("Scores on test trips", ("task", "metric", "scores"), self._headlines())
        return "".join([table, *map(html_text, self._notes())])


def run_analysis(
    data: Dataset, output: PathLike, plan: Plan, seed: int, review: SampleReview | None = None
) -> Analysis:
    """Write the folder of results, whole or not at all."""
    with processes.alone(), whole_folder(output, "an analysis") as folder:
        write_matches(Dataset(data.matched, jobs=data.jobs), folder)
        write_table(data.matched.speed_table(), folder / "speeds.parquet", data.city.credit)
        evaluations, learnt, skipped = _evaluate_all(data, plan, seed)
        for name, evaluation in evaluations.items():
            if can_save(evaluation.best):
                write_pipeline(evaluation.best.pipeline, folder / "models" / name)
        table = trip_table(data, evaluations, learnt, seed)
        forget_models(data.city)
        results = Results(data, table, evaluations, learnt, seed)
        with limit_jobs(data.jobs):
            results = results if review is None else review.with_verdicts(results)
            write_table(results.table, folder / "trips.parquet")
            samples = {} if review is None else review.evaluations(results)
            page = report_page(results, skipped, samples, review)
        (folder / "report.html").write_text(page, encoding="utf-8")
        analysis = Analysis(Path(output), results.table, evaluations | samples, skipped)
        (folder / "metrics.json").write_text(as_json(analysis.metrics), encoding="utf-8")
    return analysis


def as_json(value: object) -> str:
    """Strict JSON, in which a figure that could not be worked out is null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)


def _evaluate_all(
    data: Dataset, plan: Plan, seed: int
) -> tuple[dict[str, Evaluation], dict[str, Ints], dict[str, str]]:
    """By task: the scores, the trips that its models learnt from, or else why it was skipped."""
    named = [engine for engine in plan.engines if not issubclass(engine.config, ChatConfig)]
    if not named and not plan.auto:
        named = [find_engine(AUTO)]
        plan = plan._replace(configs={named[0].name: named[0].config()})
    joining = [engine for engine in ENGINES.values() if plan.auto and engine.joins_auto]
    evaluations, usable, learnt, skipped = {}, {}, {}, {}
    for task in all_tasks():
        try:
            if not any(engine.answers(task) for engine in (*named, *joining)):
                raise UnsuitableDataError(f"{task.name} is answered by none of the engines.")
            usable[task] = usable_trips(task, data)
        except UnsuitableDataError as error:
            skipped[task.name] = str(error)
    neural = {engine.name: engine for engine in (*named, *joining) if engine.is_neural}
    left_s = next(iter(plan.configs.values())).budget_s
    training = [
        any(
            one.answers(task) and not plan.declines(one, task, len(rows.rows))
            for one in neural.values()
        )
        for task, rows in usable.items()
    ]
    for done, (task, rows) in enumerate(usable.items()):
        share_s = max(left_s, 0) * max(1 / max(sum(training[done:]), 1), _LEAST_SHARE)
        own = Plan(
            [engine for engine in named if engine.answers(task)],
            any(engine.answers(task) for engine in joining),
            {name: replace(config, budget=share_s) for name, config in plan.configs.items()},
        )
        try:
            found = run_evaluation(Experiment(task, own, seed), data, usable=rows)
        except UnsuitableDataError as error:
            skipped[task.name] = str(error)
            continue
        forget_models(data.city)
        evaluations[task.name], learnt[task.name] = found, np.setdiff1d(rows.rows, found.test_rows)
        left_s -= sum({s.engine: s.fit_s or 0 for s in found.scores if s.engine in neural}.values())
    return evaluations, learnt, skipped
