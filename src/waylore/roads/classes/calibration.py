"""Turns the classifier's scores, which weigh all classes alike, into calibrated probabilities."""

import numpy as np
from scipy.special import softmax

from waylore._core.arrays import Floats
from waylore.roads.classes.base_classifier import LOCAL
from waylore.roads.labels import CLASSES

_LABELLED_SHARES = (0, 0.02, 0.5)
_POWERS, _LOCAL_LOG_ODDS = (0.9, 1.15, 1.5), (1.1, 0.75, 0.5)
"""At each of those shares, by maximum likelihood on held-out roads of five cities."""


def calibrated(scores: Floats, labelled_share: float) -> Floats:
    """[pieces, classes], by temperature scaling and a higher prior for local streets.

    `labelled_share` is the share of the map's streets whose classes the scores rest on.
    """
    power, lift = (
        np.interp(labelled_share, _LABELLED_SHARES, each) for each in (_POWERS, _LOCAL_LOG_ODDS)
    )
    logits = power * np.log(scores + 1e-30) + lift * (np.arange(len(CLASSES)) == LOCAL)
    return np.asarray(softmax(logits, axis=1), np.float32)
