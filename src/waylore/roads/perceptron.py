"""A two-layer classifier, small enough for numpy: the base install has no torch."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from waylore._core.arrays import Floats, Ints

_DECAY = 0.01


class Perceptron(NamedTuple):
    """A hidden layer of rectified units, and a softmax."""

    hidden: Floats  # [inputs, units]
    hidden_bias: Floats
    output: Floats  # [units, classes]
    output_bias: Floats

    @classmethod
    def untrained(cls, inputs: int, units: int, classes: int, seed: int) -> Self:
        random = np.random.default_rng(seed)
        return cls(
            random.standard_normal((inputs, units), np.float32) / inputs**0.5,
            np.zeros(units, np.float32),
            random.standard_normal((units, classes), np.float32) / units**0.5,
            np.zeros(classes, np.float32),
        )

    def probabilities(self, inputs: Floats) -> Floats:
        return self._forward(inputs)[1]

    def gradients(self, inputs: Floats, labels: Ints) -> "Perceptron":
        """Of the mean cross-entropy, for each weight."""
        units, error = self._forward(inputs)
        error[np.arange(len(labels)), labels] -= 1
        error /= len(labels)
        inner = (error @ self.output.T) * (units > 0)
        return Perceptron(inputs.T @ inner, inner.sum(axis=0), units.T @ error, error.sum(axis=0))

    def trained(
        self, batch: Callable[[], tuple[Floats, Ints]], steps: int, rate: float
    ) -> "Perceptron":
        """AdamW from these weights, at a falling rate, on each `batch()` of inputs and labels."""
        model = Perceptron(*(weights.copy() for weights in self))
        means, squares = ([np.zeros_like(weights) for weights in self] for _ in range(2))
        for step in range(1, steps + 1):
            gradients, size = model.gradients(*batch()), rate * (1 - (step - 1) / steps)
            for weights, gradient, mean, square in zip(
                model, gradients, means, squares, strict=True
            ):
                mean += 0.1 * (gradient - mean)
                square += 0.001 * (gradient**2 - square)
                spread = np.sqrt(square / (1 - 0.999**step)) + 1e-8
                weights -= size * (mean / (1 - 0.9**step) / spread + _DECAY * weights)
        return model

    def _forward(self, inputs: Floats) -> tuple[Floats, Floats]:
        units = np.maximum(inputs @ self.hidden + self.hidden_bias, 0)
        return units, softmax(units @ self.output + self.output_bias, axis=1)
