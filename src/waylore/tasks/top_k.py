"""The five likeliest labels for each question, and top-1 and top-5 accuracy."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints

TOP_K = 5
NO_LABEL = -1
_BATCH_VOTES = 100_000
"""Adding up takes over 100 bytes for each vote."""


class TopK(NamedTuple):
    """Both are [questions, TOP_K], likeliest first. An unused rank has NO_LABEL and 0."""

    labels: Ints
    probability: Floats

    @classmethod
    def empty(cls, questions: int) -> "TopK":
        return cls(np.full((questions, TOP_K), NO_LABEL), np.zeros((questions, TOP_K)))

    @classmethod
    def of_votes(cls, labels: Ints, weight: Floats | float) -> "TopK":
        """Add up votes, given as [questions, votes]. A tie goes to the label that comes first."""
        found, weights = cls.empty(len(labels)), np.broadcast_to(weight, labels.shape)
        size = _BATCH_VOTES // max(labels.shape[1], 1) + 1
        for rows in (slice(start, start + size) for start in range(0, len(labels), size)):
            found.labels[rows], found.probability[rows] = cls._tally(labels[rows], weights[rows])
        return found

    @classmethod
    def _tally(cls, labels: Ints, weight: Floats) -> "TopK":
        question, weights = np.repeat(np.arange(len(labels)), labels.shape[1]), weight.ravel()
        totals = (
            pl.DataFrame({"question": question, "label": labels.ravel(), "weight": weights})
            .filter(pl.col("label") != NO_LABEL)
            .group_by("question", "label", maintain_order=True)
            .sum()
            .sort("question", -pl.col("weight").round(9), maintain_order=True)
        )
        question, label, total = (column.to_numpy() for column in totals)
        first = ragged.offsets_from(np.bincount(question))
        rank = np.arange(len(question)) - first[question]
        found, kept = cls.empty(len(labels)), rank < TOP_K
        found.labels[question[kept], rank[kept]] = label[kept]
        found.probability[question[kept], rank[kept]] = total[kept]
        return found

    @classmethod
    def of_scores(cls, probability: Floats) -> "TopK":
        """The likeliest columns of [questions, labels]."""
        unused = max(TOP_K - probability.shape[1], 0)
        padded = np.pad(probability, ((0, 0), (0, unused)))
        labels = np.sort(np.argpartition(-padded, TOP_K - 1, axis=1)[:, :TOP_K], axis=1)
        best = np.take_along_axis(padded, labels, axis=1)
        order = np.argsort(-best, axis=1, kind="stable")
        labels, best = np.take_along_axis(labels, order, 1), np.take_along_axis(best, order, 1)
        return cls(np.where(best > 0, labels, NO_LABEL), best.astype(float))

    def mixed(self, other: "TopK", weight: float) -> "TopK":
        """A mixture with this weight on `other`. A label that is not listed has probability 0."""
        weights = np.hstack([self.probability * (1 - weight), other.probability * weight])
        return self.of_votes(np.hstack([self.labels, other.labels]), weights)

    def hits(self, actual: Ints) -> pl.DataFrame:
        """Per-sample hits for `accuracies`. An actual label of NO_LABEL is a miss."""
        right = (self.labels == actual[:, None]) & (self.labels != NO_LABEL)
        return pl.DataFrame({"top1": right[:, 0], "top5": right.any(axis=1)})

    def columns(self, names: list[tuple[str, str]]) -> dict[str, pl.Series]:
        """A label and a probability for each rank, under these names; null where unused."""
        columns = {}
        for rank, pair in enumerate(names):
            unused = np.flatnonzero(self.labels[:, rank] == NO_LABEL)
            for name, values in zip(pair, self, strict=True):
                column = pl.Series(name, values[:, rank].copy())
                columns[name] = column.scatter(unused, None) if len(unused) else column
        return columns

    @classmethod
    def of_columns(cls, frame: pl.DataFrame, names: list[tuple[str, str]]) -> "TopK":
        """The reverse of `columns`. Ranks that the frame lacks are unused."""
        labels, probabilities = zip(*names, strict=True)
        absent = {*labels, *probabilities} - set(frame.columns)
        frame = frame.with_columns(pl.lit(None, pl.Int64).alias(name) for name in absent)
        return cls(
            frame.select(labels).fill_null(NO_LABEL).to_numpy(),
            frame.select(probabilities).fill_null(0).to_numpy(),
        )


def accuracies(hits: pl.DataFrame) -> dict[str, float]:
    """Top-1 and top-5 accuracy, in percent."""
    return {
        "acc1_pct": 100 * float(hits["top1"].to_numpy().mean()),
        "acc5_pct": 100 * float(hits["top5"].to_numpy().mean()),
    }
