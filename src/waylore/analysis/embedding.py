"""Trips as vectors, from a model that has a language model in it."""

import numpy as np
import polars as pl

from waylore.arrays import Floats
from waylore.engines import Answerer
from waylore.engines.contract import Embedder
from waylore.errors import InputError


def find_embedder(answerers: list[Answerer[object]], task: str) -> Embedder[object]:
    """The first that gives embeddings."""
    for answerer in answerers:
        if isinstance(answerer, Embedder):
            return answerer
    raise InputError(
        f"Only trajcogn gives embeddings: run `waylore fit {task} --engine trajcogn` first."
    )


def embedding_frame(vectors: Floats) -> pl.DataFrame:
    """A column for each dimension, which every kind of table can hold."""
    return pl.DataFrame(vectors, [f"e{n}" for n in np.arange(vectors.shape[1])], orient="row")
