"""Turns the classifier's scores, which weigh all classes alike, into calibrated probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from waylore._core.arrays import Floats, Ints
from waylore.roads.classes.base_classifier import LOCAL
from waylore.roads.labels import CLASSES

_LABELLED_SHARES = (0, 0.02, 0.5)
_POWERS, _LOCAL_LOG_ODDS = (0.9, 1.15, 1.5), (1.1, 0.75, 0.5)
"""At each of those shares, by maximum likelihood on held-out roads of five cities."""
_MAX_ROWS = 10_000
_PRIOR_PRECISION = 10
"""How firmly `recalibrated` keeps to its input, so that a few labels change little."""


def calibrated(scores: Floats, labelled_share: float) -> Floats:
    """[pieces, classes], by temperature scaling and a higher prior for local streets.

    `labelled_share` is the share of the map's streets whose classes the scores rest on.
    """
    power, lift = (
        np.interp(labelled_share, _LABELLED_SHARES, each) for each in (_POWERS, _LOCAL_LOG_ODDS)
    )
    logits = power * np.log(scores + 1e-30) + lift * (np.arange(len(CLASSES)) == LOCAL)
    return np.asarray(softmax(logits, axis=1), np.float32)


def recalibrated(probabilities: Floats, labels: Ints, rows: Ints) -> Floats:
    """Fit the temperature and each class's prior to the `labels` of these `rows`, and apply them.

    How much of a network each class takes differs between cities, and only labels can tell.
    """
    logs = np.log(probabilities + 1e-4)
    rows = rows[:: len(rows) // _MAX_ROWS + 1]
    inputs, actual = logs[rows].astype(float), np.eye(len(CLASSES))[labels[rows]]

    def loss(change: Floats) -> tuple[float, Floats]:
        log_p = log_softmax((1 + change[0]) * inputs + change[1:], axis=1)
        error = np.exp(log_p) - actual
        gradient = np.append((error * inputs).sum(), error.sum(axis=0)) + _PRIOR_PRECISION * change
        return _PRIOR_PRECISION * change @ change / 2 - (actual * log_p).sum(), gradient

    change = minimize(loss, np.zeros(len(CLASSES) + 1), jac=True, method="L-BFGS-B").x
    return np.asarray(softmax((1 + change[0]) * logs + change[1:], axis=1), np.float32)
