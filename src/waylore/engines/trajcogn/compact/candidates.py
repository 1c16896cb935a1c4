"""Candidates for a similar trip: the nearest outlines, in the order of a quick distance."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from waylore._core.arrays import Floats, Ints
from waylore.engines.trajcogn.compact.pairs import Outlines

_OUTLINE_WEIGHT, _DURATION_WEIGHT = 0.2, 0.5
"""Of the roots of metres and of seconds, beside those of the metres between the tracks."""


class OutlineIndex(NamedTuple):
    """Outlines with a k-d tree of their vectors."""

    outlines: Outlines
    tree: KDTree

    @classmethod
    def of(cls, outlines: Outlines) -> "OutlineIndex":
        return cls(outlines, KDTree(outlines.vectors(), 32, balanced_tree=False))

    def candidates(self, queries: Outlines, count: int) -> tuple[Ints, Floats]:
        """[queries, count or fewer]: trips with near outlines, and their rising distances."""
        size, vectors = len(queries.counts), queries.vectors()
        if count >= self.tree.n:
            near = np.tile(np.arange(self.tree.n), (size, 1))
            apart_km = np.linalg.norm(self.tree.data - vectors[:, None], axis=2)
        else:
            apart_km, near = self.tree.query(vectors, count, eps=1)
        own = np.repeat(np.arange(size), near.shape[1])
        tracks = queries.track_distances(own, self.outlines, near.ravel())
        distance = (tracks[:, 0] + tracks[:, 1]).reshape(near.shape)
        distance += _OUTLINE_WEIGHT * np.sqrt(1_000 * apart_km)
        apart_s = queries.duration_s[:, None] - self.outlines.duration_s[near]
        distance += _DURATION_WEIGHT * np.sqrt(np.abs(apart_s))
        order = np.argsort(distance, axis=1, kind="stable")
        return np.take_along_axis(near, order, 1), np.take_along_axis(distance, order, 1)
