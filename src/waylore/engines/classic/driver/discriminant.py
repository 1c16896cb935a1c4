"""A linear discriminant between drivers, on the numeric features of driving style."""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.driver.features import PERIODS, SHIFTS, DriverFeatures
from waylore.engines.classic.driver.naive_bayes import damp

_INFLATION = {"always": 1.5, "day or night": 1.5, "shift": 3.0}
"""Trips of one day are correlated, so they count for less than their number."""
_PRIOR_TRIPS = 30


class Discriminant(NamedTuple):
    """Each driver's log-odds, as a linear function of the numeric features.

    There are random effects for the driver, for the driver by day or night, and for the driver in
    each shift of the week, since several people may share one taxi.
    """

    hourly_mean: Floats
    """[hours, features]: the fleet's, so that a night driver is not taken for a fast one."""
    coef: Floats
    """[shifts, features, drivers]"""
    intercept: Floats
    """[shifts, drivers]"""

    def log_odds(self, features: DriverFeatures) -> Floats:
        """[trips, drivers]"""
        logits = self.intercept[features.shift]
        _add_products(self.coef, features.shift, _centred(features, self.hourly_mean), logits)
        damp(logits.reshape(-1))
        return logits


def fit_discriminant(features: DriverFeatures, driver: Ints, drivers: int) -> Discriminant:
    """Linear discriminant analysis with shrunken means. Trips are in order of departure."""
    sums, counts = (
        _sums(of(features.numeric), features.hour, 49) for of in (np.nan_to_num, np.isfinite)
    )
    overall = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    hourly_mean = ((sums + _PRIOR_TRIPS * overall) / (counts + _PRIOR_TRIPS)).astype(np.float32)
    values = _centred(features, hourly_mean)
    whiten = _whitening(values)
    values = values @ whiten

    own_trips = np.bincount(driver, minlength=drivers)
    rank = np.argsort(np.argsort(driver, kind="stable")) - ragged.offsets_from(own_trips)[driver]
    late = 2 * rank // own_trips[driver]  # 1 in the later half of a driver's trips
    cell = (features.shift * drivers + driver) * 2 + late
    shape = (SHIFTS + 1, drivers, 2, -1)
    sums = _sums(values, cell, 2 * (SHIFTS + 1) * drivers).reshape(shape)
    counts = _sums(np.ones(len(cell)), cell, 2 * (SHIFTS + 1) * drivers).reshape(shape)

    means = np.zeros_like(sums[:, :, 0])
    explained: Floats = np.zeros((len(whiten), len(whiten)))
    for name, period in PERIODS.items():
        residual = sums.sum(axis=2) - counts.sum(axis=2) * means
        total, trips, residual = (
            _sums(part, period, period.max() + 1) for part in (sums, counts, residual)
        )
        between = _between_covariance(total.reshape(-1, 2, len(whiten)), trips.reshape(-1, 2, 1))
        variance, directions = np.linalg.eigh(between - explained)
        # Variance cannot be negative, so the most negative estimate shows the size of the noise.
        significant = variance > max(-0.5 * variance[0], 1e-6)
        variance, directions, explained = variance[significant], directions[:, significant], between
        effects = residual @ directions / (trips.sum(axis=2) + _INFLATION[name] / variance)
        means += (effects @ directions.T)[period]
    coef = np.ascontiguousarray(whiten @ means.transpose(0, 2, 1), np.float32)
    return Discriminant(hourly_mean, coef, (-0.5 * (means**2).sum(axis=2)).astype(np.float32))


def _centred(features: DriverFeatures, hourly_mean: Floats) -> Floats:
    return np.nan_to_num(features.numeric - hourly_mean[features.hour], copy=False)


def _sums(values: Floats, group: Ints, groups: int) -> Floats:
    """Sums by group, along the first axis."""
    from scipy.sparse import csr_array

    members = (np.ones(len(group), np.float32), (group, np.arange(len(group))))
    sums = csr_array(members, (groups, len(group))) @ values.reshape(len(group), -1)
    return np.asarray(sums).reshape(groups, *values.shape[1:])


def _whitening(values: Floats) -> Floats:
    """A matrix that decorrelates the features and gives them unit variance."""
    products = (values.T @ values).astype(float) / len(values)
    spread = np.sqrt(np.diag(products)) + 1e-3
    variance, directions = np.linalg.eigh(products / np.outer(spread, spread))
    ridge = 0.03 + len(spread) / len(values)
    return np.asarray(directions / spread[:, None] / np.sqrt(variance + ridge), np.float32)


def _between_covariance(sums: Floats, trips: Floats) -> Floats:
    """The covariance of groups' earlier means with their later ones, in which noise cancels."""
    means = sums / (trips + _PRIOR_TRIPS)
    weight = (trips / (trips + _PRIOR_TRIPS)).prod(axis=1).sum()
    products = means[:, 0].T @ means[:, 1] / max(weight, 1e-9)
    return np.asarray((products + products.T) / 2)


@lean_kernel
def _add_products(coef: Floats, shift: Ints, values: Floats, logits: Floats) -> None:
    """A matrix product whose rounding does not depend on the number of trips."""
    for trip in range(len(shift)):
        scores, coefs = logits[trip], coef[shift[trip]]
        for feature in range(values.shape[1]):
            value = values[trip, feature]
            for driver in range(len(scores)):
                scores[driver] += value * coefs[feature, driver]
