"""Short names for array types, and F1 scores of label arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bools: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]


def f1_by_label(actual: Ints, predicted: Ints) -> tuple[Floats, Ints]:
    """The F1 score and the support of each label that occurs in either array.

    Labels count from 0, and a negative prediction is an abstention. It checks no input, so that
    it is quick enough for hundreds of bootstrap resamples.
    """
    count = max(actual.max(), predicted.max()) + 1
    support, positives, true_positives = (
        np.bincount(labels, minlength=count)
        for labels in (actual, predicted[predicted >= 0], actual[actual == predicted])
    )
    occurs = support + positives > 0
    return 2 * true_positives[occurs] / (support + positives)[occurs], support[occurs]
