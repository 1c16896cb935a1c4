"""A slow engine against `classic`, on validation data: their blends, and when to give it up."""

from collections.abc import Callable
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.display import log
from waylore.analysis.scoring import resamples
from waylore.engines import Predictor
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.tasks import Task, TrainingData

_BLENDS = (0.25, 0.5, 0.75)
_STANDARD_ERRORS = 2.0
"""A smaller gain could be chance."""
_RISES_TO_COME = 2.0
"""What more training may add, in gains of the last doubling: each gains 2/3 of the one before."""


@runtime_checkable
class Gradual(Protocol):
    """A predictor that learns by steps, and can be looked at between them."""

    @classmethod
    def most_judged(cls, effort: TrajCognConfig) -> int | None: ...

    @classmethod
    def fit(
        cls,
        history: TrainingData[Any, Any],
        effort: TrajCognConfig,
        promising: Callable[[Predictor[Any]], bool] | None = None,
    ) -> Self: ...


def blends(
    task: Task[Any, Any], first: pl.DataFrame, second: pl.DataFrame
) -> dict[float, pl.DataFrame]:
    """Two engines' predictions mixed, by the weight of the second; none if they cannot be."""
    mixed = {weight: task.blend(first, second, weight) for weight in _BLENDS}
    return {weight: blend for weight, blend in mixed.items() if blend is not None}


def merit(task: Task[Any, Any], scores: dict[str, float]) -> float:
    """The headline score, signed so that higher is better."""
    return scores[task.headline] * (1 if task.higher_is_better else -1)


class Trial:
    """Whether more training is likely to bring a gain that the validation trips can show."""

    def __init__(self, history: TrainingData[Any, Any], rival: pl.DataFrame) -> None:
        self.history, self.rival = history, rival
        self.scores: Floats | None = None

    def promising(self, model: Predictor[Any]) -> bool:
        """To be asked each time that the training has doubled. The first time, there is hope."""
        task, exam = self.history.task, self.history.validation_set
        own = model.predict(exam.questions)
        options = [task.errors(exam, one) for one in (own, *blends(task, self.rival, own).values())]
        before, self.scores = self.scores, np.array([self._merit(marks) for marks in options])
        if before is None:
            return True
        hopes = self.scores + _RISES_TO_COME * (self.scores - before).clip(min=0)
        best, rival = options[hopes.argmax()], task.errors(exam, self.rival)
        gains = [
            self._merit(best[rows]) - self._merit(rival[rows])
            for rows in resamples(len(rival), self.history.seed)
        ]
        if hopes.max() - self._merit(rival) > _STANDARD_ERRORS * np.nanstd(gains):
            return True
        log.info(
            "Stopping early: %s validation trips show no clear gain over classic, now or in sight. "
            "Name the engine to train it longer.",
            f"{len(self.history.validation):,}",
        )
        return False

    def _merit(self, marks: pl.DataFrame) -> float:
        return merit(self.history.task, self.history.task.metrics(marks))
