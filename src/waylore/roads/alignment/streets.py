"""The default method: the language model's reading, corrected by labels street by street."""

import numpy as np
from scipy.sparse import hstack

from waylore._core.arrays import Floats, Ints
from waylore.roads.alignment.effects import fit_effects, indicators
from waylore.roads.alignment.kinship import find_kinship
from waylore.roads.alignment.problem import Problem
from waylore.roads.alignment.ranking import checked_shares

_DOUBT = 0.9
"""Shared among the classes and added to a belief that sums to 1: a few labels can overturn it."""
_SOURCE_SPREAD = 1.5
_SPREADS = {"link": 4.0, "way": 0.5}
"""How far a group may move the logits, if not 1. Agencies differ most on how to class ramps."""
_TREES_FROM = 100
_TREES_EQUAL_AT = 400
"""With this many labels the trees count for as much as the regression."""


class StreetModel:
    """Prepared once, then fitted afresh to each set of labels."""

    def __init__(self, problem: Problem) -> None:
        self._problem, groups = problem, problem.city.derived(find_kinship).groups
        effects = [indicators(g) * _SPREADS.get(name, 1) for name, g in groups._asdict().items()]
        self._design = hstack([indicators(problem.source) * _SOURCE_SPREAD, *effects], "csr")
        self._belief = _belief(problem, groups.street)

    def __call__(self, labels: Ints) -> Floats:
        """Each piece's probability of each class, after learning the labels that are not -1."""
        problem, count, wanted = self._problem, (labels >= 0).sum(), np.flatnonzero(labels < 0)
        classes = len(problem.targets)
        learned = fit_effects(np.log(self._belief + _DOUBT / classes), self._design, labels)
        if count >= _TREES_FROM and len(wanted):
            from waylore.roads.alignment.trees import tree_probabilities

            grown = tree_probabilities(problem.city, labels, classes, wanted, problem.seed)
            learned[wanted] += (grown - learned[wanted]) * count / (count + _TREES_EQUAL_AT)
        return np.asarray(learned + (self._belief - learned) * _left_out(problem, labels)[:, None])


def _belief(problem: Problem, street: Ints) -> Floats:
    """The votes on each piece's class; without one, those on its street, or else on the city."""
    shares = checked_shares(problem.sources, problem.poll)
    belief = np.vstack([shares, np.zeros(shares.shape[1])])[problem.source]
    blank = np.flatnonzero(~belief.any(axis=1))
    around = (indicators(street).T @ belief)[street[blank]] + 0.1 * belief.mean(axis=0) + 1e-9
    belief[blank] = around / around.sum(axis=1, keepdims=True)
    return np.asarray(belief)


def _left_out(problem: Problem, labels: Ints) -> Floats:
    """For each piece, the chance that it has no label because the layer omits its class.

    Many layers list only the classified roads. The few residential streets in one are collectors,
    which says nothing of the rest. The sign is a pseudo-label that no line has, on a class of the
    map that is labelled less often than the others.
    """
    known, group = labels >= 0, problem.source + 1
    omitted = (problem.pseudo_labels >= 0) & ~np.isin(problem.pseudo_labels, labels[known])
    usual = known[~omitted].sum() / max((~omitted).sum(), 1)
    coverage = (np.bincount(group, known) + 1) / (np.bincount(group) * usual + 1)
    return np.asarray(omitted * np.maximum(1 - coverage, 0)[group])
