"""Finding the few trips that are worth comparing with a query."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from waylore.arrays import Floats, Ints
from waylore.engines.classic.similar.traces import Traces, trace
from waylore.tasks import Dataset


class Index(NamedTuple):
    """Traces, and a tree of their outlines."""

    traces: Traces
    tree: KDTree

    def shortlist(self, outlines: Floats, count: int) -> Ints:
        """[outlines, count or as many as there are]: the traces with the nearest outlines."""
        if count >= self.tree.n:
            return np.tile(np.arange(self.tree.n), (len(outlines), 1))
        return np.asarray(self.tree.query(outlines, count)[1])


_indexes: WeakKeyDictionary[Dataset, Index] = WeakKeyDictionary()


def index_of(among: Dataset) -> Index:
    """The index of these trips, kept for as long as they are."""
    if among not in _indexes:
        traces = trace(among)
        _indexes[among] = Index(traces, KDTree(traces.outline, 32, balanced_tree=False))
    return _indexes[among]
