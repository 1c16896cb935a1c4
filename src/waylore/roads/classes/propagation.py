"""Spreads class probabilities, and known classes, along the streets."""

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore.city.preparation import splitmix64
from waylore.roads.graph import components
from waylore.roads.labels import CLASSES, NO_CLASS
from waylore.roads.streets import StreetNetwork, group_sum

_SMOOTHING_STEPS = 6
_MOTORWAY = CLASSES.index("motorway")
_MIN_MOTORWAY_M, _SHORT_MOTORWAY_ODDS = 2000, 0.05
_PRIOR_WEIGHT_M = 200
"""The base classifier's prediction weighs as much as this length of labelled street."""
_MAX_VOTE_M = 150
_PROPAGATION_STEPS, _PRIOR_SHARE = 24, 0.06
"""Labels propagate for this many steps, and each step mixes in this share of the prior."""
_WAY_FOLDS = 8


def smooth_along_streets(streets: StreetNetwork, probabilities: Floats) -> Floats:
    """Average the probabilities over the next few pieces, the stroke and the named street."""
    stroke, street = (streets.mean(probabilities, by) for by in (streets.stroke, streets.street))
    blend = 2 * streets.spread(probabilities, _SMOOTHING_STEPS) + stroke + street
    return discount_short_motorways(streets, blend)


def discount_short_motorways(streets: StreetNetwork, scores: Floats) -> Floats:
    """The scores as probabilities, in which a motorway too short to be real is unlikely."""
    scores = scores.copy()
    scores[_short_motorways(streets, scores), _MOTORWAY] *= _SHORT_MOTORWAY_ODDS
    return np.asarray(scores / scores.sum(axis=1, keepdims=True))


def propagate_labels(streets: StreetNetwork, base: Floats, known: Ints) -> Floats:
    """Update the base probabilities with the `known` classes of nearby ways.

    A way's own label is left out when predicting it. Otherwise a model applied to its training map
    would repeat every tag, right or wrong.
    """
    has_class, result = known != NO_CLASS, base
    if has_class.any():
        result = _propagate(streets, base, known)
        fold = splitmix64(streets.city.way_ids[::2]) % np.uint64(_WAY_FOLDS)
        for number in np.unique(fold[has_class]):
            held_out = has_class & (fold == number)
            others = np.where(held_out, NO_CLASS, known)
            result[held_out] = _propagate(streets, base, others)[held_out]
    return streets.mean(result, streets.tags.way)  # since a way has one tag


def _short_motorways(streets: StreetNetwork, probabilities: Floats) -> Bools:
    """Predicted motorways too short to be real, such as ramps and roads without junctions."""
    graph, (first, second) = streets.graph, streets.moves.pieces
    predicted = streets.mean(probabilities, streets.tags.way).argmax(axis=1) == _MOTORWAY
    joined = predicted[first] & predicted[second]
    run_m = group_sum(graph.length_m, components(graph.size, first[joined], second[joined]))
    across_m = np.hypot(np.ptp(graph.east_m), np.ptp(graph.north_m))
    return np.asarray(predicted & (run_m < min(_MIN_MOTORWAY_M, across_m / 2)))


def _propagate(streets: StreetNetwork, base: Floats, known: Ints) -> Floats:
    labelled = np.flatnonzero(known != NO_CLASS)
    one_hot = np.zeros_like(base)
    one_hot[labelled, known[labelled]] = 1
    vote_m = np.minimum(streets.graph.length_m, _MAX_VOTE_M) / 2
    prior = _PRIOR_WEIGHT_M * base
    for number in range(len(CLASSES)):
        for group in (streets.stroke, streets.street):
            prior[:, number] += group_sum(one_hot[:, number] * vote_m, group)
    prior /= prior.sum(axis=1, keepdims=True)

    # Labelled pieces are clamped, so only the others are iterated.
    free = np.flatnonzero((known == NO_CLASS) & streets.kept)
    step = (1 - _PRIOR_SHARE) * streets.step[free]
    fixed, within, current = step @ one_hot + _PRIOR_SHARE * prior[free], step[:, free], prior[free]
    for _ in range(_PROPAGATION_STEPS):
        current = within @ current + fixed
    prior[free] = current
    return np.asarray(prior)
