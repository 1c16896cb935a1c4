"""Scores of models and baselines on one protocol, with bootstrap intervals."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore.model.blending import Blend, resamples
from waylore.model.fitting import Fitted
from waylore.tasks import Dataset, Protocol, Task


class Score(NamedTuple):
    """How one engine or baseline did in one protocol."""

    engine: str
    exam: str
    """The protocol's name."""
    trips: int
    """Those behind the questions: a protocol may draw only some of the test share."""
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    fit_s: float | None
    predict_s: float
    usage: dict[str, float | None]
    """What a chat model took; empty for anything else."""
    predictions: pl.DataFrame
    """A row per question: its trip, the prediction and its errors."""
    errors: pl.DataFrame | None = None
    caveat: str = ""
    """Why the score understates the engine, such as that it hardly trained."""

    @property
    def label(self) -> str:
        """The engine's name, as shown beside its scores."""
        return f"{self.engine}, {self.caveat}" if self.caveat else self.engine


def score(
    task: Task[Any, Any], protocol: Protocol[Any, Any], predict: Callable[[Any], pl.DataFrame]
) -> dict[str, float]:
    """The metrics of one way of answering."""
    return task.metrics(task.errors(protocol, predict(protocol.questions)))


def score_all(
    task: Task[Any, Any],
    test: Dataset,
    name: str,
    baselines: Mapping[str, Callable[[Any], pl.DataFrame]],
    fitted: Mapping[str, Fitted],
    seed: int,
) -> list[Score]:
    """Every baseline and model on the protocol of this name."""
    protocol = task.protocol(test, seed, name)
    if not len(protocol.rows):  # as when no two test trips make a round
        return []
    ids, trips = test.trips.ids.gather(protocol.rows), len(np.unique(protocol.rows))
    answered: dict[object, tuple[pl.DataFrame, float]] = {}

    def timed(key: object, predict: Callable[[Any], pl.DataFrame]) -> tuple[pl.DataFrame, float]:
        """`auto` and its blend reuse the answers of the estimators that they are made of."""
        if isinstance(key, Blend):
            first, second = (timed(one, one.predict) for one in (key.first, key.second))
            return key.mix(first[0], second[0]), first[1] + second[1]
        if id(key) not in answered:
            start = time.perf_counter()
            answered[id(key)] = predict(protocol.questions), time.perf_counter() - start
        return answered[id(key)]

    results = {label: timed(predict, predict) for label, predict in baselines.items()}
    for label, (pipeline, *_) in fitted.items():
        results[label] = timed(pipeline.estimator, partial(pipeline.answer, ids=ids))
    scores = []
    for label, (frame, seconds) in results.items():
        errors, usage = task.errors(protocol, frame), _usage(frame)
        metrics, bounds = task.metrics(errors), intervals(task, errors, seed)
        if usage:
            metrics["failed_pct"] = 100 * (usage["failed"] or 0) / len(frame)
        fit_s, rows = fitted[label].seconds if label in fitted else None, _rows(ids, frame, errors)
        found = Score(label, name, trips, metrics, bounds, fit_s, seconds, usage, rows, errors)
        caveat = fitted[label].pipeline.estimator.caveat() if label in fitted else ""
        scores.append(found._replace(caveat=caveat))
    return scores


def pooled_scores(task: Task[Any, Any], scores: Sequence[Score], seed: int) -> list[Score]:
    """Each engine's score in the main protocol, from its scores in all the others."""
    pooled = []
    for engine in dict.fromkeys(one.engine for one in scores):
        own = [one for one in scores if one.engine == engine]
        errors = task.pool([one.errors for one in own if one.errors is not None])
        rows = task.pool([one.predictions for one in own]).drop("question")
        pooled.append(
            own[0]._replace(
                exam=task.protocol_names[0],
                metrics=task.metrics(errors),
                intervals=intervals(task, errors, seed),
                predict_s=sum(one.predict_s for one in own),
                predictions=rows.with_row_index("question"),
                errors=errors,
            )
        )
    return pooled


def _rows(ids: pl.Series, predictions: pl.DataFrame, errors: pl.DataFrame) -> pl.DataFrame:
    """Without rankings, which hold thousands of entries for each question."""
    plain = [column for column in predictions if not column.dtype.is_nested()]
    added = [one for one in errors if one.name not in predictions and one.name[0] != "_"]
    return pl.DataFrame([ids, *plain, *added]).with_row_index("question")


def intervals(
    task: Task[Any, Any], errors: pl.DataFrame, seed: int
) -> dict[str, tuple[float, float]]:
    """A 95% bootstrap interval for each metric. One seed gives all engines the same resamples."""
    drawn = [task.metrics(errors[rows]) for rows in resamples(errors, seed)]
    scores = pl.DataFrame(drawn).fill_nan(None)
    return {
        column.name: (column.quantile(0.025) or 0.0, column.quantile(0.975) or 0.0)
        for column in scores
    }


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
