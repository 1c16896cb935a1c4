"""Predicts a way's label from its features and from the labels of the ways around it.

Each neighbourhood votes with its nearest labelled ways, and a conditional logit learns how far to
trust each. It trains on votes that were taken with the way, or its whole street, held out, so its
probabilities are calibrated for ways that have no label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.special import log_softmax, softmax

from waylore._core.arrays import Floats, Ints
from waylore.roads.classes.ways import StreetWays

_NEIGHBOURS = 12
_MAX_DISTANCE_M = 20_000
_RANGES_M = ((200, 0.3), (1500, 1.0))
"""The distance at which a vote counts half, and how many votes the prior counts as."""
_GROUP_PRIOR_VOTES, _TOUCHING_PRIOR_VOTES = 2.0, 0.5
_SHARE_FLOOR = 0.1
"""Bounds a vote. Otherwise, the rarer a label is, the surer one neighbour with it would make it."""
_STRAIGHT_RAD = 0.6
_FOLDS = 8
_MAX_TRAINING_WAYS = _BATCH_WAYS = 10_000
_START_WEIGHT = 0.08
_VOTE_SCALE, _FEATURE_SCALE, _ORDINAL_SCALE = 0.3, 0.18, 0.1
"""Prior standard deviations of the three kinds of weight."""
_ITERATIONS = 40


class Neighbourhood(NamedTuple):
    """Ways that may vote for one another."""

    group: Ints
    ranges: int = 1
    """How many of `_RANGES_M` it votes at."""


@dataclass(frozen=True)
class VoteModel:
    """All arrays have a row per way, except `magnitude`."""

    ways: StreetWays
    features: Floats
    """Standardised."""
    magnitude: Floats
    """Per label: its place on a standardised scale, or 0 if the labels have no order."""
    kinds: Sequence[Ints]
    """Ever finer groups of ways, such as class and then `highway` value, which give the prior."""
    neighbourhoods: Sequence[Neighbourhood]

    def probabilities(self, labels: Ints, wanted: Ints, seed: int) -> Floats:
        """[wanted, labels], after learning the `labels` that are not -1."""
        street, known = self.ways.street, np.flatnonzero(labels >= 0)
        result = np.empty((len(wanted), len(self.magnitude)), np.float32)
        on_known_street = np.isin(street[wanted], street[known])
        for chosen, unit in ((on_known_street, np.arange(len(street))), (~on_known_street, street)):
            if chosen.any():
                weights, rows = self._fit(labels, known, unit, seed), np.flatnonzero(chosen)
                for batch in np.split(rows, range(_BATCH_WAYS, len(rows), _BATCH_WAYS)):
                    votes = self._votes(labels, known, wanted[batch])
                    scores = self._scores(weights, votes, self.features[wanted[batch]])
                    result[batch] = softmax(scores, axis=1)
        # As in the rule of succession: n streets that agree leave about 1 in n for a surprise.
        streets = len(np.unique(street[known]))
        return np.asarray((streets * result + 1 / result.shape[1]) / (streets + 1))

    def _fit(self, labels: Ints, known: Ints, unit: Ints, seed: int) -> Floats:
        """The weights of greatest posterior density, with each `unit` of ways held out in turn."""
        random = np.random.default_rng(seed)
        number = np.unique(unit[known], return_inverse=True)[1]
        fold = random.permutation(number.max() + 1)[number] % _FOLDS
        drawn = random.permutation(len(known)) < _MAX_TRAINING_WAYS
        held = {n: known[drawn & (fold == n)] for n in np.unique(fold[drawn])}
        votes = np.concatenate([self._votes(labels, known[fold != n], held[n]) for n in held])
        rows = np.concatenate(list(held.values()))
        features, answers = self.features[rows], (np.arange(len(rows)), labels[rows])
        weight = np.sqrt(self.ways.stretches[rows]) * self._independence(rows)

        (_, values, voters), width = votes.shape, features.shape[1]
        scale = np.repeat(
            [_VOTE_SCALE, _FEATURE_SCALE, _ORDINAL_SCALE], [voters, width * values, width]
        )
        start = np.zeros(len(scale))
        start[0], start[len(self.kinds) + 1 : voters] = 1, _START_WEIGHT

        def loss(step: Floats) -> tuple[float, Floats]:
            log_p = log_softmax(self._scores(start + scale * step, votes, features), axis=1)
            error = np.exp(log_p)
            error[answers] -= 1
            error *= weight[:, None]
            by_feature = features.T @ error
            slopes = [error.ravel() @ votes.reshape(-1, voters), by_feature.ravel()]
            gradient = scale * np.concatenate([*slopes, by_feature @ self.magnitude])
            return step @ step / 2 - weight @ log_p[answers], gradient + step

        options = {"maxiter": _ITERATIONS}
        best = minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options=options)
        return np.asarray(start + scale * best.x)

    def _scores(self, weights: Floats, votes: Floats, features: Floats) -> Floats:
        (rows, values, voters), width = votes.shape, features.shape[1]
        trust, by_label, ordinal = np.split(weights, [voters, len(weights) - width])
        slopes = by_label.reshape(width, values) + np.outer(ordinal, self.magnitude)
        voted = votes.reshape(-1, voters) @ trust.astype(np.float32)
        return np.asarray(voted.reshape(rows, values) + features @ slopes.astype(np.float32))

    def _independence(self, rows: Ints) -> Floats:
        """A weight for each way, since a street cut into many ways is little more evidence."""
        street = self.ways.street[rows]
        return np.asarray(np.bincount(street)[street] ** -0.5)

    def _votes(self, labels: Ints, known: Ints, wanted: Ints) -> Floats:
        """[wanted, labels, voters]: the log prior, and then each voter's log ratio to it."""
        ways, values = self.ways, len(self.magnitude)
        given, weight = labels[known], self._independence(known)

        def tally(row: Ints, label: Ints, amount: Floats, rows: int) -> Floats:
            cells = np.bincount((row * values + label).ravel(), amount.ravel(), rows * values)
            return np.asarray(cells.reshape(rows, values), float)

        def smoothed(counts: Floats, prior: Floats, strength: float) -> Floats:
            return np.asarray((counts + strength * prior) / (counts.sum(1)[:, None] + strength))

        overall = np.bincount(given, weight, values) + 0.1
        shares = [np.tile(overall / overall.sum(), (len(wanted), 1))]
        for kind in self.kinds:
            counts = tally(kind[known], given, weight, kind.max() + 1)[kind[wanted]]
            shares.append(smoothed(counts, shares[-1], _GROUP_PRIOR_VOTES))
        prior = shares.pop()

        rows = np.arange(len(wanted))[:, None]
        for group, ranges in self.neighbourhoods:
            places = np.column_stack([ways.place_m, 2.0 * _MAX_DISTANCE_M * group])
            distance_m, nearest = KDTree(places[known], balanced_tree=False).query(
                places[wanted], _NEIGHBOURS, distance_upper_bound=_MAX_DISTANCE_M
            )
            label, amount = np.append(given, 0)[nearest], np.append(weight, 0)[nearest]
            for range_m, strength in _RANGES_M[:ranges]:
                counts = tally(rows, label, amount / (1 + (distance_m / range_m) ** 2), len(rows))
                shares.append(smoothed(counts, prior, strength))

        row, is_known = np.full(len(labels), -1), np.zeros(len(labels), bool)
        row[wanted], is_known[known] = rows[:, 0], True
        met = (row[ways.touching[0]] >= 0) & is_known[ways.touching[1]]
        way, other = ways.touching[:, met]
        straight = np.exp(-((ways.turn_rad[met] / _STRAIGHT_RAD) ** 2))
        for amount in (straight, self.kinds[0][way] == self.kinds[0][other], np.ones(len(way))):
            counts = tally(row[way], labels[other], amount, len(rows))
            shares.append(smoothed(counts, prior, _TOUCHING_PRIOR_VOTES))
        ratios = ((each + _SHARE_FLOOR) / (prior + _SHARE_FLOOR) for each in shares)
        return np.log(np.stack([prior, *ratios], 2, dtype=np.float32))
