"""The conditional logit model: a choice among alternatives by a weighted sum of features."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints


class ChoiceSets(NamedTuple):
    """The alternatives of each question."""

    offset: Floats
    """[questions, alternatives]: a fixed log-odds term. Minus infinity rules one out."""
    features: Floats
    """[features, questions, alternatives]"""

    def probabilities(self, weights: Floats) -> Floats:
        # A matrix product would round differently with the number of questions.
        scores = self.offset.astype(np.float32, order="C")
        term = np.empty_like(scores)
        for feature, weight in zip(self.features, weights.tolist(), strict=True):
            scores += np.multiply(feature, weight, out=term)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def fit_logit(choices: ChoiceSets, chosen: Ints, prior: Floats, prior_sd: float) -> Floats:
    """The maximum a posteriori weights, under a Gaussian prior with mean `prior`."""
    from scipy.optimize import minimize

    questions = np.arange(len(chosen))
    features = choices.features.reshape(len(prior), -1)
    # With each feature standardised, the optimiser needs a tenth of the steps.
    variance = np.array([one.var(axis=1).sum(dtype=float) for one in choices.features])
    unit = 1 / np.sqrt(variance + prior_sd**-2)

    def loss(steps: Floats) -> tuple[float, Floats]:
        change = steps * unit
        probability = choices.probabilities(prior + change)
        log_loss = -np.log(probability[questions, chosen] + 1e-30).sum(dtype=float)
        probability[questions, chosen] -= 1
        gradient = features @ probability.ravel() + change / prior_sd**2
        return log_loss + 0.5 * np.sum((change / prior_sd) ** 2), gradient * unit

    limits = {"maxfun": 150, "ftol": 2e-7}
    found = minimize(loss, np.zeros(len(prior)), jac=True, method="L-BFGS-B", options=limits)
    return np.asarray(prior + found.x * unit)
