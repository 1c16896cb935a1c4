"""The result of an evaluation: as tables, sentences, JSON and bars."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import by_kind, html_table, html_text
from waylore.engines.registry import AUTO
from waylore.errors import InputError
from waylore.evaluation.scoring import Score
from waylore.model.model import Model
from waylore.plots.axes import Bar, draw_bars
from waylore.tasks import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_USAGE_FORMATS = {
    "requests": ",.0f",
    "failed": ",.0f",
    "mean_prompt_tokens": ",.0f",
    "mean_completion_tokens": ",.0f",
    "mean_latency_s": ".2f",
    "cost_usd": ".4f",
}


class ScoreTable(NamedTuple):
    """One protocol's scores as text, for a terminal or a page."""

    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The scores on one task's test trips."""

    task: Task[Any, Any]
    scores: list[Score]
    models: dict[str, Model]
    trips: dict[str, int]
    left_out: dict[str, int]
    test_rows: Ints
    simulated: bool

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """By engine, then metric. A metric outside the main protocol is `protocol/metric`."""
        return self._by_engine(lambda score: score.metrics)

    @property
    def predictions(self) -> pl.DataFrame:
        """A row for each engine, protocol and question, with the prediction and its errors."""
        frames = [
            score.predictions.select(
                pl.lit(score.engine).alias("engine"), pl.lit(score.exam).alias("exam"), pl.all()
            )
            for score in self.scores
        ]
        table = pl.concat(frames, how="diagonal_relaxed")
        return table.with_columns(simulated=True) if self.simulated else table

    @property
    def best(self) -> Model:
        """The model that did best on validation data."""
        pick = max if self.task.higher_is_better else min
        loaded = {score.engine for score in self.scores if score.fit_s is None}
        fitted = [one for name, one in self.models.items() if one.record and name not in loaded]
        if not fitted:
            return next(iter(self.models.values()))
        return pick(fitted, key=lambda model: model.record["scores"][self.task.headline])

    def _by_engine(self, part: Callable[[Score], dict[str, Any]]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for score in self.scores:
            prefix = "" if score.exam == self.task.protocol_names[0] else f"{score.exam}/"
            values = {prefix + name: value for name, value in part(score).items()}
            found.setdefault(score.engine, {}).update(values)
        return found

    def as_dict(self) -> dict[str, Any]:
        """Everything but the models, ready for JSON."""
        return {
            "task": self.task.name,
            "simulated": self.simulated,
            "trips": self.trips,
            "left_out": self.left_out,
            "metrics": self.metrics,
            "intervals": self._by_engine(lambda score: score.intervals),
            "seconds": self._by_engine(
                lambda score: {"fit": score.fit_s, "predict": score.predict_s}
            ),
            "usage": {score.engine: score.usage for score in self.scores if score.usage},
            "caveats": {score.engine: score.caveat for score in self.scores if score.caveat},
            "validation": {
                name: model.record["scores"] for name, model in self.models.items() if model.record
            },
            "auto": self._auto(),
        }

    def _auto(self) -> dict[str, float] | None:
        auto = self.models.get(AUTO)
        return (
            None if auto is None else {one.engine.name: one.weight for one in auto.pipeline.members}
        )

    def notes(self) -> list[str]:
        """What the scores rest on, in sentences."""
        counts = ", ".join(f"{count:,} {share}" for share, count in self.trips.items())
        notes = [f"{'Simulated trips' if self.simulated else 'Trips'}: {counts}."]
        notes.append(f"Left out: {by_kind(self.left_out.items()) or 'none'}.")
        if (asked := self.scores[0].trips) < self.trips["test"]:
            notes.append(f"The questions come from a random {asked:,} of the test trips.")
        if weights := self._auto():
            choice = " and ".join(f"{weight:.0%} {engine}" for engine, weight in weights.items())
            notes.append(f"On validation data, auto chose {choice}.")
        caveats = {score.engine: score.caveat for score in self.scores if score.caveat}
        notes += [f"{name} is {caveat}: triple its budget." for name, caveat in caveats.items()]
        if any(score.usage.get("failed") for score in self.scores):
            notes.append("A question whose request failed is scored as answered wrongly.")
        return [*notes, "Brackets hold 95% bootstrap intervals."]

    def plot(
        self, ax: "Axes | None" = None, *, metric: str | None = None, exam: str | None = None
    ) -> "Axes":
        """Draw a metric, by default the main one, for each engine and protocol; return the axes."""
        task, exams = self.task, list(dict.fromkeys(one.exam for one in self.scores))
        if exam is not None and exam not in exams:
            known = ", ".join(map(repr, exams)) if exams[0] else "only one"
            raise InputError(f"There is no protocol {exam!r}; this evaluation has {known}.")
        metric = metric or task.headline
        groups = {
            _heading(task.name, task, name, metric): bars
            for name in (exams if exam is None else [exam])
            if (bars := _bars(self, name, metric))
        }
        if not groups:
            known = ", ".join(dict.fromkeys(name for one in self.scores for name in one.metrics))
            raise InputError(f"There is no metric {metric!r}; {task.name} has {known}.")
        kind = "simulated test trips" if self.simulated else "test trips"
        return draw_bars(ax, f"{self.scores[0].trips:,} {kind}, with 95% intervals", groups)

    def _repr_html_(self) -> str:
        tables = (html_table(*sheet) for sheet in score_tables(self))
        return "".join([*tables, html_text(" ".join(self.notes()))])

    def __repr__(self) -> str:
        blocks = []
        for title, header, rows in score_tables(self):
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
            blocks.append("\n".join([title, *lines]))
        return "\n\n".join([*blocks, "\n".join(self.notes())])


def featured_scores(evaluation: Evaluation) -> list[Score]:
    """Those of the task's featured protocol if that was scored, and else of the first."""
    scored = [score.exam for score in evaluation.scores]
    featured = evaluation.task.featured_protocol
    return [
        one
        for one in evaluation.scores
        if one.exam == (featured if featured in scored else scored[0])
    ]


def score_tables(evaluation: Evaluation) -> list[ScoreTable]:
    """A table for each protocol, and one for what chat models took."""
    tables = []
    for exam in dict.fromkeys(score.exam for score in evaluation.scores):
        scores = [score for score in evaluation.scores if score.exam == exam]
        names = list(dict.fromkeys(name for score in scores for name in score.metrics))
        rows = [
            [
                score.label,
                *(_cell(score, name) for name in names),
                "" if score.fit_s is None else f"{score.fit_s:.1f}",
                f"{score.predict_s:.1f}",
            ]
            for score in scores
        ]
        title = f"{evaluation.task.name}: {exam}" if exam else evaluation.task.name
        tables.append(ScoreTable(title, ["", *names, "fit_s", "predict_s"], rows))
        if rows := [[score.engine, *_usage_cells(score)] for score in scores if score.usage]:
            tables.append(ScoreTable("chat model usage", ["", *_USAGE_FORMATS], rows))
    return tables


def _cell(score: Score, name: str) -> str:
    if name not in score.metrics:
        return ""
    if name not in score.intervals:
        return f"{score.metrics[name]:.1f}"
    value, (low, high) = score.metrics[name], score.intervals[name]
    places = 3 if name.endswith(("f1", "precision")) else 0 if name.endswith("_m") else 1
    if score.trips == 1:  # resampling one question would show it as exact
        return f"{value:.{places}f}"
    return f"{value:.{places}f} [{low:.{places}f}, {high:.{places}f}]"


def _usage_cells(score: Score) -> list[str]:
    values = ((score.usage[name], form) for name, form in _USAGE_FORMATS.items())
    return ["unknown" if value is None else format(value, form) for value, form in values]


def plot_headlines(evaluations: Mapping[str, Evaluation], ax: "Axes | None") -> "Axes":
    """Each task's main score, by engine and baseline."""
    if not evaluations:
        raise InputError("Every task was skipped, so there are no scores to draw.")
    groups = {
        _heading(name, one.task, exam, one.task.headline): _bars(one, exam, one.task.headline)
        for name, one in evaluations.items()
        for exam in [featured_scores(one)[0].exam]
    }
    simulated = any(one.simulated for one in evaluations.values())
    title = f"on {'simulated ' if simulated else ''}test trips, with 95% intervals"
    return draw_bars(ax, title, groups, alike=False)


def _heading(name: str, task: Task[Any, Any], exam: str, metric: str) -> str:
    heading = f"{name}{f', {exam}' if exam else ''}: {metric}"
    better = f" ({'higher' if task.higher_is_better else 'lower'} is better)"
    return heading + better if metric == task.headline else heading


def _bars(evaluation: Evaluation, exam: str, metric: str) -> list[Bar]:
    models = evaluation.models
    return [
        Bar(one.label, one.metrics[metric], one.intervals.get(metric), one.engine not in models)
        for one in evaluation.scores
        if one.exam == exam and metric in one.metrics
    ]
