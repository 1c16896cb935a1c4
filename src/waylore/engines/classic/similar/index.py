"""Finding the few trips that are worth comparing with a query."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from waylore._core.arrays import Floats, Ints
from waylore.engines.classic.similar.traces import Traces, trace
from waylore.tasks import Dataset

_DURATION_WEIGHT = 0.7


class Index(NamedTuple):
    """Traces, and a tree of their outlines and durations."""

    traces: Traces
    tree: KDTree
    usual_mps: float

    def shortlist(self, queries: Traces, rows: Ints, count: int) -> Ints:
        """[rows, count or as many as there are]: roughly the nearest traces to these queries."""
        if count >= self.tree.n:
            return np.tile(np.arange(self.tree.n), (len(rows), 1))
        return np.asarray(self.tree.query(_keys(queries, rows, self.usual_mps), count, eps=1)[1])


_indexes: WeakKeyDictionary[Dataset, Index] = WeakKeyDictionary()


def index_of(among: Dataset) -> Index:
    """The index of these trips, kept for as long as they are."""
    if among not in _indexes:
        traces, rows = trace(among), np.arange(len(among))
        seconds = _duration_s(traces, rows)
        timed = seconds > 0
        usual_mps = float(np.median(traces.length_m[timed] / seconds[timed])) if timed.any() else 0
        tree = KDTree(_keys(traces, rows, usual_mps), 32, balanced_tree=False)
        _indexes[among] = Index(traces, tree, usual_mps)
    return _indexes[among]


def _duration_s(traces: Traces, rows: Ints) -> Floats:
    return np.asarray(traces.vertices[traces.offsets[rows + 1] - 1, 2])


def _keys(traces: Traces, rows: Ints, usual_mps: float) -> Floats:
    """A duration counts as the distance usually driven in it; without one, the length stands in."""
    reach_m = _duration_s(traces, rows) * usual_mps
    reach_m = np.where(reach_m > 0, reach_m, traces.length_m[rows])
    reach = _DURATION_WEIGHT * reach_m / traces.origin[rows, 2]
    return np.column_stack([traces.outline[rows], reach])
