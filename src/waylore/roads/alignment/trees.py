"""Boosted trees that weigh, for each piece and class, the verified labels round about."""

import numpy as np
from scipy.sparse.csgraph import dijkstra

from waylore._core import boosting
from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import apply, boost
from waylore.city import City
from waylore.roads.alignment.kinship import Kinship, find_kinship
from waylore.roads.features import attributes
from waylore.roads.graph import road_graph
from waylore.roads.splits import SPLIT_KINDS, folds

_FAR_M = 3000
_NEAR_M = 30
_TRAINING_ROWS = 400_000
_BATCH_ROWS = 200_000
_ROUNDS = 100
_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.1,
    "num_leaves": 15,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "lambda_l2": 5,
}


def tree_probabilities(city: City, labels: Ints, classes: int, wanted: Ints, seed: int) -> Floats:
    """[wanted, classes]. One model scores every class, so rare classes learn from common ones.

    A training piece must not see its own label, so labels are hidden a fifth at a time: at random,
    and by blocks for the pieces that have no label near.
    """
    known, random = np.flatnonzero(labels >= 0), np.random.default_rng(seed)
    inputs, answers = [], []
    for kind in SPLIT_KINDS:
        fold = folds(road_graph(city), known, kind, int(random.integers(2**31)))
        for number in np.unique(fold):
            shown = labels.copy()
            shown[known[fold == number]] = -1
            hidden = random.permutation(known[fold == number])[: _TRAINING_ROWS // 10 // classes]
            inputs.append(_Evidence(city, shown, classes).rows(hidden))
            answers.append((labels[hidden, None] == np.arange(classes)).ravel())
    lessons = boosting.Dataset(np.vstack(inputs), np.hstack(answers), categorical_feature=[0, 1])
    trees = boost(_SETTINGS, lessons, None, _ROUNDS, seed)
    evidence = _Evidence(city, labels, classes)
    batches = np.array_split(wanted, 1 + len(wanted) * classes // _BATCH_ROWS)
    scores = np.hstack([apply(trees, evidence.rows(b)) for b in batches]).reshape(-1, classes)
    return np.asarray(scores / scores.sum(axis=1, keepdims=True))


class _Evidence:
    """What some labels say for each class: how far off its nearest is, and its share in groups."""

    def __init__(self, city: City, labels: Ints, classes: int) -> None:
        self._city, self._classes = city, classes
        self._kinship: Kinship = city.derived(find_kinship)
        members = [np.flatnonzero(labels == label) for label in range(classes)]
        self._distances_m = [
            np.column_stack(
                [dijkstra(paths, indices=m, min_only=True, limit=_FAR_M) for m in members]
            ).astype(np.float32)
            for paths in self._kinship.paths
        ]
        self._counts = []
        for group in self._kinship.groups:
            seen, size = (labels >= 0) & (group >= 0), (group.max() + 2) * classes
            counts = np.bincount(group[seen] * classes + labels[seen], minlength=size)
            self._counts.append(counts.reshape(-1, classes).astype(np.float32))  # -1 has a row of 0

    def rows(self, pieces: Ints) -> Floats:
        """A row for each of these pieces and each class."""
        groups, columns = self._kinship.groups, []
        for distances_m in self._distances_m:
            own_m = np.minimum(distances_m[pieces], _FAR_M) + _NEAR_M
            first_m, second_m = np.hsplit(np.sort(own_m)[:, :2], 2)
            columns += [own_m, np.where(own_m == first_m, second_m, first_m) / own_m]
        with np.errstate(invalid="ignore"):
            for group, counts in zip(groups, self._counts, strict=True):
                columns.append(counts[group[pieces]] / counts[group[pieces]].sum(1, keepdims=True))
        coded = [groups.tag[pieces], groups.network[pieces] + 1, groups.link[pieces]]
        own = np.column_stack([*coded, attributes(self._city)[pieces].to_numpy()])
        return np.hstack(
            [
                np.repeat(own, self._classes, axis=0),
                np.tile(np.eye(self._classes), (len(pieces), 1)),
                np.column_stack([column.ravel() for column in columns]),
            ],
            dtype=np.float32,
        )
