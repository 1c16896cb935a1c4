"""Times for all pairs of many points at once, and for the reach of one point."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.geometry import Box, LocalProjection
from waylore.city import City, covering
from waylore.city.routes import Routes
from waylore.engines.base import Estimator
from waylore.engines.common.journeys import JourneyEstimator
from waylore.errors import ModelError
from waylore.routing.matrix import travel_matrix
from waylore.routing.router import Router, build_router
from waylore.routing.snapping import snap
from waylore.tasks.travel_time.questions import Form, RoadPoints, Stops, ask_about
from waylore.trips.clock import DAY_S, LocalTime

_SPIRAL_POINTS, _FASTEST_MPS, _GOLDEN_RAD = 192, 15.0, 2.39996
_TRIED_POINTS, _PROBE_POINTS, _PROBE_PAIRS = 2_000, 200, 128
_PROBE_MARGIN_M = 10_000.0
_MONDAY_S = 4 * DAY_S


class MatrixModel(ABC):
    """What can time all pairs of many points at once. `clock` is one local time."""

    @abstractmethod
    def router(self, city: City, clock: LocalTime) -> Router:
        """The router that chooses its routes."""

    @abstractmethod
    def matrix(
        self, city: City, origins: RoadPoints, destinations: RoadPoints, clock: LocalTime
    ) -> tuple[Floats, Floats]:
        """Seconds and metres as [origins, destinations]; infinite where there is no route."""

    def router_limits(
        self, city: City, origin: RoadPoints, clock: LocalTime, limits_s: Floats
    ) -> Floats:
        """The times by the router that correspond to these expected times from a point.

        The two kinds of time are compared on a spiral of points round the origin.
        """
        from scipy.optimize import isotonic_regression

        turn = np.arange(1, _SPIRAL_POINTS + 1)
        radius_m = _FASTEST_MPS * limits_s.max() * (turn / _SPIRAL_POINTS) ** 2
        plane = LocalProjection(float(origin.lon[0]), float(origin.lat[0]))
        spiral = plane.to_degrees(
            radius_m * np.cos(_GOLDEN_RAD * turn), radius_m * np.sin(_GOLDEN_RAD * turn)
        )
        probes = RoadPoints.of(city, *spiral)
        [by_router], _ = travel_matrix(self.router(city, clock), origin.places, probes.places)
        [expected_s], _ = self.matrix(city, origin, probes, clock)
        order = np.argsort(by_router)[: np.isfinite(by_router).sum()]
        order = order[by_router[order] > 0]
        if not len(order):
            return limits_s
        rising_s = isotonic_regression(expected_s[order]).x
        return np.asarray(limits_s * np.interp(limits_s, rising_s, by_router[order] / rising_s))


class ProbedMatrix(MatrixModel):
    """For an estimator that times pairs one by one: a curve from a router's times to its own.

    A curve is fitted for each half hour of the week that is asked for, to the estimator's answers
    for a fixed sample of pairs in `box`.
    """

    def __init__(self, estimator: Estimator[Any, Any], box: Box) -> None:
        self._estimator, self._box = estimator, box
        self._curves: dict[float, Floats] = {}

    def router(self, city: City, clock: LocalTime) -> Router:
        return city.derived(self._router)

    def matrix(
        self, city: City, origins: RoadPoints, destinations: RoadPoints, clock: LocalTime
    ) -> tuple[Floats, Floats]:
        seconds, metres = travel_matrix(
            self.router(city, clock), origins.places, destinations.places
        )
        half_hour = (48 * clock.weekday + 2 * clock.hour // 1).item()
        if half_hour not in self._curves:
            self._curves[half_hour] = self._fit_curve(city, (half_hour + 0.5) * 1_800)
        routed, curve = np.isfinite(seconds), self._curves[half_hour]
        terms = _terms(seconds[routed], metres[routed])
        seconds[routed] = sum(weight * term for weight, term in zip(curve, terms, strict=True))
        return seconds, metres

    def _router(self, city: City) -> Router:
        if not isinstance(self._estimator, JourneyEstimator):
            return city.derived(build_router)
        zeros, length_m = np.zeros(len(city), np.int32), city.network.length_m.astype(np.float32)
        each = np.arange(len(city) + 1, dtype=np.int32)
        whole = Routes(each, each[:-1], zeros.astype(np.float32), length_m, zeros)
        return build_router(city, self._estimator.journey_parts()[1].row_seconds(city, whole))

    def _fit_curve(self, city: City, week_s: float) -> Floats:
        """The weights of `_terms`."""
        from scipy.optimize import nnls

        city = covering(city, self._box.grown(_PROBE_MARGIN_M))
        stops, by_router, metres = city.derived(self._probes)
        departure = np.full(len(by_router), _MONDAY_S + week_s)
        questions = ask_about(city, Form.PAIR, stops, departure, np.zeros(len(departure)))
        seconds = self._estimator.predict(questions)["seconds"].cast(pl.Float64).to_numpy()
        known = np.isfinite(seconds)
        if not known.any():
            raise ModelError("The model gives no times between places in its own area.")
        root = np.sqrt(by_router[known])  # errors grow with it
        terms = np.column_stack(_terms(by_router[known], metres[known]))
        return np.asarray(nnls(terms / root[:, None], seconds[known] / root)[0])

    def _probes(self, city: City) -> tuple[Stops, Floats, Floats]:
        """Pairs of points, more of them near than far, with the router's seconds and metres."""
        west, south, east, north = self._box
        lon, lat = (
            np.random.default_rng(0).uniform([west, south], [east, north], (_TRIED_POINTS, 2)).T
        )
        places = snap(city, (lon, lat))
        nearest = np.argsort(places.distance_m, kind="stable")[:_PROBE_POINTS]
        places = places.take(nearest)
        seconds, metres = map(np.ravel, travel_matrix(city.derived(self._router), places, places))
        cells = np.flatnonzero(np.isfinite(seconds) & (seconds > 0))
        ranks = (np.linspace(0, 1, _PROBE_PAIRS, endpoint=False) ** 2 * len(cells)).astype(int)
        cells = cells[np.argsort(seconds[cells], kind="stable")][ranks[: len(cells)]]
        start, end = (nearest[one] for one in np.divmod(cells, len(nearest)))
        pairs = Stops.pairs((lon[start], lat[start]), (lon[end], lat[end]))
        return pairs, seconds[cells], metres[cells]


def _terms(seconds: Floats, metres: Floats) -> list[Floats]:
    return [np.sqrt(seconds), seconds, metres]
