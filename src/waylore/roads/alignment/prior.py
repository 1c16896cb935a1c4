"""Each piece's probability of each class, before the labels of its own street are counted."""

import numpy as np
from scipy.special import softmax

from waylore._core.arrays import Floats, Ints
from waylore.roads.alignment.hierarchy import WayKind
from waylore.roads.alignment.placement import Crosswalk, RoadSets
from waylore.roads.alignment.problem import AlignmentProblem
from waylore.roads.alignment.voting import corrected_shares

_VOTE_SMOOTHING = 0.9
"""Additive smoothing of the votes, shared among the classes, so that labels can override them."""
_LABEL_WEIGHT = 0.5
"""Labels on one street repeat each other, so each counts as less than one observation."""
_MAX_EVIDENCE = 30
"""The most that all labels count for, since a sample of readings cannot fit more finely."""
_MISREAD = 0.02
"""The probability that no reading is right, as when the classes are not a hierarchy."""


class ClassPrior:
    """A table of probabilities for each reading, with a row for each set of like pieces."""

    def __init__(self, problem: AlignmentProblem, street: Ints) -> None:
        self._street, classes = street, len(problem.targets)
        if isinstance(problem.reading, Crosswalk):
            self._row, places = _places(problem, problem.reading)
            self._tables = problem.reading.probabilities(places)
            self._smoothing = 0.0
        else:
            self._row = problem.source
            self._tables = corrected_shares(problem.sources, problem.reading)[None]
            self._smoothing = _VOTE_SMOOTHING
        self._even = np.full(classes, 1 / classes)
        self.unlabelled = self._for_pieces(self._tables.mean(axis=0, dtype=float))

    def __call__(self, labels: Ints) -> Floats:
        """[pieces, classes], with each reading weighted by how well it explains the labels."""
        known = np.flatnonzero((labels >= 0) & (self._row >= 0))
        if self._smoothing or not len(known):
            smoothed = self.unlabelled + self._smoothing * self._even
            return np.asarray(smoothed / (1 + self._smoothing))
        counts = np.zeros(self._tables.shape[1:])
        np.add.at(counts, (self._row[known], labels[known]), 1)
        counts *= min(_LABEL_WEIGHT, _MAX_EVIDENCE / len(known))
        seen = counts > 0
        fits = np.log(self._tables[:, seen]) @ counts[seen] - np.log(len(self._tables))
        weights = softmax([*fits, np.log(_MISREAD) + counts.sum() * np.log(self._even[0])])
        table = np.tensordot(weights[:-1], self._tables, 1) + weights[-1] * self._even
        return self._for_pieces(table)

    def _for_pieces(self, table: Floats) -> Floats:
        """Each piece's row. A piece with no class gets the mean of its street or city."""
        prior = np.vstack([table, np.zeros(table.shape[1])])[self._row]
        blank = np.flatnonzero(~prior.any(axis=1))
        sums = np.column_stack([np.bincount(self._street, column) for column in prior.T])
        around = sums[self._street[blank]] + 0.1 * prior.mean(axis=0) + 1e-9
        prior[blank] = around / around.sum(axis=1, keepdims=True)
        return np.asarray(prior)


def _places(problem: AlignmentProblem, crosswalk: Crosswalk) -> tuple[Ints, RoadSets]:
    """Each piece's set, or -1 if it has no class; and the sets, by class and kind."""
    city, classed = problem.city, problem.source >= 0
    source = problem.source[classed]
    kind = np.where(city.pieces["link"].to_numpy()[classed], WayKind.RAMP, crosswalk.kind[source])
    sets, member = np.unique(np.column_stack([source, kind]), axis=0, return_inverse=True)
    row = np.full(len(classed), -1)
    row[classed] = member
    sources, kinds = sets.T
    length_m = np.bincount(member, city.network.length_m[::2][classed]).astype(float)
    return row, RoadSets(sources, kinds, crosswalk.level[sources], length_m)
