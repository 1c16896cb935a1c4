"""A classifier with one hidden layer, trained by scikit-learn and kept as plain arrays."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from waylore._core.arrays import Floats, Ints

_STEPS_PER_CALL = 25


class MLPWeights(NamedTuple):
    """A ReLU layer and a softmax layer. The field names are keys in saved models."""

    hidden: Floats  # [inputs, units]
    hidden_bias: Floats
    output: Floats  # [units, classes]
    output_bias: Floats

    def probabilities(self, inputs: Floats) -> Floats:
        """[rows, classes]. scikit-learn could restore a fitted classifier only from a pickle."""
        units = np.maximum(inputs @ self.hidden + self.hidden_bias, 0)
        return np.asarray(softmax(units @ self.output + self.output_bias, axis=1))


def initial_weights(inputs: int, units: int, classes: int, seed: int) -> MLPWeights:
    """Random weights to start training from."""
    random = np.random.default_rng(seed)
    return MLPWeights(
        random.standard_normal((inputs, units), np.float32) / inputs**0.5,
        np.zeros(units, np.float32),
        random.standard_normal((units, classes), np.float32) / units**0.5,
        np.zeros(classes, np.float32),
    )


def train_mlp(
    start: MLPWeights,
    sample: Callable[[int], tuple[Floats, Ints]],
    steps: int,
    batch_size: int,
    rate: float,
) -> MLPWeights:
    """Take Adam steps from `start`. `sample(n)` draws n inputs and their labels.

    scikit-learn's Adam has no learning-rate decay, so the weights are averaged over the second half
    of training instead (Polyak averaging).
    """
    if not steps:
        return start
    from sklearn.neural_network import MLPClassifier

    units, classes = start.output.shape
    mlp = MLPClassifier(
        [units], batch_size=batch_size, learning_rate_init=rate, shuffle=False, random_state=0
    )
    with _interruptible():
        # The first call only allocates the weights. For two classes scikit-learn would make one
        # logistic output, so an unused third class is added.
        mlp.partial_fit(*sample(batch_size), classes=range(max(classes, 3)))
        (hidden, output), (hidden_bias, output_bias) = mlp.coefs_, mlp.intercepts_
        live = hidden, hidden_bias, output[:, :classes], output_bias[:classes]
        for array, initial in zip(live, start, strict=True):
            array[:] = initial
        snapshots = []
        for done in range(0, steps, _STEPS_PER_CALL):
            mlp.partial_fit(*sample(batch_size * min(_STEPS_PER_CALL, steps - done)))
            snapshots.append([array.copy() for array in live])
    late = snapshots[len(snapshots) // 2 :]
    return MLPWeights(*(np.mean(arrays, axis=0) for arrays in zip(*late, strict=True)))


@contextmanager
def _interruptible() -> Iterator[None]:
    """scikit-learn turns Ctrl-C into a warning and carries on. Raise the interrupt instead."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training interrupted")
        try:
            yield
        except UserWarning as warning:
            raise warning.__context__ or warning from None
