"""Two estimators' predictions mixed, and early stopping for a slow one that adds nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log
from waylore.engines.base import Estimator
from waylore.tasks import Task, TrainingData

_WEIGHTS = (0.25, 0.5, 0.75)
_RESAMPLES = 200
_STANDARD_ERRORS = 2.0
"""A smaller gain could be chance."""
_FUTURE_GAIN = 2.0
"""What more training may add, in gains of the last doubling: each gains 2/3 of the one before."""


class Validated(NamedTuple):
    """A fitted estimator with its predictions for the validation questions."""

    estimator: Estimator[Any, Any]
    predictions: pl.DataFrame


@dataclass(frozen=True, eq=False)
class Blend(Estimator[Any, Any]):
    """A weighted mix of two estimators, made by the task's `blend`."""

    task: Task[Any, Any]
    first: Estimator[Any, Any]
    second: Estimator[Any, Any]
    weight: float
    """On the second."""

    @classmethod
    def fit(cls, training: TrainingData[Any, Any], pair: tuple[Validated, Validated], /) -> Self:
        """The weight that scores best on validation data; 0 if the task cannot blend."""
        task, (first, second) = training.task, pair
        mixes = blends(task, first.predictions, second.predictions)
        merits = {w: merit(task, validation_scores(training, mix)) for w, mix in mixes.items()}
        weight = max(merits, key=merits.__getitem__, default=0.0)
        return cls(task, first.estimator, second.estimator, weight)

    def predict(self, questions: Any) -> pl.DataFrame:
        return self.mix(self.first.predict(questions), self.second.predict(questions))

    def mix(self, first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
        mixed = self.task.blend(first, second, self.weight)
        return first if mixed is None else mixed


def blends(
    task: Task[Any, Any], first: pl.DataFrame, second: pl.DataFrame
) -> dict[float, pl.DataFrame]:
    """Two engines' predictions mixed, by the weight of the second; none if they cannot be."""
    mixed = {weight: task.blend(first, second, weight) for weight in _WEIGHTS}
    return {weight: blend for weight, blend in mixed.items() if blend is not None}


def validation_scores(
    training: TrainingData[Any, Any], predictions: pl.DataFrame
) -> dict[str, float]:
    """The metrics of predictions for the validation questions."""
    return training.task.metrics(training.task.errors(training.validation_set, predictions))


def merit(task: Task[Any, Any], scores: dict[str, float]) -> float:
    """The headline score, signed so that higher is better."""
    return scores[task.headline] * (1 if task.higher_is_better else -1)


def resamples(errors: pl.DataFrame, seed: int) -> Iterator[Ints]:
    """Bootstrap draws of the rows. With a `_group` column, of groups and then of rows in each."""
    random, size = np.random.default_rng(seed), len(errors)
    if "_group" not in errors.columns:
        yield from (random.integers(size, size=size) for _ in range(_RESAMPLES))
        return
    order = np.argsort(errors["_group"].to_numpy(), kind="stable")
    counts = np.unique(errors["_group"].to_numpy(), return_counts=True)[1]
    first = np.cumsum(counts) - counts
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(counts), size=len(counts))
        group = np.repeat(drawn, counts[drawn])
        yield order[first[group] + random.integers(counts[group])]


class EarlyStopping:
    """Whether more training is likely to beat a reference by a margin that validation can show."""

    def __init__(
        self, training: TrainingData[Any, Any], reference: pl.DataFrame, reference_name: str
    ) -> None:
        self._training, self._reference, self._name = training, reference, reference_name
        self._scores: Floats | None = None

    def keep_training(self, model: Estimator[Any, Any]) -> bool:
        """To be asked each time that the training has doubled. The first answer is always yes."""
        task, validation = self._training.task, self._training.validation_set
        own = model.predict(validation.questions)
        mixes = (own, *blends(task, self._reference, own).values())
        errors = [task.errors(validation, one) for one in mixes]
        before, self._scores = self._scores, np.array([self._merit(one) for one in errors])
        if before is None:
            return True
        projected = self._scores + _FUTURE_GAIN * (self._scores - before).clip(min=0)
        best, reference = errors[projected.argmax()], task.errors(validation, self._reference)
        gains = [
            self._merit(best[rows]) - self._merit(reference[rows])
            for rows in resamples(reference, self._training.seed)
        ]
        if projected.max() - self._merit(reference) > _STANDARD_ERRORS * np.nanstd(gains):
            return True
        log.info(
            "Stopping early: %s validation trips show no clear gain over %s, now or projected. "
            "Name the engine to train it longer.",
            f"{len(self._training.validation):,}",
            self._name,
        )
        return False

    def _merit(self, errors: pl.DataFrame) -> float:
        return merit(self._training.task, self._training.task.metrics(errors))
