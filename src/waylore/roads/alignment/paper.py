"""The paper's method: two layers on a semantic view and DeepWalk, pretrained on pseudo-labels."""

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.roads.alignment.deepwalk import deepwalk
from waylore.roads.alignment.problem import Problem
from waylore.roads.graph import road_graph
from waylore.roads.perceptron import Perceptron

_UNITS = 128
_BATCH = 128
_RATE = 0.01
_MASKED_SHARE = 0.3
_PRETRAINING_EPOCHS = 5
_EPOCHS = 30
_MAX_STEPS = 20_000


class PaperModel:
    """Pretrained once, then fine-tuned afresh on each set of labels.

    Leaving out a view, or the language model's `pseudo_labels`, gives the paper's comparisons.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        semantic: bool = True,
        structural: bool = True,
        pseudo_labels: bool = True,
    ) -> None:
        self._seed, size = problem.seed, len(problem.source)
        pseudo = problem.pseudo_labels if pseudo_labels else np.full(size, -1)
        views = [_semantic_view(problem, pseudo)] if semantic else []
        self._semantic_width = sum(view.shape[1] for view in views)
        if structural:
            views.append(problem.city.derived(_structural_view, problem.seed))
        self._inputs = np.hstack(views).astype(np.float32)
        start = Perceptron.untrained(
            self._inputs.shape[1], _UNITS, len(problem.targets), problem.seed
        )
        self._pretrained = self._trained(start, pseudo, _PRETRAINING_EPOCHS, _MASKED_SHARE)

    def __call__(self, labels: Ints) -> Floats:
        """Each piece's probability of each class, after learning the labels that are not -1."""
        return self._trained(self._pretrained, labels, _EPOCHS, 0).probabilities(self._inputs)

    def _trained(
        self, model: Perceptron, labels: Ints, epochs: int, masked_share: float
    ) -> Perceptron:
        random, known = np.random.default_rng(self._seed), np.flatnonzero(labels >= 0)

        def batch() -> tuple[Floats, Ints]:
            rows = random.choice(known, min(_BATCH, len(known)), replace=False)
            inputs = self._inputs[rows]
            # Semantic masking: or the model would copy the pseudo-label and ignore the network.
            inputs[random.random(len(rows)) < masked_share, : self._semantic_width] = 0
            return inputs, labels[rows]

        steps = min(epochs * -(-len(known) // _BATCH), _MAX_STEPS)
        return model.trained(batch, steps, _RATE)


def _semantic_view(problem: Problem, pseudo_labels: Ints) -> Floats:
    """The pseudo-label and the source label, one-hot. A piece with no class is as if masked."""
    pseudo = pseudo_labels[:, None] == np.arange(len(problem.targets))
    tag = problem.tag[:, None] == np.unique(problem.tag[problem.source >= 0])
    return np.hstack([pseudo, tag]).astype(np.float32)


def _structural_view(city: City, seed: int) -> Floats:
    graph = road_graph(city)
    return deepwalk(graph.offsets, graph.neighbours, seed)
