"""Bringing a judge's verdicts into line along a street, and with the classes known on it."""

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore.city.preparation import splitmix64
from waylore.roads.features import Survey
from waylore.roads.features.streets import total
from waylore.roads.labels import CLASSES, NO_CLASS, chains

_SMOOTHING_STEPS = 6
_MOTORWAY = CLASSES.index("motorway")
_LEAST_MOTORWAY_M, _STRAY_ODDS = 2000, 0.05
_JUDGE_M = 200
"""The judge's verdict weighs as much as this length of the street whose class is known."""
_VOTE_M = 150
_STEPS, _PULL = 24, 0.06
"""Known classes seep along a street for so many steps, the verdict pulling back at each."""
_ROUNDS = 8


def smoothed(view: Survey, probabilities: Floats) -> Floats:
    """A blend of the verdicts on the next few pieces, on the stroke and on the named street."""
    continuity = view.continuity
    wholes = [
        _means(view, probabilities, group) for group in (continuity.stroke, continuity.street)
    ]
    blend = 2 * continuity.spread(probabilities, _SMOOTHING_STEPS) + wholes[0] + wholes[1]
    blend[_stray_motorways(view, blend), _MOTORWAY] *= _STRAY_ODDS
    return np.asarray(blend / blend.sum(axis=1, keepdims=True))


def corroborated(view: Survey, verdicts: Floats, known: Ints) -> Floats:
    """The verdicts in the light of the `known` classes. No way is a witness in its own case.

    Or a model asked about the map that it was fitted on would repeat every tag, right or wrong.
    """
    has_class, result = known != NO_CLASS, verdicts
    if has_class.any():
        result = _heard(view, verdicts, known)
        turn = splitmix64(view.streets.city.way_ids[::2]) % np.uint64(_ROUNDS)
        for number in np.unique(turn[has_class]):
            judged = has_class & (turn == number)
            result[judged] = _heard(view, verdicts, np.where(judged, NO_CLASS, known))[judged]
    return by_way(view, result)


def by_way(view: Survey, probabilities: Floats) -> Floats:
    """One answer for each way, since it has one tag."""
    return _means(view, probabilities, view.streets.tags.way)


def _stray_motorways(view: Survey, probabilities: Floats) -> Bools:
    """A ramp or a road with no junctions looks like a motorway, but those come in long runs."""
    graph, (first, second) = view.streets.graph, view.streets.moves.pieces
    claimed = by_way(view, probabilities).argmax(axis=1) == _MOTORWAY
    joined = claimed[first] & claimed[second]
    run_m = total(graph.length_m, chains(graph.size, first[joined], second[joined]))
    across_m = np.hypot(np.ptp(graph.east_m), np.ptp(graph.north_m))
    return np.asarray(claimed & (run_m < min(_LEAST_MOTORWAY_M, across_m / 2)))


def _heard(view: Survey, verdicts: Floats, known: Ints) -> Floats:
    continuity, witnesses = view.continuity, np.flatnonzero(known != NO_CLASS)
    stated = np.zeros_like(verdicts)
    stated[witnesses, known[witnesses]] = 1
    vote_m = np.minimum(view.streets.graph.length_m, _VOTE_M) / 2
    prior = _JUDGE_M * verdicts
    for number in range(len(CLASSES)):
        for group in (continuity.stroke, continuity.street):
            prior[:, number] += total(stated[:, number] * vote_m, group)
    prior /= prior.sum(axis=1, keepdims=True)

    # What is known is held fixed, so only the other pieces need working out.
    free = np.flatnonzero((known == NO_CLASS) & view.streets.kept)
    step = (1 - _PULL) * continuity.step[free]
    fixed, within, belief = step @ stated + _PULL * prior[free], step[:, free], prior[free]
    for _ in range(_STEPS):
        belief = within @ belief + fixed
    prior[free] = belief
    return np.asarray(prior)


def _means(view: Survey, probabilities: Floats, group: Ints) -> Floats:
    return np.column_stack([view.streets.mean(column, group) for column in probabilities.T])
