"""The five likeliest answers to each question, as whole numbers that stand for labels."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints

LENGTH = 5
NOTHING = -1


class Shortlist(NamedTuple):
    """Both are [questions, LENGTH], likeliest first. Spare places hold NOTHING, with 0."""

    labels: Ints
    probability: Floats

    @classmethod
    def empty(cls, questions: int) -> "Shortlist":
        return cls(np.full((questions, LENGTH), NOTHING), np.zeros((questions, LENGTH)))

    @classmethod
    def of_votes(cls, labels: Ints, weight: Floats | float) -> "Shortlist":
        """Add up votes, given as [questions, votes]. Of equals, the one voted for first wins."""
        question = np.repeat(np.arange(len(labels)), labels.shape[1])
        weights = np.broadcast_to(weight, labels.shape).ravel()
        totals = (
            pl.DataFrame({"question": question, "label": labels.ravel(), "weight": weights})
            .filter(pl.col("label") != NOTHING)
            .group_by("question", "label", maintain_order=True)
            .sum()
            .sort("question", -pl.col("weight").round(9), maintain_order=True)
        )
        question, label, total = (column.to_numpy() for column in totals)
        first = ragged.offsets_from(np.bincount(question))
        place = np.arange(len(question)) - first[question]
        found, kept = cls.empty(len(labels)), place < LENGTH
        found.labels[question[kept], place[kept]] = label[kept]
        found.probability[question[kept], place[kept]] = total[kept]
        return found

    @classmethod
    def of_scores(cls, probability: Floats) -> "Shortlist":
        """The likeliest columns of [questions, labels]."""
        spare = max(LENGTH - probability.shape[1], 0)
        padded = np.pad(probability, ((0, 0), (0, spare)))
        labels = np.sort(np.argpartition(-padded, LENGTH - 1, axis=1)[:, :LENGTH], axis=1)
        best = np.take_along_axis(padded, labels, axis=1)
        order = np.argsort(-best, axis=1, kind="stable")
        labels, best = np.take_along_axis(labels, order, 1), np.take_along_axis(best, order, 1)
        return cls(np.where(best > 0, labels, NOTHING), best.astype(float))

    def mixed(self, other: "Shortlist", weight: float) -> "Shortlist":
        """With this weight on the other list. What a list leaves out counts as impossible."""
        weights = np.hstack([self.probability * (1 - weight), other.probability * weight])
        return self.of_votes(np.hstack([self.labels, other.labels]), weights)

    def hits(self, actual: Ints) -> pl.DataFrame:
        """What `accuracies` needs. An actual label of NOTHING is a miss."""
        right = (self.labels == actual[:, None]) & (self.labels != NOTHING)
        return pl.DataFrame({"top1": right[:, 0], "top5": right.any(axis=1)})

    def columns(self, names: list[tuple[str, str]]) -> dict[str, pl.Series]:
        """A label and a probability for each place, under these names; null in spare places."""
        columns = {}
        for place, pair in enumerate(names):
            spare = np.flatnonzero(self.labels[:, place] == NOTHING)
            for name, values in zip(pair, self, strict=True):
                column = pl.Series(name, values[:, place].copy())
                columns[name] = column.scatter(spare, None) if len(spare) else column
        return columns

    @classmethod
    def of_columns(cls, frame: pl.DataFrame, names: list[tuple[str, str]]) -> "Shortlist":
        """The reverse of `columns`. Places that the frame lacks are spare."""
        labels, probabilities = zip(*names, strict=True)
        absent = {*labels, *probabilities} - set(frame.columns)
        frame = frame.with_columns(pl.lit(None, pl.Int64).alias(name) for name in absent)
        return cls(
            frame.select(labels).fill_null(NOTHING).to_numpy(),
            frame.select(probabilities).fill_null(0).to_numpy(),
        )


def accuracies(hits: pl.DataFrame) -> dict[str, float]:
    """How often the answer came first, and how often it was on the list."""
    return {
        "acc1_pct": 100 * float(hits["top1"].to_numpy().mean()),
        "acc5_pct": 100 * float(hits["top5"].to_numpy().mean()),
    }
