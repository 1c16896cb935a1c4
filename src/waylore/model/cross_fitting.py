"""Cross-fitting: an answer for each training trip from a model that did not see it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from waylore._core.arrays import Ints
from waylore._core.display import log
from waylore._core.threads import limit_jobs
from waylore.engines.base import Engine
from waylore.model.pipeline import Member, Pipeline
from waylore.tasks import Dataset, Task, TrainingData

_FOLDS = 4
_MANY_TRIPS = 20_000
"""From this many, two folds leave enough to learn from, and take a third of the time."""
_MOST_VALIDATION_TRIPS = 5_000


def fold_models(
    task: Task[Any, Any], engine: Engine, data: Dataset, rows: Ints, seed: int
) -> Iterator[tuple[Ints, Pipeline]]:
    """Split these trips at random, and give each part with a model fitted on the others.

    The models answer only questions of the task's main protocol.
    """
    log.info("Fitting %s by folds, to answer each trip by a model that did not see it.", task.name)
    random = np.random.default_rng(seed)
    for fold in np.array_split(random.permutation(rows), _FOLDS if len(rows) < _MANY_TRIPS else 2):
        others = random.permutation(np.setdiff1d(rows, fold))
        held = min(max(len(others) // 10, 1), _MOST_VALIDATION_TRIPS)
        validation, train = (data.take(np.sort(part)) for part in np.split(others, [held]))
        training = TrainingData(task, train, validation, seed, main_protocol_only=True)
        with limit_jobs(data.jobs):
            estimator = engine.estimator(task).fit(training, engine.config())
        del train, validation, training
        yield np.sort(fold), Pipeline(task, (Member(engine, estimator),))
