"""Multinomial naive Bayes over one kind of token, by driver."""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.driver.features import PERIODS, SHIFTS, DriverFeatures, DriverTokens

_SMOOTHING_TRIPS = 4.0 ** np.arange(8)
"""The strengths of the Dirichlet prior that are tried, in trips."""


class NaiveBayes(NamedTuple):
    """Multinomial naive Bayes. Each token adds `lift - normaliser` to a driver's log-odds."""

    keys: Ints
    """Sorted; each is a token within a period. The next three fields are their CSR rows."""
    offsets: Ints
    driver: Ints  # int32
    lift: Floats  # float32
    normaliser: Floats
    """[periods, drivers]"""

    def log_odds(self, tokens: DriverTokens, shift: Ints) -> Floats:
        """[trips, drivers]. Tokens that were not seen in training are ignored."""
        period, keys, weight = _token_keys(tokens, shift)
        row, seen = self._find(keys)
        trip, weight = tokens.trip[seen], weight[seen]
        total = np.bincount(trip, weight, len(shift)).astype(np.float32)
        logits = self.normaliser[period] * -total[:, None]
        _add_lifts(self, trip, row[seen], weight, logits)
        damp(logits.reshape(-1))
        return logits

    def unseen(self, tokens: DriverTokens, shift: Ints) -> Floats:
        """The share of each trip's tokens that no training trip had; 0 if it has none."""
        seen = self._find(_token_keys(tokens, shift)[1])[1]
        new, counts = (np.bincount(tokens.trip, one, len(shift)) for one in (~seen, None))
        return np.asarray(new / counts.clip(1))

    def _find(self, keys: Ints) -> tuple[Ints, Bools]:
        row = np.searchsorted(self.keys, keys)
        seen = row < len(self.keys)
        seen[seen] = self.keys[row[seen]] == keys[seen]
        return row, seen


def fit_naive_bayes(
    name: str, train: DriverFeatures, driver: Ints, held: DriverFeatures, labels: Ints
) -> NaiveBayes:
    """Count one kind of token by driver, smoothed to predict the `labels` of `held` best.

    The best smoothing varies widely: one trip from home identifies a private car, while taxis
    differ only over hundreds of trips.
    """
    from scipy.sparse import csr_array
    from scipy.special import log_softmax

    log_prior = log_counts(driver)
    tokens, drivers = train.tokens[name], len(log_prior)
    period, keys, weight = _token_keys(tokens, train.shift)
    keys, row = np.unique(keys, return_inverse=True)
    owner = driver[tokens.trip]
    counts = csr_array((weight, (row, owner)), (len(keys), drivers))
    cell = period[tokens.trip] * drivers + owner
    totals = np.bincount(cell, weight, (SHIFTS + 1) * drivers).reshape(-1, drivers)
    fleet_share = counts.sum(axis=1) / totals.sum(axis=1)[keys % (SHIFTS + 1)]
    relative = (counts.data / np.repeat(fleet_share, np.diff(counts.indptr))).astype(np.float32)
    offsets, who = counts.indptr.astype(np.int64), counts.indices.astype(np.int32)

    def smoothed(smoothing: float) -> NaiveBayes:
        lift, normaliser = np.log1p(relative / smoothing), np.log1p(totals / smoothing)
        return NaiveBayes(keys, offsets, who, lift, normaliser.astype(np.float32))

    def log_likelihood(model: NaiveBayes) -> float:
        scores = log_softmax(log_prior + model.log_odds(held.tokens[name], held.shift), axis=1)
        return float(scores[np.arange(len(labels)), labels].sum(dtype=float))

    per_trip = max(float(weight.sum()), 1) / len(driver)
    return max(map(smoothed, (per_trip * _SMOOTHING_TRIPS[::-1]).tolist()), key=log_likelihood)


def log_counts(driver: Ints) -> Floats:
    """The logarithm of each driver's number of trips."""
    return np.asarray(np.log(np.bincount(driver), dtype=np.float32))


def _token_keys(tokens: DriverTokens, shift: Ints) -> tuple[Ints, Ints, Floats]:
    """Each trip's period, and each token's key and weight.

    One trip's tokens are correlated, so each counts as one over the square root of their number.
    """
    period = PERIODS[tokens.period][shift]
    weight = 1 / np.sqrt(np.bincount(tokens.trip)[tokens.trip], dtype=np.float32)
    return period, tokens.token * (SHIFTS + 1) + period[tokens.trip], weight


@lean_kernel
def damp(logits: Floats) -> None:
    """Shrink large log-odds in place, since every driver makes an unusual trip now and then."""
    for index in range(len(logits)):
        logits[index] /= np.sqrt(np.float32(1) + np.float32(0.6) * abs(logits[index]))


@lean_kernel
def _add_lifts(model: NaiveBayes, trip: Ints, row: Ints, weight: Floats, logits: Floats) -> None:
    for token in range(len(trip)):
        first, end = model.offsets[row[token]], model.offsets[row[token] + 1]
        drivers, lifts, scores = model.driver[first:end], model.lift[first:end], logits[trip[token]]
        for index in range(len(drivers)):
            scores[np.uint32(drivers[index])] += weight[token] * lifts[index]
