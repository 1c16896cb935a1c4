"""Segment times for each hour, as sums along routes and as a router's weights.

Typical times are scaled by factors for the hour and the district, and corrected by ridge regression
on whole trips.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.jit import lean_kernel
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import (
    ObservedTimes,
    SegmentTimes,
    shrunk_ratio,
)
from waylore.routing.router import Router, build_router
from waylore.trips.clock import LocalTime

_HOURS = 72  # of a weekday, a Saturday and a Sunday
_PERIODS = 16  # three-hour stretches of a weekday and of a weekend day
_HOUR_OF_WEEK = (24 * np.array([0, 0, 0, 0, 0, 1, 2])[:, None] + np.arange(24)).astype(np.int32)
_PERIOD_OF_HOUR = np.array([8 * (h >= 24) + (h + 23) % 24 // 3 for h in range(_HOURS)], np.int32)
_LEVELS = 4  # typical, by hour, by district and hour, by segment and period
_DISTRICT_M = 600.0
_HOUR_PRIOR_S = 20_000.0
_DISTRICT_PRIOR_S = 3_000.0
_SEGMENT_PRIOR_S = 400.0
_RIDGE = 8.0
_RIDGE_ITERATIONS = 20
_END_S = 15.0
"""In the ridge regression, an origin or destination counts as a segment that takes this long."""
_CACHED_SEGMENTS = 2_500_000
"""Routers are kept for as many periods as fit into this many segments."""
ARRAYS = ("district", "by_hour", "by_district_hour", "by_segment_period", "correction")


def _hour(clock: LocalTime) -> Ints:
    """The hour of a weekday, a Saturday or a Sunday, from 0 to 71."""
    return np.asarray(_HOUR_OF_WEEK[clock.weekday.astype(np.intp), clock.hour.astype(np.intp)])


def period_of(clock: LocalTime) -> Ints:
    """The three hours of a weekday or of the weekend, by whose times a route is chosen."""
    return np.asarray(_PERIOD_OF_HOUR.take(_hour(clock)))


class TimedRoutes(NamedTuple):
    """Routes, each with the hour and the period of its departure."""

    city: City
    routes: Routes
    hour: Ints
    period: Ints

    @classmethod
    def of(cls, city: City, routes: Routes, clock: LocalTime) -> "TimedRoutes":
        hour = _hour(clock)
        return cls(city, routes, hour, _PERIOD_OF_HOUR.take(hour))

    def where(self, chosen: Bools) -> "TimedRoutes":
        routes = self.routes.take(np.flatnonzero(chosen))
        return TimedRoutes(self.city, routes, self.hour[chosen], self.period[chosen])

    def factor_keys(self, known: KnownSegments, district: Ints) -> tuple[Ints, Ints, Ints]:
        """For each row: its hour, its district and hour, and its segment and period."""
        rows = known.rows(self.city).astype(np.int32)[self.routes.segment]
        counts = self.routes.counts
        hour, period = np.repeat(self.hour, counts), np.repeat(self.period, counts)
        return hour, district[rows] * _HOURS + hour, rows * _PERIODS + period

    def ridge_columns(self, known: KnownSegments) -> tuple[Ints, Ints, Ints]:
        """The design matrix's column for each row, each origin and each destination."""
        rows, offsets = known.rows(self.city)[self.routes.segment], self.routes.offsets
        size = len(known) + 1
        return rows, size + rows[offsets[:-1]], 2 * size + rows[offsets[1:] - 1]


def districts(city: City, known: KnownSegments) -> Ints:
    """The grid square of each known segment, numbered from 1; 0 for unknown segments."""
    rows, start = known.rows(city), city.end_vertices[0]
    lon, lat = (axis[start[rows < len(known)]] for axis in (city.network.lon, city.network.lat))
    squares = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat)) // _DISTRICT_M
    numbers = np.zeros(len(known) + 1, np.int32)
    numbers[rows[rows < len(known)]] = np.unique(squares, axis=0, return_inverse=True)[1] + 1
    return numbers


@dataclass(frozen=True, eq=False)
class TrafficModel:
    """Typical segment times, and multiplicative factors from the coarsest to the finest."""

    typical: SegmentTimes
    district: Ints
    by_hour: Floats
    by_district_hour: Floats
    by_segment_period: Floats
    correction: Floats
    """Ridge coefficients for each segment driven, then each origin, then each destination.
    Sparse fixes spread a delay over many segments; a fit to whole trips puts it back in place."""

    @classmethod
    def learn(
        cls,
        known: KnownSegments,
        district: Ints,
        timed: TimedRoutes,
        observed: ObservedTimes,
        actual_s: Floats,
    ) -> Self:
        typical = SegmentTimes.learn(timed.city, known, observed)
        expected, factors = typical.seconds(timed.city, timed.routes), []
        sizes = (_HOURS, (district.max() + 1) * _HOURS, len(district) * _PERIODS)
        weights = (_HOUR_PRIOR_S, _DISTRICT_PRIOR_S, _SEGMENT_PRIOR_S)
        all_keys = timed.factor_keys(known, district)
        for keys, size, weight in zip(all_keys, sizes, weights, strict=True):
            factor = shrunk_ratio(keys, observed.seconds, expected, np.ones(size), weight)
            factors.append(factor.astype(np.float32))
            expected = expected * factors[-1][keys]
        del all_keys, keys
        correction = fit_correction(known, timed, expected, actual_s)
        return cls(typical, district, factors[0], factors[1], factors[2], correction)

    def row_seconds(self, timed: TimedRoutes) -> Floats:
        """The time on each row at the finest level of detail, before the ridge correction."""
        return self._refine(timed, (self.correction,))[0]

    def estimates(self, timed: TimedRoutes, *corrections: Floats) -> Array:
        """[routes, 5 or more]: the time at each level of detail, then by each of `corrections`."""
        return np.asarray(np.maximum(self._refine(timed, (self.correction, *corrections))[1], 1))

    def _refine(self, timed: TimedRoutes, corrections: tuple[Floats, ...]) -> tuple[Floats, Floats]:
        city, routes = timed.city, timed.routes
        row_s, known = self.typical.seconds(city, routes), self.typical.known.rows(city)
        totals_s = np.zeros((len(routes), _LEVELS + len(corrections)))
        factors = self.district, self.by_hour, self.by_district_hour, self.by_segment_period
        when, rows = (routes.offsets, timed.hour, timed.period), (known.take(routes.segment), row_s)
        _apply_factors(factors, corrections, when, rows, totals_s)
        return row_s, totals_s

    def segment_seconds(self, city: City, period: int) -> Floats:
        """The time to drive each of a city's segments in this period."""
        rows, hours = self.typical.known.rows(city), period == _PERIOD_OF_HOUR
        by_district = (self.by_district_hour.reshape(-1, _HOURS) * self.by_hour)[:, hours].mean(
            axis=1
        )
        factor = by_district[self.district[rows]] * self.by_segment_period[rows * _PERIODS + period]
        factor = factor * np.maximum(1 + self.correction[rows], 0.5)
        return np.asarray(city.derived(self.typical.pace) * city.network.length_m * factor)

    def routers(self, city: City) -> Callable[[int], Router]:
        """From a period to its router; call it through `city.derived`."""
        traffic = weakref.proxy(self)  # so that the city lets go of the routers with the model

        @lru_cache(_kept_routers(city))
        def router(period: int) -> Router:
            return build_router(city, traffic.segment_seconds(city, period))

        return router

    def build_routers(self, city: City, clock: LocalTime) -> None:
        """Those for the first of these times, as many as are kept."""
        for period in list(dict.fromkeys(period_of(clock).tolist()))[: _kept_routers(city)][::-1]:
            city.derived(self.routers)(period)


@lean_kernel
def _apply_factors(
    factors: tuple[Ints, Floats, Floats, Floats],
    corrections: tuple[Floats, ...],
    routes: tuple[Ints, Ints, Ints],
    rows: tuple[Ints, Floats],
    totals_s: Floats,
) -> None:
    """Refine each row's time in place, and sum each route's at each level and correction.

    The factors are laid out as `factor_keys` says, and the corrections as `ridge_columns` does.
    """
    district, by_hour, by_district_hour, by_segment_period = factors
    (offsets, hours, periods), (known, row_s), size = routes, rows, len(district)
    for route in range(len(totals_s)):
        first, end, total_s = offsets[route], offsets[route + 1], totals_s[route]
        for row in range(first, end):
            total_s[0] += row_s[row]
            row_s[row] *= by_hour[hours[route]]
            total_s[1] += row_s[row]
            row_s[row] *= by_district_hour[district[known[row]] * _HOURS + hours[route]]
            total_s[2] += row_s[row]
            row_s[row] *= by_segment_period[known[row] * _PERIODS + periods[route]]
            total_s[3] += row_s[row]
        for number in range(len(corrections) if end > first else 0):
            correction, extra_s = corrections[number], 0.0
            for row in range(first, end):
                extra_s += row_s[row] * correction[known[row]]
            at_ends = correction[size + known[first]] + correction[2 * size + known[end - 1]]
            extra_s += np.float32(_END_S) * at_ends
            total_s[_LEVELS + number] = max(total_s[3] + extra_s, total_s[3] / 2)


def _kept_routers(city: City) -> int:
    return max(_CACHED_SEGMENTS // len(city), 1)


def fit_correction(
    known: KnownSegments, timed: TimedRoutes, seconds: Floats, actual_s: Floats
) -> Floats:
    """Ridge coefficients that bring the sums of these rows' times towards the actual times."""
    from scipy import sparse
    from scipy.sparse.linalg import LinearOperator, lsqr

    offsets = timed.routes.offsets
    rows, origin, destination = timed.ridge_columns(known)
    shape = (len(actual_s), 3 * (len(known) + 1))
    ends = np.column_stack([origin, destination]).ravel()
    # Index arrays of one small type, and no sum or product of matrices, avoid copies of each row.
    index = np.int32 if max(len(rows), *shape) < 2**31 else np.int64
    rows = rows.astype(index)
    on_route = sparse.csr_array((seconds.astype(float), rows, offsets.astype(index)), shape)
    at_ends = sparse.csr_array(
        (np.full(len(ends), _END_S), ends, np.arange(0, len(ends) + 1, 2)), shape
    )
    expected = np.maximum(ragged.sums(seconds, offsets), 30)
    # Errors grow with a trip's length. Residuals are clipped, since a long wait is not traffic.
    weight = 1 / np.sqrt(expected)
    residual_s = np.clip(actual_s - expected, -0.4 * expected, 0.4 * expected)
    by_column = on_route.T, at_ends.T
    design = LinearOperator(
        shape,
        matvec=lambda x: weight * (on_route @ x + at_ends @ x),
        rmatvec=lambda y: sum(part @ (weight * y) for part in by_column),
        dtype=float,
    )
    coefficients = lsqr(design, residual_s * weight, _RIDGE, iter_lim=_RIDGE_ITERATIONS)[0]
    return np.asarray(coefficients, np.float32)
