"""Logistic regression that starts from a belief and leaves it only as far as labels demand."""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

from waylore._core.arrays import Floats, Ints

_MAX_ITERATIONS = 200


def indicators(group: Ints) -> csr_array:
    """A column for each group, with a 1 for its pieces; -1 is no group."""
    rows = np.flatnonzero(group >= 0)
    return csr_array((np.ones(len(rows)), (rows, group[rows])), (len(group), group.max() + 1))


def fit_effects(prior_logits: Floats, design: csr_array, labels: Ints) -> Floats:
    """Probabilities at the likeliest weights, each a priori a standard normal.

    So the scale of a column of `design` says how far it may be expected to move the logits.
    """
    known, classes = np.flatnonzero(labels >= 0), prior_logits.shape[1]
    if not len(known):
        return np.asarray(softmax(prior_logits, axis=1))
    used = np.unique(design[known].indices)
    inputs, offset, wanted = (
        design[known][:, used],
        prior_logits[known],
        np.eye(classes)[labels[known]],
    )
    # Columns differ a thousandfold in how many labels they meet; L-BFGS needs them alike.
    scale = 1 / np.sqrt(1 + 0.1 * inputs.power(2).sum(axis=0))[:, None]

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(-1, classes) * scale
        logs = log_softmax(inputs @ weights + offset, axis=1)
        slope = inputs.T @ (np.exp(logs) - wanted) + weights
        return (weights**2).sum() / 2 - (logs * wanted).sum(), (slope * scale).ravel()

    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-5}
    best = minimize(
        loss, np.zeros(len(used) * classes), jac=True, method="L-BFGS-B", options=options
    )
    weights = best.x.reshape(-1, classes) * scale
    return np.asarray(softmax(design[:, used] @ weights + prior_logits, axis=1))
