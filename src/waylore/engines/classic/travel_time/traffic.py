"""Estimates of a route's time that add up along it: the trees' strongest features."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.common.segment_times import Observed, SegmentTimes, shrunk_ratio
from waylore.engines.common.state import KnownSegments
from waylore.trips.clock import LocalTime

_HOURS = 72  # of a weekday, a Saturday and a Sunday
_PERIODS = 16  # three-hour stretches of a weekday and of a weekend day
_DISTRICT_M = 600.0
_HOUR_PRIOR_S = 20_000.0
_DISTRICT_PRIOR_S = 3_000.0
_SEGMENT_PRIOR_S = 400.0
_RIDGE = 8.0
_RIDGE_ITERATIONS = 20


class Journeys(NamedTuple):
    """Routes, each with the hour and the period in which it begins."""

    city: City
    routes: Routes
    hour: Ints
    period: Ints

    @classmethod
    def of(cls, city: City, routes: Routes, clock: LocalTime) -> "Journeys":
        hour, day = clock.hour.astype(np.int32), np.maximum(clock.weekday - 4, 0).astype(np.int32)
        return cls(city, routes, day * 24 + hour, np.minimum(day, 1) * 8 + (hour + 23) % 24 // 3)

    def where(self, chosen: Bools) -> "Journeys":
        routes = self.routes.take(np.flatnonzero(chosen))
        return Journeys(self.city, routes, self.hour[chosen], self.period[chosen])


def districts(city: City, known: KnownSegments) -> Ints:
    """A number from 1 for the square in which each known segment lies, and 0 for an unknown one."""
    rows, start = known.rows(city), city.end_vertices[0]
    lon, lat = (axis[start[rows < len(known)]] for axis in (city.network.lon, city.network.lat))
    squares = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat)) // _DISTRICT_M
    numbers = np.zeros(len(known) + 1, np.int32)
    numbers[rows[rows < len(known)]] = np.unique(squares, axis=0, return_inverse=True)[1] + 1
    return numbers


@dataclass(frozen=True, eq=False)
class Traffic:
    """Usual segment times, and factors on them from the coarsest to the finest."""

    usual: SegmentTimes
    district: Ints
    by_hour: Floats
    by_district_hour: Floats
    by_segment_period: Floats
    correction: Floats
    """A ridge fit to whole trips: for each segment driven, then each origin, then each destination.
    Sparse fixes smear a delay over many segments, but only trips that pass its place are late."""

    @classmethod
    def learn(
        cls,
        known: KnownSegments,
        district: Ints,
        journeys: Journeys,
        observed: Observed,
        actual_s: Floats,
    ) -> "Traffic":
        usual = SegmentTimes.learn(journeys.city, known, observed)
        expected, factors = usual.seconds(journeys.city, journeys.routes), []
        sizes = (_HOURS, (district.max() + 1) * _HOURS, len(district) * _PERIODS)
        weights = (_HOUR_PRIOR_S, _DISTRICT_PRIOR_S, _SEGMENT_PRIOR_S)
        for keys, size, weight in zip(
            _keys(known, district, journeys), sizes, weights, strict=True
        ):
            factor = shrunk_ratio(keys, observed.seconds, expected, np.ones(size), weight)
            factors.append(factor.astype(np.float32))
            expected = expected * factors[-1][keys]
        correction = _fit_correction(known, journeys, expected, actual_s)
        return cls(usual, district, factors[0], factors[1], factors[2], correction)

    def estimates(self, journeys: Journeys) -> Array:
        """[routes, 5]: the time at each level of detail, the last being the best."""
        routes, known = journeys.routes, self.usual.known
        seconds = self.usual.seconds(journeys.city, routes)
        levels = [ragged.sums(seconds, routes.offsets)]
        factors = (self.by_hour, self.by_district_hour, self.by_segment_period)
        for keys, factor in zip(_keys(known, self.district, journeys), factors, strict=True):
            seconds = seconds * factor[keys]
            levels.append(ragged.sums(seconds, routes.offsets))
        rows, origin, destination = _columns(known, journeys)
        extra_s = ragged.sums(seconds * self.correction[rows], routes.offsets)
        extra_s += _END_S * (self.correction[origin] + self.correction[destination])
        levels.append(np.maximum(levels[-1] + extra_s, levels[-1] / 2))
        return np.asarray(np.maximum(np.column_stack(levels), 1))

    def arrays(self) -> dict[str, Array]:
        return self.usual.arrays() | {name: getattr(self, name) for name in _ARRAYS}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Traffic":
        return cls(SegmentTimes.from_arrays(arrays), *(arrays[name] for name in _ARRAYS))


_ARRAYS = ("district", "by_hour", "by_district_hour", "by_segment_period", "correction")
_END_S = 15.0
"""An origin or destination counts in the ridge fit like a segment that takes this long."""


def _keys(known: KnownSegments, district: Ints, journeys: Journeys) -> tuple[Ints, Ints, Ints]:
    counts, rows = journeys.routes.counts, known.rows(journeys.city)[journeys.routes.segment]
    hour = np.repeat(journeys.hour, counts)
    return (
        hour,
        district[rows] * _HOURS + hour,
        rows * _PERIODS + np.repeat(journeys.period, counts),
    )


def _columns(known: KnownSegments, journeys: Journeys) -> tuple[Ints, Ints, Ints]:
    offsets, rows = journeys.routes.offsets, known.rows(journeys.city)[journeys.routes.segment]
    size = len(known) + 1
    return rows, size + rows[offsets[:-1]], 2 * size + rows[offsets[1:] - 1]


def _fit_correction(
    known: KnownSegments, journeys: Journeys, seconds: Floats, actual_s: Floats
) -> Floats:
    from scipy import sparse
    from scipy.sparse.linalg import lsqr

    offsets = journeys.routes.offsets
    rows, origin, destination = _columns(known, journeys)
    shape = (len(actual_s), 3 * (len(known) + 1))
    ends = np.column_stack([origin, destination]).ravel()
    design = sparse.csr_array((seconds.astype(float), rows, offsets), shape) + sparse.csr_array(
        (np.full(len(ends), _END_S), ends, np.arange(0, len(ends) + 1, 2)), shape
    )
    expected = np.maximum(ragged.sums(seconds, offsets), 30)
    # Errors grow with the length of a trip, and a long wait says nothing about the roads.
    weight = 1 / np.sqrt(expected)
    late_s = np.clip(actual_s - expected, -0.4 * expected, 0.4 * expected)
    design = sparse.diags_array(weight) @ design
    return np.asarray(
        lsqr(design, late_s * weight, _RIDGE, iter_lim=_RIDGE_ITERATIONS)[0], np.float32
    )
