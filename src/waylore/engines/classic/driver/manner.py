"""Each driver's average measures, kept only in the directions in which drivers lastingly differ.

This is linear discriminant analysis with random effects: for the driver, for the driver by day or
by night, and for the driver in one shift of the week, since a cab has several people at its wheel.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.jit import lean_kernel
from waylore.engines.classic.driver.habits import soften
from waylore.engines.classic.driver.traits import PERIODS, SHIFTS, Traits

_DOUBT = {"always": 1.5, "day or night": 1.5, "shift": 3.0}
"""Trips of one day resemble each other, so they count for less than their number."""
_FEW_TRIPS = 30


class Manner(NamedTuple):
    """The log odds of each driver, as a linear function of measures."""

    usual: Floats
    """[hours, measures]: the fleet's, so that a night driver is not taken for a fast one."""
    slope: Floats
    """[shifts, measures, drivers]"""
    level: Floats
    """[shifts, drivers]"""

    def evidence(self, traits: Traits) -> Floats:
        """[trips, drivers]"""
        nats = self.level[traits.shift]
        _add_slopes(self.slope, traits.shift, _unusual(traits, self.usual), nats)
        return soften(nats)


def learn_manner(traits: Traits, driver: Ints, drivers: int) -> Manner:
    """From trips in order of departure."""
    known, values = np.isfinite(traits.measures), np.nan_to_num(traits.measures)
    sums, counts = (_sums(column, traits.hour, 49) for column in (values, known))
    overall = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    usual = ((sums + _FEW_TRIPS * overall) / (counts + _FEW_TRIPS)).astype(np.float32)
    values = _unusual(traits, usual)
    whiten = _whitening(values)
    values = values @ whiten

    late = _later_half(driver, drivers)
    cell = (traits.shift * drivers + driver) * 2 + late
    shape = (SHIFTS + 1, drivers, 2, -1)
    sums = _sums(values, cell, 2 * (SHIFTS + 1) * drivers).reshape(shape)
    counts = _sums(np.ones(len(cell)), cell, 2 * (SHIFTS + 1) * drivers).reshape(shape)

    means = np.zeros_like(sums[:, :, 0])
    explained: Floats = np.zeros((len(whiten), len(whiten)))
    for name, period in PERIODS.items():
        left = sums.sum(axis=2) - counts.sum(axis=2) * means
        total, trips, left = (
            _sums(part, period, period.max() + 1) for part in (sums, counts, left)
        )
        lasting = _lasting(total.reshape(-1, 2, len(whiten)), trips.reshape(-1, 2, 1))
        variance, directions = np.linalg.eigh(lasting - explained)
        # Variance cannot be negative, so the most negative estimate shows the size of the noise.
        real = variance > max(-0.5 * variance[0], 1e-6)
        variance, directions, explained = variance[real], directions[:, real], lasting
        effects = left @ directions / (trips.sum(axis=2) + _DOUBT[name] / variance)
        means += (effects @ directions.T)[period]
    slope = np.ascontiguousarray(whiten @ means.transpose(0, 2, 1), np.float32)
    return Manner(usual, slope, (-0.5 * (means**2).sum(axis=2)).astype(np.float32))


def _unusual(traits: Traits, usual: Floats) -> Floats:
    return np.nan_to_num(traits.measures - usual[traits.hour], copy=False)


def _sums(values: Floats, group: Ints, groups: int) -> Floats:
    """Along the first axis."""
    from scipy.sparse import csr_array

    members = (np.ones(len(group), np.float32), (group, np.arange(len(group))))
    sums = csr_array(members, (groups, len(group))) @ values.reshape(len(group), -1)
    return np.asarray(sums).reshape(groups, *values.shape[1:])


def _whitening(values: Floats) -> Floats:
    """A matrix after which measures have unit variance, and none repeats another."""
    products = (values.T @ values).astype(float) / len(values)
    spread = np.sqrt(np.diag(products)) + 1e-3
    variance, directions = np.linalg.eigh(products / np.outer(spread, spread))
    ridge = 0.03 + len(spread) / len(values)
    return np.asarray(directions / spread[:, None] / np.sqrt(variance + ridge), np.float32)


def _later_half(driver: Ints, drivers: int) -> Ints:
    trips = np.bincount(driver, minlength=drivers)
    rank = np.argsort(np.argsort(driver, kind="stable")) - ragged.offsets_from(trips)[driver]
    return np.asarray(2 * rank // trips[driver])


def _lasting(sums: Floats, trips: Floats) -> Floats:
    """The covariance between groups' earlier and later means, which chance cannot give."""
    means = sums / (trips + _FEW_TRIPS)
    weight = (trips / (trips + _FEW_TRIPS)).prod(axis=1).sum()
    products = means[:, 0].T @ means[:, 1] / max(weight, 1e-9)
    return np.asarray((products + products.T) / 2)


@lean_kernel
def _add_slopes(slope: Floats, shift: Ints, values: Floats, nats: Floats) -> None:
    """A matrix product that rounds alike however many trips there are."""
    for trip in range(len(shift)):
        scores, slopes = nats[trip], slope[shift[trip]]
        for measure in range(values.shape[1]):
            value = values[trip, measure]
            for driver in range(len(scores)):
                scores[driver] += value * slopes[measure, driver]
