"""A task whose answer is one of the names that training saw."""

from abc import abstractmethod
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Floats, Ints
from waylore.engines.trajcogn.examples import Examples, as_columns
from waylore.engines.trajcogn.model import Course, TaskModel
from waylore.engines.trajcogn.network import Batch
from waylore.engines.trajcogn.team import whole
from waylore.tasks import Protocol
from waylore.tasks.driver import numbers, roster
from waylore.tasks.shortlist import LENGTH, NOTHING, Shortlist

Q = TypeVar("Q")

_NAMES = "names.parquet"


class Classifier(TaskModel[Q, pl.Series]):
    """Answers are positions among `names`, or NOTHING."""

    names: pl.Series

    @abstractmethod
    def frame(self, likeliest: Shortlist) -> pl.DataFrame:
        """The task's own columns."""

    def enrol(self, labels: pl.Series) -> Floats:
        """Learn the names, and give these labels as answers."""
        self.names = roster(labels)
        return as_columns(numbers(labels, self.names))

    def answered(self, exam: Protocol[Q, pl.Series], rows: Ints) -> Examples:
        answers = as_columns(numbers(exam.answers[rows], self.names))
        return self.examples(exam.questions, rows)._replace(answers=answers)

    def start(self, course: Course) -> None:
        counts = np.bincount(course.train.answers[:, 0].astype(np.int64))
        self.network.head.second.bias.copy_(torch.from_numpy(np.log(counts)))

    def loss(self, batch: Batch, training: bool) -> Tensor:
        logits, label = self.outputs(batch)[0], batch.answers[:, 0].long()
        losses = nn.functional.cross_entropy(logits, label, ignore_index=NOTHING, reduction="none")
        return whole(losses).mean()

    def read_out(self, batch: Batch) -> Tensor:
        return likeliest(self.outputs(batch)[0])

    def predict(self, questions: Q) -> pl.DataFrame:
        return self.frame(as_shortlist(self.ask(questions, 2 * LENGTH), np.arange(len(self.names))))

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.names.to_frame().write_parquet(folder / _NAMES)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = super().load(folder)
        model.names = pl.read_parquet((folder / _NAMES).read_bytes()).to_series()
        return model


def likeliest(logits: Tensor) -> Tensor:
    """[B, 2 * LENGTH]: the positions of the likeliest, then their probabilities."""
    probability, position = nn.functional.pad(logits.softmax(1), (0, LENGTH), value=-1).topk(LENGTH)
    return torch.cat([position, probability], 1)


def as_shortlist(found: Floats, labels: Ints) -> Shortlist:
    """From rows of `likeliest`, and the label that each position stands for."""
    position, probability = np.split(found.astype(float), 2, axis=1)
    chosen = np.append(labels, [NOTHING] * LENGTH)[position.astype(np.int64)]
    return Shortlist(chosen, np.where(chosen == NOTHING, 0, probability))
