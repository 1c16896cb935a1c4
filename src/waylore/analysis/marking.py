"""Putting one exam to engines and baselines, and marking their answers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore.analysis.fitting import Fitted
from waylore.analysis.scoring import intervals
from waylore.tasks import Protocol, Task


class Score(NamedTuple):
    """How one engine or baseline did in one exam."""

    engine: str
    exam: str
    trips: int
    """Those behind the questions: an exam may draw only some of the test share."""
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    fit_s: float | None
    predict_s: float
    usage: dict[str, float | None]
    """What a chat model took; empty for anything else."""


def sit_exam(
    task: Task[Any, Any],
    exam: Protocol[Any, Any],
    baselines: dict[str, Callable[[Any], pl.DataFrame]],
    fitted: dict[str, Fitted],
    names: pl.Series,
    seed: int,
) -> list[Score]:
    """Every baseline and engine on one exam. `names` are the ids behind its questions."""
    engines: dict[str, Callable[[Any], pl.DataFrame]] = {
        name: partial(result.model.answer, names=names)
        for name, result in fitted.items()
        if name != "auto"
    }
    predictions, seconds = {}, {}
    for name, answer in (baselines | engines).items():
        start = time.perf_counter()
        predictions[name] = answer(exam.questions)
        seconds[name] = time.perf_counter() - start
    if "auto" in fitted and len(engines) > 1:  # with one engine, it would say the same twice
        auto = fitted["auto"].model
        predictions["auto"] = auto.combine([predictions[member.engine] for member in auto.members])
        seconds["auto"] = sum(seconds[member.engine] for member in auto.members)
    scores, trips = [], len(np.unique(exam.rows))
    for name, frame in predictions.items():
        marks, fit_s = task.errors(exam, frame), fitted[name].seconds if name in fitted else None
        metrics, usage = task.metrics(marks), _usage(frame)
        if usage:
            metrics["failed_pct"] = 100 * (usage["failed"] or 0) / len(frame)
        bounds = intervals(task, marks, seed)
        scores.append(Score(name, exam.name, trips, metrics, bounds, fit_s, seconds[name], usage))
    return scores


def _usage(predictions: pl.DataFrame) -> dict[str, float | None]:
    """Replies from the cache count as they did when new, so that a comparison can be repeated."""
    if "failure" not in predictions.columns:
        return {}
    means = pl.col("prompt_tokens", "completion_tokens", "latency_s").mean().name.prefix("mean_")
    cost = pl.col("cost_usd")
    return predictions.select(
        pl.col("prompt_tokens").count().alias("requests"),
        pl.col("failure").count().alias("failed"),
        means,
        pl.when(cost.count() > 0).then(cost.sum()),
    ).row(0, named=True)
