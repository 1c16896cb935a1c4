"""Allowing for how freely the training city hands out its higher classes."""

import numpy as np
from scipy.special import expit, logit

from waylore._core.arrays import Floats

_USUAL = np.array([0.055, 0.15, 0.305])
"""Of the streets other than motorways: the share that is primary, secondary or above, and tertiary
or above. Chosen on fifteen maps, of towns and country in Europe and the Americas."""
_MOST_LOG_ODDS = 1.5


def as_usual(probabilities: Floats, shares: Floats) -> Floats:
    """Move probabilities from a city whose classes have these `shares` to a city like most.

    Where one town's mappers draw the line between two classes is no guide to the next town.
    """
    if not shares[1:].all():
        return probabilities
    shift = (logit(_USUAL) - logit(_at_least(shares))).clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    at_least = np.maximum.accumulate(expit(logit(_at_least(probabilities)) + shift), axis=1)
    return with_motorway(probabilities[:, :1], at_least)


def with_motorway(motorway: Floats, at_least: Floats) -> Floats:
    """[pieces, classes], from the chance of a motorway and, if not, of each class or above."""
    others = (1 - motorway) * np.diff(at_least, prepend=0, append=1)
    return np.hstack([motorway, others], dtype=np.float32)


def _at_least(shares: Floats) -> Floats:
    totals = np.cumsum(shares[..., 1:], axis=-1, dtype=np.float64)
    return np.asarray(totals[..., :-1] / totals[..., -1:])
