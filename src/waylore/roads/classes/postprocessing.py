"""Adjusting the base classifier's probabilities: prior shift, smoothing and label propagation."""

import numpy as np
from scipy.special import expit, logit

from waylore._core.arrays import Bools, Floats, Ints
from waylore.city.preparation import splitmix64
from waylore.roads.features import RoadFeatures
from waylore.roads.features.streets import group_sum
from waylore.roads.graph import components
from waylore.roads.labels import CLASSES, NO_CLASS

_TYPICAL_SHARES = np.array([0.055, 0.15, 0.305])
"""Among streets other than motorways, the typical shares that are at least primary, secondary and
tertiary. Chosen on fifteen urban and rural maps in Europe and the Americas."""
_MAX_SHIFT_LOG_ODDS = 1.5

_SMOOTHING_STEPS = 6
_MOTORWAY = CLASSES.index("motorway")
_MIN_MOTORWAY_M, _SHORT_MOTORWAY_ODDS = 2000, 0.05
_PRIOR_WEIGHT_M = 200
"""The base classifier's prediction weighs as much as this length of labelled street."""
_MAX_VOTE_M = 150
_PROPAGATION_STEPS, _PRIOR_SHARE = 24, 0.06
"""Labels propagate for this many steps, and each step mixes in this share of the prior."""
_WAY_FOLDS = 8


def correct_prior_shift(probabilities: Floats, shares: Floats) -> Floats:
    """Correct for prior shift, from the training maps' class `shares` to those of a typical city.

    Mappers in different towns put the boundary between two classes in different places.
    """
    if not shares[1:].all():
        return probabilities
    shift = (logit(_TYPICAL_SHARES) - logit(_cumulative_shares(shares))).clip(
        -_MAX_SHIFT_LOG_ODDS, _MAX_SHIFT_LOG_ODDS
    )
    at_least = np.maximum.accumulate(
        expit(logit(_cumulative_shares(probabilities)) + shift), axis=1
    )
    return with_motorway(probabilities[:, :1], at_least)


def with_motorway(motorway: Floats, at_least: Floats) -> Floats:
    """[pieces, classes], from P(motorway) and the cumulative probabilities of the other classes."""
    others = (1 - motorway) * np.diff(at_least, prepend=0, append=1)
    return np.hstack([motorway, others], dtype=np.float32)


def _cumulative_shares(shares: Floats) -> Floats:
    totals = np.cumsum(shares[..., 1:], axis=-1, dtype=np.float64)
    return np.asarray(totals[..., :-1] / totals[..., -1:])


def smooth_along_streets(features: RoadFeatures, probabilities: Floats) -> Floats:
    """Average the probabilities over the next few pieces, the stroke and the named street."""
    continuity = features.continuity
    means = [
        _group_means(features, probabilities, group)
        for group in (continuity.stroke, continuity.street)
    ]
    blend = 2 * continuity.spread(probabilities, _SMOOTHING_STEPS) + means[0] + means[1]
    blend[_short_motorways(features, blend), _MOTORWAY] *= _SHORT_MOTORWAY_ODDS
    return np.asarray(blend / blend.sum(axis=1, keepdims=True))


def propagate_labels(features: RoadFeatures, base: Floats, known: Ints) -> Floats:
    """Update the base probabilities with the `known` classes of nearby ways.

    A way's own label is left out when predicting it. Otherwise a model applied to its training map
    would repeat every tag, right or wrong.
    """
    has_class, result = known != NO_CLASS, base
    if has_class.any():
        result = _propagate(features, base, known)
        fold = splitmix64(features.streets.city.way_ids[::2]) % np.uint64(_WAY_FOLDS)
        for number in np.unique(fold[has_class]):
            held_out = has_class & (fold == number)
            result[held_out] = _propagate(features, base, np.where(held_out, NO_CLASS, known))[
                held_out
            ]
    return by_way(features, result)


def by_way(features: RoadFeatures, probabilities: Floats) -> Floats:
    """Average over each way, since a way has one tag."""
    return _group_means(features, probabilities, features.streets.tags.way)


def _short_motorways(features: RoadFeatures, probabilities: Floats) -> Bools:
    """Predicted motorways too short to be real, such as ramps and roads without junctions."""
    graph, (first, second) = features.streets.graph, features.streets.moves.pieces
    predicted = by_way(features, probabilities).argmax(axis=1) == _MOTORWAY
    joined = predicted[first] & predicted[second]
    run_m = group_sum(graph.length_m, components(graph.size, first[joined], second[joined]))
    across_m = np.hypot(np.ptp(graph.east_m), np.ptp(graph.north_m))
    return np.asarray(predicted & (run_m < min(_MIN_MOTORWAY_M, across_m / 2)))


def _propagate(features: RoadFeatures, base: Floats, known: Ints) -> Floats:
    """One run of label propagation along the streets."""
    continuity, labelled = features.continuity, np.flatnonzero(known != NO_CLASS)
    one_hot = np.zeros_like(base)
    one_hot[labelled, known[labelled]] = 1
    vote_m = np.minimum(features.streets.graph.length_m, _MAX_VOTE_M) / 2
    prior = _PRIOR_WEIGHT_M * base
    for number in range(len(CLASSES)):
        for group in (continuity.stroke, continuity.street):
            prior[:, number] += group_sum(one_hot[:, number] * vote_m, group)
    prior /= prior.sum(axis=1, keepdims=True)

    # Labelled pieces are clamped, so only the others are iterated.
    free = np.flatnonzero((known == NO_CLASS) & features.streets.kept)
    step = (1 - _PRIOR_SHARE) * continuity.step[free]
    fixed, within, current = step @ one_hot + _PRIOR_SHARE * prior[free], step[:, free], prior[free]
    for _ in range(_PROPAGATION_STEPS):
        current = within @ current + fixed
    prior[free] = current
    return np.asarray(prior)


def _group_means(features: RoadFeatures, probabilities: Floats, group: Ints) -> Floats:
    return np.column_stack([features.streets.mean(column, group) for column in probabilities.T])
