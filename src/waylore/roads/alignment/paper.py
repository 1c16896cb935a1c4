"""The paper's method: an MLP on labels and DeepWalk vectors, pretrained on pseudo-labels."""

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore._core.jit import kernel
from waylore.city import City
from waylore.roads.alignment.problem import AlignmentProblem
from waylore.roads.graph import cached_on_city, road_graph
from waylore.roads.mlp import MLPWeights, initial_weights, train_mlp

_UNITS = 128
_BATCH = 128
_RATE = 0.005
_MASKED_SHARE = 0.3
_PRETRAINING_EPOCHS = 5
_EPOCHS = 30
_MAX_STEPS = 20_000

WIDTH = 32
_WALKS_PER_PIECE = 10
_WALK_LENGTH = 20
_WINDOW = 5
_NEGATIVES = 3
_FIRST_RATE = 0.05


class PaperModel:
    """An MLP that is pretrained once. Each call fine-tunes a copy on a set of labels.

    Leaving out a view, or the language model's `pseudo_labels`, gives the paper's ablations.
    """

    def __init__(
        self,
        problem: AlignmentProblem,
        *,
        semantic: bool = True,
        structural: bool = True,
        pseudo_labels: bool = True,
    ) -> None:
        self._seed, size = problem.seed, len(problem.source)
        pseudo = problem.pseudo_labels if pseudo_labels else np.full(size, -1)
        views = []
        if semantic:  # the pseudo-label and the source label, one-hot; zeros for no class
            views.append(pseudo[:, None] == np.arange(len(problem.targets)))
            views.append(problem.tag[:, None] == np.unique(problem.tag[problem.source >= 0]))
        self._semantic_width = sum(view.shape[1] for view in views)
        if structural:
            views.append(deepwalk(problem.city, problem.seed))
        self._inputs = np.hstack(views).astype(np.float32)
        start = initial_weights(self._inputs.shape[1], _UNITS, len(problem.targets), problem.seed)
        self._pretrained = self._train(start, pseudo, _PRETRAINING_EPOCHS, _MASKED_SHARE)

    def __call__(self, labels: Ints) -> Floats:
        """Each piece's probability of each class, after learning the labels that are not -1."""
        return self._train(self._pretrained, labels, _EPOCHS, 0).probabilities(self._inputs)

    def _train(
        self, model: MLPWeights, labels: Ints, epochs: int, masked_share: float
    ) -> MLPWeights:
        random, known = np.random.default_rng(self._seed), np.flatnonzero(labels >= 0)

        def sample(count: int) -> tuple[Floats, Ints]:
            rows = random.choice(known, count)
            inputs = self._inputs[rows]
            # Without semantic masking the model would copy the pseudo-label and ignore the network.
            inputs[random.random(len(rows)) < masked_share, : self._semantic_width] = 0
            return inputs, labels[rows]

        steps = min(epochs * -(-len(known) // _BATCH), _MAX_STEPS)
        return train_mlp(model, sample, steps, _BATCH, _RATE)


@cached_on_city
def deepwalk(city: City, seed: int) -> Floats:
    """A unit vector for each piece, close for pieces that random walks visit together.

    This is skip-gram with negative sampling. Walks are generated as needed and never stored.
    """
    random, graph = np.random.default_rng(seed), road_graph(city)
    vectors = (random.random((graph.size, WIDTH), np.float32) - 0.5) / WIDTH
    tables = graph.offsets, graph.neighbours, vectors, np.zeros_like(vectors)
    with progress("Walking the roads", _WALKS_PER_PIECE) as advance:
        for done in range(_WALKS_PER_PIECE):
            rate = _FIRST_RATE * (1 - done / _WALKS_PER_PIECE)
            _walk_from(random.permutation(graph.size), tables, rate, random)
            advance(1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


@kernel
def _walk_from(
    starts: Ints,
    tables: tuple[Ints, Ints, Floats, Floats],
    rate: float,
    random: np.random.Generator,
) -> None:
    offsets, neighbours, vectors, contexts = tables
    walk = np.empty(_WALK_LENGTH, np.int64)
    change = np.empty(WIDTH, np.float32)
    for start in starts:
        if offsets[start] == offsets[start + 1]:
            continue
        walk[0] = start
        for step in range(1, _WALK_LENGTH):
            first, last = offsets[walk[step - 1]], offsets[walk[step - 1] + 1]
            walk[step] = neighbours[first + int(random.random() * (last - first))]
        for step in range(_WALK_LENGTH):
            vector, reach = vectors[walk[step]], 1 + int(random.random() * _WINDOW)
            change[:] = 0
            for other in range(max(step - reach, 0), min(step + reach + 1, _WALK_LENGTH)):
                if other != step:
                    _sgd_step(vector, contexts[walk[other]], 1.0, rate, change)
            # The window's pairs share their negative samples, which are weighted up to match.
            for _ in range(_NEGATIVES):
                negative = neighbours[int(random.random() * len(neighbours))]
                _sgd_step(vector, contexts[negative], 0.0, rate * reach, change)
            vector += change


@kernel
def _sgd_step(vector: Floats, context: Floats, label: float, rate: float, change: Floats) -> None:
    """One step of logistic regression of `label` on the product of two vectors."""
    product = np.float32(0)
    for axis in range(WIDTH):
        product += vector[axis] * context[axis]
    step = np.float32(rate * (label - 1 / (1 + np.exp(-product))))
    for axis in range(WIDTH):
        change[axis] += step * context[axis]
        context[axis] += step * vector[axis]
