"""Similar trips: a k-d tree finds candidates, and a weighted sum of distances ranks them.

The weights are learnt so that a trip's odd fixes retrieve its even ones.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.similar.polylines import (
    DISTANCES,
    Polylines,
    pair_distances,
    to_polylines,
)
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import Dataset, Protocol, TrainingData
from waylore.tasks.similar import SimilarQuestions, SimilarTargets, rankings

_DURATION_WEIGHT = 0.7

_PRIOR = np.array([2.0, 1.0, 2.0, 4.0, 3.0, 3.0, 2.0, 1.0])
"""The prior weight of each of DISTANCES."""
_MIN_WEIGHT_SHARE = 0.25
"""The lower bound of a weight, as a share of its prior, so that every distance counts."""
_PRIOR_QUERIES = 20
"""The strength of the prior: doubling a weight takes about this many queries of evidence."""
_HALF_SCORE_DISTANCE = 0.6
"""The weighted mean distance that scores one half."""
_TIMING = np.isin(DISTANCES, ("pace", "duration"))
_UNKNOWN_TIMING = 1.3
"""Without times, pace and duration are this many roots of the other distances' weighted sum.

That gives a pair about the rank that it would have with times, and leaves a copy at zero.
"""
_SHORTLIST = 320
_TRAINING_CANDIDATES = 100
_BATCH_PAIRS = 100_000


class _PolylineIndex(NamedTuple):
    """Polylines, and a k-d tree of their outlines and durations."""

    lines: Polylines
    tree: KDTree
    typical_mps: float

    def shortlist(self, queries: Polylines, rows: Ints, count: int) -> Ints:
        """[rows, count or fewer]: the approximate nearest neighbours of these queries."""
        if count >= self.tree.n:
            return np.tile(np.arange(self.tree.n), (len(rows), 1))
        _, nearest = self.tree.query(_vectors(queries, rows, self.typical_mps), count, eps=1)
        return np.asarray(nearest)


def _build_index(among: Dataset) -> _PolylineIndex:
    lines, rows = to_polylines(among), np.arange(len(among))
    seconds = _duration_s(lines, rows)
    timed = seconds > 0
    typical_mps = float(np.median(lines.length_m[timed] / seconds[timed])) if timed.any() else 0
    tree = KDTree(_vectors(lines, rows, typical_mps), 32, balanced_tree=False)
    return _PolylineIndex(lines, tree, typical_mps)


def _duration_s(lines: Polylines, rows: Ints) -> Floats:
    return np.asarray(lines.vertices[lines.offsets[rows + 1] - 1, 2])


def _vectors(lines: Polylines, rows: Ints, typical_mps: float) -> Floats:
    """A duration counts as the distance typically driven in it, or if unknown as the length."""
    reach_m = _duration_s(lines, rows) * typical_mps
    reach_m = np.where(reach_m > 0, reach_m, lines.length_m[rows])
    reach = _DURATION_WEIGHT * reach_m / lines.origin[rows, 2]
    return np.column_stack([lines.outline[rows], reach])


@dataclass(frozen=True, eq=False)
class ClassicSimilar(Estimator[SimilarQuestions, SimilarTargets]):
    """Scores run from 1, for the same route at the same pace, down towards 0."""

    weights: Floats
    unknown_timing: float = _UNKNOWN_TIMING

    @classmethod
    def fit(cls, training: TrainingData[SimilarQuestions, SimilarTargets], config: Config) -> Self:
        weights = _fit_weights(_training_distances(training.train_set))
        validation = _training_distances(training.validation_set)
        return cls(min(weights, _PRIOR, key=lambda choice: _loss(validation, choice)[0]))

    @classmethod
    def unfitted(cls) -> Self:
        return cls(_PRIOR)

    def predict(self, questions: SimilarQuestions) -> pl.DataFrame:
        top = min(questions.top, len(questions.among) - questions.own)
        if not len(questions) or top < 1:
            return rankings(np.empty((len(questions), 0), int), np.empty((len(questions), 0)))
        index = questions.among.derived(_build_index)
        queries = index.lines if questions.own else to_polylines(questions.queries)
        count = min(max(_SHORTLIST, 4 * top), len(questions.among))
        weights = (self.weights / self.weights.sum() / _HALF_SCORE_DISTANCE).astype(np.float32)
        imputed = np.float32(self.unknown_timing * weights[_TIMING].sum())

        def search(rows: Ints) -> tuple[Ints, Floats]:
            candidates = index.shortlist(queries, rows, count)
            distances = pair_distances(queries, index.lines, rows, candidates)
            distance = np.einsum("qcd,d->qc", distances, weights)
            seconds = _duration_s(queries, rows)[:, None] + _duration_s(index.lines, candidates)
            distance += np.isnan(seconds) * imputed * np.sqrt(distance)
            if questions.own:
                distance[candidates == rows[:, None]] = np.inf
            best = np.argsort(distance, axis=1)[:, :top]
            advance(len(rows))
            return np.take_along_axis(candidates, best, 1), np.take_along_axis(distance, best, 1)

        size = max(_BATCH_PAIRS // count, 1)
        with progress("Searching", len(questions)) as advance:
            found = in_batches(search, questions.rows, size)
        matches, distance = (np.concatenate(column) for column in zip(*found, strict=True))
        return rankings(matches, 1 / (1 + distance))

    def save(self, folder: Path) -> None:
        save_state(folder, {"weights": self.weights}, {"unknown_timing": self.unknown_timing})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        return cls(arrays["weights"], facts.get("unknown_timing", 0))  # 0.1.0 imputed nothing

    def settings(self) -> dict[str, Any]:
        return {"weights": dict(zip(DISTANCES, self.weights.round(2).tolist(), strict=True))}


def _training_distances(protocol: Protocol[SimilarQuestions, SimilarTargets]) -> Floats:
    """[queries, candidates, DISTANCES], with each query's target first and then hard negatives."""
    queries = to_polylines(protocol.questions.queries)
    index = protocol.questions.among.derived(_build_index)
    rows, target = np.arange(len(protocol.questions)), protocol.answers.target
    candidates = index.shortlist(queries, rows, _TRAINING_CANDIDATES)
    # The target swaps with the first candidate. If it was not listed, the last one drops out.
    listed = candidates == target[:, None]
    candidates[rows, np.where(listed.any(axis=1), listed.argmax(axis=1), -1)] = candidates[:, 0]
    candidates[:, 0] = target
    return pair_distances(queries, index.lines, rows, candidates).astype(np.float64)


def _loss(distances: Floats, weights: Floats) -> tuple[float, Floats]:
    """The softmax cross-entropy of the targets, and its gradient."""
    distance = distances @ weights
    distance -= distance.min(axis=1, keepdims=True)
    odds = np.exp(-distance)
    total = odds.sum(axis=1)
    expected = np.einsum("qc,qcd->d", odds / total[:, None], distances)
    return float(np.sum(distance[:, 0] + np.log(total))), distances[:, 0].sum(axis=0) - expected


def _fit_weights(distances: Floats) -> Floats:
    from scipy.optimize import minimize

    def penalised(weights: Floats) -> tuple[float, Floats]:
        loss, gradient = _loss(distances, weights)
        change = weights / _PRIOR - 1
        pull = _PRIOR_QUERIES * change
        return loss + float(pull @ change) / 2, gradient + pull / _PRIOR

    bounds = [(least, None) for least in _MIN_WEIGHT_SHARE * _PRIOR]
    return np.asarray(minimize(penalised, _PRIOR, jac=True, bounds=bounds).x)
