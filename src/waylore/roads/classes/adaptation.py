"""Adapts a model's probabilities to one map: by self-training, and by the map's own labels."""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array, hstack
from scipy.special import log_softmax, logit, softmax

from waylore._core.arrays import Array, Floats, Ints
from waylore.roads.classes.base_classifier import LOCAL
from waylore.roads.classes.calibration import calibrated
from waylore.roads.classes.ref_features import class_features
from waylore.roads.labels import CLASSES, NO_CLASS, stretches
from waylore.roads.streets import StreetNetwork

_MIN_SELF_TRAINING_ROWS, _MAX_ROWS = 200, 20_000
_RIDGE, _TEMPERATURE, _SELF_TRAINED_SHARE = 0.5, 2, 0.4

_DIRECTIONS = np.vstack([np.eye(len(CLASSES)), 1.4 * np.arange(2, -3, -1)])
"""An effect favours one class, or moves a road up or down the order of the classes."""
_MAP_SCALE, _SERIES_SCALE, _ROUTE_SCALE, _TAG_SCALE, _FEATURE_SCALE = 0.25, 0.4, 0.7, 0.15, 0.04
"""Prior standard deviations of the effects."""
_CHANCE_LOG_ODDS, _SELECTION_SCALE = 0.5, 5
_ITERATIONS = 25


def self_trained(streets: StreetNetwork, probabilities: Floats, classes: Ints) -> Floats:
    """Mix in a linear discriminant that learns the predicted `classes` from this map's features.

    It finds what sets those classes apart here, such as a local habit of tagging lanes.
    """
    rows, inputs = _standard_features(streets)
    if len(rows) < _MIN_SELF_TRAINING_ROWS:
        return probabilities
    present, label, counts = np.unique(classes[rows], return_inverse=True, return_counts=True)
    means = np.stack([inputs[rows[label == n]].mean(axis=0) for n in range(len(present))])
    within = inputs[rows] - means[label]
    covariance = within.T @ within / len(rows) + _RIDGE * np.eye(inputs.shape[1])
    slopes = np.linalg.solve(covariance, means.T).astype(np.float32)
    scores = inputs @ slopes - (means * slopes.T).sum(axis=1) / 2 + np.log(counts)
    mixed = (1 - _SELF_TRAINED_SHARE) * probabilities
    mixed[:, present] += _SELF_TRAINED_SHARE * softmax(scores / _TEMPERATURE, axis=1)
    return mixed


def adapted_to_labels(streets: StreetNetwork, probabilities: Floats, labels: Ints) -> Floats:
    """Correct the probabilities by a logistic regression on the `labels` that are not NO_CLASS.

    Its priors keep it near the model where labels are few. It has effects for the whole map, for
    each route, series of refs, word of a name, limit and number of lanes, and for the features.
    """
    rows = _one_per_stretch(streets, labels != NO_CLASS)
    rows = rows[probabilities[rows, labels[rows]] > 0]  # a class that the model lacks tells nothing
    if not len(rows):
        return probabilities
    inputs, groups = _standard_features(streets)[1], _groups(streets)
    groups = groups[:, np.unique(groups[rows].indices)]
    # The first column is fitted and then left out: it takes up what is due to the choice of roads.
    selection = np.full((len(rows), 1), _selection_scale(streets, probabilities, rows))
    sparse, dense = groups[rows], np.hstack([selection, _FEATURE_SCALE * inputs[rows]])
    expected = np.log(calibrated(probabilities[rows], 0) + 1e-30)
    answers, street = (np.arange(len(rows)), labels[rows]), streets.street[rows]
    weight = np.bincount(street)[street] ** -0.6  # a street's stretches are not independent

    def effects(values: Floats) -> list[Floats]:
        return np.split(values.reshape(-1, len(_DIRECTIONS)) @ _DIRECTIONS, [dense.shape[1]])

    def loss(values: Floats) -> tuple[float, Floats]:
        slopes, offsets = effects(values)
        log_p = log_softmax(expected + dense @ slopes + sparse @ offsets, axis=1)
        error = np.exp(log_p)
        error[answers] -= 1
        error *= weight[:, None]
        gradient = np.vstack([dense.T @ error, sparse.T @ error]) @ _DIRECTIONS.T
        return values @ values / 2 - weight @ log_p[answers], values + gradient.ravel()

    zeros = np.zeros((dense.shape[1] + sparse.shape[1]) * len(_DIRECTIONS))
    best = minimize(loss, zeros, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    slopes, offsets = (each.astype(np.float32) for each in effects(best.x))
    change = inputs @ (_FEATURE_SCALE * slopes[1:]) + groups @ offsets
    return np.asarray(softmax(np.log(probabilities + 1e-30) + change, axis=1), np.float32)


def correct_selection(streets: StreetNetwork, probabilities: Floats, labels: Ints) -> Floats:
    """Where the main roads were labelled first, a street with no label is more likely local."""
    labelled, free = labels != NO_CLASS, (labels == NO_CLASS) & streets.kept
    if not _selection_scale(streets, probabilities, np.flatnonzero(labelled)):
        return probabilities
    is_local = (np.arange(len(CLASSES)) == LOCAL).astype(int)
    given = np.bincount(is_local[labels[labelled]], minlength=2)
    left = np.bincount(is_local, probabilities[free].sum(axis=0)) + 1
    weighted = probabilities * np.where(free[:, None], (left / (left + given))[is_local], 1)
    return np.asarray(weighted / weighted.sum(axis=1, keepdims=True), np.float32)


def _selection_scale(streets: StreetNetwork, probabilities: Floats, rows: Ints) -> float:
    """0 if the labelled streets look like a fair sample, and large if, say, all are main roads."""
    local = streets.mean(probabilities[:, LOCAL], streets.street).clip(0.01, 0.99)
    everywhere = np.flatnonzero(streets.kept)
    labelled, usual = (
        logit(local[each[np.unique(streets.street[each], return_index=True)[1]]].mean())
        for each in (rows, everywhere)
    )
    return float(_SELECTION_SCALE * max(abs(labelled - usual) - _CHANCE_LOG_ODDS, 0))


def _one_per_stretch(streets: StreetNetwork, chosen: Array) -> Ints:
    """A piece of each stretch that has a `chosen` one, evenly thinned to at most `_MAX_ROWS`."""
    pieces = np.flatnonzero(chosen & streets.kept)
    pieces = pieces[np.unique(stretches(streets.city)[pieces], return_index=True)[1]]
    return np.asarray(pieces[:: len(pieces) // _MAX_ROWS + 1])


def _standard_features(streets: StreetNetwork) -> tuple[Ints, Floats]:
    """A sample of the pieces, and the features of all, standardised within this map."""
    rows = _one_per_stretch(streets, streets.kept)
    values = class_features(streets.city).to_numpy(order="c", writable=True)
    mean, spread = values[rows].mean(axis=0), values[rows].std(axis=0)
    values -= mean
    values /= spread + 1e-3
    return rows, values.clip(-3, 3, out=values)


def _groups(streets: StreetNetwork) -> csr_array:
    """[pieces, groups]: the prior scale of each group that a piece is in."""
    tags, everywhere = streets.tags, streets.kept
    kinds = [
        (everywhere, everywhere, _MAP_SCALE),
        (tags.ref_form, everywhere, _SERIES_SCALE),
        (tags.ref, tags.ref > 0, _ROUTE_SCALE),
        (tags.first_word, tags.name > 0, _TAG_SCALE),
        (tags.last_word, tags.name > 0, _TAG_SCALE),
        (np.nan_to_num(tags.maxspeed_kmh), everywhere, _TAG_SCALE),
        (2 * np.nan_to_num(tags.lanes) + streets.form.oneway, everywhere, _TAG_SCALE),
    ]

    def indicators(code: Array, chosen: Array, scale: float) -> csr_array:
        distinct, column = np.unique(code[chosen], return_inverse=True)
        cells = np.full(len(column), scale, np.float32), (np.flatnonzero(chosen), column)
        return csr_array(cells, shape=(len(code), len(distinct)))

    return csr_array(hstack([indicators(*kind) for kind in kinds]))
