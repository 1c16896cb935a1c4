"""What `analyze` has found, as its report and its review by a chat model get it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.evaluation.results import Evaluation
from waylore.tasks import Dataset


@dataclass(frozen=True, eq=False)
class Results:
    """What `analyze` has found."""

    data: Dataset
    table: pl.DataFrame
    evaluations: dict[str, Evaluation]
    learnt: dict[str, Ints]
    """By task, the trips that its models were fitted or tuned on."""
    seed: int

    def sample_rows(self, rows: Ints, limit: int) -> Ints:
        """A random sample, in random order. A smaller one is a prefix of a larger one."""
        return np.random.default_rng(self.seed).permutation(np.sort(rows))[:limit]
