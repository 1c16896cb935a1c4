"""Engines and baselines side by side, on trips that none of them has seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from waylore._core.arrays import Ints
from waylore._core.display import html_table, html_text, progress
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike
from waylore.analysis.fitting import check_engines, fit_engines
from waylore.analysis.marking import Score, sit_exam
from waylore.analysis.model import Model
from waylore.analysis.options import Refining
from waylore.analysis.scoring import Prepared, Usable, in_words, prepare, question_names
from waylore.engines import ASKING_ENGINE
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.errors import InputError
from waylore.tasks import Dataset, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ASKED_TRIPS = 200
_USAGE_FORMATS = {
    "requests": ",.0f",
    "failed": ",.0f",
    "mean_prompt_tokens": ",.0f",
    "mean_completion_tokens": ",.0f",
    "mean_latency_s": ".2f",
    "cost_usd": ".4f",
}


class Scope(NamedTuple):
    """How much of the test share is asked. With trajmllm, each question has a price."""

    exam: str | None = None
    """One protocol. By default all, or with trajmllm the main one."""
    sample: int | None = None
    """The most test trips. By default all, or with trajmllm `_ASKED_TRIPS`."""


class Sheet(NamedTuple):
    """One exam's scores as text, for a terminal or a page."""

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
        """By engine, then metric. A metric outside the main exam is named `exam/metric`."""
        return self._by_engine(lambda score: score.metrics)

    @property
    def best(self) -> Model:
        """The model that did best on validation data."""
        pick = max if self.task.higher_is_better else min
        fitted = [model for model in self.models.values() if model.record]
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
            "validation": {
                name: model.record["scores"] for name, model in self.models.items() if model.record
            },
            "auto": self._auto(),
        }

    def _auto(self) -> dict[str, float] | None:
        auto = self.models.get("auto")
        return None if auto is None else {member.engine: member.weight for member in auto.members}

    def notes(self) -> list[str]:
        """What the scores rest on, in sentences."""
        counts = ", ".join(f"{count:,} {share}" for share, count in self.trips.items())
        notes = [f"{'Simulated trips' if self.simulated else 'Trips'}: {counts}."]
        notes.append(f"Left out: {in_words(self.left_out) or 'none'}.")
        if (asked := self.scores[0].trips) < self.trips["test"]:
            notes.append(f"The questions come from a random {asked:,} of the test trips.")
        if weights := self._auto():
            choice = " and ".join(f"{weight:.0%} {engine}" for engine, weight in weights.items())
            notes.append(f"On validation data, auto chose {choice}.")
        if any(score.usage.get("failed") for score in self.scores):
            notes.append("A question whose request failed is scored as answered wrongly.")
        return [*notes, "Brackets hold 95% bootstrap intervals."]

    def sheets(self) -> list[Sheet]:
        sheets = []
        for exam in dict.fromkeys(score.exam for score in self.scores):
            scores = [score for score in self.scores if score.exam == exam]
            names = list(dict.fromkeys(name for score in scores for name in score.metrics))
            rows = [
                [
                    score.engine,
                    *(_cell(score, name) for name in names),
                    "" if score.fit_s is None else f"{score.fit_s:.1f}",
                    f"{score.predict_s:.1f}",
                ]
                for score in scores
            ]
            title = f"{self.task.name}: {exam}" if exam else self.task.name
            sheets.append(Sheet(title, ["", *names, "fit_s", "predict_s"], rows))
            if rows := [[score.engine, *_usage_cells(score)] for score in scores if score.usage]:
                sheets.append(Sheet("what the replies took", ["", *_USAGE_FORMATS], rows))
        return sheets

    def plot(
        self, ax: "Axes | None" = None, *, metric: str | None = None, exam: str | None = None
    ) -> "Axes":
        """Draw a metric, by default the main one, for each engine and exam; return the axes."""
        from waylore.analysis.plot import plot_evaluation

        return plot_evaluation(self, ax, metric, exam)

    def _repr_html_(self) -> str:
        tables = (html_table(*sheet) for sheet in self.sheets())
        return "".join([*tables, html_text(" ".join(self.notes()))])

    def __repr__(self) -> str:
        blocks = []
        for title, header, rows in self.sheets():
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
            blocks.append("\n".join([title, *lines]))
        return "\n\n".join([*blocks, "\n".join(self.notes())])


def _cell(score: Score, name: str) -> str:
    if name not in score.metrics:
        return ""
    if name not in score.intervals:
        return f"{score.metrics[name]:.1f}"
    value, (low, high) = score.metrics[name], score.intervals[name]
    places = 3 if name.endswith(("f1", "precision")) else 0 if name.endswith("_m") else 1
    return f"{value:.{places}f} [{low:.{places}f}, {high:.{places}f}]"


def _usage_cells(score: Score) -> list[str]:
    values = ((score.usage[name], form) for name, form in _USAGE_FORMATS.items())
    return ["unknown" if value is None else format(value, form) for value, form in values]


def evaluate_task(
    task: Task[Any, Any],
    data: Dataset,
    engines: Sequence[str],
    effort: TrajCognConfig,
    seed: int,
    scope: Scope | None = None,
    asking: Refining | None = None,
    usable: Usable | None = None,
) -> Evaluation:
    """Split 8:1:1, fit on the first share, choose on the second and score on the third."""
    check_engines(engines, task.name)
    asks, asking = ASKING_ENGINE in engines, asking or {}
    if asks:
        from waylore.analysis.prompting import check_options, panel

        check_options(task, asking)
    shares, exams = _set(task, data, seed, scope or Scope(), asks, usable)
    history, test, test_rows, left_out = shares
    with limit_jobs(data.jobs):
        fitted = fit_engines(history, engines, effort)
        if asks:
            fitted |= panel(
                history, asking, fitted["classic"].model if "classic" in fitted else None
            )
    baselines, scores = task.baselines(history), []
    with limit_jobs(data.jobs), progress(f"Scoring {task.name}", len(exams)) as advance:
        for name in exams:
            exam = task.protocol(test, seed, name)
            scores += sit_exam(task, exam, baselines, fitted, question_names(test, exam), seed)
            advance(1)
    trips = {"train": len(history.train), "validation": len(history.validation), "test": len(test)}
    models = {name: result.model for name, result in fitted.items()}
    return Evaluation(task, scores, models, trips, left_out, test_rows, data.trips.simulated)


def write_exam(
    task: Task[Any, Any], data: Dataset, seed: int, scope: Scope, asking: Refining, output: PathLike
) -> list[Path]:
    """Write what `evaluate_task` would ask of trajmllm as OpenAI Batch files, and return them."""
    from waylore.analysis.asking import one_channel
    from waylore.analysis.prompting import panel

    if asking.get("rounds"):
        raise InputError("--rounds needs a model to ask, not --export-requests.")
    one_channel(asking)
    (history, test, _, _), [name] = _set(task, data, seed, scope, asks=True)
    consultant = panel(history, asking, None)[ASKING_ENGINE].model.consultant
    assert consultant is not None
    exam = task.protocol(test, seed, name)
    return consultant.export(exam.questions, question_names(test, exam), output)


def _set(
    task: Task[Any, Any],
    data: Dataset,
    seed: int,
    scope: Scope,
    asks: bool,
    usable: Usable | None = None,
) -> tuple[Prepared, Sequence[str]]:
    """The shares, with one sample of test trips for every engine and baseline; and the exams."""
    exams = task.protocol_names[:1] if asks else task.protocol_names
    if scope.exam is not None:
        if scope.exam not in task.protocol_names:
            choices = (
                ", ".join(map(repr, task.protocol_names)) if task.protocol_names[0] else "only one"
            )
            raise InputError(f"There is no exam {scope.exam!r}; {task.name} has {choices}.")
        exams = (scope.exam,)
    if scope.sample is not None and (not isinstance(scope.sample, Integral) or scope.sample < 1):
        raise InputError(f"--sample must be 1 or more, not {scope.sample!r}.")
    shares = prepare(task, data, 0.1, seed, usable)
    test, most = shares.test, scope.sample or (_ASKED_TRIPS if asks else len(shares.test))
    if most >= len(test):
        return shares, exams
    rows = np.sort(np.random.default_rng(seed).permutation(len(test))[:most])
    left_out = shares.left_out | {"test trips beyond the sample": len(test) - most}
    return Prepared(shares.history, test.take(rows), shares.test_rows[rows], left_out), exams
