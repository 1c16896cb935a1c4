"""Similarity as a weighted sum of differences, with weights under which a trip finds itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.similar.differences import DIFFERENCES, compare
from waylore.engines.classic.similar.index import index_of
from waylore.engines.classic.similar.traces import trace
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import Protocol, TrainingData
from waylore.tasks.similar.questions import Questions, Targets, rankings

_PRIOR = np.array([2.0, 1.0, 2.0, 4.0, 3.0, 3.0, 2.0, 1.0])
"""For each of DIFFERENCES."""
_LEAST_SHARE = 0.25
"""Of its prior weight, so that no fit can make a difference count for nothing."""
_PRIOR_QUERIES = 20
"""How many queries' worth of evidence it takes to double a weight."""
_HALF_ALIKE = 0.6
"""The mean difference that scores one half."""
_SHORTLIST = 320
_RIVALS = 100
_BATCH_PAIRS = 100_000


@dataclass(frozen=True, eq=False)
class SimilarModel(Estimator[Questions, Targets]):
    """Scores run from 1, for the same route at the same pace, down towards 0."""

    weights: Floats

    @classmethod
    def fit(cls, history: TrainingData[Questions, Targets], config: Config) -> Self:
        weights = _fit_weights(_contests(history.train_set))
        check = _contests(history.validation_set)
        return cls(min(weights, _PRIOR, key=lambda choice: _loss(check, choice)[0]))

    @classmethod
    def unfitted(cls) -> Self:
        return cls(_PRIOR)

    def predict(self, questions: Questions) -> pl.DataFrame:
        top = min(questions.top, len(questions.among) - questions.own)
        if not len(questions) or top < 1:
            return rankings(np.empty((len(questions), 0), int), np.empty((len(questions), 0)))
        index = index_of(questions.among)
        queries = index.traces if questions.own else trace(questions.queries)
        count = min(max(_SHORTLIST, 4 * top), len(questions.among))
        weights = (self.weights / self.weights.sum() / _HALF_ALIKE).astype(np.float32)

        def search(rows: Ints) -> tuple[Ints, Floats]:
            candidates = index.shortlist(queries, rows, count)
            apart = np.einsum(
                "qcd,d->qc", compare(queries, index.traces, rows, candidates), weights
            )
            if questions.own:
                apart[candidates == rows[:, None]] = np.inf
            best = np.argsort(apart, axis=1)[:, :top]
            advance(len(rows))
            return np.take_along_axis(candidates, best, 1), np.take_along_axis(apart, best, 1)

        size = max(_BATCH_PAIRS // count, 1)
        with progress("Searching", len(questions)) as advance:
            found = in_batches(search, questions.rows, size)
        matches, apart = (np.concatenate(column) for column in zip(*found, strict=True))
        return rankings(matches, 1 / (1 + apart))

    def save(self, folder: Path) -> None:
        save_state(folder, {"weights": self.weights}, {})

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(load_state(folder)[0]["weights"])

    def settings(self) -> dict[str, Any]:
        return {"weights": dict(zip(DIFFERENCES, self.weights.round(2).tolist(), strict=True))}


def _contests(exam: Protocol[Questions, Targets]) -> Floats:
    """[queries, rivals, DIFFERENCES], with each query's other half first."""
    queries, index = trace(exam.questions.queries), index_of(exam.questions.among)
    rows, target = np.arange(len(exam.questions)), exam.answers.target
    rivals = index.shortlist(queries, rows, _RIVALS)
    # The target changes places with the first rival; if it was not listed, the last drops out.
    listed = rivals == target[:, None]
    rivals[rows, np.where(listed.any(axis=1), listed.argmax(axis=1), -1)] = rivals[:, 0]
    rivals[:, 0] = target
    return compare(queries, index.traces, rows, rivals).astype(np.float64)


def _loss(contests: Floats, weights: Floats) -> tuple[float, Floats]:
    """The negative log likelihood that each target is picked, and its gradient."""
    apart = contests @ weights
    apart -= apart.min(axis=1, keepdims=True)
    odds = np.exp(-apart)
    total = odds.sum(axis=1)
    expected = np.einsum("qc,qcd->d", odds / total[:, None], contests)
    return float(np.sum(apart[:, 0] + np.log(total))), contests[:, 0].sum(axis=0) - expected


def _fit_weights(contests: Floats) -> Floats:
    from scipy.optimize import minimize

    def penalised(weights: Floats) -> tuple[float, Floats]:
        loss, gradient = _loss(contests, weights)
        change = weights / _PRIOR - 1
        pull = _PRIOR_QUERIES * change
        return loss + float(pull @ change) / 2, gradient + pull / _PRIOR

    bounds = [(least, None) for least in _LEAST_SHARE * _PRIOR]
    return np.asarray(minimize(penalised, _PRIOR, jac=True, bounds=bounds).x)
