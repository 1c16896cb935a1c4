"""F1 scores, quick enough for hundreds of resamples."""

import numpy as np

from waylore._core.arrays import Floats, Ints


def f1_by_label(actual: Ints, predicted: Ints) -> tuple[Floats, Ints]:
    """For each label that is true or predicted somewhere: its F1, and how often it is true.

    Labels are numbers from 0. A negative prediction names none.
    """
    count = max(actual.max(), predicted.max()) + 1
    true, claimed, right = (
        np.bincount(labels, minlength=count)
        for labels in (actual, predicted[predicted >= 0], actual[actual == predicted])
    )
    met = true + claimed > 0
    return 2 * right[met] / (true + claimed)[met], true[met]
