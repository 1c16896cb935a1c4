"""Open-set recognition: the chance that a trip's driver is none of those that a model knows.

A logistic regression tells the trips of known drivers from those of drivers who were left out of
a fit for the purpose.
"""

import numpy as np

from waylore._core.arrays import Bools, Floats
from waylore.engines.classic.logit import ChoiceSets, fit_logit

PRIOR_SHARE = 0.1
"""The share of trips that are taken to be by strangers before their evidence is seen."""
_PRIOR_WEIGHTS = np.array([0, -0.5, 0, 0, 0])


def signs(probability: Floats, log_odds: Floats, unseen: Floats) -> Floats:
    """[signs, trips], from [trips, drivers] of probabilities and of log-odds against the fleet.

    `unseen` is [2, trips]: the shares of a trip's tokens of place and of time that are new.
    """
    best = probability.argmax(axis=1)[:, None]
    top, evidence = (np.take_along_axis(one, best, 1)[:, 0] for one in (probability, log_odds))
    return np.array([np.ones(len(top)), evidence, top, *unseen], np.float32)


def fit_strangers(found: Floats, is_stranger: Bools) -> Floats:
    """The weight of each sign. The sample's own share of strangers does not count."""
    share = (is_stranger.sum() + 1) / (len(is_stranger) + 2)
    return fit_logit(_choices(found, share), is_stranger.astype(int), _PRIOR_WEIGHTS, prior_sd=3)


def stranger_probability(found: Floats, weights: Floats) -> Floats:
    """For each trip."""
    return _choices(found, PRIOR_SHARE).probabilities(weights)[:, 1]


def _choices(found: Floats, share: float) -> ChoiceSets:
    offset = np.broadcast_to(np.log([1 - share, share]), (found.shape[1], 2))
    return ChoiceSets(offset, np.stack([np.zeros_like(found), found], axis=2))
