"""Engines and baselines side by side, on trips that none of them has seen."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from waylore.analysis.fitting import Fitted, check_engines, fit_engines
from waylore.analysis.model import Model
from waylore.analysis.scoring import in_words, intervals, prepare
from waylore.arrays import Ints
from waylore.engines import Effort
from waylore.progress import progress
from waylore.tasks import Dataset, Exam, Task
from waylore.threads import at_most


class Score(NamedTuple):
    """How one engine or baseline did in one exam."""

    engine: str
    exam: str
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    fit_s: float | None
    predict_s: float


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
        return pick(
            self.models.values(), key=lambda model: model.record["scores"][self.task.headline]
        )

    def _by_engine(self, part: Callable[[Score], dict[str, Any]]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for score in self.scores:
            prefix = "" if score.exam == self.task.exam_names[0] else f"{score.exam}/"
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
            "validation": {name: model.record["scores"] for name, model in self.models.items()},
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
        if weights := self._auto():
            choice = " and ".join(f"{weight:.0%} {engine}" for engine, weight in weights.items())
            notes.append(f"On validation data, auto chose {choice}.")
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
        return sheets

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
    value, (low, high) = score.metrics[name], score.intervals[name]
    places = 3 if name.endswith(("f1", "precision")) else 0 if name.endswith("_m") else 1
    return f"{value:.{places}f} [{low:.{places}f}, {high:.{places}f}]"


def evaluate_task(
    task: Task[Any, Any], data: Dataset, engines: Sequence[str], effort: Effort, seed: int
) -> Evaluation:
    """Split 8:1:1, fit on the first share, choose on the second and score on the third."""
    check_engines(engines, task.name)
    history, test, test_rows, left_out = prepare(task, data, 0.1, seed)
    with at_most(data.jobs):
        fitted = fit_engines(history, engines, effort)
    baselines, scores = task.baselines(history), []
    with at_most(data.jobs), progress(f"Scoring {task.name}", len(task.exam_names)) as advance:
        for name in task.exam_names:
            scores += _sit(task, task.exam(test, seed, name), baselines, fitted, seed)
            advance(1)
    trips = {"train": len(history.train), "validation": len(history.validation), "test": len(test)}
    models = {name: result.model for name, result in fitted.items()}
    return Evaluation(task, scores, models, trips, left_out, test_rows, data.trips.simulated)


def _sit(
    task: Task[Any, Any],
    exam: Exam[Any, Any],
    baselines: dict[str, Callable[[Any], pl.DataFrame]],
    fitted: dict[str, Fitted],
    seed: int,
) -> list[Score]:
    engines = {name: result.model.answer for name, result in fitted.items() if name != "auto"}
    predictions, seconds = {}, {}
    for name, answer in (baselines | engines).items():
        start = time.perf_counter()
        predictions[name] = answer(exam.questions)
        seconds[name] = time.perf_counter() - start
    if (
        "auto" in fitted and len(engines) > 1
    ):  # with one engine to choose from, it would say it twice
        auto = fitted["auto"].model
        predictions["auto"] = auto.combine([predictions[member.engine] for member in auto.members])
        seconds["auto"] = sum(seconds[member.engine] for member in auto.members)
    scores = []
    for name, frame in predictions.items():
        marks, fit_s = task.mark(exam, frame), fitted[name].seconds if name in fitted else None
        scores.append(
            Score(
                name,
                exam.name,
                task.metrics(marks),
                intervals(task, marks, seed),
                fit_s,
                seconds[name],
            )
        )
    return scores
