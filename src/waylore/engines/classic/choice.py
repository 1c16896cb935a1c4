"""Choosing one of several options by a weighted sum of clues (a conditional logit)."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints


class Options(NamedTuple):
    """What speaks for each option of each question, in nats."""

    base: Floats
    """[questions, options]; minus infinity rules an option out."""
    clues: Floats
    """[clues, questions, options]"""

    def probabilities(self, weights: Floats) -> Floats:
        # A matrix product would round differently with the number of questions.
        scores = self.base.astype(np.float32, order="C")
        term = np.empty_like(scores)
        for clue, weight in zip(self.clues, weights.tolist(), strict=True):
            scores += np.multiply(clue, weight, out=term)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def fit_weights(options: Options, chosen: Ints, usual: Floats, doubt: float) -> Floats:
    """The likeliest weights, which stay within about `doubt` of `usual` if questions are few."""
    from scipy.optimize import minimize

    questions = np.arange(len(chosen))
    clues = options.clues.reshape(len(usual), -1)
    # With each clue in units of its own spread, the search needs a tenth of the steps.
    unit = 1 / np.sqrt(options.clues.var(axis=2).sum(axis=1, dtype=float) + doubt**-2)

    def loss(steps: Floats) -> tuple[float, Floats]:
        change = steps * unit
        probability = options.probabilities(usual + change)
        nats = -np.log(probability[questions, chosen] + 1e-30).sum(dtype=float)
        probability[questions, chosen] -= 1
        slope = clues @ probability.ravel() + change / doubt**2
        return nats + 0.5 * np.sum((change / doubt) ** 2), slope * unit

    limits = {"maxfun": 150, "ftol": 2e-7}
    found = minimize(loss, np.zeros(len(usual)), jac=True, method="L-BFGS-B", options=limits)
    return np.asarray(usual + found.x * unit)
