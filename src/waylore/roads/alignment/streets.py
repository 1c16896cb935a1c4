"""The default method: the language model's reading, corrected by labels street by street."""

import numpy as np
from scipy.sparse import hstack

from waylore.arrays import Floats, Ints
from waylore.roads.alignment.effects import fit_effects, indicators
from waylore.roads.alignment.kinship import find_kinship
from waylore.roads.alignment.problem import Problem


class StreetModel:
    """Prepared once, then fitted afresh to each set of labels."""

    def __init__(self, problem: Problem) -> None:
        groups = problem.city.derived(find_kinship).groups
        self._design = hstack([indicators(group) for group in (problem.source, *groups)], "csr")
        leaning = np.vstack([problem.poll.leaning, np.zeros(len(problem.targets))])
        self._prior = np.log(leaning + 0.05)[problem.source]

    def __call__(self, labels: Ints) -> Floats:
        """Each piece's probability of each class, after learning the labels that are not -1."""
        return fit_effects(self._prior, self._design, labels)
